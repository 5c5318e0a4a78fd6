//! What becomes of finished sums: the bias is added, they are rounded to the result's dtype, and a flat kernel takes them.
//! That is the call's region, or else one that only stores them.

use super::product::Product;
use crate::{
    compiler::rivals,
    compiler::schedule::{
        arithmetic::{TRUE, and, cast, less, min, select},
        body::{Body, Span},
        call::{CallTask, Pointer},
        code::{Writer, load},
        lanes::Lanes,
        launch::Task,
    },
    dtype::DType,
    ir::{
        gpu::Gpu,
        kernel::{Definition, Domain, Effect, Instr, Kernel, Store, Uniformity},
        loops::{Caching, Expr, Memory, Statement, Type},
        op::MapOp,
    },
};

pub(super) struct Ending {
    kernel: Kernel,
    /// The kernel's arguments after the first.
    captures: Vec<Pointer>,
    bias: Option<Pointer>,
    /// Those of its sums down the columns. Only a rival has any.
    pub chunks: Option<usize>,
    /// Of the sums, and of the larger operand.
    elements: usize,
}

/// An ending within one kernel.
pub(super) struct Epilogue {
    pub lanes: Lanes,
    pub bias: Option<Memory>,
    pub ends: Option<Memory>,
    /// The result's strides by part, by batch and by row.
    strides: [Expr; 3],
    pub m: Expr,
    pub n: Expr,
}

/// Sums that are neighbours in the result: as many as the epilogue has lanes.
pub(super) struct Run {
    pub position: Expr,
    pub column: Expr,
    pub is_inside: Expr,
    pub sums: Vec<Expr>,
}

/// A kernel that stores what it is given.
fn store_only(dtype: DType) -> Kernel {
    let address = Kernel::own_address();
    let instr = Instr::Load { argument: 0, address: address.clone() };
    Kernel {
        domain: Domain::Flat,
        values: vec![Definition { instr, dtype, uniformity: Uniformity::Element, phase: 0 }],
        stores: vec![Store { argument: 1, address, value: 0, effect: Effect::Element }],
        arguments: vec![dtype; 2],
        dynamic: None,
    }
}

impl Ending {
    pub fn of(task: &CallTask<'_>, product: &Product) -> Ending {
        let (kernel, captures) = match task.region {
            Some(kernel) => (kernel.flattened(product.sizes.m), task.captures.iter().flatten().copied().collect()),
            None => (store_only(task.outputs[0].dtype()), vec![task.outputs[0].pointer]),
        };
        let elements = task.inputs.iter().map(|input| input.reach() as usize).fold(product.sizes.outputs(), usize::max);
        let bias = task.inputs.get(2).filter(|_| product.groups.is_none()).map(|bias| bias.pointer);
        Ending { kernel, captures, bias, chunks: task.region.and_then(|kernel| kernel.domain.chunks()), elements }
    }

    /// That of what the kernel is given.
    pub fn dtype(&self) -> DType {
        self.kernel.arguments[0]
    }

    /// How many neighbouring sums one element may depend on.
    pub fn reach(&self) -> usize {
        rivals::reach(&self.kernel, 0).expect("an epilogue reads only its tile")
    }

    /// The bytes of the widest element that it stores.
    pub fn widest_store(&self) -> usize {
        let stores = self.kernel.stores.iter().filter(|store| store.effect == Effect::Element);
        stores.map(|store| self.kernel.arguments[store.argument].size()).max().unwrap_or(1)
    }

    /// One that leaves the parts of the sums one after another in scratch memory, and that memory.
    pub fn in_parts(&self, product: &Product, parts: usize) -> (Ending, Pointer) {
        let (dtype, elements) = (product.wide(), parts * product.sizes.outputs());
        let (scratch, elements) = (Pointer::scratch(dtype, elements), elements.max(self.elements));
        (Ending { kernel: store_only(dtype), captures: vec![scratch], bias: None, chunks: None, elements }, scratch)
    }

    pub fn task(&self) -> Task<'_> {
        // What is given stands for itself: no memory is behind it.
        let pointers = [Pointer::scratch(self.kernel.arguments[0], 0)].into_iter().chain(self.captures.iter().copied());
        Task::of_region(&self.kernel, self.elements, pointers.map(|pointer| (pointer.argument, pointer.alignment)))
    }

    /// Starts a kernel whose sums come from these sources, and which finishes `lanes` of them at a time.
    pub fn start<'a, const N: usize>(
        &self,
        on: (&'a Task<'a>, &'a Gpu),
        product: &Product,
        sizes: [usize; 2],
        sources: [Pointer; N],
    ) -> (Body<'a>, Epilogue, [Memory; N]) {
        self.start_after(on, product, sizes, sources, |_, _| ())
    }

    /// The same, with a `prefetch` that may run beside earlier kernels.
    pub fn start_after<'a, const N: usize>(
        &self,
        (task, gpu): (&'a Task<'a>, &'a Gpu),
        product: &Product,
        [threads, lanes]: [usize; 2],
        sources: [Pointer; N],
        prefetch: impl FnOnce(&mut Body<'_>, [Memory; N]),
    ) -> (Body<'a>, Epilogue, [Memory; N]) {
        let mut body = Body::new(task, gpu, threads);
        // The first source takes the place of what is given, so the region's other arguments keep their numbers.
        body.code().loops.arguments.clear();
        let mut memories = [sources[0].bind(body.code()); N];
        self.captures.iter().for_each(|capture| _ = capture.bind(body.code()));
        (1..N).for_each(|at| memories[at] = sources[at].bind(body.code()));
        let (bias, lanes) = (self.bias.map(|bias| bias.bind(body.code())), Lanes::along_rows(task.kernel, lanes));
        let ends = product.groups.filter(|_| N > 1).map(|groups| groups.ends.bind(body.code()));
        body.push(Statement::LetNextKernelLaunch);
        prefetch(&mut body, memories);
        body.begin(&lanes);
        let ([by_batch, by_row], sizes) = (product.result_strides, product.sizes);
        let [by_part, by_batch, by_row, m, n] =
            [sizes.outputs(), by_batch, by_row, sizes.m, sizes.n].map(|size| body.size_parameter(size));
        (body, Epilogue { lanes, bias, ends, strides: [by_part, by_batch, by_row], m, n }, memories)
    }
}

