//! Batches of many lengths, whose kernels take their sizes as arguments.

use crate::support::*;
use oxyfuse::{
    models::{Gpt2, Gpt2Config},
    prelude::*,
};

const BATCH: usize = 4;

/// Steps on a batch of any length, and gives the loss.
fn trainer(device: Device) -> impl FnMut(usize) -> f64 {
    let model = Gpt2::new(Gpt2Config::new().layers(1).width(32).heads(2).vocab(20).context(200));
    for (parameter, seed) in model.parameters().iter().zip(0..) {
        parameter.set((noise(parameter.tensor().shape(), seed) * 0.3).to_dtype(DType::F32));
    }
    let model = model.to(device);
    let mut optimizer = Sgd::new(model.parameters(), 0.05);
    move |length| {
        let tokens = |seed| (noise(&[BATCH, length], seed).square() * 20).to_dtype(DType::I64).to(device);
        let loss = cross_entropy(&model.forward(&tokens(1)).flatten(0, 1), &tokens(2).flatten(0, 1));
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        loss.item()
    }
}

fn train_on(mut lengths: Vec<usize>, rounds: usize) {
    let cache = tempfile::tempdir().unwrap();
    alone(&[("OXYFUSE_CACHE", cache.path().to_str().unwrap()), ("SUITE_STATIC", "0")], || {
        let device = Device::best();
        let (mut step, mut reference) = (trainer(device), trainer(Device::Cpu));
        let mut check = |length| {
            let (loss, wanted) = (step(length), reference(length));
            assert!((loss - wanted).abs() < 1e-4, "at a length of {length} the loss is {loss}, not {wanted}");
        };
        [200; 4].into_iter().for_each(&mut check);
        let one = device.stats();
        fastrand::Rng::with_seed(0).shuffle(&mut lengths);
        lengths.repeat(rounds).into_iter().for_each(&mut check);
        let all = device.stats();
        println!("one length: {one:?}\n{} lengths: {all:?}", lengths.len());
        assert!(all.kernels_compiled <= 3 * one.kernels_compiled);
        assert!(all.bytes_in_use <= one.peak_bytes + (256 << 20));
    });
}

#[test]
fn batches_of_several_lengths_train_as_on_the_cpu() {
    train_on(vec![1, 2, 7, 16, 33, 64, 130], 3);
}

#[test]
#[ignore = "slow without a GPU"]
fn batches_of_200_lengths_compile_at_most_three_times_the_kernels_of_one() {
    train_on((1..=200).collect(), 4);
}
