//! A completion's text as it comes, in whole characters and up to any stop string.

use super::tokenizer::Tokenizer;
use crate::{
    Result,
    serve::{Choice, Completion, Finish},
};
use std::{char::REPLACEMENT_CHARACTER, iter::FusedIterator, mem::take};

/// A character has at most four bytes, and so spans at most four tokens.
const CHARACTER_TOKENS: usize = 4;
/// Text that has ended in U+FFFD for so many tokens is taken to mean it. Each token decodes all of those again.
const MOST_UNSENT: usize = 64;

/// One token, and the text that it completes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// It is empty while a character is incomplete or a stop string may have begun, and for a special token.
    pub text: String,
    /// The token, with any log-probabilities.
    pub token: Choice,
}

/// The text of a [`Completion`], without its stop token. An error is the last item. Drop it to cancel the request.
#[derive(Debug)]
#[must_use]
pub struct TextStream<'a> {
    /// Until the end.
    completion: Option<Completion>,
    tokenizer: &'a Tokenizer,
    /// The latest tokens. The first `sent` are there because a token's leading space depends on the one before.
    window: Vec<u32>,
    sent: usize,
    stop_strings: Vec<String>,
    /// What may be the start of a stop string.
    held: String,
    finish: Option<Finish>,
    cached_tokens: usize,
}

impl<'a> TextStream<'a> {
    /// A text of its own, as a reply in a chat is.
    pub fn new(completion: Completion, tokenizer: &'a Tokenizer) -> TextStream<'a> {
        let (window, stop_strings, held) = Default::default();
        let (completion, finish) = (Some(completion), None);
        TextStream { completion, tokenizer, window, sent: 0, stop_strings, held, finish, cached_tokens: 0 }
    }

    /// Makes it continue this prompt's text. Some tokenizers would otherwise drop its leading space.
    pub fn after(self, prompt: &[u32]) -> TextStream<'a> {
        let is_whole = |tail: &&[u32]| {
            self.tokenizer.decode(tail).is_ok_and(|text| !text.is_empty() && !text.contains(REPLACEMENT_CHARACTER))
        };
        let tail = (1..=CHARACTER_TOKENS.min(prompt.len())).map(|count| &prompt[prompt.len() - count..]).find(is_whole);
        let window = tail.unwrap_or_default().to_vec();
        TextStream { sent: window.len(), window, ..self }
    }

    /// Ends the text before the first of these that appears in it, and cancels the request. An empty one is ignored.
    pub fn stop_strings(self, strings: &[impl AsRef<str>]) -> TextStream<'a> {
        let strings = strings.iter().map(AsRef::as_ref).filter(|string| !string.is_empty());
        TextStream { stop_strings: strings.map(str::to_owned).collect(), ..self }
    }

    /// Waits for all the text that is still to come.
    pub fn text(self) -> Result<String> {
        self.map(|piece| Ok(piece?.text)).collect()
    }

    /// `None` until the stream has ended, and after an error.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// As [`Completion::cached_tokens`].
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    fn piece(&mut self, token: Choice) -> Result<Piece> {
        if self.finish != Some(Finish::Stop) && self.tokenizer.is_text(token.id) {
            self.window.push(token.id);
        }
        let complete = self.complete_text()?;
        self.held.push_str(&complete);
        if let Some(at) = self.stop_strings.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(at);
            self.finish = Some(Finish::Stop);
        }
        let may_stop = |&at: &usize| self.stop_strings.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let unsure = self.held.char_indices().map(|(at, _)| at).find(may_stop).filter(|_| self.finish.is_none());
        let unsure = self.held.split_off(unsure.unwrap_or(self.held.len()));
        Ok(Piece { text: std::mem::replace(&mut self.held, unsure), token })
    }

    /// The text of the tokens that have not been sent, once it ends in a whole character.
    fn complete_text(&mut self) -> Result<String> {
        let (whole, unsent) = (self.tokenizer.decode(&self.window)?, self.window.len() - self.sent);
        if unsent == 0 || (whole.ends_with(REPLACEMENT_CHARACTER) && self.finish.is_none() && unsent < MOST_UNSENT) {
            return Ok(String::new());
        }
        let before = self.tokenizer.decode(&self.window[..self.sent])?;
        self.window.drain(..take(&mut self.sent));
        self.sent = unsent;
        match whole.strip_prefix(&before) {
            Some(text) => Ok(text.to_owned()),
            // One bad byte spoils a whole run of byte tokens, those that were sent included.
            None => self.tokenizer.decode(&self.window),
        }
    }
}

impl Iterator for TextStream<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        let mut completion = self.completion.take()?;
        let token = completion.next();
        (self.finish, self.cached_tokens) = (completion.finish(), completion.cached_tokens());
        let piece = token?.and_then(|token| self.piece(token));
        self.completion = (piece.is_ok() && self.finish.is_none()).then_some(completion);
        Some(piece)
    }
}

impl FusedIterator for TextStream<'_> {}
