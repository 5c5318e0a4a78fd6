//! The training workflow. `scripts/training_reference.py` writes the fixtures.

mod data;
mod divergence;
mod fine_tuning;
mod formulas;
mod layers;
mod metrics;
mod optimizers;
mod readers;
mod resuming;
mod scores;
mod sparse;
mod tables;
mod trainer;
#[cfg(feature = "vision")]
mod vision;

use oxyfuse::prelude::*;
use std::sync::LazyLock;

static REFERENCE: LazyLock<StateDict> = LazyLock::new(|| load_tensors("tests/fixtures/training.safetensors").unwrap());

static DATA: LazyLock<StateDict> = LazyLock::new(|| load_tensors("tests/fixtures/data.safetensors").unwrap());

/// All the elements, as one vector on the CPU.
fn flat(tensors: impl IntoIterator<Item = Tensor>) -> Tensor {
    let elements: Vec<f64> = tensors.into_iter().flat_map(|tensor| tensor.to_data()).collect();
    let len = elements.len();
    Tensor::from_data(elements, [len])
}

/// Points in the plane, and which of three sectors each lies in.
fn sectors(count: usize, seed: u64) -> TensorDataset {
    let points = crate::support::noise(&[count, 2], seed).to_dtype(DType::F32);
    let angle = points.select(1, 0).atan2(points.select(1, 1));
    TensorDataset::new(points, ((angle + 3.2) / 2.14).to_dtype(DType::I64))
}

fn classifier(dropout: f64) -> Sequential {
    Sequential::new().add(Linear::new(2, 16)).add(Relu).add(Dropout::new(dropout)).add(Linear::new(16, 3))
}

fn regression(samples: usize, batch: usize) -> DataLoader {
    let [x, y] = [3, 1].map(|width| crate::support::noise(&[samples, width], width as u64).to_dtype(DType::F32));
    DataLoader::new(TensorDataset::new(x, y), batch)
}
