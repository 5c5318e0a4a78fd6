//! Trading memory for time: what a stretch of the forward pass saved is dropped, and redone for the backward pass.

use super::{
    Tensor,
    tape::{Saved, TapeNode},
};
use crate::graph::{Recipe, Value, fetch_together};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// Runs `body`, but keeps nothing that it computes for the backward pass, which computes that again when it needs it.
///
/// The recorded ops are redone, not the closure. So dropout repeats its masks, running statistics update once, and all
/// that the closure captures gets the same gradient as without this. A value that is read inside `body` is kept.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let (up, down) = (Linear::new(8, 256), Linear::new(256, 8));
/// let x = Tensor::randn([32, 8]);
/// let y = checkpoint(|| down.forward(&up.forward(&x).gelu()));
/// y.square().mean().backward();
/// assert!(up.weight.grad().is_some());
/// ```
pub fn checkpoint(body: impl FnOnce() -> Tensor) -> Tensor {
    let (first_value, first_node) = (Value::next_sequence(), TapeNode::next_sequence());
    let (output, fetched) = fetch_together(body);

    let (mut nodes, mut seen) = (Vec::new(), FxHashSet::default());
    let mut frontier: Vec<Arc<TapeNode>> = output.tape.iter().cloned().collect();
    while let Some(node) = frontier.pop() {
        if node.sequence >= first_node && seen.insert(node.sequence) {
            frontier.extend(node.edges.lock().iter().flat_map(|edges| edges.iter().map(|edge| edge.parent.clone())));
            nodes.push(node);
        }
    }
    // Locked in one order, as another thread may be doing the same. Edges that it is walking stay as they are.
    nodes.sort_unstable_by_key(|node| node.sequence);
    let mut locked: Vec<_> = nodes.iter().map(|node| node.edges.lock()).collect();
    let edges = locked.iter_mut().filter_map(|edges| Arc::get_mut(edges.as_mut()?)).flatten();
    let saved: Vec<&mut Saved> = edges.filter_map(|edge| edge.rule.saved_mut()).collect();

    let wanted: Vec<Value> = saved.iter().flat_map(|saved| saved.held()).map(|tensor| tensor.value.clone()).collect();
    // Whatever takes the output will keep it anyway.
    let is_given = |value: &Value| value.sequence < first_value || value.sequence == output.value.sequence;
    let (recipe, places) = Recipe::new(&wanted, fetched, is_given);
    let (recipe, mut places) = (Arc::new(recipe), places.into_iter());
    for saved in saved.into_iter().filter(|saved| !saved.held().is_empty()) {
        let entries = saved.held().iter().zip(&mut places).map(|(tensor, place)| (place, tensor.tape.clone()));
        *saved = Saved::Redone(recipe.clone(), entries.collect());
    }
    output
}
