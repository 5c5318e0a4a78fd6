//! Modules, their state, and the layers.

mod activations;
mod attention;
mod batch_norm;
mod convolution;
mod embedding;
mod hook;
pub mod init;
mod layers;
mod lora;
mod mode;
mod module;
mod norms;
mod partial;
mod pooling;
mod positions;
mod rebuild;
mod recurrent;
mod sequential;
mod state;
mod state_dict;
mod summary;
mod transformer;

pub use activations::*;
pub use attention::{AttentionMasks, MultiheadAttention};
pub use batch_norm::{BatchNorm1d, BatchNorm2d, BatchNormOptions, batch_norm};
pub use convolution::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d};
pub use embedding::{Embedding, EmbeddingBag, SparseLinear};
pub use layers::{Dropout, LayerNorm, Linear};
pub use lora::{Lora, LoraOptions};
pub use mode::Mode;
pub use module::{Forward, Module, Visitor};
pub use norms::{GroupNorm, RmsNorm};
pub use partial::{LoadOptions, LoadReport};
pub use pooling::*;
pub use positions::{RotaryPositions, SinusoidalPositions};
pub use recurrent::{Gru, Lstm};
pub use sequential::Sequential;
pub use state::{Buffer, Param};
pub use state_dict::StateDict;
pub use summary::Summary;
pub use transformer::*;

pub(crate) use hook::GradientHook;
pub(crate) use lora::ADAPTER_CONFIG_FILE;
#[cfg(feature = "hub")]
pub(crate) use lora::ADAPTER_FILES;
pub(crate) use mode::{eval_until_trained, in_eval, train_unless_held};
pub(crate) use module::buffers;
pub(crate) use partial::{nested, section};
pub(crate) use state::{condition, hooks_of, with_condition};
pub(crate) use state_dict::{check_fit, replace_state, variables};
