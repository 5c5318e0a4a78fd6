//! A block's feed-forward network: plain, gated, or a mixture of experts.

use super::{attention::projection, pass::Pass, spec::Spec};
use crate::{
    models::parts::{Init, Named, STD, module_of},
    nn::Hooks,
    prelude::*,
};

#[derive(Debug)]
pub(super) struct FeedForward {
    layers: Layers,
    mode: Mode,
    spec: Spec,
}

module_of!(FeedForward: layers, mode);

#[derive(Debug)]
enum Layers {
    /// The inputs' projections, and then the output's.
    Dense(Vec<Named<Linear>>),
    Experts(Box<MixtureOfExperts>),
}

impl Module for Layers {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Layers::Dense(layers) => layers.iter().for_each(|layer| layer.visit(visitor)),
            Layers::Experts(experts) => experts.visit(visitor),
        }
    }
}

impl FeedForward {
    pub fn new(spec: &Spec, init: Init) -> FeedForward {
        let Spec { feed_forward: names, width, hidden, hidden_bias, .. } = *spec;
        let layers = match spec.experts {
            Some(experts) => {
                let layer = MixtureOfExperts::new(width, experts.hidden, experts.count, experts.top_k);
                Layers::Experts(Box::new(layer.activation(spec.activation).norm_topk_prob(experts.normalizes)))
            }
            None => {
                let outputs = if spec.is_gated { 2 * hidden } else { hidden } / names.inputs.len();
                let input = |name: &&str| projection(name, [width, outputs], STD, hidden_bias, spec, init);
                let mut layers: Vec<_> = names.inputs.iter().map(input).collect();
                layers.push(projection(names.output, [hidden, width], spec.residual_std, hidden_bias, spec, init));
                Layers::Dense(layers)
            }
        };
        FeedForward { layers, mode: Mode::new(), spec: *spec }
    }

    pub fn apply(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let (Spec { activation, hidden, is_gated, .. }, is_training) = (self.spec, self.mode.is_training());
        let output = match &self.layers {
            Layers::Dense(layers) => {
                let (output, inputs) = layers.split_last().expect("it was built with an output");
                let first = inputs[0].forward(x);
                let units = match inputs.get(1) {
                    Some(up) => activation(&first) * up.forward(x),
                    None if is_gated => activation(&first.narrow(1, 0, hidden)) * first.narrow(1, hidden, hidden),
                    None => activation(&first),
                };
                output.forward(&dropout(&units, self.spec.hidden_dropout, is_training))
            }
            Layers::Experts(layer) => {
                let jitter =
                    self.spec.experts.map(|experts| experts.jitter).filter(|&jitter| is_training && jitter > 0.0);
                let shaken = jitter.map(|jitter| x * ((Tensor::rand_like(x) * 2.0 - 1.0) * jitter + 1.0));
                let (output, routes, _) = layer.route(shaken.as_ref().unwrap_or(x));
                pass.routes.push(routes);
                output
            }
        };
        Hooks::of(self.hook_key()).apply(output)
    }
}
