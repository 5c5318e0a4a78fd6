//! From a file's messages to a graph: resolves names, inlines functions, and collects all that is unsupported.

use super::{
    datum::{Host, MOST_ON_HOST},
    graph::{Attribute, Graph, Node, Slot},
    ops::{self, Operator},
    port::Port,
    state::Stored,
    tensors::Reader,
};
use crate::{Tensor, onnx::proto};
use std::{
    collections::{BTreeSet, HashMap},
    ops::RangeInclusive,
    path::Path,
};

const OPSETS: RangeInclusive<i64> = 7..=29;
/// Of subgraphs and calls of functions together.
const DEEPEST: usize = 32;
/// What inlining may add to the memory of the graph, as functions that each call the next twice double it.
const MOST_INLINED_BYTES: usize = 128 << 20;

type Outcome<T> = Result<T, String>;

pub(super) struct Loaded {
    pub graph: Graph,
    pub slots: usize,
    pub stored: Vec<Stored>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The initializers that are also inputs, which a caller may replace.
    pub defaults: Vec<(Port, Slot)>,
}

/// The names of one graph or function body.
struct Scope<'s, 'p> {
    /// `None` for an input that a function's caller left out.
    names: HashMap<&'p str, Option<Slot>>,
    outer: Option<&'s Scope<'s, 'p>>,
    /// The attributes of the call that is being inlined.
    arguments: Option<&'s HashMap<&'p str, &'p proto::Attribute>>,
    opset: i64,
    depth: usize,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str) -> Outcome<Option<Slot>> {
        match (self.names.get(name), self.outer) {
            _ if name.is_empty() => Ok(None),
            (Some(slot), _) => Ok(*slot),
            (None, Some(outer)) => outer.find(name),
            (None, None) => Err(format!("{name:?} is used before it is made: it is missing, or the graph has a cycle")),
        }
    }

    fn deeper(&self) -> Outcome<usize> {
        let reason = || format!("subgraphs and functions are nested over {DEEPEST} deep, or a function calls itself");
        (self.depth < DEEPEST).then_some(self.depth + 1).ok_or_else(reason)
    }
}

struct Loader<'p> {
    functions: HashMap<[&'p str; 3], &'p proto::Function>,
    reader: Reader,
    slots: usize,
    stored: Vec<Stored>,
    unsupported: BTreeSet<String>,
    inlined_bytes: usize,
}

fn opset(imports: &[proto::Opset]) -> Option<i64> {
    imports.iter().find(|import| matches!(&*import.domain, "" | "ai.onnx")).map(|import| import.version)
}

pub(super) fn load(model: &proto::Model, path: &Path) -> Outcome<Loaded> {
    let main = model.graph.as_ref().ok_or("it has no graph, so it is not an ONNX model")?;
    let functions = model.functions.iter().map(|own| ([&*own.domain, &*own.name, &*own.overload], own)).collect();
    let (reader, (stored, unsupported)) = (Reader::beside(path), Default::default());
    let mut loader = Loader { functions, reader, slots: 0, stored, unsupported, inlined_bytes: 0 };
    let opset = opset(&model.opset_import).unwrap_or(0);
    let mut scope = Scope { names: HashMap::new(), outer: None, arguments: None, opset, depth: 0 };
    let graph = loader.graph(main, &mut scope)?;

    let mut ports = |infos: &[proto::ValueInfo]| -> Vec<Port> {
        infos.iter().filter_map(|info| loader.supported(Port::new(info))).collect()
    };
    let (all, outputs) = (ports(&main.input), ports(&main.output));
    if !loader.unsupported.is_empty() {
        return Err(format!("unsupported: {}", Vec::from_iter(loader.unsupported).join(", ")));
    }
    let (mut inputs, mut defaults) = (Vec::new(), Vec::new());
    let initializers: BTreeSet<&str> = main.initializer.iter().map(|tensor| &*tensor.name).collect();
    for port in all {
        match scope.find(&port.name)? {
            Some(slot) if initializers.contains(&*port.name) => defaults.push((port, slot)),
            _ => inputs.push(port),
        }
    }
    Ok(Loaded { graph, slots: loader.slots, stored: loader.stored, inputs, outputs, defaults })
}

impl<'p> Loader<'p> {
    fn supported<T>(&mut self, outcome: Outcome<T>) -> Option<T> {
        outcome.map_err(|what| self.unsupported.insert(what)).ok()
    }

    fn define(&mut self, name: &'p str, scope: &mut Scope<'_, 'p>) -> Outcome<Slot> {
        self.slots += 1;
        match scope.names.insert(name, Some(self.slots - 1)) {
            Some(_) if !name.is_empty() => Err(format!("{name:?} is made twice")),
            _ => Ok(self.slots - 1),
        }
    }

