//! A GGUF file of a decoder, as the settings and the tensors that its folder would have.

use crate::{
    Device, Result, Tensor,
    io::{Config, Gguf, blame},
};
use serde_json::{Value, json};
use std::{path::Path, sync::Arc};

/// `general.architecture`, which is `llama` for Mistral too, and the `model_type` for each.
const FAMILIES: [(&str, &str); 5] =
    [("llama", "llama"), ("qwen2", "qwen2"), ("qwen3", "qwen3"), ("gemma2", "gemma2"), ("gemma3", "gemma3_text")];

/// The keys under an architecture's name that `config.json` has under another.
const RENAMED: [(&str, &str); 12] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.causal", "is_causal"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("pooling_type", "pooling_type"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];
/// Those that are looked at one by one, or change nothing. Any other is refused.
const OTHERS: [&str; 13] = [
    "vocab_size",
    "attention.key_length",
    "attention.value_length",
    "attention.sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "rope.dimension_count",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
];
const EMBEDDING: &str = "token_embd.weight";
/// A divisor for each rotary frequency, which is how Llama 3's scaling is kept.
const FREQUENCIES: &str = "rope_freqs.weight";

/// What the file says under its architecture's name.
fn own_keys(file: &Arc<Gguf>) -> Result<(&'static str, Config)> {
    let name = file.metadata().get("general.architecture").and_then(Value::as_str).unwrap_or_default();
    let Some((_, family)) = FAMILIES.iter().find(|family| family.0 == name) else {
        let known = FAMILIES.map(|family| family.0);
        return Err(blame(file.path(), format_args!("its architecture is {name:?}, but it must be one of {known:?}")));
    };
    let prefix = format!("{name}.");
    let own =
        file.metadata().iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
    Ok((family, Config::embedded(file, prefix.clone(), &own.collect())))
}

fn head_size(keys: &Config) -> Result<usize> {
    let share = keys.count(&["embedding_length"])? / keys.count(&["attention.head_count"])?;
    Ok(keys.size("attention.key_length")?.unwrap_or(share))
}

pub(super) fn config(path: &Path) -> Result<Config> {
    let file = Arc::new(Gguf::open(path)?);
    if file.metadata().get("split.count").and_then(Value::as_u64).is_some_and(|count| count > 1) {
        return Err(blame(path, "it is one part of a split model. Join the parts with `llama-gguf-split --merge`"));
    }
    let (family, keys) = own_keys(&file)?;
    file.check_types()?;
    let is_known = |key: &&str| OTHERS.contains(key) || RENAMED.iter().any(|known| known.0 == *key);
    let is_zero = |key: &&str| keys.integer(key).is_ok_and(|number| number == Some(0));
    keys.keys().filter(|key| !is_known(key) && !is_zero(key)).try_for_each(|key| keys.absent(key))?;

    let (features, layers) = (head_size(&keys)?, keys.count(&["block_count"])?);
    for key in ["attention.value_length", "rope.dimension_count"] {
        keys.get(key, format_args!("{features}, the size of a head"), |size| {
            (*size == crate::io::Json::Int(features as i64)).then_some(())
        })?;
    }
    let Some(&[vocab, _]) = file.shape(EMBEDDING) else {
        return Err(blame(path, format_args!("it has no matrix {EMBEDDING}")));
    };
    let mut config = json!({
        "model_type": family,
        "vocab_size": vocab,
        "head_dim": features,
        "num_key_value_heads": keys.count(&["attention.head_count"])?,
        "max_position_embeddings": keys.count(&["context_length"])?,
        "intermediate_size": keys.count(&["feed_forward_length"])?,
        "rms_norm_eps": keys.need("attention.layer_norm_rms_epsilon", Config::not_negative)?,
        "rope_theta": 1e4,
        "tie_word_embeddings": file.shape("output.weight").is_none(),
        "attention_bias": file.shape("blk.0.attn_output.bias").is_some(),
        "mlp_bias": file.shape("blk.0.ffn_up.bias").is_some(),
        "eos_token_id": file.stop_tokens(),
        "bos_token_id": file.metadata().get("tokenizer.ggml.bos_token_id"),
        "rope_scaling": scaling(&file, &keys)?,
    });
    let given = keys.to_value();
    RENAMED
        .iter()
        .filter_map(|(key, name)| Some((name, given.get(key)?)))
        .for_each(|(name, x)| config[name] = x.clone());
    if family.starts_with("gemma") {
        // The models of 27B, which llama.cpp too knows by their layers, have a scale of their own.
        let is_largest = matches!((family, layers), ("gemma2", 46) | ("gemma3_text", 62));
        let share = keys.count(&["embedding_length"])? / keys.count(&["attention.head_count"])?;
        config["query_pre_attn_scalar"] = if is_largest { share } else { features }.into();
        for cap in ["attn_logit_softcapping", "final_logit_softcapping"] {
            given.get(cap).into_iter().for_each(|x| config[cap] = if *x == 0.0 { Value::Null } else { x.clone() });
        }
        match keys.size("attention.sliding_window")? {
            Some(window) => config["sliding_window"] = window.into(),
            None if family == "gemma3_text" => config["sliding_window_pattern"] = 1.into(),
            None => {}
        }
    } else if let Some(window) = keys.size("attention.sliding_window")? {
        if family != "llama" {
            keys.absent("attention.sliding_window")?;
        }
        (config["model_type"], config["sliding_window"]) = ("mistral".into(), window.into());
    }
    Ok(Config::embedded(&file, String::new(), config.as_object().expect("it is one")))
}

