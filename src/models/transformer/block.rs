//! A block: its residual branches, one after another.

use super::{
    attention::Attention,
    feed_forward::FeedForward,
    norm::Norm,
    pass::Pass,
    spec::{Names, Spec},
};
use crate::{
    models::parts::{Init, Named, module_of, named},
    nn::Hooks,
    prelude::*,
};

#[derive(Debug)]
pub(super) struct Block {
    attention: Branch<Attention>,
    cross_attention: Option<Branch<Attention>>,
    feed_forward: Branch<FeedForward>,
}

module_of!(Block: attention, cross_attention, feed_forward);
module_of!(Branch<Attention>: norm_before, inner, norm_after, gain, norm_of_sum, mode);
module_of!(Branch<FeedForward>: norm_before, inner, norm_after, gain, norm_of_sum, mode);

#[derive(Debug)]
struct Branch<M> {
    norm_before: Option<Named<Norm>>,
    inner: Named<M>,
    norm_after: Option<Named<Norm>>,
    gain: Option<Named<Param>>,
    norm_of_sum: Option<Named<Norm>>,
    dropout: f64,
    drop_path: f64,
    mode: Mode,
}

impl Block {
    pub fn new(spec: &Spec, init: Init) -> Block {
        let attention = |names: &Names| Branch::new(Attention::new(names, spec, init), names, spec, spec.dropout[0]);
        Block {
            attention: attention(&spec.attention),
            cross_attention: spec.cross_attention.as_ref().map(attention),
            feed_forward: Branch::new(FeedForward::new(spec, init), &spec.feed_forward, spec, spec.dropout[1]),
        }
    }

    // Not `Forward`, which would put the caller's line on every op: a profile is clearer with these lines.
    pub fn apply(&self, x: &Tensor, layer: usize, pass: &mut Pass) -> Tensor {
        let mut x = self.attention.add(x, pass, |attention, x, pass| attention.among_tokens(x, layer, pass));
        if let Some(branch) = &self.cross_attention {
            x = branch.add(&x, pass, |attention, x, pass| attention.to_memory(x, layer, pass));
        }
        Hooks::of(self.hook_key()).apply(self.feed_forward.add(&x, pass, FeedForward::apply))
    }
}

impl<M> Branch<M> {
    fn new(inner: M, names: &Names, spec: &Spec, dropout: f64) -> Branch<M> {
        let [norm_before, norm_after, norm_of_sum] = [names.norm_before, names.norm_after, names.norm_of_sum]
            .map(|name| name.map(|name| Norm::new(name, spec.width, spec)));
        let (inner, drop_path) = (named(names.own, inner), spec.drop_path);
        let gain = names.gain.map(|name| named(name, Param::new(Tensor::ones([spec.width]))));
        Branch { norm_before, inner, norm_after, gain, norm_of_sum, dropout, drop_path, mode: Mode::new() }
    }

    fn add(&self, x: &Tensor, pass: &mut Pass, apply: impl FnOnce(&M, &Tensor, &mut Pass) -> Tensor) -> Tensor {
        let normed = |x: Tensor, norm: &Option<Named<Norm>>| norm.iter().fold(x, |x, norm| norm.forward(&x));
        let change = normed(apply(&self.inner, &normed(x.clone(), &self.norm_before), pass), &self.norm_after);
        let change = self.gain.iter().fold(change, |change, gain| change * gain.tensor());
        let mut change = dropout(&change, self.dropout, self.mode.is_training());
        if self.drop_path > 0.0 && self.mode.is_training() {
            change = StochasticDepth::new(self.drop_path).forward(&pass.unflatten(&change)).flatten(0, 1);
        }
        normed(x + change, &self.norm_of_sum)
    }
}
