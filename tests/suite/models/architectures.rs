//! What each architecture computes.

use super::*;
use crate::support::*;
use oxyfuse::models::{Gpt2Config, LlamaConfig, ResNet, ResNetConfig};

/// The weights of the script's `small_resnet`.
fn fill(model: &impl Module) {
    let weight = |(name, old): (String, Tensor)| {
        let noise = wave(old.shape(), name.bytes().map(u64::from).sum());
        let is_gain = name.ends_with("weight") || name.ends_with("running_var");
        let new = match old.ndim() {
            0 => old,
            1 => noise * 0.3 + f64::from(is_gain),
            _ => noise * (3.0 / (old.numel() / old.size(0)) as f64).sqrt(),
        };
        (name, new)
    };
    model.load_state_dict(&model.state_dict().into_iter().map(weight).collect()).unwrap();
}

/// Relative to the greatest expected magnitude.
#[track_caller]
fn assert_near(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    let scale = expected.abs().max().item();
    assert_same(&(actual / scale), &(expected / scale), tolerance);
}

#[test]
fn language_models_give_the_logits_of_transformers() {
    for name in LANGUAGE_MODELS {
        let logits = small(name).forward(&expected(name, "ids").to(Device::best()));
        assert_same(&logits, &expected(name, "logits"), 2e-5);
    }
}

#[test]
fn language_models_load_in_half_precision() {
    for name in LANGUAGE_MODELS {
        let model = open(name == "gpt2", format!("{FIXTURES}/{name}"), on_best().dtype(DType::F16)).unwrap();
        let logits = model.forward(&expected(name, "ids").to(Device::best()));
        assert_eq!(logits.dtype(), DType::F16);
        assert_near(&logits, &expected(name, "logits"), 1e-2);
    }
}

