//! What can go wrong with files, devices and memory. Mistakes in shapes, dtypes and devices panic instead.

use crate::device::Device;
use std::{fmt, panic::Location, path::PathBuf};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure that a correct program can meet. `Debug` prints the message, as `main` shows errors that way.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A device's name did not parse.
    #[error("unknown device {name:?}: say cpu, cuda, cuda:1, wgpu or wgpu:1")]
    #[non_exhaustive]
    UnknownDevice {
        /// The text that was given.
        name: String,
    },
    /// A device cannot be used in this build or on this machine.
    #[error("{device} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The device that was asked for.
        device: Device,
        /// What is missing, and how to get it.
        reason: String,
    },
    /// A driver or one of its libraries reported a failure.
    #[error("{device} failed: {reason}")]
    #[non_exhaustive]
    Backend {
        /// The device that failed.
        device: Device,
        /// The call and its status.
        reason: String,
    },
    /// An allocation failed, or would have passed [`Device::set_memory_limit`].
    #[error(
        "out of memory on {device}: {requested} bytes were asked for with {in_use} in use{}{}",
        limit.map(|limit| format!(" and a limit of {limit}")).unwrap_or_default(),
        needed_by.as_ref().map(|op| format!("; the largest value is from {op}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The device that is full.
        device: Device,
        /// The size of the allocation that failed.
        requested: usize,
        /// The bytes that were in use.
        in_use: usize,
        /// The limit, if one is set.
        limit: Option<usize>,
        /// The op that needed the most, and its line.
        needed_by: Option<String>,
    },
    /// A kernel met an index or a label outside its dimension. Its result stays this error, as does all that is made from it.
    #[error("{op} at {location}: index {index} is out of range for a dimension of size {size}")]
    #[non_exhaustive]
    IndexOutOfRange {
        /// The op that was given the index.
        op: &'static str,
        /// Where the op was called.
        location: &'static Location<'static>,
        /// One of the bad indices.
        index: i64,
        /// The size of the indexed dimension.
        size: usize,
    },
    /// A kernel met an integer divisor of zero. Its result stays this error, as does all that is made from it.
    #[error("{op} at {location}: integer division by zero")]
    #[non_exhaustive]
    DivisionByZero {
        /// The op that was given the divisor.
        op: &'static str,
        /// Where the op was called.
        location: &'static Location<'static>,
    },
    /// A matrix has no inverse. The result stays this error, as does all that is made from it.
    #[error("{op} at {location}: a matrix is singular")]
    #[non_exhaustive]
    Singular {
        /// The op.
        op: &'static str,
        /// Where it was called.
        location: &'static Location<'static>,
    },
    /// A matrix has no Cholesky factor. The result stays this error, as does all that is made from it.
    #[error("{op} at {location}: a matrix is not positive definite. If only by rounding, add a little to its diagonal")]
    #[non_exhaustive]
    NotPositiveDefinite {
        /// The op.
        op: &'static str,
        /// Where it was called.
        location: &'static Location<'static>,
    },
    /// What a [`score_mod`](crate::AttentionOptions::score_mod) or [`vmap`](crate::vmap) closure is given was read, in it or later.
    #[error(
        "the closure of {op} at {location} is given a stand-in. Neither it nor what is made from it can be read or moved"
    )]
    #[non_exhaustive]
    StandIn {
        /// The op.
        op: &'static str,
        /// Where it was called.
        location: &'static Location<'static>,
    },
    /// A file could not be read, understood or written.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The cause.
        reason: String,
    },
    /// A file could not be downloaded.
    #[error("{url}: {reason}")]
    #[non_exhaustive]
    Download {
        /// What was asked for.
        url: String,
        /// The cause.
        reason: String,
    },
    /// [`generate()`](crate::generate()), or a model that embeds or transcribes, was given an input or an option that cannot be served.
    #[error("invalid request: {reason}")]
    #[non_exhaustive]
    InvalidRequest {
        /// What is wrong with it.
        reason: String,
    },
    /// A language model gave logits from which no token can be chosen.
    #[error(
        "generate: the logits for prompt {sequence} are NaN or infinite. Check the weights, or use a dtype with more range"
    )]
    #[non_exhaustive]
    InvalidLogits {
        /// Which of the prompts they continue.
        sequence: usize,
    },
    /// An [`Engine`](crate::serve::Engine) has as many waiting requests as it takes. Try again later.
    #[error("the queue is full, with {limit} requests that wait")]
    #[non_exhaustive]
    QueueFull {
        /// The size of the queue.
        limit: usize,
    },
    /// An [`Engine`](crate::serve::Engine) was dropped before a request ended, or a model or a hook panicked in it.
    #[error("the request was aborted: {reason}")]
    #[non_exhaustive]
    Aborted {
        /// The cause.
        reason: String,
    },
    /// A chat template did not parse, refused the messages, or ran past its limit.
    #[error("chat template: {reason}")]
    #[non_exhaustive]
    Template {
        /// The cause, with the template's line.
        reason: String,
    },
    /// A state dict does not fit the model or optimizer. Nothing was loaded.
    #[error(
        "the state dict does not fit{}{}{}",
        list("missing", missing),
        list("unexpected", unexpected),
        list("misshapen", misshapen)
    )]
    #[non_exhaustive]
    StateMismatch {
        /// Keys that the destination has and the state dict lacks.
        missing: Vec<String>,
        /// Keys that the destination has no place for.
        unexpected: Vec<String>,
        /// Keys whose shapes differ, each with both shapes.
        misshapen: Vec<String>,
    },
    /// A weight cannot be [quantised](crate::quantize).
    #[error("{name} cannot be quantised: it has NaN, or numbers beyond the range of f16")]
    #[non_exhaustive]
    Quantization {
        /// Its path in the model.
        name: String,
    },
    /// A [process group](crate::distributed) could not be joined, or has lost a rank.
    #[error("{reason}")]
    #[non_exhaustive]
    Distributed {
        /// The cause.
        reason: String,
    },
    /// A [`Trainer`](crate::Trainer)'s loss or state is infinite or NaN. Its files were left as they were.
    #[error("{cause} by step {step}: lower the learning rate, clip the gradients, or check the data")]
    #[non_exhaustive]
    Diverged {
        /// The steps that had been taken.
        step: usize,
        /// The epoch's mean loss so far.
        loss: f64,
        /// What is not finite: that loss, the validation loss, or a tensor of the model or the optimizer.
        cause: String,
    },
}

