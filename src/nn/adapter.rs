//! A low-rank adapter, and its place in a layer.

use super::{Buffer, Mode, Param};
use crate::{Tensor, dropout, linear};
use parking_lot::RwLock;
use std::{
    ops::Range,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

/// Where a `Linear` keeps its adapter. A clone shares it.
#[derive(Clone, Debug, Default)]
pub(crate) struct AdapterSlot {
    adapter: Arc<RwLock<Option<Arc<Adapter>>>>,
    /// The rows of the weight, for a projection that is no `Linear` of its own.
    pub rows: Option<Range<usize>>,
    pub peft_name: Option<PeftName>,
}

/// From a layer's path to the one that it has in `transformers`, where they differ. Nothing, if it has none there.
pub(crate) type PeftName = fn(&str) -> Option<String>;

// An adapter is put in or taken out whole.
impl UnwindSafe for AdapterSlot {}
impl RefUnwindSafe for AdapterSlot {}

#[derive(Debug)]
pub(crate) struct Adapter {
    /// `[rank, inputs]`
    pub down: Param,
    /// `[outputs, rank]`
    pub up: Param,
    /// Saved with the matrices, so that a file says all that it means.
    pub scale: Buffer,
    /// The probability of dropping an input.
    pub dropout: f64,
    pub mode: Mode,
}

impl Adapter {
    // The names of its state, under its layer's. The first two are those of `peft`.
    pub const DOWN: &str = "lora_A.weight";
    pub const UP: &str = "lora_B.weight";
    pub const SCALE: &str = "lora_scale";
}

impl AdapterSlot {
    pub fn for_rows(rows: Option<Range<usize>>) -> AdapterSlot {
        AdapterSlot { rows, ..AdapterSlot::default() }
    }

    pub fn is_shared_with(&self, other: &AdapterSlot) -> bool {
        Arc::ptr_eq(&self.adapter, &other.adapter)
    }

    pub fn get(&self) -> Option<Arc<Adapter>> {
        self.adapter.read().clone()
    }

    pub fn set(&self, adapter: Option<Arc<Adapter>>) {
        *self.adapter.write() = adapter;
    }

    /// What the layer gives for `input`, if its own weights give `output`.
    #[track_caller]
    pub fn adapt(&self, input: &Tensor, output: Tensor) -> Tensor {
        let Some(adapter) = self.get() else { return output };
        let (down, up) = (adapter.down.tensor(), adapter.up.tensor());
        let thin =
            linear(&dropout(&input.to_dtype(down.dtype()), adapter.dropout, adapter.mode.is_training()), &down, None);
        (&output + linear(&(thin * adapter.scale.tensor()), &up, None)).to_dtype(output.dtype())
    }
}
