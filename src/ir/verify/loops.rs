//! Checks loop IR's scopes and types, that all threads reach each barrier and shuffle, and a GPU's limits.

use crate::{
    dtype::DType,
    ir::{
        gpu::{Gpu, Team, Vectors},
        loops::{
            Crew, Expr, IndexOp, Left, Loops, MatrixOp, Memory, Product, Role, SharedTile, Statement, Type, Unroll,
            VariableId, Write, register,
        },
        op::MapOp,
    },
};

/// When a value is known. Each is later than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Known {
    /// Once loops are unrolled.
    Constant,
    /// It is the same throughout a workgroup, or within a crew.
    Uniform,
    ByThread,
}

#[derive(Clone, Copy)]
struct Binding {
    known: Known,
    is_mutable: bool,
}

struct Verifier<'a> {
    loops: &'a Loops,
    gpu: &'a Gpu,
    /// By variable, while it is in scope.
    variables: Vec<Option<Binding>>,
    is_bound: Vec<bool>,
    /// By argument: the lanes of its stores.
    stored_lanes: Vec<Option<usize>>,
    has_waited: bool,
    is_in_a_crew: bool,
}

fn require(holds: bool, reason: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(reason.to_owned()) }
}

impl Loops {
    pub fn verify(&self, gpu: &Gpu) -> Result<(), String> {
        require((1..=gpu.workgroup).contains(&self.threads), "the workgroup has too many threads, or none")?;
        require(self.shared_bytes() <= gpu.shared_bytes, "it takes too much shared memory")?;
        let mut verifier = Verifier {
            loops: self,
            gpu,
            variables: vec![None; self.variables.len()],
            is_bound: vec![false; self.arguments.len()],
            stored_lanes: vec![None; self.arguments.len()],
            has_waited: false,
            is_in_a_crew: false,
        };
        verifier.block(&self.body, Known::Uniform)
    }
}

