//! What the tests share.

use oxyfuse::prelude::*;
use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    process::Command,
    sync::Once,
};

/// On the device under test.
pub fn tensor(data: &[f32], shape: impl oxyfuse::Shape) -> Tensor {
    Tensor::from_vec(data.to_vec(), shape).to(Device::best())
}

/// On the device under test.
pub fn vector<T: oxyfuse::Element>(data: &[T]) -> Tensor {
    Tensor::from_data(data.to_vec(), [data.len()]).to(Device::best())
}

/// Whether the device under test computes in `f64`. One that does not must say so.
pub fn has_f64() -> bool {
    let Err(refusal) = (vector(&[1f64]) + 1.0).try_to_data::<f64>() else { return true };
    assert!(refusal.to_string().contains("has no f64"), "{refusal}");
    false
}

/// In `f64` on the CPU, within ±1. It does not use the process's generator, which other tests share.
pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    Tensor::from_data((0..shape.iter().product()).map(|_| 2.0 * rng.f64() - 1.0).collect(), shape)
}

/// What `scripts/ops_reference.py` wrote, on the device under test.
pub fn op_reference() -> StateDict {
    load_tensors("tests/fixtures/ops.safetensors")
        .unwrap()
        .into_iter()
        .map(|(name, x)| (name, x.to(Device::best())))
        .collect()
}

/// Each element is within `tolerance` times the greater of one and its expected magnitude.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &[f64], tolerance: f64) {
    let actual: Vec<f64> = actual.to_data();
    assert_eq!(actual.len(), expected.len());
    for (at, (a, b)) in actual.iter().zip(expected).enumerate() {
        let agrees =
            a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0));
        assert!(agrees, "element {at} of {} is {a}, not {b}", actual.len());
    }
}

#[track_caller]
pub fn assert_same(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(actual.shape(), expected.shape());
    assert_close(actual, &expected.to_data(), tolerance);
}

/// The message that `body` panics with. The panic must name the line of this call, so keep `body` on that line.
#[track_caller]
pub fn panic_of<R>(body: impl FnOnce() -> R) -> String {
    thread_local!(static PLACE: Cell<Option<(String, u32)>> = const { Cell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PLACE.set(info.location().map(|place| (place.file().to_owned(), place.line())));
            usual(info);
        }));
    });
    let Err(payload) = panic::catch_unwind(AssertUnwindSafe(body)) else { panic!("there was no panic") };
    let (message, caller) = (payload.downcast_ref::<String>().cloned().unwrap_or_default(), panic::Location::caller());
    assert_eq!(PLACE.take(), Some((caller.file().to_owned(), caller.line())), "the place of {message:?}");
    message
}

/// The environment of a test that holds only if ops are lazy.
pub const FUSED: &[(&str, &str)] = &[("OXYFUSE_EAGER", "0")];

/// Runs the calling test in a process of its own, for one that uses the seed, a device's totals or the environment.
pub fn alone(environment: &[(&str, &str)], body: impl FnOnce()) {
    if std::env::var_os("SUITE_ALONE").is_some() {
        return body();
    }
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let environment = [environment, &[("SUITE_ALONE", "1")]].concat();
    let report = rerun(&["--include-ignored", "--nocapture", "--exact", &test], &environment);
    assert!(report.contains("1 passed"), "{report}");
    print!("{report}");
}

/// Runs some of the suite in another process, and gives its output. Every test must pass.
pub fn rerun(arguments: &[&str], environment: &[(&str, &str)]) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(arguments).envs(environment.iter().copied()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    report.into_owned()
}

/// Checks the gradient of a randomly weighted sum of `f`, in `f64`, against central differences on the CPU.
/// A device that has no `f64` takes the gradient in `f32`.
#[track_caller]
pub fn check_gradients(inputs: &[Tensor], f: impl Fn(&[Tensor]) -> Tensor) {
    const STEP: f64 = 1e-6;
    let weights = noise(f(&inputs.iter().map(Tensor::with_grad).collect::<Vec<_>>()).shape(), 99);
    let (dtype, tolerance) = if has_f64() { (DType::F64, 1e-6) } else { (DType::F32, 1e-4) };
    let moved = |input: &Tensor| input.to_dtype(dtype).to(Device::best());
    let leaves: Vec<Tensor> = inputs.iter().map(|input| moved(input).with_grad()).collect();
    f(&leaves).backward_with(&moved(&weights));
    for (which, (input, leaf)) in inputs.iter().zip(&leaves).enumerate() {
        let nudged = |at: usize, step: f64| {
            let (mut inputs, mut data) = (inputs.to_vec(), input.to_data::<f64>());
            data[at] += step;
            inputs[which] = Tensor::from_data(data, input.shape());
            (f(&inputs.iter().map(Tensor::with_grad).collect::<Vec<_>>()) * &weights).sum().item()
        };
        let slopes: Vec<f64> =
            (0..input.numel()).map(|at| (nudged(at, STEP) - nudged(at, -STEP)) / (2.0 * STEP)).collect();
        assert_close(&leaf.grad().unwrap_or_else(|| Tensor::zeros_like(leaf)), &slopes, tolerance);
    }
}
