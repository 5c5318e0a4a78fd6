//! A training loop as a list of lines, each of which can be run and printed.

use crate::prelude::*;
use fastrand::Rng;
use std::{collections::BTreeMap, fmt, rc::Rc};

#[derive(Clone)]
pub(super) struct Program {
    pub seed: u64,
    pub parameters: Vec<Vec<usize>>,
    pub adam: bool,
    pub steps: u64,
    /// The loop's body.
    pub lines: Vec<Line>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Variable {
    pub id: usize,
    pub shape: Vec<usize>,
    pub dtype: DType,
}

/// Its result is that of an expression, or nothing for a statement.
pub(super) type Code = Rc<dyn Fn(&mut Run, &[Tensor]) -> Option<Tensor>>;

#[derive(Clone)]
pub(super) struct Line {
    pub result: Option<Variable>,
    /// Each with its name in the text.
    pub operands: Vec<(&'static str, Variable)>,
    pub text: String,
    /// `None` drops the operand.
    pub code: Option<Code>,
}

impl Line {
    pub fn mentions(&self, variable: &Variable) -> bool {
        self.operands.iter().map(|(_, operand)| operand).chain(&self.result).any(|own| own == variable)
    }
}

/// A line whose text is its own code, from the names of its operands, those of its constants, and a closure.
macro_rules! code {
    ([$($operand:ident),*], [$($constant:ident),*], |$run:pat_param| $body:expr) => {
        Line {
            result: None,
            operands: vec![$((stringify!($operand), $operand.clone())),*],
            text: substitute(stringify!($body), &[$((stringify!($constant), format!("{:?}", $constant))),*]),
            code: Some(std::rc::Rc::new(move |$run: &mut Run, operands: &[Tensor]| {
                let [$($operand),*] = operands else { unreachable!("a line gets the operands that it names") };
                Outcome::value($body)
            })),
        }
    };
}

pub(super) use code;

pub(super) trait Outcome {
    fn value(self) -> Option<Tensor>;
}

impl Outcome for Tensor {
    fn value(self) -> Option<Tensor> {
        Some(self)
    }
}

impl Outcome for () {
    fn value(self) -> Option<Tensor> {
        None
    }
}

/// Replaces whole words, apart from the names of methods and fields, and puts the text on one line.
pub(super) fn substitute(text: &str, words: &[(&str, String)]) -> String {
    let (text, is_break) =
        (text.split_whitespace().collect::<Vec<_>>().join(" "), |c: char| !c.is_alphanumeric() && c != '_');
    let mut result = String::new();
    for piece in text.split_inclusive(is_break) {
        let (word, is_member) = (piece.trim_end_matches(is_break), result.ends_with('.') && !result.ends_with(".."));
        result += words.iter().find(|(name, _)| *name == word && !is_member).map_or(word, |(_, new)| new);
        result += &piece[word.len()..];
    }
    result
}

/// All that a line can reach, apart from its operands.
pub(super) struct Run {
    pub step: u64,
    pub parameters: Vec<Param>,
    pub optimizer: Box<dyn Optimizer>,
    pub loss: Tensor,
    pub total: Tensor,
    /// The widest float that the device has.
    pub wide: DType,
    pub data: Rng,
    seed: u64,
    device: Device,
    variables: BTreeMap<usize, Tensor>,
    held: Vec<Tensor>,
    seen: Vec<Vec<f32>>,
}

impl Run {
    pub fn new(program: &Program, device: Device) -> Run {
        let (seed, zero) = (program.seed, Tensor::scalar(0.0).to(device));
        let mut data = Rng::with_seed(!seed);
        let parameters: Vec<Param> =
            program.parameters.iter().map(|shape| Param::new(noise(&mut data, shape).to(device))).collect();
        // With a small `eps`, Adam would magnify the rounding of a gradient that is nearly zero.
        let optimizer: Box<dyn Optimizer> = match program.adam {
            true => Box::new(AdamW::new(parameters.clone(), 0.02).eps(1.0)),
            false => Box::new(Sgd::new(parameters.clone(), 0.02).momentum(0.5)),
        };
        let wide = if device.has_f64() { DType::F64 } else { DType::F32 };
        let (loss, total, (variables, held, seen)) = (zero.clone(), zero, Default::default());
        Run { step: 0, parameters, optimizer, loss, total, wide, data, seed, device, variables, held, seen }
    }

    /// Within ±1.
    pub fn noise(&mut self, shape: &[usize]) -> Tensor {
        noise(&mut self.data, shape).to(self.device)
    }

    pub fn below(&mut self, end: usize, shape: &[usize]) -> Tensor {
        Tensor::from_data((0..shape.iter().product()).map(|_| self.data.i32(0..end as i32)).collect(), shape)
            .to(self.device)
    }

    /// It is read after the loop.
    pub fn hold(&mut self, tensor: &Tensor) {
        self.held.push(tensor.detach());
    }

    pub fn read(&mut self, tensor: &Tensor) {
        self.seen.push(tensor.to_vec());
    }

    /// Gives what the line defines, for a test to tamper with.
    pub fn execute(&mut self, line: &Line) -> Option<&mut Tensor> {
        let Some(code) = &line.code else {
            self.variables.remove(&line.operands[0].1.id);
            return None;
        };
        // A line's data depends on no other line, so that a fault outlives their removal.
        let id = line.result.as_ref().map_or(0, |result| result.id + 1);
        self.data = Rng::with_seed(self.seed << 20 | self.step << 12 | id as u64);
        let operands: Vec<Tensor> = line.operands.iter().map(|(_, own)| self.variables[&own.id].clone()).collect();
        let result = code(self, &operands)?;
        Some(self.variables.entry(line.result.as_ref()?.id).or_insert(result))
    }
}

fn noise(data: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|_| 2.0 * data.f32() - 1.0).collect(), shape)
}

impl Program {
    /// All that the loop reads, then all that it holds, in a random order.
    pub fn run(&self, device: Device, tamper: fn(&Line, &mut Tensor)) -> Vec<Vec<f32>> {
        let mut run = Run::new(self, device);
        for step in 0..self.steps {
            (run.step, run.loss) = (step, Tensor::scalar(0.0).to(device));
            for line in &self.lines {
                run.execute(line).into_iter().for_each(|result| tamper(line, result));
            }
            run.variables.clear();
        }
        run.held.extend(run.parameters.iter().map(Param::tensor).chain([run.total]));
        Rng::with_seed(self.seed).shuffle(&mut run.held);
        run.seen.into_iter().chain(run.held.iter().map(Tensor::to_vec)).collect()
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters: Vec<String> = self.parameters.iter().map(|shape| format!("run.noise(&{shape:?})")).collect();
        writeln!(f, "run.parameters = [{}].map(Param::new);", parameters.join(", "))?;
        let (name, setting) = if self.adam { ("AdamW", "eps(1.0)") } else { ("Sgd", "momentum(0.5)") };
        writeln!(f, "run.optimizer = {name}::new(run.parameters, 0.02).{setting};")?;
        writeln!(f, "for run.step in 0..{} {{\n    run.loss = Tensor::scalar(0.0);", self.steps)?;
        for Line { result, operands, text, .. } in &self.lines {
            let names: Vec<_> = operands.iter().map(|(name, operand)| (*name, format!("v{}", operand.id))).collect();
            let text = substitute(text, &names);
            match result {
                Some(Variable { id, shape, dtype }) => writeln!(f, "    let v{id} = {text}; // {dtype}{shape:?}")?,
                None => writeln!(f, "    {text};")?,
            }
        }
        write!(f, "}}\n// Read what was held, the parameters and the total, in a random order.")
    }
}
