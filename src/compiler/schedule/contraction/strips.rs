//! A few rows times a quantised matrix, which goes from memory to the sums by way of registers alone.
//!
//! A workgroup has one strip. Each thread takes four of its rows, which are one vector of words, and some spans of columns.

use super::{
    epilogue::{Ending, load_run},
    product::{Packed, Product},
    unpack::Weight,
};
use crate::{
    compiler::schedule::{
        arithmetic::{cast, equal, less, min},
        body::Body,
        code::{Scheduled, Writer, load},
    },
    dtype::DType::{F32, U32},
    ir::{
        gpu::Gpu,
        loops::{Expr, Memory, Space, Statement, Unroll},
        op::{Combiner, MapOp},
        packing::{EACH_BYTE, Packing, QUAD, STRIP},
        unpacker::Unpacker,
    },
};

/// With more rows, tiles are quicker.
const FEW_ROWS: usize = 16;
/// Those of one workgroup.
const MOST_ROWS: usize = 8;
const LANES: usize = 4;
/// The threads that have the same columns.
const ACROSS: usize = STRIP / LANES;
const MANTISSA: usize = 23;
/// The words that one prefetch brings.
const SECTOR: usize = 8;
const MOST_THREADS: usize = 512;

pub(super) fn packing_if_best(product: &Product) -> Option<Packing> {
    let Packed { packing, is_backward, .. } = product.packed?;
    (!is_backward && product.sizes.m <= FEW_ROWS).then_some(packing)
}

fn word(number: usize) -> Expr {
    Expr::Constant(number as u64, U32)
}

fn bitwise(op: MapOp, a: Expr, b: Expr) -> Expr {
    Expr::Map(op, vec![a, b], U32)
}

fn fma(operands: [&Expr; 3]) -> Expr {
    Expr::Fma(Box::new(operands.map(Expr::clone)))
}

/// The code of this column in a row's words, as an `f32`. A conversion is slower than making it the digits of a float.
///
/// `powers` has by place the float whose last digit is there.
fn code(packing: Packing, words: &[Expr], column: usize, powers: &[Expr]) -> Expr {
    let bit = column / QUAD * packing.bits();
    let (mut window, mut shift) = (words[bit / 8].clone(), bit % 8);
    if shift + packing.bits() > 8 {
        let kept = (0xff >> shift) * EACH_BYTE;
        let low = bitwise(MapOp::And, bitwise(MapOp::Shr, window, word(shift)), word(kept as usize));
        let high = bitwise(MapOp::Shl, words[bit / 8 + 1].clone(), word(8 - shift));
        (window, shift) = (bitwise(MapOp::Or, low, bitwise(MapOp::And, high, word(!kept as usize))), 0);
    }
    if column % QUAD >= 2 {
        window = bitwise(MapOp::Shr, window, word(16));
    }
    let shift = shift + 8 * (column % 2);
    let digits = bitwise(MapOp::And, window, word((packing.mask() as usize) << shift));
    let raised = Expr::FromBits(Box::new(bitwise(MapOp::Or, digits, powers[shift].clone())));
    Expr::Map(MapOp::Sub, vec![raised, Expr::Constant(power(shift), F32)], F32)
}

fn power(place: usize) -> u64 {
    ((127 + MANTISSA - place) << MANTISSA) as u64
}

/// Asks for the workgroup's whole strip, whose loads then wait for no memory.
fn prefetch(body: &mut Body<'_>, memory: Memory, words: usize, down: usize) {
    let (Memory::Argument(argument), Some(_)) = (memory, body.gpu.cache_bytes) else { return };
    let ([words, down], threads) = ([words, down].map(|size| body.size_parameter(size)), body.code().loops.threads);
    let start = body.name(Expr::Workgroup / down * &words);
    body.repeat([Expr::Thread * SECTOR, words, (threads * SECTOR).into()], Unroll::By(1), |body, at| {
        body.push(Statement::Prefetch { argument, address: start + at });
    });
}

