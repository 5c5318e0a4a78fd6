//! Large products by crews, in the interpreter: as a library's rivals, and for groups.

use super::{
    interpreted::cuda,
    products::{assert_exact, product, whole},
    *,
};
use crate::{
    backend::{Bindings, interpret},
    ir::loops::{Expr, Handover, Statement},
    memory::Address,
};

/// The text has one kernel of crews for each that is expected.
#[track_caller]
fn assert_exact_by_crews(kernels: usize, case: impl Fn() -> Vec<Tensor>) -> String {
    let text = assert_exact(cuda, case);
    assert_eq!(text.matches("crews:").count(), kernels, "{text}");
    text
}

#[test]
fn every_layout_and_width_is_right_at_the_edges() {
    let cases = [([136, 72, 248], 256), ([264, 8, 128], 128), ([136, 264, 360], 192), ([264, 24, 136], 192)];
    for (layout, (sizes, width)) in cases.into_iter().enumerate() {
        let dtype = [DType::BF16, DType::F16][layout % 2];
        let text = assert_exact_by_crews(1, || vec![product(sizes, layout, dtype).relu()]);
        assert!(text.contains(&format!("s1 = shared [{}]", 128 * width)), "{sizes:?}\n{text}");
    }
}

#[test]
fn batches_slices_and_bands_of_tiles_are_right() {
    let half = |shape: &[usize]| whole(shape, DType::BF16);
    assert_exact_by_crews(1, || vec![half(&[2, 136, 40]).narrow(2, 8, 24).matmul(&half(&[2, 24, 128])).relu()]);
    assert_exact_by_crews(1, || vec![half(&[136, 8]).matmul(&half(&[2, 8, 128])).relu()]);
    assert_exact_by_crews(1, || vec![product([129, 8, 4360], 0, DType::BF16).relu()]);
}

fn layer(rows: usize) -> Tensor {
    let [x, weight, bias] = [&[rows, 16][..], &[168, 16], &[168]].map(|shape| whole(shape, DType::BF16));
    linear(&x, &weight, Some(&bias))
}

#[test]
fn a_rival_takes_in_the_next_kernel_and_stores_its_product_only_if_that_is_needed() {
    let other = whole(&[800, 168], DType::BF16);
    let cases: [(&dyn Fn() -> Vec<Tensor>, bool); 4] = [
        (&|| vec![whole(&[168], DType::BF16) * layer(200).relu()], false),
        (
            &|| {
                let y = layer(200);
                vec![y.relu().to_dtype(DType::F32) + whole(&[200, 1], DType::F32), y]
            },
            true,
        ),
        (
            &|| {
                let y = layer(200);
                vec![y.relu().matmul(&y.t().narrow(1, 0, 8))]
            },
            true,
        ),
        (
            &|| {
                let y = layer(800) * &other * whole(&[800, 1], DType::BF16);
                vec![y.sum_dim(0), y]
            },
            false,
        ),
    ];
    let mut target = H200;
    cuda(&mut target, &mut Choices::default());
    for (at, (case, keeps_result)) in cases.into_iter().enumerate() {
        let plan = plan_for(&program_of(&Vec::from_iter(&case())), &target);
        assert_eq!(Vec::from_iter(plan.joins.iter().map(|join| join.keeps_result)), [keeps_result], "{at}: {plan}");
        let Launches { kernels, rivals, .. } = launches(&plan, &target);
        assert_eq!(rivals[0].steps, 0..2);
        assert_eq!(kernels[rivals[0].launch.kernel].to_string().contains("shuffle"), at == 3, "{plan}");
        assert_exact_by_crews(1, case);
    }
}

