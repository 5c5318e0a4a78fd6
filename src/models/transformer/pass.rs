//! What the blocks share during one pass over a batch.

use super::rotary::Rotation;
use crate::prelude::*;

/// What an encoder gave, for a decoder to attend to.
#[derive(Debug)]
pub(in crate::models) struct Memory {
    /// `[batch, time, width]`
    pub states: Tensor,
    /// `[batch, 1, 1, time]`
    pub mask: Option<Tensor>,
}

#[derive(Default)]
pub(in crate::models) struct Pass<'a> {
    /// The batch and the time.
    pub tokens: [usize; 2],
    /// What the tokens see of one another. A cache adds its own masks.
    pub options: AttentionOptions,
    pub cache: Option<&'a mut KvCache>,
    pub rotations: Vec<Rotation>,
    pub memory: Option<&'a Memory>,
    /// If they are wanted, each block's input and then the last output.
    pub states: Option<Vec<Tensor>>,
    /// For each layer of experts, the router's `[tokens, experts]` probabilities and its `[tokens, top_k]` choices.
    pub routes: Vec<[Tensor; 2]>,
}

impl Pass<'_> {
    /// The hidden states that `run` makes, each `[batch, time, width]`.
    pub fn hidden_states(run: impl FnOnce(&mut Pass) -> Tensor) -> Vec<Tensor> {
        let mut pass = Pass { states: Some(Vec::new()), ..Pass::default() };
        drop(run(&mut pass));
        pass.states.unwrap_or_default()
    }

    pub fn unflatten(&self, x: &Tensor) -> Tensor {
        x.reshape((self.tokens[0], self.tokens[1], x.size(1)))
    }

    pub(super) fn keep(&mut self, x: &Tensor) {
        if let Some(mut states) = self.states.take() {
            states.push(self.unflatten(x));
            self.states = Some(states);
        }
    }
}
