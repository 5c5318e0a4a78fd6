//! Optimizers around others, which keep a second copy of each parameter.

use super::{Optimizer, ParamGroup, RAdam, checks::fraction, members::follow};
use crate::{
    Buffer, DType, Param, Result, StateDict, Tensor,
    nn::{check_fit, nested, section},
    origin::{enter, require},
};
use scopeguard::guard;

/// A copy of each of an optimizer's parameters, in `f32` at least. It is made at the first update, so that weights which
/// are loaded before that count as the initial ones.
#[derive(Debug, Default)]
struct Copies(Vec<Buffer>);

impl Copies {
    fn prepare(&mut self, parameters: &[Param]) {
        let new = parameters.iter().skip(self.0.len());
        self.0.extend(new.map(|parameter| Buffer::new(parameter.tensor().widened())));
        for (copy, parameter) in self.0.iter().zip(parameters) {
            let value = parameter.tensor();
            follow(copy, value.dtype().computed_in(), value.device());
        }
    }

    fn values(&self, parameters: &[Param]) -> Vec<Tensor> {
        let value =
            |(at, own): (usize, &Param)| self.0.get(at).map_or_else(|| own.tensor().detach().widened(), Buffer::tensor);
        parameters.iter().enumerate().map(value).collect()
    }

    /// The inner optimizer's state under `inner`, and the copies as `N.name`.
    fn state_dict(&self, name: &str, inner: &impl Optimizer) -> StateDict {
        let parameters = inner.parameters();
        let copies =
            parameters.iter().zip(self.values(&parameters)).map(|(own, copy)| own.shown_state(copy)).enumerate();
        copies.map(|(at, copy)| (format!("{at}.{name}"), copy)).chain(nested("inner", inner.state_dict())).collect()
    }

    /// The state is known to fit.
    fn load(&mut self, name: &str, inner: &mut impl Optimizer, state: &StateDict) -> Result<()> {
        inner.load_state_dict(&section(state, "inner"))?;
        self.0 = (0..inner.parameters().len()).map(|at| Buffer::new(state[&format!("{at}.{name}")].clone())).collect();
        Ok(())
    }
}

/// The methods of `Optimizer` that a wrapper leaves to what it wraps.
macro_rules! delegate {
    ($inner:tt) => {
        fn parameters(&self) -> Vec<Param> {
            self.$inner.parameters()
        }

        fn lr(&self) -> f64 {
            self.$inner.lr()
        }

        #[track_caller]
        fn set_lr(&mut self, lr: f64) {
            self.$inner.set_lr(lr);
        }

        fn zero_grad(&mut self) {
            self.$inner.zero_grad();
        }

        fn set_momentum(&mut self, momentum: f64) {
            self.$inner.set_momentum(momentum);
        }

        fn initial_lr(&self) -> Option<f64> {
            self.$inner.initial_lr()
        }
    };
}

/// After every `k` steps of another optimizer, moves slow weights toward the parameters and restarts those from there
/// (Zhang and others, 2019). The slow weights start at the initial ones.
#[derive(Debug)]
pub struct Lookahead<O> {
    inner: O,
    k: usize,
    alpha: f64,
    slow: Copies,
    /// The steps since the last restart. It is on the device, so that every step is the same plan.
    phase: Buffer,
}

impl<O: Optimizer> Lookahead<O> {
    /// With a `k` of 6 and an `alpha` of 0.5.
    pub fn new(inner: O) -> Lookahead<O> {
        let phase = Buffer::new(Tensor::from_data(vec![0i32], []));
        Lookahead { inner, k: 6, alpha: 0.5, slow: Copies::default(), phase }
    }

    /// The steps from one restart to the next.
    #[must_use]
    #[track_caller]
    pub fn k(self, k: usize) -> Lookahead<O> {
        let _op = enter("Lookahead::k");
        require!((1..1 << 31).contains(&k), "{k} must be at least 1 and below 2^31");
        Lookahead { k, ..self }
    }

    /// How far the slow weights move, from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn alpha(self, alpha: f64) -> Lookahead<O> {
        Lookahead { alpha: fraction("alpha", alpha), ..self }
    }
}

