//! Generating for many requests at once, which join and leave a batch between steps.
//!
//! ```
//! use oxyfuse::{models::{Gpt2, Gpt2Config}, prelude::*, serve::{Engine, EngineOptions}};
//! use std::sync::Arc;
//!
//! let model = Gpt2::new(Gpt2Config::new().layers(1).heads(2).width(16).vocab(50).context(64));
//! let engine = Engine::new(Arc::new(model), EngineOptions::new())?;
//! let first = engine.submit(&[7, 3, 9], GenerateOptions::new(8))?;
//! let second = engine.submit(&[4], GenerateOptions::new(5).temperature(0.8).seed(1))?;
//! assert_eq!((first.ids()?.len(), second.ids()?.len()), (8, 5));
//! # Ok::<(), Error>(())
//! ```

mod completion;
mod engine;
mod options;
mod pages;
mod queue;
mod runner;
mod sampler;
mod scheduler;
mod sequence;
mod steps;

pub use completion::{Choice, Completion, Finish};
pub use engine::Engine;
pub use options::EngineOptions;
pub use queue::EngineStats;
