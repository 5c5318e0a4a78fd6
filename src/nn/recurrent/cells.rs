//! The layers that take one step, for a loop of your own.

use super::steps::{Kind, Weights};
use crate::{
    Forward, Module, Tensor, Visitor,
    nn::hooks::Hooks,
    nn::rebuild::{settings, succeeding},
    origin::{enter, require},
};

#[derive(Clone, Debug)]
struct Config {
    kind: Kind,
    inputs: usize,
    hidden: usize,
    bias: bool,
}

#[track_caller]
fn step<const N: usize>(config: &Config, weights: &Weights, x: &Tensor, state: Option<[&Tensor; N]>) -> [Tensor; N] {
    let (inputs, shape) = (config.inputs, x.shape());
    require!(
        matches!(shape, [last] | [_, last] if *last == inputs),
        "the input is {shape:?}, not [batch, {inputs}] or [{inputs}]"
    );
    let shape = [&shape[..shape.len() - 1], &[config.hidden]].concat();
    for part in state.into_iter().flatten() {
        require!(part.shape() == shape, "the state is {:?}, but it must be {shape:?}", part.shape());
    }
    let zeros = || [(); N].map(|()| Tensor::zeros(&shape).to(x.device()).to_dtype(x.dtype()));
    weights.recurrence().step(&weights.of_input(x), state.map_or_else(zeros, |parts| parts.map(Tensor::clone)))
}

macro_rules! cell {
    ($(#[$doc:meta])* $name:ident, $kind:expr) => {
        $(#[$doc])*
        ///
        /// The input is `[batch, inputs]` or `[inputs]`. `forward` starts from a state of zeros, and gives the hidden state.
        /// The parameters are PyTorch's: `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`.
        #[derive(Debug)]
        pub struct $name {
            weights: Weights,
            config: Config,
        }

        impl $name {
            /// With biases. All parameters start uniform within ±1/√hidden.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> $name {
                let _op = enter(concat!(stringify!($name), "::new"));
                require!(hidden > 0, "the hidden size must be at least one");
                $name::build(Config { kind: $kind, inputs, hidden, bias: true })
            }

            #[track_caller]
            fn build(config: Config) -> $name {
                $name { weights: Weights::new(config.kind, config.inputs, config.hidden, config.bias), config }
            }
        }

        settings! {
            $name:
            /// With biases or without.
            bias(bool);
        }

        impl Module for $name {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.weights.visit("", visitor);
            }
        }
    };
}

cell! {
    /// One step of an [`Lstm`](crate::Lstm).
    LstmCell, Kind::Lstm(0)
}

cell! {
    /// One step of a [`Gru`](crate::Gru).
    GruCell, Kind::Gru
}

cell! {
    /// One step of an [`Rnn`](crate::Rnn).
    RnnCell, Kind::Rnn(Tensor::tanh)
}

impl LstmCell {
    /// The next hidden state and cell state, from the last ones or from zeros.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, state: Option<(&Tensor, &Tensor)>) -> (Tensor, Tensor) {
        let _op = enter("lstm_cell");
        let [hidden, cell] = step(&self.config, &self.weights, input, state.map(<[&Tensor; 2]>::from));
        (Hooks::of(self.hook_key()).apply(hidden), cell)
    }
}

impl Forward for LstmCell {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, None).0
    }
}

impl RnnCell {
    /// What takes the place of `tanh`, such as `Tensor::relu`.
    #[must_use]
    #[track_caller]
    pub fn nonlinearity(self, nonlinearity: fn(&Tensor) -> Tensor) -> RnnCell {
        let _op = enter("nonlinearity");
        succeeding(RnnCell::build(Config { kind: Kind::Rnn(nonlinearity), ..self.config }), &self)
    }
}

macro_rules! with_one_state {
    ($($name:ident $op:literal),+) => {$(
        impl $name {
            /// The next state, from the last one or from zeros.
            #[track_caller]
            pub fn forward_with(&self, input: &Tensor, state: Option<&Tensor>) -> Tensor {
                let _op = enter($op);
                let [next] = step(&self.config, &self.weights, input, state.map(|state| [state]));
                Hooks::of(self.hook_key()).apply(next)
            }
        }

        impl Forward for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                self.forward_with(x, None)
            }
        }
    )+};
}

with_one_state!(GruCell "gru_cell", RnnCell "rnn_cell");
