//! An engine's sizes.

use crate::{
    LanguageModel, Result,
    generate::{PAGE, refusal},
};
use std::{fmt, sync::Arc};

const DEFAULT_CACHE_TOKENS: usize = 1 << 14;
/// Slots are numbered in `i32`.
const MOST_TOKENS: usize = 1 << 30;
const MOST_ROWS: usize = 1 << 16;
const MOST_DRAFTED: usize = 16;

/// The keyword arguments of [`Engine::new`](super::Engine::new), which refuses those that are out of range.
#[derive(Clone)]
#[must_use]
pub struct EngineOptions {
    pub(super) batch: usize,
    cache_tokens: Option<usize>,
    pub(super) chunk: usize,
    pub(super) queue: usize,
    pub(super) draft: Option<(Arc<dyn LanguageModel>, usize)>,
}

impl EngineOptions {
    /// The defaults, with no draft model.
    pub fn new() -> EngineOptions {
        EngineOptions { batch: 64, cache_tokens: None, chunk: 512, queue: 1024, draft: None }
    }

    /// The most requests that run at once: 64 by default.
    pub fn batch(self, requests: usize) -> EngineOptions {
        EngineOptions { batch: requests, ..self }
    }

    /// How many tokens the cache holds for all requests together. Its memory is taken at the start.
    ///
    /// The default is 16,384, or the batch times the model's context if that is less.
    pub fn cache_tokens(self, tokens: usize) -> EngineOptions {
        EngineOptions { cache_tokens: Some(tokens), ..self }
    }

    /// How many tokens of a prompt are read at a time, while the other requests wait for their next token: 512 by default.
    pub fn chunk(self, tokens: usize) -> EngineOptions {
        EngineOptions { chunk: tokens, ..self }
    }

    /// The most requests that may wait to join the batch: 1,024 by default.
    pub fn queue(self, requests: usize) -> EngineOptions {
        EngineOptions { queue: requests, ..self }
    }

    /// Decodes speculatively: a smaller model with the same tokenizer guesses so many tokens, up to 16, and one step of
    /// the real model checks them all. The tokens, greedy or sampled, are those that the real model alone would give.
    pub fn draft(self, model: Arc<dyn LanguageModel>, tokens: usize) -> EngineOptions {
        EngineOptions { draft: Some((model, tokens)), ..self }
    }

    /// How many pages requests can have, if all the sizes are in range.
    pub(super) fn pages(&self, context: usize) -> Result<usize> {
        let tokens = self.cache_tokens.unwrap_or(self.batch.saturating_mul(context).min(DEFAULT_CACHE_TOKENS));
        let sizes = [
            ("batch", self.batch, MOST_ROWS),
            ("cache_tokens", tokens, MOST_TOKENS),
            ("chunk", self.chunk, MOST_TOKENS),
            ("queue", self.queue, usize::MAX),
            ("draft", self.draft.as_ref().map_or(1, |draft| draft.1), MOST_DRAFTED),
        ];
        match sizes.into_iter().find(|&(_, size, most)| size == 0 || size > most) {
            Some((name, size, most)) => Err(refusal(format!("{name}: {size} is not from 1 to {most}"))),
            None => Ok(tokens.div_ceil(PAGE)),
        }
    }
}

impl Default for EngineOptions {
    fn default() -> EngineOptions {
        EngineOptions::new()
    }
}

impl fmt::Debug for EngineOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineOptions")
            .field("batch", &self.batch)
            .field("cache_tokens", &self.cache_tokens)
            .field("chunk", &self.chunk)
            .field("queue", &self.queue)
            .field("draft", &self.draft.as_ref().map(|draft| draft.1))
            .finish()
    }
}
