//! The handle that checks requests and queues them.

use super::{
    completion::Completion,
    options::EngineOptions,
    pages::Table,
    queue::{EngineStats, Queue},
    sampler::MOST_LOGPROBS,
    scheduler::Scheduler,
    sequence::{Phase, Sampling, Sequence},
    steps::Steps,
};
use crate::{generate::refusal, prelude::*};
use std::{fmt, sync::Arc, thread};

/// Runs a [`LanguageModel`] on a thread of its own, for requests from any thread.
///
/// Their keys and values lie in pages of one cache, and those of a common prefix are shared, also with requests that have
/// ended. So the model's weights must not change while the engine lives. Dropping the engine aborts its requests.
pub struct Engine {
    queue: Arc<Queue>,
    queue_limit: usize,
    thread: Option<thread::JoinHandle<()>>,
    stop_tokens: Vec<u32>,
    vocab: usize,
    context: usize,
}

impl Engine {
    /// Takes the cache's memory on the model's device, and starts the thread. That has this thread's
    /// [modes](ThreadModes), such as `autocast`. The model's mode is left alone: call `eval` to turn dropout off.
    ///
    /// # Errors
    /// [`InvalidRequest`](Error::InvalidRequest) for an option out of range or a model that is recurrent or not causal, and
    /// [`OutOfMemory`](Error::OutOfMemory) if the cache does not fit.
    pub fn new(model: Arc<dyn LanguageModel>, options: EngineOptions) -> Result<Engine> {
        let (pages, stop_tokens) = (options.pages(model.context())?, model.stop_tokens().to_vec());
        let (steps, queue) = (Steps::new(model, &options, pages)?, Arc::<Queue>::default());
        let (vocab, context) = (steps.target.vocab, steps.target.context);
        let (mut scheduler, modes) = (Scheduler::new(steps, pages, queue.clone()), ThreadModes::current());
        let thread =
            thread::Builder::new().name("oxyfuse-engine".to_owned()).spawn(move || modes.run(|| scheduler.run()));
        let thread = thread.map_err(|error| Error::Aborted { reason: format!("no thread could start: {error}") })?;
        Ok(Engine { queue, queue_limit: options.queue, thread: Some(thread), stop_tokens, vocab, context })
    }

    /// Queues a request, and returns at once. The options mean what they do for [`generate()`].
    ///
    /// # Errors
    /// - [`InvalidRequest`](Error::InvalidRequest) for a prompt that is empty, fills the [context](Engine::context) or has
    ///   an id that the model lacks; for a bad option; and for beams.
    /// - [`QueueFull`](Error::QueueFull).
    pub fn submit(&self, prompt: &[u32], options: GenerateOptions) -> Result<Completion> {
        self.enqueue(prompt, options, None)
    }

    /// Likewise. Each token comes with its log-probability, and with the `top` likeliest tokens and theirs: at most 20.
    pub fn submit_with_logprobs(&self, prompt: &[u32], options: GenerateOptions, top: usize) -> Result<Completion> {
        self.enqueue(prompt, options, Some(top))
    }

    /// The most tokens in a sequence: the model's context, unless the cache is smaller or the model's rotary frequencies
    /// change before that length.
    pub fn context(&self) -> usize {
        self.context
    }

    /// How many tokens the model has logits for.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The model's, which end a request that names none.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Its load, and its counts so far.
    pub fn stats(&self) -> EngineStats {
        self.queue.stats()
    }

    fn enqueue(&self, prompt: &[u32], options: GenerateOptions, logprobs: Option<usize>) -> Result<Completion> {
        self.check(prompt, &options, logprobs)?;
        if options.max_new_tokens == 0 {
            return Ok(Completion::empty());
        }
        let mut stop_tokens = options.stop_tokens.clone().unwrap_or_else(|| self.stop_tokens.clone());
        stop_tokens.sort_unstable();
        let (outlet, completion) = Completion::open();
        let sequence = Sequence {
            tokens: prompt.to_vec(),
            prompt: prompt.len(),
            limit: prompt.len().saturating_add(options.max_new_tokens).min(self.context),
            stop_tokens,
            sampling: Sampling { seed: if options.samples() { options.draw_seed() } else { 0 }, options, logprobs },
            outlet,
            table: Table::default(),
            cached: 0,
            phase: Phase::Prefill,
        };
        self.queue.push(sequence, self.queue_limit)?;
        Ok(completion)
    }

    /// A bad id would otherwise fail the step of all the batch.
    fn check(&self, prompt: &[u32], options: &GenerateOptions, logprobs: Option<usize>) -> Result<()> {
        options.check()?;
        let (vocab, context) = (self.vocab, self.context);
        let unknown = |ids: &[u32]| ids.iter().copied().find(|&id| id as usize >= vocab);
        let reason = if prompt.is_empty() {
            "the prompt is empty. Give it the model's start token".to_owned()
        } else if prompt.len() >= context {
            format!("a prompt of {} tokens leaves no room in a context of {context}", prompt.len())
        } else if let Some(id) = unknown(prompt) {
            format!("the prompt's token {id} is not among the model's {vocab} tokens")
        } else if let Some(id) = options.stop_tokens.as_deref().and_then(unknown) {
            format!("stop token {id} is not among the model's {vocab} tokens")
        } else if options.beams > 1 {
            format!("an engine does not search with {} beams. Use `generate`", options.beams)
        } else if let Some(top) = logprobs.filter(|&top| top > MOST_LOGPROBS) {
            format!("the log-probabilities of {top} tokens are more than the {MOST_LOGPROBS} that are reported")
        } else {
            return Ok(());
        };
        Err(refusal(reason))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.queue.close();
        // A hook may have held the last handle. A panic on the thread has been printed, and has aborted its requests.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("context", &self.context).field("stats", &self.stats()).finish_non_exhaustive()
    }
}
