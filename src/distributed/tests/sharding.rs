//! Ranks that share their state out, or reduce while the backward pass runs.

use super::*;
use crate::{
    distributed::Sharding,
    models::{Llama, LlamaConfig},
};

const WAYS: [Sharding; 2] = [Sharding::Optimizer, Sharding::All];

fn llama(checkpoint: bool) -> Llama {
    Llama::new(LlamaConfig::new().layers(4).width(16).heads(2).hidden(32).vocab(20).tied(true).checkpoint(checkpoint))
}

/// Two passes, on this rank's part of the step's batch. Gives the mean loss.
fn step(model: &impl Forward, optimizer: &mut impl Optimizer, group: &ProcessGroup, number: u64) -> f32 {
    let text = with_seed(number, || (Tensor::rand([8, 7]).square() * 20).to_dtype(DType::I64));
    let mut total = Tensor::zeros([]);
    for (pass, text) in text.chunk(group.world_size(), 0)[group.rank()].chunk(2, 0).iter().enumerate() {
        let loss =
            cross_entropy(&model.forward(&text.slice((.., ..6))).flatten(0, 1), &text.slice((.., 1..)).flatten(0, 1));
        if pass == 0 {
            optimizer.zero_grad();
        }
        // One rank reads what the others do not.
        assert!(group.rank() != 1 || loss.item() > 0.0);
        loss.backward();
        total += loss.detach();
    }
    let _ = clip_grad_norm(&model.parameters(), 0.5);
    optimizer.step();
    group.all_reduce(&total, ReduceOp::Mean).unwrap().item() as f32
}

fn losses<M: Forward, O: Optimizer>(ranks: usize, how: Sharding, model: fn() -> M, optimizer: fn(&M) -> O) -> Vec<f32> {
    let run = |group: &ProcessGroup, _: &Log| {
        let model = model();
        let mut optimizer = DataParallel::sharded(optimizer(&model), &model, group, how).unwrap();
        (0..5).map(|number| step(&model, &mut optimizer, group, number)).collect()
    };
    on_ranks(ranks, run).swap_remove(0)
}

fn sgd(model: &impl Module) -> Sgd {
    Sgd::new(model.parameters(), 0.3).momentum(0.9)
}

fn assert_as_alone<M: Forward, O: Optimizer>(ranks: usize, model: fn() -> M, optimizer: fn(&M) -> O) {
    let alone = losses(1, Sharding::All, model, optimizer);
    assert!(alone[4] < alone[0] - 0.01, "{alone:?}");
    WAYS.into_iter().for_each(|how| assert_close(&losses(ranks, how, model, optimizer), &alone));
}

#[test]
fn sharded_ranks_have_the_losses_of_one() {
    assert_as_alone(4, || llama(false), sgd);
    assert_as_alone(2, || llama(true), |model| Lookahead::new(sgd(model)).k(2));
    assert_as_alone(2, || Sequential::new().add(Embedding::new(20, 8)).add(Lstm::new(8, 20).batch_first(true)), sgd);
}

#[test]
fn each_of_four_ranks_holds_under_a_third_of_the_state() {
    on_ranks(4, |group, log| {
        let model = llama(true);
        let mut optimizer =
            DataParallel::sharded(AdamW::new(model.parameters(), 0.01), &model, group, Sharding::All).unwrap();
        log.take();
        step(&model, &mut optimizer, group, 0);
        let size: usize = model.parameters().iter().map(|parameter| parameter.tensor().numel()).sum();
        let state = [model.state_dict(), optimizer.state_dict()].into_iter().flat_map(StateDict::into_values);
        let gradients = model.parameters().into_iter().filter_map(|parameter| parameter.grad());
        let held: usize = state.chain(gradients).filter(|x| !x.value.is_elsewhere()).map(|x| x.numel()).sum();
        assert!(3 * held < 4 * size, "{held} of {size}");
        // Each of the two passes fetches most weights again for its backward half, and gradients leave before that has ended.
        let log = log.take();
        let is_fetch = |entry: &(Collective, usize)| matches!(entry.0, Collective::Broadcast { .. });
        assert!(log.iter().filter(|entry| is_fetch(entry)).map(|entry| entry.1).sum::<usize>() > 3 * size);
        let first = log.iter().position(|entry| matches!(entry.0, Collective::Mean { .. })).unwrap();
        assert!(is_fetch(
            &log[first..].iter().find(|entry| !matches!(entry.0, Collective::Mean { .. })).copied().unwrap()
        ));
    });
}

