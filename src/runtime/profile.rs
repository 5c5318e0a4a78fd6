//! Device time by kernel.

use super::describe::describe;
use crate::{ir::plan::Step, shield::shield};
use std::{cell::RefCell, cmp::Reverse, fmt, time::Duration};

/// The kernels that ran inside [`profile`]. `Display` is a table, the costliest first.
#[derive(Default)]
pub struct Profile {
    rows: Vec<Row>,
}

struct Row {
    kernel: String,
    /// The names of the ops in it, and the line of the first.
    source: String,
    launches: usize,
    time: Duration,
    bytes: usize,
}

thread_local! {
    static ACTIVE: RefCell<Option<Profile>> = const { RefCell::new(None) };
}

/// Times each kernel that this thread starts during `body`, one at a time and without replay.
///
/// Only work that starts is timed, so the body must read a value, step an optimizer or call [`realize`](crate::realize).
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::randn([256, 256]);
/// println!("{}", profile(|| x.matmul(&x).softmax(-1).sum().item()));
/// ```
pub fn profile<R>(body: impl FnOnce() -> R) -> Profile {
    struct Restore(Option<Profile>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ACTIVE.set(self.0.take());
        }
    }
    let _outer = Restore(ACTIVE.replace(Some(Profile::default())));
    let _shield = shield(&ACTIVE);
    body();
    let mut profile = ACTIVE.take().unwrap_or_default();
    profile.rows.sort_by_key(|row| Reverse(row.time));
    profile
}

pub(super) fn is_on() -> bool {
    ACTIVE.with_borrow(Option::is_some)
}

pub(super) fn add(step: &Step, time: Duration) {
    let mut ops: Vec<String> = Vec::new();
    for name in step.origins.iter().map(|origin| origin.name()) {
        if !ops.contains(&name) {
            ops.push(name);
        }
    }
    let line = step.origins.first().map(|origin| format!("{}:{}", origin.location.file(), origin.location.line()));
    let (kernel, source) = (describe(step), format!("{} ({})", ops.join(", "), line.unwrap_or_default()));
    ACTIVE.with_borrow_mut(|profile| {
        let rows = &mut profile.get_or_insert_default().rows;
        match rows.iter_mut().find(|row| row.kernel == kernel && row.source == source) {
            Some(row) => {
                (row.launches, row.time, row.bytes) = (row.launches + 1, row.time + time, row.bytes + step.bytes)
            }
            None => rows.push(Row { kernel, source, launches: 1, time, bytes: step.bytes }),
        }
    });
}

impl Profile {
    /// The sum of all the kernels' times.
    pub fn device_time(&self) -> Duration {
        self.rows.iter().map(|row| row.time).sum()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.device_time().as_secs_f64();
        let width = self.rows.iter().map(|row| row.kernel.chars().count()).fold("kernel".len(), usize::max);
        writeln!(f, "{:>9} {:>6} {:>8} {:>7}  {:width$}  ops", "ms", "share", "launches", "GB/s", "kernel")?;
        for Row { kernel, source, launches, time, bytes } in &self.rows {
            let seconds = time.as_secs_f64();
            let (ms, share, rate) = (1e3 * seconds, 100.0 * seconds / total, *bytes as f64 / 1e9 / seconds);
            writeln!(f, "{ms:9.3} {share:5.1}% {launches:8} {rate:7.1}  {kernel:width$}  {source}")?;
        }
        writeln!(f, "{:9.3} {:>6} {:8}", 1e3 * total, "total", self.rows.iter().map(|row| row.launches).sum::<usize>())
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
