//! The trainer's settings.

use super::{
    Epoch, Metric,
    history::Criterion,
    totals::{Sums, Totals},
};
use crate::{
    DType, Device, Forward, GradScaler, Loader, Module, Optimizer, ReduceLrOnPlateau, Schedule, Tensor, Tensors,
    origin::{enter, require},
    tensor::uncounted,
};
use std::{fmt, ops::ControlFlow, path::PathBuf, rc::Rc, sync::atomic::AtomicBool};

type Callback<'a> = dyn FnMut(&Epoch) -> ControlFlow<()> + 'a;
type StepCallback<'a> = dyn FnMut(usize, &Tensor) -> ControlFlow<()> + 'a;
type OfBatch<'a, T, R> = dyn Fn(&T) -> R + 'a;

/// What the closure of [`Trainer::with_step`] gives for a batch. A loss alone converts to it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Step {
    pub(super) loss: Tensor,
    /// The outputs and the targets.
    pub(super) scored: Option<(Tensor, Tensor)>,
    pub(super) weight: Option<Tensor>,
}

impl Step {
    /// From the batch's mean loss.
    pub fn new(loss: Tensor) -> Step {
        Step { loss, scored: None, weight: None }
    }

    /// What the metrics take. `predict` gives these outputs.
    pub fn outputs(self, outputs: &Tensor, targets: &Tensor) -> Step {
        Step { scored: Some((outputs.detach(), targets.clone())), ..self }
    }

    /// What the loss is a mean over, such as the sum of a mask. Without it, that is the labels that a `cross_entropy`,
    /// `nll_loss` or `focal_loss` in the step has counted, or else the first size of the batch's first tensor.
    #[track_caller]
    pub fn weight(self, count: &Tensor) -> Step {
        Step { weight: Some(count.detach().to_dtype(DType::F32).reshape([0; 0])), ..self }
    }
}

impl From<Tensor> for Step {
    fn from(loss: Tensor) -> Step {
        Step::new(loss)
    }
}

/// The usual loop, with validation, logs and checkpoints. Batches are moved to the model's device.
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
pub struct Trainer<'a, T = (Tensor, Tensor)> {
    pub(super) model: &'a dyn Module,
    pub(super) optimizer: Box<dyn Optimizer + 'a>,
    pub(super) step: Rc<OfBatch<'a, T, Step>>,
    pub(super) outputs: Box<OfBatch<'a, T, Option<Tensor>>>,
    /// In the order of their names.
    pub(super) metrics: Vec<Metric>,
    pub(super) criterion: Criterion,
    pub(super) schedule: Option<Box<dyn Schedule + 'a>>,
    pub(super) plateau: Option<ReduceLrOnPlateau>,
    /// The batches of a step.
    pub(super) accumulated: usize,
    pub(super) max_norm: Option<f64>,
    pub(super) precision: DType,
    pub(super) scaler: Option<GradScaler>,
    pub(super) epochs: usize,
    pub(super) validation: Option<Validation<'a, T>>,
    pub(super) evaluate_every: Option<usize>,
    pub(super) callbacks: Vec<Box<Callback<'a>>>,
    pub(super) step_callbacks: Vec<Box<StepCallback<'a>>>,
    pub(super) patience: Option<usize>,
    pub(super) stop_flag: Option<&'a AtomicBool>,
    pub(super) progress: bool,
    pub(super) files: Files,
}

pub(super) enum Validation<'a, T> {
    Set(&'a dyn Loader<T>),
    Split(f64),
}

#[derive(Debug, Default)]
pub(super) struct Files {
    pub csv_log: Option<PathBuf>,
    pub loss_plot: Option<PathBuf>,
    pub best: Option<PathBuf>,
    pub checkpoint: Option<PathBuf>,
    pub checkpoint_every: Option<usize>,
    #[cfg(feature = "tensorboard")]
    pub tensorboard: Option<PathBuf>,
}

impl<'a> Trainer<'a> {
    /// For one epoch, with a progress bar. `loss` takes a batch's outputs and targets, and gives their mean loss.
    pub fn new(
        model: &'a impl Forward,
        optimizer: &'a mut (impl Optimizer + ?Sized),
        loss: impl Fn(&Tensor, &Tensor) -> Tensor + 'a,
    ) -> Trainer<'a> {
        let step = move |(inputs, targets): &(Tensor, Tensor)| {
            let outputs = uncounted(|| model.forward(inputs));
            Step::new(loss(&outputs, targets)).outputs(&outputs, targets)
        };
        Trainer {
            outputs: Box::new(|(inputs, _)| Some(model.forward(inputs))),
            ..Trainer::with_step(model, optimizer, step)
        }
    }
}

