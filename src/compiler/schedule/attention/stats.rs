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

/// Those of a walked tile of queries, which pass through shared memory.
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

    /// The queries of the tile that fall to this thread. The last may be past its end.
    fn own(&self, code: &Code) -> Vec<Expr> {
        (0..self.queries).step_by(code.loops.threads).map(|first| Expr::Thread + first).collect()
    }

    /// Nothing waits for these until they are stored. `among_all` takes a query of the tile.
    pub fn load(&self, code: &mut Code, among_all: impl Fn(Expr) -> Expr) -> Vec<[Expr; 3]> {
        let own = self.own(code);
        let load = |query: Expr| {
            let query = code.name(among_all(query % self.queries));
            STATS.map(|stat| code.name(self.stats.load(stat, &query)))
        };
        own.into_iter().map(load).collect()
    }

    pub fn store(&self, code: &mut Code, stage: &Expr, loaded: Vec<[Expr; 3]>) {
        for (query, loaded) in self.own(code).into_iter().zip(loaded) {
            code.when(less(&query, self.queries), |code| {
                for (stat, loaded) in STATS.into_iter().zip(loaded) {
                    code.store(self.shared, self.place(stat, stage, query.clone()), prepared(stat, loaded));
                }
            });
        }
    }

    /// `query` is among the tile's.
    pub fn get(&self, stat: Stat, stage: &Expr, query: Expr) -> Expr {
        load(self.shared, self.place(stat, stage, query))
    }

    fn place(&self, stat: Stat, stage: &Expr, query: Expr) -> Expr {
        (stage * STATS.len() + stat as usize) * self.queries + query
    }
}
