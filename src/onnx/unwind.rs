//! Turns an op's complaint about its arguments into an error, as here they come from a file and not from a program.

use crate::origin;
use std::panic::{self, AssertUnwindSafe};

/// The error is the message of a panic. One from `fail!` is not printed.
pub(super) fn attempt<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    let outer = origin::IS_CAUGHT.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    origin::IS_CAUGHT.set(outer);
    outcome.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().copied().unwrap_or("an op failed").to_owned(),
    })
}
