//! What the workloads share.

use clap::ValueEnum;
use oxyfuse::prelude::*;

/// A size that comes this often in a row gets static kernels.
pub const SETTLING_RUNS: usize = 64;

/// Starts one step. A training step gives its loss.
pub type Step = Box<dyn FnMut() -> Option<Tensor>>;

/// What one line of the output times.
pub struct Case {
    pub build: Box<dyn FnOnce() -> Step>,
    /// An object that tells it from the workload's other cases.
    pub fields: serde_json::Value,
    /// The steps in a window, unless time decides.
    pub steps: Option<usize>,
}

impl Case {
    pub fn new(build: impl FnOnce() -> Step + 'static) -> Case {
        Case { build: Box::new(build), fields: serde_json::json!({}), steps: None }
    }
}

pub fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub fn settle(step: &mut Step, device: Device) {
    // The CPU has no dynamic kernels.
    let runs = if device == Device::Cpu { 1 } else { SETTLING_RUNS };
    (0..runs).for_each(|_| _ = step());
}

pub fn labels<const RANK: usize>(shape: [usize; RANK], classes: usize, device: Device) -> Tensor {
    (Tensor::rand(shape) * classes).to_dtype(DType::I64).to(device)
}

pub fn precision(device: Device) -> DType {
    if matches!(device, Device::Cuda(_)) { DType::BF16 } else { DType::F32 }
}

pub fn language_optimizer(model: &impl Module) -> AdamW {
    AdamW::new(model.parameters(), 3e-4).weight_decay(0.1)
}

/// Zeros are not copied, so the matrices are drawn on the device, and are never all in `f32`.
pub fn drawn_on<M: Module>(model: M, device: Device, dtype: DType) -> M {
    let matrices: Vec<Param> = model.parameters().into_iter().filter(|weight| weight.tensor().ndim() == 2).collect();
    matrices.iter().for_each(|weight| weight.set(Tensor::zeros(weight.tensor().shape())));
    let model = model.to(device).to_dtype(dtype);
    for weight in &matrices {
        init::normal(weight, 0.0, 0.02);
        realize(&[&weight.tensor()]);
    }
    model
}
