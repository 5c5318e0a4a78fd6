//! ONNX files, in and out.

mod corpus;
