//! Continuing prompts with a language model.

mod beams;
mod cache;
mod decoder;
mod hook;
mod options;
mod paged;
mod sampler;
mod stream;

pub use cache::KvCache;
pub use options::GenerateOptions;
pub use stream::{Token, TokenStream};

pub(crate) use decoder::{device_of, next_logits, penalized, start};
pub(crate) use options::refusal;
pub(crate) use paged::{PAGE, Paged, Placement, Pools, SPARE_PAGE};

use crate::{Module, Result, Tensor};
use decoder::Decoder;

/// A model that predicts the next token. Implement it to [`generate()`] with a model of your own.
pub trait LanguageModel: Module {
    /// The `[batch, vocab]` logits of the token that follows `ids`, which are `[batch, time]` and follow all that the
    /// cache has seen.
    ///
    /// An implementation first calls [`KvCache::advance`], which gives the positions. It keeps nothing of its own between
    /// calls, as rows are padded and change places: tokens meet through [`KvCache::attend`], [`KvCache::with_previous`]
    /// and [`KvCache::scan`].
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor;

    /// The most tokens in a sequence.
    fn context(&self) -> usize;

    /// The tokens that end a sequence, unless the caller [names others](GenerateOptions::stop_tokens).
    fn stop_tokens(&self) -> &[u32] {
        &[]
    }
}

/// The tokens that follow each prompt, computed on the model's device. The prompts may differ in length.
///
/// A sequence ends with a [stop token](GenerateOptions::stop_tokens), which is included, or at the limit of new tokens,
/// or when it fills the model's context. The model's mode is left alone: call `eval` to turn dropout off.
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
/// # Errors
/// No prompt or option makes it panic, so a server may pass on what its clients send:
///
/// - [`InvalidRequest`](crate::Error::InvalidRequest) for a prompt that is empty or fills the context, or a bad option.
/// - [`IndexOutOfRange`](crate::Error::IndexOutOfRange) for an id in a prompt that the model lacks.
/// - [`InvalidLogits`](crate::Error::InvalidLogits) if the model gives NaN or overflows.
pub fn generate(
    model: &dyn LanguageModel,
    prompts: &[impl AsRef<[u32]>],
    options: GenerateOptions,
) -> Result<Vec<Vec<u32>>> {
    if options.beams > 1 {
        let (decoder, ids) = Decoder::new(model, prompts, &options)?;
        return beams::search(decoder, ids, &options);
    }
    let mut sequences = vec![Vec::new(); prompts.len()];
    for token in generate_stream(model, prompts, options) {
        let token = token?;
        sequences[token.sequence].push(token.id);
    }
    Ok(sequences)
}

/// The tokens of [`generate()`], as they come. Drop the stream to stop early.
///
/// A request that is refused, as one for beams is, gives its error as the only item.
pub fn generate_stream<'a>(
    model: &'a dyn LanguageModel,
    prompts: &[impl AsRef<[u32]>],
    options: GenerateOptions,
) -> TokenStream<'a> {
    let begun = match options.beams {
        beams @ 2.. => Err(refusal(format!("a search of {beams} beams knows no token until it ends. Use `generate`"))),
        _ => Decoder::new(model, prompts, &options),
    };
    TokenStream::new(begun, &options)
}
