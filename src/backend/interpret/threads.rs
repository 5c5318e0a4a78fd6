//! One workgroup's threads, which run each statement in turn before any goes on to the next.

use super::background::Traffic;
use super::background::{Background, pack};
use super::memory::{Location, Memories, Region, Stamp, UNDEFINED, Value};
use crate::{
    backend::cpu::scalar,
    dtype::DType,
    ir::{
        launch::{Launch, Parameter},
        loops::{Expr, Fragment, IndexOp, Loops, Memory, Space, Statement, Variable, VariableId},
        op::MapOp,
    },
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A thread that runs a block, and whether all the conditions that led it there were defined.
#[derive(Clone, Copy)]
pub(super) struct Active {
    pub thread: usize,
    pub is_defined: bool,
}

pub(super) struct Workgroup<'a> {
    pub loops: &'a Loops,
    pub launch: &'a Launch,
    /// By parameter.
    regions: &'a [Option<Region>],
    id: usize,
    pub memories: &'a mut Memories,
    arguments: Vec<Option<Region>>,
    /// By variable: each thread's elements or lanes, one thread after another.
    pub variables: Vec<Vec<Value>>,
    /// How many it has passed, of shared memory and of global.
    pub barriers: [usize; 2],
    /// The ticket and the index of each report.
    reports: Vec<(u64, u64)>,
    pub background: Background,
    /// The threads of the crew that is running, or else all.
    pub crew: Range<usize>,
    /// By array.
    pub queues: FxHashMap<usize, Traffic>,
}

fn defined(bits: u64) -> Value {
    Value { bits, is_defined: true }
}

