//! 8-bit floats in other primitives: their codes, and the product of two scaled matrices.

use super::{Composite, Value};
use crate::{dtype::DType, fp8::Fp8, ir::op::MapOp};

/// `(a, b, scale, bias?)`: `a · bᵀ · scale + bias`, for matrices of 8-bit floats, all of which a `bf16` holds exactly.
pub(crate) static SCALED_MATMUL: Composite = Composite {
    name: "scaled matmul",
    expand: |x| {
        let [a, b] = [0, 1].map(|at| x[at].cast(DType::BF16));
        x[3..].iter().fold(a.matmul(&b.t(), None, DType::F32, false) * &x[2], |product, bias| product + bias.widened())
    },
};

impl Value {
    /// [`Fp8::nearest_finite`] of `f32`s, as `u8`s.
    pub fn nearest_finite(&self, format: Fp8) -> Value {
        let (least, bits) = (f64::from(format.least_exponent()), format.mantissa_bits());
        let is_number = self.binary(MapOp::Eq, self);
        let size = is_number.select(&self.unary(MapOp::Abs), &self.literal(0));
        let size = size.binary(MapOp::Min, &self.literal(format.greatest()));
        // Beside a power of two the logarithm may be off by one. Either binade then gives that power's code.
        let normal = size.binary(MapOp::Max, &self.literal(least.exp2()));
        let binade = (normal.unary(MapOp::Log2).unary(MapOp::Floor) - least).binary(MapOp::Max, &self.literal(0));
        let per_step = power_of_two(&(30.0 - &binade)) * (f64::from(bits) - least - 30.0).exp2();
        let code = binade * f64::from(1 << bits) + (size * per_step).unary(MapOp::Round);
        let is_negative = self.binary(MapOp::Lt, &self.literal(0));
        let is_negative = is_negative.binary(MapOp::Or, &(1.0 / self).binary(MapOp::Lt, &self.literal(0)));
        let signed = is_negative.select(&(&code + 128.0), &code);
        is_number.select(&signed, &self.literal(i32::from(Fp8::NAN))).cast(DType::U8)
    }

    /// The `f32`s that these `u8`s are the codes of.
    pub fn decoded(&self, format: Fp8) -> Value {
        let (code, steps) = (self.cast(DType::F32), f64::from(1 << format.mantissa_bits()));
        let is_negative = code.literal(128).binary(MapOp::Le, &code);
        let code = is_negative.select(&(&code - 128.0), &code);
        let binade = ((&code * steps.recip()).unary(MapOp::Floor) - 1.0).binary(MapOp::Max, &code.literal(0));
        let step = power_of_two(&binade) * (f64::from(format.least_exponent()).exp2() / steps);
        let mut size = (&code - binade * steps) * step;
        let beyond = match format {
            Fp8::E4M3 => &[(Fp8::NAN, f64::NAN)][..],
            Fp8::E5M2 => &[(Fp8::INFINITY.0, f64::INFINITY), (Fp8::INFINITY.0 + 1, f64::NAN)],
        };
        for &(first, number) in beyond {
            size = code.literal(i32::from(first)).binary(MapOp::Le, &code).select(&code.literal(number), &size);
        }
        is_negative.select(&size.unary(MapOp::Neg), &size)
    }
}

/// Exactly, for whole exponents from 0 to 30.
fn power_of_two(exponent: &Value) -> Value {
    let exponent = exponent.cast(DType::I32);
    Value::map(MapOp::Shl, &[&exponent.literal(1), &exponent], DType::I32).cast(DType::F32)
}
