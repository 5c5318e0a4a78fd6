//! The two formats of 8-bit floats.

/// A sign, an exponent and a mantissa, with subnormals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fp8 {
    /// It has no infinity, and its last code is NaN.
    E4M3,
    /// The high byte of an `f16`.
    E5M2,
}

impl Fp8 {
    /// Without a sign.
    pub const NAN: u8 = 0x7f;
    /// The code of `E5M2`'s infinity, and the least magnitude that rounds to it.
    pub const INFINITY: (u8, f64) = (0x7c, 61440.0);

    pub const fn mantissa_bits(self) -> i32 {
        match self {
            Fp8::E4M3 => 3,
            Fp8::E5M2 => 2,
        }
    }

    /// That of the least normal number.
    pub const fn least_exponent(self) -> i32 {
        match self {
            Fp8::E4M3 => -6,
            Fp8::E5M2 => -14,
        }
    }

    pub const fn greatest(self) -> f64 {
        match self {
            Fp8::E4M3 => 448.0,
            Fp8::E5M2 => 57344.0,
        }
    }

    /// The code of the nearest finite number, or of NaN. A tie goes to the even one.
    pub fn nearest_finite(self, x: f32) -> u8 {
        if x.is_nan() {
            return Fp8::NAN;
        }
        let size = x.abs().min(self.greatest() as f32);
        let exponent = ((size.to_bits() >> 23) as i32 - 127).max(self.least_exponent());
        let steps = (size * 2f32.powi(self.mantissa_bits() - exponent)).round_ties_even() as i32;
        (((exponent - self.least_exponent()) << self.mantissa_bits()) + steps) as u8
            | u8::from(x.is_sign_negative()) << 7
    }

    /// What a cast gives: `E4M3` saturates, and `E5M2` overflows.
    pub fn code(self, x: f32) -> u8 {
        self.nearest_finite(x) + u8::from(self == Fp8::E5M2 && f64::from(x.abs()) >= Fp8::INFINITY.1)
    }
}
