//! A storage of a PyTorch file, and the tensors that are strided views of it.

use crate::{
    DType, Device, Tensor,
    io::{
        fallible,
        found::Found,
        stream::{Parsed, Stream, check_shape, refuse},
    },
    layout,
};
use std::{cmp::Reverse, io::Read};

pub(super) struct Storage {
    pub len: usize,
    pub element_size: usize,
    pub views: Vec<View>,
}

/// In elements of its own dtype, which differs from the storage's if that is untyped.
pub(super) struct View {
    pub name: String,
    pub dtype: DType,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Storage {
    /// Takes the storage from the stream, and adds its tensors to `found`.
    pub fn read(mut self, stream: &mut Stream<impl Read>, is_big_endian: bool, found: &mut Found) -> Parsed<()> {
        let size = (self.len as u64).saturating_mul(self.element_size as u64);
        let Some(first) = self.views.first() else { return stream.skip(size, "a storage") };
        let mut bytes = stream.bytes(size, &format!("the storage of {:.200}", first.name))?;
        self.views.sort_by_key(|view| view.dtype as u8);
        for views in self.views.chunk_by(|a, b| a.dtype == b.dtype) {
            let width = views[0].dtype.size();
            let swap = |bytes: &mut [u8]| {
                if is_big_endian {
                    bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
                }
            };
            swap(&mut bytes);
            share(&bytes[..bytes.len() / width * width], views, found)?;
            swap(&mut bytes);
        }
        Ok(())
    }
}

/// Views of one dtype share a buffer, so they cost nothing however large they claim to be.
fn share(bytes: &[u8], views: &[View], found: &mut Found) -> Parsed<()> {
    let (first, len) = (&views[0], bytes.len() / views[0].dtype.size());
    views.iter().try_for_each(|view| view.check(len).map_err(|cause| format!("{}: {cause}", view.name)))?;
    let shape = if first.is_all(len) { &first.shape } else { std::slice::from_ref(&len) };
    let whole = fallible::tensor(bytes, shape, first.dtype, Device::Cpu)?;
    views.iter().try_for_each(|view| found.add(&view.name, Ok(view.of(&whole))))
}

impl View {
    /// The dimensions that move through the storage, with the greatest stride first.
    fn moving(&self) -> Vec<usize> {
        let mut dims: Vec<usize> =
            (0..self.shape.len()).filter(|&dim| self.shape[dim] > 1 && self.strides[dim] > 0).collect();
        dims.sort_by_key(|&dim| Reverse(self.strides[dim]));
        dims
    }

    /// The elements from the first that these dimensions reach to the last. It saturates.
    fn span(&self, dims: &[usize]) -> usize {
        dims.iter()
            .fold(1, |span: usize, &dim| span.saturating_add((self.shape[dim] - 1).saturating_mul(self.strides[dim])))
    }

    /// The sizes after the first `count` moving dimensions have been split off the storage.
    fn partly_split(&self, dims: &[usize], count: usize) -> Vec<usize> {
        dims[..count].iter().map(|&dim| self.shape[dim]).chain([self.span(&dims[count..])]).collect()
    }

    fn check(&self, len: usize) -> Parsed<()> {
        let (View { shape, strides, offset, .. }, dims) = (self, self.moving());
        check_shape(shape)?;
        if shape.contains(&0) {
            return Ok(());
        }
        if offset.saturating_add(self.span(&dims)) > len {
            refuse!("it is corrupt: {shape:?} with strides {strides:?} from {offset} passes the end of {len} elements");
        }
        (0..dims.len()).try_for_each(|count| check_shape(&self.partly_split(&dims, count)))
    }

    /// Whether it is the whole storage in row-major order.
    fn is_all(&self, len: usize) -> bool {
        let strides: Vec<i64> = self.strides.iter().map(|&stride| stride as i64).collect();
        layout::numel(&self.shape) == len
            && layout::same_strides(&self.shape, &strides, &layout::row_major(&self.shape))
    }

    fn of(&self, storage: &Tensor) -> Tensor {
        if self.shape.contains(&0) {
            return Tensor::from_bytes(&[], &self.shape, self.dtype);
        }
        if self.is_all(storage.numel()) {
            return storage.reshape(&self.shape);
        }
        let dims = self.moving();
        let mut x = storage.value.reshape(&[storage.numel()]).slice(0, self.offset as i64, 1, self.span(&dims));
        for (at, &dim) in dims.iter().enumerate() {
            let (size, stride, rest) = (self.shape[dim], self.strides[dim] as i64, &dims[at + 1..]);
            x = if rest.is_empty() {
                x.slice(at, 0, stride, size)
            } else {
                x.unfold(at, [size, self.span(rest)], stride, 1)
            };
        }
        let mut order: Vec<usize> = (0..dims.len()).collect();
        order.sort_by_key(|&at| dims[at]);
        let unstretched: Vec<usize> =
            (0..self.shape.len()).map(|dim| if dims.contains(&dim) { self.shape[dim] } else { 1 }).collect();
        Tensor::untracked(x.permute(&order).reshape(&unstretched).expand(&self.shape))
    }
}
