//! Lays temporaries out in one block, reusing the memory of those whose lives have ended.

use crate::memory::{ALIGNMENT, start_in_one_buffer};

/// Spans in order of address, without gaps.
pub(super) struct Arena {
    spans: Vec<Span>,
    buffer_bytes: usize,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    /// The storage that is there now, or was there last.
    tenant: Option<usize>,
    free: bool,
}

impl Arena {
    pub fn new(buffer_bytes: usize) -> Arena {
        Arena { spans: Vec::new(), buffer_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.spans.last().map_or(0, |span| span.end)
    }

    /// An offset for the storage, and the storages that last used that memory.
    pub fn take(&mut self, tenant: usize, bytes: usize) -> (usize, Vec<usize>) {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let runs = self.spans.chunk_by(|a, b| a.free == b.free).filter(|run| run[0].free);
        let fit = |start: usize| start_in_one_buffer(start, bytes, self.buffer_bytes);
        let gaps = runs.map(|run| (run[run.len() - 1].end.saturating_sub(fit(run[0].start)), fit(run[0].start)));
        let tightest = gaps.filter(|&(length, _)| length >= bytes).min().map(|(_, start)| start);
        let start =
            tightest.unwrap_or_else(|| fit(self.spans.iter().rfind(|span| !span.free).map_or(0, |span| span.end)));
        self.cut_at(start);

        let taken = Span { start, end: start + bytes, tenant: Some(tenant), free: false };
        let first = self.spans.partition_point(|span| span.start < taken.start);
        let past = self.spans.partition_point(|span| span.start < taken.end);
        let last = self.spans[first..past].last();
        let rest = last.filter(|span| span.end > taken.end).map(|span| Span { start: taken.end, ..*span });
        let earlier = self.spans.splice(first..past, [taken].into_iter().chain(rest));
        (start, earlier.filter_map(|span| span.tenant).collect())
    }

    /// Makes a span end at `offset`, which is in free memory or past the end.
    fn cut_at(&mut self, offset: usize) {
        let at = self.spans.partition_point(|span| span.end < offset);
        match self.spans.get(at).copied() {
            Some(span) if span.start < offset && offset < span.end => {
                self.spans.splice(at..=at, [Span { end: offset, ..span }, Span { start: offset, ..span }]);
            }
            None if offset > 0 => self.spans.push(Span { start: self.bytes(), end: offset, tenant: None, free: true }),
            _ => {}
        }
    }

    pub fn give_back(&mut self, offset: usize) {
        let at = self.spans.partition_point(|span| span.start < offset);
        self.spans[at].free = true;
    }
}
