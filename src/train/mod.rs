//! A ready-made training loop, and what it measures and writes.

mod fit;
mod history;
mod metric;
mod plot;
mod progress;
mod totals;
mod trainer;

pub use history::{Epoch, History, Scores};
pub use metric::{Metric, accuracy, top_k_accuracy};
pub use plot::Plot;
pub use trainer::Trainer;