impl Verifier<'_> {
    /// `reached` says when it is known whether a thread runs the block.
    fn block(&mut self, block: &[Statement], reached: Known) -> Result<(), String> {
        for statement in block {
            let blame = |reason| format!("{reason}\n  in `{}`", self.loops.heading(statement));
            self.statement(statement, reached).map_err(blame)?;
        }
        for statement in block {
            if let Statement::Let(variable, _) | Statement::Declare(variable) = statement {
                self.variables[*variable] = None;
            }
        }
        Ok(())
    }

    fn statement(&mut self, statement: &Statement, reached: Known) -> Result<(), String> {
        let (loops, index) = (self.loops, self.loops.index);
        match statement {
            Statement::Bind { argument, parameter } => {
                self.is_bound[*argument] = true;
                self.parameter(parameter).map(drop)
            }
            Statement::Let(variable, value) => {
                require(
                    reached < Known::ByThread || !matches!(value, Expr::Shuffle(..)),
                    "some threads skip a shuffle",
                )?;
                let known = match value {
                    &Expr::Shuffle(source, bit) => {
                        require(bit.is_power_of_two() && bit < self.gpu.subgroup, "the shuffle leaves the subgroup")?;
                        self.typed(&Expr::Read(source, None), loops.variables[*variable].ty).and(Ok(Known::ByThread))?
                    }
                    _ => self.typed(value, loops.variables[*variable].ty)?,
                };
                self.declare(*variable, Binding { known: known.max(Known::Uniform), is_mutable: false })
            }
            Statement::Declare(variable) => {
                require(self.gpu.unrolls || loops.variables[*variable].length.is_none(), "an array is left")?;
                self.declare(*variable, Binding { known: Known::ByThread, is_mutable: true })
            }
            Statement::Set { variable, at, value } => {
                require(self.element(*variable, at.as_ref())?.is_mutable, "the variable is a constant")?;
                self.typed(value, loops.variables[*variable].ty).map(drop)
            }
            Statement::Store { memory, address, value, write } => {
                let ty = Type { dtype: loops.dtype_in(*memory), lanes: loops.type_of(value).lanes };
                let is_four_floats = matches!(memory, Memory::Argument(_)) && (ty.dtype, ty.lanes) == (DType::F32, 4);
                let adds_vector = *write == Write::Add && is_four_floats && self.gpu.adds_vectors;
                require(
                    ty.lanes == 1 || adds_vector || matches!(write, Write::Own(_)),
                    "only a number is stored atomically",
                )?;
                require(ty.lanes * ty.dtype.size() <= 16, "a store moves over 16 bytes")?;
                if self.gpu.vectors == Vectors::Four {
                    let lanes = match *memory {
                        Memory::Argument(argument) => *self.stored_lanes[argument].get_or_insert(ty.lanes),
                        Memory::Shared(array, _) => loops.shared[array].lanes,
                    };
                    let is_two_fours = matches!(memory, Memory::Shared(..)) && (lanes, ty.lanes) == (4, 8);
                    require(
                        is_two_fours || (lanes == ty.lanes && lanes <= 4),
                        "this GPU cannot store both vectors and numbers to one buffer",
                    )?;
                }
                self.access(*memory, address, ty.lanes)?;
                self.typed(value, ty).map(drop)
            }
            Statement::Copy { to, at, argument, address, is_there } => {
                require(self.gpu.tensor_cores.is_some(), "this GPU cannot copy in the background")?;
                require(*to != Memory::Argument(*argument), "only shared memory is copied to")?;
                require(loops.dtype_in(*to) == loops.arguments[*argument].dtype, "a copy does not cast")?;
                self.access(*to, at, 1).and(self.access(Memory::Argument(*argument), address, 1))?;
                self.typed(is_there, DType::Bool).map(drop)
            }
            Statement::CopyPanel { queue, turn, at, source, corner } => {
                let argument = loops.sources[*source].argument;
                require(self.is_in_a_crew && loops.arguments[argument].dtype.is_half(), "only a crew copies halves")?;
                require(loops.shared_offset(queue.array).is_multiple_of(1024), "the panel is not aligned")?;
                self.access(Memory::Argument(argument), turn, 1)?;
                self.all(&[at, &corner[0], &corner[1], &corner[2]], index).map(drop)
            }
            Statement::Crews(crews) => {
                require(reached < Known::ByThread && !self.is_in_a_crew, "some threads are in no crew")?;
                self.crews(crews)
            }
            Statement::Handover(_, _, turn) => {
                let is_together = reached.max(self.typed(turn, index)?) < Known::ByThread;
                require(self.is_in_a_crew && is_together, "only a whole crew takes a turn")
            }
            Statement::Multiply(team, products) => {
                let has_team = self.gpu.tensor_cores.is_some_and(|widest| team.threads() <= widest.threads());
                require(has_team && loops.threads.is_multiple_of(team.threads()), "there is no such team")?;
                require(reached < Known::ByThread, "some threads skip a product")?;
                products.iter().try_for_each(|product| self.product(product))
            }
            Statement::Matrix(op) => self.matrix(op),
            Statement::WaitForCopies { .. } => require(reached < Known::ByThread, "some threads do not wait"),
            Statement::WaitForProducts { .. } => {
                require(self.gpu.tensor_cores == Some(Team::Warpgroup), "no product runs in the background")?;
                require(reached < Known::ByThread, "some threads do not wait")
            }
            Statement::Prefetch { argument, address } => {
                require(self.gpu.cache_bytes.is_some(), "this GPU cannot prefetch")?;
                require(self.is_bound[*argument], "the argument is not bound")?;
                self.typed(address, index).map(drop)
            }
            Statement::Report { ticket, index } => {
                self.typed(ticket, DType::I64).and(self.typed(index, DType::I64)).map(drop)
            }
            Statement::If { condition, then, otherwise } => {
                let reached = reached.max(self.typed(condition, DType::Bool)?);
                self.block(then, reached).and_then(|()| self.block(otherwise, reached))
            }
            Statement::For { counter, start, end, step, unroll, body } => {
                let bounds = self.all(&[start, end, step], index)?;
                let is_unrolled = *unroll == Unroll::Fully;
                require(
                    !is_unrolled || (bounds == Known::Constant && self.gpu.unrolls),
                    "the loop cannot be unrolled",
                )?;
                let known = if is_unrolled { bounds } else { bounds.max(Known::Uniform) };
                self.declare(*counter, Binding { known, is_mutable: false })?;
                self.block(body, reached.max(bounds))?;
                self.variables[*counter] = None;
                Ok(())
            }
            Statement::While { condition, body } => self.block(body, reached.max(self.typed(condition, DType::Bool)?)),
            Statement::Barrier(_) => {
                require(reached < Known::ByThread && !self.is_in_a_crew, "some threads skip a barrier")
            }
            Statement::LetNextKernelLaunch => Ok(()),
            Statement::WaitForEarlierKernels => {
                self.has_waited = true;
                require(reached < Known::ByThread, "some threads do not wait")
            }
        }
    }

    fn crews(&mut self, crews: &[Crew]) -> Result<(), String> {
        let (loops, warpgroup) = (self.loops, Team::Warpgroup.threads());
        require(self.gpu.has_crews && loops.resident_threads == Some(loops.threads), "there can be no crews")?;
        let crews_of = |thread: usize| crews.iter().filter(|crew| crew.threads.contains(&thread)).count();
        let is_whole = |crew: &Crew| crew.threads.start % warpgroup + crew.threads.end % warpgroup == 0;
        let are_dealt = (0..loops.threads).all(|thread| crews_of(thread) == 1) && crews.iter().all(is_whole);
        require(are_dealt, "each warpgroup must be in one crew")?;
        // A crew that asked for more would wait for ever.
        let registers: usize = crews.iter().map(|crew| crew.threads.len() * crew.registers).sum();
        require(registers <= loops.threads * loops.first_registers(), "the crews take too many registers")?;
        self.is_in_a_crew = true;
        crews.iter().try_for_each(|crew| self.block(&crew.body, Known::Uniform))?;
        self.is_in_a_crew = false;
        Ok(())
    }

    fn product(&self, product: &Product) -> Result<(), String> {
        let registers = |variable: VariableId, end: usize, dtype: DType| {
            require(Some(end) <= self.loops.variables[variable].length, "the array is too short")?;
            self.typed(&Expr::Read(variable, Some(Box::new(Expr::Int(0)))), dtype).map(drop)
        };
        let tile = |tile: &SharedTile| {
            require(tile.dtype.is_half() && tile.dtype == product.right.dtype, "only like halves are multiplied")?;
            require(self.loops.shared_offset(tile.array).is_multiple_of(1024), "the tile is not aligned")?;
            self.access(Memory::Shared(tile.array, tile.dtype), &tile.first, 1)
        };
        require(product.columns.is_multiple_of(16) && product.columns <= 256, "there is no such product")?;
        registers(product.sum, product.first + product.columns / 2, DType::F32).and(tile(&product.right))?;
        match &product.left {
            Left::Registers(pairs, first) => registers(*pairs, first + 4, DType::U32),
            Left::Shared(left) => tile(left),
        }
    }

    /// Whether a whole subgroup gets here, and with one address, is for the interpreter to say.
    fn matrix(&self, op: &MatrixOp) -> Result<(), String> {
        match op {
            MatrixOp::Zero(fragment) => self.role(fragment).map(drop),
            MatrixOp::Load(fragment, square) | MatrixOp::Store(fragment, square) => {
                let dtype = self.role(fragment)?.dtype();
                require(self.loops.shared[square.array].fragments == Some(dtype), "the array holds no such fragments")?;
                require((square.pitch * dtype.size()).is_multiple_of(16), "the lines are not aligned")?;
                self.typed(&square.first, self.loops.index).map(drop)
            }
            MatrixOp::MultiplyAdd { sum, left, right } => {
                let roles = [self.role(sum)?, self.role(left)?, self.role(right)?];
                require(roles == [Role::Sum, Role::Left, Role::Right], "a fragment has another role")
            }
        }
    }

    fn role(&self, fragment: &Expr) -> Result<Role, String> {
        let Expr::Read(variable, at) = fragment else { return Err(format!("`{fragment}` is no variable")) };
        let fragment = self.loops.variables[*variable].fragment.ok_or(format!("v{variable} is no fragment"))?;
        require(Some(fragment.shape) == self.gpu.matrices, "this GPU has no such matrices")?;
        require(self.loops.threads.is_multiple_of(fragment.shape.subgroup), "a subgroup is not whole")?;
        self.in_scope(*variable, at.as_deref()).and(Ok(fragment.role))
    }

    fn declare(&mut self, variable: VariableId, binding: Binding) -> Result<(), String> {
        require(self.variables[variable].replace(binding).is_none(), "the variable is declared twice")
    }

    fn element(&self, variable: VariableId, at: Option<&Expr>) -> Result<Binding, String> {
        require(self.loops.variables[variable].fragment.is_none(), "a fragment is opaque")?;
        self.in_scope(variable, at)
    }

    fn in_scope(&self, variable: VariableId, at: Option<&Expr>) -> Result<Binding, String> {
        require(self.loops.variables[variable].length.is_some() == at.is_some(), "just an array takes an index")?;
        at.map(|at| self.constant(at)).transpose()?;
        self.variables[variable].ok_or(format!("v{variable} is not in scope"))
    }

    fn constant(&self, at: &Expr) -> Result<(), String> {
        require(self.typed(at, self.loops.index)? == Known::Constant, "registers take only constant indices")
    }

    fn parameter(&self, at: &Expr) -> Result<Known, String> {
        require(!matches!(at, Expr::Int(at) if *at as usize >= self.loops.parameters), "there is no such parameter")?;
        require(self.gpu.pointers || matches!(at, Expr::Int(_)), "this GPU has no table of parameters")?;
        self.typed(at, self.loops.index)
    }

    fn access(&self, memory: Memory, address: &Expr, lanes: usize) -> Result<(), String> {
        let size = self.loops.dtype_in(memory).size();
        match memory {
            Memory::Argument(argument) => {
                require(self.is_bound[argument], "the argument is not bound")?;
                require(self.has_waited, "an earlier kernel may still be running")?;
            }
            Memory::Shared(array, dtype) => {
                let holds = self.loops.shared[array].fragments;
                require(holds.is_none_or(|only| only == dtype), "the array holds another dtype")?;
                require(size <= self.loops.shared[array].element_bytes, "the dtype is too wide")?
            }
        }
        let is_possible = match self.gpu.vectors {
            Vectors::Bytes16 => lanes.is_power_of_two() && lanes <= 8,
            Vectors::Four => match memory {
                Memory::Argument(_) => matches!((lanes, size), (1, _) | (4, ..=4) | (8, 2)),
                Memory::Shared(array, _) => {
                    let array = self.loops.shared[array];
                    let is_of_fours = array.lanes == 4 && size == array.element_bytes;
                    lanes == 1 || (is_of_fours && (lanes == 4 || (lanes == 8 && array.fragments == Some(DType::F16))))
                }
            },
        };
        require(is_possible, "this GPU has no such vector")?;
        self.typed(address, self.loops.index).map(drop)
    }

    fn all(&self, exprs: &[&Expr], dtype: DType) -> Result<Known, String> {
        exprs.iter().try_fold(Known::Constant, |known, expr| Ok(known.max(self.typed(expr, dtype)?)))
    }

    fn typed(&self, expr: &Expr, wanted: impl Into<Type>) -> Result<Known, String> {
        let (wanted, found) = (wanted.into(), self.loops.type_of(expr));
        let in_register = |ty: Type| if ty.lanes == 1 { register(ty.dtype).into() } else { ty };
        match in_register(wanted) == in_register(found) {
            true => self.expr(expr),
            false => Err(format!("`{expr}` is {found}, where {wanted} is wanted")),
        }
    }

    fn expr(&self, expr: &Expr) -> Result<Known, String> {
        let index = self.loops.index;
        Ok(match expr {
            Expr::Int(_) | Expr::Constant(..) => Known::Constant,
            Expr::Workgroup | Expr::Workgroups => Known::Uniform,
            Expr::Thread => Known::ByThread,
            Expr::Parameter(at, _) => self.parameter(at)?.max(Known::Uniform),
            Expr::Read(variable, at) => self.element(*variable, at.as_deref())?.known,
            Expr::Index(op, operands) => {
                let has_op = *op != IndexOp::MulHigh || (self.gpu.wide_multiply && index == DType::I32);
                require(has_op, "this GPU has no such product")?;
                self.all(&operands.each_ref(), index)?
            }
            Expr::Map(op, operands, dtype) => {
                let (conditions, values) = operands.split_at(usize::from(*op == MapOp::Select));
                let source = self.loops.type_of(&operands[operands.len() - 1]).dtype;
                let result = if op.is_comparison() { DType::Bool } else { register(source) };
                require(
                    matches!(op, MapOp::Cast | MapOp::Encode(_)) || result == register(*dtype),
                    "the map gives another type",
                )?;
                let known = self.all(&Vec::from_iter(conditions), DType::Bool)?;
                known.max(self.all(&Vec::from_iter(values), source)?)
            }
            Expr::Fma(operands) => {
                let dtype = self.loops.type_of(expr).dtype;
                require(dtype.is_float(), "only floats are multiplied and added at once")?;
                self.all(&operands.each_ref(), dtype)?
            }
            Expr::FromBits(operand) => self.typed(operand, DType::U32)?,
            Expr::QuickExp2(operand) => self.typed(operand, DType::F32)?,
            Expr::Pair(operands, dtype) | Expr::Rounded(operands, dtype) => {
                require(self.gpu.tensor_cores.is_some() && dtype.is_half(), "this GPU has no such pair")?;
                self.all(&operands.each_ref(), DType::F32)?
            }
            Expr::Uniform(operand) => self.expr(operand)?.min(Known::Uniform),
            Expr::Load { memory, address, lanes, .. } => {
                self.access(*memory, address, *lanes).and(Ok(Known::ByThread))?
            }
            Expr::Lane(vector, lane) => {
                require(self.loops.variables[*vector].ty.lanes > 1, "the variable is no vector")?;
                self.constant(lane).and(self.element(*vector, None))?.known
            }
            Expr::Vector(lanes, dtype) => self.all(&Vec::from_iter(lanes), *dtype)?,
            Expr::RandomBlock(operands) => self.random(&**operands)?,
            Expr::RandomWord(operands) => self.random(&**operands)?,
            Expr::Shuffle(..) => return Err("a shuffle is a statement of its own".to_owned()),
        })
    }

    fn random(&self, operands: &[Expr]) -> Result<Known, String> {
        require(self.loops.type_of(&operands[0]).dtype.size() == 8, "a key has 64 bits")?;
        let counter = self.typed(&operands[1], DType::I64).or_else(|_| self.typed(&operands[1], self.loops.index))?;
        Ok(self.expr(&operands[0])?.max(counter).max(self.all(&Vec::from_iter(&operands[2..]), self.loops.index)?))
    }
}
