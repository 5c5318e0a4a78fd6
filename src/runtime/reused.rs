//! Vectors that keep their memory from one step to the next. Asking the allocator for a long one makes it merge all its
//! small free blocks, which the next step's nodes would have taken as they were.

use std::{
    cell::Cell,
    ops::{Deref, DerefMut},
    thread::LocalKey,
};

const KEPT_BYTES: usize = 1 << 20;

pub(super) type Spare<T> = Cell<Vec<T>>;

pub(super) struct Reused<T: 'static>(Vec<T>, &'static LocalKey<Spare<T>>);

impl<T> Reused<T> {
    pub fn new(spare: &'static LocalKey<Spare<T>>, room: usize) -> Reused<T> {
        let mut items = spare.try_with(Cell::take).unwrap_or_default();
        items.reserve(room);
        Reused(items, spare)
    }
}

impl<T> Deref for Reused<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Reused<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> Drop for Reused<T> {
    fn drop(&mut self) {
        self.0.clear();
        if self.0.capacity() * size_of::<T>() <= KEPT_BYTES {
            // A thread that is ending keeps nothing.
            let _ = self.1.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
        }
    }
}
