//! What the workloads share.

use oxyfuse::prelude::*;

/// Starts one step. A training step gives its loss.
pub type Step = Box<dyn FnMut() -> Option<Tensor>>;

pub fn labels<const RANK: usize>(shape: [usize; RANK], classes: usize, device: Device) -> Tensor {
    (Tensor::rand(shape) * classes).to_dtype(DType::I64).to(device)
}

pub fn precision(device: Device) -> DType {
    if matches!(device, Device::Cuda(_)) { DType::BF16 } else { DType::F32 }
}

pub fn language_optimizer(model: &impl Module) -> AdamW {
    AdamW::new(model.parameters(), 3e-4).weight_decay(0.1)
}