    /// Counts what is made anew for each call of a function.
    fn spend(&mut self, bytes: usize, scope: &Scope<'_, 'p>) -> Outcome<()> {
        self.inlined_bytes += if scope.arguments.is_some() { bytes } else { 0 };
        let reason = || format!("its functions expand to over {} MiB", MOST_INLINED_BYTES >> 20);
        (self.inlined_bytes <= MOST_INLINED_BYTES).then_some(()).ok_or_else(reason)
    }

    fn tensor(&mut self, tensor: &proto::Tensor) -> Outcome<Option<Tensor>> {
        let dtype = self.supported(proto::dtype(tensor.data_type.into()));
        dtype.map(|dtype| self.reader.read(tensor, dtype)).transpose()
    }

    fn graph(&mut self, graph: &'p proto::Graph, scope: &mut Scope<'_, 'p>) -> Outcome<Graph> {
        if graph.sparse_initializer.is_some() {
            return Err("unsupported: sparse initializers".to_owned());
        }
        for initializer in &graph.initializer {
            let (name, slot) = (Some(initializer.name.clone()), self.define(&initializer.name, scope)?);
            let tensor = self.tensor(initializer)?;
            self.stored.extend(tensor.map(|tensor| Stored { name, slot, tensor }));
        }
        let given: Vec<_> = graph.input.iter().filter(|input| !scope.names.contains_key(&*input.name)).collect();
        let inputs = given.into_iter().map(|input| self.define(&input.name, scope)).collect::<Outcome<_>>()?;
        let mut nodes = Vec::new();
        graph.node.iter().try_for_each(|node| self.node(node, scope, &mut nodes))?;
        let output = |output: &proto::ValueInfo| scope.find(&output.name)?.ok_or("an output has no name".to_owned());
        let outputs = graph.output.iter().map(output).collect::<Outcome<_>>()?;
        let declared = graph.output.iter().map(|output| Port::new(output).ok()?.smallest()).collect();
        Ok(Graph { declared, ..Graph::new(inputs, nodes, outputs) })
    }

    fn node(&mut self, node: &'p proto::Node, scope: &mut Scope<'_, 'p>, nodes: &mut Vec<Node>) -> Outcome<()> {
        let given = |attribute: &'p proto::Attribute| match &*attribute.ref_attr_name {
            "" => Some((&*attribute.name, attribute)),
            name => Some((&*attribute.name, *scope.arguments?.get(name)?)),
        };
        let attributes: Vec<(&str, &proto::Attribute)> = node.attribute.iter().filter_map(given).collect();
        // A small constant takes about a node's memory again, and a number up to eight times its bytes in the file.
        let passed = attributes.iter().map(|(_, attribute)| prost::Message::encoded_len(*attribute)).sum::<usize>();
        self.spend(4 * size_of::<Node>() + 8 * (prost::Message::encoded_len(node) + passed), scope)?;
        let inputs = node.input.iter().map(|name| scope.find(name)).collect::<Outcome<Vec<_>>>()?;
        if let Some(function) = self.functions.get(&[&*node.domain, &*node.op_type, &*node.overload]) {
            let outputs = self.inline(function, inputs, attributes, scope, nodes)?;
            scope.names.extend(node.output.iter().map(String::as_str).zip(outputs));
            return Ok(());
        }
        let is_standard = matches!(&*node.domain, "" | "ai.onnx");
        let kind = if is_standard { node.op_type.clone() } else { format!("{}.{}", node.domain, node.op_type) };
        match (&*kind, &inputs[..], &node.output[..]) {
            ("Identity", &[input], [output]) => {
                scope.names.insert(output, input);
                return Ok(());
            }
            ("Constant", [], [output]) if attributes.len() == 1 => {
                let (slot, tensor) = (self.define(output, scope)?, self.constant(attributes[0].1)?);
                self.stored.extend(tensor.map(|tensor| Stored { name: None, slot, tensor }));
                return Ok(());
            }
            _ => {}
        }

