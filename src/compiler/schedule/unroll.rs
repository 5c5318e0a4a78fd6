//! Writes out the loops that must be unrolled, for a GPU whose compiler cannot be told to. Each element of an array
//! becomes a variable, so it stays in a register.

use super::arithmetic::apply;
use crate::ir::loops::{Expr, Loops, Statement, Unroll, Variable, VariableId};

/// What one of the old variables has become.
#[derive(Clone, Copy)]
enum Replaced {
    /// The first of its elements.
    By(VariableId),
    Counter(i64),
}

struct Unroller {
    old: Vec<Variable>,
    replaced: Vec<Replaced>,
    new: Vec<Variable>,
}

pub(super) fn unroll(loops: Loops) -> Loops {
    let replaced = vec![Replaced::Counter(0); loops.variables.len()];
    let mut unroller = Unroller { old: loops.variables, replaced, new: Vec::new() };
    let mut body = Vec::new();
    unroller.block(loops.body, &mut body);
    let mut uses = Uses { variables: vec![Use::default(); unroller.new.len()], ..Uses::default() };
    uses.count(&mut body);
    uses.promote(&mut body);
    Loops { variables: unroller.new, body, ..loops }
}

impl Unroller {
    fn block(&mut self, block: Vec<Statement>, into: &mut Vec<Statement>) {
        for mut statement in block {
            statement.parts_mut().0.into_iter().for_each(|expr| self.expr(expr));
            match &mut statement {
                Statement::For { counter, start, end, step, unroll: Unroll::Fully, body } => {
                    for turn in (constant(start)..constant(end)).step_by(constant(step) as usize) {
                        self.replaced[*counter] = Replaced::Counter(turn);
                        self.block(body.clone(), into);
                    }
                    continue;
                }
                Statement::Declare(variable) => {
                    into.extend((self.renew(*variable)..self.new.len()).map(Statement::Declare));
                    continue;
                }
                Statement::Let(variable, _) | Statement::For { counter: variable, .. } => {
                    *variable = self.renew(*variable)
                }
                Statement::Set { variable, at, .. } => *variable = self.element(*variable, at.take().as_ref()),
                _ => {}
            }
            for inner in statement.parts_mut().1 {
                self.block(std::mem::take(inner), inner);
            }
            into.push(statement);
        }
    }

    fn renew(&mut self, variable: VariableId) -> VariableId {
        let (old, first) = (self.old[variable], self.new.len());
        self.new.resize(first + old.length.unwrap_or(1), Variable { length: None, ..old });
        self.replaced[variable] = Replaced::By(first);
        first
    }

    fn element(&self, variable: VariableId, at: Option<&Expr>) -> VariableId {
        let Replaced::By(first) = self.replaced[variable] else { unreachable!("the variable was declared") };
        first + at.map_or(0, constant) as usize
    }

    fn expr(&self, expr: &mut Expr) {
        expr.operands_mut().iter_mut().for_each(|operand| self.expr(operand));
        match expr {
            Expr::Index(op, operands) => {
                let [a, b] = std::mem::replace(&mut **operands, [Expr::Thread, Expr::Thread]);
                *expr = apply(*op, a, b);
            }
            Expr::Read(variable, at) => {
                *expr = match self.replaced[*variable] {
                    Replaced::Counter(turn) => Expr::Int(turn),
                    Replaced::By(_) => Expr::Read(self.element(*variable, at.as_deref()), None),
                }
            }
            _ => expr.variable_mut().into_iter().for_each(|variable| *variable = self.element(*variable, None)),
        }
    }
}

fn constant(expr: &Expr) -> i64 {
    let Expr::Int(number) = expr else { unreachable!("`{expr}` is constant once loops are unrolled") };
    *number
}

/// Finds the variables that are set once and read only in that block. Drivers compile constants much faster.
#[derive(Default)]
struct Uses {
    variables: Vec<Use>,
    /// By block: whether the walk is inside it.
    is_open: Vec<bool>,
}

#[derive(Clone, Copy, Default)]
struct Use {
    set_in: Option<usize>,
    is_mutable: bool,
}

impl Uses {
    fn count(&mut self, block: &mut [Statement]) {
        let id = self.is_open.len();
        self.is_open.push(true);
        for statement in block {
            let (exprs, blocks) = statement.parts_mut();
            exprs.into_iter().for_each(|expr| self.read(expr));
            blocks.into_iter().for_each(|inner| self.count(inner));
            if let Statement::Set { variable, .. } = statement {
                let used = &mut self.variables[*variable];
                used.is_mutable |= used.set_in.replace(id).is_some();
            }
        }
        self.is_open[id] = false;
    }

    fn read(&mut self, expr: &mut Expr) {
        expr.operands_mut().iter_mut().for_each(|operand| self.read(operand));
        if let Some(&mut variable) = expr.variable_mut() {
            let used = &mut self.variables[variable];
            used.is_mutable |= used.set_in.is_none_or(|block| !self.is_open[block]);
        }
    }

    fn promote(&self, block: &mut Vec<Statement>) {
        block.retain(
            |statement| !matches!(statement, Statement::Declare(variable) if !self.variables[*variable].is_mutable),
        );
        for statement in block {
            statement.parts_mut().1.into_iter().for_each(|inner| self.promote(inner));
            if let Statement::Set { variable, value, .. } = statement
                && !self.variables[*variable].is_mutable
            {
                *statement = Statement::Let(*variable, std::mem::replace(value, Expr::Thread));
            }
        }
    }
}
