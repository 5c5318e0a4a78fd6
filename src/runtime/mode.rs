//! Whether ops are fused, or run one by one.

use crate::plan::Capabilities;
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Fused,
    Eager,
    /// Fused, with kernels fitted to every size: for the suite, whose loops over sizes would test only general ones.
    Fitted,
    /// Fused as for a GPU, on whichever device.
    #[cfg(test)]
    GpuShaped,
    /// The same, as if every size were known to vary.
    #[cfg(test)]
    Ragged,
    /// Fused, as if nothing fitted the device's cache.
    #[cfg(test)]
    Uncached,
}

static FROM_ENVIRONMENT: LazyLock<Mode> = LazyLock::new(|| match std::env::var_os("OXYFUSE_EAGER") {
    Some(setting) if !setting.is_empty() && setting != "0" => Mode::Eager,
    _ if std::env::var_os("SUITE_FITTED").is_some_and(|setting| setting == "1") => Mode::Fitted,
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

    pub fn apply(self, capabilities: Capabilities) -> Capabilities {
        match self {
            Mode::Fused | Mode::Fitted => capabilities,
            Mode::Eager => Capabilities { fuse: false, ..capabilities },
            #[cfg(test)]
            Mode::GpuShaped => {
                Capabilities { multiprocessors: capabilities.multiprocessors.or(Some(132)), ..capabilities }
            }
            #[cfg(test)]
            Mode::Ragged => Capabilities { ragged: true, unrolled: 1 << 2, ..Mode::GpuShaped.apply(capabilities) },
            #[cfg(test)]
            Mode::Uncached => Capabilities { cache_bytes: 1, ..capabilities },
        }
    }
}
