//! Decoder-only transformers, of every family.

mod design;
mod families;
mod gpt2;
mod language;
mod llama;
mod portable;
mod stored;
mod trunk;

pub use gpt2::{Gpt2, Gpt2Config};
pub use language::AutoLanguageModel;
pub use llama::{Llama, LlamaConfig};

pub(super) use design::Design;
pub(super) use families::FAMILIES;
pub(super) use trunk::Decoder;

/// A public type that is an [`AutoLanguageModel`] of one family, and can be built from its sizes.
macro_rules! one_family {
    ($model:ident($config:ident), $model_type:literal) => {
        $crate::models::parts::module_of!($model: 0);
        $crate::models::pretrained::loadable!($model);

        impl $model {
            #[track_caller]
            fn from_sizes(config: $config) -> $model {
                match AutoLanguageModel::from_scratch(config.json(), config.checkpoint) {
                    Ok(model) => $model(model),
                    Err(Error::File { reason, .. }) => panic!("{}::new: {reason}", stringify!($model)),
                    Err(error) => panic!("{}::new: {error}", stringify!($model)),
                }
            }

            fn open(file: &$crate::io::Config, options: $crate::models::PretrainedOptions) -> Result<$model> {
                file.one_of("model_type", None, &[$model_type])?;
                AutoLanguageModel::open(file, options).map($model)
            }
        }

        impl std::ops::Deref for $model {
            type Target = AutoLanguageModel;

            fn deref(&self) -> &AutoLanguageModel {
                &self.0
            }
        }

        impl From<$model> for AutoLanguageModel {
            fn from(model: $model) -> AutoLanguageModel {
                model.0
            }
        }

        impl Forward for $model {
            fn forward(&self, ids: &Tensor) -> Tensor {
                self.0.forward(ids)
            }
        }

        impl LanguageModel for $model {
            fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
                self.0.next_logits(ids, cache)
            }

            fn context(&self) -> usize {
                self.0.context()
            }

            fn stop_tokens(&self) -> &[u32] {
                self.0.stop_tokens()
            }
        }
    };
}

use one_family;