#[test]
fn resnets_give_the_logits_of_timm() {
    for depth in [18, 50] {
        let (name, folder) = (format!("resnet{depth}"), tempfile::tempdir().unwrap());
        let model = ResNet::new(ResNetConfig::new(depth).classes(10));
        fill(&model);
        assert_eq!(model.state_dict().len() as f64, expected(&name, "tensors").item());
        save(&model, folder.path().join("model.safetensors")).unwrap();
        let config = format!(r#"{{"architecture": "{name}", "num_classes": 10}}"#);
        std::fs::write(folder.path().join("config.json"), config).unwrap();

        let (loaded, images) = (ResNet::from_pretrained_with(&folder, on_best()).unwrap(), wave(&[2, 3, 40, 36], 0));
        assert_near(&no_grad(|| loaded.forward(&images.to(Device::best()))), &expected(&name, "logits"), 2e-5);
        let (features, weights) = (no_grad(|| loaded.features(&images.to(Device::best()))), loaded.state_dict());
        assert_eq!(features.shape(), [2, if depth == 18 { 512 } else { 2048 }]);
        assert_near(
            &linear(&features, &weights["fc.weight"], Some(&weights["fc.bias"])),
            &expected(&name, "logits"),
            2e-5,
        );
        // The statistics of so small a batch magnify rounding.
        let logits = no_grad(|| model.to_dtype(DType::F64).forward(&images.to_dtype(DType::F64)));
        assert_near(&logits, &expected(&name, "training_logits"), 1e-4);
    }
}

/// Compares the logits and every gradient on the device under test with those of `f32` on the CPU.
fn check_against_the_cpu(build: impl Fn() -> Box<dyn Forward>, input: Tensor, precision: DType, tolerance: f64) {
    let run = |device, precision| {
        let model = build().to(device);
        fill(&model);
        let logits = autocast(precision, || model.forward(&input.to(device)));
        (&logits * wave(logits.shape(), 1).to(device)).mean().backward();
        let gradients = model.parameters().into_iter().map(|parameter| parameter.grad().unwrap().flatten(0, -1));
        [Tensor::cat(&gradients.collect::<Vec<_>>(), 0), logits.detach()].map(|x| x.to(Device::Cpu))
    };
    for (actual, expected) in run(Device::best(), precision).iter().zip(run(Device::Cpu, DType::F32)) {
        let error = (actual - &expected).vector_norm(2.0) / expected.vector_norm(2.0);
        assert!(error.item() < tolerance, "{:?} is off by {error} in {precision}", actual.shape());
    }
}

#[test]
fn language_models_train_as_on_the_cpu() {
    let ids = ((wave(&[2, 128], 2) + 1.0) * 24.0).to_dtype(DType::I64);
    let gpt2 = Gpt2Config::new().layers(2).heads(4).width(64).vocab(50).context(128);
    let llama = LlamaConfig::new().layers(2).heads(4).kv_heads(2).width(64).hidden(96).vocab(50);
    for (precision, tolerance) in [(DType::F32, 1e-4), (DType::BF16, 4e-2)] {
        check_against_the_cpu(|| Box::new(Gpt2::new(gpt2)), ids.clone(), precision, tolerance);
        check_against_the_cpu(|| Box::new(Llama::new(llama)), ids.clone(), precision, tolerance);
    }
}

#[test]
fn a_resnet_trains_as_on_the_cpu() {
    let build = || Box::new(ResNet::new(ResNetConfig::new(18).channels(1).classes(10))) as Box<dyn Forward>;
    // A ReLU whose input rounds to the other side of zero changes the gradients by far more than rounding.
    check_against_the_cpu(build, wave(&[4, 1, 40, 40], 3), DType::F32, 2e-2);
}

#[test]
fn a_llama_has_the_same_gradients_under_checkpoints() {
    let config = LlamaConfig::new().layers(2).heads(2).kv_heads(1).width(8).hidden(12).vocab(7).tied(true);
    let [plain, checkpointed] = [false, true].map(|checkpoint| {
        let model = Llama::new(config.checkpoint(checkpoint)).to(Device::best());
        fill(&model);
        model.forward(&vector(&[1i64, 5, 2, 6]).unsqueeze(0)).square().mean().backward();
        model.parameters().iter().map(|parameter| parameter.grad().unwrap()).collect::<Vec<_>>()
    });
    plain.iter().zip(&checkpointed).for_each(|(plain, checkpointed)| assert_same(checkpointed, plain, 1e-5));
}

#[test]
fn grouped_queries_share_keys_in_runs() {
    let on_device = |shape: &[usize], seed| noise(shape, seed).to_dtype(DType::F32).to(Device::best());
    let (k, v) = (on_device(&[2, 2, 5, 4], 1), on_device(&[2, 2, 5, 3], 2));
    for (queries, mask) in [(1, &[5][..]), (1, &[2, 1, 1, 5]), (1, &[6, 1, 5]), (3, &[3, 5])] {
        let (q, options) = (on_device(&[2, 6, queries, 4], 3), AttentionOptions::new().mask(&on_device(mask, 4)));
        let grouped = scaled_dot_product_attention(&q, &k, &v, options.clone().enable_gqa(true));
        let [k, v] = [&k, &v].map(|x| x.index_select(1, &vector(&[0i64, 0, 0, 1, 1, 1])));
        assert_same(&grouped, &scaled_dot_product_attention(&q, &k, &v, options), 1e-6);
    }
    let (q, options) = (on_device(&[2, 3, 1, 4], 3), AttentionOptions::new().enable_gqa(true));
    assert!(panic_of(|| scaled_dot_product_attention(&q, &k, &v, options)).contains("must divide q's"));
}

#[test]
fn impossible_sizes_panic_at_the_callers_line() {
    assert!(panic_of(|| Llama::new(LlamaConfig::new().kv_heads(5))).contains("5 key and value heads do not divide 32"));
    assert!(panic_of(|| Llama::new(LlamaConfig::new().width(96))).contains("even number"));
    assert!(panic_of(|| ResNetConfig::new(20)).contains("the depth is 20"));
}
