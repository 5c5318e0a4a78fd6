//! A thread's modes stay with its own work on rayon's threads.

use oxyfuse::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use std::{rc::Rc, sync::mpsc, thread, time::Duration};

const PATIENCE: Duration = Duration::from_secs(30);
const PLAIN: (bool, DType) = (true, DType::F32);
const INFERENCE: (bool, DType) = (false, DType::BF16);

fn pool(threads: usize) -> ThreadPool {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
}

fn modes() -> (bool, DType) {
    let x = Tensor::ones([2, 2]).with_grad();
    let y = x.matmul(&x);
    (y.requires_grad(), y.dtype())
}

fn inferring<R>(body: impl FnOnce() -> R) -> R {
    no_grad(|| autocast(DType::BF16, body))
}

/// Runs `job` on a thread that waits in `join` inside `enter`, and gives that thread's modes after the wait.
fn steal(enter: impl FnOnce(&mut dyn FnMut()) + Send, job: impl FnOnce() + Send) -> (bool, DType) {
    let ((began, has_begun), (waits, is_waiting), (done, is_done)) =
        (mpsc::channel(), mpsc::channel(), mpsc::channel());
    let first = move || (has_begun.recv_timeout(PATIENCE).unwrap(), waits.send(()).unwrap());
    let second = move || (began.send(()).unwrap(), is_done.recv_timeout(PATIENCE).unwrap());
    let (mut halves, mut after) = (Some((first, second)), None);
    let mut wait = || {
        let (first, second) = halves.take().unwrap();
        rayon::join(first, second);
        after = Some(modes());
    };
    pool(2).in_place_scope(|scope| {
        scope.spawn(|_| enter(&mut wait));
        is_waiting.recv().unwrap();
        thread::sleep(Duration::from_millis(50));
        scope.spawn(|_| (job(), done.send(()).unwrap()).1);
    });
    after.unwrap()
}

#[test]
fn no_mode_leaks_into_a_stolen_job() {
    assert_eq!(steal(|wait| inferring(wait), || assert_eq!(modes(), PLAIN)), INFERENCE);
    let nested = || assert_eq!((autocast(DType::F16, modes), modes()), ((true, DType::F16), PLAIN));
    assert_eq!(steal(|wait| inferring(wait), nested), INFERENCE);
    let nan = || assert!(Tensor::full([1], -1.0).sqrt().to(Device::best()).item().is_nan());
    steal(|wait| detect_anomaly(wait), nan);
    steal(|wait| assert_eq!(profile(wait).device_time(), Duration::ZERO), nan);
}

#[test]
fn no_mode_leaks_into_an_older_job_during_a_wait_for_another_pool() {
    let (other, (done, is_done)) = (pool(1), mpsc::channel());
    let waiting = || inferring(|| (other.install(move || is_done.recv_timeout(PATIENCE).unwrap()), modes()).1);
    let older = || (modes(), done.send(()).unwrap()).0;
    assert_eq!(pool(1).install(|| rayon::join(waiting, older)), (INFERENCE, PLAIN));
}

#[test]
fn trials_that_share_a_pool_keep_their_own_modes_and_carry_them_into_workers() {
    let work = || (Tensor::ones([96, 96]).matmul(&Tensor::ones([96, 96])).sum().item(), modes()).1;
    let trial = |number: usize| match number % 2 {
        0 => assert_eq!(work(), PLAIN),
        _ => inferring(|| {
            let (carried, not_send) = (ThreadModes::current(), Rc::new(INFERENCE));
            (0..8).into_par_iter().for_each(|_| assert_eq!(carried.run(work), INFERENCE));
            assert_eq!(modes(), *not_send);
        }),
    };
    pool(4).install(|| (0..200).into_par_iter().for_each(trial));
}
