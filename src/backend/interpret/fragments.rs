//! Cooperative matrices. A subgroup's fragments lie one after another, each row by row.

use super::{
    memory::{Location, Stamp, Value},
    threads::Workgroup,
};
use crate::{
    dtype::DType,
    ir::{
        gpu::Matrices,
        loops::{Caching, Expr, Fragment, MatrixOp, Memory, Square, VariableId, Write},
    },
};

fn variable_of(fragment: &Expr) -> VariableId {
    let Expr::Read(variable, _) = fragment else { unreachable!("a fragment is a variable") };
    *variable
}

impl Workgroup<'_> {
    /// `threads` are those that get here, in order.
    pub(super) fn matrix(&mut self, op: &MatrixOp, threads: &[usize]) -> Result<(), String> {
        let (MatrixOp::Zero(own)
        | MatrixOp::Load(own, _)
        | MatrixOp::Store(own, _)
        | MatrixOp::MultiplyAdd { sum: own, .. }) = op;
        let fragment = self.loops.variables[variable_of(own)].fragment.ok_or("the variable is no fragment")?;
        let Matrices { size, subgroup } = fragment.shape;
        for threads in threads.chunks(subgroup) {
            let first = threads[0];
            if !first.is_multiple_of(subgroup) || threads.get(subgroup - 1) != Some(&(first + subgroup - 1)) {
                return Err("a part of a subgroup skips it".to_owned());
            }
            let mut values = self.elements(own, first, size)?.to_vec();
            match op {
                MatrixOp::Zero(_) => values.fill(Value { bits: 0, is_defined: true }),
                MatrixOp::Load(_, square) => {
                    for (value, (location, dtype, stamp)) in
                        values.iter_mut().zip(self.square(square, fragment, threads)?)
                    {
                        *value = self.memories.load(location, dtype, Stamp { thread: usize::MAX, ..stamp });
                    }
                }
                MatrixOp::Store(_, square) => {
                    for (value, (location, dtype, stamp)) in values.iter().zip(self.square(square, fragment, threads)?)
                    {
                        // Nobody knows which thread writes an element, so it races with them all.
                        let stamp = Stamp { thread: self.loops.threads + first, ..stamp };
                        self.memories.store(location, dtype, stamp, Write::Own(Caching::Kept), *value)?;
                    }
                }
                MatrixOp::MultiplyAdd { left, right, .. } => {
                    let left = self.elements(left, first, size)?.to_vec();
                    add_products(&mut values, &left, self.elements(right, first, size)?, size);
                }
            }
            self.elements(own, first, size)?.copy_from_slice(&values);
        }
        Ok(())
    }

    /// Of the subgroup that starts at this thread.
    fn elements(&mut self, fragment: &Expr, thread: usize, size: usize) -> Result<&mut [Value], String> {
        let place = match fragment {
            Expr::Read(_, Some(at)) => self.number(at, thread)?.bits as usize,
            _ => 0,
        };
        let start = thread * self.size(variable_of(fragment)) + place * size * size;
        Ok(&mut self.variables[variable_of(fragment)][start..][..size * size])
    }

    /// Where each element is, row by row.
    fn square(
        &mut self,
        square: &Square,
        Fragment { role, shape: Matrices { size, .. } }: Fragment,
        threads: &[usize],
    ) -> Result<Vec<(Location, DType, Stamp)>, String> {
        let first = self.number(&square.first, threads[0])?;
        for &thread in threads {
            if self.number(&square.first, thread)?.bits != first.bits {
                return Err("the threads of a subgroup name different squares".to_owned());
            }
        }
        if !(first.bits * role.dtype().size() as u64).is_multiple_of(16) {
            return Err(format!("no square starts at element {}", first.bits));
        }
        let locate = |at: usize| {
            let (line, place) = if square.is_transposed { (at % size, at / size) } else { (at / size, at % size) };
            let element = Value { bits: first.bits.wrapping_add((line * square.pitch + place) as u64), ..first };
            self.locate(Memory::Shared(square.array, role.dtype()), element, [0, 1], threads[0])
        };
        (0..size * size).map(locate).collect()
    }
}

fn add_products(sums: &mut [Value], left: &[Value], right: &[Value], size: usize) {
    let float = |value: Value| f32::from_bits(value.bits as u32);
    for (at, sum) in sums.iter_mut().enumerate() {
        for step in 0..size {
            let (a, b) = (left[at / size * size + step], right[step * size + at % size]);
            let bits = (float(*sum) + float(a) * float(b)).to_bits().into();
            *sum = Value { bits, is_defined: sum.is_defined && a.is_defined && b.is_defined };
        }
    }
}
