//! A block's attention, to its own tokens or to an encoder's.

use super::{
    norm::Norm,
    pass::{Memory, Pass},
    rotary::Rotation,
    spec::{Names, Spec},
};
use crate::{
    models::parts::{Init, Named, STD, module_of, named},
    nn::Hooks,
    prelude::*,
};

#[derive(Debug)]
pub(super) struct Attention {
    inputs: Vec<Named<Linear>>,
    output: Named<Linear>,
    /// Of each head's queries and keys, or none.
    norms: Vec<Named<Norm>>,
    mode: Mode,
    spec: Spec,
}

module_of!(Attention: [inputs], output, [norms], mode);

pub(super) fn projection(
    name: &str,
    sizes: [usize; 2],
    std: f64,
    bias: bool,
    spec: &Spec,
    init: Init,
) -> Named<Linear> {
    let mut layer = init.linear(sizes[0], sizes[1], std, bias);
    (layer.weight.is_saved_transposed, layer.lora.peft_name) = (spec.is_transposed, spec.peft_name);
    named(name, layer)
}

impl Attention {
    pub fn new(names: &Names, spec: &Spec, init: Init) -> Attention {
        let widths = [spec.heads, spec.kv_heads, spec.kv_heads].map(|heads| heads * spec.head_size);
        let input = |(part, name): (usize, &&str)| {
            let outputs = if names.inputs.len() == 1 { widths.iter().sum() } else { widths[part] };
            projection(name, [spec.width, outputs], STD, spec.biases[part], spec, init)
        };
        let norms = ["q_norm", "k_norm"].into_iter().filter(|_| spec.head_norms);
        Attention {
            inputs: names.inputs.iter().enumerate().map(input).collect(),
            output: projection(names.output, [widths[0], spec.width], spec.residual_std, spec.biases[3], spec, init),
            norms: norms.map(|name| Norm::new(name, spec.head_size, spec)).collect(),
            mode: Mode::new(),
            spec: *spec,
        }
    }

    pub fn among_tokens(&self, x: &Tensor, layer: usize, pass: &mut Pass) -> Tensor {
        let [q, k, v] = self.project(x, pass.tokens, pass.rotations.get(self.spec.rotation));
        let options = self.options(pass.options.clone());
        self.merge(match &mut pass.cache {
            Some(cache) => cache.attend_within(layer, [&q, &k, &v], options, self.spec.window),
            None => {
                let options = self.spec.window.into_iter().fold(options, AttentionOptions::sliding_window);
                scaled_dot_product_attention(&q, &k, &v, options.enable_gqa(true))
            }
        })
    }

    pub fn to_memory(&self, x: &Tensor, layer: usize, pass: &mut Pass) -> Tensor {
        let Memory { states, mask } = pass.memory.expect("a decoder with cross-attention is given a memory");
        let heads = |part: usize, x: &Tensor, tokens| self.heads(self.inputs[part].forward(x), part, tokens, None);
        let project = || -> Vec<Tensor> {
            let (flat, tokens) = (states.flatten(0, 1), [states.size(0), states.size(1)]);
            [1, 2].map(|part| heads(part, &flat, tokens)).into_iter().chain(mask.clone()).collect()
        };
        let known = pass.cache.as_mut().map_or_else(project, |cache| cache.remembered(layer, project).clone());
        let options = self.options(known.get(2).into_iter().fold(AttentionOptions::new(), AttentionOptions::mask));
        self.merge(scaled_dot_product_attention(&heads(0, x, pass.tokens), &known[0], &known[1], options))
    }

    fn options(&self, options: AttentionOptions) -> AttentionOptions {
        let options = self.spec.scale.into_iter().fold(options, AttentionOptions::scale);
        let options = self.spec.soft_cap.into_iter().fold(options, AttentionOptions::soft_cap);
        options.dropout(if self.mode.is_training() { self.spec.attention_dropout } else { 0.0 })
    }

    /// The queries, keys and values, each `[batch, heads, time, features]`.
    fn project(&self, x: &Tensor, tokens @ [batch, time]: [usize; 2], rotation: Option<&Rotation>) -> [Tensor; 3] {
        let Spec { heads, kv_heads, head_size, .. } = self.spec;
        let [packed] = &self.inputs[..] else {
            return [0, 1, 2].map(|part| self.heads(self.inputs[part].forward(x), part, tokens, rotation));
        };
        let packed = by_head(&packed.forward(x), [batch, time, heads + 2 * kv_heads, head_size]);
        [(0, 0, heads), (1, heads, kv_heads), (2, heads + kv_heads, kv_heads)].map(|(part, start, count)| {
            let own = packed.narrow(1, start, count);
            if rotation.is_some() { self.heads(own.transpose(1, 2), part, tokens, rotation) } else { own }
        })
    }

    /// From a projection's output, whose elements are in the order of `[batch, time, heads, features]`.
    fn heads(&self, x: Tensor, part: usize, [batch, time]: [usize; 2], rotation: Option<&Rotation>) -> Tensor {
        let shape = [batch, time, if part == 0 { self.spec.heads } else { self.spec.kv_heads }, self.spec.head_size];
        let x = self.norms.get(part).into_iter().fold(x, |x, norm| norm.forward(&x.reshape(shape)));
        by_head(&rotation.filter(|_| part < 2).into_iter().fold(x, |x, turn| turn.apply(&x, shape)), shape)
    }

    fn merge(&self, mixed: Tensor) -> Tensor {
        let flat = (mixed.size(0) * mixed.size(2), mixed.size(1) * mixed.size(3));
        let by_token = if mixed.size(2) == 1 { mixed } else { mixed.transpose(1, 2) };
        Hooks::of(self.hook_key()).apply(self.output.forward(&by_token.reshape(flat)))
    }
}

/// As `[batch, heads, time, features]`. One token needs no transpose, and decoding waits for the host to record each op.
fn by_head(x: &Tensor, shape @ [batch, time, heads, features]: [usize; 4]) -> Tensor {
    if time == 1 { x.reshape([batch, heads, 1, features]) } else { x.reshape(shape).transpose(1, 2) }
}
