//! Groups on NCCL. The ignored tests start two ranks on one GPU themselves. The others run alone, or on each rank under
//! any launcher.

use crate::support::*;
use oxyfuse::{
    distributed::{DataParallel, ProcessGroup, ReduceOp, Sharding},
    models::{Gpt2, Gpt2Config},
    prelude::*,
};
use std::{
    fs,
    net::TcpListener,
    process::{Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

const BATCH: usize = 8;
const CONTEXT: usize = 16;
const LIMIT: Duration = Duration::from_secs(8);

fn gpt(seed: u64, device: Device) -> Gpt2 {
    let model = Gpt2::new(Gpt2Config::new().layers(2).width(32).heads(2).vocab(20).context(CONTEXT));
    for (parameter, seed) in model.parameters().iter().zip(100 * seed..) {
        parameter.set((noise(parameter.tensor().shape(), seed) * 0.3).to_dtype(DType::F32));
    }
    model.to(device)
}

/// One clipped step on a part of that step's batch.
fn step(model: &Gpt2, optimizer: &mut impl Optimizer, number: u64, [part, parts]: [usize; 2]) -> Result<Tensor> {
    let (parameters, text) =
        (model.parameters(), (noise(&[BATCH, CONTEXT + 1], number).square() * 20).to_dtype(DType::I64));
    let text = text.chunk(parts, 0)[part].to(parameters[0].tensor().device());
    let loss =
        cross_entropy(&model.forward(&text.slice((.., ..CONTEXT))).flatten(0, 1), &text.slice((.., 1..)).flatten(0, 1));
    optimizer.zero_grad();
    loss.backward();
    let _ = clip_grad_norm(&parameters, 0.2);
    optimizer.try_step().map(|()| loss)
}

fn weights(model: &Gpt2) -> Tensor {
    Tensor::cat(
        &model.parameters().iter().map(|parameter| parameter.tensor().detach().reshape(-1)).collect::<Vec<_>>(),
        0,
    )
}

fn sgd(model: &Gpt2) -> Sgd {
    Sgd::new(model.parameters(), 0.1).momentum(0.9)
}

#[test]
fn a_group_trains_as_one_rank_does() -> Result<()> {
    let group = ProcessGroup::join()?;
    let (rank, ranks) = (group.rank(), group.world_size());
    let (whole, shared) = (gpt(0, group.device()), gpt(rank as u64, group.device()));
    let (mut plain, mut parallel) = (sgd(&whole), DataParallel::new(sgd(&shared), &shared, &group)?);
    let (initial, mut worst_loss) = (weights(&whole), 0f64);
    for number in 0..50 {
        let wanted = step(&whole, &mut plain, number, [0, 1])?;
        let own = step(&shared, &mut parallel, number, [rank, ranks])?;
        let mean = group.all_reduce(&own, ReduceOp::Mean)?;
        if rank == 0 {
            assert!(own.item().is_finite());
            worst_loss = worst_loss.max((mean.item() - wanted.item()).abs());
        }
    }
    let worst_weight = (weights(&shared) - weights(&whole)).abs().max().item();
    println!("rank {rank} of {ranks}: losses differ by {worst_loss:e}, and weights by {worst_weight:e}");
    assert!(worst_loss < 1e-4 && worst_weight < 1e-4);
    assert!((weights(&whole) - initial).abs().max().item() > 0.05);
    let all = group.all_gather(&weights(&shared))?.to_vec();
    assert!(all.chunks(all.len() / ranks).all(|theirs| theirs == weights(&shared).to_vec()));
    Ok(())
}

/// Large enough for several stages of buckets, which are replayed.
#[test]
fn overlapped_and_sharded_groups_have_the_losses_of_one_rank() -> Result<()> {
    let group = ProcessGroup::join()?;
    let (device, ranks) = (group.device(), group.world_size());
    let width = if ranks > 1 { 1500 } else { 32 };
    let build = || {
        let layers = [(); 12].map(|()| Linear::new(width, width));
        for (parameter, seed) in layers.parameters().iter().zip(1..) {
            let positions = Tensor::arange(0, parameter.tensor().numel(), 1).to_dtype(DType::I64);
            let numbers = (positions.square().remainder(9973) * seed).remainder(101) - 50;
            parameter.set((numbers / (30.0 * (width as f64).sqrt())).reshape(parameter.tensor().shape()));
        }
        layers
    };
    let (x, y) = (noise(&[BATCH, width], 1).to_dtype(DType::F32), noise(&[BATCH, width], 2).to_dtype(DType::F32));
    let train = |model: &[Linear; 12], optimizer: &mut dyn Optimizer, [part, parts]: [usize; 2]| {
        let [x, y] = [&x, &y].map(|all| all.chunk(parts, 0)[part].to(device));
        let step = |_| {
            optimizer.zero_grad();
            let loss = mse_loss(&model.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh() * 0.2 + x), &y);
            loss.backward();
            let _ = clip_grad_norm(&model.parameters(), 1.0);
            optimizer.try_step()?;
            Ok(group.all_reduce(&loss.detach(), ReduceOp::Mean)?.item())
        };
        (0..8).map(step).collect::<Result<Vec<f64>>>()
    };
    let sgd = |model: &[Linear; 12]| Sgd::new(model.parameters(), 0.5).momentum(0.5);
    let alone = build().to(device);
    let wanted = train(&alone, &mut sgd(&alone), [0, 1])?;
    assert!(wanted[7] < 0.9 * wanted[0], "{wanted:?}");
    let ways = [(Some(Sharding::All), false), (Some(Sharding::Optimizer), false), (None, false), (None, true)];
    for (sharding, is_narrow) in ways {
        let (model, before) = (build(), device.stats().bytes_in_use);
        let optimizer = match sharding {
            Some(sharding) => DataParallel::sharded(sgd(&model), &model, &group, sharding)?,
            None => DataParallel::new(sgd(&model), &Module::to(&model, device), &group)?,
        };
        let mut optimizer = if is_narrow { optimizer.reduce_in(DType::BF16) } else { optimizer };
        let losses = train(&model, &mut optimizer, [group.rank(), ranks])?;
        let error = losses.iter().zip(&wanted).map(|(own, wanted)| (own / wanted - 1.0).abs()).fold(0.0, f64::max);
        // Of the weights, their gradients and their velocities.
        let share =
            device.stats().bytes_in_use.saturating_sub(before) as f64 / (3 * 4 * 12 * width * (width + 1)) as f64;
        println!("{sharding:?}, bf16 {is_narrow}, of {ranks}: losses differ by {error:e}; {share:.2} of the state");
        assert!(sharding != Some(Sharding::All) || ranks < 4 || share < 1.0 / 3.0);
        assert!(error < if is_narrow { 1e-2 } else { 1e-4 });
        if let Some(whole) = Checkpoint::new(&model, &optimizer, 8).gather(&group)?.filter(|_| !is_narrow) {
            assert_same(&whole.get("model")?["4.weight"], &alone[4].weight.tensor(), 1e-4);
        }
    }
    group.barrier()
}

#[test]
fn collectives_give_their_values() -> Result<()> {
    use DType::*;
    let group = ProcessGroup::join()?;
    let (rank, ranks) = (group.rank(), group.world_size());
    for dtype in [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64] {
        let of = |rank: usize| (noise(&[3, 2 * ranks], rank as u64).abs() * 3).floor().to_dtype(dtype);
        let all = Tensor::stack(&(0..ranks).map(|rank| of(rank).t()).collect::<Vec<_>>(), 0);
        if dtype == F64 && ranks == 1 && !has_f64() {
            continue;
        }
        let own = of(rank).to(group.device()).t();
        let sum = all.sum_dim(0).to_dtype(dtype);
        assert_same(&group.all_reduce(&own, ReduceOp::Sum)?, &sum, 0.0);
        assert_same(&group.all_reduce(&own, ReduceOp::Max)?, &all.max_dim(0), 0.0);
        assert_same(&group.all_reduce(&own, ReduceOp::Min)?, &all.min_dim(0), 0.0);
        assert_same(&group.reduce_scatter(&own, ReduceOp::Sum)?, &sum.chunk(ranks, 0)[rank], 0.0);
        assert_same(&group.broadcast(&own, ranks - 1)?, &all.select(0, ranks - 1), 0.0);
        assert_same(&group.all_gather(&own)?, &all.flatten(0, 1), 0.0);
        assert_same(&own, &all.select(0, rank), 0.0);
    }
    let own = Tensor::full([2], if rank + 1 == ranks { f32::NAN } else { 1.0 }).to(group.device());
    for op in [ReduceOp::Max, ReduceOp::Min] {
        assert_close(&group.all_reduce(&own, op)?, &[f64::NAN; 2], 0.0);
    }
    group.barrier()
}

#[test]
fn ranks_agree_on_unused_parameters_and_draw_apart() -> Result<()> {
    let group = ProcessGroup::join()?;
    let all = [(); 3].map(|()| Param::new(Tensor::ones([4096]).to(group.device()))).to_vec();
    let mut optimizer = DataParallel::new(Sgd::new(all.clone(), 0.1).weight_decay(1.0), &all, &group)?;
    if group.world_size() > 1 {
        manual_seed(0);
        let masks = group.all_gather(&dropout(&all[0].tensor().detach(), 0.5, true))?.to_vec();
        assert_ne!(masks[..4096], masks[4096..8192]);
    }
    for _ in 0..8 {
        optimizer.zero_grad();
        all[..1 + usize::from(group.rank() == 0)].iter().for_each(|used| (used.tensor() * 0.0).sum().backward());
        optimizer.try_step()?;
    }
    for (parameter, wanted) in all.iter().zip([0.9f64.powi(8), 0.9f64.powi(8), 1.0]) {
        assert_close(&parameter.tensor(), &[wanted; 4096], 1e-6);
    }
    group.barrier()
}

/// The addresses, in the kernel's hexadecimal, that this process listens at.
fn listening() -> Vec<String> {
    let open: Vec<_> =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
    let table =
        ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default()).concat();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let own = rows.filter(|row| row[3] == "0A" && open.contains(&format!("socket:[{}]", row[9]).into()));
    own.map(|row| row[1].to_owned()).collect()
}

