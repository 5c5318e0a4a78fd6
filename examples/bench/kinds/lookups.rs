//! Models whose work is mostly gathers and scatters.

use super::{Setup, adamw};
use crate::step::{Step, labels};
use oxyfuse::prelude::*;

#[derive(Module)]
struct SageLayer {
    own: Linear,
    neighbours: Linear,
}

pub fn sage(setup: Setup) -> Step {
    let ([nodes, edges], device) = (setup.sizes([250_000, 2_000_000], [20_000, 160_000]), setup.device);
    let layer =
        |outputs| SageLayer { own: Linear::new(128, outputs), neighbours: Linear::new(128, outputs).bias(false) };
    let layers = Vec::from([128, 128, 40].map(layer)).to(device);
    let (features, y) = (setup.noise([nodes, 128]), labels([nodes], 40, device));
    let [sources, targets] = [(); 2].map(|()| labels([edges], nodes, device));
    let ones = Tensor::ones([edges, 1]).to(device);
    let degrees = Tensor::zeros([nodes, 1]).to(device).index_add(0, &targets, &ones).maximum(1);
    realize(&[&degrees]);
    setup.training(adamw(&layers), move || {
        let logits = layers.iter().enumerate().fold(features.clone(), |x, (at, layer)| {
            let x = if at > 0 { x.relu() } else { x };
            let means = Tensor::zeros_like(&x).index_add(0, &targets, &x.index_select(0, &sources)) / &degrees;
            layer.own.forward(&x) + layer.neighbours.forward(&means)
        });
        cross_entropy(&logits, &y)
    })
}

#[derive(Module)]
struct Recommender {
    tables: Vec<Embedding>,
    bottom: Sequential,
    top: Sequential,
}

/// The dot products of all pairs of a sample's vectors go to the top network.
pub fn recommender(setup: Setup) -> Step {
    const TABLES: usize = 26;
    let ([rows, width, batch], device) = (setup.sizes([1_000_000, 64, 16384], [100_000, 32, 2048]), setup.device);
    let network = |inputs, outputs| {
        let hidden = Sequential::new().add(Linear::new(inputs, 512)).add(Relu).add(Linear::new(512, 256)).add(Relu);
        hidden.add(Linear::new(256, outputs))
    };
    let tables = (0..TABLES).map(|_| Embedding::from_pretrained(setup.noise([rows, width]) * 0.05)).collect();
    let model = Recommender { tables, bottom: network(13, width), top: network(width + (TABLES + 1).pow(2), 1) };
    let model = model.to(device);
    model.set_requires_grad(true);
    let (ids, dense) = (labels([TABLES, batch], rows, device), setup.noise([batch, 13]));
    let clicks = Tensor::rand([batch, 1]).lt(0.25).to_dtype(DType::F32).to(device);
    setup.training(Sgd::new(model.parameters(), 0.1), move || {
        let mut vectors = vec![model.bottom.forward(&dense)];
        vectors.extend(model.tables.iter().zip(ids.unbind(0)).map(|(table, ids)| table.forward(&ids)));
        let all = Tensor::stack(&vectors, 1);
        let pairs = all.bmm(&all.transpose(1, 2)).flatten(1, 2);
        binary_cross_entropy_with_logits(&model.top.forward(&Tensor::cat(&[&vectors[0], &pairs], 1)), &clicks)
    })
}
