//! Which of a tile's weights dropout keeps, as bits in shared memory.
//!
//! A Philox block serves four neighbouring keys, which seldom belong to one thread. So each thread draws for 32 keys of one
//! query, whatever scores it has itself.

use crate::{
    compiler::schedule::{
        arithmetic::{cast, select},
        call::Tensor,
        code::{Code, Writer, load},
    },
    dtype::DType::{self, Bool, I64, U32, U64},
    ir::{
        loops::{Expr, Memory, Type, Unroll},
        op::MapOp,
    },
};

const WORD: usize = 32;

pub(super) struct Dropout {
    key: Expr,
    threshold: Expr,
    pub gain: Expr,
    bits: Memory,
    /// Of a tile: its queries, and the words of each.
    queries: usize,
    words: usize,
    /// Of the whole.
    keys: Expr,
    /// One more than fill a word, if a row may start within a block.
    blocks: Expr,
}

fn map<const N: usize>(op: MapOp, operands: [Expr; N], dtype: DType) -> Expr {
    Expr::Map(op, operands.into(), dtype)
}

impl Dropout {
    /// `tile` is its queries and its keys.
    pub fn new(code: &mut Code, scalars: [Tensor<'_>; 3], tile: [usize; 2], keys: usize, stages: usize) -> Dropout {
        let [key, threshold, gain] = scalars.map(|scalar| {
            let memory = scalar.pointer.bind(code);
            code.name(load(memory, Expr::Int(0)))
        });
        let (queries, words) = (tile[0], tile[1].div_ceil(WORD));
        let bits = Memory::Shared(code.shared_array(4, stages * queries * words), U32);
        let blocks = code.size_parameter(tile[1].min(WORD) / 4 + usize::from(!keys.is_multiple_of(4)));
        Dropout { key, threshold, gain, bits, queries, words, keys: code.parameter(keys as u64, I64), blocks }
    }

    /// For the tile that starts at this key, and at this query among those of all heads.
    pub fn draw(&self, code: &mut Code, stage: &Expr, [query, key]: [Expr; 2]) {
        let (count, threads) = (self.queries * self.words, code.loops.threads);
        code.repeat([Expr::Thread, count.into(), threads.into()], Unroll::By(1), |code, word| {
            let row = map(MapOp::Mul, [cast(query + &word / self.words, I64), self.keys.clone()], I64);
            let position = code.name(map(MapOp::Add, [row, cast(key + &word % self.words * WORD, I64)], I64));
            let first_block = code.name(map(MapOp::Shr, [position.clone(), Expr::Constant(2, I64)], I64));
            let kept = code.mutable(U64, Expr::Constant(0, U64));
            code.repeat([Expr::Int(0), self.blocks.clone(), Expr::Int(1)], Unroll::By(4), |code, turn| {
                let block = &self.blocks - 1 - turn;
                let counter = map(MapOp::Add, [first_block, cast(block, I64)], I64);
                let random = Expr::RandomBlock(Box::new([self.key.clone(), counter]));
                let random = code.define(Type { dtype: U32, lanes: 4 }, random);
                let bit = |lane: usize| {
                    let is_kept =
                        map(MapOp::Le, [self.threshold.clone(), Expr::Lane(random, Box::new(lane.into()))], Bool);
                    select(is_kept, Expr::Constant(1 << lane, U32), Expr::Constant(0, U32), U32)
                };
                let four = (1..4).fold(bit(0), |bits, lane| map(MapOp::Or, [bits, bit(lane)], U32));
                let earlier = map(MapOp::Shl, [kept.clone(), Expr::Constant(4, U64)], U64);
                code.set(&kept, map(MapOp::Or, [earlier, cast(four, U64)], U64));
            });
            let skipped = map(MapOp::And, [cast(position, U64), Expr::Constant(3, U64)], U64);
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
