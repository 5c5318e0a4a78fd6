//! For builder methods that change which parameters a layer has.

use super::{
    Module,
    module::{Leaf, walk},
};

/// Gives `new` the mode, dtype and device of `old`, and the values of the parameters whose name and shape stay.
#[track_caller]
pub(super) fn succeeding<M: Module>(new: M, old: &M) -> M {
    inherit(&new, old);
    new
}

#[track_caller]
fn inherit(new: &dyn Module, old: &dyn Module) {
    let (earlier, later) = (old.named_parameters(), new.named_parameters());
    let same = |name: &str| {
        let [old, new] = [&earlier, &later].map(|all| all.iter().find(|(own, _)| own == name).map(|(_, own)| own));
        old.filter(|old| new.is_some_and(|new| new.tensor().shape() == old.tensor().shape()))
    };
    for (name, parameter) in &later {
        let fresh = parameter.tensor().detach();
        // A bias is drawn for its weight's number of inputs.
        let weight = name.strip_suffix("bias").map(|layer| format!("{layer}weight"));
        let is_stale = weight.is_some_and(|weight| later.iter().any(|own| own.0 == weight) && same(&weight).is_none());
        match same(name).filter(|_| !is_stale) {
            Some(kept) => {
                parameter.variable.replace(&kept.tensor());
                parameter.set_requires_grad(kept.tensor().requires_grad());
            }
            None => {
                let like = earlier.first().map_or(fresh.clone(), |(_, first)| first.tensor());
                parameter.variable.replace(&fresh.to(like.device()).to_dtype(like.dtype()));
            }
        }
    }
    if !is_training(old) {
        new.eval();
    }
}

/// Whether no part of the module is in eval mode.
fn is_training(module: &dyn Module) -> bool {
    let mut training = true;
    walk(&module, |_, leaf| training &= !matches!(leaf, Leaf::Mode(mode) if !mode.is_training()));
    training
}

/// Builder methods that each change a field of the layer's `config`, and then build the layer anew from that.
macro_rules! settings {
    ($layer:ident: $($(#[$doc:meta])* $method:ident($type:ty);)+) => {
        impl $layer {$(
            $(#[$doc])*
            #[must_use]
            #[track_caller]
            pub fn $method(self, $method: $type) -> $layer {
                let (_op, mut config) = ($crate::origin::enter(stringify!($method)), self.config.clone());
                config.$method = $method;
                $crate::nn::rebuild::succeeding($layer::build(config), &self)
            }
        )+}
    };
}

pub(super) use settings;
