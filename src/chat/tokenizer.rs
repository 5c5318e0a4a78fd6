//! Between text and a model's tokens.

use super::template::ChatTemplate;
use crate::{Error, Result, generate::refusal};
use serde_json::{Map, Value};
use std::{
    fmt,
    path::{Path, PathBuf},
};

/// A published model's tokenizer, with its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    template: Result<ChatTemplate>,
    stop_tokens: Vec<u32>,
}

/// What a model's files say beside the vocabulary.
#[derive(Default)]
pub(super) struct Settings {
    pub template: Option<String>,
    /// For a conversation with tools, if that has its own.
    pub tool_template: Option<String>,
    /// The texts of `bos_token` and its like, which a template may use.
    pub special_tokens: Map<String, Value>,
    pub stop_tokens: Vec<u32>,
}

impl Tokenizer {
    pub(super) fn new(mut inner: tokenizers::Tokenizer, path: &Path, settings: Settings) -> Result<Tokenizer> {
        inner.with_padding(None).with_truncation(None).map_err(|error| Error::file(path, error))?;
        let Settings { template, tool_template, special_tokens, stop_tokens } = settings;
        let template = template.ok_or_else(|| Error::file(path, "the model has no chat template"));
        let template = template.and_then(|own| ChatTemplate::of_model(&own, tool_template.as_deref(), special_tokens));
        Ok(Tokenizer { inner, path: path.to_owned(), template, stop_tokens })
    }

    /// A prompt's tokens, with those that the model wants around a text, such as its start token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The tokens of what the [template](ChatTemplate::render) makes of a conversation. It has added all special ones.
    pub fn encode_chat(&self, messages: &[Value], variables: &[(&str, Value)]) -> Result<Vec<u32>> {
        self.ids(&self.template()?.render(messages, variables)?, false)
    }

    /// The text of these tokens, without the special ones and those that it does not know.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(|error| Error::file(&self.path, error))
    }

    /// One token's text, as it is in the middle of others, even if it is special. Part of a character is U+FFFD.
    pub fn token_text(&self, id: u32) -> String {
        // A text's first token may lose its leading space.
        let [once, twice] = [&[id][..], &[id, id]].map(|ids| self.inner.decode(ids, false).unwrap_or_default());
        twice.strip_prefix(&once).map_or_else(|| once.clone(), str::to_owned)
    }

    /// The model's chat template.
    ///
    /// # Errors
    /// [`Error::File`] if it has none, and [`Error::Template`] if that does not parse.
    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(Error::clone)
    }

    /// The tokens that end a turn, as far as the tokenizer's files say. The model may have
    /// [others](crate::serve::Engine::stop_tokens).
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Whether [`decode`](Tokenizer::decode) keeps the token.
    pub(super) fn is_text(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some_and(|token| !self.inner.get_added_vocabulary().is_special_token(&token))
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|error| refusal(format!("the text cannot be tokenized: {error}")))?.get_ids().to_vec())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("path", &self.path).finish_non_exhaustive()
    }
}
