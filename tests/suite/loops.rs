//! `scan`, and the gradients of weights that every step of a loop uses.

use crate::support::*;
use oxyfuse::prelude::*;
use std::cell::Cell;

fn running_sums(x: &Tensor, options: ScanOptions) -> (Tensor, Tensor) {
    let ([last], [sums]) = scan([Tensor::zeros_like(&x.select(0, 0))], [x], options, |[sum], [x]| {
        let sum = sum + x + 100;
        ([sum.clone()], [sum])
    });
    (last, sums)
}

#[test]
fn padding_changes_nothing_in_either_direction() {
    let x = tensor(&[1.0, 10.0, f32::NAN, 2.0, 20.0, f32::NAN, 3.0, f32::NAN, f32::NAN], [3, 3]).with_grad();
    let options = ScanOptions::new().lengths(&vector(&[3u8, 2, 0]));
    let (last, sums) = running_sums(&x, options.clone());
    assert_eq!(last.to_vec(), [306.0, 230.0, 0.0]);
    assert_eq!(sums.to_vec(), [101.0, 110.0, 0.0, 203.0, 230.0, 0.0, 306.0, 0.0, 0.0]);
    let (last, sums) = running_sums(&x, options.reverse(true));
    assert_eq!(sums.to_vec(), [306.0, 230.0, 0.0, 205.0, 120.0, 0.0, 103.0, 0.0, 0.0]);
    (sums.sum() + last.sum()).backward();
    assert_eq!(x.grad().unwrap().to_vec(), [2.0, 2.0, 0.0, 3.0, 3.0, 0.0, 4.0, 0.0, 0.0]);
}

#[test]
fn ctc_takes_one_launch_for_two_time_steps_each_way() {
    alone(&[], || {
        // wgpu splits a kernel that has more tensors than its adapter can bind.
        let device = if matches!(Device::best(), Device::Wgpu(_)) { Device::Cpu } else { Device::best() };
        let launches = |times: i64| {
            let x = Tensor::randn([times as usize, 2, 5]).to(device).with_grad();
            let (targets, lengths) =
                (vector(&[1i64, 2, 3, 3]).to(device).reshape([2, 2]), vector(&[times, 7]).to(device));
            let (counts, before) = (vector(&[2i64, 2]).to(device), device.stats().launches);
            realize(&[&grad(&ctc_loss(&x, &targets, &lengths, &counts), &[&x])[0]]);
            device.stats().launches - before
        };
        let (short, long) = (launches(40), launches(140));
        assert!(long - short <= 105, "{short} and {long}");
    });
}

#[test]
fn mistakes_in_a_scan_are_named() {
    let (x, options) = (tensor(&[0.0; 6], [3, 2]), ScanOptions::new);
    let lengths = |lengths: &[i64]| options().lengths(&vector(lengths));
    assert!(panic_of(|| scan([], [&x, &x.t()], options(), |[], _| ([], []))).contains("differ in length"));
    assert!(panic_of(|| scan([x.sum()], [&x], options(), |_, x| (x, []))).contains("a state of [] became [2]"));
    assert!(panic_of(|| scan([], [&x], lengths(&[1, 4]), |[], x| ([], x))).contains("from 1 to 4, past 0 to 3"));
    assert!(panic_of(|| scan([], [&x], lengths(&[1]), |[], x| ([], x))).contains("must start with [3, 1]"));
    let too_long = running_sums(&x, options().lengths(&(vector(&[1i64, 3]) + 1))).1;
    assert!(matches!(too_long.try_to_data::<f32>(), Err(Error::IndexOutOfRange { .. })));
}

#[test]
fn weights_that_each_step_uses_get_the_sum_of_their_gradients() {
    let recurrence = |x: &[Tensor]| {
        let [inputs, weight, bias] = [&x[0], &x[1], &x[2]];
        let transposed = weight.t();
        // The batch shrinks, and the weight is used in three ways.
        (0..5).fold(inputs.select(0, 0), |h, time| {
            let h = h.narrow(0, 0, 3 - time / 3);
            let products = linear(&h, weight, Some(bias)) + h.matmul(weight) + h.matmul(&transposed);
            (products * bias + inputs.select(0, time).narrow(0, 0, h.size(0))).tanh()
        })
    };
    let inputs = [noise(&[5, 3, 2], 0), noise(&[2, 2], 1), noise(&[2], 2)];
    check_gradients(&inputs, recurrence);
    check_gradients(&inputs, |x| grad(&recurrence(x), &[&x[1]]).remove(0));
}

type Step<'a> = &'a dyn Fn(&Tensor, &Tensor) -> (Tensor, Tensor);

/// The last state and the outputs in one vector, with how often the step was called.
fn scanned(first: &Tensor, x: &Tensor, reverse: bool, step: Step<'_>) -> (Tensor, usize) {
    let calls = Cell::new(0);
    let ([last], [outputs]) = scan([first.clone()], [x], ScanOptions::new().reverse(reverse), |[h], [x]| {
        calls.set(calls.get() + 1);
        let (next, output) = step(&h, &x);
        ([next], [output])
    });
    (Tensor::cat(&[last.reshape([last.numel()]), outputs.reshape([outputs.numel()])], 0), calls.get())
}