        let mut loaded = Vec::new();
        for (name, attribute) in attributes {
            loaded.extend(self.attribute(attribute, scope)?.map(|value| (name.to_owned(), value)));
        }
        let output = |name: &'p String| (!name.is_empty()).then(|| self.define(name, scope)).transpose();
        let outputs = node.output.iter().map(output).collect::<Outcome<Vec<_>>>()?;
        let Some((op, operator)) = self.supported(ops::find(&kind).ok_or(kind)) else { return Ok(()) };
        let name = if node.name.is_empty() { node.output.first().unwrap_or(&node.name) } else { &node.name }.clone();
        let (kind, opset, frees) = (operator.name, scope.opset, Vec::new());
        let node =
            Node { op, kind, name, opset, inputs, outputs, attributes: loaded, frees, folded: Default::default() };
        self.check(&node, operator, is_standard);
        nodes.push(node);
        Ok(())
    }

    fn check(&mut self, node: &Node, operator: &Operator, is_standard: bool) {
        // The ops whose first versions are still their latest have low opsets in the standard's own tests.
        let is_unchanged = ["Not", "Softsign", "GlobalMaxPool", "GlobalAveragePool"].contains(&node.kind);
        if is_standard && !OPSETS.contains(&node.opset) && !(is_unchanged && node.opset < *OPSETS.start()) {
            self.unsupported.insert(format!("opset {} (those from {OPSETS:?} run)", node.opset).replace("..=", " to "));
        }
        self.unsupported.extend(operator.objections(node));
    }

    fn inline(
        &mut self,
        function: &'p proto::Function,
        inputs: Vec<Option<Slot>>,
        attributes: Vec<(&'p str, &'p proto::Attribute)>,
        caller: &Scope<'_, 'p>,
        nodes: &mut Vec<Node>,
    ) -> Outcome<Vec<Option<Slot>>> {
        let defaults = function.attribute_proto.iter().map(|default| (&*default.name, default));
        let arguments: HashMap<_, _> = defaults.chain(attributes).collect();
        let names = function.input.iter().map(String::as_str).zip(inputs.into_iter().chain(std::iter::repeat(None)));
        let (opset, depth) = (opset(&function.opset_import).unwrap_or(caller.opset), caller.deeper()?);
        let mut scope = Scope { names: names.collect(), outer: None, arguments: Some(&arguments), opset, depth };
        let lists = arguments.len() + function.input.len() + function.output.len() + function.opset_import.len();
        self.spend(size_of::<String>() * lists, &scope)?;
        function.node.iter().try_for_each(|node| self.node(node, &mut scope, nodes))?;
        function.output.iter().map(|name| scope.find(name)).collect()
    }

    fn constant(&mut self, value: &proto::Attribute) -> Outcome<Option<Tensor>> {
        Ok(match (value.kind, &value.t) {
            (proto::Attribute::TENSOR, Some(tensor)) => self.tensor(tensor)?,
            (proto::Attribute::FLOAT, _) => Some(Tensor::from_slice(&[value.f()], [])),
            (proto::Attribute::INT, _) => Some(Tensor::from_slice(&[value.i()], [])),
            (proto::Attribute::FLOATS, _) => Some(Tensor::from_slice(&value.floats, [value.floats.len()])),
            (proto::Attribute::INTS, _) => Some(Tensor::from_slice(&value.ints, [value.ints.len()])),
            _ => self.supported(Err(format!("Constant with {}", value.name))),
        })
    }

    fn attribute(&mut self, value: &'p proto::Attribute, scope: &Scope<'_, 'p>) -> Outcome<Option<Attribute>> {
        let text = |bytes: &prost::bytes::Bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match (value.kind, &value.t, &value.g) {
            (proto::Attribute::FLOAT, ..) => Attribute::Floats(vec![value.f().into()]),
            (proto::Attribute::INT, ..) => Attribute::Ints(vec![value.i()]),
            (proto::Attribute::STRING, ..) => Attribute::Texts(vec![text(&value.s)]),
            (proto::Attribute::FLOATS, ..) => Attribute::Floats(value.floats.iter().map(|&x| x.into()).collect()),
            (proto::Attribute::INTS, ..) => Attribute::Ints(value.ints.clone()),
            (proto::Attribute::STRINGS, ..) => Attribute::Texts(value.strings.iter().map(text).collect()),
            (proto::Attribute::TENSOR, Some(tensor), _) => match self.tensor(tensor)? {
                Some(tensor) if tensor.numel() <= MOST_ON_HOST => Attribute::Tensor(Host::read(&tensor)),
                Some(_) => return Ok(self.supported(Err(format!("a large tensor as the attribute {}", value.name)))),
                None => return Ok(None),
            },
            (proto::Attribute::GRAPH, _, Some(graph)) => {
                let (names, depth) = (HashMap::new(), scope.deeper()?);
                Attribute::Graph(self.graph(graph, &mut Scope { names, outer: Some(scope), depth, ..*scope })?)
            }
            (kind, ..) => return Ok(self.supported(Err(format!("the attribute {} of kind {kind}", value.name)))),
        }))
    }
}
