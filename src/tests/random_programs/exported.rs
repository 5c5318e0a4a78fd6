//! The forward passes of the same programs, as ONNX files whose inputs are the parameters.

use super::{
    difference,
    generate::Generator,
    program::{Program, Run},
    seeds,
};
use crate::{
    onnx::{ExportOptions, Model, export_fn},
    prelude::*,
};
use std::{fs, path::PathBuf};

/// The result of each line. An export records no gradients, which a line that takes one needs.
fn results(program: &Program, inputs: &StateDict, with_gradients: ThreadModes) -> StateDict {
    let mut run = Run::new(program, Device::Cpu);
    // onnxruntime has no `Erf` in `f64`.
    run.wide = DType::F32;
    run.parameters = inputs.values().cloned().map(Param::new).collect();
    let results = program.lines.iter().filter_map(|line| {
        let modes = if line.text.contains("with_grad") { with_gradients } else { ThreadModes::current() };
        let result = modes.run(|| run.execute(line).map(|result| result.detach()))?;
        // NumPy has no `bf16`.
        let result = if result.dtype() == DType::BF16 { result.to_dtype(DType::F32) } else { result };
        Some((format!("v{}", line.result.as_ref()?.id), result))
    });
    results.collect()
}

fn fault(program: &Program, folder: PathBuf) -> Result<Option<String>> {
    let (mut run, path) = (Run::new(program, Device::Cpu), folder.join("model.onnx"));
    let mut draw = || (0..).zip(&program.parameters).map(|(at, shape)| (format!("p{at}"), run.noise(shape))).collect();
    let (example, inputs): (StateDict, StateDict) = (draw(), draw());
    let modes = ThreadModes::current();
    fs::create_dir_all(&folder).unwrap();
    export_fn(|inputs| results(program, inputs, modes), &example, &path, ExportOptions::new())?;
    let (actual, expected) = (Model::load(&path)?.run(&inputs)?, results(program, &inputs, modes));
    save_tensors(&inputs, folder.join("0.in.safetensors"))?;
    save_tensors(&expected, folder.join("0.out.safetensors"))?;
    Ok(expected.iter().find_map(|(name, expected)| {
        let [own, theirs] = [&actual[name], expected].map(|x| format!("{}{:?}", x.dtype(), x.shape()));
        let values = difference(&[actual[name].to_vec()], &[expected.to_vec()]);
        (own != theirs).then(|| format!("it is {own}, not {theirs}")).or(values).map(|fault| format!("{name}: {fault}"))
    }))
}

/// With `ONNX_EXPORTS` the files stay in that folder.
#[test]
fn random_programs_survive_onnx_on_the_cpu() {
    let scratch = tempfile::tempdir().unwrap();
    let root = std::env::var_os("ONNX_EXPORTS").map_or(scratch.path().to_owned(), PathBuf::from);
    let report = |seed: u64| {
        let program = Generator::forward(seed).program;
        let fault =
            fault(&program, root.join(format!("random-{seed}"))).unwrap_or_else(|error| Some(error.to_string()));
        Some(format!("seed {seed}: {}\n\n{program}", fault?))
    };
    let reports: Vec<String> = seeds(0..40).filter_map(report).take(super::MOST_REPORTS).collect();
    assert!(reports.is_empty(), "{}", reports.join("\n\n"));
}
