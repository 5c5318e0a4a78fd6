//! An encoder-decoder under the head that predicts the next token.

use super::{side::Parts, t5, whisper};
use crate::{
    generate::refusal,
    io::Config,
    io::Json,
    models::{
        Inputs, ModelConfig, PretrainedOptions,
        parts::module_of,
        pretrained::{Family, GENERATION_FILE, Weights, family_of, loadable, savable, stop_tokens},
        transformer::{Memory, Pass},
        vocabulary::TokenHead,
    },
    prelude::*,
};

/// Whether each is T5.
const FAMILIES: &[Family<bool>] = &[
    Family { model_type: "t5", class: "T5", kind: true, defaults: t5::DEFAULTS },
    Family { model_type: "whisper", class: "Whisper", kind: false, defaults: whisper::DEFAULTS },
];

/// An encoder-decoder of the family that its `config.json` names. Its source is `[batch, time]` token ids or, for
/// [`Whisper`](super::Whisper), `[batch, bins, frames]` log-mel features.
///
/// Its parameters have the names that `transformers` gives them.
///
/// ```no_run
/// use oxyfuse::{models::*, prelude::*};
///
/// let model = AutoSeq2Seq::from_pretrained("models/flan-t5-small")?;
/// let source = Inputs::padded(&[vec![13959, 10, 8774, 1], vec![8774, 1]], 0);
/// let answers = model.generate(&source, GenerateOptions::new(20))?;
///
/// let labels = Tensor::from_data(vec![8291i64, 1, 1, -100], [2, 2]);
/// let logits = model.forward_with(&source, &model.shift_right(&labels));
/// cross_entropy(&logits.flatten(0, 1), &labels.flatten(0, 1)).backward();
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct AutoSeq2Seq {
    parts: Parts,
    head: TokenHead,
    pub(super) start_token: u32,
    pub(super) stop_tokens: Vec<u32>,
    /// The tokens that are never generated, and those that never come first.
    suppressed: [Vec<i64>; 2],
    config: ModelConfig,
}

module_of!(AutoSeq2Seq: parts, head);
loadable!(AutoSeq2Seq);
savable!(AutoSeq2Seq, |model, mut state| {
    // `transformers` 4 can leave out T5's scale only by having a head of its own.
    if model.head.is_tied() && model.config.json["tie_word_embeddings"] == false {
        state.insert("lm_head.weight".to_owned(), model.parts.tokens.weight.tensor().detach());
    }
    state
});

impl AutoSeq2Seq {
    pub(super) fn open(given: &Config, options: PretrainedOptions) -> Result<AutoSeq2Seq> {
        let ((family, file), mut config) = (family_of(given, FAMILIES)?, ModelConfig::read(given)?);
        let is_t5 = family.kind;
        file.get("is_causal", "left out, as a decoder is causal", |causal| {
            (*causal == Json::Bool(true)).then_some(())
        })?;
        if is_t5 && options.dtype == DType::F16 {
            return Err(file.error("T5's activations overflow in f16. Load it in bf16 or f32"));
        }
        let layers = if is_t5 { t5::layers(&file) } else { whisper::layers(&file) }?;
        let mut weights = Weights::open(&file, layers[0] + layers[1], if is_t5 { t5::role } else { whisper::role })?;
        let mut parts = if is_t5 { t5::build } else { whisper::build }(&file, options.blank())?;
        let (embedding, name) = (format!("{}.weight", parts.tokens.name), if is_t5 { "lm_head" } else { "proj_out" });
        for copy in ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"] {
            weights.tie(copy, &embedding)?;
        }
        let is_tied = (is_t5 || file.flag("tie_word_embeddings")? != Some(false))
            && weights.tie(&format!("{name}.weight"), &embedding)?;
        config.set_architecture(family.class, "ForConditionalGeneration");
        config.set("tie_word_embeddings", if is_t5 { parts.output_scale.is_some() } else { is_tied });

