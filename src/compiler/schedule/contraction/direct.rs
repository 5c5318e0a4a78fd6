//! A product with a thread for each sum, for matrices that would leave a tile nearly empty.

use super::{epilogue::Ending, product::Product, tiling::Tiling};
use crate::{
    compiler::schedule::{
        arithmetic::{less, min},
        code::Scheduled,
        code::{Writer, load},
        tile::THREADS,
    },
    ir::{
        gpu::Gpu,
        loops::{Expr, Unroll},
    },
};

pub(super) fn schedule(product: &Product, tiling: Tiling, ending: &Ending, gpu: &Gpu) -> Scheduled {
    let (task, sources) = (ending.task(), product.factors.map(|factor| factor.pointer));
    let (mut body, epilogue, memories) = ending.start((&task, gpu), product, [THREADS, 1], sources);
    let (addresses, zero) = (product.addresses(&mut body), Expr::Constant(0, product.wide()));
    let [batches, depth, parts, length] = [product.sizes.batches, product.sizes.k, tiling.parts, tiling.part_length]
        .map(|size| body.size_parameter(size));
    // The batch comes second, as the groups of a convolution are neighbours in memory.
    let mut part = body.name(Expr::Workgroup * THREADS + Expr::Thread);
    let [column, batch, row] = [&epilogue.n, &batches, &epilogue.m].map(|size| {
        let digit = body.name(&part % size);
        part = body.name(&part / size);
        digit
    });
    body.when(less(&part, parts), |body| {
        let (sum, end) = (body.mutable(product.wide(), zero.clone()), body.name(min((&part + 1) * &length, depth)));
        body.repeat([&part * &length, end, 1.into()], Unroll::Freely, |body, k| {
            let [a, b] = [(0, &row), (1, &column)].map(|(side, line)| {
                let (address, exists) = addresses.find(body, side, [&batch, line, &k]);
                let element = body.mutable(product.wide(), zero.clone());
                body.when(exists, |body| body.set(&element, load(memories[side], address)));
                element
            });
            body.set(&sum, Expr::Fma(Box::new([a, b, sum.clone()])));
        });
        epilogue.finish(body, &epilogue.runs([&part, &batch, &row, &column], &[sum], None));
    });
    body.finish(tiling.workgroups)
}
