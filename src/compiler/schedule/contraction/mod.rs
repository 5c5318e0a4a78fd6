//! The template of a matmul, and of the three parts of a convolution: `C[m, n] = Σ A[m, k] · B[k, n] + bias[n]`.
//!
//! | File | Says |
//! |---|---|
//! | `product` | The sizes of the matrices, and where their elements are |
//! | `tiling` | A workgroup's tile, and into how many parts the sum is cut |
//! | `place` | Which tile a workgroup has, and which group that is in |
//! | `tiles` | How tiles of the operands reach shared memory by way of registers, a turn ahead of their use |
//! | `fma`, `matrices`, `tensor_cores`, `split`, `unpacked` | A main loop for each family of instructions |
//! | `crews`, `finishers` | Large products of halves, where some threads copy, some multiply and some finish |
//! | `direct` | A thread for each sum, where a tile would be nearly empty |
//! | `dots` | A subgroup for a few long sums, where tiles would be too few |
//! | `strips` | A workgroup for each strip of a quantised matrix, where there are few rows |
//! | `unpack` | How a thread reads such a matrix |
//! | `depthwise` | A strip of pixels for each thread, where each channel has a filter of its own |
//! | `parts` | How the parts of a sum are added |
//! | `epilogue` | What becomes of a finished sum |

mod crews;
mod depthwise;
mod direct;
mod dots;
mod epilogue;
mod finishers;
mod fma;
mod matrices;
mod parts;
mod place;
mod product;
mod split;
mod strips;
mod tensor_cores;
mod tiles;
mod tiling;
mod unpack;
mod unpacked;

use super::{call::CallTask, code::Scheduled};
use crate::ir::{gpu::Gpu, op::Contraction};
use depthwise::Depthwise;
use epilogue::Ending;
use product::{Cores, Product};
use tiling::Tiling;

pub(super) fn schedule(task: &CallTask<'_>, contraction: Contraction, gpu: &Gpu) -> Vec<Scheduled> {
    let product = &Product::of(task, contraction, gpu);
    let whole = Ending::of(task, product);
    let in_parts = |parts: usize, multiply: &dyn Fn(&Ending) -> Scheduled| {
        if parts == 1 {
            return vec![multiply(&whole)];
        }
        let (ending, scratch) = whole.in_parts(product, parts);
        vec![multiply(&ending), parts::schedule(product, parts, scratch, &whole, gpu)]
    };
    if let Some(depthwise) = Depthwise::of(task, contraction, product, gpu) {
        return in_parts(depthwise.parts, &|ending| depthwise.schedule(ending, gpu));
    }
    if let Some(packing) = strips::packing_if_best(product) {
        return vec![strips::schedule(product, packing, &whole, gpu)];
    }
    if dots::is_best(product, gpu) {
        return vec![dots::schedule(product, &whole, gpu)];
    }
    if crews::is_best(product, &whole, gpu) {
        return vec![crews::schedule(product, &whole, gpu)];
    }
    let tiling = Tiling::new(product, gpu);
    in_parts(tiling.parts, &|ending| match (tiling.tile, product.cores) {
        (None, _) => direct::schedule(product, tiling, ending, gpu),
        (Some(tile), Cores::Ordinary) => fma::schedule(product, (tiling, tile), ending, gpu),
        (Some(tile), Cores::Matrices(shape)) => matrices::schedule(product, (tiling, tile), shape, ending, gpu),
        (Some(tile), Cores::Tensor(team)) => {
            let pipeline = match (product.dtype().is_half(), product.packed) {
                (false, _) => split::SPLIT,
                (true, None) => tensor_cores::COPIED,
                (true, Some(_)) => unpacked::UNPACKED,
            };
            tensor_cores::schedule(product, (tiling, tile), (team, pipeline), ending, gpu)
        }
    })
}

/// A matmul by the only template that can beat a library, if that takes it.
pub(super) fn rival(task: &CallTask<'_>, gpu: &Gpu) -> Option<Scheduled> {
    let product = &Product::of(task, Contraction::Matmul, gpu);
    let ending = &Ending::of(task, product);
    crews::is_best(product, ending, gpu).then(|| crews::schedule(product, ending, gpu))
}
