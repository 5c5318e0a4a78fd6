//! The settings of an export.

use crate::{Module, StateDict};
use std::collections::BTreeMap;

/// The settings of [`export`](crate::onnx::export) and [`export_fn`](crate::onnx::export_fn).
#[derive(Clone, Default)]
#[must_use]
pub struct ExportOptions {
    /// An input, its dimension, and that one's name.
    pub(super) varying: Vec<(String, usize, String)>,
    pub(super) least: BTreeMap<String, usize>,
    pub(super) most: BTreeMap<String, usize>,
    pub(super) weights: StateDict,
    pub(super) external_data: bool,
}

impl ExportOptions {
    /// All sizes are the example's.
    pub fn new() -> ExportOptions {
        ExportOptions::default()
    }

    /// Lets one dimension of an input have any size. Dimensions with the same name have the same size.
    pub fn varying(mut self, input: &str, dim: usize, name: &str) -> ExportOptions {
        self.varying.push((input.to_owned(), dim, name.to_owned()));
        self
    }

    /// The file need not hold beyond this size of a varying dimension, as for a model that changes its ways there.
    pub fn at_most(mut self, name: &str, size: usize) -> ExportOptions {
        self.most.insert(name.to_owned(), size);
        self
    }

    /// Likewise, it need not hold below this size.
    pub fn at_least(mut self, name: &str, size: usize) -> ExportOptions {
        self.least.insert(name.to_owned(), size);
        self
    }

    /// Gives the weights of a module that the closure uses the names in its state dict.
    pub fn names_from(mut self, module: &(impl Module + ?Sized)) -> ExportOptions {
        self.weights.extend(module.state_dict());
        self
    }

    /// Whether the weights go to a second file, whose name ends in `.data`. They always do if they come near 2 GiB.
    pub fn external_data(self, external_data: bool) -> ExportOptions {
        ExportOptions { external_data, ..self }
    }
}

impl std::fmt::Debug for ExportOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("ExportOptions");
        fields
            .field("varying", &self.varying)
            .field("least", &self.least)
            .field("most", &self.most)
            .finish_non_exhaustive()
    }
}
