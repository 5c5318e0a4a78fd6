//! What a run of days relies on: flat memory, a model that outlives an error, plans that pay, and threads that do not mix.

mod failures;
mod memory;
mod modes;
mod peaks;
mod plans;
mod recovery;
mod threads;

use crate::support::*;
use oxyfuse::prelude::*;

const FEATURES: usize = 8;
const CLASSES: usize = 4;

/// On the CPU, with weights that depend on the seed alone. Its forward pass has steps enough to be replayed.
fn classifier(width: usize, seed: u64) -> Sequential {
    let hidden = Sequential::new().add(Linear::new(FEATURES, width)).add(Gelu).add(BatchNorm1d::new(width));
    let model = hidden.add(Linear::new(width, 16)).add(Tanh).add(Linear::new(16, 16)).add(Tanh);
    let model = model.add(Linear::new(16, CLASSES));
    let weights = model.named_parameters().into_iter().zip(100 * seed..).map(|((name, parameter), seed)| {
        let old = parameter.tensor();
        (name, (noise(old.shape(), seed) / (old.size(-1) as f64).sqrt()).to_dtype(DType::F32))
    });
    let mut state = model.state_dict();
    state.extend(weights);
    model.load_state_dict(&state).unwrap();
    model
}

/// Inputs and their labels, which can be learnt, fresh from the host.
fn batch(rows: usize, seed: usize, device: Device) -> (Tensor, Tensor) {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let inputs: Vec<f32> = (0..rows * FEATURES).map(|_| 2.0 * rng.f32() - 1.0).collect();
    let labels = inputs.chunks(FEATURES).map(|row| i64::from(row[0] > 0.0) + 2 * i64::from(row[1] > 0.0)).collect();
    (Tensor::from_vec(inputs, [rows, FEATURES]).to(device), Tensor::from_data(labels, [rows]).to(device))
}

/// A small `eps` would magnify rounding, which differs once a GPU has tuned its matmuls.
fn adam(model: &impl Module) -> AdamW {
    AdamW::new(model.parameters(), 1e-2).eps(1e-2)
}

/// Records the forward and backward passes, and gives the loss.
fn backward(model: &Sequential, optimizer: &mut impl Optimizer, (x, labels): (Tensor, Tensor)) -> Tensor {
    let loss = cross_entropy(&model.forward(&x), &labels);
    optimizer.zero_grad();
    loss.backward();
    loss
}
