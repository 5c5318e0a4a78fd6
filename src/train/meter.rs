//! Scores over a whole set, for a loop of your own.

use super::{
    Metric,
    tally::{Rows, Statistic, Tally},
    totals::{Sums, Totals, rows_over},
};
use crate::{Device, Result, Tensor, distributed::ProcessGroup, no_grad, runtime, tensor::Count};
use std::{collections::BTreeMap, fmt};

/// Takes batch after batch, and gives the metrics of them all. It waits for the device only every 1,024 batches.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let mut meter = Meter::new([Metric::f1(Average::Binary), Metric::auroc()]);
/// for (logit, label) in [(2.0, 1), (-1.0, 0), (-0.5, 1)] {
///     meter.update(&Tensor::full([1], logit), &Tensor::full([1], label))?;
/// }
/// let scores = meter.compute()?;
/// assert_eq!((scores["f1"], scores["auroc"]), (2.0 / 3.0, 1.0));
/// # Ok::<(), Error>(())
/// ```
pub struct Meter {
    metrics: Vec<Metric>,
    /// On the device of the first batch.
    totals: Option<Totals>,
}

impl Meter {
    /// With no batches yet.
    #[track_caller]
    pub fn new(metrics: impl IntoIterator<Item = Metric>) -> Meter {
        let mut sorted = Vec::new();
        for metric in metrics {
            metric.insert_into(&mut sorted);
        }
        Meter { metrics: sorted, totals: None }
    }

    /// Adds a batch, and starts all that this thread has changed, as a step does. So in training, call it after `step`.
    #[track_caller]
    pub fn update(&mut self, outputs: &Tensor, targets: &Tensor) -> Result<()> {
        let totals =
            self.totals.get_or_insert_with(|| Totals::new(&self.metrics, Sums::zeros(&self.metrics), outputs.device()));
        totals.make_room()?;
        let samples = outputs.shape().first().copied().unwrap_or(1);
        let loss = (Tensor::scalar(0.0).to(outputs.device()), Count::Known(samples));
        no_grad(|| totals.add(loss, &self.metrics, Some((outputs, targets)), samples));
        runtime::step()
    }

    /// Each metric by its name. This waits.
    pub fn compute(&self) -> Result<BTreeMap<String, f64>> {
        self.compute_over(&ProcessGroup::alone())
    }

    /// The same for the batches of all ranks, each of which must call it.
    pub fn compute_over(&self, group: &ProcessGroup) -> Result<BTreeMap<String, f64>> {
        let none = || Totals::new(&self.metrics, Sums::zeros(&self.metrics), Device::Cpu).over(group);
        Ok(self.totals.as_ref().map_or_else(none, |totals| totals.over(group))?.scores(&self.metrics).metrics)
    }

    /// Forgets the batches.
    pub fn reset(&mut self) {
        self.totals = None;
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Meter").field(&self.metrics).finish()
    }
}

/// How often each class was taken for each, from outputs and targets as [`accuracy`](super::accuracy) takes them.
pub struct ConfusionMatrix(Tally);

impl Default for ConfusionMatrix {
    fn default() -> ConfusionMatrix {
        ConfusionMatrix(Tally::new(Statistic::Confusion, Rows::default()))
    }
}

impl ConfusionMatrix {
    /// With no batches yet.
    pub fn new() -> ConfusionMatrix {
        ConfusionMatrix::default()
    }

    /// As [`Meter::update`].
    #[track_caller]
    pub fn update(&mut self, outputs: &Tensor, targets: &Tensor) -> Result<()> {
        self.0.add(outputs, targets);
        runtime::step()
    }

    /// `[classes, classes]` in `i64` on the CPU, with a row for each label and a column for each prediction. This waits.
    pub fn compute(&self) -> Result<Tensor> {
        self.compute_over(&ProcessGroup::alone())
    }

    /// The same for the batches of all ranks, each of which must call it.
    pub fn compute_over(&self, group: &ProcessGroup) -> Result<Tensor> {
        let counts = rows_over(&self.0, group)?.numbers;
        Ok(Tensor::from_data(counts.iter().map(|&count| count as i64).collect(), [counts.len().isqrt(); 2]))
    }
}

impl fmt::Debug for ConfusionMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConfusionMatrix").finish_non_exhaustive()
    }
}
