//! The main loop for `f32` on a warpgroup's tensor cores. Each element is split into three `bf16`s on its way to shared
//! memory, whose six largest products lose nothing that `f32` keeps.
//!
//! While one stage is multiplied, the next turn is split into the other, and the turn after that is fetched.

use super::{
    tensor_cores::{MainLoop, Pipeline},
    tiles::{Block, Walk},
};
use crate::{
    compiler::schedule::{
        arithmetic::{cast, less, select},
        body::Body,
        code::Writer,
    },
    dtype::DType::{BF16, Bool, F32},
    ir::{
        loops::{Expr, Memory, Space, Statement, Unroll},
        op::{Combiner, MapOp},
    },
};

pub(super) const SPLIT: Pipeline =
    Pipeline { tiles: STAGES * TERMS, residents: 1, run: |main, body| main.run_split(body) };

const STAGES: usize = 2;
const TERMS: usize = 3;
/// The terms of A and of B, the least products first, as tensor cores drop the low bits of a large sum.
const PAIRS: [[usize; 2]; 6] = [[0, 2], [1, 1], [2, 0], [0, 1], [1, 0], [0, 0]];

/// The splitting goes between so many of those, which leaves the fetches the time of the others.
const SHARING: usize = 3;

fn float(number: f32) -> Expr {
    Expr::Constant(number.to_bits().into(), F32)
}

fn map<const N: usize>(op: MapOp, operands: [&Expr; N]) -> Expr {
    Expr::Map(op, operands.map(Expr::clone).into(), if op.is_comparison() { Bool } else { F32 })
}

/// An infinity is the last term, which meets only the other side's first. So it is multiplied by no zero that is not there.
fn terms(body: &mut Body<'_>, x: Expr) -> [Expr; TERMS] {
    let x = body.name(x);
    let is_infinite = body.name(map(MapOp::Eq, [&map(MapOp::Abs, [&x]), &float(f32::INFINITY)]));
    let bound = body.name(select(is_infinite.clone(), float(1.0), float(half::bf16::MAX.to_f32()), F32));
    let first = body.name(cast(map(MapOp::Max, [&map(MapOp::Min, [&x, &bound]), &map(MapOp::Neg, [&bound])]), BF16));
    let rest = body.name(map(MapOp::Sub, [&x, &first]));
    let second = body.name(cast(select(is_infinite, float(0.0), rest.clone(), F32), BF16));
    let third = body.name(cast(map(MapOp::Sub, [&rest, &second]), BF16));
    [first, second, third]
}

impl MainLoop<'_> {
    fn run_split(&self, body: &mut Body<'_>) {
        let (place, depth, walk) = (self.place, self.place.tile.k, Walk::new(self.place, self.memories));
        let (deals, stage_size) = (walk.deal(body, 1), TERMS * self.tiles_size());
        let fetch = |body: &mut Body<'_>, turn: Expr| {
            let k = body.name(&place.start + turn * depth);
            body.when(less(&k, &place.end), |body| deals.each_block(body, &|body, block| walk.fetch(body, block, &k)));
        };
        body.when(less(&place.start, &place.end), |body| {
            fetch(body, 0.into());
            deals.each_block(body, &|body, block| self.share(body, block, &0.into()));
        });
        fetch(body, 1.into());

        // Tensor cores round toward zero, which would show after many turns. So each is summed apart.
        let own = body.declare(F32, Some(place.tile.n / 2));
        let turns = body.name((&place.end - &place.start + (depth - 1)) / depth);
        body.repeat([0.into(), turns.clone(), 1.into()], Unroll::By(1), |body, turn| {
            let [now, next] = [0, 1].map(|ahead| body.name((&turn + ahead) % STAGES * stage_size));
            body.push(Statement::WaitForCopies { pending: 0 });
            body.push(Statement::Barrier(Space::Shared));
            // Only a few products can wait their turn, so the splitting goes between them.
            for (at, pair) in PAIRS.into_iter().enumerate() {
                self.multiply(body, &now, (own, at > 0), pair);
                if at < SHARING {
                    let share = |body: &mut Body<'_>, block: &Block| self.share(body, block, &next);
                    body.when(less(&turn + 1, &turns), |body| deals.share_of_blocks(body, [at, SHARING], &share));
                }
                if at + 1 == SHARING {
                    fetch(body, &turn + 2);
                }
            }
            body.push(Statement::WaitForProducts { pending: 0, sums: vec![own] });
            body.unrolled(place.tile.n / 2, |body, at| {
                body.accumulate(&self.sum(&at), Combiner::Sum, Expr::Read(own, Some(Box::new(at))));
            });
        });
    }

    fn share(&self, body: &mut Body<'_>, block: &Block, stage: &Expr) {
        let address = self.address(body, block, 4, stage);
        let all = [0, 1, 2, 3].map(|lane| terms(body, block.element(0, lane)));
        for term in 0..TERMS {
            let vector = Expr::Vector(all.iter().map(|terms| terms[term].clone()).collect(), BF16);
            body.store(Memory::Shared(self.array, BF16), &address + term * self.tiles_size(), vector);
        }
    }
}
