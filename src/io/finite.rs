//! Finding the NaN and the infinities that a run which has diverged leaves in its state.

use crate::{DType, Element, Error, Module, Result, StateDict, Tensor};
use half::{bf16, f16};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

/// The keys of a model's buffers, after `prefix`. These may take on -∞, as a mask does.
pub(crate) fn buffer_names(model: &(impl Module + ?Sized), prefix: &str) -> BTreeSet<String> {
    let parameters: BTreeSet<String> = model.named_parameters().into_iter().map(|(name, _)| name).collect();
    let buffers = model.state_dict().into_keys().filter(|name| !parameters.contains(name));
    buffers.map(|name| format!("{prefix}{name}")).collect()
}

/// How many elements are not finite, for each tensor that has any. Those that were there before are meant to be.
#[derive(Default)]
pub(crate) struct NonFinite(BTreeMap<String, usize>);

impl NonFinite {
    /// It counts on the host, as a state must be saved even when the device is full.
    pub(crate) fn of<'a>(
        tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
        buffers: &BTreeSet<String>,
    ) -> Result<NonFinite> {
        fn count<T: Element + Into<f64>>(tensor: &Tensor, may_mask: bool) -> Result<usize> {
            let is_flaw = |x: &f64| !(x.is_finite() || (may_mask && *x == f64::NEG_INFINITY));
            Ok(tensor.try_to_data::<T>()?.into_iter().map(T::into).filter(is_flaw).count())
        }
        let mut counts = BTreeMap::new();
        for (name, tensor) in tensors.into_iter().filter(|(_, tensor)| !tensor.value.is_elsewhere()) {
            let count = match tensor.dtype() {
                DType::F16 => count::<f16>,
                DType::BF16 => count::<bf16>,
                DType::F8E4M3 | DType::F8E5M2 | DType::F32 => count::<f32>,
                DType::F64 => count::<f64>,
                _ => continue,
            };
            counts.insert(name.clone(), count(tensor, buffers.contains(name))?);
        }
        counts.retain(|_, count| *count > 0);
        Ok(NonFinite(counts))
    }

    /// A tensor that has more of them than it had.
    pub fn grown_since(&self, earlier: &NonFinite) -> Option<&str> {
        let has_grown = |(name, count): &(&String, &usize)| earlier.0.get(*name).is_none_or(|was| was < count);
        self.0.iter().find(has_grown).map(|(name, _)| name.as_str())
    }

    /// Fails if the file that a state with these would replace has fewer.
    pub(crate) fn spare(
        &self,
        path: &Path,
        read: impl FnOnce() -> Result<StateDict>,
        buffers: &BTreeSet<String>,
    ) -> Result<()> {
        let old = match (!self.0.is_empty()).then(read) {
            Some(Ok(old)) => old,
            Some(Err(error @ Error::OutOfMemory { .. })) => return Err(error),
            // What cannot be read is no loss.
            _ => return Ok(()),
        };
        let Some(name) = self.grown_since(&NonFinite::of(&old, buffers)?) else { return Ok(()) };
        let reason =
            format_args!("it was not replaced, as {name} has become NaN or infinite. To keep that, save to a new file");
        Err(Error::file(path, reason))
    }
}
