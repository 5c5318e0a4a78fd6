//! Random attentions, against the same spelled out in plain ops in `f64` on the CPU.

use super::*;
use fastrand::Rng;

const LENGTHS: [usize; 12] = [1, 2, 7, 16, 33, 64, 65, 100, 128, 131, 200, 300];
const WIDTHS: [usize; 12] = [1, 5, 8, 16, 24, 32, 64, 64, 80, 128, 192, 256];
const HIDDEN: f64 = f64::NEG_INFINITY;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    HeadsFirst,
    TimeFirst,
    /// Slices of one projection.
    Packed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    /// Of the first keys of each row of the batch, so that a causal query may see none.
    Padding,
    /// These have the scores' sizes where true, and otherwise ones.
    Bool([bool; 4]),
    Added([bool; 4]),
    Infinite([bool; 4]),
    /// Zero or the least `f32`, as `transformers` writes a mask.
    Least([bool; 4]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Alibi,
    Documents,
    Table,
    Curved,
    Stripes,
    PositionsAlone,
}

impl Change {
    fn apply(self, score: &Tensor, [batch, head, query, key]: [&Tensor; 4]) -> Tensor {
        match self {
            Change::Alibi => score - (-(head + 1.0)).exp2() * (query - key).abs(),
            Change::Documents => (query + batch).div_floor(23).eq(key.div_floor(23)).if_else(score, HIDDEN),
            Change::Table => {
                let table = noise(&[17], 5).to_dtype(DType::F32).to(score.device());
                let distance = (key - query).clamp(-8, 8) + 8;
                score + table.index_select(0, &distance.flatten(0, -1)).reshape(distance.shape())
            }
            Change::Curved => score.gelu() * 0.5 + (score * 0.25).sin() * (head + batch).remainder(2),
            Change::Stripes => score.masked_fill(&(query - key).remainder(3).eq(1), HIDDEN),
            Change::PositionsAlone => (key - head).remainder(5) * 0.5,
        }
    }
}