fn list(kind: &str, keys: &[String]) -> String {
    if keys.is_empty() { String::new() } else { format!("; {kind}: {}", keys.join(", ")) }
}

impl Error {
    /// Whether a kernel met a bad element, which fails only the values that are made from it.
    pub(crate) fn is_fault(&self) -> bool {
        matches!(
            self,
            Error::IndexOutOfRange { .. }
                | Error::DivisionByZero { .. }
                | Error::Singular { .. }
                | Error::NotPositiveDefinite { .. }
        )
    }

    /// An [`Error::File`], for a dataset of your own.
    pub fn file(path: impl Into<PathBuf>, reason: impl fmt::Display) -> Error {
        Error::File { path: path.into(), reason: reason.to_string() }
    }

    /// For a state dict with the right keys and shapes, and a value that cannot be.
    pub(crate) fn impossible_state(what: &str) -> Error {
        let unexpected = vec![format!("the value of {what}")];
        Error::StateMismatch { missing: Vec::new(), unexpected, misshapen: Vec::new() }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// For calls whose signature has no room for an error.
pub(crate) trait OrPanic<T> {
    fn or_panic(self) -> T;
}

impl<T> OrPanic<T> for Result<T> {
    #[track_caller]
    fn or_panic(self) -> T {
        match self {
            Ok(value) => value,
            Err(error) => crate::origin::raise(error.to_string()),
        }
    }
}
