//! A loaded graph: functions are inlined, and names have become slots.

use super::datum::Host;
use crate::DType;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// A value's place in a run. Subgraphs share their model's slots, which is how they see the values around them.
pub(super) type Slot = usize;

pub(super) struct Graph {
    pub inputs: Vec<Slot>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Slot>,
    /// What the file says of each output, with zero for a size that varies.
    pub declared: Vec<Option<(DType, Vec<usize>)>>,
}

pub(super) struct Node {
    /// The op's place among all that are supported.
    pub op: usize,
    pub kind: &'static str,
    pub name: String,
    pub opset: i64,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub attributes: Vec<(String, Attribute)>,
    /// What no later node needs. A tensor that is held would be stored by any plan that runs meanwhile.
    pub frees: Vec<Slot>,
    pub folded: Mutex<Option<Folded>>,
}

/// What the host last made of a node. Shapes mostly repeat, and its outputs are then neither computed nor uploaded again.
pub(super) struct Folded {
    pub inputs: Vec<Arc<Host>>,
    /// `None` if they are too large for the host.
    pub outputs: Option<Vec<Arc<Host>>>,
}

pub(super) enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    Tensor(Arc<Host>),
    Graph(Graph),
}

impl Node {
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, value)| if let Attribute::Graph(own) = value { Some(own) } else { None })
    }

    /// Its inputs, and all that its subgraphs read.
    fn visit_reads(&self, visit: &mut dyn FnMut(Slot)) {
        self.inputs.iter().flatten().for_each(|&slot| visit(slot));
        for graph in self.graphs() {
            graph.outputs.iter().for_each(|&slot| visit(slot));
            graph.nodes.iter().for_each(|node| node.visit_reads(visit));
        }
    }
}

impl Graph {
    /// Drops the nodes and outputs that nothing reads, and notes each value's last reader.
    pub fn new(inputs: Vec<Slot>, mut nodes: Vec<Node>, outputs: Vec<Slot>) -> Graph {
        let own: FxHashSet<Slot> = nodes.iter().flat_map(|node| &node.outputs).flatten().copied().collect();
        let mut needed: FxHashSet<Slot> = outputs.iter().copied().collect();
        nodes.reverse();
        nodes.retain_mut(|node| {
            node.outputs.iter_mut().for_each(|output| *output = output.filter(|slot| needed.contains(slot)));
            if node.outputs.iter().all(Option::is_none) {
                return false;
            }
            let mut frees = Vec::new();
            node.visit_reads(&mut |slot| frees.extend((own.contains(&slot) && needed.insert(slot)).then_some(slot)));
            node.frees = frees;
            true
        });
        nodes.reverse();
        Graph { inputs, nodes, outputs, declared: Vec::new() }
    }
}
