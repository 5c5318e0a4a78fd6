//! BERT (Devlin et al., 2019) and its descendants, without a head.

use crate::{
    io::Config,
    models::{
        Inputs, activation,
        parts::{Init, Named, STD, module_of, named},
        pretrained::{Family, Role, padding_token},
        transformer::{Names, Norm, Pass, Spec, Stack},
    },
    prelude::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Bert,
    Roberta,
    Distilled,
}

const USUAL: &str = r#"{"vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "intermediate_size": 3072, "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}"#;

pub(super) const FAMILIES: &[Family<Kind>] = &[
    Family { model_type: "bert", class: "Bert", kind: Kind::Bert, defaults: r#"{"pad_token_id": 0}"# },
    Family {
        model_type: "roberta",
        class: "Roberta",
        kind: Kind::Roberta,
        defaults: r#"{"vocab_size": 50265, "pad_token_id": 1}"#,
    },
    Family { model_type: "xlm-roberta", class: "XLMRoberta", kind: Kind::Roberta, defaults: r#"{"pad_token_id": 1}"# },
    Family {
        model_type: "distilbert",
        class: "DistilBert",
        kind: Kind::Distilled,
        defaults: r#"{"vocab_size": 30522, "max_position_embeddings": 512, "n_layers": 6, "n_heads": 12, "dim": 768,
            "hidden_dim": 3072, "dropout": 0.1, "attention_dropout": 0.1, "activation": "gelu", "qa_dropout": 0.1,
            "seq_classif_dropout": 0.2, "pad_token_id": 0}"#,
    },
];

const BERT: [Names; 2] = [
    Names::post_norm(
        "attention",
        &["self.query", "self.key", "self.value"],
        "output.dense",
        "attention.output.LayerNorm",
    ),
    Names::post_norm("", &["intermediate.dense"], "output.dense", "output.LayerNorm"),
];
const DISTILLED: [Names; 2] = [
    Names::post_norm("attention", &["q_lin", "k_lin", "v_lin"], "out_lin", "sa_layer_norm"),
    Names::post_norm("ffn", &["lin1"], "lin2", "output_layer_norm"),
];

impl Kind {
    /// The name of the trunk in a model with a head.
    pub fn prefix(self) -> &'static str {
        match self {
            Kind::Bert => "bert",
            Kind::Roberta => "roberta",
            Kind::Distilled => "distilbert",
        }
    }

    pub fn role(self, trunk: &str, stored: &str) -> Role {
        let name = stored.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias");
        let name = name.strip_prefix(self.prefix()).and_then(|rest| rest.strip_prefix('.')).unwrap_or(&name);
        let own = if trunk.is_empty() { name.to_owned() } else { format!("{trunk}.{name}") };
        match name.split('.').collect::<Vec<_>>()[..] {
            ["embeddings", "position_ids" | "token_type_ids"] => Role::Unused,
            ["embeddings" | "encoder" | "transformer", ..] => Role::Plain(own),
            ["pooler", ..] => Role::Optional(own),
            _ => Role::Optional(name.to_owned()),
        }
    }
}

/// What an encoder's `config.json` asks for.
pub(super) struct Design {
    pub kind: Kind,
    /// With its defaults.
    pub file: Config,
    pub layers: usize,
    pub spec: Spec,
}

impl Design {
    pub fn read(kind: Kind, file: &Config) -> Result<Design> {
        if kind == Kind::Distilled {
            let sizes = [
                file.count(&["hidden_size", "dim"])?,
                file.count(&["num_attention_heads", "n_heads"])?,
                file.count(&["hidden_dim"])?,
            ];
            let spec = Spec {
                eps: 1e-12,
                attention_dropout: file.need("attention_dropout", Config::probability)?,
                dropout: [0.0, file.need("dropout", Config::probability)?],
                ..Spec::new(DISTILLED, sizes, file.need("activation", activation::read)?)
            };
            return Ok(Design {
                kind,
                layers: file.count(&["num_hidden_layers", "n_layers"])?,
                spec: spec.check(file)?,
                file: file.clone(),
            });
        }
        let file = file.with_defaults(USUAL);
        file.one_of("position_embedding_type", Some("absolute"), &["absolute"])?;
        file.absent("add_cross_attention")?;
        let sizes =
            [file.count(&["hidden_size"])?, file.count(&["num_attention_heads"])?, file.count(&["intermediate_size"])?];
        let spec = Spec {
            eps: file.need("layer_norm_eps", Config::not_negative)?,
            attention_dropout: file.need("attention_probs_dropout_prob", Config::probability)?,
            dropout: [file.need("hidden_dropout_prob", Config::probability)?; 2],
            ..Spec::new(BERT, sizes, file.need("hidden_act", activation::read)?)
        };
        Ok(Design { kind, layers: file.count(&["num_hidden_layers"])?, spec: spec.check(&file)?, file })
    }

