//! Lays temporaries out in one block, reusing the memory of those whose lives have ended.

use crate::memory::ALIGNMENT;

/// Spans in order of address, without gaps.
#[derive(Default)]
pub(super) struct Arena {
    spans: Vec<Span>,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    /// The storage that is there now, or was there last.
    tenant: usize,
    free: bool,
}

impl Arena {
    pub fn bytes(&self) -> usize {
        self.spans.last().map_or(0, |span| span.end)
    }

    /// An offset for the storage, and the storages that last used that memory.
    pub fn take(&mut self, tenant: usize, bytes: usize) -> (usize, Vec<usize>) {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let runs = self.spans.chunk_by(|a, b| a.free == b.free).filter(|run| run[0].free);
        let gaps = runs.map(|run| (run[run.len() - 1].end - run[0].start, run[0].start));
        let tightest = gaps.filter(|&(length, _)| length >= bytes).min().map(|(_, start)| start);
        let start = tightest.unwrap_or_else(|| self.spans.iter().rfind(|span| !span.free).map_or(0, |span| span.end));

        let taken = Span { start, end: start + bytes, tenant, free: false };
        let first = self.spans.partition_point(|span| span.start < taken.start);
        let past = self.spans.partition_point(|span| span.start < taken.end);
        let last = self.spans[first..past].last();
        let rest = last.filter(|span| span.end > taken.end).map(|span| Span { start: taken.end, ..*span });
        let earlier = self.spans.splice(first..past, [taken].into_iter().chain(rest));
        (start, earlier.map(|span| span.tenant).collect())
    }

    pub fn give_back(&mut self, offset: usize) {
        let at = self.spans.partition_point(|span| span.start < offset);
        self.spans[at].free = true;
    }
}
