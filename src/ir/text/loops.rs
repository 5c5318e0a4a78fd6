//! Loop IR as text.

use super::{constant, list, snake_case};
use crate::ir::loops::{
    Caching, Crew, Expr, IndexOp, Left, Loops, MatrixOp, Memory, Product, SharedTile, Square, Statement, Type, Unroll,
    Write,
};
use std::fmt::{self, Display, Formatter};

impl Display for Loops {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "loops: {} threads, {} indices", self.threads, self.index)?;
        for (id, array) in self.shared.iter().enumerate() {
            writeln!(f, "  s{id} = shared [{}] of {} bytes", array.length, array.element_bytes)?;
        }
        self.write_block(f, &self.body, 1)
    }
}

impl Loops {
    fn write_block(&self, f: &mut Formatter<'_>, block: &[Statement], depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for statement in block {
            writeln!(f, "{indent}{}", self.heading(statement))?;
            match statement {
                Statement::For { body, .. } | Statement::While { body, .. } => self.write_block(f, body, depth + 1)?,
                Statement::If { then, otherwise, .. } => {
                    self.write_block(f, then, depth + 1)?;
                    if !otherwise.is_empty() {
                        writeln!(f, "{indent}else:")?;
                        self.write_block(f, otherwise, depth + 1)?;
                    }
                }
                Statement::Crews(crews) => {
                    for Crew { threads, registers, body, .. } in crews {
                        writeln!(f, "{indent}  threads {threads:?}, with {registers} registers:")?;
                        self.write_block(f, body, depth + 2)?;
                    }
                }
                Statement::Multiply(_, products) => {
                    products.iter().try_for_each(|one| writeln!(f, "{indent}  {one}"))?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A statement without the blocks within it.
    pub fn heading(&self, statement: &Statement) -> String {
        match statement {
            Statement::Bind { argument, parameter } => {
                format!("a{argument} = bind {} parameter[{parameter}]", self.arguments[*argument].dtype)
            }
            Statement::Let(variable, value) => format!("v{variable}: {} = {value}", self.variables[*variable].ty),
            Statement::Declare(id) => {
                let length = self.variables[*id].length.map_or(String::new(), |length| format!("[{length}]"));
                let role = self.variables[*id].fragment.map(|fragment| snake_case(fragment.role) + " fragment ");
                format!("var v{id}: {}{}{length}", role.unwrap_or_default(), self.variables[*id].ty)
            }
            Statement::Set { variable, at: None, value } => format!("v{variable} = {value}"),
            Statement::Set { variable, at: Some(at), value } => format!("v{variable}[{at}] = {value}"),
            Statement::Store { memory, address, value, write } => {
                let name = match write {
                    Write::Own(Caching::Kept) => "store",
                    Write::Own(Caching::Streamed) => "store.streamed",
                    Write::Any => "store.any",
                    Write::Add => "atomic_add",
                    Write::Max => "atomic_max",
                };
                format!("{name} {memory}[{address}], {value}")
            }
            Statement::Copy { to, at, argument, address, is_there } => {
                format!("copy {to}[{at}], a{argument}[{address}] if {is_there}")
            }
            Statement::WaitForCopies { pending } => format!("wait_for_copies but {pending}"),
            Statement::CopyPanel { queue, turn, at, source, corner } => {
                let argument = self.sources[*source].argument;
                format!("copy_panel s{}[{at}], a{argument}[{}] in turn {turn}", queue.array, list(&**corner))
            }
            Statement::Crews(_) => "crews:".to_owned(),
            Statement::Handover(step, queue, turn) => format!("{} s{} in turn {turn}", snake_case(step), queue.array),
            Statement::Multiply(team, _) => format!("multiply by {}:", snake_case(team)),
            Statement::WaitForProducts { pending, .. } => format!("wait_for_products but {pending}"),
            Statement::Matrix(MatrixOp::Zero(fragment)) => format!("{fragment} = zero_fragment"),
            Statement::Matrix(MatrixOp::Load(fragment, square)) => format!("{fragment} = load_fragment {square}"),
            Statement::Matrix(MatrixOp::Store(fragment, square)) => format!("store_fragment {square}, {fragment}"),
            Statement::Matrix(MatrixOp::MultiplyAdd { sum, left, right }) => format!("{sum} += {left} × {right}"),
            Statement::Prefetch { argument, address } => format!("prefetch a{argument}[{address}]"),
            Statement::Report { ticket, index } => format!("report {ticket}, {index}"),
            Statement::If { condition, .. } => format!("if {condition}:"),
            Statement::For { counter, start, end, step, unroll, .. } => {
                let step = if *step == Expr::Int(1) { String::new() } else { format!(" step {step}") };
                let unroll = match unroll {
                    Unroll::Fully => " unroll".to_owned(),
                    Unroll::By(count) => format!(" unroll {count}"),
                    Unroll::Freely => String::new(),
                };
                format!("for v{counter} in {start}..{end}{step}{unroll}:")
            }
            Statement::While { condition, .. } => format!("while {condition}:"),
            Statement::Barrier(space) => format!("barrier {space:?}").to_lowercase(),
            Statement::LetNextKernelLaunch => "let_next_kernel_launch".to_owned(),
            Statement::WaitForEarlierKernels => "wait_for_earlier_kernels".to_owned(),
        }
    }
}

impl Display for Product {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Product { sum, first, columns, right, .. } = self;
        write!(f, "v{sum}[{first}..{}] {} ", first + columns / 2, if self.adds { "+=" } else { "=" })?;
        match &self.left {
            Left::Registers(pairs, first) => write!(f, "v{pairs}[{first}..{}]", first + 4)?,
            Left::Shared(tile) => write!(f, "{tile}{}", if tile.along_rows { "" } else { "ᵀ" })?,
        }
        write!(f, " × {right}{}", if right.along_rows { "ᵀ" } else { "" })
    }
}

impl Display for SharedTile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{} + {}]", Memory::Shared(self.array, self.dtype), self.first, self.offset)
    }
}

