//! Whether ops are fused, or run one by one.

use crate::{compiler::Choices, target::Target};
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Fused,
    Eager,
    /// Fused, with static kernels for every size: for the suite, whose loops over sizes would test only dynamic ones.
    Static,
    /// Fused, with whatever this changes.
    #[cfg(test)]
    Altered(fn(&mut Target, &mut Choices)),
    /// Fused within pieces, as if no structure ever repeated.
    #[cfg(test)]
    Pieces,
}

static FROM_ENVIRONMENT: LazyLock<Mode> = LazyLock::new(|| match std::env::var_os("OXYFUSE_EAGER") {
    Some(setting) if !setting.is_empty() && setting != "0" => Mode::Eager,
    _ if cfg!(feature = "test-switches") && std::env::var_os("SUITE_STATIC").is_some_and(|on| on == "1") => {
        Mode::Static
    }
    _ => Mode::Fused,
});

#[cfg(test)]
thread_local! {
    static OVERRIDE: std::cell::Cell<Option<Mode>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
pub(crate) fn with_mode<R>(mode: Mode, body: impl FnOnce() -> R) -> R {
    let outer = OVERRIDE.replace(Some(mode));
    let result = body();
    OVERRIDE.set(outer);
    result
}

impl Mode {
    pub fn current() -> Mode {
        #[cfg(test)]
        if let Some(mode) = OVERRIDE.get() {
            return mode;
        }
        *FROM_ENVIRONMENT
    }

    /// Whether graphs run in pieces, unless that is left to how often they miss the cache.
    pub fn cuts(self) -> Option<bool> {
        match self {
            // The unit tests' graphs never repeat, and are there to test whole plans.
            Mode::Fused if !cfg!(test) => None,
            #[cfg(test)]
            Mode::Pieces => Some(true),
            _ => Some(false),
        }
    }

    /// Tells it from every other mode.
    pub fn tag(self) -> u64 {
        match self {
            Mode::Fused => 0,
            Mode::Eager => 1,
            Mode::Static => 2,
            #[cfg(test)]
            Mode::Pieces => 3,
            #[cfg(test)]
            Mode::Altered(alter) => alter as usize as u64,
        }
    }

    pub fn apply(self, #[cfg_attr(not(test), expect(unused_variables))] target: &mut Target, choices: &mut Choices) {
        match self {
            Mode::Fused | Mode::Static => {}
            Mode::Eager => choices.eager = true,
            #[cfg(test)]
            Mode::Altered(alter) => alter(target, choices),
            #[cfg(test)]
            Mode::Pieces => {}
        }
    }
}

impl PartialEq for Mode {
    fn eq(&self, other: &Mode) -> bool {
        self.tag() == other.tag()
    }
}
