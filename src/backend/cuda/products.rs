//! Products on tensor cores in CUDA C. The helpers that they call are in `kernels-cuda/tiles.cu`.

use crate::{
    dtype::DType,
    ir::{
        gpu::Team,
        loops::{Left, Product, SharedTile, VariableId},
    },
};
use std::collections::BTreeSet;

/// The lines that start these. `pointer` spells a tile's address, without its offset.
pub(super) fn multiply(team: Team, products: &[Product], pointer: impl Fn(&SharedTile) -> String) -> Vec<String> {
    if team == Team::Subgroup {
        return products.iter().map(|product| in_warp(product, &pointer)).collect();
    }
    let registers = products.iter().flat_map(|product| match product.left {
        Left::Registers(left, _) => [product.sum, left],
        Left::Shared(_) => [product.sum; 2],
    });
    let each = products.iter().map(|product| in_warpgroup(product, &pointer));
    let start = pins(registers).chain([instruction("wgmma.fence.sync.aligned")]);
    start.chain(each).chain([instruction("wgmma.commit_group.sync.aligned")]).collect()
}

pub(super) fn wait(pending: usize, sums: &[VariableId]) -> Vec<String> {
    let wait = instruction(&format!("wgmma.wait_group.sync.aligned {pending}"));
    [wait].into_iter().chain(pins(sums.iter().copied())).collect()
}

fn instruction(text: &str) -> String {
    format!("asm volatile(\"{text};\" ::: \"memory\");")
}

fn pins(variables: impl Iterator<Item = VariableId>) -> impl Iterator<Item = String> {
    variables.collect::<BTreeSet<_>>().into_iter().map(|variable| format!("pin(v{variable});"))
}

fn in_warp(product: &Product, pointer: impl Fn(&SharedTile) -> String) -> String {
    let Product { sum, first, columns, adds, right: SharedTile { along_rows, .. }, .. } = product;
    let pointer = |tile: &SharedTile| format!("{} + {}", pointer(tile), tile.offset);
    let left = match &product.left {
        Left::Registers(pairs, first) => format!("(const u32*)v{pairs} + {first}"),
        Left::Shared(tile) => format!("load_left<{}>({}).pairs", tile.along_rows, pointer(tile)),
    };
    format!("multiply<{columns}, {adds}, {along_rows}>(v{sum} + {first}, {left}, {});", pointer(&product.right))
}

fn in_warpgroup(product: &Product, pointer: impl Fn(&SharedTile) -> String) -> String {
    let &Product { sum, first, columns, adds, right: SharedTile { along_rows, .. }, .. } = product;
    let (count, dtype): (usize, DType) = (columns / 2, product.right.dtype);
    let numbers = |from: usize, count: usize| joined((from..from + count).map(|at| format!("%{at}")));
    let described = |tile: &SharedTile| format!("\"l\"(describe({}, {}))", pointer(tile), tile.offset);
    let (left, inputs, left_order) = match &product.left {
        Left::Registers(pairs, first) => {
            let registers = joined((*first..first + 4).map(|at| format!("\"r\"(v{pairs}[{at}])")));
            (format!("{{{}}}", numbers(count + 1, 4)), registers, "")
        }
        Left::Shared(tile) => (numbers(count + 1, 1), described(tile), if tile.along_rows { " 0," } else { " 1," }),
    };
    format!(
        "asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {{{}}}, {left}, %{count}, {}, 1, 1,\
         {left_order} {};\" : {} : {}, {inputs});",
        numbers(0, count),
        u8::from(adds),
        u8::from(!along_rows),
        joined((first..first + count).map(|at| format!("\"+f\"(v{sum}[{at}])"))),
        described(&product.right),
    )
}

fn joined(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
