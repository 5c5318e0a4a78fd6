//! The elements of a quantised matrix, in primitives.

use super::Value;
use crate::{
    dtype::DType::{self, I64, U32},
    ir::{
        op::{MapOp, Merge},
        packing::{Packing, STRIP},
        unpacker::Unpacker,
    },
};

struct Gathers {
    packing: Packing,
    /// In one row.
    words: Value,
    /// Where each element's block starts.
    block: Value,
    lane: Value,
}

impl Unpacker for Gathers {
    type Value = Value;

    fn packing(&self) -> Packing {
        self.packing
    }

    fn lane(&self) -> Value {
        self.lane.clone()
    }

    fn word(&mut self, at: Value) -> Value {
        let address = &self.block + at.cast(I64);
        self.words.expand(&[address.shape[0], self.words.shape[1]]).gather(1, &address)
    }

    fn constant(&mut self, number: f64, dtype: DType) -> Value {
        Value::constant(number, &[], dtype, self.words.device)
    }

    fn map(&mut self, op: MapOp, operands: &[Value], dtype: DType) -> Value {
        Value::map(op, &Vec::from_iter(operands), dtype)
    }
}

impl Packing {
    /// `f32[rows, columns]`, from the inputs of an unpacking and an `i64[rows, 1]` of rows that are in range.
    pub fn rows(self, inputs: &[Value], rows: &Value, columns: usize) -> Value {
        let (words, counted) = (&inputs[0], Value::positions(columns, 1, 2, rows.device));
        let places = match inputs.get(1) {
            Some(order) => counted.scatter(1, &order.reshape(&[1, columns]), &counted, Merge::Replace),
            None => counted,
        };
        let split = |x: &Value, size: usize| [MapOp::Div, MapOp::Rem].map(|op| x.binary(op, &x.literal(size)));
        let ([strip, lane], [block, column]) = (split(rows, STRIP), split(&places, self.block()));
        let block = (strip * words.shape[1] as f64 + block) * words.shape[2] as f64;
        let words = words.reshape(&[1, words.numel()]);
        Gathers { packing: self, words, block, lane: lane.cast(U32) }.elements(&column.cast(U32), 1).remove(0)
    }
}
