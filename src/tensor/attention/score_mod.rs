//! A closure on the scores, run on a stand-in and lifted to a formula.

use crate::{
    dtype::DType,
    error::Error,
    graph::{Formula, MOST_STEPS, Unliftable, Value},
    layout,
    origin::{Origin, fail, require},
    tensor::{Tensor, backward::pull_back, modes::Modes},
};
use rustc_hash::FxHashSet;
use std::{fmt, sync::Arc};

/// Where each score is, for [`AttentionOptions::score_mod`](crate::AttentionOptions::score_mod), as `i64` tensors that
/// broadcast to the scores.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScorePositions {
    /// `[batch, 1, 1, 1]`. It counts through all the dimensions before the heads.
    pub batch: Tensor,
    /// `[1, heads, 1, 1]`: the queries' head. The heads are the last dimension before the time.
    pub head: Tensor,
    /// `[1, 1, queries, 1]`, from any `causal_offset` on.
    pub query: Tensor,
    /// `[1, 1, 1, keys]`
    pub key: Tensor,
}

type Closure = dyn Fn(&Tensor, &ScorePositions) -> Tensor + Send + Sync;

#[derive(Clone)]
pub(super) struct ScoreMod(pub Arc<Closure>);

// The closure is only ever called, so a panic leaves no state of ours half changed.
impl std::panic::UnwindSafe for ScoreMod {}
impl std::panic::RefUnwindSafe for ScoreMod {}

impl fmt::Debug for ScoreMod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("closure")
    }
}

impl ScoreMod {
    /// The changed scores, in the same shape and dtype.
    #[track_caller]
    pub fn call(&self, scores: &Tensor, past: Option<usize>) -> Tensor {
        let [batch, head, query, key] =
            [0, 1, 2, 3].map(|dim| Tensor::new(Value::positions(scores.shape()[dim], dim, 4, scores.device())));
        let query = past.into_iter().fold(query, |query, past| query + (past as u64).min(1 << 62) as i64);
        let _shield = Modes::shield();
        let changed = (self.0)(scores, &ScorePositions { batch, head, query, key });
        scores.require_same_device(&changed);
        require!(
            changed.dtype() != DType::Bool,
            "the `score_mod` closure gave bools, not scores. To hide keys, give `visible.if_else(score, f64::NEG_INFINITY)`"
        );
        require!(
            layout::stretches_to(changed.shape(), scores.shape()),
            "the `score_mod` closure gave {:?}, which does not broadcast to the scores' {:?}",
            changed.shape(),
            scores.shape()
        );
        changed.into_dtype(scores.dtype()).broadcast(scores.shape())
    }

    /// Calls it on a stand-in for the scores of these queries. That is a failed value, so nothing can run or read it.
    #[track_caller]
    pub fn probe(&self, q: &Tensor, keys: usize, past: Option<usize>) -> Probe {
        let _modes = Modes { expands: true, ..Modes::current() }.apply();
        let (shape, error) = (
            layout::resized(q.shape(), 3, keys),
            Error::StandIn { op: "`score_mod`", location: Origin::current().location },
        );
        let stand_in = Value::settled(Err(error), shape, q.dtype().computed_in(), q.device());
        let variable = Tensor::untracked(stand_in).leaf(Arc::default());
        Probe { result: self.call(&variable, past), variable }
    }
}

/// A function of the scores, as it was recorded on a stand-in. Its tape gives its derivatives of every order.
#[derive(Clone)]
pub(super) struct Probe {
    variable: Tensor,
    result: Tensor,
}

impl Probe {
    /// Whether a gradient must flow to anything but the scores.
    pub fn is_trained(&self) -> bool {
        let own = self.variable.tape.as_ref().expect("the variable is a leaf").sequence;
        let (mut frontier, mut seen) = (Vec::from_iter(self.result.tape.clone()), FxHashSet::from_iter([own]));
        while let Some(node) = frontier.pop() {
            if seen.insert(node.sequence) {
                if node.sequence < own || node.sink.is_some() {
                    return Modes::current().records_grad;
                }
                frontier
                    .extend(node.edges.lock().iter().flat_map(|edges| edges.iter().map(|edge| edge.parent.clone())));
            }
        }
        false
    }

    /// Its formula and operands. The second result, if `with_slope`, is the derivative.
    #[track_caller]
    pub fn lift(&self, with_slope: bool) -> (&'static Formula, Vec<Value>) {
        let slope = with_slope.then(|| self.derivative());
        let results: Vec<&Value> = [self].into_iter().chain(&slope).map(|probe| &probe.result.value).collect();
        match Formula::lift(&self.variable.value, &results) {
            Ok(lifted) => lifted,
            Err(Unliftable::Through(op)) => fail!(
                "the `score_mod` closure must change each score on its own, but the scores pass through a {}",
                op.name()
            ),
            Err(Unliftable::TooLong) => {
                fail!(
                    "the `score_mod` closure and its derivative take over {MOST_STEPS} ops. Compute more of it beforehand"
                )
            }
        }
    }

    /// The function of real scores, with its derivatives.
    #[track_caller]
    pub fn apply(&self, scores: &Tensor) -> Tensor {
        let ((formula, operands), probe) = (self.lift(false), self.clone());
        let changed = formula.apply(0, &scores.value, &Vec::from_iter(&operands)).expand(scores.shape());
        Tensor::record(changed).wrt(scores, [scores], move |g, [scores]| g * probe.derivative().apply(scores)).done()
    }

    #[track_caller]
    fn derivative(&self) -> Probe {
        let _modes = Modes { records_grad: true, expands: true, ..Modes::current() }.apply();
        let x = &self.variable;
        let ones = Tensor::constant(1, x.shape(), x.dtype(), x.device());
        Probe { variable: x.clone(), result: pull_back(&self.result, &ones, &[x]).remove(0) }
    }
}
