//! Kernel counts and memory, with no device.

use super::*;
use crate::ir::{kernel::Domain, plan::Allocation};

fn gpt_mini(layers: usize) -> Plan {
    gpt_plan(Gpt2Config::new().layers(layers).width(384).heads(6).vocab(128), [64, 256], DType::BF16)
}

/// The steps that move at least this many bytes.
fn steps_over(plan: &Plan, bytes: usize) -> usize {
    plan.steps.iter().filter(|step| step.bytes >= bytes).count()
}

#[test]
fn maps_and_a_softmax_are_one_kernel_with_no_temporaries() {
    let plan = chain_plan();
    assert_eq!((plan.steps.len(), plan.arena_bytes), (1, 0));
    assert_eq!(plan.steps[0].bytes, 4 * (3 * 256 * 4096 + 4096));
}

#[test]
fn a_held_map_of_inputs_is_stored_by_the_second_plan_that_uses_it() {
    let x = input(&[100_000]);
    let y = x.sin();
    for stored in [1, 2] {
        let sum = y.sum();
        assert_eq!(gpu_plan(&[&sum]).outputs.len(), stored);
        realize(&[&sum]);
    }
    assert!(y.value.computed().is_some());
}

#[test]
fn a_residual_sum_and_its_layer_norm_are_one_kernel() {
    let (x, branch, norm) = (input(&[4096, 768]), input(&[4096, 768]), LayerNorm::new(768));
    let sum = &x + &branch;
    assert_eq!(gpu_plan(&[&norm.forward(&sum).to_dtype(DType::BF16), &sum]).steps.len(), 1);
}

#[test]
fn layer_norm_backward_is_two_kernels() {
    let [x, weight, bias] = [&[4096, 768][..], &[768], &[768]].map(|shape| input(shape).with_grad());
    let upstream = input(&[4096, 768]);
    layer_norm(&x, [768], Some(&weight), Some(&bias), 1e-5).backward_with(&upstream);
    let gradients = [x, weight, bias].map(|leaf| leaf.grad().unwrap());
    assert_eq!(gpu_plan(&gradients.each_ref()).steps.len(), 2);
}

#[test]
fn cross_entropy_and_its_gradient_pass_over_the_logits_in_one_kernel() {
    let logits = input(&[512, 10_000]).with_grad();
    let loss = cross_entropy(&logits, &labels(&[512]));
    loss.backward();
    let plan = gpu_plan(&[&loss, &logits.grad().unwrap()]);
    assert_eq!(steps_over(&plan, 512 * 10_000), 1);
    assert!(plan.arena_bytes < 10_000);
}

#[test]
fn the_gradient_of_the_logits_is_written_over_them() {
    let (x, weight) = (input(&[4096, 64]), input(&[10_000, 64]).with_grad());
    let loss = cross_entropy(&linear(&x, &weight, None), &labels(&[4096]));
    loss.backward();
    assert!(gpu_plan(&[&loss, &weight.grad().unwrap()]).arena_bytes < 5 * 4096 * 10_000);
}

#[test]
fn an_mlp_step_is_its_matmuls_and_a_few_kernels() {
    let plan = mlp_plan();
    assert_eq!(plan.steps.len() - kernels(&plan), 8);
    assert!(kernels(&plan) <= 11, "{} kernels", kernels(&plan));
}

#[test]
fn a_transformer_block_adds_seven_kernels_to_its_fourteen_library_calls() {
    let [two, three] = [2, 3].map(gpt_mini);
    assert_eq!((three.steps.len() - two.steps.len(), kernels(&three) - kernels(&two)), (21, 7));
}

#[test]
fn small_steps_overlap_and_large_ones_take_turns() {
    assert_eq!([mlp_plan(), gpt_mini(2)].map(|plan| plan.is_chain()), [false, true]);
}

#[test]
fn the_loss_is_ready_before_the_backward_pass() {
    let plan = gpt_mini(2);
    let signal = plan.signal.expect("the loss is sent ahead");
    let calls = plan.steps[..signal.step].iter().filter(|step| matches!(step.work, Work::Call(_)));
    assert_eq!(calls.count(), 2 * 5 + 1);
}

#[test]
fn all_updates_are_one_launch_that_overwrites_the_old_state() {
    let plan = gpt_mini(2);
    let Work::Kernel(kernel, items) = &plan.steps.last().unwrap().work else { panic!("the last step is a call") };
    assert_eq!((kernel.domain, kernel.stores.len(), items.len()), (Domain::Flat, 3, 28));
    assert_eq!(plan.outputs.iter().filter(|output| output.donor.is_some()).count(), 3 * 28);
}

