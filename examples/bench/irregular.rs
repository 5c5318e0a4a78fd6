//! Workloads whose graph never repeats. Compare them with `OXYFUSE_EAGER=1`.

use crate::step::Step;
use oxyfuse::prelude::*;

const EXPERTS: usize = 8;

pub fn tree(device: Device, trees: usize) -> Step {
    fn encode(join: &Linear, leaves: &[Tensor], rng: &mut fastrand::Rng) -> Tensor {
        if let [leaf] = leaves {
            return leaf.clone();
        }
        let (left, right) = leaves.split_at(rng.usize(1..leaves.len()));
        join.forward(&Tensor::cat(&[&encode(join, left, rng), &encode(join, right, rng)], 1)).tanh()
    }
    let (join, mut rng) = (Linear::new(128, 64).to(device), fastrand::Rng::with_seed(0));
    let leaves: Vec<Tensor> = (0..20).map(|_| Tensor::randn([1, 64]).to(device)).collect();
    let mut optimizer = AdamW::new(join.parameters(), 1e-3);
    Box::new(move || {
        optimizer.zero_grad();
        let loss = (0..trees).map(|_| encode(&join, &leaves, &mut rng).square().mean()).reduce(|a, b| a + b)?;
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}

/// The host deals the tokens out at random, as it would after reading a router's choices.
pub fn experts(device: Device, tokens: usize) -> Step {
    let width = if device == Device::Cpu { 64 } else { 512 };
    let expert = |_| Sequential::new().add(Linear::new(width, 4 * width)).add(Gelu).add(Linear::new(4 * width, width));
    let experts: Vec<Sequential> = (0..2 * EXPERTS).map(|at| expert(at).to(device)).collect();
    let (x, mut rng) = (Tensor::randn([tokens, width]).to(device), fastrand::Rng::with_seed(0));
    let mut optimizer = AdamW::new(experts.parameters(), 1e-3);
    Box::new(move || {
        optimizer.zero_grad();
        let output = experts.chunks(EXPERTS).fold(x.clone(), |x, layer| {
            let mut shares = vec![Vec::new(); EXPERTS];
            (0..tokens as i64).for_each(|token| shares[rng.usize(..EXPERTS)].push(token));
            layer.iter().zip(shares).fold(x.clone(), |output, (expert, share)| {
                let rows = Tensor::from_data(share.clone(), [share.len()]).to(device);
                output.index_add(0, &rows, &expert.forward(&x.index_select(0, &rows)))
            })
        });
        let loss = output.square().mean();
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}
