//! The recurrent layers.

use super::{Operator, elementwise::activation, many};
use crate::{
    ScanOptions, Tensor, linear,
    onnx::import::call::{Call, bounded, dims},
    origin::require,
    scan,
};

pub(super) const OPS: &[Operator] = &[
    many(
        "RNN",
        "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size layout",
        |c| layer(c, &["Tanh"], plain),
    ),
    many(
        "GRU",
        "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size layout \
         linear_before_reset",
        |c| layer(c, &["Sigmoid", "Tanh"], gated),
    ),
    many(
        "LSTM",
        "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size layout \
         input_forget",
        |c| layer(c, &["Sigmoid", "Tanh", "Tanh"], long_short),
    ),
];

/// What one direction's step has.
struct Cell<'a> {
    c: &'a Call<'a>,
    direction: usize,
    weight: Tensor,
    bias: Option<Tensor>,
    activations: &'a [&'a dyn Fn(&Tensor) -> Tensor],
}

impl Cell<'_> {
    /// The activation of this number, on a gate's clipped input.
    fn gate(&self, activation: usize, x: Tensor) -> Tensor {
        let clip = self.c.floats("clip").map(|_| self.c.float("clip", 0.0));
        self.activations[activation](&clip.into_iter().fold(x, |x, clip| x.clamp(-clip, clip)))
    }
}

/// From the states and the input's projection to the next states, of which the first is the output.
type Step<const S: usize> = fn(&Cell, [Tensor; S], Tensor) -> [Tensor; S];

fn layer<const S: usize>(c: &Call, defaults: &[&str], step: Step<S>) -> Vec<Tensor> {
    let is_batch_first = c.flag("layout");
    let swapped = |x: Tensor| if is_batch_first { x.transpose(0, 1) } else { x };
    let (x, way) = (swapped(c.x(0)), c.text("direction", "forward"));
    let ([times, batch, _], [directions, rows, hidden]) = (dims(&x), dims(&c.x(2)));
    require!(directions == 1 + usize::from(way == "bidirectional"), "{directions} sets of weights do not go {way}");
    // A step takes about as much of the host's memory as this many numbers.
    bounded(&[times, 256]);

    let names: Vec<&str> = c.texts("activations").map_or(defaults.repeat(2), |own| own.iter().map(|s| &**s).collect());
    require!(names.len() >= directions * defaults.len(), "the activations {names:?} are too few");
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| c.floats(name).into_iter().flatten().copied());
    let activations: Vec<_> = names.iter().map(|name| activation(name, &mut alphas, &mut betas)).collect();
    let activations: Vec<&dyn Fn(&Tensor) -> Tensor> = activations.iter().map(|own| own as _).collect();

    let run = |direction: usize| {
        let [input_bias, bias] =
            [0, rows].map(|at| c.optional(3).map(|own| own.select(0, direction).narrow(0, at, rows)));
        let projected = linear(&x, &c.x(1).select(0, direction), input_bias.as_ref());
        let (weight, activations) = (c.x(2).select(0, direction), &activations[direction * defaults.len()..]);
        let cell = Cell { c, direction, weight, bias, activations };
        let first = std::array::from_fn(|state| match c.optional(5 + state) {
            Some(given) => swapped(given).select(0, direction),
            None => c.full(&[batch, hidden], 0, x.dtype()),
        });
        let options = ScanOptions::new().reverse(direction == 1 || way == "reverse");
        scan(first, [&projected], c.optional(4).iter().fold(options, ScanOptions::lengths), |states, [x]| {
            let next = step(&cell, states, x);
            (next.clone(), [next[0].clone()])
        })
    };
    let runs: Vec<([Tensor; S], [Tensor; 1])> = (0..directions).map(run).collect();
    let y = Tensor::stack(&runs.iter().map(|(_, [y])| y).collect::<Vec<_>>(), 1);
    let last = |state: usize| swapped(Tensor::stack(&runs.iter().map(|(own, _)| &own[state]).collect::<Vec<_>>(), 0));
    [if is_batch_first { y.movedim(2, 0) } else { y }].into_iter().chain((0..S).map(last)).collect()
}

fn parts<const N: usize>(x: &Tensor) -> [Tensor; N] {
    let parts = x.unflatten(-1, [N, x.size(-1) / N]);
    std::array::from_fn(|part| parts.select(-2, part))
}

fn plain(cell: &Cell, [h]: [Tensor; 1], x: Tensor) -> [Tensor; 1] {
    [cell.gate(0, x + linear(&h, &cell.weight, cell.bias.as_ref()))]
}

fn gated(cell: &Cell, [h]: [Tensor; 1], x: Tensor) -> [Tensor; 1] {
    let ([update, reset, new], own) = (parts(&x), parts::<3>(&linear(&h, &cell.weight, cell.bias.as_ref())));
    let (update, reset) = (cell.gate(0, update + &own[0]), cell.gate(0, reset + &own[1]));
    let last_third = |x: &Tensor| x.narrow(0, 2 * h.size(1), h.size(1));
    let remembered = match cell.c.flag("linear_before_reset") {
        true => reset * &own[2],
        false => linear(&(reset * &h), &last_third(&cell.weight), cell.bias.as_ref().map(last_third).as_ref()),
    };
    [(1.0 - &update) * cell.gate(1, new + remembered) + update * h]
}

fn long_short(cell: &Cell, [h, memory]: [Tensor; 2], x: Tensor) -> [Tensor; 2] {
    let [input, output, forget, new] = parts(&(x + linear(&h, &cell.weight, cell.bias.as_ref())));
    let peepholes = cell.c.optional(7).map(|all| parts::<3>(&all.select(0, cell.direction)));
    let gate = |x, at: usize, memory: &Tensor| cell.gate(0, peepholes.iter().fold(x, |x, own| x + &own[at] * memory));
    let input = gate(input, 0, &memory);
    let forget = if cell.c.flag("input_forget") { 1.0 - &input } else { gate(forget, 2, &memory) };
    let memory = forget * memory + input * cell.gate(1, new);
    [gate(output, 1, &memory) * cell.activations[2](&memory), memory]
}
