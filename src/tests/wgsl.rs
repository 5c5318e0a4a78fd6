//! The wgpu back end's kernels and refusals, with no adapter.

use super::*;
use crate::{
    backend::wgpu::{Hardware, dispatches, module_of, rules::target},
    graph::{Op, Value},
    ir::op::Merge,
    ir::{
        gpu::Matrices,
        op::{Axes, Combiner, MapOp},
    },
};
use naga::{
    back::{hlsl, msl},
    valid::{ValidationFlags, Validator},
};
use rayon::prelude::*;
use std::collections::BTreeSet;

const BASELINE: Hardware = Hardware {
    subgroup: 1,
    float_atomics: false,
    f64: false,
    matrices: None,
    multiprocessors: 32,
    storage_bindings: 8,
    binding_bytes: 128 << 20,
    workgroup_bytes: 16 << 10,
};
pub(super) const METAL: Hardware =
    Hardware { subgroup: 4, float_atomics: true, storage_bindings: 29, workgroup_bytes: 32 << 10, ..BASELINE };
const DIRECTX: Hardware = Hardware { subgroup: 32, float_atomics: false, ..METAL };

fn modules(results: &[Tensor], hardware: Hardware) -> Result<BTreeSet<String>, String> {
    modules_of(&program_of(&Vec::from_iter(results)), hardware)
}

fn modules_of(program: &Program, hardware: Hardware) -> Result<BTreeSet<String>, String> {
    let plan = plan_for(program, &target(hardware));
    Ok(dispatches(&plan, &launches(&plan, &target(hardware)), hardware)?.iter().flatten().map(module_of).collect())
}

fn typed_input(shape: &[usize], dtype: DType) -> Value {
    let tensor = input(shape).to_dtype(dtype);
    realize(&[&tensor]);
    tensor.value
}

/// Each primitive that the dtype has.
fn primitives(dtype: DType, dtypes: &[DType]) -> Vec<Tensor> {
    use MapOp::*;
    let (mut unary, mut binary) = (Vec::new(), vec![Add, Mul, Max, Min, Eq, Ne, Lt, Le]);
    if dtype != DType::Bool {
        unary.extend([Neg, Abs]);
        binary.extend([Sub, Div, Rem, Pow]);
    }
    if dtype.is_float() {
        unary.extend([Floor, Ceil, Trunc, Round, Sqrt, Rsqrt, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p]);
        unary.extend([Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Sigmoid, Erf]);
        binary.push(Atan2);
    } else {
        unary.push(Not);
        binary.extend([And, Or, Xor].into_iter().chain([Shl, Shr].into_iter().filter(|_| dtype != DType::Bool)));
    }
    let [x, y] = [(); 2].map(|()| typed_input(&[5, 7], dtype));
    let mut results: Vec<Value> = unary.into_iter().map(|op| x.unary(op)).collect();
    results.extend(binary.into_iter().map(|op| x.binary(op, &y)).chain(dtypes.iter().map(|&other| x.cast(other))));

    let (wide, index) = (typed_input(&[515, 516], dtype), labels(&[5, 7]).value);
    let folds = [(Combiner::Sum, 0), (Combiner::Max, 1)].map(|(combiner, dim)| wide.reduce(combiner, Axes::one(dim)));
    results.extend(folds.into_iter().chain([
        wide.binary(Add, &wide),
        wide.argsort(1, true),
        x.scan(Combiner::Prod, 1),
    ]));
    let merges = [Merge::Add, Merge::Replace].into_iter().chain((x.dtype == DType::F32).then_some(Merge::Max));
    results.extend(merges.map(|merge| x.scatter(0, &index, &y, merge)).chain([x.gather(0, &index)]));
    let source = "fn compute(i: u32) -> T { return input0(i % shapes[0][1]); }";
    let source = source.replace('T', &crate::backend::wgpu::expression::type_name(dtype)).leak();
    results.push(Value::record(Op::Custom(source), [x.clone()].into_iter().collect(), x.shape.clone(), dtype));
    results.into_iter().map(Tensor::new).collect()
}

