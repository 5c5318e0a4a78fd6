//! Kernel IR: the order of values and their types, that each index is in range, and that each element has one writer.

use super::{Verdict, agree, map_types};
use crate::{
    dtype::DType,
    ir::{
        index::{Atom, Index, Reg, Var},
        kernel::{Definition, Domain, Effect, Instr, Kernel, Store, Uniformity},
    },
};
use smallvec::SmallVec;
use std::ops::Range;

/// The domain of one item. A kernel's indices carry only the bounds of the largest.
#[derive(Clone, Copy)]
struct Points {
    rows: usize,
    columns: usize,
}

impl Kernel {
    /// Checks what holds for any item.
    pub fn verify(&self) -> Verdict {
        for (reg, value) in self.values.iter().enumerate() {
            self.verify_value(reg, value).map_err(|fault| format!("%{reg}: {fault}"))?;
        }
        let mut stores = self.stores.iter();
        stores.try_for_each(|store| self.verify_store(store).map_err(|fault| format!("{store}: {fault}")))
    }

    /// Checks the addresses of an item, given those of each argument that are in its buffer. It may point into the middle.
    pub fn verify_item(&self, extent: usize, bounds: &[Range<i64>]) -> Verdict {
        let (points, chunks) = match self.domain {
            Domain::Flat => (Points { rows: 1, columns: extent }, 1),
            Domain::Rows { columns, chunks } => (Points { rows: extent, columns }, chunks.unwrap_or(1)),
        };
        if points.rows * points.columns == 0 {
            return Ok(());
        }
        let within = |argument: usize, address: &Index, past: usize| {
            let ((least, most), bounds) = (points.range(address), &bounds[argument]);
            let most = most + past as i64;
            let fits = bounds.contains(&least) && bounds.contains(&most);
            ensure!(fits, "a{argument}[{address}] reaches {least} to {most} of {bounds:?}");
            Ok(())
        };
        for value in &self.values {
            if let Instr::Load { argument, address } = &value.instr {
                within(*argument, address, 0)?;
            }
        }
        for store in &self.stores {
            let (writers, past) = match store.effect {
                Effect::Element => (Some(points.rows * points.columns), 0),
                Effect::Row => (Some(points.rows), 0),
                Effect::SplitReduce(_) => (Some(points.columns), (chunks - 1) * points.columns),
                Effect::Scatter { .. } => (None, 0),
            };
            within(store.argument, &store.address, past)?;
            let is_alone = writers.is_none_or(|writers| self.tells_apart(&store.address, writers, points));
            ensure!(is_alone, "{store}: an element has several writers");
        }
        Ok(())
    }

    fn verify_value(&self, reg: Reg, value: &Definition) -> Verdict {
        let (instr, operands) = (&value.instr, value.instr.operands());
        ensure!(operands.iter().all(|&operand| operand < reg), "it does not follow its operands");
        let dtype = |reg: Reg| self.values[reg].dtype;
        let is_typed = match *instr {
            Instr::Constant(_) | Instr::Position(_) => true,
            Instr::Load { argument, .. } => {
                ensure!(!self.writes(argument), "a{argument} is both read and written");
                self.arguments.get(argument) == Some(&value.dtype)
            }
            Instr::Random { key, .. } => dtype(key).is_integer() && value.dtype.is_integer(),
            Instr::Inside { .. } => value.dtype == DType::Bool,
            Instr::Check { index, ticket, .. } => {
                (dtype(index), dtype(ticket), value.dtype) == (DType::I64, DType::I64, DType::Bool)
            }
            Instr::Map(op, _) => {
                map_types(op, &operands.iter().map(|&reg| dtype(reg)).collect::<SmallVec<[_; 4]>>(), value.dtype)?;
                true
            }
            Instr::Reduce(_, element) => {
                ensure!(self.domain != Domain::Flat, "a flat domain has no rows to reduce");
                agree(dtype(element), value.dtype)
            }
        };
        ensure!(is_typed, "the types of `{value}` do not agree");
        instr.index().map_or(Ok(()), |index| self.verify_index(index))?;

        let earlier = operands.iter().map(|&reg| (self.values[reg].uniformity, self.values[reg].phase));
        let own = (instr.index().map_or(Uniformity::Scalar, |index| self.uniformity(index)), 0);
        let (uniformity, phase) = earlier.fold(own, |a, b| (a.0.max(b.0), a.1.max(b.1)));
        let due = if let Instr::Reduce(..) = instr { (Uniformity::Row, phase + 1) } else { (uniformity, phase) };
        ensure!((value.uniformity, value.phase) == due, "its uniformity and phase should be {due:?}");
        Ok(())
    }

