//! A kernel's indices in terms of a thread's vector and its lanes, and which accesses can then move whole vectors.

use super::launch::{MOST_LANES, Task};
use crate::{
    dtype::DType,
    ir::{
        gpu::{Gpu, Vectors},
        index::{Index, Reg, Var},
        kernel::{Effect, Instr, Kernel, Uniformity},
    },
};

pub(super) struct Lanes {
    pub count: usize,
    /// By register: its instruction's index.
    pub indices: Vec<Option<Index>>,
    /// By store.
    pub addresses: Vec<Index>,
    /// By register: whether it may differ among a vector's lanes.
    pub differs: Vec<bool>,
}

/// As many as make the widest element's access 16 bytes, or one if nothing is read or written in order.
pub(super) fn preferred(kernel: &Kernel, gpu: &Gpu) -> usize {
    // Neighbouring threads then add to neighbouring addresses, which the memory system merges.
    if kernel.scatters() {
        return if gpu.adds_vectors && !kernel.is_dynamic() && adds_runs(kernel) { 4 } else { 1 };
    }
    let elements = kernel.values.iter().filter(|value| value.uniformity == Uniformity::Element);
    let loads = elements.filter_map(|value| match &value.instr {
        Instr::Load { argument, address } => {
            // Whether pairs are in order may depend on a size being even, and a dynamic kernel's lanes must not.
            let is_in_order = match kernel.is_dynamic() {
                true => address.steps_by_one(Var::Column),
                false => address.in_lanes(2).along_lanes(|_| false).is_some_and(|(_, step)| step == 1),
            };
            is_in_order.then_some(*argument)
        }
        _ => None,
    });
    let stores = kernel.stores.iter().filter(|store| store.effect == Effect::Element).map(|store| store.argument);
    let widest = loads.chain(stores).map(|argument| kernel.arguments[argument].size()).max();
    widest.map_or(1, |size| if gpu.vectors == Vectors::Four { 4 } else { (16 / size).min(MOST_LANES) })
}

/// Whether it only adds `f32`s, each four of them to neighbouring addresses.
fn adds_runs(kernel: &Kernel) -> bool {
    let lanes = Lanes::along_rows(kernel, 4);
    kernel.stores.iter().zip(&lanes.addresses).all(|(store, address)| {
        matches!(store.effect, Effect::Scatter { mask, merge: crate::ir::op::Merge::Add } if !lanes.differs[mask])
            && kernel.arguments[store.argument] == DType::F32
            && lanes.run(address, 4).is_some()
    })
}

impl Lanes {
    /// Each vector is `count` neighbouring columns.
    pub fn along_rows(kernel: &Kernel, count: usize) -> Lanes {
        // How such a quotient simplifies depends on its divisor's factors, so each would make a dynamic kernel of its own.
        let is_uneven = |index: &Index| {
            index.any(&mut |atom| atom.operand().is_some_and(|(of, n)| n % count as i64 != 0 && of.uses(Var::Column)))
        };
        let split =
            |index: &Index| if kernel.is_dynamic() && is_uneven(index) { index.clone() } else { index.in_lanes(count) };
        Lanes::new(kernel, count, split)
    }

    /// A `Column` that `split` leaves in an index stands for `count · Vector + Lane`.
    pub fn new(kernel: &Kernel, count: usize, split: impl Fn(&Index) -> Index) -> Lanes {
        let indices: Vec<_> = kernel.values.iter().map(|value| value.instr.index().map(&split)).collect();
        let mut differs: Vec<bool> = Vec::new();
        for (value, index) in kernel.values.iter().zip(&indices) {
            let by_index = index.as_ref().is_some_and(|index| index.uses(Var::Lane) || index.uses(Var::Column));
            let by_operand = value.instr.operands().into_iter().any(|operand| differs[operand]);
            differs.push(value.uniformity == Uniformity::Element && (by_index || by_operand));
        }
        Lanes { count, indices, addresses: kernel.stores.iter().map(|store| split(&store.address)).collect(), differs }
    }

    /// The index at the first lane and the step from lane to lane, if that step is constant.
    pub fn progression(&self, index: &Index) -> Option<(Index, i64)> {
        index.along_lanes(|reg| self.differs[reg]).filter(|_| !index.uses(Var::Column))
    }

    /// The index at the first lane, if the lanes count up from there and all but its constant is a multiple of `unit`.
    pub fn run(&self, index: &Index, unit: usize) -> Option<Index> {
        let (first, step) = self.progression(index)?;
        (step == 1 && first.terms.iter().all(|(_, factor)| factor % unit as i64 == 0)).then_some(first)
    }

    /// The first lane's address, if one access can move them all.
    pub fn vector_address(&self, task: &Task<'_>, gpu: &Gpu, argument: usize, address: &Index) -> Option<Index> {
        let size = task.kernel.arguments[argument].size();
        let is_possible = match gpu.vectors {
            Vectors::Bytes16 => self.count * size <= 16 || !task.kernel.writes(argument),
            Vectors::Four => self.count == 4 && size <= 4,
        };
        self.run(address, self.count)
            .filter(|first| is_possible && task.is_aligned(argument, first.constant, self.count))
    }

    /// The argument and the first lane's address, if this register is loaded as a vector.
    pub fn vector_load(&self, task: &Task<'_>, gpu: &Gpu, reg: Reg) -> Option<(usize, Index)> {
        let Instr::Load { argument, .. } = task.kernel.values[reg].instr else { return None };
        Some((argument, self.vector_address(task, gpu, argument, self.indices[reg].as_ref()?)?))
    }
}
