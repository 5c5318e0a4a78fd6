//! Groups whose ranks are threads on the CPU.

mod sharding;

use super::{DataParallel, ProcessGroup, ReduceOp, buckets, group::Membership};
use crate::{
    backend::collective::Collective,
    graph::{Node, Value},
    prelude::*,
    runtime::Peers,
    tensor::random::with_seed,
};
use parking_lot::Mutex;
use std::{
    ops::ControlFlow,
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

type Message = (Collective, Tensor);

/// Sends each source to every rank, and logs it.
struct Threads {
    rank: usize,
    to: Vec<mpsc::Sender<Message>>,
    from: Mutex<Vec<mpsc::Receiver<Message>>>,
    log: Log,
}

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<(Collective, usize)>>>, Arc<Mutex<Option<Watched>>>);

/// A value, and whether it was still pending at each collective.
type Watched = (Weak<Node>, Vec<bool>);

impl Log {
    fn take(&self) -> Vec<(Collective, usize)> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Peers for Threads {
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn begin(&self, collective: Collective, sources: &[Value]) -> Result<Vec<Value>> {
        let lost = || Error::Distributed { reason: "a rank has ended".into() };
        let one = |source: &Value| {
            assert!(source.computed().is_some() && source.rank() == 1);
            self.log.0.lock().push((collective, source.numel()));
            if let Some((watched, states)) = &mut *self.log.1.lock() {
                states.push(Value::upgrade(watched).is_some_and(|value| value.pending_op().is_some()));
            }
            self.to.iter().for_each(|rank| drop(rank.send((collective, Tensor::untracked(source.clone())))));
            let mut all = Vec::new();
            for rank in self.from.lock().iter() {
                let (theirs, tensor) = rank.recv_timeout(Duration::from_secs(60)).map_err(|_| lost())?;
                assert_eq!((theirs, tensor.shape()), (collective, &*source.shape), "the ranks are out of step");
                all.push(tensor);
            }
            let reduced = |op| match (op, Tensor::stack(&all, 0)) {
                (ReduceOp::Sum, all) => all.sum_dim(0).to_dtype(source.dtype),
                (ReduceOp::Mean, all) => all.mean_dim(0),
                // NCCL passes over a NaN.
                (ReduceOp::Max, all) => all.masked_fill(&all.isnan(), f64::NEG_INFINITY).max_dim(0),
                (ReduceOp::Min, all) => all.masked_fill(&all.isnan(), f64::INFINITY).min_dim(0),
            };
            let result = match collective {
                Collective::AllReduce(op) => reduced(op),
                Collective::Broadcast { root } => all[root].clone(),
                Collective::Mean { root } if root == self.rank => reduced(ReduceOp::Mean),
                Collective::Mean { .. } => Tensor::full_like(&all[0], f64::NAN),
                Collective::AllGather => Tensor::cat(&all, 0),
                Collective::ReduceScatter(op) => reduced(op).chunk(all.len(), 0).swap_remove(self.rank),
            };
            let result = Tensor::untracked(result.value.contiguous());
            realize(&[&result]);
            Ok(result.value)
        };
        sources.iter().map(one).collect()
    }
}

/// What `body` gives on each rank. They draw different random numbers.
pub(crate) fn on_ranks<R: Send>(world_size: usize, body: impl Fn(&ProcessGroup, &Log) -> R + Sync) -> Vec<R> {
    let mut to: Vec<Vec<_>> = (0..world_size).map(|_| Vec::new()).collect();
    let connect = |_| {
        let open = |senders: &mut Vec<_>| {
            let (sender, receiver) = mpsc::channel();
            senders.push(sender);
            receiver
        };
        to.iter_mut().map(open).collect()
    };
    let from: Vec<Vec<_>> = (0..world_size).map(connect).collect();
    thread::scope(|scope| {
        let start = |(rank, (to, from))| {
            let (body, log) = (&body, Log::default());
            let peers = Box::new(Threads { rank, to, from: Mutex::new(from), log: log.clone() });
            let group = match world_size {
                1 => ProcessGroup::ALONE,
                _ => ProcessGroup::of(Membership { rank, world_size, device: Device::Cpu, peers }),
            };
            scope.spawn(move || with_seed(rank as u64, || body(&group, &log)))
        };
        let threads: Vec<_> = to.into_iter().zip(from).enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn model() -> Sequential {
    Sequential::new().add(Linear::new(6, 16)).add(Relu).add(Linear::new(16, 3))
}

fn data(samples: usize) -> (Tensor, Tensor) {
    with_seed(99, || (Tensor::randn([samples, 6]), Tensor::randn([samples, 3])))
}

fn weights(model: &impl Module) -> Vec<f32> {
    model.parameters().iter().flat_map(|parameter| parameter.tensor().to_vec()).collect()
}

#[track_caller]
fn assert_close(found: &[f32], wanted: &[f32]) {
    assert_eq!(found.len(), wanted.len());
    let error = found.iter().zip(wanted).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(error < 1e-5 && found.iter().all(|number| number.is_finite()), "{error}");
}

#[test]
fn collectives_start_once_and_in_order_whatever_is_read() {
    on_ranks(2, |group, log| {
        let x = Tensor::arange(0, 4, 1) + 10 * group.rank();
        drop(group.broadcast(&x, 1).unwrap());
        let [first, second] = [(); 2].map(|()| group.all_reduce(&x, ReduceOp::Sum).unwrap());
        let gathered = group.all_gather(&x.narrow(0, 1, 2)).unwrap();
        let sum = (Collective::AllReduce(ReduceOp::Sum), 4);
        assert_eq!(log.take(), [(Collective::Broadcast { root: 1 }, 4), sum, sum, (Collective::AllGather, 2)]);
        if group.rank() == 0 {
            assert_eq!(gathered.to_vec(), [1.0, 2.0, 11.0, 12.0]);
            assert_eq!((second + &first).to_vec(), [20.0, 24.0, 28.0, 32.0]);
            assert_eq!(x.to_vec(), [0.0, 1.0, 2.0, 3.0]);
        }
        assert_eq!(log.take(), []);
    });
}

#[test]
fn collectives_have_gradients() {
    type Case = (fn(&ProcessGroup, &Tensor) -> Result<Tensor>, [[f32; 2]; 2]);
    // Rank r weighs its result's elements by (r + 1) · (1, 2, ...).
    let cases: [Case; 5] = [
        (|group, x| group.all_reduce(x, ReduceOp::Sum), [[3.0, 6.0], [3.0, 6.0]]),
        (|group, x| group.all_reduce(x, ReduceOp::Mean), [[1.5, 3.0], [1.5, 3.0]]),
        (|group, x| group.broadcast(x, 1), [[0.0, 0.0], [3.0, 6.0]]),
        (|group, x| group.all_gather(x), [[3.0, 6.0], [9.0, 12.0]]),
        (|group, x| group.reduce_scatter(x, ReduceOp::Mean), [[0.5, 1.0], [0.5, 1.0]]),
    ];
    for (collective, wanted) in cases {
        let gradients = on_ranks(2, |group, _| {
            let x = Tensor::ones([2]).with_grad();
            let y = collective(group, &x).unwrap();
            (&y * Tensor::arange(1, y.numel() + 1, 1) * (group.rank() + 1)).sum().backward();
            x.grad().unwrap().to_vec()
        });
        assert_eq!(gradients, wanted);
    }
}

#[test]
fn a_nan_on_one_rank_wins_a_maximum_and_a_minimum() {
    on_ranks(2, |group, _| {
        let x = Tensor::from_vec([[1.0, f32::NAN, 3.0, 8.0], [2.0, 5.0, f32::NAN, 7.0]][group.rank()].to_vec(), [2, 2]);
        let shown = |result: Result<Tensor>| format!("{:?}", result.unwrap().to_vec());
        assert_eq!(shown(group.all_reduce(&x, ReduceOp::Max)), "[2.0, NaN, NaN, 8.0]");
        assert_eq!(shown(group.reduce_scatter(&x, ReduceOp::Min)), ["[1.0, NaN]", "[NaN, 7.0]"][group.rank()]);
    });
}

#[test]
fn buckets_keep_order_dtypes_and_their_size() {
    let mebibytes = |count: usize, dtype: DType| Tensor::zeros([(count << 20) / dtype.size()]).to_dtype(dtype);
    let sizes =
        [(20, DType::F32), (1, DType::F64), (12, DType::F32), (0, DType::F32), (40, DType::F32), (1, DType::F32)];
    let tensors = sizes.into_iter().chain([(2, DType::F64)]).map(|(count, dtype)| mebibytes(count, dtype));
    assert_eq!(buckets::assign(&tensors.collect::<Vec<_>>()), [vec![0, 2], vec![1, 6], vec![4], vec![5]]);
}

/// The weights after some clipped steps, each of which accumulates over two batches.
fn train(group: &ProcessGroup, log: &Log) -> Vec<f32> {
    let (model, (x, y)) = (model(), data(24));
    let parameters = model.parameters();
    let mut optimizer = DataParallel::new(Sgd::new(parameters.clone(), 0.1).momentum(0.9), &model, group).unwrap();
    let [x, y] = [x, y].map(|all| all.chunk(group.world_size(), 0).swap_remove(group.rank()).chunk(2, 0));
    for _ in 0..12 {
        log.take();
        optimizer.zero_grad();
        for (x, y) in x.iter().zip(&y) {
            let loss = mse_loss(&model.forward(x), y);
            loss.backward();
            assert!(group.rank() > 0 || loss.item() > 0.0);
        }
        assert_eq!(log.take(), []);
        let _ = clip_grad_norm(&parameters, 0.5);
        clip_grad_value(&parameters, 0.05);
        optimizer.step();
        assert_eq!(log.take().len(), usize::from(group.world_size() > 1));
    }
    weights(&model)
}

#[test]
fn ranks_with_a_part_of_the_batch_follow_one_with_all_of_it() {
    let (alone, three) = (on_ranks(1, train), on_ranks(3, train));
    assert_close(&three[0], &alone[0]);
    assert!(three.iter().all(|rank| *rank == three[0]));
}

#[test]
fn a_gradient_that_one_rank_lacks_counts_as_zeros() {
    let ends = on_ranks(2, |group, _| {
        let weight = Param::new(Tensor::zeros([1]));
        let mut optimizer = DataParallel::new(Sgd::new(vec![weight.clone()], 1.0), &weight, group).unwrap();
        for _ in 0..2 {
            optimizer.zero_grad();
            if group.rank() == 1 {
                weight.tensor().sum().backward();
            }
            optimizer.step();
        }
        weight.tensor().item()
    });
    assert_eq!(ends, [-1.0, -1.0]);
}

#[test]
fn a_parameter_that_no_rank_used_is_left_alone() {
    let ends = on_ranks(3, |group, log| {
        let all = [(); 3].map(|()| Param::new(Tensor::ones([1]))).to_vec();
        let mut optimizer = DataParallel::new(AdamW::new(all.clone(), 0.1).weight_decay(0.5), &all, group).unwrap();
        log.take();
        all[0].tensor().sum().backward();
        if group.rank() == 1 {
            (all[1].tensor() * 0.0).sum().backward();
        }
        let _ = clip_grad_norm(&all, 10.0);
        optimizer.step();
        assert_eq!(log.take().len(), 1);
        assert!(all[1].grad().is_some() && all[2].grad().is_none());
        assert_eq!(optimizer.state_dict()["2.step"].item(), 0.0);
        weights(&all)
    });
    ends.iter().for_each(|weights| assert_close(weights, &[0.85, 0.95, 1.0]));
}

/// A dropout mask and some noise.
fn draws() -> Vec<f32> {
    [dropout(&Tensor::ones([64]), 0.5, true).to_vec(), Tensor::randn([4]).to_vec()].concat()
}

#[test]
fn ranks_with_one_seed_share_their_data_but_draw_apart_in_training() {
    let run = |group: &ProcessGroup, _: &Log| {
        with_seed(7, || {
            let model = model();
            let mut optimizer = DataParallel::new(Sgd::new(model.parameters(), 0.1), &model, group).unwrap();
            let (x, mut drawn) = (Tensor::randn([12, 6]), Vec::new());
            let loader =
                DataLoader::new(TensorDataset::new(x.clone(), x.clone()), 2).shuffle(true).shard(group).unwrap();
            for (x, _) in &loader {
                drawn.push(draws());
                optimizer.zero_grad();
                model.forward(&dropout(&x, 0.5, true)).sum().backward();
                optimizer.step();
            }
            (x.to_vec(), weights(&model), drawn)
        })
    };
    let ranks = on_ranks(3, run);
    assert!(ranks.iter().all(|rank| rank.0 == ranks[0].0 && rank.1 == ranks[0].1));
    let all: Vec<&Vec<f32>> = ranks.iter().flat_map(|rank| &rank.2).collect();
    for (at, one) in all.iter().enumerate() {
        assert!(all[..at].iter().all(|other| one[..64] != other[..64] && one[64..] != other[64..]));
    }
    assert_eq!(ranks, on_ranks(3, run));
    assert_eq!(ranks[0].2[0], on_ranks(1, run)[0].2[0]);
}

#[test]
fn each_rank_resumes_its_own_draws_from_the_checkpoint_of_rank_zero() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let run = |resumes: bool| {
        on_ranks(2, |group, _| {
            with_seed(u64::from(resumes), || {
                let model = model();
                let mut optimizer = DataParallel::new(Sgd::new(model.parameters(), 0.1), &model, group).unwrap();
                if resumes {
                    Checkpoint::load(&path).unwrap().restore(&model, &mut optimizer).unwrap();
                } else {
                    model.forward(&Tensor::randn([2, 6])).sum().backward();
                    optimizer.step();
                    if group.rank() == 0 {
                        Checkpoint::new(&model, &optimizer, 1).save(&path).unwrap();
                    }
                }
                draws()
            })
        })
    };
    let first = run(false);
    assert_ne!(first[0], first[1]);
    assert_eq!(run(true), first);
}

#[test]
fn an_overflow_on_one_rank_skips_the_step_on_all() {
    let ends = on_ranks(2, |group, _| {
        let (weight, mut scaler) = (Param::new(Tensor::ones([1])), GradScaler::new());
        let mut optimizer = DataParallel::new(Sgd::new(vec![weight.clone()], 1.0), &weight, group).unwrap();
        scaler.scale(&(weight.tensor() * [1.0, 1e38][group.rank()]).sum()).backward();
        scaler.step(&mut optimizer);
        scaler.update();
        (weight.tensor().item(), scaler.get_scale())
    });
    assert_eq!(ends, [(1.0, 32768.0); 2]);
}

#[test]
fn models_that_differ_are_refused() {
    on_ranks(2, |group, _| {
        let model = Linear::new(2, 2 + group.rank());
        let error = DataParallel::new(Sgd::new(model.parameters(), 1.0), &model, group).unwrap_err();
        assert!(error.to_string().contains("models differ"), "{error}");
    });
}

#[test]
fn a_rank_that_is_lost_during_clipping_fails_the_step() {
    on_ranks(2, |group, _| {
        let (model, (x, y)) = (model(), data(4));
        let mut optimizer = DataParallel::new(Sgd::new(model.parameters(), 1.0), &model, group).unwrap();
        if group.rank() == 0 {
            let before = weights(&model);
            mse_loss(&model.forward(&x), &y).backward();
            let _ = clip_grad_norm(&model.parameters(), 1.0);
            assert!(matches!(optimizer.try_step(), Err(Error::Distributed { .. })));
            assert_eq!(weights(&model), before);
        }
    });
}

#[test]
fn a_lost_rank_is_an_error_through_a_scaler_and_a_wrapper_too() {
    on_ranks(2, |group, _| {
        let (weight, mut scaler) = (Param::new(Tensor::ones([1])), GradScaler::new());
        let mut optimizer =
            Ema::new(DataParallel::new(Sgd::new(vec![weight.clone()], 1.0), &weight, group).unwrap(), 0.9);
        if group.rank() == 0 {
            scaler.scale(&weight.tensor().sum()).backward();
            assert!(matches!(scaler.try_step(&mut optimizer), Err(Error::Distributed { .. })));
            weight.tensor().sum().backward();
            assert!(matches!(optimizer.try_step(), Err(Error::Distributed { .. })));
        }
    });
}

#[test]
fn a_rank_that_misses_an_update_does_not_go_on() {
    on_ranks(2, |group, _| {
        let weight = Param::new(Tensor::ones([1]));
        let mut optimizer = DataParallel::new(Sgd::new(vec![weight.clone()], 1.0), &weight, group).unwrap();
        weight.tensor().sum().backward();
        let full = Error::OutOfMemory { device: Device::Cpu, requested: 1, in_use: 0, limit: None, needed_by: None };
        assert!(crate::optim::in_step(&mut optimizer, |_| Err(full)).is_err());
        assert!(optimizer.try_step().unwrap_err().to_string().contains("resume from a checkpoint"));
    });
}

fn numbers(group: &ProcessGroup, samples: usize, batch: usize) -> DataLoader {
    let all = Tensor::arange(0, samples, 1);
    DataLoader::new(TensorDataset::new(all.clone(), all), batch).shuffle(true).shard(group).unwrap()
}

/// The samples of each step, rank after rank.
fn by_step(ranks: Vec<Vec<Vec<f32>>>) -> Vec<Vec<f32>> {
    assert!(ranks.iter().all(|rank| rank.iter().map(Vec::len).eq(ranks[0].iter().map(Vec::len))));
    (0..ranks[0].len()).map(|step| ranks.iter().flat_map(|rank| rank[step].clone()).collect()).collect()
}

fn epoch(loader: &DataLoader) -> Vec<Vec<f32>> {
    loader.iter().map(|(samples, _)| samples.to_vec()).collect()
}

#[test]
fn shards_together_are_the_batches_of_one_loader() {
    let mut wanted = by_step(on_ranks(1, |group, _| epoch(&numbers(group, 25, 6))));
    let padding = wanted[0][..2].to_vec();
    wanted[4].extend(padding);
    assert_eq!(by_step(on_ranks(3, |group, _| epoch(&numbers(group, 25, 2)))), wanted);
    assert_eq!(by_step(on_ranks(3, |group, _| epoch(&numbers(group, 25, 2).drop_last(true)))), wanted[..4]);
    assert_eq!(on_ranks(3, |group, _| numbers(group, 25, 2).len()), [5; 3]);
}

#[test]
fn a_loader_resumes_with_another_number_of_ranks() {
    let state = on_ranks(2, |group, _| {
        let loader = numbers(group, 24, 3);
        let _first = loader.iter().next();
        loader.state_dict()
    });
    let rest = on_ranks(3, |group, _| {
        let loader = numbers(group, 24, 2);
        loader.load_state_dict(&state[0]).unwrap();
        epoch(&loader)
    });
    assert_eq!(by_step(rest), on_ranks(1, |group, _| epoch(&numbers(group, 24, 6)))[0][1..]);
}

#[test]
fn a_trainer_writes_from_rank_zero_and_resumes_with_another_number_of_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let fit = |world_size: usize, name: &str, stop_after: usize| {
        on_ranks(world_size, |group, _| {
            let (model, (x, y), rank) = (model(), data(48), group.rank());
            let mut optimizer = DataParallel::new(Sgd::new(model.parameters(), 0.05), &model, group).unwrap();
            let loader = DataLoader::new(TensorDataset::new(x, y), 12 / world_size).seed(1).shuffle(true);
            let is_last = |epoch: &Epoch| rank + 1 == world_size && epoch.epoch == stop_after;
            let history = Trainer::new(&model, &mut optimizer, mse_loss)
                .epochs(4)
                .progress(false)
                .validation_split(0.25)
                .callback(|epoch| if is_last(epoch) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
                .checkpoint(folder.path().join(name))
                .csv_log(folder.path().join(format!("{rank}.csv")))
                .fit(&loader.shard(group).unwrap())
                .unwrap();
            let losses = history.epochs.iter().flat_map(|epoch| [&epoch.training, epoch.validation.as_ref().unwrap()]);
            [losses.map(|scores| scores.loss as f32).collect(), weights(&model)].concat()
        })
    };
    let (alone, stopped, resumed) = (fit(1, "alone", 4), fit(2, "shared", 2), fit(3, "shared", 4));
    assert_close(&stopped[0][..4], &alone[0][..4]);
    assert_close(&resumed[0], &alone[0]);
    assert!(stopped[0] == stopped[1] && resumed.iter().all(|rank| *rank == resumed[0]));
    assert!(folder.path().join("0.csv").exists() && !folder.path().join("1.csv").exists());
}

#[test]
fn ranks_share_a_stream_and_score_it_as_one() {
    let fit = |world_size: usize| {
        on_ranks(world_size, |group, _| {
            let (model, (x, y)) = (model(), data(48));
            let rows = move |rows: &[i64]| {
                let rows = Tensor::from_data(rows.to_vec(), [rows.len()]);
                Ok((x.index_select(0, &rows), y.index_select(0, &rows)))
            };
            let stream = StreamLoader::new(|| Ok((0..48).map(Ok)), 6 / world_size, rows).seed(1).shuffle(20);
            let mut optimizer = DataParallel::new(Sgd::new(model.parameters(), 0.05), &model, group).unwrap();
            let trainer = Trainer::new(&model, &mut optimizer, mse_loss).epochs(2).accumulate(2).progress(false);
            let history = trainer.metric(Metric::r2()).fit(&stream.shard(group).unwrap()).unwrap();
            let scores = history.epochs.iter().map(|epoch| epoch.training.metrics["r2"] as f32);
            [scores.collect(), weights(&model)].concat()
        })
    };
    let (alone, shared) = (fit(1), fit(3));
    shared.iter().for_each(|rank| assert_close(rank, &alone[0]));
}
