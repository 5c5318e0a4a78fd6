//! Reading a folder in the Hugging Face layout.

mod config;
mod weights;

pub(super) use config::Config;
#[cfg(feature = "hub")]
pub(crate) use weights::shard_names;
pub(super) use weights::{Role, Weights};

use crate::{DType, Device};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
/// Stands in for the weights' file, and names the shards that they are cut into.
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// The keyword arguments of `from_pretrained_with`.
///
/// Each tensor is cast and moved as it is read, so a model that goes to a GPU is never whole in the host's memory.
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
