//! What a schedule is given, and how a launch finds its tensors.
//!
//! Addresses and extents are parameters, so one compiled kernel serves many tensors. With pointers one launch does too:
//! each workgroup finds its item in a table.

use super::{
    arithmetic::less,
    code::{Code, Word, Writer},
    locality::Locality,
};
use crate::{
    dtype::DType,
    ir::{
        index::{Atom, Index},
        kernel::{Instr, Kernel, Uniformity},
        loops::{Argument, Expr, Loops, Statement},
        plan::{Allocation, Item, Plan},
    },
};

/// The most lanes that a vector has.
pub(super) const MOST_LANES: usize = 8;

/// All that a schedule depends on, of one launch.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Task<'a> {
    pub kernel: &'a Kernel,
    /// By item.
    pub extents: Vec<usize>,
    pub arguments: Vec<Pointer>,
    pub locality: Locality,
    /// It stores over something that all the threads of a row load.
    pub overwrites_a_shared_read: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Pointer {
    argument: Argument,
    /// All the items pass the same.
    is_common: bool,
    /// A bit for each remainder that an item's first element has by [`MOST_LANES`].
    remainders: u8,
}

/// A workgroup's place in its launch.
pub(super) struct Entry {
    /// Its number among those of its item.
    pub workgroup: Expr,
    pub extent: Expr,
}

impl<'a> Task<'a> {
    pub fn new(kernel: &'a Kernel, items: &[Item], plan: &Plan, locality: Locality) -> Task<'a> {
        let allocation = |item: &Item, argument: usize| plan.allocations[item.arguments[argument].buffer];
        let pointer = |(argument, (&dtype, is_common)): (usize, (&DType, bool))| {
            let remainder = |item: &Item| 1 << (item.arguments[argument].offset / dtype.size() % MOST_LANES);
            let is_scalar = matches!(allocation(&items[0], argument), Allocation::Scalar(_));
            let remainders = items.iter().map(remainder).fold(0, |all, bit| all | bit);
            Pointer { argument: Argument { dtype, is_scalar }, is_common, remainders }
        };
        let is_overwritten = |argument: usize| {
            let stores = |item| kernel.stores.iter().map(move |store| allocation(item, store.argument));
            items.iter().any(|item| stores(item).any(|stored| stored == allocation(item, argument)))
        };
        let mut shared = kernel.values.iter().filter(|value| value.uniformity != Uniformity::Element);
        Task {
            kernel,
            extents: items.iter().map(|item| item.extent).collect(),
            arguments: kernel.arguments.iter().zip(Item::shared(items)).enumerate().map(pointer).collect(),
            locality,
            overwrites_a_shared_read: kernel.reduces_rows()
                && shared.any(|value| matches!(value.instr, Instr::Load { argument, .. } if is_overwritten(argument))),
        }
    }

    /// For a region that a template runs. Each argument comes with the power of two that its address is a multiple of.
    pub fn of_region(
        kernel: &'a Kernel,
        extent: usize,
        arguments: impl Iterator<Item = (Argument, usize)>,
    ) -> Task<'a> {
        let pointer = |(argument, alignment): (Argument, usize)| {
            let possible = (0..MOST_LANES).step_by(alignment / argument.dtype.size());
            Pointer { argument, is_common: true, remainders: possible.map(|remainder| 1 << remainder).sum() }
        };
        let (extents, arguments) = (vec![extent], arguments.map(pointer).collect());
        Task { kernel, extents, arguments, locality: Locality::default(), overwrites_a_shared_read: false }
    }

    /// Whether the element at this address starts a vector in every item.
    pub fn is_aligned(&self, argument: usize, address: i64, lanes: usize) -> bool {
        let occurs = |remainder: &i64| self.arguments[argument].remainders >> remainder & 1 == 1;
        (0..MOST_LANES as i64).filter(occurs).all(|remainder| (remainder + address) % lanes as i64 == 0)
    }

    pub fn code(&self, threads: usize) -> Code {
        let index = if self.needs_64_bits() { DType::I64 } else { DType::I32 };
        Code::new(threads, index, self.arguments.iter().map(|pointer| pointer.argument).collect())
    }