#[derive(Clone, Debug)]
struct Case {
    seed: u64,
    dtype: DType,
    batch: usize,
    /// Those of the keys, and how many of the queries' each serves.
    heads: [usize; 2],
    queries: usize,
    keys: usize,
    widths: [usize; 2],
    layout: Layout,
    scale: Option<f64>,
    /// With causality.
    past: Option<usize>,
    window: Option<usize>,
    cap: Option<f64>,
    /// The sequences' lengths, for the whole batch or for each row.
    packing: Vec<Vec<usize>>,
    mask: Option<Mask>,
    change: Option<Change>,
    dropout: f64,
    /// The first of a head's keys (1) or values (2), which padding hides, is NaN.
    poisoned: Option<usize>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// One time in `times`.
fn maybe<T>(rng: &mut Rng, times: usize, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (rng.usize(..times) == 0).then(|| make(rng))
}

impl Case {
    fn new(seed: u64) -> Case {
        let rng = &mut Rng::with_seed(seed);
        let (batch, keys, width) = (rng.usize(1..=3), pick(rng, &LENGTHS), pick(rng, &WIDTHS));
        let (queries, keys) = match rng.usize(..6) {
            0 => (1, keys * rng.usize(1..=8)),
            1 | 2 => (pick(rng, &LENGTHS), keys),
            _ => (keys, keys),
        };
        let widths = [width, maybe(rng, 4, |rng| pick(rng, &WIDTHS)).unwrap_or(width)];
        let can_pack = queries == keys && widths[0] == widths[1];
        let past =
            maybe(rng, 2, |rng| maybe(rng, 4, |rng| rng.usize(..keys + 9)).unwrap_or(keys.saturating_sub(queries)));
        let is_placed = past.is_some() || queries == keys;
        let lengths = |rng: &mut Rng| {
            let mut ends: Vec<usize> = (0..rng.usize(..5)).map(|_| rng.usize(..=keys)).chain([0, keys]).collect();
            ends.sort_unstable();
            ends.windows(2).map(|pair| pair[1] - pair[0]).collect()
        };
        let packing = maybe(rng, 4, |rng| (0..pick(rng, &[1, batch])).map(|_| lengths(rng)).collect());
        let spans = [rng.bool(), rng.bool(), rng.bool(), rng.usize(..8) > 0];
        let masks = [Mask::Bool, Mask::Added, Mask::Infinite, Mask::Least, |_| Mask::Padding, |_| Mask::Padding];
        let mask = maybe(rng, 2, |rng| pick(rng, &masks)(spans));
        let dropout = maybe(rng, 4, |rng| pick(rng, &[0.1, 0.1, 0.3, 0.5, 1.0])).unwrap_or(0.0);
        let changes =
            [Change::Alibi, Change::Documents, Change::Table, Change::Curved, Change::Stripes, Change::PositionsAlone];
        Case {
            seed,
            dtype: pick(rng, &[DType::F32, DType::F16, DType::BF16]),
            batch,
            heads: [rng.usize(1..=2), pick(rng, &[1, 1, 2, 3, 4])],
            queries,
            keys,
            widths,
            layout: pick(rng, &[Layout::HeadsFirst, Layout::TimeFirst, Layout::Packed][..2 + usize::from(can_pack)]),
            // At 40 the scores are past what `exp` can hold.
            scale: maybe(rng, 3, |rng| pick(rng, &[0.5, 2.0, -1.0, 40.0]) / (width as f64).sqrt()),
            past,
            window: maybe(rng, 3, |rng| pick(rng, &LENGTHS)).filter(|_| is_placed),
            cap: maybe(rng, 4, |rng| pick(rng, &[1.5, 30.0])),
            packing: packing.filter(|_| is_placed && past.unwrap_or(0) + queries <= keys).unwrap_or_default(),
            mask,
            change: maybe(rng, 3, |rng| pick(rng, &changes)),
            dropout,
            poisoned: maybe(rng, 2, |rng| rng.usize(1..=2)).filter(|_| mask == Some(Mask::Padding)),
        }
    }

    fn scores(&self) -> [usize; 4] {
        [self.batch, self.heads[0] * self.heads[1], self.queries, self.keys]
    }

    fn scale(&self) -> f64 {
        self.scale.unwrap_or((self.widths[0] as f64).sqrt().recip())
    }

    /// `q`, `k`, `v` and the output's gradient, rounded to the dtype.
    fn inputs(&self, is_poisoned: bool) -> [Tensor; 4] {
        let ([batch, heads, queries, keys], shared, [width, values]) = (self.scores(), self.heads[0], self.widths);
        let shapes = [[heads, queries, width], [shared, keys, width], [shared, keys, values], [heads, queries, values]];
        std::array::from_fn(|at| {
            let x = noise(&[&[batch], &shapes[at][..]].concat(), 4 * self.seed + at as u64) * [2, 2, 1, 1][at];
            let x = if is_poisoned && self.poisoned == Some(at) { x.slice_assign((0, 0, 0), f64::NAN) } else { x };
            x.to_dtype(self.dtype)
        })
    }

    fn mask(&self) -> Option<Tensor> {
        let drawn = |spans: [bool; 4]| {
            let shape = [0, 1, 2, 3].map(|dim| if spans[dim] { self.scores()[dim] } else { 1 });
            noise(&shape, !self.seed)
        };
        // A few rows see no key, and a run of keys that is longer than a tile is hidden.
        let visible = |spans: [bool; 4]| {
            let drawn = drawn(spans);
            let key = Tensor::arange(0, drawn.size(3), 1);
            drawn.gt(-0.5).logical_and(drawn.narrow(3, 0, 1).lt(0.8)).logical_and(key.lt(60).logical_or(key.ge(195)))
        };
        Some(match self.mask? {
            Mask::Padding => {
                let padding = (noise(&[self.batch, 1, 1, 1], !self.seed).abs() * self.keys).floor();
                Tensor::arange(0, self.keys, 1).ge(padding + usize::from(self.poisoned.is_some()))
            }
            Mask::Bool(spans) => visible(spans),
            Mask::Added(spans) => (drawn(spans) * 3).to_dtype(self.dtype),
            Mask::Infinite(spans) => visible(spans).if_else(0.0, HIDDEN).to_dtype(self.dtype),
            Mask::Least(spans) => visible(spans).if_else(0.0, f32::MIN),
        })
    }

