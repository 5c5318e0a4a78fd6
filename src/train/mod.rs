//! A ready-made training loop, and what it measures and writes.

mod classes;
mod fit;
mod history;
mod meter;
mod metric;
mod plot;
mod progress;
mod step;
mod tally;
#[cfg(feature = "tensorboard")]
mod tensorboard;
mod totals;
mod trainer;

pub use history::{Epoch, History, Scores};
pub use meter::{ConfusionMatrix, Meter};
pub use metric::{Metric, accuracy, top_k_accuracy};
pub use plot::Plot;
pub use tally::Average;
#[cfg(feature = "tensorboard")]
pub use tensorboard::SummaryWriter;
pub use trainer::{Step, Trainer};
