//! Whole architectures, written on the public API.

mod gpt2;

pub use gpt2::{Gpt2, Gpt2Config};
