//! Adapters as `peft` saves them: matrices under its names, and `adapter_config.json` for the rest.

use super::{heads, sites::Site};
use crate::{
    Device, Result, StateDict, Tensor,
    io::{Config, Json, blame},
    nn::Adapter,
};
use regex_lite::RegexBuilder;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub(crate) const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
pub(super) const PREFIX: &str = "base_model.model.";
/// Bytes of a compiled pattern. One that names a layer takes a few thousand.
const LARGEST_PATTERN: usize = 1 << 18;

/// Each makes an adapter something other than `scale · B · A · x`, or trains more than the adapters.
const UNSUPPORTED: [&str; 12] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
];

/// The path itself, unless it is a folder.
pub(super) fn weights_file(path: &Path) -> PathBuf {
    let [usual, old] = ADAPTER_FILES.map(|name| path.join(name));
    match path.is_dir() {
        true if old.exists() && !usual.exists() => old,
        true => usual,
        false => path.to_owned(),
    }
}

/// Whether the file is `peft`'s. Ours hold their scales.
pub(super) fn wrote(state: &StateDict, path: &Path) -> bool {
    !state.keys().any(|name| name.ends_with(Adapter::SCALE))
        && (state.keys().any(|name| name.starts_with(PREFIX)) || path.with_file_name(ADAPTER_CONFIG_FILE).exists())
}

/// The state as `save` would have written it for a model with these weights, and the dropout.
pub(super) fn convert(state: &StateDict, path: &Path, model: &StateDict, sites: &[Site]) -> Result<(StateDict, f64)> {
    let renamed = BTreeMap::from_iter(sites.iter().filter_map(|site| Some((site.peft_name()?, site.name("weight")))));
    let config = Config::read(&path.with_file_name(ADAPTER_CONFIG_FILE))?;
    check(&config)?;
    let (mut converted, mut layers) = (StateDict::new(), Vec::new());
    let trained = config.names("modules_to_save")?;
    for (stored_as, value) in state {
        let name = stored_as.strip_prefix(PREFIX).unwrap_or(stored_as);
        let matrix = [Adapter::DOWN, Adapter::UP]
            .into_iter()
            .find_map(|part| Some((name.strip_suffix(part)?.strip_suffix('.')?, part)));
        let Some((layer, part)) = matrix else {
            if let Some(module) = heads::holders(name).find(|path| trained.iter().any(|end| path.ends_with(end))) {
                let reason =
                    format_args!("modules_to_save has {module}, which the model lacks. Give it that head first");
                let own = find(name, model).ok_or_else(|| config.error(reason))?;
                let is_turned = |site: &Site| site.weight.is_saved_transposed && site.name("weight") == own;
                let value = if sites.iter().any(is_turned) && value.ndim() == 2 { value.t() } else { value.clone() };
                converted.insert(format!("{}{own}", heads::PREFIX), value);
                continue;
            }
            // With an adapter on the head, the head's own weight is saved too.
            let own = find(&name.replace(".base_layer.", "."), model).map(|name| &model[&name]);
            if own.map(|own| is_copy(value, own)).transpose()? == Some(true) {
                continue;
            }
            let reason = "is neither a `Linear`'s adapter nor the model's own weight, and nothing else is supported";
            return Err(blame(path, format_args!("{stored_as} {reason}")));
        };
        let weight = renamed.get(layer).cloned().or_else(|| find(&format!("{layer}.weight"), model));
        let weight = weight.ok_or_else(|| blame(path, format_args!("the model has no `Linear` for {stored_as}")))?;
        let place = weight.trim_end_matches("weight");
        converted.insert(format!("{place}{part}"), value.clone());
        if part == Adapter::DOWN {
            layers.push((layer, format!("{place}{}", Adapter::SCALE), value));
        }
    }

    let names: Vec<&str> = layers.iter().map(|layer| layer.0).collect();
    let ranks = by_pattern(&config, "rank_pattern", &names, Config::size)?;
    let alphas = by_pattern(&config, "alpha_pattern", &names, Config::number)?;
    let (rank, alpha) = (config.size("r")?.unwrap_or(8), config.number("lora_alpha")?.unwrap_or(8.0));
    let exponent = if config.flag("use_rslora")? == Some(true) { 0.5 } else { 1.0 };
    for (at, (layer, scale, down)) in layers.into_iter().enumerate() {
        let rank = ranks[at].unwrap_or(rank);
        if down.shape().first() != Some(&rank) {
            return Err(config.error(format_args!(
                "r is {rank} for {layer}, whose {} is {:?}",
                Adapter::DOWN,
                down.shape()
            )));
        }
        converted
            .insert(scale, Tensor::from_data(vec![alphas[at].unwrap_or(alpha) / (rank as f64).powf(exponent)], []));
    }
    Ok((converted, config.probability("lora_dropout")?.unwrap_or(0.0)))
}

fn check(config: &Config) -> Result<()> {
    config.one_of("peft_type", Some("LORA"), &["LORA"])?;
    config.one_of("bias", Some("none"), &["none"])?;
    UNSUPPORTED.iter().try_for_each(|key| config.absent(key))?;
    // With the others, such as PiSSA, `peft` changes the model's own weights or the way that the adapter learns.
    let plain = ["gaussian", "eva", "orthogonal"];
    let is_plain = |start: &Json| match start {
        Json::Str(name) => plain.contains(&&*name.to_lowercase()).then_some(()),
        other => matches!(other, Json::Bool(_)).then_some(()),
    };
    config.get("init_lora_weights", format_args!("true, false or one of the supported {plain:?}"), is_plain).map(drop)
}

/// The model's name for a weight. `transformers` has a prefix for the trunk of a model with a head, and only then.
fn find(name: &str, model: &StateDict) -> Option<String> {
    let names = [name.to_owned(), name.trim_start_matches("transformer.").to_owned(), format!("model.{name}")];
    names.into_iter().find(|name| model.contains_key(name))
}

fn is_copy(stored: &Tensor, own: &Tensor) -> Result<bool> {
    let differs = || stored.to_dtype(own.dtype()).ne(own.to(Device::Cpu)).any().try_to_data::<bool>();
    Ok(stored.shape() == own.shape() && !differs()?[0])
}

/// For each layer, the value of the first regular expression that matches the end of its path.
fn by_pattern<T: Copy>(
    config: &Config,
    key: &str,
    layers: &[&str],
    read: impl Fn(&Config, &str) -> Result<Option<T>>,
) -> Result<Vec<Option<T>>> {
    let (patterns, mut values) = (config.section(key)?, vec![None; layers.len()]);
    for (pattern, entry) in patterns.iter().flat_map(Config::entries) {
        let regex = RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$")).size_limit(LARGEST_PATTERN).build();
        let refusal = |error| config.error(format_args!("{key} has the pattern {pattern:?}: {error}"));
        let (regex, given) = (regex.map_err(refusal)?, read(&entry, pattern)?);
        for (value, layer) in values.iter_mut().zip(layers) {
            if value.is_none() && regex.is_match(layer) {
                *value = given;
            }
        }
    }
    Ok(values)
}
