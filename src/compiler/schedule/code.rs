//! Writes loop IR a statement at a time. It knows nothing of kernel IR, so every schedule can use it.

use super::arithmetic::{FALSE, TRUE};
use crate::{
    dtype::DType,
    ir::{
        gpu::Matrices,
        loops::{
            Argument, Caching, Expr, Fragment, Loops, MatrixOp, Memory, Role, Shared, Statement, Type, Unroll,
            Variable, VariableId, Write,
        },
    },
};

/// A launch's parameter, for any buffers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Word {
    Number(u64),
    Argument { item: usize, argument: usize },
    Scratch(usize),
    Faults,
}

pub(super) struct Code {
    /// Its body is the block that is being written.
    pub loops: Loops,
    pub words: Vec<Word>,
}

pub(super) struct Scheduled {
    pub loops: Loops,
    pub workgroups: usize,
    pub words: Vec<Word>,
}

impl Code {
    pub fn new(threads: usize, index: DType, arguments: Vec<Argument>) -> Code {
        let (resident_threads, shared, sources, variables, body) = Default::default();
        let loops =
            Loops { threads, resident_threads, index, parameters: 0, arguments, shared, sources, variables, body };
        Code { loops, words: vec![Word::Faults] }
    }

    pub fn finish(self, workgroups: usize) -> Scheduled {
        Scheduled { loops: Loops { parameters: self.words.len(), ..self.loops }, workgroups, words: self.words }
    }
}

impl Writer for Code {
    fn code(&mut self) -> &mut Code {
        self
    }
}

/// Whatever has code that is being written. Nested blocks get the whole of it back.
pub(super) trait Writer: Sized {
    fn code(&mut self) -> &mut Code;

    fn push(&mut self, statement: Statement) {
        self.code().loops.body.push(statement);
    }

    fn block(&mut self, write: impl FnOnce(&mut Self)) -> Vec<Statement> {
        let outer = std::mem::take(&mut self.code().loops.body);
        write(self);
        std::mem::replace(&mut self.code().loops.body, outer)
    }

    /// A number that the launch is given.
    fn parameter(&mut self, bits: u64, dtype: DType) -> Expr {
        let words = &mut self.code().words;
        words.push(Word::Number(bits));
        Expr::Parameter(Box::new((words.len() - 1).into()), dtype)
    }

    fn size_parameter(&mut self, size: usize) -> Expr {
        let index = self.code().loops.index;
        self.parameter(size as u64, index)
    }

    fn shared_array(&mut self, element_bytes: usize, length: usize) -> usize {
        self.shared_vectors(element_bytes, length, 1)
    }

    /// An array that is stored to so many lanes at a time.
    fn shared_vectors(&mut self, element_bytes: usize, length: usize, lanes: usize) -> usize {
        let shared = &mut self.code().loops.shared;
        shared.push(Shared { element_bytes, length, lanes, fragments: None });
        shared.len() - 1
    }

    /// One that fragments of this dtype are loaded from, or stored to.
    fn shared_fragments(&mut self, dtype: DType, length: usize, lanes: usize) -> usize {
        let array = self.shared_vectors(dtype.size(), length, lanes);
        self.code().loops.shared[array].fragments = Some(dtype);
        array
    }

    /// A fragment that has no value yet.
    fn fragment(&mut self, role: Role, shape: Matrices) -> Expr {
        let variable = self.declare(role.dtype(), None);
        self.code().loops.variables[variable].fragment = Some(Fragment { role, shape });
        Expr::Read(variable, None)
    }

    fn matrix(&mut self, op: MatrixOp) {
        self.push(Statement::Matrix(op));
    }

    fn variable(&mut self, ty: Type, length: Option<usize>) -> VariableId {
        let variables = &mut self.code().loops.variables;
        variables.push(Variable { ty, length, fragment: None });
        variables.len() - 1
    }

    fn define(&mut self, ty: Type, value: Expr) -> VariableId {
        let variable = self.variable(ty, None);
        self.push(Statement::Let(variable, value));
        variable
    }

    /// Computes a value once, for all its uses. A variable stands for itself, and is not copied.
    fn name(&mut self, value: Expr) -> Expr {
        if matches!(value, Expr::Int(_) | Expr::Thread | Expr::Read(_, None)) {
            return value;
        }
        let ty = self.code().loops.type_of(&value);
        Expr::Read(self.define(ty, value), None)
    }

    fn declare(&mut self, dtype: DType, length: Option<usize>) -> VariableId {
        let variable = self.variable(dtype.into(), length);
        self.push(Statement::Declare(variable));
        variable
    }

    /// A variable with a first value.
    fn mutable(&mut self, dtype: DType, value: Expr) -> Expr {
        let variable = Expr::Read(self.declare(dtype, None), None);
        self.set(&variable, value);
        variable
    }

    /// `target` is what reading the variable or its element would be.
    fn set(&mut self, target: &Expr, value: Expr) {
        let Expr::Read(variable, at) = target else { unreachable!("only a variable is set") };
        self.push(Statement::Set { variable: *variable, at: at.as_deref().cloned(), value });
    }

    fn store(&mut self, memory: Memory, address: Expr, value: Expr) {
        self.push(Statement::Store { memory, address, value, write: Write::Own(Caching::Kept) });
    }

    fn when(&mut self, condition: Expr, then: impl FnOnce(&mut Self)) {
        if condition == TRUE {
            then(self);
        } else if condition != FALSE {
            self.either(condition, then, |_| ());
        }
    }

    fn either(&mut self, condition: Expr, then: impl FnOnce(&mut Self), otherwise: impl FnOnce(&mut Self)) {
        let (then, otherwise) = (self.block(then), self.block(otherwise));
        if !then.is_empty() || !otherwise.is_empty() {
            self.push(Statement::If { condition, then, otherwise });
        }
    }

    fn repeat(&mut self, [start, end, step]: [Expr; 3], unroll: Unroll, body: impl FnOnce(&mut Self, Expr)) {
        let index = self.code().loops.index;
        let counter = self.variable(index.into(), None);
        let body = self.block(|writer| body(writer, Expr::Read(counter, None)));
        if !body.is_empty() {
            self.push(Statement::For { counter, start, end, step, unroll, body });
        }
    }

    fn unrolled(&mut self, count: usize, body: impl FnOnce(&mut Self, Expr)) {
        match count {
            1 => body(self, Expr::Int(0)),
            _ => self.repeat([Expr::Int(0), count.into(), Expr::Int(1)], Unroll::Fully, body),
        }
    }
}

pub(super) fn load(memory: Memory, address: Expr) -> Expr {
    Expr::Load { memory, address: Box::new(address), lanes: 1, caching: Caching::Kept }
}
