//! A run's progress and its files, from which it can go on after Ctrl-C or a kill.

use anyhow::{Context, Result, ensure};
use oxyfuse::{Plot, distributed::ProcessGroup, prelude::*};
use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

const CHECKPOINT: &str = "checkpoint.safetensors";
const BEST: &str = "model.safetensors";
const PICTURE: &str = "loss.svg";
const SAVE_EVERY: Duration = Duration::from_secs(5);
/// Training goes on for this many times as long as a checkpoint takes to write.
const WORK_PER_SAVE: u32 = 50;

pub struct Run {
    folder: PathBuf,
    /// What must be the same for a checkpoint to be this run's.
    identity: Vec<i64>,
    steps: usize,
    pub step: usize,
    /// Steps and losses; likewise `validation`.
    pub training: Vec<[f64; 2]>,
    pub validation: Vec<[f64; 2]>,
    /// For training in `f16`.
    pub scaler: GradScaler,
    saved_at: Instant,
    save_time: Duration,
}

impl Run {
    /// Goes on from the folder's checkpoint, if it has one.
    pub fn open(
        folder: &Path,
        identity: Vec<i64>,
        steps: usize,
        model: &impl Module,
        optimizer: &mut impl Optimizer,
        group: &ProcessGroup,
    ) -> Result<Run> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let (path, saved_at, save_time) = (folder.join(CHECKPOINT), Instant::now(), Duration::ZERO);
        let (folder, training, validation) = (folder.to_owned(), Vec::new(), Vec::new());
        let scaler = GradScaler::new();
        let mut run = Run { folder, identity, steps, step: 0, training, validation, scaler, saved_at, save_time };
        // Rank 0 goes first, as it may set the checkpoint aside.
        for is_turn in [group.rank() == 0, group.rank() > 0] {
            if is_turn && path.exists() {
                let advice = || format!("cannot resume from {}: delete it, or choose another --out", path.display());
                run.resume(&path, model, optimizer).with_context(advice)?;
            }
            group.barrier()?;
        }
        let own = Tensor::from_data(vec![run.step as i32], [1]).to(model.parameters()[0].tensor().device());
        let reached = group.all_gather(&own)?.to_data::<i32>();
        ensure!(reached.iter().all(|&step| step == reached[0]), "--out must be a folder that all ranks share");
        if run.step > 0 && group.rank() == 0 {
            println!("resuming from step {} of {steps} in {}", run.step, path.display());
        }
        Ok(run)
    }

    fn resume(&mut self, path: &Path, model: &impl Module, optimizer: &mut impl Optimizer) -> Result<()> {
        let checkpoint = Checkpoint::load(path)?;
        let (state, step) = (checkpoint.get("run")?, checkpoint.step());
        let field = |name: &str| state.get(name).with_context(|| format!("it has no {name}"));
        if field("identity")?.to_data::<i64>() != self.identity || step > self.steps {
            let is_finished = field("steps")?.to_data::<i64>() == [step as i64];
            ensure!(
                is_finished,
                "it is step {step} of an unfinished run with another text, another preset or more steps"
            );
            return self.set_aside();
        }
        checkpoint.restore(model, optimizer)?;
        if let Ok(state) = checkpoint.get("scaler") {
            self.scaler.load_state_dict(&state)?;
        }
        let curve = |name| anyhow::Ok(field(name)?.to_data::<f64>().as_chunks().0.to_vec());
        (self.step, self.training, self.validation) = (step, curve("training")?, curve("validation")?);
        Ok(())
    }

    /// Moves another run's files to a folder of their own.
    fn set_aside(&self) -> Result<()> {
        let mut names = (1..).map(|number| self.folder.join(format!("earlier-{number}")));
        let aside = names.find(|folder| !folder.exists()).context("there is no free name")?;
        fs::create_dir(&aside)?;
        for name in [BEST, PICTURE, CHECKPOINT].into_iter().filter(|name| self.folder.join(name).exists()) {
            fs::rename(self.folder.join(name), aside.join(name))?;
        }
        println!("moved a finished run with other settings to {}", aside.display());
        Ok(())
    }

    /// The weights with the least validation loss.
    pub fn best_path(&self) -> PathBuf {
        self.folder.join(BEST)
    }

    pub fn picture_path(&self) -> PathBuf {
        self.folder.join(PICTURE)
    }

    pub fn best_loss(&self) -> f64 {
        self.validation.iter().map(|&[_, loss]| loss).fold(f64::INFINITY, f64::min)
    }

    /// Whether a checkpoint is worth its time: every few seconds, and sooner at a `milestone`.
    pub fn is_save_due(&self, milestone: bool) -> bool {
        let unsaved = self.saved_at.elapsed();
        unsaved >= WORK_PER_SAVE * self.save_time && (milestone || unsaved >= SAVE_EVERY)
    }

    /// Writes the checkpoint and the picture.
    pub fn save(&mut self, model: &impl Module, optimizer: &impl Optimizer) -> Result<()> {
        let start = Instant::now();
        let curve = |points: &[[f64; 2]]| Tensor::from_data(points.concat(), [points.len(), 2]);
        let state = [
            ("identity", Tensor::from_data(self.identity.clone(), [self.identity.len()])),
            ("steps", Tensor::scalar(self.steps)),
            ("training", curve(&self.training)),
            ("validation", curve(&self.validation)),
        ];
        let state = state.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        let checkpoint = Checkpoint::new(model, optimizer, self.step).with("run", state);
        checkpoint.with("scaler", self.scaler.state_dict()).save(self.folder.join(CHECKPOINT))?;
        Plot::new("step", "loss, nats per byte")
            .line("training", self.training.iter().copied().map(Into::into))
            .line("validation", self.validation.iter().copied().map(Into::into))
            .save(self.picture_path())?;
        (self.saved_at, self.save_time) = (Instant::now(), start.elapsed());
        Ok(())
    }
}
