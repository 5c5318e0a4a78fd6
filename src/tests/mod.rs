//! Tests that need the crate's insides. In this build the CPU replays repeated plans, as hostile as a GPU may be.

mod attention;
mod chunks;
mod combinations;
mod crews;
mod decoding;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod dynamic;
mod fp8;
mod indices;
mod interpreted;
#[cfg(feature = "cuda")]
mod kernels;
mod kinds;
mod layers;
mod packed;
mod peaks;
mod pieces;
mod planning;
mod plans;
#[cfg(feature = "cuda")]
mod printed;
mod products;
mod random_programs;
mod refusals;
mod replay;
mod text;
mod verify;
#[cfg(feature = "wgpu")]
mod wgsl;

use crate::{
    backend::cuda_rules::{self as rules, Rules},
    compiler::{Baseline, Choices, compile, schedule},
    graph::Program,
    ir::{
        launch::Launches,
        plan::{Plan, Work},
    },
    models::{Gpt2, Gpt2Config},
    prelude::*,
    target::Target,
};

/// An H200 with cuDNN.
const H200: Target = rules::target(90, 132, 227 << 10, 60 << 20, &Rules { cudnn: 91900, fp8: true });

/// NVIDIA's architectures, and the KiB of shared memory that a block may have on each.
const CARDS: [(u32, usize); 7] = [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)];

fn plan_for(program: &Program, target: &Target) -> Plan {
    compile(program, target, &Choices::default())
}

fn launches(plan: &Plan, target: &Target) -> Launches {
    schedule(plan, &target.gpu.unwrap())
}

/// A computed tensor of this shape, which a plan takes as an input.
fn input(shape: &[usize]) -> Tensor {
    let tensor = Tensor::zeros(shape);
    realize(&[&tensor]);
    tensor
}

fn labels(shape: &[usize]) -> Tensor {
    Tensor::from_data(vec![0i64; shape.iter().product()], shape)
}

fn program_of(tensors: &[&Tensor]) -> Program {
    explain(tensors).plans.swap_remove(0).0
}

/// What a GPU would run for these. Nothing runs, so the sizes can be real ones.
fn gpu_plan(tensors: &[&Tensor]) -> Plan {
    plan_for(&program_of(tensors), &H200)
}

fn kernels(plan: &Plan) -> usize {
    plan.steps.iter().filter(|step| matches!(step.work, Work::Kernel(..))).count()
}

fn training_plan(model: &impl Module, clip: bool, loss_of: impl Fn() -> Tensor) -> Plan {
    plan_for(&training_program(model, clip, loss_of), &H200)
}

/// A training step once the optimizer has its state.
fn training_program(model: &impl Module, clip: bool, loss_of: impl Fn() -> Tensor) -> Program {
    let parameters = model.parameters();
    let mut optimizer = AdamW::new(parameters.clone(), 1e-3);
    for parameter in &parameters {
        parameter.set(input(parameter.tensor().shape()));
        parameter.set_grad(Some(Tensor::zeros_like(&parameter.tensor())));
    }
    optimizer.step();
    optimizer.zero_grad();
    let loss = loss_of();
    loss.backward();
    if clip {
        let _ = clip_grad_norm(&parameters, 1.0);
    }
    no_grad(|| optimizer.update());
    let state = optimizer.state_dict().into_values().chain(model.state_dict().into_values()).chain([loss]);
    program_of(&state.collect::<Vec<_>>().iter().collect::<Vec<_>>())
}

fn mlp_plan() -> Plan {
    let hidden = Sequential::new().add(Linear::new(784, 512)).add(Relu).add(Linear::new(512, 512)).add(Relu);
    let (model, x, y) = (hidden.add(Linear::new(512, 10)), input(&[128, 784]), labels(&[128]));
    training_plan(&model, false, || cross_entropy(&model.forward(&x), &y))
}

fn gpt_plan(config: Gpt2Config, sizes: [usize; 2], precision: DType) -> Plan {
    plan_for(&gpt_program(config, sizes, precision), &H200)
}

fn gpt_program(config: Gpt2Config, [batch, context]: [usize; 2], precision: DType) -> Program {
    let (model, x, y) = (Gpt2::new(config.context(context)), labels(&[batch, context]), labels(&[batch * context]));
    training_program(&model, true, || autocast(precision, || cross_entropy(&model.forward(&x).flatten(0, 1), &y)))
}

fn chain_plan() -> Plan {
    let (x, y, scale) = (input(&[256, 4096]), input(&[256, 4096]), input(&[4096]));
    gpu_plan(&[&((&x * &scale + &y).tanh() * x.sigmoid() + 0.5 * &y * &y).softmax(-1)])
}
