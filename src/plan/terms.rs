//! The planner's own graph: each distinct computation once, with the layout that it would have in memory.

use super::Routine;
use crate::{
    DType,
    graph::{Fold, Op, Permutation},
    layout::{self, Sizes, Strides},
    origin::Origin,
};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

pub(super) type Id = usize;
pub(super) type Ids = SmallVec<[Id; 3]>;

/// Lowering recurses through inlined terms, so their depth is bounded.
pub(super) const MAX_DEPTH: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Input(usize),
    Slot(usize),
    /// A primitive as the graph defines it. A slot, if it has one, is its last input.
    Op(Op),
    /// `[rows, columns]` to `[rows, 1]`, by the threads of a row.
    RowReduce(Fold),
    /// The same, unrolled where it is used.
    SerialReduce(Fold),
    /// `[rows, columns]` to `[chunks, columns]`.
    Partial(Fold),
    /// Its input, stored with this term's strides.
    Copy,
    /// A copy into a part of a `Join`'s storage.
    Piece,
    Join,
    /// Has no value. What it writes are its `Result`s, or windows on them.
    Call(Routine),
    Result,
    /// The elements that its strides and `window` pick from the memory of an input or a result.
    Window,
}

pub(super) struct Term {
    pub kind: Kind,
    pub inputs: Ids,
    pub shape: Sizes,
    pub dtype: DType,
    /// Exact if there is a `window`; otherwise only a hint at the order of dimensions.
    pub strides: Strides,
    /// The term in whose memory these elements lie if that one is stored, and the offset of the first.
    pub window: Option<(Id, i64)>,
    /// The term that owns the memory that this is stored in, and the offset.
    pub home: (Id, i64),
    /// What the chain of views that ends here adds to the depth of lowering.
    view_depth: usize,
    pub origin: Origin,
}

