//! Any trunk of text under any head.

use super::{
    encoder::{self, Design, Encoder, Kind},
    heads::{Head, Layers, tie_words},
};
use crate::{
    io::Config,
    models::{
        Inputs, ModelConfig, PretrainedOptions,
        decoder::{self, Decoder},
        inputs::pick_last,
        parts::{Init, Named, beside, module_of, named},
        pretrained::{Weights, family_of, label_count, loadable, savable},
        transformer::Pass,
    },
    nn::eval_until_trained,
    prelude::*,
};

/// An encoder such as BERT, or any decoder of an [`AutoLanguageModel`](crate::models::AutoLanguageModel), under the
/// [`Head`] that its `config.json` names. It takes `[batch, time]` token ids.
///
/// Its parameters have the names that `transformers` gives them.
///
/// ```no_run
/// use oxyfuse::{models::*, prelude::*};
///
/// let model = AutoTextModel::from_pretrained("models/roberta-base")?.with_head(Head::Sequence, &["no", "yes"])?;
/// let logits = model.forward_with(Inputs::padded(&[vec![0, 31414, 2], vec![0, 2]], model.padding_token()));
/// cross_entropy(&logits, &Tensor::from_data(vec![1i64, 0], [2])).backward();
/// model.save_pretrained("models/mine")?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct AutoTextModel {
    trunk: Named<Trunk>,
    layers: Layers,
    head: Head,
    padding: Option<i64>,
    pub(super) config: ModelConfig,
}

#[derive(Debug)]
enum Trunk {
    Encoder(Box<Encoder>, Kind),
    Decoder(Box<Decoder>),
}

impl Module for Trunk {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Trunk::Encoder(encoder, _) => encoder.visit(visitor),
            Trunk::Decoder(decoder) => decoder.visit(visitor),
        }
    }
}

module_of!(AutoTextModel: trunk, layers);
loadable!(AutoTextModel);
savable!(AutoTextModel, AutoTextModel::stored);

/// The family of an encoder, with its design. Nothing, for a decoder.
fn encoder_in(file: &Config) -> Result<Option<(&'static str, Design)>> {
    let (encoders, decoders) = (encoder::FAMILIES.iter(), decoder::FAMILIES.iter());
    let known: Vec<&str> =
        encoders.map(|family| family.model_type).chain(decoders.map(|family| family.model_type)).collect();
    if !known[..encoder::FAMILIES.len()].contains(&file.one_of("model_type", None, &known)?) {
        return Ok(None);
    }
    let (family, file) = family_of(file, encoder::FAMILIES)?;
    Ok(Some((family.class, Design::read(family.kind, &file)?)))
}

fn decoder_class(design: &decoder::Design, head: Head) -> &'static str {
    if design.family.class == "Gemma3" && head != Head::Tokens { "Gemma3Text" } else { design.family.class }
}

impl AutoTextModel {
    fn open(file: &Config, options: PretrainedOptions) -> Result<AutoTextModel> {
        AutoTextModel::open_as(file, None, options)
    }

    /// With this head, in place of the one that the folder names.
    pub(super) fn open_as(file: &Config, head: Option<Head>, options: PretrainedOptions) -> Result<AutoTextModel> {
        let init = options.blank();
        let (encoder, labels) = (encoder_in(file)?, label_count(file)?);
        let head = head.map_or_else(|| Head::read(file, encoder.is_some()), Ok)?;
        let name = |prefix| if head == Head::None { "" } else { prefix };
        let (model, weights) = if let Some((class, design)) = encoder {
            let (kind, name, mut config) = (design.kind, name(design.kind.prefix()), ModelConfig::read(file)?);
            let mut weights = Weights::open(file, design.layers, |stored| kind.role(name, stored))?;
            let is_stored = weights.has(format!("{name}.pooler.dense.weight").trim_start_matches('.'));
            let mut encoder = Encoder::new(&design, is_stored || (kind, head) == (Kind::Bert, Head::Sequence), init)?;
            let mut layers = Layers::of_encoder(head, labels, &design, init)?;
            if head == Head::MaskedWords {
                let is_tied = tie_words(&design, &mut weights)?;
                layers.join_words(kind, &mut encoder.tokens, is_tied, init);
                config.set("tie_word_embeddings", is_tied);
            }
            config.set_architecture(class, head.task());
            let (trunk, padding) =
                (named(name, Trunk::Encoder(Box::new(encoder), kind)), design.file.integer("pad_token_id")?);
            (AutoTextModel { trunk, layers, head, padding, config }, weights)
        } else {
            let design = decoder::Design::read(file)?;
            let (name, mut config, padding) =
                (name(design.prefix()), design.config()?, design.file.integer("pad_token_id")?);
            let (weights, layers) = (design.weights(name)?, decoder_head(&design, head, labels, init)?);
            config.set_architecture(decoder_class(&design, head), head.task());
            let trunk = named(name, Trunk::Decoder(Box::new(Decoder::new(design, init)?)));
            (AutoTextModel { trunk, layers, head, padding, config }, weights)
        };
        let mut model = weights.load(model, options)?;
        model.config.read_labels(if matches!(head, Head::Sequence | Head::Tokens) { labels } else { 0 });
        Ok(model)
    }

