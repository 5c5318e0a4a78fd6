//! Whole architectures, generation and adapters, against what `scripts/pretrained_reference.py` writes.

mod architectures;
mod families;
mod folders;
mod generation;
mod lora;
mod preparing;
mod quantized;
mod saving;
mod support;
mod variants;

use oxyfuse::{
    models::{Gpt2, Llama},
    prelude::*,
};
use support::*;
