//! The template of a matmul, and of the three parts of a convolution: `C[m, n] = Σ A[m, k] · B[k, n] + bias[n]`.
//!
//! | File | Says |
//! |---|---|
//! | `product` | The sizes of the matrices, and where their elements are |
//! | `tiling` | A workgroup's tile, and into how many parts the sum is cut |
//! | `tiles` | How tiles of the operands reach shared memory, a turn ahead of their use |
//! | `fma`, `matrices` | A main loop for each family of instructions |
//! | `direct` | A thread for each sum, where a tile would be nearly empty |
//! | `parts` | How the parts of a sum are added |
//! | `epilogue` | What becomes of a finished sum |

mod direct;
mod epilogue;
mod fma;
mod matrices;
mod parts;
mod product;
mod tiles;
mod tiling;

use super::{call::CallTask, code::Scheduled};
use crate::ir::gpu::Gpu;
use epilogue::Ending;
use product::Product;
use tiling::Tiling;

pub(super) fn schedule(task: &CallTask<'_>, gpu: &Gpu) -> Vec<Scheduled> {
    let product = Product::of(task, gpu);
    let (tiling, whole) = (Tiling::new(&product, gpu), Ending::of(task, &product));
    let multiply = |ending: &Ending| match tiling.tile {
        None => direct::schedule(&product, tiling, ending, gpu),
        Some(tile) => match product.matrices {
            None => fma::schedule(&product, (tiling, tile), ending, gpu),
            Some(shape) => matrices::schedule(&product, (tiling, tile), shape, ending, gpu),
        },
    };
    if tiling.parts == 1 {
        return vec![multiply(&whole)];
    }
    let (in_parts, scratch) = whole.in_parts(&product, tiling.parts);
    vec![multiply(&in_parts), parts::schedule(&product, tiling.parts, scratch, &whole, gpu)]
}
