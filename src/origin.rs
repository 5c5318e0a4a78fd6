//! The public op being recorded and the line that called it, for messages, `explain` and `profile`.

use std::{cell::Cell, fmt, panic::Location};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub op: &'static str,
    pub location: &'static Location<'static>,
    /// Recorded by the op's derivative.
    pub backward: bool,
    /// What a bad index here stands for.
    pub check: Check,
}

/// What only the device can tell of an op's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Check {
    Index,
    Divisor,
    Invertible,
    PositiveDefinite,
}

thread_local! {
    static CURRENT: Cell<Option<Origin>> = const { Cell::new(None) };
    /// Whether a caller makes errors of mistakes, which then unwind without being printed.
    pub(crate) static IS_CAUGHT: Cell<bool> = const { Cell::new(false) };
}

impl Origin {
    #[track_caller]
    fn new(op: &'static str) -> Origin {
        Origin { op, location: Location::caller(), backward: false, check: Check::Index }
    }

    #[track_caller]
    pub fn current() -> Origin {
        CURRENT.get().unwrap_or(Origin::new("tensor"))
    }

    /// Makes this the origin of all that is recorded while the scope lives.
    pub fn resume(self) -> Scope {
        Scope(CURRENT.replace(Some(self)))
    }

    pub fn name(&self) -> String {
        if self.backward { format!("{}.backward", self.op) } else { self.op.to_owned() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name(), self.location)
    }
}

#[must_use]
pub(crate) struct Scope(Option<Origin>);

impl Drop for Scope {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// Names the op being recorded. The outermost name wins, so a composition speaks as the op that the user called.
#[track_caller]
pub(crate) fn enter(op: &'static str) -> Scope {
    CURRENT.get().unwrap_or(Origin::new(op)).resume()
}

/// Panics at the caller's line.
#[cold]
#[track_caller]
pub(crate) fn raise(message: String) -> ! {
    if IS_CAUGHT.get() {
        std::panic::resume_unwind(Box::new(message));
    }
    panic!("{message}")
}

/// Panics at the user's line, with the op's name before the message.
macro_rules! fail {
    ($($message:tt)+) => {
        $crate::origin::raise(format!("{}: {}", $crate::origin::Origin::current().name(), format_args!($($message)+)))
    };
}

/// Calls `fail!` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::origin::fail!($($message)+)
        }
    };
}

pub(crate) use {fail, require};

/// `what` says what the number is, such as "probability".
#[track_caller]
pub(crate) fn require_fraction(what: &str, value: f64) {
    require!((0.0..=1.0).contains(&value), "the {what} {value} is not between 0 and 1");
}
