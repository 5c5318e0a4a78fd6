//! One run of a trainer: its epochs, its files, and going on from a checkpoint.

use super::{
    Epoch, History, Scores, Trainer,
    history::columns,
    progress::Progress,
    step::require_batches,
    tally::Rows,
    totals::{Sums, Totals},
    trainer::{Files, Validation},
};
use crate::{
    Checkpoint, Error, Loader, Pass, Result, StateDict, Tensor, Tensors,
    data::{Source, sealed::Loader as _},
    distributed::{ProcessGroup, ReduceOp, group_of, is_sharded},
    io::{NonFinite, prepare_folder, save_as},
    nn::{buffers, check_fit, eval_until_trained, train_unless_held},
    origin::{enter, require},
    save,
};
use std::{sync::atomic::Ordering, time::Instant};

/// Ranks must stop at the same step, and agreeing on it waits for the device, so they do it only this often.
const STOP_CHECKS_EVERY: usize = 16;

struct Run<'t, 'a, T> {
    group: ProcessGroup,
    trainer: &'t mut Trainer<'a, T>,
    training: Source<T>,
    validation: Option<Source<T>>,
    /// Those of the log.
    columns: Vec<String>,
    history: History,
    step: usize,
    /// Of the epoch under way; likewise `seconds`.
    totals: Totals,
    seconds: f64,
    /// What the state began with, such as a mask.
    non_finite: NonFinite,
    /// The last step whose state was found to have no more.
    checked_at: usize,
    /// The rate that the optimizer was given.
    lr: f64,
    /// A step's callback has asked for the end.
    is_told: bool,
    #[cfg(feature = "tensorboard")]
    board: Option<super::tensorboard::SummaryWriter>,
}

impl<T: Tensors> Trainer<'_, T> {
    /// Trains, and leaves the model in eval mode. The folders of its files are made if they are missing.
    ///
    /// A part that was put in eval mode on its own stays in it throughout, as does a frozen batch norm that is in it.
    ///
    /// A training or validation loss that is not finite is [`Error::Diverged`], at the latest when
    /// the epoch ends. So is such a weight, buffer or optimizer state, before it is saved or the run ends.
    #[track_caller]
    pub fn fit(&mut self, loader: &impl Loader<T>) -> Result<History> {
        run(self, loader.source(self.device(), Pass::Training))
    }
}

#[track_caller]
fn run<T: Tensors>(trainer: &mut Trainer<'_, T>, whole: Source<T>) -> Result<History> {
    let (op, names) = (enter("fit"), trainer.metric_names());
    require!(
        trainer.criterion.metric.iter().all(|name| names.contains(name)),
        "the best is by {:?}, which is not among the metrics {names:?}",
        trainer.criterion.metric.as_deref().unwrap_or_default()
    );
    let (training, validation) = match trainer.validation {
        None => (whole, None),
        Some(Validation::Set(loader)) => (whole, Some(loader.source(trainer.device(), Pass::Evaluation))),
        Some(Validation::Split(share)) => {
            let [kept, held] = whole.hold_out(share);
            (kept, Some(held))
        }
    };
    drop(op);
    require_batches(training.len(), "fit", "the training set");
    let held = validation.as_ref().map(|held| held.source(trainer.device(), Pass::Evaluation));
    require_batches(held.and_then(|held| held.len()), "fit", "the validation set");
    let (columns, totals) = (columns(&trainer.metric_names(), validation.is_some()), trainer.no_totals());
    let group = group_of(&trainer.optimizer.parameters());
    let (history, non_finite) =
        (History { criterion: trainer.criterion.clone(), ..History::default() }, NonFinite::default());
    Run {
        lr: trainer.optimizer.lr(),
        is_told: false,
        #[cfg(feature = "tensorboard")]
        board: None,
        group,
        trainer,
        training,
        validation,
        columns,
        history,
        step: 0,
        totals,
        seconds: 0.0,
        non_finite,
        checked_at: 0,
    }
    .fit()
}

