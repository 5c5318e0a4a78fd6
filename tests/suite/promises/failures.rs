//! A tensor with a bad index stays an error, as does all that is made from it, and nothing else is.

use super::*;
use std::thread;

/// Three elements of `0, 1, 2, 3`, by indices that only the device sees. The last index is `last`.
fn picked(last: i64) -> Tensor {
    tensor(&[0.0, 1.0, 2.0, 3.0], [4]).index_select(0, &(vector(&[0, 1, last]) * 1))
}

/// The bad index that a read of this gives.
#[track_caller]
fn bad_index(x: &Tensor) -> i64 {
    match x.try_to_data::<f32>() {
        Err(Error::IndexOutOfRange { index, .. }) => index,
        other => panic!("the read gave {other:?}"),
    }
}

#[test]
fn a_bad_index_is_an_error_at_every_read_of_all_that_is_made_from_it() {
    alone(FUSED, || {
        for is_read_first in [false, true] {
            let bad = picked(7);
            let (in_its_plan, pending) = (bad.sum(), bad.exp().sum());
            realize(&[&bad, &in_its_plan]);
            assert!(!is_read_first || bad_index(&bad) == 7);
            let later = (0..8).fold(bad.clone(), |x, _| Some(x.cumsum(0)).inspect(|x| realize(&[x])).unwrap());
            let (part, moved) = (bad.slice(..1), bad.to(Device::Cpu) + 1.0);
            for x in [&later, &pending, &in_its_plan, &part, &moved.to(Device::best()), &moved, &bad, &later] {
                assert_eq!(bad_index(x), 7);
                assert_eq!(thread::scope(|scope| scope.spawn(|| bad_index(x)).join().unwrap()), 7);
            }
            assert_eq!(picked(3).to_vec(), [0.0, 1.0, 3.0]);
        }
    });
}

#[test]
fn only_the_tensors_with_a_bad_index_fail_among_those_of_one_plan() {
    alone(FUSED, || {
        // They read the same memory, so that one thread of one kernel may meet several bad indices.
        let (table, index) = (tensor(&[0.0, 1.0, 2.0, 3.0], [4]), vector(&[0i64, 1, 1]));
        for count in [4, 100] {
            let last = |at: i64| if at % 3 == 0 { 4 + at } else { at % 4 };
            let all: Vec<Tensor> = (0..count).map(|at| table.index_select(0, &(&index * last(at)))).collect();
            let unrelated = &table * 2.0;
            realize(&all.iter().chain([&unrelated]).collect::<Vec<_>>());
            assert_eq!(unrelated.to_vec(), [0.0, 2.0, 4.0, 6.0]);
            for (x, last) in all.iter().zip((0..).map(last)) {
                match last {
                    4.. => assert_eq!(bad_index(x), last),
                    _ => assert_eq!(x.to_vec(), [0.0, last as f32, last as f32]),
                }
            }
        }
    });
}

#[test]
fn a_bad_index_that_is_never_read_reaches_no_other_thread_and_no_other_read() {
    alone(FUSED, || {
        thread::spawn(|| realize(&[&picked(4)])).join().unwrap();
        let threads = if matches!(Device::best(), Device::Wgpu(_)) { 20 } else { 1100 };
        for _ in 0..threads {
            let work = || picked(2).sum().try_to_data::<f32>().and(Device::best().synchronize());
            thread::spawn(work).join().unwrap().unwrap();
        }
        realize(&[&picked(5)]);
        assert_eq!(picked(2).sum().item(), 3.0);
        assert!(matches!(Device::best().synchronize(), Err(Error::IndexOutOfRange { index: 5, .. })));
        Device::best().synchronize().unwrap();
    });
}

#[test]
fn one_bad_request_among_replayed_ones_is_the_only_one_to_fail() {
    alone(FUSED, || {
        let model = classifier(16, 1).to(Device::best());
        model.eval();
        let inputs = batch(4, 0, Device::best()).0;
        let answer = |last: i64| no_grad(|| model.forward(&inputs.index_select(0, &(vector(&[0, last]) * 1))));
        let lasts = [1, 1, 1, 1, 1, 9, 1, 1, -1, 4, 1, 1];
        let answers = lasts.map(|last| Some(answer(last)).inspect(|answer| realize(&[answer])).unwrap());
        for (unread, last) in answers.iter().zip(lasts) {
            if last == 1 { assert_same(unread, &answer(1), 1e-6) } else { assert_eq!(bad_index(unread), last) }
        }
    });
}

