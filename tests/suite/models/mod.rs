//! Whole architectures, generation and adapters, against what `scripts/pretrained_reference.py` writes.

mod architectures;
#[cfg(feature = "chat")]
mod chat;
mod families;
mod folders;
mod generation;
mod lora;
mod own;
mod preparing;
mod quantized;
mod saving;
mod serving;
mod support;
mod variants;

use oxyfuse::{
    models::{Gpt2, Llama},
    prelude::*,
};
use support::*;
