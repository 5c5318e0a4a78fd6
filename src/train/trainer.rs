//! The trainer's settings, and what it does with one batch.

use super::{
    Epoch, Metric, Scores,
    totals::{Sums, Totals},
};
use crate::{
    Buffer, DType, DataLoader, Device, Forward, GradScaler, Optimizer, Result, Schedule, Tensor, autocast,
    clip_grad_norm,
    nn::{in_eval, with_condition},
    no_grad,
    origin::{enter, require},
    runtime,
    tensor::{Count, counting},
};
use std::{fmt, ops::ControlFlow, path::PathBuf, sync::atomic::AtomicBool};

type Loss<'a> = dyn Fn(&Tensor, &Tensor) -> Tensor + 'a;
type Callback<'a> = dyn FnMut(&Epoch) -> ControlFlow<()> + 'a;

/// The usual supervised loop, with validation, logs and checkpoints. Batches are moved to the model's device.
///
/// Each step is one plan, as in a loop written by hand. It does not wait for the loss or the metrics.
///
/// ```text
/// let history = Trainer::new(&model, &mut optimizer, cross_entropy)
///     .epochs(10)
///     .validation_split(0.1)
///     .metric(Metric::accuracy())
///     .checkpoint("out/run.safetensors")
///     .fit(&loader)?;
/// ```
#[must_use]
pub struct Trainer<'a> {
    pub(super) model: &'a dyn Forward,
    pub(super) optimizer: Box<dyn Optimizer + 'a>,
    loss: Box<Loss<'a>>,
    /// In the order of their names.
    metrics: Vec<Metric>,
    schedule: Option<Box<dyn Schedule + 'a>>,
    max_norm: Option<f64>,
    precision: DType,
    pub(super) scaler: Option<GradScaler>,
    pub(super) epochs: usize,
    pub(super) validation: Option<Validation<'a>>,
    pub(super) callbacks: Vec<Box<Callback<'a>>>,
    pub(super) patience: Option<usize>,
    pub(super) stop_flag: Option<&'a AtomicBool>,
    pub(super) progress: bool,
    pub(super) files: Files,
}

#[derive(Clone, Copy)]
pub(super) enum Validation<'a> {
    Set(&'a DataLoader),
    Split(f64),
}

#[derive(Debug, Default)]
pub(super) struct Files {
    pub csv_log: Option<PathBuf>,
    pub loss_plot: Option<PathBuf>,
    pub best: Option<PathBuf>,
    pub checkpoint: Option<PathBuf>,
    pub checkpoint_every: Option<usize>,
}