fn unrolled(first: &Tensor, x: &Tensor, reverse: bool, step: Step<'_>) -> Tensor {
    let (mut last, mut outputs) = (first.clone(), x.unbind(0));
    for count in 0..outputs.len() {
        let time = if reverse { outputs.len() - 1 - count } else { count };
        (last, outputs[time]) = step(&last, &outputs[time]);
    }
    let outputs = Tensor::stack(&outputs, 0);
    Tensor::cat(&[last.reshape([last.numel()]), outputs.reshape([outputs.numel()])], 0)
}

/// It uses its weights in each way that a gradient can reach them, and holds a loop of its own.
fn varied(weight: &Tensor, bias: &Tensor, h: &Tensor, x: &Tensor) -> (Tensor, Tensor) {
    let products = linear(h, weight, Some(bias)) + x.detach().gt(0.0).to_dtype(h.dtype()).matmul(&weight.t());
    let next = (products * bias.narrow(0, 1, 1) + x).tanh();
    let ([inner], []) = scan([bias.sin()], [&next], ScanOptions::new(), |[sum], [row]| ([sum * bias + row], []));
    (next, inner)
}

#[test]
fn a_step_that_is_recorded_once_gives_every_derivative_of_the_unrolled_loop() {
    let inputs = [noise(&[4, 2], 0), noise(&[5, 4, 2], 1), noise(&[2, 2], 2), noise(&[2], 3)];
    for reverse in [false, true] {
        let looped = |x: &[Tensor]| scanned(&x[0], &x[1], reverse, &|h, row| varied(&x[2], &x[3], h, row));
        let (result, calls) = looped(&inputs);
        assert_same(
            &result,
            &unrolled(&inputs[0], &inputs[1], reverse, &|h, x| varied(&inputs[2], &inputs[3], h, x)),
            1e-5,
        );
        assert_eq!(calls, 1);
        assert!(!result.requires_grad());
        check_gradients(&inputs, |x| looped(x).0);
        check_gradients(&inputs, |x| checkpoint(|| looped(x).0));
        check_gradients(&inputs, |x| grad(&looped(x).0.square(), &[&x[2]]).remove(0));
    }
}

#[test]
fn a_loss_may_be_read_between_a_loop_and_its_gradient() {
    let gradients = |is_looped: bool| {
        let [first, x, weight, bias] = [&[4, 2][..], &[6, 4, 2], &[2, 2], &[2]]
            .map(|shape| noise(shape, 5).to_dtype(DType::F32).to(Device::best()).with_grad());
        let step: Step<'_> = &|h, x| varied(&weight, &bias, h, x);
        let loss = if is_looped { scanned(&first, &x, false, step).0 } else { unrolled(&first, &x, false, step) }.sum();
        assert!(loss.item().is_finite());
        loss.backward();
        [first, x, weight, bias].map(|leaf| leaf.grad().unwrap())
    };
    gradients(true).iter().zip(gradients(false)).for_each(|(looped, unrolled)| assert_same(looped, &unrolled, 1e-5));
}

#[test]
fn a_step_that_cannot_stand_for_all_is_called_for_each_time() {
    let (first, x, norm) =
        (noise(&[3, 4], 0), noise(&[6, 3, 4], 1), BatchNorm1d::new(4).to_dtype(DType::F32).to(Device::best()));
    let [first, x] = [first, x].map(|x| x.to_dtype(DType::F32).to(Device::best()));
    let steps: [Step<'_>; 4] = [
        &|h, x| (h + x, dropout(&Tensor::ones_like(x), 0.5, true)),
        &|h, x| (if x.sum().item() > 0.0 { h + x } else { h - x }, h.clone()),
        &|h, x| (h + x, x.index_select(0, &x.argmax_dim(0))),
        &|h, x| (h + norm.forward(x), h.clone()),
    ];
    for (at, step) in steps.into_iter().enumerate() {
        manual_seed(1);
        let (result, calls) = scanned(&first, &x, false, step);
        manual_seed(1);
        assert_same(&result, &unrolled(&first, &x, false, step), 1e-5);
        assert_eq!((calls, result.requires_grad()), (6, at == 3));
    }
}

#[test]
fn the_first_step_may_change_a_states_dtype() {
    let x = tensor(&[0.5; 6], [6]);
    for (reverse, sums) in [(false, [0.5, 1.0, 1.5, 2.0, 2.5, 3.0]), (true, [3.0, 2.5, 2.0, 1.5, 1.0, 0.5])] {
        let (result, calls) = scanned(&vector(&[0i32]).sum(), &x, reverse, &|sum, x| (sum + x, sum + x));
        assert_eq!(result.to_vec()[1..], sums);
        assert_eq!(calls, 2);
    }
}
