//! A program that is written anew from another.

use crate::{
    device::Device,
    dtype::DType,
    graph::{Op, Program, Recorded, SCALED_MATMUL, Source, Value},
    layout::Sizes,
    origin::Origin,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::BTreeMap;

pub(in crate::compiler) struct Draft {
    pub program: Program,
    /// By the node that is stored: its place in the program that was recorded.
    pub outputs: BTreeMap<usize, usize>,
    /// Given to the nodes that are added.
    pub(super) origin: Origin,
}

impl Default for Draft {
    fn default() -> Draft {
        Draft { program: Program { nodes: Vec::new() }, outputs: BTreeMap::new(), origin: Origin::current() }
    }
}

impl Draft {
    /// What the outputs need, with the composites expanded that make or take a value which `is_huge`.
    pub(super) fn expanded(program: &Program, stored: &[bool], is_huge: impl Fn(&Recorded) -> bool) -> Draft {
        let (mut draft, mut places, needed) = (Draft::default(), Vec::new(), program.needed_by(stored));
        let shown = |mut id: usize| {
            while program.nodes[id].op().is_some_and(Op::is_view) {
                id = program.nodes[id].inputs[0];
            }
            &program.nodes[id]
        };
        for (id, node) in program.nodes.iter().enumerate() {
            let inputs: SmallVec<[usize; 3]> = node.inputs.iter().map(|&input| places[input]).collect();
            draft.origin = node.origin;
            places.push(match node.op() {
                _ if !needed[id] => usize::MAX,
                Some(op @ Op::Composite(_))
                    if is_huge(node) || node.inputs.iter().map(|&at| shown(at)).any(&is_huge) =>
                {
                    draft.apply(op, inputs, node.shape.clone(), node.dtype)
                }
                _ => draft.push(Recorded { inputs, ..node.clone() }),
            });
            if stored[id] {
                draft.store(places[id], node, id);
            }
        }
        draft
    }

    /// By node: whether it is an output.
    pub fn stored(&self) -> Vec<bool> {
        (0..self.program.nodes.len()).map(|id| self.outputs.contains_key(&id)).collect()
    }

    /// Makes a node the output that `former` was. A view stands for it, as two outputs may now be one node.
    pub(super) fn store(&mut self, id: usize, former: &Recorded, recorded: usize) {
        let id = match self.outputs.contains_key(&id) || self.program.nodes[id].root != former.root {
            true => {
                let source = Source::Op { op: Op::Reshape, scalar: None };
                self.push(Recorded { source, inputs: [id].into_iter().collect(), ..former.clone() })
            }
            false => id,
        };
        self.outputs.insert(id, recorded);
    }

    pub(super) fn push(&mut self, node: Recorded) -> usize {
        self.program.nodes.push(node);
        self.program.nodes.len() - 1
    }

    pub(super) fn add(&mut self, source: Source, inputs: SmallVec<[usize; 3]>, shape: Sizes, dtype: DType) -> usize {
        let (origin, [held, root, asked, passed_over]) = (self.origin, [false; 4]);
        self.push(Recorded { source, inputs, shape, dtype, origin, held, root, asked, passed_over })
    }

    /// Adds what `build` records on stand-ins for these nodes.
    pub(super) fn record(&mut self, inputs: &[usize], build: impl FnOnce(&[Value]) -> Value) -> usize {
        let stand_in = |&id: &usize| {
            let Recorded { shape, dtype, .. } = &self.program.nodes[id];
            Value::leaf(Op::Placeholder(id), shape, *dtype, Device::Cpu)
        };
        let result = build(&inputs.iter().map(stand_in).collect::<Vec<_>>());
        self.splice(&result, &mut FxHashMap::default())
    }

    fn splice(&mut self, value: &Value, spliced: &mut FxHashMap<u64, usize>) -> usize {
        if let Some(&id) = spliced.get(&value.sequence) {
            return id;
        }
        let (op, inputs) = value.pending().expect("an expansion is built from stand-ins and constants");
        let inputs = inputs.iter().map(|input| self.splice(input, spliced)).collect();
        let id = self.apply(op, inputs, value.shape.clone(), value.dtype);
        spliced.insert(value.sequence, id);
        id
    }

    fn apply(&mut self, op: Op, inputs: SmallVec<[usize; 3]>, shape: Sizes, dtype: DType) -> usize {
        match op {
            Op::Placeholder(id) => id,
            // A library may take that one whole.
            Op::Composite(composite) if *composite != SCALED_MATMUL => {
                self.record(&inputs, |inputs| (composite.expand)(inputs).cast(dtype))
            }
            _ => self.add(Source::Op { op, scalar: None }, inputs, shape, dtype),
        }
    }
}
