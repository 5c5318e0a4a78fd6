//! Models with their expected outputs, from the folders that `scripts/onnx_cases.py` and `onnx_models.py` write.

use oxyfuse::{onnx::Model, prelude::*};
use std::{collections::BTreeMap, fs, path::Path};

enum Outcome {
    /// With the greatest error, as a share of the greatest expected value.
    Passed(f64),
    /// It expects NumPy's random numbers, so only shapes and dtypes were compared.
    Random,
    /// One of `ROUNDED` that missed its own tolerance, and so does not count as passed.
    Near,
    Refused(String),
    Wrong(String),
}

/// These expect the rounding errors of NumPy: 2e-7 from its FFT where the answer is zero, and its sums in `f16`.
const ROUNDED: [(&str, [f64; 2]); 3] = [
    ("test_dft_inverse", [1e-3, 1e-6]),
    ("test_dft_inverse_opset19", [1e-3, 1e-6]),
    ("test_attention_4d_causal_fp16_expanded", [2e-3, 1e-7]),
];

fn is_random(name: &str) -> bool {
    name.contains("bernoulli") || (name.contains("training_dropout") && !name.contains("zero_ratio"))
}

/// As `numpy.testing.assert_allclose`. Integers must be equal.
fn compare(actual: &Tensor, expected: &Tensor, [rtol, atol]: [f64; 2]) -> Result<f64, String> {
    if !expected.dtype().is_float() {
        let [actual, expected] = [actual, expected].map(Tensor::try_to_data::<i64>);
        let [actual, expected] = [actual.map_err(|error| error.to_string())?, expected.unwrap()];
        return if actual == expected { Ok(0.0) } else { Err(format!("{actual:?} is not {expected:?}")) };
    }
    // The standard's own runner allows two of a `bf16`'s last places.
    let rtol = if expected.dtype() == DType::BF16 { rtol.max(2f64.powi(-6)) } else { rtol };
    let (actual, expected) =
        (actual.try_to_data::<f64>().map_err(|error| error.to_string())?, expected.to_data::<f64>());
    let (mut error, mut greatest) = (0f64, f64::MIN_POSITIVE);
    for (at, (&a, &e)) in actual.iter().zip(&expected).enumerate() {
        if !(a == e || (a.is_nan() && e.is_nan()) || (e.is_finite() && (a - e).abs() <= atol + rtol * e.abs())) {
            return Err(format!("element {at} is {a}, not {e}"));
        }
        (error, greatest) = (error.max((a - e).abs()), greatest.max(e.abs()));
    }
    Ok(error / greatest)
}

fn check(folder: &Path, name: &str, tolerance: [f64; 2]) -> Outcome {
    let device = Device::best();
    let model = match Model::load(folder.join("model.onnx")) {
        Ok(model) => model.to(device),
        Err(Error::File { reason, .. }) if reason.starts_with("unsupported") => return Outcome::Refused(reason),
        Err(error) => return Outcome::Wrong(error.to_string()),
    };
    let file = |set: usize, side: &str| folder.join(format!("{set}.{side}.safetensors"));
    assert!(file(0, "in").exists(), "{name} has no data");
    let mut worst = 0f64;
    for set in (0..).take_while(|&set| file(set, "in").exists()) {
        let inputs = load_tensors(file(set, "in")).unwrap().into_iter().map(|(name, x)| (name, x.to(device))).collect();
        let outputs = match no_grad(|| model.run(&inputs)) {
            Ok(outputs) => outputs,
            Err(Error::File { reason, .. }) if reason.contains("wgpu has no") => return Outcome::Refused(reason),
            Err(error) => return Outcome::Wrong(error.to_string()),
        };
        for (output, expected) in load_tensors(file(set, "out")).unwrap() {
            let [own, theirs] = [&outputs[&output], &expected].map(|x| format!("{}{:?}", x.dtype(), x.shape()));
            match compare(&outputs[&output], &expected, tolerance) {
                _ if own != theirs => return Outcome::Wrong(format!("{output} is {own}, not {theirs}")),
                _ if is_random(name) => {}
                Ok(error) => worst = worst.max(error),
                Err(difference) => return Outcome::Wrong(format!("{output}: {difference:.300}")),
            }
        }
    }
    if is_random(name) { Outcome::Random } else { Outcome::Passed(worst) }
}

fn outcome(folder: &Path, name: &str) -> Outcome {
    let tolerance = serde_json::from_slice(&fs::read(folder.join("tolerance.json")).unwrap()).unwrap();
    match (check(folder, name, tolerance), ROUNDED.iter().find(|(own, _)| *own == name)) {
        (Outcome::Wrong(_), Some(&(_, wider))) if matches!(check(folder, name, wider), Outcome::Passed(_)) => {
            Outcome::Near
        }
        (outcome, _) => outcome,
    }
}

#[test]
#[ignore = "needs the folder ONNX_CASES"]
fn cases_pass_or_are_refused_by_name() {
    let root = std::env::var_os("ONNX_CASES").expect("ONNX_CASES names the folder");
    let mut folders: Vec<_> = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let [mut passed, mut random, mut near] = [0; 3];
    let (mut refused, mut wrong) = (BTreeMap::<String, usize>::new(), Vec::new());
    for folder in &folders {
        let name = folder.file_name().unwrap().to_str().unwrap();
        match outcome(folder, name) {
            Outcome::Passed(error) => {
                passed += 1;
                if !name.starts_with("test_") {
                    println!("{name}: within {error:.1e}");
                }
            }
            Outcome::Random => random += 1,
            Outcome::Near => near += 1,
            Outcome::Refused(reason) => *refused.entry(reason).or_default() += 1,
            Outcome::Wrong(reason) => wrong.push(format!("{name}: {reason}")),
        }
    }
    refused.iter().for_each(|(reason, count)| println!("{count} × {reason}"));
    let (all, refused) = (folders.len(), refused.values().sum::<usize>());
    println!("{all} cases: {passed} pass, {refused} refused, {random} random, {near} near, {} wrong", wrong.len());
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(passed > 0 && passed * 100 >= all * 95);
}
