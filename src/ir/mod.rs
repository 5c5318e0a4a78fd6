//! The compiler's intermediate representations: data that prints and verifies, and decides nothing.
//!
//! | IR | Says |
//! |---|---|
//! | [`tensor`] | What is computed, on whole tensors with layouts |
//! | [`kernel`] | What one launch computes at each point of its domain, with no threads |
//! | [`loops`] | How: what each thread of a GPU does, with its vectors, shared memory and barriers |
//! | [`plan`] | The steps, their buffers, and what each waits for |

pub(crate) mod flash;
pub(crate) mod gpu;
pub(crate) mod index;
pub(crate) mod kernel;
pub(crate) mod launch;
pub(crate) mod loops;
pub(crate) mod op;
pub(crate) mod packing;
pub(crate) mod plan;
pub(crate) mod solver;
pub(crate) mod tensor;
mod text;
pub(crate) mod unpacker;
mod verify;
