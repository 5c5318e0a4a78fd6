//! What a model says of its inputs and outputs.

use crate::{DType, onnx::proto};
use std::fmt;

/// An input or an output of a model. It prints as `ids: i64[batch, 128]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its key in a `StateDict`.
    pub name: String,
    /// The dtype, if the file gives it.
    pub dtype: Option<DType>,
    /// The sizes, if the file gives them.
    pub shape: Option<Vec<Axis>>,
}

/// One dimension of a [`Port`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Axis {
    /// It has this size.
    Fixed(usize),
    /// It may have any size. The name may be empty.
    Varying(String),
}

impl Port {
    /// The error says what is unsupported.
    pub(super) fn new(info: &proto::ValueInfo) -> Result<Port, String> {
        let name = info.name.clone();
        let Some(kind) = &info.kind else { return Ok(Port { name, dtype: None, shape: None }) };
        let tensor = kind.tensor_type.as_ref().ok_or("an input or output that is not a tensor")?;
        let dtype = (tensor.elem_type != 0).then(|| proto::dtype(tensor.elem_type.into())).transpose()?;
        let axis = |dim: &proto::Dimension| match dim.dim_value.and_then(|size| size.try_into().ok()) {
            Some(size) => Axis::Fixed(size),
            None => Axis::Varying(dim.dim_param.clone().unwrap_or_default()),
        };
        Ok(Port { name, dtype, shape: tensor.shape.as_ref().map(|shape| shape.dim.iter().map(axis).collect()) })
    }

    /// Its dtype and shape, with zero for a size that varies.
    pub(super) fn smallest(&self) -> Option<(DType, Vec<usize>)> {
        let sizes = self.shape.iter().flatten().map(|axis| if let Axis::Fixed(size) = axis { *size } else { 0 });
        Some((self.dtype?, sizes.collect()))
    }

    pub(super) fn takes(&self, sizes: &[usize]) -> bool {
        let fits = |(axis, size): (&Axis, &usize)| !matches!(axis, Axis::Fixed(own) if own != size);
        self.shape.as_ref().is_none_or(|shape| shape.len() == sizes.len() && shape.iter().zip(sizes).all(fits))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.dtype.map_or("?".to_owned(), |dtype| dtype.to_string()))?;
        let Some(shape) = &self.shape else { return Ok(()) };
        let sizes = shape.iter().map(|axis| match axis {
            Axis::Fixed(size) => size.to_string(),
            Axis::Varying(name) if name.is_empty() => "?".to_owned(),
            Axis::Varying(name) => name.clone(),
        });
        write!(f, "[{}]", sizes.collect::<Vec<_>>().join(", "))
    }
}
