//! Quantised weights in a state dict.
//!
//! Within the crate one is a pending unpacking under its name. A user's state dict and a file have its words there, and
//! beside them `NAME_format` and any `NAME_order`.

use super::StateDict;
use crate::{
    DType, Error, Result, Tensor,
    ir::packing::{Packing, Zero},
    tensor::Packed,
};

pub(crate) const FORMAT: &str = "_format";
pub(crate) const ORDER: &str = "_order";
const ZEROS: [Zero; 3] = [Zero::Middle, Zero::Code, Zero::Offset];

/// As users see it.
pub(crate) fn spread(state: StateDict) -> StateDict {
    let mut spread = StateDict::new();
    for (name, x) in state {
        let Some(Packed { packing, shape: [rows, columns], words, order, .. }) = Packed::behind(&x) else {
            spread.insert(name, x);
            continue;
        };
        let zero = ZEROS.iter().position(|zero| *zero == packing.zero).expect("the table has each");
        let format = [rows, columns, packing.bits(), packing.group(), packing.has_steps.into(), zero];
        spread.insert(format!("{name}{FORMAT}"), Tensor::from_data(format.map(|number| number as i64).into(), [6]));
        spread.extend(order.map(|order| (format!("{name}{ORDER}"), order)));
        spread.insert(name, words);
    }
    spread
}

/// As the crate sees it.
pub(crate) fn fold(state: &StateDict) -> Result<StateDict> {
    let mut folded: StateDict = state.iter().map(|(name, x)| (name.clone(), x.clone().into_floats())).collect();
    for (name, words) in state.iter().filter(|(_, x)| x.dtype() == DType::U32) {
        let Some(format) = folded.remove(&format!("{name}{FORMAT}")) else { continue };
        let order = folded.remove(&format!("{name}{ORDER}"));
        let corrupt = |what: &str| Error::StateMismatch {
            missing: Vec::new(),
            unexpected: Vec::new(),
            misshapen: vec![format!("{name} {what}")],
        };
        folded.insert(name.clone(), checked(words.clone(), &format, order, corrupt)?.tensor());
    }
    Ok(folded)
}

/// The packing and the shape that a `NAME_format` says.
pub(crate) fn format_in(format: &Tensor) -> Result<Option<(Packing, [usize; 2])>> {
    if format.dtype() != DType::I64 || format.shape() != [6] {
        return Ok(None);
    }
    let read = |numbers: &[i64]| {
        let size = |at: usize| u32::try_from(numbers[at]).ok().filter(|&size| size > 0).map(|size| size as usize);
        let byte = |at: usize| u8::try_from(numbers[at]).ok();
        let (has_steps, zero) = (*[false, true].get(usize::from(byte(4)?))?, *ZEROS.get(usize::from(byte(5)?))?);
        let packing = Packing::new(byte(2)?, byte(3)?, has_steps, zero);
        packing.is_valid().then_some((packing, [size(0)?, size(1)?]))
    };
    Ok(read(&format.try_to_data()?))
}

/// Kernels trust all of this. `corrupt` is given what follows the weight's name.
pub(crate) fn checked(
    words: Tensor,
    format: &Tensor,
    order: Option<Tensor>,
    corrupt: impl Fn(&str) -> Error,
) -> Result<Packed> {
    let (packing, shape) = format_in(format)?.ok_or_else(|| corrupt("is quantised in an unknown format"))?;
    if words.dtype() != DType::U32 || words.shape() != packing.shape(shape) {
        return Err(corrupt(&format!("is {:?}, but its format needs u32{:?}", words.shape(), packing.shape(shape))));
    }
    if let Some(order) = &order {
        let mut columns = if order.dtype() == DType::I64 { order.try_to_data::<i64>()? } else { Vec::new() };
        columns.sort_unstable();
        if order.ndim() != 1 || !columns.into_iter().eq(0..shape[1] as i64) {
            return Err(corrupt("has an order that does not name each column once"));
        }
    }
    let order = order.map(|order| order.to(words.device()));
    let packed = Packed { packing, shape, dtype: DType::F32, words, order };
    if packed.is_finite()? { Ok(packed) } else { Err(corrupt("has a scale that is not finite")) }
}
