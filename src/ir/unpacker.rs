//! The formula from a quantised matrix's words to its elements.

use super::{
    op::MapOp,
    packing::{EACH_BYTE, Packing, QUAD, STRIP, Zero},
};
use crate::dtype::DType::{self, Bool, F32, U32};

/// Spells the unpacking of one row of a block, on whole tensors or in a thread's registers. Positions are `u32`s.
pub(crate) trait Unpacker {
    type Value: Clone;

    fn packing(&self) -> Packing;
    /// The row's place in its strip.
    fn lane(&self) -> Self::Value;
    fn word(&mut self, at: Self::Value) -> Self::Value;
    fn constant(&mut self, number: f64, dtype: DType) -> Self::Value;
    fn map(&mut self, op: MapOp, operands: &[Self::Value], dtype: DType) -> Self::Value;

    /// A finite `f16` from its bits. Scales are often subnormal, which a GPU's own conversion may take for zero.
    fn half(&mut self, bits: &Self::Value) -> Self::Value {
        half(self, bits)
    }

    /// The elements from a column on, which is a multiple of their count: one or four.
    fn elements(&mut self, column: &Self::Value, count: usize) -> Vec<Self::Value> {
        let (packing, bits) = (self.packing(), self.packing().bits());
        let group = with(self, MapOp::Div, column, packing.group());
        let [scale, offset] = self.scale_and_offset(&group);
        let quad = with(self, MapOp::Div, column, QUAD);
        let first = with(self, MapOp::Mul, &quad, bits);
        let (low, shift) = (word_with(self, &first), with(self, MapOp::And, &first, 7));
        let mut window = self.map(MapOp::Shr, &[low, shift.clone()], U32);
        if !8usize.is_multiple_of(bits) {
            // Where that is the same word, its bits land above those of the code.
            let last = with(self, MapOp::Add, &first, bits - 1);
            let (high, [width, byte]) = (word_with(self, &last), [8.0, 255.0].map(|number| self.constant(number, U32)));
            let rest = self.map(MapOp::Sub, &[width, shift.clone()], U32);
            let (high, kept) = (self.map(MapOp::Shl, &[high, rest], U32), self.map(MapOp::Shr, &[byte, shift], U32));
            let kept = with(self, MapOp::Mul, &kept, EACH_BYTE as usize);
            let differences = self.map(MapOp::Xor, &[window, high.clone()], U32);
            let differences = self.map(MapOp::And, &[differences, kept], U32);
            window = self.map(MapOp::Xor, &[high, differences], U32);
        }
        if count < QUAD {
            let byte = with(self, MapOp::And, column, QUAD - 1);
            let shift = with(self, MapOp::Mul, &byte, 8);
            window = self.map(MapOp::Shr, &[window, shift], U32);
        }
        let element = |at: usize| {
            let code = with(self, MapOp::Shr, &window, 8 * at);
            let code = with(self, MapOp::And, &code, packing.mask() as usize);
            let code = self.map(MapOp::Cast, &[code], F32);
            let scaled = self.map(MapOp::Mul, &[scale.clone(), code], F32);
            self.map(MapOp::Add, &[scaled, offset.clone()], F32)
        };
        (0..count).map(element).collect()
    }

    /// As `f32`s.
    fn scale_and_offset(&mut self, group: &Self::Value) -> [Self::Value; 2] {
        let (packing, fields) = (self.packing(), self.packing().fields());
        let scale = stepped(self, [fields.scale, fields.steps], group);
        let zero = match packing.zero {
            Zero::Offset => return [scale, stepped(self, [fields.offset, fields.offset_steps], group)],
            Zero::Middle => self.constant(f64::from(1 << (packing.bits - 1)), F32),
            Zero::Code => {
                let code = field(self, fields.offset, 8, &self.lane());
                self.map(MapOp::Cast, &[code], F32)
            }
        };
        let below = self.map(MapOp::Mul, &[scale.clone(), zero], F32);
        [scale, self.map(MapOp::Neg, &[below], F32)]
    }
}

pub(crate) fn with<U: Unpacker + ?Sized>(unpacker: &mut U, op: MapOp, value: &U::Value, number: usize) -> U::Value {
    let number = unpacker.constant(number as f64, U32);
    unpacker.map(op, &[value.clone(), number], if op.is_comparison() { Bool } else { U32 })
}

/// The word that has this bit of the row's streams.
fn word_with<U: Unpacker + ?Sized>(unpacker: &mut U, bit: &U::Value) -> U::Value {
    let index = with(unpacker, MapOp::Shr, bit, 3);
    let first = with(unpacker, MapOp::Mul, &index, STRIP);
    let at = unpacker.map(MapOp::Add, &[first, unpacker.lane()], U32);
    unpacker.word(at)
}

/// One of the numbers of so many bits that lie from the word `start` on.
fn field<U: Unpacker + ?Sized>(unpacker: &mut U, start: usize, bits: usize, index: &U::Value) -> U::Value {
    let bit = with(unpacker, MapOp::Mul, index, bits);
    let at = with(unpacker, MapOp::Shr, &bit, 5);
    let (at, shift) = (with(unpacker, MapOp::Add, &at, start), with(unpacker, MapOp::And, &bit, 31));
    let word = unpacker.word(at);
    let shifted = unpacker.map(MapOp::Shr, &[word, shift], U32);
    with(unpacker, MapOp::And, &shifted, (1 << bits) - 1)
}

/// The row's `f16` in one field, times its group's step in the other.
fn stepped<U: Unpacker + ?Sized>(unpacker: &mut U, [halves, steps]: [usize; 2], group: &U::Value) -> U::Value {
    let bits = field(unpacker, halves, 16, &unpacker.lane());
    let number = unpacker.half(&bits);
    if !unpacker.packing().has_steps {
        return number;
    }
    let first = with(unpacker, MapOp::Mul, group, STRIP);
    let index = unpacker.map(MapOp::Add, &[first, unpacker.lane()], U32);
    let byte = field(unpacker, steps, 8, &index);
    let raised = with(unpacker, MapOp::Xor, &byte, 128);
    let (raised, middle) = (unpacker.map(MapOp::Cast, &[raised], F32), unpacker.constant(128.0, F32));
    let step = unpacker.map(MapOp::Sub, &[raised, middle], F32);
    unpacker.map(MapOp::Mul, &[number, step], F32)
}

fn half<U: Unpacker + ?Sized>(unpacker: &mut U, bits: &U::Value) -> U::Value {
    let magnitude = with(unpacker, MapOp::And, bits, 0x7fff);
    let exponent = with(unpacker, MapOp::Shr, &magnitude, 10);
    let exponent = with(unpacker, MapOp::Max, &exponent, 1);
    let exponent = with(unpacker, MapOp::Sub, &exponent, 1);
    let above = with(unpacker, MapOp::Shl, &exponent, 10);
    let (digits, one) = (unpacker.map(MapOp::Sub, &[magnitude, above], U32), unpacker.constant(1.0, U32));
    let power = unpacker.map(MapOp::Shl, &[one, exponent], U32);
    let factors = [digits, power].map(|factor| unpacker.map(MapOp::Cast, &[factor], F32));
    let (units, is_positive) = (unpacker.map(MapOp::Mul, &factors, F32), with(unpacker, MapOp::Lt, bits, 0x8000));
    let [up, down] = [1.0, -1.0].map(|sign: f64| unpacker.constant(sign / f64::from(1 << 24), F32));
    let unit = unpacker.map(MapOp::Select, &[is_positive, up, down], F32);
    unpacker.map(MapOp::Mul, &[units, unit], F32)
}
