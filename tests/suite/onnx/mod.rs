//! ONNX files, in and out.

mod corpus;
mod exporting;
mod forge;
#[cfg(target_os = "linux")]
mod fuzz;
#[cfg(target_os = "linux")]
mod guards;
mod importing;
