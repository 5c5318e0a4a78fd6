//! Threads share a device, and rayon's pool, without mixing their results or waiting for each other for ever.

use super::*;
use rayon::prelude::*;
use std::{
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

/// Makes a deadlock a failure. The process is the test's own, so the stuck threads hold up no other test.
fn without_deadlock(environment: &[(&str, &str)], body: impl FnOnce() + Send + 'static) {
    alone(environment, || {
        let (done, wait) = mpsc::channel();
        let worker = thread::spawn(move || {
            body();
            done.send(()).unwrap();
        });
        assert_ne!(wait.recv_timeout(Duration::from_secs(120)), Err(RecvTimeoutError::Timeout), "deadlock");
        worker.join().unwrap();
    });
}

/// The losses, each read only at the end.
fn train(device: Device, batches: impl Iterator<Item = (Tensor, Tensor)>) -> Tensor {
    let model = classifier(64, 2).to(device);
    let mut optimizer = adam(&model);
    let step = |batch| {
        let loss = backward(&model, &mut optimizer, batch);
        optimizer.step();
        loss.detach()
    };
    let losses: Vec<Tensor> = batches.map(step).collect();
    Tensor::from_data(losses.iter().map(Tensor::item).collect(), [losses.len()])
}

#[test]
fn eight_threads_serve_one_model_while_another_trains_a_second() {
    without_deadlock(&[], || {
        let device = Device::best();
        let train_on = |device| train(device, (0..40).map(|step| batch(16, step, device)));
        // The two models have one shape, and so do half the batches, so the threads share plans and captures.
        let (served, reference) = (classifier(64, 1).to(device), classifier(64, 1));
        [&served, &reference].iter().for_each(|model| model.eval());
        let request = |number: usize, device| batch([16, 5][number % 2], number, device).0;
        let expected: Vec<Vec<f64>> =
            (0..64).map(|number| reference.forward(&request(number, Device::Cpu)).to_data()).collect();

        let (start, is_trained) = (Barrier::new(9), AtomicBool::new(false));
        let serve = |server: usize| {
            start.wait();
            let mut unread = Vec::new();
            for turn in (0..1000).take_while(|&turn| turn < 24 || !is_trained.load(Ordering::Relaxed)) {
                let number = (8 * server + turn) % expected.len();
                let answer = no_grad(|| served.forward(&request(number, device)));
                if turn % 3 == 0 {
                    realize(&[&answer]);
                    unread.push((number, answer));
                } else {
                    assert_close(&answer, &expected[number], 1e-5);
                }
            }
            unread.iter().for_each(|(number, answer)| assert_close(answer, &expected[*number], 1e-5));
        };
        let losses = thread::scope(|scope| {
            (0..8).for_each(|server| drop(scope.spawn(move || serve(server))));
            start.wait();
            let losses = train_on(device);
            is_trained.store(true, Ordering::Relaxed);
            losses
        });
        assert_same(&losses, &train_on(Device::Cpu), 1e-4);
    });
}

/// Builds its samples on rayon's threads, by a matmul that the CPU shares among those same threads.
struct Augmented(Device);

impl Dataset for Augmented {
    type Item = (Tensor, Tensor);

    fn len(&self) -> usize {
        12 * 16
    }

    fn get(&self, index: usize) -> (Tensor, Tensor) {
        let ((x, label), ones) = (batch(1, index, self.0), Tensor::ones([128, 128]).to(self.0));
        let sample = (x * ones.matmul(&ones).mean() / 128.0).slice(0);
        (sample.to(Device::Cpu), label.slice(0).to(Device::Cpu))
    }

    fn batch(&self, indices: &[usize]) -> (Tensor, Tensor) {
        let sample = |&index: &usize| Some(self.get(index)).inspect(|(x, _)| realize(&[x])).unwrap();
        let (x, labels): (Vec<Tensor>, Vec<Tensor>) = indices.par_iter().map(sample).unzip();
        (Tensor::stack(&x, 0), Tensor::stack(&labels, 0))
    }
}

#[test]
fn a_loader_that_builds_tensors_on_rayon_feeds_training_without_deadlock() {
    without_deadlock(&[("RAYON_NUM_THREADS", "4")], || {
        let plain = (0..12).map(|step| {
            let (x, labels): (Vec<_>, Vec<_>) = (0..16).map(|row| batch(1, 16 * step + row, Device::Cpu)).unzip();
            (Tensor::cat(&x, 0), Tensor::cat(&labels, 0))
        });
        let (expected, device) = (train(Device::Cpu, plain), Device::best());
        for (builder, workers) in [(Device::Cpu, 3), (device, 0)] {
            let loader = DataLoader::new(Augmented(builder), 16).num_workers(workers).device(device);
            // The loop too is on one of rayon's threads, which runs the loader's jobs while it waits for them.
            let losses = rayon::scope(|_| train(device, loader.iter()));
            assert_same(&losses, &expected, 1e-4);
        }
    });
}
