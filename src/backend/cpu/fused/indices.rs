//! Compiles an index to vector loops over rows, runs or elements: the fewest lanes from which it can be had.

use super::{
    super::simd::widest,
    compile::{Compiler, Key},
    geometry::{Geometry, Level, Shape},
    instruction::{Action, Array, Integers},
    table::{self, TABLED_COLUMNS, Table},
    walk::{Linear, Walk},
};
use crate::{
    dtype::DType,
    ir::index::{Atom, Index, Var},
    layout::gcd,
};
use std::slice;

/// Below this, a quotient is exact in `f64`, which divides many times faster.
const EXACT_IN_F64: i64 = 1 << 50;

impl Compiler<'_> {
    /// The walk, and its starts if it has any. With a `mask`, it has, at that level or a higher one.
    pub fn walk(&mut self, index: &Index, mask: Option<Level>) -> (Walk, Option<Array>) {
        if mask.is_none() && index.terms.iter().all(|(atom, _)| matches!(atom, Atom::Var(..))) {
            return (Walk::Linear(Linear::new(index)), None);
        }
        let least = mask.unwrap_or(Level::Scalar);
        let mut levels = [Level::Row, Level::Run].into_iter().filter(|&level| level >= least);
        let stepped = levels.find_map(|level| Some((level, self.along(index, level)?)));
        let (level, (first, step)) = stepped.unwrap_or((Level::Element, (index.clone(), 0)));
        let starts = self.integers(&first);
        let level = if step == 0 { self.level(starts).max(least) } else { level };
        (Walk::Stepped { level, step }, Some(self.spread(starts, level)))
    }

    /// Where each row starts, and the offsets from there, if that spares an index for each element.
    pub fn tabled(&mut self, index: &Index) -> Option<(Array, Table)> {
        let Geometry { shape, columns, height, .. } = *self.geometry;
        if shape == Shape::OneRow || !TABLED_COLUMNS.contains(&columns) || self.in_runs(index).is_some() {
            return None;
        }
        let [rest, of_column] = table::split(index).filter(|[_, of_column]| !of_column.terms.is_empty())?;
        let starts = self.integers(&self.along(&rest, Level::Row)?.0);
        Some((self.spread(starts, Level::Row), Table::new(&of_column, columns, height)))
    }

    /// The index at the start of each row or run, and its step, if that is constant.
    fn along(&self, index: &Index, level: Level) -> Option<(Index, i64)> {
        let Geometry { columns, period, .. } = *self.geometry;
        let lanes = if level == Level::Row { Some(columns) } else { (period < columns).then_some(period) };
        index.in_lanes(lanes?).along_lanes(|reg| self.level(self.value(reg)) > level)
    }

    /// Whether different columns never meet at this address.
    pub fn parts_columns(&self, address: &Index) -> bool {
        self.along(address, Level::Row).is_some_and(|(first, step)| {
            let spacing = first.terms.iter().fold(0, |spacing, term| gcd(spacing, term.1));
            step != 0 && (spacing == 0 || spacing.abs() > step.abs() * (self.geometry.columns as i64 - 1))
        })
    }

    /// The index's values.
    pub fn integers(&mut self, index: &Index) -> Array {
        if let Some(&known) = self.known.get(&Key::Index(index.clone())) {
            return known;
        }
        let array = match (index.as_atom(), self.in_runs(index)) {
            (Some(&Atom::Value(reg, ..)), _) => self.value(reg),
            (_, Some((first, 0))) => self.integers(&first),
            (Some(atom), _) if atom.operand().is_some() => self.atom(atom),
            _ => self.sum(index),
        };
        self.known.insert(Key::Index(index.clone()), array);
        array
    }

    /// Whether the index is in `0..size`.
    pub fn inside(&mut self, index: &Index, size: i64) -> Array {
        let period = self.geometry.period as i64;
        let is_aligned = |first: &Index| {
            first.terms.iter().map(|term| term.1).chain([first.constant, size]).all(|n| n % period == 0)
        };
        let index = match self.in_runs(index) {
            // Then a run is inside as a whole, or not at all.
            Some((first, 1)) if self.geometry.shape == Shape::Folded && is_aligned(&first) => self.integers(&first),
            _ => self.integers(index),
        };
        self.combine(Action::Integers(INSIDE, size), DType::Bool, &[index])
    }

    /// An index of columns as one of runs.
    fn in_runs(&self, index: &Index) -> Option<(Index, i64)> {
        index.uses(Var::Column).then(|| self.along(index, Level::Row).or_else(|| self.along(index, Level::Run)))?
    }

    fn atom(&mut self, atom: &Atom) -> Array {
        let (operand, number) = atom.operand().expect("the atom is no leaf");
        let function = match (atom, operand.range().1 < EXACT_IN_F64) {
            (Atom::Div(..), true) => QUOTIENT,
            (Atom::Div(..), false) => WIDE_QUOTIENT,
            (Atom::Mod(..), true) => REMAINDER,
            (Atom::Mod(..), false) => WIDE_REMAINDER,
            _ => GUARD,
        };
        let operand = self.integers(operand);
        self.combine(Action::Integers(function, number), DType::I64, &[operand])
    }

    fn sum(&mut self, index: &Index) -> Array {
        let linear = Linear::new(index);
        let by_runs = index.terms.iter().any(|term| matches!(term.0, Atom::Var(Var::Vector, _)));
        let (level, moves) = (Walk::Linear(linear).level(), Walk::Linear(linear).moves(self.geometry));
        let level = if by_runs { Level::Run } else { level };
        let start = self.push(Action::Position(linear), level, size_of::<i64>(), &[], moves);

        let others = index.terms.iter().filter(|(atom, _)| !matches!(atom, Atom::Var(..)));
        let mut terms: Vec<(Array, i64)> =
            others.map(|(atom, coefficient)| (self.integers(&atom.clone().into()), *coefficient)).collect();
        terms.sort_by_key(|&(array, _)| self.level(array));
        terms.into_iter().fold(start, |sum, (array, coefficient)| {
            self.combine(Action::Integers(ADD_MULTIPLE, coefficient), DType::I64, &[sum, array])
        })
    }
}