pub(super) fn schedule(product: &Product, packing: Packing, ending: &Ending, gpu: &Gpu) -> Scheduled {
    let (task, sources, sizes) = (ending.task(), product.factors.map(|factor| factor.pointer), product.sizes);
    // A small matrix is done when one thread is, so each then takes half as much.
    let is_small = sizes.n * sizes.k / (LANES * 64) <= gpu.multiprocessors * 2 * MOST_THREADS;
    let span = if is_small { 32 } else { packing.group().clamp(32, 64) };
    let threads = (sizes.k / span * ACROSS).next_power_of_two().clamp(128, MOST_THREADS.min(gpu.workgroup));
    // So many threads have added up their sums before those go through shared memory.
    let team = gpu.subgroup.max(ACROSS);
    let room = gpu.shared_bytes / (4 * STRIP * threads / team);
    let height = sizes.m.next_power_of_two().min(MOST_ROWS).min(1 << room.ilog2());

    let workgroups = sizes.m.div_ceil(height) * sizes.n / STRIP;
    let (mut body, epilogue, [x, memory]) =
        ending.start_after((&task, gpu), product, [threads, 1], sources, |body, [_, words]| {
            // With more workgroups, some compute while others wait.
            if workgroups <= 2 * gpu.multiprocessors {
                prefetch(body, words, sizes.k / packing.block() * packing.fields().end, sizes.m.div_ceil(height));
            }
        });
    // An instruction has room for one constant. With these in registers, the mask and the power take one, not two.
    let powers = Vec::from_iter((0..16).map(|place| body.parameter(power(place), U32)));
    let addresses = product.addresses(&mut body);
    let [down, depth, blocks] =
        [sizes.m.div_ceil(height), sizes.k, sizes.k / packing.block()].map(|size| body.size_parameter(size));
    let (weight, zero) = (Weight { packing, memory, blocks: &blocks }, Expr::Constant(0, F32));
    let (strip, top) = (body.name(Expr::Workgroup / &down), body.name(Expr::Workgroup % &down * height));
    let rows = Vec::from_iter((0..height).map(|row| body.name(min(&top + row, &epilogue.m - 1))));
    let zeros = |body: &mut Body<'_>, count| Vec::from_iter((0..count).map(|_| body.mutable(F32, zero.clone())));
    let (sums, quarter) = (zeros(&mut body, height * LANES), body.name(Expr::Thread % ACROSS));

    let spans = [Expr::Thread / ACROSS * span, depth, (threads / ACROSS * span).into()];
    body.repeat(spans, Unroll::By(1), |body, first| {
        let (block, within) = (body.name(weight.block(&strip, &first)), body.name(&first % packing.block()));
        let (count, mut words) = (span * packing.bits() / 32, vec![Vec::new(); LANES]);
        for at in 0..count {
            let address = (&block / LANES + (&within / span * count + at) * ACROSS + &quarter) * LANES;
            words.iter_mut().zip(load_run(body, memory, address, LANES)).for_each(|(own, word)| own.push(word));
        }
        let (length, run) = (span.min(packing.group()), product.factors[0].lanes);
        for start in (0..span).step_by(length) {
            let (own, totals) = (zeros(body, height * LANES), zeros(body, height));
            for column in (start..start + length).step_by(run) {
                let mut activations = |row| {
                    let (address, _) = addresses.find(body, 0, [&0.into(), row, &(&first + column)]);
                    load_run(body, x, address, run)
                };
                let activations = Vec::from_iter(rows.iter().map(&mut activations));
                for step in 0..run {
                    let codes = Vec::from_iter(
                        words.iter().map(|words| body.name(code(packing, words, column + step, &powers))),
                    );
                    for ((own, total), activations) in own.chunks(LANES).zip(&totals).zip(&activations) {
                        let x = body.name(cast(activations[step].clone(), F32));
                        own.iter().zip(&codes).for_each(|(sum, code)| body.set(sum, fma([code, &x, sum])));
                        body.accumulate(total, Combiner::Sum, x);
                    }
                }
            }
            let group = body.name(cast((&within + start) / packing.group(), U32));
            for lane in 0..LANES {
                let [scale, offset] = weight.row(body, block.clone(), &quarter * LANES + lane).scale_and_offset(&group);
                for (at, total) in (lane..).step_by(LANES).zip(&totals) {
                    body.set(&sums[at], fma([&own[at], &scale, &fma([&offset, total, &sums[at]])]));
                }
            }
        }
    });

    for (bit, sum) in (ACROSS.ilog2()..team.ilog2()).flat_map(|bit| sums.iter().map(move |sum| (1 << bit, sum))) {
        let sent = body.define(F32.into(), sum.clone());
        let received = body.name(Expr::Shuffle(sent, bit));
        body.accumulate(sum, Combiner::Sum, received);
    }
    let (outputs, teams) = (height * STRIP, threads / team);
    let shared = Memory::Shared(body.shared_array(4, teams * outputs), F32);
    body.when(equal(Expr::Thread % team / ACROSS, 0), |body| {
        for (at, sum) in sums.iter().enumerate() {
            let place = Expr::Thread / team * outputs + &quarter * LANES + (at / LANES * STRIP + at % LANES);
            body.store(shared, place, sum.clone());
        }
    });
    body.push(Statement::Barrier(Space::Shared));
    body.when(less(Expr::Thread, outputs), |body| {
        let sum = body.mutable(F32, zero.clone());
        body.unrolled(teams, |body, team| {
            body.accumulate(&sum, Combiner::Sum, load(shared, team * outputs + Expr::Thread))
        });
        let (row, column) = (&top + Expr::Thread / STRIP, &strip * STRIP + Expr::Thread % STRIP);
        epilogue.finish(body, &epilogue.runs([&0.into(), &0.into(), &row, &column], &[sum], Some(&epilogue.m)));
    });
    body.finish(workgroups)
}
