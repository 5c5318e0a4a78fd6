//! Datasets, splits, the loader, and work in chunks.

use crate::support::*;
use oxyfuse::prelude::*;
use rayon::prelude::*;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex,
        mpsc::{Sender, channel},
    },
    thread::{self, ThreadId},
    time::Duration,
};

/// Sample `i` is `[i, -i]` and `i`.
fn counting(len: usize) -> TensorDataset {
    let numbers = Tensor::arange(0, len, 1);
    TensorDataset::new(Tensor::stack(&[&numbers, &-&numbers], 1).to_dtype(DType::F32), numbers)
}

fn labels(batches: impl IntoIterator<Item = (Tensor, Tensor)>) -> Vec<Vec<i64>> {
    batches.into_iter().map(|(_, labels)| labels.to_data()).collect()
}

struct Computed<F>(usize, F);

impl<F: Fn(usize) -> Tensor + Send + Sync> Dataset for Computed<F> {
    type Item = Tensor;

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize) -> Tensor {
        self.1(index)
    }
}

#[test]
fn batches_come_in_order_on_the_device_with_or_without_the_last() {
    let loader = DataLoader::new(counting(5), 2).device(Device::best());
    assert_eq!((loader.len(), labels(&loader)), (3, vec![vec![0, 1], vec![2, 3], vec![4]]));
    let (x, y) = loader.iter().nth(1).unwrap();
    assert_eq!((x.device(), y.dtype()), (Device::best(), DType::I64));
    assert_same(&x, &tensor(&[2.0, -2.0, 3.0, -3.0], [2, 2]), 0.0);
    let loader = loader.drop_last(true);
    assert_eq!((loader.len(), labels(&loader)), (2, vec![vec![0, 1], vec![2, 3]]));
    assert_eq!(DataLoader::new(counting(1), 2).drop_last(true).iter().count(), 0);
    assert_eq!(DataLoader::new(counting(0), usize::MAX).shuffle(true).iter().count(), 0);
}

#[test]
fn each_epoch_is_a_new_permutation_that_only_the_seed_decides() {
    let epochs = |seed, workers| {
        let loader = DataLoader::new(counting(50), 8).shuffle(true).seed(seed).num_workers(workers);
        [labels(&loader).concat(), labels(&loader).concat()]
    };
    let [mut first, second] = epochs(1, 0);
    assert!([1, 3, 20].iter().all(|&workers| epochs(1, workers) == [first.clone(), second.clone()]));
    assert!(first != second && first != epochs(2, 0)[0]);
    first.sort();
    assert_eq!(first, (0..50).collect::<Vec<_>>());
}

#[test]
fn augmentation_on_workers_repeats_with_the_seed() {
    let noisy = |workers| {
        let loader = DataLoader::new(Computed(6, |_| Tensor::rand([1])), 2).seed(3).num_workers(workers);
        loader
            .iter()
            .chain(loader.iter().skip(1))
            .flat_map(|batch| batch.to_vec())
            .map(f32::to_bits)
            .collect::<Vec<_>>()
    };
    let draws = noisy(0);
    assert_eq!(noisy(3), draws);
    assert_eq!(draws.iter().collect::<std::collections::BTreeSet<_>>().len(), 10);
}

#[test]
fn workers_build_batches_before_they_are_asked_for() {
    let (sender, built): (Sender<ThreadId>, _) = channel();
    let sender = Mutex::new(sender);
    let noting = move |index| {
        sender.lock().unwrap().send(thread::current().id()).unwrap();
        Tensor::scalar(index)
    };
    let batches = DataLoader::new(Computed(100, noting), 1).num_workers(2).prefetch_factor(3).iter();
    assert!((0..6).all(|_| built.recv_timeout(Duration::from_secs(60)).unwrap() != thread::current().id()));
    drop(batches);
    assert_eq!(built.try_iter().count(), 0);
}

#[test]
fn a_saved_place_resumes_and_a_broken_loop_starts_a_new_epoch() {
    let new = || DataLoader::new(counting(10), 3).shuffle(true);
    let loader = new();
    let (mut states, mut seen) = (Vec::new(), Vec::new());
    for (_, y) in (0..2).flat_map(|_| loader.iter()) {
        seen.push(y.to_data::<i64>());
        states.push(loader.state_dict());
    }
    for (taken, state) in (1..8).zip(&states) {
        let resumed = new();
        resumed.load_state_dict(state).unwrap();
        assert_eq!(labels((resumed.epoch()..2).flat_map(|_| resumed.iter())), seen[taken..]);
    }
    assert!(loader.iter().next().is_some() && loader.iter().count() == 4 && loader.epoch() == 4);
    let other = DataLoader::new(counting(11), 3).load_state_dict(&states[0]).unwrap_err();
    assert!(other.to_string().contains("had 10 samples but has 11"));
}

#[test]
fn a_datasets_panic_comes_out_of_the_loop() {
    let ragged = DataLoader::new(Computed(4, |index| Tensor::zeros([1 + index / 3])), 2);
    let payload = catch_unwind(AssertUnwindSafe(|| ragged.iter().count())).unwrap_err();
    assert!(payload.downcast_ref::<String>().unwrap().contains("sample 3 has a tensor of f32[2]"));
    assert!(panic_of(|| TensorDataset::new(Tensor::zeros([2]), Tensor::zeros([3]))).contains("[2] and [3] differ"));
    assert!(panic_of(|| counting(2).get(2)).contains("index 2 is out of range for 2 samples"));
}

