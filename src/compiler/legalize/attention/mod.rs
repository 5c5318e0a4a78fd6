//! Takes one part of an attention, and gives a library's call, the crate's own kernels, or else matmuls and maps.

mod bounds;
mod flash;
mod library;
mod marks;
mod operands;
mod region;

use super::Legalizer;
use crate::{
    graph::Attention,
    ir::{
        op::AttentionPart,
        tensor::{NodeId, NodeIds},
    },
};

impl Legalizer<'_> {
    pub(super) fn attention(&mut self, attention: Attention, part: AttentionPart, inputs: &[NodeId]) -> NodeId {
        let (is_gradient, result) = match part {
            AttentionPart::Output => (false, 0),
            AttentionPart::Stats => (false, 1),
            AttentionPart::QueryGrad => (true, 0),
            AttentionPart::KeyGrad => (true, 1),
            AttentionPart::ValueGrad => (true, 2),
        };
        // The parts of one direction are one call.
        let key = (attention, NodeIds::from_slice(if is_gradient { inputs } else { &inputs[..attention.operands()] }));
        if !self.attended.contains_key(&key) {
            let results = self.attention_by_library(attention, &key.1).or_else(|| self.flash(attention, &key.1));
            self.attended.insert(key.clone(), results);
        }
        match &self.attended[&key] {
            Some(results) => results[result],
            None => self.expand(inputs, |inputs| attention.decompose(part, inputs)),
        }
    }
}
