#![doc = include_str!("../../docs/onnx.md")]

mod import;
mod proto;
mod unwind;

pub use import::{Axis, Model, Port};
