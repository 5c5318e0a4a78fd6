//! GGUF's types, and how each of its blocks becomes one of ours with the same values.

use crate::{
    DType,
    ir::packing::{Packing, Zero},
    tensor::Block,
};
use half::f16;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Plain(DType),
    Blocks { packing: Packing, bytes: usize, read: fn(&[u8], &mut Block) },
}

/// By number. Those that are gone have no name.
const NAMES: &str = "F32 F16 Q4_0 Q4_1   Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL \
    IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16    TQ1_0 TQ2_0    MXFP4 NVFP4";

impl Kind {
    /// Its error follows the tensor's name.
    pub fn of(number: u32) -> Result<Kind, String> {
        let blocks = |bits, steps: Option<u8>, zero, bytes, read| {
            let packing = Packing::new(bits, steps.unwrap_or(32), steps.is_some(), zero);
            Kind::Blocks { packing, bytes, read }
        };
        Ok(match NAMES.split(' ').nth(number as usize).unwrap_or_default() {
            "F16" => Kind::Plain(DType::F16),
            "BF16" => Kind::Plain(DType::BF16),
            "F32" => Kind::Plain(DType::F32),
            "F64" => Kind::Plain(DType::F64),
            "I8" => Kind::Plain(DType::I8),
            "I16" => Kind::Plain(DType::I16),
            "I32" => Kind::Plain(DType::I32),
            "I64" => Kind::Plain(DType::I64),
            "Q4_0" => blocks(4, None, Zero::Middle, 18, small::<false, false> as fn(&[u8], &mut Block)),
            "Q4_1" => blocks(4, None, Zero::Offset, 20, small::<true, false>),
            "Q5_0" => blocks(5, None, Zero::Middle, 22, small::<false, true>),
            "Q5_1" => blocks(5, None, Zero::Offset, 24, small::<true, true>),
            "Q8_0" => blocks(8, None, Zero::Middle, 34, q8),
            "Q2_K" => blocks(2, Some(16), Zero::Offset, 84, q2_k),
            "Q3_K" => blocks(3, Some(16), Zero::Middle, 110, q3_k),
            "Q4_K" => blocks(4, Some(32), Zero::Offset, 144, q4_k),
            "Q5_K" => blocks(5, Some(32), Zero::Offset, 176, q5_k),
            "Q6_K" => blocks(6, Some(16), Zero::Middle, 210, q6_k),
            "" => return Err(format!("has the unknown type {number}")),
            name => {
                return Err(format!("is {name}, which is not read. Get a file in Q8_0, Q4_0 to Q5_1, or Q2_K to Q6_K"));
            }
        })
    }
}

fn half(bytes: &[u8]) -> f16 {
    f16::from_le_bytes([bytes[0], bytes[1]])
}

/// Adds a field of so many bits to each code, at a shift. Each run of bytes holds that many codes in its lowest field,
/// the next as many in the field above, and so on.
fn planes(codes: &mut [u8], bytes: &[u8], run: usize, [bits, shift]: [usize; 2]) {
    let fields = bytes.chunks(run).flat_map(|bytes| (0..8).step_by(bits).map(move |low| (bytes, low)));
    for (codes, (bytes, low)) in codes.chunks_mut(run).zip(fields) {
        for (code, byte) in codes.iter_mut().zip(bytes) {
            *code = if shift == 0 { 0 } else { *code } | (byte >> low & ((1 << bits) - 1)) << shift;
        }
    }
}

fn small<const HAS_OFFSET: bool, const HAS_FIFTH: bool>(bytes: &[u8], block: &mut Block) {
    let (head, nibbles) = bytes.split_at(bytes.len() - 16);
    block.scale = half(head);
    if HAS_OFFSET {
        block.offset = half(&head[2..]);
    }
    planes(&mut block.codes, nibbles, 16, [4, 0]);
    if HAS_FIFTH {
        planes(&mut block.codes, &head[head.len() - 4..], 1, [1, 4]);
    }
}

fn q8(bytes: &[u8], block: &mut Block) {
    block.scale = half(bytes);
    block.codes.iter_mut().zip(&bytes[2..]).for_each(|(code, signed)| *code = signed ^ 128);
}

fn q2_k(bytes: &[u8], block: &mut Block) {
    (block.scale, block.offset) = (half(&bytes[80..]), -half(&bytes[82..]));
    for (group, both) in bytes[..16].iter().enumerate() {
        (block.steps[group], block.offset_steps[group]) = ((both & 15) as i8, (both >> 4) as i8);
    }
    planes(&mut block.codes, &bytes[16..80], 32, [2, 0]);
}

fn q3_k(bytes: &[u8], block: &mut Block) {
    let mut steps = [0; 16];
    planes(&mut steps, &bytes[96..104], 8, [4, 0]);
    planes(&mut steps, &bytes[104..108], 4, [2, 4]);
    (block.scale, block.steps) = (half(&bytes[108..]), steps.map(|step| step as i8 - 32));
    planes(&mut block.codes, &bytes[32..96], 32, [2, 0]);
    planes(&mut block.codes, &bytes[..32], 32, [1, 2]);
}

/// Its steps have six bits. Those of the last four groups are cut in two.
fn q4_k(bytes: &[u8], block: &mut Block) {
    (block.scale, block.offset) = (half(bytes), -half(&bytes[2..]));
    for group in 0..4 {
        for (steps, whole, low) in [(&mut block.steps, 4, 0), (&mut block.offset_steps, 8, 4)] {
            steps[group] = (bytes[whole + group] & 63) as i8;
            steps[4 + group] = (bytes[12 + group] >> low & 15 | bytes[whole + group] >> 6 << 4) as i8;
        }
    }
    planes(&mut block.codes, &bytes[bytes.len() - 128..], 32, [4, 0]);
}

fn q5_k(bytes: &[u8], block: &mut Block) {
    q4_k(bytes, block);
    planes(&mut block.codes, &bytes[16..48], 32, [1, 4]);
}

fn q6_k(bytes: &[u8], block: &mut Block) {
    (block.scale, block.steps) = (half(&bytes[208..]), std::array::from_fn(|group| bytes[192 + group] as i8));
    planes(&mut block.codes, &bytes[..128], 64, [4, 0]);
    planes(&mut block.codes, &bytes[128..192], 32, [2, 4]);
}
