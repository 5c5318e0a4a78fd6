//! Maps the cases of matrix products, norms, embeddings and attention onto the API.

use crate::args::{Args, with};
use oxyfuse::prelude::*;

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    let (x, eps) = (|| args.tensor("input"), || args.float("eps"));
    let (weight, bias) = (|| args.optional("weight", Args::tensor), || args.optional("bias", Args::tensor));
    let output = match op {
        "matmul" => x().matmul(args.tensor("other")),
        "bmm" => x().bmm(args.tensor("mat2")),
        "addmm" => x().addmm_scaled(args.tensor("mat1"), args.tensor("mat2"), args.float("beta"), args.float("alpha")),
        "outer" => x().outer(args.tensor("vec2")),
        "einsum" => Tensor::einsum(args.str("equation"), args.tensors("operands")),
        "linear" => linear(x(), args.tensor("weight"), bias()),
        "glu" => x().glu(args.int("dim")),
        "layer_norm" => layer_norm(x(), args.sizes("normalized_shape"), weight(), bias(), eps()),
        "rms_norm" => rms_norm(x(), args.sizes("normalized_shape"), weight(), eps()),
        "group_norm" => group_norm(x(), args.size("num_groups"), weight(), bias(), eps()),
        "batch_norm" => {
            let [mean, var] =
                ["running_mean", "running_var"].map(|name| args.optional(name, Args::tensor).cloned().map(Buffer::new));
            let options = BatchNormOptions::new().training(args.bool("training")).momentum(args.float("momentum"));
            let y = batch_norm(x(), mean.as_ref(), var.as_ref(), weight(), bias(), options.eps(eps()));
            return Some([y].into_iter().chain(mean.iter().chain(&var).map(Buffer::tensor)).collect());
        }
        "normalize" => normalize(x(), args.float("p"), args.ints("dim"), eps()),
        "cosine_similarity" => cosine_similarity(args.tensor("x1"), args.tensor("x2"), args.int("dim"), eps()),
        "embedding" => match args.optional("padding_idx", Args::int) {
            Some(padding) => embedding_with(x(), args.tensor("weight"), EmbeddingOptions::new().padding_idx(padding)),
            None => embedding(x(), args.tensor("weight")),
        },
        "scaled_dot_product_attention" => {
            let options =
                with(AttentionOptions::new(), args.optional("attn_mask", Args::tensor), AttentionOptions::mask);
            let options = with(options, args.bool("is_causal").then_some(0), AttentionOptions::causal_offset);
            let options = with(options, args.optional("scale", Args::float), AttentionOptions::scale);
            scaled_dot_product_attention(args.tensor("query"), args.tensor("key"), args.tensor("value"), options)
        }
        _ => return None,
    };
    Some(vec![output])
}
