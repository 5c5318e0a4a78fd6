//! What the gradient needs of each query: the shift of its scores, minus the binary log of their sum, and its mean.

use super::fragment::{float, on_floats};
use crate::{
    compiler::schedule::{
        arithmetic::less,
        call::Tensor,
        code::{Code, Writer, load},
    },
    dtype::DType,
    ir::{
        flash::Gradient,
        loops::{Expr, Memory},
        op::MapOp,
    },
};
use std::f32::consts::LOG2_E;

#[derive(Clone, Copy)]
pub(super) enum Stat {
    Shift,
    Normalizer,
    Mean,
}

pub(super) const STATS: [Stat; 3] = [Stat::Shift, Stat::Normalizer, Stat::Mean];

/// As they lie in memory.
pub(super) struct Stats {
    stats: Memory,
    means: Memory,
}

/// Those of a walked tile of queries, which pass through shared memory. It has no more of them than there are threads.
pub(super) struct WalkedStats {
    stats: Stats,
    shared: Memory,
    queries: usize,
}

impl Stats {
    pub fn new(code: &mut Code, gradient: &Gradient<Tensor<'_>>) -> Stats {
        Stats { stats: gradient.stats.pointer.bind(code), means: gradient.means.pointer.bind(code) }
    }

    fn load(&self, stat: Stat, query: &Expr) -> Expr {
        match stat {
            Stat::Shift => load(self.stats, query * 2),
            Stat::Normalizer => load(self.stats, query * 2 + 1),
            Stat::Mean => load(self.means, query.clone()),
        }
    }

    /// `query` is among those of all heads.
    pub fn get(&self, stat: Stat, query: &Expr) -> Expr {
        prepared(stat, self.load(stat, query))
    }
}

fn prepared(stat: Stat, loaded: Expr) -> Expr {
    if let Stat::Normalizer = stat { on_floats(MapOp::Mul, [loaded, float(-LOG2_E)]) } else { loaded }
}

impl WalkedStats {
    pub fn new(code: &mut Code, stats: Stats, queries: usize, stages: usize) -> WalkedStats {
        let shared = Memory::Shared(code.shared_array(4, stages * STATS.len() * queries), DType::F32);
        WalkedStats { stats, shared, queries }
    }

    /// Nothing waits for these until they are stored.
    pub fn load(&self, code: &mut Code, query: &Expr) -> [Expr; 3] {
        let query = code.name(query.clone());
        STATS.map(|stat| code.name(self.stats.load(stat, &query)))
    }

    pub fn store(&self, code: &mut Code, stage: &Expr, loaded: [Expr; 3]) {
        code.when(less(Expr::Thread, self.queries), |code| {
            for (stat, loaded) in STATS.into_iter().zip(loaded) {
                code.store(self.shared, self.place(stat, stage, Expr::Thread), prepared(stat, loaded));
            }
        });
    }

    /// `query` is among the tile's.
    pub fn get(&self, stat: Stat, stage: &Expr, query: Expr) -> Expr {
        load(self.shared, self.place(stat, stage, query))
    }

    fn place(&self, stat: Stat, stage: &Expr, query: Expr) -> Expr {
        (stage * STATS.len() + stat as usize) * self.queries + query
    }
}
