//! Element types, their promotion, and single numbers.

use crate::fp8::Fp8;
use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements. Floats of 8 and 16 bits are computed and accumulated in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
    /// Up to ±448, where a cast saturates. It has NaN but no infinity.
    F8E4M3,
    /// Up to ±57,344, with infinities.
    F8E5M2,
}

use DType::*;

/// The kinds of dtype, in the order that promotion climbs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Category {
    Bool,
    Integer,
    Float,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Bool | U8 | I8 | F8E4M3 | F8E5M2 => 1,
            U16 | I16 | F16 | BF16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 => 8,
        }
    }

    /// Whether this is one of the floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self.category(), Category::Float)
    }

    pub(crate) const fn is_half(self) -> bool {
        matches!(self, F16 | BF16)
    }

    pub(crate) const fn fp8(self) -> Option<Fp8> {
        match self {
            F8E4M3 => Some(Fp8::E4M3),
            F8E5M2 => Some(Fp8::E5M2),
            _ => None,
        }
    }

    /// A kernel sees an 8-bit float as its code.
    pub(crate) const fn in_kernels(self) -> DType {
        if self.fp8().is_some() { U8 } else { self }
    }

    pub(crate) const fn is_unsigned(self) -> bool {
        matches!(self, U8 | U16 | U32 | U64)
    }

    pub(crate) fn is_integer(self) -> bool {
        self.category() == Category::Integer
    }

    pub(crate) const fn category(self) -> Category {
        match self {
            Bool => Category::Bool,
            F8E4M3 | F8E5M2 | F16 | BF16 | F32 | F64 => Category::Float,
            U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 => Category::Integer,
        }
    }

    /// The type that arithmetic on this one is done in.
    pub(crate) const fn computed_in(self) -> DType {
        if self.is_float() && self.size() < 4 { F32 } else { self }
    }

    /// The smallest type that holds both: PyTorch's rule, and NumPy's for the wide unsigned types.
    pub(crate) fn promote(self, other: DType) -> DType {
        if self == other {
            return self;
        }
        if self.category() != other.category() {
            return if self.category() > other.category() { self } else { other };
        }
        if self.is_float() && self.size() == other.size() {
            return F32;
        }
        if self.is_unsigned() == other.is_unsigned() {
            return if self.size() > other.size() { self } else { other };
        }
        let (unsigned, signed) = if self.is_unsigned() { (self, other) } else { (other, self) };
        match unsigned {
            _ if signed.size() > unsigned.size() => signed,
            U8 => I16,
            U16 => I32,
            U32 => I64,
            _ => F64,
        }
    }

    /// The least and the greatest value; for a float, the infinities.
    pub(crate) fn extremes(self) -> (Number, Number) {
        let bits = 8 * self.size() as u32;
        match self {
            Bool => (Number::Int(0), Number::Int(1)),
            F8E4M3 | F8E5M2 | F16 | BF16 | F32 | F64 => {
                (Number::Float(f64::NEG_INFINITY), Number::Float(f64::INFINITY))
            }
            U8 | U16 | U32 | U64 => (Number::Int(0), Number::Int((1 << bits) - 1)),
            I8 | I16 | I32 | I64 => (Number::Int(-(1 << (bits - 1))), Number::Int((1 << (bits - 1)) - 1)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Bool => "bool",
            U8 => "u8",
            U16 => "u16",
            U32 => "u32",
            U64 => "u64",
            I8 => "i8",
            I16 => "i16",
            I32 => "i32",
            I64 => "i64",
            F16 => "f16",
            BF16 => "bf16",
            F32 => "f32",
            F64 => "f64",
            F8E4M3 => "f8e4m3",
            F8E5M2 => "f8e5m2",
        })
    }
}

