//! A table of a model's parameters.

use super::Param;
use crate::DType;
use indicatif::{HumanBytes, HumanCount};
use std::fmt;

/// A model's parameters and their counts, from [`Module::summary`](crate::Module::summary). `Display` prints the table.
#[derive(Clone, Debug)]
pub struct Summary {
    rows: Vec<Row>,
}

#[derive(Clone, Debug)]
struct Row {
    name: String,
    shape: Vec<usize>,
    dtype: DType,
    count: usize,
    trainable: bool,
}

impl Summary {
    pub(super) fn of(parameters: Vec<(String, Param)>) -> Summary {
        let rows = parameters.into_iter().map(|(name, parameter)| {
            let value = parameter.tensor();
            let (shape, dtype, count) = (value.shape().to_vec(), value.dtype(), value.numel());
            Row { name, shape, dtype, count, trainable: value.requires_grad() }
        });
        Summary { rows: rows.collect() }
    }

    /// The elements of all parameters. A tied one counts once.
    pub fn total(&self) -> usize {
        self.rows.iter().map(|row| row.count).sum()
    }

    /// The elements of the parameters that are not frozen.
    pub fn trainable(&self) -> usize {
        self.rows.iter().filter(|row| row.trainable).map(|row| row.count).sum()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: usize| HumanCount(count as u64).to_string();
        let cells = |row: &Row| [row.name.clone(), format!("{}{:?}", row.dtype, row.shape), count(row.count)];
        let [names, types, counts] =
            [0, 1, 2].map(|at| self.rows.iter().map(|row| cells(row)[at].chars().count()).max().unwrap_or(0));
        for row in &self.rows {
            let ([name, kind, count], note) = (cells(row), if row.trainable { "" } else { "  frozen" });
            writeln!(f, "{name:names$}  {kind:types$}  {count:>counts$}{note}")?;
        }
        let bytes = HumanBytes(self.rows.iter().map(|row| (row.count * row.dtype.size()) as u64).sum());
        write!(f, "{} parameters, {} trainable, {bytes}", count(self.total()), count(self.trainable()))
    }
}
