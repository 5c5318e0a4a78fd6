//! A user's closure on the logits.

use std::{fmt, sync::Arc};

type Closure = dyn Fn(&[u32], &mut [f32]) + Send + Sync;

#[derive(Clone)]
pub(crate) struct Hook(Arc<Closure>);

// The closure is only ever called, so a panic leaves no state of ours half changed.
impl std::panic::UnwindSafe for Hook {}
impl std::panic::RefUnwindSafe for Hook {}

impl Hook {
    pub fn new(closure: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Hook {
        Hook(Arc::new(closure))
    }

    pub fn call(&self, tokens: &[u32], logits: &mut [f32]) {
        (self.0)(tokens, logits)
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("closure")
    }
}
