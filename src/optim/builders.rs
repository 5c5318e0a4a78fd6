//! What the built-in optimizers' public faces have in common.

/// Builder methods that each set the field of their name, after a check if one is named.
macro_rules! settings {
    ($name:ty: $($(#[$doc:meta])* $field:ident($type:ty) $($check:ident)?;)+) => {
        impl $name {$(
            $(#[$doc])*
            #[must_use]
            #[track_caller]
            pub fn $field(self, $field: $type) -> Self {
                $(let $field = $crate::optim::checks::$check(stringify!($field), $field);)?
                Self { $field, ..self }
            }
        )+}
    };
}

/// Implements the builders that all optimizers have, and all of `Optimizer` but for the rule in `self.record_update`.
macro_rules! optimizer {
    ($name:ident $(, $momentum:expr)?) => {
        impl $name {
            /// The weight decay of the parameters whose group has none of its own.
            #[must_use]
            #[track_caller]
            pub fn weight_decay(mut self, decay: f64) -> $name {
                self.members.weight_decay = $crate::optim::checks::non_negative("weight_decay", decay);
                self
            }

            /// Adds parameters with settings of their own.
            #[must_use]
            pub fn group(mut self, group: $crate::ParamGroup) -> $name {
                self.members.add(group);
                self
            }

            /// A factor on each gradient, before anything else uses it.
            #[must_use]
            #[track_caller]
            pub fn grad_scale(mut self, factor: f64) -> $name {
                self.members.grad_scale = Some($crate::optim::checks::non_negative("grad_scale", factor));
                self
            }

            /// Brings each weight within these bounds after its update.
            #[must_use]
            #[track_caller]
            pub fn clamp_weights(mut self, lo: f64, hi: f64) -> $name {
                let _op = $crate::origin::enter("clamp_weights");
                $crate::origin::require!(lo <= hi, "the least value {lo} is not at or below the greatest, {hi}");
                self.members.bounds = Some([lo, hi]);
                self
            }
        }

        impl $crate::Optimizer for $name {
            fn update(&mut self) {
                self.record_update();
            }

            fn parameters(&self) -> Vec<$crate::Param> {
                self.members.parameters()
            }

            fn lr(&self) -> f64 {
                self.members.lr
            }

            #[track_caller]
            fn set_lr(&mut self, lr: f64) {
                self.members.lr = $crate::optim::checks::non_negative("set_lr", lr);
            }

            $(fn set_momentum(&mut self, momentum: f64) {
                let (_op, field): (_, fn(&mut $name) -> &mut f64) = ($crate::origin::enter("set_momentum"), $momentum);
                $crate::origin::require!(momentum > 0.0 && momentum < 1.0, "{momentum} must be above 0 and below 1");
                // Without one it keeps no velocity, and its checkpoints have other keys.
                $crate::origin::require!(*field(self) != 0.0, "make the optimizer with a momentum that is not zero");
                *field(self) = momentum;
            })?

            fn initial_lr(&self) -> Option<f64> {
                Some(self.members.initial_lr)
            }

            fn state_dict(&self) -> $crate::StateDict {
                self.members.state_dict()
            }

            fn load_state_dict(&mut self, state: &$crate::StateDict) -> $crate::Result<()> {
                self.members.load_state_dict(state)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("lr", &self.members.lr).finish_non_exhaustive()
            }
        }
    };
}

pub(super) use {optimizer, settings};
