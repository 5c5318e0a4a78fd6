//! Decoding a file, unless its messages would take far more memory than it has bytes.

use crate::onnx::proto;
use prost::{Message, bytes::Bytes};

/// What the messages may take: this, and so many bytes for each of the file's.
const ALLOWANCE: usize = 64 << 20;
const GROWTH: usize = 4;
const DEEPEST: usize = 100;

#[derive(Clone, Copy)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

impl Kind {
    /// The bytes that one such field takes beside its contents, and its kind if it has messages or lists in turn.
    fn field(self, tag: usize) -> (usize, Option<Kind>) {
        use Kind::*;
        match (self, tag) {
            (Model, 7) | (Attribute, 6) => (size_of::<proto::Graph>(), Some(Graph)),
            (Model, 25) => (size_of::<proto::Function>(), Some(Function)),
            (Graph, 1) | (Function, 7) => (size_of::<proto::Node>(), Some(Node)),
            (Node, 5) | (Function, 11) => (size_of::<proto::Attribute>(), Some(Attribute)),
            (Graph, 5) | (Attribute, 5) => (size_of::<proto::Tensor>(), Some(Tensor)),
            (Graph, 11 | 12) => (size_of::<proto::ValueInfo>(), Some(ValueInfo)),
            (ValueInfo, 2) => (0, Some(Type)),
            (Type, 1) => (0, Some(TensorType)),
            (TensorType, 2) => (0, Some(Shape)),
            (Model, 8) | (Function, 4 | 5 | 9) | (Node, 1 | 2) | (Attribute, 9) | (Tensor, 13) | (Shape, 1) => {
                (size_of::<proto::Entry>(), None)
            }
            _ => (0, None),
        }
    }
}

/// What decoding would allocate for messages and strings, of which two bytes in the file can ask for hundreds.
fn bulk(mut bytes: &[u8], kind: Kind, depth: usize) -> Result<usize, String> {
    const DAMAGED: &str = "it is cut short, or is not an ONNX file";
    if depth > DEEPEST {
        return Err(format!("its messages are nested over {DEEPEST} deep"));
    }
    let number = |bytes: &mut &[u8]| prost::encoding::decode_varint(bytes).map(|n| n as usize).map_err(|_| DAMAGED);
    let mut total = 0usize;
    while !bytes.is_empty() {
        let key = number(&mut bytes)?;
        let len = match key & 7 {
            0 => number(&mut bytes).map(|_| 0)?,
            1 => 8,
            2 => number(&mut bytes)?,
            5 => 4,
            _ => return Err(DAMAGED.into()),
        };
        let contents = bytes.split_off(..len).ok_or(DAMAGED)?;
        let (own, inner) = kind.field(key >> 3);
        total = total.saturating_add(own + inner.map_or(Ok(0), |inner| bulk(contents, inner, depth + 1))?);
    }
    Ok(total)
}

/// The tensors' raw data stays where it is in `bytes`.
pub(super) fn decode(bytes: Bytes) -> Result<proto::Model, String> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err("it is a Git LFS pointer, and not the file itself. Run `git lfs pull`".to_owned());
    }
    let bulk = bulk(&bytes, Kind::Model, 0)?;
    if bulk > ALLOWANCE.saturating_add(bytes.len().saturating_mul(GROWTH)) {
        return Err(format!("its {} bytes hold so many empty messages that they would take {bulk}", bytes.len()));
    }
    proto::Model::decode(bytes).map_err(|error| format!("it is not an ONNX file: {error}"))
}
