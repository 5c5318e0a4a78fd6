//! T5 (Raffel et al., 2020), with Flan-T5 and the others of version 1.1.

use super::{
    buckets::RelativeBias,
    side::{Parts, Side},
};
use crate::{
    io::Config,
    models::{
        activation::{self, Activation},
        parts::{Init, named},
        pretrained::Role,
        transformer::{Names, Norm, NormKind, Spec, Stack},
    },
    prelude::*,
};

pub(super) const DEFAULTS: &str = r#"{"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6,
    "num_heads": 8, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "dropout_rate": 0.1,
    "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu", "pad_token_id": 0, "eos_token_id": 1}"#;

const ATTENTION: Names = Names::pre_norm("layer.0.layer_norm", "layer.0.SelfAttention", &["q", "k", "v"], "o");

/// The encoder's and the decoder's.
pub(super) fn layers(file: &Config) -> Result<[usize; 2]> {
    Ok([file.count(&["num_hidden_layers", "num_layers"])?, file.count(&["num_decoder_layers", "num_layers"])?])
}

pub(super) fn role(stored: &str) -> Role {
    match stored.split('.').collect::<Vec<_>>()[..] {
        [.., "EncDecAttention", "relative_attention_bias", _] => Role::Unused,
        ["shared" | "encoder" | "decoder" | "lm_head", ..] => Role::Plain(stored.to_owned()),
        _ => Role::Unused,
    }
}

/// Whether the decoder's output is scaled. `transformers` 4 does that just when the head is tied.
pub(super) fn is_scaled(file: &Config) -> Result<bool> {
    Ok(file.flag("scale_decoder_outputs")?.unwrap_or(file.flag("tie_word_embeddings")? != Some(false)))
}

fn feed_forward(file: &Config) -> Result<(bool, Activation)> {
    let known = |name: &str| match name.strip_prefix("gated-") {
        Some(gate) => Some((true, activation::find(if gate == "gelu" { "gelu_new" } else { gate })?)),
        None => Some((false, activation::find(name)?)),
    };
    let expected = "a supported activation, or \"gated-\" and one";
    let (is_gated, implied) = file.need("feed_forward_proj", |file, key| file.text(key, expected, known))?;
    Ok((file.flag("is_gated_act")?.unwrap_or(is_gated), activation::read(file, "dense_act_fn")?.unwrap_or(implied)))
}

pub(super) fn build(file: &Config, init: Init) -> Result<Parts> {
    let ((is_gated, activation), layers) = (feed_forward(file)?, layers(file)?);
    let sizes = [
        file.count(&["hidden_size", "d_model"])?,
        file.count(&["num_attention_heads", "num_heads"])?,
        file.count(&["d_ff"])?,
    ];
    let (inputs, dropout) =
        (if is_gated { &["wi_0", "wi_1"][..] } else { &["wi"] }, file.need("dropout_rate", Config::probability)?);
    let encoder = Spec {
        norm: NormKind::Rms,
        eps: file.need("layer_norm_epsilon", Config::not_negative)?,
        head_size: file.count(&["head_dim", "d_kv"])?,
        biases: [false; 4],
        scale: Some(1.0),
        is_gated,
        hidden_bias: false,
        attention_dropout: dropout,
        hidden_dropout: dropout,
        dropout: [dropout; 2],
        ..Spec::new(
            [ATTENTION, Names::pre_norm("layer.1.layer_norm", "layer.1.DenseReluDense", inputs, "wo")],
            sizes,
            activation,
        )
    };
    let decoder = Spec {
        cross_attention: Some(Names {
            norm_before: Some("layer.1.layer_norm"),
            own: "layer.1.EncDecAttention",
            ..ATTENTION
        }),
        feed_forward: Names::pre_norm("layer.2.layer_norm", "layer.2.DenseReluDense", inputs, "wo"),
        ..encoder.check(file)?
    };
    let side = |spec: Spec, is_decoder: bool| -> Result<Side> {
        let mut stack = Stack::new("block", (0..layers[usize::from(is_decoder)]).map(|_| spec), init);
        (stack.norm, stack.dropout) = (Some(Norm::new("final_layer_norm", spec.width, &spec)), [dropout; 2]);
        Ok(Side {
            relative: Some(RelativeBias::new(file, spec.heads, is_decoder, init)?),
            ..Side::new(stack, is_decoder)
        })
    };
    Ok(Parts {
        tokens: named("shared", init.embedding(file.count(&["vocab_size"])?, sizes[0], None)),
        encoder: named("encoder", side(encoder, false)?),
        decoder: named("decoder", side(decoder, true)?),
        output_scale: is_scaled(file)?.then(|| (sizes[0] as f64).sqrt().recip()),
        // Relative positions set no limit.
        context: i32::MAX as usize,
    })
}
