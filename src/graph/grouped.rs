//! The grouped matmul, and its form as one batched matmul: each group is padded to whole tiles of rows, and each tile gets
//! its group's matrix.

use super::{Op, Value};
use crate::{
    dtype::DType,
    ir::op::{Axes, Combiner, Grouping, MapOp},
    layout::{self, Sizes},
};
use smallvec::smallvec;

/// Where the rows of the groups lie among the tiles.
struct Tiles<'a> {
    rows: usize,
    count: usize,
    height: usize,
    /// By group: its rows, and its tiles.
    starts: Value,
    ends: &'a Value,
    first_tiles: Value,
    tile_ends: Value,
    ticket: &'a Value,
}

impl Value {
    pub fn grouped_matmul(&self, other: &Value, ends: &Value, grouping: Grouping, tf32: bool) -> Value {
        let shape: Sizes = match grouping {
            Grouping::Rows => smallvec![self.shape[0], other.shape[2]],
            Grouping::Terms => smallvec![ends.numel(), self.shape[1], other.shape[1]],
        };
        if self.numel() == 0 || other.numel() == 0 || ends.numel() == 0 {
            return Value::constant(0, &shape, self.dtype, self.device);
        }
        let inputs = smallvec![self.clone(), other.clone(), ends.clone()];
        Value::record(Op::GroupedMatmul { grouping, tf32 }, inputs, shape, self.dtype)
    }
}

impl Grouping {
    /// The last operand is the ticket under which a bad index is reported.
    pub fn decompose(self, [a, b, ends, ticket]: [&Value; 4], tf32: bool) -> Value {
        let tiles = Tiles::new(a.shape[0], ends, ticket);
        let groups = tiles.group_of(&tiles.tile_ends, &positions(tiles.count, ends));
        match self {
            Grouping::Rows => {
                let products = tiles.padded(a, &groups).matmul(&tiles.pick(b, &groups), None, a.dtype, tf32);
                tiles.unpadded(&products)
            }
            Grouping::Terms => {
                let wide = a.dtype.computed_in();
                let products = tiles.padded(a, &groups).t().matmul(&tiles.padded(b, &groups), None, wide, tf32);
                let shape = layout::resized(&products.shape, 0, ends.numel());
                let index = groups.reshape(&[tiles.count, 1, 1]).expand(&products.shape);
                let inputs = smallvec![Value::constant(0, &shape, wide, a.device), index, products, ticket.clone()];
                Value::record(Op::Scatter { dim: 0, add: true }, inputs, shape, wide).cast(a.dtype)
            }
        }
    }
}

fn positions(count: usize, like: &Value) -> Value {
    Value::positions(count, 0, 1, like.device)
}

impl<'a> Tiles<'a> {
    /// At half of a mean group, the padding adds at most half to the work, and a matrix is copied three times in the mean.
    fn new(rows: usize, ends: &'a Value, ticket: &'a Value) -> Tiles<'a> {
        let groups = ends.numel();
        let height = (rows / (2 * groups)).max(1);
        let height = if height > 8 { height.next_multiple_of(8) } else { height };
        let (starts, number) = (ends.slice(0, -1, 1, groups), |number: usize| ends.literal(number));
        let tile_ends = ((ends - &starts + number(height - 1)) / number(height)).scan(Combiner::Sum, 0);
        let (count, first_tiles) = ((rows + groups * (height - 1)) / height, tile_ends.slice(0, -1, 1, groups));
        Tiles { rows, count, height, starts, ends, first_tiles, tile_ends, ticket }
    }

    /// The slices of `source` that a vector names.
    fn pick(&self, source: &Value, index: &Value) -> Value {
        let shape = layout::resized(&source.shape, 0, index.numel());
        let index = index.reshape(&layout::resized(&vec![1; shape.len()], 0, shape[0])).expand(&shape);
        Value::record(Op::Gather { dim: 0 }, smallvec![source.clone(), index, self.ticket.clone()], shape, source.dtype)
    }

    /// What is past the last end counts among the last group.
    fn group_of(&self, ends: &Value, places: &Value) -> Value {
        let is_past = ends.binary(MapOp::Le, &places.reshape(&[places.numel(), 1]));
        let passed = is_past.cast(DType::I64).reduce(Combiner::Sum, Axes::one(1)).reshape(&places.shape);
        passed.binary(MapOp::Min, &passed.literal(ends.numel() - 1))
    }

    /// `[tiles, height, columns]`, given each tile's group.
    fn padded(&self, matrix: &Value, groups: &Value) -> Value {
        let of_group = |table: &Value| self.pick(table, groups).reshape(&[self.count, 1]);
        let within = positions(self.count, matrix).reshape(&[self.count, 1]) - of_group(&self.first_tiles);
        let rows = of_group(&self.starts) + &within * within.literal(self.height) + positions(self.height, matrix);
        let is_real = rows.binary(MapOp::Lt, &of_group(self.ends));
        self.pick_or_zero(matrix, &rows, &is_real).reshape(&[self.count, self.height, matrix.shape[1]])
    }

    fn unpadded(&self, tiles: &Value) -> Value {
        let rows = positions(self.rows, tiles);
        let groups = self.group_of(self.ends, &rows);
        let of_group = |table: &Value| self.pick(table, &groups);
        let places = of_group(&self.first_tiles) * rows.literal(self.height) + &rows - of_group(&self.starts);
        let is_real = rows.binary(MapOp::Lt, &of_group(self.ends));
        self.pick_or_zero(&tiles.reshape(&[self.count * self.height, tiles.shape[2]]), &places, &is_real)
    }

    fn pick_or_zero(&self, matrix: &Value, rows: &Value, is_real: &Value) -> Value {
        let picked = self.pick(matrix, &is_real.select(rows, &rows.literal(0)));
        is_real.reshape(&[rows.numel(), 1]).select(&picked, &Value::constant(0, &[], matrix.dtype, matrix.device))
    }
}
