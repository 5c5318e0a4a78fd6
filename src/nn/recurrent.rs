//! LSTM and GRU layers.

use super::{init, rebuild::settings};
use crate::{
    Forward, Mode, Module, Param, Tensor, Visitor, dropout, linear,
    origin::{enter, require},
};

#[derive(Clone, Debug)]
struct Config {
    inputs: usize,
    hidden: usize,
    num_layers: usize,
    bias: bool,
    batch_first: bool,
    dropout: f64,
    bidirectional: bool,
}

impl Config {
    fn new(inputs: usize, hidden: usize) -> Config {
        Config { inputs, hidden, num_layers: 1, bias: true, batch_first: false, dropout: 0.0, bidirectional: false }
    }

    fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }
}

/// One layer in one direction. Each pair is the input's and then the hidden state's.
#[derive(Debug)]
struct Cell {
    suffix: String,
    weights: [Param; 2],
    biases: Option<[Param; 2]>,
}

/// The next state from the input's and the hidden state's share of the gates, and from the last state.
type Step<const N: usize> = fn(&Tensor, &Tensor, &[Tensor; N]) -> [Tensor; N];

#[derive(Debug)]
struct Stack {
    cells: Vec<Cell>,
    mode: Mode,
}

impl Stack {
    #[track_caller]
    fn new(config: &Config, gates: usize) -> Stack {
        let &Config { inputs, hidden, num_layers, bias, dropout, .. } = config;
        require!(hidden > 0 && num_layers > 0, "the hidden size and the number of layers must be at least one");
        require!((0.0..=1.0).contains(&dropout), "the probability {dropout} is not between 0 and 1");
        let mut cells = Vec::new();
        for layer in 0..num_layers {
            let inputs = if layer == 0 { inputs } else { hidden * config.directions() };
            for direction in &["", "_reverse"][..config.directions()] {
                cells.push(Cell {
                    suffix: format!("l{layer}{direction}"),
                    weights: [inputs, hidden].map(|width| init::within(&[gates * hidden, width], hidden)),
                    biases: bias.then(|| [(); 2].map(|()| init::within(&[gates * hidden], hidden))),
                });
            }
        }
        Stack { cells, mode: Mode::new() }
    }

    /// The outputs and the last state. The first part of a state is the hidden one.
    #[track_caller]
    fn run<const N: usize>(
        &self,
        config: &Config,
        input: &Tensor,
        initial: Option<[&Tensor; N]>,
        step: Step<N>,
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
        require!(x.size(0) > 0, "the input {:?} has no time steps", input.shape());
        let whole = [self.cells.len(), x.size(1), config.hidden];
        let state_shape = if is_batched { whole.to_vec() } else { vec![whole[0], whole[2]] };
        for part in initial.into_iter().flatten() {
            require!(part.shape() == state_shape, "the state is {:?}, but it must be {state_shape:?}", part.shape());
        }
        let zeros = Tensor::zeros(&whole[1..]).to(x.device()).to_dtype(x.dtype());

        let mut last_states: Vec<[Tensor; N]> = Vec::new();
        for (layer, cells) in self.cells.chunks(config.directions()).enumerate() {
            if layer > 0 {
                x = dropout(&x, config.dropout, self.mode.is_training());
            }
            let mut outputs = Vec::new();
            for (direction, cell) in cells.iter().enumerate() {
                let given = initial.map(|parts| parts.map(|part| part.reshape(whole).select(0, last_states.len())));
                let mut state = given.unwrap_or_else(|| [(); N].map(|()| zeros.clone()));
                outputs.push(cell.run(&x, &mut state, direction == 1, step));
                last_states.push(state);
            }
            x = Tensor::cat(&outputs, 2);
        }
        let last = std::array::from_fn(|part| {
            Tensor::stack(&last_states.iter().map(|state| &state[part]).collect::<Vec<_>>(), 0).reshape(&state_shape)
        });
        match is_batched {
            true if config.batch_first => (x.transpose(0, 1), last),
            true => (x, last),
            false => (x.squeeze(1), last),
        }
    }
}

