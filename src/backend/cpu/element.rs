//! Moves elements between memory, where they have their dtype, and tiles, where they have one of five lane types.

use super::{
    math::{from_bf16, from_f16, to_bf16, to_f16},
    simd::{next_vector, prefetch, widest},
    transpose::transpose,
};
use crate::{
    dtype::{DType, with_element},
    ir::op::Merge,
};
use half::{bf16, f16};
use std::{hint::select_unpredictable, mem::MaybeUninit, ptr, slice};

/// The most bytes of a run that are asked for ahead of a gather or a scatter, and about how many are on their way.
const PREFETCHED_BYTES: usize = 256;
const BYTES_AHEAD: usize = 1536;
/// The runs that are listed at once.
const LISTED_RUNS: usize = 256;

/// Evaluates the body with `$lane` as the type that tiles of a dtype hold.
macro_rules! with_lane {
    ($dtype:expr, $lane:ident => $body:expr) => {
        match $dtype {
            DType::Bool => with_lane!(@as u8, $lane, $body),
            DType::F8E4M3 | DType::F8E5M2 => unreachable!("a kernel has their bytes"),
            DType::U64 => with_lane!(@as u64, $lane, $body),
            DType::F64 => with_lane!(@as f64, $lane, $body),
            DType::F16 | DType::BF16 | DType::F32 => with_lane!(@as f32, $lane, $body),
            DType::U8 | DType::U16 | DType::U32 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                with_lane!(@as i64, $lane, $body)
            }
        }
    };
    (@as $rust:ty, $lane:ident, $body:expr) => {{
        type $lane = $rust;
        $body
    }};
}

pub(super) use with_lane;

pub(super) fn lane_size(dtype: DType) -> usize {
    with_lane!(dtype, Lane => size_of::<Lane>())
}

trait Stored: Copy {
    type Lane: Copy;
    fn widen(self) -> Self::Lane;
    fn narrow(lane: Self::Lane) -> Self;
    fn plus(self, lane: Self::Lane) -> Self;
}

macro_rules! stored {
    ($($element:ty),+ => $lane:ty: $widen:expr, $narrow:expr, $add:expr) => {$(
        impl Stored for $element {
            type Lane = $lane;
            #[inline(always)]
            fn widen(self) -> $lane {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(lane: $lane) -> Self {
                $narrow(lane)
            }
            fn plus(self, lane: $lane) -> Self {
                Self::narrow($add(self.widen(), lane))
            }
        }
    )+};
}

stored!(bool => u8: Into::into, |lane| lane != 0, u8::max);
stored!(u8, u16, u32, i8, i16, i32, i64 => i64: Into::into, |lane| lane as Self, i64::wrapping_add);
stored!(u64 => u64: Into::into, std::convert::identity, u64::wrapping_add);
stored!(f16 => f32: from_f16, to_f16, std::ops::Add::add);
stored!(bf16 => f32: from_bf16, to_bf16, std::ops::Add::add);
stored!(f32 => f32: Into::into, std::convert::identity, std::ops::Add::add);
stored!(f64 => f64: Into::into, std::convert::identity, std::ops::Add::add);

/// `count` runs of `len` elements that are `step` apart.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub count: usize,
    pub len: usize,
    /// How far apart the runs' first lanes are.
    pub pitch: usize,
    pub step: i64,
    pub first: i64,
    pub per_run: i64,
    /// If not null, what each run adds to `first`, in place of `per_run`.
    pub starts: *const i64,
    /// If not null, whether each run is stored.
    pub mask: *const u8,
}

impl Runs {
    pub fn one(first: i64, len: usize, step: i64) -> Runs {
        Runs { count: 1, len, pitch: len, step, first, per_run: 0, starts: ptr::null(), mask: ptr::null() }
    }

