//! The layers of GPTQ and AWQ folders, in which a weight is `scale · (code − zero)`.

use crate::{
    DType, Device, Error, Result, Tensor,
    io::Config,
    ir::packing::{Packing, Zero},
    tensor::{Block, Packed},
};
use half::f16;

/// What [`save`](super::save) calls its own.
pub(super) const OWN_METHOD: &str = "oxyfuse";
/// After a layer's name: its codes, zeros and scales, and perhaps the group of each input.
pub(super) const PARTS: [&str; 4] = ["qweight", "qzeros", "scales", "g_idx"];

#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// Codes are packed along the inputs. Its first format stores each zero less one.
    Gptq { added: u8 },
    /// Codes are packed along the outputs, the even ones of each eight first.
    Awq,
}

#[derive(Clone, Copy)]
pub(super) struct Scheme {
    method: Method,
    bits: usize,
    /// Without one, a whole row is a group.
    group_size: Option<usize>,
}

impl Scheme {
    /// Nothing, if the folder has no such layers.
    pub fn read(file: &Config) -> Result<Option<Scheme>> {
        let Some(given) = file.section("quantization_config")? else { return Ok(None) };
        let lowercase = |key: &str, known: &[&'static str]| {
            let find = |text: &str| known.iter().copied().find(|name| name.eq_ignore_ascii_case(text));
            given.text(key, format_args!("one of the supported {known:?}"), find)
        };
        let (method, widths): (_, &[i64]) = match given.one_of("quant_method", None, &["gptq", "awq", OWN_METHOD])? {
            "gptq" => {
                let formats = ["gptq", "gptq_v2"];
                let format = lowercase("checkpoint_format", &formats)?.or(lowercase("format", &formats)?);
                (Method::Gptq { added: (format != Some("gptq_v2")).into() }, &[2, 3, 4, 8])
            }
            "awq" => {
                ["version", "format", "checkpoint_format"]
                    .iter()
                    .try_for_each(|key| lowercase(key, &["gemm"]).map(drop))?;
                given.get("zero_point", "true", |flag| (*flag == crate::io::Json::Bool(true)).then_some(()))?;
                (Method::Awq, &[4])
            }
            _ => return Ok(None),
        };
        ["dynamic", "is_marlin_format", "rotation", "adapter"].iter().try_for_each(|key| given.absent(key))?;
        let bits = given.need("bits", Config::integer)?;
        if !widths.contains(&bits) {
            return Err(
                given.error(format_args!("quantization_config.bits is {bits}, but it must be one of {widths:?}"))
            );
        }
        let is_whole = given.integer("group_size")? == Some(-1);
        let group_size = if is_whole { None } else { Some(given.size("group_size")?.unwrap_or(128)) };
        Ok(Some(Scheme { method, bits: bits as usize, group_size }))
    }

    /// That of the weight, from that of its codes.
    pub fn shape(self, codes: &[usize]) -> Option<[usize; 2]> {
        let unpacked = |words: usize| words.checked_mul(32).map(|bits| bits / self.bits);
        let &[down @ (1..), across @ (1..)] = codes else { return None };
        Some(if self.method == Method::Awq { [unpacked(across)?, down] } else { [across, unpacked(down)?] })
    }

    /// From the layer's [`PARTS`] on the CPU. `refuse` is given what follows its name.
    pub fn pack(
        self,
        [codes, zeros, scales]: [Tensor; 3],
        groups: Option<Tensor>,
        device: Device,
        refuse: impl Fn(&str) -> Error,
    ) -> Result<Packed> {
        let shape @ [outputs, inputs] = self.shape(codes.shape()).expect("it was checked");
        let size = self.group_size.unwrap_or(inputs);
        let (count, across) = (inputs.div_ceil(size), (outputs * self.bits).div_ceil(32));
        let are_words = [&codes, &zeros].iter().all(|x| x.dtype() == DType::I32) && scales.dtype().is_float();
        if !are_words || zeros.shape() != [count, across] || scales.shape() != [count, outputs] {
            return Err(refuse(&format!(
                "needs i32 codes, i32 zeros of {:?} and scales of {:?}",
                [count, across],
                [count, outputs]
            )));
        }
        let groups: Vec<usize> = match groups {
            Some(given) => given.try_to_data::<i64>()?.into_iter().map(|group| group as usize).collect(),
            None => (0..inputs).map(|input| input / size).collect(),
        };
        if groups.len() != inputs || groups.iter().any(|&group| group >= count) {
            return Err(refuse(&format!(
                "needs a g_idx with one of its {count} groups for each of its {inputs} inputs"
            )));
        }
        let mut order = Vec::from_iter(0..inputs);
        order.sort_by_key(|&input| groups[input]);
        let fits = |&size: &u8| order.chunks(size.into()).all(|own| groups[own[0]] == groups[own[own.len() - 1]]);
        let Some(group) = [128, 64, 32].into_iter().find(fits) else {
            return Err(refuse("has groups that are no multiple of 32 inputs, which are not supported"));
        };

        let (codes, zeros, scales) =
            (codes.try_to_data::<i32>()?, zeros.try_to_data::<i32>()?, scales.try_to_data::<f16>()?);
        let packing = Packing::new(self.bits as u8, group, false, Zero::Code);
        // The field at an index in a stream of words that are so far apart.
        let field = |words: &[i32], step: usize, index: usize| {
            let [low, high] =
                [0, self.bits - 1].map(|bit| u64::from(words[(index * self.bits + bit) / 32 * step] as u32));
            ((high << 32 | low) >> (index * self.bits % 32)) as u8
        };
        let fill = |output: usize, at: usize, block: &mut Block| {
            let own = &order[at * packing.block()..inputs.min((at + 1) * packing.block())];
            let (group, interleaved) = (groups[own[0]], output / 8 * 8 + output % 2 * 4 + output % 8 / 2);
            block.scale = scales[group * outputs + output];
            block.zero = packing.mask() as u8
                & match self.method {
                    Method::Gptq { added } => field(&zeros[group * across..], 1, output).wrapping_add(added),
                    Method::Awq => field(&zeros[group * across..], 1, interleaved),
                };
            for (code, &input) in block.codes.iter_mut().zip(own) {
                *code = match self.method {
                    Method::Gptq { .. } => field(&codes[output..], outputs, input),
                    Method::Awq => field(&codes[input * across..], 1, interleaved),
                };
            }
        };
        let packed = Packed::new(packing, shape, device, fill, || refuse("has a scale that is no finite f16"))?;
        let order = (!order.is_sorted())
            .then(|| Tensor::from_data(order.iter().map(|&input| input as i64).collect(), [inputs]));
        Packed { order, ..packed }.to(device)
    }
}
