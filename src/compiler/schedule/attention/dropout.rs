//! Which of a tile's weights dropout keeps, as bits in shared memory.
//!
//! A Philox block serves four neighbouring keys, which seldom belong to one thread. So each thread draws for 32 keys of one
//! query, whatever scores it has itself.

use crate::{
    compiler::schedule::{
        arithmetic::{cast, less, select},
        call::{CallTask, Tensor},
        code::{Code, Scheduled, Writer, load},
        tile::THREADS,
    },
    dtype::DType::{self, Bool, I64, U32, U64},
    ir::{
        loops::{Expr, Memory, Statement, Type, Unroll},
        op::MapOp,
    },
};

const WORD: usize = 32;

pub(super) struct Dropout {
    source: Source,
    pub gain: Expr,
    bits: Memory,
    /// Of a tile: its queries, and the words of each.
    queries: usize,
    words: usize,
    /// Of the whole.
    keys: Expr,
}

enum Source {
    /// With the blocks for a word: one more than fill it, if a row may start within a block.
    Drawn(Philox, Expr),
    /// With the number of the last word but one.
    Read(Memory, Expr),
}

struct Philox {
    key: Expr,
    threshold: Expr,
}

fn map<const N: usize>(op: MapOp, operands: [Expr; N], dtype: DType) -> Expr {
    Expr::Map(op, operands.into(), dtype)
}

fn scalar(code: &mut Code, memory: Memory) -> Expr {
    code.name(load(memory, Expr::Int(0)))
}

/// The kernel that stores the bits, a word for each thread.
pub(in crate::compiler::schedule) fn kept_bits(task: &CallTask<'_>) -> Scheduled {
    let (words, mut whole) = (task.shape[0], Code::new(THREADS, DType::I32, Vec::new()));
    let code = &mut whole;
    let [key, threshold, bits] =
        [task.inputs[0], task.inputs[1], task.outputs[0]].map(|tensor| tensor.pointer.bind(code));
    code.push(Statement::LetNextKernelLaunch);
    code.push(Statement::WaitForEarlierKernels);
    let philox = Philox { key: scalar(code, key), threshold: scalar(code, threshold) };
    let (word, count) = (code.name(Expr::Workgroup * THREADS + Expr::Thread), code.size_parameter(words));
    code.when(less(&word, count), |code| {
        let first_block = map(MapOp::Mul, [cast(word.clone(), I64), Expr::Constant(WORD as u64 / 4, I64)], I64);
        let kept = philox.draw(code, first_block, &(WORD / 4).into());
        code.store(bits, word.clone(), cast(kept, U32));
    });
    whole.finish(words.div_ceil(THREADS))
}

impl Philox {
    /// A `u64` with four bits for each of so many blocks.
    fn draw(&self, code: &mut Code, first_block: Expr, blocks: &Expr) -> Expr {
        let (first_block, kept) = (code.name(first_block), code.mutable(U64, Expr::Constant(0, U64)));
        code.repeat([Expr::Int(0), blocks.clone(), Expr::Int(1)], Unroll::By(4), |code, turn| {
            let counter = map(MapOp::Add, [first_block, cast(blocks - 1 - turn, I64)], I64);
            let random = Expr::RandomBlock(Box::new([self.key.clone(), counter]));
            let random = code.define(Type { dtype: U32, lanes: 4 }, random);
            let bit = |lane: usize| {
                let is_kept = map(MapOp::Le, [self.threshold.clone(), Expr::Lane(random, Box::new(lane.into()))], Bool);
                select(is_kept, Expr::Constant(1 << lane, U32), Expr::Constant(0, U32), U32)
            };
            let four = (1..4).fold(bit(0), |bits, lane| map(MapOp::Or, [bits, bit(lane)], U32));
            let earlier = map(MapOp::Shl, [kept.clone(), Expr::Constant(4, U64)], U64);
            code.set(&kept, map(MapOp::Or, [earlier, cast(four, U64)], U64));
        });
        kept
    }
}

impl Dropout {
    /// `tile` is its queries and its keys.
    pub fn new(
        code: &mut Code,
        (operands, is_read): ([Tensor<'_>; 3], bool),
        tile: [usize; 2],
        keys: usize,
        stages: usize,
    ) -> Dropout {
        let [first, threshold, gain] = operands.map(|operand| operand.pointer.bind(code));
        let source = if is_read {
            Source::Read(first, code.parameter(operands[0].shape[0] as u64 - 2, I64))
        } else {
            let philox = Philox { key: scalar(code, first), threshold: scalar(code, threshold) };
            Source::Drawn(philox, code.size_parameter(tile[1].min(WORD) / 4 + usize::from(!keys.is_multiple_of(4))))
        };
        let (queries, words) = (tile[0], tile[1].div_ceil(WORD));
        let bits = Memory::Shared(code.shared_array(4, stages * queries * words), U32);
        Dropout { source, gain: scalar(code, gain), bits, queries, words, keys: code.parameter(keys as u64, I64) }
    }

    /// For the tile that starts at this key, and at this query among those of all heads.
    pub fn draw(&self, code: &mut Code, stage: &Expr, [query, key]: [Expr; 2]) {
        let (count, threads) = (self.queries * self.words, code.loops.threads);
        code.repeat([Expr::Thread, count.into(), threads.into()], Unroll::By(1), |code, word| {
            let row = map(MapOp::Mul, [cast(query + &word / self.words, I64), self.keys.clone()], I64);
            let position = code.name(map(MapOp::Add, [row, cast(key + &word % self.words * WORD, I64)], I64));
            let among =
                |unit: usize| map(MapOp::Shr, [position.clone(), Expr::Constant(unit.ilog2().into(), I64)], I64);
            let (kept, unit) = match &self.source {
                Source::Drawn(philox, blocks) => (philox.draw(code, among(4), blocks), 4),
                Source::Read(words, last) => {
                    let first = cast(map(MapOp::Min, [among(WORD), last.clone()], I64), code.loops.index);
                    let first = code.name(first);
                    let [low, high] = [0, 1].map(|next| cast(load(*words, &first + next), U64));
                    let high = map(MapOp::Shl, [high, Expr::Constant(WORD as u64, U64)], U64);
                    (map(MapOp::Or, [low, high], U64), WORD)
                }
            };
            let skipped = map(MapOp::And, [cast(position, U64), Expr::Constant(unit as u64 - 1, U64)], U64);
            code.store(self.bits, stage * count + word, cast(map(MapOp::Shr, [kept, skipped], U64), U32));
        });
    }

    /// By the weight's place in its tile.
    pub fn keeps(&self, stage: &Expr, [query, key]: [Expr; 2]) -> Expr {
        let word = load(self.bits, (stage * self.queries + query) * self.words + &key / WORD);
        let bit = map(MapOp::Shl, [Expr::Constant(1, U32), cast(key % WORD, U32)], U32);
        cast(map(MapOp::And, [word, bit], U32), Bool)
    }
}