impl<'a> Trainer<'a> {
    /// For one epoch, with a progress bar. `loss` takes a batch's outputs and targets, and gives their mean loss.
    pub fn new(
        model: &'a impl Forward,
        optimizer: &'a mut (impl Optimizer + ?Sized),
        loss: impl Fn(&Tensor, &Tensor) -> Tensor + 'a,
    ) -> Trainer<'a> {
        Trainer {
            model,
            optimizer: Box::new(optimizer),
            loss: Box::new(loss),
            metrics: Vec::new(),
            schedule: None,
            max_norm: None,
            precision: DType::F32,
            scaler: None,
            epochs: 1,
            validation: None,
            callbacks: Vec::new(),
            patience: None,
            stop_flag: None,
            progress: true,
            files: Files::default(),
        }
    }

    /// The passes over the training set, those before a resume included.
    pub fn epochs(self, epochs: usize) -> Trainer<'a> {
        Trainer { epochs, ..self }
    }

    /// Sets the learning rate before each step. It counts steps, not epochs.
    pub fn schedule(self, schedule: impl Schedule + 'a) -> Trainer<'a> {
        Trainer { schedule: Some(Box::new(schedule)), ..self }
    }

    /// Calls [`clip_grad_norm`] before each step.
    pub fn clip_grad_norm(self, max_norm: f64) -> Trainer<'a> {
        Trainer { max_norm: Some(max_norm), ..self }
    }

    /// Runs the model and the loss under [`autocast`]. `F16` brings a [`GradScaler`] with it.
    pub fn autocast(self, dtype: DType) -> Trainer<'a> {
        Trainer { precision: dtype, scaler: (dtype == DType::F16).then(GradScaler::new), ..self }
    }

    /// The samples to evaluate after each epoch.
    pub fn validation(self, loader: &'a DataLoader) -> Trainer<'a> {
        Trainer { validation: Some(Validation::Set(loader)), ..self }
    }

    /// Holds this share of the training set out for validation. It is the same random share in every run.
    #[track_caller]
    pub fn validation_split(self, share: f64) -> Trainer<'a> {
        let _op = enter("validation_split");
        require!(share > 0.0 && share < 1.0, "the share {share} must be above 0 and below 1");
        Trainer { validation: Some(Validation::Split(share)), ..self }
    }

    /// Adds a score to report beside the loss.
    #[track_caller]
    pub fn metric(mut self, metric: Metric) -> Trainer<'a> {
        let _op = enter("metric");
        let is_taken = metric.name == "loss" || self.metrics.iter().any(|known| known.name == metric.name);
        require!(!is_taken, "the name {:?} is taken", metric.name);
        self.metrics.push(metric);
        self.metrics.sort_by(|a, b| a.name.cmp(&b.name));
        self
    }

    /// Adds a function to call after each epoch, once its files are written. `ControlFlow::Break` ends the run.
    pub fn callback(mut self, callback: impl FnMut(&Epoch) -> ControlFlow<()> + 'a) -> Trainer<'a> {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Ends the run once this many epochs, and at least one, have followed the [`best`](crate::History::best).
    pub fn patience(self, epochs: usize) -> Trainer<'a> {
        Trainer { patience: Some(epochs.max(1)), ..self }
    }

    /// Ends the run, with a checkpoint, after the step during which `flag` is set. A Ctrl-C handler can set it.
    pub fn stop_flag(self, flag: &'a AtomicBool) -> Trainer<'a> {
        Trainer { stop_flag: Some(flag), ..self }
    }

    /// Whether standard error gets a line for each epoch and, if it is a terminal, a bar with the loss, the samples a
    /// second and the time left.
    pub fn progress(self, progress: bool) -> Trainer<'a> {
        Trainer { progress, ..self }
    }

    /// Keeps a CSV file with a row for each epoch.
    pub fn csv_log(mut self, path: impl Into<PathBuf>) -> Trainer<'a> {
        self.files.csv_log = Some(path.into());
        self
    }

    /// Keeps an SVG picture of the losses.
    pub fn loss_plot(mut self, path: impl Into<PathBuf>) -> Trainer<'a> {
        self.files.loss_plot = Some(path.into());
        self
    }

    /// Keeps the weights of the [`best`](crate::History::best) epoch, for [`load`](crate::load).
    pub fn save_best(mut self, path: impl Into<PathBuf>) -> Trainer<'a> {
        self.files.best = Some(path.into());
        self
    }

    /// Writes a [`Checkpoint`](crate::Checkpoint) after each epoch. If the file exists, `fit` goes on from it, at
    /// the learning rate that the optimizer or the schedule gives now.
    pub fn checkpoint(mut self, path: impl Into<PathBuf>) -> Trainer<'a> {
        self.files.checkpoint = Some(path.into());
        self
    }

    /// Also writes the checkpoint after every so many steps.
    #[track_caller]
    pub fn checkpoint_every(mut self, steps: usize) -> Trainer<'a> {
        let _op = enter("checkpoint_every");
        require!(steps > 0, "the number of steps must be at least one");
        self.files.checkpoint_every = Some(steps);
        self
    }

    /// The scores on these samples, in eval mode and without gradients. Each part's mode is then put back.
    #[track_caller]
    pub fn evaluate(&self, loader: &DataLoader) -> Result<Scores> {
        require_batches(loader, "evaluate", "the loader");
        let mut totals = self.no_totals();
        let score = |(inputs, targets)| {
            totals.make_room()?;
            drop(no_grad(|| self.score(&inputs, &targets, &mut totals)));
            runtime::step()
        };
        in_eval(self.model, || loader.for_evaluation(self.device()).iter().try_for_each(score))?;
        Ok(Scores::from_numbers(&self.metric_names(), &totals.sums()?.means()))
    }

    pub(super) fn device(&self) -> Device {
        self.model.parameters().first().map_or(Device::Cpu, |parameter| parameter.tensor().device())
    }

    pub(super) fn metric_names(&self) -> Vec<String> {
        self.metrics.iter().map(|metric| metric.name.clone()).collect()
    }

    pub(super) fn no_totals(&self) -> Totals {
        Totals::new(Sums::zeros(1 + self.metrics.len()), self.device())
    }

    /// Adds a batch's scores to the totals, and gives its loss and the weight of that.
    fn score(&self, inputs: &Tensor, targets: &Tensor, totals: &mut Totals) -> (Tensor, Count) {
        let (outputs, samples) = (autocast(self.precision, || self.model.forward(inputs)), inputs.size(0));
        let weighed = |(score, count): (Tensor, Option<Count>)| (score, count.unwrap_or(Count::Known(samples)));
        let (loss, mut count) = weighed(counting(|| autocast(self.precision, || (self.loss)(&outputs, targets))));
        no_grad(|| {
            // Such targets may hold more than labels, and what is left of the loss then counts.
            if targets.dtype().is_float() && !count.is_positive() {
                let labels = count.tensor(loss.device());
                count = Count::Unknown(labels.masked_fill(&labels.eq(0).logical_and(loss.ne(0).any()), samples));
            }
            let metrics = self.metrics.iter().map(|metric| weighed(counting(|| (metric.score)(&outputs, targets))));
            let mut scores: Vec<(Tensor, Count)> = [(loss, count)].into_iter().chain(metrics).collect();
            totals.add(&scores, samples);
            scores.swap_remove(0)
        })
    }

    /// A batch with no labels that count leaves the model's `buffers` as they were and, if it `may_skip`, takes no step.
    pub(super) fn step(
        &mut self,
        step: usize,
        (inputs, targets): (Tensor, Tensor),
        totals: &mut Totals,
        buffers: &[Buffer],
        may_skip: bool,
    ) -> Result<()> {
        if let Some(schedule) = &self.schedule {
            self.optimizer.set_lr(schedule.lr(step));
        }
        self.optimizer.zero_grad();
        totals.make_room()?;
        let earlier: Vec<Tensor> = buffers.iter().map(Buffer::tensor).collect();
        let (loss, count) = self.score(&inputs, &targets, totals);
        let counts = (!count.is_positive()).then(|| count.tensor(loss.device()).ne(0));
        for (buffer, old) in buffers.iter().zip(earlier) {
            if let Some(counts) = counts.as_ref().filter(|_| buffer.tensor().value.sequence != old.value.sequence) {
                buffer.set(counts.to(old.device()).if_else(buffer.tensor(), old));
            }
        }
        match count {
            Count::Known(0) if may_skip => runtime::step(),
            _ => self.descend(&loss, counts.filter(|_| may_skip)),
        }
    }

    /// The update takes effect only if the `condition` turns out true.
    fn descend(&mut self, loss: &Tensor, condition: Option<Tensor>) -> Result<()> {
        match &mut self.scaler {
            Some(scaler) => {
                scaler.scale(loss).backward();
                scaler.unscale(&self.optimizer);
            }
            None => loss.backward(),
        }
        if let Some(max_norm) = self.max_norm {
            let _ = clip_grad_norm(&self.optimizer.parameters(), max_norm);
        }
        with_condition(condition, || match &mut self.scaler {
            Some(scaler) => scaler.try_step(&mut self.optimizer).map(|()| scaler.update()),
            None => self.optimizer.try_step(),
        })
    }
}

#[track_caller]
pub(super) fn require_batches(loader: &DataLoader, op: &'static str, what: &str) {
    let _op = enter(op);
    require!(!loader.is_empty(), "{what} has no batches: it has no samples, or `drop_last` leaves them all out");
}

impl fmt::Debug for Trainer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields
            .field("epochs", &self.epochs)
            .field("metrics", &self.metrics)
            .field("files", &self.files)
            .finish_non_exhaustive()
    }
}
