//! Every schedule, run thread by thread on the host and compared with the CPU's own kernels.

use super::*;
use crate::{
    backend::{Bindings, interpret},
    ir::{
        gpu::{Gpu, Vectors},
        loops::{Expr, IndexOp, Loops, Space, Statement},
        plan::Allocation,
    },
    runtime::{Mode, with_mode},
};

/// An H200 so small that these tensors fill it and outgrow its cache.
pub(super) fn cuda(target: &mut Target, _: &mut Choices) {
    *target =
        Target { gpu: H200.gpu.map(|gpu| Gpu { multiprocessors: 2, cache_bytes: Some(64 << 10), ..gpu }), ..H200 };
}

/// WebGPU's baseline, but for its subgroups.
pub(super) fn webgpu<const SUBGROUP: usize>(target: &mut Target, _: &mut Choices) {
    let gpu = Gpu {
        multiprocessors: 4,
        workgroup: 256,
        subgroup: SUBGROUP,
        shared_bytes: 16 << 10,
        scratchpad_bytes: 0,
        cache_bytes: None,
        vectors: Vectors::Four,
        pointers: false,
        wide_multiply: false,
        unrolls: false,
        tensor_cores: None,
        matrices: None,
        adds_vectors: false,
        has_crews: false,
    };
    *target = Target { kernel_tensors: 6, ..Target::of_gpu(gpu, target.libraries) };
}

/// As if every size were known to vary.
pub(super) fn dynamic(choices: &mut Choices) {
    choices.baseline = Some(
        Baseline { unrolled: crate::ir::plan::Unrolled { terms: 1 << 2, parts: u8::MAX }, ..Baseline::default() }
            .into(),
    );
}

pub(super) const GPUS: [fn(&mut Target, &mut Choices); 5] = [
    cuda,
    |target, choices| (cuda(target, choices), dynamic(choices)).0,
    webgpu::<1>,
    webgpu::<8>,
    |target, choices| (webgpu::<4>(target, choices), dynamic(choices)).0,
];

pub(super) fn noise(shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    Tensor::from_vec((0..shape.iter().product()).map(|_| 4.0 * rng.f32() - 2.0).collect(), shape)
}

fn stored(tensor: Tensor) -> Tensor {
    realize(&[&tensor]);
    tensor
}

fn indices(shape: &[usize], size: i64) -> Tensor {
    Tensor::from_data((0..shape.iter().product::<usize>() as i64).map(|at| at * at % size).collect(), shape)
}

/// A result, and the gradients of its leaves.
fn with_gradients<const N: usize>(shapes: [&[usize]; N], function: impl Fn(&[Tensor; N]) -> Tensor) -> Vec<Tensor> {
    let leaves = shapes.map(|shape| noise(shape).with_grad());
    let result = function(&leaves);
    result.backward_with(&noise(result.shape()));
    leaves.iter().filter_map(Tensor::grad).chain([result.detach()]).collect()
}

fn normalised(shape: [usize; 2]) -> Vec<Tensor> {
    with_gradients([&shape, &shape[1..]], |[x, scale]| layer_norm(x, [shape[1]], Some(scale), None, 1e-5))
}