/// A step of this size sends its loss ahead on CUDA.
#[test]
fn the_loss_of_a_large_step_with_a_bad_index_is_an_error() {
    alone(FUSED, || {
        let rows = if matches!(Device::best(), Device::Cuda(_)) { 1 << 18 } else { 1 << 8 };
        let (x, weight) = (Tensor::ones([rows, 16]).to(Device::best()), Param::new(Tensor::eye(16).to(Device::best())));
        let mut optimizer = Sgd::new(vec![weight.clone()], 0.0);
        for last in [1, 1, 1, 1, 1, 1, 4] {
            let loss = (0..4).fold(&x * picked(last).max(), |x, _| x.matmul(&weight.tensor())).square().mean();
            optimizer.zero_grad();
            loss.backward();
            let stepped = optimizer.try_step();
            if last == 1 { assert!(stepped.is_ok() && loss.item() == 1.0) } else { assert_eq!(bad_index(&loss), 4) }
        }
    });
}

#[test]
fn the_gradient_of_a_loss_that_is_never_computed_still_checks_its_labels() {
    alone(FUSED, || {
        let losses: [fn(&Tensor, &Tensor) -> Tensor; 4] = [
            cross_entropy,
            nll_loss,
            |x, labels| CrossEntropyLoss::new().label_smoothing(0.1).forward(x, labels),
            |x, labels| x.gather(1, &labels.unsqueeze(1)).sum(),
        ];
        for loss in losses {
            let x = tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]).with_grad();
            loss(&x, &(vector(&[0i64, 2]) * 1)).backward();
            assert_eq!(bad_index(&x.grad().unwrap()), 2);
        }
        // The host knows only the least and the greatest.
        let x = tensor(&[0.0; 6], [3, 2]).with_grad();
        cross_entropy(&x, &vector(&[-100i64, -5, 1])).backward();
        assert_eq!(bad_index(&x.grad().unwrap()), -5);
    });
}

#[test]
fn a_running_total_with_a_bad_index_holds_up_no_step_and_keeps_no_memory() {
    alone(FUSED, || {
        let (model, device) = (classifier(16, 1).to(Device::best()), Device::best());
        let (mut optimizer, mut total, mut seen) = (adam(&model), tensor(&[0.0], []), Vec::new());
        for step in 0..24 {
            let loss = backward(&model, &mut optimizer, batch(16, step, device));
            total += loss.detach() + picked(if step == 4 { 6 } else { 0 }).sum();
            optimizer.try_step().unwrap();
            assert!(loss.item().is_finite());
            seen.push((device.stats().plans_built, device.stats().bytes_in_use));
        }
        assert!(seen[23].0 == seen[15].0 && seen[23].1 <= seen[15].1, "{seen:?}");
        assert_eq!(bad_index(&total), 6);
    });
}

#[test]
fn a_loop_that_never_reads_stays_bounded_after_a_failure() {
    alone(FUSED, || {
        let device = Device::best();
        device.set_memory_limit(Some(1));
        let no_room = vector(&[1f32]).sum();
        device.set_memory_limit(None);
        let (mut totals, mut sound) = ([picked(4).sum(), no_room], tensor(&[0.0], []));
        for _ in 0..100 {
            let mean = vector(&vec![0.5f32; 4 << 20]).slice(..2).mean();
            totals.iter_mut().chain([&mut sound]).for_each(|total| *total += &mean);
        }
        assert!(device.stats().peak_bytes < 400 << 20, "{:?}", device.stats());
        assert_eq!((bad_index(&totals[0]), sound.item()), (4, 50.0));
        assert!(matches!(totals[1].try_to_data::<f32>(), Err(Error::OutOfMemory { .. })));
    });
}

#[test]
fn failed_weights_train_again_once_they_are_set() {
    alone(FUSED, || {
        let weight = Param::new(picked(4));
        realize(&[&weight.tensor()]);
        let step = || {
            let mut optimizer = Sgd::new(vec![weight.clone()], 1.0).momentum(0.5);
            optimizer.zero_grad();
            weight.tensor().square().sum().backward();
            optimizer.try_step()
        };
        assert!((0..3).any(|_| step().is_err()) && step().is_err());
        assert_eq!(bad_index(&weight.tensor()), 4);
        weight.set(picked(2));
        step().unwrap();
        assert_eq!(weight.tensor().to_vec(), [0.0, -1.0, -2.0]);
    });
}
