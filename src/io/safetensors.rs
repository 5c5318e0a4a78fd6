//! State dicts as safetensors.

use crate::{DType, Element, Error, Result, StateDict, Tensor, dtype::with_element, layout::MAX_RANK};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use std::{collections::HashMap, path::Path};

/// The metadata key of the format's version. A file without it is someone else's, and is read as it stands.
const VERSION_KEY: &str = "oxyfuse_format";
const VERSION: u32 = 1;

const DTYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

pub(super) fn encode(state: &StateDict, path: &Path) -> Result<Vec<u8>> {
    let bytes = |x: &Tensor| with_element!(x.dtype(), T => Ok(bytemuck::cast_slice(&x.try_to_data::<T>()?).to_vec()));
    let contents: Vec<Vec<u8>> = state.values().map(bytes).collect::<Result<_>>()?;
    let views = state.iter().zip(&contents).map(|((name, tensor), bytes)| {
        let dtype = DTYPES.iter().find(|pair| pair.0 == tensor.dtype()).expect("the table has every dtype").1;
        TensorView::new(dtype, tensor.shape().to_vec(), bytes).map(|view| (name, view))
    });
    let metadata = HashMap::from([(VERSION_KEY.to_owned(), VERSION.to_string())]);
    let views = views.collect::<Result<Vec<_>, _>>();
    views.and_then(|views| safetensors::serialize(views, Some(metadata))).map_err(|error| Error::file(path, error))
}

pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<StateDict> {
    let invalid = |error| Error::file(path, format_args!("not a whole safetensors file: {error}"));
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(invalid)?;
    if let Some(version) = header.metadata().as_ref().and_then(|metadata| metadata.get(VERSION_KEY))
        && !version.parse().is_ok_and(|version: u32| version <= VERSION)
    {
        return Err(Error::file(path, format_args!("its format is version {version}, which needs a newer oxyfuse")));
    }
    let tensor = |(name, view): (&str, TensorView)| {
        let refuse = |reason: String| Error::file(path, format_args!("{name} {reason}"));
        let known = DTYPES.iter().find(|pair| pair.1 == view.dtype());
        let dtype = known.ok_or_else(|| refuse(format!("is {}, which oxyfuse has no dtype for", view.dtype())))?.0;
        if view.shape().len() > MAX_RANK || !crate::layout::is_addressable(view.shape()) {
            return Err(refuse(format!("is {:?}, which is more than a tensor can be", view.shape())));
        }
        Ok((name.to_owned(), with_element!(dtype, T => Tensor::from_data(elements::<T>(view.data()), view.shape()))))
    };
    SafeTensors::deserialize(bytes).map_err(invalid)?.iter().map(tensor).collect()
}

/// The bytes need not be aligned.
fn elements<T: Element>(bytes: &[u8]) -> Vec<T> {
    T::from_raw(bytemuck::pod_collect_to_vec(bytes))
}
