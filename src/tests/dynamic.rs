//! How many kernels batches of many lengths compile, with no device.

use super::*;
use crate::runtime::{Specializer, Variant};
use std::collections::BTreeSet;

const BATCH: usize = 8;

/// The sources that a back end would compile for a program.
type Compiler = fn(&mut Specializer, &Program) -> Vec<String>;

fn specialized(specializer: &mut Specializer, program: &Program, target: &Target) -> Plan {
    let variant = Variant::of(program);
    let plan = compile(program, target, &Choices { baseline: specializer.baseline(variant), ..Choices::default() });
    specializer.note(variant, &plan);
    plan
}

#[cfg(feature = "cuda")]
fn cuda(specializer: &mut Specializer, program: &Program) -> Vec<String> {
    super::kernels::sources([specialized(specializer, program, &H200)]).into_iter().collect()
}

#[cfg(feature = "wgpu")]
fn wgpu(specializer: &mut Specializer, program: &Program) -> Vec<String> {
    use crate::backend::wgpu::{dispatches, rules::target};
    let plan = specialized(specializer, program, &target(super::wgsl::METAL));
    dispatches(&plan, &launches(&plan, &target(super::wgsl::METAL)), super::wgsl::METAL)
        .unwrap()
        .into_iter()
        .flatten()
        .map(|dispatch| dispatch.source.to_string())
        .collect()
}

const COMPILERS: &[(&str, Compiler)] = &[
    #[cfg(feature = "cuda")]
    ("cuda", cuda),
    #[cfg(feature = "wgpu")]
    ("wgpu", wgpu),
];

fn assert_few_kernels(lengths: impl IntoIterator<Item = usize>, program_of: impl Fn(usize) -> Program) {
    let mut programs: Vec<Program> = lengths.into_iter().map(&program_of).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut programs);
    for (name, compile) in COMPILERS {
        let count = |programs: &[Program]| {
            let mut specializer = Specializer::new();
            programs.iter().flat_map(|program| compile(&mut specializer, program)).collect::<BTreeSet<_>>().len()
        };
        let (all, one) = (count(&programs), count(&[program_of(100)]));
        println!("{name}: {all} kernels, and {one} for one length");
        assert!(all <= 3 * one, "{name}: {all} kernels, and {one} for one length");
    }
}

/// Short ones, those around powers of two, and a few others.
fn some_lengths() -> impl Iterator<Item = usize> {
    (1..=18).chain([24, 31, 32, 33, 48, 64, 65, 87, 128, 129, 200])
}

#[test]
fn a_gpt_on_many_lengths_compiles_at_most_three_times_the_kernels_of_one() {
    let model = Gpt2::new(Gpt2Config::new().layers(1).width(64).heads(4).vocab(96).context(256).dropout(0.1));
    for precision in [DType::F32, DType::BF16] {
        assert_few_kernels(some_lengths(), |length| {
            let (x, y) = (labels(&[BATCH, length]), labels(&[BATCH * length]));
            training_program(&model, true, || {
                autocast(precision, || cross_entropy(&model.forward(&x).flatten(0, 1), &y))
            })
        });
    }
}

#[test]
fn so_does_an_encoder_that_averages_over_time() {
    let model =
        Sequential::new().add(Embedding::new(50, 32)).add(TransformerEncoderLayer::new(32, 2).batch_first(true));
    assert_few_kernels(some_lengths(), |length| {
        let (x, y) = (labels(&[BATCH, length]), labels(&[BATCH]));
        training_program(&model, false, || cross_entropy(&model.forward(&x).mean_dim(1), &y))
    });
}

#[test]
fn so_does_a_convolution_with_batch_norm() {
    let model = Sequential::new().add(Conv1d::new(4, 16, 3).padding(1)).add(BatchNorm1d::new(16)).add(Relu);
    assert_few_kernels(some_lengths(), |length| {
        let (x, y) = (input(&[BATCH, 4, length]), labels(&[BATCH]));
        training_program(&model, false, || cross_entropy(&model.forward(&x).max_dim(2), &y))
    });
}

