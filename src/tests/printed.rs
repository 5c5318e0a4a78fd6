//! Writes out the plans and kernels of some models, so that two commits can be compared with `diff -r`.

use super::*;
use crate::ir::launch::Rival;
use crate::models::{Llama, LlamaConfig, ResNet, ResNetConfig};
use std::{fmt::Write, fs, path::Path};

fn cnn_plan() -> Plan {
    let stage = |inputs, outputs| {
        let convolved = Sequential::new().add(Conv2d::new(inputs, outputs, 3).padding(1));
        convolved.add(BatchNorm2d::new(outputs)).add(Relu).add(MaxPool2d::new(2))
    };
    let features = Sequential::new().add(stage(1, 32)).add(stage(32, 64)).add(Flatten::new());
    let (model, x, y) = (features.add(Linear::new(64 * 7 * 7, 10)), input(&[128, 1, 28, 28]), labels(&[128]));
    training_plan(&model, false, || cross_entropy(&model.forward(&x), &y))
}

fn resnet_plan() -> Plan {
    let (model, x, y) = (ResNet::new(ResNetConfig::new(18)), input(&[128, 224, 224, 3]), labels(&[128]));
    let loss = || cross_entropy(&model.forward(&x.permute((0, 3, 1, 2))), &y);
    training_plan(&model, false, || autocast(DType::BF16, loss))
}

fn llama_plan() -> Plan {
    let model = Llama::new(LlamaConfig::new().layers(2).width(768).heads(12).hidden(2048).vocab(1024).tied(true));
    let (x, y) = (labels(&[16, 1024]), labels(&[16 * 1024]));
    training_plan(&model, true, || autocast(DType::BF16, || cross_entropy(&model.forward(&x).flatten(0, 1), &y)))
}

fn vocabulary_plan() -> Plan {
    let (model, x, y) = (Linear::new(64, 50257).bias(false), input(&[16384, 64]), labels(&[16384]));
    training_plan(&model, false, || autocast(DType::BF16, || cross_entropy(&model.forward(&x), &y)))
}

fn nnue_plan() -> Plan {
    let model = Sequential::new().add(SparseLinear::new(768, 1024));
    let (head, sides, y) = (Linear::new(2048, 1), [(); 2].map(|()| labels(&[16384, 32])), input(&[16384, 1]));
    training_plan(&model, false, || {
        let hidden = Tensor::cat(&sides.each_ref().map(|side| model.forward(side)), 1).screlu();
        mse_loss(&head.forward(&hidden).sigmoid(), &y)
    })
}

#[test]
#[ignore = "writes to the folder PRINT_TO"]
fn print_plans_and_kernels() {
    let folder = std::env::var("PRINT_TO").expect("PRINT_TO names a folder");
    let gpt = Gpt2Config::new().layers(2).width(384).heads(6).vocab(128);
    let plans = [
        ("mlp", mlp_plan()),
        ("cnn", cnn_plan()),
        ("chain", chain_plan()),
        ("gpt", gpt_plan(gpt, [64, 256], DType::BF16)),
        ("resnet", resnet_plan()),
        ("llama", llama_plan()),
        ("vocabulary", vocabulary_plan()),
        ("nnue", nnue_plan()),
        ("decoding", decoding::plan(2, 1, None)),
        ("quantised", decoding::plan(2, 1, Some(4))),
    ];
    for (name, plan) in plans {
        let folder = Path::new(&folder).join(name);
        fs::create_dir_all(&folder).unwrap();
        let mut text = format!("arena {}\n", plan.arena_bytes);
        let Launches { kernels, steps, rivals } = launches(&plan, &H200);
        for (id, (step, launches)) in plan.steps.iter().zip(steps).enumerate() {
            write!(text, "{id}: {} bytes after {:?}", step.bytes, step.after).unwrap();
            for launch in launches {
                let loops = &kernels[launch.kernel];
                write!(text, " {}x{}", launch.workgroups, loops.threads).unwrap();
                fs::write(folder.join(format!("{id:03}.cu")), crate::backend::cuda::print::print(loops)).unwrap();
                fs::write(folder.join(format!("{id:03}.loops")), loops.to_string()).unwrap();
            }
            text.push('\n');
        }
        for Rival { steps, launch } in rivals {
            let text = crate::backend::cuda::print::print(&kernels[launch.kernel]);
            fs::write(folder.join(format!("{:03}-rival-of-{}.cu", steps.start, steps.len())), text).unwrap();
        }
        fs::write(folder.join("plan.txt"), text).unwrap();
        fs::write(folder.join("plan.ir"), plan.to_string()).unwrap();
    }
}
