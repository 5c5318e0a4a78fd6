//! A whole training state as one safetensors file.

use super::{
    Safetensors, blame,
    finite::{NonFinite, buffer_names},
    foreign, load_tensors, save_tensors,
};
use crate::{
    DType, Error, Module, Optimizer, Result, StateDict, Tensor,
    nn::{nested, section},
    origin::{enter, require},
    tensor::random,
};
use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

const STEP: &str = "checkpoint.step";
const RANDOM_STATE: &str = "checkpoint.random_state";
const INITIAL_LR: &str = "checkpoint.initial_lr";
const RESERVED: [&str; 3] = ["checkpoint", "model", "optimizer"];

/// All that a run needs to go on as if it had never stopped: the model, the optimizer, the step, the random state, and
/// any other state dicts, such as a [`DataLoader`](crate::DataLoader)'s.
///
/// ```text
/// Checkpoint::new(&model, &optimizer, step).with("loader", loader.state_dict()).save("run.safetensors")?;
///
/// let checkpoint = Checkpoint::load("run.safetensors")?;
/// checkpoint.restore(&model, &mut optimizer)?;
/// loader.load_state_dict(&checkpoint.get("loader")?)?;
/// let step = checkpoint.step();
/// ```
#[derive(Clone)]
#[must_use]
pub struct Checkpoint {
    state: StateDict,
    step: usize,
    random_state: u64,
    initial_lr: Option<f64>,
    /// The keys of the model's buffers, unless it was loaded.
    buffers: BTreeSet<String>,
    /// Where it was loaded from.
    path: Option<PathBuf>,
}

impl Checkpoint {
    /// A snapshot, which later steps do not change. `step` is whatever count the loop goes by.
    pub fn new(model: &(impl Module + ?Sized), optimizer: &(impl Optimizer + ?Sized), step: usize) -> Checkpoint {
        let state = nested("model", model.state_dict()).chain(nested("optimizer", optimizer.state_dict())).collect();
        let (initial_lr, buffers) = (optimizer.initial_lr(), buffer_names(model, "model."));
        Checkpoint { state, step, random_state: random::state(), initial_lr, buffers, path: None }
    }

    /// Adds a state dict under a name that has no dot, and is not `model`, `optimizer` or `checkpoint`.
    #[track_caller]
    pub fn with(mut self, name: &str, state: StateDict) -> Checkpoint {
        let _op = enter("Checkpoint::with");
        require!(!name.is_empty() && !name.contains('.'), "the name {name:?} is empty or has a dot");
        require!(!RESERVED.contains(&name) && section(&self.state, name).is_empty(), "the name {name:?} is taken");
        self.state.extend(nested(name, state));
        self
    }

    /// Writes it as safetensors. The file is replaced whole or not at all.
    ///
    /// It is an error, and the file stays, if the model or the optimizer has NaN or infinities that the file has not.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if path.is_file() {
            self.non_finite()?.spare(path, || load_tensors(path), &self.buffers)?;
        }
        let numbers = [(STEP, self.step as i64), (RANDOM_STATE, self.random_state as i64)];
        let numbers = numbers.map(|(key, number)| (key.to_owned(), Tensor::from_data(vec![number], [])));
        let rate = self.initial_lr.map(|lr| (INITIAL_LR.to_owned(), Tensor::from_data(vec![lr], [])));
        save_tensors(&self.state.clone().into_iter().chain(numbers).chain(rate).collect(), path)
    }

    /// In the model and the optimizer. What else it holds, such as a best loss so far, may well be infinite.
    pub(crate) fn non_finite(&self) -> Result<NonFinite> {
        let is_trained = |name: &str| name.starts_with("model.") || name.starts_with("optimizer.");
        NonFinite::of(self.state.iter().filter(|(name, _)| is_trained(name)), &self.buffers)
    }

    /// Reads one onto the CPU. It can be restored on any device.
    pub fn load(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        // Only in safetensors is no tensor larger than its file, which the code that resumes counts on.
        if !matches!(foreign::read(path).map_err(|cause| blame(path, cause))?, foreign::Contents::Safetensors) {
            return Err(Error::file(
                path,
                "not a checkpoint: it is PyTorch's, NumPy's or GGUF. For weights, use `load`",
            ));
        }
        let mut state = Safetensors::open(path)?.read_all()?;
        let mut number = |key: &str| match state.remove(key) {
            Some(number) if (number.ndim(), number.dtype()) == (0, DType::I64) => Ok(number.try_to_data::<i64>()?[0]),
            _ => {
                Err(Error::file(path, format_args!("not a checkpoint: it has no {key}. For weights alone, use `load`")))
            }
        };
        let (step, random_state) = (number(STEP)?, number(RANDOM_STATE)? as u64);
        let step = step.try_into().map_err(|_| Error::file(path, format_args!("it is corrupt: its step is {step}")))?;
        let initial_lr = state.remove(INITIAL_LR).filter(|lr| lr.ndim() == 0).map(|lr| lr.try_to_data()).transpose()?;
        let (initial_lr, buffers) = (initial_lr.map(|lr| lr[0]), BTreeSet::new());
        Ok(Checkpoint { state, step, random_state, initial_lr, buffers, path: Some(path.to_owned()) })
    }

    /// The step that it was made with.
    pub fn step(&self) -> usize {
        self.step
    }

    /// The state dict that [`with`](Checkpoint::with) added under this name, or the `model`'s or the `optimizer`'s.
    pub fn get(&self, name: &str) -> Result<StateDict> {
        let state = section(&self.state, name);
        if state.is_empty() && !RESERVED.contains(&name) {
            let missing = vec![name.to_owned()];
            return Err(self.blame(Error::StateMismatch { missing, unexpected: Vec::new(), misshapen: Vec::new() }));
        }
        Ok(state)
    }

    /// Loads the model, the optimizer and the process's random state, all or nothing.
    ///
    /// If the optimizer has the learning rate that the saved one was made with, it takes the rate that the run had come
    /// to. Any other rate is the program's choice, and stays, as do all its other settings.
    pub fn restore(&self, model: &(impl Module + ?Sized), optimizer: &mut (impl Optimizer + ?Sized)) -> Result<()> {
        let (earlier, given) = (model.state_dict(), optimizer.lr());
        model.load_state_dict(&section(&self.state, "model")).map_err(|error| self.blame(error))?;
        if let Err(error) = optimizer.load_state_dict(&section(&self.state, "optimizer")) {
            return model.load_state_dict(&earlier).and(Err(self.blame(error)));
        }
        if self.initial_lr.is_some_and(|initial| initial != given) {
            optimizer.set_lr(given);
        }
        random::set_state(self.random_state);
        Ok(())
    }

    pub(crate) fn state_mut(&mut self) -> &mut StateDict {
        &mut self.state
    }

    /// Names the file in a mismatch.
    pub(crate) fn blame(&self, error: Error) -> Error {
        match (&self.path, error) {
            (Some(path), error @ Error::StateMismatch { .. }) => Error::file(path, error),
            (_, error) => error,
        }
    }
}

/// The model's part of a checkpoint, and any other state dict as it is.
pub(super) fn weights(state: StateDict) -> StateDict {
    if state.contains_key(STEP) && state.contains_key(RANDOM_STATE) { section(&state, "model") } else { state }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("step", &self.step).field("tensors", &self.state.len()).finish()
    }
}
