//! Prints a kernel as source for a GPU. Pure, so it is tested with none.

mod cuda;
mod expression;
mod schedule;

pub(crate) use cuda::{Generated, Word, generate};
pub(crate) use schedule::RESIDENT_ROW;