#[test]
fn a_held_input_is_not_overwritten() {
    let x = input(&[1000]);
    let y = &x + 1.0;
    assert_eq!(gpu_plan(&[&y]).outputs[0].donor, None);
    drop(x);
    assert_eq!(gpu_plan(&[&y]).outputs[0].donor, Some(0));
}

#[test]
fn an_input_that_is_read_at_another_index_is_not_overwritten() {
    let x = input(&[1000]);
    let y = &x + x.flip(0);
    drop(x);
    assert_eq!(gpu_plan(&[&y]).outputs[0].donor, None);
}

#[test]
fn assigning_to_a_slice_moves_only_the_slice() {
    let cache = input(&[256, 64]).slice_assign(7, input(&[64]));
    let plan = gpu_plan(&[&cache]);
    assert_eq!((plan.steps.len(), plan.steps[0].bytes, plan.outputs[0].donor), (1, 2 * 4 * 64, Some(0)));
}

#[test]
fn bags_of_pending_indices_are_summed_as_they_are_gathered() {
    let indices = (Tensor::rand([2048, 32]) * 768).to_dtype(DType::I64);
    let plan = gpu_plan(&[&SparseLinear::new(768, 1024).forward(&indices)]);
    assert!(plan.arena_bytes < 4 * 2048 * 1024, "{} bytes", plan.arena_bytes);
}

#[test]
fn temporaries_share_memory() {
    let (weight, x) = (input(&[1024, 1024]), input(&[4096, 1024]));
    let y = (0..10).fold(x.clone(), |x, _| x.matmul(&weight).relu());
    assert!(gpu_plan(&[&y]).arena_bytes <= 2 * 4 * 4096 * 1024);
}

#[test]
fn matmul_reads_transposes_and_slices_where_they_are() {
    let (a, b) = (input(&[64, 96]), input(&[32, 128]));
    let product = a.narrow(1, 32, 32).matmul(&b.narrow(1, 64, 32).t());
    assert_eq!(gpu_plan(&[&product]).steps.len(), 1);
}

#[test]
fn the_gradients_of_a_packed_projection_are_concatenated_without_a_copy() {
    let packed = input(&[4, 128, 3 * 256]).to_dtype(DType::BF16);
    realize(&[&packed]);
    let packed = packed.with_grad();
    let heads: Vec<Tensor> =
        packed.chunk(3, -1).iter().map(|part| part.reshape((4, 128, 4, 64)).transpose(1, 2)).collect();
    let mixed = scaled_dot_product_attention(&heads[0], &heads[1], &heads[2], AttentionOptions::new().causal(true));
    mixed.backward_with(&mixed.detach());
    let plan = gpu_plan(&[&packed.grad().unwrap()]);
    assert_eq!((plan.steps.len(), kernels(&plan)), (2, 0));
}

#[test]
fn an_odd_vocabulary_is_padded_and_moves_as_much_as_a_round_one() {
    let [odd, round] =
        [50257, 50304].map(|vocab| gpt_plan(Gpt2Config::new().layers(1).vocab(vocab), [4, 1024], DType::BF16));
    let moved = |plan: &Plan| plan.steps.iter().map(|step| step.bytes).sum::<usize>();
    assert!(moved(&odd) <= moved(&round) + moved(&round) / 50);
    for step in &odd.steps {
        let Work::Call(call) = &step.work else { continue };
        assert!(call.inputs.iter().chain(&call.outputs).all(|operand| !operand.shape.contains(&50257)));
    }
}

#[test]
fn a_vector_times_a_matrix_is_one_kernel_with_its_bias_and_activation() {
    let plan = gpu_plan(&[&linear(&input(&[1, 768]), &input(&[3072, 768]), Some(&input(&[3072]))).gelu()]);
    assert_eq!((plan.steps.len(), kernels(&plan)), (1, 1));
}

