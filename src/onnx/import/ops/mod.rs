//! The supported ops, a file for each family, written on tensor ops.

mod attention;
mod control;
mod convolution;
mod creation;
mod detection;
mod elementwise;
mod fused;
mod indexing;
mod norms;
mod patterns;
mod pooling;
mod products;
mod quantized;
mod recurrent;
mod reductions;
mod resize;
mod shapes;
mod signals;
mod windows;

pub(super) use creation::fill;
pub(super) use indexing::slices;
pub(super) use shapes::reshaped;

use super::{
    call::Call,
    datum::Datum,
    graph::{Attribute, Node},
};
use crate::{Tensor, onnx::proto};
use smallvec::SmallVec;
use std::sync::LazyLock;

pub(super) type Outputs = SmallVec<[Datum; 1]>;

pub(super) struct Operator {
    /// After its domain and a dot, unless that is the standard one.
    pub name: &'static str,
    /// The attributes that it knows, between spaces: `name`, `name=this|that`, or `name=dtype`.
    attributes: &'static str,
    /// The places of the optional inputs and outputs that it does not support.
    lacks: [&'static [usize]; 2],
    /// Any other thing that it does not support.
    refuses: fn(&Node) -> Option<&'static str>,
    /// Whether the host may compute it from values that it has.
    pub folds: bool,
    body: Body,
}

enum Body {
    One(fn(&Call) -> Tensor),
    Many(fn(&Call) -> Vec<Tensor>),
    Datum(fn(&Call) -> Datum),
    Data(fn(&Call) -> Vec<Datum>),
}

const fn one(name: &'static str, attributes: &'static str, body: fn(&Call) -> Tensor) -> Operator {
    Operator { name, attributes, lacks: [&[], &[]], refuses: |_| None, folds: true, body: Body::One(body) }
}

const fn many(name: &'static str, attributes: &'static str, body: fn(&Call) -> Vec<Tensor>) -> Operator {
    Operator { name, attributes, lacks: [&[], &[]], refuses: |_| None, folds: true, body: Body::Many(body) }
}

const fn datum(name: &'static str, attributes: &'static str, body: fn(&Call) -> Datum) -> Operator {
    Operator { name, attributes, lacks: [&[], &[]], refuses: |_| None, folds: true, body: Body::Datum(body) }
}

const fn data(name: &'static str, attributes: &'static str, body: fn(&Call) -> Vec<Datum>) -> Operator {
    Operator { name, attributes, lacks: [&[], &[]], refuses: |_| None, folds: false, body: Body::Data(body) }
}

impl Operator {
    const fn unfolded(self) -> Operator {
        Operator { folds: false, ..self }
    }

    const fn lacking(self, inputs: &'static [usize], outputs: &'static [usize]) -> Operator {
        Operator { lacks: [inputs, outputs], ..self }
    }

    const fn refusing(self, refuses: fn(&Node) -> Option<&'static str>) -> Operator {
        Operator { refuses, ..self }
    }

    pub fn run(&self, call: &Call) -> Outputs {
        match self.body {
            Body::One(body) => [Datum::Tensor(body(call))].into(),
            Body::Many(body) => body(call).into_iter().map(Datum::Tensor).collect(),
            Body::Datum(body) => [body(call)].into(),
            Body::Data(body) => body(call).into(),
        }
    }

    /// What the node asks for that is unsupported. An attribute that was passed over could change the result.
    pub fn objections(&self, node: &Node) -> Vec<String> {
        let mut all: Vec<String> = node.attributes.iter().filter_map(|(name, own)| self.objection(name, own)).collect();
        for (side, slots, lacks) in [("input", &node.inputs, self.lacks[0]), ("output", &node.outputs, self.lacks[1])] {
            let used = lacks.iter().filter(|&&at| slots.get(at).is_some_and(Option::is_some));
            all.extend(used.map(|at| format!("{side} {at}")));
        }
        all.extend((self.refuses)(node).map(str::to_owned));
        all.iter().map(|what| format!("{} with {what}", self.name)).collect()
    }

    fn objection(&self, name: &str, value: &Attribute) -> Option<String> {
        let mut known = self.attributes.split(' ').map(|entry| entry.split_once('=').unwrap_or((entry, "")));
        let Some((_, choices)) = known.find(|(own, _)| *own == name) else {
            return Some(format!("the attribute {name}"));
        };
        let values = match (choices, value) {
            ("", _) => return None,
            ("dtype", Attribute::Ints(codes)) => {
                return codes.iter().filter(|&&code| code != 0).find_map(|&code| proto::dtype(code).err());
            }
            (_, Attribute::Texts(texts)) => texts.clone(),
            (_, Attribute::Ints(ints)) => ints.iter().map(i64::to_string).collect(),
            (_, Attribute::Floats(floats)) => floats.iter().map(f64::to_string).collect(),
            _ => return Some(format!("such a {name}")),
        };
        let unknown = values.into_iter().find(|value| choices.split('|').all(|choice| choice != value));
        unknown.map(|value| format!("{name} {value}"))
    }
}

/// By name.
static ALL: LazyLock<Vec<&Operator>> = LazyLock::new(|| {
    let families = [
        attention::OPS,
        control::OPS,
        convolution::OPS,
        creation::OPS,
        detection::OPS,
        elementwise::OPS,
        fused::OPS,
        indexing::OPS,
        norms::OPS,
        pooling::OPS,
        products::OPS,
        quantized::OPS,
        recurrent::OPS,
        reductions::OPS,
        resize::OPS,
        shapes::OPS,
        signals::OPS,
    ];
    let mut all: Vec<&Operator> = families.into_iter().flatten().collect();
    all.sort_by_key(|operator| operator.name);
    all
});

pub(super) fn find(name: &str) -> Option<(usize, &'static Operator)> {
    ALL.binary_search_by_key(&name, |operator| operator.name).ok().map(|at| (at, ALL[at]))
}

pub(super) fn get(at: usize) -> &'static Operator {
    ALL[at]
}
