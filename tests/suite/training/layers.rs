//! Layers and losses against PyTorch: outputs, gradients and buffers, from its state dicts under their own names.

use super::{REFERENCE, flat};
use crate::support::*;
use oxyfuse::prelude::*;

fn under(prefix: &str) -> StateDict {
    REFERENCE.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone()))).collect()
}

fn check_with<M: Module>(name: &str, module: M, call: impl Fn(&M, &[Tensor]) -> Vec<Tensor>) {
    println!("{name}");
    let (device, pt) = (Device::best(), format!("tests/fixtures/files/{name}.pt"));
    let module = module.to(device);
    match std::fs::exists(&pt).unwrap() {
        true => load(&module, pt).unwrap(),
        false => module.load_state_dict(&under(&format!("{name}.state."))).unwrap(),
    }
    let track = |x: Tensor| if x.dtype().is_float() { x.to(device).with_grad() } else { x.to(device) };
    let inputs: Vec<Tensor> = under(&format!("{name}.input.")).into_values().map(track).collect();
    let (outputs, expected) = (call(&module, &inputs), under(&format!("{name}.output.")));
    let upstream = |y: &Tensor| {
        let cosines = (0..y.numel()).map(|at| (at as f32).cos()).collect();
        (y * Tensor::from_vec(cosines, y.shape()).to(device)).sum()
    };
    outputs.iter().map(upstream).reduce(|a, b| a + b).unwrap().backward();
    let tracked = inputs.iter().filter(|x| x.requires_grad()).map(|x| x.grad().unwrap());
    let grads: Vec<Tensor> = tracked.chain(module.parameters().iter().map(|own| own.grad().unwrap())).collect();
    realize(&grads.iter().chain(&outputs).collect::<Vec<_>>());

    assert_eq!(outputs.len(), expected.len());
    outputs.iter().zip(expected.values()).for_each(|(output, expected)| assert_same(output, expected, 1e-5));
    assert_same(&flat(grads), &REFERENCE[&format!("{name}.grads")], 2e-5);
    let mut buffers = module.state_dict();
    module.named_parameters().iter().for_each(|(name, _)| drop(buffers.remove(name)));
    assert_same(&flat(buffers.into_values()), &REFERENCE[&format!("{name}.buffers")], 1e-6);
}

fn check(name: &str, layer: impl Forward + 'static) {
    check_with(name, Box::new(layer) as Box<dyn Forward>, |layer, x| vec![layer.forward(&x[0])]);
}

#[test]
fn linear_and_lookup_layers() {
    check("linear", Linear::new(7, 3));
    check("embedding", Embedding::new(5, 3).padding_idx(2));
    check("embedding_bag", EmbeddingBag::new(5, 3).padding_idx(0));
    let bag = EmbeddingBag::new(5, 3).mode(EmbeddingBagMode::Sum);
    check_with("embedding_bag_runs", bag, |bag, x| vec![bag.forward_with(&x[0], Some(&x[1]), Some(&x[2]))]);
    assert_eq!(Embedding::new(3, 2).padding_idx(-1).weight.tensor().to_vec()[4..], [0.0; 2]);
    assert_eq!(Embedding::from_pretrained(Tensor::ones([3, 2])).padding_idx(0).weight.tensor().to_vec(), [1.0; 6]);
}

#[test]
fn a_bias_is_drawn_anew_with_its_weight() {
    // Of 64 draws within ±1/2, and not within the ±1/45 of the default width.
    let bias = &TransformerEncoderLayer::new(64, 4).dim_feedforward(4).state_dict()["linear2.bias"];
    assert!(bias.abs().max().item() > 0.1);
}

#[test]
fn convolutions() {
    check("conv1d", Conv1d::new(4, 2, 3).stride(2).padding(1).groups(2));
    check("conv1d_causal", Conv1d::new(4, 2, 3).causal(true).dilation(2));
    check("conv2d", Conv2d::new(2, 4, 3).padding_same().dilation((2, 1)).groups(2).bias(false));
    check("conv_transpose1d", ConvTranspose1d::new(4, 2, 3).stride(2).padding(1).output_padding(1).groups(2));
    check("conv_transpose2d", ConvTranspose2d::new(2, 1, (2, 3)).stride((2, 1)).dilation((1, 2)));
}