impl<'a> Workgroup<'a> {
    pub fn new(
        loops: &'a Loops,
        launch: &'a Launch,
        regions: &'a [Option<Region>],
        id: usize,
        memories: &'a mut Memories,
    ) -> Workgroup<'a> {
        let (arguments, variables) = (vec![None; loops.arguments.len()], vec![Vec::new(); loops.variables.len()]);
        let (barriers, reports, background, queues) = Default::default();
        let crew = 0..loops.threads;
        Workgroup {
            loops,
            launch,
            regions,
            id,
            memories,
            arguments,
            variables,
            barriers,
            reports,
            background,
            crew,
            queues,
        }
    }

    pub fn run(mut self) -> Result<Vec<(u64, u64)>, String> {
        let all: Vec<Active> = (0..self.loops.threads).map(|thread| Active { thread, is_defined: true }).collect();
        self.block(&self.loops.body, &all).map(|()| self.reports)
    }

    pub fn block(&mut self, block: &[Statement], active: &[Active]) -> Result<(), String> {
        block.iter().take_while(|_| !active.is_empty()).try_for_each(|statement| self.statement(statement, active))
    }

    fn statement(&mut self, statement: &Statement, active: &[Active]) -> Result<(), String> {
        match statement {
            Statement::If { condition, then, otherwise } => {
                let [yes, no] = self.part(statement, active, |group, thread| group.number(condition, thread))?;
                self.block(then, &yes).and_then(|()| self.block(otherwise, &no))
            }
            Statement::While { condition, body } => {
                let mut active = active.to_vec();
                while !active.is_empty() {
                    [active, _] = self.part(statement, &active, |group, thread| group.number(condition, thread))?;
                    self.block(body, &active)?;
                }
                Ok(())
            }
            Statement::For { counter, start, end, step, body, .. } => {
                self.declare(*counter);
                let (mut active, mut is_first) = (active.to_vec(), true);
                while !active.is_empty() {
                    [active, _] = self.part(statement, &active, |group, thread| {
                        let more = group.number(if is_first { start } else { step }, thread)?;
                        let next = if is_first {
                            more
                        } else {
                            group.apply(IndexOp::Add, group.variables[*counter][thread], more)?
                        };
                        group.variables[*counter][thread] = next;
                        let end = group.number(end, thread)?;
                        group.apply(IndexOp::Lt, next, end)
                    })?;
                    is_first = false;
                    self.block(body, &active)?;
                }
                Ok(())
            }
            Statement::Crews(crews) => self.run_crews(crews),
            Statement::Handover(step, queue, turn) => {
                self.hand_over(*step, *queue, turn).map_err(|why| self.blame(statement, &active[0], &why))
            }
            Statement::Multiply(team, products) => self.multiply(*team, products),
            Statement::WaitForProducts { pending, .. } => {
                self.finish_products(*pending);
                Ok(())
            }
            Statement::Matrix(op) => {
                let threads: Vec<usize> = active.iter().map(|active| active.thread).collect();
                self.matrix(op, &threads).map_err(|why| self.blame(statement, &active[0], &why))
            }
            Statement::WaitForCopies { pending } => self.finish_copies(*pending),
            Statement::Barrier(_) if self.background.is_multiplying() => {
                Err("a product may still be reading shared memory at a barrier".to_owned())
            }
            Statement::Barrier(space) => {
                self.barriers[usize::from(*space == Space::Global)] += 1;
                if active.len() == self.loops.threads { Ok(()) } else { Err("some threads skip a barrier".to_owned()) }
            }
            _ => {
                if let Statement::Let(variable, _) | Statement::Declare(variable) = statement {
                    self.declare(*variable);
                }
                let mut step =
                    |active: &Active| self.step(statement, *active).map_err(|why| self.blame(statement, active, &why));
                active.iter().try_for_each(&mut step)
            }
        }
    }

    fn blame(&self, statement: &Statement, active: &Active, reason: &str) -> String {
        format!("thread {} of workgroup {}, in `{}`: {reason}", active.thread, self.id, self.loops.heading(statement))
    }

    /// The threads for which a condition holds, and the others.
    fn part(
        &mut self,
        statement: &Statement,
        active: &[Active],
        mut condition: impl FnMut(&mut Self, usize) -> Result<Value, String>,
    ) -> Result<[Vec<Active>; 2], String> {
        let mut parts = [Vec::new(), Vec::new()];
        for one in active {
            let holds = condition(self, one.thread).map_err(|reason| self.blame(statement, one, &reason))?;
            parts[usize::from(holds.bits == 0)].push(Active { is_defined: one.is_defined && holds.is_defined, ..*one });
        }
        Ok(parts)
    }

    pub fn size(&self, variable: VariableId) -> usize {
        let Variable { ty, length, fragment } = self.loops.variables[variable];
        length.unwrap_or(ty.lanes) * fragment.map_or(1, |Fragment { shape, .. }| shape.size.pow(2) / shape.subgroup)
    }

    fn declare(&mut self, variable: VariableId) {
        let length = self.loops.threads * self.size(variable);
        self.variables[variable].clear();
        self.variables[variable].resize(length, Value::default());
    }

    /// One thread's part in a statement that holds no others.
    fn step(&mut self, statement: &Statement, Active { thread, is_defined }: Active) -> Result<(), String> {
        match statement {
            Statement::Bind { argument, parameter } => {
                self.arguments[*argument] = self.regions[self.int(parameter, thread)? as usize]
            }
            Statement::Let(variable, value) => {
                for lane in 0..self.size(*variable) {
                    let at = thread * self.size(*variable) + lane;
                    self.variables[*variable][at] = self.lane(value, lane, thread)?;
                }
            }
            Statement::Set { variable, at, value } => {
                let at = self.element(*variable, at.as_ref(), thread)?;
                for lane in 0..self.loops.variables[*variable].ty.lanes {
                    let value = self.lane(value, lane, thread)?;
                    self.variables[*variable][at + lane] =
                        Value { is_defined: is_defined && value.is_defined, ..value };
                }
            }
            Statement::Store { memory, address, value, write } => {
                let (lanes, element) = (self.loops.type_of(value).lanes, self.number(address, thread)?);
                for lane in 0..lanes {
                    let value = self.lane(value, lane, thread)?;
                    if !(is_defined && element.is_defined) {
                        return Err(UNDEFINED.to_owned());
                    }
                    self.require_a_turn(*memory, element)?;
                    let (location, dtype, stamp) = self.locate(*memory, element, [lane, lanes], thread)?;
                    self.memories.store(location, dtype, stamp, *write, value)?;
                }
            }
            Statement::Copy { to, at, argument, address, is_there } => {
                self.copy(*to, *argument, [at, address, is_there], thread)?
            }
            Statement::CopyPanel { queue, turn, at, source, corner } => {
                self.copy_panel((*queue, turn, at), self.loops.sources[*source], corner, thread)?
            }
            Statement::Prefetch { argument, address } => {
                let element = self.number(address, thread)?;
                self.locate(Memory::Argument(*argument), element, [0, 1], thread)?;
            }
            Statement::Report { ticket, index } => {
                let report = (self.number(ticket, thread)?.bits, self.number(index, thread)?.bits);
                self.reports.push(report);
            }
            Statement::Declare(_) | Statement::LetNextKernelLaunch | Statement::WaitForEarlierKernels => {}
            Statement::If { .. }
            | Statement::For { .. }
            | Statement::While { .. }
            | Statement::Barrier(_)
            | Statement::WaitForCopies { .. }
            | Statement::Crews(_)
            | Statement::Handover(..)
            | Statement::Multiply(..)
            | Statement::Matrix(_)
            | Statement::WaitForProducts { .. } => {
                unreachable!("the threads take these together")
            }
        }
        Ok(())
    }

    pub fn locate(
        &mut self,
        memory: Memory,
        element: Value,
        [lane, lanes]: [usize; 2],
        thread: usize,
    ) -> Result<(Location, DType, Stamp), String> {
        let (region, owner) = match memory {
            Memory::Argument(argument) => (self.arguments[argument].ok_or("the argument is bound to no buffer")?, None),
            Memory::Shared(array, _) => (self.memories.shared_region(self.loops, array), Some(self.id)),
        };
        let dtype = self.loops.dtype_in(memory);
        let address = region.find(element.bits as i64, lanes, dtype)? + (lane * dtype.size()) as u64;
        Ok(((owner, address), dtype, self.stamp(if owner.is_some() { Space::Shared } else { Space::Global }, thread)))
    }

    pub fn stamp(&self, space: Space, thread: usize) -> Stamp {
        Stamp { workgroup: self.id, thread, barriers: self.barriers[usize::from(space == Space::Global)] }
    }

    /// Where a thread's element or lane is among a variable's values.
    fn element(&mut self, variable: VariableId, at: Option<&Expr>, thread: usize) -> Result<usize, String> {
        let (at, size) = (at.map_or(Ok(0), |at| self.int(at, thread))?, self.size(variable));
        if (0..size as i64).contains(&at) {
            Ok(thread * size + at as usize)
        } else {
            Err(format!("v{variable} has no element {at}"))
        }
    }

    pub fn int(&mut self, expr: &Expr, thread: usize) -> Result<i64, String> {
        Ok(self.number(expr, thread)?.bits as i64)
    }

    pub fn number(&mut self, expr: &Expr, thread: usize) -> Result<Value, String> {
        self.lane(expr, 0, thread)
    }

    fn lane(&mut self, expr: &Expr, lane: usize, thread: usize) -> Result<Value, String> {
        Ok(match expr {
            Expr::Int(number) => defined(*number as u64),
            Expr::Thread => defined(thread as u64),
            Expr::Workgroup => defined(self.id as u64),
            Expr::Workgroups => defined(self.launch.workgroups as u64),
            Expr::Constant(bits, _) => defined(*bits),
            Expr::Parameter(at, _) => match self.launch.parameters.get(self.int(at, thread)? as usize) {
                Some(Parameter::Number(bits)) => defined(*bits),
                _ => return Err("the parameter is no number".to_owned()),
            },
            Expr::Read(variable, at) => {
                let at = self.element(*variable, at.as_deref(), thread)?;
                self.variables[*variable][at + lane]
            }
            Expr::Lane(vector, at) => {
                let at = self.element(*vector, Some(at), thread)?;
                self.variables[*vector][at]
            }
            Expr::Index(op, operands) => {
                let (a, b) = (self.number(&operands[0], thread)?, self.number(&operands[1], thread)?);
                self.apply(*op, a, b)?
            }
            Expr::Map(op, operands, dtype) => self.map(*op, operands, *dtype, thread)?,
            Expr::Fma(operands) => {
                let dtype = self.loops.type_of(expr).dtype;
                let (product, addend) =
                    (self.map(MapOp::Mul, &operands[..2], dtype, thread)?, self.number(&operands[2], thread)?);
                let bits = scalar::map(MapOp::Add, [product.bits, addend.bits, 0], dtype, dtype);
                Value { bits, is_defined: product.is_defined && addend.is_defined }
            }
            Expr::FromBits(operand) => self.number(operand, thread)?,
            Expr::QuickExp2(operand) => self.map(MapOp::Exp2, std::slice::from_ref(operand), DType::F32, thread)?,
            Expr::Rounded(operands, dtype) => self.map(MapOp::Cast, &operands[lane..=lane], *dtype, thread)?,
            Expr::Pair(operands, dtype) => {
                let [low, high] = [0, 1].map(|at| self.map(MapOp::Cast, &operands[at..=at], *dtype, thread));
                let (low, high) = (low?, high?);
                Value { bits: pack([low.bits, high.bits], *dtype), is_defined: low.is_defined && high.is_defined }
            }
            Expr::Uniform(operand) => match (self.number(operand, thread)?, self.number(operand, self.crew.start)?) {
                (own, first) if own.bits == first.bits => own,
                _ => return Err("the value is not uniform".to_owned()),
            },
            Expr::Load { memory, address, lanes, .. } => {
                let element = self.number(address, thread)?;
                let (location, dtype, stamp) = self.locate(*memory, element, [lane, *lanes], thread)?;
                let value = self.memories.load(location, dtype, stamp);
                Value { is_defined: value.is_defined && element.is_defined, ..value }
            }
            Expr::Vector(lanes, _) => self.number(&lanes[lane], thread)?,
            Expr::RandomBlock(operands) => self.random(&**operands, lane as i64, thread)?,
            Expr::RandomWord(operands) => {
                let word = self.int(&operands[2], thread)?;
                self.random(&**operands, word, thread)?
            }
            Expr::Shuffle(variable, bit) => {
                *self.variables[*variable].get(thread ^ bit).ok_or("the shuffle leaves the workgroup")?
            }
        })
    }

    fn random(&mut self, operands: &[Expr], word: i64, thread: usize) -> Result<Value, String> {
        let (key, counter) = (self.number(&operands[0], thread)?, self.number(&operands[1], thread)?);
        let bits = scalar::random_word(key.bits, 4 * counter.bits as i64 + word);
        Ok(Value { bits, is_defined: key.is_defined && counter.is_defined })
    }

    fn apply(&self, op: IndexOp, first: Value, second: Value) -> Result<Value, String> {
        let (a, b) = (first.bits as i64, second.bits as i64);
        if matches!(op, IndexOp::Div | IndexOp::Rem | IndexOp::Shr) && (a < 0 || b < i64::from(op != IndexOp::Shr)) {
            return Err(format!("{op:?} is not defined on {a} and {b}"));
        }
        match op.apply(a, b) {
            result if self.loops.index == DType::I32 && i32::try_from(result).is_err() => {
                Err(format!("{result} overflows"))
            }
            result => Ok(Value { bits: result as u64, is_defined: first.is_defined && second.is_defined }),
        }
    }

    fn map(&mut self, op: MapOp, operands: &[Expr], dtype: DType, thread: usize) -> Result<Value, String> {
        let mut values = [defined(0); 3];
        for (value, operand) in values.iter_mut().zip(operands) {
            *value = self.number(operand, thread)?;
        }
        // An operand that cannot change the result need not be defined.
        let is_defined = match op {
            MapOp::Select => values[0].is_defined && values[if values[0].bits != 0 { 1 } else { 2 }].is_defined,
            MapOp::And if values[..2].iter().any(|value| value.is_defined && value.bits == 0) => true,
            _ => values.iter().all(|value| value.is_defined),
        };
        let source = self.loops.type_of(&operands[operands.len() - 1]).dtype;
        Ok(Value { bits: scalar::map(op, values.map(|value| value.bits), source, dtype), is_defined })
    }
}
