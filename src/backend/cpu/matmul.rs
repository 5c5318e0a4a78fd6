//! Matmul: cuts each product into about one tile for each thread, since a tile packs its operands anew.

use super::{
    matrix::Matrix,
    parallel::{self, cut},
    pointer,
    product::{Product, SMALL_PRODUCT},
    scratch::LINE,
};
use crate::{
    backend::Bindings,
    ir::{op::Grouping, plan::Call},
    layout,
};

/// Below this many multiplications, sharing costs more than it saves.
pub(super) const PARALLEL_PRODUCTS: usize = 1 << 19;
/// Many threads differ in speed. To even that out each takes up to eight tiles, of at least so many multiplications.
const SHARED_TILE: usize = 1 << 23;
const TILES_PER_THREAD: usize = 8;
/// No product takes less time than so many multiplications would.
const LEAST_COST: usize = 1 << 11;

pub(super) fn run(call: &Call, bindings: &Bindings) {
    let shape = &call.outputs[0].shape;
    let batches = layout::numel(&shape[..shape.len() - 2]);
    let product = |batch: usize| {
        let [a, b, c] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(|x| Matrix::of(x, bindings, batch));
        let bias = call.inputs.get(2).map(|bias| match bias.shape.len() {
            1 => Matrix::flat(bias, bindings, c.columns).repeated(c.rows),
            _ => Matrix::of(bias, bindings, batch),
        });
        Product { a, b, bias, c }
    };
    let each = layout::numel(&shape[shape.len() - 2..]) * call.inputs[0].shape[shape.len() - 1].max(1);
    if each > SMALL_PRODUCT {
        return multiply((0..batches).map(product).collect());
    }
    // Listing so many would take one thread as long as computing them.
    let per_task = PARALLEL_PRODUCTS / 2 / each.max(LEAST_COST);
    parallel::for_each(batches.div_ceil(per_task), parallel::threads(true), &|task| {
        for batch in task * per_task..batches.min((task + 1) * per_task) {
            // SAFETY: the matrices are the call's own, and no other task writes this result.
            unsafe { product(batch).compute() }
        }
    });
}

pub(super) fn run_grouped(grouping: Grouping, call: &Call, bindings: &Bindings) {
    let (a, ends) = (Matrix::of(&call.inputs[0], bindings, 0), &call.inputs[2]);
    // SAFETY: the operand is a vector of `i64`, which nothing writes meanwhile.
    let ends: &[i64] = unsafe { std::slice::from_raw_parts(pointer(bindings.address(ends.slice)), ends.shape[0]) };
    let of = |group: usize| [&call.inputs[1], &call.outputs[0]].map(|x| Matrix::of(x, bindings, group));
    let (mut products, mut start) = (Vec::new(), 0);
    for (group, &end) in ends.iter().enumerate() {
        let ([b, c], rows) = (of(group), start..(end.max(0) as usize).clamp(start, a.rows));
        let a = a.with_rows(rows.clone());
        start = rows.end;
        products.push(match grouping {
            Grouping::Rows => Product { a, b, bias: None, c: c.with_rows(rows) },
            Grouping::Terms => Product { a: a.t(), b: b.with_rows(rows), bias: None, c },
        });
    }
    if grouping == Grouping::Rows {
        let ([b, c], rest) = (of(0), start..a.rows);
        let a = a.with_rows(rest.clone()).with_columns(0..0);
        products.push(Product { a, b: b.with_rows(0..0), bias: None, c: c.with_rows(rest) });
    }
    products.retain(|product| product.c.len() > 0);
    multiply(products);
}

fn multiply(products: Vec<Product>) {
    let work: usize = products.iter().map(Product::work).sum();
    let threads = parallel::threads(work >= PARALLEL_PRODUCTS).min(2 * work / PARALLEL_PRODUCTS).max(1);
    let wanted =
        if threads > 2 { threads * (work / threads / SHARED_TILE).clamp(1, TILES_PER_THREAD) } else { threads };
    let tiles = products.into_iter().flat_map(|product| {
        let count = (wanted as f64 * (product.work() as f64 / work as f64)).ceil() as usize;
        tiles(product.oriented(), count.max(1))
    });
    let tiles: Vec<Product> = tiles.collect();
    // SAFETY: each tile lies within the call's operands, and no other writes its part of the result.
    parallel::for_each(tiles.len(), threads, &|task| unsafe { tiles[task].compute() });
}

/// About so many, and as nearly square as may be.
fn tiles(product: Product, count: usize) -> impl Iterator<Item = Product> {
    let Matrix { rows, columns, .. } = product.c;
    // A tile has whole cache lines, and whole panels if it is wide.
    let sides = |down: usize| {
        let width = columns.div_ceil(count / down);
        [rows.div_ceil(down).next_multiple_of(LINE / 2), width.next_multiple_of(if width > 256 { 64 } else { LINE })]
    };
    let cost = |&[height, width]: &[usize; 2]| (height + LINE) * (width + LINE / 2);
    let choices = (1..=count).filter(|&down| count.is_multiple_of(down)).map(sides);
    let [height, width] =
        choices.min_by_key(cost).expect("one divides the count").map(|side| side.min(product.longest_side()));
    cut(0..rows, height)
        .flat_map(move |rows| cut(0..columns, width).map(move |columns| product.part(rows.clone(), columns)))
}
