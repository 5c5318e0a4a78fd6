//! The workloads, written as a user would write them. The CPU gets smaller sizes, in `f32`.

use crate::{
    attention::Attention,
    inference, irregular,
    kinds::Kind,
    lengths,
    ops::{self, Op},
    pretraining, prompts,
    spelled::{self, SpelledGpt},
    step::{Case, Step, labels, language_optimizer, name_of, precision},
    tuning,
};
use anyhow::Context;
use clap::{Args, ValueEnum};
use oxyfuse::{
    distributed::{DataParallel, ProcessGroup},
    models::{Gpt2, Gpt2Config, Llama, LlamaConfig, ResNet, ResNetConfig},
    prelude::*,
};
use std::num::NonZero;

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    /// Train 784-512-512-10 on a batch of 128
    Mlp,
    /// Train two stages of convolution, batch norm and pooling on 128 images of 28 × 28
    Cnn,
    /// The same, on shuffled batches that a `DataLoader` brings from host memory
    CnnLoader,
    /// Train 6 layers of 384 on 64 × 256 tokens
    GptMini,
    /// Train GPT-2 124M on 16 × 1024 tokens
    Gpt2,
    /// The same under `DataParallel`, in the launcher's group or alone
    Gpt2Group,
    /// The same with the real vocabulary of 50,257, in place of 50,304
    Gpt2Odd,
    /// The same with layer norm, GELU and cross-entropy in elementary ops
    Gpt2Spelled,
    /// Train a Llama of the same size on 16 × 1024 tokens
    Llama,
    /// Train a Llama of 1B, or of 8B with `--large`, on 4 × 2048 tokens
    Pretrain,
    /// A head of 2048 × 128,256 and its cross-entropy over 32,768 tokens, forward and backward
    Head,
    /// The same while the logits are held
    HeadHeld,
    /// Train ResNet-50 on 128 images of 224 × 224
    Resnet50,
    /// One greedy token from GPT-2 124M, with a cache of 256 slots
    Decode,
    /// Attention alone, forward and backward, in each `--variant` at each `--length`
    Attention,
    /// The first token from a Llama of 1B, for a batch with a prompt of each `--length`
    FirstToken,
    /// 256 requests to that Llama in an engine, with prompts and answers of 100 to 1,000 tokens
    Serve,
    /// One greedy token from that Llama, near the end of a text of each `--length`
    NextToken,
    /// Fine-tune the model that `--pretrained` names
    FineTune,
    /// Run that model, or an ONNX file, in f32 on texts of 128 tokens or images of 224 × 224
    Infer,
    /// Train a chess evaluator, 768 → 1024 × 2 → 1 with 32 active inputs a side, on a batch of 16,384
    Nnue,
    /// Eight elementwise ops and a softmax over 16384 × 4096
    Chain,
    /// Multiply two matrices of 4096 × 4096
    Matmul,
    /// Add two tensors of four elements, and read the sum
    Add,
    /// Train a small LSTM over 100 time steps, which `--batches` multiplies
    Lstm,
    /// Train a network on eight new trees of 20 leaves
    Tree,
    /// Train two layers of eight experts, in a loop, with new numbers of tokens for each
    Experts,
    /// Answer a small request while another thread works through large batches
    Request,
    /// Train a small Llama on eight lengths of batch
    LlamaLengths,
    /// Train two stages of convolution on eight sizes of image
    CnnSizes,
    /// `chain` on eight lengths of row
    ChainLengths,
    /// A model of each `--kind`
    Model,
    /// Each `--op` alone
    Ops,
}

#[derive(Args, Clone)]
pub struct Settings {
    /// Run each block of a GPT or a Llama under `checkpoint`
    #[arg(long)]
    checkpoint: bool,
    /// Where sizes vary, first repeat each until it gets static kernels
    #[arg(long)]
    settle: bool,
    /// For `model` [default: each in turn]
    #[arg(long, value_delimiter = ',')]
    kind: Vec<Kind>,
    /// For `ops` [default: each in turn]
    #[arg(long, value_delimiter = ',')]
    op: Vec<Op>,
    /// Give `model` the CPU's sizes, and `serve` a tenth of its lengths
    #[arg(long)]
    pub small: bool,
    /// Multiply the batch by this
    #[arg(long, default_value = "1")]
    batches: NonZero<usize>,
    /// For `matmul` [default: f32], and for `attention`, `model` and language models of fixed sizes [default: bf16 on
    /// CUDA, f32 elsewhere]
    #[arg(long, value_parser = float)]
    pub dtype: Option<DType>,
    /// The tokens of `attention`, `first-token` and `next-token`
    #[arg(long, value_delimiter = ',', default_value = "2048")]
    length: Vec<NonZero<usize>>,
    #[command(flatten)]
    attention: Attention,
    #[command(flatten)]
    pub served: prompts::Served,
}

