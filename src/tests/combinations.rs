//! Features taken two and three at a time, whose fused losses must be the eager ones.

use crate::{
    distributed::{DataParallel, ProcessGroup, Sharding, tests::on_ranks},
    lora::{Lora, LoraOptions},
    prelude::*,
    runtime::{Mode, with_mode},
    tensor::random::with_seed,
};
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Feature {
    Mask,
    Loop,
    Experts,
    Quantised,
    Fp8,
    Vmap,
    Checkpoint,
    Hook,
    Lora,
    Autocast,
    Sharding,
    Sizes,
}

const FEATURES: [Feature; 12] = {
    use Feature::*;
    [Mask, Loop, Experts, Quantised, Fp8, Vmap, Checkpoint, Hook, Lora, Autocast, Sharding, Sizes]
};
const WIDTH: usize = 32;
const BATCH: usize = 4;

#[derive(Module)]
struct Model {
    tokens: Embedding,
    dense: Dense,
    recurrent: Option<Gru>,
    experts: Option<MixtureOfExperts>,
    head: Linear,
}

#[derive(Module)]
struct Dense {
    q_proj: Linear,
    o_proj: Linear,
}

impl Model {
    /// On `[batch, time, width]`.
    fn block(&self, x: &Tensor, is_masked: bool) -> Tensor {
        let heads = |x: &Tensor| x.reshape((x.size(0), x.size(1), 2, -1)).transpose(1, 2);
        let (q, options) = (self.dense.q_proj.forward(x), AttentionOptions::new());
        let options = if is_masked {
            options.causal(true).mask(&x.select(2, 0).gt(-1).reshape((x.size(0), 1, 1, -1)))
        } else {
            options
        };
        let kv = heads(&x.to_dtype(q.dtype()));
        let x = x + self
            .dense
            .o_proj
            .forward(&scaled_dot_product_attention(&heads(&q), &kv, &kv, options).transpose(1, 2).flatten(2, 3));
        let x = self.recurrent.iter().fold(x, |x, layer| layer.forward(&x) + &x);
        self.experts.iter().fold(x, |x, layer| layer.forward(&x) + &x)
    }
}

fn losses(features: &[Feature], group: &ProcessGroup) -> Vec<f64> {
    let has = |feature| features.contains(&feature);
    let model = Model {
        tokens: Embedding::new(20, WIDTH),
        dense: Dense { q_proj: Linear::new(WIDTH, WIDTH), o_proj: Linear::new(WIDTH, WIDTH) },
        recurrent: has(Feature::Loop).then(|| Gru::new(WIDTH, WIDTH).batch_first(true)),
        experts: has(Feature::Experts).then(|| MixtureOfExperts::new(WIDTH, 16, 3, 2)),
        head: Linear::new(WIDTH, 20),
    };
    if has(Feature::Quantised) {
        quantize(&model.dense, Quantization::bits(8).group_size(32)).unwrap();
    }
    let _lora = has(Feature::Lora).then(|| Lora::attach(&model.dense, LoraOptions::new(4).targets(&["q_proj"])));
    let texts = [0, 1, 2]
        .map(|step| (Tensor::rand([BATCH, if has(Feature::Sizes) { 9 + step } else { 9 }]) * 20).to_dtype(DType::I64));
    let mut optimizer = DataParallel::sharded(Sgd::new(model.parameters(), 0.3), &model, group, Sharding::All).unwrap();
    let dtype = [(Feature::Fp8, DType::F8E4M3), (Feature::Autocast, DType::BF16)].into_iter().find(|way| has(way.0));

    let each = |x: &Tensor| match has(Feature::Vmap) {
        true => vmap(|x| vec![model.block(&x[0].unsqueeze(0), has(Feature::Mask)).squeeze(0)], &[x]).remove(0),
        false => model.block(x, has(Feature::Mask)),
    };
    let kept = |x: &Tensor| if has(Feature::Checkpoint) { checkpoint(|| each(x)) } else { each(x) };
    let hooked = |x: &Tensor| {
        if has(Feature::Hook) { model.with_forward_hook("dense.o_proj", Tensor::tanh, || kept(x)) } else { kept(x) }
    };
    let step = |text: &Tensor| {
        let text = text.to(group.device());
        let loss = autocast(dtype.map_or(DType::F32, |way| way.1), || {
            cross_entropy(&model.head.forward(&hooked(&model.tokens.forward(&text))).flatten(0, 1), &text.flatten(0, 1))
        });
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        loss.item()
    };
    texts.iter().map(step).collect()
}

/// The losses, or why they are refused. Every rank has the same batch.
fn run(features: &[Feature], mode: Mode, ranks: usize) -> Result<Vec<f64>, String> {
    let on_rank = |group: &ProcessGroup| {
        let outcome = catch_unwind(AssertUnwindSafe(|| with_mode(mode, || with_seed(1, || losses(features, group)))));
        outcome.map_err(|payload| payload.downcast_ref::<String>().cloned().unwrap_or_default())
    };
    on_ranks(ranks, |group, _| on_rank(group)).swap_remove(0)
}

fn fault(features: &[Feature]) -> Option<String> {
    let ranks = if features.contains(&Feature::Sharding) { 2 } else { 1 };
    let rounds = features.contains(&Feature::Fp8) || features.contains(&Feature::Autocast);
    let tolerance = if rounds { 1e-2 } else { 1e-4 };
    match (run(features, Mode::Fused, ranks), run(features, Mode::Eager, 1)) {
        (Ok(fused), Ok(eager))
            if fused.iter().zip(&eager).all(|(a, b)| (a / b - 1.0).abs() < tolerance) && fused[2] < fused[0] =>
        {
            None
        }
        outcomes => Some(format!("{features:?}: {outcomes:?}")),
    }
}

#[test]
fn each_pair_of_features_has_the_eager_losses() {
    let pairs =
        (0..FEATURES.len()).flat_map(|second| (0..second).map(move |first| [FEATURES[first], FEATURES[second]]));
    let faults: Vec<String> = pairs.filter_map(|pair| fault(&pair)).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

/// `RANDOM_PROGRAMS=0..220` runs them all.
#[test]
fn triples_of_features_have_the_eager_losses() {
    let pairs = |last: usize| (0..last).flat_map(move |second| (0..second).map(move |first| [first, second, last]));
    let mut triples: Vec<[usize; 3]> = (0..FEATURES.len()).flat_map(pairs).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut triples);
    let chosen = super::random_programs::seeds(0..20).map_while(|at| triples.get(at as usize));
    let faults: Vec<String> = chosen.filter_map(|triple| fault(&triple.map(|at| FEATURES[at]))).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}
