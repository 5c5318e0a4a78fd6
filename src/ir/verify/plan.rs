//! The plan: each step stays within its buffers, no two live buffers overlap, and conflicting accesses are ordered.
//!
//! It follows the steps, noting which buffer is in each span of memory and which steps have used it.

use super::{Verdict, view_within};
use crate::{
    dtype::DType,
    ir::{
        kernel::{Definition, Effect, Instr, Kernel, Uniformity},
        plan::{Allocation, Item, Plan, Region, Slice, Work},
    },
    memory::ALIGNMENT,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

impl Work {
    /// `sizes` has each buffer's bytes.
    pub fn verify(&self, sizes: &[usize]) -> Verdict {
        // The buffer's elements, counted from the slice's first.
        let bounds = |slice: Slice, dtype: DType| {
            let bytes = sizes.get(slice.buffer).filter(|_| slice.offset.is_multiple_of(dtype.size()));
            let bytes = bytes.ok_or_else(|| format!("no {dtype} starts at {slice}"))?;
            let [first, length] = [slice.offset, *bytes].map(|bytes| (bytes / dtype.size()) as i64);
            Ok::<_, String>(-first..length - first)
        };
        match self {
            Work::Kernel(kernel, items) => {
                kernel.verify()?;
                items.iter().try_for_each(|Item { extent, arguments }| {
                    ensure!(arguments.len() == kernel.arguments.len(), "an item has {} arguments", arguments.len());
                    let each = arguments.iter().zip(&kernel.arguments).map(|(&slice, &dtype)| bounds(slice, dtype));
                    kernel.verify_item(*extent, &each.collect::<Result<Vec<_>, _>>()?)
                })
            }
            Work::Call(call) => {
                call.inputs.iter().chain(&call.outputs).try_for_each(|operand| {
                    let bounds = bounds(operand.slice, operand.dtype)?;
                    view_within(&operand.shape, &operand.strides, -bounds.start, (bounds.end - bounds.start) as usize)
                        .map_err(|fault| format!("{operand}: {fault}"))
                })?;
                call.region.iter().try_for_each(|Region { kernel, rows, arguments, .. }| {
                    kernel.verify()?;
                    ensure!(!kernel.reduces_rows(), "a region reduces");
                    let all = 0..(rows * kernel.domain.columns().unwrap_or(1)) as i64;
                    let each = arguments.iter().zip(&kernel.arguments);
                    let each = each.map(|(slice, &dtype)| slice.map_or(Ok(all.clone()), |slice| bounds(slice, dtype)));
                    kernel.verify_item(*rows, &each.collect::<Result<Vec<_>, _>>()?)
                })
            }
        }
    }
}

impl Plan {
    /// `released` says by input whether it may be written over.
    pub fn verify(&self, released: &[bool]) -> Verdict {
        let mut memory = Memory::new(self, released)?;
        for (id, step) in self.steps.iter().enumerate() {
            let verdict = step.work.verify(&self.buffer_sizes).and_then(|()| memory.run(id, &step.work));
            verdict.map_err(|fault| format!("step {id}: {fault}"))?;
        }
        memory.holds_outputs()?;
        if let Some(signal) = self.signal {
            let writer = memory.buffers.get(signal.slice.buffer).and_then(|buffer| buffer.writer);
            ensure!(writer == Some(signal.step), "the signal does not follow its buffer's last writer");
        }
        Ok(())
    }
}

/// Memory that overlaps no other block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Block {
    Input(usize),
    Scalar(usize),
    Output(usize),
    Slab,
    Arena,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Span {
    block: Block,
    start: usize,
    end: usize,
}

#[derive(Clone, Default)]
struct Buffer {
    is_born: bool,
    overwritten_by: Option<usize>,
    writer: Option<usize>,
    /// Since it was last written.
    readers: Vec<usize>,
}

struct Memory<'a> {
    plan: &'a Plan,
    released: &'a [bool],
    /// By buffer.
    spans: Vec<Span>,
    buffers: Vec<Buffer>,
    /// By its start, each piece of memory that has been used: its end, and the buffer that was there last.
    pieces: BTreeMap<(Block, usize), (usize, usize)>,
    /// By step, a bit for each that it waits for, however indirectly. A chain, as every long plan is, needs none.
    ancestors: Option<Vec<Vec<u64>>>,
}

