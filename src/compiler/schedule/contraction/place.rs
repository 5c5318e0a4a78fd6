//! A workgroup's place in a tiled product: its tile of the result, its part of the sum, and the group that those are in.

use super::{
    epilogue::{Epilogue, Run},
    product::{Addresses, Groups, Product, Sizes},
    tiling::{Tile, Tiling},
};
use crate::{
    compiler::schedule::{
        arithmetic::{TRUE, and, apply, cast, less, min, select},
        body::Body,
        code::{Writer, load},
    },
    ir::{
        loops::{Expr, IndexOp, Memory, Unroll},
        op::{Grouping, MapOp},
    },
};

pub(super) struct Place<'a> {
    pub product: &'a Product,
    pub tile: Tile,
    pub epilogue: &'a Epilogue,
    addresses: Addresses<Expr>,
    part: Expr,
    pub batch: Expr,
    /// The tile's first row and column.
    pub corner: [Expr; 2],
    /// Of the result's rows, or of its group's.
    row_end: Expr,
    /// Of its part of the sum.
    pub start: Expr,
    pub end: Expr,
    /// No tile passes the edge of the result, and no turn the end of the sum.
    pub is_whole: [bool; 2],
}

fn uniform(body: &mut Body<'_>, value: Expr) -> Expr {
    body.name(Expr::Uniform(Box::new(value)))
}

/// Ends are checked, but a wrong one is only reported. So none may lie before the `earlier` one.
fn end_of(body: &mut Body<'_>, ends: Memory, group: Expr, earlier: Expr) -> Expr {
    let index = body.index_type();
    body.name(Expr::Map(MapOp::Max, vec![cast(load(ends, group), index), earlier], index))
}

/// The group, the first row and the end of the rows of a tile, when each group starts a new one. The rows after the last
/// group count as one more, and so do the tiles that are left over, which have no rows.
fn among_groups(
    body: &mut Body<'_>,
    (ends, count): (Memory, &Expr),
    rows: &Expr,
    tile: Expr,
    height: usize,
) -> [Expr; 3] {
    let index = body.index_type();
    let found = [count.clone(), 0.into(), 0.into()].map(|first| body.mutable(index, first));
    let [start, tiles_left] = [0.into(), tile].map(|first| body.mutable(index, first));
    body.repeat([0.into(), count + 1, 1.into()], Unroll::By(8), |body, group| {
        let end = end_of(body, ends, min(&group, count - 1), start.clone());
        let end = body.name(select(less(&group, count), end, rows.clone(), index));
        let tiles = body.name((&end - &start + (height - 1)) / height);
        body.when(apply(IndexOp::Inside, &tiles_left, &tiles), |body| {
            let own = [group, &start + &tiles_left * height, end.clone()];
            found.iter().zip(own).for_each(|(found, own)| body.set(found, own));
        });
        body.set(&tiles_left, &tiles_left - tiles);
        body.set(&start, end);
    });
    found.map(|found| uniform(body, found))
}

