//! Single ops at a usual size, with their gradients where training takes them. `scripts/torch_ops.py` is PyTorch's side.

use crate::step::{Case, Step, labels, name_of};
use clap::ValueEnum;
use oxyfuse::prelude::*;

#[derive(Clone, Copy, ValueEnum)]
pub enum Op {
    /// 32 channels to 32 by 3 × 3 × 3, on 8 (CPU: 1) volumes of 16 × 56 × 56, with both gradients
    Conv3d,
    /// Bilinear, on 32 (CPU: 4) images of 16 × 128 × 128, with both gradients
    GridSample,
    /// 32 sequences of 200 times, 32 classes and 40 labels, with the gradient
    CtcLoss,
    /// 64 (CPU: 8) signals of 160,000 samples, in frames of 400 that are 160 apart
    Stft,
    /// 256 (CPU: 64) matrices of 64 × 64
    Cholesky,
    /// One matrix of 4,096 × 4,096 (CPU: 1,024)
    CholeskyLarge,
    /// The maxima of 1,000,000 (CPU: 100,000) rows of 64, in a tenth as many
    ScatterReduce,
    /// Of each of 4,096 (CPU: 512) rows of 4,096
    Median,
    /// Of a network of two convolutions and a linear layer, for 128 images of 28 × 28
    PerSample,
}

pub fn cases(ops: &[Op], device: Device, batches: usize) -> Vec<Case> {
    let ops = if ops.is_empty() { Op::value_variants() } else { ops };
    let case = |&op: &Op| Case {
        fields: serde_json::json!({ "op": name_of(&op) }),
        ..Case::new(move || step(op, device, batches))
    };
    ops.iter().map(case).collect()
}

fn step(op: Op, device: Device, batches: usize) -> Step {
    let size = |on_gpu: usize, on_cpu: usize| batches * if device == Device::Cpu { on_cpu } else { on_gpu };
    let ready = |x: Tensor| (realize(&[&x]), x).1;
    let normal = |shape: &[usize]| ready(Tensor::randn_like(&Tensor::zeros(shape).to(device)));
    let with_gradients = |y: Tensor, seed: &Tensor, inputs: &[&Tensor]| {
        let loss = (&y * seed).sum();
        no_grad(|| grad(&loss, inputs)).into_iter().chain([y]).collect()
    };
    let results: Box<dyn Fn() -> Vec<Tensor>> = match op {
        Op::Conv3d => {
            let shape = [size(8, 1), 32, 16, 56, 56];
            let (x, w, seed) = (normal(&shape).with_grad(), normal(&[32, 32, 3, 3, 3]).with_grad(), normal(&shape));
            Box::new(move || with_gradients(conv3d(&x, &w, None, ConvOptions::new().padding(1)), &seed, &[&x, &w]))
        }
        Op::GridSample => {
            let shape = [size(32, 4), 16, 128, 128];
            let (x, seed) = (normal(&shape).with_grad(), normal(&shape));
            let grid = ready(normal(&[shape[0], 128, 128, 2]).tanh()).with_grad();
            Box::new(move || with_gradients(grid_sample(&x, &grid, GridSampleOptions::new()), &seed, &[&x, &grid]))
        }
        Op::CtcLoss => {
            let batch = size(32, 32);
            let (x, targets, seed) =
                (normal(&[200, batch, 32]).with_grad(), ready(labels([batch, 40], 31, device) + 1), normal(&[]));
            let [times, lengths] =
                [200i64, 40].map(|length| Tensor::from_data(vec![length; batch], [batch]).to(device));
            Box::new(move || with_gradients(ctc_loss(&x.log_softmax(-1), &targets, &times, &lengths), &seed, &[&x]))
        }
        Op::Stft => {
            let (x, window) = (normal(&[size(64, 8), 160_000]), ready(Tensor::hann_window(400, true).to(device)));
            Box::new(move || vec![x.stft(400, StftOptions::new().hop_length(160).window(&window))])
        }
        Op::Cholesky | Op::CholeskyLarge => {
            let [count, n] = if let Op::Cholesky = op {
                [size(256, 64), 64]
            } else {
                [batches, if device == Device::Cpu { 1024 } else { 4096 }]
            };
            let root = normal(&[count, n, n]);
            let a = ready(root.matmul(&root.t()) / n + Tensor::eye(n).to(device));
            Box::new(move || vec![a.cholesky()])
        }
        Op::ScatterReduce => {
            let rows = size(1_000_000, 100_000);
            let (base, source, index) =
                (normal(&[rows / 10, 64]), normal(&[rows, 64]), ready(labels([rows, 1], rows / 10, device)));
            Box::new(move || {
                vec![base.scatter_reduce(0, &index.expand((-1, 64)), &source, ScatterReduction::Amax, true)]
            })
        }
        Op::Median => {
            let x = normal(&[size(4096, 512), 4096]);
            Box::new(move || <[Tensor; 2]>::from(x.median_dim(1)).into())
        }
        Op::PerSample => {
            let layers =
                Sequential::new().add(Conv2d::new(1, 16, 5).stride(2)).add(Relu).add(Conv2d::new(16, 32, 3).stride(2));
            let model = layers.add(Relu).add(Flatten::new()).add(Linear::new(800, 10)).to(device);
            let (x, classes) =
                (normal(&[size(128, 128), 1, 1, 28, 28]), ready(labels([size(128, 128), 1], 10, device)));
            let weights: Vec<Tensor> = model.parameters().iter().map(Param::tensor).collect();
            let gradients = move |sample: &[Tensor]| {
                grad(&cross_entropy(&model.forward(&sample[0]), &sample[1]), &Vec::from_iter(&weights))
            };
            Box::new(move || vmap(&gradients, &[&x, &classes]))
        }
    };
    Box::new(move || {
        realize(&Vec::from_iter(&results()));
        None
    })
}