#[test]
fn pooling_and_upsampling() {
    check("max_pool1d", MaxPool1d::new(3).stride(2).padding(1));
    check("max_pool2d", MaxPool2d::new(2).ceil_mode(true));
    check("avg_pool1d", AvgPool1d::new(2));
    check("avg_pool2d", AvgPool2d::new(3).stride(2).padding(1).count_include_pad(false));
    check("adaptive_avg_pool1d", AdaptiveAvgPool1d::new(3));
    check("adaptive_avg_pool2d", AdaptiveAvgPool2d::new((3, 2)));
    check("adaptive_max_pool1d", AdaptiveMaxPool1d::new(5));
    check("adaptive_max_pool2d", AdaptiveMaxPool2d::new((3, 2)));
    check("upsample", Upsample::new().scale_factor(2.0));
    check("upsample_bilinear", Upsample::new().size((3, 6)).mode(InterpolateMode::Bilinear).align_corners(true));
    check("flatten", Flatten::new());
}

#[test]
fn norms() {
    check("batch_norm1d", BatchNorm1d::new(4).momentum(0.3));
    check("batch_norm1d_rows", BatchNorm1d::new(3));
    check("batch_norm2d", BatchNorm2d::new(2));
    check("layer_norm", LayerNorm::new(7));
    check("rms_norm", RmsNorm::new(7));
    check("group_norm", GroupNorm::new(2, 4));
}

#[test]
fn activations() {
    check("relu", Relu);
    check("gelu", Gelu);
    check("gelu_tanh", GeluTanh);
    check("silu", Silu);
    check("sigmoid", Sigmoid);
    check("tanh", Sequential::new().add(Identity).add(Lambda::new(|x| x.tanh())));
    check("tanh", Tanh);
    check("mish", Mish);
    check("softplus", Softplus);
    check("logsigmoid", LogSigmoid);
    check("hardsigmoid", Hardsigmoid);
    check("hardswish", Hardswish);
    check("leakyrelu", LeakyRelu::new(0.2));
    check("elu", Elu::new(0.7));
    check("hardtanh", Hardtanh::new(-1, 2));
    check("softmax", Softmax::new(0));
    check("logsoftmax", LogSoftmax::new(-1));
    check("glu", Glu::new(1));
}

#[test]
fn a_cnn_with_batch_norm_loads_from_pytorch() {
    let stage = Sequential::new().add(Conv2d::new(2, 3, 3).padding(1)).add(BatchNorm2d::new(3)).add(Relu);
    let cnn = stage.add(MaxPool2d::new(2)).add(Flatten::new()).add(Dropout::new(0.5)).add(Linear::new(12, 2));
    cnn.eval();
    check("cnn", cnn);
}

#[test]
fn an_lstm_loads_from_pytorch() {
    let all = |(output, (hidden, cell))| vec![output, hidden, cell];
    let lstm = Lstm::new(4, 2).num_layers(2).bidirectional(true).batch_first(true);
    check_with("lstm", lstm, |lstm, x| all(lstm.forward_with(&x[0], Some((&x[1], &x[2])))));
    check_with("lstm_unbatched", Lstm::new(4, 3).bias(false), |lstm, x| all(lstm.forward_with(&x[0], None)));
}

#[test]
fn two_long_directions_that_run_side_by_side_give_the_cpus_gradients() {
    let [own, other] = [(); 2].map(|()| Lstm::new(160, 160).num_layers(2).bidirectional(true));
    let models = [own.deep_copy(other).unwrap(), own.to(Device::best())];
    for _ in 0..4 {
        let x = Tensor::randn([70, 48, 160]);
        let [expected, actual] = models.each_ref().map(|model| {
            let weights: Vec<Tensor> = model.parameters().iter().map(Param::tensor).collect();
            let loss = model.forward(&x.to(weights[0].device())).square().sum();
            let gradients = grad(&loss, &weights.iter().collect::<Vec<_>>());
            Tensor::cat(&gradients.iter().map(|own| own.detach().flatten(0, -1)).collect::<Vec<_>>(), 0).to(Device::Cpu)
        });
        assert!((actual - &expected).abs().max().item() < 2e-5 * expected.abs().max().item());
    }
}

