//! Arithmetic on sizes and strides.

use smallvec::{SmallVec, smallvec};

pub(crate) const MAX_RANK: usize = 16;

pub(crate) type Sizes = SmallVec<[usize; 4]>;
/// In elements.
pub(crate) type Strides = SmallVec<[i64; 4]>;

/// A short list is filled in place, which is several times quicker than `collect` or a call of `memcpy`.
#[inline]
pub(crate) fn from_fn<T: Copy + Default>(length: usize, mut number: impl FnMut(usize) -> T) -> SmallVec<[T; 4]> {
    if length > 4 {
        return SmallVec::from_vec((0..length).map(number).collect());
    }
    SmallVec::from_buf_and_len(std::array::from_fn(|at| if at < length { number(at) } else { T::default() }), length)
}

#[inline]
pub(crate) fn copied<T: Copy + Default>(numbers: &[T]) -> SmallVec<[T; 4]> {
    match numbers.len() {
        length @ ..=4 => from_fn(length, |at| numbers[at]),
        _ => SmallVec::from_slice(numbers),
    }
}

pub(crate) fn numel(sizes: &[usize]) -> usize {
    sizes.iter().product()
}

#[inline]
#[expect(clippy::manual_contains, reason = "`contains` is built for long lists, and each recorded op asks this")]
pub(crate) fn is_empty(sizes: &[usize]) -> bool {
    sizes.iter().any(|&size| size == 0)
}

/// Whether there are at most 2⁴⁸ elements, which keeps all arithmetic on addresses far from overflow.
pub(crate) fn is_addressable(sizes: &[usize]) -> bool {
    sizes.iter().try_fold(1u64, |product, &size| product.checked_mul(size.max(1) as u64)).is_some_and(|n| n <= 1 << 48)
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

/// NumPy's broadcasting: shapes align at their last dimension, and a size of one stretches.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Sizes> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut sizes = copied(long);
    for (size, &other) in sizes.iter_mut().rev().zip(short.iter().rev()) {
        match *size {
            1 => *size = other,
            _ if other == 1 || other == *size => {}
            _ => return None,
        }
    }
    Some(sizes)
}

/// Whether `shape` broadcasts to `whole` and leaves it as it is.
pub(crate) fn stretches_to(shape: &[usize], whole: &[usize]) -> bool {
    broadcast(shape, whole).is_some_and(|common| *common == *whole)
}

/// These lists one after another.
pub(crate) fn joined(parts: &[&[usize]]) -> Sizes {
    let mut all = Sizes::new();
    parts.iter().for_each(|part| part.iter().for_each(|&size| all.push(size)));
    all
}

pub(crate) fn row_major(sizes: &[usize]) -> Strides {
    dense(sizes, &from_fn(sizes.len(), |dim| dim))
}

/// Strides without gaps, for dimensions listed from the outermost to the innermost.
pub(crate) fn dense(sizes: &[usize], order: &[usize]) -> Strides {
    let mut strides: Strides = smallvec![0; sizes.len()];
    let mut stride = 1;
    for &dim in order.iter().rev() {
        strides[dim] = stride;
        stride *= sizes[dim].max(1) as i64;
    }
    strides
}

/// The dimensions from the outermost to the innermost. One that is broadcast or of size one keeps its place.
pub(crate) fn memory_order(sizes: &[usize], strides: &[i64]) -> Sizes {
    let mut order: Sizes = (0..sizes.len()).collect();
    let places: Sizes = (0..sizes.len()).filter(|&dim| sizes[dim] > 1 && strides[dim] != 0).collect();
    let mut sorted = places.clone();
    sorted.sort_by_key(|&dim| std::cmp::Reverse(strides[dim].abs()));
    for (place, dim) in places.into_iter().zip(sorted) {
        order[place] = dim;
    }
    order
}

pub(crate) fn same_strides(sizes: &[usize], a: &[i64], b: &[i64]) -> bool {
    sizes.iter().zip(a.iter().zip(b)).all(|(&size, (a, b))| size <= 1 || a == b)
}

/// The strides that show the same elements in another shape, if any do.
pub(crate) fn reshaped(sizes: &[usize], strides: &[i64], target: &[usize]) -> Option<Strides> {
    let mut source = sizes.iter().zip(strides).rev().filter(|(size, _)| **size != 1);
    let mut result: Strides = smallvec![0; target.len()];
    // A run of evenly spaced source elements that the target's dimensions have not used up.
    let (mut run, mut stride) = (1, 1);
    for (dim, &size) in target.iter().enumerate().rev() {
        while run % size.max(1) != 0 {
            let (&outer, &outer_stride) = source.next()?;
            if run == 1 {
                stride = outer_stride;
            } else if outer_stride != stride * run as i64 {
                return None;
            }
            run *= outer;
        }
        result[dim] = stride;
        run /= size.max(1);
        stride *= size as i64;
    }
    Some(result)
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Sizes {
    let mut inverse: Sizes = smallvec![0; order.len()];
    for (place, &dim) in order.iter().enumerate() {
        inverse[dim] = place;
    }
    inverse
}

/// The sizes with one of them replaced.
pub(crate) fn resized(sizes: &[usize], dim: usize, size: usize) -> Sizes {
    let mut sizes = copied(sizes);
    sizes[dim] = size;
    sizes
}
