//! Each IR's `verify` turns down what was broken on purpose. Every other test shows that it accepts what is right.

use super::*;
use crate::{
    compiler::tensor_ir,
    ir::{
        index::{Index, Var},
        kernel::{Effect, Instr, Kernel, Uniformity},
        op::MapOp,
        plan::{Allocation, Item, Slice},
        tensor::{Graph, Node, Op, View},
    },
};

/// A part of the message, and a change that must earn it.
type Break<T> = (&'static str, fn(&mut T));

#[track_caller]
fn assert_rejected<T: std::fmt::Display>(
    build: impl Fn() -> T,
    verify: impl Fn(&T) -> Result<(), String>,
    breaks: &[Break<T>],
) {
    assert_eq!(verify(&build()), Ok(()));
    for (expected, change) in breaks {
        let mut ir = build();
        change(&mut ir);
        let verdict = verify(&ir);
        assert!(verdict.as_ref().is_err_and(|fault| fault.contains(expected)), "{expected}: {verdict:?}\n{ir}");
    }
}

#[test]
fn broken_tensor_ir_is_rejected() {
    fn node(graph: &mut Graph, is_it: fn(Op) -> bool) -> &mut Node {
        graph.nodes.iter_mut().find(|node| is_it(node.op)).unwrap()
    }
    fn sine(graph: &mut Graph) -> &mut Node {
        node(graph, |op| op == Op::Map(MapOp::Sin))
    }
    fn transposed(graph: &mut Graph) -> &mut Node {
        node(graph, |op| matches!(op, Op::View(View::Permute(_))))
    }
    let (x, weight) = (input(&[8, 16]), input(&[32, 16]));
    let program = program_of(&[&x.matmul(&weight.t()).sin()]);
    let breaks: [Break<Graph>; 9] = [
        ("does not follow its inputs", |graph| sine(graph).inputs[0] = 99),
        ("shape does not follow", |graph| sine(graph).shape[0] = 7),
        ("shape does not follow", |graph| transposed(graph).shape.swap(0, 1)),
        ("sin cannot make f64", |graph| sine(graph).dtype = DType::F64),
        ("add cannot make", |graph| sine(graph).op = Op::Map(MapOp::Add)),
        ("reaches elements 1 to 512 of 512", |graph| transposed(graph).strided.as_mut().unwrap().1 = 1),
        ("not a strided view", |graph| transposed(graph).strided = None),
        ("has no results", |graph| graph.results.clear()),
        ("no memory of its own", |graph| graph.outputs[0].node = 0),
    ];
    assert_rejected(|| tensor_ir(&program, &H200), Graph::verify, &breaks);
}

fn kernel(work: &mut Work) -> (&mut Kernel, &mut Item) {
    let Work::Kernel(kernel, items) = work else { panic!("it is a call") };
    (std::sync::Arc::make_mut(kernel), &mut items[0])
}

#[test]
fn broken_kernel_ir_is_rejected() {
    fn at(per_row: i64, per_column: i64) -> Index {
        Index::var(Var::Row, 4) * per_row + Index::var(Var::Column, 64) * per_column
    }
    fn load(work: &mut Work, address: Index) {
        kernel(work).0.values[0].instr = Instr::Load { argument: 0, address };
    }
    let x = input(&[4, 64]);
    let program = program_of(&[&x.softmax(-1)]);
    let breaks: [Break<Work>; 14] = [
        ("does not follow its operands", |work| kernel(work).0.values.swap(0, 1)),
        ("do not agree", |work| kernel(work).0.values[1].dtype = DType::I32),
        ("does not hold f32", |work| kernel(work).0.arguments[1] = DType::I32),
        ("uniformity and phase", |work| kernel(work).0.values[0].uniformity = Uniformity::Row),
        ("uniformity and phase", |work| kernel(work).0.values[2].phase = 0),
        ("both read and written", |work| kernel(work).0.stores[0].argument = 0),
        ("reaches 1 to 256 of 0..256", |work| load(work, at(64, 1) + 1)),
        ("reaches -1 to 254 of 0..256", |work| load(work, at(64, 1) + -1)),
        ("reaches 0 to 319 of 0..256", |work| kernel(work).1.extent = 5),
        ("reaches 0 to 255 of -1..255", |work| kernel(work).1.arguments[1].offset = 4),
        ("several writers", |work| kernel(work).0.stores[0].address = at(63, 1)),
        ("several writers", |work| kernel(work).0.stores[0].address = at(0, 1)),
        ("several writers", |work| kernel(work).0.stores[0].address = at(64, 1).div(2)),
        ("varies along the row", |work| kernel(work).0.stores[0].effect = Effect::Row),
    ];
    let build = || plan_for(&program, &H200).steps.remove(0).work;
    assert_rejected(build, |work| work.verify(&[1024; 2]), &breaks);

    let mut guarded = build();
    load(&mut guarded, (at(64, 1) + 1).guard(256));
    assert_eq!(guarded.verify(&[1024; 2]), Ok(()));
}

/// The buffer that a step writes.
fn result(plan: &Plan, step: usize) -> usize {
    plan.steps[step].work.accesses().iter().find(|access| access.1).unwrap().0.buffer
}

fn put(plan: &mut Plan, step: usize, allocation: Allocation) {
    let buffer = result(plan, step);
    plan.allocations[buffer] = allocation;
}

fn put_over(plan: &mut Plan, step: usize, other: usize) {
    put(plan, step, plan.allocations[result(plan, other)]);
}

#[test]
fn a_plan_with_overlapping_buffers_or_a_missing_wait_is_rejected() {
    // Steps 0 and 1 are independent, 2 reads both, and 3 reads 2 and 0.
    let [x, y, z] = [(); 3].map(|()| input(&[16, 16]));
    let output = {
        let first = x.matmul(&y);
        first.matmul(&x.matmul(&z)).matmul(&first)
    };
    let program = program_of(&[&output]);
    let breaks: [Break<Plan>; 12] = [
        ("step 2: it does not wait for step", |plan| plan.steps[2].after.truncate(1)),
        ("not before it", |plan| plan.steps[1].after.push(2)),
        ("step 1: it does not wait for step 0", |plan| put_over(plan, 1, 0)),
        ("while both are live", |plan| {
            plan.steps[1].after.push(0);
            put(plan, 1, Allocation::Arena(512));
        }),
        ("which it reads elsewhere", |plan| put_over(plan, 2, 1)),
        ("which it reads elsewhere", |plan| put(plan, 2, Allocation::Borrowed { output: 0, offset: 0 })),
        ("does not fit in arena", |plan| plan.arena_bytes -= 256),
        ("does not fit in borrowed", |plan| put(plan, 1, Allocation::Borrowed { output: 0, offset: 256 })),
        ("not the plan's", |plan| put(plan, 2, Allocation::Input(0))),
        ("nothing has written", |plan| {
            plan.steps.swap(0, 3);
            plan.steps[0].after.clear();
        }),
        ("not the last to be written", |plan| drop(plan.steps.pop())),
        ("reaches elements 0 to 255 of 128", |plan| plan.buffer_sizes[0] = 512),
    ];
    let verify = |plan: &Plan| plan.verify(&[false; 3]);
    assert_rejected(|| plan_for(&program, &H200), verify, &breaks);

    let mut borrowing = plan_for(&program, &H200);
    put(&mut borrowing, 1, Allocation::Borrowed { output: 0, offset: 0 });
    assert_eq!(verify(&borrowing), Ok(()));
}

#[test]
fn a_write_in_place_is_rejected_if_another_thread_reads_the_element() {
    let (x, y) = (input(&[16, 16]), input(&[16, 16]));
    let output = x.matmul(&y).sin();
    let program = program_of(&[&output]);
    let breaks: [Break<Plan>; 2] = [
        ("which it reads elsewhere", |plan| {
            let address = Index::var(Var::Column, 256) * -1 + 255;
            kernel(&mut plan.steps[1].work).0.values[0].instr = Instr::Load { argument: 0, address };
        }),
        ("which it reads elsewhere", |plan| {
            let Work::Kernel(_, items) = &mut plan.steps[1].work else { panic!("it is a call") };
            let spare = Slice { buffer: plan.allocations.len(), offset: 0 };
            items.push(Item { extent: 256, arguments: vec![items[0].arguments[0], spare] });
            plan.allocations.push(Allocation::Arena(0));
            plan.buffer_sizes.push(1024);
            plan.arena_bytes = 1024;
        }),
    ];
    assert_rejected(|| plan_for(&program, &H200), |plan| plan.verify(&[false; 2]), &breaks);
}