    /// A run for each row, or one for all if the rows follow one another evenly.
    #[inline]
    pub fn grid(first: i64, [rows, columns]: [usize; 2], [per_row, per_column]: [i64; 2]) -> Runs {
        match columns {
            1 => Runs::one(first, rows, per_row),
            _ if per_row == per_column * columns as i64 => Runs::one(first, rows * columns, per_column),
            _ => Runs { count: rows, per_run: per_row, ..Runs::one(first, columns, per_column) },
        }
    }

    #[inline(always)]
    pub unsafe fn start(&self, run: usize) -> isize {
        let own = match self.starts.is_null() {
            true => run as i64 * self.per_run,
            // SAFETY: the caller vouches for a start for each run.
            false => unsafe { self.starts.add(run).read() },
        };
        (self.first + own) as isize
    }

    #[inline(always)]
    unsafe fn is_stored(&self, run: usize) -> bool {
        // SAFETY: the caller vouches for a mask for each run.
        self.mask.is_null() || unsafe { self.mask.add(run).read() } != 0
    }

    /// Calls `visit(run, its first element)` for each run that is stored, in order.
    #[inline(always)]
    unsafe fn each<T>(&self, memory: *mut T, mut visit: impl FnMut(usize, *mut T)) {
        // Runs that an array places lie where the processor cannot guess.
        let bytes = PREFETCHED_BYTES.min(self.len * size_of::<T>());
        let is_scattered = self.count > 1 && !self.starts.is_null();
        let ahead = if is_scattered { BYTES_AHEAD / bytes.max(64) } else { 0 };
        let mut list = [MaybeUninit::uninit(); LISTED_RUNS];
        for first in (0..self.count).step_by(LISTED_RUNS) {
            // SAFETY: the caller vouches for the runs.
            let list = unsafe { self.list(first, &mut list) };
            for at in 0..list.len() + ahead {
                if let Some(&(_, start)) = list.get(at).filter(|_| is_scattered) {
                    let start = memory.wrapping_offset(start);
                    (0..bytes).step_by(64).for_each(|byte| prefetch(start.wrapping_byte_add(byte).cast()));
                }
                if let Some(&(run, start)) = list.get(at.wrapping_sub(ahead)) {
                    visit(run, memory.wrapping_offset(start));
                }
            }
        }
    }

    /// The stored runs among the next few, with their starts. It has no branch, as a scatter's mask follows no pattern.
    #[inline]
    unsafe fn list<'a>(&self, first: usize, list: &'a mut [MaybeUninit<(usize, isize)>]) -> &'a [(usize, isize)] {
        let mut len = 0;
        // SAFETY: the caller vouches for the runs, and each entry below the length was written.
        unsafe {
            for run in first..self.count.min(first + list.len()) {
                list[len].write((run, self.start(run)));
                len += usize::from(self.is_stored(run));
            }
            list[..len].assume_init_ref()
        }
    }
}

/// `(lanes, memory, runs)`: moves lanes to or from memory.
pub(super) type Transfer = unsafe fn(*mut u8, *mut u8, &Runs);

pub(super) fn loader(dtype: DType) -> Transfer {
    if dtype == DType::F32 { load_transposing } else { with_element!(dtype, T => load::<T>) }
}

/// Strided runs that start side by side are the columns of a matrix.
unsafe fn load_transposing(lanes: *mut u8, memory: *mut u8, runs: &Runs) {
    // SAFETY: as a transfer's caller vouches.
    unsafe {
        if runs.step <= 1 || runs.len.min(runs.count) < 8 {
            return load::<f32>(lanes, memory, runs);
        }
        let mut run = 0;
        while run < runs.count {
            let start = runs.start(run);
            let columns =
                (run..runs.count).take_while(|&next| runs.start(next) == start + (next - run) as isize).count();
            let (from, to) = (memory.cast::<f32>().offset(start), lanes.cast::<f32>().add(run * runs.pitch));
            transpose((from, runs.step as isize), (to, runs.pitch as isize), [runs.len, columns]);
            run += columns;
        }
    }
}