#[test]
fn gru() {
    check_with("gru", Gru::new(4, 2).num_layers(2).bidirectional(true), |gru, x| {
        let (output, hidden) = gru.forward_with(&x[0], Some(&x[1]));
        vec![output, hidden]
    });
}

#[test]
fn padded_batches_are_pytorchs_packed_ones() {
    let lstm = Lstm::new(4, 3).num_layers(2).bidirectional(true).proj_size(2);
    check_with("lstm_projected_padded", lstm, |lstm, x| {
        let (output, (hidden, cell)) = lstm.forward_padded(&x[0], &x[1], Some((&x[2], &x[3])));
        vec![output, hidden, cell]
    });
    check_with("gru_padded", Gru::new(4, 2).bidirectional(true), |gru, x| {
        let is_padding = Tensor::arange(0, 5, 1).to(x[0].device()).unsqueeze(1).ge(&x[1]).unsqueeze(2);
        let poisoned = &x[0] + is_padding.if_else(f32::NAN, 0.0);
        <[Tensor; 2]>::from(gru.forward_padded(&poisoned, &x[1], None)).into()
    });
}

#[test]
fn plain_recurrent_layers_and_cells() {
    let both = |pair: (Tensor, Tensor)| vec![pair.0, pair.1];
    let rnn = Rnn::new(4, 3).num_layers(2).bidirectional(true);
    check_with("rnn", rnn, |rnn, x| both(rnn.forward_with(&x[0], Some(&x[1]))));
    let rnn = Rnn::new(4, 3).nonlinearity(Tensor::relu).bias(false).batch_first(true);
    check_with("rnn_relu", rnn, |rnn, x| both(rnn.forward_with(&x[0], None)));
    check_with("lstm_cell", LstmCell::new(4, 2), |cell, x| both(cell.forward_with(&x[0], Some((&x[1], &x[2])))));
    check_with("gru_cell", GruCell::new(4, 2), |cell, x| vec![cell.forward_with(&x[0], Some(&x[1]))]);
    check("rnn_cell", RnnCell::new(4, 2).bias(false));
}

#[test]
fn multihead_attention() {
    let (new, masks) = (|| MultiheadAttention::new(4, 2), AttentionMasks::new);
    check("self_attention", new().batch_first(true));
    check_with("causal_attention", new(), |m, x| vec![m.forward_with(&x[0], &x[0], &x[0], masks().causal(true))]);
    check_with("cross_attention", new().bias(false), |m, x| {
        vec![m.forward_with(&x[0], &x[1], &x[1], masks().key_padding_mask(&x[2]).attn_mask(&x[3]))]
    });
    check_with("attention_of_other_sizes", new().kdim(3).vdim(2), |m, x| {
        vec![m.forward_with(&x[0], &x[1], &x[2], masks().attn_mask(&x[3]))]
    });
}

#[test]
fn a_transformer_encoder_loads_from_pytorch() {
    let layer = TransformerEncoderLayer::new(4, 2).dim_feedforward(6).activation(Tensor::gelu);
    let encoder = TransformerEncoder::new(layer.batch_first(true).norm_first(true), 2).norm(LayerNorm::new(4));
    encoder.eval();
    check_with("encoder", encoder, |m, x| vec![m.forward_with(&x[0], AttentionMasks::new().key_padding_mask(&x[1]))]);
}

#[test]
fn transformer_decoders() {
    let layer = TransformerDecoderLayer::new(4, 2).dim_feedforward(6).dropout(0.0).layer_norm_eps(1e-3);
    check_with("decoder_layer", layer.norm_first(true).bias(false), |m, x| vec![m.forward(&x[0], &x[1])]);
    let whole = Transformer::new(4, 2).num_encoder_layers(1).num_decoder_layers(1).dim_feedforward(6);
    check_with("transformer", whole.dropout(0.0).batch_first(true), |m, x| {
        let padded = AttentionMasks::new().key_padding_mask(&x[2]);
        vec![m.forward_with(&x[0], &x[1], padded.clone(), AttentionMasks::new().causal(true), padded)]
    });
}

