//! A thread's reading of a quantised matrix.

use crate::{
    compiler::schedule::{
        arithmetic::cast,
        code::{Writer, load},
    },
    dtype::{DType, Number},
    ir::{
        loops::{Expr, Memory},
        op::MapOp,
        packing::{Packing, STRIP},
        unpacker::{Unpacker, with},
    },
};

/// The words, and how many blocks a strip has.
pub(super) struct Weight<'a> {
    pub packing: Packing,
    pub memory: Memory,
    pub blocks: &'a Expr,
}

/// One row of one block.
pub(super) struct Row<'a, W> {
    writer: &'a mut W,
    packing: Packing,
    memory: Memory,
    block: Expr,
    lane: Expr,
}

impl Weight<'_> {
    /// The address of the block that has this column of a strip.
    pub fn block(&self, strip: &Expr, column: &Expr) -> Expr {
        (strip * self.blocks + column / self.packing.block()) * self.packing.fields().end
    }

    pub fn row<'a, W: Writer>(&self, writer: &'a mut W, block: Expr, lane: Expr) -> Row<'a, W> {
        let (block, lane) = (writer.name(block), writer.name(cast(lane, DType::U32)));
        Row { writer, packing: self.packing, memory: self.memory, block, lane }
    }

    /// Four `f32`s of a row, from a column on that is a multiple of four.
    pub fn four(&self, writer: &mut impl Writer, row: &Expr, column: &Expr) -> Vec<Expr> {
        let within = writer.name(cast(column % self.packing.block(), DType::U32));
        self.row(writer, self.block(&(row / STRIP), column), row % STRIP).elements(&within, 4)
    }
}

impl<W: Writer> Unpacker for Row<'_, W> {
    type Value = Expr;

    fn packing(&self) -> Packing {
        self.packing
    }

    fn lane(&self) -> Expr {
        self.lane.clone()
    }

    fn word(&mut self, at: Expr) -> Expr {
        let at = cast(at, self.writer.code().loops.index);
        self.writer.name(load(self.memory, &self.block + at))
    }

    fn constant(&mut self, number: f64, dtype: DType) -> Expr {
        Expr::Constant(Number::Float(number).to_bits(dtype), dtype)
    }

    /// With no conversion from an integer, which is slow. Read as normal, a subnormal number is half the least normal one
    /// and half of itself.
    fn half(&mut self, bits: &Expr) -> Expr {
        let (magnitude, is_positive) = (with(self, MapOp::And, bits, 0x7fff), with(self, MapOp::Lt, bits, 0x8000));
        let moved = with(self, MapOp::Shl, &magnitude, 13);
        let normal = Expr::FromBits(Box::new(with(self, MapOp::Add, &moved, (127 - 15) << 23)));
        let [two, least] = [2.0, -2f64.powi(-14)].map(|number| self.constant(number, DType::F32));
        let subnormal = Expr::Fma(Box::new([normal.clone(), two, least]));
        let size = self.map(MapOp::Min, &[normal, subnormal], DType::F32);
        let negative = self.map(MapOp::Neg, std::slice::from_ref(&size), DType::F32);
        self.map(MapOp::Select, &[is_positive, size, negative], DType::F32)
    }

    fn map(&mut self, op: MapOp, operands: &[Expr], dtype: DType) -> Expr {
        self.writer.name(Expr::Map(op, operands.to_vec(), dtype))
    }
}
