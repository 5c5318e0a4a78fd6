//! Convolution with one channel and one filter to a group. Its vectors run along the channels, which lie side by side.

use super::{
    matmul::PARALLEL_PRODUCTS,
    matrix::Matrix,
    parallel::{self, share},
    scratch::with_scratch,
    simd::{next_vector, widest},
};
use crate::{
    backend::Bindings,
    ir::{
        op::{Convolution, ConvolutionPart, Window},
        plan::Call,
    },
};
use smallvec::SmallVec;

/// The weight's gradient is summed by this many tasks, whatever the number of threads.
const SUMMING_TASKS: usize = 32;

/// For each position along one axis of a result: the positions that it takes from, each with its place in the window.
type Sources = Vec<SmallVec<[(usize, usize); 7]>>;

/// A channels-last tensor.
#[derive(Clone, Copy)]
struct Images {
    pixels: Matrix,
    height: usize,
    width: usize,
}

/// Runs the body for each run of `$lanes` channels from `$first`, the longest runs first.
macro_rules! by_runs {
    ($channels:expr, |$first:ident, $lanes:ident| $body:expr) => {{
        let mut $first = 0;
        by_runs!(@each $channels, $first, $lanes, $body, 64 32 16 8 4 1);
    }};
    (@each $channels:expr, $first:ident, $lanes:ident, $body:expr, $($count:literal)+) => {$(
        while $channels - $first >= $count {
            const $lanes: usize = $count;
            $body;
            $first += $count;
        }
    )+};
}

pub(super) fn takes(convolution: Convolution, part: ConvolutionPart, call: &Call) -> bool {
    let [_, weight, _] = part.in_roles([&call.inputs[0], &call.inputs[1]], &call.outputs[0]);
    convolution.groups > 1 && weight.shape[..2] == [convolution.groups as usize, 1]
}

pub(super) fn run(convolution: Convolution, part: ConvolutionPart, call: &Call, bindings: &Bindings) {
    let [input, weight, output] = part.in_roles([&call.inputs[0], &call.inputs[1]], &call.outputs[0]);
    let windows = [0, 1].map(|axis| convolution.window(axis, &weight.shape));
    let (channels, taps) = (weight.shape[0], windows[0].len * windows[1].len);
    let sources = [0, 1].map(|axis| {
        sources(windows[axis], [input, output].map(|x| x.shape[2 + axis]), part == ConvolutionPart::InputGrad)
    });
    let [input, output] = [input, output].map(|x| Images {
        pixels: Matrix::flat(x, bindings, channels),
        height: x.shape[2],
        width: x.shape[3],
    });
    let (weights, threads) =
        (Matrix::flat(weight, bindings, taps).t(), parallel::threads(output.pixels.len() * taps >= PARALLEL_PRODUCTS));
    match part {
        ConvolutionPart::Output => filter([input, output], weights, &sources, windows[1].len, threads),
        ConvolutionPart::InputGrad => filter([output, input], weights, &sources, windows[1].len, threads),
        ConvolutionPart::WeightGrad => correlate([input, output], weights, &sources[0], windows[1], threads),
    }
}

/// Those of the output or, transposed, of the input.
fn sources(window: Window, [inputs, outputs]: [usize; 2], is_transposed: bool) -> Sources {
    let mut sources: Sources = vec![SmallVec::new(); if is_transposed { inputs } else { outputs }];
    for (output, tap) in (0..outputs).flat_map(|output| (0..window.len).map(move |tap| (output, tap))) {
        match (output * window.stride + tap * window.dilation).wrapping_sub(window.padding) {
            input if input >= inputs => {}
            input if is_transposed => sources[input].push((output, tap)),
            input => sources[output].push((input, tap)),
        }
    }
    sources
}

impl Images {
    /// Of all the images.
    fn lines(self) -> usize {
        self.pixels.rows / self.width
    }

    #[inline(always)]
    fn line(self, line: usize) -> *mut f32 {
        self.pixels.at(line * self.width, 0)
    }
}

