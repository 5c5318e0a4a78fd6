//! ONNX files written by hand, as trees of protobuf fields.

use oxyfuse::{onnx::Model, prelude::*};

pub const FLOAT: i64 = 1;
pub const INT64: i64 = 7;

#[derive(Clone)]
pub enum Field {
    Int(i64),
    Float(f32),
    Bytes(Vec<u8>),
    Message(Message),
}

/// Its fields with their tags.
#[derive(Clone, Default)]
pub struct Message(pub Vec<(u64, Field)>);

pub fn varint(mut number: u64, bytes: &mut Vec<u8>) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

impl Message {
    pub fn with(mut self, tag: u64, fields: impl IntoIterator<Item = Field>) -> Message {
        self.0.extend(fields.into_iter().map(|field| (tag, field)));
        self
    }

    pub fn int(self, tag: u64, number: i64) -> Message {
        self.with(tag, [Field::Int(number)])
    }

    /// A field for each word.
    pub fn words(self, tag: u64, words: &str) -> Message {
        self.with(tag, words.split_whitespace().map(|word| Field::Bytes(word.into())))
    }

    pub fn all(self, tag: u64, messages: impl IntoIterator<Item = Message>) -> Message {
        self.with(tag, messages.into_iter().map(Field::Message))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (tag, field) in &self.0 {
            let (wire, number, contents) = match field {
                Field::Int(number) => (0, Some(*number as u64), Vec::new()),
                Field::Float(number) => (5, None, number.to_le_bytes().into()),
                Field::Bytes(contents) => (2, None, contents.clone()),
                Field::Message(message) => (2, None, message.bytes()),
            };
            let number = number.or((wire == 2).then_some(contents.len() as u64));
            [tag << 3 | wire].into_iter().chain(number).for_each(|number| varint(number, &mut bytes));
            bytes.extend(contents);
        }
        bytes
    }

    pub fn load(&self) -> Result<Model> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, self.bytes()).unwrap();
        Model::load(&file)
    }
}

fn attribute(name: &str, kind: i64) -> Message {
    Message::default().words(1, name).int(20, kind)
}

/// From `outputs = domain.Op inputs name=1 name=1,2, name=0.5 name=word`.
pub fn node(text: &str) -> Message {
    let (outputs, rest) = text.split_once(" = ").unwrap();
    let mut words = rest.split_whitespace();
    let op = words.next().unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    words.fold(Message::default().words(2, outputs).words(4, op).words(7, domain), |node, word| {
        let Some((name, value)) = word.split_once('=') else { return node.words(1, word) };
        let ints = value.split_terminator(',').map(|int| Field::Int(int.parse().unwrap()));
        let own = match (value.parse(), value.parse()) {
            (Ok(int), _) => attribute(name, 2).int(3, int),
            (_, Ok(float)) => attribute(name, 1).with(2, [Field::Float(float)]),
            _ if value.contains(',') => attribute(name, 7).with(8, ints),
            _ => attribute(name, 3).words(4, value),
        };
        node.all(5, [own])
    })
}

pub fn subgraph(name: &str, graph: Message) -> Message {
    attribute(name, 5).all(6, [graph])
}

/// An input of this type, where a negative size varies.
pub fn typed(name: &str, dtype: i64, sizes: &[i64]) -> Message {
    let new = Message::default;
    let dims = sizes.iter().map(|&size| if size < 0 { new().words(2, "n") } else { new().int(1, size) });
    new().words(1, name).all(2, [new().all(1, [new().int(1, dtype).all(2, [new().all(1, dims)])])])
}

/// Its inputs and outputs have no types, and its nodes lie between semicolons.
pub fn graph(inputs: &str, nodes: &str, outputs: &str) -> Message {
    let ends = |names: &str| Vec::from_iter(names.split_whitespace().map(|name| Message::default().words(1, name)));
    Message::default().all(11, ends(inputs)).all(1, nodes.split_terminator(';').map(node)).all(12, ends(outputs))
}

/// Without its data.
pub fn described(name: &str, dtype: i64, sizes: &[i64]) -> Message {
    Message::default().words(8, name).int(2, dtype).with(1, sizes.iter().copied().map(Field::Int))
}

pub fn floats(name: &str, sizes: &[i64], data: &[f32]) -> Message {
    described(name, FLOAT, sizes).with(9, [Field::Bytes(data.iter().flat_map(|x| x.to_le_bytes()).collect())])
}

pub fn integers(name: &str, sizes: &[i64], data: &[i64]) -> Message {
    described(name, INT64, sizes).with(7, data.iter().copied().map(Field::Int))
}

/// In the domain `local`.
pub fn function(name: &str, inputs: &str, nodes: &str, outputs: &str) -> Message {
    let function = Message::default().words(1, name).words(10, "local").words(4, inputs).words(5, outputs);
    function.all(7, nodes.split_terminator(';').map(node))
}

pub fn model_at(opset: i64, graph: Message) -> Message {
    Message::default().int(1, 10).all(8, [Message::default().int(2, opset)]).all(7, [graph])
}

pub fn model(graph: Message) -> Message {
    model_at(21, graph)
}

pub fn named<const N: usize>(tensors: [(&str, &Tensor); N]) -> StateDict {
    tensors.into_iter().map(|(name, x)| (name.to_owned(), x.clone())).collect()
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message = outcome.map(drop).expect_err(cause).to_string();
    assert!(message.contains(cause) && message.len() < 2000, "{message:.2000}");
}