/// The loss and the gradients of a network with convolutions, and of a transformer.
fn training_steps() -> Vec<Tensor> {
    let layers = Sequential::new().add(Conv2d::new(1, 32, 3)).add(BatchNorm2d::new(32)).add(Conv2d::new(32, 64, 3));
    let gpt = Gpt2::new(Gpt2Config::new().layers(1).width(384).heads(6).vocab(128).context(256).dropout(0.1));
    let images = layers.forward(&input(&[128, 1, 28, 28])).mean();
    let loss = images + cross_entropy(&gpt.forward(&labels(&[16, 256])).flatten(0, 1), &labels(&[4096]));
    loss.backward();
    let gradients = layers.parameters().into_iter().chain(gpt.parameters()).filter_map(|parameter| parameter.grad());
    gradients.chain([loss, input(&[9, 2, 3]).matmul(&input(&[9, 3, 2]))]).collect()
}

fn translate(source: &str, hardware: Hardware) -> anyhow::Result<()> {
    use naga::valid::Capabilities as Has;
    let mut allowed = Has::empty();
    allowed.set(Has::SUBGROUP, hardware.subgroup > 1);
    allowed.set(Has::SHADER_FLOAT32_ATOMIC, hardware.float_atomics);
    allowed.set(Has::FLOAT64 | Has::SHADER_INT64 | Has::SHADER_INT64_ATOMIC_ALL_OPS, hardware.f64);
    allowed.set(Has::COOPERATIVE_MATRIX | Has::SHADER_FLOAT16, hardware.matrices.is_some());
    let module = naga::front::wgsl::parse_str(source).map_err(|error| anyhow::anyhow!(error.emit_to_string(source)))?;
    let info = Validator::new(ValidationFlags::all(), allowed).validate(&module);
    let info = info.map_err(|error| anyhow::anyhow!(error.emit_to_string(source)))?;
    // Only Vulkan has f64, and DirectX has no atomics on floats.
    if !hardware.f64 {
        let options = msl::Options { lang_version: (3, 0), ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
        written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    }
    if !hardware.f64 && !hardware.float_atomics {
        let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
        let written = hlsl::Writer::new(String::new(), &options, &Default::default()).write(&module, &info, None)?;
        written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    }
    Ok(())
}

#[test]
fn every_kind_of_kernel_translates_to_metal_and_hlsl() {
    use DType::*;
    let dtypes = [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64];
    let (portable, mut programs) = (&dtypes[..12], Vec::new());
    for results in
        portable.iter().map(|&dtype| primitives(dtype, portable)).chain([training_steps(), packed::every_kernel()])
    {
        programs.extend([BASELINE, METAL, DIRECTX].map(|hardware| (modules(&results, hardware).unwrap(), hardware)));
    }
    for program in attention::programs().into_iter().chain([decoding::program(1, 1, None)]) {
        programs.extend([METAL, DIRECTX].map(|hardware| (modules_of(&program, hardware).unwrap(), hardware)));
    }
    let vulkan = Hardware { f64: true, ..METAL };
    programs.push((modules(&primitives(F64, &dtypes), vulkan).unwrap(), vulkan));
    let nvidia = Hardware { subgroup: 32, matrices: Some(Matrices { size: 16, subgroup: 32 }), ..vulkan };
    let halves = autocast(F16, training_steps);
    programs.extend([BASELINE, nvidia].map(|hardware| (modules(&halves, hardware).unwrap(), hardware)));
    let failures = programs.par_iter().flat_map_iter(|(sources, hardware)| {
        sources.iter().filter_map(|source| Some(translate(source, *hardware).err()?.to_string()))
    });
    let failures: BTreeSet<String> = failures.collect();
    assert!(failures.is_empty(), "{}", Vec::from_iter(failures).join("\n"));
}

#[test]
fn one_source_serves_every_batch_size() {
    let softmax = |rows| modules(&[(input(&[rows, 768]) * 2.0).softmax(-1)], BASELINE).unwrap();
    assert_eq!(softmax(1000), softmax(4097));
}

#[test]
fn what_an_adapter_cannot_do_is_refused_at_the_users_line() {
    let refusal = |result: Tensor| modules(&[result], BASELINE).unwrap_err();
    let (message, line) = (refusal(input(&[3]).to_dtype(DType::F64).exp()), line!());
    assert!(message.contains(&format!("wgsl.rs:{line}")) && message.contains("has no f64"), "{message}");
    let message = refusal(input(&[1 << 13, 1]) + input(&[1 << 13]));
    assert!(message.contains("268435456 bytes is larger than the 134217728 bytes"), "{message}");
    let sums = (input(&[1 << 16, 1]) * input(&[1 << 16])).sum_dim(1);
    let message = refusal(sums);
    assert!(message.contains("counts elements in 32 bits"), "{message}");
}
