//! Brings a matrix into the cache a few lines at a time, between the steps of other work.

use super::{matrix::Matrix, simd};

const LINE_BYTES: usize = 64;

pub(super) struct Prefetcher {
    /// The start of the present run of adjacent elements, and how far into it the next line is.
    run: *const u8,
    offset: usize,
    run_bytes: usize,
    /// In bytes.
    per_run: isize,
    runs: usize,
    per_step: usize,
}

impl Prefetcher {
    /// It has asked for all of the matrix after so many steps, or for nothing if no elements are adjacent.
    pub fn new(matrix: Option<Matrix>, steps: usize) -> Prefetcher {
        let along_rows = matrix.map(|matrix| if matrix.per_row == 1 { matrix.t() } else { matrix });
        let Some(matrix) = along_rows.filter(|matrix| matrix.per_column == 1 && matrix.len() > 0) else {
            return Prefetcher { run: std::ptr::null(), offset: 0, run_bytes: 0, per_run: 0, runs: 0, per_step: 0 };
        };
        let size = matrix.dtype.size();
        let (run_bytes, per_run) = (matrix.columns * size, matrix.per_row * size as isize);
        let per_step = (matrix.rows * run_bytes.div_ceil(LINE_BYTES)).div_ceil(steps.max(1));
        Prefetcher { run: matrix.at(0, 0), offset: 0, run_bytes, per_run, runs: matrix.rows, per_step }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        for _ in 0..self.per_step {
            if self.runs == 0 {
                return;
            }
            simd::prefetch_far(self.run.wrapping_add(self.offset));
            self.offset += LINE_BYTES;
            if self.offset >= self.run_bytes {
                (self.run, self.offset, self.runs) = (self.run.wrapping_offset(self.per_run), 0, self.runs - 1);
            }
        }
    }
}