impl Term {
    pub fn numel(&self) -> usize {
        layout::numel(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    pub fn is_view(&self) -> bool {
        self.kind == Kind::Window || matches!(self.kind, Kind::Op(op) if op.is_view())
    }

    /// A reshape that strides cannot express multiplies the size of address expressions, so it counts for more.
    pub fn depth(&self) -> usize {
        if self.kind == Kind::Op(Op::Reshape) && self.window.is_none() { 10 } else { 1 }
    }

    pub fn memory_order(&self) -> Sizes {
        layout::memory_order(&self.shape, &self.strides)
    }

    /// Strides without gaps in this term's order of dimensions.
    pub fn dense_strides(&self) -> Strides {
        layout::dense(&self.shape, &self.memory_order())
    }
}

pub(super) struct Terms {
    pub list: Vec<Term>,
    /// Given to the terms that are added.
    pub origin: Origin,
    /// By call.
    pub outputs: FxHashMap<Id, Ids>,
    known: FxHashMap<(Kind, Ids, Sizes, DType, Strides), Id>,
}

impl std::ops::Index<Id> for Terms {
    type Output = Term;

    fn index(&self, id: Id) -> &Term {
        &self.list[id]
    }
}

impl Terms {
    pub fn new() -> Terms {
        Terms {
            list: Vec::new(),
            origin: Origin::current(),
            outputs: FxHashMap::default(),
            known: FxHashMap::default(),
        }
    }

    /// Adds a term that is distinct from all others.
    pub fn push(&mut self, kind: Kind, inputs: &[Id], shape: &[usize], dtype: DType, strides: Strides) -> Id {
        let id = self.list.len();
        let (inputs, shape, origin) = (Ids::from_slice(inputs), Sizes::from_slice(shape), self.origin);
        let (window, home) = (Some((id, 0)), (id, 0));
        self.list.push(Term { kind, inputs, shape, dtype, strides, window, home, view_depth: 0, origin });
        id
    }

    /// Adds a term, or finds the one that computes the same.
    pub fn add(&mut self, kind: Kind, inputs: &[Id], shape: &[usize], dtype: DType, strides: Strides) -> Id {
        let key = (kind, Ids::from_slice(inputs), Sizes::from_slice(shape), dtype, strides.clone());
        if let Some(&id) = self.known.get(&key) {
            return id;
        }
        let id = self.push(kind, inputs, shape, dtype, strides);
        self.known.insert(key, id);
        id
    }

    /// Adds a term that is computed from its position alone, and so has no layout to pass on.
    pub fn generate(&mut self, kind: Kind, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let id = self.add(kind, inputs, shape, dtype, smallvec![0; shape.len()]);
        self.list[id].window = None;
        id
    }

    /// Adds a term whose order of dimensions is that of the first operand that spans the most of them.
    pub fn compute(&mut self, kind: Kind, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let strides = self.strides_like(inputs, shape);
        self.add(kind, inputs, shape, dtype, strides)
    }

    pub fn strides_like(&self, operands: &[Id], shape: &[usize]) -> Strides {
        let spans = |term: &Term, dim: usize| term.shape[dim] > 1 && term.strides[dim] != 0;
        let spanned = |term: &&Term| (0..shape.len()).filter(|&dim| spans(term, dim)).count();
        let models = operands.iter().map(|&id| &self[id]).filter(|term| term.shape.len() == shape.len());
        let Some(model) = models.rev().max_by_key(spanned) else { return layout::row_major(shape) };
        let mut order = model.memory_order();
        // A dimension that the model is repeated along follows the one before it, as a window follows its axis.
        for dim in (0..shape.len()).filter(|&dim| shape[dim] > 1 && !spans(model, dim)) {
            order.retain(|other| *other != dim);
            let before = (0..dim).rfind(|&other| shape[other] > 1);
            order.insert(order.iter().position(|&other| Some(other) == before).map_or(0, |at| at + 1), dim);
        }
        layout::dense(shape, &order)
    }

    pub fn copy(&mut self, source: Id, strides: Strides) -> Id {
        let (shape, dtype) = (self[source].shape.clone(), self[source].dtype);
        self.add(Kind::Copy, &[source], &shape, dtype, strides)
    }

    /// A copy that nothing else shares.
    pub fn private_copy(&mut self, source: Id) -> Id {
        let (shape, dtype) = (self[source].shape.clone(), self[source].dtype);
        self.push(Kind::Copy, &[source], &shape, dtype, self[source].dense_strides())
    }

    pub fn reshape(&mut self, source: Id, shape: &[usize]) -> Id {
        match &self[source] {
            term if *term.shape == *shape => source,
            term if term.kind == Kind::Op(Op::Reshape) => self.reshape(term.inputs[0], shape),
            _ => self.view(Op::Reshape, &[source], shape),
        }
    }

    pub fn permute(&mut self, source: Id, order: &[usize]) -> Id {
        let term = &self[source];
        if let Kind::Op(Op::Permute(first)) = term.kind {
            let first = first.order(order.len());
            return self.permute(term.inputs[0], &order.iter().map(|&dim| first[dim]).collect::<Sizes>());
        }
        if order.is_sorted() {
            return source;
        }
        let shape: Sizes = order.iter().map(|&dim| term.shape[dim]).collect();
        self.view(Op::Permute(Permutation::new(order)), &[source], &shape)
    }

    /// `inputs` is the source and, for a slice whose start varies, the slot.
    pub fn view(&mut self, op: Op, inputs: &[Id], shape: &[usize]) -> Id {
        let mut inputs = Ids::from_slice(inputs);
        if self[inputs[0]].view_depth >= MAX_DEPTH / 2 {
            inputs[0] = self.copy(inputs[0], self[inputs[0]].dense_strides());
        }
        let source = &self[inputs[0]];
        let (strides, shift) = view_strides(op, source, shape);
        let shift = shift.filter(|_| inputs.len() == 1);
        let window = source.window.zip(shift).map(|((base, offset), shift)| (base, offset + shift));
        let depth = source.view_depth;
        let id = self.add(Kind::Op(op), &inputs, shape, source.dtype, strides);
        self.list[id].window = window;
        self.list[id].view_depth = depth + self[id].depth();
        id
    }

    pub fn window(&mut self, base: Id, offset: i64, shape: &[usize], strides: Strides) -> Id {
        let id = self.push(Kind::Window, &[base], shape, self[base].dtype, strides);
        self.list[id].window = Some((base, offset));
        id
    }

    /// The concatenation as one window, if its parts already lie one after another in a library's result.
    pub fn adjoining(&mut self, dim: usize, parts: &[Id], shape: &[usize]) -> Option<Id> {
        let (first, (base, start)) = (&self[parts[0]], self[parts[0]].window?);
        let mut strides = first.strides.clone();
        if first.shape[dim] == 1 {
            strides[dim] = self[*parts.get(1)?].window?.1 - start;
        }
        let mut next = start;
        let adjoin = parts.iter().map(|&id| &self[id]).all(|part| {
            let fits = part.window == Some((base, next)) && layout::same_strides(&part.shape, &part.strides, &strides);
            next += part.shape[dim] as i64 * strides[dim];
            fits
        });
        (adjoin && strides[dim] > 0 && self[base].kind == Kind::Result)
            .then(|| self.window(base, start, shape, strides))
    }

    /// The stages that write a stored term.
    pub fn producers(&self, id: Id) -> Ids {
        match self[id].kind {
            Kind::Input(_) | Kind::Slot(_) => Ids::new(),
            Kind::Result | Kind::Join => self[id].inputs.clone(),
            _ => smallvec![id],
        }
    }
}

/// A view's strides and, if they describe it exactly, how far its first element is from the source's.
fn view_strides(op: Op, source: &Term, shape: &[usize]) -> (Strides, Option<i64>) {
    let mut strides = source.strides.clone();
    let inside = |dim: usize, index: i64| (0..source.shape[dim] as i64).contains(&index);
    let last = |dim: usize| shape[dim] as i64 - 1;
    match op {
        Op::Reshape => match layout::reshaped(&source.shape, &strides, shape) {
            Some(strides) => (strides, Some(0)),
            None => (layout::row_major(shape), None),
        },
        Op::Expand => {
            let kept = source.shape.iter().zip(strides).map(|(&size, stride)| if size == 1 { 0 } else { stride });
            (std::iter::repeat_n(0, shape.len() - source.shape.len()).chain(kept).collect(), Some(0))
        }
        Op::Permute(order) => (order.order(shape.len()).iter().map(|&dim| strides[dim]).collect(), Some(0)),
        Op::Slice { dim, start, step } => {
            let (dim, stride) = (dim as usize, strides[dim as usize]);
            let exact = inside(dim, start) && inside(dim, start + last(dim) * step);
            strides[dim] = if exact { stride * step } else { stride };
            (strides, exact.then_some(start * stride))
        }
        Op::Unfold { dim, step, dilation } => {
            let (dim, stride) = (dim as usize, strides[dim as usize]);
            let (across, within) = (last(dim) * step, last(dim + 1) * dilation);
            strides[dim] = stride * step;
            strides.insert(dim + 1, stride * dilation);
            (strides, [across, within, across + within].iter().all(|&corner| inside(dim, corner)).then_some(0))
        }
        _ => unreachable!("{op:?} is no view"),
    }
}
