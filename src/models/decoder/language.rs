//! A decoder with the head that predicts the next token.

use super::{
    design::{Design, soft_cap},
    families::Kind,
    trunk::Decoder,
};
use crate::{
    io::Config,
    models::{
        Inputs, ModelConfig, PretrainedOptions,
        parts::{Init, Named, module_of, named},
        pretrained::{loadable, savable, stop_tokens},
        transformer::Pass,
        vocabulary::TokenHead,
    },
    prelude::*,
};

/// A decoder-only transformer from `[batch, time]` token ids to `[batch, time, vocab]` logits, of the family that its
/// `config.json` names.
///
/// Its parameters have the names that `transformers` gives them, but for [`Gpt2`](super::Gpt2)'s. To classify with a
/// decoder, open its folder as an [`AutoTextModel`](crate::models::AutoTextModel).
///
/// ```no_run
/// use oxyfuse::{models::AutoLanguageModel, prelude::*};
///
/// let model = AutoLanguageModel::from_pretrained("models/qwen3")?;
/// let tokens = generate(&model, &[[785, 6722, 315]], GenerateOptions::new(20))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct AutoLanguageModel {
    trunk: Named<Decoder>,
    head: TokenHead,
    logit_cap: Option<f64>,
    stop_tokens: Vec<u32>,
    config: ModelConfig,
}

module_of!(AutoLanguageModel: trunk, head);
loadable!(AutoLanguageModel);
savable!(AutoLanguageModel, |model, state| {
    let lacks_prefix = |name: &str| model.trunk.name.is_empty() && !name.starts_with("lm_head.");
    let prefixed = |name: String| if lacks_prefix(&name) { format!("transformer.{name}") } else { name };
    model.trunk.stored(state).into_iter().map(|(name, x)| (prefixed(name), x)).collect()
});

impl AutoLanguageModel {
    pub(super) fn open(file: &Config, options: PretrainedOptions) -> Result<AutoLanguageModel> {
        let design = Design::read(file)?;
        let (config, stop_tokens) = (design.config()?, stop_tokens(&design.file)?);
        let (trunk, embedding) =
            if design.family.kind == Kind::Gpt2 { ("", "wte.weight") } else { ("model", "model.embed_tokens.weight") };
        let mut weights = design.weights(trunk)?;
        if weights.has("lm_head.bias") {
            return Err(weights.misfit("there is no place for lm_head.bias"));
        }
        let is_tied =
            design.file.need("tie_word_embeddings", Config::flag)? && weights.tie("lm_head.weight", embedding)?;
        let model = AutoLanguageModel::build(design, config, is_tied, options.blank())?;
        weights.load(AutoLanguageModel { stop_tokens, ..model }, options)
    }

    pub(super) fn from_scratch(json: serde_json::Value, checkpoint: bool) -> Result<AutoLanguageModel> {
        let design = Design::read(&Config::own(&json.to_string()))?;
        let (is_tied, config) = (design.file.need("tie_word_embeddings", Config::flag)?, ModelConfig::new(json));
        AutoLanguageModel::build(design, config, is_tied, Init { checkpoint, ..Init::RANDOM })
    }

    fn build(mut design: Design, mut config: ModelConfig, is_tied: bool, init: Init) -> Result<AutoLanguageModel> {
        let (kind, class) = (design.family.kind, design.family.class);
        let is_capped = matches!(kind, Kind::Gemma2 | Kind::Gemma3);
        let logit_cap = if is_capped { soft_cap(&design.file, "final_logit_softcapping")? } else { None };
        let (name, task) = if kind == Kind::Gpt2 { ("", "LMHeadModel") } else { ("model", "ForCausalLM") };
        if kind == Kind::Gpt2 {
            design.spec.peft_name = Some(|path| Some(format!("transformer.{path}")));
        }
        config.set_architecture(class, task);
        config.set("tie_word_embeddings", is_tied);
        let mut trunk = named(name, Decoder::new(design, init)?);
        let head = TokenHead::new("lm_head", &mut trunk.tokens, is_tied, init);
        Ok(AutoLanguageModel { trunk, head, logit_cap, stop_tokens: Vec::new(), config })
    }

    /// The logits for a batch that is padded or packed. Those of padding mean nothing.
    #[track_caller]
    pub fn forward_with(&self, inputs: impl Into<Inputs>) -> Tensor {
        self.run(&inputs.into(), &mut Pass::default())
    }

    /// The logits, and the `aux_loss` of `transformers`, which spreads the tokens over the experts. Add it to your own
    /// loss, times the config's `router_aux_loss_coef`. Without experts it is zero.
    #[track_caller]
    pub fn forward_with_balancing_loss(&self, inputs: impl Into<Inputs>) -> (Tensor, Tensor) {
        let (inputs, mut pass) = (inputs.into(), Pass::default());
        let logits = self.run(&inputs, &mut pass);
        let weights =
            inputs.mask.unwrap_or_else(|| Tensor::ones_like(&inputs.ids)).to_dtype(DType::F32).reshape((-1, 1));
        let shares = pass.routes.iter().map(|[probabilities, choices]| {
            let loads = choices.unsqueeze(2).eq(Tensor::positions(probabilities.size(1), logits.device())).sum_dim(1);
            [(loads * &weights).sum_dim(0), (probabilities * &weights).sum_dim(0)]
        });
        let loss = match shares.reduce(|[a, b], [c, d]| [a + c, b + d]) {
            Some([loads, chances]) => {
                (&loads * chances).sum() * loads.numel() / (weights.sum() * pass.routes.len()).square()
            }
            None => Tensor::zeros_like(&weights.sum()),
        };
        (logits, loss)
    }

    /// Each block's input, and then the head's. Each is `[batch, time, width]`.
    #[track_caller]
    pub fn hidden_states(&self, inputs: impl Into<Inputs>) -> Vec<Tensor> {
        Pass::hidden_states(|pass| self.trunk.run(&inputs.into(), pass))
    }

    /// Gives the embedding and the head rows for new tokens, up to this many in all. Call it before making an optimizer.
    #[track_caller]
    pub fn grow_vocabulary(&mut self, tokens: usize) {
        self.head.resize(&self.trunk.tokens, tokens, &mut self.config);
    }

    #[track_caller]
    fn run(&self, inputs: &Inputs, pass: &mut Pass) -> Tensor {
        let logits = self.logits(&self.trunk.run(inputs, pass));
        pass.unflatten(&logits)
    }

    fn logits(&self, x: &Tensor) -> Tensor {
        let logits = self.head.logits(x, &self.trunk.tokens);
        self.logit_cap.into_iter().fold(logits, |logits, cap| (logits / cap).tanh() * cap)
    }
}

impl Forward for AutoLanguageModel {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(ids)
    }
}

impl LanguageModel for AutoLanguageModel {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        self.logits(&self.trunk.run_next(ids, cache))
    }

    fn context(&self) -> usize {
        self.trunk.context
    }

    fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}
