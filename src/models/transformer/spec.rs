//! All that tells one family's block from another's.

use crate::{
    Result,
    io::Config,
    models::{activation::Activation, parts::STD},
    nn::PeftName,
};

/// The parts of one residual branch. It has those that are named.
#[derive(Clone, Copy, Debug)]
pub(in crate::models) struct Names {
    /// The attention or the feed-forward network, within the block.
    pub own: &'static str,
    /// Within that. A lone input holds the queries, keys and values, or any gate, side by side.
    pub inputs: &'static [&'static str],
    pub output: &'static str,
    /// Within the block: the norms of the branch's input, of its output, and of the sum.
    pub norm_before: Option<&'static str>,
    pub norm_after: Option<&'static str>,
    pub norm_of_sum: Option<&'static str>,
    /// A learnt factor on each feature of the output.
    pub gain: Option<&'static str>,
}

type Name = &'static str;

impl Names {
    pub const fn pre_norm(norm: Name, own: Name, inputs: &'static [Name], output: Name) -> Names {
        Names { own, inputs, output, norm_before: Some(norm), norm_after: None, norm_of_sum: None, gain: None }
    }

    pub const fn post_norm(own: Name, inputs: &'static [Name], output: Name, norm: Name) -> Names {
        Names { norm_before: None, norm_of_sum: Some(norm), ..Names::pre_norm(norm, own, inputs, output) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::models) enum NormKind {
    Layer,
    Rms,
    /// Gemma's, whose weight is the factor less one.
    RmsFromOne,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::models) struct Experts {
    pub count: usize,
    pub hidden: usize,
    pub top_k: usize,
    pub normalizes: bool,
    /// Training scales each input by up to this share.
    pub jitter: f64,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::models) struct Spec {
    pub attention: Names,
    pub cross_attention: Option<Names>,
    pub feed_forward: Names,
    pub width: usize,
    pub norm: NormKind,
    pub eps: f64,

    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Of the queries, keys, values and output.
    pub biases: [bool; 4],
    /// Whether each head's queries and keys have a norm.
    pub head_norms: bool,
    /// Which of the pass's rotations they take, if it has any.
    pub rotation: usize,
    pub scale: Option<f64>,
    pub soft_cap: Option<f64>,
    pub window: Option<usize>,

    pub hidden: usize,
    pub activation: Activation,
    pub is_gated: bool,
    pub hidden_bias: bool,
    pub experts: Option<Experts>,

    pub attention_dropout: f64,
    pub hidden_dropout: f64,
    /// On the output of each attention, and of the feed-forward network.
    pub dropout: [f64; 2],
    /// The chance that a sample loses a whole branch.
    pub drop_path: f64,

    /// The spread of the first weights that feed the residual.
    pub residual_std: f64,
    /// Whether the family stores its projections as `[inputs, outputs]`.
    pub is_transposed: bool,
    pub peft_name: Option<PeftName>,
}

impl Spec {
    /// The first transformer's block: layer norms, biases everywhere, and no dropout.
    pub fn new(
        [attention, feed_forward]: [Names; 2],
        [width, heads, hidden]: [usize; 3],
        activation: Activation,
    ) -> Spec {
        Spec {
            attention,
            cross_attention: None,
            feed_forward,
            width,
            norm: NormKind::Layer,
            eps: 1e-5,
            heads,
            kv_heads: heads,
            // Unless it is replaced, `check` refuses a zero.
            head_size: if heads > 0 && width % heads == 0 { width / heads } else { 0 },
            biases: [true; 4],
            head_norms: false,
            rotation: 0,
            scale: None,
            soft_cap: None,
            window: None,
            hidden,
            activation,
            is_gated: false,
            hidden_bias: true,
            experts: None,
            attention_dropout: 0.0,
            hidden_dropout: 0.0,
            dropout: [0.0; 2],
            drop_path: 0.0,
            residual_std: STD,
            is_transposed: false,
            peft_name: None,
        }
    }

    pub fn check(self, file: &Config) -> Result<Spec> {
        let Spec { width, heads, kv_heads, head_size, .. } = self;
        if head_size == 0 {
            return Err(file.error(format_args!("{heads} heads do not divide a width of {width}")));
        } else if kv_heads == 0 || heads % kv_heads != 0 {
            return Err(file.error(format_args!("{kv_heads} key and value heads do not divide {heads} query heads")));
        }
        file.product("the heads times their features", &[heads, head_size])?;
        if let Some(Experts { count, hidden, top_k, .. }) = self.experts {
            file.product("the experts times their hidden size", &[count, hidden])?;
            if top_k > count {
                return Err(file.error(format_args!("num_experts_per_tok is {top_k}, but there are {count} experts")));
            }
        }
        Ok(self)
    }
}
