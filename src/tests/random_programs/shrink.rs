//! Cuts a program that fails down to one that is small enough to read.

use super::{
    generate::noise,
    program::{Line, Program, Variable},
};
use crate::DType;
use std::time::{Duration, Instant};

/// Each try may compile kernels, so a slow device gets a larger program and not a longer wait.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn shrink(mut program: Program, fails: impl Fn(&Program) -> bool) -> Program {
    let deadline = Instant::now() + PATIENCE;
    let fails = |program: &Program| Instant::now() < deadline && fails(program);
    loop {
        let before = (program.steps, program.lines.len());
        program = (1..program.steps).map(|steps| Program { steps, ..program.clone() }).find(fails).unwrap_or(program);
        // Only a line and those after it change, so going backward visits each once.
        for at in (0..program.lines.len()).rev() {
            program = simplifications(&program, at).into_iter().find(fails).unwrap_or(program);
        }
        if (program.steps, program.lines.len()) == before {
            return program;
        }
    }
}

/// The program without this line and all that needs it; with an operand in its place; and with fresh data there.
fn simplifications(program: &Program, at: usize) -> Vec<Program> {
    let (line, mut all) = (&program.lines[at], vec![without(program, at)]);
    let Some(result) = &line.result else { return all };
    for (_, stand_in) in line.operands.iter().filter(|(_, x)| (&x.shape, x.dtype) == (&result.shape, result.dtype)) {
        let mut bypassed = program.clone();
        let later = bypassed.lines.split_off(at).into_iter().skip(1);
        for mut line in later.filter(|line| line.code.is_some() || !(line.mentions(result) || line.mentions(stand_in)))
        {
            line.operands.iter_mut().filter(|(_, x)| x == result).for_each(|(_, x)| *x = stand_in.clone());
            bypassed.lines.push(line);
        }
        all.push(bypassed);
    }
    if result.dtype == DType::F32 && !line.operands.is_empty() {
        let mut fresh = program.clone();
        fresh.lines[at] = Line { result: Some(result.clone()), ..noise(result.shape.clone()) };
        all.push(fresh);
    }
    all
}

fn without(program: &Program, at: usize) -> Program {
    let mut program = program.clone();
    let mut gone: Vec<Variable> = program.lines.remove(at).result.into_iter().collect();
    program.lines.retain(|line| {
        let goes = gone.iter().any(|variable| line.mentions(variable));
        gone.extend(line.result.clone().filter(|_| goes));
        !goes
    });
    program
}