#[test]
#[ignore = "needs NCCL 2.28.7 or later"]
fn ranks_on_one_machine_listen_on_loopback_alone() {
    if std::env::var_os("SUITE_FATE").is_none() {
        return launch("ranks_on_one_machine_listen_on_loopback_alone", &[0, 1], "").iter().for_each(assert_passed);
    }
    let group = ProcessGroup::join().unwrap();
    group.barrier().unwrap();
    let addresses = listening();
    let is_loopback = |address: &String| {
        ["0100007F:", "00000000000000000000000001000000:"].iter().any(|own| address.starts_with(own))
    };
    assert!(!addresses.is_empty() && addresses.iter().all(is_loopback), "{addresses:?}");
    group.barrier().unwrap();
}

/// Runs a test of this file as these ranks of two or more. The last is killed once the first has ended, if it still runs.
fn launch(test: &str, ranks: &[usize], fate: &str) -> Vec<Output> {
    let (size, limit) =
        (ranks.len().max(2).to_string(), if fate.is_empty() && ranks.len() > 1 { 8 * LIMIT } else { LIMIT });
    // It gives the ranks' port, and tells them from those of the other tests.
    let job = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = job.local_addr().unwrap().port().to_string();
    let start = |rank: &usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--include-ignored", "--nocapture", "--exact", &format!("distributed::{test}")]);
        command.envs([("WORLD_SIZE", &*size), ("LOCAL_WORLD_SIZE", &*size), ("NCCL_IB_DISABLE", "1")]);
        command.envs(["RANK", "LOCAL_RANK", "NCCL_HOSTID"].map(|name| (name, rank.to_string())));
        // A test has threads, so an older NCCL must be told. The test of loopback is left to the default.
        command.envs((!test.contains("loopback")).then_some(("NCCL_SOCKET_IFNAME", "lo")));
        command.env("MASTER_PORT", &port).env("OXYFUSE_GROUP_TIMEOUT", limit.as_secs().to_string());
        command.env("SUITE_FATE", fate).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut children: Vec<_> = ranks.iter().map(start).collect();
    let first = children.remove(0).wait_with_output().unwrap();
    children.iter_mut().filter(|_| !fate.is_empty()).for_each(|other| other.kill().unwrap());
    [first].into_iter().chain(children.into_iter().map(|other| other.wait_with_output().unwrap())).collect()
}

