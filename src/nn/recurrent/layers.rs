//! The layers that run over a whole sequence.

use super::{
    stack::{Config, Stack},
    steps::Kind,
};
use crate::{
    Forward, Module, Tensor, Visitor,
    nn::hooks::Hooks,
    nn::rebuild::{settings, succeeding},
    origin::enter,
};

macro_rules! recurrent {
    ($(#[$doc:meta])* $name:ident, $kind:expr) => {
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
                $name::build(Config::new($kind, inputs, hidden))
            }

            #[track_caller]
            fn build(config: Config) -> $name {
                $name { stack: Stack::new(&config), config }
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
    Lstm, Kind::Lstm(0)
}

recurrent! {
    /// Gated recurrent units.
    Gru, Kind::Gru
}

recurrent! {
    /// A plain recurrent layer: `h = tanh(W_ih x + b_ih + W_hh h + b_hh)`.
    Rnn, Kind::Rnn(Tensor::tanh)
}

impl Lstm {
    /// The size to which `weight_hr_l0` and so on project each hidden state, or zero for none. The cell state keeps its size.
    #[must_use]
    #[track_caller]
    pub fn proj_size(self, size: usize) -> Lstm {
        let _op = enter("proj_size");
        succeeding(Lstm::build(Config { kind: Kind::Lstm(size), ..self.config }), &self)
    }

    /// Starts from a hidden state and a cell state, each `[layers · directions, batch, hidden]`, and gives the last ones
    /// after the output.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, state: Option<(&Tensor, &Tensor)>) -> (Tensor, (Tensor, Tensor)) {
        let _op = enter("lstm");
        let (output, last) = self.stack.run(&self.config, input, state.map(Into::into), None);
        (Hooks::of(self.hook_key()).apply(output), last.into())
    }

    /// The same for a padded batch, given its `[batch]` lengths. Each sample gets what it would alone, in both directions,
    /// and its outputs past its length are zeros.
    #[track_caller]
    pub fn forward_padded(
        &self,
        input: &Tensor,
        lengths: &Tensor,
        state: Option<(&Tensor, &Tensor)>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let _op = enter("lstm");
        let (output, last) = self.stack.run(&self.config, input, state.map(Into::into), Some(lengths));
        (Hooks::of(self.hook_key()).apply(output), last.into())
    }
}

impl Rnn {
    /// What takes the place of `tanh`, such as `Tensor::relu`.
    #[must_use]
    #[track_caller]
    pub fn nonlinearity(self, nonlinearity: fn(&Tensor) -> Tensor) -> Rnn {
        let _op = enter("nonlinearity");
        succeeding(Rnn::build(Config { kind: Kind::Rnn(nonlinearity), ..self.config }), &self)
    }
}

macro_rules! with_one_state {
    ($($name:ident $op:literal),+) => {$(
        impl $name {
            /// Starts from a state of `[layers · directions, batch, hidden]`, and gives the last one after the output.
            #[track_caller]
            pub fn forward_with(&self, input: &Tensor, state: Option<&Tensor>) -> (Tensor, Tensor) {
                let _op = enter($op);
                let (output, [last]) = self.stack.run(&self.config, input, state.map(|state| [state]), None);
                (Hooks::of(self.hook_key()).apply(output), last)
            }

            /// The same for a padded batch, as [`Lstm::forward_padded`].
            #[track_caller]
            pub fn forward_padded(&self, input: &Tensor, lengths: &Tensor, state: Option<&Tensor>) -> (Tensor, Tensor) {
                let _op = enter($op);
                let (output, [last]) = self.stack.run(&self.config, input, state.map(|state| [state]), Some(lengths));
                (Hooks::of(self.hook_key()).apply(output), last)
            }
        }
    )+};
}

with_one_state!(Gru "gru", Rnn "rnn");
