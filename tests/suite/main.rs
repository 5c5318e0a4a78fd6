//! The public API, on the device that `OXYFUSE_DEVICE` names or else the best there is.

mod autograd;
mod constructors;
mod custom;
mod derivatives;
mod distributed;
mod dtypes;
mod files;
mod gpt;
mod gradients;
mod kernels;
mod layers;
mod laziness;
mod mistakes;
mod models;
mod modules;
mod optimizers;
mod printing;
mod promises;
mod ragged;
mod random;
mod references;
mod shaders;
mod support;
mod training;
mod traps;
mod vocabulary;
