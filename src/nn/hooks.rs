//! Forward hooks. They hold on one thread during a closure, which borrows the model, so a layer is known by its address.

use crate::{Tensor, shield::shield};
use scopeguard::guard;
use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

/// What tells one module from another while neither moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HookKey {
    address: usize,
    pub(super) type_name: &'static str,
    /// It takes no memory, so others of its type may have its address.
    pub(super) is_empty: bool,
}

impl HookKey {
    pub(crate) fn of<T: ?Sized>(module: &T) -> HookKey {
        let address = std::ptr::from_ref(module).addr();
        HookKey { address, type_name: std::any::type_name::<T>(), is_empty: size_of_val(module) == 0 }
    }

    /// The same, for a module behind this pointer.
    pub(super) fn behind<P>(self, pointer: &P) -> HookKey {
        if self.is_empty {
            HookKey { address: std::ptr::from_ref(pointer).addr(), is_empty: false, ..self }
        } else {
            self
        }
    }
}

pub(super) struct Hook {
    pub module: HookKey,
    pub change: Box<dyn Fn(&Tensor) -> Tensor>,
    /// Its module is running, and what that calls on itself is the same call.
    pub is_due: Cell<bool>,
    pub calls: Cell<usize>,
}

thread_local! {
    static HOOKS: RefCell<Vec<Rc<Hook>>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn with_hooks<R>(hooks: &[Rc<Hook>], body: impl FnOnce() -> R) -> R {
    let restore = |outer| HOOKS.with_borrow_mut(|hooks| hooks.truncate(outer));
    let _outer = (guard(HOOKS.with_borrow(Vec::len), restore), shield(&HOOKS));
    HOOKS.with_borrow_mut(|all| all.extend_from_slice(hooks));
    body()
}

/// The hooks of one call of a module: `Hooks::of(self.hook_key()).apply(output)`.
#[must_use]
pub(crate) struct Hooks(Vec<Rc<Hook>>);

impl Hooks {
    #[inline]
    pub fn of(module: Option<HookKey>) -> Hooks {
        let is_own = |hook: &&Rc<Hook>| Some(hook.module) == module && !hook.is_due.replace(true);
        Hooks(HOOKS.with_borrow(|hooks| hooks.iter().filter(is_own).cloned().collect()))
    }

    #[inline]
    pub fn apply(self, output: Tensor) -> Tensor {
        self.0.iter().fold(output, |output, hook| {
            hook.calls.set(hook.calls.get() + 1);
            // A loop must call it for each time.
            crate::runtime::note_effect();
            (hook.change)(&output)
        })
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        self.0.iter().for_each(|hook| hook.is_due.set(false));
    }
}