fn scaling(file: &Gguf, keys: &Config) -> Result<Value> {
    let factor = keys.not_negative("rope.scaling.factor")?.filter(|&factor| factor != 0.0);
    let kind = keys.one_of("rope.scaling.type", Some("linear"), &["none", "linear", "yarn"])?;
    let factor = factor.filter(|_| kind != "none");
    if let Some(shape) = file.shape(FREQUENCIES) {
        if factor.is_some() || shape != [head_size(keys)? / 2] {
            return Err(
                keys.error(format_args!("{FREQUENCIES} must have a number for each pair, and no other scaling"))
            );
        }
        let factors = file.read(FREQUENCIES, Device::Cpu, None)?.try_to_data::<f32>()?;
        return Ok(
            json!({"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0,
            "factor": 1.0, "original_max_position_embeddings": keys.count(&["context_length"])?}),
        );
    }
    let Some(factor) = factor else { return Ok(Value::Null) };
    let mut scaling = json!({"rope_type": kind, "factor": factor});
    let given = keys.to_value();
    for (key, name) in [
        ("rope.scaling.original_context_length", "original_max_position_embeddings"),
        ("rope.scaling.yarn_beta_fast", "beta_fast"),
        ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ] {
        given.get(key).filter(|_| kind == "yarn").into_iter().for_each(|x| scaling[name] = x.clone());
    }
    Ok(scaling)
}

/// The file's tensors under `transformers`' names, and as it has them.
pub(super) struct Converted {
    pub file: Arc<Gguf>,
    family: &'static str,
    head_size: usize,
}

impl Converted {
    pub fn new(file: &Arc<Gguf>) -> Result<Converted> {
        let (family, keys) = own_keys(file)?;
        Ok(Converted { head_size: head_size(&keys)?, family, file: file.clone() })
    }

    /// Each with its name in the file.
    pub fn names(&self) -> impl Iterator<Item = (String, &str)> {
        self.file.shapes().filter(|(name, _)| *name != FREQUENCIES).map(|(name, _)| (self.renamed(name), name))
    }

    /// A tensor that is not known gets a name that no model has a place for.
    fn renamed(&self, name: &str) -> String {
        let unknown = || format!("model.layers.{name}");
        let [_, layer, part, kind] = name.split('.').collect::<Vec<_>>()[..] else {
            return match name {
                EMBEDDING => "model.embed_tokens.weight".to_owned(),
                "output_norm.weight" => "model.norm.weight".to_owned(),
                "output.weight" => "lm_head.weight".to_owned(),
                _ => unknown(),
            };
        };
        let part = match part {
            "attn_norm" => "input_layernorm",
            "attn_q" => "self_attn.q_proj",
            "attn_k" => "self_attn.k_proj",
            "attn_v" => "self_attn.v_proj",
            "attn_output" => "self_attn.o_proj",
            "attn_q_norm" => "self_attn.q_norm",
            "attn_k_norm" => "self_attn.k_norm",
            "ffn_norm" if self.family.starts_with("gemma") => "pre_feedforward_layernorm",
            "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
            "post_ffw_norm" => "post_feedforward_layernorm",
            "ffn_gate" => "mlp.gate_proj",
            "ffn_up" => "mlp.up_proj",
            "ffn_down" => "mlp.down_proj",
            _ => return unknown(),
        };
        format!("model.layers.{layer}.{part}.{kind}")
    }

    /// By its name in the file, once its shape has been checked.
    pub fn read(&self, name: &str, device: Device) -> Result<Tensor> {
        // A Llama's rotary pairs are neighbours there, and half a head apart here.
        let is_turned = self.family == "llama" && (name.contains(".attn_q.") || name.contains(".attn_k."));
        let (size, pairs) = (self.head_size, self.head_size / 2);
        let source = |row: usize| row / size * size + row % pairs * 2 + row % size / pairs;
        let x = self.file.read(name, device, is_turned.then_some(&source))?;
        Ok(if self.family.starts_with("gemma") && name.ends_with("norm.weight") { x.widened() - 1.0 } else { x })
    }
}
