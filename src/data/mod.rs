//! Datasets, and the ways in which their samples reach a device.

mod chunks;
mod dataset;
mod loader;
mod mnist;
mod padded;
mod place;
mod rows;
mod sampler;
mod seeded;
mod source;
mod stream;
mod table;
mod tensors;
mod tokens;
mod transforms;

pub use chunks::{map_chunks, map_reduce_chunks};
pub use dataset::{Dataset, Pass, Samples, Subset, TensorDataset, random_split};
pub use loader::{Batches, DataLoader};
pub use mnist::Mnist;
pub use padded::Padded;
pub use source::Loader;
pub use stream::{StreamBatches, StreamLoader};
pub use table::{Table, TableOptions};
pub use tensors::Tensors;
pub use tokens::TokenFiles;

pub(crate) use source::{Source, sealed};
