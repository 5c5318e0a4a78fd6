//! Modules, their state, and the layers.

mod batch_norm;
mod convolution;
mod layers;
mod module;
mod sequential;
mod state;
mod state_dict;

pub use batch_norm::{BatchNorm2d, BatchNormOptions, batch_norm};
pub use convolution::Conv2d;
pub use layers::{Dropout, Embedding, Gelu, LayerNorm, Linear, Relu, Sigmoid, Silu, Tanh};
pub use module::{Forward, Module, Visitor};
pub use sequential::Sequential;
pub use state::{Buffer, Mode, Param};
pub use state_dict::StateDict;

pub(crate) use state_dict::check_fit;
