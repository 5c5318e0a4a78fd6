//! Rounding a model's weights to a few bits.

use super::module::{Leaf, Module, walk};
use crate::{
    Error, Result, Tensor,
    ir::packing::{Packing, Zero},
    tensor::{Block, Packed},
};
use half::f16;
use rustc_hash::FxHashMap;

/// How [`quantize`] rounds a weight: each group of a row's elements gets evenly spaced levels, from its least to its greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Quantization(Packing);

impl Quantization {
    /// With groups of 64. A group takes four more bytes, for its scale and its offset.
    ///
    /// # Panics
    /// Unless there are from 2 to 8 bits.
    #[track_caller]
    pub fn bits(bits: u8) -> Quantization {
        assert!((2..=8).contains(&bits), "Quantization::bits: there must be from 2 to 8, not {bits}");
        Quantization(Packing::new(bits, 64, false, Zero::Offset))
    }

    /// Smaller groups are more exact.
    ///
    /// # Panics
    /// Unless it is 32, 64 or 128.
    #[track_caller]
    pub fn group_size(self, size: usize) -> Quantization {
        assert!([32, 64, 128].contains(&size), "group_size: it must be 32, 64 or 128, not {size}");
        Quantization(Packing { group: size as u8, ..self.0 })
    }

    /// The weights that it applies to, by name, each with its own.
    pub(crate) fn of_weights(self, model: &(impl Module + ?Sized)) -> Vec<(String, super::Param, Quantization)> {
        let mut is_whole = FxHashMap::default();
        walk(&model, |_, leaf| {
            if let Leaf::Linear { weight, slot } = leaf {
                *is_whole.entry(weight.identity()).or_insert(true) &= slot.rows.is_none();
            }
        });
        let chosen = model.named_parameters().into_iter().filter(|(_, weight)| {
            (weight.is_also_head || is_whole.get(&weight.identity()) == Some(&true)) && weight.tensor().numel() > 0
        });
        // An embedding's errors reach every layer.
        let own = |is_embedding| if is_embedding { Quantization(Packing { bits: 8, ..self.0 }) } else { self };
        chosen.map(|(name, weight)| (name, weight.clone(), own(weight.is_also_head))).collect()
    }

    /// One that is quantised already stays as it is.
    pub(crate) fn apply(self, name: &str, weight: &Tensor) -> Result<Packed> {
        if let Some(packed) = Packed::behind(weight) {
            return Ok(packed);
        }
        let (Quantization(packing), shape @ [_, columns]) = (self, [weight.size(0), weight.size(1)]);
        let elements = weight.try_to_data::<f32>()?;
        let fill = |row: usize, at: usize, block: &mut Block| {
            let row = &elements[row * columns..][..columns];
            round(&row[at * packing.block()..columns.min((at + 1) * packing.block())], packing.mask() as f32, block);
        };
        let refuse = || Error::Quantization { name: name.to_owned() };
        Ok(Packed { dtype: weight.dtype(), ..Packed::new(packing, shape, weight.device(), fill, refuse)? })
    }
}

/// The scale and the offset are rounded first, and outwards, so that the levels reach every element.
fn round(elements: &[f32], top: f32, block: &mut Block) {
    let (least, most) = elements.iter().fold((f32::MAX, f32::MIN), |(least, most), &x| (least.min(x), most.max(x)));
    block.offset = -at_least(-least);
    let offset = block.offset.to_f32();
    block.scale = if elements.iter().any(|x| x.is_nan()) { f16::NAN } else { at_least((most - offset) / top) };
    let scale = block.scale.to_f32();
    block.codes.iter_mut().zip(elements).for_each(|(code, x)| *code = ((x - offset) / scale + 0.5) as u8);
}

fn at_least(x: f32) -> f16 {
    let nearest = f16::from_f32(x);
    match (nearest.to_f32() < x, nearest.is_sign_positive()) {
        (false, _) => nearest,
        (true, true) => f16::from_bits(nearest.to_bits() + 1),
        (true, false) => f16::from_bits(nearest.to_bits() - 1),
    }
}

/// Quantises and freezes the weight of each [`Linear`](super::Linear) in a model, or in one of its
/// [parts](Module::submodule). An embedding that also gives a language model's logits gets 8 bits. On an error nothing changes.
///
/// The model moves, saves and takes [`Lora`](crate::Lora) adapters as before. A weight that is thawed, set or merged with its
/// adapter is made of floats again.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let (layer, x) = (Linear::new(256, 64), Tensor::randn([3, 256]));
/// let exact = layer.forward(&x);
/// quantize(&layer, Quantization::bits(8))?;
/// assert!((layer.forward(&x) - exact).abs().max().item() < 0.02);
/// # Ok::<(), Error>(())
/// ```
pub fn quantize(model: &(impl Module + ?Sized), quantization: Quantization) -> Result<()> {
    let weights = quantization.of_weights(model);
    let packed = weights.iter().map(|(name, weight, own)| own.apply(name, &weight.tensor()));
    for ((_, weight, _), packed) in weights.iter().zip(packed.collect::<Result<Vec<_>>>()?) {
        weight.set_grad(None);
        weight.replace(&packed.tensor());
    }
    Ok(())
}

/// Lets a model's quantised layers round their inputs to 8 bits, as llama.cpp does, or stops that. Each 32 share a scale.
///
/// It makes decoding quicker on an x86 CPU with AVX2, and applies there to products with up to 8 rows. The setting is not saved.
pub fn round_activations(model: &(impl Module + ?Sized), may_round: bool) {
    for weight in model.parameters() {
        if let Some(packed) = Packed::behind(&weight.tensor()) {
            weight.replace(&Packed { packing: Packing { may_round, ..packed.packing }, ..packed }.tensor());
        }
    }
}