#[test]
fn an_epilogue_reads_other_sums_of_its_tile_as_rotary_angles_do() {
    // By halves of a head, by neighbours, and by one of each sixteen.
    type Turn = fn(&Tensor) -> Tensor;
    let turns: [(usize, Turn); 4] = [
        (64, |y| y.unflatten(1, (-1, 2, 32)).flip(2).flatten(1, 3)),
        (128, |y| y.unflatten(1, (-1, 2, 64)).flip(2).flatten(1, 3)),
        (2, |y| y.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)),
        (16, |y| y.unflatten(1, (-1, 16)).narrow(2, 3, 1).expand([136, 24, 16]).flatten(1, 2)),
    ];
    for (reach, turn) in turns {
        let text = assert_exact_by_crews(1, || {
            let y = product([136, 8, 384], 2, DType::BF16);
            vec![&y * whole(&[136, 1], DType::BF16) + turn(&y) * whole(&[384], DType::BF16)]
        });
        assert_eq!(text.contains(&format!("s1 = shared [{}]", 128 * 192)), reach <= 64);
    }
}

#[test]
fn a_kernel_that_could_not_be_timed_or_would_race_stays_apart() {
    let (half, square) = (|shape: &[usize]| whole(shape, DType::BF16), || whole(&[200, 200], DType::BF16));
    let cases: [&dyn Fn() -> Tensor; 3] = [
        &|| layer(200) + half(&[6, 168]).index_select(0, &labels(&[200])),
        &|| {
            let x = square();
            x.matmul(&square()) + x
        },
        &|| {
            let y = square().matmul(&square());
            &y + y.t()
        },
    ];
    let mut target = H200;
    cuda(&mut target, &mut Choices::default());
    for case in cases {
        let plan = plan_for(&program_of(&[&case()]), &target);
        assert!(plan.joins.is_empty(), "{plan}");
    }
}

#[test]
fn groups_of_rows_and_of_terms_are_right() {
    assert_exact_by_crews(3, || {
        let [x, matrices] = [&[270, 128][..], &[3, 136, 128]].map(|shape| whole(shape, DType::BF16).with_grad());
        let y = grouped_matmul(&x, &matrices.transpose(1, 2), &Tensor::from_data(vec![131i64, 131, 259], [3]));
        y.backward_with(&whole(y.shape(), DType::BF16));
        vec![y.detach().relu(), x.grad().unwrap(), matrices.grad().unwrap()]
    });
}

#[test]
fn a_transformers_activations_and_their_gradients_are_epilogues() {
    let plan = gpt_plan(Gpt2Config::new().layers(2).width(768).heads(12).vocab(1024), [16, 1024], DType::BF16);
    let rivals = launches(&plan, &H200).rivals;
    assert_eq!(rivals.len(), 2 * 2, "{plan}");
}

#[test]
fn the_interpreter_catches_a_step_that_is_missing_at_a_queue() {
    fn remove(block: &mut Vec<Statement>, is_removed: &dyn Fn(&Statement) -> bool) {
        block.retain(|statement| !is_removed(statement));
        block.iter_mut().flat_map(|statement| statement.parts_mut().1).for_each(|block| remove(block, is_removed));
    }
    let mut target = H200;
    cuda(&mut target, &mut Choices::default());
    let plan = plan_for(&program_of(&[&product([128, 8, 256], 0, DType::BF16).relu()]), &target);
    let mut memory: Vec<Vec<u128>> = plan.buffer_sizes.iter().map(|bytes| vec![0; bytes / 16]).collect();
    let buffers = memory.iter_mut().map(|buffer| buffer.as_mut_ptr().expose_provenance() as Address).collect();
    let bindings = Bindings { buffers, scratch: 0 };
    let step_of = |statement: &Statement| match statement {
        Statement::Handover(step, _, Expr::Read(..)) => Some(Some(*step)),
        Statement::WaitForProducts { .. } => Some(None),
        _ => None,
    };
    let faults = [
        (Some(Handover::Acquire), "out of turn"),
        (Some(Handover::Commit), "would wait for ever"),
        (Some(Handover::Wait), "not the time"),
        (Some(Handover::Release), "different turns"),
        (None, "may still be running"),
    ];
    for (step, fault) in faults {
        let Launches { mut kernels, rivals, .. } = launches(&plan, &target);
        let loops = kernels.last_mut().unwrap();
        remove(&mut loops.body, &|statement| step_of(statement) == Some(step));
        let ran = interpret::run(loops, &rivals[0].launch, &bindings, &plan.buffer_sizes, &[]);
        assert!(ran.as_ref().is_err_and(|reason| reason.contains(fault)), "{step:?}: {ran:?}");
    }
}