    /// `[1 or batch, keys]`
    fn sequence_ids(&self) -> Tensor {
        let numbered = self.packing.iter().flat_map(|lengths| lengths.iter().zip(0i64..));
        let ids = numbered.flat_map(|(&length, id)| std::iter::repeat_n(id, length)).collect();
        Tensor::from_data(ids, [self.packing.len(), self.keys])
    }

    fn options(&self, device: Device) -> AttentionOptions {
        let mut options = AttentionOptions::new().enable_gqa(true).dropout(self.dropout);
        options = match self.past {
            Some(0) if self.queries == self.keys => options.causal(true),
            Some(past) => options.causal_offset(past),
            None => options,
        };
        options = self.scale.into_iter().fold(options, AttentionOptions::scale);
        options = self.window.into_iter().fold(options, AttentionOptions::sliding_window);
        options = self.cap.into_iter().fold(options, AttentionOptions::soft_cap);
        options = self.mask().map(|mask| mask.to(device)).iter().fold(options, AttentionOptions::mask);
        options = match &self.packing[..] {
            [] => options,
            [lengths] => options.sequence_lengths(lengths),
            _ => options.sequence_ids(&self.sequence_ids().to(device)),
        };
        self.change.into_iter().fold(options, |options, change| {
            options.score_mod(move |score, at| change.apply(score, [&at.batch, &at.head, &at.query, &at.key]))
        })
    }

    /// The gradients of q, k and v, then the output.
    fn found(&self) -> [Tensor; 4] {
        let (device, [q, k, v, g]) = (Device::best(), self.inputs(true));
        let time_first = |x: &Tensor| {
            let swapped = x.transpose(1, 2);
            let rows = Tensor::from_vec(swapped.to_vec(), swapped.shape()).to_dtype(self.dtype).to(device);
            realize(&[&rows]);
            rows.transpose(1, 2)
        };
        let operands = match self.layout {
            Layout::HeadsFirst => vec![q.to(device), k.to(device), v.to(device)],
            Layout::TimeFirst => [&q, &k, &v].map(time_first).into(),
            Layout::Packed => {
                time_first(&Tensor::cat(&[&q, &k, &v], 1)).split_with_sizes([q.size(1), k.size(1), v.size(1)], 1)
            }
        };
        let [q, k, v] = [0, 1, 2].map(|at| operands[at].with_grad());
        manual_seed(self.seed);
        let output = scaled_dot_product_attention(&q, &k, &v, self.options(device));
        // Then the gradients come from a plan of their own, and the stats from memory.
        if self.seed.is_multiple_of(3) {
            realize(&[&output]);
        }
        results([q, k, v], &output, &g.to(device))
    }

