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

/// That tool loses track of launches from several threads, so it gets the same kernels from one.
fn is_under_racecheck() -> bool {
    std::env::var("SUITE_SANITIZER").is_ok_and(|tool| tool == "racecheck")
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

        let servers = if is_under_racecheck() { 0 } else { 8 };
        let (start, is_trained) = (Barrier::new(servers + 1), AtomicBool::new(false));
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
            (0..servers).for_each(|server| drop(scope.spawn(move || serve(server))));
            start.wait();
            let losses = train_on(device);
            is_trained.store(true, Ordering::Relaxed);
            losses
        });
        assert_same(&losses, &train_on(Device::Cpu), 1e-4);
        for (number, expected) in expected.iter().enumerate().take(8) {
            assert_close(&no_grad(|| served.forward(&request(number, device))), expected, 1e-5);
        }
    });
}

#[test]
fn on_the_cpu_a_request_does_not_wait_for_another_threads_plan() {
    without_deadlock(FUSED, || {
        let x = Tensor::from_vec(vec![1.0, 2.0], [2]);
        let batch = thread::spawn(|| {
            realize(&[&(0..40).fold(Tensor::randn([512, 1024]), |x, _| (x * 3.0).sin().cumsum(1)).sum()]);
        });
        // The batch's temporaries are in use only while its plan runs.
        let (is_running, mut answered) = (|| Device::Cpu.stats().bytes_in_use >= 2 << 20, 0);
        while !batch.is_finished() {
            let was_running = is_running();
            assert_eq!((&x * &x).sum().item(), 5.0);
            answered += usize::from(was_running && is_running());
            thread::sleep(Duration::from_micros(200));
        }
        batch.join().unwrap();
        assert!(answered >= 3, "{answered} requests were answered meanwhile");
    });
}

#[test]
fn threads_that_need_the_same_pending_values_all_get_them() {
    without_deadlock(&[FUSED, &[("RAYON_NUM_THREADS", if is_under_racecheck() { "1" } else { "4" })]].concat(), || {
        let device = Device::best();
        for round in 0..12 {
            // Each link may overwrite the one before, and each thread needs another part of the chain.
            let start = Tensor::from_vec(vec![round as f32; 1 << 17], [128, 1024]).to(device);
            let mut links = vec![start + 1.0];
            (0..5).for_each(|at| links.push(links[at].mean_keepdim(1) + 1.0 + Tensor::zeros_like(&links[at])));
            let work = links.into_iter().zip(1..).flat_map(|(link, at)| [(link.flatten(0, 1), at), (link * 1.0, at)]);
            let check = |(x, at): (Tensor, i32)| {
                assert_eq!((x.min().item(), x.max().item()), ((round + at).into(), (round + at).into()))
            };
            work.collect::<Vec<_>>().into_par_iter().with_max_len(1).for_each(check);
        }
    });
}

#[test]
fn threads_that_miss_the_same_plan_build_it_once() {
    without_deadlock(FUSED, || {
        let (device, threads) = (Device::best(), if is_under_racecheck() { 1 } else { 4 });
        let (x, start) = (tensor(&[1.0; 16], [4, 4]), Barrier::new(threads));
        let plans = device.stats().plans_built;
        let work = || {
            let y = (0..200).fold(x.clone(), |y, _| y.matmul(&x) / 4.0).sum();
            start.wait();
            assert_eq!(y.item(), 16.0);
        };
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        assert_eq!(device.stats().plans_built, plans + 1);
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
    without_deadlock(&[("RAYON_NUM_THREADS", if is_under_racecheck() { "1" } else { "4" })], || {
        let plain = (0..12).map(|step| {
            let (x, labels): (Vec<_>, Vec<_>) = (0..16).map(|row| batch(1, 16 * step + row, Device::Cpu)).unzip();
            (Tensor::cat(&x, 0), Tensor::cat(&labels, 0))
        });
        let (expected, device) = (train(Device::Cpu, plain), Device::best());
        for (builder, workers) in [(Device::Cpu, 3), (device, 0)] {
            let loader = DataLoader::new(Augmented(builder), 16).num_workers(workers).device(device);
            assert_same(&train(device, loader.iter()), &expected, 1e-4);
            assert_same(&rayon::scope(|_| train(device, loader.iter())), &expected, 1e-4);
        }
    });
}

#[test]
fn loops_on_all_of_rayons_threads_do_not_starve_a_dataset_that_uses_rayon() {
    without_deadlock(&[("RAYON_NUM_THREADS", "1")], || {
        let loader = || DataLoader::new(Augmented(Device::Cpu), 16);
        let inputs = |batches: Vec<(Tensor, Tensor)>| batches.iter().flat_map(|(x, _)| x.to_vec()).collect::<Vec<_>>();
        let expected = inputs(loader().iter().collect());
        assert_eq!(expected.len(), 12 * 16 * FEATURES);
        (0..4).into_par_iter().for_each(|_| assert_eq!(inputs(loader().iter().collect()), expected));
        // These epochs have their workers before they come to the pool.
        let mut begun = loader().iter();
        let first = begun.next();
        assert_eq!(inputs(rayon::scope(|_| first.into_iter().chain(begun).collect())), expected);
        assert_eq!(loader().iter().par_bridge().count(), 12);
        let unread = loader().iter();
        rayon::scope(|_| drop(unread));
    });
}
