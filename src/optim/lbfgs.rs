//! Limited-memory BFGS (Nocedal and Wright, 2006, chapters 3 and 7).

use super::checks::non_negative;
use crate::{
    DType, Param, Tensor, autocast,
    error::OrPanic,
    origin::{enter, require},
    runtime,
};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// Wolfe's conditions: the share of the first slope that the loss must fall by, and that the slope must flatten to.
const DECREASE: f64 = 1e-4;
const CURVATURE: f64 = 0.9;
const MOST_PROBES: usize = 25;

/// A quasi-Newton method for smooth losses over all the data, such as a physics-informed network's.
///
/// It evaluates the loss many times in a step and reads each, so it takes a closure and is no [`Optimizer`](super::Optimizer).
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Param::new(Tensor::zeros([3]));
/// let mut optimizer = Lbfgs::new(x.parameters(), 1.0).strong_wolfe(true);
/// optimizer.step(|| (x.tensor() - 2.0).square().sum());
/// assert_eq!(x.tensor().round().to_vec(), [2.0; 3]);
/// ```
pub struct Lbfgs {
    parameters: Vec<Param>,
    lr: f64,
    max_iter: usize,
    history_size: usize,
    tolerances: [f64; 2],
    strong_wolfe: bool,
    /// Each change of the parameters, that of the gradient, and their product. The oldest is first.
    history: VecDeque<(Tensor, Tensor, f64)>,
    /// The last change, and the gradient before it.
    last: Option<[Tensor; 2]>,
}

/// The loss at some distance along a direction.
#[derive(Clone)]
struct Point {
    distance: f64,
    loss: f64,
    slope: f64,
    gradient: Tensor,
}

fn dot(a: &Tensor, b: &Tensor) -> Tensor {
    (a * b).sum()
}

impl Lbfgs {
    /// With up to 20 iterations in a step, a history of 100, and no line search.
    #[track_caller]
    pub fn new(mut parameters: Vec<Param>, lr: f64) -> Lbfgs {
        let (lr, mut seen) = (non_negative("lr", lr), FxHashSet::default());
        parameters.retain(|parameter| seen.insert(parameter.identity()));
        Lbfgs {
            parameters,
            lr,
            max_iter: 20,
            history_size: 100,
            tolerances: [1e-7, 1e-9],
            strong_wolfe: false,
            history: VecDeque::new(),
            last: None,
        }
    }

    /// The most iterations in one step.
    #[must_use]
    pub fn max_iter(self, max_iter: usize) -> Lbfgs {
        Lbfgs { max_iter, ..self }
    }

    /// How many changes it remembers. Each takes twice the parameters' memory.
    #[must_use]
    pub fn history_size(self, history_size: usize) -> Lbfgs {
        Lbfgs { history_size, ..self }
    }

    /// A step ends once no element of the gradient passes `grad`, or the loss or the parameters change by under `change`.
    #[must_use]
    pub fn tolerances(self, grad: f64, change: f64) -> Lbfgs {
        Lbfgs { tolerances: [grad, change], ..self }
    }

    /// Whether each iteration searches its line for a point that meets the strong Wolfe conditions.
    #[must_use]
    pub fn strong_wolfe(self, strong_wolfe: bool) -> Lbfgs {
        Lbfgs { strong_wolfe, ..self }
    }

    /// Minimises what `loss` gives, whose gradient it takes itself. Gives the loss from before the step.
    #[track_caller]
    pub fn step(&mut self, mut loss: impl FnMut() -> Tensor) -> f64 {
        let [least_gradient, least_change] = self.tolerances;
        let (first, mut gradient) = self.evaluate(&mut loss);
        let mut now = first;
        for iteration in 1..=self.max_iter {
            let is_first = self.last.is_none();
            // False for a NaN too.
            let is_steep = gradient.abs().max().item() > least_gradient;
            if !is_steep {
                break;
            }
            let (direction, origin) = (self.direction(&gradient), self.flat(|parameter| parameter.tensor().detach()));
            let start = Point {
                distance: 0.0,
                loss: now,
                slope: dot(&gradient, &direction).item(),
                gradient: gradient.clone(),
            };
            if start.slope > -least_change {
                self.last = Some([Tensor::zeros_like(&gradient), gradient]);
                break;
            }
            let mut distance = if is_first { gradient.abs().sum().item().recip().min(1.0) * self.lr } else { self.lr };
            let mut probe = |distance: f64| {
                self.place(&(&origin + &direction * distance));
                let (loss, gradient) = self.evaluate(&mut loss);
                Point { distance, loss, slope: dot(&gradient, &direction).item(), gradient }
            };
            let end = match self.strong_wolfe {
                true => Some(search(&start, distance, &mut probe)),
                false => (iteration < self.max_iter).then(|| probe(distance)),
            };
            distance = end.as_ref().map_or(distance, |end| end.distance);
            let change = direction * distance;
            self.place(&(origin + &change));
            self.last = Some([change.clone(), gradient]);
            let Some(end) = end.filter(|end| (end.loss - now).abs() >= least_change) else { break };
            if change.abs().max().item() <= least_change {
                break;
            }
            (now, gradient) = (end.loss, end.gradient);
        }
        first
    }

