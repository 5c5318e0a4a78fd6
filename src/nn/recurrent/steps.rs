//! One layer in one direction: its weights, and its step from one state to the next.

use crate::{Param, Tensor, Visitor, linear, nn::init};

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Rnn(fn(&Tensor) -> Tensor),
    Gru,
    /// The size that its hidden state is projected to, or zero.
    Lstm(usize),
}

impl Kind {
    fn gates(self) -> usize {
        match self {
            Kind::Rnn(_) => 1,
            Kind::Gru => 3,
            Kind::Lstm(_) => 4,
        }
    }

    /// Of the state's first part, which is also the output. An LSTM's second part has the hidden size.
    pub fn outputs(self, hidden: usize) -> usize {
        if let Kind::Lstm(projected @ 1..) = self { projected } else { hidden }
    }
}

/// Each pair is the input's and then the hidden state's.
#[derive(Debug)]
pub(super) struct Weights {
    kind: Kind,
    matrices: [Param; 2],
    biases: Option<[Param; 2]>,
    projection: Option<Param>,
}

impl Weights {
    #[track_caller]
    pub fn new(kind: Kind, inputs: usize, hidden: usize, bias: bool) -> Weights {
        let (gates, outputs) = (kind.gates() * hidden, kind.outputs(hidden));
        Weights {
            kind,
            matrices: [inputs, outputs].map(|width| init::within(&[gates, width], hidden)),
            biases: bias.then(|| [(); 2].map(|()| init::within(&[gates], hidden))),
            projection: matches!(kind, Kind::Lstm(1..)).then(|| init::within(&[outputs, hidden], hidden)),
        }
    }

    pub fn visit(&self, suffix: &str, visitor: &mut Visitor<'_>) {
        let biases = self.biases.iter().map(|pair| ("bias", pair));
        for (name, [of_input, of_hidden]) in [("weight", &self.matrices)].into_iter().chain(biases) {
            visitor.child(&format!("{name}_ih{suffix}"), of_input);
            visitor.child(&format!("{name}_hh{suffix}"), of_hidden);
        }
        self.projection.iter().for_each(|weight| visitor.child(&format!("weight_hr{suffix}"), weight));
    }

    /// The share of the gates that does not depend on the state, and so is one matmul for all times.
    #[track_caller]
    pub fn of_input(&self, x: &Tensor) -> Tensor {
        let bias = self.biases.as_ref().map(|[own, other]| match self.kind {
            // Its reset gate scales the other.
            Kind::Gru => own.tensor(),
            Kind::Rnn(_) | Kind::Lstm(_) => own.tensor() + other.tensor(),
        });
        linear(x, &self.matrices[0].tensor(), bias.as_ref())
    }

    /// Sharded weights are fetched here, once for any number of steps.
    pub fn recurrence(&self) -> Recurrence {
        let bias = self.biases.as_ref().filter(|_| matches!(self.kind, Kind::Gru)).map(|biases| &biases[1]);
        let present = |weight: &Param| weight.tensor().present();
        let (bias, projection) = (bias.map(present), self.projection.as_ref().map(present));
        Recurrence { kind: self.kind, matrix: present(&self.matrices[1]), bias, projection }
    }
}

/// What each step takes of the weights.
pub(super) struct Recurrence {
    kind: Kind,
    matrix: Tensor,
    bias: Option<Tensor>,
    projection: Option<Tensor>,
}

impl Recurrence {
    /// `x` is from [`Weights::of_input`]. Only an LSTM's state has two parts.
    #[track_caller]
    pub fn step<const N: usize>(&self, x: &Tensor, mut state: [Tensor; N]) -> [Tensor; N] {
        let h = linear(&state[0], &self.matrix, self.bias.as_ref());
        state[0] = match self.kind {
            Kind::Rnn(nonlinearity) => nonlinearity(&(x + h)),
            Kind::Gru => {
                let (x, h) = (x.chunk(3, -1), h.chunk(3, -1));
                let [reset, update] = [0, 1].map(|gate| (&x[gate] + &h[gate]).sigmoid());
                let candidate = (&x[2] + reset * &h[2]).tanh();
                &candidate + update * (&state[0] - &candidate)
            }
            Kind::Lstm(_) => {
                let gates = (x + h).chunk(4, -1);
                state[N - 1] = gates[1].sigmoid() * &state[N - 1] + gates[0].sigmoid() * gates[2].tanh();
                let hidden = gates[3].sigmoid() * state[N - 1].tanh();
                self.projection.iter().fold(hidden, |hidden, weight| linear(&hidden, weight, None))
            }
        };
        state
    }
}
