//! The layers that turn a text's states into logits, as each family names and orders them.

use super::encoder::{Design, Kind};
use crate::{
    io::Config,
    models::{
        activation::Activation,
        parts::{Init, Named, STD, module_of, named},
        pretrained::Weights,
        transformer::Norm,
        vocabulary::TokenHead,
    },
    prelude::*,
};

/// What an [`AutoTextModel`](super::AutoTextModel) gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Head {
    /// `[batch, time, width]`: the last hidden state.
    None,
    /// `[batch, labels]`
    Sequence,
    /// `[batch, time, labels]`
    Tokens,
    /// `[batch, time, 2]`: the logits for an answer's first and last token. Only encoders have it.
    Answers,
    /// `[batch, time, vocab]`. Only encoders have it.
    MaskedWords,
}

impl Head {
    /// How the name of its class ends in `transformers`.
    pub(super) fn task(self) -> &'static str {
        match self {
            Head::None => "Model",
            Head::Sequence => "ForSequenceClassification",
            Head::Tokens => "ForTokenClassification",
            Head::Answers => "ForQuestionAnswering",
            Head::MaskedWords => "ForMaskedLM",
        }
    }

    /// The one that the file's `architectures` names. Any other counts as none.
    pub(super) fn read(file: &Config, is_encoder: bool) -> Result<Head> {
        let class = file.architecture()?;
        let heads = [Head::Sequence, Head::Tokens, Head::Answers, Head::MaskedWords];
        let known = heads.into_iter().take(if is_encoder { 4 } else { 2 }).find(|head| class.ends_with(head.task()));
        let has_words =
            is_encoder && ["ForPreTraining", "LMHeadModel", "ForCausalLM"].iter().any(|task| class.ends_with(task));
        Ok(known.unwrap_or(if has_words { Head::MaskedWords } else { Head::None }))
    }
}

/// They run in this order.
#[derive(Debug, Default)]
pub(super) struct Layers {
    first_dropout: f64,
    dense: Option<Named<Linear>>,
    activation: Option<Activation>,
    norm: Option<Named<Norm>>,
    dropout: f64,
    output: Option<Named<Linear>>,
    words: Option<TokenHead>,
    word_bias: Option<Named<Param>>,
    mode: Mode,
}

module_of!(Layers: dense, norm, output, words, word_bias, mode);

/// For masked words: the dense layer, its norm, the projection and its bias.
fn word_names(kind: Kind) -> [&'static str; 4] {
    match kind {
        Kind::Bert => [
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.decoder",
            "cls.predictions.bias",
        ],
        Kind::Roberta => ["lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"],
        Kind::Distilled => ["vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"],
    }
}

/// Gives the stored head for masked words the names that it has here, and says whether it is tied.
pub(super) fn tie_words(design: &Design, weights: &mut Weights) -> Result<bool> {
    let [.., projection, bias] = word_names(design.kind);
    weights.rename(&format!("{projection}.bias"), bias);
    let embedding = format!("{}.embeddings.word_embeddings.weight", design.kind.prefix());
    Ok(design.file.flag("tie_word_embeddings")? != Some(false)
        && weights.tie(&format!("{projection}.weight"), &embedding)?)
}