impl<O: Optimizer> Optimizer for Lookahead<O> {
    fn update(&mut self) {
        let parameters = self.inner.parameters();
        let are_sharded = parameters.iter().any(|parameter| parameter.tensor().value.is_absent);
        require!(!are_sharded, "with sharded weights, the `DataParallel` must wrap the `Lookahead`");
        self.slow.prepare(&parameters);
        self.inner.update();
        let Some(first) = parameters.first() else { return };
        follow(&self.phase, DType::I32, first.tensor().device());
        let taken = self.phase.tensor() + 1;
        let restarts = taken.ge(self.k);
        self.phase.set(taken.masked_fill(&restarts, 0));
        for (parameter, slow) in parameters.iter().zip(&self.slow.0).filter(|(own, _)| own.grad().is_some()) {
            let (fast, old) = (parameter.tensor(), slow.tensor());
            let (restarts, moved) = (restarts.to(fast.device()), &old + (fast.widened() - &old) * self.alpha);
            parameter.set(restarts.if_else(moved.to_dtype(fast.dtype()), fast));
            slow.set(restarts.if_else(moved, old));
        }
    }

    delegate!(inner);

    fn state_dict(&self) -> StateDict {
        let mut state = self.slow.state_dict("slow", &self.inner);
        state.insert("phase".to_owned(), self.phase.tensor());
        state
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        self.slow.load("slow", &mut self.inner, state)?;
        self.phase = Buffer::new(state["phase"].clone());
        Ok(())
    }
}

/// [`RAdam`] under [`Lookahead`].
#[derive(Debug)]
pub struct Ranger(Lookahead<RAdam>);

impl Ranger {
    /// With the defaults of both.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Ranger {
        Ranger(Lookahead::new(RAdam::new(parameters, lr)))
    }
}

macro_rules! ranger_settings {
    ($($owner:ident::$method:ident($($argument:ident: $type:ty),+) at $($field:tt).+;)+) => {
        impl Ranger {$(
            #[doc = concat!("See [`", stringify!($owner), "::", stringify!($method), "`].")]
            #[must_use]
            #[track_caller]
            pub fn $method(mut self, $($argument: $type),+) -> Ranger {
                self.$($field).+ = self.$($field).+.$method($($argument),+);
                self
            }
        )+}
    };
}

ranger_settings! {
    Lookahead::k(k: usize) at 0;
    Lookahead::alpha(alpha: f64) at 0;
    RAdam::betas(beta1: f64, beta2: f64) at 0 .inner;
    RAdam::eps(eps: f64) at 0 .inner;
    RAdam::weight_decay(decay: f64) at 0 .inner;
    RAdam::decoupled_weight_decay(decoupled: bool) at 0 .inner;
    RAdam::group(group: ParamGroup) at 0 .inner;
    RAdam::grad_scale(factor: f64) at 0 .inner;
    RAdam::clamp_weights(lo: f64, hi: f64) at 0 .inner;
}

impl Optimizer for Ranger {
    fn update(&mut self) {
        self.0.update();
    }

    delegate!(0);

    fn state_dict(&self) -> StateDict {
        self.0.state_dict()
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        self.0.load_state_dict(state)
    }
}

/// Steps as another optimizer does, and keeps an exponential moving average of its parameters.
///
/// The averages start at the initial weights. Buffers, such as batch norm's statistics, are not averaged.
#[derive(Debug)]
pub struct Ema<O> {
    inner: O,
    decay: f64,
    averages: Copies,
}

impl<O: Optimizer> Ema<O> {
    /// Each step keeps the share `decay` of the averages.
    #[track_caller]
    pub fn new(inner: O, decay: f64) -> Ema<O> {
        Ema { inner, decay: fraction("Ema::new", decay), averages: Copies::default() }
    }

    /// Runs `body` with the averages in the parameters, to evaluate or save them, and then puts the weights back.
    pub fn with_averages<R>(&self, body: impl FnOnce() -> R) -> R {
        // Of a sharded weight, each rank puts back what it had.
        let stored = |own: &Param| own.variable.stored().unwrap_or_else(|| Tensor::zeros_like(&own.tensor()));
        let weights = Vec::from_iter(self.parameters().iter().map(|own| (own.clone(), stored(own))));
        let weights =
            guard(weights, |weights| weights.iter().for_each(|(parameter, weight)| parameter.replace(weight)));
        for ((parameter, weight), average) in weights.iter().zip(self.averages.values(&self.parameters())) {
            parameter.replace(&average.to_dtype(weight.dtype()).to(weight.device()));
        }
        body()
    }
}

impl<O: Optimizer> Optimizer for Ema<O> {
    fn update(&mut self) {
        let parameters = self.inner.parameters();
        self.averages.prepare(&parameters);
        self.inner.update();
        for (parameter, average) in parameters.iter().zip(&self.averages.0) {
            let old = average.tensor();
            average.set(&old + (parameter.tensor().widened() - &old) * (1.0 - self.decay));
        }
    }

    delegate!(inner);

    fn state_dict(&self) -> StateDict {
        self.averages.state_dict("average", &self.inner)
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        self.averages.load("average", &mut self.inner, state)
    }
}