#[test]
fn a_split_deals_every_sample_once() {
    let [a, b, c] = random_split(counting(11), [0.5, 0.3, 0.2], 7);
    assert_eq!([a.len(), b.len(), c.len()], [6, 3, 2]);
    assert_eq!(b.get(1).1.item(), b.indices()[1] as f64);
    let mut all = [a.indices(), b.indices(), c.indices()].concat();
    assert_eq!(random_split(counting(11), [6, 5], 7)[1].indices(), &all[6..]);
    assert_ne!(random_split(counting(11), [6, 5], 8)[1].indices(), &all[6..]);
    all.sort();
    assert_eq!(all, (0..11).collect::<Vec<_>>());
    assert!(panic_of(|| random_split(counting(11), [6, 6], 0)).contains("must sum to 11"));
}

#[test]
fn chunks_give_what_the_whole_would_within_their_budget() {
    alone(&[], || {
        let (device, budget) = (Device::best(), 1 << 18);
        let [x, weight] = [[3001, 16], [16, 256]].map(|shape| Tensor::from_vec(noise(&shape, 1).to_vec(), shape));
        let on_device = weight.to(device);
        let widest = std::cell::Cell::new(0);
        let map = |x: &Tensor| {
            widest.set(x.size(0));
            x.matmul(&on_device).tanh().matmul(&on_device.t())
        };
        let expected = x.matmul(&weight).tanh().matmul(&weight.t());
        assert_same(&map_chunks(&x, device, budget, map).unwrap(), &expected, 1e-4);
        // The hidden rows, of 1 KiB each, are what has to fit.
        assert!(widest.get() < budget / 1024);

        let products = |(a, b): &(Tensor, Tensor)| (a * b).sum_dim(0);
        let total = map_reduce_chunks(&(x.clone(), x.clone()), device, 1 << 16, products, |a, b| a + b).unwrap();
        assert_same(&total, &x.square().sum_dim(0), 1e-5);
        assert_eq!(map_chunks(&x.slice(..0), device, budget, map).unwrap().shape(), [0, 16]);
        assert!(matches!(map_chunks(&x, device, 300, map), Err(Error::OutOfMemory { limit: Some(300), .. })));
    });
}

/// Gets a batch's samples in rayon's jobs.
struct Parallel<D>(D);

impl<D: Dataset<Item = Tensor>> Dataset for Parallel<D> {
    type Item = Tensor;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize) -> Tensor {
        self.0.get(index)
    }

    fn batch(&self, indices: &[usize]) -> Tensor {
        Tensor::stack(&indices.par_iter().map(|&index| self.get(index)).collect::<Vec<_>>(), 0)
    }
}

#[test]
fn draws_under_par_iter_repeat_with_the_seed_and_leave_the_generator_alone() {
    alone(&[("RAYON_NUM_THREADS", "4")], || {
        let sample = |index| {
            thread::sleep(Duration::from_micros(300));
            if index < 8 { Tensor::zeros([1]) } else { Tensor::rand([1]) }
        };
        let epoch = |loader: DataLoader<Tensor>| loader.seed(1).iter().flat_map(|x| x.to_vec()).collect::<Vec<_>>();
        let expected = epoch(DataLoader::new(Computed(40, sample), 8));
        for (workers, is_on_rayon) in [(0, false), (2, false), (5, false), (2, true)] {
            let loader = DataLoader::new(Parallel(Computed(40, sample)), 8).num_workers(workers);
            manual_seed(2);
            assert_eq!(if is_on_rayon { rayon::scope(|_| epoch(loader)) } else { epoch(loader) }, expected);
            let next = Tensor::rand([]).item();
            manual_seed(2);
            assert_eq!(next, Tensor::rand([]).item());
        }
    });
}

#[test]
fn jobs_that_draw_nothing_run_side_by_side() {
    alone(&[("RAYON_NUM_THREADS", "4")], || {
        let (sender, receiver) = channel();
        let receiver = Mutex::new(receiver);
        let meeting = move |index| {
            match index {
                0 => receiver.lock().unwrap().recv_timeout(Duration::from_secs(30)).unwrap(),
                _ => sender.send(()).unwrap(),
            }
            Tensor::scalar(index)
        };
        assert_eq!(DataLoader::new(Parallel(Computed(2, meeting)), 2).iter().next().unwrap().to_vec(), [0.0, 1.0]);
    });
}

#[test]
fn an_unshuffled_epoch_takes_no_memory_for_its_order() {
    let mut batches = DataLoader::new(Computed(1 << 50, Tensor::scalar), 2).iter();
    assert_eq!((batches.len(), batches.nth(1).unwrap().to_vec()), (1 << 49, vec![2.0, 3.0]));
}

/// A checkpoint holds only the seed and the place.
#[test]
fn a_seed_gives_the_orders_that_it_gave_in_the_first_release() {
    let loader = DataLoader::new(counting(10), 3).shuffle(true).seed(7);
    assert_eq!(
        [labels(&loader).concat(), labels(&loader).concat()],
        [[3, 1, 4, 8, 9, 6, 7, 0, 5, 2], [6, 8, 9, 4, 7, 5, 1, 0, 3, 2]]
    );
}