macro_rules! integers {
    (|$x:ident, $y:pat_param, $n:ident| -> $result:ty $body:block) => {{
        #[inline(always)]
        fn over(target: &mut [$result], xs: &[i64], ys: &[i64], $n: i64) {
            target.iter_mut().zip(xs).zip(ys).for_each(|((result, &$x), &$y)| *result = $body);
        }
        unsafe fn run(target: *mut u8, operands: [*const i64; 2], n: i64, count: usize) {
            // SAFETY: the caller gives `count` lanes of each, and a target that is apart from them.
            let (target, [xs, ys]) = unsafe {
                (slice::from_raw_parts_mut(target.cast(), count), operands.map(|x| slice::from_raw_parts(x, count)))
            };
            widest(
                #[inline(always)]
                || over(target, xs, ys, n),
            );
        }
        run
    }};
}

pub(super) const INSIDE: Integers = integers!(|x, _, n| -> u8 { (0..n).contains(&x).into() });
const GUARD: Integers = integers!(|x, _, n| -> i64 { if (0..n).contains(&x) { x } else { 0 } });
const ADD_MULTIPLE: Integers = integers!(|x, y, n| -> i64 { x.wrapping_add(y.wrapping_mul(n)) });
const QUOTIENT: Integers = integers!(|x, _, n| -> i64 { quotient(x, n) });
const REMAINDER: Integers = integers!(|x, _, n| -> i64 { x - quotient(x, n) * n });
const WIDE_QUOTIENT: Integers = integers!(|x, _, n| -> i64 { x / n });
const WIDE_REMAINDER: Integers = integers!(|x, _, n| -> i64 { x % n });

/// Of an `x` in `0..EXACT_IN_F64`.
#[inline(always)]
fn quotient(x: i64, n: i64) -> i64 {
    // From this power of two on, the low bits of an `f64` are an integer, and converting needs no instruction.
    const WHOLE: f64 = (1u64 << 52) as f64;
    let x = f64::from_bits(WHOLE.to_bits() | x as u64) - WHOLE;
    ((((x + 0.5) * (1.0 / n as f64)).floor() + WHOLE).to_bits() ^ WHOLE.to_bits()) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quotient_is_exact_on_both_sides_of_a_multiple() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let [n, x] = [(); 2].map(|()| (rng.i64(1..EXACT_IN_F64) >> rng.u32(0..50)).max(1));
            for x in [x, x / n * n, (x / n * n - 1).max(0), EXACT_IN_F64 - 1] {
                assert_eq!(quotient(x, n), x / n, "{x} / {n}");
            }
        }
    }
}
