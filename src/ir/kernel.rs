//! Kernel IR: what one launch computes at each point of its domain, with no threads.

use super::{
    index::{Atom, Index, Reg, Var},
    op::{Combiner, MapOp, Merge},
};
use crate::dtype::DType;
use smallvec::SmallVec;

/// An epilogue runs while its product's sums fill the registers, and is compiled in several copies.
pub(crate) const EPILOGUE_VALUES: usize = 96;

/// Equal kernels do the same on any extent, so they can share a launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub domain: Domain,
    /// Each follows its operands.
    pub values: Vec<Definition>,
    pub stores: Vec<Store>,
    /// The element type behind each pointer. An argument is read or written, never both.
    pub arguments: Vec<DType>,
    /// Set if its text must not depend on its sizes, so that one compiled kernel serves them all.
    pub dynamic: Option<Dynamic>,
}

/// The numbers in its indices and its constants are parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dynamic {
    /// So is the length of its rows.
    pub columns: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Domain {
    /// A single row, as long as the extent.
    Flat,
    /// As many rows as the extent. A split reduction deals them out to `chunks` sets, in any way.
    Rows { columns: usize, chunks: Option<usize> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Definition {
    pub instr: Instr,
    pub dtype: DType,
    pub uniformity: Uniformity,
    /// How many reductions, one after another, come before it.
    pub phase: usize,
}

/// What a value varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Uniformity {
    Scalar,
    Row,
    Element,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Instr {
    Constant(u64),
    Load {
        argument: usize,
        address: Index,
    },
    Position(Index),
    /// Word `position % 4` of the Philox block `position / 4`.
    Random {
        key: Reg,
        position: Index,
    },
    /// Whether the index is in `0..size`.
    Inside {
        index: Index,
        size: i64,
    },
    /// Whether the user's index is in `0..size`. If not, it is reported under `ticket`.
    Check {
        index: Reg,
        size: i64,
        ticket: Reg,
    },
    Map(MapOp, SmallVec<[Reg; 3]>),
    /// Along the row.
    Reduce(Combiner, Reg),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub argument: usize,
    pub address: Index,
    pub value: Reg,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Effect {
    /// One for each element, to an address of its own.
    Element,
    /// One for each row.
    Row,
    /// One for each element where `mask` holds. Addresses may repeat.
    Scatter { mask: Reg, merge: Merge },
    /// Folded down the rows of a chunk, and stored at `chunk · columns + column`.
    SplitReduce(Combiner),
}

/// One sweep along a row.
#[derive(Default)]
pub(crate) struct Phase {
    /// Values of the row, computed first.
    pub before: Vec<Reg>,
    /// Values of each element.
    pub elements: Vec<Reg>,
    /// The reductions that this sweep accumulates.
    pub reductions: Vec<Reg>,
}

impl Index {
    /// The computed values that it reads.
    pub fn regs(&self) -> SmallVec<[Reg; 3]> {
        let mut regs = SmallVec::new();
        self.any(&mut |atom| {
            if let Atom::Value(reg, ..) = atom {
                regs.push(*reg);
            }
            false
        });
        regs
    }
}

impl Instr {
    fn index_mut(&mut self) -> Option<&mut Index> {
        match self {
            Instr::Load { address: index, .. }
            | Instr::Position(index)
            | Instr::Random { position: index, .. }
            | Instr::Inside { index, .. } => Some(index),
            Instr::Constant(_) | Instr::Check { .. } | Instr::Map(..) | Instr::Reduce(..) => None,
        }
    }

    pub fn index(&self) -> Option<&Index> {
        match self {
            Instr::Load { address: index, .. }
            | Instr::Position(index)
            | Instr::Random { position: index, .. }
            | Instr::Inside { index, .. } => Some(index),
            Instr::Constant(_) | Instr::Check { .. } | Instr::Map(..) | Instr::Reduce(..) => None,
        }
    }

    pub fn operands(&self) -> SmallVec<[Reg; 3]> {
        let mut regs = self.index().map(Index::regs).unwrap_or_default();
        match self {
            Instr::Random { key: reg, .. } | Instr::Reduce(_, reg) => regs.push(*reg),
            Instr::Check { index, ticket, .. } => regs.extend([*index, *ticket]),
            Instr::Map(_, operands) => regs.extend_from_slice(operands),
            Instr::Constant(_) | Instr::Load { .. } | Instr::Position(_) | Instr::Inside { .. } => {}
        }
        regs
    }
}

impl Store {
    pub fn operands(&self) -> SmallVec<[Reg; 3]> {
        let mut regs = self.address.regs();
        regs.push(self.value);
        if let Effect::Scatter { mask, .. } = self.effect {
            regs.push(mask);
        }
        regs
    }
}

impl Domain {
    pub fn chunks(self) -> Option<usize> {
        match self {
            Domain::Flat => None,
            Domain::Rows { chunks, .. } => chunks,
        }
    }

    /// The length of a row, unless it is flat.
    pub fn columns(self) -> Option<usize> {
        match self {
            Domain::Flat => None,
            Domain::Rows { columns, .. } => Some(columns),
        }
    }
}

impl Kernel {
    pub fn is_dynamic(&self) -> bool {
        self.dynamic.is_some()
    }

    pub fn writes(&self, argument: usize) -> bool {
        self.stores.iter().any(|store| store.argument == argument)
    }

    pub fn scatters(&self) -> bool {
        self.stores.iter().any(|store| matches!(store.effect, Effect::Scatter { .. }))
    }

    /// Each one's argument, combiner and dtype.
    pub fn split_reductions(&self) -> impl Iterator<Item = (usize, Combiner, DType)> {
        self.stores.iter().filter_map(|store| match store.effect {
            Effect::SplitReduce(combiner) => Some((store.argument, combiner, self.values[store.value].dtype)),
            _ => None,
        })
    }

    pub fn reduces_rows(&self) -> bool {
        self.values.iter().any(|value| matches!(value.instr, Instr::Reduce(..)))
    }

    /// A flat kernel's own position. No small extent may simplify it, as one epilogue is to serve all sizes.
    pub fn own_address() -> Index {
        Index::var(Var::Column, 1 << 30)
    }

    /// Of a flat epilogue: the product's own element, which it loads from its first argument.
    pub fn given(&self) -> Reg {
        let own = Instr::Load { argument: 0, address: Kernel::own_address() };
        self.values.iter().position(|value| value.instr == own).expect("an epilogue reads its product")
    }

    /// The same on so many rows, laid end to end. It reduces and stores nothing by row.
    pub fn flattened(&self, rows: usize) -> Kernel {
        let mut flat = Kernel { domain: Domain::Flat, ..self.clone() };
        let Some(columns) = self.domain.columns() else { return flat };
        let position = Index::var(Var::Column, rows * columns);
        flat.values
            .iter_mut()
            .filter(|value| value.uniformity == Uniformity::Row)
            .for_each(|value| value.uniformity = Uniformity::Element);
        let indices = flat.values.iter_mut().filter_map(|value| value.instr.index_mut());
        for index in indices.chain(flat.stores.iter_mut().map(|store| &mut store.address)) {
            let replaced =
                index.with_column(&|_| position.rem(columns as i64)).with(Var::Row, &|_| position.div(columns as i64));
            *index = Index::linear(&[replaced], &[1]);
        }
        flat
    }

    /// The values that are the same throughout, in order.
    pub fn scalars(&self) -> impl Iterator<Item = Reg> + '_ {
        (0..self.values.len()).filter(|&reg| self.values[reg].uniformity == Uniformity::Scalar)
    }

    /// Whether one sweep along each row is all that it does with the elements, as in a vector times a matrix.
    pub fn only_reduces_rows(&self) -> bool {
        self.reduces_rows()
            && self.values.iter().all(|value| value.phase <= 1)
            && self.stores.iter().all(|store| store.effect == Effect::Row)
    }

    /// The sweeps along a row. All stores follow the last, so that an output may overwrite an input.
    ///
    /// In a `resident` row an element's values last from phase to phase. Otherwise each phase redoes those it needs.
    pub fn phases(&self, resident: bool) -> Vec<Phase> {
        let last = self.values.iter().map(|value| value.phase).max().unwrap_or(0);
        let mut phases: Vec<Phase> = (0..=last).map(|_| Phase::default()).collect();
        for (reg, value) in self.values.iter().enumerate() {
            match (&value.instr, value.uniformity) {
                (Instr::Reduce(..), _) => phases[value.phase - 1].reductions.push(reg),
                (_, Uniformity::Row) => phases[value.phase].before.push(reg),
                (_, Uniformity::Element) if resident => phases[value.phase].elements.push(reg),
                _ => {}
            }
        }
        if !resident {
            for (at, phase) in phases.iter_mut().enumerate() {
                let reduced = phase.reductions.iter().flat_map(|&reg| self.values[reg].instr.operands());
                let stored = self.stores.iter().filter(|_| at == last).flat_map(Store::operands);
                phase.elements = self.elements_behind(reduced.chain(stored).collect());
            }
        }
        phases
    }

    fn elements_behind(&self, mut wanted: Vec<Reg>) -> Vec<Reg> {
        let mut needed = vec![false; self.values.len()];
        while let Some(reg) = wanted.pop() {
            if self.values[reg].uniformity == Uniformity::Element && !std::mem::replace(&mut needed[reg], true) {
                wanted.extend(self.values[reg].instr.operands());
            }
        }
        (0..needed.len()).filter(|&reg| needed[reg]).collect()
    }
}
