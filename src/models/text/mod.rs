//! Models that read a text whole: an encoder or a decoder, under a head or a pooling.

mod encoder;
mod heads;
mod model;
mod pooling;
mod sentence;

pub use heads::Head;
pub use model::AutoTextModel;
pub use sentence::SentenceEncoder;

#[cfg(feature = "hub")]
pub(crate) use sentence::sentence_files;
