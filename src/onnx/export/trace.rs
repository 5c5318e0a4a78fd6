//! Records a closure on stand-ins for its inputs. Nothing is computed, so a trace costs the same at any size.

use super::{
    draft::{Draft, End, Item},
    lower::Lowering,
};
use crate::{
    Error, StateDict, Tensor, graph::Value, onnx::unwind::attempt, origin::Origin, runtime, tensor::recording_only,
};
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) struct Subject<'a> {
    pub function: &'a dyn Fn(&StateDict) -> StateDict,
    pub inputs: &'a StateDict,
    /// The names of weights, by their values' sequences.
    pub names: FxHashMap<u64, String>,
    pub origin: Origin,
}

fn is_made_from(value: &Value, stand_ins: &StateDict) -> bool {
    let (mut seen, mut open) = (FxHashSet::default(), vec![value.clone()]);
    while let Some(next) = open.pop() {
        if seen.insert(next.sequence) {
            open.extend(next.pending().into_iter().flat_map(|(_, inputs)| inputs));
        }
    }
    stand_ins.values().any(|x| seen.contains(&x.value.sequence))
}

impl Subject<'_> {
    /// `shapes` are the inputs', in their order.
    pub fn trace(&self, shapes: &[Vec<usize>]) -> Result<Draft, String> {
        let (start, effects, Origin { op, location, .. }) = (Value::next_sequence(), runtime::effects(), self.origin);
        let stand_in = |((name, x), shape): ((&String, &Tensor), &Vec<usize>)| {
            // A failed value, so that nothing which depends on an input's elements can be read and baked in.
            let value = Value::settled(Err(Error::StandIn { op, location }), shape[..].into(), x.dtype(), x.device());
            (name.clone(), Tensor::untracked(value))
        };
        let inputs: StateDict = self.inputs.iter().zip(shapes).map(stand_in).collect();
        let outputs = attempt(|| recording_only(|| (self.function)(&inputs)));
        if runtime::effects() != effects && runtime::undo_changes_if(|value| is_made_from(value, &inputs)) {
            return Err("it sets a buffer from its inputs, as a batch norm does in training. Call `eval` first".into());
        }
        let outputs = outputs?;

        let (draft, ids, loops) = Default::default();
        let mut lowering = Lowering { draft, ids, names: &self.names, start, loops };
        let end =
            |name: &String, x: &Tensor, id| End { name: name.clone(), id, dtype: x.dtype(), shape: x.shape().into() };
        for (name, x) in &inputs {
            let id = lowering.draft.push(Item::Input(name.clone()));
            lowering.draft.entries[id].source = Some((x.shape().into(), self.origin));
            lowering.draft.inputs.push(end(name, x, id));
            lowering.ids.insert(x.value.sequence, id);
        }
        for (name, y) in &outputs {
            let id = lowering.id(&y.value);
            lowering.draft.outputs.push(end(name, y, id));
        }
        let mut draft = lowering.draft;
        draft.prune();
        let mut reasons = draft.entries.iter().filter_map(|entry| match &entry.item {
            Item::Unsupported(reason) => Some(reason.clone()),
            _ => None,
        });
        reasons.next().map_or(Ok(()), Err).map(|()| draft)
    }
}