#[test]
fn plans_keep_to_a_devices_bindings_and_buffers() {
    let inputs: Vec<Tensor> = (0..24).map(|_| input(&[96, 96])).collect();
    let mixed = inputs.chunks(3).map(|x| x[0].lt(&x[1]).if_else(&x[1] * &x[2], &x[0] + &x[2]));
    let products: Vec<Tensor> = mixed.map(|x| x.matmul(&x)).collect();
    let total = inputs.iter().chain(&products).fold(input(&[96]), |total, x| total * x).softmax(-1);
    let limits = Target { kernel_tensors: 5, binding_bytes: 100 << 10, ..H200 };
    let plan = plan_for(&program_of(&[&total]), &limits);

    assert!(plan.arena_bytes > 2 * limits.binding_bytes);
    for (allocation, bytes) in plan.allocations.iter().zip(&plan.buffer_sizes) {
        if let Allocation::Arena(start) = allocation {
            assert_eq!(start / limits.binding_bytes, (start + bytes - 1) / limits.binding_bytes);
        }
    }
    for step in &plan.steps {
        assert!(!matches!(&step.work, Work::Kernel(kernel, _) if kernel.arguments.len() > limits.kernel_tensors));
    }
}

#[test]
fn temporaries_use_the_memory_of_gradients_that_are_yet_to_be_written() {
    let model = Sequential::new().add(Linear::new(2048, 2048)).add(Relu).add(Linear::new(2048, 2048)).add(Relu);
    let model = model.add(Linear::new(2048, 2048)).add(Relu).add(Linear::new(2048, 2048));
    model.parameters().iter().for_each(|parameter| parameter.set(input(parameter.tensor().shape())));
    model.forward(&input(&[2048, 2048])).square().sum().backward();
    let gradients: Vec<Tensor> = model.parameters().iter().filter_map(Param::grad).collect();
    let plan = gpu_plan(&gradients.iter().collect::<Vec<_>>());
    let borrowed = plan
        .allocations
        .iter()
        .zip(&plan.buffer_sizes)
        .filter(|(allocation, _)| matches!(allocation, Allocation::Borrowed { .. }));
    assert!(borrowed.map(|(_, bytes)| bytes).sum::<usize>() >= 16 << 20);
}

#[test]
fn an_activation_lies_across_several_smaller_gradients() {
    let model = (0..24).fold(Sequential::new(), |model, _| model.add(Linear::new(1024, 1024).bias(false)).add(Relu));
    let x = input(&[2560, 1024]);
    let plan = training_plan(&model, false, || model.forward(&x).square().sum());
    let borrowed = plan
        .allocations
        .iter()
        .zip(&plan.buffer_sizes)
        .filter(|(allocation, _)| matches!(allocation, Allocation::Borrowed { .. }));
    assert!(borrowed.filter(|(_, bytes)| **bytes == 10 << 20).count() >= 6);
}

#[test]
fn a_convolution_stem_stores_nothing_wider_or_larger_than_its_activation() {
    let stem = Sequential::new().add(Conv2d::new(8, 64, 3).padding(1)).add(BatchNorm2d::new(64)).add(Relu);
    let model = stem.add(MaxPool2d::new(3).stride(2).padding(1)).add(Conv2d::new(64, 64, 1));
    let x = input(&[32, 112, 112, 8]);
    let loss = || autocast(DType::BF16, || model.forward(&x.permute((0, 3, 1, 2))).square().sum());
    let plan = training_plan(&model, false, loss);
    assert_eq!(plan.buffer_sizes.iter().max(), Some(&(2 * 32 * 112 * 112 * 64)));
}

#[test]
fn batch_norm_of_halves_reads_them_twice() {
    let x = input(&[32, 56, 56, 64]).to_dtype(DType::BF16);
    realize(&[&x]);
    let plan = gpu_plan(&[&BatchNorm2d::new(64).forward(&x.permute((0, 3, 1, 2))).relu()]);
    assert_eq!(steps_over(&plan, x.numel()), 2);
}

#[test]
fn a_first_step_on_the_cpu_needs_memory_in_proportion_to_its_batch() {
    let bytes_per_image = |batch: usize| {
        let stage = |inputs, outputs| {
            let convolved = Sequential::new().add(Conv2d::new(inputs, outputs, 3).padding(1));
            convolved.add(BatchNorm2d::new(outputs)).add(Relu).add(MaxPool2d::new(2))
        };
        let model = Sequential::new().add(stage(1, 32)).add(stage(32, 64));
        model.forward(&Tensor::randn([batch, 1, 28, 28])).square().sum().backward();
        let gradients: Vec<Tensor> = model.parameters().iter().filter_map(Param::grad).collect();
        plan_for(&program_of(&gradients.iter().collect::<Vec<_>>()), &crate::backend::cpu::rules::TARGET).arena_bytes
            / batch
    };
    for batch in [640, 1280, 1920] {
        assert!(10 * bytes_per_image(batch) <= 11 * bytes_per_image(128), "{batch}");
    }
}