/// Neighbouring elements, by one load if there are several.
pub(super) fn load_run(writer: &mut impl Writer, memory: Memory, address: Expr, lanes: usize) -> Vec<Expr> {
    if lanes == 1 {
        return vec![writer.name(load(memory, address))];
    }
    let ty = Type { dtype: writer.code().loops.dtype_in(memory), lanes };
    let vector = writer.define(ty, Expr::Load { memory, address: Box::new(address), lanes, caching: Caching::Kept });
    (0..lanes).map(|lane| Expr::Lane(vector, Box::new(lane.into()))).collect()
}

/// Likewise, or zeros unless they exist.
pub(super) fn load_run_or_zeros(
    writer: &mut impl Writer,
    memory: Memory,
    (address, exists): (Expr, Expr),
    lanes: usize,
) -> Vec<Expr> {
    if exists == TRUE {
        return load_run(writer, memory, address, lanes);
    }
    let dtype = writer.code().loops.dtype_in(memory);
    let (variable, zero) = (writer.variable(Type { dtype, lanes }, None), Expr::Constant(0, dtype));
    let (whole, value) =
        (Expr::Read(variable, None), Expr::Load { memory, address: Box::new(address), lanes, caching: Caching::Kept });
    writer.push(Statement::Declare(variable));
    writer.set(&whole, if lanes == 1 { zero } else { Expr::Vector(vec![zero; lanes], dtype) });
    writer.when(exists, |writer| writer.set(&whole, value));
    if lanes == 1 { vec![whole] } else { (0..lanes).map(|lane| Expr::Lane(variable, Box::new(lane.into()))).collect() }
}

impl Epilogue {
    pub fn position(&self, [part, batch, row, column]: [&Expr; 4]) -> Expr {
        part * &self.strides[0] + batch * &self.strides[1] + row * &self.strides[2] + column
    }

    /// The runs of the sums from this place on. Those that may pass the result's edge need the end of its rows.
    pub fn runs(&self, [part, batch, row, column]: [&Expr; 4], sums: &[Expr], row_end: Option<&Expr>) -> Vec<Run> {
        let run = |(at, sums): (usize, &[Expr])| {
            let column = column + at * self.lanes.count;
            let is_inside = row_end.map_or(TRUE, |end| and(less(row, end), less(&column, &self.n)));
            Run { position: self.position([part, batch, row, &column]), column, is_inside, sums: sums.to_vec() }
        };
        sums.chunks(self.lanes.count).enumerate().map(run).collect()
    }

    /// All the runs' loads are in flight together.
    pub fn finish(&self, body: &mut Body<'_>, runs: &[Run]) {
        let (lanes, index, dtype) = (self.lanes.count, body.index_type(), body.kernel.arguments[0]);
        let (vectors, given) = (body.declare(index, Some(runs.len())), body.declare(dtype, Some(runs.len() * lanes)));
        let element = |array, at: Expr| Expr::Read(array, Some(Box::new(at)));
        let nowhere = Expr::Int(if index == DType::I32 { i32::MAX.into() } else { i64::MAX });
        let limit = runs.iter().any(|run| run.is_inside != TRUE).then_some(nowhere);
        for (turn, Run { position, column, is_inside, sums }) in runs.iter().enumerate() {
            let (vector, column) = match &limit {
                None => (position / lanes, column.clone()),
                Some(limit) => {
                    (select(is_inside.clone(), position / lanes, limit.clone(), index), min(column, &self.n - lanes))
                }
            };
            body.set(&element(vectors, turn.into()), vector);
            let biases = self.bias.map(|bias| load_run(body, bias, column, lanes));
            for (lane, sum) in sums.iter().enumerate() {
                let value = match &biases {
                    Some(biases) => Expr::Map(MapOp::Add, vec![sum.clone(), biases[lane].clone()], dtype),
                    None if body.code().loops.type_of(sum).dtype != dtype && dtype.is_half() => {
                        cast(sum.clone(), dtype)
                    }
                    None => sum.clone(),
                };
                body.set(&element(given, (turn * lanes + lane).into()), value);
            }
        }
        body.give(body.kernel.given(), given);
        let mut phase = body.kernel.phases(true).swap_remove(0);
        phase.elements.retain(|&reg| !matches!(body.kernel.values[reg].instr, Instr::Load { argument: 0, .. }));
        let span =
            Span { lanes: &self.lanes, count: runs.len(), vector: &|turn| element(vectors, turn.clone()), limit };
        body.sweep(&phase, &span, Body::store_elements);
    }
}
