//! What attention asks of the unit that multiplies its tiles. Each lays them out in shared memory as it reads them best.

use super::fragment::{Fragment, Rows, Spread};
use crate::{
    compiler::schedule::code::Code,
    ir::loops::{Expr, Statement},
};

/// Room in shared memory for one operand's tile, in each of its stages.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub array: usize,
    pub rows: usize,
    pub width: usize,
}

/// A walked tile that has arrived.
#[derive(Clone, Copy)]
pub(super) struct Staged<'a> {
    pub buffer: Buffer,
    pub stage: &'a Expr,
}

pub(super) trait Multiplier {
    fn spread(&self) -> &Spread;

    fn buffer(&self, code: &mut Code, rows: usize, width: usize, stages: usize) -> Buffer;

    /// With zeros past the rows and features that there are. Where there are two stages, it only starts the copy.
    /// Otherwise it only loads, and gives the stores. So all of a step's loads can be in flight together.
    #[must_use]
    fn copy(&self, code: &mut Code, to: Staged<'_>, from: &Rows) -> Vec<Statement>;

    /// Starts `kept · walkedᵀ`.
    fn products(&self, code: &mut Code, kept: Buffer, walked: Staged<'_>, features: usize) -> Fragment;

    /// Room for a sum of so many features.
    fn sum(&self, code: &mut Code, width: usize) -> Fragment;

    /// Starts to add `weights · walked` to the sum, which has the features from `first` on.
    fn accumulate(&self, code: &mut Code, sum: Fragment, weights: Fragment, walked: Staged<'_>, first: &Expr);

    /// Nothing more is added to this sum. A gradient's may not be looked at before.
    fn settle(&self, _: &mut Code, _sum: Fragment) {}

    /// Until all that was started has finished, but for the last `pending`. These fragments are then ready.
    fn wait(&self, _: &mut Code, _pending: usize, _ready: &[Fragment]) {}

    /// Stores a sum, which has the features from `first` on. `spare` is as wide as all of them, and no longer in use.
    fn store(&self, code: &mut Code, sum: Fragment, to: &Rows, first: &Expr, spare: Buffer);
}