/// A number that has no dtype yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Number::Int(value) => value as f64,
            Number::Float(value) => value,
        }
    }

    /// The dtype of a tensor made from this number alone.
    pub(crate) fn default_dtype(self) -> DType {
        match self {
            Number::Int(_) => I64,
            Number::Float(_) => F32,
        }
    }

    /// The number cast to `dtype`, as a kernel holds it: halves as `f32`, 8-bit floats as their codes, integers extended to 64 bits.
    pub(crate) fn to_bits(self, dtype: DType) -> u64 {
        let float = self.to_f64();
        let integer = match self {
            Number::Int(value) => value,
            Number::Float(value) => value as i128,
        };
        match dtype {
            Bool => u64::from(float != 0.0),
            U8 => u64::from(integer as u8),
            U16 => u64::from(integer as u16),
            U32 => u64::from(integer as u32),
            U64 | I64 => integer as u64,
            I8 => integer as i8 as u64,
            I16 => integer as i16 as u64,
            I32 => integer as i32 as u64,
            F16 => f16::from_f32(float as f32).to_f32().to_bits().into(),
            BF16 => bf16::from_f32(float as f32).to_f32().to_bits().into(),
            F32 => (float as f32).to_bits().into(),
            F64 => float.to_bits(),
            F8E4M3 => Fp8::E4M3.code(float as f32).into(),
            F8E5M2 => Fp8::E5M2.code(float as f32).into(),
        }
    }

    /// The inverse of [`Number::to_bits`].
    #[cfg(feature = "onnx")]
    pub(crate) fn from_bits(bits: u64, dtype: DType) -> Number {
        match dtype {
            F64 => Number::Float(f64::from_bits(bits)),
            F16 | BF16 | F32 => Number::Float(f32::from_bits(bits as u32).into()),
            U64 => Number::Int(bits.into()),
            _ => Number::Int((bits as i64).into()),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Number::Int(value) => value.fmt(f),
            Number::Float(value) => value.fmt(f),
        }
    }
}

pub(crate) mod sealed {
    use super::{DType, Number};

    pub trait Element: bytemuck::NoUninit {
        const DTYPE: DType;
        /// The same bytes as a type for which every bit pattern is valid.
        type Raw: bytemuck::Pod;
        fn from_raw(raw: Vec<Self::Raw>) -> Vec<Self>;
        fn number(self) -> Number;
    }

    pub trait Scalar: Copy {
        fn to_number(self) -> Number;
    }
}

/// The Rust type of a [`DType`]'s elements.
pub trait Element: sealed::Element + Copy + Send + Sync + 'static {}

/// A Rust number that can stand beside a tensor: `f32`, `f64`, `i32`, `i64` or `usize`.
pub trait Scalar: sealed::Scalar {}

macro_rules! elements {
    ($variant:ident: $($element:ty => $dtype:ident),+) => {$(
        impl Element for $element {}
        impl sealed::Element for $element {
            const DTYPE: DType = $dtype;
            type Raw = Self;
            fn from_raw(raw: Vec<Self>) -> Vec<Self> {
                raw
            }
            fn number(self) -> Number {
                Number::$variant(self.into())
            }
        }
    )+};
}

elements!(Int: u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(Float: f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

impl Element for bool {}
impl sealed::Element for bool {
    const DTYPE: DType = Bool;
    type Raw = u8;
    fn from_raw(raw: Vec<u8>) -> Vec<bool> {
        raw.into_iter().map(|byte| byte != 0).collect()
    }
    fn number(self) -> Number {
        Number::Int(self.into())
    }
}

macro_rules! scalars {
    ($($scalar:ty => $variant:ident($wide:ty)),+) => {$(
        impl Scalar for $scalar {}
        impl sealed::Scalar for $scalar {
            fn to_number(self) -> Number {
                Number::$variant(self as $wide)
            }
        }
    )+};
}

scalars!(f32 => Float(f64), f64 => Float(f64), i32 => Int(i128), i64 => Int(i128), usize => Int(i128));

impl Scalar for Number {}
impl sealed::Scalar for Number {
    fn to_number(self) -> Number {
        self
    }
}

/// Evaluates the body with `$element` as the Rust type of a dtype. 8-bit floats have none, and are read as `f32`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        $crate::dtype::with_element!(@match $dtype, $element, $body;
            Bool bool, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64,
            F16 half::f16, BF16 half::bf16, F32 f32, F64 f64, F8E4M3 f32, F8E5M2 f32)
    };
    (@match $dtype:expr, $element:ident, $body:expr; $($variant:ident $rust:ty),+) => {
        match $dtype {
            $($crate::dtype::DType::$variant => {
                type $element = $rust;
                $body
            })+
        }
    };
}

pub(crate) use with_element;