impl<T: Tensors> Run<'_, '_, T> {
    fn fit(mut self) -> Result<History> {
        // A path that cannot be written should not come to light only after an epoch.
        let Files { csv_log, loss_plot, best, checkpoint, .. } = &self.trainer.files;
        let written = [csv_log, loss_plot, best, checkpoint].into_iter().flatten().filter(|_| self.leads());
        written.into_iter().try_for_each(|path| prepare_folder(path))?;
        if let Some(path) = checkpoint.clone().filter(|path| path.exists()) {
            let checkpoint = Checkpoint::load(&path)?;
            self.resume(&checkpoint).map_err(|error| checkpoint.blame(error))?;
            self.say(format_args!("resuming from step {} of {}", self.step, path.display()));
            self.write_logs()?;
        }
        if !self.group.all_have(self.step as u32)? {
            let reason = "the ranks resume from different steps: put the checkpoint where all can read it".to_owned();
            return Err(Error::Distributed { reason });
        }
        #[cfg(feature = "tensorboard")]
        if let Some(folder) = self.trainer.files.tensorboard.as_ref().filter(|_| self.leads()) {
            self.board.insert(super::tensorboard::SummaryWriter::new(folder)?).purge_from(self.step + 1)?;
        }
        (self.non_finite, self.checked_at) = (self.snapshot().non_finite()?, self.step);
        let mut goes_on = !self.has_stalled();
        while goes_on && self.history.epochs.len() < self.trainer.epochs {
            goes_on = self.train_epoch()? && self.report(true)?;
        }
        self.check_state(true, self.history.reports.last().map_or(f64::NAN, |last| last.training.loss))?;
        self.history.stopped_early = self.history.epochs.len() < self.trainer.epochs;
        eval_until_trained(self.trainer.model);
        // No rank goes on until the files are written.
        self.group.barrier().map(|()| self.history)
    }

    /// Whether this is the rank that speaks and writes.
    fn leads(&self) -> bool {
        self.group.rank() == 0
    }

    fn on_any_rank(&self, holds: bool) -> Result<bool> {
        Ok(self.group.agree([f64::from(holds)], ReduceOp::Max)?[0] > 0.0)
    }

    fn say(&self, line: impl std::fmt::Display) {
        if self.trainer.progress && self.leads() {
            eprintln!("{line}");
        }
    }

