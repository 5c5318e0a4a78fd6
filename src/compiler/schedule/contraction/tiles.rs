//! A workgroup's place in a tiled product, and its walk along the sum. Each turn's tiles of the operands are fetched into
//! registers while the turn before is multiplied.

use super::{
    epilogue::{Epilogue, Run},
    product::{Addresses, Factor, Product, Sizes},
    tiling::{Tile, Tiling},
};
use crate::{
    compiler::schedule::{
        arithmetic::{TRUE, and, less, min},
        body::Body,
        code::Writer,
    },
    dtype::DType,
    ir::loops::{Caching, Expr, Memory, Space, Statement, Type, Unroll, VariableId},
};

pub(super) struct Walk<'a> {
    product: &'a Product,
    tile: Tile,
    epilogue: &'a Epilogue,
    memories: [Memory; 2],
    addresses: Addresses<Expr>,
    part: Expr,
    batch: Expr,
    /// The tile's first row and column.
    corner: [Expr; 2],
    /// Of its part of the sum.
    start: Expr,
    end: Expr,
    /// No tile passes the edge of the result, and no turn the end of the sum.
    is_whole: [bool; 2],
}

/// What a thread fetches at once of an operand's tile: some lines of memory, and some neighbours in each.
pub(super) struct Block {
    pub side: usize,
    pub along_k: bool,
    /// Where it starts in the tile, counted in blocks: across memory and along it.
    pub outer: Expr,
    pub inner: Expr,
    /// By line of memory: one vector, or its numbers.
    registers: Vec<Vec<VariableId>>,
}

/// One block for each thread, of A or of B. The first is that of the threads below the number, and the second of those up to the next.
type Deal = Vec<(usize, Block)>;

impl Block {
    pub fn element(&self, line: usize, lane: usize) -> Expr {
        match self.registers[line][..] {
            [vector] => Expr::Lane(vector, Box::new(lane.into())),
            ref numbers => Expr::Read(numbers[lane], None),
        }
    }

    pub fn vector(&self, line: usize, dtype: DType) -> Expr {
        match self.registers[line][..] {
            [vector] => Expr::Read(vector, None),
            ref numbers => Expr::Vector(numbers.iter().map(|&number| Expr::Read(number, None)).collect(), dtype),
        }
    }
}

/// The neighbours in a block's line.
pub(super) fn width(factor: Factor) -> usize {
    factor.lanes.max(4)
}

