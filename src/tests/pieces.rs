//! What running in pieces must not change.

use crate::{
    models::{Gpt2, Gpt2Config},
    prelude::*,
    runtime::{Mode, with_mode},
    tensor::random::with_seed,
};

/// A run on batches of many lengths is in pieces or not by what came before, and must resume with the same bits.
#[test]
fn on_the_cpu_models_learn_the_same_bits_in_pieces() {
    let models: [fn() -> Box<dyn Forward>; 3] = [
        || Box::new(Gpt2::new(Gpt2Config::new().layers(2).width(32).heads(2).vocab(20).context(64))),
        || Box::new(Sequential::new().add(Embedding::new(20, 8)).add(Lstm::new(8, 20))),
        || Box::new(Sequential::new().add(Embedding::new(20, 22)).add(Conv1d::new(9, 9, 3)).add(BatchNorm1d::new(9))),
    ];
    for model in models {
        let train = || {
            let model = model();
            let mut optimizer = AdamW::new(model.parameters(), 1e-2);
            for _ in 0..3 {
                let tokens = (Tensor::rand([5, 9]) * 20).to_dtype(DType::I64);
                optimizer.zero_grad();
                cross_entropy(&model.forward(&tokens).flatten(0, 1), &tokens.flatten(0, 1)).backward();
                let _ = clip_grad_norm(&model.parameters(), 1.0);
                optimizer.step();
            }
            model.state_dict().values().map(Tensor::to_vec).collect::<Vec<_>>()
        };
        assert!(with_mode(Mode::Fused, || with_seed(1, train)) == with_mode(Mode::Pieces, || with_seed(1, train)));
    }
}
