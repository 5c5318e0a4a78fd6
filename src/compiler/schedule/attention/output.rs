//! Attention's output, by an online softmax: each tile rescales a running greatest score, sum and output.

use super::{
    fragment::{Fragment, Spread, float, fma, on_floats},
    walk::Walk,
};
use crate::{
    compiler::schedule::{
        arithmetic::{and, equal, less, select},
        call::Tensor,
        code::{Code, Writer},
    },
    dtype::DType::{Bool, F32},
    ir::{
        flash::Term,
        loops::Expr,
        op::{Combiner, MapOp::*},
    },
};
use std::f32::consts::LOG2_E;

/// A row keeps its shift until a score passes it by this much, so that after its first tiles it is seldom rescaled.
const HEADROOM: f32 = 4.0;
/// Below this a shift may be rounded once more, for halves, which lets one instruction scale a product and subtract it.
const SMALL_SHIFT: f32 = 128.0;

fn exp_of_difference(a: Expr, b: Expr) -> Expr {
    Expr::QuickExp2(Box::new(on_floats(Mul, [on_floats(Sub, [a, b]), float(LOG2_E)])))
}

/// Whether it holds for any of the thread's rows.
fn any(spread: &Spread, holds: impl Fn(&Expr) -> Expr) -> Expr {
    (1..spread.rows).fold(holds(&Expr::Int(0)), |any, row| Expr::Map(Or, vec![any, holds(&row.into())], Bool))
}

/// Turns each element `x` into `exp(x · scale - shift)`.
fn exponentiate(code: &mut Code, walk: &Walk<'_>, scores: Fragment, scale: Expr, shift: &dyn Fn(&Expr) -> Expr) {
    let scaled = |x: Expr| if scale == float(1.0) { x } else { on_floats(Mul, [x, scale.clone()]) };
    if !walk.operands.q.dtype().is_half() || walk.tiling.widths.terms > 1 {
        return scores.update(code, |x, row, _| exp_of_difference(scaled(x), shift(row)));
    }
    let (spread, factor) = (walk.spread(), code.mutable(F32, on_floats(Mul, [scale.clone(), float(LOG2_E)])));
    let addend = spread.vector(code, |_, row| on_floats(Mul, [shift(row), float(-LOG2_E)]));
    code.when(any(spread, |row| on_floats(Lt, [float(SMALL_SHIFT), on_floats(Abs, [shift(row)])])), |code| {
        scores.update(code, |x, row, _| on_floats(Sub, [scaled(x), shift(row)]));
        code.set(&factor, float(LOG2_E));
        code.unrolled(spread.rows, |code, row| code.set(&addend(&row), float(0.0)));
    });
    scores.update(code, |x, row, _| Expr::QuickExp2(Box::new(fma(x, factor, addend(row)))));
}

pub(super) fn write(code: &mut Code, walk: &Walk<'_>, [output, stats]: [Tensor<'_>; 2]) {
    let (spread, multiplier, hidden) = (walk.spread(), walk.multiplier, || float(f32::NEG_INFINITY));
    let (total, exchange) = (walk.sum(code, 1), spread.exchange(code));
    let (greatest, sum) = (spread.vector(code, |_, _| hidden()), spread.vector(code, |_, _| float(0.0)));
    let mut scorer = walk.scorer(code, &walk.head, &[Term::Score, Term::PlainScore]);
    walk.run(code, &walk.head, None, |code, step| {
        let (scores, scale) = (step.products[0], walk.region.scale());
        multiplier.wait(code, 0, &[scores]);
        walk.score(code, &mut scorer, step, None, scale.is_some());
        let scale =
            scale.map_or(float(1.0), |scale| code.name(select(step.is_mixed.clone(), float(1.0), float(scale), F32)));

        let most = spread.vector(code, |_, _| hidden());
        scores
            .each(code, |code, row, column| code.set(&most(row), on_floats(Max, [most(row), scores.at(row, column)])));
        spread.reduce(code, exchange, Combiner::Max, &most);
        let most = spread.vector(code, |_, row| on_floats(Mul, [most(row), scale.clone()]));
        let has_grown = |row: &Expr| on_floats(Lt, [on_floats(Add, [greatest(row), float(HEADROOM)]), most(row)]);
        code.when(any(spread, has_grown), |code| {
            let decay = spread.vector(code, |code, row| {
                let decay =
                    code.name(select(has_grown(row), exp_of_difference(greatest(row), most(row)), float(1.0), F32));
                code.set(&greatest(row), select(has_grown(row), most(row), greatest(row), F32));
                code.set(&sum(row), on_floats(Mul, [sum(row), decay.clone()]));
                decay
            });
            total.update(code, |total, row, _| on_floats(Mul, [total, decay(row)]));
        });

        let shift = spread
            .vector(code, |_, row| select(on_floats(Eq, [greatest(row), hidden()]), float(0.0), greatest(row), F32));
        exponentiate(code, walk, scores, scale, &shift);
        scores.each(code, |code, row, column| {
            code.set(&sum(row), on_floats(Add, [sum(row), scores.at(row, column)]));
            code.set(&scores.at(row, column), walk.if_kept(step, [row, column], scores.at(row, column)));
        });
        multiplier.accumulate(code, total, scores, step.walked[1], &Expr::Int(0));
        multiplier.wait(code, 0, &[total]);
    });

    spread.reduce(code, exchange, Combiner::Sum, &sum);
    let (is_split, gain) =
        (output.shape.len() == 5, walk.dropout.as_ref().map_or(float(1.0), |dropout| dropout.gain.clone()));
    let unless_blind = |row: &Expr, value: Expr| select(on_floats(Eq, [sum(row), float(0.0)]), float(0.0), value, F32);
    let factor =
        spread.vector(code, |_, row| if is_split { gain } else { unless_blind(row, on_floats(Div, [gain, sum(row)])) });
    total.update(code, |total, row, _| on_floats(Mul, [total, factor(row)]));
    walk.store(code, total, output, 0);

    let split = &walk.split * code.size_parameter(if is_split { stats.strides[0] as usize } else { 0 });
    let memory = stats.pointer.bind(code);
    code.unrolled(spread.rows, |code, row| {
        let query = &walk.first_kept + spread.row(&row);
        let pair = match is_split {
            true => [greatest(&row), sum(&row)],
            false => [greatest(&row), on_floats(Log, [sum(&row)])].map(|stat| unless_blind(&row, stat)),
        };
        code.when(and(equal(&spread.place, 0), less(&query, &walk.queries)), |code| {
            let first = code.name(split + (walk.first_query(&walk.head) + query) * 2);
            pair.into_iter().enumerate().for_each(|(at, stat)| code.store(memory, &first + at, stat));
        });
    });
}
