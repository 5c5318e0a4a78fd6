//! A loop over time that carries a state.

mod traced;

use super::{Tensor, anomaly, modes::Modes};
use crate::{
    dtype::DType,
    graph::Value,
    origin::{enter, fail, require},
    runtime,
};
use std::sync::Arc;
use traced::{Carried, Start, Traced};

/// Fewer steps are recorded as quickly one by one.
const FEWEST_TIMES: usize = 4;

/// The keyword arguments of [`scan`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ScanOptions {
    reverse: bool,
    lengths: Option<Tensor>,
    real: Option<Tensor>,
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

    /// For padding anywhere: `[times, batch]`, and false there.
    pub(crate) fn real(self, real: Option<Tensor>) -> ScanOptions {
        ScanOptions { real, ..self }
    }
}

/// Takes `state` through the first dimension of the inputs. Gives the last state, and the outputs stacked over time.
///
/// `step` takes the state and each input's slice for one time, and gives the next state and that time's outputs. It is
/// recorded once for all times, so it must do the same whenever it is called. One that draws random numbers, uses an index
/// tensor, reads a value or sets a buffer is called for each time.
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
    state: [Tensor; S],
    inputs: [&Tensor; I],
    options: ScanOptions,
    step: impl Fn([Tensor; S], [Tensor; I]) -> ([Tensor; S], [Tensor; O]),
) -> ([Tensor; S], [Tensor; O]) {
    let op = enter("scan");
    let shapes = inputs.map(Tensor::shape);
    let Some(&times) = shapes.first().and_then(|shape| shape.first()).filter(|&&times| times > 0) else {
        fail!("the inputs {shapes:?} have no time steps")
    };
    require!(shapes.iter().all(|shape| shape.first() == Some(&times)), "the inputs {shapes:?} differ in length");
    let mut is_real = options.real.clone();
    if let Some(lengths) = &options.lengths {
        is_real = Some(real_times(lengths, times));
    }
    let mut timed = kept(inputs.map(Tensor::clone).into(), None, is_real.as_ref());
    timed.extend(is_real.clone());
    drop(op);

    let call = |given: &Carried| {
        let (next, outputs) = step(array(&given.states), array(&given.timed));
        Carried { states: next.into(), timed: outputs.into() }
    };
    let step = Step { call: &call, is_masked: is_real.is_some(), is_reversed: options.reverse };
    let Carried { states, timed } = step.run(Carried { states: state.into(), timed });
    let _op = enter("scan");
    (array(&states), array(&kept(timed, None, is_real.as_ref())))
}

fn array<const N: usize>(tensors: &[Tensor]) -> [Tensor; N] {
    std::array::from_fn(|at| tensors[at].clone())
}

#[track_caller]
fn require_same_shapes(kind: &str, now: &[Tensor], before: &[Tensor]) {
    for (now, before) in now.iter().map(Tensor::shape).zip(before.iter().map(Tensor::shape)) {
        require!(now == before, "{kind} of {before:?} became {now:?}, but it must keep its shape");
    }
}

struct Step<'a> {
    call: &'a dyn Fn(&Carried) -> Carried,
    /// Its last input says which samples are not padding.
    is_masked: bool,
    is_reversed: bool,
}

impl Step<'_> {
    #[track_caller]
    fn once(&self, given: &Carried) -> Carried {
        let (Carried { states, timed }, _op) = ((self.call)(given), enter("scan"));
        require_same_shapes("a state", &states, &given.states);
        Carried { states: kept(states, Some(&given.states), given.timed.last().filter(|_| self.is_masked)), timed }
    }

    /// Calls it for one time after another, until one call can stand for all the rest.
    #[track_caller]
    fn run(&self, Carried { mut states, timed }: Carried) -> Carried {
        let (is_reversed, times, mut parts) = (self.is_reversed, timed[0].size(0), Vec::<Vec<Tensor>>::new());
        for count in 0..times {
            let (op, left) = (enter("scan"), times - count);
            let time = if is_reversed { left - 1 } else { count };
            let given = Carried { states, timed: timed.iter().map(|input| input.select(0, time)).collect() };
            drop(op);
            // The first step may change a state's dtype.
            let is_long = left >= FEWEST_TIMES || Modes::current().exports;
            let traces = count < 2 && is_long && given.all().all(|x| x.numel() > 0);
            let next = match if traces { self.trace(&given) } else { Err(self.once(&given)) } {
                Ok(traced) => {
                    let _op = enter("scan");
                    let rest = timed.iter().map(|input| input.narrow(0, if is_reversed { 0 } else { count }, left));
                    let last = traced.run(&Carried { states: given.states, timed: rest.collect() });
                    states = last.states;
                    parts.push(last.timed);
                    break;
                }
                Err(next) => next,
            };
            let _op = enter("scan");
            let firsts = parts.first().into_iter().flatten().map(|part| part.select(0, 0));
            require_same_shapes("an output", &next.timed, &firsts.collect::<Vec<_>>());
            states = next.states;
            parts.push(next.timed.iter().map(|output| output.unsqueeze(0)).collect());
        }
        let _op = enter("scan");
        if is_reversed {
            parts.reverse();
        }
        let joined = |at: usize| Tensor::cat(&parts.iter().map(|part| &part[at]).collect::<Vec<_>>(), 0);
        Carried { states, timed: (0..parts[0].len()).map(joined).collect() }
    }

    /// Calls it once. Gives it as one for all times, or else its results.
    #[track_caller]
    fn trace(&self, given: &Carried) -> Result<Arc<Traced>, Carried> {
        let (start, effects) = (Start::now(), runtime::effects());
        let variables = |all: &[Tensor], are_states| all.iter().map(|x| x.variable(are_states)).collect();
        // A state that is not tracked yet may be so after a step.
        let variables = Carried { states: variables(&given.states, true), timed: variables(&given.timed, false) };
        let mut results = self.once(&variables);

        let _op = enter("scan");
        let kinds = |states: &[Tensor]| states.iter().map(Tensor::dtype).collect::<Vec<_>>();
        let is_on_one_device = results.all().chain(given.all()).all(|x| x.device() == given.timed[0].device());
        let repeats =
            runtime::effects() == effects && kinds(&results.states) == kinds(&given.states) && is_on_one_device;
        let traced = (repeats && !anomaly::is_on())
            .then(|| Traced::new(variables, results.clone(), start, self.is_reversed, &[]));
        if let Some(traced) =
            traced.flatten().filter(|traced| !Modes::current().records_grad || traced.has_derivative())
        {
            runtime::forget_since(start.value);
            return Ok(Arc::new(traced));
        }
        for result in results.states.iter_mut().chain(&mut results.timed) {
            result.tape.take_if(|node| !node.leads_beyond(start.tape));
        }
        Err(results)
    }
}

/// Each tensor where its leading positions are real, and elsewhere its fallback or zeros.
#[track_caller]
fn kept(mut all: Vec<Tensor>, fallbacks: Option<&[Tensor]>, is_real: Option<&Tensor>) -> Vec<Tensor> {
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