    fn verify_store(&self, store: &Store) -> Verdict {
        ensure!(store.operands().iter().all(|&reg| reg < self.values.len()), "an operand is no value");
        let value = &self.values[store.value];
        let is_typed = self.arguments.get(store.argument).is_some_and(|&dtype| agree(dtype, value.dtype));
        ensure!(is_typed, "the argument does not hold {}", value.dtype);
        let same = self.stores.iter().filter(|other| other.argument == store.argument);
        ensure!(same.count() == 1, "an element has several writers");
        match store.effect {
            Effect::Element => {}
            Effect::Row => {
                let most = value.uniformity.max(self.uniformity(&store.address));
                ensure!(most <= Uniformity::Row, "it varies along the row");
            }
            Effect::Scatter { mask, .. } => ensure!(self.values[mask].dtype == DType::Bool, "its mask is not bool"),
            Effect::SplitReduce(_) => {
                ensure!(matches!(self.domain, Domain::Rows { chunks: Some(_), .. }), "the domain has no chunks");
            }
        }
        self.verify_index(&store.address)
    }

    fn verify_index(&self, index: &Index) -> Verdict {
        let is_wrong = index.any(&mut |atom| match atom {
            Atom::Var(var, _) => !(*var == Var::Column || (*var == Var::Row && self.domain != Domain::Flat)),
            Atom::Value(reg, ..) => !self.values[*reg].dtype.is_integer(),
            Atom::Div(operand, divisor) | Atom::Mod(operand, divisor) => *divisor <= 0 || operand.range().0 < 0,
            Atom::Guard(_, size) => *size <= 0,
        });
        ensure!(!is_wrong, "{index} is not an index of this domain");
        Ok(())
    }

    fn uniformity(&self, index: &Index) -> Uniformity {
        index.terms.iter().map(|(atom, _)| self.atom_uniformity(atom)).max().unwrap_or(Uniformity::Scalar)
    }

    fn atom_uniformity(&self, atom: &Atom) -> Uniformity {
        match atom {
            Atom::Var(Var::Row, _) => Uniformity::Row,
            Atom::Var(..) => Uniformity::Element,
            Atom::Value(reg, ..) => self.values[*reg].uniformity,
            Atom::Div(operand, _) | Atom::Mod(operand, _) | Atom::Guard(operand, _) => self.uniformity(operand),
        }
    }

    /// Whether the address is a number in mixed radix, whose digits come from the position and can count the writers.
    /// That proves a linear address distinct. With quotients and remainders, the digits are trusted to be independent.
    fn tells_apart(&self, address: &Index, writers: usize, points: Points) -> bool {
        let mut digits: SmallVec<[(i64, i64); 4]> = SmallVec::new();
        for (atom, coefficient) in &address.terms {
            let (least, most) = points.atom_range(atom);
            match atom {
                _ if least == most || self.atom_uniformity(atom) == Uniformity::Scalar => {}
                Atom::Value(..) | Atom::Guard(..) => return false,
                Atom::Var(..) | Atom::Div(..) | Atom::Mod(..) => digits.push((coefficient.abs(), most - least)),
            }
        }
        digits.sort_unstable();
        let counted = digits.iter().try_fold((0, 1i64), |(reach, count), &(unit, span)| {
            (unit > reach).then(|| (reach + unit * span, count.saturating_mul(span + 1)))
        });
        counted.is_some_and(|(_, count)| count >= writers as i64)
    }
}

impl Points {
    fn range(self, index: &Index) -> (i64, i64) {
        index.terms.iter().fold((index.constant, index.constant), |(least, most), (atom, coefficient)| {
            let (low, high) = self.atom_range(atom);
            let (a, b) = (low * coefficient, high * coefficient);
            (least + a.min(b), most + a.max(b))
        })
    }

    fn atom_range(self, atom: &Atom) -> (i64, i64) {
        match *atom {
            Atom::Var(Var::Row, _) => (0, self.rows as i64 - 1),
            Atom::Var(..) => (0, self.columns as i64 - 1),
            Atom::Value(_, least, most) => (least, most),
            Atom::Div(ref operand, divisor) => {
                let (least, most) = self.range(operand);
                (least / divisor, most / divisor)
            }
            Atom::Mod(_, size) | Atom::Guard(_, size) => (0, size - 1),
        }
    }
}