    /// With a new head of random weights, in eval mode like a model that is loaded. Only `Sequence` and `Tokens` take labels.
    pub fn with_head(mut self, head: Head, labels: &[impl AsRef<str>]) -> Result<AutoTextModel> {
        let (file, init) = (Config::own(&self.config.json.to_string()), Init::RANDOM);
        if labels.is_empty() == matches!(head, Head::Sequence | Head::Tokens) {
            return Err(file.error(format_args!("a head for {head:?} cannot have {} labels", labels.len())));
        }
        let (class, prefix, layers) = match (encoder_in(&file)?, &mut self.trunk.module) {
            (Some((class, design)), Trunk::Encoder(encoder, kind)) => {
                let mut layers = Layers::of_encoder(head, labels.len(), &design, init)?;
                layers.join_words(*kind, &mut encoder.tokens, true, init);
                if encoder.pooler.is_none() && uses_pooler(*kind, head) {
                    encoder.pooler = Some(beside(&encoder.tokens, design.pooler(init)));
                }
                self.config.set("tie_word_embeddings", true);
                (class, kind.prefix(), layers)
            }
            _ => {
                let design = decoder::Design::read(&file)?;
                (decoder_class(&design, head), design.prefix(), decoder_head(&design, head, labels.len(), init)?)
            }
        };
        (self.head, self.layers) = (head, beside(&self.trunk, layers));
        self.trunk.name = if head == Head::None { "" } else { prefix }.to_owned();
        self.config.set_architecture(class, head.task());
        self.config.set_labels(labels);
        eval_until_trained(&self.layers);
        Ok(self)
    }

    /// What it gives.
    pub fn head(&self) -> Head {
        self.head
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        match &*self.trunk {
            Trunk::Encoder(encoder, _) => encoder.context,
            Trunk::Decoder(decoder) => decoder.context,
        }
    }

    /// What to give [`Inputs::padded`].
    pub fn padding_token(&self) -> u32 {
        self.padding
            .filter(|&id| id < self.embedding().weight.tensor().size(0) as i64)
            .map_or(0, |id| id.try_into().unwrap_or(0))
    }

    /// The head's output for a batch that is padded or packed, or has pairs of texts.
    #[track_caller]
    pub fn forward_with(&self, inputs: impl Into<Inputs>) -> Tensor {
        let (inputs, mut pass) = (inputs.into(), Pass::default());
        let states = self.run(&inputs, &mut pass);
        if self.head != Head::Sequence {
            return pass.unflatten(&self.layers.apply(&states, self.embedding()));
        }
        let (states, is_token) = (pass.unflatten(&states), inputs.one_sequence_a_row());
        let pooled = match &*self.trunk {
            Trunk::Encoder(encoder, Kind::Bert) => {
                encoder.pooler.iter().fold(states.select(1, 0), |first, pooler| pooler.forward(&first).tanh())
            }
            Trunk::Encoder(..) => states.select(1, 0),
            Trunk::Decoder(_) => pick_last(
                &states,
                &self.padding.into_iter().fold(is_token, |known, id| known.logical_and(inputs.ids.ne(id))),
            ),
        };
        self.layers.apply(&pooled, self.embedding())
    }

    /// Each block's input, and then the head's. Each is `[batch, time, width]`.
    #[track_caller]
    pub fn hidden_states(&self, inputs: impl Into<Inputs>) -> Vec<Tensor> {
        Pass::hidden_states(|pass| self.run(&inputs.into(), pass))
    }

    #[track_caller]
    fn run(&self, inputs: &Inputs, pass: &mut Pass) -> Tensor {
        match &*self.trunk {
            Trunk::Encoder(encoder, _) => encoder.run(inputs, pass),
            Trunk::Decoder(decoder) => decoder.run(inputs, pass),
        }
    }

    pub(super) fn embedding(&self) -> &Embedding {
        match &*self.trunk {
            Trunk::Encoder(encoder, _) => &encoder.tokens,
            Trunk::Decoder(decoder) => &decoder.tokens,
        }
    }

    pub(super) fn stored(&self, mut state: StateDict) -> StateDict {
        match &*self.trunk {
            Trunk::Decoder(decoder) => return decoder.stored(state),
            Trunk::Encoder(encoder, kind) => {
                // An adapter that is saved beside the weights needs its layer.
                let is_adapted = encoder.pooler.as_ref().is_some_and(|pooler| Lora::on(pooler).is_some());
                state.retain(|name, _| uses_pooler(*kind, self.head) || is_adapted || !name.contains("pooler.dense."));
                self.layers.add_aliases(*kind, &mut state);
            }
        }
        state
    }
}

/// Whether the class of `transformers` has one.
fn uses_pooler(kind: Kind, head: Head) -> bool {
    matches!((kind, head), (Kind::Bert, Head::Sequence) | (Kind::Bert | Kind::Roberta, Head::None))
}

fn decoder_head(design: &decoder::Design, head: Head, labels: usize, init: Init) -> Result<Layers> {
    Layers::of_decoder(head, [design.spec.width, labels], &design.file, design.family.model_type == "gpt2", init)
}

impl Forward for AutoTextModel {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(ids)
    }
}
