//! Loop IR: what each thread of a GPU does, in structured loops and branches. A printer spells it and decides nothing.

use super::{
    gpu::{Matrices, Team},
    op::MapOp,
};
use crate::dtype::DType;
use smallvec::{SmallVec, smallvec};
use std::ops::Range;

#[derive(Hash)]
pub(crate) struct Loops {
    /// Of a workgroup.
    pub threads: usize,
    /// How many threads a multiprocessor must hold, where a compiler would spend their registers on fewer.
    pub resident_threads: Option<usize>,
    /// The type of addresses and counters: `I32` or `I64`.
    pub index: DType,
    pub parameters: usize,
    pub arguments: Vec<Argument>,
    pub shared: Vec<Shared>,
    pub sources: Vec<Source>,
    pub variables: Vec<Variable>,
    pub body: Vec<Statement>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Argument {
    pub dtype: DType,
    /// It is one of the plan's scalar arguments, and no tensor.
    pub is_scalar: bool,
}

/// An array in a workgroup's memory. Between two barriers it holds one dtype, of up to `element_bytes`.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Shared {
    pub element_bytes: usize,
    pub length: usize,
    /// On a GPU with vectors of four, the lanes of each store: one or four. A load takes as many, or one.
    pub lanes: usize,
    /// Set if [fragments](Fragment) are loaded from it or stored to it. It then holds only this dtype, `f16` or `f32`, and
    /// one of halves with four lanes can be stored to eight at a time too.
    pub fragments: Option<DType>,
}

/// A batch of row-major matrices of halves, from which [panels](Statement::CopyPanel) are copied.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Source {
    pub argument: usize,
    /// Its buffer. The next five are its columns, rows and batches, and the strides of its rows and batches. The buffer and
    /// the strides are multiples of 16 bytes.
    pub parameter: usize,
}

/// Whole warpgroups with a job of their own. They meet the others only at queues, and never at a barrier.
#[derive(Clone, Hash)]
pub(crate) struct Crew {
    pub threads: Range<usize>,
    /// Of each thread. The crews share out those that the workgroup started with.
    pub registers: usize,
    /// The next crew empties it.
    pub fills: Option<Queue>,
    pub body: Vec<Statement>,
}

/// A shared array in equal slots. Turns are counted from zero, and turn `t` has slot `t % slots`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Queue {
    pub array: usize,
    pub slots: usize,
    /// An array of two 8-byte words for each slot.
    pub barriers: usize,
}

/// The four steps of a turn at a queue. All of a crew's threads take each, and end one turn before they start the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Handover {
    /// The producers wait until the slot is free, and may then fill it.
    Acquire,
    Commit,
    /// The consumers wait until the slot is committed and its panels have come, and may then read it.
    Wait,
    Release,
}

/// By its place in [`Loops::variables`].
pub(crate) type VariableId = usize;

#[derive(Clone, Copy, Hash)]
pub(crate) struct Variable {
    pub ty: Type,
    /// Set for an array. Its indices are constant once loops are unrolled, so that it stays in registers.
    pub length: Option<usize>,
    pub fragment: Option<Fragment>,
}

/// A cooperative matrix, which the threads of a subgroup hold between them. Only a [`MatrixOp`] can use it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fragment {
    pub role: Role,
    pub shape: Matrices,
}

/// A fragment's place in `sum += left · right`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Left,
    Right,
    Sum,
}

/// All the threads of a subgroup do it together. Each fragment is what reading its variable or element would be.
#[derive(Clone, Hash)]
pub(crate) enum MatrixOp {
    Zero(Expr),
    /// A barrier comes between any store to the square and this.
    Load(Expr, Square),
    Store(Expr, Square),
    MultiplyAdd {
        sum: Expr,
        left: Expr,
        right: Expr,
    },
}

/// Where a fragment lies in shared memory. Each line starts at a multiple of 16 bytes.
#[derive(Clone, Hash)]
pub(crate) struct Square {
    pub array: usize,
    /// The same throughout the subgroup.
    pub first: Expr,
    /// From one line to the next, in elements.
    pub pitch: usize,
    /// Its lines are the fragment's columns, and not its rows.
    pub is_transposed: bool,
}

/// One lane is a number in a register. Several are a vector as it lies in memory, which can only be stored or taken apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Type {
    pub dtype: DType,
    pub lanes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    Argument(usize),
    Shared(usize, DType),
}