#[test]
fn so_does_an_lstm() {
    // The wide one has no memory to sum many of its weight's gradients at once.
    for model in [Lstm::new(8, 16), Lstm::new(8, 512)] {
        assert_few_kernels(some_lengths(), |length| {
            let (x, y) = (input(&[length, BATCH, 8]), labels(&[length * BATCH]));
            training_program(&model, false, || cross_entropy(&model.forward_with(&x, None).0.flatten(0, 1), &y))
        });
    }
}

#[test]
fn so_does_an_mlp_on_200_sizes_of_batch() {
    let model = Sequential::new().add(Linear::new(20, 64)).add(Relu).add(Linear::new(64, 10));
    assert_few_kernels(1..=200, |batch| {
        let (x, y) = (input(&[batch, 20]), labels(&[batch]));
        training_program(&model, false, || cross_entropy(&model.forward(&x), &y))
    });
}

#[test]
fn a_size_that_keeps_coming_gets_static_kernels_after_all() {
    let (mut specializer, softmax) = (Specializer::new(), |length| program_of(&[&input(&[BATCH, length]).softmax(1)]));
    assert_eq!([40, 60].map(|length| specialized(&mut specializer, &softmax(length), &H200).is_dynamic), [false, true]);
    assert_eq!((1..100).find(|_| specializer.has_settled(Variant::of(&softmax(60)))), Some(32));
    assert!(!specialized(&mut specializer, &softmax(60), &H200).is_dynamic);
}

#[test]
fn another_model_on_the_same_lines_gets_static_kernels() {
    let mut specializer = Specializer::new();
    for width in [16, 24, 32, 40] {
        let (model, x) = (Linear::new(8, width), input(&[BATCH, 8]));
        let program = training_program(&model, false, || model.forward(&x).sum());
        assert!(!specialized(&mut specializer, &program, &H200).is_dynamic);
    }
}

#[test]
fn dynamic_kernels_move_vectors_keep_rows_in_registers_and_do_not_divide() {
    let accesses = |first: Program, second: Program| {
        let mut specializer = Specializer::new();
        let [_, dynamic] = [&first, &second].map(|program| specialized(&mut specializer, program, &H200));
        assert!(matches!(&dynamic.steps[0].work, Work::Kernel(kernel, _) if kernel.is_dynamic()));
        [plan_for(&second, &H200), dynamic].map(|plan| {
            let text = launches(&plan, &H200).kernels[0].to_string();
            (text.matches("load.x4").count(), text.matches("vector(").count(), text.matches(" / parameter").count())
        })
    };
    let softmax = |length| program_of(&[&input(&[512, length]).softmax(1)]);
    assert_eq!(accesses(softmax(100), softmax(700)), [(1, 1, 0); 2]);
    let with_positions = |length| program_of(&[&(input(&[8, length, 64]) + input(&[length, 64]))]);
    assert_eq!(accesses(with_positions(100), with_positions(77)), [(2, 1, 0); 2]);
}

#[test]
fn one_dynamic_kernel_serves_rows_of_many_lengths() {
    let choices = Choices { baseline: Some(Default::default()), ..Choices::default() };
    let text = |length| {
        let plan = compile(&program_of(&[&input(&[512, length]).softmax(1)]), &H200, &choices);
        launches(&plan, &H200).kernels[0].to_string()
    };
    // One with vectors, and one without.
    assert_eq!([8, 12, 100, 768, 4096, 3, 37, 101, 2050].map(text).into_iter().collect::<BTreeSet<_>>().len(), 2);
}

#[test]
fn the_column_sums_of_many_tensors_end_in_small_workgroups() {
    let mut specializer = Specializer::new();
    for rows in [12608, 7200] {
        let all = [(); 12].map(|()| input(&[rows, 768]));
        let sums = all.each_ref().map(|x| x.sum_dim(0));
        let plan = specialized(&mut specializer, &program_of(&sums.each_ref()), &H200);
        let Launches { kernels, steps, .. } = launches(&plan, &H200);
        let last = &steps[steps.len() - 1][0];
        assert_eq!((last.workgroups, kernels[last.kernel].threads), (12 * 768 / 32, 256), "{plan}");
    }
}
