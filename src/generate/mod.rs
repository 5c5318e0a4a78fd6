//! Continuing prompts with a language model.

mod beams;
mod cache;
mod decoder;
mod options;
mod sampler;
mod stream;

pub use cache::KvCache;
pub use options::GenerateOptions;
pub use stream::{Token, TokenStream};

use crate::{Module, Result, Tensor};
use decoder::Decoder;

/// A model that predicts the next token. Implement it to [`generate()`] with a model of your own.
pub trait LanguageModel: Module {
    /// The `[batch, vocab]` logits of the token that follows `ids`, which are `[batch, time]` and follow all that the
    /// cache has seen.
    ///
    /// An implementation calls [`KvCache::advance`] once, then [`KvCache::attend`] in each layer.
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor;

    /// The most tokens in a sequence.
    fn context(&self) -> usize;
}

/// The tokens that follow each prompt, computed on the model's device. The prompts may differ in length.
///
/// A sequence ends with a [stop token](GenerateOptions::stop_tokens), which is included, or at the limit of new tokens,
/// or when the longest one fills the model's context. The model's mode is left alone: call `eval` to turn dropout off.
///
/// ```
/// use oxyfuse::{models::{Gpt2, Gpt2Config}, prelude::*};
///
/// let model = Gpt2::new(Gpt2Config::new().layers(1).heads(2).width(16).vocab(50));
/// let options = GenerateOptions::new(8).temperature(0.8).top_p(0.9);
/// let tokens = generate(&model, &[vec![7, 3, 9], vec![4]], options)?;
/// assert_eq!((tokens.len(), tokens[0].len()), (2, 8));
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
/// If a prompt is empty or fills the context, or if the options ask for both beams and sampling.
#[track_caller]
pub fn generate(
    model: &dyn LanguageModel,
    prompts: &[impl AsRef<[u32]>],
    options: GenerateOptions,
) -> Result<Vec<Vec<u32>>> {
    let (decoder, ids) = Decoder::new(model, &prompts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &options);
    if let beams @ 2.. = options.beams {
        assert!(
            !options.samples(),
            "generate: a search of {beams} beams does not sample. Drop `temperature`, `top_k` and `top_p`"
        );
        return beams::search(decoder, ids, &options);
    }
    let mut sequences = vec![Vec::new(); prompts.len()];
    for token in TokenStream::new(decoder, ids, options) {
        let token = token?;
        sequences[token.sequence].push(token.id);
    }
    Ok(sequences)
}

/// The tokens of [`generate()`], as they come. Drop the stream to stop early.
///
/// # Panics
/// If a prompt is empty or fills the context, or if the options ask for beams.
#[track_caller]
pub fn generate_stream<'a>(
    model: &'a dyn LanguageModel,
    prompts: &[impl AsRef<[u32]>],
    options: GenerateOptions,
) -> TokenStream<'a> {
    let beams = options.beams;
    assert!(beams == 1, "generate_stream: a search of {beams} beams knows no token until it ends. Use `generate`");
    let (decoder, ids) = Decoder::new(model, &prompts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &options);
    TokenStream::new(decoder, ids, options)
}
