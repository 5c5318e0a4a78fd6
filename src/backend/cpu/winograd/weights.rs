//! The filters' gradient, by the transposes of the same transforms. The sum over the tiles lies between them.

use super::{
    super::{
        matrix::Matrix,
        panels::{Panels, WIDEST_PANEL},
        parallel::{cut, share},
        scratch::with_scratch,
        simd::widest,
    },
    DEPTH, LANES, Lanes, PLACES, Winograd, add, both_ways, spacing, sub,
};
use std::{array, ops::Range};

/// The tiles that are transformed at once, and so the terms of each product.
const TERMS: usize = 48;

#[inline(always)]
fn of_gradient([a, b]: [Lanes; 2]) -> [Lanes; 4] {
    [a, add(a, b), sub(a, b), sub([0.0; LANES], b)]
}

#[inline(always)]
fn to_filter([a, b, c, d]: [Lanes; 4]) -> [Lanes; 3] {
    let halved = |x: Lanes| array::from_fn(|lane| 0.5 * x[lane]);
    let middle = halved(add(b, c));
    [add(a, middle), halved(sub(b, c)), add(middle, d)]
}

impl Winograd {
    /// Sums one of so many parts of the tiles, taking the result for its gradient. `gradient` gets a row for each tap and channel,
    /// and a column for each of these filters. Where it is not finite, it may have a NaN in place of an infinity.
    pub unsafe fn weight_gradient(&self, [part, parts]: [usize; 2], filters: &Range<usize>, gradient: &mut [f32]) {
        let (all, width, tiles) = (self.source.pixels.columns, filters.len(), share(self.tiles(), part, parts));
        let (per_left, per_sum) = (spacing(TERMS, all.min(DEPTH)), spacing(all.min(DEPTH), width));
        let lengths = [Panels::room(PLACES * (TERMS + 1) * width), PLACES * per_left, PLACES * per_sum];
        let gradient = gradient[..9 * all * width].as_mut_ptr();
        // SAFETY: the caller vouches for the matrices, and the scratch has room for every place.
        with_scratch(lengths, |[panels, lefts, sums]| unsafe {
            for channels in cut(0..all, DEPTH) {
                sums.fill(0.0);
                for group in cut(tiles.clone(), TERMS) {
                    self.transform_tiles(group.clone(), &channels, lefts);
                    let panels = self.transformed_gradients(group.clone(), filters, panels);
                    let places = lefts.chunks_exact_mut(per_left).zip(sums.chunks_exact_mut(per_sum));
                    for (place, (left, sums)) in places.enumerate() {
                        let left = Matrix::dense(left, group.len(), channels.len()).t();
                        let panels = panels.part_from(place * (group.len() + 1), 0);
                        panels.multiply(left, Matrix::dense(sums, channels.len(), width), true);
                    }
                }
                let (from, to) = (sums.as_ptr(), gradient.add(channels.start * width));
                widest(
                    #[inline(always)]
                    || {
                        for at in (0..channels.len() * width).step_by(LANES) {
                            both_ways(
                                |y, x| from.add((4 * y + x) * per_sum + at).cast::<Lanes>().read(),
                                to_filter,
                                |y, x, lanes| to.add((3 * y + x) * all * width + at).cast::<Lanes>().write(lanes),
                            );
                        }
                    },
                );
            }
        });
    }

    /// Each place has a row for each tile, and one to spare.
    unsafe fn transformed_gradients<'a>(
        &self,
        tiles: Range<usize>,
        filters: &Range<usize>,
        memory: &'a mut [f32],
    ) -> Panels<'a> {
        let (zeros, rows) = ([0.0; WIDEST_PANEL], tiles.len() + 1);
        let mut all = [[zeros.as_ptr(); 4]; TERMS];
        for (pixels, tile) in all.iter_mut().zip(tiles) {
            let (image, [top, left]) = self.corner(tile);
            for (at, pixel) in (0..).zip(pixels) {
                let own = self.result.pixel(image, [top + at / 2, left + at % 2], filters.start);
                *pixel = own.map_or(*pixel, <*mut f32>::cast_const);
            }
        }
        Panels::filled([PLACES * rows, filters.len()], memory, |own, panel| {
            let (width, panel) = (own.len(), &mut panel[..PLACES * rows * own.len()]);
            let to = panel.as_mut_ptr();
            // SAFETY: the caller vouches for the result, and the panel has room for every place.
            widest(
                #[inline(always)]
                || unsafe {
                    for (row, pixels) in all[..rows - 1].iter().enumerate() {
                        for lane in (0..width).step_by(LANES) {
                            let to = to.add(row * width + lane);
                            both_ways(
                                |y, x| pixels[2 * y + x].add(own.start + lane).cast::<Lanes>().read(),
                                of_gradient,
                                |y, x, lanes| to.add((4 * y + x) * rows * width).cast::<Lanes>().write(lanes),
                            );
                        }
                    }
                },
            );
            // A panel's last vector may reach into these.
            panel.chunks_exact_mut(rows * width).for_each(|place| place[(rows - 1) * width..].fill(0.0));
        })
    }
}