    fn spelled_out(&self, is_poisoned: bool) -> [Tensor; 4] {
        let [q, k, v, g] = self.inputs(is_poisoned).map(|x| x.to_dtype(DType::F64).with_grad());
        let [batch, head, query, key] = [0, 1, 2, 3].map(|dim| {
            Tensor::arange(0, self.scores()[dim], 1)
                .reshape([0, 1, 2, 3].map(|other| if other == dim { -1 } else { 1 }))
        });
        let query = query + self.past.unwrap_or(0);
        let mut scores = q.matmul(&k.repeat_interleave(self.heads[1], 1).t()) * self.scale();
        scores = self.cap.iter().fold(scores, |scores, &cap| (scores / cap).tanh() * cap);
        if let Some(change) = self.change {
            scores = change.apply(&scores, [&batch, &head, &query, &key]).to_dtype(DType::F64).expand(self.scores());
        }
        let mut visible = Vec::new();
        match self.mask() {
            Some(mask) if mask.dtype() == DType::Bool => visible.push(mask),
            Some(mask) => scores += mask,
            None => {}
        }
        visible.extend(self.past.map(|_| key.le(&query)));
        visible.extend(self.window.map(|size| (&key - &query).abs().lt(size)));
        if !self.packing.is_empty() {
            let ids = self.sequence_ids().reshape((-1, 1, 1, self.keys));
            visible.push(ids.narrow(3, self.past.unwrap_or(0), self.queries).t().eq(ids));
        }
        scores = visible.iter().fold(scores, |scores, visible| visible.if_else(scores, HIDDEN));
        let blind = scores.eq(HIDDEN).all_keepdim(-1);
        let weights = scores.masked_fill(&blind, 0.0).softmax(-1).masked_fill(&blind, 0.0);
        manual_seed(self.seed);
        let output = dropout(&weights, self.dropout, true).matmul(&v.repeat_interleave(self.heads[1], 1));
        results([q, k, v], &output, &g.detach())
    }

    /// A hidden NaN must be ignored, or reach no further than it does through plain ops.
    fn fault(&self) -> Option<String> {
        let (found, wanted) = (self.found(), self.spelled_out(false));
        // Dropout shields some gradients from it, but only by chance.
        let spread = self.poisoned.map(|_| Case { dropout: 0.0, ..self.clone() }.spelled_out(true));
        let tolerance = [(DType::F16, 3e-3), (DType::BF16, 2e-2)].iter().find(|(dtype, _)| *dtype == self.dtype);
        let tolerance = tolerance.map_or(1e-4, |(_, tolerance)| *tolerance);
        // A gradient whose terms cancel, as when one key has all the weight, keeps their rounding errors.
        let term = 0.25 * self.scale().abs() * (self.widths[1] as f64).sqrt();
        let terms_per_key = ((self.queries * self.heads[1]) as f64 / self.keys as f64).max(1.0);
        let floors = [term, term * terms_per_key.sqrt(), 1e-3, 1e-3];
        ["q's gradient", "k's gradient", "v's gradient", "the output"].iter().enumerate().find_map(|(at, name)| {
            let errors = (&found[at] - &wanted[at]).abs();
            let is_excused = spread.as_ref().map(|spread| spread[at].isnan().logical_and(found[at].isnan()));
            let error = is_excused.iter().fold(errors, |errors, excused| errors.masked_fill(excused, 0.0)).max().item();
            let error = error / wanted[at].abs().max().item().max(floors[at]);
            (error.is_nan() || error > tolerance).then(|| format!("{name} is off by {error} in {self:?}"))
        })
    }
}

fn results(leaves: [Tensor; 3], output: &Tensor, gradient: &Tensor) -> [Tensor; 4] {
    if output.requires_grad() {
        output.backward_with(gradient);
    }
    let [q, k, v] = leaves.map(|leaf| leaf.grad().unwrap_or_else(|| Tensor::zeros_like(&leaf)));
    realize(&[&q, &k, &v, output]);
    [q, k, v, output.detach()].map(|result| result.to(Device::Cpu).to_dtype(DType::F64))
}

/// `RANDOM_ATTENTION=first..last` runs other seeds.
#[test]
fn random_attentions_agree_with_plain_ops() {
    alone(&[], || {
        let seeds = std::env::var("RANDOM_ATTENTION").map_or(0..60, |range| {
            let (first, last) = range.split_once("..").expect("RANDOM_ATTENTION is first..last");
            first.parse().unwrap()..last.parse().unwrap()
        });
        let faults: Vec<String> = seeds.filter_map(|seed| Case::new(seed).fault()).take(5).collect();
        assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    });
}
