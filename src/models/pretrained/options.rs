//! How a model is loaded.

use crate::{DType, Device, Quantization, models::parts::Init};

/// The keyword arguments of `from_pretrained_with`.
///
/// Each tensor is cast and moved as it is read, so a model that goes from safetensors to a GPU is never whole in the
/// host's memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PretrainedOptions {
    pub(in crate::models) dtype: DType,
    pub(in crate::models) device: Device,
    pub(in crate::models) quantization: Option<Quantization>,
    checkpoint: bool,
}

impl PretrainedOptions {
    /// In `f32` on the CPU.
    pub fn new() -> PretrainedOptions {
        PretrainedOptions { dtype: DType::F32, device: Device::Cpu, quantization: None, checkpoint: false }
    }

    /// The dtype of the weights, whatever the files hold. Quantised ones stay so, and give results in it.
    #[track_caller]
    pub fn dtype(self, dtype: DType) -> PretrainedOptions {
        assert!(dtype.is_float(), "dtype: a model's must be a float, not {dtype}");
        PretrainedOptions { dtype, ..self }
    }

    /// Where the weights go.
    pub fn device(self, device: Device) -> PretrainedOptions {
        PretrainedOptions { device, ..self }
    }

    /// [Quantises](crate::quantize) each weight as it is read, unless it is so in its file.
    pub fn quantize(self, quantization: Quantization) -> PretrainedOptions {
        PretrainedOptions { quantization: Some(quantization), ..self }
    }

    /// Whether each block runs under [`checkpoint`](crate::checkpoint), which saves memory for about a third more work.
    pub fn checkpoint(self, checkpoint: bool) -> PretrainedOptions {
        PretrainedOptions { checkpoint, ..self }
    }

    pub(in crate::models) fn blank(self) -> Init {
        Init { is_random: false, checkpoint: self.checkpoint }
    }
}

impl Default for PretrainedOptions {
    fn default() -> PretrainedOptions {
        PretrainedOptions::new()
    }
}