impl<'a> Memory<'a> {
    fn new(plan: &'a Plan, released: &'a [bool]) -> Result<Memory<'a>, String> {
        ensure!(plan.allocations.len() == plan.buffer_sizes.len(), "a buffer has no size or no allocation");
        let slab = plan.outputs.iter().filter_map(|output| Some(output.slab_offset? + output.bytes)).max();
        let span = |buffer: usize| {
            let in_output = |output: usize, offset: usize| match plan.outputs.get(output) {
                Some(own) if own.donor.is_none() => match own.slab_offset.zip(slab) {
                    Some((start, slab)) => (Block::Slab, start + offset, Some(slab)),
                    None => (Block::Output(output), offset, Some(own.bytes)),
                },
                _ => (Block::Output(output), offset, None),
            };
            let (block, start, room) = match plan.allocations[buffer] {
                Allocation::Input(index) => (Block::Input(index), 0, released.get(index).map(|_| usize::MAX >> 1)),
                Allocation::Scalar(index) => (Block::Scalar(index), 0, Some(size_of::<u64>())),
                Allocation::Arena(offset) => (Block::Arena, offset, Some(plan.arena_bytes)),
                Allocation::Output(output) => in_output(output, 0),
                Allocation::Borrowed { output, offset } => in_output(output, offset),
            };
            let end = start + plan.buffer_sizes[buffer];
            let fits = room.is_some_and(|room| end <= room.next_multiple_of(ALIGNMENT));
            ensure!(fits, "b{buffer} does not fit in {}", plan.allocations[buffer]);
            Ok(Span { block, start, end })
        };
        let spans: Vec<Span> = (0..plan.allocations.len()).map(span).collect::<Result<_, _>>()?;
        let (buffers, pieces) = (vec![Buffer::default(); spans.len()], BTreeMap::new());
        let ancestors = if plan.is_chain() { None } else { Some(ancestors(plan)?) };
        Ok(Memory { plan, released, spans, buffers, pieces, ancestors })
    }

    fn run(&mut self, step: usize, work: &Work) -> Verdict {
        let accesses = work.accesses();
        let mut reads: FxHashMap<usize, usize> = FxHashMap::default();
        for (slice, _) in accesses.iter().filter(|access| !access.1) {
            *reads.entry(slice.buffer).or_default() += 1;
            self.read(step, slice.buffer)?;
        }
        let mut written = FxHashSet::default();
        for (at, &(slice, _)) in accesses.iter().enumerate().filter(|(_, access)| access.1) {
            ensure!(written.insert((slice.buffer, slice.offset)), "it writes {slice} twice");
            for former in self.write(step, slice.buffer)?.into_iter().filter(|former| reads.contains_key(former)) {
                let is_in_place = reads[&former] == 1
                    && match work {
                        Work::Kernel(kernel, items) => {
                            let count = kernel.arguments.len();
                            self.is_in_place(kernel, &items[at / count], at % count, former)
                        }
                        Work::Call(call) => {
                            call.addend() == Some(Slice { buffer: former, ..slice })
                                && self.spans[former] == self.spans[slice.buffer]
                        }
                    };
                ensure!(is_in_place, "it writes {slice} over b{former}, which it reads elsewhere");
            }
        }
        Ok(())
    }

    fn read(&mut self, step: usize, buffer: usize) -> Verdict {
        let span = self.spans[buffer];
        if !self.buffers[buffer].is_born && span.start < span.end {
            match self.pieces.get_mut(&(span.block, span.start)) {
                // A copy that would be made in place has no step: its buffer takes over its source's elements.
                Some((_, source)) if self.spans[*source] == span && self.buffers[*source].overwritten_by.is_none() => {
                    self.buffers[buffer] = std::mem::take(&mut self.buffers[*source]);
                    self.buffers[*source] = Buffer { is_born: true, overwritten_by: Some(buffer), ..Buffer::default() };
                    *source = buffer;
                }
                None if matches!(span.block, Block::Input(_) | Block::Scalar(_)) => drop(self.occupy(buffer)),
                _ => return Err(format!("it reads b{buffer}, which nothing has written")),
            }
        }
        self.is_intact(buffer)?;
        self.waits(step, self.buffers[buffer].writer, buffer)?;
        self.buffers[buffer].readers.push(step);
        Ok(())
    }

    /// Gives the buffers that were in that memory, which may be this one.
    fn write(&mut self, step: usize, buffer: usize) -> Result<Vec<usize>, String> {
        let is_writable = match self.spans[buffer].block {
            Block::Input(index) => self.released[index],
            Block::Scalar(_) => false,
            Block::Output(_) | Block::Slab | Block::Arena => true,
        };
        ensure!(is_writable, "it writes over {}, which is not the plan's", self.plan.allocations[buffer]);
        self.is_intact(buffer)?;
        let formers = if self.buffers[buffer].is_born { vec![buffer] } else { self.occupy(buffer) };
        for &former in &formers {
            let Buffer { writer, readers, .. } = &self.buffers[former];
            self.waits(step, readers.iter().copied().chain(*writer), former)?;
            if former != buffer {
                ensure!(*writer != Some(step), "it writes both b{former} and b{buffer}, which overlap");
                self.buffers[former].overwritten_by.get_or_insert(buffer);
            }
        }
        self.buffers[buffer] = Buffer { is_born: true, writer: Some(step), ..Buffer::default() };
        Ok(formers)
    }

    /// Puts the buffer in its memory, and gives those that were there last.
    fn occupy(&mut self, buffer: usize) -> Vec<usize> {
        let Span { block, start, end } = self.spans[buffer];
        self.buffers[buffer].is_born = true;
        if start == end {
            return Vec::new();
        }
        let before_end = self.pieces.range((block, 0)..(block, end)).rev();
        let overlapped = before_end.take_while(|(_, piece)| piece.0 > start).map(|(key, piece)| (key.1, *piece));
        let overlapped: Vec<(usize, (usize, usize))> = overlapped.collect();
        for &(from, (to, former)) in &overlapped {
            self.pieces.remove(&(block, from));
            let rests = [(from, start), (end, to)].into_iter().filter(|(from, to)| from < to);
            self.pieces.extend(rests.map(|(from, to)| ((block, from), (to, former))));
        }
        self.pieces.insert((block, start), (end, buffer));
        overlapped.into_iter().map(|(_, (_, former))| former).collect()
    }

    fn is_intact(&self, buffer: usize) -> Verdict {
        match self.buffers[buffer].overwritten_by {
            Some(other) => Err(format!("b{buffer} overlaps b{other} while both are live")),
            None => Ok(()),
        }
    }

    fn waits(&self, step: usize, users: impl IntoIterator<Item = usize>, buffer: usize) -> Verdict {
        let Some(ancestors) = &self.ancestors else { return Ok(()) };
        match users.into_iter().find(|user| ancestors[step][user / 64] >> (user % 64) & 1 == 0) {
            Some(user) => Err(format!("it does not wait for step {user}, which uses b{buffer}")),
            None => Ok(()),
        }
    }

    /// Whether the item loads each element of `source` only for the store that overwrites it, or once for the row
    /// before a reduction that all its threads wait for.
    fn is_in_place(&self, kernel: &Kernel, item: &Item, target: usize, source: usize) -> bool {
        let read = item.arguments.iter().position(|slice| slice.buffer == source);
        let store = kernel.stores.iter().find(|store| store.argument == target);
        let Some((read, store)) = read.zip(store) else { return false };
        let first = |at: usize| self.spans[item.arguments[at].buffer].start + item.arguments[at].offset;
        let is_safe = |value: &Definition| match &value.instr {
            Instr::Load { argument, address } if *argument == read && *address != store.address => {
                (value.uniformity, value.phase) == (Uniformity::Row, 0) && kernel.reduces_rows()
            }
            _ => true,
        };
        (first(read), kernel.arguments[read].size()) == (first(target), kernel.arguments[target].size())
            && matches!(store.effect, Effect::Element | Effect::Row)
            && kernel.values.iter().all(is_safe)
    }

    /// Checks that each output ends up whole in its memory.
    fn holds_outputs(&self) -> Verdict {
        let mut donors = FxHashSet::default();
        for (at, output) in self.plan.outputs.iter().enumerate().filter(|(_, output)| output.bytes > 0) {
            let start = match (output.donor, output.slab_offset) {
                (Some(input), _) => {
                    let is_free = self.released.get(input) == Some(&true) && donors.insert(input);
                    ensure!(is_free, "output {at} takes input {input}, which is not free");
                    continue;
                }
                (None, Some(offset)) => (Block::Slab, offset),
                (None, None) => (Block::Output(at), 0),
            };
            let is_whole = self.pieces.get(&start).is_some_and(|&(end, buffer)| {
                self.plan.allocations[buffer] == Allocation::Output(at) && end - start.1 == output.bytes
            });
            ensure!(is_whole, "output {at} is not the last to be written in its memory");
        }
        Ok(())
    }
}

/// Each step counts among its own.
fn ancestors(plan: &Plan) -> Result<Vec<Vec<u64>>, String> {
    let mut ancestors: Vec<Vec<u64>> = Vec::new();
    for (id, step) in plan.steps.iter().enumerate() {
        let mut own = vec![0; id / 64 + 1];
        own[id / 64] = 1 << (id % 64);
        for &earlier in &step.after {
            ensure!(earlier < id, "step {id} waits for step {earlier}, which is not before it");
            own.iter_mut().zip(&ancestors[earlier]).for_each(|(own, theirs)| *own |= theirs);
        }
        ancestors.push(own);
    }
    Ok(ancestors)
}
