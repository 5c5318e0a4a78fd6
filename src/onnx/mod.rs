#![doc = include_str!("../../docs/onnx.md")]

mod export;
mod import;
mod proto;
mod unwind;

pub use export::{ExportOptions, export, export_fn};
pub use import::{Axis, Model, Port};
