//! A loaded file as a module.

use super::{
    datum::{Datum, Place},
    decode::decode,
    graph::{Graph, Slot},
    load::{Loaded, load},
    port::Port,
    run::Run,
    state::{State, Stored, classify},
};
use crate::{
    Buffer, DType, Forward, Mode, Module, Result, StateDict, Tensor, Visitor,
    error::OrPanic,
    io::{blame, map_file},
    onnx::unwind::attempt,
    origin::{enter, require},
};
use prost::bytes::Bytes;
use std::{
    fmt,
    path::{Path, PathBuf},
};

/// A model from an ONNX file. As a [`Module`] it moves, casts, trains and saves.
///
/// It starts on the CPU, in eval mode.
pub struct Model {
    path: PathBuf,
    graph: Graph,
    slots: usize,
    state: Vec<(Slot, State)>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    defaults: Vec<(Port, Slot)>,
    /// The dtype of most of the file's floats.
    float: DType,
    /// Starts in that dtype. It shows where the model was moved and how it was cast, even if it has no weights.
    marker: Buffer,
    mode: Mode,
}

fn commonest_float(stored: &[Stored]) -> DType {
    let count = |dtype: &DType| -> usize {
        stored.iter().filter(|own| own.tensor.dtype() == *dtype).map(|own| own.tensor.numel()).sum()
    };
    // The last wins a tie.
    [DType::F64, DType::BF16, DType::F16, DType::F32].into_iter().max_by_key(count).unwrap_or(DType::F32)
}

impl Model {
    /// Reads a file, and any external data in its folder.
    ///
    /// A model with unsupported ops, attributes or dtypes is refused, with all of them in the message.
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        let bytes = Bytes::from_owner(map_file(path)?);
        attempt(|| Ok(Model::new(path, load(&decode(bytes)?, path)?))).flatten().map_err(|cause| blame(path, cause))
    }

    fn new(path: &Path, Loaded { graph, slots, stored, inputs, outputs, defaults }: Loaded) -> Model {
        let (float, state) = (commonest_float(&stored), classify(stored, &graph));
        let marker = Buffer::new(Tensor::zeros([]).to_dtype(float)).persistent(false);
        let (path, mode) = (path.to_owned(), Mode::new());
        let model = Model { path, graph, slots, state, inputs, outputs, defaults, float, marker, mode };
        model.eval();
        model
    }

    /// What [`run`](Model::run) needs, in the file's order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// What [`run`](Model::run) gives, in the file's order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Records the model's ops on the inputs, which must be on its device. The outputs are lazy, as any tensor is.
    ///
    /// It is an error if an input does not fit its [`Port`], or if a node cannot take what it is given.
    #[track_caller]
    pub fn run(&self, inputs: &StateDict) -> Result<StateDict> {
        let (_op, marker) = (enter("run"), self.marker.tensor());
        let place = Place { device: marker.device(), float: Some(marker.dtype()).filter(|&own| own != self.float) };
        let mut slots = vec![None; self.slots];
        self.state.iter().for_each(|(slot, state)| slots[*slot] = Some(state.datum()));
        let given = self.bind(inputs, place, &mut slots).map_err(|cause| blame(&self.path, cause))?;

        let (is_training, (steps, culprit)) = (self.mode.is_training(), Default::default());
        let run = Run { slots: slots.into(), place, is_training, steps, culprit };
        let outputs = attempt(|| {
            let outputs = run.graph(&self.graph, given);
            self.outputs.iter().zip(outputs).map(|(port, output)| (port.name.clone(), output.tensor(place))).collect()
        });
        outputs.map_err(|cause| match run.culprit.take() {
            Some(node) => blame(&self.path, format_args!("node {node:?}: {cause}")),
            None => blame(&self.path, cause),
        })
    }

    /// Gives the graph's inputs in order, and puts those that replace initializers in their slots.
    fn bind(&self, inputs: &StateDict, place: Place, slots: &mut [Option<Datum>]) -> Result<Vec<Datum>, String> {
        let all = || self.inputs.iter().map(Port::to_string).collect::<Vec<_>>().join(", ");
        let checked = |port: &Port| {
            let x = inputs.get(&port.name).ok_or_else(|| format!("the input {port} is missing"))?;
            let dtype = port.dtype.unwrap_or(x.dtype());
            if x.device() != place.device {
                let (name, own) = (&port.name, x.device());
                return Err(format!("the input {name} is on {own}, but the model on {}. Use `.to`", place.device));
            }
            if !port.takes(x.shape()) || ![dtype, place.dtype(dtype)].contains(&x.dtype()) {
                return Err(format!("the input {port} is given {}{:?}", x.dtype(), x.shape()));
            }
            Ok(Datum::Tensor(x.to_dtype(place.dtype(dtype))))
        };
        for name in inputs.keys().filter(|name| self.inputs.iter().all(|port| port.name != **name)) {
            let default = self.defaults.iter().find(|(port, _)| port.name == *name);
            let (port, slot) = default.ok_or_else(|| format!("it has no input {name:?}. It takes {}", all()))?;
            slots[*slot] = Some(checked(port)?);
        }
        self.inputs.iter().map(checked).collect()
    }
}

impl Module for Model {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (_, state) in &self.state {
            match state {
                State::Param(name, parameter) => visitor.child(name, parameter),
                State::Buffer(name, buffer) => visitor.child(name, buffer),
                State::Constant(_) => {}
            }
        }
        self.marker.visit(visitor);
        self.mode.visit(visitor);
    }
}

/// The first output of a model with one input. It panics where [`Model::run`] gives an error.
impl Forward for Model {
    fn forward(&self, x: &Tensor) -> Tensor {
        let (_op, inputs, outputs) = (enter("forward"), self.inputs.len(), self.outputs.len());
        require!(inputs == 1 && outputs > 0, "the model has {inputs} inputs and {outputs} outputs. Use `run`");
        self.run(&StateDict::from([(self.inputs[0].name.clone(), x.clone())])).or_panic()[&self.outputs[0].name].clone()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ports: &[Port]| ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "Model({} -> {})", list(&self.inputs), list(&self.outputs))
    }
}
