//! The main loop on tensor cores for halves times a quantised matrix, which is unpacked on its way to shared memory.
//!
//! While one stage is multiplied, the next turn goes into the other.

use super::{
    tensor_cores::{MainLoop, Pipeline},
    tiles::{Walk, width},
};
use crate::{
    compiler::schedule::{arithmetic::less, body::Body, code::Writer},
    ir::loops::{Expr, Memory, Space, Statement, Unroll},
};

const STAGES: usize = 2;

pub(super) const UNPACKED: Pipeline =
    Pipeline { tiles: STAGES, residents: 2, run: |main, body| main.run_unpacked(body) };

impl MainLoop<'_> {
    fn run_unpacked(&self, body: &mut Body<'_>) {
        let (place, depth, walk) = (self.place, self.place.tile.k, Walk::new(self.place, self.memories));
        let (deals, dtype) = (walk.deal(body, 1), place.product.dtype());
        let turns = body.name((&place.end - &place.start + (depth - 1)) / depth);
        // The first turn only fills a stage, and the last only multiplies.
        body.repeat([0.into(), &turns + 1, 1.into()], Unroll::By(1), |body, turn| {
            let [next, now] = [0, 1].map(|ahead| body.name((&turn + ahead) % STAGES * self.tiles_size()));
            body.when(less(0, &turn), |body| self.multiply(body, &now, (self.sums, true), [0, 0]));
            body.when(less(&turn, &turns), |body| {
                let k: Expr = body.name(&place.start + &turn * depth);
                deals.each_block(body, &|body, block| walk.fetch(body, block, &k));
                deals.each_block(body, &|body, block| {
                    let address = self.address(body, block, width(place.product.factors[block.side]), &next);
                    body.store(Memory::Shared(self.array, dtype), address, block.vector(0, dtype));
                });
            });
            self.wait_for_products(body);
            body.push(Statement::WaitForCopies { pending: 0 });
            body.push(Statement::Barrier(Space::Shared));
        });
    }
}
