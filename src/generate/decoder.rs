//! What sampling and beam search share: a batch of sequences that a model scores, token by token.

use super::{hook::Hook, options::refusal};
use crate::{Operand, io::reserve, prelude::*, runtime};

pub(super) struct Decoder<'a> {
    model: &'a dyn LanguageModel,
    cache: KvCache,
    penalty: f64,
    /// `[batch, vocab]`, with a one for each token in the sequence. Kept only under a penalty.
    seen: Option<Tensor>,
    /// With each row of the batch, as the host knows it.
    hook: Option<(Hook, Vec<Row>)>,
    /// The greatest stop token that the caller named, until the first logits show whether there is such a token.
    unchecked_stop: Option<u32>,
    /// In order, and each once.
    pub stop_tokens: Vec<u32>,
    pub device: Device,
    /// How many tokens may be added to each prompt.
    pub limits: Vec<usize>,
}

#[derive(Clone)]
struct Row {
    sequence: usize,
    tokens: Vec<u32>,
    /// How many of them follow the prompt, once that has been read.
    added: Option<usize>,
    has_ended: bool,
}

impl<'a> Decoder<'a> {
    /// The decoder, and the prompts as one `[batch, time]` tensor, padded on the left.
    pub fn new(
        model: &'a dyn LanguageModel,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<(Decoder<'a>, Tensor)> {
        options.check()?;
        let prompts: Vec<&[u32]> = prompts.iter().map(AsRef::as_ref).collect();
        if let Some(empty) = prompts.iter().position(|prompt| prompt.is_empty()) {
            return Err(refusal(format!("prompt {empty} is empty. Give it the model's start token")));
        }
        let (longest, context) = (prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0), model.context());
        if longest >= context {
            return Err(refusal(format!("a prompt of {longest} tokens leaves no room in a context of {context}")));
        }
        let device = device_of(model);

        let mut ids: Vec<i64> = reserve(prompts.len().saturating_mul(longest))?;
        for prompt in &prompts {
            // Padding repeats a token of the prompt, so the penalty sees nothing new in it.
            let padding = std::iter::repeat_n(&prompt[0], longest - prompt.len());
            ids.extend(padding.chain(*prompt).map(|&id| i64::from(id)));
        }
        // With no known range, an id that the model lacks is an error from the device, and no panic while recording.
        let ids = runtime::upload(bytemuck::cast_slice(&ids), &[prompts.len(), longest], DType::I64, None, device);
        let padding: Vec<i64> = prompts.iter().map(|prompt| (longest - prompt.len()) as i64).collect();
        let cache = match padding.iter().any(|&slots| slots > 0) {
            true => KvCache::padded(Tensor::from_data(padding, [prompts.len(), 1]).to(device), context),
            false => KvCache::new(),
        };
        let mut stop_tokens = options.stop_tokens.as_deref().unwrap_or(model.stop_tokens()).to_vec();
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        let row = |(sequence, prompt): (usize, &&[u32])| Row {
            sequence,
            tokens: prompt.to_vec(),
            added: None,
            has_ended: false,
        };
        let decoder = Decoder {
            model,
            cache,
            penalty: options.repetition_penalty,
            seen: None,
            hook: options.hook.clone().map(|hook| (hook, prompts.iter().enumerate().map(row).collect())),
            unchecked_stop: options.stop_tokens.as_ref().and(stop_tokens.last().copied()),
            stop_tokens,
            device,
            limits: prompts.iter().map(|prompt| options.max_new_tokens.min(context - prompt.len())).collect(),
        };
        Ok((decoder, Tensor::new(ids)))
    }

    /// Whether a prompt's continuation ends with this token, which makes it so long.
    pub fn ends(&self, sequence: usize, token: u32, length: usize) -> bool {
        length == self.limits[sequence] || self.stop_tokens.binary_search(&token).is_ok()
    }

    /// Adds `ids` to the sequences, and scores each token that may follow: `from_logits`, the penalty, and the hook.
    pub fn scores(&mut self, ids: &Tensor, from_logits: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
        let mut scores = from_logits(next_logits(self.model, ids, &mut self.cache));
        if let Some(stop) = self.unchecked_stop.take().filter(|&stop| stop as usize >= scores.size(1)) {
            return Err(refusal(format!("stop token {stop} is not among the model's {} tokens", scores.size(1))));
        }
        if self.penalty != 1.0 {
            let seen = self.seen.take().unwrap_or_else(|| Tensor::zeros_like(&scores)).scatter(1, ids, 1.0);
            scores = penalized(&scores, self.seen.insert(seen), self.penalty);
        }
        let Some((hook, mut rows)) = self.hook.take() else { return Ok(scores) };
        let (mut changed, ids) = (scores.try_to_data::<f32>()?, ids.try_to_data::<i64>()?);
        for (at, (row, scores)) in rows.iter_mut().zip(changed.chunks_mut(scores.size(1))).enumerate() {
            if let Some(added) = row.added {
                row.tokens.push(ids[at] as u32);
                row.has_ended |= self.ends(row.sequence, ids[at] as u32, added + 1);
            }
            row.added = Some(row.added.map_or(0, |added| added + 1));
            // A sequence that has ended stays in the batch, with tokens that a grammar would not expect.
            if !row.has_ended {
                hook.call(&row.tokens, scores);
            }
        }
        self.hook = Some((hook, rows));
        Ok(Tensor::from_vec(changed, scores.shape()).to(self.device))
    }

    /// Starts the step that makes these. A recurrent state is asked for too, or it could be left as the sum that makes it.
    pub fn start(&self, results: &[&Tensor]) -> Result<()> {
        start(&Vec::from_iter(results.iter().copied().chain(self.cache.states())))
    }

    /// Goes on with these sequences, which may repeat.
    pub fn select(&mut self, rows: Vec<i64>) {
        let count = rows.len();
        if let Some((_, known)) = &mut self.hook {
            *known = rows.iter().map(|&row| known[row as usize].clone()).collect();
        }
        let rows = Tensor::from_data(rows, [count]).to(self.device);
        self.cache.select(&rows);
        self.seen = self.seen.take().map(|seen| seen.index_select(0, &rows));
    }
}

/// In `f32`.
pub(crate) fn next_logits(model: &dyn LanguageModel, ids: &Tensor, cache: &mut KvCache) -> Tensor {
    let logits = no_grad(|| model.next_logits(ids, cache)).to_dtype(DType::F32);
    assert!(
        logits.ndim() == 2 && logits.size(0) == ids.size(0) && logits.size(1) > 0,
        "next_logits gave {:?} for the ids {:?}, not [batch, vocab]",
        logits.shape(),
        ids.shape()
    );
    logits
}

pub(crate) fn device_of(model: &dyn LanguageModel) -> Device {
    model.parameters().first().map_or(Device::Cpu, |parameter| parameter.tensor().device())
}

/// The scores under a repetition penalty. `seen` is positive for the tokens that it applies to.
pub(crate) fn penalized(scores: &Tensor, seen: &Tensor, penalty: impl Operand + Copy) -> Tensor {
    seen.gt(0.0).if_else(scores.lt(0.0).if_else(scores * penalty, scores / penalty), scores)
}

/// [`realize`], with a lack of memory as an error.
pub(crate) fn start(tensors: &[&Tensor]) -> Result<()> {
    runtime::start(&tensors.iter().map(|tensor| tensor.value.clone()).collect::<Vec<_>>(), 0)
}
