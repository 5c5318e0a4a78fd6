//! Generated kernels, through the real compiler but with no GPU.

use super::*;
use crate::{
    backend::cuda::{nvrtc, print::print},
    compiler::localities,
    ir::op::Merge,
};
use rayon::prelude::*;
use std::collections::BTreeSet;

pub(super) fn sources(plans: impl IntoIterator<Item = Plan>) -> BTreeSet<String> {
    plans.into_iter().flat_map(|plan| launches(&plan, &H200).kernels).map(|loops| print(&loops)).collect()
}

fn compile_all(sources: &BTreeSet<String>, architecture: u32) {
    assert!(!sources.is_empty());
    let sources = Vec::from_iter((0..).zip(sources.iter().map(String::as_str)));
    // On the stack of a rayon thread NVRTC may overflow.
    rayon::ThreadPoolBuilder::new().stack_size(16 << 20).build().unwrap().install(|| {
        sources.par_chunks(4).map(nvrtc::joined).for_each(|source| {
            if let Err(failure) = nvrtc::compile(&source, architecture) {
                panic!("sm_{architecture}: {}\n{source}", failure.0);
            }
        });
    });
}

/// A sum over bags of 32 rows from a table of 768, and its gradient.
fn bags_program() -> Program {
    let table = input(&[768, 256]).with_grad();
    let sums = embedding_bag(&labels(&[16384, 32]), &table, EmbeddingBagOptions::new().mode(EmbeddingBagMode::Sum));
    sums.backward_with(&sums.detach());
    program_of(&[&sums, &table.grad().unwrap()])
}

#[test]
fn a_small_table_is_read_and_added_to_by_tiles() {
    let kernels = launches(&plan_for(&bags_program(), &H200), &H200).kernels;
    let gathers = kernels.iter().filter(|loops| loops.resident_threads == Some(512));
    let sums = kernels.iter().filter(|loops| loops.shared_bytes() == 4 * 768 * 32);
    assert_eq!((gathers.count(), sums.count()), (1, 1));
}

#[test]
fn one_source_serves_the_batches_that_fit_the_cache_and_one_those_that_do_not() {
    let softmax = |rows| gpu_plan(&[&(input(&[rows, 768]) * 2.0).softmax(-1)]);
    for sizes in [[1000, 1001, 3000], [4096, 4097, 10_000]] {
        assert_eq!(sources(sizes.map(softmax)).len(), 1);
    }
}

