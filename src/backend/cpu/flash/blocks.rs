//! How the scores are cut: queries into blocks, and keys into chunks.

use super::super::{matmul::PARALLEL_PRODUCTS, matrix::Matrix, parallel, rules::ATTENTION_TILE, scratch::LINE};
use crate::{
    backend::Bindings,
    ir::plan::{Call, Operand},
};
use std::ops::Range;

/// The most queries in a block.
pub(super) const BLOCK: usize = ATTENTION_TILE.kept as usize;
/// The keys that one mark of the tile map covers.
pub(super) const TILE: usize = ATTENTION_TILE.walked as usize;
/// The keys that are packed at once. With their values they stay in the L2 cache while the blocks pass.
pub(super) const CHUNK: usize = 4 * TILE;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// The heads of the keys, in the whole batch. Each serves a group of the queries' heads.
    pub groups: usize,
    pub group_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub features: usize,
    pub value_features: usize,
}

/// Some queries of one head or, if they are few, all those of several heads of a group.
pub(super) struct Block {
    /// Among those of the whole batch.
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    /// Among all the scores' rows.
    pub rows: Range<usize>,
}

impl Sizes {
    pub fn new(call: &Call) -> Sizes {
        let [q, k, v] = [0, 1, 2].map(|at| &call.inputs[at].shape);
        let (groups, group_heads) = (k[0] * k[1], q[1] / k[1]);
        Sizes { groups, group_heads, queries: q[2], keys: k[2], features: q[3], value_features: v[3] }
    }

    pub fn threads(self) -> usize {
        // Packing a key costs as much as its products with a dozen queries.
        let pairs = self.groups * self.group_rows().max(12) * self.keys;
        parallel::threads(pairs.saturating_mul(self.features + self.value_features) >= PARALLEL_PRODUCTS)
    }

    pub fn group_rows(self) -> usize {
        self.group_heads * self.queries
    }

    fn block_heads(self) -> usize {
        (BLOCK / self.queries).max(1)
    }

    pub fn group_blocks(self) -> usize {
        self.group_heads.div_ceil(self.block_heads()) * self.queries.div_ceil(BLOCK)
    }

    /// A group's blocks follow one another in their rows.
    pub fn block(self, group: usize, number: usize) -> Block {
        let of_head = self.queries.div_ceil(BLOCK);
        let (head, query) =
            (group * self.group_heads + number / of_head * self.block_heads(), number % of_head * BLOCK);
        let heads = head..(head + self.block_heads()).min((group + 1) * self.group_heads);
        let (queries, row) = (query..self.queries.min(query + BLOCK), head * self.queries + query);
        Block { rows: row..row + heads.len() * queries.len(), heads, queries }
    }

    /// A row of scores: an odd number of cache lines, so that a column is spread over the cache's sets.
    pub fn pitch(self) -> usize {
        self.keys.min(CHUNK).next_multiple_of(LINE) | LINE
    }

    pub fn scores(self, memory: &mut [f32], block: &Block, keys: &Range<usize>) -> Matrix {
        Matrix::dense(memory, block.rows.len(), self.pitch()).with_columns(0..keys.len())
    }
}

impl Block {
    fn matrices(&self, operand: &Operand, bindings: &Bindings) -> impl Iterator<Item = Matrix> {
        self.heads.clone().map(move |head| Matrix::of(operand, bindings, head).with_rows(self.queries.clone()))
    }

    /// Copies its rows of an operand that has one for each query.
    pub unsafe fn load(&self, operand: &Operand, bindings: &Bindings, memory: &mut [f32]) -> Matrix {
        for (at, matrix) in self.matrices(operand, bindings).enumerate() {
            // SAFETY: the caller vouches for the operand.
            unsafe { matrix.copy_into(&mut memory[at * matrix.len()..]) };
        }
        Matrix::dense(memory, self.rows.len(), operand.shape[3])
    }

    pub unsafe fn store(&self, operand: &Operand, bindings: &Bindings, memory: &[f32]) {
        for (at, matrix) in self.matrices(operand, bindings).enumerate() {
            // SAFETY: the caller vouches for the operand, and that no one else has these rows.
            unsafe { matrix.fill_from(&memory[at * matrix.len()..]) };
        }
    }
}
