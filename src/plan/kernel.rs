//! The one description of a generated kernel, which every back end prints or interprets.

use super::{Atom, Index};
use crate::{
    DType,
    graph::{Fold, MapOp},
};
use smallvec::SmallVec;

/// A value of a kernel, by its place in [`Kernel::values`].
pub(crate) type Reg = usize;

/// Equal kernels do the same on any extent, so they can share a launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub domain: Domain,
    /// Each follows its operands.
    pub values: Vec<Definition>,
    pub stores: Vec<Store>,
    /// The element type behind each pointer. An argument is read or written, never both.
    pub arguments: Vec<DType>,
    /// Its text must not depend on its sizes, so that one compiled kernel serves them all.
    pub is_general: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Domain {
    /// A single row, as long as the extent.
    Flat,
    /// As many rows as the extent. Column partials deal them out to `chunks` sets, as the back end likes.
    Grid { columns: usize, chunks: Option<usize> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Definition {
    pub instr: Instr,
    pub dtype: DType,
    pub class: Class,
    /// How many reductions, one after another, come before it.
    pub phase: usize,
}

/// What a value varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Class {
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
    Reduce(Fold, Reg),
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
    Scatter { mask: Reg, add: bool },
    /// Folded down the rows of a chunk, and stored at `chunk · columns + column`.
    Partial(Fold),
}

/// One sweep along a row.
#[derive(Default)]
pub(crate) struct Pass {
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

impl Kernel {
    pub fn writes(&self, argument: usize) -> bool {
        self.stores.iter().any(|store| store.argument == argument)
    }

    pub fn scatters(&self) -> bool {
        self.stores.iter().any(|store| matches!(store.effect, Effect::Scatter { .. }))
    }

    pub fn reduces_rows(&self) -> bool {
        self.values.iter().any(|value| matches!(value.instr, Instr::Reduce(..)))
    }

    /// The values that are the same throughout, in order.
    pub fn scalars(&self) -> impl Iterator<Item = Reg> + '_ {
        (0..self.values.len()).filter(|&reg| self.values[reg].class == Class::Scalar)
    }

    /// The sweeps along a row. All stores follow the last, so that an output may overwrite an input.
    ///
    /// In a `resident` row an element's values last from pass to pass. Otherwise each pass redoes those it needs.
    pub fn passes(&self, resident: bool) -> Vec<Pass> {
        let last = self.values.iter().map(|value| value.phase).max().unwrap_or(0);
        let mut passes: Vec<Pass> = (0..=last).map(|_| Pass::default()).collect();
        for (reg, value) in self.values.iter().enumerate() {
            match (&value.instr, value.class) {
                (Instr::Reduce(..), _) => passes[value.phase - 1].reductions.push(reg),
                (_, Class::Row) => passes[value.phase].before.push(reg),
                (_, Class::Element) if resident => passes[value.phase].elements.push(reg),
                _ => {}
            }
        }
        if !resident {
            for (phase, pass) in passes.iter_mut().enumerate() {
                let reduced = pass.reductions.iter().flat_map(|&reg| self.values[reg].instr.operands());
                let stored = self.stores.iter().filter(|_| phase == last).flat_map(Store::operands);
                pass.elements = self.elements_behind(reduced.chain(stored).collect());
            }
        }
        passes
    }

    fn elements_behind(&self, mut wanted: Vec<Reg>) -> Vec<Reg> {
        let mut needed = vec![false; self.values.len()];
        while let Some(reg) = wanted.pop() {
            if self.values[reg].class == Class::Element && !std::mem::replace(&mut needed[reg], true) {
                wanted.extend(self.values[reg].instr.operands());
            }
        }
        (0..needed.len()).filter(|&reg| needed[reg]).collect()
    }
}
