//! An epoch's progress bar, on standard error.

use super::totals::Totals;
use crate::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::time::{Duration, Instant};

/// Showing the loss waits for the device, so it is done no more often than this.
const REFRESH: Duration = Duration::from_millis(250);

pub(super) struct Progress {
    bar: ProgressBar,
    /// The time and the samples when the bar began.
    start: (Instant, usize),
    refreshed: Instant,
}

impl Progress {
    pub fn new(shown: bool, title: String, done: usize, batches: Option<usize>, totals: &Totals) -> Progress {
        let template = if batches.is_some() {
            "{prefix} {wide_bar} {pos}/{len}  {msg}  {eta} left"
        } else {
            "{prefix}  {pos}  {msg}"
        };
        let style = ProgressStyle::with_template(template);
        let bar = if shown { ProgressBar::new(batches.unwrap_or(0) as u64) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.expect("the template is valid")).with_prefix(title).with_position(done as u64);
        bar.reset_eta();
        let now = Instant::now();
        Progress { bar: bar.with_finish(ProgressFinish::AndClear), start: (now, totals.samples), refreshed: now }
    }

    /// Runs `body`, which may print, with the bar off the screen.
    pub fn suspend<R>(&self, body: impl FnOnce() -> R) -> R {
        self.bar.suspend(body)
    }

    pub fn advance(&mut self, batches: usize, totals: &Totals) -> Result<()> {
        self.bar.inc(batches as u64);
        if self.refreshed.elapsed() >= REFRESH && !self.bar.is_hidden() {
            let loss = totals.means()?.scores(&[]).loss;
            let rate = (totals.samples - self.start.1) as f64 / self.start.0.elapsed().as_secs_f64();
            self.bar.set_message(format!("loss {loss:.4}  {rate:.0} samples/s"));
            self.refreshed = Instant::now();
        }
        Ok(())
    }
}
