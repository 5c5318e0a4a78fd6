//! A loop over time that carries a state.

use super::Tensor;
use crate::{
    dtype::DType,
    graph::Value,
    origin::{enter, fail, require},
};

/// The keyword arguments of [`scan`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ScanOptions {
    reverse: bool,
    lengths: Option<Tensor>,
}

impl ScanOptions {
    /// Through all times, from the first.
    pub fn new() -> ScanOptions {
        ScanOptions::default()
    }

    /// Whether it goes from the last time to the first. The outputs stay in the order of the inputs.
    pub fn reverse(self, reverse: bool) -> ScanOptions {
        ScanOptions { reverse, ..self }
    }

    /// The times that each sample has, as `[batch]` integers. The rest are padding: there the step gets zeros, the state
    /// stands still, and the outputs are zeros. The batch follows the time in the inputs, and comes first in the rest.
    pub fn lengths(self, lengths: &Tensor) -> ScanOptions {
        ScanOptions { lengths: Some(lengths.clone()), ..self }
    }
}

/// Takes `state` through the first dimension of the inputs. Gives the last state, and the outputs stacked over time.
///
/// `step` takes the state and each input's slice for one time, and gives the next state and that time's outputs.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0, 2.0, 3.0], [3]);
/// let ([last], [averages]) = scan([Tensor::scalar(0.0)], [&x], ScanOptions::new(), |[average], [x]| {
///     let average = (average + x) / 2;
///     ([average.clone()], [average])
/// });
/// assert_eq!((last.item(), averages.to_vec()), (2.125, vec![0.5, 1.25, 2.125]));
/// ```
#[track_caller]
pub fn scan<const S: usize, const I: usize, const O: usize>(
    mut state: [Tensor; S],
    inputs: [&Tensor; I],
    options: ScanOptions,
    mut step: impl FnMut([Tensor; S], [Tensor; I]) -> ([Tensor; S], [Tensor; O]),
) -> ([Tensor; S], [Tensor; O]) {
    let op = enter("scan");
    let shapes = inputs.map(Tensor::shape);
    let Some(&times) = shapes.first().and_then(|shape| shape.first()).filter(|&&times| times > 0) else {
        fail!("the inputs {shapes:?} have no time steps")
    };
    require!(shapes.iter().all(|shape| shape.first() == Some(&times)), "the inputs {shapes:?} differ in length");
    let mut is_real = None;
    if let Some(lengths) = &options.lengths {
        is_real = Some(real_times(lengths, times));
    }
    let slices = kept(inputs.map(Tensor::clone), None, is_real.as_ref()).map(|input| input.unbind(0));
    drop(op);

    let mut outputs: Vec<[Tensor; O]> = Vec::with_capacity(times);
    for count in 0..times {
        let time = if options.reverse { times - 1 - count } else { count };
        let (next, output) = step(state.clone(), slices.each_ref().map(|slices| slices[time].clone()));
        let _op = enter("scan");
        let earlier = outputs.first().unwrap_or(&output);
        for (kind, now, before) in [("a state", &next[..], &state[..]), ("an output", &output, earlier)] {
            for (now, before) in now.iter().map(Tensor::shape).zip(before.iter().map(Tensor::shape)) {
                require!(now == before, "{kind} of {before:?} became {now:?}, but it must keep its shape");
            }
        }
        state = kept(next, Some(&state), is_real.as_ref().map(|is_real| is_real.select(0, time)).as_ref());
        outputs.push(output);
    }
    let _op = enter("scan");
    if options.reverse {
        outputs.reverse();
    }
    let stacked = |at: usize| Tensor::stack(&outputs.iter().map(|output| &output[at]).collect::<Vec<_>>(), 0);
    (state, kept(std::array::from_fn(stacked), None, is_real.as_ref()))
}

/// Each tensor where its leading positions are real, and elsewhere its fallback or zeros.
#[track_caller]
fn kept<const N: usize>(
    mut all: [Tensor; N],
    fallbacks: Option<&[Tensor; N]>,
    is_real: Option<&Tensor>,
) -> [Tensor; N] {
    let Some(is_real) = is_real else { return all };
    for (at, x) in all.iter_mut().enumerate() {
        let (shape, leading) = (x.shape(), is_real.shape());
        require!(shape.starts_with(leading), "with these lengths, {shape:?} must start with {leading:?}");
        let is_real = is_real.view(&[leading, &vec![1; shape.len() - leading.len()]].concat());
        *x = match fallbacks {
            Some(fallbacks) => is_real.if_else(&*x, &fallbacks[at]),
            None => x.only_where(&is_real),
        };
    }
    all
}

/// `[times, batch]`: whether each time is within its sample's length. A length outside `0..=times` is a bad index.
#[track_caller]
pub(crate) fn real_times(lengths: &Tensor, times: usize) -> Tensor {
    require!(
        lengths.ndim() == 1 && lengths.dtype().is_integer(),
        "the lengths are {}{:?}, not a vector of integers",
        lengths.dtype(),
        lengths.shape()
    );
    if let Some((least, most)) = lengths.value.known_range() {
        require!(least >= 0 && most <= times as i64, "the lengths go from {least} to {most}, past 0 to {times}");
    }
    let lengths = lengths.to_dtype(DType::I64).checked_for(&[times + 1], 0);
    Tensor::new(Value::positions(times, 0, 2, lengths.device())).lt(lengths)
}
