//! Encoder-decoders: T5 and Whisper.

mod buckets;
mod log_mel;
mod model;
mod side;
mod t5;
mod transcribe;
mod whisper;

pub use model::AutoSeq2Seq;
pub use transcribe::{Segment, TranscribeOptions, Whisper};
