//! From a draft to a file, with the weights beside it if they are too large for one.

use super::draft::{Draft, End, Id, Item, bytes};
use crate::{
    DType, Result,
    dtype::Number,
    graph::Value,
    io::{blame, stream_atomically, write_atomically},
    onnx::proto,
};
use prost::Message;
use rustc_hash::FxHashMap;
use std::path::Path;

/// The newest that all common runtimes take.
const IR_VERSION: i64 = 10;
const OPSET: i64 = 21;
/// A message holds 2 GiB, of which this leaves some for the graph.
const MOST_INLINE_BYTES: usize = (2 << 30) - (64 << 20);
const LEAST_EXTERNAL_BYTES: usize = 1024;
/// So that a runtime can map each weight.
const ALIGNMENT: usize = 4096;

/// The name of each dimension of an input or output that varies.
pub(super) type Labels<'a> = &'a dyn Fn(&End, usize) -> Option<String>;

fn info(name: String, dtype: DType, shape: Option<proto::Shape>) -> proto::ValueInfo {
    let tensor_type = Some(proto::TensorType { elem_type: proto::code(dtype), shape });
    proto::ValueInfo { name, kind: Some(proto::Type { tensor_type }) }
}

fn end_info(end: &End, labels: Labels) -> proto::ValueInfo {
    let dimension = |(dim, &size): (usize, &usize)| {
        let dim_param = labels(end, dim);
        proto::Dimension { dim_value: dim_param.is_none().then_some(size as i64), dim_param }
    };
    info(end.name.clone(), end.dtype, Some(proto::Shape { dim: end.shape.iter().enumerate().map(dimension).collect() }))
}

fn tensor(name: &str, shape: &[usize], dtype: DType, data: Option<Vec<u8>>) -> proto::Tensor {
    let (dims, data_type) = (shape.iter().map(|&size| size as i64).collect(), proto::code(dtype));
    proto::Tensor { name: name.to_owned(), dims, data_type, raw_data: data.map(Into::into), ..Default::default() }
}

fn number_bytes(number: Number, dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F16 => half::f16::from_f64(number.to_f64()).to_le_bytes().into(),
        DType::BF16 => half::bf16::from_f64(number.to_f64()).to_le_bytes().into(),
        _ => number.to_bits(dtype).to_le_bytes()[..dtype.size()].into(),
    }
}

fn identity(input: &str, output: String) -> proto::Node {
    proto::Node { op_type: "Identity".into(), input: vec![input.into()], output: vec![output], ..Default::default() }
}

