//! Integer expressions for addresses, kept in a canonical form so that equal addresses compare equal.

use crate::layout::gcd;
use smallvec::{SmallVec, smallvec};
use std::{
    cmp::Ordering,
    hash::{Hash, Hasher},
    ops::{Add, Mul},
    sync::Arc,
};

/// A value of a kernel, by its place among them.
pub(crate) type Reg = usize;

/// `constant + Σ atom · coefficient`, with the atoms sorted and distinct.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Index {
    pub constant: i64,
    pub terms: SmallVec<[(Atom, i64); 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Atom {
    Var(Var, Extent),
    /// An integer that the kernel computes, with its least and greatest value.
    Value(Reg, i64, i64),
    /// The operand is never negative; likewise in `Mod`.
    Div(Arc<Index>, i64),
    Mod(Arc<Index>, i64),
    /// The operand where it is in `0..size`. Elsewhere any value in that range, as what it loads is masked.
    Guard(Arc<Index>, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Var {
    Row,
    Column,
    /// A schedule splits a column into `lanes · Vector + Lane`.
    Vector,
    Lane,
    /// Attention's schedule splits a row into these and a `Row` within its head.
    Batch,
    Head,
}

/// A variable's bound. It takes no part in comparisons, so that kernels which differ only in size are equal.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Extent(i64);

impl PartialEq for Extent {
    fn eq(&self, _: &Extent) -> bool {
        true
    }
}

impl Ord for Extent {
    fn cmp(&self, _: &Extent) -> Ordering {
        Ordering::Equal
    }
}

impl PartialOrd for Extent {
    fn partial_cmp(&self, other: &Extent) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Extent {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl From<i64> for Index {
    fn from(constant: i64) -> Index {
        Index { constant, terms: SmallVec::new() }
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Index {
        match atom.range() {
            (least, most) if least == most => least.into(),
            _ => Index { constant: 0, terms: smallvec![(atom, 1)] },
        }
    }
}

impl Add for Index {
    type Output = Index;

    fn add(mut self, other: Index) -> Index {
        self.constant += other.constant;
        for (atom, coefficient) in other.terms {
            match self.terms.binary_search_by(|(own, _)| own.cmp(&atom)) {
                Ok(at) => self.terms[at].1 += coefficient,
                Err(at) => self.terms.insert(at, (atom, coefficient)),
            }
        }
        self.terms.retain(|(_, coefficient)| *coefficient != 0);
        self
    }
}

impl Add<i64> for Index {
    type Output = Index;

    fn add(self, constant: i64) -> Index {
        Index { constant: self.constant + constant, ..self }
    }
}

impl Mul<i64> for Index {
    type Output = Index;

    fn mul(mut self, factor: i64) -> Index {
        if factor == 0 {
            return Index::default();
        }
        self.constant *= factor;
        self.terms.iter_mut().for_each(|(_, coefficient)| *coefficient *= factor);
        self
    }
}

impl Atom {
    fn range(&self) -> (i64, i64) {
        match *self {
            Atom::Var(_, Extent(extent)) => (0, extent - 1),
            Atom::Value(_, least, most) => (least, most),
            Atom::Div(ref operand, divisor) => {
                let (least, most) = operand.range();
                (least / divisor, most / divisor)
            }
            Atom::Mod(_, size) | Atom::Guard(_, size) => (0, size - 1),
        }
    }

    /// Whether it goes up by one as the variable does, apart from where it wraps.
    pub fn follows(&self, var: Var) -> bool {
        match self {
            Atom::Var(own, _) => *own == var,
            Atom::Mod(operand, _) => operand.uses(var),
            Atom::Value(..) | Atom::Div(..) | Atom::Guard(..) => false,
        }
    }

    pub fn operand(&self) -> Option<(&Index, i64)> {
        match self {
            Atom::Div(operand, number) | Atom::Mod(operand, number) | Atom::Guard(operand, number) => {
                Some((operand, *number))
            }
            Atom::Var(..) | Atom::Value(..) => None,
        }
    }
}

impl Index {
    pub fn var(var: Var, extent: usize) -> Index {
        Atom::Var(var, Extent(extent as i64)).into()
    }

    /// The address of a coordinate.
    pub fn linear(coordinate: &[Index], strides: &[i64]) -> Index {
        let terms = coordinate.iter().zip(strides).map(|(index, &stride)| index.clone() * stride);
        let mut sum = terms.fold(Index::default(), Add::add);
        while let Some(joined) = sum.join_digits() {
            sum = joined;
        }
        sum
    }

    /// The coordinate of a position among elements that have no gaps.
    pub fn coordinate(&self, sizes: &[usize], strides: &[i64]) -> Vec<Index> {
        sizes.iter().zip(strides).map(|(&size, &stride)| self.div(stride).rem(size as i64)).collect()
    }

    /// The least and the greatest value.
    pub fn range(&self) -> (i64, i64) {
        self.terms.iter().fold((self.constant, self.constant), |(least, most), (atom, coefficient)| {
            let (low, high) = atom.range();
            let (a, b) = (low * coefficient, high * coefficient);
            (least + a.min(b), most + a.max(b))
        })
    }

    pub fn is_within(&self, size: i64) -> bool {
        let (least, most) = self.range();
        least >= 0 && most < size
    }

    pub fn div(&self, divisor: i64) -> Index {
        let (whole, rest) = self.split(divisor);
        whole
            + if rest.is_within(divisor) {
                Index::default()
            } else if let Some((factor, high, _)) = rest.factor(divisor) {
                high.div(divisor / factor)
            } else {
                match rest.as_atom() {
                    Some(Atom::Div(operand, inner)) => operand.div(inner * divisor),
                    Some(Atom::Mod(operand, size)) if size % divisor == 0 => operand.div(divisor).rem(size / divisor),
                    _ => Atom::Div(Arc::new(rest), divisor).into(),
                }
            }
    }

    pub fn rem(&self, size: i64) -> Index {
        let (_, rest) = self.split(size);
        if rest.is_within(size) {
            return rest;
        }
        if let Some((factor, high, low)) = rest.factor(size) {
            return high.rem(size / factor) * factor + low;
        }
        match rest.as_atom() {
            Some(Atom::Mod(operand, outer)) if outer % size == 0 => operand.rem(size),
            _ => Atom::Mod(Arc::new(rest), size).into(),
        }
    }

    pub fn guard(&self, size: i64) -> Index {
        let (least, most) = self.range();
        if self.is_within(size) {
            self.clone()
        } else if most < 0 || least >= size {
            Index::default()
        } else if let Some((factor, high, low)) = self.factor(size) {
            high.guard(size / factor) * factor + low
        } else {
            Atom::Guard(Arc::new(self.clone()), size).into()
        }
    }

    /// `(whole, rest)` such that this is `whole · unit + rest`, and the least `rest` is in `0..unit`.
    fn split(&self, unit: i64) -> (Index, Index) {
        let (mut whole, mut rest) = (Index::default(), Index::from(self.constant));
        for (atom, coefficient) in &self.terms {
            match coefficient % unit {
                0 => whole.terms.push((atom.clone(), coefficient / unit)),
                _ => rest.terms.push((atom.clone(), *coefficient)),
            }
        }
        let carry = rest.range().0.div_euclid(unit);
        (whole + carry, rest + -carry * unit)
    }

    /// `(factor, high, low)` such that this is `high · factor + low`, `low` is in `0..factor`, and `factor` divides `n`.
    fn factor(&self, n: i64) -> Option<(i64, Index, Index)> {
        let factors = self.terms.iter().map(|(_, coefficient)| gcd(*coefficient, n)).filter(|&factor| factor > 1);
        factors
            .map(|factor| (factor, self.split(factor)))
            .find_map(|(factor, (high, low))| low.is_within(factor).then_some((factor, high, low)))
    }

    pub fn as_atom(&self) -> Option<&Atom> {
        match &*self.terms {
            [(atom, 1)] if self.constant == 0 => Some(atom),
            _ => None,
        }
    }

    /// Rewrites one `x % n + n · (x / n)` as `x`, or one `x % n + n · (x / n % m)` as `x % (n · m)`.
    fn join_digits(&self) -> Option<Index> {
        self.terms.iter().find_map(|(low, coefficient)| {
            let Atom::Mod(whole, size) = low else { return None };
            let quotient = whole.div(*size);
            let mut higher = self.terms.iter().filter(|(_, other)| *other == coefficient * size).map(|(atom, _)| atom);
            let (high, joined) = higher.find_map(|high| match high {
                _ if quotient.as_atom() == Some(high) => Some((high, Index::clone(whole))),
                Atom::Mod(operand, digits) if **operand == quotient => Some((high, whole.rem(size * digits))),
                _ => None,
            })?;
            let terms = self.terms.iter().filter(|(atom, _)| atom != low && atom != high).cloned().collect();
            Some(Index { constant: self.constant, terms } + joined * *coefficient)
        })
    }

    /// Whether any atom, however deep, passes the test.
    pub fn any(&self, test: &mut impl FnMut(&Atom) -> bool) -> bool {
        self.terms.iter().any(|(atom, _)| test(atom) || atom.operand().is_some_and(|(operand, _)| operand.any(test)))
    }

    pub fn uses(&self, var: Var) -> bool {
        self.any(&mut |atom| matches!(atom, Atom::Var(used, _) if *used == var))
    }

    pub fn steps_by_one(&self, var: Var) -> bool {
        self.terms.iter().any(|(atom, step)| *step == 1 && atom.follows(var))
    }

    /// This with each column written as `lanes · Vector + Lane`.
    pub fn in_lanes(&self, lanes: usize) -> Index {
        self.with_column(&|columns| {
            Index::var(Var::Vector, columns.div_ceil(lanes)) * lanes as i64 + Index::var(Var::Lane, lanes)
        })
    }

    /// This with each column replaced by what `column` gives for the number of them.
    pub fn with_column(&self, column: &impl Fn(usize) -> Index) -> Index {
        self.with(Var::Column, column)
    }

    /// Likewise for any variable.
    pub fn with(&self, var: Var, replace: &impl Fn(usize) -> Index) -> Index {
        self.terms.iter().fold(self.constant.into(), |sum: Index, (atom, coefficient)| {
            let replaced = match *atom {
                Atom::Var(own, Extent(extent)) if own == var => replace(extent as usize),
                Atom::Var(..) | Atom::Value(..) => atom.clone().into(),
                Atom::Div(ref operand, divisor) => operand.with(var, replace).div(divisor),
                Atom::Mod(ref operand, size) => operand.with(var, replace).rem(size),
                Atom::Guard(ref operand, size) => operand.with(var, replace).guard(size),
            };
            sum + replaced * *coefficient
        })
    }

    /// The value at lane zero and the step from lane to lane, if that step is constant.
    pub fn along_lanes(&self, differs_by_lane: impl Fn(Reg) -> bool) -> Option<(Index, i64)> {
        let mut first = self.clone();
        let lane = first.terms.iter().position(|(atom, _)| matches!(atom, Atom::Var(Var::Lane, _)));
        let step = lane.map_or(0, |at| first.terms.remove(at).1);
        let varies = first.any(&mut |atom| match *atom {
            Atom::Var(var, _) => var == Var::Lane,
            Atom::Value(reg, ..) => differs_by_lane(reg),
            _ => false,
        });
        (!varies).then_some((first, step))
    }

    /// Its value, where `leaf` gives those of the variables and registers. A guard wraps, so that it keeps its step.
    pub fn evaluate(&self, leaf: &impl Fn(&Atom) -> i64) -> i64 {
        let value = |atom: &Atom| match atom {
            Atom::Var(..) | Atom::Value(..) => leaf(atom),
            Atom::Div(operand, divisor) => operand.evaluate(leaf) / divisor,
            Atom::Mod(operand, size) => operand.evaluate(leaf) % size,
            Atom::Guard(operand, size) => operand.evaluate(leaf).rem_euclid(*size),
        };
        self.constant + self.terms.iter().map(|(atom, coefficient)| value(atom) * coefficient).sum::<i64>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::row_major;

    #[test]
    fn a_coordinate_flattens_back_to_its_position() {
        for sizes in [&[2, 3, 4][..], &[7, 1, 5, 6], &[16, 1024, 12, 64]] {
            let (position, strides) = (Index::var(Var::Column, sizes.iter().product()), row_major(sizes));
            assert_eq!(Index::linear(&position.coordinate(sizes, &strides), &strides), position);
        }
    }

    #[test]
    fn simplified_quotients_and_remainders_keep_their_values() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let (rows, columns) = (rng.usize(1..7), rng.usize(1..25));
            let mut index = Index::var(Var::Row, rows) * columns as i64 + Index::var(Var::Column, columns);
            let mut values: Vec<i64> = (0..(rows * columns) as i64).collect();
            for _ in 0..4 {
                let (factor, shift, n, divide) = (rng.i64(-4..7), rng.i64(-9..9), rng.i64(1..13), rng.bool());
                let scaled = index * factor + shift;
                index = if divide { scaled.div(n) } else { scaled.rem(n) };
                for value in &mut values {
                    let scaled = *value * factor + shift;
                    *value = if divide { scaled.div_euclid(n) } else { scaled.rem_euclid(n) };
                }
            }
            for form in [index.in_lanes(4), index] {
                for (position, &expected) in values.iter().enumerate() {
                    let (row, column) = ((position / columns) as i64, (position % columns) as i64);
                    let leaf = |atom: &Atom| match atom {
                        Atom::Var(Var::Row, _) => row,
                        Atom::Var(Var::Vector, _) => column / 4,
                        Atom::Var(Var::Lane, _) => column % 4,
                        _ => column,
                    };
                    assert_eq!(form.evaluate(&leaf), expected, "{form:?}");
                }
            }
        }
    }
}
