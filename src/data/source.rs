//! Either kind of loader, as a trainer uses it.

use super::{Batches, DataLoader, Pass, StreamBatches, StreamLoader, Tensors};
use crate::{Device, Result, StateDict, origin::fail};

/// A [`DataLoader`] or a [`StreamLoader`].
pub trait Loader<T>: sealed::Loader<T> {}

impl<T, L: sealed::Loader<T>> Loader<T> for L {}

pub(crate) mod sealed {
    use super::{Device, Pass, Source};

    pub trait Loader<T> {
        /// With its batches on this device.
        fn source(&self, device: Device, pass: Pass) -> Source<T>;
    }
}

pub enum Source<T> {
    Indexed(DataLoader<T>),
    Streamed(StreamLoader<T>),
}

pub(crate) enum Cursor<T> {
    Indexed(Batches<T>),
    Streamed(StreamBatches<T>),
}

impl<T: Tensors> sealed::Loader<T> for DataLoader<T> {
    fn source(&self, device: Device, pass: Pass) -> Source<T> {
        Source::Indexed(if pass == Pass::Training { self.onto(device) } else { self.for_evaluation(device) })
    }
}

impl<T: Tensors> sealed::Loader<T> for StreamLoader<T> {
    fn source(&self, device: Device, pass: Pass) -> Source<T> {
        Source::Streamed(self.onto(device, pass))
    }
}

impl<T: Tensors> sealed::Loader<T> for Source<T> {
    fn source(&self, device: Device, pass: Pass) -> Source<T> {
        match self {
            Source::Indexed(loader) => loader.source(device, pass),
            Source::Streamed(loader) => loader.source(device, pass),
        }
    }
}

impl<T: Tensors> Source<T> {
    /// The batches in an epoch, if that is known.
    pub(crate) fn len(&self) -> Option<usize> {
        if let Source::Indexed(loader) = self { Some(loader.len()) } else { None }
    }

    pub(crate) fn start(&self) -> Cursor<T> {
        match self {
            Source::Indexed(loader) => Cursor::Indexed(loader.iter()),
            Source::Streamed(loader) => Cursor::Streamed(loader.iter()),
        }
    }

    pub(crate) fn state_dict(&self) -> StateDict {
        match self {
            Source::Indexed(loader) => loader.state_dict(),
            Source::Streamed(loader) => loader.state_dict(),
        }
    }

    pub(crate) fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        match self {
            Source::Indexed(loader) => loader.load_state_dict(state),
            Source::Streamed(loader) => loader.load_state_dict(state),
        }
    }

    /// Itself without a share of its samples, and that share.
    #[track_caller]
    pub(crate) fn hold_out(self, share: f64) -> [Source<T>; 2] {
        let Source::Indexed(loader) = self else {
            fail!("a stream cannot be split. Give `validation` a loader of its own")
        };
        loader.hold_out(share).map(Source::Indexed)
    }
}

impl<T: Tensors> Cursor<T> {
    pub fn try_next(&mut self) -> Result<Option<T>> {
        match self {
            Cursor::Indexed(batches) => batches.try_next(),
            Cursor::Streamed(batches) => batches.try_next(),
        }
    }

    /// The batches that are left, if that is known. A stream knows it at its end.
    pub fn left(&self) -> Option<usize> {
        match self {
            Cursor::Indexed(batches) => Some(batches.len()),
            Cursor::Streamed(batches) => batches.is_over().then_some(0),
        }
    }
}
