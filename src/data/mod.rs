//! Datasets, and the ways in which their samples reach a device.

mod chunks;
mod dataset;
mod loader;
mod mnist;
mod rows;
mod seeded;
mod tensors;

pub use chunks::{map_chunks, map_reduce_chunks};
pub use dataset::{Dataset, Subset, TensorDataset, random_split};
pub use loader::{Batches, DataLoader};
pub use mnist::Mnist;
pub use tensors::Tensors;
