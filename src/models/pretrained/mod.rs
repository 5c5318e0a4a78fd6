//! Reading and writing a folder in the Hugging Face layout.

mod config;
mod files;
mod gguf;
mod gptq;
mod options;
mod save;
mod shards;
mod weights;

pub use config::ModelConfig;
pub use options::PretrainedOptions;

pub(super) use config::{Family, family_of, label_count, padding_token, read_config, stop_tokens};
pub(super) use save::{SHARD_BYTES, save};
pub(super) use shards::is_inside;
pub(super) use weights::{Role, Weights};
#[cfg(feature = "hub")]
pub(crate) use {
    save::TOKENIZER_FILES,
    shards::{is_index, named_weights, shard_names},
};

use crate::{Lora, Module, Result, lora::ADAPTER_CONFIG_FILE};
use std::path::Path;

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
pub(crate) const MODULES_FILE: &str = "modules.json";
pub(crate) const PREPROCESSOR_FILE: &str = "preprocessor_config.json";
/// The first of these that a folder has is used.
pub(crate) const WEIGHTS_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// An adapter that lies beside the weights is part of the model.
pub(super) fn with_adapter<M: Module>(model: M, folder: &Path) -> Result<M> {
    if folder.join(ADAPTER_CONFIG_FILE).exists() {
        Lora::load(&model, folder)?;
    }
    Ok(model)
}

/// `from_pretrained`, for a type with `fn open(&Config, PretrainedOptions)`.
macro_rules! loadable {
    ($model:ident) => {
        impl $model {
            /// From a folder in the Hugging Face layout or a decoder's GGUF file, in eval mode, in `f32` on the CPU.
            /// Quantised weights stay so.
            pub fn from_pretrained(folder: impl AsRef<std::path::Path>) -> $crate::Result<$model> {
                $model::from_pretrained_with(folder, $crate::models::PretrainedOptions::new())
            }

            /// [`from_pretrained`](Self::from_pretrained), in any float dtype and on any device.
            pub fn from_pretrained_with(
                folder: impl AsRef<std::path::Path>,
                options: $crate::models::PretrainedOptions,
            ) -> $crate::Result<$model> {
                let file = $crate::models::pretrained::read_config(folder.as_ref())?;
                $crate::models::pretrained::with_adapter($model::open(&file, options)?, folder.as_ref())
            }
        }
    };
}

/// `config` and `save_pretrained`, for a type with a field `config`. `$stored` turns its state into what the family stores.
macro_rules! savable {
    ($model:ident, $stored:expr) => {
        impl $model {
            /// Its settings, as [`save_pretrained`](Self::save_pretrained) writes them.
            pub fn config(&self) -> &$crate::models::ModelConfig {
                &self.config
            }

            /// Writes a folder that opens here and in `transformers` 4 and 5, in shards of up to 5 GB.
            ///
            /// Beside the weights go any adapters, and the settings and the tokenizer that the model came with. The
            /// folder's earlier files stay until all the new ones are whole.
            pub fn save_pretrained(&self, folder: impl AsRef<std::path::Path>) -> $crate::Result<()> {
                self.save_pretrained_in_shards(folder, $crate::models::pretrained::SHARD_BYTES)
            }

            /// Likewise, with at most so many bytes in a shard, unless one tensor has more.
            pub fn save_pretrained_in_shards(
                &self,
                folder: impl AsRef<std::path::Path>,
                bytes: usize,
            ) -> $crate::Result<()> {
                let stored: fn(&$model, $crate::StateDict) -> $crate::StateDict = $stored;
                $crate::models::pretrained::save(
                    self,
                    &self.config,
                    |state| stored(self, state),
                    folder.as_ref(),
                    bytes,
                )
            }
        }
    };
}

pub(super) use {loadable, savable};
