//! Loading a file as a graph of ops, and running that on tensors.

mod begun;
mod call;
mod datum;
mod decode;
mod graph;
mod host;
mod load;
mod model;
mod ops;
mod port;
mod run;
mod state;
mod tensors;

pub use model::Model;
pub use port::{Axis, Port};
