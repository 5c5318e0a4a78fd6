//! Attention's gradients, which redo the weights from the stats. One kernel keeps queries and another keeps keys, so each
//! sum has one writer, and the result has the same bits on every run.

use super::{
    fragment::{Fragment, float, fma, on_floats},
    region::Scorer,
    stats::{STATS, Stat, Stats, WalkedStats},
    walk::{Step, Walk},
};
use crate::{
    compiler::schedule::{
        arithmetic::select,
        call::Tensor,
        code::{Code, Writer},
    },
    dtype::DType::F32,
    ir::{
        flash::Term,
        loops::{Expr, Unroll},
        op::MapOp::*,
    },
};
use std::f32::consts::LOG2_E;

const TERMS: [Term; 4] = [Term::Score, Term::PlainScore, Term::Slope, Term::PlainSlope];

/// One of a query's stats, by the row and the column of one of its scores.
type StatOf<'a> = &'a dyn Fn(Stat, &Expr, &Expr) -> Expr;

pub(super) fn of_queries(code: &mut Code, walk: &Walk<'_>, output: Tensor<'_>) {
    let (stats, total) = (stats(code, walk), walk.sum(code, 0));
    let query = |row: &Expr| walk.first_query(&walk.head) + walk.kept_position(row);
    let own = STATS.map(|stat| walk.spread().vector(code, |_, row| stats.get(stat, &query(row))));
    let stat = |stat: Stat, row: &Expr, _: &Expr| own[stat as usize](row);
    let mut scorer = walk.scorer(code, &walk.head, &TERMS);
    walk.run(code, &walk.head, None, |code, step| {
        let slopes = weights(code, walk, &mut scorer, step, &stat);
        walk.multiplier.wait(code, 0, &step.products[1..]);
        product_gradients(code, walk, step, slopes, &stat);
        walk.multiplier.accumulate(code, total, step.products[1], step.walked[0], &Expr::Int(0));
        walk.multiplier.wait(code, 0, &[total]);
    });
    walk.multiplier.settle(code, total);
    apply_constant_slope(code, walk, total);
    walk.store(code, total, output, 0);
}

/// And of the values. A workgroup goes through all the heads of its group.
pub(super) fn of_keys(code: &mut Code, walk: &Walk<'_>, outputs: [Tensor<'_>; 2]) {
    let (multiplier, stats) = (walk.multiplier, stats(code, walk));
    let stats = WalkedStats::new(code, stats, walk.tiling.walked, walk.tiling.stages);
    let [of_keys, of_values] = [0, 1].map(|operand| walk.sum(code, operand));
    let heads = [&walk.head * &walk.group, (&walk.head + 1) * &walk.group, Expr::Int(1)];
    code.repeat(heads, Unroll::By(1), |code, head| {
        let mut scorer = walk.scorer(code, &head, &TERMS);
        walk.run(code, &head, Some(&stats), |code, step| {
            let mut kept = step.products[0];
            let stat = |stat, _: &Expr, column: &Expr| {
                stats.get(stat, step.stage, walk.spread().column(step.products[0], column))
            };
            let slopes = weights(code, walk, &mut scorer, step, &stat);
            if walk.dropout.is_some() {
                kept = walk.spread().fragment(code, walk.tiling.walked, kept.run);
                kept.update(code, |_, row, column| walk.if_kept(step, [row, column], step.products[0].at(row, column)));
            }
            multiplier.accumulate(code, of_values, kept, step.walked[1], &walk.first_feature);
            multiplier.wait(code, 1, &step.products[1..]);
            product_gradients(code, walk, step, slopes, &stat);
            multiplier.accumulate(code, of_keys, step.products[1], step.walked[0], &walk.first_feature);
            multiplier.wait(code, 0, &[of_keys, of_values]);
        });
    });
    [of_keys, of_values].into_iter().for_each(|sum| multiplier.settle(code, sum));
    apply_constant_slope(code, walk, of_keys);
    walk.dropout
        .iter()
        .for_each(|dropout| of_values.update(code, |sum, _, _| on_floats(Mul, [sum, dropout.gain.clone()])));
    walk.store(code, of_keys, outputs[0], 0);
    walk.store(code, of_values, outputs[1], 1);
}

fn stats(code: &mut Code, walk: &Walk<'_>) -> Stats {
    Stats::new(code, walk.operands.gradient.as_ref().expect("it is a gradient's kernel"))
}

/// Such a slope, as the scale is, multiplies the sum once in place of each term.
fn has_constant_slope(walk: &Walk<'_>) -> bool {
    walk.region.are_one(Term::Slope, Term::PlainSlope) && walk.region.is_scalar(Term::Slope)
}

fn apply_constant_slope(code: &mut Code, walk: &Walk<'_>, sum: Fragment) {
    if has_constant_slope(walk) {
        let slope = walk.scorer(code, &walk.head, &[Term::Slope]).scalar(Term::Slope);
        sum.update(code, |sum, _, _| on_floats(Mul, [sum, slope]));
    }
}

/// Turns the first products into weights while the second are still running, and gives their slopes.
fn weights(
    code: &mut Code,
    walk: &Walk<'_>,
    scorer: &mut Scorer<'_>,
    step: &Step<'_>,
    stat: StatOf<'_>,
) -> Option<Fragment> {
    let scores = step.products[0];
    walk.multiplier.wait(code, 1, &[scores]);
    let slopes = (!has_constant_slope(walk)).then(|| walk.spread().fragment(code, walk.tiling.walked, scores.run));
    // Scaling by a power of two is exact, so it can share an instruction with the shift and still give the output's bits.
    let scale = walk.region.scale().filter(|scale| slopes.is_none() && scale.to_bits() << 9 == 0);
    walk.score(code, scorer, step, slopes, scale.is_some());
    let scale = scale.map(|scale| code.name(select(step.is_mixed.clone(), float(1.0), float(scale), F32)));
    scores.update(code, |score, row, column| {
        let shifted = match (&scale, stat(Stat::Shift, row, column)) {
            (Some(scale), shift) => fma(score, scale.clone(), on_floats(Neg, [shift])),
            (None, shift) => on_floats(Sub, [score, shift]),
        };
        Expr::QuickExp2(Box::new(fma(shifted, float(LOG2_E), stat(Stat::Normalizer, row, column))))
    });
    slopes
}

/// Turns the second products, which are the weights' gradients, into those of the first.
fn product_gradients(code: &mut Code, walk: &Walk<'_>, step: &Step<'_>, slopes: Option<Fragment>, stat: StatOf<'_>) {
    let (weights, gradients) = (step.products[0], step.products[1]);
    gradients.update(code, |gradient, row, column| {
        let gained =
            walk.dropout.iter().fold(gradient, |gradient, dropout| on_floats(Mul, [gradient, dropout.gain.clone()]));
        let centred = on_floats(Sub, [walk.if_kept(step, [row, column], gained), stat(Stat::Mean, row, column)]);
        let factors = [Some(weights), slopes].into_iter().flatten();
        factors.fold(centred, |product, factor| on_floats(Mul, [product, factor.at(row, column)]))
    });
    // A NaN that is hidden must not come through as its product with a weight of zero.
    code.when(step.is_mixed.clone(), |code| {
        gradients.update(code, |gradient, row, column| {
            select(on_floats(Eq, [weights.at(row, column), float(0.0)]), float(0.0), gradient, F32)
        });
    });
}
