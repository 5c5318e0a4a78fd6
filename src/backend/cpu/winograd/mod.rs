//! Convolution by 3 × 3 filters with 16 products for each 2 × 2 outputs, in place of 36 (Lavin and Gray, 2015).
//!
//! An output is still made from its own window alone. Larger tiles would lose that, and several bits.

mod weights;

use super::{
    matrix::Matrix,
    panels::{Panels, ROWS, WIDEST_PANEL},
    parallel::{self, cut, share},
    scratch::{LINE, with_scratch},
    simd::{next_vector, widest},
};
use std::{
    array,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
};

const LANES: usize = 8;
/// The places of a transformed tile or filter. Each has a matmul of its own.
const PLACES: usize = 16;
/// The channels and the tiles that are transformed at once, which leaves them in the L2 cache.
const DEPTH: usize = 64;
const GROUP: usize = 4 * ROWS;
/// The sums of so many tiles wait for the next channels, and so share their transformed filters.
const BAND: usize = 10 * GROUP;
/// With fewer channels or tiles, the transforms cost what the products save.
const LEAST_CHANNELS: usize = 32;
const LEAST_TILES: usize = 12;

type Lanes = [f32; LANES];

/// A batch, with a row for each pixel.
#[derive(Clone, Copy)]
pub(super) struct Images {
    pub pixels: Matrix,
    pub size: [usize; 2],
}

/// With a column for each channel of the result.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "there is one for a whole convolution")]
pub(super) enum Filters {
    /// A matrix for each tap, with a row for each channel.
    ByTap([Matrix; 9]),
    /// Nine rows for each channel.
    ByChannel(Matrix),
}

pub(super) struct Winograd {
    pub source: Images,
    pub filters: Filters,
    pub result: Images,
    pub padding: [isize; 2],
}

#[inline(always)]
fn add(a: Lanes, b: Lanes) -> Lanes {
    array::from_fn(|lane| a[lane] + b[lane])
}

#[inline(always)]
fn sub(a: Lanes, b: Lanes) -> Lanes {
    array::from_fn(|lane| a[lane] - b[lane])
}

/// Transforms a square along both of its sides.
#[inline(always)]
fn both_ways<const FROM: usize, const TO: usize>(
    read: impl Fn(usize, usize) -> Lanes,
    transform: impl Fn([Lanes; FROM]) -> [Lanes; TO],
    mut write: impl FnMut(usize, usize, Lanes),
) {
    let (mut half, mut line) = ([[[0.0; LANES]; FROM]; TO], [[0.0; LANES]; FROM]);
    for x in 0..FROM {
        for (y, lanes) in line.iter_mut().enumerate() {
            *lanes = read(y, x);
        }
        for (row, lanes) in half.iter_mut().zip(transform(line)) {
            row[x] = lanes;
        }
    }
    for (y, row) in half.into_iter().enumerate() {
        for (x, lanes) in transform(row).into_iter().enumerate() {
            write(y, x, lanes);
        }
    }
    next_vector();
}

#[inline(always)]
fn of_filter([a, b, c]: [Lanes; 3]) -> [Lanes; 4] {
    let (ends, halved) = (add(a, c), |x: Lanes| array::from_fn(|lane| 0.5 * x[lane]));
    [a, halved(add(ends, b)), halved(sub(ends, b)), c]
}

#[inline(always)]
fn of_tile([a, b, c, d]: [Lanes; 4]) -> [Lanes; 4] {
    [sub(a, c), add(b, c), sub(c, b), sub(b, d)]
}

#[inline(always)]
fn of_sums([a, b, c, d]: [Lanes; 4]) -> [Lanes; 2] {
    [add(add(a, b), c), sub(sub(b, c), d)]
}

/// The distance between the places' matrices. A power of two would put them all in one set of the cache.
const fn spacing(rows: usize, columns: usize) -> usize {
    rows * columns + LINE
}

impl Filters {
    fn part(self, channels: Range<usize>, filters: &Range<usize>) -> Filters {
        match self {
            Filters::ByTap(taps) => {
                Filters::ByTap(taps.map(|tap| tap.with_rows(channels.clone()).with_columns(filters.clone())))
            }
            Filters::ByChannel(all) => {
                Filters::ByChannel(all.with_rows(9 * channels.start..9 * channels.end).with_columns(filters.clone()))
            }
        }
    }