impl<'a, T: Tensors> Trainer<'a, T> {
    /// For batches of any type. `step` gives a batch's mean loss, or a [`Step`] with what the metrics take too.
    pub fn with_step<S: Into<Step>>(
        model: &'a impl Module,
        optimizer: &'a mut (impl Optimizer + ?Sized),
        step: impl Fn(&T) -> S + 'a,
    ) -> Trainer<'a, T> {
        let step: Rc<OfBatch<'a, T, Step>> = Rc::new(move |batch: &T| step(batch).into());
        Trainer {
            model,
            optimizer: Box::new(optimizer),
            step: step.clone(),
            outputs: Box::new(move |batch| step(batch).scored.map(|(outputs, _)| outputs)),
            metrics: Vec::new(),
            criterion: Criterion::default(),
            schedule: None,
            plateau: None,
            accumulated: 1,
            max_norm: None,
            precision: DType::F32,
            scaler: None,
            epochs: 1,
            validation: None,
            evaluate_every: None,
            callbacks: Vec::new(),
            step_callbacks: Vec::new(),
            patience: None,
            stop_flag: None,
            progress: true,
            files: Files::default(),
        }
    }

    /// The passes over the training set, those before a resume included.
    pub fn epochs(self, epochs: usize) -> Trainer<'a, T> {
        Trainer { epochs, ..self }
    }

    /// Sets the learning rate, and any momentum, before each step. It counts steps, not epochs.
    pub fn schedule(self, schedule: impl Schedule + 'a) -> Trainer<'a, T> {
        Trainer { schedule: Some(Box::new(schedule)), ..self }
    }

    /// Lowers the learning rate, or the schedule's, when the [`best`](crate::History::best) score stops improving.
    pub fn plateau(self, plateau: ReduceLrOnPlateau) -> Trainer<'a, T> {
        Trainer { plateau: Some(plateau), ..self }
    }

    /// Takes a step after so many batches, and after an epoch's last. Each weighs by its samples or [labels](Step::weight), so the
    /// step is that of one large batch.
    #[track_caller]
    pub fn accumulate(self, batches: usize) -> Trainer<'a, T> {
        Trainer { accumulated: positive("accumulate", batches), ..self }
    }

    /// Calls [`clip_grad_norm`](crate::clip_grad_norm) before each step.
    pub fn clip_grad_norm(self, max_norm: f64) -> Trainer<'a, T> {
        Trainer { max_norm: Some(max_norm), ..self }
    }

    /// Runs the model and the loss under [`autocast`](crate::autocast). `F16` brings a [`GradScaler`] with it.
    pub fn autocast(self, dtype: DType) -> Trainer<'a, T> {
        Trainer { precision: dtype, scaler: (dtype == DType::F16).then(GradScaler::new), ..self }
    }

    /// The samples to evaluate after each epoch.
    pub fn validation(self, loader: &'a impl Loader<T>) -> Trainer<'a, T> {
        Trainer { validation: Some(Validation::Set(loader)), ..self }
    }

    /// Holds this share of the training set out for validation. It is the same random share in every run.
    #[track_caller]
    pub fn validation_split(self, share: f64) -> Trainer<'a, T> {
        let _op = enter("validation_split");
        require!(share > 0.0 && share < 1.0, "the share {share} must be above 0 and below 1");
        Trainer { validation: Some(Validation::Split(share)), ..self }
    }

    /// Also reports after every so many steps, as after an epoch: it validates, writes its files and calls back.
    #[track_caller]
    pub fn evaluate_every(self, steps: usize) -> Trainer<'a, T> {
        Trainer { evaluate_every: Some(positive("evaluate_every", steps)), ..self }
    }

    /// Has the [`best`](crate::History::best) report be the one with the most of this metric.
    pub fn maximize(self, metric: &str) -> Trainer<'a, T> {
        Trainer { criterion: Criterion { metric: Some(metric.to_owned()), more_is_better: true }, ..self }
    }

    /// Likewise, with the least.
    pub fn minimize(self, metric: &str) -> Trainer<'a, T> {
        Trainer {
            criterion: Criterion { metric: (metric != "loss").then(|| metric.to_owned()), more_is_better: false },
            ..self
        }
    }

    /// Adds a score to report beside the loss.
    #[track_caller]
    pub fn metric(mut self, metric: Metric) -> Trainer<'a, T> {
        metric.insert_into(&mut self.metrics);
        self
    }

    /// Adds a function to call after each report, once its files are written. `ControlFlow::Break` ends the run.
    pub fn callback(mut self, callback: impl FnMut(&Epoch) -> ControlFlow<()> + 'a) -> Trainer<'a, T> {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a function to call after each step, with the steps so far and its loss. Reading that waits for the device.
    /// `ControlFlow::Break` ends the run as the [stop flag](Trainer::stop_flag) does.
    pub fn on_step(mut self, callback: impl FnMut(usize, &Tensor) -> ControlFlow<()> + 'a) -> Trainer<'a, T> {
        self.step_callbacks.push(Box::new(callback));
        self
    }

    /// Ends the run once this many reports, and at least one, have followed the [`best`](crate::History::best).
    pub fn patience(self, epochs: usize) -> Trainer<'a, T> {
        Trainer { patience: Some(epochs.max(1)), ..self }
    }

    /// Ends the run, with a checkpoint, after the step during which `flag` is set. A Ctrl-C handler can set it.
    pub fn stop_flag(self, flag: &'a AtomicBool) -> Trainer<'a, T> {
        Trainer { stop_flag: Some(flag), ..self }
    }

    /// Whether standard error gets a line for each epoch and, if it is a terminal, a bar with the loss, the samples a
    /// second and the time left.
    pub fn progress(self, progress: bool) -> Trainer<'a, T> {
        Trainer { progress, ..self }
    }

    /// Keeps a CSV file with a row for each report.
    pub fn csv_log(mut self, path: impl Into<PathBuf>) -> Trainer<'a, T> {
        self.files.csv_log = Some(path.into());
        self
    }

    /// Writes each report's scores and learning rate to a folder, for TensorBoard. It needs the feature `tensorboard`.
    #[cfg(feature = "tensorboard")]
    pub fn tensorboard(mut self, folder: impl Into<PathBuf>) -> Trainer<'a, T> {
        self.files.tensorboard = Some(folder.into());
        self
    }

    /// Keeps an SVG picture of the losses.
    pub fn loss_plot(mut self, path: impl Into<PathBuf>) -> Trainer<'a, T> {
        self.files.loss_plot = Some(path.into());
        self
    }

    /// Keeps the weights of the [`best`](crate::History::best) report, for [`load`](crate::load).
    pub fn save_best(mut self, path: impl Into<PathBuf>) -> Trainer<'a, T> {
        self.files.best = Some(path.into());
        self
    }

    /// Writes a [`Checkpoint`](crate::Checkpoint) after each report. If the file exists, `fit` goes on from it, at
    /// the learning rate that the optimizer or the schedule gives now.
    pub fn checkpoint(mut self, path: impl Into<PathBuf>) -> Trainer<'a, T> {
        self.files.checkpoint = Some(path.into());
        self
    }

    /// Also writes the checkpoint after every so many steps.
    #[track_caller]
    pub fn checkpoint_every(mut self, steps: usize) -> Trainer<'a, T> {
        self.files.checkpoint_every = Some(positive("checkpoint_every", steps));
        self
    }

    pub(super) fn device(&self) -> Device {
        self.model.parameters().first().map_or(Device::Cpu, |parameter| parameter.tensor().device())
    }

    pub(super) fn metric_names(&self) -> Vec<String> {
        self.metrics.iter().map(|metric| metric.name.clone()).collect()
    }

    pub(super) fn no_totals(&self) -> Totals {
        Totals::new(&self.metrics, Sums::zeros(&self.metrics), self.device())
    }
}

#[track_caller]
fn positive(op: &'static str, count: usize) -> usize {
    let _op = enter(op);
    require!(count > 0, "the number of steps or batches must be at least one");
    count
}

impl<T> fmt::Debug for Trainer<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields
            .field("epochs", &self.epochs)
            .field("metrics", &self.metrics)
            .field("files", &self.files)
            .finish_non_exhaustive()
    }
}
