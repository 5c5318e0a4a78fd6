//! Spells loop IR in WGSL, and gives each launch its parameters and bindings.

use super::{
    adapter::Hardware,
    dispatch::{Binding, Dispatch, entry_point},
    expression::{self, from_bits, to_bits},
    memory::{self, Access},
    shared,
};
use crate::{
    dtype::DType,
    ir::{
        launch::{Launch, Parameter},
        loops::{Expr, IndexOp, Loops, MatrixOp, Memory, Space, Statement, Variable, Write, register},
        plan::Allocation,
    },
};
use std::sync::Arc;

const NATIVE_HALVES: &str = include_str!("../../../kernels-wgsl/halves.wgsl");

/// A kernel's text, and what it binds.
pub(super) struct Printed {
    source: Arc<str>,
    /// The parameter of each argument that is a tensor, in the order of their bindings.
    tensors: Vec<usize>,
    reports: bool,
}

struct Printer<'a> {
    loops: &'a Loops,
    float_atomics: bool,
    /// By argument: its parameter, and how it is used.
    arguments: Vec<(usize, Access)>,
    reports: bool,
    text: String,
    depth: usize,
}

pub(super) fn print(loops: &Loops, Hardware { float_atomics, matrices, .. }: Hardware) -> Printed {
    let arguments = vec![(0, Access::Load); loops.arguments.len()];
    let mut printer = Printer { loops, float_atomics, arguments, reports: false, text: String::new(), depth: 0 };
    printer.block(&loops.body);
    let Printer { arguments, reports, text, .. } = printer;

    let mut source = format!(
        "struct Parameters {{ zero: u32, groups: i32, words: array<vec4u, {}> }}\n\
         @group(0) @binding(0) var<uniform> parameters: Parameters;\n",
        loops.parameters.div_ceil(2)
    );
    let mut tensors = Vec::new();
    for (n, (argument, (parameter, access))) in loops.arguments.iter().zip(arguments).enumerate() {
        if !argument.is_scalar {
            tensors.push(parameter);
            source +=
                &memory::declare(n, tensors.len(), &format!("i32({}.x)", word(parameter)), argument.dtype, access);
        }
    }
    let scalars = loops.arguments.iter().any(|argument| argument.is_scalar).then_some("scalars: array<vec2u>");
    for (variable, binding) in
        scalars.into_iter().chain(reports.then_some("faults: array<vec4u>")).zip(tensors.len() + 1..)
    {
        source += &format!("@group(0) @binding({binding}) var<storage, read_write> {variable};\n");
    }
    for (id, array) in loops.shared.iter().enumerate() {
        source += &shared::declare(id, *array);
    }
    if matrices.is_some() && text.contains("f16_") {
        source += NATIVE_HALVES;
    }
    source += &format!("{}  if group >= parameters.groups {{ return; }}\n{text}}}\n", entry_point(loops.threads));
    Printed { source: source.into(), tensors, reports }
}

impl Printed {
    /// A buffer's parameter is where it starts in its binding, in elements.
    pub fn dispatch(&self, loops: &Loops, launch: &Launch, allocations: &[Allocation]) -> Dispatch {
        let mut words = vec![0u64; launch.parameters.len().next_multiple_of(2)];
        let mut last_scalar = None;
        for (word, parameter) in words.iter_mut().zip(&launch.parameters) {
            match *parameter {
                Parameter::Number(number) => *word = number,
                Parameter::Buffer(slice) => {
                    if let Allocation::Scalar(scalar) = allocations[slice.buffer] {
                        (*word, last_scalar) = (scalar as u64, last_scalar.max(Some((scalar, slice.buffer))));
                    }
                }
                Parameter::Scratch(_) | Parameter::Faults => {}
            }
        }
        let mut bindings = Vec::new();
        for (&at, argument) in self.tensors.iter().zip(loops.arguments.iter().filter(|argument| !argument.is_scalar)) {
            bindings.push(match launch.parameters[at] {
                Parameter::Buffer(slice) => {
                    words[at] = (slice.offset / argument.dtype.size()) as u64;
                    Binding::Buffer(slice.buffer)
                }
                Parameter::Scratch(bytes) => Binding::Scratch(bytes),
                Parameter::Number(_) | Parameter::Faults => unreachable!("an argument is bound to a buffer"),
            });
        }
        bindings.extend(last_scalar.map(|(_, buffer)| Binding::ScalarsUpTo(buffer)));
        bindings.extend(self.reports.then_some(Binding::Faults));
        let parameters = [&[0, launch.workgroups as u32, 0, 0], bytemuck::cast_slice(&words)].concat();
        Dispatch { source: self.source.clone(), foreign: None, parameters, bindings, groups: launch.workgroups }
    }
}

