//! Keeps a thread's settings, such as `no_grad`, from the jobs that it steals while it waits in rayon.
//!
//! Rayon has no hook around a job. But a thread that waits looks for work in a fixed order: its own deque from the top,
//! then its broadcasts, which no other thread can take, and only then the others' jobs. So while a setting holds, a
//! broadcast is kept in that queue. It does the stealing itself, with the settings set aside, and leaves a successor. Jobs
//! that were in the deque before the setting began are covered likewise, by a job on top of them.

use rayon::Yield;
use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    thread::{self, LocalKey},
    time::{Duration, Instant},
};

/// A thief cannot see the wait end, so it works in shifts of a quarter of the time waited so far, within these bounds.
const SHORTEST_SHIFT: Duration = Duration::from_micros(20);
const LONGEST_SHIFT: Duration = Duration::from_millis(20);
/// A shift that starts later than this after the last is taken for a new wait.
const HANDOVER: Duration = Duration::from_micros(20);
const NAP: Duration = Duration::from_micros(200);
/// A job that enters a setting in a loop and never waits would pile them up.
const MOST_COVERS: usize = 256;

/// A thread-local whose default is what a job starts with.
pub(crate) trait Setting {
    fn without(&'static self, job: &mut dyn FnMut());
}

macro_rules! cells {
    ($($cell:ident),+) => {$(
        impl<T: Default> Setting for LocalKey<$cell<T>> {
            fn without(&'static self, job: &mut dyn FnMut()) {
                let own = self.take();
                job();
                self.set(own);
            }
        }
    )+};
}

cells!(Cell, RefCell);

thread_local! {
    static SHIELDED: RefCell<Vec<&'static dyn Setting>> = const { RefCell::new(Vec::new()) };
    static HAS_THIEF: Cell<bool> = const { Cell::new(false) };
    /// When the latest wait began, and when its latest shift ended.
    static WAIT: Cell<Option<[Instant; 2]>> = const { Cell::new(None) };
    /// Each cover that has not run holds a clone.
    static COVERS: Arc<()> = Arc::default();
}

/// Whether a setting was added.
#[must_use]
pub(crate) struct Shield(bool);

impl Drop for Shield {
    fn drop(&mut self) {
        if self.0 {
            SHIELDED.with_borrow_mut(Vec::pop);
        }
    }
}

/// While the result lives, the jobs that this thread steals see the setting's default.
pub(crate) fn shield(setting: &'static dyn Setting) -> Shield {
    // Any other thread sleeps while it waits.
    if rayon::current_thread_index().is_none() {
        return Shield(false);
    }
    if SHIELDED.with_borrow(Vec::is_empty) {
        post_cover();
        post_thief();
    }
    SHIELDED.with_borrow_mut(|settings| settings.push(setting));
    Shield(true)
}

/// Runs others' jobs, with this thread's settings set aside. Rayon lets no panic out of a job.
pub(crate) fn apart(jobs: &mut dyn FnMut()) {
    fn without_all(settings: &[&'static dyn Setting], jobs: &mut dyn FnMut()) {
        match settings.split_first() {
            Some((first, rest)) => first.without(&mut || without_all(rest, jobs)),
            None => jobs(),
        }
    }
    let settings = SHIELDED.take();
    without_all(&settings, jobs);
    if !settings.is_empty() {
        post_cover();
        post_thief();
    }
    SHIELDED.set(settings);
}

fn post_cover() {
    if rayon_core::current_thread_has_pending_tasks() != Some(true) || COVERS.with(Arc::strong_count) > MOST_COVERS {
        return;
    }
    let counted = COVERS.with(Arc::clone);
    rayon::spawn(move || {
        drop(counted);
        if !SHIELDED.with_borrow(Vec::is_empty) {
            apart(&mut || _ = rayon::yield_local());
        }
    });
}

fn post_thief() {
    if HAS_THIEF.replace(true) {
        return;
    }
    let owner = rayon::current_thread_index();
    rayon::spawn_broadcast(move |context| {
        if Some(context.index()) == owner {
            HAS_THIEF.set(false);
            if !SHIELDED.with_borrow(Vec::is_empty) {
                steal_for_a_shift();
            }
        }
    });
}

fn steal_for_a_shift() {
    let start = Instant::now();
    let began = WAIT.get().filter(|[_, ended]| start - *ended < HANDOVER).map_or(start, |[began, _]| began);
    let shift = ((start - began) / 4).clamp(SHORTEST_SHIFT, LONGEST_SHIFT);
    apart(&mut || {
        loop {
            match rayon::yield_now() {
                Some(Yield::Executed) => {}
                _ if shift > NAP => thread::sleep(NAP),
                _ => thread::yield_now(),
            }
            if start.elapsed() >= shift {
                break;
            }
        }
    });
    WAIT.set(Some([began, Instant::now()]));
}
