//! Spells loop IR in CUDA C, as a kernel named `fused`. It takes an array of words, and then a tensor map for each source.

use super::{
    expression,
    nvrtc::{QUEUES, TILES},
    products,
};
use crate::{
    dtype::DType,
    ir::loops::{
        Caching, Crew, Expr, Handover, IndexOp, Loops, Memory, Queue, SharedTile, Statement, Type, Unroll, Write,
        register,
    },
};

struct Printer<'a> {
    loops: &'a Loops,
    text: String,
    depth: usize,
    has_tiles: bool,
    has_queues: bool,
}

pub(crate) fn print(loops: &Loops) -> String {
    let Loops { threads, index, parameters, .. } = *loops;
    let unsigned = if index == DType::I64 { DType::U64 } else { DType::U32 };
    let resident = loops.resident_threads.map_or(String::new(), |resident| format!(", {}", resident / threads));
    let maps: String =
        (0..loops.sources.len()).map(|at| format!(", const __grid_constant__ TensorMap m{at}")).collect();
    // A function is allowed its shared memory once, so the amount is part of its text.
    let text = format!(
        "// {} bytes of shared memory\ntypedef {index} I;\ntypedef {unsigned} U;\n\
         extern \"C\" __global__ void __launch_bounds__({threads}{resident})\n\
         fused(const __grid_constant__ Parameters<{parameters}> p{maps}) {{\n",
        loops.shared_bytes()
    );
    let mut printer = Printer { loops, text, depth: 0, has_tiles: false, has_queues: false };
    printer.block(&loops.body);
    let helpers = [(printer.has_tiles, TILES.text), (printer.has_queues, QUEUES.text)];
    helpers.into_iter().filter_map(|(is_used, text)| is_used.then_some(text)).chain([&printer.text, "}\n"]).collect()
}

fn spell(ty: Type) -> String {
    if ty.lanes == 1 { register(ty.dtype).to_string() } else { format!("Vector<{}, {}>", ty.dtype, ty.lanes) }
}

fn hint(caching: Caching) -> &'static str {
    match caching {
        Caching::Kept => "KEPT",
        Caching::Streamed => "STREAMED",
    }
}