fn word(parameter: usize) -> String {
    format!("parameters.words[{}].{}", parameter / 2, ["xy", "zw"][parameter % 2])
}

fn constant(at: &Expr) -> usize {
    let Expr::Int(at) = at else { unreachable!("without pointers, each parameter's place is constant") };
    *at as usize
}

impl Printer<'_> {
    fn line(&mut self, line: &str) {
        self.text.extend(std::iter::repeat_n("  ", self.depth).chain([line, "\n"]));
    }

    fn block(&mut self, block: &[Statement]) {
        self.depth += 1;
        for statement in block {
            if let Some(last_line) = self.statement(statement) {
                self.line(&last_line);
            }
        }
        self.depth -= 1;
    }

    /// Writes all but the statement's last line, and gives that.
    fn statement(&mut self, statement: &Statement) -> Option<String> {
        let declared = |id: usize| match self.loops.variables[id] {
            Variable { fragment: Some(fragment), .. } => format!("v{id}: {}", shared::fragment_type(fragment)),
            Variable { ty, .. } if ty.lanes == 1 => format!("v{id}: {}", expression::type_name(ty.dtype)),
            Variable { ty, .. } => format!("v{id}: {}", expression::vector_type(ty.lanes * ty.dtype.size())),
        };
        Some(match statement {
            Statement::Bind { argument, parameter } => {
                self.arguments[*argument].0 = constant(parameter);
                return None;
            }
            Statement::Let(id, value) => format!("let {} = {};", declared(*id), self.expr(value)),
            Statement::Declare(id) => format!("var {};", declared(*id)),
            Statement::Set { variable, value, .. } => format!("v{variable} = {};", self.expr(value)),
            Statement::Store { memory, address, value, write } => self.store(*memory, address, value, *write),
            Statement::Matrix(op) => self.matrix(op),
            Statement::Report { ticket, index } => {
                self.reports = true;
                format!("report_index({}, {});", self.expr(ticket), self.expr(index))
            }
            Statement::If { condition, then, otherwise } => {
                let opening = format!("if {}", self.expr(condition));
                let closing = self.braced(&opening, then);
                if otherwise.is_empty() { closing } else { self.braced("} else", otherwise) }
            }
            Statement::For { counter, start, end, step, body, .. } => {
                let [start, end, step] = [start, end, step].map(|bound| self.expr(bound));
                self.braced(&format!("for (var v{counter} = {start}; v{counter} < {end}; v{counter} += {step})"), body)
            }
            Statement::While { condition, body } => {
                let opening = format!("while {}", self.expr(condition));
                self.braced(&opening, body)
            }
            Statement::Barrier(Space::Shared) => "workgroupBarrier();".to_owned(),
            Statement::Barrier(Space::Global) => "storageBarrier();".to_owned(),
            Statement::Copy { .. }
            | Statement::WaitForCopies { .. }
            | Statement::CopyPanel { .. }
            | Statement::Crews(_)
            | Statement::Handover(..)
            | Statement::Multiply(..)
            | Statement::WaitForProducts { .. } => unreachable!("the target has no tensor cores of a known layout"),
            // One dispatch ends before the next starts, and there is no way to ask for memory early.
            Statement::LetNextKernelLaunch | Statement::WaitForEarlierKernels | Statement::Prefetch { .. } => {
                return None;
            }
        })
    }

    fn braced(&mut self, opening: &str, block: &[Statement]) -> String {
        self.line(&format!("{opening} {{"));
        self.block(block);
        "}".to_owned()
    }

    fn place(&mut self, id: usize, at: &Expr) -> shared::Place {
        let (array, address) = (self.loops.shared[id], self.expr(at));
        // A driver folds constants into an access, and joins neighbouring ones, only if no division is in the way.
        let unit = match at {
            _ if array.lanes == 1 => address.clone(),
            Expr::Index(IndexOp::Mul, operands) if matches!(operands[1], Expr::Int(factor) if factor % 4 == 0) => {
                format!("({} * {})", self.expr(&operands[0]), constant(&operands[1]) / 4)
            }
            _ => format!("(u32({address}) / 4u)"),
        };
        shared::Place { id, array, address, unit }
    }

    fn matrix(&mut self, op: &MatrixOp) -> String {
        let loops = self.loops;
        let type_of = |fragment: &Expr| match fragment {
            Expr::Read(variable, _) => loops.variables[*variable].fragment.map(shared::fragment_type),
            _ => None,
        };
        let type_of = |fragment: &Expr| type_of(fragment).expect("the operand is a fragment");
        match op {
            MatrixOp::Zero(fragment) => format!("{} = {}();", self.expr(fragment), type_of(fragment)),
            MatrixOp::Load(fragment, square) => {
                let (order, place) = self.place(square.array, &square.first).square(square);
                format!("{} = coopLoad{order}<{}>({place});", self.expr(fragment), type_of(fragment))
            }
            MatrixOp::Store(fragment, square) => {
                let (order, place) = self.place(square.array, &square.first).square(square);
                format!("coopStore{order}({}, {place});", self.expr(fragment))
            }
            MatrixOp::MultiplyAdd { sum, left, right } => {
                let [sum, left, right] = [sum, left, right].map(|fragment| self.expr(fragment));
                format!("{sum} = coopMultiplyAdd({left}, {right}, {sum});")
            }
        }
    }

    fn store(&mut self, memory: Memory, address: &Expr, value: &Expr, write: Write) -> String {
        let (dtype, lanes) = (self.loops.dtype_in(memory), self.loops.type_of(value).lanes);
        let n = match memory {
            Memory::Argument(argument) => argument,
            Memory::Shared(array, _) => return self.place(array, address).store(&self.expr(value), dtype, lanes),
        };
        let (address, value, is_vector) = (self.expr(address), self.expr(value), lanes > 1);
        self.arguments[n].1 = match write {
            Write::Own(_) if is_vector => Access::StoreFours,
            Write::Own(_) => Access::Store,
            Write::Any => Access::Scatter,
            Write::Max => Access::Max,
            Write::Add => Access::Add { float_atomics: self.float_atomics },
        };
        match is_vector {
            true => format!("store_four{n}({address}, {value});"),
            false => format!("store{n}({address}, {});", to_bits(&value, dtype)),
        }
    }

    fn load(&mut self, memory: Memory, address: &Expr, lanes: usize) -> String {
        let (dtype, at, address) = (self.loops.dtype_in(memory), address, self.expr(address));
        match memory {
            Memory::Shared(array, _) => self.place(array, at).load(dtype, lanes),
            Memory::Argument(n) if self.loops.arguments[n].is_scalar => {
                expression::from_words(&format!("scalars[{}.x]", word(self.arguments[n].0)), dtype)
            }
            Memory::Argument(n) if lanes == 1 => from_bits(&format!("load{n}({address})"), dtype),
            Memory::Argument(n) if lanes == 8 => {
                self.arguments[n].1 = Access::LoadEights;
                format!("load_eight{n}({address})")
            }
            Memory::Argument(n) => {
                if self.arguments[n].1 == Access::Load {
                    self.arguments[n].1 = Access::LoadFours;
                }
                format!("load_four{n}({address})")
            }
        }
    }

    fn each(&mut self, exprs: &[Expr]) -> Vec<String> {
        exprs.iter().map(|expr| self.expr(expr)).collect()
    }

    fn counter(&mut self, counter: &Expr) -> String {
        let text = self.expr(counter);
        if self.loops.type_of(counter).dtype == DType::I64 { text } else { format!("vec2u(u32({text}), 0u)") }
    }

    fn expr(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::Int(number) => format!("i32({number})"),
            Expr::Thread => "thread".to_owned(),
            Expr::Workgroup => "group".to_owned(),
            Expr::Workgroups => "parameters.groups".to_owned(),
            Expr::Constant(bits, dtype) => expression::constant(*bits, *dtype),
            Expr::Parameter(at, dtype) => expression::from_words(&word(constant(at)), *dtype),
            Expr::Read(variable, _) => format!("v{variable}"),
            Expr::Index(op, operands) => {
                let [a, b] = operands.each_ref().map(|operand| self.expr(operand));
                match op {
                    IndexOp::Add => format!("({a} + {b})"),
                    IndexOp::Sub => format!("({a} - {b})"),
                    IndexOp::Mul => format!("({a} * {b})"),
                    IndexOp::Div => format!("i32(u32({a}) / u32({b}))"),
                    IndexOp::Rem => format!("i32(u32({a}) % u32({b}))"),
                    IndexOp::Shr => format!("({a} >> u32({b}))"),
                    IndexOp::MulHigh => format!("i32(wide_product(u32({a}), u32({b})).y)"),
                    IndexOp::Min => format!("min({a}, {b})"),
                    IndexOp::Guard => format!("guard_index({a}, u32({b}))"),
                    IndexOp::Lt => format!("({a} < {b})"),
                    IndexOp::Eq => format!("({a} == {b})"),
                    IndexOp::Inside => format!("(u32({a}) < u32({b}))"),
                }
            }
            Expr::Map(op, operands, dtype) => {
                let source = self.loops.type_of(&operands[operands.len() - 1]).dtype;
                expression::map(*op, &self.each(operands), source, *dtype)
            }
            Expr::Fma(operands) => format!("fma({})", self.each(&**operands).join(", ")),
            Expr::FromBits(operand) => format!("bitcast<f32>({})", self.expr(operand)),
            Expr::QuickExp2(operand) => format!("exp2({})", self.expr(operand)),
            Expr::Pair(..) | Expr::Rounded(..) => unreachable!("the target has no tensor cores of a known layout"),
            Expr::Uniform(operand) => self.expr(operand),
            Expr::Load { memory, address, lanes, .. } => self.load(*memory, address, *lanes),
            Expr::Lane(vector, lane) => {
                expression::lane(&format!("v{vector}"), constant(lane), self.loops.variables[*vector].ty.dtype)
            }
            Expr::Vector(lanes, dtype) => expression::vector(&self.each(lanes), *dtype),
            Expr::RandomBlock(operands) => {
                format!("random_block({}, {})", self.expr(&operands[0]), self.counter(&operands[1]))
            }
            Expr::RandomWord(operands) => {
                let [key, counter, word] = &**operands;
                format!("random_block({}, {})[{}]", self.expr(key), self.counter(counter), self.expr(word))
            }
            Expr::Shuffle(variable, bit) => {
                let dtype: DType = register(self.loops.variables[*variable].ty.dtype);
                from_bits(&format!("subgroupShuffleXor({}, {bit}u)", to_bits(&format!("v{variable}"), dtype)), dtype)
            }
        }
    }
}
