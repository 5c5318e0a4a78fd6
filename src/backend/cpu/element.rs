//! Moves elements between memory, where they have their dtype, and tiles, where they have one of five lane types.

use crate::{DType, dtype::with_element};
use half::{bf16, f16};

/// Evaluates the body with `$lane` as the type that tiles of a dtype hold.
macro_rules! with_lane {
    ($dtype:expr, $lane:ident => $body:expr) => {
        match $dtype {
            DType::Bool => with_lane!(@as u8, $lane, $body),
            DType::U64 => with_lane!(@as u64, $lane, $body),
            DType::F64 => with_lane!(@as f64, $lane, $body),
            DType::F16 | DType::BF16 | DType::F32 => with_lane!(@as f32, $lane, $body),
            _ => with_lane!(@as i64, $lane, $body),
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
    ($($element:ty),+ => $lane:ty: $narrow:expr, $add:expr) => {$(
        impl Stored for $element {
            type Lane = $lane;
            fn widen(self) -> $lane {
                self.into()
            }
            fn narrow(lane: $lane) -> Self {
                $narrow(lane)
            }
            fn plus(self, lane: $lane) -> Self {
                Self::narrow($add(self.widen(), lane))
            }
        }
    )+};
}

stored!(bool => u8: |lane| lane != 0, u8::max);
stored!(u8, u16, u32, i8, i16, i32, i64 => i64: |lane| lane as Self, i64::wrapping_add);
stored!(u64 => u64: std::convert::identity, u64::wrapping_add);
stored!(f16, bf16 => f32: Self::from_f32, std::ops::Add::add);
stored!(f32 => f32: std::convert::identity, std::ops::Add::add);
stored!(f64 => f64: std::convert::identity, std::ops::Add::add);

/// `(lanes, memory, step, count)`: moves `count` lanes to or from elements that are `step` apart.
pub(super) type Transfer = unsafe fn(*mut u8, *mut u8, isize, usize);

pub(super) fn loader(dtype: DType) -> Transfer {
    with_element!(dtype, T => load::<T>)
}

pub(super) fn storer(dtype: DType, add: bool) -> Transfer {
    with_element!(dtype, T => if add { store::<T, true> } else { store::<T, false> })
}

unsafe fn load<T: Stored>(lanes: *mut u8, memory: *mut u8, step: isize, count: usize) {
    let memory = memory.cast::<T>();
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        let lanes = std::slice::from_raw_parts_mut(lanes.cast::<T::Lane>(), count);
        match step {
            0 => lanes.fill(memory.read().widen()),
            1 => lanes.iter_mut().enumerate().for_each(|(at, lane)| *lane = memory.add(at).read().widen()),
            _ => lanes.iter_mut().zip(0..).for_each(|(lane, at)| *lane = memory.offset(at * step).read().widen()),
        }
    }
}

unsafe fn store<T: Stored, const ADD: bool>(lanes: *mut u8, memory: *mut u8, step: isize, count: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        let put = |at: isize, lane: T::Lane| {
            let element = memory.cast::<T>().offset(at);
            element.write(if ADD { element.read().plus(lane) } else { T::narrow(lane) });
        };
        let lanes = std::slice::from_raw_parts(lanes.cast::<T::Lane>(), count).iter().zip(0..);
        match step {
            1 => lanes.for_each(|(&lane, at)| put(at, lane)),
            _ => lanes.for_each(|(&lane, at)| put(at * step, lane)),
        }
    }
}