impl Layers {
    pub fn of_encoder(head: Head, labels: usize, design: &Design, init: Init) -> Result<Layers> {
        let Design { kind, file, spec, .. } = design;
        let linear = |name: &str, outputs| Some(named(name, init.linear(spec.width, outputs, STD, true)));
        let dropout = match (kind, head) {
            (Kind::Distilled, Head::Sequence) => file.need("seq_classif_dropout", Config::probability)?,
            (Kind::Distilled, Head::Answers) => file.need("qa_dropout", Config::probability)?,
            (Kind::Distilled, Head::Tokens) => spec.dropout[1],
            (_, Head::Sequence | Head::Tokens) => file.probability("classifier_dropout")?.unwrap_or(spec.dropout[1]),
            _ => 0.0,
        };
        let plain = Layers { dropout, ..Layers::default() };
        Ok(match (kind, head) {
            (_, Head::None) => plain,
            (Kind::Roberta, Head::Sequence) => Layers {
                first_dropout: dropout,
                dense: linear("classifier.dense", spec.width),
                activation: Some(|x| x.tanh()),
                output: linear("classifier.out_proj", labels),
                ..plain
            },
            (Kind::Distilled, Head::Sequence) => Layers {
                dense: linear("pre_classifier", spec.width),
                activation: Some(|x| x.relu()),
                output: linear("classifier", labels),
                ..plain
            },
            (_, Head::Sequence | Head::Tokens) => Layers { output: linear("classifier", labels), ..plain },
            (_, Head::Answers) => Layers { output: linear("qa_outputs", 2), ..plain },
            (_, Head::MaskedWords) => {
                let [dense, norm, _, bias] = word_names(*kind);
                Layers {
                    dense: linear(dense, spec.width),
                    activation: Some(if *kind == Kind::Roberta { |x| x.gelu() } else { spec.activation }),
                    norm: Some(Norm::new(norm, spec.width, spec)),
                    word_bias: Some(named(bias, Param::new(Tensor::zeros([file.count(&["vocab_size"])?])))),
                    ..plain
                }
            }
        })
    }

    /// Ends a head for masked words in its projection. Any other head frees the embedding of that job.
    pub fn join_words(&mut self, kind: Kind, embedding: &mut Embedding, is_tied: bool, init: Init) {
        embedding.weight.is_also_head = false;
        self.words = self.word_bias.as_ref().map(|_| TokenHead::new(word_names(kind)[2], embedding, is_tied, init));
    }

    pub fn of_decoder(
        head: Head,
        [width, labels]: [usize; 2],
        file: &Config,
        is_gpt2: bool,
        init: Init,
    ) -> Result<Layers> {
        let linear = |name: &str, bias| Some(named(name, init.linear(width, labels, STD, bias)));
        Ok(match head {
            Head::None => Layers::default(),
            Head::Sequence => Layers { output: linear("score", false), ..Layers::default() },
            Head::Tokens => Layers {
                dropout: file.probability("classifier_dropout")?.or(file.probability("hidden_dropout")?).unwrap_or(0.1),
                output: match is_gpt2 {
                    true => linear("classifier", true),
                    false => linear("score", file.flag("token_classification_bias")? != Some(false)),
                },
                ..Layers::default()
            },
            Head::Answers | Head::MaskedWords => {
                return Err(file.error(format_args!("a decoder has no head for {head:?}")));
            }
        })
    }

    /// `transformers` keeps the bias of an untied projection under two names.
    pub fn add_aliases(&self, kind: Kind, state: &mut StateDict) {
        if let Some(bias) =
            self.word_bias.as_ref().filter(|_| self.words.as_ref().is_some_and(|words| !words.is_tied()))
        {
            state.insert(format!("{}.bias", word_names(kind)[2]), bias.tensor().detach());
        }
    }

    pub fn apply(&self, x: &Tensor, embedding: &Embedding) -> Tensor {
        let x = dropout(x, self.first_dropout, self.mode.is_training());
        let x = self.dense.iter().fold(x, |x, dense| dense.forward(&x));
        let x = self.activation.iter().fold(x, |x, activation| activation(&x));
        let x = dropout(&self.norm.iter().fold(x, |x, norm| norm.forward(&x)), self.dropout, self.mode.is_training());
        match (&self.words, &self.word_bias) {
            (Some(words), Some(bias)) => {
                let logits = words.logits(&x, embedding);
                &logits + bias.tensor().to_dtype(logits.dtype())
            }
            _ => self.output.iter().fold(x, |x, output| output.forward(&x)),
        }
    }
}
