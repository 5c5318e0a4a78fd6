//! A call's region, run on the patch of its domain that the call has in scratch memory.

use super::{
    super::{parallel::cut, pointer, scratch::with_scratch},
    frame::{Frame, Place},
    geometry::{Geometry, Tile},
    program::Program,
};
use crate::{
    backend::{Bindings, Fault},
    ir::{
        index::{Index, Var},
        kernel::Instr,
        plan::{Region, Slice},
    },
};
use std::{ops::Range, ptr};

pub(in super::super) struct RegionProgram {
    program: Program,
    rows: usize,
    arguments: Vec<Argument>,
    pitch: usize,
}

#[derive(Clone, Copy)]
enum Argument {
    Captured(Slice),
    /// One of a patch's buffers.
    Buffer(usize),
    Unwanted,
}

/// A rectangle of the domain. Each buffer starts with its corner.
pub(in super::super) struct Patch<'a, const N: usize> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub buffers: [&'a mut [f32]; N],
}

impl RegionProgram {
    /// `buffers` pairs each argument that is given or wanted with its buffer, whose rows are `pitch` apart. A result may
    /// overwrite what is given. Patches are at most about `size`, and start at a multiple of `unit` columns.
    pub fn new(
        region: &Region,
        buffers: Vec<(usize, usize)>,
        pitch: usize,
        size: [usize; 2],
        unit: usize,
    ) -> RegionProgram {
        let mut arguments: Vec<Argument> =
            region.arguments.iter().map(|slice| slice.map_or(Argument::Unwanted, Argument::Captured)).collect();
        buffers.into_iter().for_each(|(argument, buffer)| arguments[argument] = Argument::Buffer(buffer));

        let mut kernel = region.kernel.clone();
        let columns = kernel.domain.columns().expect("a region has rows");
        let in_buffer = Index::var(Var::Row, region.rows) * pitch as i64 + Index::var(Var::Column, columns);
        for value in &mut kernel.values {
            if let Instr::Load { argument, address } = &mut value.instr
                && matches!(arguments[*argument], Argument::Buffer(_))
            {
                *address = in_buffer.clone();
            }
        }
        // The elements that only the other stores need are then never computed.
        kernel.stores.retain(|store| matches!(arguments[store.argument], Argument::Buffer(_)));
        kernel.stores.iter_mut().for_each(|store| store.address = in_buffer.clone());
        let program = Program::tiled(&kernel, region.rows, Geometry::of_patches(&kernel, columns, size, unit));
        RegionProgram { program, rows: region.rows, arguments, pitch }
    }

    pub fn host_bytes(&self) -> usize {
        self.program.host_bytes()
    }

    pub fn run<const N: usize>(&self, patch: Patch<'_, N>, bindings: &Bindings, faults: &[Fault]) {
        let Patch { rows, columns, buffers } = patch;
        let (first, reach) = (rows.start * self.pitch + columns.start, (rows.len() - 1) * self.pitch + columns.len());
        let buffers = buffers.map(|buffer| (buffer.as_mut_ptr(), buffer.len()));
        let place = |argument: &Argument| match *argument {
            Argument::Captured(slice) => Place { start: pointer(bindings.address(slice)), first: 0 },
            Argument::Buffer(at) => {
                assert!(reach <= buffers[at].1);
                Place { start: buffers[at].0.cast(), first: first as i64 }
            }
            Argument::Unwanted => Place { start: ptr::null_mut(), first: 0 },
        };
        with_scratch([self.program.bytes.div_ceil(size_of::<f32>())], |[lanes]| {
            let mut frame = Frame::new(&self.program, self.rows, self.arguments.iter().map(place), faults, lanes);
            for columns in cut(columns, self.program.geometry.width) {
                frame.run(&Tile { rows: rows.clone(), columns });
            }
        });
    }
}