#[test]
fn large_kernels_start_where_the_last_one_ended_and_stream_what_is_not_needed_next() {
    let (x, weight) = (input(&[16384, 1024]), input(&[1024, 1024]));
    let product = x.matmul(&weight);
    let centred = &product - product.mean_dim(0);
    drop(product);
    let result = centred.matmul(&weight);
    drop(centred);
    let plan = gpu_plan(&[&result]);
    let large = plan.steps.iter().zip(localities(&plan, &H200.gpu.unwrap())).filter(|(step, _)| step.bytes >= 30 << 20);
    let large: Vec<_> = large.map(|(_, locality)| (locality.reversed, locality.streamed.len())).collect();
    // The sums keep the product for the map, which is the last to read it.
    assert_eq!(large, [(false, 0), (true, 0), (false, 1), (false, 0)]);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_each_kind_of_kernel_for_each_card() {
    let gpt = |layers, width, heads| Gpt2Config::new().layers(layers).width(width).heads(heads);
    let mut programs = vec![
        gpt_program(gpt(2, 128, 4).vocab(256), [12, 64], DType::F32),
        gpt_program(gpt(2, 384, 6).vocab(256).dropout(0.2), [64, 256], DType::BF16),
        gpt_program(gpt(2, 384, 6).vocab(128), [64, 256], DType::BF16),
        gpt_program(gpt(2, 768, 12).vocab(50304), [16, 1024], DType::BF16),
        products_program(),
        bags_program(),
        program_of(&Vec::from_iter(&packed::every_kernel())),
        decoding::program(1, 1, None),
        fp8::program(1030),
    ];
    programs.extend(attention::programs());
    programs.extend(interpreted::CASES.iter().map(|(_, case)| program_of(&Vec::from_iter(&case()))));

    // The three differ in their tensor cores, and the rest from one of them only in their shared memory and FP8.
    let is_tried = |architecture| std::env::var_os("EVERY_CARD").is_some() || [75, 90, 120].contains(&architecture);
    for (architecture, shared_kib) in CARDS.into_iter().filter(|card| is_tried(card.0)) {
        let libraries = match architecture {
            ..80 => &Rules { cudnn: 0, fp8: false },
            80..89 => &Rules { cudnn: 91900, fp8: false },
            _ => &Rules { cudnn: 91900, fp8: true },
        };
        let target = rules::target(architecture, 132, shared_kib << 10, 60 << 20, libraries);
        let kernels = programs.iter().flat_map(|program| launches(&plan_for(program, &target), &target).kernels);
        let kernels = kernels.inspect(|loops| assert!(loops.shared_bytes() <= shared_kib << 10, "{loops}"));
        compile_all(&kernels.map(|loops| print(&loops)).collect(), architecture);
    }
}

/// Each main loop of the template of products, and sums of vectors.
fn products_program() -> Program {
    let half = |shape: &[usize]| input(shape).to_dtype(DType::BF16).with_grad();
    let (x, experts, images) = (half(&[4096, 512]), half(&[8, 1024, 512]), half(&[32, 28, 28, 144]));
    let mut loss = grouped_matmul(&x, &experts.transpose(1, 2), &labels(&[8])).gelu().sum();
    let mut leaves = vec![x, experts, images.clone()];
    for (size, stride) in [(3, 1), (5, 1), (5, 2)] {
        let (filters, options) = (half(&[144, 1, size, size]), ConvOptions::new().padding(size / 2).stride(stride));
        loss += conv2d(&images.permute((0, 3, 1, 2)), &filters, None, options.groups(144)).square().sum();
        leaves.push(filters);
    }
    loss.backward();
    let mut results: Vec<Tensor> = leaves.iter().filter_map(Tensor::grad).collect();
    for side in [7, 56] {
        let (image, filters) = (input(&[1, 128, side, side]), input(&[128, 128, 3, 3]));
        results.push(conv2d(&image, &filters, None, ConvOptions::new().padding(1)).relu());
    }
    for k in [793, 1024] {
        let (x, weight) = (input(&[4096, k]).with_grad(), input(&[512, k]).with_grad());
        linear(&x, &weight, Some(&input(&[512]))).relu().square().sum().backward();
        results.extend([x, weight].iter().filter_map(Tensor::grad));
    }
    results.push(linear(&input(&[32, 1536]), &input(&[384, 1536]), Some(&input(&[384]))).gelu());
    results.push(input(&[1 << 17, 128]).index_add(0, &labels(&[1 << 19]), &input(&[128]).expand([1 << 19, 128])));
    program_of(&results.iter().collect::<Vec<_>>())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_each_kind_of_kernel_in_every_dtype() {
    use DType::*;
    let plans = [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64].map(|dtype| {
        let [x, y] = [(); 2].map(|()| input(&[515, 516]).to_dtype(dtype));
        realize(&[&x, &y]);
        let index = labels(&[7]);
        let mut results = vec![&x + &y, &x * &y, &x / &y, x.maximum(&y), x.lt(&y).if_else(&x, &y), x.abs(), x.exp()];
        results.extend([
            x.sum_dim(0),
            x.prod_dim(1),
            x.max_dim(0),
            x.min(),
            x.argmax_dim(1),
            x.index_select(0, &index),
        ]);
        results.extend([Bool, U8, I64, U64, F16, BF16, F64].map(|other| x.to_dtype(other)));
        results.push(Tensor::new(x.value.scatter(0, &labels(&[515, 516]).value, &y.value, Merge::Add)));
        if dtype != Bool {
            results.extend([
                &x - &y,
                -&x,
                x.pow(&y),
                x.remainder(&y),
                x.sign(),
                x.narrow(1, 0, 8).t().matmul(&y.narrow(1, 0, 8)),
            ]);
        }
        gpu_plan(&results.iter().collect::<Vec<_>>())
    });
    compile_all(&sources(plans), 75);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels_of_random_programs() {
    let plan = |seed: u64| {
        let choices = Choices { baseline: (seed % 2 == 1).then(Default::default), ..Choices::default() };
        compile(&super::random_programs::gradients_of(seed), &H200, &choices)
    };
    compile_all(&sources((0..20).map(plan)), 90);
}
