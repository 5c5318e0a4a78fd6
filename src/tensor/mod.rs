//! [`Tensor`] and its ops: a file for each family, each op with its derivative beside it.

mod activation;
mod anomaly;
pub(crate) mod arguments;
mod arithmetic;
#[cfg(feature = "ndarray")]
mod array;
mod attention;
mod backward;
mod bag;
mod binary;
mod checkpoint;
mod composite;
mod convolution;
mod create;
mod cumulative;
mod custom;
mod divisor;
mod doubling;
mod einsum;
mod fourier;
mod fp8;
mod gradient_sum;
mod grid;
mod grouped;
mod index;
mod jacobian;
mod linalg;
mod logic;
mod loss;
mod matmul;
mod modes;
mod norm;
mod operators;
mod pack;
mod packed;
mod pad;
mod pairwise;
mod pool;
mod print;
mod promote;
pub(crate) mod random;
mod ranks;
mod rearrange;
mod reduce;
mod resample;
mod scatter;
mod shapes;
mod slicing;
mod sort;
mod sparse;
mod sparse_rows;
mod special;
mod spectrogram;
mod statistics;
mod tape;
mod time_loop;
mod transfer;
mod unary;
mod view;
mod vmap;
mod volume;
mod window;

pub use anomaly::detect_anomaly;
pub use arguments::{By, Dim, Dims, Ellipsis, NewAxis, Operand, Ranges, Shape, Stepped};
pub use attention::{AttentionOptions, ScorePositions, scaled_dot_product_attention};
pub use backward::grad;
pub use bag::{EmbeddingBagMode, EmbeddingBagOptions, embedding_bag};
pub use checkpoint::checkpoint;
pub use convolution::{ConvOptions, ConvTransposeOptions, conv_transpose1d, conv_transpose2d, conv1d, conv2d};
pub use custom::CustomKernel;
pub use doubling::ScatterReduction;
pub use fourier::{FftNorm, FftOptions};
pub use grid::{GridPadding, GridSampleOptions, grid_sample};
pub use grouped::grouped_matmul;
pub use index::{EmbeddingOptions, embedding, embedding_with, one_hot};
pub use jacobian::{hessian, jacobian, jvp};
pub use loss::*;
pub use matmul::linear;
#[cfg(feature = "onnx")]
pub(crate) use modes::is_autocast;
pub use modes::{ThreadModes, allow_tf32, autocast, no_grad};
pub use norm::{cosine_similarity, group_norm, instance_norm, layer_norm, normalize, rms_norm};
pub use pad::{PadMode, pad};
pub use pool::{
    AvgPoolOptions, MaxPoolOptions, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d,
};
pub use random::{dropout, manual_seed};
pub use ranks::QuantileInterpolation;
pub use resample::{
    InterpolateMode, InterpolateOptions, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_max_pool1d,
    adaptive_max_pool2d, interpolate,
};
pub use shapes::{pad_sequence, pixel_shuffle, pixel_unshuffle};
pub use spectrogram::{MelScale, StftOptions};
pub use statistics::VarOptions;
pub use time_loop::{ScanOptions, scan};
pub use transfer::{explain, realize};
pub use vmap::vmap;
pub use volume::{conv_transpose3d, conv3d, unfold};

pub(crate) use loss::count::{Count, counting, uncounted};
#[cfg(feature = "onnx")]
pub(crate) use modes::recording_only;
pub(crate) use pack::Block;
pub(crate) use packed::Packed;
pub(crate) use sparse::sparse_linear;
pub(crate) use sparse_rows::SparseRows;
pub(crate) use tape::GradCell;
pub(crate) use time_loop::real_times;
pub(crate) use window::PerAxis;

use crate::{
    device::Device,
    dtype::DType,
    graph::{Composite, Value},
    layout::MAX_RANK,
    origin::{enter, require},
    runtime,
};
use std::sync::Arc;
use tape::TapeNode;

/// An immutable array of numbers on a device. Cloning one is cheap.
///
/// An op checks its arguments and returns at once. The work runs, fused with its neighbours', when a value is read or
/// an optimizer steps. A wrong shape, dtype or device panics at the caller's line.
#[derive(Clone)]
#[must_use]
pub struct Tensor {
    pub(crate) value: Value,
    /// How it was made, if it is tracked for gradients.
    tape: Option<Arc<TapeNode>>,
}

// A tensor never changes, and the state behind it is whole whenever a panic can pass.
impl std::panic::UnwindSafe for Tensor {}
impl std::panic::RefUnwindSafe for Tensor {}

impl Tensor {
    /// A tensor for a value that was just recorded.
    #[track_caller]
    pub(crate) fn new(value: Value) -> Tensor {
        require!(value.rank() <= MAX_RANK, "{:?} has more than {MAX_RANK} dimensions", value.shape);
        if !modes::Modes::current().expands {
            anomaly::note(&value);
            runtime::track(&value);
        }
        Tensor::untracked(value)
    }

    /// A tensor for a value that one has held before.
    pub(crate) fn untracked(value: Value) -> Tensor {
        Tensor { value, tape: None }
    }

    /// The same, fetched now if it is a sharded weight.
    pub(crate) fn present(self) -> Tensor {
        Tensor { value: self.value.present(), ..self }
    }

    /// A composite of these operands, with the dtype of the first. It has no derivative.
    #[track_caller]
    pub(crate) fn composite_map<const N: usize>(composite: &'static Composite, operands: [&Tensor; N]) -> Tensor {
        Tensor::new(Value::composite_map(composite, &operands.map(|operand| &operand.value)))
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.value.shape
    }

    /// The size of one dimension.
    #[track_caller]
    pub fn size(&self, dim: impl Dim) -> usize {
        if let Some(at) = arguments::position_among(dim, self.ndim()) {
            return self.shape()[at];
        }
        let _op = enter("size");
        require!(self.ndim() > 0, "a 0-d tensor has no dimensions");
        self.shape()[self.axis(dim)]
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.value.rank()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.value.numel()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.value.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.value.device
    }

    #[inline]
    #[track_caller]
    fn require_same_device(&self, other: &Tensor) {
        let (own, theirs) = (self.device(), other.device());
        require!(own == theirs, "one operand is on {own} and another on {theirs}. Move one with `.to(device)`");
    }

    #[track_caller]
    fn require_float(&self) {
        require!(self.dtype().is_float(), "needs a float tensor, not {}. Use `.to_dtype(DType::F32)`", self.dtype());
    }
}