pub(super) fn storer(dtype: DType, merge: Merge) -> Transfer {
    match merge {
        Merge::Replace => with_element!(dtype, T => |lanes, memory, runs| {
            // SAFETY: as a transfer's caller vouches.
            unsafe { store(lanes, memory, runs, |_, lane| T::narrow(lane)) }
        }),
        Merge::Add => with_element!(dtype, T => |lanes, memory, runs| {
            // SAFETY: likewise.
            unsafe { store(lanes, memory, runs, |element: *mut T, lane| element.read().plus(lane)) }
        }),
        Merge::Max => |lanes, memory, runs| {
            // A choice of the old element would be compiled to a masked store, which is slow on AMD's processors.
            let greater = |old: f32, new: f32| {
                let nan = select_unpredictable(new.is_nan() & !old.is_nan(), f32::NAN.to_bits(), 0);
                f32::from_bits(if new > old { new } else { old }.to_bits() | nan)
            };
            // SAFETY: likewise.
            unsafe { store(lanes, memory, runs, |element: *mut f32, lane| greater(element.read(), lane)) }
        },
    }
}

unsafe fn load<T: Stored>(lanes: *mut u8, memory: *mut u8, &runs: &Runs) {
    let (Runs { count, len, pitch, step, .. }, lanes, memory) = (runs, lanes.cast::<T::Lane>(), memory.cast::<T>());
    // SAFETY: the caller vouches for both ranges.
    widest(
        #[inline(always)]
        move || unsafe {
            let read = |at: isize| memory.offset(at).read().widen();
            if pitch == 1 {
                return (0..count).for_each(|run| lanes.add(run).write(read(runs.start(run))));
            }
            if step == 1 {
                return runs.each(
                    memory,
                    #[inline(always)]
                    |run, first| update(lanes.add(run * pitch), first, len, |_, element| element.widen()),
                );
            }
            for run in 0..count {
                let (start, lanes) = (runs.start(run), lanes.add(run * pitch));
                match step {
                    0 => slice::from_raw_parts_mut(lanes, len).fill(read(start)),
                    _ => (0..len).for_each(|at| lanes.add(at).write(read(start + at as isize * step as isize))),
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn store<T: Stored>(
    lanes: *mut u8,
    memory: *mut u8,
    &runs: &Runs,
    stored: impl Fn(*mut T, T::Lane) -> T + Copy,
) {
    let (Runs { count, len, pitch, step, .. }, lanes, memory) = (runs, lanes.cast::<T::Lane>(), memory.cast::<T>());
    // SAFETY: the caller vouches for both ranges.
    widest(
        #[inline(always)]
        move || unsafe {
            if pitch == 1 {
                return (0..count).filter(|&run| runs.is_stored(run)).for_each(|run| {
                    let element = memory.offset(runs.start(run));
                    element.write(stored(element, lanes.add(run).read()));
                });
            }
            if step == 1 {
                return runs.each(
                    memory,
                    #[inline(always)]
                    |run, first| update(first, lanes.add(run * pitch), len, stored),
                );
            }
            for run in (0..count).filter(|&run| runs.is_stored(run)) {
                let (first, lanes) = (memory.offset(runs.start(run)), lanes.add(run * pitch));
                for at in 0..len {
                    let element = first.offset(at as isize * step as isize);
                    element.write(stored(element, lanes.add(at).read()));
                }
            }
        },
    );
}

/// Sets each of the target's elements from the source's. The two are apart, or the same.
#[inline(always)]
unsafe fn update<A: Copy, B>(target: *mut B, source: *const A, len: usize, new: impl Fn(*mut B, A) -> B) {
    // A vector at a time, which suits short runs better than the compiler's unrolled loop.
    const LANES: usize = 16;
    let whole = len / LANES * LANES;
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        for start in (0..whole).step_by(LANES) {
            let (target, sources) = (target.add(start), source.add(start).cast::<[A; LANES]>().read());
            target.cast::<[B; LANES]>().write(std::array::from_fn(|at| new(target.add(at), sources[at])));
            next_vector();
        }
        for at in 0..len % LANES {
            target.add(whole + at).write(new(target.add(whole + at), source.add(whole + at).read()));
        }
    }
}
