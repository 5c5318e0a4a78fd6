//! Combines what the threads of a workgroup hold: along each row of its tile, or down each column.

use super::{
    arithmetic::{apply, equal, less, min},
    body::Body,
    code::{Writer, load},
    tile::Tile,
};
use crate::{
    dtype::DType,
    ir::{
        loops::{Expr, IndexOp, Memory, Space, Statement, Unroll, register},
        op::Combiner,
    },
};

/// The most values that a thread combines after one exchange through shared memory.
const FAN_IN: usize = 32;
/// Exchanges get arrays of their own, and so need one barrier each, until those take this share of shared memory.
const PRIVATE_SHARE: usize = 8;

/// A tile's threads.
pub(super) struct Threads {
    pub tile: Tile,
    pub width: Expr,
    pub height: Expr,
    /// This thread's place along its row, and its row.
    pub x: Expr,
    pub y: Expr,
    private_bytes: usize,
    /// The array that other exchanges take turns with: of words, and of pairs of them.
    common: [Option<usize>; 2],
    pub has_exchanged: bool,
}

impl Threads {
    pub fn new(body: &mut Body<'_>, tile: Tile) -> Threads {
        let sizes = [tile.width, tile.height];
        let [width, height] = sizes.map(|size| if tile.is_elastic { body.size_parameter(size) } else { size.into() });
        let [x, y] = if tile.is_elastic {
            let shift = body.size_parameter(tile.width.ilog2() as usize);
            let y = body.name(apply(IndexOp::Shr, Expr::Thread, shift));
            [body.name(Expr::Thread - &y * &width), y]
        } else if tile.across {
            [Expr::Thread / &height, Expr::Thread % &height].map(|place| body.name(place))
        } else if tile.height == 1 {
            [Expr::Thread, Expr::Int(0)]
        } else {
            [Expr::Thread % &width, Expr::Thread / &width].map(|place| body.name(place))
        };
        Threads { tile, width, height, x, y, private_bytes: 0, common: [None; 2], has_exchanged: false }
    }

    /// Leaves the same bits in every thread of a row: by shuffles within a subgroup, then through shared memory.
    pub fn reduce_row(&mut self, body: &mut Body<'_>, total: &Expr, combiner: Combiner) {
        let Expr::Read(variable, None) = *total else { unreachable!("a reduction has a variable") };
        let (tile, dtype) = (self.tile, body.code().loops.type_of(total).dtype);
        let (widest, stride) =
            (if tile.is_elastic { tile.threads() } else { tile.width }, if tile.across { tile.height } else { 1 });
        // How many neighbours along the row hold the same.
        let mut span = (body.gpu.subgroup / stride).clamp(1, widest);
        for distance in (0..span.ilog2()).rev().map(|bit| 1 << bit) {
            body.when(less(distance, &self.width), |body| {
                let other = body.name(Expr::Shuffle(variable, distance * stride));
                body.accumulate(total, combiner, other);
            });
        }
        while span < widest {
            let count = if widest / span > FAN_IN { FAN_IN / span } else { widest / span };
            body.when(less(span, &self.width), |body| {
                let memory = self.private_array(body, register(dtype), tile.threads() / span);
                let Threads { x, y, width, .. } = &*self;
                let place = |along: Expr| if tile.across { along * stride + y } else { y * (width / span) + along };
                body.when(equal(x % span, 0), |body| body.store(memory, place(x / span), total.clone()));
                body.push(Statement::Barrier(Space::Shared));
                let first = if span * count == widest { Expr::Int(0) } else { x / (span * count) * count };
                let first = body.name(place(first));
                body.set(total, load(memory, first.clone()));
                let others = [Expr::Int(1), min(width / span, count), Expr::Int(1)];
                body.repeat(others, Unroll::By(if tile.is_elastic { 1 } else { count }), |body, other| {
                    let other = body.name(load(memory, first + other * stride));
                    body.accumulate(total, combiner, other);
                });
            });
            span *= count;
        }
    }

    /// Combines one vector of each thread down the tile, and gives the first `count` columns to `store`.
    pub fn reduce_columns(
        &mut self,
        body: &mut Body<'_>,
        (combiner, dtype): (Combiner, DType),
        lane: impl Fn(&Expr) -> Expr,
        count: Expr,
        store: impl FnOnce(&mut Body<'_>, Expr, Expr),
    ) {
        let (lanes, threads) = (self.tile.lanes, self.tile.threads());
        if self.height == Expr::Int(1) {
            return body.when(less(Expr::Thread * lanes, count), |body| {
                body.unrolled(lanes, |body, at| store(body, Expr::Thread * lanes + &at, lane(&at)));
            });
        }
        let memory = self.common_array(body, register(dtype), threads * lanes);
        body.unrolled(lanes, |body, at| body.store(memory, Expr::Thread * lanes + &at, lane(&at)));
        body.push(Statement::Barrier(Space::Shared));
        let pitch = &self.width * lanes;
        body.repeat([Expr::Thread, min(&pitch, count), threads.into()], Unroll::By(1), |body, column| {
            let total = body.mutable(dtype, load(memory, column.clone()));
            body.repeat([Expr::Int(1), self.height.clone(), Expr::Int(1)], Unroll::By(8), |body, row| {
                let other = body.name(load(memory, row * &pitch + &column));
                body.accumulate(&total, combiner, other);
            });
            store(body, column, total);
        });
    }

    /// Shared memory that no thread is still reading, unless it has been round a loop.
    fn private_array(&mut self, body: &mut Body<'_>, dtype: DType, length: usize) -> Memory {
        let element_bytes = dtype.size().max(4);
        self.has_exchanged = true;
        self.private_bytes += element_bytes * length;
        match self.private_bytes <= body.gpu.shared_bytes / PRIVATE_SHARE {
            true => Memory::Shared(body.shared_array(element_bytes, length), dtype),
            false => self.common_array(body, dtype, length),
        }
    }

    fn common_array(&mut self, body: &mut Body<'_>, dtype: DType, length: usize) -> Memory {
        let element_bytes = dtype.size().max(4);
        let array = *self.common[element_bytes / 8].get_or_insert_with(|| body.shared_array(element_bytes, 0));
        let shared = &mut body.code().loops.shared[array];
        shared.length = shared.length.max(length);
        body.push(Statement::Barrier(Space::Shared));
        Memory::Shared(array, dtype)
    }
}