#[track_caller]
fn assert_passed(output: &Output) {
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    print!("{report}");
}

#[test]
#[ignore = "needs NCCL"]
fn two_ranks_share_one_gpu() {
    for test in [
        "a_group_trains_as_one_rank_does",
        "collectives_give_their_values",
        "ranks_agree_on_unused_parameters_and_draw_apart",
    ] {
        launch(test, &[0, 1], "").iter().for_each(assert_passed);
    }
}

#[test]
#[ignore = "needs NCCL"]
fn two_and_four_ranks_overlap_and_shard() {
    for ranks in [&[0, 1][..], &[0, 1, 2, 3]] {
        launch("overlapped_and_sharded_groups_have_the_losses_of_one_rank", ranks, "").iter().for_each(assert_passed);
    }
}

#[test]
#[ignore = "needs NCCL"]
fn a_rank_that_never_arrives_is_an_error_at_the_limit() {
    if std::env::var_os("SUITE_FATE").is_none() {
        let test = "a_rank_that_never_arrives_is_an_error_at_the_limit";
        return thread::scope(|scope| {
            drop([0, 1].map(|rank| scope.spawn(move || assert_passed(&launch(test, &[rank], "")[0]))))
        });
    }
    Device::Cuda(0).check().unwrap();
    let (start, error) = (Instant::now(), ProcessGroup::join().unwrap_err());
    println!("after {:?}: {error}", start.elapsed());
    assert!(error.to_string().contains("not all 2 ranks arrived") && start.elapsed() < LIMIT + Duration::from_secs(3));
}

