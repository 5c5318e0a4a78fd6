//! Compiling takes work in proportion to the program.

use super::{peaks::targets, *};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    time::Instant,
};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts the bytes that each thread asks for: a measure of work that no other load on the machine changes.
struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: each call goes to the system's allocator as it is, and counting allocates nothing.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Programs that grow with a number.
type Family = fn(usize) -> Program;

const FAMILIES: [(&str, Family); 6] = [
    ("lstm", lstm),
    ("convolutions", convolutions),
    ("parameters", parameters),
    ("concatenation", concatenation),
    ("outputs", outputs),
    ("tree", tree),
];

fn gradients(model: &impl Module, loss: Tensor) -> Program {
    loss.backward();
    let gradients: Vec<Tensor> = model.parameters().iter().filter_map(Param::grad).collect();
    program_of(&gradients.iter().collect::<Vec<_>>())
}

fn lstm(length: usize) -> Program {
    let (cell, mut state) = (LstmCell::new(16, 32), None);
    let step = |x: &Tensor| {
        let next = cell.forward_with(x, state.as_ref().map(|(h, c)| (h, c)));
        state.insert(next).0.clone()
    };
    let outputs: Vec<Tensor> = input(&[length, 8, 16]).unbind(0).iter().map(step).collect();
    gradients(&cell, Tensor::stack(&outputs, 0).square().mean())
}

fn convolutions(depth: usize) -> Program {
    let layer =
        |model: Sequential, _| model.add(Conv2d::new(2, 2, 1)).add(Tanh).add(MaxPool2d::new(3).stride(1).padding(1));
    let model = (0..depth).fold(Sequential::new(), layer);
    gradients(&model, model.forward(&input(&[2, 2, 8, 8])).sum())
}

fn parameters(count: usize) -> Program {
    let layers = (0..count).fold(Sequential::new(), |model, _| model.add(Linear::new(4, 4)));
    let x = input(&[8, 4]);
    training_program(&layers, true, || layers.forward(&x).sum())
}

/// Many parts, and many readers of the whole.
fn concatenation(parts: usize) -> Program {
    let x = input(&[4, 8]);
    let whole = Tensor::stack(&(0..parts).map(|at| (&x + at).softmax(1)).collect::<Vec<_>>(), 0);
    program_of(&[&Tensor::stack(&whole.unbind(0).iter().map(|part| part.sum_dim(1)).collect::<Vec<_>>(), 0)])
}

fn outputs(count: usize) -> Program {
    let x = input(&[8, 8]);
    let products: Vec<Tensor> = (0..count).map(|at| (&x + at).matmul(&x).tanh()).collect();
    program_of(&products.iter().collect::<Vec<_>>())
}

fn tree(leaves: usize) -> Program {
    fn grow(join: &Linear, leaves: usize, rng: &mut fastrand::Rng) -> Tensor {
        if leaves == 1 {
            return Tensor::randn([1, 64]);
        }
        let left = rng.usize(1..leaves);
        join.forward(&Tensor::cat(&[&grow(join, left, rng), &grow(join, leaves - left, rng)], 1)).tanh()
    }
    let join = Linear::new(128, 64);
    gradients(&join, grow(&join, leaves, &mut fastrand::Rng::with_seed(0)).square().mean())
}

#[test]
fn a_larger_program_allocates_no_more_for_each_node() {
    for (family, program_of) in FAMILIES {
        let programs = [40, 160].map(program_of);
        for (name, target) in targets() {
            let [small, large] = programs.each_ref().map(|program| {
                let before = ALLOCATED.get();
                plan_for(program, &target);
                ALLOCATED.get().wrapping_sub(before) / program.nodes.len()
            });
            assert!(2 * large <= 3 * small, "{family} on {name}: {small} bytes a node, and then {large}");
        }
    }
}

#[test]
#[ignore = "prints times"]
fn print_planning_times() {
    for (family, program_of) in FAMILIES {
        for size in [100, 400, 1000, 2000] {
            let program = program_of(size);
            let times = targets().into_iter().map(|(name, target)| {
                let start = Instant::now();
                plan_for(&program, &target);
                format!("{name} {:.1?}", start.elapsed() / program.nodes.len() as u32)
            });
            let times = times.collect::<Vec<_>>().join(", ");
            println!("{family} of {size}: {} nodes, and for each {times}", program.nodes.len());
        }
    }
}
