//! A conversation that remembers its turns.

use super::{
    text::{Piece, TextStream},
    tokenizer::Tokenizer,
};
use crate::{
    GenerateOptions, Result,
    serve::{Engine, Finish},
};
use serde_json::{Value, json};
use std::iter::FusedIterator;

/// `{"role": role, "content": content}`. The usual roles are `system`, `user`, `assistant` and `tool`.
pub fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

/// A conversation with a model. Many can share one engine.
///
/// Each turn renders all the messages, and the engine reads only what follows the prefix that it still has. So the cache
/// lasts between turns, and stays right when a message is edited or the template rewrites an earlier one.
#[derive(Clone, Debug)]
pub struct Chat<'a> {
    /// The turns so far, which may be changed freely.
    pub messages: Vec<Value>,
    /// What the [template](super::ChatTemplate::render) gets beside them, such as `tools`.
    pub variables: Vec<(&'a str, Value)>,
    engine: &'a Engine,
    tokenizer: &'a Tokenizer,
}

/// The assistant's turn as it comes. All that has been taken from it is the [`Chat`]'s last message.
#[derive(Debug)]
#[must_use]
pub struct Reply<'a> {
    stream: TextStream<'a>,
    message: &'a mut Value,
}

impl<'a> Chat<'a> {
    /// With no messages.
    pub fn new(engine: &'a Engine, tokenizer: &'a Tokenizer) -> Chat<'a> {
        Chat { messages: Vec::new(), variables: Vec::new(), engine, tokenizer }
    }

    /// The tokens that end a reply unless its options name others: the model's, and the tokenizer's.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let all = self.engine.stop_tokens().iter().chain(self.tokenizer.stop_tokens());
        all.copied().filter(|&id| (id as usize) < self.engine.vocab()).collect()
    }

    /// Adds a message from the user, and starts the reply. After an error the messages are as they were.
    pub fn say(&mut self, text: &str, mut options: GenerateOptions) -> Result<Reply<'_>> {
        options.stop_tokens.get_or_insert_with(|| self.stop_tokens());
        self.messages.push(message("user", text));
        let prompt = self.tokenizer.encode_chat(&self.messages, &self.variables);
        let completion =
            prompt.and_then(|prompt| self.engine.submit(&prompt, options)).inspect_err(|_| _ = self.messages.pop())?;
        self.messages.push(message("assistant", ""));
        let message = self.messages.last_mut().expect("one was just added");
        Ok(Reply { stream: TextStream::new(completion, self.tokenizer), message })
    }
}

impl Reply<'_> {
    /// As [`TextStream::stop_strings`].
    pub fn stop_strings(self, strings: &[impl AsRef<str>]) -> Self {
        Reply { stream: self.stream.stop_strings(strings), ..self }
    }

    /// Waits for all the text that is still to come.
    pub fn text(self) -> Result<String> {
        self.map(|piece| Ok(piece?.text)).collect()
    }

    /// As [`TextStream::finish`].
    pub fn finish(&self) -> Option<Finish> {
        self.stream.finish()
    }

    /// How many tokens of the conversation were in the cache already. It is known with the first piece.
    pub fn cached_tokens(&self) -> usize {
        self.stream.cached_tokens()
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        let piece = self.stream.next()?;
        if let (Ok(piece), Value::String(content)) = (&piece, &mut self.message["content"]) {
            content.push_str(&piece.text);
        }
        Some(piece)
    }
}

impl FusedIterator for Reply<'_> {}