#[test]
fn large_scatters_on_the_cpu_share_a_launch() {
    let (table, mode) = (input(&[768, 1024]).with_grad(), EmbeddingBagOptions::new().mode(EmbeddingBagMode::Sum));
    let sides = [(); 2].map(|()| embedding_bag(&labels(&[20000, 32]), &table, mode.clone()));
    Tensor::cat(&sides, 1).softmax(1).square().sum().backward();
    let plan = plan_for(&program_of(&[&table.grad().unwrap()]), &crate::backend::cpu::rules::TARGET);
    let scatters = plan.steps.iter().filter_map(|step| match &step.work {
        Work::Kernel(kernel, items) if kernel.scatters() => Some(items.len()),
        _ => None,
    });
    assert_eq!(scatters.collect::<Vec<_>>(), [2]);
}

/// The plan for a GPU whose products are generated, and whose kernels bind six tensors.
fn generated_plan(program: &Program) -> Plan {
    let mut target = Target { libraries: &products::Templates, ..H200 };
    interpreted::webgpu::<8>(&mut target, &mut Choices::default());
    plan_for(program, &target)
}

/// By call: how many tensors its epilogue stores.
fn epilogues(plan: &Plan) -> Vec<usize> {
    plan.calls().map(|call| call.region.as_ref().map_or(0, |region| region.kernel.stores.len())).collect()
}

#[test]
fn an_activation_and_a_residual_are_the_epilogues_of_their_products() {
    let (x, up, down) = (input(&[512, 256]), Linear::new(256, 1024), Linear::new(1024, 256));
    up.parameters().iter().chain(&down.parameters()).for_each(|weight| weight.set(input(weight.tensor().shape())));
    let y = no_grad(|| &x + down.forward(&up.forward(&x).gelu()));
    let plan = generated_plan(&program_of(&[&y]));
    assert_eq!((epilogues(&plan), kernels(&plan), plan.arena_bytes), (vec![1, 1], 0, 512 * 1024 * 4));
    assert_eq!(epilogues(&gpu_plan(&[&y])), [0, 0]);
}

#[test]
fn an_epilogue_keeps_an_activations_input_and_another_applies_its_gradient() {
    let [x, up, down] = [[512, 256], [1024, 256], [256, 1024]].map(|shape| input(&shape).with_grad());
    let y = linear(&linear(&x, &up, None).gelu(), &down, None);
    y.backward_with(&input(&[512, 256]));
    let plan = generated_plan(&program_of(&[&y.detach(), &up.grad().unwrap(), &down.grad().unwrap()]));
    let mut stores = epilogues(&plan);
    stores.sort_unstable();
    assert_eq!((stores, kernels(&plan)), (vec![0, 0, 0, 1, 2], 0));
}

#[test]
fn a_convolutions_bias_and_activation_are_its_epilogue() {
    let y = conv2d(&input(&[8, 16, 12, 12]), &input(&[32, 16, 3, 3]), Some(&input(&[32])), ConvOptions::new()).relu();
    assert_eq!(epilogues(&generated_plan(&program_of(&[&y]))), [1]);
}

#[test]
fn maps_of_two_products_follow_the_later() {
    let (x, gate, up) = (input(&[64, 32]), input(&[32, 96]), input(&[32, 96]));
    let plan = generated_plan(&program_of(&[&(x.matmul(&gate).silu() * x.matmul(&up))]));
    assert_eq!((epilogues(&plan), kernels(&plan)), (vec![0, 1], 0));
}

#[test]
fn an_epilogue_takes_only_what_reads_in_place_and_fits_the_bindings() {
    let [a, b, c, d, e] = [(); 5].map(|()| input(&[64, 64]));
    let has_epilogue = |result: Tensor| epilogues(&generated_plan(&program_of(&[&result]))) == [1];
    assert!(has_epilogue(a.matmul(&b) + &c + &d));
    assert!(!has_epilogue(a.matmul(&b) + &c + &d + &e + &a));
    assert!(!has_epilogue(a.matmul(&b) + a.matmul(&b).t()));
    assert!(!has_epilogue(a.matmul(&b).softmax(1)));
}

#[test]
fn an_update_is_no_epilogue_and_so_stays_in_place() {
    let (model, x) = (Linear::new(64, 64), input(&[32, 64]));
    let program = training_program(&model, false, || model.forward(&x).square().sum());
    let donors = |plan: Plan| plan.outputs.iter().filter(|output| output.donor.is_some()).count();
    assert_eq!(donors(generated_plan(&program)), donors(plan_for(&program, &H200)));
}
