//! What a decoder's `config.json` asks for.

use super::families::{FAMILIES, Kind, USUAL};
use crate::{
    Result,
    io::{Config, Json},
    models::{
        activation,
        parts::STD,
        pretrained::{Family, family_of, padding_token},
        transformer::{Experts, Frequencies, Names, NormKind, Rope, Spec},
    },
};

const GPT2: [Names; 2] =
    [Names::pre_norm("ln_1", "attn", &["c_attn"], "c_proj"), Names::pre_norm("ln_2", "mlp", &["c_fc"], "c_proj")];
const LLAMA: [Names; 2] = [
    Names::pre_norm("input_layernorm", "self_attn", &["q_proj", "k_proj", "v_proj"], "o_proj"),
    Names::pre_norm("post_attention_layernorm", "mlp", &["gate_proj", "up_proj"], "down_proj"),
];
const PHI3: [Names; 2] = [Names { inputs: &["qkv_proj"], ..LLAMA[0] }, Names { inputs: &["gate_up_proj"], ..LLAMA[1] }];
const GEMMA: [Names; 2] = [
    Names { norm_after: Some("post_attention_layernorm"), ..LLAMA[0] },
    Names {
        norm_before: Some("pre_feedforward_layernorm"),
        norm_after: Some("post_feedforward_layernorm"),
        ..LLAMA[1]
    },
];

pub(in crate::models) struct Design {
    pub family: &'static Family<Kind>,
    /// The text model's own settings, as they were given.
    pub given: Config,
    /// The same with their defaults.
    pub file: Config,
    pub vocab: usize,
    pub context: usize,
    pub layers: usize,
    pub is_causal: bool,
    pub padding: Option<i64>,
    pub embedding_dropout: f64,
    /// What all the layers have in common.
    pub spec: Spec,
    pub frequencies: Vec<Frequencies>,
}

impl Design {
    pub fn read(file: &Config) -> Result<Design> {
        let given = match family_of(file, FAMILIES)?.0.model_type {
            "gemma3" => text_of_gemma3(file)?,
            _ => file.clone(),
        };
        let (family, file) = family_of(&given, FAMILIES)?;
        let (is_gpt2, file) =
            (family.kind == Kind::Gpt2, if family.kind == Kind::Gpt2 { file } else { file.with_defaults(USUAL) });
        // The name that other models use wins over GPT-2's own.
        let size = |common, own| if is_gpt2 { file.count(&[common, own]) } else { file.count(&[common]) };
        let (vocab, context) = (file.count(&["vocab_size"])?, size("max_position_embeddings", "n_positions")?);
        let (layers, sizes) = (
            size("num_hidden_layers", "n_layer")?,
            [size("hidden_size", "n_embd")?, size("num_attention_heads", "n_head")?],
        );
        let spec =
            if is_gpt2 { gpt2(&file, sizes, layers)? } else { llama(&file, family.kind, sizes)? }.check(&file)?;
        let is_bidirectional = family.kind == Kind::Gemma3 && file.flag("use_bidirectional_attention")? == Some(true);
        let design = Design {
            family,
            vocab,
            context,
            layers,
            is_causal: file.flag("is_causal")? != Some(false) && !is_bidirectional,
            padding: padding_token(&file, vocab)?.filter(|_| !is_gpt2),
            embedding_dropout: if is_gpt2 { file.need("embd_pdrop", Config::probability)? } else { 0.0 },
            spec,
            frequencies: frequencies(&file, family.kind, spec.head_size, context)?,
            given,
            file,
        };
        // What is wrong with the layers shows before any weights are looked for.
        design.specs().map(drop)?;
        Ok(design)
    }