#[test]
#[ignore = "needs NCCL"]
fn a_rank_that_dies_or_stalls_is_an_error_within_the_limit() {
    let Ok(fate) = std::env::var("SUITE_FATE") else {
        let test = "a_rank_that_dies_or_stalls_is_an_error_within_the_limit";
        let run = |fate| assert_passed(&launch(test, &[0, 1], fate)[0]);
        return thread::scope(|scope| drop(["dies", "stalls"].map(|fate| scope.spawn(move || run(fate)))));
    };
    let group = ProcessGroup::join().unwrap();
    let model = gpt(0, group.device());
    let mut optimizer = DataParallel::new(sgd(&model), &model, &group).unwrap();
    let mut train =
        |steps| (0..steps).try_for_each(|number| step(&model, &mut optimizer, number, [group.rank(), 2]).map(drop));
    train(20).and_then(|()| group.barrier()).unwrap();
    match (group.rank(), &*fate) {
        (1, "dies") => std::process::abort(),
        (1, _) => thread::sleep(10 * LIMIT),
        _ => {}
    }
    let (start, error) = (Instant::now(), train(100).unwrap_err());
    println!("rank 1 {fate}, and after {:?}: {error}", start.elapsed());
    assert!(matches!(error, Error::Distributed { .. }) && start.elapsed() < LIMIT + Duration::from_secs(3));
    let folder = tempfile::tempdir().unwrap();
    assert!(save(&model, folder.path().join("half-averaged")).is_err());
}

#[test]
#[ignore = "needs NCCL"]
fn a_killed_rank_loses_no_checkpoint() -> Result<()> {
    const SAVED_STEPS: u64 = 3;
    let Ok(fate) = std::env::var("SUITE_FATE") else {
        let run = |fate: &str| -> Result<()> {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("run.safetensors");
            let outputs = launch("a_killed_rank_loses_no_checkpoint", &[0, 1], &format!("{fate} {}", path.display()));
            match fate.starts_with('0') {
                true => assert_eq!(outputs[0].status.code(), None),
                false => assert_passed(&outputs[0]),
            }
            let checkpoint = Checkpoint::load(&path)?;
            let [resumed, unbroken] = [1, 0].map(|seed| gpt(seed, Device::Cpu));
            let (mut restored, mut plain, saved) = (sgd(&resumed), sgd(&unbroken), checkpoint.step() as u64);
            assert!(saved >= SAVED_STEPS && (saved == SAVED_STEPS || fate.starts_with('0')));
            checkpoint.restore(&resumed, &mut restored)?;
            (saved..saved + 3).try_for_each(|number| step(&resumed, &mut restored, number, [0, 1]).map(drop))?;
            (0..saved + 3).try_for_each(|number| step(&unbroken, &mut plain, number, [0, 1]).map(drop))?;
            assert_same(&weights(&resumed), &weights(&unbroken), 1e-4);
            Ok(())
        };
        return thread::scope(|scope| {
            let runs = ["1 whole", "1 sharded", "0 sharded"].map(|fate| scope.spawn(move || run(fate)));
            runs.into_iter().try_for_each(|run| run.join().unwrap())
        });
    };
    let [victim, layout, path] = fate.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{fate}") };
    let group = ProcessGroup::join()?;
    let model = gpt(0, group.device());
    let mut optimizer = match layout {
        "sharded" => DataParallel::sharded(sgd(&model), &model, &group, Sharding::All)?,
        _ => DataParallel::new(sgd(&model), &model, &group)?,
    };
    let step_and_save = |number: u64| {
        step(&model, &mut optimizer, number, [group.rank(), 2]).map(drop)?;
        let own = Checkpoint::new(&model, &optimizer, number as usize + 1);
        let is_doomed = number == SAVED_STEPS && victim == group.rank().to_string();
        if is_doomed && group.rank() == 1 {
            std::process::abort();
        }
        let Some(whole) = own.gather(&group)? else { return group.barrier() };
        if is_doomed {
            // As soon as the new file appears beside the old one.
            let folder = std::path::Path::new(path).parent().unwrap().to_owned();
            thread::spawn(move || {
                while fs::read_dir(&folder).unwrap().count() < 2 {}
                std::process::abort()
            });
            (0..1000).try_for_each(|_| whole.save(path))?;
        }
        whole.save(path).and_then(|()| group.barrier())
    };
    assert!(matches!((0..=SAVED_STEPS).try_for_each(step_and_save), Err(Error::Distributed { .. })));
    Ok(())
}