/// Each pixel is the weighted sum of its sources. `weights` has a row for each tap.
fn filter([from, to]: [Images; 2], weights: Matrix, [down, across]: &[Sources; 2], span: usize, threads: usize) {
    let (channels, tasks) = (weights.columns, (4 * threads - 3).min(to.lines()));
    with_scratch([weights.len()], |[copy]| {
        // SAFETY: the weights are the call's own.
        let weights = unsafe { weights.copy_into(copy) };
        parallel::for_each(tasks, threads, &|task| {
            for line in share(to.lines(), task, tasks) {
                let top = line / to.height * from.height;
                let row = |&(y, i): &(usize, usize)| (from.line(top + y), weights.at::<f32>(i * span, 0));
                let (rows, target) =
                    (down[line % to.height].iter().map(row).collect::<SmallVec<[_; 8]>>(), to.line(line));
                let rows = &rows[..];
                widest(
                    #[inline(always)]
                    move || {
                        for (x, columns) in across.iter().enumerate() {
                            let columns = &columns[..];
                            by_runs!(channels, |first, LANES| {
                                let mut sums = [0.0; LANES];
                                for &(pixels, weights) in rows {
                                    for &(x, j) in columns {
                                        // SAFETY: a source is a pixel of its image, and a tap is a row of the weights.
                                        unsafe {
                                            add_products(
                                                &mut sums,
                                                pixels.add(x * channels + first),
                                                weights.add(j * channels + first),
                                            )
                                        };
                                    }
                                }
                                // SAFETY: no other task writes this line.
                                unsafe { target.add(x * channels + first).cast::<[f32; LANES]>().write(sums) };
                            });
                        }
                    },
                );
            }
        });
    });
}

/// The weights' gradient. Runs of the output's lines are summed apart, and then added in order.
fn correlate([input, output]: [Images; 2], weights: Matrix, down: &Sources, across: Window, threads: usize) {
    let (channels, tasks) = (weights.columns, SUMMING_TASKS.min(output.lines().div_ceil(4)));
    // By place in the window: the pixels of an output's line for which it is inside the input.
    let inside = |j: usize| {
        let before = |size: usize| (size + across.padding).saturating_sub(j * across.dilation).div_ceil(across.stride);
        before(0)..before(input.width).min(output.width)
    };
    let inside: Vec<_> = (0..across.len).map(inside).collect();
    with_scratch([tasks * weights.len()], |[memory]| {
        memory.fill(0.0);
        let partials = Matrix::dense(memory, tasks * weights.rows, channels);
        parallel::for_each(tasks, threads, &|task| {
            for line in share(output.lines(), task, tasks) {
                for &(y, i) in &down[line % output.height] {
                    let (pixels, gradients) = (input.line(line / output.height * input.height + y), output.line(line));
                    let (totals, inside) = (partials.at::<f32>(task * weights.rows + i * across.len, 0), &inside);
                    widest(
                        #[inline(always)]
                        move || {
                            by_runs!(channels, |first, LANES| {
                                for (j, inside) in inside.iter().enumerate() {
                                    let mut sums = [0.0; LANES];
                                    for x in inside.clone() {
                                        let source = x * across.stride + j * across.dilation - across.padding;
                                        // SAFETY: both pixels are inside their lines.
                                        unsafe {
                                            add_products(
                                                &mut sums,
                                                pixels.add(source * channels + first),
                                                gradients.add(x * channels + first),
                                            )
                                        };
                                    }
                                    // SAFETY: these totals are this task's own.
                                    let totals =
                                        unsafe { &mut *totals.add(j * channels + first).cast::<[f32; LANES]>() };
                                    (0..LANES).for_each(|at| totals[at] += sums[at]);
                                }
                            });
                        },
                    );
                }
            }
        });
        let (total, rest) = memory.split_at_mut(weights.len());
        rest.chunks_exact(total.len()).for_each(|part| total.iter_mut().zip(part).for_each(|(sum, term)| *sum += term));
        // SAFETY: the weights' gradient is the call's own.
        unsafe { weights.fill_from(total) };
    });
}

#[inline(always)]
unsafe fn add_products<const LANES: usize>(sums: &mut [f32; LANES], a: *const f32, b: *const f32) {
    // SAFETY: the caller vouches for so many lanes of each.
    let (a, b) = unsafe { (&*a.cast::<[f32; LANES]>(), &*b.cast::<[f32; LANES]>()) };
    for at in 0..LANES {
        sums[at] = a[at].mul_add(b[at], sums[at]);
    }
    next_vector();
}