    /// The name of the trunk in a model with a head.
    pub fn prefix(&self) -> &'static str {
        if self.family.kind == Kind::Gpt2 { "transformer" } else { "model" }
    }

    /// For each layer. They are made as they are asked for, as a file may claim millions.
    pub fn specs(&self) -> Result<impl Iterator<Item = Spec> + use<>> {
        let (file, kind, common) = (&self.file, self.family.kind, self.spec);
        let (window, slides) = self.windows()?;
        let scales_by_layer = kind == Kind::Gpt2 && file.flag("scale_attn_by_inverse_layer_idx")? == Some(true);
        let (sparse_step, dense) = match kind {
            Kind::Qwen3Moe => {
                (file.count(&["decoder_sparse_step"])?, file.integers("mlp_only_layers")?.unwrap_or_default())
            }
            _ => (1, Vec::new()),
        };
        Ok((0..self.layers).map(move |layer| Spec {
            window: window.filter(|_| slides(layer)),
            rotation: usize::from(kind == Kind::Gemma3 && slides(layer)),
            scale: common.scale.map(|scale| if scales_by_layer { scale / (layer as f64 + 1.0) } else { scale }),
            experts: common.experts.filter(|_| (layer + 1) % sparse_step == 0 && !dense.contains(&(layer as i64))),
            ..common
        }))
    }

    /// The size of the sliding window, and which layers have it.
    fn windows(&self) -> Result<(Option<usize>, impl Fn(usize) -> bool + use<>)> {
        let (file, kind) = (&self.file, self.family.kind);
        let has_window = match kind {
            Kind::Gpt2 | Kind::Llama => false,
            Kind::Qwen2 | Kind::Qwen3 | Kind::Qwen3Moe => file.flag("use_sliding_window")? == Some(true),
            _ => true,
        };
        // These make `transformers`' cache forget tokens, unless the whole context fits.
        let unused = if matches!(kind, Kind::Gpt2 | Kind::Llama) {
            &["attention_chunk_size", "sliding_window"][..]
        } else {
            &["attention_chunk_size"]
        };
        for key in unused {
            if file.integer(key)?.is_some_and(|window| window < self.context as i64) {
                file.absent(key)?;
            }
        }
        let mut window = if has_window { file.size("sliding_window")? } else { None };
        if kind == Kind::Gemma3 && file.flag("use_bidirectional_attention")? == Some(true) {
            window = window.map(|whole| whole / 2);
        }
        // Without causality, it is how far a token sees to either side.
        let window = window.map(|size| size + usize::from(!self.is_causal));

        let (first, period) = match kind {
            Kind::Qwen2 | Kind::Qwen3 => (file.need("max_window_layers", Config::integer)?, usize::MAX),
            Kind::Gemma2 => (0, 2),
            Kind::Gemma3 => (0, file.count(&["sliding_window_pattern"])?),
            _ => (0, usize::MAX),
        };
        let is_uniform = matches!(kind, Kind::Gpt2 | Kind::Llama | Kind::Mixtral | Kind::Phi3 | Kind::Qwen3Moe);
        let expected = match window {
            None => "\"full_attention\" throughout, as no window applies",
            Some(_) if is_uniform => "\"sliding_attention\" throughout, as the window applies to all layers",
            Some(_) => "\"full_attention\" or \"sliding_attention\" for each layer",
        };
        let listed = file.list("layer_types", expected, |name| match name {
            Json::Str(name) if name == "full_attention" && (window.is_none() || !is_uniform) => Some(false),
            Json::Str(name) if name == "sliding_attention" && window.is_some() => Some(true),
            _ => None,
        })?;
        if let Some(listed) = listed.as_ref().filter(|listed| !is_uniform && listed.len() != self.layers) {
            return Err(file.error(format_args!("layer_types names {} layers, not {}", listed.len(), self.layers)));
        }
        let slides = move |layer: usize| match listed.as_ref().filter(|_| !is_uniform) {
            Some(listed) => listed[layer],
            None => layer as i64 >= first && !(layer + 1).is_multiple_of(period),
        };
        Ok((window, slides))
    }
}

fn text_of_gemma3(file: &Config) -> Result<Config> {
    let text = file.section("text_config")?.ok_or_else(|| file.missing("text_config"))?;
    let mut outer = serde_json::json!({"model_type": "gemma3_text"});
    outer["tie_word_embeddings"] = file.flag("tie_word_embeddings")?.unwrap_or(true).into();
    if let Some(stops) = file.integers("eos_token_id")? {
        outer["eos_token_id"] = stops.into();
    }
    Ok(text.with_entries(&outer.to_string()))
}

fn gpt2(file: &Config, [width, heads]: [usize; 2], layers: usize) -> Result<Spec> {
    let sizes = [width, heads, file.size("n_inner")?.unwrap_or(width.saturating_mul(4))];
    let plain = Spec::new(GPT2, sizes, file.need("activation_function", activation::read)?);
    let features = if file.flag("scale_attn_weights")? == Some(false) { 1 } else { plain.head_size };
    Ok(Spec {
        eps: file.need("layer_norm_epsilon", Config::not_negative)?,
        scale: Some((features as f64).sqrt().recip()),
        attention_dropout: file.need("attn_pdrop", Config::probability)?,
        dropout: [file.need("resid_pdrop", Config::probability)?; 2],
        residual_std: STD / (2.0 * layers as f64).sqrt(),
        is_transposed: true,
        ..plain
    })
}