impl Printer<'_> {
    fn line(&mut self, line: &str) {
        self.text.extend(std::iter::repeat_n("  ", self.depth).chain([line, "\n"]));
    }

    fn block(&mut self, block: &[Statement]) {
        self.depth += 1;
        for statement in block {
            let last_line = self.statement(statement);
            self.line(&last_line);
        }
        self.depth -= 1;
    }

    /// Writes all but the statement's last line, and gives that.
    fn statement(&mut self, statement: &Statement) -> String {
        let variables = &self.loops.variables;
        match statement {
            Statement::Bind { argument, parameter } => {
                let dtype = self.loops.arguments[*argument].dtype;
                format!("{dtype}* const a{argument} = global<{dtype}>(p.words[{}]);", self.expr(parameter))
            }
            Statement::Let(id, value) => format!("const {} v{id} = {};", spell(variables[*id].ty), self.expr(value)),
            Statement::Declare(id) => {
                let length = variables[*id].length.map_or(String::new(), |length| format!("[{length}]"));
                format!("{} v{id}{length};", spell(variables[*id].ty))
            }
            Statement::Set { variable, at, value } => {
                format!("{} = {};", self.element(*variable, at.as_ref()), self.expr(value))
            }
            Statement::Store { memory, address, value, write } => {
                let (target, lanes) = (self.place(*memory, address), self.loops.type_of(value).lanes);
                match *write {
                    Write::Max => format!("raise_atomically(&{target}, {});", self.expr(value)),
                    Write::Add => format!("add_atomically(&{target}, {});", self.expr(value)),
                    Write::Own(caching) if lanes > 1 => {
                        format!("store_vector<{}>(&{target}, {});", hint(caching), self.expr(value))
                    }
                    Write::Own(_) | Write::Any => format!("put({target}, {});", self.expr(value)),
                }
            }
            Statement::Copy { to, at, argument, address, is_there } => {
                self.has_tiles = true;
                let [to, from] = [self.place(*to, at), self.place(Memory::Argument(*argument), address)];
                format!("copy_async(&{to}, &{from}, {});", self.expr(is_there))
            }
            Statement::WaitForCopies { pending } => format!("wait_for_copies<{pending}>();"),
            Statement::CopyPanel { queue, turn, at, source, corner } => {
                let (to, turn) = (self.place(Memory::Shared(queue.array, DType::U16), at), self.expr(turn));
                format!(
                    "{}.copy_panel({turn}, &{to}, m{source}, {});",
                    self.queue(queue),
                    self.each(&**corner).join(", ")
                )
            }
            Statement::Crews(crews) => self.crews(crews),
            Statement::Handover(step, queue, turn) => {
                let method = match step {
                    Handover::Acquire => "acquire",
                    Handover::Commit => "commit",
                    Handover::Wait => "wait",
                    Handover::Release => "release",
                };
                format!("{}.{method}({});", self.queue(queue), self.expr(turn))
            }
            Statement::Multiply(team, each) => {
                self.has_tiles = true;
                let pointer = |tile: &SharedTile| self.place(Memory::Shared(tile.array, tile.dtype), &tile.first);
                self.lines(products::multiply(*team, each, |tile| format!("&{}", pointer(tile))))
            }
            Statement::WaitForProducts { pending, sums } => self.lines(products::wait(*pending, sums)),
            Statement::Matrix(_) => unreachable!("the target has no cooperative matrices"),
            Statement::Prefetch { argument, address } => format!("prefetch(&a{argument}[{}]);", self.expr(address)),
            Statement::Report { ticket, index } => {
                format!("report_index(p.words[0], {}, {});", self.expr(ticket), self.expr(index))
            }
            Statement::If { condition, then, otherwise } => {
                let opening = format!("if ({})", self.expr(condition));
                let closing = self.braced(&opening, then);
                if otherwise.is_empty() { closing } else { self.braced("} else", otherwise) }
            }
            Statement::For { counter, start, end, step, unroll, body } => {
                match unroll {
                    Unroll::Fully => self.line("#pragma unroll"),
                    Unroll::By(count) => self.line(&format!("#pragma unroll {count}")),
                    Unroll::Freely => {}
                }
                let [start, end, step] = [start, end, step].map(|bound| self.expr(bound));
                self.braced(&format!("for (I v{counter} = {start}; v{counter} < {end}; v{counter} += {step})"), body)
            }
            Statement::While { condition, body } => self.braced(&format!("while ({})", self.expr(condition)), body),
            Statement::Barrier(_) => "__syncthreads();".to_owned(),
            Statement::LetNextKernelLaunch => "let_next_kernel_launch();".to_owned(),
            Statement::WaitForEarlierKernels => "wait_for_earlier_kernels();".to_owned(),
        }
    }

    /// NVIDIA's compiler moves registers only among the branches of one `if`.
    fn crews(&mut self, crews: &[Crew]) -> String {
        (self.has_tiles, self.has_queues) = (true, true);
        for (producers, consumers) in crews.iter().zip(&crews[1..]) {
            let queue = self.queue(&producers.fills.expect("only the last crew fills no queue"));
            self.line(&format!("{queue}.open({}, {});", producers.threads.len(), consumers.threads.len()));
        }
        self.line("__syncthreads();");
        let mut crews: Vec<&Crew> = crews.iter().collect();
        crews.sort_by_key(|crew| crew.threads.start);
        for Crew { threads, registers, body, .. } in crews {
            self.line(&match (threads.start, threads.end) {
                (0, end) => format!("if (threadIdx.x < {end}) {{"),
                (_, end) if end < self.loops.threads => format!("}} else if (threadIdx.x < {end}) {{"),
                _ => "} else {".to_owned(),
            });
            self.line(&format!("  set_registers<{}, {registers}>();", self.loops.first_registers()));
            self.block(body);
        }
        "}".to_owned()
    }

    fn queue(&self, queue: &Queue) -> String {
        format!("Queue<{}, {}>()", queue.slots, self.loops.shared_offset(queue.barriers))
    }

    fn lines(&mut self, mut lines: Vec<String>) -> String {
        let last = lines.pop().unwrap_or_default();
        lines.iter().for_each(|line| self.line(line));
        last
    }

    fn braced(&mut self, opening: &str, block: &[Statement]) -> String {
        self.line(&format!("{opening} {{"));
        self.block(block);
        "}".to_owned()
    }

    fn element(&self, variable: usize, at: Option<&Expr>) -> String {
        at.map_or_else(|| format!("v{variable}"), |at| format!("v{variable}[{}]", self.expr(at)))
    }

    fn place(&self, memory: Memory, address: &Expr) -> String {
        match memory {
            Memory::Argument(argument) => format!("a{argument}[{}]", self.expr(address)),
            Memory::Shared(array, dtype) => {
                format!("shared<{dtype}>({})[{}]", self.loops.shared_offset(array), self.expr(address))
            }
        }
    }

    fn each(&self, exprs: &[Expr]) -> Vec<String> {
        exprs.iter().map(|expr| self.expr(expr)).collect()
    }

    /// Unsigned, so that the compiler knows the high word of a narrow one.
    fn counter(&self, counter: &Expr) -> String {
        let is_index = self.loops.type_of(counter).dtype == self.loops.index;
        format!("({}){}", if is_index { "U" } else { "u64" }, self.expr(counter))
    }

    fn expr(&self, expr: &Expr) -> String {
        match expr {
            Expr::Int(number) => number.to_string(),
            Expr::Thread => "(I)threadIdx.x".to_owned(),
            Expr::Workgroup => "(I)blockIdx.x".to_owned(),
            Expr::Workgroups => "(I)gridDim.x".to_owned(),
            Expr::Constant(bits, dtype) => expression::from_word(&format!("{bits:#x}ull"), *dtype),
            Expr::Parameter(at, dtype) => expression::from_word(&format!("p.words[{}]", self.expr(at)), *dtype),
            Expr::Read(variable, at) => self.element(*variable, at.as_deref()),
            Expr::Index(op, operands) => {
                let [a, b] = operands.each_ref().map(|operand| self.expr(operand));
                match op {
                    IndexOp::Add => format!("({a} + {b})"),
                    IndexOp::Sub => format!("({a} - {b})"),
                    IndexOp::Mul => format!("({a} * {b})"),
                    IndexOp::Div => format!("(I)((U){a} / (U){b})"),
                    IndexOp::Rem => format!("(I)((U){a} % (U){b})"),
                    IndexOp::Shr => format!("(I)((U){a} >> {b})"),
                    IndexOp::MulHigh => format!("(I)__umulhi((U){a}, (U){b})"),
                    IndexOp::Min => format!("lesser<I>({a}, {b})"),
                    IndexOp::Guard => format!("guard<I>({a}, {b})"),
                    IndexOp::Lt => format!("({a} < {b})"),
                    IndexOp::Eq => format!("({a} == {b})"),
                    IndexOp::Inside => format!("((U){a} < (U){b})"),
                }
            }
            Expr::Map(op, operands, dtype) => {
                let source = self.loops.type_of(&operands[operands.len() - 1]).dtype;
                expression::map(*op, &self.each(operands), source, *dtype)
            }
            Expr::Fma(operands) => {
                let suffix = if self.loops.type_of(expr).dtype == DType::F32 { "f" } else { "" };
                format!("fma{suffix}({})", self.each(&**operands).join(", "))
            }
            Expr::FromBits(operand) => format!("__uint_as_float({})", self.expr(operand)),
            Expr::QuickExp2(operand) => format!("quick_exp2({})", self.expr(operand)),
            Expr::Pair(operands, dtype) => format!("pair_{dtype}({})", self.each(&**operands).join(", ")),
            Expr::Rounded(operands, dtype) => {
                format!("Vector<{dtype}, 2>{{{{pair_{dtype}({})}}}}", self.each(&**operands).join(", "))
            }
            Expr::Uniform(operand) => self.expr(operand),
            Expr::Load { memory, address, lanes: 1, .. } => format!("widen({})", self.place(*memory, address)),
            Expr::Load { memory, address, lanes, caching } => {
                format!("load_vector<{}, {lanes}>(&{})", hint(*caching), self.place(*memory, address))
            }
            Expr::Lane(vector, lane) => format!("widen(v{vector}.lanes[{}])", self.expr(lane)),
            Expr::Vector(lanes, dtype) => format!("vector_of<{dtype}>({})", self.each(lanes).join(", ")),
            Expr::RandomBlock(operands) => {
                format!("random_block({}, {})", self.expr(&operands[0]), self.counter(&operands[1]))
            }
            Expr::RandomWord(operands) => {
                let [key, counter, word] = &**operands;
                format!("random_word({}, {}, {})", self.expr(key), self.counter(counter), self.expr(word))
            }
            Expr::Shuffle(variable, bit) => format!("__shfl_xor_sync(0xffffffffu, v{variable}, {bit})"),
        }
    }
}
