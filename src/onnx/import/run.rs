//! Walks a graph, and records its ops on tensors.

use super::{
    call::Call,
    datum::{Datum, Host, MOST_ON_HOST, Place},
    graph::{Folded, Graph, Node},
    host,
    ops::{self, Outputs},
};
use crate::{
    origin::{Origin, fail, require},
    realize,
    tensor::is_autocast,
};
use smallvec::SmallVec;
use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

/// The most nodes that one run takes within its subgraphs, so that a loop without an end is an error.
const MOST_STEPS: usize = 1 << 22;

pub(super) struct Run {
    pub slots: RefCell<Vec<Option<Datum>>>,
    pub place: Place,
    pub is_training: bool,
    pub steps: Cell<usize>,
    /// The name of the innermost node that has failed.
    pub culprit: RefCell<Option<String>>,
}

/// Names its node if that is left by a panic.
struct Witness<'a>(&'a Run, &'a Node);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.culprit.borrow_mut().get_or_insert_with(|| self.1.name.clone());
        }
    }
}

impl Run {
    pub fn graph(&self, graph: &Graph, inputs: Vec<Datum>) -> Vec<Datum> {
        let (takes, given) = (graph.inputs.len(), inputs.len());
        require!(takes == given, "a subgraph takes {takes} inputs, but is given {given}");
        for (&slot, input) in graph.inputs.iter().zip(inputs) {
            self.slots.borrow_mut()[slot] = Some(input);
        }
        graph.nodes.iter().for_each(|node| self.node(node));
        graph.outputs.iter().map(|&slot| self.read(slot)).collect()
    }

    fn subgraph(&self, graph: &Graph, inputs: Vec<Datum>) -> Vec<Datum> {
        self.steps.set(self.steps.get() + 1 + graph.nodes.len());
        require!(self.steps.get() <= MOST_STEPS, "the loops have run past the limit of {MOST_STEPS} nodes");
        self.graph(graph, inputs)
    }

    fn read(&self, slot: usize) -> Datum {
        self.slots.borrow()[slot].clone().unwrap_or_else(|| fail!("a value is used where it was not made"))
    }

    fn node(&self, node: &Node) {
        let (_witness, _op) = (Witness(self, node), Origin { op: node.kind, ..Origin::current() }.resume());
        let mut inputs = SmallVec::<[_; 5]>::new();
        node.inputs.iter().for_each(|slot| inputs.push(slot.map(|slot| self.read(slot))));
        let run = &|graph: &Graph, inputs| self.subgraph(graph, inputs);
        let call = Call { node, inputs: &inputs, place: self.place, is_training: self.is_training, run };
        let mut outputs = on_host(&call).unwrap_or_else(|| ops::get(node.op).run(&call)).into_iter();

        let mut slots = self.slots.borrow_mut();
        for (at, slot) in node.outputs.iter().enumerate() {
            let output = outputs.next();
            if let Some(slot) = *slot {
                slots[slot] = Some(output.unwrap_or_else(|| fail!("it has no output {at}")));
            }
        }
        node.frees.iter().for_each(|&slot| slots[slot] = None);
    }
}

/// The outputs, if the host has all the inputs and they are small too. They then cost the device nothing to read.
fn on_host(call: &Call) -> Option<Outputs> {
    let given = || call.inputs.iter().flatten();
    if !ops::get(call.node.op).folds || given().any(|input| input.host().is_none()) {
        return None;
    }
    let inputs = || given().filter_map(Datum::host);
    let data = |outputs: &Option<Vec<Arc<Host>>>| Some(outputs.as_ref()?.iter().cloned().map(Datum::Host).collect());
    // With either of these, a result may depend on more than the inputs.
    if call.is_training || is_autocast() {
        return data(&fold(call));
    }
    if let Some(last) = &*call.node.folded.lock()
        && inputs().zip(&last.inputs).all(|(own, last)| own.is_same(last))
    {
        return data(&last.outputs);
    }
    let folded = Folded { inputs: inputs().cloned().collect(), outputs: fold(call) };
    data(&call.node.folded.lock().insert(folded).outputs)
}

fn fold(call: &Call) -> Option<Vec<Arc<Host>>> {
    if let Some(output) = host::evaluate(call) {
        return Some(vec![output]);
    }
    let outputs = ops::get(call.node.op).run(&Call { place: Place::HOST, ..*call });
    let outputs: Vec<_> = outputs.iter().map(|output| output.tensor(Place::HOST)).collect();
    if outputs.iter().any(|output| output.numel() > MOST_ON_HOST) {
        return None;
    }
    realize(&outputs.iter().collect::<Vec<_>>());
    Some(outputs.iter().map(Host::read).collect())
}