fn float(name: &str) -> Result<DType, &'static str> {
    let floats = [DType::F32, DType::F16, DType::BF16, DType::F8E4M3];
    floats.into_iter().find(|dtype| dtype.to_string() == name).ok_or("it must be f32, f16, bf16 or f8e4m3")
}

impl Workload {
    pub fn cases(self, device: Device, settings: &Settings) -> anyhow::Result<Vec<Case>> {
        let Settings { checkpoint, settle, .. } = *settings;
        let (gpu, batches) = (device != Device::Cpu, settings.batches.get());
        let lengths: Vec<usize> = settings.length.iter().map(|length| length.get()).collect();
        let (config, mut unused_dtype) = (Gpt2Config::new().checkpoint(checkpoint), settings.dtype);
        let mut dtype_or = |default| unused_dtype.take().unwrap_or(default);
        let mut dtype = || dtype_or(precision(device));
        let pretrained = settings.served.pretrained.as_deref().context("this workload needs --pretrained");
        let step = match self {
            Workload::Attention => return Ok(settings.attention.cases(device, dtype(), &lengths)),
            Workload::FirstToken => {
                return Ok(vec![prompts::first_token(settings.served.clone(), device, dtype(), &lengths)]);
            }
            Workload::NextToken => {
                let dtype = dtype();
                return Ok(lengths
                    .iter()
                    .map(|&length| prompts::next_token(settings.served.clone(), device, dtype, [batches, length]))
                    .collect());
            }
            Workload::Serve => unreachable!("it is timed whole, and not by steps"),
            Workload::Model => {
                let kinds = if settings.kind.is_empty() { Kind::value_variants() } else { &settings.kind };
                let Settings { dtype, small, .. } = *settings;
                let case = |&kind: &Kind| Case {
                    fields: serde_json::json!({ "workload": name_of(&kind) }),
                    steps: kind.steps(device, small),
                    ..Case::new(move || kind.step(device, dtype, small))
                };
                return Ok(kinds.iter().map(case).collect());
            }
            // The same steps in each mode, as they get faster once their sizes have come before.
            Workload::Experts => {
                let tokens = batches * if gpu { 4096 } else { 256 };
                return Ok(vec![Case { steps: Some(4), ..Case::new(move || irregular::experts(device, tokens)) }]);
            }
            Workload::Ops => return Ok(ops::cases(&settings.op, device, batches)),
            Workload::Mlp => mlp(device, 128 * batches),
            Workload::Cnn => cnn(device, 128 * batches),
            Workload::CnnLoader => cnn_loader(device, 128 * batches),
            Workload::GptMini if gpu => {
                gpt(device, dtype(), config.layers(6).width(384).heads(6), [64 * batches, 256], 128)
            }
            Workload::GptMini => gpt(device, dtype(), config.layers(4).width(128).heads(4), [12 * batches, 64], 128),
            Workload::Gpt2 => gpt(device, dtype(), config, [16 * batches, 1024], 50304),
            Workload::Gpt2Group => gpt2_in_group(device, dtype(), config, 16 * batches)?,
            Workload::Gpt2Odd => gpt(device, dtype(), config, [16 * batches, 1024], 50257),
            Workload::Gpt2Spelled => {
                let model = SpelledGpt::new(12, 768, 12, 1024, 50304);
                language_model(device, dtype(), model, spelled::cross_entropy, [16 * batches, 1024], 50304)
            }
            Workload::Llama => llama(device, dtype(), checkpoint, 16 * batches),
            Workload::Pretrain => {
                let model = pretraining::llama(device, settings.served.large, checkpoint);
                let tokens = [4 * batches, if gpu { 2048 } else { 128 }];
                language_model(device, dtype(), model, cross_entropy, tokens, pretraining::VOCAB)
            }
            Workload::Head | Workload::HeadHeld => {
                let sizes = if gpu { [32768 * batches, 2048] } else { [2048 * batches, 64] };
                pretraining::head(device, dtype(), sizes, matches!(self, Workload::HeadHeld))
            }
            Workload::Resnet50 => resnet50(device, 128 * batches),
            Workload::FineTune => tuning::step(pretrained?, device, dtype())?,
            Workload::Infer => inference::step(pretrained?, device, batches)?,
            Workload::Decode => decode(device, dtype()),
            Workload::Nnue => nnue(device, batches * if gpu { 16384 } else { 2048 }),
            Workload::Chain => chain(device, batches * if gpu { 16384 } else { 2048 }),
            Workload::Matmul => matmul(device, dtype_or(DType::F32), if gpu { 4096 } else { 1024 }),
            Workload::Add => add(device),
            Workload::Lstm => lstm(device, 100 * batches),
            Workload::Tree => irregular::tree(device, 8 * batches),
            Workload::Request => request(device),
            Workload::LlamaLengths => lengths::llama(device, settle),
            Workload::CnnSizes => lengths::cnn(device, settle),
            Workload::ChainLengths => lengths::chain(device, settle),
        };
        anyhow::ensure!(unused_dtype.is_none(), "`{}` takes no --dtype", name_of(&self));
        Ok(vec![Case::new(|| step)])
    }
}

