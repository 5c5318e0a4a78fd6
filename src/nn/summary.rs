//! A table of a model's parameters.

use super::Param;
use crate::tensor::Packed;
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
    /// Its dtype, or its bits.
    kind: String,
    count: usize,
    bytes: usize,
    trainable: bool,
}

impl Summary {
    pub(super) fn of(parameters: Vec<(String, Param)>) -> Summary {
        let rows = parameters.into_iter().map(|(name, parameter)| {
            let value = parameter.tensor();
            let (kind, bytes) = match Packed::behind(&value) {
                Some(packed) => {
                    (format!("q{}", packed.packing.bits), packed.parts().map(|part| part.value.bytes()).sum())
                }
                None => (value.dtype().to_string(), value.value.bytes()),
            };
            Row {
                name,
                shape: value.shape().to_vec(),
                kind,
                count: value.numel(),
                bytes,
                trainable: value.requires_grad(),
            }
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
        let cells = |row: &Row| [row.name.clone(), format!("{}{:?}", row.kind, row.shape), count(row.count)];
        let [names, types, counts] =
            [0, 1, 2].map(|at| self.rows.iter().map(|row| cells(row)[at].chars().count()).max().unwrap_or(0));
        for row in &self.rows {
            let ([name, kind, count], note) = (cells(row), if row.trainable { "" } else { "  frozen" });
            writeln!(f, "{name:names$}  {kind:types$}  {count:>counts$}{note}")?;
        }
        let bytes = HumanBytes(self.rows.iter().map(|row| row.bytes as u64).sum());
        write!(f, "{} parameters, {} trainable, {bytes}", count(self.total()), count(self.trainable()))
    }
}
