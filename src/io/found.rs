//! The tensors of a file, of which some may be of a kind that cannot be read.

use super::{
    fallible::blame,
    stream::{Parsed, check_shape, refuse},
};
use crate::{DType, Device, Result, StateDict, Tensor, graph::Value};
use std::{collections::BTreeMap, path::Path};

pub(super) struct Unreadable {
    pub shape: Vec<usize>,
    /// What follows the tensor's name in the error.
    pub what: String,
}

#[derive(Default)]
pub(super) struct Found(BTreeMap<String, Result<Tensor, Unreadable>>);

impl Found {
    pub fn add(&mut self, name: &str, tensor: Result<Tensor, Unreadable>) -> Parsed<()> {
        if let Err(Unreadable { shape, .. }) = &tensor {
            check_shape(shape).map_err(|cause| format!("it is corrupt: {name}: {cause}"))?;
        }
        if self.0.insert(name.to_owned(), tensor).is_some() {
            refuse!("it holds two tensors that are both named {name}");
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An unreadable tensor keeps its name and shape, and is an error to whatever needs its values. So it is neither
    /// lost in silence nor in the way of the others. If there are no others, the file is that error.
    pub fn into_state(self, path: &Path) -> Result<StateDict> {
        let has_readable = self.0.values().any(Result::is_ok);
        let entries = self.0.into_iter().map(|(name, tensor)| {
            let tensor =
                tensor.or_else(|Unreadable { shape, what }| match blame(path, format_args!("{name} {what}")) {
                    error if has_readable => {
                        Ok(Tensor::new(Value::settled(Err(error), shape.into(), DType::F32, Device::Cpu)))
                    }
                    error => Err(error),
                })?;
            Ok((name, tensor))
        });
        entries.collect()
    }
}
