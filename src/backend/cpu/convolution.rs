//! Convolution in `f32`, a tile of pixels at a time. Only that tile's windows are ever in memory.

use super::{
    matmul::PARALLEL_PRODUCTS,
    matrix::Matrix,
    panels::{Panels, ROWS, WIDEST_PANEL},
    parallel::{self, cut, share},
    scratch::with_scratch,
    simd::widest,
    winograd::{Filters, Images, Winograd},
};
use crate::{
    backend::Bindings,
    ir::op::{Convolution, ConvolutionPart, Window},
    ir::plan::{Call, Operand},
};
use parking_lot::Mutex;
use std::{
    array,
    ops::Range,
    slice,
    sync::atomic::{AtomicBool, Ordering},
};

/// The elements of a tile's windows, and its most pixels.
const TILE: usize = 1 << 14;
const TILE_PIXELS: usize = 256;
/// A window whose rows have up to so many elements is not worth copying by rows.
const SHORT_SPAN: usize = 12;
/// The weight's gradient is summed by about this many tasks, whatever the number of threads.
const SUMMING_TASKS: usize = 32;
const SUMMED_PIXELS: usize = 512;

/// Each tensor is channels-last, and so a matrix with a row for each pixel or filter.
struct Layer<'a> {
    bindings: &'a Bindings,
    input: &'a Operand,
    weight: &'a Operand,
    output: &'a Operand,
    down: Window,
    across: Window,
    groups: usize,
    /// Of one group; likewise the next two.
    channels: usize,
    filters: usize,
    taps: usize,
    /// Of the output, in the whole batch.
    pixels: usize,
}

pub(super) fn run(convolution: Convolution, part: ConvolutionPart, call: &Call, bindings: &Bindings) {
    let [input, weight, output] = part.in_roles([&call.inputs[0], &call.inputs[1]], &call.outputs[0]);
    let [down, across] = [0, 1].map(|axis| convolution.window(axis, &weight.shape));
    let (groups, channels) = (convolution.groups as usize, weight.shape[1]);
    let (filters, taps) = (weight.shape[0] / groups, channels * down.len * across.len);
    let pixels = output.shape[0] * output.shape[2] * output.shape[3];
    let layer = Layer { bindings, input, weight, output, down, across, groups, channels, filters, taps, pixels };
    let threads = parallel::threads(groups * filters * taps * pixels >= PARALLEL_PRODUCTS);
    let winograd = layer.winograd(part);
    match part {
        ConvolutionPart::WeightGrad => {
            if winograd.is_none() || !layer.weight_gradient(threads, winograd.as_ref()) {
                layer.weight_gradient(threads, None);
            }
        }
        // SAFETY: the matrices are the call's own.
        _ if winograd.is_some_and(|winograd| unsafe { winograd.compute(threads) }) => {}
        ConvolutionPart::Output => layer.forward(threads),
        ConvolutionPart::InputGrad => layer.input_gradient(threads),
    }
}

