//! Packs a matrix on the host, from the codes and scales of each row's blocks.

use super::{Tensor, packed::Packed};
use crate::{
    device::Device,
    dtype::DType,
    error::{Error, Result},
    ir::packing::{EACH_BYTE, Packing, STEPPED_BLOCK, STRIP, Zero},
    runtime,
};
use half::f16;
use rayon::prelude::*;

/// One row's share of a block. What its packing lacks is not read.
pub(crate) struct Block {
    pub codes: [u8; STEPPED_BLOCK],
    pub scale: f16,
    pub offset: f16,
    pub zero: u8,
    pub steps: [i8; 16],
    pub offset_steps: [i8; 16],
}

impl Block {
    const ZERO: Block =
        Block { codes: [0; _], scale: f16::ZERO, offset: f16::ZERO, zero: 0, steps: [0; _], offset_steps: [0; _] };

    fn write(&self, packing: Packing, lane: usize, words: &mut [u32]) {
        let fields = packing.fields();
        for (at, quad) in self.codes[..packing.block()].as_chunks().0.iter().enumerate() {
            let (codes, bit) = (u32::from_le_bytes(*quad) & (packing.mask() * EACH_BYTE), at * packing.bits());
            let (first, kept) = (bit / 8 * STRIP + lane, (0xff >> (bit % 8)) * EACH_BYTE);
            words[first] |= (codes & kept) << (bit % 8);
            if bit % 8 + packing.bits() > 8 {
                words[first + STRIP] |= (codes & !kept) >> (8 - bit % 8);
            }
        }
        let mut put = |start: usize, bits: usize, index: usize, number: u16| {
            words[start + index * bits / 32] |= u32::from(number) << (index * bits % 32);
        };
        put(fields.scale, 16, lane, self.scale.to_bits());
        match packing.zero {
            Zero::Middle => {}
            Zero::Code => put(fields.offset, 8, lane, self.zero.into()),
            Zero::Offset => put(fields.offset, 16, lane, self.offset.to_bits()),
        }
        let steps =
            [(fields.steps..fields.offset_steps, self.steps), (fields.offset_steps..fields.end, self.offset_steps)];
        for (place, steps) in steps {
            for (group, &step) in steps.iter().enumerate().take(4 * place.len() / STRIP) {
                put(place.start, 8, group * STRIP + lane, (step as u8).into());
            }
        }
    }
}

impl Packed {
    /// Of a matrix that is not empty. `fill` is given a row, the number of a block, and the block that it filled last.
    /// `refuse` makes the error for a scale or an offset that is not finite.
    pub fn new(
        packing: Packing,
        shape: [usize; 2],
        device: Device,
        fill: impl Fn(usize, usize, &mut Block) + Sync,
        refuse: impl FnOnce() -> Error,
    ) -> Result<Packed> {
        let sizes @ [strips, blocks, length] = packing.shape(shape);
        let mut words = bytemuck::try_zeroed_vec::<u32>(strips * blocks * length)
            .map_err(|()| runtime::out_of_host_memory(4 * strips * blocks * length))?;
        words.par_chunks_mut(blocks * length).enumerate().for_each(|(strip, words)| {
            let mut block = Block::ZERO;
            for (at, words) in words.chunks_mut(length).enumerate() {
                for row in strip * STRIP..shape[0].min((strip + 1) * STRIP) {
                    fill(row, at, &mut block);
                    block.write(packing, row % STRIP, words);
                }
            }
        });
        if !are_finite(packing, &words) {
            return Err(refuse());
        }
        let words = runtime::upload(bytemuck::cast_slice(&words), &sizes, DType::U32, None, device);
        words.check()?;
        Ok(Packed { packing, shape, dtype: DType::F32, words: Tensor::untracked(words), order: None })
    }

    /// Whether its scales and offsets are, as every kernel assumes.
    pub fn is_finite(&self) -> Result<bool> {
        Ok(are_finite(self.packing, &self.words.try_to_data()?))
    }
}

fn are_finite(packing: Packing, words: &[u32]) -> bool {
    let fields = packing.fields();
    let halves = fields.scale..if packing.zero == Zero::Offset { fields.steps } else { fields.offset };
    let mut halves = words.chunks(fields.end).flat_map(|block| bytemuck::cast_slice::<_, f16>(&block[halves.clone()]));
    halves.all(|half| half.is_finite())
}