#[test]
fn losses_in_each_reduction() {
    macro_rules! check {
        ($($name:literal: $loss:expr, $($at:literal)+;)+) => {$(
            check_with($name, Identity, |_, x| {
                [Reduction::Mean, Reduction::Sum, Reduction::None].map(|how| $loss.reduction(how).forward($(&x[$at]),+)).to_vec()
            });
        )+};
    }
    let weight = vector(&[0.5f32, 1.0, 2.0]);
    check! {
        "cross_entropy": CrossEntropyLoss::new().weight(&weight).label_smoothing(0.1), 0 1;
        "soft_cross_entropy": CrossEntropyLoss::new(), 0 1;
        "nll": NllLoss::new().ignore_index(0), 0 1;
        "mse": MseLoss::new(), 0 1;
        "l1": L1Loss::new(), 0 1;
        "huber": HuberLoss::new().delta(0.7), 0 1;
        "smooth_l1": SmoothL1Loss::new().beta(0.7), 0 1;
        "bce": BceLoss::new(), 0 1;
        "bce_with_logits": BceWithLogitsLoss::new().pos_weight(&weight), 0 1;
        "kl_div": KlDivLoss::new(), 0 1;
        "gaussian_nll": GaussianNllLoss::new().full(true), 0 1 2;
        "poisson_nll": PoissonNllLoss::new(), 0 1;
        "triplet_margin": TripletMarginLoss::new().swap(true), 0 1 2;
        "cosine_embedding": CosineEmbeddingLoss::new().margin(-0.3), 0 1 2;
        "margin_ranking": MarginRankingLoss::new().margin(0.4), 0 1 2;
        "sigmoid_focal": SigmoidFocalLoss::new(), 0 1;
    }
}

#[test]
fn a_builder_keeps_the_weights_mode_and_device_that_it_can() {
    let lstm = Lstm::new(2, 3).to(Device::best());
    lstm.eval();
    let (before, x) = (lstm.state_dict(), tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]));
    let deeper = lstm.num_layers(2).dropout(0.9);
    assert_same(&deeper.state_dict()["weight_hh_l0"], &before["weight_hh_l0"], 0.0);
    assert_same(&deeper.forward(&x), &deeper.forward(&x), 0.0);
    deeper.train();
    let long = x.repeat((32, 1));
    assert_ne!(deeper.forward(&long).to_vec(), deeper.forward(&long).to_vec());

    let encoder = TransformerEncoder::new(TransformerEncoderLayer::new(4, 2).dim_feedforward(6), 2);
    assert_eq!((encoder.parameters().len(), encoder.summary().total()), (24, 2 * 154));
}

#[test]
fn mistakes_are_named_at_the_callers_line() {
    let (x, attention) = (Tensor::zeros([3, 2, 5]), MultiheadAttention::new(4, 2));
    let (good, masks) = (Tensor::zeros([3, 2, 4]), AttentionMasks::new().key_padding_mask(&Tensor::zeros([3, 2])));
    let (encoder, sparse) = (TransformerEncoderLayer::new(4, 2).dim_feedforward(6), SparseLinear::new(4, 2));
    assert!(panic_of(|| Lstm::new(4, 2).forward(&x)).contains("[3, 2, 5], not [time, batch, 4]"));
    assert!(panic_of(|| Gru::new(5, 2).forward_with(&x, Some(&x))).contains("must be [1, 2, 2]"));
    assert!(panic_of(|| MultiheadAttention::new(5, 2)).contains("2 heads do not divide 5"));
    assert!(panic_of(|| attention.forward(&x)).contains("the query is [3, 2, 5]"));
    assert!(panic_of(|| attention.forward_with(&good, &good, &good, masks.clone())).contains("must be [2, 3]"));
    assert!(panic_of(|| encoder.forward(&x)).contains("[3, 2, 5]"));
    assert!(panic_of(|| encoder.forward_with(&good, masks)).contains("must be [2, 3]"));
    assert!(panic_of(|| BatchNorm1d::new(2).forward(&x.unsqueeze(3))).contains("not [batch, channels] or"));
    assert!(panic_of(|| sparse.forward(&Tensor::from_data(vec![-2, 0], [1, 2]))).contains("index -2 is out of range"));
    assert!(panic_of(|| init::xavier_uniform(&Param::new(Tensor::zeros([3])))).contains("two dimensions"));
    assert!(panic_of(|| Muon::new(sparse.parameters(), 0.1)).contains("only matrices, not [2]"));
}
