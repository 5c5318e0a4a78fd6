//! Adds up the parts of a product's sums, always in the same order, and finishes them.

use super::{
    epilogue::{Ending, Run, load_run},
    product::Product,
};
use crate::{
    compiler::schedule::{
        arithmetic::{TRUE, and, less},
        body::Body,
        call::Pointer,
        code::Scheduled,
        code::Writer,
        tile::THREADS,
    },
    ir::{
        gpu::Gpu,
        loops::{Expr, Memory, Space, Statement, Unroll},
        op::Combiner,
    },
};

/// More parts than this are added by this many threads together, and more than its square by four times as many.
const SHARES: usize = 16;

pub(super) fn schedule(product: &Product, parts: usize, scratch: Pointer, ending: &Ending, gpu: &Gpu) -> Scheduled {
    let (dtype, lanes, task) = (product.wide(), product.result_lanes, ending.task());
    let (mut body, epilogue, [scratch]) = ending.start((&task, gpu), product, [THREADS, lanes], [scratch]);
    let shares = if parts > SHARES * SHARES {
        4 * SHARES
    } else if parts > SHARES {
        SHARES
    } else {
        1
    };
    let (width, outputs) = (THREADS / shares, product.sizes.outputs());
    let workgroups = outputs.div_ceil(width * lanes);
    let [outputs, parts] = [outputs, parts].map(|size| body.size_parameter(size));
    let position = body.name((Expr::Workgroup * width + Expr::Thread % width) * lanes);
    let sums: Vec<Expr> = (0..lanes).map(|_| body.mutable(dtype, Expr::Constant(0, dtype))).collect();
    let add = |body: &mut Body<'_>, memory: Memory, address: Expr| {
        let terms = load_run(body, memory, address, lanes);
        sums.iter().zip(terms).for_each(|(sum, term)| body.accumulate(sum, Combiner::Sum, term));
    };
    body.when(less(&position, &outputs), |body| {
        let own = [Expr::Thread / width, parts, shares.into()];
        body.repeat(own, Unroll::By(4), |body, part| add(body, scratch, part * &outputs + &position));
    });
    let shared = (shares > 1).then(|| {
        let shared = Memory::Shared(body.shared_vectors(dtype.size(), THREADS * lanes, lanes), dtype);
        let own = if lanes == 1 { sums[0].clone() } else { Expr::Vector(sums.clone(), dtype) };
        body.store(shared, Expr::Thread * lanes, own);
        body.push(Statement::Barrier(Space::Shared));
        shared
    });
    body.when(and(less(&position, &outputs), less(Expr::Thread, width)), |body| {
        if let Some(shared) = shared {
            let others = [1.into(), shares.into(), 1.into()];
            body.repeat(others, Unroll::Freely, |body, share| {
                add(body, shared, (share * width + Expr::Thread) * lanes)
            });
        }
        let column = &position % &epilogue.n;
        epilogue.finish(body, &[Run { position: position.clone(), column, is_inside: TRUE, sums: sums.clone() }]);
    });
    body.finish(workgroups)
}