#[test]
fn a_sharded_checkpoint_resumes_on_any_number_of_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let run = |ranks: usize, how: Sharding, steps: std::ops::Range<u64>| {
        let run = |group: &ProcessGroup, _: &Log| {
            let model = llama(false);
            let mut optimizer = DataParallel::sharded(Lookahead::new(sgd(&model)), &model, group, how).unwrap();
            if steps.start > 0 {
                Checkpoint::load(&path).unwrap().restore(&model, &mut optimizer).unwrap();
            }
            let losses: Vec<f32> = steps.clone().map(|number| step(&model, &mut optimizer, group, number)).collect();
            let own = Checkpoint::new(&model, &optimizer, 0);
            if ranks > 1 {
                assert!(own.save(&path).unwrap_err().to_string().contains("call `gather`"));
            }
            own.gather(group).unwrap().iter().for_each(|whole| whole.save(&path).unwrap());
            losses
        };
        on_ranks(ranks, run).swap_remove(0)
    };
    let parts = [
        run(4, Sharding::All, 0..2),
        run(2, Sharding::Optimizer, 2..4),
        run(2, Sharding::All, 4..6),
        run(1, Sharding::All, 6..8),
    ];
    assert_close(&parts.concat(), &run(1, Sharding::All, 0..8));
}

#[test]
fn an_overflow_in_one_shard_skips_the_step_on_all() {
    for how in WAYS {
        on_ranks(2, |group, _| {
            let (all, mut scaler) = ([(); 2].map(|()| Param::new(Tensor::ones([1]))).to_vec(), GradScaler::new());
            let mut optimizer = DataParallel::sharded(Sgd::new(all.clone(), 1.0), &all, group, how).unwrap();
            for (factor, wanted) in [([1.0, 1e38][group.rank()], 1.0), (1.0, 0.0)] {
                optimizer.zero_grad();
                scaler.scale(&(all[0].tensor() + all[1].tensor() * factor).sum()).backward();
                scaler.step(&mut optimizer);
                scaler.update();
                assert_eq!(((all[0].tensor() + all[1].tensor()).item(), scaler.get_scale()), (2.0 * wanted, 32768.0));
            }
        });
    }
}

#[test]
fn a_sharded_weight_is_never_read_wrong() {
    on_ranks(2, |group, log| {
        let weight = Param::new(Tensor::ones([2]));
        let mut optimizer =
            DataParallel::sharded(Sgd::new(vec![weight.clone()], 1.0), &weight, group, Sharding::All).unwrap();
        log.take();
        let (before, _) = (weight.tensor(), weight.summary().to_string());
        assert!(before.try_to_data::<f32>().unwrap_err().to_string().contains("sharded") && log.take().is_empty());
        before.sum().backward();
        optimizer.step();
        assert!((before * 1.0).try_to_data::<f32>().unwrap_err().to_string().contains("has changed since"));
        weight.set(weight.tensor() + 5.0);
        assert_eq!((weight.tensor() * 1.0).to_vec(), [5.0; 2]);
    });
}

