//! Writes the kernel of a group of stages, inlining all that lies between them and the stages that they read.

use super::{
    Atom, Class, Domain, Effect, Index, Instr, Kernel, Reg, Store, Var,
    kernel::Definition,
    terms::{Id, Kind, Term, Terms},
};
use crate::{
    DType,
    graph::{MapOp, Op, Value},
    layout,
    origin::Origin,
};
use rustc_hash::FxHashMap;

/// What a pointer of the kernel points at: `offset` elements into a stored term or a slot.
pub(super) struct Argument {
    pub term: Id,
    pub offset: i64,
}

pub(super) struct Lowering<'a> {
    terms: &'a Terms,
    staged: &'a [bool],
    rows: usize,
    columns: usize,
    pub kernel: Kernel,
    pub arguments: Vec<Argument>,
    pub origins: Vec<Origin>,
    /// This kernel's own stages. Grouping has made sure that each is read only where it was computed.
    stages: FxHashMap<Id, Reg>,
    inlined: FxHashMap<(Id, Vec<Index>), Reg>,
    defined: FxHashMap<(Instr, DType), Reg>,
}

/// The term over whose elements a stage's threads range.
pub(super) fn swept(terms: &Terms, stage: Id) -> &Term {
    let term = &terms[stage];
    match term.kind {
        Kind::RowReduce(_) | Kind::Partial(_) => &terms[term.inputs[0]],
        Kind::Op(Op::Assign) => &terms[term.inputs[1]],
        Kind::Op(Op::Scatter { .. }) => &terms[term.inputs[2]],
        _ => term,
    }
}

