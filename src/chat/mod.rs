//! Text on top of an [`Engine`](crate::serve::Engine): a model's tokenizer and chat template, and replies that stream.
//!
//! ```no_run
//! use oxyfuse::{chat::{Chat, Tokenizer}, models::AutoLanguageModel, prelude::*, serve::{Engine, EngineOptions}};
//! use std::sync::Arc;
//!
//! let model = AutoLanguageModel::from_pretrained("models/smollm2")?;
//! let engine = Engine::new(Arc::new(model), EngineOptions::new().batch(1))?;
//! let tokenizer = Tokenizer::from_pretrained("models/smollm2")?;
//! let mut chat = Chat::new(&engine, &tokenizer);
//! for piece in chat.say("Name three rivers.", GenerateOptions::new(200))? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), Error>(())
//! ```

mod conversation;
mod folder;
mod gguf;
mod jinja;
mod json;
mod template;
mod text;
mod tokenizer;

pub use conversation::{Chat, Reply, message};
pub use template::ChatTemplate;
pub use text::{Piece, TextStream};
pub use tokenizer::Tokenizer;

use crate::Result;
use std::path::Path;

impl Tokenizer {
    /// From a folder with a `tokenizer.json`, and perhaps a `tokenizer_config.json` and a `chat_template.jinja`; or from a GGUF file.
    ///
    /// A template that is missing or does not parse is an error only of [`template`](Tokenizer::template).
    pub fn from_pretrained(path: impl AsRef<Path>) -> Result<Tokenizer> {
        if path.as_ref().is_dir() { folder::open(path.as_ref()) } else { gguf::open(path.as_ref()) }
    }
}
