//! Copies to, from and within the GPU, in the stream's order.

use super::driver::{Context, Event, Handle, Outcome, driver};
use crate::memory::Address;

/// The driver puts an upload this small into the command stream itself, which is sooner than the copy engine.
const INLINE_BYTES: usize = 16 << 10;
const SEGMENT_BYTES: usize = 4 << 20;
const SEGMENTS: usize = 4;

/// A ring of pinned memory, through which uploads go without waiting for earlier work.
pub(super) struct Staging {
    context: &'static Context,
    /// Allocated at their first use, each with the end of its last copy.
    segments: [Option<(Handle<*mut u8>, Option<Event>)>; SEGMENTS],
    current: usize,
    used: usize,
}

impl Staging {
    pub fn new(context: &'static Context) -> Staging {
        Staging { context, segments: [const { None }; SEGMENTS], current: 0, used: 0 }
    }

    pub fn upload(&mut self, bytes: &[u8], to: Address) -> Outcome {
        let stream = self.context.stream.raw();
        if bytes.len() <= INLINE_BYTES {
            return driver!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream));
        }
        for (piece, to) in bytes.chunks(SEGMENT_BYTES).zip((to..).step_by(SEGMENT_BYTES)) {
            let staged = self.reserve(piece.len())?;
            // SAFETY: `reserve` gave this many bytes, which no copy is still reading.
            unsafe { staged.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            driver!(cuMemcpyHtoDAsync_v2(to, staged.cast(), piece.len(), stream))?;
        }
        Ok(())
    }

    fn reserve(&mut self, bytes: usize) -> Outcome<*mut u8> {
        if self.used + bytes > SEGMENT_BYTES {
            if let Some((_, last_copy)) = &mut self.segments[self.current] {
                *last_copy = Some(Event::after(self.context, false)?);
            }
            (self.current, self.used) = ((self.current + 1) % SEGMENTS, 0);
        }
        let (memory, last_copy) = match &mut self.segments[self.current] {
            Some(segment) => segment,
            vacant => vacant.insert((Handle(self.context.pinned(SEGMENT_BYTES)?), None)),
        };
        last_copy.take().map_or(Ok(()), |event| event.wait())?;
        let staged = memory.0.wrapping_add(self.used);
        self.used += bytes.next_multiple_of(256);
        Ok(staged)
    }
}

pub(super) fn download(context: &Context, from: Address, into: &mut [u8]) -> Outcome {
    if into.is_empty() {
        return Ok(());
    }
    driver!(cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), from, into.len(), context.stream.raw()))?;
    context.stream.wait()
}

pub(super) fn copy(context: &Context, from: Address, to: Address, bytes: usize) -> Outcome {
    if bytes == 0 { Ok(()) } else { driver!(cuMemcpyDtoDAsync_v2(to, from, bytes, context.stream.raw())) }
}

pub(super) fn clear(context: &Context, at: Address, bytes: usize) -> Outcome {
    driver!(cuMemsetD8Async(at, 0, bytes, context.stream.raw()))
}
