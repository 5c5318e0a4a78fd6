//! A graph on its way to a file. Its sizes are numbers, until drafts at several sizes show how each varies.

use crate::{DType, Tensor, dtype::Number, graph::Value, onnx::proto};

/// An item's place in its draft.
pub(super) type Id = usize;

#[derive(Clone)]
pub(super) enum Item {
    Input(String),
    /// Only the state of a module has a name.
    Weight(Option<String>, Value),
    /// A vector of `i64`.
    Ints(Vec<i64>),
    /// A 0-d tensor.
    Number(Number, DType),
    Node(Node),
    /// A node's output other than its first.
    Output(Id, usize),
    /// An input of a loop's body.
    Variable(DType),
    /// Why a value has no form in ONNX. That matters only if an output needs it.
    Unsupported(String),
}

#[derive(Clone, PartialEq)]
pub(super) struct Node {
    pub op: &'static str,
    pub inputs: Vec<Id>,
    pub attributes: Vec<proto::Attribute>,
    pub outputs: usize,
    /// A `Scan`'s variables and results. Its body is all that depends on those variables.
    pub body: Option<[Vec<Id>; 2]>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub item: Item,
    /// If it stands for a value that the trace recorded: that value's shape, and the op and line that made it.
    pub source: Option<(Vec<usize>, crate::origin::Origin)>,
}

/// An input or output.
#[derive(Clone)]
pub(super) struct End {
    pub name: String,
    pub id: Id,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

/// Each item follows those that it reads.
#[derive(Clone, Default)]
pub(super) struct Draft {
    pub entries: Vec<Entry>,
    pub inputs: Vec<End>,
    pub outputs: Vec<End>,
}

pub(super) fn int(name: &str, value: i64) -> proto::Attribute {
    proto::Attribute { name: name.into(), i: Some(value), kind: proto::Attribute::INT, ..Default::default() }
}

pub(super) fn ints(name: &str, values: impl IntoIterator<Item = i64>) -> proto::Attribute {
    let ints = values.into_iter().collect();
    proto::Attribute { name: name.into(), ints, kind: proto::Attribute::INTS, ..Default::default() }
}

pub(super) fn float(name: &str, value: f64) -> proto::Attribute {
    proto::Attribute { name: name.into(), f: Some(value as f32), kind: proto::Attribute::FLOAT, ..Default::default() }
}

pub(super) fn text(name: &str, value: &'static str) -> proto::Attribute {
    proto::Attribute { name: name.into(), s: value.into(), kind: proto::Attribute::STRING, ..Default::default() }
}

/// Row-major. This computes the value.
pub(super) fn bytes(value: &Value) -> crate::Result<Vec<u8>> {
    let tensor = Tensor::untracked(value.clone());
    tensor.try_to_bytes()
}

impl Item {
    pub fn reads(&mut self) -> Vec<&mut Id> {
        match self {
            Item::Node(node) => node.inputs.iter_mut().chain(node.body.iter_mut().flatten().flatten()).collect(),
            Item::Output(node, _) => vec![node],
            _ => Vec::new(),
        }
    }

    /// Whether they differ at most in numbers that a formula of the sizes could give.
    pub fn is_like(&self, other: &Item) -> bool {
        match (self, other) {
            (Item::Input(a), Item::Input(b)) => a == b,
            (Item::Weight(_, a), Item::Weight(_, b)) => {
                let is_equal = || matches!((bytes(a), bytes(b)), (Ok(a), Ok(b)) if a == b);
                a.sequence == b.sequence || (a.shape == b.shape && a.dtype == b.dtype && is_equal())
            }
            (Item::Ints(a), Item::Ints(b)) => a.len() == b.len(),
            (Item::Number(_, a), Item::Number(_, b)) | (Item::Variable(a), Item::Variable(b)) => a == b,
            (Item::Node(a), Item::Node(b)) => a == b,
            (Item::Output(a, i), Item::Output(b, j)) => (a, i) == (b, j),
            _ => false,
        }
    }
}

impl Draft {
    pub fn push(&mut self, item: Item) -> Id {
        self.entries.push(Entry { item, source: None });
        self.entries.len() - 1
    }

    pub fn node<const N: usize>(&mut self, op: &'static str, inputs: &[Id], attributes: [proto::Attribute; N]) -> Id {
        self.push(Item::Node(Node {
            op,
            inputs: inputs.to_vec(),
            attributes: attributes.into(),
            outputs: 1,
            body: None,
        }))
    }

    pub fn ints(&mut self, values: impl IntoIterator<Item = i64>) -> Id {
        self.push(Item::Ints(values.into_iter().collect()))
    }

    pub fn sizes(&mut self, sizes: &[usize]) -> Id {
        self.ints(sizes.iter().map(|&size| size as i64))
    }

    pub fn cast(&mut self, id: Id, from: DType, to: DType) -> Id {
        if from == to { id } else { self.node("Cast", &[id], [int("to", proto::code(to).into())]) }
    }

    /// Keeps the inputs, and what the outputs need.
    pub fn prune(&mut self) {
        let mut is_needed = vec![false; self.entries.len()];
        self.inputs.iter().chain(&self.outputs).for_each(|end| is_needed[end.id] = true);
        for (id, entry) in self.entries.iter_mut().enumerate().rev() {
            if is_needed[id] {
                entry.item.reads().into_iter().for_each(|read| is_needed[*read] = true);
            }
        }
        let (mut places, old) = (Vec::new(), std::mem::take(&mut self.entries));
        for (mut entry, is_needed) in old.into_iter().zip(is_needed) {
            places.push(self.entries.len());
            if is_needed {
                entry.item.reads().into_iter().for_each(|read| *read = places[*read]);
                self.entries.push(entry);
            }
        }
        self.inputs.iter_mut().chain(&mut self.outputs).for_each(|end| end.id = places[end.id]);
    }

    /// For each item in a loop's body, the latest of the variables that it depends on.
    pub fn scopes(&self) -> Vec<Option<Id>> {
        let mut scopes: Vec<Option<Id>> = Vec::new();
        for (id, entry) in self.entries.iter().enumerate() {
            scopes.push(match &entry.item {
                Item::Variable(_) => Some(id),
                Item::Node(node) => node.inputs.iter().filter_map(|&input| scopes[input]).max(),
                Item::Output(node, _) => scopes[*node],
                _ => None,
            });
        }
        scopes
    }

    /// The op and line that an item serves.
    pub fn origin(&self, id: Id) -> String {
        let mut later = self.entries[id..].iter().filter_map(|entry| entry.source.as_ref());
        later.next().map_or("an output".to_owned(), |(_, origin)| origin.to_string())
    }

    /// The first item at which they part ways.
    pub fn difference(&self, other: &Draft) -> Option<Id> {
        let first = self.entries.iter().zip(&other.entries).position(|(a, b)| !a.item.is_like(&b.item));
        let ends = |draft: &Draft| Vec::from_iter(draft.outputs.iter().map(|end| (end.name.clone(), end.id)));
        let ends_differ = self.entries.len() != other.entries.len() || ends(self) != ends(other);
        first.or(ends_differ.then(|| self.entries.len().min(other.entries.len()).saturating_sub(1)))
    }
}
