//! The sizes and strides in a kernel's text: written out, or in a general kernel read from its parameters.

use crate::ir::{
    index::{Index, Reg},
    kernel::Kernel,
};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// So many fit every GPU's parameters. Any further ones are written out.
const MOST: usize = 1024;

/// What a number is. Equal uses share a parameter, so that the compiler sees equal addresses as equal.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Use {
    /// The coefficient of an index's term, or past its last term the constant.
    Term(Index, usize),
    /// What an index is divided by, or must be less than.
    Bound(Index, i64),
    /// The size that this register's index is checked against.
    Checked(Reg),
    /// A register's constant, such as the count of a mean, and which word of it.
    Constant(Reg, usize),
    Columns,
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code, reason = "CUDA's grid has two axes"))]
    ColumnTiles,
}

pub(super) struct Numbers {
    is_dynamic: bool,
    places: RefCell<FxHashMap<Use, usize>>,
    list: RefCell<Vec<i64>>,
}

impl Numbers {
    pub fn new(kernel: &Kernel) -> Numbers {
        Numbers { is_dynamic: kernel.is_dynamic(), places: RefCell::default(), list: RefCell::default() }
    }

    /// The number's place among the parameters, unless it is to be written out.
    pub fn place(&self, number: i64, what: impl FnOnce() -> Use) -> Option<usize> {
        let mut list = self.list.borrow_mut();
        (self.is_dynamic && list.len() < MOST).then(|| {
            *self.places.borrow_mut().entry(what()).or_insert_with(|| {
                list.push(number);
                list.len() - 1
            })
        })
    }

    pub fn list(&self) -> Vec<i64> {
        self.list.borrow().clone()
    }
}
