//! The public API, on the device that `OXYFUSE_DEVICE` names or else the best there is.

mod constructors;
mod files;
mod gpt;
mod gradients;
mod kernels;
mod laziness;
mod mistakes;
mod modules;
mod optimizers;
mod support;
mod traps;