impl Cell {
    /// Takes `state` through `[time, batch, features]`, and gives its hidden part at each time.
    #[track_caller]
    fn run<const N: usize>(&self, x: &Tensor, state: &mut [Tensor; N], reverse: bool, step: Step<N>) -> Tensor {
        let [input_weight, hidden_weight] = self.weights.each_ref().map(Param::tensor);
        let [input_bias, hidden_bias] = [0, 1].map(|at| self.biases.as_ref().map(|biases| biases[at].tensor()));
        // The input's share of the gates does not depend on the state, so it is one matmul for all times.
        let mut outputs = linear(x, &input_weight, input_bias.as_ref()).unbind(0);
        for count in 0..outputs.len() {
            let time = if reverse { outputs.len() - 1 - count } else { count };
            *state = step(&outputs[time], &linear(&state[0], &hidden_weight, hidden_bias.as_ref()), state);
            outputs[time] = state[0].clone();
        }
        Tensor::stack(&outputs, 0)
    }
}

impl Module for Stack {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for Cell { suffix, weights, biases } in &self.cells {
            for (kind, pair) in [("weight", weights)].into_iter().chain(biases.iter().map(|pair| ("bias", pair))) {
                visitor.child(&format!("{kind}_ih_{suffix}"), &pair[0]);
                visitor.child(&format!("{kind}_hh_{suffix}"), &pair[1]);
            }
        }
        visitor.child("mode", &self.mode);
    }
}

macro_rules! recurrent {
    ($(#[$doc:meta])* $name:ident, gates: $gates:literal) => {
        $(#[$doc])*
        ///
        /// The input is `[time, batch, inputs]` or `[time, inputs]`. `forward` starts from a state of zeros, and gives the
        /// last layer's output at each time, with the directions side by side. The parameters are PyTorch's:
        /// `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0`, `bias_hh_l0`, `weight_ih_l0_reverse` and so on.
        #[derive(Debug)]
        pub struct $name {
            stack: Stack,
            config: Config,
        }

        impl $name {
            /// One layer in one direction, with biases. All parameters start uniform within ±1/√hidden.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> $name {
                let _op = enter(concat!(stringify!($name), "::new"));
                $name::build(Config::new(inputs, hidden))
            }

            #[track_caller]
            fn build(config: Config) -> $name {
                $name { stack: Stack::new(&config, $gates), config }
            }
        }

        settings! {
            $name:
            /// How many layers are stacked.
            num_layers(usize);
            /// With biases or without.
            bias(bool);
            /// Whether the input and the output are `[batch, time, features]`. The state's shape stays.
            batch_first(bool);
            /// The probability of dropout on the output of each layer but the last.
            dropout(f64);
            /// Whether each layer also runs from the last time to the first.
            bidirectional(bool);
        }

        impl Module for $name {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.stack.visit(visitor);
            }
        }

        impl Forward for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                self.forward_with(x, None).0
            }
        }
    };
}

recurrent! {
    /// Long short-term memory.
    Lstm, gates: 4
}

recurrent! {
    /// Gated recurrent units.
    Gru, gates: 3
}

impl Lstm {
    /// Starts from a hidden state and a cell state, each `[layers · directions, batch, hidden]`, and gives the last ones
    /// after the output.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, state: Option<(&Tensor, &Tensor)>) -> (Tensor, (Tensor, Tensor)) {
        let _op = enter("lstm");
        let (output, last) = self.stack.run(&self.config, input, state.map(Into::into), |x, h, [_, cell]| {
            let gates = (x + h).chunk(4, 1);
            let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
            [gates[3].sigmoid() * cell.tanh(), cell]
        });
        (output, last.into())
    }
}

impl Gru {
    /// Starts from a state of `[layers · directions, batch, hidden]`, and gives the last one after the output.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, state: Option<&Tensor>) -> (Tensor, Tensor) {
        let _op = enter("gru");
        let (output, [last]) = self.stack.run(&self.config, input, state.map(|state| [state]), |x, h, [hidden]| {
            let (x, h) = (x.chunk(3, 1), h.chunk(3, 1));
            let [reset, update] = [0, 1].map(|gate| (&x[gate] + &h[gate]).sigmoid());
            let candidate = (&x[2] + reset * &h[2]).tanh();
            [&candidate + update * (hidden - &candidate)]
        });
        (output, last)
    }
}