#[derive(Clone, Hash)]
pub(crate) enum Statement {
    /// Points an argument at the buffer that is this parameter.
    Bind {
        argument: usize,
        parameter: Expr,
    },
    /// A variable that never changes.
    Let(VariableId, Expr),
    /// A variable that has no value yet.
    Declare(VariableId),
    Set {
        variable: VariableId,
        at: Option<Expr>,
        value: Expr,
    },
    /// Of a number, or of a vector whose address is a multiple of its lanes.
    Store {
        memory: Memory,
        address: Expr,
        value: Expr,
        write: Write,
    },
    /// Starts to copy 16 bytes into shared memory, or zeros unless they are there. Only then may the address be out of bounds.
    Copy {
        to: Memory,
        at: Expr,
        argument: usize,
        address: Expr,
        is_there: Expr,
    },
    /// Ends a batch of this thread's copies, and waits until only so many of the last batches are still running.
    WaitForCopies {
        pending: usize,
    },
    /// One thread starts to copy 64 × 64 elements to the slot that its crew has acquired, as a [`SharedTile`] lies. Those
    /// past the source's edges are zeros.
    CopyPanel {
        queue: Queue,
        turn: Expr,
        /// In the queue's array.
        at: Expr,
        source: usize,
        /// The first column, row and batch.
        corner: Box<[Expr; 3]>,
    },
    /// They run side by side, and have all the threads between them.
    Crews(Vec<Crew>),
    Handover(Handover, Queue, Expr),
    /// Each team that gets here does these in order. A warpgroup only starts them.
    Multiply(Team, Vec<Product>),
    /// Until only so many of a warpgroup's last batches are still running. The `sums` may then be used.
    WaitForProducts {
        pending: usize,
        sums: Vec<VariableId>,
    },
    Matrix(MatrixOp),
    /// Asks for an address that a later load will want.
    Prefetch {
        argument: usize,
        address: Expr,
    },
    /// Tells the host of a bad index.
    Report {
        ticket: Expr,
        index: Expr,
    },
    If {
        condition: Expr,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    For {
        counter: VariableId,
        start: Expr,
        end: Expr,
        step: Expr,
        unroll: Unroll,
        body: Vec<Statement>,
    },
    While {
        condition: Expr,
        body: Vec<Statement>,
    },
    /// Waits for the whole workgroup, and orders its accesses to this memory.
    Barrier(Space),
    /// From here on the next kernel may be launched, on a GPU that starts one while another ends.
    LetNextKernelLaunch,
    /// Until here the kernel may run beside earlier ones, so it only prefetches.
    WaitForEarlierKernels,
}

/// Sixteen steps of a sum of products of halves, on tensor cores.
///
/// Of a subgroup's 16 rows, thread `t` has rows `t / 4` and eight below it, and of every eight columns the two from
/// `2 · (t % 4)`. Its registers go through those two columns, then the two rows, and then the eights.
#[derive(Clone, Hash)]
pub(crate) struct Product {
    /// An array of `f32`, from its element `first`.
    pub sum: VariableId,
    pub first: usize,
    /// A multiple of 16, up to 256.
    pub columns: usize,
    /// Otherwise it overwrites the sum.
    pub adds: bool,
    pub left: Left,
    pub right: SharedTile,
}

#[derive(Clone, Hash)]
pub(crate) enum Left {
    /// Four [pairs](Expr::Pair) of an array from this element on, laid out as a sum of 16 columns is.
    Registers(VariableId, usize),
    /// From the team's first row.
    Shared(SharedTile),
}

/// Rows of 64 halves, in an array that starts at a multiple of 1,024 bytes. Against bank conflicts, column `c` of row `r`
/// lies at column `c ^ 8 · (r % 8)`.
#[derive(Clone, Hash)]
pub(crate) struct SharedTile {
    pub array: usize,
    pub dtype: DType,
    /// Their sum is its first element, in a row that is a multiple of eight and a column that is a multiple of 16.
    pub first: Expr,
    pub offset: usize,
    /// The sum runs along its rows. Otherwise it runs down, and each further 64 columns start 64 rows later.
    pub along_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Write {
    /// No other thread touches the address.
    Own(Caching),
    /// Of the threads that write one address, any one wins.
    Any,
    Add,
    /// Only of `f32`. NaN wins.
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Caching {
    Kept,
    /// It is the first to leave the caches.
    Streamed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    Shared,
    Global,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Unroll {
    /// Its bounds are constant, and its counter may index a variable.
    Fully,
    /// A hint.
    By(usize),
    /// As the GPU's compiler sees fit.
    Freely,
}

#[derive(Clone, PartialEq, Hash)]
pub(crate) enum Expr {
    /// Of the index type; likewise the next three.
    Int(i64),
    /// Its number within the workgroup. Those of a subgroup are consecutive.
    Thread,
    Workgroup,
    Workgroups,
    Constant(u64, DType),
    Parameter(Box<Expr>, DType),
    Read(VariableId, Option<Box<Expr>>),
    Index(IndexOp, Box<[Expr; 2]>),
    /// The result is rounded or wrapped to the dtype.
    Map(MapOp, Vec<Expr>, DType),
    /// `a · b + c` on floats of a register's type, with one rounding or two.
    Fma(Box<[Expr; 3]>),
    /// Two to the power of an `f32`, by one instruction. It may take a subnormal result for zero.
    QuickExp2(Box<Expr>),
    /// The `f32` that has a `u32`'s bits.
    FromBits(Box<Expr>),
    /// A `u32` of two `f32`s that are rounded to this half, the first in the low bits.
    Pair(Box<[Expr; 2]>, DType),
    /// The same as a vector of two halves.
    Rounded(Box<[Expr; 2]>, DType),
    /// Its operand, which the schedule knows to be the same throughout the workgroup.
    Uniform(Box<Expr>),
    Load {
        memory: Memory,
        address: Box<Expr>,
        lanes: usize,
        caching: Caching,
    },
    /// One number of a vector. The lane is constant once loops are unrolled.
    Lane(VariableId, Box<Expr>),
    Vector(Vec<Expr>, DType),
    /// `(key, counter)`: the four words of a Philox block. The counter is an index or an `i64`.
    RandomBlock(Box<[Expr; 2]>),
    /// `(key, counter, word)`: one of them.
    RandomWord(Box<[Expr; 3]>),
    /// The variable of the thread whose number differs in this bit, which is below the size of a subgroup.
    Shuffle(VariableId, usize),
}

/// Arithmetic on the index type, which never overflows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IndexOp {
    Add,
    Sub,
    Mul,
    /// Neither operand is negative; likewise in `Rem` and `Shr`.
    Div,
    Rem,
    Shr,
    /// The high half of the product of two unsigned words.
    MulHigh,
    Min,
    /// The first operand where it is in `0..second`, and elsewhere zero.
    Guard,
    /// This and the rest give a Bool.
    Lt,
    Eq,
    /// Whether the first operand is in `0..second`.
    Inside,
}

/// The type of the register that holds a dtype.
pub(crate) fn register(dtype: DType) -> DType {
    use DType::*;
    match dtype {
        I8 | I16 | I32 => I32,
        U8 | U16 | U32 => U32,
        F16 | BF16 | F32 => F32,
        Bool | U64 | I64 | F64 => dtype,
        F8E4M3 | F8E5M2 => unreachable!("a kernel has their bytes"),
    }
}

impl From<DType> for Type {
    fn from(dtype: DType) -> Type {
        Type { dtype, lanes: 1 }
    }
}

impl Role {
    pub fn dtype(self) -> DType {
        if self == Role::Sum { DType::F32 } else { DType::F16 }
    }
}

impl IndexOp {
    pub fn is_comparison(self) -> bool {
        matches!(self, IndexOp::Lt | IndexOp::Eq | IndexOp::Inside)
    }

    pub fn apply(self, a: i64, b: i64) -> i64 {
        match self {
            IndexOp::Add => a + b,
            IndexOp::Sub => a - b,
            IndexOp::Mul => a * b,
            IndexOp::Div => a / b,
            IndexOp::Rem => a % b,
            IndexOp::Shr => a >> b,
            IndexOp::MulHigh => ((u64::from(a as u32) * u64::from(b as u32)) >> 32) as i64,
            IndexOp::Min => a.min(b),
            IndexOp::Guard => a * IndexOp::Inside.apply(a, b),
            IndexOp::Lt => (a < b).into(),
            IndexOp::Eq => (a == b).into(),
            IndexOp::Inside => (0..b).contains(&a).into(),
        }
    }
}

impl Shared {
    /// With room for the next array to start at a whole vector.
    pub fn bytes(self) -> usize {
        (self.element_bytes * self.length).next_multiple_of(16)
    }
}

impl Loops {
    /// What each thread of a workgroup with crews starts with: it has a multiprocessor's to itself.
    pub fn first_registers(&self) -> usize {
        (1 << 16) / self.threads / 8 * 8
    }

    pub fn shared_bytes(&self) -> usize {
        self.shared_offset(self.shared.len())
    }

    /// In bytes.
    pub fn shared_offset(&self, array: usize) -> usize {
        self.shared[..array].iter().map(|array| array.bytes()).sum()
    }

    pub fn dtype_in(&self, memory: Memory) -> DType {
        match memory {
            Memory::Argument(argument) => self.arguments[argument].dtype,
            Memory::Shared(_, dtype) => dtype,
        }
    }

    pub fn type_of(&self, expr: &Expr) -> Type {
        match *expr {
            Expr::Index(op, _) if op.is_comparison() => DType::Bool.into(),
            Expr::Int(_) | Expr::Thread | Expr::Workgroup | Expr::Workgroups | Expr::Index(..) => self.index.into(),
            Expr::Constant(_, dtype) | Expr::Parameter(_, dtype) | Expr::Map(_, _, dtype) => dtype.into(),
            Expr::Read(variable, _) | Expr::Shuffle(variable, _) => self.variables[variable].ty,
            Expr::Fma(ref operands) => register(self.type_of(&operands[2]).dtype).into(),
            Expr::QuickExp2(_) | Expr::FromBits(_) => DType::F32.into(),
            Expr::Uniform(ref operand) => self.type_of(operand),
            Expr::Load { memory, lanes, .. } => Type { dtype: self.dtype_in(memory), lanes },
            Expr::Lane(vector, _) => self.variables[vector].ty.dtype.into(),
            Expr::Vector(ref lanes, dtype) => Type { dtype, lanes: lanes.len() },
            Expr::Rounded(_, dtype) => Type { dtype, lanes: 2 },
            Expr::RandomBlock(_) => Type { dtype: DType::U32, lanes: 4 },
            Expr::RandomWord(_) | Expr::Pair(..) => DType::U32.into(),
        }
    }
}

impl Expr {
    pub fn operands_mut(&mut self) -> &mut [Expr] {
        match self {
            Expr::Int(_) | Expr::Thread | Expr::Workgroup | Expr::Workgroups | Expr::Constant(..) => &mut [],
            Expr::Read(_, None) | Expr::Shuffle(..) => &mut [],
            Expr::Parameter(only, _) | Expr::Read(_, Some(only)) | Expr::Lane(_, only) => std::slice::from_mut(only),
            Expr::Load { address: only, .. } | Expr::QuickExp2(only) | Expr::FromBits(only) | Expr::Uniform(only) => {
                std::slice::from_mut(only)
            }
            Expr::Index(_, operands)
            | Expr::RandomBlock(operands)
            | Expr::Pair(operands, _)
            | Expr::Rounded(operands, _) => &mut **operands,
            Expr::RandomWord(operands) | Expr::Fma(operands) => &mut **operands,
            Expr::Map(_, operands, _) | Expr::Vector(operands, _) => operands,
        }
    }

    /// The variable that it reads itself, apart from its operands.
    pub fn variable_mut(&mut self) -> Option<&mut VariableId> {
        match self {
            Expr::Read(variable, _) | Expr::Lane(variable, _) | Expr::Shuffle(variable, _) => Some(variable),
            _ => None,
        }
    }
}

impl Statement {
    /// Its own expressions, and the blocks within it.
    pub fn parts_mut(&mut self) -> (SmallVec<[&mut Expr; 3]>, SmallVec<[&mut Vec<Statement>; 2]>) {
        match self {
            Statement::Declare(_) | Statement::Barrier(_) => Default::default(),
            Statement::LetNextKernelLaunch | Statement::WaitForEarlierKernels => Default::default(),
            Statement::WaitForCopies { .. } | Statement::WaitForProducts { .. } => Default::default(),
            Statement::Copy { at, address, is_there, .. } => (smallvec![at, address, is_there], smallvec![]),
            Statement::CopyPanel { turn, at, corner, .. } => {
                ([turn, at].into_iter().chain(&mut **corner).collect(), smallvec![])
            }
            Statement::Crews(crews) => (smallvec![], crews.iter_mut().map(|crew| &mut crew.body).collect()),
            Statement::Multiply(_, products) => {
                let tiles = products.iter_mut().flat_map(|Product { left, right, .. }| match left {
                    Left::Shared(left) => [Some(left), Some(right)],
                    Left::Registers(..) => [None, Some(right)],
                });
                (tiles.flatten().map(|tile| &mut tile.first).collect(), smallvec![])
            }
            Statement::Matrix(MatrixOp::Load(fragment, square) | MatrixOp::Store(fragment, square)) => {
                (smallvec![fragment, &mut square.first], smallvec![])
            }
            Statement::Matrix(MatrixOp::MultiplyAdd { sum, left, right }) => (smallvec![sum, left, right], smallvec![]),
            Statement::Bind { parameter: only, .. }
            | Statement::Matrix(MatrixOp::Zero(only))
            | Statement::Let(_, only)
            | Statement::Handover(_, _, only)
            | Statement::Prefetch { address: only, .. } => (smallvec![only], smallvec![]),
            Statement::Set { at, value, .. } => (at.iter_mut().chain([value]).collect(), smallvec![]),
            Statement::Store { address, value, .. } => (smallvec![address, value], smallvec![]),
            Statement::Report { ticket, index } => (smallvec![ticket, index], smallvec![]),
            Statement::If { condition, then, otherwise } => (smallvec![condition], smallvec![then, otherwise]),
            Statement::For { start, end, step, body, .. } => (smallvec![start, end, step], smallvec![body]),
            Statement::While { condition, body } => (smallvec![condition], smallvec![body]),
        }
    }
}
