//! Turns a program into terms: composites expanded, repeats merged, and each op in the form that a kernel takes.

use super::{
    Capabilities, Program, Source,
    terms::{Id, Ids, Kind, Terms},
};
use crate::{
    DType, Device,
    graph::{Op, Value},
    layout::{self, Sizes, Strides},
};
use rustc_hash::{FxHashMap, FxHashSet};

/// A concatenation of this many parts or fewer is a choice among loads, which fuses into whatever reads it.
const INLINE_PARTS: usize = 4;

/// A node that the plan stores, and the term whose memory holds it.
pub(super) struct Stored {
    pub node: usize,
    pub term: Id,
    pub strides: Strides,
    pub bytes: usize,
    /// It was asked for, and is not just held.
    pub is_root: bool,
}

pub(super) struct Importer {
    pub terms: Terms,
    pub capabilities: Capabilities,
    /// The copies of matrices with zeros added, by source and shape.
    pub padded: FxHashMap<(Id, Sizes), Id>,
}

pub(super) fn import(program: &Program, stored: &[bool], capabilities: Capabilities) -> (Terms, Vec<Stored>) {
    let mut needed = stored.to_vec();
    for (id, node) in program.nodes.iter().enumerate().rev() {
        if needed[id] {
            node.inputs.iter().for_each(|&input| needed[input] = true);
        }
    }

    let mut importer = Importer { terms: Terms::new(), capabilities, padded: FxHashMap::default() };
    let mut imported = vec![Id::MAX; program.nodes.len()];
    let (mut results, mut taken) = (Vec::new(), FxHashSet::default());
    for (id, node) in program.nodes.iter().enumerate().filter(|(id, _)| needed[*id]) {
        importer.terms.origin = node.origin;
        let mut inputs: Ids = node.inputs.iter().map(|&input| imported[input]).collect();
        imported[id] = match node.source {
            Source::Input { index, ref strides } => {
                importer.terms.push(Kind::Input(index), &[], &node.shape, node.dtype, strides.clone())
            }
            Source::Op { op: Op::Scalar(_), slot: Some(slot) } => {
                importer.terms.generate(Kind::Slot(slot), &[], &node.shape, node.dtype)
            }
            Source::Op { op, slot } => {
                inputs.extend(slot.map(|slot| importer.terms.generate(Kind::Slot(slot), &[], &[], DType::I64)));
                importer.op(op, &inputs, &node.shape, node.dtype)
            }
        };
        if stored[id] {
            let (term, strides) = importer.own_memory(imported[id], &taken);
            taken.insert(term);
            results.push(Stored { node: id, term, strides, bytes: node.bytes(), is_root: node.root });
        }
    }
    (importer.terms, results)
}

impl Importer {
    pub fn op(&mut self, op: Op, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let terms = &mut self.terms;
        match op {
            Op::Constant(_) | Op::Iota | Op::Random => terms.generate(Kind::Op(op), inputs, shape, dtype),
            Op::Placeholder(id) => id,
            Op::Scalar(_) => unreachable!("a run-time scalar has a slot, and an expansion has none"),
            Op::Map(_) => terms.compute(Kind::Op(op), inputs, shape, dtype),
            Op::Reshape => terms.reshape(inputs[0], shape),
            Op::Permute(order) => terms.permute(inputs[0], &order.order(shape.len())),
            Op::Expand | Op::Slice { .. } | Op::Unfold { .. } => terms.view(op, inputs, shape),
            Op::Contiguous => terms.copy(inputs[0], layout::row_major(shape)),
            Op::Reduce { fold, axes } => self.reduce(fold, axes, inputs[0]),
            Op::Gather { .. } => terms.compute(Kind::Op(op), inputs, shape, dtype),
            Op::Scatter { .. } | Op::Assign => self.update(op, inputs),
            Op::Concat { dim } => match terms.adjoining(dim as usize, inputs, shape) {
                Some(window) => window,
                None if inputs.len() <= INLINE_PARTS => terms.compute(Kind::Op(op), inputs, shape, dtype),
                None => self.join(dim as usize, inputs, shape, dtype),
            },
            Op::Matmul { tf32 } => self.matmul(tf32, inputs, shape, dtype),
            Op::Attention(attention, part) => self.attention(attention, part, inputs),
            Op::Convolution(convolution, part) => self.convolution(convolution, part, inputs, shape),
            Op::Scan(fold) => self.scan(fold, inputs[0]),
            Op::Argsort { descending } => self.argsort(descending, inputs[0]),
            Op::Custom(source) => self.custom(source, inputs, shape, dtype),
            Op::Formula(formula) => self.expand(inputs, |inputs| (formula.expand)(inputs).cast(dtype)),
        }
    }

    /// Imports what `build` records on stand-ins for these terms.
    pub fn expand(&mut self, inputs: &[Id], build: impl FnOnce(&[Value]) -> Value) -> Id {
        let stand_in =
            |&id: &Id| Value::leaf(Op::Placeholder(id), &self.terms[id].shape, self.terms[id].dtype, Device::Cpu);
        let result = build(&inputs.iter().map(stand_in).collect::<Vec<_>>());
        self.splice(&result, &mut FxHashMap::default())
    }

    fn splice(&mut self, value: &Value, spliced: &mut FxHashMap<u64, Id>) -> Id {
        if let Some(&id) = spliced.get(&value.sequence) {
            return id;
        }
        let (op, inputs) = value.pending().expect("an expansion is built from stand-ins and constants");
        let inputs: Ids = inputs.iter().map(|input| self.splice(input, spliced)).collect();
        let id = self.op(op, &inputs, &value.shape, value.dtype);
        spliced.insert(value.sequence, id);
        id
    }

    /// Writes into a copy of the base. When nothing else needs the base, `place` makes that copy free.
    fn update(&mut self, op: Op, inputs: &[Id]) -> Id {
        let mut inputs = Ids::from_slice(inputs);
        inputs[0] = self.terms.private_copy(inputs[0]);
        let base = &self.terms[inputs[0]];
        let (shape, dtype, strides) = (base.shape.clone(), base.dtype, base.strides.clone());
        let id = self.terms.push(Kind::Op(op), &inputs, &shape, dtype, strides);
        self.terms.list[id].home = (inputs[0], 0);
        id
    }

    pub fn join(&mut self, dim: usize, parts: &[Id], shape: &[usize], dtype: DType) -> Id {
        let strides = self.terms.strides_like(parts, shape);
        let join = self.terms.list.len() + parts.len();
        let (mut pieces, mut start) = (Vec::new(), 0);
        for &part in parts {
            let shape = self.terms[part].shape.clone();
            let piece = self.terms.push(Kind::Piece, &[part], &shape, dtype, strides.clone());
            self.terms.list[piece].home = (join, start * strides[dim]);
            start += shape[dim] as i64;
            pieces.push(piece);
        }
        self.terms.push(Kind::Join, &pieces, shape, dtype, strides)
    }

    /// A term with memory of its own that holds exactly these elements, and their strides in it.
    fn own_memory(&mut self, id: Id, taken: &FxHashSet<Id>) -> (Id, Strides) {
        let term = &self.terms[id];
        let strides = term.dense_strides();
        let fills = |base: Id| {
            let owner = &self.terms[base];
            !matches!(owner.kind, Kind::Input(_)) && !taken.contains(&base) && owner.numel() == term.numel()
        };
        match term.window {
            Some((base, 0)) if fills(base) && layout::same_strides(&term.shape, &term.strides, &strides) => {
                (base, strides)
            }
            _ => (self.terms.private_copy(id), strides),
        }
    }
}
