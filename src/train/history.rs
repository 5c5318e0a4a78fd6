//! What a run has measured, and its forms as text, as a table and as a picture.

use super::Plot;
use crate::{Error, Result, io::write_atomically};
use std::{collections::BTreeMap, fmt, path::Path};

/// Those of one pass. A mean is over its samples or, for a loss or an accuracy over classes, over the labels that are not ignored.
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

/// One epoch, at its end or at an [evaluation within it](crate::Trainer::evaluate_every). `Display` prints it on a line.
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
    /// Whether this is its end.
    pub is_finished: bool,
}

/// The columns before the scores.
const COUNTERS: [&str; 4] = ["epoch", "step", "lr", "seconds"];

impl Epoch {
    /// A number for each of the [`columns`].
    pub(super) fn row(&self) -> Vec<f64> {
        let scores = self.training.numbers().chain(self.validation.iter().flat_map(Scores::numbers));
        [self.epoch as f64, self.step as f64, self.lr, self.seconds].into_iter().chain(scores).collect()
    }

    pub(super) fn from_row(names: &[String], row: &[f64], is_finished: bool) -> Epoch {
        let (training, validation) = row[COUNTERS.len()..].split_at(names.len() + 1);
        let validation = (!validation.is_empty()).then(|| Scores::from_numbers(names, validation));
        let (epoch, step, training) = (row[0] as usize, row[1] as usize, Scores::from_numbers(names, training));
        Epoch { epoch, step, lr: row[2], seconds: row[3], training, validation, is_finished }
    }
}

/// The score that says which epoch is best.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Criterion {
    /// Unless it is the loss.
    pub metric: Option<String>,
    pub more_is_better: bool,
}

impl Criterion {
    /// From the validation scores, or without those the training scores. Less is better.
    pub fn cost(&self, epoch: &Epoch) -> f64 {
        let scores = epoch.validation.as_ref().unwrap_or(&epoch.training);
        let score =
            self.metric.as_ref().map_or(scores.loss, |name| scores.metrics.get(name).copied().unwrap_or(f64::NAN));
        if self.more_is_better { -score } else { score }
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
        let step = if self.is_finished { String::new() } else { format!(", step {}", self.step) };
        write!(f, "epoch {}{step}: {}", self.epoch, self.training)?;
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
    /// The same, with the evaluations within them.
    pub reports: Vec<Epoch>,
    /// The step of the checkpoint that the run went on from.
    pub resumed_at: Option<usize>,
    /// Whether a callback, a lack of progress or the stop flag ended the run before its last epoch.
    pub stopped_early: bool,
    pub(super) criterion: Criterion,
}

impl History {
    /// The first report with the best validation score or, without a validation set, the best training score. That is the least
    /// loss, unless the trainer was told to [`maximize`](crate::Trainer::maximize) or minimize a metric.
    pub fn best(&self) -> Option<&Epoch> {
        let measured = self.reports.iter().filter(|report| !self.criterion.cost(report).is_nan());
        measured.min_by(|a, b| self.criterion.cost(a).total_cmp(&self.criterion.cost(b)))
    }

    pub(super) fn push(&mut self, report: Epoch) {
        self.epochs.extend(report.is_finished.then(|| report.clone()));
        self.reports.push(report);
    }

    pub(super) fn write_csv(&self, columns: &[String], path: &Path) -> Result<()> {
        let mut table = csv::Writer::from_writer(Vec::new());
        let rows = self.reports.iter().map(|epoch| epoch.row().iter().map(f64::to_string).collect());
        let written = [columns.to_vec()].into_iter().chain(rows).try_for_each(|row| table.write_record(row));
        written.map_err(|error| Error::file(path, error))?;
        write_atomically(path, &table.into_inner().map_err(|error| Error::file(path, error))?)
    }

    pub(super) fn plot(&self) -> Plot {
        let by_steps = self.reports.len() > self.epochs.len();
        let time = |report: &Epoch| if by_steps { report.step } else { report.epoch } as f64;
        let training = self.reports.iter().map(|report| (time(report), report.training.loss));
        let validation =
            self.reports.iter().filter_map(|report| Some((time(report), report.validation.as_ref()?.loss)));
        Plot::new(if by_steps { "step" } else { "epoch" }, "loss")
            .line("training", training)
            .line("validation", validation)
    }
}
