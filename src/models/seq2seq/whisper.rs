//! Whisper's network (Radford et al., 2022).

use super::side::{Parts, Side, Spans};
use crate::{
    io::Config,
    models::{
        activation,
        parts::{Init, STD, named},
        pretrained::{Role, padding_token},
        transformer::{Names, Norm, Spec, Stack},
    },
    prelude::*,
};

pub(super) const DEFAULTS: &str = r#"{"vocab_size": 51865, "num_mel_bins": 80, "encoder_layers": 4, "decoder_layers": 4,
    "encoder_attention_heads": 6, "decoder_attention_heads": 6, "encoder_ffn_dim": 1536, "decoder_ffn_dim": 1536,
    "d_model": 384, "activation_function": "gelu", "max_source_positions": 1500, "max_target_positions": 448,
    "decoder_start_token_id": 50257, "pad_token_id": 50256, "eos_token_id": 50256, "mask_time_prob": 0.05,
    "mask_time_length": 10, "mask_time_min_masks": 2, "mask_feature_prob": 0, "mask_feature_length": 10,
    "mask_feature_min_masks": 0}"#;

const BLOCK: [Names; 2] = [
    Names::pre_norm("self_attn_layer_norm", "self_attn", &["q_proj", "k_proj", "v_proj"], "out_proj"),
    Names::pre_norm("final_layer_norm", "", &["fc1"], "fc2"),
];

/// The encoder's and the decoder's.
pub(super) fn layers(file: &Config) -> Result<[usize; 2]> {
    Ok([file.count(&["num_hidden_layers", "encoder_layers"])?, file.count(&["decoder_layers"])?])
}

pub(super) fn role(stored: &str) -> Role {
    let name = stored.strip_prefix("model.").unwrap_or(stored);
    match name.split('.').next() {
        Some("encoder" | "decoder") => Role::Plain(format!("model.{name}")),
        Some("proj_out") => Role::Plain(name.to_owned()),
        _ => Role::Unused,
    }
}

pub(super) fn build(file: &Config, init: Init) -> Result<Parts> {
    let (width, vocab, layers) =
        (file.count(&["hidden_size", "d_model"])?, file.count(&["vocab_size"])?, layers(file)?);
    let chance = |key: &str| file.probability(key).map(Option::unwrap_or_default);
    let side = |name: &str, heads: usize, positions: usize| -> Result<Side> {
        let (is_decoder, sizes) = (name == "decoder", [width, heads, file.count(&[&format!("{name}_ffn_dim")])?]);
        let spec = Spec {
            cross_attention: is_decoder.then_some(Names {
                norm_before: Some("encoder_attn_layer_norm"),
                own: "encoder_attn",
                ..BLOCK[0]
            }),
            biases: [true, false, true, true],
            attention_dropout: chance("attention_dropout")?,
            hidden_dropout: chance("activation_dropout")?,
            dropout: [chance("dropout")?; 2],
            ..Spec::new(BLOCK, sizes, file.need("activation_function", activation::read)?).check(file)?
        };
        let mut stack = Stack::new("layers", (0..layers[usize::from(is_decoder)]).map(|_| spec), init);
        (stack.norm, stack.dropout[0]) = (Some(Norm::new("layer_norm", width, &spec)), spec.dropout[0]);
        stack.layer_drop = chance(&format!("{name}_layerdrop"))?;
        let positions = named("embed_positions", init.embedding(positions, width, None));
        Ok(Side { positions: Some(positions), ..Side::new(stack, is_decoder) })
    };
    let convolution = |name: &str, inputs: usize, stride: usize| {
        let mut layer = Conv1d::new(inputs, width, 3).padding(1).stride(stride);
        layer.weight = init.normal([width, inputs, 3], STD);
        named(name, layer)
    };
    let spans = |axis: &str| -> Result<Option<Spans>> {
        let [share, length, fewest] = ["prob", "length", "min_masks"].map(|key| format!("mask_{axis}_{key}"));
        if file.flag("apply_spec_augment")? != Some(true) || chance(&share)? == 0.0 {
            return Ok(None);
        }
        let fewest = file.need(&fewest, Config::not_negative)?.min(Config::LARGEST_SIZE as f64) as usize;
        Ok(Some(Spans { share: chance(&share)?, length: file.count(&[&length])?, fewest }))
    };
    let encoder = Side {
        convolutions: vec![convolution("conv1", file.count(&["num_mel_bins"])?, 1), convolution("conv2", width, 2)],
        spans: [spans("time")?, spans("feature")?],
        ..side(
            "encoder",
            file.count(&["num_attention_heads", "encoder_attention_heads"])?,
            file.count(&["max_source_positions"])?,
        )?
    };
    let context = file.count(&["max_target_positions"])?;
    Ok(Parts {
        tokens: named("model.decoder.embed_tokens", init.embedding(vocab, width, padding_token(file, vocab)?)),
        encoder: named("model.encoder", encoder),
        decoder: named("model.decoder", side("decoder", file.count(&["decoder_attention_heads"])?, context)?),
        output_scale: None,
        context,
    })
}