impl Display for Square {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "s{}[{}]{} pitch {}", self.array, self.first, if self.is_transposed { "ᵀ" } else { "" }, self.pitch)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.lanes == 1 { self.dtype.fmt(f) } else { write!(f, "{}x{}", self.dtype, self.lanes) }
    }
}

impl Display for Memory {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Memory::Argument(argument) => write!(f, "a{argument}"),
            Memory::Shared(array, dtype) => write!(f, "s{array}.{dtype}"),
        }
    }
}

fn call(f: &mut Formatter<'_>, name: &str, operands: &[Expr]) -> fmt::Result {
    write!(f, "{name}({})", list(operands))
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Expr::Int(number) => number.fmt(f),
            Expr::Thread => f.write_str("thread"),
            Expr::Workgroup => f.write_str("workgroup"),
            Expr::Workgroups => f.write_str("workgroups"),
            Expr::Constant(bits, dtype) => f.write_str(&constant(*bits, *dtype)),
            Expr::Parameter(at, _) => write!(f, "parameter[{at}]"),
            Expr::Read(variable, None) => write!(f, "v{variable}"),
            Expr::Read(variable, Some(at)) | Expr::Lane(variable, at) => write!(f, "v{variable}[{at}]"),
            Expr::Index(op, operands) => {
                let sign = match op {
                    IndexOp::Add => "+",
                    IndexOp::Sub => "-",
                    IndexOp::Mul => "*",
                    IndexOp::Div => "/",
                    IndexOp::Rem => "%",
                    IndexOp::Shr => ">>",
                    IndexOp::Lt => "<",
                    IndexOp::Eq => "==",
                    IndexOp::MulHigh | IndexOp::Min | IndexOp::Guard | IndexOp::Inside => {
                        return call(f, &snake_case(op), &**operands);
                    }
                };
                write!(f, "({} {sign} {})", operands[0], operands[1])
            }
            Expr::Map(op, operands, dtype) => call(f, &format!("{op}.{dtype}"), operands),
            Expr::Fma(operands) => call(f, "fma", &**operands),
            Expr::FromBits(operand) => write!(f, "from_bits({operand})"),
            Expr::QuickExp2(operand) => write!(f, "quick_exp2({operand})"),
            Expr::Pair(operands, dtype) => call(f, &format!("pair.{dtype}"), &**operands),
            Expr::Rounded(operands, dtype) => call(f, &format!("rounded.{dtype}"), &**operands),
            Expr::Uniform(operand) => write!(f, "uniform({operand})"),
            Expr::Load { memory, address, lanes, caching } => {
                let lanes = if *lanes > 1 { format!(".x{lanes}") } else { String::new() };
                let caching = if *caching == Caching::Streamed { ".streamed" } else { "" };
                write!(f, "load{lanes}{caching} {memory}[{address}]")
            }
            Expr::Vector(lanes, _) => call(f, "vector", lanes),
            Expr::RandomBlock(operands) => call(f, "random_block", &**operands),
            Expr::RandomWord(operands) => call(f, "random_word", &**operands),
            Expr::Shuffle(variable, bit) => write!(f, "shuffle(v{variable}, {bit})"),
        }
    }
}
