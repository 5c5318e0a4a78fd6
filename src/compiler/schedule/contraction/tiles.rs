//! A workgroup's walk along the sum of a tiled product. Each turn's tiles of the operands are fetched into registers
//! while the turn before is multiplied.

use super::{
    place::Place,
    product::{Factor, Packed},
    unpack::Weight,
};
use crate::{
    compiler::schedule::{
        arithmetic::{TRUE, cast, less},
        body::Body,
        code::Writer,
    },
    dtype::DType,
    ir::loops::{Caching, Expr, Memory, Space, Statement, Type, Unroll, VariableId},
};

pub(super) struct Walk<'a> {
    pub place: &'a Place<'a>,
    memories: [Memory; 2],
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

/// All of a turn's.
pub(super) struct Deals(Vec<Deal>);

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
    pub fn new(place: &'a Place<'a>, memories: [Memory; 2]) -> Walk<'a> {
        Walk { place, memories }
    }

    /// The main loop. Blocks have `height` lines. `share` puts one in shared memory, and `multiply` uses the tiles there.
    ///
    /// A second copy of the tiles would save a barrier each turn, but kernels that have one are slower on NVIDIA's Vulkan. So are
    /// those whose fetches cross from one turn to the next.
    pub fn run<'b>(
        &self,
        body: &mut Body<'b>,
        height: usize,
        share: impl Fn(&mut Body<'b>, &Block),
        multiply: impl FnOnce(&mut Body<'b>),
    ) {
        let (deals, depth) = (self.deal(body, height), self.place.tile.k);
        let (start, end) = (&self.place.start, &self.place.end);
        body.repeat([start.clone(), end + depth, depth.into()], Unroll::By(1), |body, k| {
            body.when(less(&k, end), |body| deals.each_block(body, &|body, block| self.fetch(body, block, &k)));
            body.when(less(start, &k), multiply);
            body.push(Statement::Barrier(Space::Shared));
            deals.each_block(body, &share);
            body.push(Statement::Barrier(Space::Shared));
        });
    }

    /// Deals out the blocks of A and then those of B. Neighbouring threads take neighbours in memory.
    pub fn deal(&self, body: &mut Body<'_>, height: usize) -> Deals {
        let (threads, dtype) = (body.code().loops.threads, self.place.product.dtype());
        let (mut deals, mut first): (Vec<Deal>, usize) = (Vec::new(), 0);
        for (side, (factor, lines)) in
            self.place.product.factors.into_iter().zip([self.place.tile.m, self.place.tile.n]).enumerate()
        {
            let across = (if factor.along_k { self.place.tile.k } else { lines } / width(factor)) as i64;
            let end = first + lines * self.place.tile.k / (height * width(factor));
            for deal in first / threads..end.div_ceil(threads) {
                let offset = (deal * threads) as i64 - first as i64;
                let index = Expr::Thread + Expr::Int(offset.rem_euclid(across));
                let outer = body.name(&index / Expr::Int(across) + Expr::Int(offset.div_euclid(across)));
                let inner = body.name(index % Expr::Int(across));
                deals.resize_with(deal + 1, Vec::new);
                // A thread has one block of a deal, so A's registers serve B too.
                let is_alike = self.place.product.factors[0].lanes == factor.lanes;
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
        Deals(deals)
    }

    pub fn fetch(&self, body: &mut Body<'_>, block: &Block, first_k: &Expr) {
        let (side, factor, dtype) = (block.side, self.place.product.factors[block.side], self.place.product.dtype());
        let (memory, lanes) = (self.memories[side], factor.lanes);
        for (at, registers) in block.registers.iter().enumerate() {
            for (lane, &register) in registers.iter().enumerate() {
                let (outer, inner) = (&block.outer * block.registers.len() + at, &block.inner * width(factor) + lane);
                let (register, packed) = (Expr::Read(register, None), self.place.product.packed.filter(|_| side == 1));
                let put = |body: &mut Body<'_>, exists: Expr, value: &dyn Fn(&mut Body<'_>) -> Expr| {
                    if exists != TRUE {
                        let zero = Expr::Constant(0, dtype);
                        body.set(&register, if lanes == 1 { zero } else { Expr::Vector(vec![zero; lanes], dtype) });
                    }
                    body.when(exists, |body| {
                        let value = value(body);
                        body.set(&register, value);
                    });
                };
                let Some(Packed { packing, is_backward, blocks }) = packed else {
                    let (address, exists) = self.place.find(body, side, [outer, inner], first_k);
                    let value = Expr::Load { memory, address: Box::new(address), lanes, caching: Caching::Kept };
                    put(body, exists, &|_| value.clone());
                    continue;
                };
                let [line, k, is_term] = self.place.spot(body, side, [outer, inner], first_k);
                let (row, column) = if is_backward { (k, line) } else { (line, k) };
                let weight = Weight { packing, memory, blocks: &blocks.into() };
                put(body, is_term, &|body| {
                    let fours = (0..lanes).step_by(4).flat_map(|first| weight.four(body, &row, &(&column + first)));
                    Expr::Vector(fours.map(|element| cast(element, dtype)).collect(), dtype)
                });
            }
        }
    }
}

impl Deals {
    pub fn each_block<'b>(&self, body: &mut Body<'b>, visit: &impl Fn(&mut Body<'b>, &Block)) {
        self.share_of_blocks(body, [0, 1], visit);
    }

    /// The blocks in one of so many shares.
    pub fn share_of_blocks<'b>(
        &self,
        body: &mut Body<'b>,
        [at, count]: [usize; 2],
        visit: &impl Fn(&mut Body<'b>, &Block),
    ) {
        let [start, end] = [at, at + 1].map(|at| (at * self.0.len()).div_ceil(count));
        self.0[start..end].iter().for_each(|deal| own_block(body, deal, visit));
    }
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
