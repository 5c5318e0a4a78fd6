//! Rotary settings in the form of `transformers` 4, which version 5 reads too. Version 4 ignores the newer form.

use super::families::Kind;
use crate::models::ModelConfig;
use serde_json::{Map, Value};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

pub(super) fn rewrite_rope(config: &mut ModelConfig, kind: Kind) {
    let entries = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let type_of =
        |rope: &Map<String, Value>| rope.get("rope_type").or(rope.get("type")).cloned().unwrap_or("default".into());
    let (mut scaling, parameters) = (entries(&config.json["rope_scaling"]), config.json["rope_parameters"].clone());
    if kind == Kind::Gemma3 {
        let sliding = entries(&parameters["sliding_attention"]);
        // The older form cannot say this.
        if type_of(&sliding) != "default" {
            return;
        }
        sliding.get("rope_theta").into_iter().for_each(|theta| config.set("rope_local_base_freq", theta.clone()));
        let mut full = entries(&parameters["full_attention"]);
        full.insert("rope_type".into(), type_of(&full));
        scaling = full.into_iter().chain(scaling).collect();
    } else if scaling.is_empty() {
        scaling = entries(&parameters);
    }
    if scaling.is_empty() {
        return;
    }
    config.remove("rope_parameters");
    let mut rope_type = type_of(&scaling);
    scaling.retain(|key, value| !value.is_null() && key != "type" && key != "rope_type");
    scaling.remove("rope_theta").into_iter().for_each(|theta| config.set("rope_theta", theta));
    if kind == Kind::Phi3 {
        // There, the scaling may have no other keys than its type and its two lists.
        scaling
            .remove("partial_rotary_factor")
            .into_iter()
            .for_each(|share| config.set("partial_rotary_factor", share));
        scaling.remove(ORIGINAL_CONTEXT);
        rope_type = if rope_type == "default" { rope_type } else { "longrope".into() };
    } else if let Some(context) = config.json.get(ORIGINAL_CONTEXT).or(scaling.get(ORIGINAL_CONTEXT)).cloned() {
        if rope_type == "longrope" {
            config.set(ORIGINAL_CONTEXT, context.clone());
        }
        scaling.entry(ORIGINAL_CONTEXT).and_modify(|own| *own = context);
    }
    let is_plain = rope_type == "default";
    scaling.insert(if kind == Kind::Phi3 { "type" } else { "rope_type" }.into(), rope_type);
    config.set("rope_scaling", if is_plain { Value::Null } else { scaling.into() });
}