impl<'a> Place<'a> {
    /// That of a workgroup which takes one tile.
    pub fn new(
        body: &mut Body<'_>,
        product: &'a Product,
        (tiling, tile): (Tiling, Tile),
        epilogue: &'a Epilogue,
    ) -> Place<'a> {
        let Sizes { batches, n, .. } = product.sizes;
        let mut part = Expr::Workgroup;
        let [column, row, batch] = [n.div_ceil(tile.n), product.row_tiles(tile.m), batches].map(|count| {
            let count = body.size_parameter(count);
            let digit = body.name(&part % &count);
            part = body.name(&part / count);
            digit
        });
        Place::at(body, product, (tiling, tile), epilogue, [part, batch, row, column])
    }

    /// The row and the column are counted in tiles.
    pub fn at(
        body: &mut Body<'_>,
        product: &'a Product,
        (tiling, tile): (Tiling, Tile),
        epilogue: &'a Epilogue,
        [part, mut batch, row, column]: [Expr; 4],
    ) -> Place<'a> {
        let Sizes { m, n, k, .. } = product.sizes;
        let [mut length, mut last] = [tiling.part_length, k].map(|size| body.size_parameter(size));
        let (mut first, mut top, mut row_end) = (Expr::Int(0), &row * tile.m, epilogue.m.clone());
        let mut is_whole = [m % tile.m + n % tile.n, k % tile.k].map(|rest| rest == 0 && !product.is_dynamic);
        match product.groups.zip(epilogue.ends) {
            None => {}
            Some((Groups { grouping: Grouping::Rows, count, .. }, ends)) => {
                let count = body.size_parameter(count);
                [batch, top, row_end] = among_groups(body, (ends, &count), &epilogue.m, row, tile.m);
                last = body.name(select(less(&batch, &count), last, 0.into(), body.index_type()));
                (batch, is_whole[0]) = (body.name(min(batch, count - 1)), false);
            }
            Some((Groups { grouping: Grouping::Terms, .. }, ends)) => {
                let earlier = end_of(body, ends, &batch - min(&batch, 1), 0.into());
                first = uniform(body, earlier * min(&batch, 1));
                let end = end_of(body, ends, batch.clone(), first.clone());
                let whole_turns = body.size_parameter(tiling.parts * tile.k);
                last = uniform(body, end);
                (length, is_whole[1]) = (body.name((&last - &first + &whole_turns - 1) / whole_turns * tile.k), false);
            }
        }
        let start = body.name(first + &part * &length);
        // With no terms left, a part still looks at its first.
        let end = if product.groups.is_some() {
            Expr::Map(MapOp::Max, vec![last, start.clone()], body.index_type())
        } else {
            last
        };
        let (end, addresses) = (body.name(min(&start + length, end)), product.addresses(body));
        let corner = [body.name(top), body.name(column * tile.n)];
        Place { product, tile, epilogue, addresses, part, batch, corner, row_end, start, end, is_whole }
    }

    /// The line and the `k` of the vector that lies so far across memory and along it in a turn's tile of A (side 0) or of B,
    /// and whether there is such a term.
    pub fn spot(&self, body: &mut Body<'_>, side: usize, [outer, inner]: [Expr; 2], first_k: &Expr) -> [Expr; 3] {
        let (factor, lines) = (self.product.factors[side], [&self.epilogue.m, &self.epilogue.n][side]);
        let (line, k, run) = if factor.along_k { (outer, inner, 1) } else { (inner, outer, factor.lanes) };
        // A line past the edge repeats the last, since its sums are dropped. But terms past the end must be zeros.
        let line = &self.corner[side] + line;
        let line = body.name(if self.is_whole[0] { line } else { min(line, lines - run) });
        let k = body.name(first_k + k);
        let is_term = if self.is_whole[1] { TRUE } else { less(&k, &self.end) };
        [line, k, is_term]
    }

    /// The address of that vector, and whether there is one.
    pub fn find(&self, body: &mut Body<'_>, side: usize, place: [Expr; 2], first_k: &Expr) -> (Expr, Expr) {
        let [line, k, is_term] = self.spot(body, side, place, first_k);
        let (address, exists) = self.addresses.find(body, side, [&self.batch, &line, &k]);
        (address, if is_term == TRUE { exists } else { and(is_term, exists) })
    }

    /// The runs of the sums from this row and column of the tile on.
    pub fn runs(&self, body: &mut Body<'_>, [row, column]: [Expr; 2], sums: &[Expr]) -> Vec<Run> {
        let (row, column) = (body.name(&self.corner[0] + row), body.name(&self.corner[1] + column));
        let row_end = (!self.is_whole[0]).then_some(&self.row_end);
        self.epilogue.runs([&self.part, &self.batch, &row, &column], sums, row_end)
    }
}