    fn needs_64_bits(&self) -> bool {
        let (kernel, columns) = (self.kernel, self.kernel.domain.columns().unwrap_or(1));
        self.extents.iter().any(|extent| (extent * columns) as i64 > LARGE_INDEX)
            || kernel.values.iter().filter_map(|value| value.instr.index()).any(is_large)
            || kernel.stores.iter().any(|store| is_large(&store.address))
    }

    /// Binds the arguments, and gives the launch's workgroups, of which an item has as many as its extent `needs`.
    pub fn enter(&self, writer: &mut impl Writer, is_reversed: bool, needs: impl Fn(usize) -> usize) -> (Entry, usize) {
        let is_batch = self.extents.len() > 1;
        let (common, own): (Vec<usize>, Vec<usize>) =
            (0..self.arguments.len()).partition(|&at| self.arguments[at].is_common);
        let Code { words, loops: Loops { index, .. } } = writer.code();
        let (index, first_common) = (*index, words.len());
        words.extend(common.iter().map(|&argument| Word::Argument { item: 0, argument }));
        // Each item has the end of its workgroups, its extent, and its own arguments.
        let (table, stride, mut workgroups) = (words.len(), 2 + own.len(), 0);
        for (item, &extent) in self.extents.iter().enumerate() {
            workgroups += needs(extent);
            words.extend([workgroups, extent].map(|number| Word::Number(number as u64)));
            words.extend(own.iter().map(|&argument| Word::Argument { item, argument }));
        }
        if is_batch {
            // So that few lengths of table, and so few kernels, serve any number of items.
            words.resize(words.len().next_power_of_two().max(128), Word::Number(0));
        }

        let field = |item: &Expr, at: usize| item * stride + (table + at);
        let read = |item: &Expr, at: usize| Expr::Parameter(Box::new(field(item, at)), index);
        let workgroup = if is_reversed { Expr::Workgroups - 1 - Expr::Workgroup } else { Expr::Workgroup };
        let (workgroup, item) = if is_batch {
            let last = writer.size_parameter(self.extents.len() - 1);
            let [workgroup, item, last] = [workgroup, Expr::Int(0), last].map(|first| writer.mutable(index, first));
            let body = writer.block(|writer| {
                let middle = writer.name((&item + &last) / 2);
                let is_past = less(&workgroup, read(&middle, 0));
                writer.either(
                    is_past,
                    |writer| writer.set(&last, middle.clone()),
                    |writer| writer.set(&item, &middle + 1),
                );
            });
            writer.push(Statement::While { condition: less(&item, &last), body });
            writer.when(less(0, &item), |writer| writer.set(&workgroup, &workgroup - read(&(&item - 1), 0)));
            (workgroup, item)
        } else {
            (writer.name(workgroup), Expr::Int(0))
        };
        let common = common.into_iter().zip((first_common..).map(Expr::from));
        for (argument, parameter) in common.chain(own.into_iter().zip((2..).map(|at| field(&item, at)))) {
            writer.push(Statement::Bind { argument, parameter });
        }
        writer.push(Statement::LetNextKernelLaunch);
        (Entry { workgroup, extent: writer.name(read(&item, 1)) }, workgroups)
    }
}

/// Leaves room for the last workgroup's overhang.
pub(super) const LARGE_INDEX: i64 = (1 << 31) - (1 << 20);

/// Whether computing it needs 64 bits.
pub(super) fn is_large(index: &Index) -> bool {
    let magnitude = |(atom, coefficient): &(Atom, i64)| {
        let (least, most) = Index::from(atom.clone()).range();
        least.abs().max(most.abs()).max(1) * coefficient.abs()
    };
    let has_large_operand =
        |(atom, _): &(Atom, i64)| atom.operand().is_some_and(|(operand, n)| n > LARGE_INDEX || is_large(operand));
    index.constant.abs() + index.terms.iter().map(magnitude).sum::<i64>() > LARGE_INDEX
        || index.terms.iter().any(has_large_operand)
}