impl Layer<'_> {
    fn tile_pixels(&self) -> usize {
        (TILE / self.taps).clamp(8 * ROWS, TILE_PIXELS) / ROWS * ROWS
    }

    fn inputs(&self) -> Matrix {
        Matrix::flat(self.input, self.bindings, self.groups * self.channels)
    }

    fn weights(&self, filters: &Range<usize>) -> Matrix {
        Matrix::flat(self.weight, self.bindings, self.taps).with_rows(filters.clone())
    }

    fn outputs(&self, filters: &Range<usize>) -> Matrix {
        Matrix::flat(self.output, self.bindings, self.groups * self.filters).with_columns(filters.clone())
    }

    fn filters_of(&self, group: usize) -> Range<usize> {
        group * self.filters..(group + 1) * self.filters
    }

    fn is_channels_last(&self) -> bool {
        self.taps == self.channels || self.channels == 1 || self.weight.strides[1] == 1
    }

    /// The input's gradient is a convolution too, by the filters turned about.
    fn winograd(&self, part: ConvolutionPart) -> Option<Winograd> {
        let axes = [self.down, self.across];
        if self.groups > 1 || axes.iter().any(|axis| (axis.len, axis.stride, axis.dilation) != (3, 1, 1)) {
            return None;
        }
        let (all, padding) = (0..self.filters, axes.map(|axis| axis.padding as isize));
        let [input, output] = [(self.inputs(), self.input), (self.outputs(&all), self.output)]
            .map(|(pixels, operand)| Images { pixels, size: [operand.shape[2], operand.shape[3]] });
        let tap = |tap: usize| self.weights(&all).with_columns(tap * self.channels..(tap + 1) * self.channels);
        let winograd = match part {
            ConvolutionPart::Output | ConvolutionPart::WeightGrad => {
                let filters = match self.is_channels_last() {
                    true => Filters::ByTap(array::from_fn(|at| tap(at).t())),
                    false => Filters::ByChannel(self.weights(&all).t()),
                };
                Winograd { source: input, filters, result: output, padding }
            }
            ConvolutionPart::InputGrad => {
                let filters = Filters::ByTap(array::from_fn(|at| tap(8 - at)));
                Winograd { source: output, filters, result: input, padding: padding.map(|padding| 2 - padding) }
            }
        };
        winograd.pays().then_some(winograd)
    }

    /// Each group's filters, a panel at a time.
    fn filter_blocks(&self) -> Vec<Range<usize>> {
        cut(0..self.groups * self.filters, self.filters).flat_map(|group| cut(group, WIDEST_PANEL)).collect()
    }

    /// Calls `visit(tap, element, len)` for each span of these pixels' windows that lies in these `rows` of an image.
    #[inline(always)]
    fn spans(
        &self,
        pixels: Range<usize>,
        rows: &Range<usize>,
        group: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let Layer { down, across, channels, groups, taps, .. } = *self;
        let [height, width] = [self.input.shape[2], self.input.shape[3]];
        let [lines, line] = [self.output.shape[2], self.output.shape[3]];
        let (mut image, mut y, mut x) =
            (pixels.start / (lines * line), pixels.start / line % lines, pixels.start % line);
        for pixel in 0..pixels.len() {
            // In the padded image.
            let left = x * across.stride;
            for i in 0..down.len {
                let row = (y * down.stride + i * down.dilation).wrapping_sub(down.padding);
                if !rows.contains(&row) {
                    continue;
                }
                let mut span = |j: usize, count: usize| {
                    let source = (image * height + row) * width + left + j * across.dilation - across.padding;
                    let tap = pixel * taps + (i * across.len + j) * channels;
                    visit(tap, (source * groups + group) * channels, count * channels);
                };
                if groups == 1 && across.dilation == 1 {
                    let first = across.padding.saturating_sub(left);
                    let end = (across.padding + width).saturating_sub(left).min(across.len);
                    if first < end {
                        span(first, end - first);
                    }
                } else {
                    let inside = |j: &usize| (left + j * across.dilation).wrapping_sub(across.padding) < width;
                    (0..across.len).filter(inside).for_each(|j| span(j, 1));
                }
            }
            (image, y, x) = match (x + 1 < line, y + 1 < lines) {
                (true, _) => (image, y, x + 1),
                (false, true) => (image, y + 1, 0),
                (false, false) => (image + 1, 0, 0),
            };
        }
    }

    /// A row of taps for each pixel.
    unsafe fn windows(&self, pixels: Range<usize>, group: usize, memory: &mut [f32]) -> Matrix {
        let (inputs, count, mut filled) = (self.inputs(), pixels.len(), 0);
        if [self.down, self.across].iter().all(|axis| (axis.len, axis.stride, axis.padding) == (1, 1, 0)) {
            return inputs.with_rows(pixels).with_columns(group * self.channels..(group + 1) * self.channels);
        }
        // SAFETY: the caller vouches that nothing writes the input.
        let elements: &[f32] = unsafe { slice::from_raw_parts(inputs.at(0, 0), inputs.len()) };
        if self.channels * self.across.len <= SHORT_SPAN {
            self.tap_by_tap(pixels, group, elements, memory);
            return Matrix::dense(memory, self.taps, count).t();
        }
        self.spans(pixels, &(0..self.input.shape[2]), group, |tap, element, len| {
            if filled < tap {
                memory[filled..tap].fill(0.0);
            }
            memory[tap..tap + len].copy_from_slice(&elements[element..element + len]);
            filled = tap + len;
        });
        memory[filled..count * self.taps].fill(0.0);
        Matrix::dense(memory, count, self.taps)
    }

    /// Writes the transpose of the windows, which is copied along the lines of an image.
    fn tap_by_tap(&self, pixels: Range<usize>, group: usize, elements: &[f32], memory: &mut [f32]) {
        let Layer { down, across, channels, groups, .. } = *self;
        let ([height, width], [lines, line]) = [self.input, self.output].map(|x| [x.shape[2], x.shape[3]]).into();
        memory[..self.taps * pixels.len()].fill(0.0);
        for (tap, memory) in memory.chunks_exact_mut(pixels.len()).take(self.taps).enumerate() {
            let (top, left) =
                (tap / channels / across.len * down.dilation, tap / channels % across.len * across.dilation);
            let inside = [0, width].map(|edge| (edge + across.padding).saturating_sub(left).div_ceil(across.stride));
            let (first, step) = (pixels.start / line, across.stride * groups * channels);
            let (mut image, mut y) = (first / lines, first % lines);
            for start in (first * line..pixels.end).step_by(line) {
                let row = (y * down.stride + top).wrapping_sub(down.padding);
                let own = pixels.start.max(start + inside[0])..pixels.end.min(start + inside[1].min(line));
                if row < height && !own.is_empty() {
                    let pixel =
                        (image * height + row) * width + (own.start - start) * across.stride + left - across.padding;
                    let from = &elements[(pixel * groups + group) * channels + tap % channels..];
                    let to = &mut memory[own.start - pixels.start..own.end - pixels.start];
                    match step {
                        1 => to.copy_from_slice(&from[..own.len()]),
                        _ => to.iter_mut().enumerate().for_each(|(at, to)| *to = from[at * step]),
                    }
                }
                (image, y) = if y + 1 < lines { (image, y + 1) } else { (image + 1, 0) };
            }
        }
    }

    fn forward(&self, threads: usize) {
        let (blocks, tile) = (self.filter_blocks(), self.tile_pixels());
        let chunks = (4 * threads - 3).div_ceil(blocks.len()).min(self.pixels.div_ceil(tile));
        parallel::for_each(chunks * blocks.len(), threads, &|task| {
            let filters = &blocks[task % blocks.len()];
            // SAFETY: the matrices are the call's own, and no other task writes these filters of these pixels.
            with_scratch([Panels::room(self.taps * filters.len()), tile * self.taps], |[panels, windows]| unsafe {
                let (weights, places) = (self.weights(filters).t(), self.taps / self.channels);
                let weights = match self.is_channels_last() {
                    true => Panels::pack(weights, panels),
                    false => Panels::pack_in_order(weights, |tap| tap % places * self.channels + tap / places, panels),
                };
                let mut next = blocks.get(task % blocks.len() + 1).map(|filters| self.weights(filters));
                for pixels in cut(share(self.pixels, task / blocks.len(), chunks), tile) {
                    let windows = self.windows(pixels.clone(), filters.start / self.filters, windows);
                    weights.before(next.take()).multiply(windows, self.outputs(filters).with_rows(pixels), false);
                }
            });
        });
    }

    /// A task owns some rows of the batch's images, and adds to them every window that reaches them, in order.
    fn input_gradient(&self, threads: usize) {
        let [batch, height] = [self.input.shape[0], self.input.shape[2]];
        let (chunks, tile) = ((2 * threads - 1).div_ceil(self.groups).next_multiple_of(threads), self.tile_pixels());
        parallel::for_each(self.groups * chunks, threads, &|task| {
            let (group, owned) = (task / chunks, share(batch * height, task % chunks, chunks));
            // SAFETY: the matrices are the call's own, and no other task writes this group's channels of these rows.
            with_scratch([Panels::room(self.filters * self.taps), tile * self.taps], |[panels, windows]| unsafe {
                let weights = Panels::pack(self.weights(&self.filters_of(group)), panels);
                for image in owned.start / height..owned.end.div_ceil(height) {
                    let top = image * height;
                    let rows = owned.start.max(top) - top..(owned.end - top).min(height);
                    self.image_gradient(image, rows, group, &weights, windows);
                }
            });
        });
    }

    /// Overwrites one group's channels of these rows of an image, which nothing else may touch meanwhile.
    unsafe fn image_gradient(
        &self,
        image: usize,
        rows: Range<usize>,
        group: usize,
        weights: &Panels,
        windows: &mut [f32],
    ) {
        let (top, width) = (image * self.input.shape[2], self.input.shape[3]);
        let [lines, line] = [self.output.shape[2], self.output.shape[3]];
        let (sums, gradients) = (self.inputs(), self.outputs(&self.filters_of(group)));
        for pixel in (top + rows.start) * width..(top + rows.end) * width {
            // SAFETY: the caller vouches for these channels of these rows.
            unsafe { sums.at::<f32>(pixel, group * self.channels).write_bytes(0, self.channels) };
        }
        let (Window { stride, padding, .. }, start) = (self.down, sums.at::<f32>(0, 0));
        let first = (rows.start + padding + 1).saturating_sub(self.down.span()).div_ceil(stride);
        let end = (rows.end + padding).div_ceil(stride).min(lines);
        for pixels in cut((image * lines + first) * line..(image * lines + end) * line, self.tile_pixels()) {
            let products = Matrix::dense(windows, pixels.len(), self.taps);
            // SAFETY: the gradients are the call's own, and the products are this task's.
            unsafe { weights.multiply(gradients.with_rows(pixels.clone()), products, false) };
            widest(
                #[inline(always)]
                || {
                    self.spans(
                        pixels,
                        &rows,
                        group,
                        #[inline(always)]
                        |tap, element, len| {
                            // SAFETY: a span lies in this group's channels of these rows.
                            add(
                                unsafe { slice::from_raw_parts_mut(start.add(element), len) },
                                &windows[tap..tap + len],
                            );
                        },
                    );
                },
            );
        }
    }

    /// Chunks of pixels are summed apart, transposed, and then added in order. Gives whether all of the result is finite.
    fn weight_gradient(&self, threads: usize, winograd: Option<&Winograd>) -> bool {
        let (blocks, tile) = (self.filter_blocks(), self.tile_pixels());
        let chunks = (SUMMING_TASKS / blocks.len()).min(self.pixels / SUMMED_PIXELS).max(1);
        let (partial, is_finite) = (self.taps * blocks[0].len(), AtomicBool::new(true));
        with_scratch([blocks.len() * chunks * partial], |[partials]| {
            let tasks: Vec<Mutex<&mut [f32]>> = partials.chunks_exact_mut(partial).map(Mutex::new).collect();
            parallel::for_each(tasks.len(), threads, &|task| {
                let (filters, mut partial) = (&blocks[task / chunks], tasks[task].lock());
                if let Some(winograd) = winograd {
                    // SAFETY: the matrices are the call's own.
                    return unsafe { winograd.weight_gradient([task % chunks, chunks], filters, &mut partial) };
                }
                let sums = Matrix::dense(&mut partial, self.taps, filters.len());
                // SAFETY: the matrices are the call's own, or this task's.
                with_scratch([Panels::room(tile * filters.len()), tile * self.taps], |[panels, windows]| unsafe {
                    for (at, pixels) in cut(share(self.pixels, task % chunks, chunks), tile).enumerate() {
                        let gradients = Panels::pack(self.outputs(filters).with_rows(pixels.clone()), panels);
                        gradients.multiply(
                            self.windows(pixels, filters.start / self.filters, windows).t(),
                            sums,
                            at > 0,
                        );
                    }
                });
            });
            parallel::for_each(blocks.len(), threads, &|block| {
                let (mut total, used) = (tasks[block * chunks].lock(), self.taps * blocks[block].len());
                (1..chunks).for_each(|chunk| add(&mut total[..used], &tasks[block * chunks + chunk].lock()));
                is_finite
                    .fetch_and(total[..used].iter().fold(true, |all, sum| all & sum.is_finite()), Ordering::Relaxed);
                // SAFETY: no other task writes these filters.
                unsafe { self.weights(&blocks[block]).t().fill_from(&total) };
            });
        });
        is_finite.into_inner()
    }
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
