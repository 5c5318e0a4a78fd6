//! Writing what a model or a closure records as an ONNX file.

mod draft;
mod formulas;
mod large;
mod lower;
mod options;
mod probes;
mod save;
mod trace;
mod write;

pub use options::ExportOptions;
pub use save::{export, export_fn};
