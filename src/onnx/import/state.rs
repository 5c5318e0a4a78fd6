//! Which of a file's tensors are parameters, which are buffers, and which are constants on the host.

use super::{
    datum::{Datum, Host, MOST_ON_HOST},
    graph::{Graph, Slot},
};
use crate::{Buffer, Param, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// A tensor of the file. Only an initializer has a name.
pub(super) struct Stored {
    pub name: Option<String>,
    pub slot: Slot,
    pub tensor: Tensor,
}

pub(super) enum State {
    Param(String, Param),
    Buffer(String, Buffer),
    Constant(Arc<Host>),
}

/// What a node takes a float tensor for. Of several uses the last here counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Operand,
    Weight,
    Statistic,
    Setting,
}

fn role(op: &str, input: usize) -> Role {
    match (op, input) {
        ("BatchNormalization", 3 | 4)
        | ("RotaryEmbedding", 1 | 2)
        | ("com.microsoft.RotaryEmbedding", 2 | 3)
        | ("com.microsoft.GroupQueryAttention", 7 | 8) => Role::Statistic,
        ("Resize" | "Upsample" | "Pad" | "Clip" | "Pow" | "OneHot" | "Dropout" | "NonMaxSuppression", 1..)
        | ("Range", _) => Role::Setting,
        _ if ["uantize", "QLinear", "QAttention", "QGemm", "Integer", "NBits"].iter().any(|part| op.contains(part)) => {
            if input == 0 {
                Role::Operand
            } else {
                Role::Setting
            }
        }
        ("Conv" | "ConvTranspose" | "Gemm" | "MatMul" | "PRelu", _) => Role::Weight,
        _ if op.ends_with("Normalization") => Role::Weight,
        _ => Role::Operand,
    }
}

fn note_roles(graph: &Graph, roles: &mut FxHashMap<Slot, Role>) {
    for node in &graph.nodes {
        for (input, slot) in node.inputs.iter().enumerate() {
            if let Some(known) = slot.map(|slot| roles.entry(slot).or_insert(Role::Operand)) {
                *known = role(node.kind, input).max(*known);
            }
        }
        node.graphs().for_each(|graph| note_roles(graph, roles));
    }
}

pub(super) fn classify(stored: Vec<Stored>, graph: &Graph) -> Vec<(Slot, State)> {
    let (mut roles, mut names) = (FxHashMap::default(), FxHashSet::default());
    note_roles(graph, &mut roles);
    let classify = |Stored { name, slot, tensor }: Stored| {
        let role = roles.get(&slot).copied().unwrap_or(Role::Operand);
        let is_saved = name.is_some();
        // Subgraphs may repeat a name.
        let name = name.filter(|name| names.insert(name.clone())).unwrap_or_else(|| format!("constant.{slot}"));
        // Exporters store the numbers in a formula as initializers too.
        let is_number = tensor.numel() <= 1 && role == Role::Operand;
        let is_number = is_number && !name.ends_with("weight") && !name.ends_with("bias");
        let is_state = is_saved && tensor.dtype().is_float() && !is_number && role != Role::Setting;
        let state = match role {
            Role::Operand | Role::Weight if is_state => State::Param(name, Param::new(tensor)),
            _ if !is_state && tensor.numel() <= MOST_ON_HOST => State::Constant(Host::read(&tensor)),
            _ => State::Buffer(name, Buffer::new(tensor).persistent(is_saved)),
        };
        (slot, state)
    };
    stored.into_iter().map(classify).collect()
}

impl State {
    pub fn datum(&self) -> Datum {
        match self {
            State::Param(_, parameter) => Datum::Tensor(parameter.tensor()),
            State::Buffer(_, buffer) => Datum::Buffer(buffer.clone()),
            State::Constant(host) => Datum::Host(host.clone()),
        }
    }
}