    /// One place's share of their memory.
    fn share(self, place: usize) -> Option<Matrix> {
        match self {
            Filters::ByTap(taps) => taps.get(place).copied(),
            Filters::ByChannel(all) => Some(all.with_columns(share(all.columns, place, PLACES))),
        }
    }

    /// Each place has a row for each channel, and one to spare.
    unsafe fn transformed(self, channels: Range<usize>, filters: Range<usize>, memory: &mut [f32]) -> Panels<'_> {
        let rows = channels.len() + 1;
        Panels::filled([PLACES * rows, filters.len()], memory, |own, panel| {
            let (width, own) = (own.len(), filters.start + own.start..filters.start + own.end);
            let panel = &mut panel[..PLACES * rows * width];
            // SAFETY: the caller vouches for the filters, and the panel has room for every place.
            with_scratch([9 * LINE * width], |[block]| unsafe {
                for some in cut(channels.clone(), LINE) {
                    let [per_tap, per_channel] = match self.part(some.clone(), &own) {
                        Filters::ByTap(taps) => {
                            for (tap, memory) in taps.iter().zip(block.chunks_exact_mut(LINE * width)) {
                                tap.copy_into(memory);
                            }
                            [LINE * width, width]
                        }
                        Filters::ByChannel(all) => {
                            all.copy_into(block);
                            [width, 9 * width]
                        }
                    };
                    let (from, to) = (block.as_ptr(), panel.as_mut_ptr().add((some.start - channels.start) * width));
                    widest(
                        #[inline(always)]
                        || {
                            for channel in 0..some.len() {
                                for lane in (0..width).step_by(LANES) {
                                    let (from, to) =
                                        (from.add(channel * per_channel + lane), to.add(channel * width + lane));
                                    both_ways(
                                        |y, x| from.add((3 * y + x) * per_tap).cast::<Lanes>().read(),
                                        of_filter,
                                        |y, x, lanes| to.add((4 * y + x) * rows * width).cast::<Lanes>().write(lanes),
                                    );
                                }
                            }
                        },
                    );
                }
            });
            // A panel's last vector may reach into these.
            panel.chunks_exact_mut(rows * width).for_each(|place| place[channels.len() * width..].fill(0.0));
        })
    }
}

impl Images {
    /// The first channel of a pixel, unless that is outside the image.
    #[inline(always)]
    fn pixel(&self, image: usize, [y, x]: [isize; 2], channel: usize) -> Option<*mut f32> {
        let ([height, width], [y, x]) = (self.size, [y as usize, x as usize]);
        (y < height && x < width).then(|| self.pixels.at((image * height + y) * width + x, channel))
    }
}

impl Winograd {
    fn tiles(&self) -> usize {
        let [height, width] = self.result.size;
        self.result.pixels.rows / (height * width) * height.div_ceil(2) * width.div_ceil(2)
    }

    /// A tile's image, and its first row and column there.
    #[inline(always)]
    fn corner(&self, tile: usize) -> (usize, [isize; 2]) {
        let [down, across] = self.result.size.map(|size| size.div_ceil(2));
        (tile / (down * across), [tile / across % down, tile % across].map(|at| 2 * at as isize))
    }

    pub fn pays(&self) -> bool {
        let suits = |images: Images| {
            images.pixels.columns >= LEAST_CHANNELS
                && images.pixels.columns.is_multiple_of(LANES)
                && !images.size.contains(&1)
        };
        suits(self.source) && suits(self.result) && self.tiles() >= LEAST_TILES
    }

    /// Whether all of the result is finite. If not, it may have a NaN where the plain sums have an infinity.
    ///
    /// The matrices are `f32`, and nothing else may touch the result meanwhile.
    pub unsafe fn compute(&self, threads: usize) -> bool {
        let (blocks, tiles) = (Vec::from_iter(cut(0..self.result.pixels.columns, WIDEST_PANEL)), self.tiles());
        let chunks = (4 * threads - 3).div_ceil(blocks.len()).min(tiles.div_ceil(2 * GROUP)).max(tiles.div_ceil(BAND));
        let is_finite = AtomicBool::new(true);
        parallel::for_each(chunks * blocks.len(), threads, &|task| {
            // SAFETY: the caller vouches for the matrices, and no other task writes these filters of these tiles.
            if !unsafe { self.band(share(tiles, task / blocks.len(), chunks), &blocks[task % blocks.len()]) } {
                is_finite.store(false, Ordering::Relaxed);
            }
        });
        is_finite.into_inner()
    }

