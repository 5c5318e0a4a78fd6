//! Workloads whose sizes vary, and so run on dynamic kernels. One step is a batch of each size.

use crate::step::{SETTLING_RUNS, Step, labels, language_optimizer, precision};
use oxyfuse::{
    models::{Llama, LlamaConfig},
    prelude::*,
};

/// `prepare` gives the step for a size. The first size, which always gets static kernels, is run once and not timed.
fn each_size(first: usize, sizes: [usize; 8], settle: bool, prepare: impl Fn(usize) -> Step) -> Step {
    prepare(first)();
    let mut steps = sizes.map(prepare);
    for step in steps.iter_mut().filter(|_| settle) {
        (0..SETTLING_RUNS).for_each(|_| _ = step());
    }
    // Settling learns the last batch by heart, so its loss then has no lower to go.
    Box::new(move || steps.iter_mut().fold(None, |_, step| step()).filter(|_| !settle))
}

/// A step of training for each batch that `batch` makes.
fn training(
    model: impl Forward + 'static,
    batch: impl Fn(usize) -> (Tensor, Tensor),
    loss_of: fn(&Tensor, &Tensor) -> Tensor,
) -> impl Fn(usize) -> Step {
    let optimizer = language_optimizer(&model);
    let shared = std::rc::Rc::new(std::cell::RefCell::new((model, optimizer)));
    move |size| {
        let (shared, (x, y)) = (shared.clone(), batch(size));
        Box::new(move || {
            let (model, optimizer) = &mut *shared.borrow_mut();
            optimizer.zero_grad();
            let loss = autocast(precision(x.device()), || loss_of(&model.forward(&x), &y));
            loss.backward();
            optimizer.step();
            Some(loss)
        })
    }
}

pub fn llama(device: Device, settle: bool) -> Step {
    let model = Llama::new(LlamaConfig::new().layers(4).width(512).heads(8).hidden(1408).vocab(8192)).to(device);
    let batch = |length| (labels([64, length], 8192, device), labels([64 * length], 8192, device));
    let step = training(model, batch, |logits, y| cross_entropy(&logits.flatten(0, 1), y));
    each_size(200, [173, 184, 197, 208, 226, 231, 240, 252], settle, step)
}

pub fn cnn(device: Device, settle: bool) -> Step {
    let stage = |inputs, outputs| {
        let convolved = Sequential::new().add(Conv2d::new(inputs, outputs, 3).padding(1));
        convolved.add(BatchNorm2d::new(outputs)).add(Relu).add(MaxPool2d::new(2))
    };
    let model = Sequential::new().add(stage(8, 64)).add(stage(64, 128)).to(device);
    let batch = |side| (Tensor::randn([64, side, side, 8]).to(device).permute((0, 3, 1, 2)), labels([64], 128, device));
    let step = training(model, batch, |features, y| cross_entropy(&features.flatten(2, 3).mean_dim(2), y));
    each_size(100, [88, 93, 96, 105, 112, 118, 124, 131], settle, step)
}

pub fn chain(device: Device, settle: bool) -> Step {
    each_size(1000, [200, 333, 768, 1001, 1500, 2500, 3071, 4000], settle, |columns| {
        let [x, y] = [(); 2].map(|()| Tensor::randn([(1 << 25) / columns, columns]).to(device));
        let scale = Tensor::randn([columns]).to(device);
        Box::new(move || {
            realize(&[&((&x * &scale + &y).tanh() * x.sigmoid() + 0.5 * &y * &y).softmax(-1)]);
            None
        })
    })
}
