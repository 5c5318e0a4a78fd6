//! One model with its pools. It pads a step to one of a few shapes, so that plans and captured graphs recur.

use crate::{
    generate::{PAGE, Paged, Placement, Pools, SPARE_PAGE, device_of, next_logits, refusal, start},
    prelude::*,
    runtime,
};
use std::sync::Arc;

/// The narrowest page table.
const LEAST_PAGES: usize = 8;

pub(super) struct Runner {
    model: Arc<dyn LanguageModel>,
    pools: Pools,
    /// The spare one included.
    pages: usize,
    pub device: Device,
    pub vocab: usize,
    pub context: usize,
}

/// The tokens that one sequence adds in a step.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    /// All the sequence's, up to the last to add.
    pub tokens: &'a [u32],
    /// The first to add.
    pub start: usize,
    pub pages: &'a [u32],
}

/// A step's shape. Each span is padded on the left, and empty ones follow.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub rows: usize,
    pub time: usize,
    /// Whether each token gets logits, and not only a row's last.
    pub scores_each: bool,
}

/// Rounds a size up: to `least` times 1, 2, 4, 6, 8, 12, 16, 24 and so on.
pub(super) fn bucket(size: usize, least: usize) -> usize {
    let units = size.div_ceil(least).max(1);
    least * if units <= 4 { units.next_power_of_two() } else { units.next_multiple_of(units.next_power_of_two() / 4) }
}

/// Unlike `Tensor::from_data(..).to(..)`, it gives a lack of memory as an error of whatever needs the tensor.
pub(super) fn upload<T: crate::Element>(data: &[T], shape: &[usize], device: Device) -> Tensor {
    Tensor::new(runtime::upload(bytemuck::cast_slice(data), shape, T::DTYPE, None, device))
}

impl Runner {
    /// Runs one token of padding, which makes the pools and shows the model's sizes.
    pub fn new(model: Arc<dyn LanguageModel>, pages: usize) -> Result<Runner> {
        let (device, context) = (device_of(&*model), model.context().min(pages * PAGE));
        let mut runner = Runner { model, pools: Pools::default(), pages: pages + 1, device, vocab: 1, context };
        let (logits, paged) = runner.record(&[], Layout { rows: 1, time: 1, scores_each: false });
        if !paged.is_causal {
            return Err(refusal("an engine reads prompts in chunks, so it needs a causal model. Use `generate`"));
        }
        if paged.is_recurrent {
            return Err(refusal(
                "an engine shares and takes back tokens, which a recurrent state cannot do. Use `generate`",
            ));
        }
        (runner.vocab, runner.context) = (logits.size(1), context.min(paged.limit.unwrap_or(context)));
        runner.pools = { paged }.pools;
        runner.start(&[&logits])?;
        Ok(runner)
    }

    /// Records a step, and gives its logits in `f32`.
    pub fn logits(&mut self, spans: &[Span], layout: Layout) -> Tensor {
        // The old pools are held meanwhile, or they would count as memory that only pending work keeps, and start it early.
        let (logits, paged) = self.record(spans, layout);
        self.pools = paged.pools;
        logits
    }

    /// Starts what has been recorded as one plan, with these results. Any other that is still held would be stored too.
    pub fn start(&self, results: &[&Tensor]) -> Result<()> {
        start(&self.pools.iter().chain(results.iter().copied()).collect::<Vec<_>>())
    }

    /// After a failure, which the pools may have been made from.
    pub fn clear(&mut self) {
        self.pools = Pools::default();
    }

    fn record(&self, spans: &[Span], Layout { rows, time, scores_each }: Layout) -> (Tensor, Paged) {
        // Only a draft model can be given more than its context, or a token that it lacks. It then guesses badly.
        let spans = || spans.iter().enumerate().filter(|(_, span)| span.tokens.len() <= self.context);
        let longest = spans().map(|(_, span)| span.tokens.len()).max().unwrap_or(1);
        let width = bucket(longest.div_ceil(PAGE), LEAST_PAGES).min(self.context.div_ceil(PAGE)).max(1);
        let (mut ids, mut positions) = (vec![0i64; rows * time], vec![-1i32; rows * time]);
        let mut slots: Vec<i32> = (0..rows * time).map(|at| slot(SPARE_PAGE, at)).collect();
        let mut table = vec![SPARE_PAGE as i32; rows * width];
        for (row, span) in spans() {
            for position in span.start..span.tokens.len() {
                let at = (row + 1) * time - (span.tokens.len() - position);
                ids[at] = i64::from(span.tokens[position]).min(self.vocab as i64 - 1);
                (positions[at], slots[at]) = (position as i32, slot(span.pages[position / PAGE], position));
            }
            let own = &span.pages[..span.tokens.len().div_ceil(PAGE)];
            table[row * width..].iter_mut().zip(own).for_each(|(entry, &page)| *entry = page as i32);
        }
        let placement = Placement {
            positions: upload(&positions, &[rows, time], self.device),
            slots: upload(&slots, &[rows * time], self.device),
            table: upload(&table, &[rows, width], self.device),
        };
        let ids = upload(&ids, &if scores_each { [rows * time, 1] } else { [rows, time] }, self.device);
        let mut cache = KvCache::over(Paged::new(self.pools.clone(), self.pages, placement, longest));
        let logits = next_logits(&*self.model, &ids, &mut cache);
        (logits, cache.paged.expect("a model keeps the cache that it is given"))
    }
}

fn slot(page: u32, position: usize) -> i32 {
    (page as usize * PAGE + position % PAGE) as i32
}
