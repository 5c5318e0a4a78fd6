//! The domain and the arguments, then a line for each value and each store. `r` is the row, and `c` the column.

use super::{constant, list, names};
use crate::ir::{
    index::{Atom, Index, Var},
    kernel::{Definition, Domain, Effect, Instr, Kernel, Store},
};
use std::fmt::{self, Display};

impl Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arguments = self.arguments.iter().enumerate().map(|(at, dtype)| format!("a{at}: {dtype}"));
        write!(f, "kernel({}): {}", list(arguments), self.domain)?;
        writeln!(f, "{}", if self.is_dynamic() { ", dynamic" } else { "" })?;
        self.values.iter().enumerate().try_for_each(|(reg, value)| writeln!(f, "  %{reg} = {value}"))?;
        self.stores.iter().try_for_each(|store| writeln!(f, "  {store}"))
    }
}

impl Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Domain::Flat => write!(f, "flat c < n"),
            Domain::Rows { columns, chunks: None } => write!(f, "rows r < n, c < {columns}"),
            Domain::Rows { columns, chunks: Some(chunks) } => write!(f, "rows r < n, c < {columns}, {chunks} chunks"),
        }
    }
}

impl Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.instr {
            Instr::Constant(bits) => write!(f, "{}", constant(*bits, self.dtype)),
            Instr::Load { argument, address } => write!(f, "load a{argument}[{address}]"),
            Instr::Position(index) => write!(f, "position {index}"),
            Instr::Random { key, position } => write!(f, "random %{key}, {position}"),
            Instr::Inside { index, size } => write!(f, "inside {index}, {size}"),
            Instr::Check { index, size, ticket } => write!(f, "check %{index}, {size}, %{ticket}"),
            Instr::Map(op, operands) => write!(f, "{op} {}", names(operands)),
            Instr::Reduce(combiner, reg) => write!(f, "reduce {combiner} %{reg} over c"),
        }?;
        write!(f, ": {}", self.dtype)
    }
}

impl Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operands = format!("a{}[{}], %{}", self.argument, self.address, self.value);
        match self.effect {
            Effect::Element => write!(f, "store {operands}"),
            Effect::Row => write!(f, "store_row {operands}"),
            Effect::Scatter { mask, merge } => write!(f, "{merge} {operands} if %{mask}"),
            Effect::SplitReduce(combiner) => write!(f, "split_reduce {combiner} {operands} over r"),
        }
    }
}

impl Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(atom, coefficient): &(Atom, i64)| match (coefficient.abs(), atom) {
            (_, Atom::Div(..) | Atom::Mod(..)) if self.as_atom().is_some() => atom.to_string(),
            (1, Atom::Div(..) | Atom::Mod(..)) => format!("({atom})"),
            (factor, Atom::Div(..) | Atom::Mod(..)) => format!("{factor}({atom})"),
            (1, _) => atom.to_string(),
            (factor, Atom::Var(..)) => format!("{factor}{atom}"),
            (factor, Atom::Value(..) | Atom::Guard(..)) => format!("{factor}*{atom}"),
        };
        let constant = (self.constant != 0 || self.terms.is_empty()).then_some(self.constant);
        let terms = self.terms.iter().map(|each| (each.1 < 0, term(each)));
        let mut all = terms.chain(constant.map(|constant| (constant < 0, constant.abs().to_string()))).enumerate();
        all.try_for_each(|(at, (is_negative, text))| match (at, is_negative) {
            (0, false) => write!(f, "{text}"),
            (0, true) => write!(f, "-{text}"),
            (_, false) => write!(f, " + {text}"),
            (_, true) => write!(f, " - {text}"),
        })
    }
}

impl Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grouped = |index: &Index| match index.as_atom() {
            Some(_) => index.to_string(),
            None => format!("({index})"),
        };
        match self {
            Atom::Var(Var::Row, _) => write!(f, "r"),
            Atom::Var(Var::Column, _) => write!(f, "c"),
            Atom::Var(Var::Batch, _) => write!(f, "b"),
            Atom::Var(Var::Head, _) => write!(f, "h"),
            Atom::Var(Var::Vector, _) => write!(f, "v"),
            Atom::Var(Var::Lane, _) => write!(f, "l"),
            Atom::Value(reg, ..) => write!(f, "%{reg}"),
            Atom::Div(operand, divisor) => write!(f, "{} / {divisor}", grouped(operand)),
            Atom::Mod(operand, size) => write!(f, "{} mod {size}", grouped(operand)),
            Atom::Guard(operand, size) => write!(f, "guard({operand}, {size})"),
        }
    }
}
