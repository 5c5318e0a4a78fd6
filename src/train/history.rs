//! What a run has measured, and its forms as text, as a table and as a picture.

use super::Plot;
use crate::{Error, Result, io::write_atomically};
use std::{collections::BTreeMap, fmt, path::Path};

/// Means over the samples of one pass or, for a loss or an accuracy over classes, over the labels that are not ignored.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The loss.
    pub loss: f64,
    /// Each [`Metric`](crate::Metric), by name.
    pub metrics: BTreeMap<String, f64>,
}

impl Scores {
    /// From the loss, and then the metrics in the order of their names.
    pub(super) fn from_numbers(names: &[String], numbers: &[f64]) -> Scores {
        Scores { loss: numbers[0], metrics: names.iter().cloned().zip(numbers[1..].iter().copied()).collect() }
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = f64> {
        [self.loss].into_iter().chain(self.metrics.values().copied())
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loss {:.4}", self.loss)?;
        self.metrics.iter().try_for_each(|(name, score)| write!(f, ", {name} {score:.4}"))
    }
}

/// One finished epoch. `Display` prints it on a line.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Its number, from one.
    pub epoch: usize,
    /// The steps taken by its end, since the run began.
    pub step: usize,
    /// The learning rate of its last step.
    pub lr: f64,
    /// The time that it took, validation included.
    pub seconds: f64,
    /// Averaged while the weights were changing.
    pub training: Scores,
    /// Measured at its end, if there is a validation set.
    pub validation: Option<Scores>,
}

/// The columns before the scores.
const COUNTERS: [&str; 4] = ["epoch", "step", "lr", "seconds"];

impl Epoch {
    /// A number for each of the [`columns`].
    pub(super) fn row(&self) -> Vec<f64> {
        let scores = self.training.numbers().chain(self.validation.iter().flat_map(Scores::numbers));
        [self.epoch as f64, self.step as f64, self.lr, self.seconds].into_iter().chain(scores).collect()
    }

    pub(super) fn from_row(names: &[String], row: &[f64]) -> Epoch {
        let (training, validation) = row[COUNTERS.len()..].split_at(names.len() + 1);
        let validation = (!validation.is_empty()).then(|| Scores::from_numbers(names, validation));
        let (epoch, step, training) = (row[0] as usize, row[1] as usize, Scores::from_numbers(names, training));
        Epoch { epoch, step, lr: row[2], seconds: row[3], training, validation }
    }

    /// The validation loss, or without that the training loss.
    pub(super) fn judged_loss(&self) -> f64 {
        self.validation.as_ref().unwrap_or(&self.training).loss
    }
}

/// A metric's name never starts a cell, so a spreadsheet cannot take it for a formula.
pub(super) fn columns(names: &[String], validates: bool) -> Vec<String> {
    let sets = &["training", "validation"][..1 + usize::from(validates)];
    let scores =
        |set| ["loss"].into_iter().chain(names.iter().map(String::as_str)).map(move |name| format!("{set}_{name}"));
    COUNTERS.into_iter().map(str::to_owned).chain(sets.iter().flat_map(scores)).collect()
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epoch {}: {}", self.epoch, self.training)?;
        self.validation.iter().try_for_each(|scores| write!(f, "; validation {scores}"))?;
        write!(f, "; {:.1} s", self.seconds)
    }
}

/// What [`Trainer::fit`](crate::Trainer::fit) gives.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct History {
    /// Every finished epoch, those before a resume included.
    pub epochs: Vec<Epoch>,
    /// The step of the checkpoint that the run went on from.
    pub resumed_at: Option<usize>,
    /// Whether a callback, a lack of progress or the stop flag ended the run before its last epoch.
    pub stopped_early: bool,
}

impl History {
    /// The first epoch with the least validation loss or, without a validation set, the least training loss.
    pub fn best(&self) -> Option<&Epoch> {
        let measured = self.epochs.iter().filter(|epoch| !epoch.judged_loss().is_nan());
        measured.min_by(|a, b| a.judged_loss().total_cmp(&b.judged_loss()))
    }

    pub(super) fn write_csv(&self, columns: &[String], path: &Path) -> Result<()> {
        let mut table = csv::Writer::from_writer(Vec::new());
        let rows = self.epochs.iter().map(|epoch| epoch.row().iter().map(f64::to_string).collect());
        let written = [columns.to_vec()].into_iter().chain(rows).try_for_each(|row| table.write_record(row));
        written.map_err(|error| Error::file(path, error))?;
        write_atomically(path, &table.into_inner().map_err(|error| Error::file(path, error))?)
    }

    pub(super) fn plot(&self) -> Plot {
        let training = self.epochs.iter().map(|epoch| (epoch.epoch as f64, epoch.training.loss));
        let validation =
            self.epochs.iter().filter_map(|epoch| Some((epoch.epoch as f64, epoch.validation.as_ref()?.loss)));
        Plot::new("epoch", "loss").line("training", training).line("validation", validation)
    }
}