#[test]
fn a_trainer_saves_and_resumes_a_sharded_run() {
    let folder = tempfile::tempdir().unwrap();
    let fit = |ranks: usize, name: &str, epochs: usize| {
        on_ranks(ranks, |group, _| {
            let (model, (x, y)) = (model(), data(48));
            let mut optimizer =
                DataParallel::sharded(Sgd::new(model.parameters(), 0.02).momentum(0.9), &model, group, Sharding::All)
                    .unwrap();
            let loader =
                DataLoader::new(TensorDataset::new(x, y), 12 / ranks).seed(1).shuffle(true).shard(group).unwrap();
            let trainer = Trainer::new(&model, &mut optimizer, mse_loss)
                .epochs(epochs)
                .accumulate(2)
                .progress(false)
                .validation_split(0.25);
            trainer
                .checkpoint(folder.path().join(name))
                .save_best(folder.path().join(format!("{name}-best")))
                .fit(&loader)
                .unwrap();
        });
        [name.to_owned(), format!("{name}-best")].map(|name| {
            let model = model();
            load(&model, folder.path().join(name)).unwrap();
            weights(&model)
        })
    };
    fit(2, "sharded", 2);
    assert_close(&fit(3, "sharded", 4).concat(), &fit(1, "alone", 4).concat());
}

#[test]
fn gradients_leave_while_the_backward_pass_has_work_left() {
    let run = |dtype: Option<DType>| {
        on_ranks(2, move |group, log| {
            let wide = |_| Linear::new(2200, 2200).bias(false);
            let (model, x) = ([(); 3].map(wide), Tensor::randn([2, 2200]).with_grad());
            let optimizer = DataParallel::new(Sgd::new(model.parameters(), 0.1), &model, group).unwrap();
            let optimizer = dtype.into_iter().fold(optimizer, DataParallel::reduce_in);
            model.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh()).square().sum().backward();
            let last = model[0].weight.grad().unwrap().value.downgrade();
            *log.1.lock() = Some((last, Vec::new()));
            optimizer.average_gradients().unwrap();
            let was_pending = log.1.lock().take().unwrap().1;
            (was_pending, model[2].weight.grad().unwrap())
        })
        .swap_remove(0)
    };
    let (wide, narrow) = (run(None), run(Some(DType::BF16)));
    assert_eq!((wide.0, narrow.0.len()), (vec![true, true, false], 1));
    let error = ((&wide.1 - narrow.1).abs().max() / wide.1.abs().max()).item();
    assert!(error > 0.0 && error < 1e-2, "{error}");
}

#[test]
fn an_average_leaves_sharded_weights_as_they_were_and_clears_their_gradients() {
    let run = |group: &ProcessGroup, _: &Log| {
        let (model, (x, y)) = (model(), data(4));
        let sharded = DataParallel::sharded(sgd(&model), &model, group, Sharding::All).unwrap();
        let (mut optimizer, loss) = (Ema::new(sharded, 0.5), || mse_loss(&model.forward(&x), &y));
        (loss() * 100).backward();
        optimizer.zero_grad();
        loss().backward();
        optimizer.step();
        [optimizer.with_averages(|| loss().item()) as f32, loss().item() as f32]
    };
    assert_close(&on_ranks(2, run)[1], &on_ranks(1, run)[0]);
}

#[test]
fn ranks_stay_in_step_with_other_lengths_and_other_reads() {
    on_ranks(2, |group, _| {
        let parts = (Gru::new(6, 6).batch_first(true), [(); 3].map(|()| Linear::new(6, 6)));
        let mut optimizer = DataParallel::sharded(sgd(&parts), &parts, group, Sharding::All).unwrap();
        let x = parts.0.forward(&Tensor::randn([2, 3 + group.rank(), 6]));
        let y = checkpoint(|| {
            let hidden = parts.1[0].forward(&x).tanh();
            assert!(group.rank() > 0 || hidden.abs().max().item() <= 1.0);
            parts.1[1].forward(&hidden).tanh()
        });
        parts.1[2].forward(&y).sum().backward();
        optimizer.try_step().unwrap();
    });
}

#[test]
fn parameters_are_sharded_once_and_a_dropped_optimizer_leaves_them_whole() {
    on_ranks(2, |group, _| {
        let model = model();
        let shard = |how| DataParallel::sharded(sgd(&model), &model, group, how).unwrap();
        drop(shard(Sharding::Optimizer));
        assert!(sgd(&model).state_dict().values().all(|state| !state.value.is_elsewhere()));
        drop(shard(Sharding::All));
        let refusal = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| shard(Sharding::All))).unwrap_err();
        assert!(refusal.downcast_ref::<String>().unwrap().contains("sharded already"));
    });
}
