//! The one transformer that every family is made of. A family differs by its [`Spec`], and by what comes before and after.
//!
//! Between the blocks, tokens are `[batch · time, width]`, in which form a projection records no reshape.

mod attention;
mod block;
mod feed_forward;
mod norm;
mod pass;
mod rotary;
mod spec;

pub(super) use norm::Norm;
pub(super) use pass::{Memory, Pass};
pub(super) use rotary::{Frequencies, Rope};
pub(super) use spec::{Experts, Names, NormKind, Spec};

use super::parts::{Init, Named, maybe_checkpoint, module_of, named};
use crate::prelude::*;
use block::Block;

/// Dropout, the blocks, and any last norm.
#[derive(Debug)]
pub(super) struct Stack {
    blocks: Named<Vec<Block>>,
    pub norm: Option<Named<Norm>>,
    /// Before the first block, and after the norm.
    pub dropout: [f64; 2],
    /// The chance that training skips a block.
    pub layer_drop: f64,
    checkpoint: bool,
    pub mode: Mode,
}

module_of!(Stack: blocks, norm, mode);

impl Stack {
    pub fn new(name: &str, specs: impl Iterator<Item = Spec>, init: Init) -> Stack {
        let blocks = named(name, specs.map(|spec| Block::new(&spec, init)).collect());
        Stack { blocks, norm: None, dropout: [0.0; 2], layer_drop: 0.0, checkpoint: init.checkpoint, mode: Mode::new() }
    }

    /// From `[batch, time, width]` to the same.
    pub fn run(&self, embedded: Tensor, pass: &mut Pass) -> Tensor {
        let x = self.run_flat(embedded, pass);
        pass.unflatten(&x)
    }

    pub fn run_flat(&self, embedded: Tensor, pass: &mut Pass) -> Tensor {
        let x = self.finish(self.blocks(embedded, pass));
        pass.keep(&x);
        x
    }

    /// `[batch, width]`, for each sequence's last token.
    pub fn run_for_last(&self, embedded: Tensor, pass: &mut Pass) -> Tensor {
        let x = self.blocks(embedded, pass);
        self.finish(if pass.tokens[1] == 1 { x } else { pass.unflatten(&x).select(1, -1) })
    }

    fn blocks(&self, embedded: Tensor, pass: &mut Pass) -> Tensor {
        let is_training = self.mode.is_training();
        let mut x = dropout(&embedded.flatten(0, 1), self.dropout[0], is_training);
        drop(embedded);
        for (layer, block) in self.blocks.iter().enumerate() {
            pass.keep(&x);
            let y = maybe_checkpoint(self.checkpoint && pass.cache.is_none(), || block.apply(&x, layer, pass));
            // Chosen on the device, so that every step has one plan.
            let is_skipped = || Tensor::rand_like(&Tensor::zeros([1]).to(x.device())).lt(self.layer_drop);
            x = if is_training && self.layer_drop > 0.0 { is_skipped().if_else(&x, y) } else { y };
        }
        x
    }

    fn finish(&self, x: Tensor) -> Tensor {
        let x = self.norm.iter().fold(x, |x, norm| norm.forward(&x));
        dropout(&x, self.dropout[1], self.mode.is_training())
    }
}
