//! Drives the public API with a corpus of cases whose results PyTorch computed. The corpus's README gives the format.
//!
//! ```sh
//! CONFORMANCE_DIR=DIR cargo test --release --test conformance -- --ignored
//! ```
//!
//! | Variable | Effect |
//! |---|---|
//! | `CONFORMANCE_DIR` | The folder of `<op>.json` and `<op>.safetensors` |
//! | `CONFORMANCE_OPS=a,b` | Only these ops |
//! | `CONFORMANCE_SHARD=i/n` | Only every `n`th case, from the `i`th, counting from zero |
//! | `OXYFUSE_DEVICE` | Where the cases run. On the CPU each runs again on strided inputs |

mod args;
mod compare;
mod elementwise;
mod further;
mod layers;
mod losses;
mod reductions;
mod structured;
mod views;

use args::{Args, Malformed};
use compare::compare;
use oxyfuse::prelude::*;
use serde_json::Value;
use std::{
    env, fs,
    io::Write,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
};

/// Gives an op's outputs, or `None` if the op is of another family.
type Family = fn(&str, &Args) -> Option<Vec<Tensor>>;

const FAMILIES: [Family; 7] =
    [elementwise::call, reductions::call, views::call, layers::call, losses::call, structured::call, further::call];

#[test]
#[ignore = "needs a corpus in CONFORMANCE_DIR"]
fn every_case_gives_what_pytorch_gave() {
    let folder = PathBuf::from(env::var_os("CONFORMANCE_DIR").expect("CONFORMANCE_DIR must name the corpus's folder"));
    let (ops, (shard, shards), device) = (ops(&folder), shard(), Device::best());
    let layouts: &[bool] = if device == Device::Cpu { &[false, true] } else { &[false] };
    // Unlike `println!`, this is not captured.
    let say = |line: String| writeln!(std::io::stdout(), "{line}").expect("stdout is open");
    say(format!("\n{} ops on {device}", ops.len()));

    let (mut seen, mut passed, mut failed, mut skipped) = (0, 0, 0, 0);
    for op in ops {
        let text = fs::read_to_string(folder.join(format!("{op}.json"))).expect("the cases can be read");
        let cases: Vec<Value> = serde_json::from_str(&text).expect("the cases are a JSON array");
        let stored = load_tensors(folder.join(format!("{op}.safetensors"))).expect("the tensors can be read");
        let hook = panic::take_hook();
        panic::set_hook(Box::new(|_| {}));
        for case in &cases {
            seen += 1;
            if (seen - 1) % shards != shard {
                continue;
            }
            let outcome = layouts.iter().try_for_each(|&strided| {
                check(&op, case, &stored, device, strided)
                    .map_err(|reason| if strided { format!("on strided inputs, {reason}") } else { reason })
            });
            match outcome {
                Ok(()) => passed += 1,
                Err(reason) if may_skip(case, device, &reason) => {
                    skipped += 1;
                    say(format!("skipped {}: {reason}", case["id"].as_str().unwrap_or(&op)));
                }
                Err(reason) => {
                    failed += 1;
                    say(format!("FAILED {}: {reason}", case["id"].as_str().unwrap_or(&op)));
                }
            }
        }
        panic::set_hook(hook);
    }
    say(format!("{passed} passed, {failed} failed, {skipped} skipped"));
    assert!(seen > 0, "{} has no cases", folder.display());
    assert_eq!(failed, 0, "some cases failed");
}

/// Shaders may flush subnormal numbers and lose the sign of zero. Such a case still runs, and counts if it passes.
/// wgpu also refuses to decompose a matrix.
fn may_skip(case: &Value, device: Device, reason: &str) -> bool {
    let is_extreme = args::items(&case["tags"]).iter().any(|tag| tag == "extreme");
    matches!(device, Device::Wgpu(_)) && (is_extreme || reason.contains("wgpu has no matrix decompositions"))
}

