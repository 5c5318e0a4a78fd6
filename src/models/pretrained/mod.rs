//! Reading a folder in the Hugging Face layout.

pub(super) mod language;
mod shards;
mod weights;

#[cfg(feature = "hub")]
pub(crate) use shards::{is_index, named_weights, shard_names};
pub(super) use weights::{Role, Weights};

use crate::{DType, Device};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
/// The first of these that a folder has is used.
pub(crate) const WEIGHTS_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The keyword arguments of `from_pretrained_with`.
///
/// Each tensor is cast and moved as it is read, so a model that goes from safetensors to a GPU is never whole in the
/// host's memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PretrainedOptions {
    dtype: DType,
    device: Device,
}

impl PretrainedOptions {
    /// In `f32` on the CPU.
    pub fn new() -> PretrainedOptions {
        PretrainedOptions { dtype: DType::F32, device: Device::Cpu }
    }

    /// The dtype of the weights, whatever the files hold.
    #[track_caller]
    pub fn dtype(self, dtype: DType) -> PretrainedOptions {
        assert!(dtype.is_float(), "dtype: a model's must be a float, not {dtype}");
        PretrainedOptions { dtype, ..self }
    }

    /// Where the weights go.
    pub fn device(self, device: Device) -> PretrainedOptions {
        PretrainedOptions { device, ..self }
    }
}

impl Default for PretrainedOptions {
    fn default() -> PretrainedOptions {
        PretrainedOptions::new()
    }
}