type Case = (&'static str, fn() -> Vec<Tensor>);

pub(super) const CASES: &[Case] = &[
    ("a map with a tail", || vec![noise(&[2051]).tanh() * 2.0]),
    ("narrow elements", || vec![stored(noise(&[2053]).to_dtype(DType::BF16)).relu(), noise(&[2054]).gt(0.0)]),
    ("a transpose and a broadcast", || vec![noise(&[6, 20, 24]).transpose(0, 1).reshape((20, 144)) + noise(&[144])]),
    ("uneven divisors", || vec![pad(&noise(&[30, 7, 11]), [1, 2, 0, 1], PadMode::Constant(0.0)) * noise(&[8, 1])]),
    ("a batch of tensors", || [5, 1030, 300, 2048].map(|length| noise(&[length]).exp()).into()),
    ("short rows", || [[37, 1], [70, 3], [41, 12], [19, 100]].map(|shape| noise(&shape).softmax(1)).into()),
    ("rows of several subgroups", || [[5, 384], [3, 1001], [2, 6000]].map(|shape| noise(&shape).softmax(1)).into()),
    ("rows too long for registers", || [[2, 8200], [2, 8195]].map(|shape| noise(&shape).log_softmax(1)).into()),
    ("long rows with a remainder", || vec![noise(&[2, 8200]).narrow(1, 0, 8197).softmax(1)]),
    ("rows of other dtypes", || {
        let x = noise(&[9, 300]);
        vec![
            x.argmax_dim(1),
            x.gt(1.99).any_dim(1),
            x.to_dtype(DType::F64).sum_dim(1),
            x.to_dtype(DType::I8).min_dim(1),
        ]
    }),
    ("rows that lie side by side", || vec![noise(&[90, 50]).sum_dim(0), noise(&[700, 9]).max_dim(0)]),
    ("columns", || vec![noise(&[1030, 130]).sum_dim(0), (noise(&[4100, 32]) * noise(&[32])).max_dim(0)]),
    ("columns of an uneven width", || vec![noise(&[3700, 36]).sum_dim(0)]),
    ("runs among other groups", || vec![noise(&[2, 520, 32, 4]).sum_dim((1, 3))]),
    ("rows added to a large table", || {
        let rows = noise(&[50, 64]).index_select(0, &indices(&[2100], 50));
        vec![noise(&[520, 64]).index_add(0, &indices(&[2100], 520), &rows)]
    }),
    ("rows and columns", || [normalised([1400, 96]), normalised([67, 2048])].concat()),
    ("a gradient over its logits", || {
        let (x, weight) = (noise(&[7, 4]), noise(&[600, 4]).with_grad());
        let loss = cross_entropy(&linear(&x, &weight, None), &indices(&[7], 600));
        loss.backward();
        vec![weight.grad().unwrap(), loss.detach()]
    }),
    ("a gather and a scatter", || with_gradients([&[50, 12]], |[table]| embedding(&indices(&[40], 50), table))),
    ("tiles of a table", || {
        let sums = EmbeddingBagOptions::new().mode(EmbeddingBagMode::Sum);
        with_gradients([&[9, 64]], |[table]| embedding_bag(&indices(&[45, 4], 9), table, sums.clone()))
    }),
    ("random numbers", || {
        manual_seed(1);
        vec![dropout(&noise(&[2400]), 0.5, true), Tensor::rand([7, 303]).t() * 2.0]
    }),
];

#[test]
fn each_schedule_gives_the_cpus_results() {
    // The generator is the process's.
    if !is_alone() {
        return;
    }
    let mut text = String::new();
    for (name, case) in CASES {
        let expected: Vec<Vec<f32>> = case().iter().map(Tensor::to_vec).collect();
        for (at, gpu) in GPUS.into_iter().enumerate() {
            let (results, mut target) = (case(), H200);
            let results: Vec<&Tensor> = results.iter().collect();
            gpu(&mut target, &mut Choices::default());
            with_mode(Mode::Altered(gpu), || {
                text.extend(launches(&explain(&results).plans[0].1, &target).kernels.iter().map(Loops::to_string));
                realize(&results);
            });
            for (actual, expected) in results.iter().map(|result| result.to_vec()).zip(&expected) {
                let scale = expected.iter().fold(1f32, |scale, x| scale.max(x.abs()));
                let wrong =
                    actual.iter().zip(expected).position(|(a, b)| (a - b).is_nan() || (a - b).abs() > 2e-5 * scale);
                assert_eq!(wrong, None, "{name}, on GPU {at}");
            }
        }
    }
    let features = [
        "while",
        "shuffle",
        "barrier shared",
        "barrier global",
        "prefetch",
        "store.streamed",
        "load.x4 s0",
        "atomic_add s0",
        "atomic_add a",
        "report",
        "mul_high",
        "random_block",
        "random_word",
        "(workgroups - 1)",
        "unroll 4",
    ];
    assert_eq!(features.into_iter().find(|feature| !text.contains(feature)), None);
}

/// Runs the test again in a process of its own, unless this is that process.
pub(super) fn is_alone() -> bool {
    let is_alone = std::env::var_os("TEST_ALONE").is_some();
    if !is_alone {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            child.args([std::thread::current().name().unwrap(), "--exact"]).env("TEST_ALONE", "1").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    is_alone
}

#[test]
fn a_bad_index_is_reported_by_each_gpu() {
    for gpu in GPUS {
        let picked = noise(&[6, 40]).index_select(0, &(Tensor::arange(0, 4, 1) * 2)).sum_dim(1);
        let error = with_mode(Mode::Altered(gpu), || picked.try_to_data::<f32>());
        assert!(matches!(error, Err(Error::IndexOutOfRange { index: 6, size: 6, .. })), "{error:?}");
    }
}

/// The one kernel that computes this on an H200, after `spoil` has changed it: what verifying and running it say.
fn spoilt(result: Tensor, spoil: impl Fn(&mut Statement)) -> [Result<(), String>; 2] {
    fn visit(block: &mut [Statement], spoil: &impl Fn(&mut Statement)) {
        for statement in block {
            statement.parts_mut().1.into_iter().for_each(|inner| visit(inner, spoil));
            spoil(statement);
        }
    }
    let plan = gpu_plan(&[&result]);
    let Launches { mut kernels, steps, .. } = launches(&plan, &H200);
    visit(&mut kernels[0].body, &spoil);
    let mut memory = vec![vec![0u128; 1 << 12]; plan.allocations.len()];
    // A donated input is its output's memory too.
    let owner = |allocation: &Allocation| plan.allocations.iter().position(|other| other == allocation).unwrap();
    let buffers =
        plan.allocations.iter().map(|allocation| memory[owner(allocation)].as_mut_ptr().expose_provenance() as u64);
    let bindings = Bindings { buffers: buffers.collect(), scratch: 0 };
    let ran = interpret::run(&kernels[0], &steps[0][0], &bindings, &plan.buffer_sizes, &[]);
    [kernels[0].verify(&H200.gpu.unwrap()), ran]
}

#[track_caller]
fn assert_refused(outcome: &Result<(), String>, reason: &str) {
    assert!(outcome.as_ref().is_err_and(|message| message.contains(reason)), "{outcome:?}");
}

#[test]
fn the_interpreter_catches_a_race() {
    let softmax = || input(&[4, 512]).softmax(1);
    assert_eq!(spoilt(softmax(), |_| ()), [Ok(()), Ok(())]);
    let without_barriers = |statement: &mut Statement| {
        if let Statement::Barrier(_) = statement {
            *statement = Statement::LetNextKernelLaunch;
        }
    };
    assert_refused(&spoilt(softmax(), without_barriers)[1], "whose load races with a store");
    let to_one_address = |statement: &mut Statement| {
        if let Statement::Store { address, .. } = statement {
            *address = Expr::Int(0);
        }
    };
    assert_refused(&spoilt(input(&[64]).exp(), to_one_address)[1], "races with a store by thread 0 of workgroup 0");
}

#[test]
fn the_interpreter_catches_an_access_out_of_bounds() {
    let shifted = |by: i64| {
        move |statement: &mut Statement| {
            if let Statement::Store { address, .. } = statement {
                *address = Expr::Index(IndexOp::Add, Box::new([address.clone(), Expr::Int(by)]));
            }
        }
    };
    assert_refused(&spoilt(input(&[64]).exp(), shifted(4))[1], "element 64 is out of bounds");
    assert_refused(&spoilt(input(&[64]).exp(), shifted(1))[1], "element 1 is not aligned");
}

#[test]
fn loop_ir_that_breaks_a_rule_does_not_verify() {
    let verified = |spoil: fn(&mut Statement)| spoilt(input(&[64]).exp(), spoil)[0].clone();
    let barrier_in_a_branch = |statement: &mut Statement| {
        if let Statement::If { then, .. } = statement {
            then.push(Statement::Barrier(Space::Shared));
        }
    };
    assert_refused(&verified(barrier_in_a_branch), "some threads skip a barrier");
    let integer_for_a_float = |statement: &mut Statement| {
        if let Statement::Set { value, .. } = statement {
            *value = Expr::Thread;
        }
    };
    assert_refused(&verified(integer_for_a_float), "`thread` is i32, where f32 is wanted");
    let no_wait = |statement: &mut Statement| {
        if let Statement::WaitForEarlierKernels = statement {
            *statement = Statement::LetNextKernelLaunch;
        }
    };
    assert_refused(&verified(no_wait), "an earlier kernel may still be running");
    let wide = launches(&gpu_plan(&[&input(&[4, 4096]).softmax(1)]), &H200).kernels.remove(0);
    assert_refused(&wide.verify(&Gpu { workgroup: 256, ..H200.gpu.unwrap() }), "too many threads");
}