    pub fn pooler(&self, init: Init) -> Named<Linear> {
        named("pooler.dense", init.linear(self.spec.width, self.spec.width, STD, true))
    }
}

#[derive(Debug)]
pub(super) struct Encoder {
    pub tokens: Named<Embedding>,
    positions: Named<Embedding>,
    token_types: Option<Named<Embedding>>,
    norm: Named<Norm>,
    stack: Stack,
    /// BERT's head for sequences starts with it. It is kept under other heads, for the sake of a later one.
    pub pooler: Option<Named<Linear>>,
    /// RoBERTa gives padding this position, and counts on from there.
    padding_position: Option<usize>,
    pub context: usize,
    is_causal: bool,
}

module_of!(Encoder: tokens, positions, token_types, norm, stack, pooler);

impl Encoder {
    pub fn new(design: &Design, has_pooler: bool, init: Init) -> Result<Encoder> {
        let Design { kind, file, layers, spec } = design;
        let (vocab, places) = (file.count(&["vocab_size"])?, file.count(&["max_position_embeddings"])?);
        let is_position = |id: &i64| (0..places as i64 - 1).contains(id);
        let padding_position = match (kind, file.integer("pad_token_id")?.filter(is_position)) {
            (Kind::Roberta, None) => {
                return Err(
                    file.error("pad_token_id must be below max_position_embeddings, as positions start after it")
                );
            }
            (Kind::Roberta, id) => id,
            _ => None,
        };
        let table = |name: &str, entries, padding| {
            named(format!("embeddings.{name}_embeddings"), init.embedding(entries, spec.width, padding))
        };
        let is_distilled = *kind == Kind::Distilled;
        let mut stack = Stack::new(
            if is_distilled { "transformer.layer" } else { "encoder.layer" },
            (0..*layers).map(|_| *spec),
            init,
        );
        stack.dropout[0] = spec.dropout[1];
        Ok(Encoder {
            tokens: table("word", vocab, padding_token(file, vocab)?),
            positions: table("position", places, padding_position),
            token_types: if is_distilled {
                None
            } else {
                Some(table("token_type", file.count(&["type_vocab_size"])?, None))
            },
            norm: Norm::new("embeddings.LayerNorm", spec.width, spec),
            stack,
            pooler: (has_pooler && !is_distilled).then(|| design.pooler(init)),
            padding_position: padding_position.map(|id| id as usize),
            context: places - padding_position.map_or(0, |id| id as usize + 1),
            is_causal: !is_distilled
                && file.flag("is_decoder")? == Some(true)
                && file.flag("is_causal")? != Some(false),
        })
    }

    /// `[batch · time, width]`
    #[track_caller]
    pub fn run(&self, inputs: &Inputs, pass: &mut Pass) -> Tensor {
        (pass.tokens, pass.options) = (inputs.tokens(Some(self.context)), inputs.attention(self.is_causal));
        let mut x = self.tokens.forward(&inputs.ids);
        if let Some(table) = &self.token_types {
            x += inputs
                .token_types
                .as_ref()
                .map_or_else(|| table.weight.tensor().select(0, 0), |types| table.forward(types));
        }
        x += match (self.padding_position, &inputs.positions) {
            (Some(padding), Some(positions)) => self.positions.forward(&(positions + (padding + 1))),
            (Some(padding), None) => {
                let is_token = inputs.ids.ne(padding);
                self.positions.forward(&(is_token.cumsum(1) * is_token + padding))
            }
            (None, _) => inputs.look_up_positions(&self.positions),
        };
        self.stack.run_flat(self.norm.forward(&x), pass)
    }
}
