//! Layers of one kind, each in one or both directions, run over a sequence.

use super::steps::{Kind, Weights};
use crate::{
    Mode, Module, ScanOptions, Tensor, Visitor, dropout,
    origin::{require, require_fraction},
    scan,
    tensor::real_times,
};

#[derive(Clone, Debug)]
pub(super) struct Config {
    pub kind: Kind,
    pub inputs: usize,
    pub hidden: usize,
    pub num_layers: usize,
    pub bias: bool,
    pub batch_first: bool,
    pub dropout: f64,
    pub bidirectional: bool,
}

impl Config {
    pub fn new(kind: Kind, inputs: usize, hidden: usize) -> Config {
        let (num_layers, dropout) = (1, 0.0);
        Config { kind, inputs, hidden, num_layers, bias: true, batch_first: false, dropout, bidirectional: false }
    }

    fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }

    /// Of the parts of a state.
    fn widths(&self) -> [usize; 2] {
        [self.kind.outputs(self.hidden), self.hidden]
    }
}

#[derive(Debug)]
pub(super) struct Stack {
    /// By layer, and then by direction.
    weights: Vec<Weights>,
    directions: usize,
    mode: Mode,
}

impl Stack {
    #[track_caller]
    pub fn new(config: &Config) -> Stack {
        let (&Config { kind, inputs, hidden, num_layers, bias, dropout, .. }, directions) =
            (config, config.directions());
        require!(hidden > 0 && num_layers > 0, "the hidden size and the number of layers must be at least one");
        require_fraction("probability", dropout);
        let inputs = |at: usize| if at < directions { inputs } else { kind.outputs(hidden) * directions };
        let weights = (0..num_layers * directions).map(|at| Weights::new(kind, inputs(at), hidden, bias)).collect();
        Stack { weights, directions, mode: Mode::new() }
    }

    /// The outputs and the last state.
    #[track_caller]
    pub fn run<const N: usize>(
        &self,
        config: &Config,
        input: &Tensor,
        initial: Option<[&Tensor; N]>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, [Tensor; N]) {
        let (is_batched, inputs) = (input.ndim() == 3, config.inputs);
        require!(
            (2..=3).contains(&input.ndim()) && input.size(-1) == inputs,
            "the input is {:?}, not [{}, {inputs}] or [time, {inputs}]",
            input.shape(),
            if config.batch_first { "batch, time" } else { "time, batch" }
        );
        let mut x = match is_batched {
            true if config.batch_first => input.transpose(0, 1),
            true => input.clone(),
            false => input.unsqueeze(1),
        };
        let (times, batch, count) = (x.size(0), x.size(1), self.weights.len());
        require!(times > 0, "the input {:?} has no time steps", input.shape());
        let shapes =
            config.widths().map(|width| if is_batched { vec![count, batch, width] } else { vec![count, width] });
        for (part, shape) in initial.into_iter().flatten().zip(&shapes) {
            require!(part.shape() == shape, "the state is {:?}, but it must be {shape:?}", part.shape());
        }
        if let Some(lengths) = lengths {
            require!(lengths.shape() == [batch], "the lengths are {:?}, but they must be [{batch}]", lengths.shape());
            // A NaN in the padding would reach the input weights' gradient.
            x = real_times(lengths, times).unsqueeze(2).if_else(&x, Tensor::zeros_like(&x));
        }
        let zeros = config.widths().map(|width| Tensor::zeros([batch, width]).to(x.device()).to_dtype(x.dtype()));

        let mut last_states: Vec<[Tensor; N]> = Vec::new();
        for (layer, directions) in self.weights.chunks(self.directions).enumerate() {
            if layer > 0 {
                x = dropout(&x, config.dropout, self.mode.is_training());
            }
            let mut outputs = Vec::new();
            for (direction, weights) in directions.iter().enumerate() {
                let first = std::array::from_fn(|part| match initial {
                    Some(parts) => parts[part].select(0, last_states.len()).reshape(zeros[part].shape()),
                    None => zeros[part].clone(),
                });
                let options =
                    lengths.into_iter().fold(ScanOptions::new().reverse(direction == 1), ScanOptions::lengths);
                let (gates, recurrence) = (weights.of_input(&x), weights.recurrence());
                let (last, [output]) = scan(first, [&gates], options, |state, [x]| {
                    let next = recurrence.step(&x, state);
                    let output = next[0].clone();
                    (next, [output])
                });
                outputs.push(output);
                last_states.push(last);
            }
            x = Tensor::cat(&outputs, 2);
        }
        let last = std::array::from_fn(|part| {
            Tensor::stack(&last_states.iter().map(|state| &state[part]).collect::<Vec<_>>(), 0).reshape(&shapes[part])
        });
        match is_batched {
            true if config.batch_first => (x.transpose(0, 1), last),
            true => (x, last),
            false => (x.squeeze(1), last),
        }
    }
}

impl Module for Stack {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (at, weights) in self.weights.iter().enumerate() {
            weights.visit(&format!("_l{}{}", at / self.directions, ["", "_reverse"][at % self.directions]), visitor);
        }
        visitor.child("mode", &self.mode);
    }
}