    fn is_told_to_stop(&self) -> bool {
        self.is_told || self.trainer.stop_flag.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    fn has_stalled(&self) -> bool {
        self.trainer.patience.is_some_and(|patience| {
            let best = self.history.best().map(|best| best.step);
            self.history.reports.iter().filter(|report| Some(report.step) > best).count() >= patience
        })
    }

    /// Gives whether it reached the end of the epoch.
    fn train_epoch(&mut self) -> Result<bool> {
        train_unless_held(self.trainer.model);
        // Ranks must all take the same steps.
        let (buffers, may_skip) = (buffers(&self.trainer.model), self.group.world_size() == 1);
        let (mut start, mut batches) = (Instant::now(), self.training.start());
        let title = format!("epoch {}/{}", self.history.epochs.len() + 1, self.trainer.epochs);
        let (all, mut costs) = (self.training.len(), self.costs());
        let done = all.zip(batches.left()).map_or(0, |(all, left)| all.saturating_sub(left));
        let mut progress = Progress::new(self.trainer.progress && self.leads(), title, done, all, &self.totals);
        loop {
            let taken = std::iter::from_fn(|| batches.try_next().transpose())
                .take(self.trainer.accumulated)
                .collect::<Result<Vec<T>>>()?;
            if taken.is_empty() {
                require_batches((self.step == 0).then_some(0), "fit", "the training set");
                return Ok(true);
            }
            self.set_rates(&costs);
            let (count, loss) = (taken.len(), self.trainer.take_step(taken, &mut self.totals, &buffers, may_skip)?);
            self.step += 1;
            self.seconds += std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
            progress.advance(count, &self.totals)?;
            self.trainer
                .step_callbacks
                .iter_mut()
                .for_each(|callback| self.is_told |= callback(self.step, &loss).is_break());
            drop(loss);
            // After the last batch, all else waits for the epoch's scores.
            if batches.left() == Some(0) {
                return Ok(true);
            }
            let may_stop = self.trainer.stop_flag.is_some() || !self.trainer.step_callbacks.is_empty();
            let is_asked = self.group.world_size() == 1 || self.step.is_multiple_of(STOP_CHECKS_EVERY);
            let mut stops = is_asked && may_stop && self.on_any_rank(self.is_told_to_stop())?;
            let [reports, saves] = [self.trainer.evaluate_every, self.trainer.files.checkpoint_every]
                .map(|every| every.is_some_and(|every| self.step.is_multiple_of(every)));
            if reports {
                stops |= !progress.suspend(|| self.report(false))?;
                (start, costs) = (Instant::now(), self.costs());
            } else if stops || saves {
                let loss = self.training_scores(false)?.loss;
                self.check_state(self.trainer.files.checkpoint.is_some(), loss)?;
                self.write_checkpoint()?;
            }
            if stops {
                return Ok(false);
            }
        }
    }

    fn costs(&self) -> Vec<f64> {
        self.history.reports.iter().map(|report| self.history.criterion.cost(report)).collect()
    }

    fn set_rates(&mut self, costs: &[f64]) {
        let Trainer { optimizer, schedule, plateau, .. } = &mut *self.trainer;
        if schedule.is_some() || plateau.is_some() {
            let lr = schedule.as_ref().map_or(self.lr, |schedule| schedule.lr(self.step));
            optimizer.set_lr(plateau.map_or(lr, |plateau| plateau.lr(lr, costs)));
        }
        schedule
            .iter()
            .filter_map(|schedule| schedule.momentum(self.step))
            .for_each(|momentum| optimizer.set_momentum(momentum));
    }

    fn diverged(&self, loss: f64, cause: String) -> Error {
        Error::Diverged { step: self.step, loss, cause }
    }

    fn training_scores(&self, is_over: bool) -> Result<Scores> {
        let sums = self.totals.over(&self.group)?;
        let scores = sums.scores(&self.trainer.metrics);
        match sums.weights[0] == 0.0 {
            true if is_over => Err(self.diverged(scores.loss, "a whole epoch's labels were ignored".to_owned())),
            false if !scores.loss.is_finite() => {
                Err(self.diverged(scores.loss, format!("the loss became {}", scores.loss)))
            }
            _ => Ok(scores),
        }
    }

    fn snapshot(&self) -> Checkpoint {
        Checkpoint::new(self.trainer.model, &self.trainer.optimizer, self.step)
    }

    /// A finite loss can have a gradient that is not, so if the state `is_kept`, all of it is read. Every rank calls this.
    fn check_state(&mut self, is_kept: bool, loss: f64) -> Result<()> {
        let mut spoilt = None;
        if is_kept && self.checked_at != self.step {
            spoilt = self.snapshot().non_finite()?.grown_since(&self.non_finite).map(str::to_owned);
            self.checked_at = self.step;
        }
        if self.on_any_rank(spoilt.is_some())? {
            let name = spoilt.as_deref().unwrap_or("another rank's state");
            return Err(self.diverged(loss, format!("{name} became NaN or infinite")));
        }
        Ok(())
    }

    /// Rank 0's, since running statistics differ among the ranks and all must decide alike.
    fn validation_scores(&self, loader: &Source<T>) -> Result<Scores> {
        let numbers = self.group.of_rank_zero(self.trainer.evaluate(loader)?.numbers().collect())?;
        Ok(Scores::from_numbers(&self.trainer.metric_names(), &numbers))
    }

    /// At the end of an epoch or within one. Gives whether the run goes on.
    fn report(&mut self, is_finished: bool) -> Result<bool> {
        let (start, training) = (Instant::now(), self.training_scores(is_finished)?);
        self.check_state(self.trainer.files.checkpoint.is_some() || self.trainer.files.best.is_some(), training.loss)?;
        let validation = self.validation.as_ref().map(|loader| self.validation_scores(loader)).transpose()?;
        if let Some(Scores { loss, .. }) = validation.as_ref().filter(|scores| !scores.loss.is_finite()) {
            return Err(self.diverged(training.loss, format!("the validation loss became {loss}")));
        }
        let (number, seconds) = (self.history.epochs.len() + 1, self.seconds + start.elapsed().as_secs_f64());
        let epoch = Epoch {
            epoch: number,
            step: self.step,
            lr: self.trainer.optimizer.lr(),
            seconds,
            training,
            validation,
            is_finished,
        };
        self.history.push(epoch.clone());
        self.seconds = seconds;
        if is_finished {
            (self.totals, self.seconds) = (self.trainer.no_totals(), 0.0);
        }
        self.say(&epoch);

        // The best weights go first: a kill between the two files then only repeats this epoch.
        self.write_best()?;
        #[cfg(feature = "tensorboard")]
        if let Some(board) = &self.board {
            // The epoch and the step are the axis, and a slash groups the curves.
            let mut numbers = self.columns.iter().zip(epoch.row()).skip(2);
            numbers.try_for_each(|(name, number)| board.add_scalar(&name.replacen('_', "/", 1), number, self.step))?;
        }
        self.write_checkpoint()?;
        self.write_logs()?;
        let breaks = self.trainer.callbacks.iter_mut().map(|callback| callback(&epoch)).filter(|flow| flow.is_break());
        let stops = breaks.count() > 0 || self.has_stalled() || self.is_told_to_stop();
        Ok(!self.on_any_rank(stops)?)
    }

    fn write_best(&self) -> Result<()> {
        let (Some(path), model) = (&self.trainer.files.best, self.trainer.model) else { return Ok(()) };
        let is_best = self.leads() && self.history.best().is_some_and(|best| best.step == self.step);
        match is_sharded(&model.parameters()) {
            true if self.on_any_rank(is_best)? => {
                self.group.gather(model.state_dict())?.map_or(Ok(()), |all| save_as(model, &all, path))
            }
            _ if is_best => save(model, path),
            _ => Ok(()),
        }
    }

    fn write_logs(&self) -> Result<()> {
        if !self.leads() {
            return Ok(());
        }
        let Files { csv_log, loss_plot, .. } = &self.trainer.files;
        csv_log.iter().try_for_each(|path| self.history.write_csv(&self.columns, path))?;
        loss_plot.iter().try_for_each(|path| self.history.plot().save(path))
    }

    /// A vector for each column of these rows, and how far the epoch under way has come.
    fn state_dict(&self, rows: &[Vec<f64>], Sums { scores, weights, .. }: Sums) -> StateDict {
        let column = |at: usize| Tensor::from_data(rows.iter().map(|row| row[at]).collect(), [rows.len()]);
        let under_way = [
            ("sums", Tensor::from_data(scores.clone(), [scores.len()])),
            ("weights", Tensor::from_data(weights, [scores.len()])),
            ("seconds", Tensor::from_data(vec![self.seconds], [])),
        ];
        let finished = self.columns.iter().enumerate().map(|(at, name)| (format!("history.{name}"), column(at)));
        finished.chain(under_way.map(|(name, value)| (name.to_owned(), value))).collect()
    }

    fn write_checkpoint(&self) -> Result<()> {
        let Some(path) = &self.trainer.files.checkpoint else { return Ok(()) };
        let totals = self.totals.over(&self.group)?;
        let snapshot = match is_sharded(&self.trainer.optimizer.parameters()) {
            true => self.snapshot().gather(&self.group)?,
            false => self.leads().then(|| self.snapshot()),
        };
        let Some(snapshot) = snapshot else { return Ok(()) };
        let rows: Vec<Vec<f64>> = self.history.reports.iter().map(Epoch::row).collect();
        let mut own = self.state_dict(&rows, totals.clone());
        own.extend(totals.rows.into_iter().enumerate().map(|(at, Rows { width, numbers })| {
            (format!("rows.{at}"), Tensor::from_slice(&numbers, [numbers.len() / width.max(1), width]))
        }));
        let finished = Vec::from_iter(self.history.reports.iter().map(|report| report.is_finished));
        own.extend(
            finished.contains(&false).then(|| ("finished".to_owned(), Tensor::from_slice(&finished, [finished.len()]))),
        );
        let checkpoint = snapshot.with("loader", self.training.state_dict()).with("trainer", own);
        self.trainer.scaler.iter().fold(checkpoint, |rest, scaler| rest.with("scaler", scaler.state_dict())).save(path)
    }

    fn resume(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (mut own, mut sums) = (checkpoint.get("trainer")?, Sums::zeros(&self.trainer.metrics));
        // In 0.1.0's files, every score's weight is the number of samples.
        if let Some(samples) = own.remove("samples").filter(|samples| samples.ndim() == 0) {
            own.insert("weights".to_owned(), samples.expand([sums.scores.len()]));
        }
        let epochs = own.get("history.epoch").map_or(0, Tensor::numel);
        let mut rows = vec![vec![0.0; self.columns.len()]; epochs];
        let finished = own.remove("finished").map_or(Ok(vec![true; epochs]), |finished| finished.try_to_data())?;
        let tallied = Vec::from_iter((0..sums.rows.len()).map(|at| own.remove(&format!("rows.{at}"))));
        check_fit(&own, &self.state_dict(&rows, sums.clone()))?;
        for (rows, saved) in sums.rows.iter_mut().zip(tallied) {
            let saved =
                saved.filter(|saved| saved.ndim() == 2).ok_or_else(|| Error::impossible_state("a metric's rows"))?;
            *rows = Rows { width: saved.size(1), numbers: saved.try_to_data()? };
        }
        for (at, name) in self.columns.iter().enumerate() {
            rows.iter_mut()
                .zip(own[&format!("history.{name}")].try_to_data()?)
                .for_each(|(row, number)| row[at] = number);
        }
        let sums = Sums { scores: own["sums"].try_to_data()?, weights: own["weights"].try_to_data()?, ..sums };
        if finished.len() != epochs || !sums.weights.iter().all(|weight| (0.0..f64::INFINITY).contains(weight)) {
            return Err(Error::impossible_state("the weights of the epoch's scores"));
        }
        // They are those of all ranks, so one takes them.
        let totals = match self.leads() {
            true => Totals::new(&self.trainer.metrics, sums, self.trainer.device()),
            false => self.trainer.no_totals(),
        };

        let (earlier, lr) = (self.training.state_dict(), self.trainer.optimizer.lr());
        self.training.load_state_dict(&checkpoint.get("loader")?)?;
        let restored = checkpoint.restore(self.trainer.model, &mut self.trainer.optimizer);
        restored.or_else(|error| self.training.load_state_dict(&earlier).and(Err(error)))?;
        self.trainer.optimizer.set_lr(lr);
        // A run that was not in f16 has no scaler, and a fresh one serves.
        if let Some((scaler, state)) = self.trainer.scaler.as_mut().zip(checkpoint.get("scaler").ok()) {
            scaler.load_state_dict(&state)?;
        }
        let names = self.trainer.metric_names();
        rows.iter()
            .zip(finished)
            .for_each(|(row, is_finished)| self.history.push(Epoch::from_row(&names, row, is_finished)));
        (self.step, self.history.resumed_at) = (checkpoint.step(), Some(checkpoint.step()));
        (self.totals, self.seconds) = (totals, own["seconds"].try_to_data()?[0]);
        Ok(())
    }
}