    #[track_caller]
    fn evaluate(&self, loss: &mut impl FnMut() -> Tensor) -> (f64, Tensor) {
        self.parameters.iter().for_each(|parameter| parameter.set_grad(None));
        let (loss, _op) = (loss(), enter("Lbfgs::step"));
        require!(!self.parameters.is_empty(), "there are no parameters");
        loss.backward();
        let gradient =
            self.flat(|parameter| parameter.grad().unwrap_or_else(|| Tensor::zeros_like(&parameter.tensor())));
        runtime::step_with(&[loss.value.clone(), gradient.value.clone()]).or_panic();
        (loss.item(), gradient)
    }

    fn flat(&self, of: impl Fn(&Param) -> Tensor) -> Tensor {
        Tensor::cat(&Vec::from_iter(self.parameters.iter().map(|parameter| of(parameter).widened().flatten(0, -1))), 0)
    }

    fn place(&self, all: &Tensor) {
        let parts =
            all.split_with_sizes(Vec::from_iter(self.parameters.iter().map(|parameter| parameter.tensor().numel())), 0);
        for (parameter, part) in self.parameters.iter().zip(parts) {
            let old = parameter.tensor();
            parameter.set(part.reshape(old.shape()).to_dtype(old.dtype()));
        }
        runtime::step().or_panic();
    }

    /// Minus the gradient, times the estimate of the Hessian's inverse.
    fn direction(&mut self, gradient: &Tensor) -> Tensor {
        if let Some([change, earlier]) = self.last.take() {
            let turn = gradient - earlier;
            let product = dot(&turn, &change).item();
            self.history.extend((product > 1e-10).then_some((change, turn, product)));
            self.history.drain(..self.history.len().saturating_sub(self.history_size));
        }
        let Some((_, turn, product)) = self.history.back() else { return -gradient };
        // Each term is started alone, so that two small plans serve any length of history.
        let started = |x: Tensor| {
            crate::realize(&[&x]);
            x
        };
        autocast(DType::F32, || {
            let (mut direction, mut shares) = (-gradient, Vec::new());
            for (change, turn, product) in self.history.iter().rev() {
                let share = dot(change, &direction) / *product;
                direction = started(direction - turn * &share);
                shares.push(share);
            }
            direction *= *product / dot(turn, turn);
            for ((change, turn, product), share) in self.history.iter().zip(shares.iter().rev()) {
                direction = started(change * (share - dot(turn, &direction) / *product) + direction);
            }
            direction
        })
    }
}

/// Goes further until a good point is bracketed, and then narrows the bracket. Gives the best that it has seen.
fn search(start: &Point, mut distance: f64, probe: &mut impl FnMut(f64) -> Point) -> Point {
    let (mut best, mut other) = (start.clone(), None::<Point>);
    for _ in 0..MOST_PROBES {
        let point = probe(distance);
        let is_better = point.loss <= start.loss + DECREASE * distance * start.slope && point.loss < best.loss;
        if is_better && point.slope.abs() <= -CURVATURE * start.slope {
            return point;
        }
        let earlier = best.clone();
        if !is_better {
            other = Some(point);
        } else {
            let towards_other = other.as_ref().map_or(1.0, |other| other.distance - point.distance);
            other = if point.slope * towards_other >= 0.0 { Some(earlier.clone()) } else { other };
            best = point;
        }
        distance = match &other {
            Some(other) => between(&best, other, [0.1, 0.9]),
            None => between(&earlier, &best, [1.1, 10.0]),
        };
    }
    best
}

/// Where the cubic through two points is least, within these shares of the way from the first to the second.
fn between(a: &Point, b: &Point, [least, most]: [f64; 2]) -> f64 {
    let span = b.distance - a.distance;
    let mean = a.slope + b.slope - 3.0 * (b.loss - a.loss) / span;
    let root = (mean * mean - a.slope * b.slope).sqrt() * span.signum();
    let share = 1.0 - (b.slope + root - mean) / (b.slope - a.slope + 2.0 * root);
    a.distance + span * if share.is_finite() { share.clamp(least, most) } else { (least + most) / 2.0 }
}