/// The graph without its weights, and those by name.
fn graph<'a>(draft: &'a Draft, labels: Labels) -> (proto::Graph, Vec<(String, &'a Value)>) {
    let (mut graph, mut weights, mut names) = (proto::Graph::default(), Vec::new(), Vec::<String>::new());
    let (scopes, mut inner) = (draft.scopes(), FxHashMap::<Id, Vec<(Id, proto::Node)>>::default());
    let mut constants = FxHashMap::default();
    for (id, entry) in draft.entries.iter().enumerate() {
        let own = format!("/{id}");
        let mut constant = |shape: &[usize], dtype, data: Vec<u8>| {
            let known = constants.entry((shape.to_vec(), dtype, data.clone())).or_insert_with(|| {
                graph.initializer.push(tensor(&own, shape, dtype, Some(data)));
                own.clone()
            });
            known.clone()
        };
        let name = match &entry.item {
            Item::Input(name) => name.clone(),
            Item::Weight(name, value) => {
                weights.push((name.clone().unwrap_or(own), value));
                weights[weights.len() - 1].0.clone()
            }
            Item::Ints(values) => constant(&[values.len()], DType::I64, bytemuck::cast_slice(values).to_vec()),
            Item::Number(number, dtype) => constant(&[], *dtype, number_bytes(*number, *dtype)),
            Item::Output(node, at) => format!("/{node}/{at}"),
            Item::Variable(_) | Item::Unsupported(_) => own,
            Item::Node(node) => {
                let mut attribute = node.attributes.clone();
                if let Some([variables, results]) = &node.body {
                    let mut nodes: Vec<_> = variables.iter().filter_map(|own| inner.remove(own)).flatten().collect();
                    nodes.sort_by_key(|(id, _)| *id);
                    let mut body = proto::Graph { name: format!("{own}/body"), ..Default::default() };
                    body.node = nodes.into_iter().map(|(_, node)| node).collect();
                    for &variable in variables {
                        if let Item::Variable(dtype) = draft.entries[variable].item {
                            body.input.push(info(names[variable].clone(), dtype, None));
                        }
                    }
                    for (at, &result) in results.iter().enumerate() {
                        body.node.push(identity(&names[result], format!("{own}/step/{at}")));
                        body.output.push(proto::ValueInfo { name: format!("{own}/step/{at}"), kind: None });
                    }
                    let (name, g, kind) = ("body".into(), Some(Box::new(body)), proto::Attribute::GRAPH);
                    attribute.push(proto::Attribute { name, g, kind, ..Default::default() });
                }
                let (name, op_type) = (format!("{}_{id}", node.op), node.op.into());
                let input = node.inputs.iter().map(|&input| names[input].clone()).collect();
                let output = (0..node.outputs).map(|at| format!("{own}/{at}")).collect();
                let node = proto::Node { name, op_type, input, output, attribute, ..Default::default() };
                match scopes[id] {
                    Some(variable) => inner.entry(variable).or_default().push((id, node)),
                    None => graph.node.push(node),
                }
                format!("{own}/0")
            }
        };
        names.push(name);
    }
    graph.node.extend(draft.outputs.iter().map(|end| identity(&names[end.id], end.name.clone())));
    [graph.input, graph.output] =
        [&draft.inputs, &draft.outputs].map(|ends| ends.iter().map(|end| end_info(end, labels)).collect());
    (proto::Graph { name: "main".into(), ..graph }, weights)
}

pub(super) fn write(draft: &Draft, labels: Labels, path: &Path, wants_external: bool) -> Result<()> {
    let (mut graph, weights) = graph(draft, labels);
    let mut names: Vec<&String> = draft.inputs.iter().chain(&draft.outputs).map(|end| &end.name).collect();
    names.extend(weights.iter().map(|(name, _)| name));
    names.sort();
    if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(blame(path, format_args!("two of the inputs, outputs and weights are named {:?}", pair[0])));
    }

    let has_external =
        wants_external || weights.iter().map(|(_, value)| value.bytes()).sum::<usize>() > MOST_INLINE_BYTES;
    let location = format!("{}.data", path.file_name().unwrap_or_default().to_string_lossy());
    let (mut external, mut offset) = (Vec::new(), 0);
    for (name, value) in weights {
        if !has_external || value.bytes() < LEAST_EXTERNAL_BYTES {
            graph.initializer.push(tensor(&name, &value.shape, value.dtype, Some(bytes(value)?)));
            continue;
        }
        let entries =
            [("location", location.clone()), ("offset", offset.to_string()), ("length", value.bytes().to_string())];
        let external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
        let described = tensor(&name, &value.shape, value.dtype, None);
        graph.initializer.push(proto::Tensor { external_data, is_external: true, ..described });
        offset += value.bytes().next_multiple_of(ALIGNMENT);
        external.push(value);
    }
    if !external.is_empty() {
        stream_atomically(&path.with_file_name(&location), |file| {
            external.iter().try_for_each(|value| {
                file.write_all(&bytes(value).map_err(std::io::Error::other)?)?;
                file.write_all(&[0; ALIGNMENT][..value.bytes().next_multiple_of(ALIGNMENT) - value.bytes()])
            })
        })?;
    }
    let model = proto::Model {
        ir_version: IR_VERSION,
        producer_name: env!("CARGO_PKG_NAME").into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(graph),
        opset_import: vec![proto::Opset { domain: String::new(), version: OPSET }],
        functions: Vec::new(),
    };
    write_atomically(path, &model.encode_to_vec())
}
