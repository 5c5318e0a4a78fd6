//! What keeps the step for one more token short, counted in launches and prefetches.

use super::*;
use crate::models::{Llama, LlamaConfig};

const CACHED: usize = 600;

pub(super) fn plan(layers: usize, batch: usize, bits: Option<u8>) -> Plan {
    plan_for(&program(layers, batch, bits), &H200)
}

pub(super) fn program(layers: usize, batch: usize, bits: Option<u8>) -> Program {
    let config = LlamaConfig::new().layers(layers).width(2048).heads(32).kv_heads(4).hidden(2048).vocab(64);
    let model = Llama::new(config.context(2 * CACHED));
    model.parameters().iter().for_each(|weight| weight.set(input(weight.tensor().shape())));
    let model = model.to_dtype(DType::BF16);
    bits.into_iter().for_each(|bits| quantize(&model, Quantization::bits(bits)).unwrap());
    no_grad(|| {
        let mut cache = KvCache::new();
        drop(cache.advance(&labels(&[batch, CACHED])));
        let x = input(&[batch, 4, CACHED, 64]).to_dtype(DType::BF16);
        (0..layers).for_each(|layer| drop(cache.attend(layer, &x, &x, &x)));
        realize(&[&model.next_logits(&labels(&[batch, 1]), &mut cache)]);
        program_of(&[&model.next_logits(&labels(&[batch, 1]), &mut cache)])
    })
}

#[test]
fn a_layer_takes_eleven_launches() {
    let [short, long] = [2, 3].map(|layers| plan(layers, 1, None));
    // Two norms, four products, the queries' rotation, two writes to the cache, attention and the join of its splits.
    assert_eq!(long.steps.len() - short.steps.len(), 11, "{long}");
}

#[test]
fn a_small_quantised_product_asks_for_its_weight_early() {
    let plan = plan(1, 1, Some(4));
    let Launches { kernels, steps, .. } = launches(&plan, &H200);
    let products = Vec::from_iter(plan.steps.iter().zip(steps).filter(|(step, _)| step.bytes > 2 << 20));
    assert_eq!(products.len(), 5, "{plan}");
    for text in products.iter().map(|(_, launches)| kernels[launches[0].kernel].to_string()) {
        assert!(text.split("wait_for_earlier_kernels").next().unwrap().contains("prefetch"), "{text}");
    }
}