impl<'a> Walk<'a> {
    pub fn new(
        body: &mut Body<'_>,
        product: &'a Product,
        (tiling, tile): (Tiling, Tile),
        epilogue: &'a Epilogue,
        memories: [Memory; 2],
    ) -> Walk<'a> {
        let Sizes { batches, m, n, k } = product.sizes;
        let mut part = Expr::Workgroup;
        let [column, row, batch] = [n.div_ceil(tile.n), m.div_ceil(tile.m), batches].map(|count| {
            let count = body.size_parameter(count);
            let digit = body.name(&part % &count);
            part = body.name(&part / count);
            digit
        });
        let [length, depth] = [tiling.part_length, k].map(|size| body.size_parameter(size));
        let (corner, start) = ([body.name(row * tile.m), body.name(column * tile.n)], body.name(&part * &length));
        let (end, addresses) = (body.name(min(&start + length, depth)), product.addresses(body));
        let is_whole = [m % tile.m + n % tile.n, k % tile.k].map(|rest| rest == 0 && !product.is_dynamic);
        Walk { product, tile, epilogue, memories, addresses, part, batch, corner, start, end, is_whole }
    }

    /// The main loop. Blocks have `height` lines. `share` puts one in shared memory, and `multiply` uses the tiles there.
    ///
    /// A second copy of the tiles would save a barrier each turn, but kernels that have one are slower on NVIDIA's Vulkan.
    pub fn run<'b>(
        &self,
        body: &mut Body<'b>,
        height: usize,
        share: impl Fn(&mut Body<'b>, &Block),
        multiply: impl FnOnce(&mut Body<'b>),
    ) {
        let (deals, depth) = (self.deal(body, height), self.tile.k);
        each_block(body, &deals, &|body, block| self.fetch(body, block, &self.start));
        let turns = body.name((&self.end - &self.start + (depth - 1)) / depth);
        body.repeat([0.into(), turns, 1.into()], Unroll::By(1), |body, turn| {
            let next = body.name(&self.start + (turn + 1) * depth);
            each_block(body, &deals, &share);
            body.push(Statement::Barrier(Space::Shared));
            body.when(less(&next, &self.end), |body| {
                each_block(body, &deals, &|body, block| self.fetch(body, block, &next))
            });
            multiply(body);
            body.push(Statement::Barrier(Space::Shared));
        });
    }

    /// The runs of the sums from this row and column of the tile on.
    pub fn runs(&self, body: &mut Body<'_>, [row, column]: [Expr; 2], sums: &[Expr]) -> Vec<Run> {
        let (row, column) = (body.name(&self.corner[0] + row), body.name(&self.corner[1] + column));
        self.epilogue.runs([&self.part, &self.batch, &row, &column], sums, self.is_whole[0])
    }

    /// Deals out the blocks of A and then those of B. Neighbouring threads take neighbours in memory.
    fn deal(&self, body: &mut Body<'_>, height: usize) -> Vec<Deal> {
        let (threads, dtype) = (body.code().loops.threads, self.product.dtype());
        let (mut deals, mut first): (Vec<Deal>, usize) = (Vec::new(), 0);
        for (side, (factor, lines)) in self.product.factors.into_iter().zip([self.tile.m, self.tile.n]).enumerate() {
            let across = (if factor.along_k { self.tile.k } else { lines } / width(factor)) as i64;
            let end = first + lines * self.tile.k / (height * width(factor));
            for deal in first / threads..end.div_ceil(threads) {
                let offset = (deal * threads) as i64 - first as i64;
                let index = Expr::Thread + Expr::Int(offset.rem_euclid(across));
                let outer = body.name(&index / Expr::Int(across) + Expr::Int(offset.div_euclid(across)));
                let inner = body.name(index % Expr::Int(across));
                deals.resize_with(deal + 1, Vec::new);
                // A thread has one block of a deal, so A's registers serve B too.
                let is_alike = self.product.factors[0].lanes == factor.lanes;
                let registers = deals[deal].first().filter(|_| is_alike).map(|(_, block)| block.registers.clone());
                let registers = registers.unwrap_or_else(|| {
                    let mut register = |_| {
                        let variable = body.variable(Type { dtype, lanes: factor.lanes }, None);
                        body.push(Statement::Declare(variable));
                        variable
                    };
                    (0..height).map(|_| (0..width(factor) / factor.lanes).map(&mut register).collect()).collect()
                });
                let block = Block { side, along_k: factor.along_k, outer, inner, registers };
                deals[deal].push(((end - deal * threads).min(threads), block));
            }
            first = end;
        }
        deals
    }

    fn fetch(&self, body: &mut Body<'_>, block: &Block, first_k: &Expr) {
        let (side, factor, dtype) = (block.side, self.product.factors[block.side], self.product.dtype());
        let (memory, lanes, lines) = (self.memories[side], factor.lanes, [&self.epilogue.m, &self.epilogue.n][side]);
        for (at, registers) in block.registers.iter().enumerate() {
            for (lane, &register) in registers.iter().enumerate() {
                let (outer, inner) = (&block.outer * block.registers.len() + at, &block.inner * width(factor) + lane);
                let (line, k, run) = if factor.along_k { (outer, inner, 1) } else { (inner, outer, lanes) };
                // A line past the edge repeats the last, since its sums are dropped. But terms past the end must be zeros.
                let line = &self.corner[side] + line;
                let line = body.name(if self.is_whole[0] { line } else { min(line, lines - run) });
                let k = body.name(first_k + k);
                let (address, exists) = self.addresses.find(body, side, [&self.batch, &line, &k]);
                let exists = if self.is_whole[1] { exists } else { and(less(&k, &self.end), exists) };
                let register = Expr::Read(register, None);
                if exists != TRUE {
                    let zero = Expr::Constant(0, dtype);
                    body.set(&register, if lanes == 1 { zero } else { Expr::Vector(vec![zero; lanes], dtype) });
                }
                let value = Expr::Load { memory, address: Box::new(address), lanes, caching: Caching::Kept };
                body.when(exists, |body| body.set(&register, value));
            }
        }
    }
}

fn each_block<'b>(body: &mut Body<'b>, deals: &[Deal], visit: &impl Fn(&mut Body<'b>, &Block)) {
    deals.iter().for_each(|deal| own_block(body, deal, visit));
}

fn own_block<'b>(body: &mut Body<'b>, deal: &[(usize, Block)], visit: &impl Fn(&mut Body<'b>, &Block)) {
    match deal {
        [] => {}
        [(end, block), ..] if *end == body.code().loops.threads => visit(body, block),
        [(end, block), rest @ ..] => {
            body.either(less(Expr::Thread, *end), |body| visit(body, block), |body| own_block(body, rest, visit))
        }
    }
}