    unsafe fn band(&self, tiles: Range<usize>, filters: &Range<usize>) -> bool {
        let (all, width, mut is_finite) = (self.source.pixels.columns, filters.len(), true);
        let (per_group, per_place) = (PLACES * spacing(GROUP, width), spacing(GROUP, DEPTH));
        let waiting = if all > DEPTH { tiles.len().div_ceil(GROUP) } else { 1 };
        let lengths = [Panels::room(PLACES * (DEPTH + 1) * width), PLACES * per_place, waiting * per_group];
        // SAFETY: the caller vouches for the matrices, and the scratch has room for every place.
        with_scratch(lengths, |[panels, lefts, sums]| unsafe {
            for channels in cut(0..all, DEPTH) {
                let panels = self.filters.transformed(channels.clone(), filters.clone(), panels);
                let next = self.filters.part(channels.end..all.min(channels.end + DEPTH), filters);
                for (at, group) in cut(tiles.clone(), GROUP).enumerate() {
                    let sums = &mut sums[at % waiting * per_group..][..per_group];
                    self.transform_tiles(group.clone(), &channels, lefts);
                    let places = lefts.chunks_exact_mut(per_place).zip(sums.chunks_exact_mut(per_group / PLACES));
                    for (place, (left, sums)) in places.enumerate() {
                        let left = Matrix::dense(left, group.len(), channels.len());
                        let panels = panels.part_from(place * (channels.len() + 1), 0);
                        let panels = panels.before(next.share(place).filter(|_| group.end == tiles.end));
                        panels.multiply(left, Matrix::dense(sums, group.len(), width), channels.start > 0);
                    }
                    if channels.end == all {
                        is_finite &= self.finish_tiles(group, filters, sums);
                    }
                }
            }
        });
        is_finite
    }

    unsafe fn transform_tiles(&self, tiles: Range<usize>, channels: &Range<usize>, places: &mut [f32]) {
        let (zeros, depth, per_place, places) =
            ([0.0; DEPTH], channels.len(), places.len() / PLACES, places.as_mut_ptr());
        widest(
            #[inline(always)]
            || {
                for (row, tile) in tiles.enumerate() {
                    let (image, [top, left]) = self.corner(tile);
                    let pixels: [*const f32; PLACES] = array::from_fn(|at| {
                        let place = [top + at as isize / 4 - self.padding[0], left + at as isize % 4 - self.padding[1]];
                        self.source.pixel(image, place, channels.start).map_or(zeros.as_ptr(), |own| own.cast_const())
                    });
                    for lane in (0..depth).step_by(LANES) {
                        // SAFETY: the caller vouches for the source, and for room for every place.
                        unsafe {
                            let to = places.add(row * depth + lane);
                            both_ways(
                                |y, x| pixels[4 * y + x].add(lane).cast::<Lanes>().read(),
                                of_tile,
                                |y, x, lanes| to.add((4 * y + x) * per_place).cast::<Lanes>().write(lanes),
                            );
                        }
                    }
                }
            },
        );
    }

    unsafe fn finish_tiles(&self, tiles: Range<usize>, filters: &Range<usize>, sums: &[f32]) -> bool {
        // It is NaN once an output is not finite.
        let (width, mut residue) = (filters.len(), [0.0; LANES]);
        widest(
            #[inline(always)]
            || {
                let mut own = [0.0; LANES];
                for (row, tile) in tiles.enumerate() {
                    let (image, [top, left]) = self.corner(tile);
                    let pixels: [_; 4] = array::from_fn(|at| {
                        self.result.pixel(image, [top + at as isize / 2, left + at as isize % 2], filters.start)
                    });
                    for lane in (0..width).step_by(LANES) {
                        // SAFETY: the caller vouches for the result, and for the sums of every place.
                        unsafe {
                            let from = sums.as_ptr().add(row * width + lane);
                            both_ways(
                                |y, x| from.add((4 * y + x) * spacing(GROUP, width)).cast::<Lanes>().read(),
                                of_sums,
                                |y, x, lanes| {
                                    if let Some(pixel) = pixels[2 * y + x] {
                                        pixel.add(lane).cast::<Lanes>().write(lanes);
                                        own = add(own, sub(lanes, lanes));
                                    }
                                },
                            );
                        }
                    }
                }
                residue = own;
            },
        );
        residue == [0.0; LANES]
    }
}
