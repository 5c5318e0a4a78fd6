//! How a quantised matrix lies in memory. Each element is `scale · code + offset`, and a group of columns shares those two.
//!
//! The matrix is padded to whole strips of 16 rows and whole blocks of columns, and is held as `u32[strips, blocks, words]`.
//! Everything in a block has the strip's 16 rows side by side, so that a vector or a subgroup reads it at once:
//!
//! | Field | For each row |
//! |---|---|
//! | Codes | Four dense streams of bits, the lowest first: one in each byte of its words. Column `c` is in stream `c % 4` |
//! | Scale | An `f16` |
//! | Offset | An `f16`, a zero's `u8`, or nothing: see [`Zero`] |
//! | Steps | With steps, an `i8` for each group that multiplies the scale, and then likewise for any offset |

use std::fmt;

/// The rows of a strip.
pub(crate) const STRIP: usize = 16;
/// The columns whose codes lie at one place in the four streams.
pub(crate) const QUAD: usize = 4;
/// Times a byte, it gives a word of four such.
pub(crate) const EACH_BYTE: u32 = 0x0101_0101;
/// The columns of a block that has steps. Any other is one group.
pub(crate) const STEPPED_BLOCK: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    /// From 2 to 8.
    pub bits: u8,
    /// 32, 64 or 128 columns. With steps, 16 or 32.
    pub group: u8,
    pub has_steps: bool,
    pub zero: Zero,
    /// A product may round its other factor to 8 bits. It is no part of the layout.
    pub may_round: bool,
}

/// What gives the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Zero {
    /// The code with only its highest bit set stands for zero.
    Middle,
    /// Each block says which code does. It has no steps.
    Code,
    /// It is stored.
    Offset,
}

/// Where a block's fields start, in words.
#[derive(Clone, Copy)]
pub(crate) struct Fields {
    pub scale: usize,
    pub offset: usize,
    pub steps: usize,
    pub offset_steps: usize,
    pub end: usize,
}

impl Packing {
    pub const fn new(bits: u8, group: u8, has_steps: bool, zero: Zero) -> Packing {
        Packing { bits, group, has_steps, zero, may_round: false }
    }

    pub fn is_valid(self) -> bool {
        let groups: &[u8] = if self.has_steps { &[16, 32] } else { &[32, 64, 128] };
        (2..=8).contains(&self.bits) && groups.contains(&self.group) && !(self.has_steps && self.zero == Zero::Code)
    }

    pub fn bits(self) -> usize {
        self.bits.into()
    }

    pub fn group(self) -> usize {
        self.group.into()
    }

    /// Its columns.
    pub fn block(self) -> usize {
        if self.has_steps { STEPPED_BLOCK } else { self.group() }
    }

    pub fn mask(self) -> u32 {
        (1 << self.bits) - 1
    }

    pub fn fields(self) -> Fields {
        let (halves, bytes) = (STRIP / 2, STRIP / 4);
        let steps = if self.has_steps { self.block() / self.group() * bytes } else { 0 };
        let (offset, offset_steps) = match self.zero {
            Zero::Middle => (0, 0),
            Zero::Code => (bytes, 0),
            Zero::Offset => (halves, steps),
        };
        let scale = self.block() * self.bits() / 32 * STRIP;
        let end = scale + halves + offset;
        Fields { scale, offset: scale + halves, steps: end, offset_steps: end + steps, end: end + steps + offset_steps }
    }

    /// That of the words of such a matrix.
    pub fn shape(self, [rows, columns]: [usize; 2]) -> [usize; 3] {
        [rows.div_ceil(STRIP), columns.div_ceil(self.block()), self.fields().end]
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bits by {}{}", self.bits, self.group, if self.may_round { ", may round" } else { "" })
    }
}