fn mlp(device: Device, batch: usize) -> Step {
    let hidden = Sequential::new().add(Linear::new(784, 512)).add(Relu).add(Linear::new(512, 512)).add(Relu);
    let model = hidden.add(Linear::new(512, 10)).to(device);
    let (x, y) = (Tensor::randn([batch, 784]).to(device), labels([batch], 10, device));
    let mut optimizer = AdamW::new(model.parameters(), 1e-3).weight_decay(0.0);
    Box::new(move || {
        optimizer.zero_grad();
        let loss = cross_entropy(&model.forward(&x), &y);
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}

/// One training step on the batch that it is given.
fn cnn_step(device: Device) -> impl FnMut(&Tensor, &Tensor) -> Option<Tensor> {
    let stage = |inputs, outputs| {
        let convolved = Sequential::new().add(Conv2d::new(inputs, outputs, 3).padding(1));
        convolved.add(BatchNorm2d::new(outputs)).add(Relu).add(MaxPool2d::new(2))
    };
    let features = Sequential::new().add(stage(1, 32)).add(stage(32, 64)).add(Flatten::new());
    let model = features.add(Linear::new(64 * 7 * 7, 10)).to(device);
    let mut optimizer = AdamW::new(model.parameters(), 1e-3).weight_decay(0.0);
    move |x, y| {
        optimizer.zero_grad();
        let loss = cross_entropy(&model.forward(x), y);
        loss.backward();
        optimizer.step();
        Some(loss)
    }
}

fn cnn(device: Device, batch: usize) -> Step {
    let (mut step, x, y) =
        (cnn_step(device), Tensor::randn([batch, 1, 28, 28]).to(device), labels([batch], 10, device));
    Box::new(move || step(&x, &y))
}

fn cnn_loader(device: Device, batch: usize) -> Step {
    // As many images as MNIST has. Each class has a brightness of its own, so that there is something to learn.
    let y = labels([60_000], 10, Device::Cpu);
    let x = Tensor::randn([60_000, 1, 28, 28]) + y.reshape((-1, 1, 1, 1)) * 0.1;
    let loader = DataLoader::new(TensorDataset::new(x, y), batch).shuffle(true).drop_last(true).device(device);
    let (mut step, mut batches) = (cnn_step(device), std::iter::repeat_with(move || loader.iter()).flatten());
    Box::new(move || batches.next().and_then(|(x, y)| step(&x, &y)))
}

fn gpt(device: Device, dtype: DType, config: Gpt2Config, tokens: [usize; 2], vocab: usize) -> Step {
    language_model(device, dtype, Gpt2::new(config.context(tokens[1]).vocab(vocab)), cross_entropy, tokens, vocab)
}

fn llama(device: Device, dtype: DType, checkpoint: bool, batch: usize) -> Step {
    let config = LlamaConfig::new().layers(12).width(768).heads(12).hidden(2048).vocab(50304).tied(true);
    language_model(device, dtype, Llama::new(config.checkpoint(checkpoint)), cross_entropy, [batch, 1024], 50304)
}

fn language_model(
    device: Device,
    dtype: DType,
    model: impl Forward + 'static,
    loss_of: fn(&Tensor, &Tensor) -> Tensor,
    tokens: [usize; 2],
    vocab: usize,
) -> Step {
    let model = model.to(device);
    let optimizer = language_optimizer(&model);
    language_step(device, dtype, (model, optimizer), loss_of, tokens, vocab)
}

fn gpt2_in_group(device: Device, dtype: DType, config: Gpt2Config, batch: usize) -> Result<Step> {
    let model = Gpt2::new(config.context(1024).vocab(50304)).to(device);
    let optimizer = DataParallel::new(language_optimizer(&model), &model, &ProcessGroup::join()?)?;
    Ok(language_step(device, dtype, (model, optimizer), cross_entropy, [batch, 1024], 50304))
}

fn language_step(
    device: Device,
    dtype: DType,
    (model, mut optimizer): (impl Forward + 'static, impl Optimizer + 'static),
    loss_of: fn(&Tensor, &Tensor) -> Tensor,
    [batch, context]: [usize; 2],
    vocab: usize,
) -> Step {
    let (x, y) = (labels([batch, context], vocab, device), labels([batch * context], vocab, device));
    let (parameters, mut scaler) = (model.parameters(), GradScaler::new());
    Box::new(move || {
        optimizer.zero_grad();
        let loss = autocast(dtype, || loss_of(&model.forward(&x).flatten(0, 1), &y));
        if dtype == DType::F16 {
            scaler.scale(&loss).backward();
            scaler.unscale(&optimizer);
            let _ = clip_grad_norm(&parameters, 1.0);
            scaler.step(&mut optimizer);
            scaler.update();
        } else {
            loss.backward();
            let _ = clip_grad_norm(&parameters, 1.0);
            optimizer.step();
        }
        Some(loss)
    })
}

fn nnue(device: Device, batch: usize) -> Step {
    let (features, head) = (SparseLinear::new(768, 1024).to(device), Linear::new(2048, 1).to(device));
    init::normal(&features.weight, 0.0, 0.05);
    features.bias.iter().for_each(|bias| init::constant(bias, 0.0));
    let sides = [(); 2].map(|()| labels([batch, 32], 768, device));
    let target = Tensor::rand([batch, 1]).to(device);
    let mut optimizer =
        AdamW::new([features.parameters(), head.parameters()].concat(), 1e-3).clamp_weights(-1.98, 1.98);
    Box::new(move || {
        optimizer.zero_grad();
        let hidden = Tensor::cat(&sides.each_ref().map(|side| features.forward(side)), 1).screlu();
        let loss = mse_loss(&head.forward(&hidden).sigmoid(), &target);
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}

fn resnet50(device: Device, batch: usize) -> Step {
    let model = ResNet::new(ResNetConfig::new(50)).to(device);
    // Channels last, as a decoded image is.
    let (pixels, y) = (Tensor::randn([batch, 224, 224, 3]).to(device), labels([batch], 1000, device));
    let mut optimizer = Sgd::new(model.parameters(), 0.01).momentum(0.9);
    Box::new(move || {
        optimizer.zero_grad();
        let loss = autocast(precision(device), || cross_entropy(&model.forward(&pixels.permute((0, 3, 1, 2))), &y));
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}

/// Each token reaches the host. A new text begins when one has 256.
fn decode(device: Device, dtype: DType) -> Step {
    let model = Gpt2::new(Gpt2Config::new().vocab(50304)).to(device).to_dtype(dtype);
    let model: &'static Gpt2 = Box::leak(Box::new(model));
    let mut tokens = std::iter::repeat_with(|| generate_stream(model, &[[0]], GenerateOptions::new(256))).flatten();
    Box::new(move || {
        tokens.next().expect("the texts never end").expect("the device has room for the cache");
        None
    })
}

fn chain(device: Device, rows: usize) -> Step {
    let [x, y] = [(); 2].map(|()| Tensor::randn([rows, 4096]).to(device));
    let scale = Tensor::randn([4096]).to(device);
    Box::new(move || {
        realize(&[&((&x * &scale + &y).tanh() * x.sigmoid() + 0.5 * &y * &y).softmax(-1)]);
        None
    })
}

fn matmul(device: Device, dtype: DType, size: usize) -> Step {
    let [a, b] = [(); 2].map(|()| Tensor::randn([size, size]).to_dtype(dtype).to(device));
    Box::new(move || {
        realize(&[&a.matmul(&b)]);
        None
    })
}

fn add(device: Device) -> Step {
    let [a, b] = [1.0, 2.0].map(|value| Tensor::from_vec(vec![value; 4], [4]).to(device));
    Box::new(move || {
        std::hint::black_box((&a + &b).to_vec());
        None
    })
}

/// Its graph grows with the length, so its warm-up shows how the compiler scales.
fn lstm(device: Device, length: usize) -> Step {
    let (model, x) = (Lstm::new(16, 32).to(device), Tensor::randn([length, 8, 16]).to(device));
    let mut optimizer = AdamW::new(model.parameters(), 1e-3);
    Box::new(move || {
        optimizer.zero_grad();
        let loss = model.forward(&x).square().mean();
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}

fn request(device: Device) -> Step {
    let forward = move |layers: usize, width: usize, rows: usize| {
        let model = (0..layers).fold(Sequential::new(), |model, _| model.add(Linear::new(width, width)).add(Tanh));
        let (model, x) = (model.to(device), Tensor::randn([rows, width]).to(device));
        move || std::hint::black_box(no_grad(|| model.forward(&x)).sum().item())
    };
    let (answer, batch) = (forward(4, 512, 32), forward(16, 1024, 2048));
    std::thread::spawn(move || {
        loop {
            batch();
        }
    });
    Box::new(move || {
        answer();
        None
    })
}