/// Or any family that descends from it.
fn llama(file: &Config, kind: Kind, [width, heads]: [usize; 2]) -> Result<Spec> {
    let (is_gemma, is_on) = (matches!(kind, Kind::Gemma2 | Kind::Gemma3), |key| Ok(file.flag(key)? == Some(true)));
    let names = if is_gemma {
        GEMMA
    } else if kind == Kind::Phi3 {
        PHI3
    } else {
        LLAMA
    };
    let activation = file.need(if is_gemma { "hidden_activation" } else { "hidden_act" }, activation::read)?;
    let plain = Spec::new(names, [width, heads, file.count(&["intermediate_size"])?], activation);
    let mut spec = Spec {
        norm: if is_gemma { NormKind::RmsFromOne } else { NormKind::Rms },
        eps: file.need("rms_norm_eps", Config::not_negative)?,
        kv_heads: file.size("num_key_value_heads")?.unwrap_or(heads),
        head_size: file.size("head_dim")?.unwrap_or(plain.head_size),
        biases: match kind {
            Kind::Qwen2 => [true, true, true, false],
            Kind::Mistral | Kind::Mixtral | Kind::Phi3 => [false; 4],
            _ => [is_on("attention_bias")?; 4],
        },
        head_norms: matches!(kind, Kind::Qwen3 | Kind::Qwen3Moe | Kind::Gemma3),
        is_gated: true,
        hidden_bias: kind == Kind::Llama && is_on("mlp_bias")?,
        attention_dropout: file.need("attention_dropout", Config::probability)?,
        ..plain
    };
    if is_gemma {
        spec.scale = Some(file.need("query_pre_attn_scalar", Config::positive)?.sqrt().recip());
    }
    let experts = |count: [&str; 2], hidden, normalizes, jitter| -> Result<Experts> {
        let top_k = file.count(&["num_experts_per_tok"])?;
        Ok(Experts { count: file.count(&count)?, hidden: file.count(&[hidden])?, top_k, normalizes, jitter })
    };
    match kind {
        Kind::Gemma2 => {
            file.absent("use_bidirectional_attention")?;
            spec.soft_cap = soft_cap(file, "attn_logit_softcapping")?;
        }
        Kind::Phi3 => spec.dropout = [file.probability("resid_pdrop")?.unwrap_or(0.0); 2],
        Kind::Mixtral => {
            let jitter = file.not_negative("router_jitter_noise")?.unwrap_or(0.0);
            spec.experts = Some(experts(["num_experts", "num_local_experts"], "intermediate_size", true, jitter)?);
        }
        Kind::Qwen3Moe if file.integer("num_local_experts")?.or(file.integer("num_experts")?) != Some(0) => {
            let count = ["num_local_experts", "num_experts"];
            spec.experts = Some(experts(count, "moe_intermediate_size", is_on("norm_topk_prob")?, 0.0)?);
        }
        _ => {}
    }
    Ok(spec)
}

pub(super) fn soft_cap(file: &Config, key: &str) -> Result<Option<f64>> {
    match file.positive(key)? {
        Some(cap) if !(cap as f32).is_normal() => {
            Err(file.error(format_args!("{key} is {cap:?}, beyond the range of f32")))
        }
        cap => Ok(cap),
    }
}

/// Those of full attention, and then any other ones of sliding attention.
///
/// `transformers` 4 writes `rope_theta` and `rope_scaling`; version 5 has both in `rope_parameters`.
fn frequencies(file: &Config, kind: Kind, features: usize, context: usize) -> Result<Vec<Frequencies>> {
    if kind == Kind::Gpt2 {
        return Ok(Vec::new());
    }
    let (scaling, parameters) = (file.section("rope_scaling")?, file.section("rope_parameters")?);
    let read = |parameters: Option<Config>, theta: &str| {
        let (parameters, theta) = (parameters.unwrap_or_else(|| file.emptied()), file.need(theta, Config::positive)?);
        Frequencies::read(file, Rope { parameters, theta, is_partial: kind == Kind::Phi3 }, features, context)
    };
    if kind != Kind::Gemma3 {
        return Ok(vec![read(scaling.or(parameters), "rope_theta")?]);
    }
    let of = |layers| parameters.as_ref().map_or(Ok(None), |parameters| parameters.section(layers));
    let full = of("full_attention")?.unwrap_or(Config::own(r#"{"rope_type": "default"}"#));
    let full = scaling.map_or(full.clone(), |scaling| scaling.over(&full));
    Ok(vec![read(Some(full), "rope_theta")?, read(of("sliding_attention")?, "rope_local_base_freq")?])
}