impl<'a> Lowering<'a> {
    pub fn new(terms: &'a Terms, staged: &'a [bool], domain: Domain, extent: usize) -> Lowering<'a> {
        let (rows, columns) = match domain {
            Domain::Flat => (1, extent),
            Domain::Grid { columns, .. } => (extent, columns),
        };
        Lowering {
            terms,
            staged,
            rows,
            columns,
            kernel: Kernel { domain, values: Vec::new(), stores: Vec::new(), arguments: Vec::new(), is_general: false },
            arguments: Vec::new(),
            origins: Vec::new(),
            stages: FxHashMap::default(),
            inlined: FxHashMap::default(),
            defined: FxHashMap::default(),
        }
    }

    /// Computes a stage, and writes it to memory if `stored`.
    pub fn stage(&mut self, id: Id, stored: bool) {
        let (term, swept) = (&self.terms[id], swept(self.terms, id));
        let (row, column) = (Index::var(Var::Row, self.rows), Index::var(Var::Column, self.columns));
        let (position, effect) = match swept.numel() == self.rows * self.columns {
            true => (row.clone() * self.columns as i64 + column.clone(), Effect::Element),
            false => (row.clone(), Effect::Row),
        };
        let at = match term.kind {
            Kind::RowReduce(_) | Kind::Partial(_) => {
                position.coordinate(&swept.shape, &layout::row_major(&swept.shape))
            }
            _ => position.coordinate(&swept.shape, &swept.dense_strides()),
        };
        self.note(term.origin);
        let (value, address, effect) = match term.kind {
            Kind::RowReduce(fold) => {
                let element = self.value(term.inputs[0], &at);
                (self.define(Instr::Reduce(fold, element), term.dtype), row, Effect::Row)
            }
            Kind::Partial(fold) => (self.value(term.inputs[0], &at), column, Effect::Partial(fold)),
            Kind::Op(Op::Assign) => (self.value(term.inputs[1], &at), self.assigned_address(term, at), effect),
            Kind::Op(Op::Scatter { dim, add }) => {
                let value = self.value(term.inputs[2], &at);
                let (mask, target) = self.redirect(term, dim as usize, term.shape[dim as usize], at);
                (value, Index::linear(&target, &term.strides), Effect::Scatter { mask, add })
            }
            _ => (self.compute(id, &at), Index::linear(&at, &term.strides), effect),
        };
        self.stages.insert(id, value);
        if stored {
            let argument = self.argument(id, 0, term.dtype);
            self.kernel.stores.push(Store { argument, address, value, effect });
        }
    }

    /// Each load's term and address.
    pub fn reads(&self) -> impl Iterator<Item = (Id, Index)> + '_ {
        self.kernel.values.iter().filter_map(|value| match &value.instr {
            Instr::Load { argument, address } => {
                let Argument { term, offset } = self.arguments[*argument];
                Some((term, address.clone() + offset))
            }
            _ => None,
        })
    }

    fn value(&mut self, id: Id, at: &[Index]) -> Reg {
        if let Some(&reg) = self.stages.get(&id) {
            return reg;
        }
        if self.staged[id] {
            return self.load(id, Index::linear(at, &self.terms[id].strides), self.terms[id].dtype);
        }
        let key = (id, at.to_vec());
        if let Some(&reg) = self.inlined.get(&key) {
            return reg;
        }
        let reg = self.compute(id, at);
        self.inlined.insert(key, reg);
        reg
    }

    fn compute(&mut self, id: Id, at: &[Index]) -> Reg {
        let term = &self.terms[id];
        let position = || Index::linear(at, &layout::row_major(&term.shape));
        match term.kind {
            Kind::Slot(_) => self.load(id, Index::default(), term.dtype.computed_in()),
            Kind::Copy | Kind::Piece => self.value(term.inputs[0], at),
            Kind::Window => {
                let (base, offset) = term.window.expect("a window has a base");
                self.load(base, Index::linear(at, &term.strides) + offset, term.dtype)
            }
            Kind::SerialReduce(fold) => {
                let source = term.inputs[0];
                let steps = 0..self.terms[source].shape[1] as i64;
                let elements: Vec<Reg> = steps.map(|step| self.value(source, &[at[0].clone(), step.into()])).collect();
                self.note(term.origin);
                elements[1..].iter().fold(elements[0], |sum, &next| self.map(fold.combiner(), &[sum, next], term.dtype))
            }
            Kind::Op(Op::Constant(bits)) => self.define(Instr::Constant(bits), term.dtype),
            Kind::Op(Op::Iota) => self.define(Instr::Position(position()), term.dtype),
            Kind::Op(Op::Random) => {
                let key = self.value(term.inputs[0], &[]);
                self.define(Instr::Random { key, position: position() }, term.dtype)
            }
            Kind::Op(Op::Map(op)) => {
                let operands: Vec<Reg> = term.inputs.iter().map(|&input| self.broadcast(input, at)).collect();
                self.note(term.origin);
                self.map(op, &operands, term.dtype)
            }
            Kind::Op(Op::Gather { dim }) => {
                let size = self.terms[term.inputs[0]].shape[dim as usize];
                let (mask, target) = self.redirect(term, dim as usize, size, at.to_vec());
                let element = self.value(term.inputs[0], &target);
                self.note(term.origin);
                self.or_zero(mask, element, term.dtype)
            }
            Kind::Op(Op::Concat { dim }) => self.concat(term, dim as usize, at),
            Kind::Op(op) => self.view(op, term, at),
            _ => unreachable!("{:?} is always a stage", term.kind),
        }
    }

    fn broadcast(&mut self, id: Id, at: &[Index]) -> Reg {
        let shape = &self.terms[id].shape;
        let aligned = at[at.len() - shape.len()..].iter().zip(shape);
        let at: Vec<Index> = aligned.map(|(index, &size)| if size == 1 { 0.into() } else { index.clone() }).collect();
        self.value(id, &at)
    }

    fn view(&mut self, op: Op, term: &Term, at: &[Index]) -> Reg {
        let (id, source) = (term.inputs[0], &self.terms[term.inputs[0]]);
        let mut at = at.to_vec();
        let dim = match op {
            Op::Expand => return self.broadcast(id, &at),
            Op::Reshape => {
                let position = Index::linear(&at, &layout::row_major(&term.shape));
                return self.value(id, &position.coordinate(&source.shape, &layout::row_major(&source.shape)));
            }
            Op::Permute(order) => {
                let places = layout::inverse(&order.order(at.len()));
                return self.value(id, &places.iter().map(|&place| at[place].clone()).collect::<Vec<_>>());
            }
            Op::Slice { dim, start, step } => {
                let dim = dim as usize;
                let start = term.inputs.get(1).map_or(start.into(), |&slot| {
                    let (least, most) = Value::slice_starts(source.shape[dim], step, term.shape[dim]);
                    Index::from(Atom::Value(self.value(slot, &[]), least, most))
                });
                at[dim] = at[dim].clone() * step + start;
                dim
            }
            Op::Unfold { dim, step, dilation } => {
                let dim = dim as usize;
                at[dim] = at.remove(dim + 1) * dilation + at[dim].clone() * step;
                dim
            }
            _ => unreachable!("{op:?} is always a stage, or was expanded"),
        };
        self.if_inside(id, dim, at, |lowering| lowering.define(Instr::Constant(0), term.dtype))
    }

    fn concat(&mut self, term: &Term, dim: usize, at: &[Index]) -> Reg {
        let (mut start, mut result) = (0, None);
        self.note(term.origin);
        for &part in &term.inputs {
            let mut at = at.to_vec();
            at[dim] = at[dim].clone() + -start;
            start += self.terms[part].shape[dim] as i64;
            let earlier =
                |lowering: &mut Self| result.unwrap_or_else(|| lowering.define(Instr::Constant(0), term.dtype));
            result = Some(self.if_inside(part, dim, at, earlier));
        }
        result.expect("a concatenation has parts")
    }

    /// The term's element if `at[dim]` is inside it, else what `outside` gives.
    fn if_inside(&mut self, id: Id, dim: usize, mut at: Vec<Index>, outside: impl FnOnce(&mut Self) -> Reg) -> Reg {
        let (index, size) = (at[dim].clone(), self.terms[id].shape[dim] as i64);
        if index.is_within(size) {
            return self.value(id, &at);
        }
        let (outside, (least, most)) = (outside(self), index.range());
        if most < 0 || least >= size {
            return outside;
        }
        at[dim] = index.guard(size);
        let (inside, mask) = (self.value(id, &at), self.define(Instr::Inside { index, size }, DType::Bool));
        self.map(MapOp::Select, &[mask, inside, outside], self.terms[id].dtype)
    }

    /// Whether a gather's or scatter's index is valid here, and the coordinate that it leads to: a safe one if not.
    fn redirect(&mut self, term: &Term, dim: usize, size: usize, mut at: Vec<Index>) -> (Reg, Vec<Index>) {
        let mut index = self.value(term.inputs[1], &at);
        if self.kernel.values[index].dtype != DType::I64 {
            index = self.map(MapOp::Cast, &[index], DType::I64);
        }
        let ticket = self.value(term.inputs[term.inputs.len() - 1], &[]);
        let valid = self.define(Instr::Check { index, size: size as i64, ticket }, DType::Bool);
        at[dim] = Atom::Value(self.or_zero(valid, index, DType::I64), 0, size as i64 - 1).into();
        (valid, at)
    }

    fn assigned_address(&mut self, term: &Term, mut at: Vec<Index>) -> Index {
        let source = &self.terms[term.inputs[1]];
        let partial = (0..at.len()).filter(|&dim| source.shape[dim] < term.shape[dim]);
        for (dim, &start) in partial.zip(&term.inputs[2..]) {
            let room = (term.shape[dim] - source.shape[dim]) as i64;
            at[dim] = at[dim].clone() + Index::from(Atom::Value(self.value(start, &[]), 0, room));
        }
        Index::linear(&at, &term.strides)
    }

    fn or_zero(&mut self, mask: Reg, value: Reg, dtype: DType) -> Reg {
        let zero = self.define(Instr::Constant(0), dtype);
        self.map(MapOp::Select, &[mask, value, zero], dtype)
    }

    fn map(&mut self, op: MapOp, operands: &[Reg], dtype: DType) -> Reg {
        self.define(Instr::Map(op, operands.into()), dtype)
    }

    /// The constant part of a term's first address goes into its pointer, so that slices share one kernel.
    fn load(&mut self, id: Id, address: Index, dtype: DType) -> Reg {
        let known = self.arguments.iter().position(|argument| argument.term == id);
        let argument = known.unwrap_or_else(|| {
            let start = if address.range().0 == address.constant { address.constant.max(0) } else { 0 };
            self.argument(id, start, dtype)
        });
        self.define(Instr::Load { argument, address: address + -self.arguments[argument].offset }, dtype)
    }

    fn argument(&mut self, term: Id, offset: i64, dtype: DType) -> usize {
        self.arguments.push(Argument { term, offset });
        self.kernel.arguments.push(dtype);
        self.arguments.len() - 1
    }

    fn define(&mut self, instr: Instr, dtype: DType) -> Reg {
        let values = &mut self.kernel.values;
        *self.defined.entry((instr.clone(), dtype)).or_insert_with(|| {
            let mut class = match instr.index() {
                Some(index) if index.uses(Var::Column) => Class::Element,
                Some(index) if index.uses(Var::Row) => Class::Row,
                _ => Class::Scalar,
            };
            let mut phase = 0;
            for operand in instr.operands() {
                class = class.max(values[operand].class);
                phase = phase.max(values[operand].phase);
            }
            if let Instr::Reduce(..) = instr {
                (class, phase) = (Class::Row, phase + 1);
            }
            values.push(Definition { instr, dtype, class, phase });
            values.len() - 1
        })
    }

    fn note(&mut self, origin: Origin) {
        if !self.origins.contains(&origin) {
            self.origins.push(origin);
        }
    }
}
