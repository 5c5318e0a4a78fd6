//! Writing adapters as `peft` saves them.

use super::{
    heads::Trained,
    peft::{ADAPTER_CONFIG_FILE, ADAPTER_FILES, PREFIX},
    sites::Site,
};
use crate::{
    io::{NonFinite, Staging},
    nn::Adapter,
    prelude::*,
};
use serde_json::{Map, json};
use std::collections::BTreeSet;

pub(super) fn write(sites: &[Site], heads: &[Trained], staging: &mut Staging) -> Result<()> {
    let (path, mut state, mut layers) = (staging.folder().join(ADAPTER_FILES[0]), StateDict::new(), Vec::new());
    for site in sites {
        let Some(adapter) = site.slot.get() else { continue };
        let Some(name) = site.peft_name() else {
            return Err(Error::file(path, format_args!("peft has no name for the layer {:?}. Use `save`", site.path)));
        };
        for (part, matrix) in [(Adapter::DOWN, &adapter.down), (Adapter::UP, &adapter.up)] {
            state.insert(format!("{PREFIX}{name}.{part}"), matrix.tensor().detach());
        }
        let rank = adapter.down.tensor().size(0);
        let alpha = adapter.scale.tensor().try_to_data::<f32>()?[0] * rank as f32;
        layers.push((name, rank, alpha, adapter.dropout));
    }
    // GPT-2's trunk has a name there, and none here.
    let of_gpt2 = sites.iter().find(|site| site.weight.is_saved_transposed);
    let trunk = of_gpt2.and_then(|site| Some(site.peft_name()?.strip_suffix(&site.path)?.to_owned()));
    for head in heads {
        let trunk = trunk.as_deref().filter(|_| !head.name.starts_with("lm_head.")).unwrap_or_default();
        let value = if head.is_saved_transposed { head.value().t() } else { head.value() };
        state.insert(format!("{PREFIX}{trunk}{}", head.name), value);
    }
    if path.is_file() {
        NonFinite::of(&state, &BTreeSet::new())?.spare(&path, || load_tensors(&path), &BTreeSet::new())?;
    }

    let &(_, rank, alpha, dropout) =
        layers.first().ok_or_else(|| Error::file(&path, "the adapters have been taken off"))?;
    let (mut ranks, mut alphas) = (Map::new(), Map::new());
    for (name, own_rank, own_alpha, _) in layers.iter().filter(|layer| (layer.1, layer.2) != (rank, alpha)) {
        ranks.insert(name.clone(), json!(own_rank));
        alphas.insert(name.clone(), json!(own_alpha));
    }
    let modules = BTreeSet::from_iter(heads.iter().map(|head| &head.module));
    let config = json!({
        "peft_type": "LORA", "r": rank, "lora_alpha": alpha, "lora_dropout": dropout, "bias": "none",
        "rank_pattern": ranks, "alpha_pattern": alphas, "inference_mode": true,
        "target_modules": Vec::from_iter(layers.iter().map(|layer| &layer.0)),
        "modules_to_save": Some(modules).filter(|modules| !modules.is_empty()),
        "fan_in_fan_out": sites[0].weight.is_saved_transposed,
    });
    staging.tensors(ADAPTER_FILES[0], &state)?;
    staging.json(ADAPTER_CONFIG_FILE, &config)
}
