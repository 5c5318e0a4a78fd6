//! A product with few and long sums. The threads of a subgroup share the terms of 8 × 8 sums, and add them up at the end.
//!
//! So it fills the GPU with one launch and no tiles in shared memory, where a tiled one would need parts.

use super::{
    epilogue::{Ending, load_run_or_zeros},
    product::{Cores, Product, Sizes},
};
use crate::{
    compiler::schedule::{
        arithmetic::{and, equal, less, min, select},
        body::Body,
        code::{Scheduled, Writer, load},
    },
    dtype::DType,
    ir::{
        gpu::Gpu,
        loops::{Expr, Memory, Space, Statement, Unroll},
        op::{Combiner, MapOp},
    },
};

const SUBGROUP: usize = 32;
const SUBGROUPS: usize = 4;
/// Of the square of sums.
const SIDE: usize = 8;
/// The terms that a thread loads at once.
const RUN: usize = 4;
/// With more sums than this for each multiprocessor, tiles are enough.
const FEW_SUMS: usize = 2048;
/// The subgroups that a multiprocessor needs to hide its loads.
const BUSY_SUBGROUPS: usize = 8;

fn squares(Sizes { batches, m, n, .. }: Sizes) -> usize {
    batches * m.div_ceil(SIDE) * n.div_ceil(SIDE)
}

pub(super) fn is_best(product: &Product, gpu: &Gpu) -> bool {
    let (sizes, turn) = (product.sizes, SUBGROUP * RUN);
    let is_possible = gpu.subgroup == SUBGROUP
        && product.dtype() == DType::F32
        && product.groups.is_none()
        && product.packed.is_none()
        && product.cores == Cores::Ordinary;
    let is_shared_enough = SUBGROUPS * squares(sizes) >= gpu.multiprocessors || sizes.k <= 8 * SUBGROUPS * turn;
    is_possible
        && product.factors.iter().all(|factor| factor.along_k && factor.lanes == RUN)
        && sizes.k >= 2 * turn
        && sizes.outputs() <= FEW_SUMS * gpu.multiprocessors
        && is_shared_enough
}

pub(super) fn schedule(product: &Product, ending: &Ending, gpu: &Gpu) -> Scheduled {
    let (task, sources, sizes) = (ending.task(), product.factors.map(|factor| factor.pointer), product.sizes);
    let is_enough = |&shares: &usize| {
        shares * squares(sizes) >= BUSY_SUBGROUPS * gpu.multiprocessors || shares * SUBGROUP * RUN >= sizes.k
    };
    // So many subgroups share one square.
    let shares = [1, 2].into_iter().find(is_enough).unwrap_or(SUBGROUPS);
    let (mut body, epilogue, memories) = ending.start((&task, gpu), product, [SUBGROUPS * SUBGROUP, 1], sources);
    let (addresses, team, zero) = (product.addresses(&mut body), shares * SUBGROUP, Expr::Constant(0, DType::F32));
    let [count, down, across, depth] =
        [squares(sizes), sizes.m.div_ceil(SIDE), sizes.n.div_ceil(SIDE), sizes.k].map(|size| body.size_parameter(size));
    // Neighbours have the same columns, so a weight comes from memory once.
    let own = body.name(Expr::Workgroup * (SUBGROUPS / shares) + Expr::Thread / team);
    let square = body.name(min(&own, &count - 1));
    let corner = [&square % &down * SIDE, &square / &down % &across * SIDE].map(|first| body.name(first));
    let batch = body.name(&square / (down * across));
    let lines = [(0, &epilogue.m), (1, &epilogue.n)]
        .map(|(side, end)| Vec::from_iter((0..SIDE).map(|line| body.name(min(&corner[side] + line, end - 1)))));

    let mut sums: Vec<Expr> = (0..SIDE * SIDE).map(|_| body.mutable(DType::F32, zero.clone())).collect();
    body.repeat([Expr::Thread % team * RUN, depth, (team * RUN).into()], Unroll::By(1), |body, k| {
        let [a, b] = [0, 1].map(|side| {
            let run = |line| {
                let found = addresses.find(body, side, [&batch, line, &k]);
                load_run_or_zeros(body, memories[side], found, RUN)
            };
            Vec::from_iter(lines[side].iter().map(run))
        });
        for (step, (at, sum)) in (0..RUN).flat_map(|step| sums.iter().enumerate().map(move |sum| (step, sum))) {
            body.set(sum, Expr::Fma(Box::new([a[at / SIDE][step].clone(), b[at % SIDE][step].clone(), sum.clone()])));
        }
    });
    for bit in (0..SUBGROUP.ilog2()).rev().map(|bit| 1 << bit) {
        sums = halved(&mut body, &sums, bit);
    }
    if shares > 1 {
        let shared = Memory::Shared(body.shared_array(4, 2 * SUBGROUPS * SUBGROUP), DType::F32);
        let place = |at: usize, share: usize| Expr::Thread + (at * SUBGROUPS + share) * SUBGROUP;
        sums.iter().enumerate().for_each(|(at, sum)| body.store(shared, place(at, 0), sum.clone()));
        body.push(Statement::Barrier(Space::Shared));
        body.when(less(Expr::Thread % team, SUBGROUP), |body| {
            for (at, share) in (0..sums.len()).flat_map(|at| (1..shares).map(move |share| (at, share))) {
                body.accumulate(&sums[at], Combiner::Sum, load(shared, place(at, share)));
            }
        });
    }
    body.when(and(less(Expr::Thread % team, SUBGROUP), less(own, count)), |body| {
        let (row, column) = (&corner[0] + Expr::Thread % SUBGROUP / 4, &corner[1] + Expr::Thread % 4 * 2);
        epilogue.finish(body, &epilogue.runs([&0.into(), &batch, &row, &column], &sums, Some(&epilogue.m)));
    });
    body.finish(squares(sizes).div_ceil(SUBGROUPS / shares))
}

/// Each thread keeps the half of the sums that its bit names, and adds its partner's to them.
fn halved(body: &mut Body<'_>, sums: &[Expr], bit: usize) -> Vec<Expr> {
    let (is_low, (low, high)) = (body.name(equal(Expr::Thread / bit % 2, 0)), sums.split_at(sums.len() / 2));
    let pair = |(low, high): (&Expr, &Expr)| {
        let pick = |yes: &Expr, no: &Expr| select(is_low.clone(), yes.clone(), no.clone(), DType::F32);
        let sent = body.define(DType::F32.into(), pick(high, low));
        let received = body.name(Expr::Shuffle(sent, bit));
        body.mutable(DType::F32, Expr::Map(MapOp::Add, vec![pick(low, high), received], DType::F32))
    };
    low.iter().zip(high).map(pair).collect()
}
