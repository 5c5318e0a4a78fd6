//! The parts of a model that are trained whole beside its adapters: `peft`'s `modules_to_save`.

use crate::{
    nn::{Leaf, folded_state, walk},
    origin::{fail, require},
    prelude::*,
};

/// What goes before the model's name for such a tensor, in the state of a [`Lora`].
pub(super) const PREFIX: &str = "modules_to_save.";

/// A parameter or a buffer of one.
#[derive(Debug)]
pub(super) struct Trained {
    pub name: String,
    /// The path of the module that was chosen.
    pub module: String,
    pub is_saved_transposed: bool,
    state: State,
    /// From before the adapters.
    original: Tensor,
}

#[derive(Debug)]
enum State {
    Param(Param),
    Buffer(Buffer),
}

impl Module for Trained {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match &self.state {
            State::Param(parameter) => parameter.visit(visitor),
            State::Buffer(buffer) => buffer.visit(visitor),
        }
    }
}

/// The paths of the modules that hold this tensor, the outermost first.
pub(super) fn holders(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(end, _)| &name[..end])
}

/// The saved tensors for which `module` gives a module's path. Training a tied one would change what it is tied to too.
fn chosen(model: &(impl Module + ?Sized), module: impl Fn(&str) -> Option<&str>) -> Result<Vec<Trained>, String> {
    let (saved, mut heads, mut others) = (folded_state(&model), Vec::new(), Vec::new());
    walk(&model, |name, leaf| {
        let state = match leaf {
            Leaf::Param(parameter) => State::Param(parameter.clone()),
            Leaf::Buffer(buffer) => State::Buffer(buffer.clone()),
            _ => return,
        };
        match (module(name).zip(saved.get(name)), state) {
            (Some((module, original)), state) => heads.push(Trained {
                name: name.to_owned(),
                module: module.to_owned(),
                is_saved_transposed: matches!(&state, State::Param(own) if own.is_saved_transposed),
                state,
                original: original.clone(),
            }),
            (None, State::Param(other)) => others.push(other),
            _ => {}
        }
    });
    let is_tied = |head: &&Trained| {
        matches!(&head.state, State::Param(own) if own.is_also_head) || others.iter().any(|other| head.is(other))
    };
    match heads.iter().find(is_tied) {
        Some(tied) => Err(format!("{} is tied to another part of the model, so it cannot be trained apart", tied.name)),
        None => Ok(heads),
    }
}

#[track_caller]
pub(super) fn ending_in(model: &(impl Module + ?Sized), ends: &[String]) -> Vec<Trained> {
    let heads = match chosen(model, |name| holders(name).find(|path| ends.iter().any(|end| path.ends_with(end)))) {
        Ok(heads) => heads,
        Err(reason) => fail!("{reason}"),
    };
    for end in ends {
        require!(
            heads.iter().flat_map(|head| holders(&head.name)).any(|path| path.ends_with(end)),
            "no module has a path that ends in {end:?}"
        );
    }
    heads
}

/// Those that the state of a [`Lora`] has values for.
pub(super) fn stored_in(model: &(impl Module + ?Sized), state: &StateDict) -> Result<Vec<Trained>, String> {
    chosen(model, |name| holders(name).last().filter(|_| state.contains_key(&format!("{PREFIX}{name}"))))
}

impl Trained {
    pub fn is(&self, parameter: &Param) -> bool {
        matches!(&self.state, State::Param(own) if own.identity() == parameter.identity())
    }

    pub fn value(&self) -> Tensor {
        match &self.state {
            State::Param(parameter) => parameter.tensor().detach(),
            State::Buffer(buffer) => buffer.tensor(),
        }
    }

    /// One that no model shares.
    pub fn copy(&self) -> Trained {
        let state = State::Buffer(Buffer::new(self.value()));
        Trained { name: self.name.clone(), module: self.module.clone(), state, original: self.value(), ..*self }
    }

    pub fn take_value(&self, other: &Trained) {
        self.replace(&other.value());
    }

    pub fn restore(&self) {
        let now = self.value();
        self.replace(&self.original.to(now.device()).to_dtype(now.dtype()));
        self.set_requires_grad(false);
    }

    fn replace(&self, value: &Tensor) {
        match &self.state {
            State::Param(parameter) => parameter.replace(value),
            State::Buffer(buffer) => buffer.replace(value),
        }
    }
}
