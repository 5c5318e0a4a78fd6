//! An export from start to end.

use super::{
    draft::{Draft, End},
    formulas::merge,
    options::ExportOptions,
    probes::{Probes, Varying},
    trace::Subject,
    write::write,
};
use crate::{
    Device, Forward, Module, Result, StateDict, Tensor,
    io::{blame, folder_of},
    no_grad,
    onnx::Model,
    origin::{Origin, enter},
};
use std::path::Path;

/// Writes a model with one input, named `input`, and one output, named `output`. Put it in eval mode first.
///
/// Only the example's shape, dtype and device count, unless a dimension [varies](ExportOptions::varying).
#[track_caller]
pub fn export(model: &impl Forward, example: &Tensor, path: impl AsRef<Path>, options: ExportOptions) -> Result<()> {
    let function = |inputs: &StateDict| StateDict::from([("output".to_owned(), model.call(&inputs["input"]))]);
    export_fn(function, &StateDict::from([("input".to_owned(), example.clone())]), path, options.names_from(model))
}

/// Writes what a closure does to its inputs. It is called several times, on stand-ins that cannot be read.
///
/// It is an error, and nothing is written, if it reads a value that is made from an input, uses an op that ONNX lacks, or
/// does other things at other sizes of a dimension that [varies](ExportOptions::varying).
#[track_caller]
pub fn export_fn(
    function: impl Fn(&StateDict) -> StateDict,
    examples: &StateDict,
    path: impl AsRef<Path>,
    options: ExportOptions,
) -> Result<()> {
    // Of a tied weight's names the first stays.
    let names = options.weights.iter().rev().map(|(name, weight)| (weight.value.sequence, name.clone())).collect();
    let origin = (enter("export"), Origin::current()).1;
    save(&Subject { function: &function, inputs: examples, names, origin }, path.as_ref(), &options)
}

fn save(subject: &Subject, path: &Path, options: &ExportOptions) -> Result<()> {
    let refuse = |cause: String| blame(path, format_args!("cannot export: {cause}"));
    let varying = Varying::new(options, subject.inputs).map_err(refuse)?;
    let Probes { alike, odd } = varying.probe(subject).map_err(refuse)?;
    let drafts: Vec<&Draft> = alike.iter().map(|(_, draft)| draft).collect();
    let merged =
        merge(&drafts).map_err(|cause| refuse(format!("{} cannot vary: {cause}", varying.names.join(" and "))))?;
    let labels = |end: &End, dim: usize| {
        let size = |draft: &Draft| {
            draft.inputs.iter().chain(&draft.outputs).find(|own| own.name == end.name)?.shape.get(dim).copied()
        };
        let follows = |&axis: &usize| alike.iter().all(|(sizes, draft)| size(draft) == Some(sizes[axis]));
        let name = (0..varying.names.len()).find(follows).map(|axis| varying.names[axis].to_owned());
        name.or(drafts.iter().any(|draft| size(draft) != size(drafts[0])).then(|| format!("{}_{dim}", end.name)))
    };

    // Where a trace recorded other ops, the merged graph must be seen to give the same values.
    if !odd.is_empty() {
        let folder = tempfile::tempdir_in(folder_of(path)).map_err(|error| blame(path, error))?;
        let trial = folder.path().join("trial.onnx");
        write(&merged, &labels, &trial, true)?;
        let device = subject.inputs.values().next().map_or(Device::Cpu, Tensor::device);
        let model = Model::load(&trial)?.to(device);
        for (sizes, reason) in odd {
            let inputs = varying.inputs(&sizes);
            let outputs = no_grad(|| model.run(&inputs).map(|outputs| (outputs, (subject.function)(&inputs))));
            if !outputs.is_ok_and(|(actual, expected)| agree(&actual, &expected)) {
                let names = varying.names.join(" and ");
                return Err(refuse(format!(
                    "{names} cannot vary: {reason}. `at_least` or `at_most` can leave a size out"
                )));
            }
        }
    }
    write(&merged, &labels, path, options.external_data)
}

/// Up to rounding.
fn agree(actual: &StateDict, expected: &StateDict) -> bool {
    let is_close = |(a, e): (&Tensor, &Tensor)| {
        let (Ok(own), Ok(theirs)) = (a.try_to_data::<f64>(), e.try_to_data::<f64>()) else { return false };
        let share = if e.dtype().is_half() { 3e-2 } else { 1e-4 * f64::from(e.dtype().is_float()) };
        let bound = share * theirs.iter().filter(|x| x.is_finite()).fold(0f64, |most, x| most.max(x.abs()));
        let is_close = |(a, e): (&f64, &f64)| a == e || (a.is_nan() && e.is_nan()) || (a - e).abs() <= bound;
        a.shape() == e.shape() && own.iter().zip(&theirs).all(is_close)
    };
    actual.keys().eq(expected.keys()) && actual.values().zip(expected.values()).all(is_close)
}
