//! Between a decoder's state and the tensors that its family stores.

use super::families::Kind;
use crate::{StateDict, models::pretrained::Role};

/// The names of an expert's gate, its other input and its output.
fn expert_names(kind: Kind) -> [&'static str; 3] {
    if kind == Kind::Mixtral { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] }
}

/// For a model whose trunk has the name `trunk`, which is empty or ends in a dot.
pub(super) fn role(kind: Kind, trunk: &str, stored: &str) -> Role {
    let prefixes = ["transformer.", "model.language_model.", "language_model.model.", "language_model.", "model."];
    let name = prefixes.iter().find_map(|prefix| stored.strip_prefix(prefix)).unwrap_or(stored);
    let own = || format!("{trunk}{}", name.replace(".block_sparse_moe.", ".mlp."));
    match (kind, &name.split('.').collect::<Vec<_>>()[..]) {
        // Masks, and the layers that run only on an encoder's output.
        (Kind::Gpt2, ["h", _, "attn", "bias" | "masked_bias"] | ["h", _, "crossattention" | "ln_cross_attn", ..]) => {
            Role::Unused
        }
        (Kind::Gpt2, ["h", _, "attn" | "mlp", _, "weight"]) => Role::Transposed(own()),
        (Kind::Gpt2, ["wte" | "wpe" | "h" | "ln_f", ..]) => Role::Plain(own()),
        (Kind::Gpt2, _) => Role::Optional(name.to_owned()),
        (_, ["layers", _, "self_attn", "rotary_emb", ..]) => Role::Unused,
        (_, ["layers", layer, _, "experts", expert, matrix, "weight"]) => {
            let whole = |name| format!("{trunk}layers.{layer}.mlp.experts.{name}");
            match (expert.parse::<u32>(), expert_names(kind).iter().position(|name| name == matrix)) {
                (Ok(expert), Some(2)) => Role::Part(whole("down_proj"), expert as usize),
                (Ok(expert), Some(half)) => Role::Part(whole("gate_up_proj"), 2 * expert as usize + half),
                _ => Role::Plain(own()),
            }
        }
        (_, ["embed_tokens" | "layers" | "norm", ..]) => Role::Plain(own()),
        _ => Role::Optional(name.to_owned()),
    }
}

/// With a matrix for each expert, as `transformers` 4 needs and version 5 writes.
pub(super) fn stored(kind: Kind, state: StateDict) -> StateDict {
    let ([gate, up, down], mut stored) = (expert_names(kind), StateDict::new());
    for (name, x) in state {
        let name = if kind == Kind::Mixtral { name.replace(".mlp.", ".block_sparse_moe.") } else { name };
        let Some((layer, whole)) = name.split_once(".experts.") else {
            stored.insert(name, x);
            continue;
        };
        let matrices = if whole == "down_proj" { &[down][..] } else { &[gate, up] };
        for (expert, own) in x.unbind(0).into_iter().enumerate() {
            let parts = matrices.iter().zip(own.chunk(matrices.len(), 0));
            stored.extend(parts.map(|(matrix, x)| (format!("{layer}.experts.{expert}.{matrix}.weight"), x)));
        }
    }
    stored
}
