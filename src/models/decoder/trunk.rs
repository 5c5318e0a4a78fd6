//! A decoder without its head.

use super::{design::Design, families::Kind, portable::rewrite_rope, stored};
use crate::{
    models::{
        Inputs, ModelConfig,
        parts::{Init, Named, module_of, named},
        pretrained::Weights,
        transformer::{Frequencies, Norm, Pass, Stack},
    },
    prelude::*,
};

#[derive(Debug)]
pub(in crate::models) struct Decoder {
    pub tokens: Named<Embedding>,
    positions: Option<Named<Embedding>>,
    stack: Stack,
    frequencies: Vec<Frequencies>,
    kind: Kind,
    pub context: usize,
    is_causal: bool,
}

module_of!(Decoder: tokens, positions, stack);

impl Design {
    /// For a model whose trunk has this name.
    pub fn weights(&self, trunk: &str) -> Result<Weights> {
        let trunk = if trunk.is_empty() { String::new() } else { format!("{trunk}.") };
        Weights::open(&self.file, self.layers, |name| stored::role(self.family.kind, &trunk, name))
    }

    pub fn config(&self) -> Result<ModelConfig> {
        let mut config = ModelConfig::read(&self.given)?;
        rewrite_rope(&mut config, self.family.kind);
        // `transformers` 4 knows each family's count of experts by one name alone.
        if let Some(experts) = self.spec.experts {
            config.set("num_experts", experts.count);
            config.set("num_local_experts", experts.count);
        }
        Ok(config)
    }
}

impl Decoder {
    pub fn new(design: Design, init: Init) -> Result<Decoder> {
        let (Design { vocab, context, spec, is_causal, .. }, kind) = (&design, design.family.kind);
        let [tokens, blocks, norm] =
            if kind == Kind::Gpt2 { ["wte", "h", "ln_f"] } else { ["embed_tokens", "layers", "norm"] };
        let tokens = named(tokens, init.embedding(*vocab, spec.width, design.padding));
        let positions = (kind == Kind::Gpt2).then(|| named("wpe", init.embedding(*context, spec.width, None)));
        let mut stack = Stack::new(blocks, design.specs()?, init);
        (stack.norm, stack.dropout[0]) = (Some(Norm::new(norm, spec.width, spec)), design.embedding_dropout);
        Ok(Decoder {
            tokens,
            positions,
            stack,
            kind,
            context: *context,
            is_causal: *is_causal,
            frequencies: design.frequencies,
        })
    }

    pub fn stored(&self, state: StateDict) -> StateDict {
        stored::stored(self.kind, state)
    }

    /// `[batch · time, width]`
    #[track_caller]
    pub fn run(&self, inputs: &Inputs, pass: &mut Pass) -> Tensor {
        let [_, time] = inputs.tokens(self.positions.as_ref().map(|_| self.context));
        let positions = (!self.frequencies.is_empty()).then(|| {
            let counted = || Tensor::from_data((0..time as i64).collect(), [1, time]).to(inputs.ids.device());
            inputs.positions.clone().unwrap_or_else(counted)
        });
        let embedded =
            self.positions.iter().fold(self.embed(&inputs.ids), |x, table| x + inputs.look_up_positions(table));
        if let Some(positions) = positions {
            // Only frequencies that depend on the length are worth a wait for the device.
            let is_read =
                inputs.positions.is_some() && self.frequencies.iter().any(|own| own.turning_point().is_some());
            let length = if is_read { positions.max().item() as usize + 1 } else { time };
            pass.rotations = self.frequencies.iter().map(|own| own.rotation(&positions, length)).collect();
        }
        (pass.tokens, pass.options) = ([inputs.ids.size(0), time], inputs.attention(self.is_causal));
        self.stack.run_flat(embedded, pass)
    }

    /// `[batch, width]`, for the last of the tokens that follow those in the cache.
    pub fn run_next(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let again = match &mut cache.paged {
            // Sequences of all lengths share a step and their pages, so they must all have the same frequencies.
            Some(paged) => {
                paged.limit = self.frequencies.iter().filter_map(Frequencies::turning_point).min();
                None
            }
            None => self.tokens_to_redo(ids, cache),
        };
        let ids = again.as_ref().unwrap_or(ids);
        let positions = cache.advance_with(ids, self.is_causal);
        let embedded = self.positions.iter().fold(self.embed(ids), |x, table| x + table.forward(&positions));
        let rotations = self.frequencies.iter().map(|own| own.rotation(&positions, cache.longest())).collect();
        let mut pass = Pass { tokens: [ids.size(0), ids.size(1)], rotations, cache: Some(cache), ..Pass::default() };
        self.stack.run_for_last(embedded, &mut pass)
    }

    /// Phi-3 reads a whole text again once that outgrows its short frequencies, as the cached keys were turned by those.
    /// Likewise once it is cut back.
    fn tokens_to_redo(&self, ids: &Tensor, cache: &mut KvCache) -> Option<Tensor> {
        let short = self.frequencies.first()?.turning_point().filter(|_| self.kind == Kind::Phi3)?;
        let (start, end) = (cache.len(), cache.len() + ids.size(1));
        if start > short {
            return None;
        }
        let is_stale = start > 0 && end.max(cache.reached()) > short;
        let known = &mut cache.remembered(0, || vec![Tensor::full([ids.size(0), short], 0).to(ids.device())])[0];
        *known = known.slice_assign((.., start..end.min(short)), ids.narrow(1, 0, end.min(short) - start));
        if !is_stale {
            return None;
        }
        let all = Tensor::cat(&[&known.narrow(1, 0, start), ids], 1);
        cache.truncate(0);
        Some(all)
    }

    fn embed(&self, ids: &Tensor) -> Tensor {
        let x = self.tokens.forward(ids);
        if !matches!(self.kind, Kind::Gemma2 | Kind::Gemma3) {
            return x;
        }
        // Gemma was trained with the factor rounded to its dtype.
        let factor = (x.size(-1) as f64).sqrt();
        match x.dtype() {
            DType::BF16 => x * bf16::from_f64(factor).to_f64(),
            DType::F16 => x * f16::from_f64(factor).to_f64(),
            _ => x * factor,
        }
    }
}