/// The ops that the folder has cases for, or those of them that `CONFORMANCE_OPS` names.
fn ops(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let names = entries.map(|entry| entry.expect("the folder can be listed").file_name());
    let mut ops: Vec<String> =
        names.filter_map(|name| Some(name.to_str()?.strip_suffix(".json")?.to_owned())).collect();
    ops.sort();
    let Ok(wanted) = env::var("CONFORMANCE_OPS") else { return ops };
    let wanted: Vec<String> = wanted.split(',').map(str::to_owned).collect();
    for op in &wanted {
        assert!(ops.contains(op), "CONFORMANCE_OPS names `{op}`, which the corpus does not have");
    }
    wanted
}

fn shard() -> (usize, usize) {
    let Ok(text) = env::var("CONFORMANCE_SHARD") else { return (0, 1) };
    let parsed = text.split_once('/').and_then(|(shard, shards)| Some((shard.parse().ok()?, shards.parse().ok()?)));
    parsed.filter(|(shard, shards)| shard < shards).expect("CONFORMANCE_SHARD must be i/n, with i from 0 to n - 1")
}

fn check(op: &str, case: &Value, stored: &StateDict, device: Device, strided: bool) -> Result<(), String> {
    let args = caught(|| Args::new(case, stored, device, strided)).map_err(Panic::message)?;
    let call = || {
        let outputs = FAMILIES.iter().find_map(|call| call(op, &args));
        outputs.unwrap_or_else(|| Malformed::raise(format!("the op `{op}` is unknown")))
    };
    if case["error"] != true {
        return caught(|| verify(case, stored, &args, &call())).map_err(Panic::message)?;
    }
    // A bad index may show only when the result is read.
    match caught(|| call().iter().for_each(|output| drop(output.to_vec()))) {
        Err(Panic::Library(_)) => Ok(()),
        Err(Panic::Harness(message)) => Err(message),
        Ok(()) => Err("the call should have been rejected".to_owned()),
    }
}

fn verify(case: &Value, stored: &StateDict, args: &Args, outputs: &[Tensor]) -> Result<(), String> {
    let named = |key: &Value| &stored[key.as_str().expect("a key is a string")];
    let tolerance = |prefix: &str| ["rtol", "atol"].map(|name| case[format!("{prefix}{name}")].as_f64().expect(name));
    let expected = args::items(&case["outputs"]);
    if outputs.len() != expected.len() {
        return Err(format!("there are {} outputs, not {}", outputs.len(), expected.len()));
    }
    let mut checks = Vec::new();
    for (at, (output, key)) in outputs.iter().zip(expected).enumerate() {
        checks.push((format!("output {at}"), output.clone(), named(key), tolerance("")));
    }

    if let Some(grads) = case["grads"].as_object() {
        let pairs = outputs.iter().zip(args::items(&case["grad_outputs"])).filter(|(_, key)| !key.is_null());
        let terms = pairs.map(|(output, key)| (output * named(key).to(output.device())).sum());
        if let Some(total) = terms.reduce(|total, term| total + term).filter(Tensor::requires_grad) {
            total.backward();
        }
        for (name, keys) in grads {
            for (input, key) in args.tensors(name).iter().zip(args::items(keys)) {
                let gradient = input.grad().unwrap_or_else(|| Tensor::zeros_like(input));
                checks.push((format!("the gradient of {name}"), gradient, named(key), tolerance("grad_")));
            }
        }
    }

    // One plan for them all, since on CUDA each kernel costs a compilation.
    realize(&checks.iter().map(|check| &check.1).collect::<Vec<_>>());
    checks.iter().try_for_each(|(what, actual, expected, tolerance)| {
        compare(actual, expected, *tolerance).map_err(|reason| format!("{what} {reason}"))
    })
}

enum Panic {
    Library(String),
    Harness(String),
}

impl Panic {
    fn message(self) -> String {
        match self {
            Panic::Library(message) => format!("panicked: {message}"),
            Panic::Harness(message) => message,
        }
    }
}

fn caught<R>(body: impl FnOnce() -> R) -> Result<R, Panic> {
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|payload| match payload.downcast::<Malformed>() {
        Ok(malformed) => Panic::Harness(malformed.0),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
            Panic::Library(text.unwrap_or("no message").to_owned())
        }
    })
}