        let (generation, vocab) =
            (file.beside(GENERATION_FILE)?.unwrap_or(file.clone()), parts.tokens.weight.tensor().size(0));
        let known = |key| {
            generation
                .integers(key)
                .map(|ids| Vec::from_iter(ids.into_iter().flatten().filter(|id| (0..vocab as i64).contains(id))))
        };
        let start = "decoder_start_token_id";
        let start_token = generation.integer(start)?.or(file.integer(start)?).or(file.integer("pad_token_id")?);
        let start_token = start_token.filter(|id| (0..vocab as i64).contains(id));
        let model = AutoSeq2Seq {
            head: TokenHead::new(name, &mut parts.tokens, is_tied, options.blank()),
            parts,
            start_token: start_token
                .ok_or_else(|| file.error(format_args!("{start} must be one of the {vocab} tokens")))?
                as u32,
            stop_tokens: stop_tokens(&file)?,
            suppressed: [known("suppress_tokens")?, known("begin_suppress_tokens")?],
            config,
        };
        weights.load(model, options)
    }

    /// The `[batch, time, vocab]` logits of the token after each of the decoder's `[batch, time]` ids.
    #[track_caller]
    pub fn forward_with(&self, source: impl Into<Inputs>, decoder_ids: impl Into<Inputs>) -> Tensor {
        let memory = self.encode(&source.into());
        let mut pass = Pass { memory: Some(&memory), ..Pass::default() };
        self.logits(self.parts.decoder.run(&decoder_ids.into(), &self.parts.tokens, &mut pass))
    }

    /// The decoder's ids for these `[batch, time]` labels: the start token, and all labels but the last. An ignored one,
    /// such as -100, becomes the start token too.
    #[track_caller]
    pub fn shift_right(&self, labels: &Tensor) -> Tensor {
        let moved = labels.roll(1, 1).slice_assign((.., 0), i64::from(self.start_token));
        moved.masked_fill(&moved.lt(0), i64::from(self.start_token))
    }

    /// The encoder's and the decoder's: each block's input, and then the last output. Each is `[batch, time, width]`.
    #[track_caller]
    pub fn hidden_states(&self, source: impl Into<Inputs>, decoder_ids: impl Into<Inputs>) -> [Vec<Tensor>; 2] {
        let (source, Parts { encoder, decoder, tokens, .. }) = (source.into(), &self.parts);
        let heard = Pass::hidden_states(|pass| encoder.run(&source, tokens, pass));
        let memory = Memory { states: heard[heard.len() - 1].clone(), mask: self.memory_mask(&source) };
        let mut pass = Pass { memory: Some(&memory), states: Some(Vec::new()), ..Pass::default() };
        drop(decoder.run(&decoder_ids.into(), tokens, &mut pass));
        [heard, pass.states.unwrap_or_default()]
    }

    /// The tokens that follow the start token, for each row of the source: see [`generate()`](crate::generate()).
    ///
    /// The source is encoded once, and the keys and values of its cross-attention are cached.
    #[track_caller]
    pub fn generate(&self, source: impl Into<Inputs>, options: GenerateOptions) -> Result<Vec<Vec<u32>>> {
        let source = source.into();
        self.generate_from(&source, &vec![[self.start_token]; source.ids.size(0)], options)
    }

    /// Likewise, after a prompt for each row, which begins with the start token.
    #[track_caller]
    pub fn generate_from(
        &self,
        source: impl Into<Inputs>,
        prompts: &[impl AsRef<[u32]>],
        options: GenerateOptions,
    ) -> Result<Vec<Vec<u32>>> {
        let source = source.into();
        if source.ids.size(0) != prompts.len() {
            return Err(refusal(format!("there are {} prompts for {} sources", prompts.len(), source.ids.size(0))));
        }
        generate(&self.given(&source), prompts, options)
    }

    /// Gives the embedding and the head rows for new tokens, up to this many in all. Call it before making an optimizer.
    #[track_caller]
    pub fn grow_vocabulary(&mut self, tokens: usize) {
        self.head.resize(&self.parts.tokens, tokens, &mut self.config);
    }

    #[track_caller]
    pub(super) fn given(&self, source: &Inputs) -> Given<'_> {
        let (device, vocab) = (self.device(), self.vocab());
        let mask = |lists: &[Vec<i64>]| {
            let mut is_suppressed = vec![false; vocab];
            lists.iter().flatten().for_each(|&id| is_suppressed[id as usize] = true);
            is_suppressed.contains(&true).then(|| Tensor::from_data(is_suppressed, [vocab]).to(device))
        };
        let suppressed = [mask(&self.suppressed[..1]), mask(&self.suppressed)];
        Given { model: self, memory: no_grad(|| self.encode(source)), suppressed }
    }

    pub(super) fn device(&self) -> Device {
        self.parts.tokens.weight.tensor().device()
    }

    pub(super) fn vocab(&self) -> usize {
        self.parts.tokens.weight.tensor().size(0)
    }

    #[track_caller]
    fn encode(&self, source: &Inputs) -> Memory {
        Memory {
            states: self.parts.encoder.run(source, &self.parts.tokens, &mut Pass::default()),
            mask: self.memory_mask(source),
        }
    }

    /// Whisper hears its padding, as it was trained to.
    fn memory_mask(&self, source: &Inputs) -> Option<Tensor> {
        self.parts.encoder.convolutions.is_empty().then(|| source.key_mask())?
    }

    fn logits(&self, x: Tensor) -> Tensor {
        self.head.logits(&self.parts.output_scale.into_iter().fold(x, |x, scale| x * scale), &self.parts.tokens)
    }
}

/// The decoder, as a language model for one batch of sources.
pub(super) struct Given<'a> {
    model: &'a AutoSeq2Seq,
    memory: Memory,
    /// `[vocab]`: for any later token, and for the first.
    pub suppressed: [Option<Tensor>; 2],
}

module_of!(Given<'_>: model);

impl LanguageModel for Given<'_> {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let (suppressed, parts) = (&self.suppressed[usize::from(cache.is_empty())], &self.model.parts);
        let mut pass = Pass { memory: Some(&self.memory), cache: Some(cache), ..Pass::default() };
        let logits = self.model.logits(parts.decoder.run_next(ids, &parts.tokens, &mut pass));
        suppressed.iter().fold(logits, |logits, mask| logits.masked_fill(mask, f64::NEG_INFINITY))
    }

    fn context(&self) -> usize {
        self.model.parts.context
    }

    fn stop_tokens(&self) -> &[u32] {
        &self.model.stop_tokens
    }
}
