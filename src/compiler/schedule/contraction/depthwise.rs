//! A convolution in which each channel has a filter of its own. A thread takes a few channels of a strip of pixels, so that
//! what it loads for one row of the window serves all their places along it.

use super::{
    epilogue::{Ending, Epilogue, Run, load_run, load_run_or_zeros},
    product::{Addresses, Geometry, Product},
};
use crate::{
    compiler::schedule::{
        arithmetic::{TRUE, and, apply, equal, less},
        body::Body,
        call::CallTask,
        code::{Scheduled, Writer},
        tile::THREADS,
    },
    dtype::DType,
    ir::{
        gpu::Gpu,
        loops::{Expr, IndexOp, Memory, Unroll},
        op::{Contraction, ConvolutionPart},
    },
};
use std::collections::BTreeMap;

/// A weight's gradient is cut into the parts that give each multiprocessor this many threads, but into no more than these.
const BUSY_THREADS: usize = 1536;
const MOST_PARTS: usize = 4096;

pub(super) struct Depthwise<'a> {
    product: &'a Product,
    part: ConvolutionPart,
    of: Geometry<usize>,
    /// The channels and the pixels of a thread.
    lanes: usize,
    strip: usize,
    /// Of the planes that the strips cover: the result's, or for a weight's gradient the output's.
    plane: [usize; 2],
    strips: usize,
    pub parts: usize,
}

/// One of them: its image, its row, and its first column.
struct Strip {
    image: Expr,
    row: Expr,
    column: Expr,
}

/// A kernel that is being written.
struct Writing<'a> {
    depthwise: &'a Depthwise<'a>,
    of: Geometry<Expr>,
    memories: [Memory; 2],
    /// The thread's first.
    channel: Expr,
}

impl<'a> Depthwise<'a> {
    pub fn of(task: &CallTask<'_>, contraction: Contraction, product: &'a Product, gpu: &Gpu) -> Option<Depthwise<'a>> {
        let (Contraction::Convolution(options, part), Addresses::Windows(_, of)) = (contraction, product.addresses)
        else {
            return None;
        };
        let [_, weight, output] = part.in_roles([task.inputs[0].shape, task.inputs[1].shape], task.shape);
        if !options.is_depthwise(weight) {
            return None;
        }
        let lanes = product.factors.iter().map(|factor| factor.lanes).fold(product.result_lanes, usize::min);
        let (plane, unit) = if part == ConvolutionPart::InputGrad { (of.input, of.stride[1]) } else { (of.output, 1) };
        let strips = (4..=if product.is_dynamic { 4 } else { 8 }).filter(|strip| strip % unit == 0);
        let strip = strips.min_by_key(|strip| plane[1].div_ceil(*strip) * (strip + of.window[1]))?;
        let strips = output[0] * plane[0] * plane[1].div_ceil(strip);
        let parts = match part {
            ConvolutionPart::WeightGrad => {
                let wanted = (BUSY_THREADS * gpu.multiprocessors).div_ceil(of.groups / lanes * of.window[0]);
                // Where sizes vary, the kernels must not.
                if product.is_dynamic { wanted } else { wanted.min(strips.div_ceil(2)) }.min(MOST_PARTS)
            }
            _ => 1,
        };
        Some(Depthwise { product, part, of, lanes, strip, plane, strips, parts })
    }

    pub fn schedule(&self, ending: &Ending, gpu: &Gpu) -> Scheduled {
        let (task, sources) = (ending.task(), self.product.factors.map(|factor| factor.pointer));
        let (mut body, epilogue, memories) = ending.start((&task, gpu), self.product, [THREADS, self.lanes], sources);
        let Addresses::Windows(_, of) = self.product.addresses(&mut body) else { unreachable!("it is a convolution") };
        let (thread, vectors) = (body.name(Expr::Workgroup * THREADS + Expr::Thread), &of.groups / self.lanes);
        let (channel, own) = (body.name(&thread % &vectors * self.lanes), body.name(thread / vectors));
        let count = if self.part == ConvolutionPart::WeightGrad { self.parts * self.of.window[0] } else { self.strips };
        let (writing, is_own) =
            (Writing { depthwise: self, of, memories, channel }, less(&own, body.size_parameter(count)));
        body.when(is_own, |body| match self.part {
            ConvolutionPart::WeightGrad => writing.weights(body, &epilogue, &own),
            _ => writing.pixels(body, &epilogue, &own),
        });
        body.finish((count * self.of.groups / self.lanes).div_ceil(THREADS))
    }

    /// By a source pixel's distance from the strip's first: the pixels of the strip that meet it, and at which places.
    fn meetings(&self) -> BTreeMap<i64, Vec<[usize; 2]>> {
        let [stride, padding, dilation] =
            [self.of.stride, self.of.padding, self.of.dilation].map(|pair| pair[1] as i64);
        let mut meetings: BTreeMap<i64, Vec<[usize; 2]>> = BTreeMap::new();
        for (pixel, place) in (0..self.strip).flat_map(|pixel| (0..self.of.window[1]).map(move |place| (pixel, place)))
        {
            let shift = place as i64 * dilation - padding;
            let distance = match self.part {
                ConvolutionPart::InputGrad if (pixel as i64 - shift) % stride != 0 => continue,
                ConvolutionPart::InputGrad => (pixel as i64 - shift) / stride,
                _ => pixel as i64 * stride + shift,
            };
            meetings.entry(distance).or_default().push([pixel, place]);
        }
        meetings
    }
}

impl Writing<'_> {
    /// The planes that the strips cover, and those of the first operand.
    fn planes(&self) -> [&[Expr; 2]; 2] {
        let Geometry { input, output, .. } = &self.of;
        if self.depthwise.part == ConvolutionPart::InputGrad { [input, output] } else { [output, input] }
    }

    fn strip(&self, body: &mut Body<'_>, number: &Expr) -> Strip {
        let ([height, width], length) = (self.planes()[0], self.depthwise.strip);
        let across = (width + (length - 1)) / length;
        let line = body.name(number / &across);
        let [image, row, column] = [&line / height, &line % height, number % across * length].map(|at| body.name(at));
        Strip { image, row, column }
    }

    fn address(&self, [height, width]: &[Expr; 2], [image, row, column]: [&Expr; 3]) -> Expr {
        ((image * height + row) * width + column) * &self.of.groups + &self.channel
    }

    fn zeros(&self, body: &mut Body<'_>, count: usize) -> Vec<Vec<Expr>> {
        let mut zero = |_| body.mutable(DType::F32, Expr::Constant(0, DType::F32));
        (0..count).map(|_| (0..self.depthwise.lanes).map(&mut zero).collect()).collect()
    }

    /// For the row of the first operand that a strip meets in this row of the window, if there is one: loads `factors`, and
    /// has `pick` name the sum and the factor of each meeting.
    fn add_row(
        &self,
        body: &mut Body<'_>,
        (strip, down): (&Strip, &Expr),
        sums: &[Vec<Expr>],
        factors: impl FnOnce(&mut Body<'_>) -> Vec<Vec<Expr>>,
        pick: fn([usize; 2]) -> [usize; 2],
    ) {
        let (Geometry { stride, padding, dilation, .. }, source) = (&self.of, self.planes()[1]);
        let (shift, across) = (down * &dilation[0] - &padding[0], self.depthwise.of.stride[1]);
        let (row, exists, first) = if self.depthwise.part == ConvolutionPart::InputGrad {
            let (top, span) = (body.name(&strip.row - shift), &source[0] * &stride[0]);
            let is_on_a_step = equal(apply(IndexOp::Guard, &top, &span) % &stride[0], 0);
            (&top / &stride[0], and(apply(IndexOp::Inside, &top, span), is_on_a_step), &strip.column / across)
        } else {
            let row = body.name(&strip.row * &stride[0] + shift);
            (row.clone(), apply(IndexOp::Inside, row, &source[0]), &strip.column * across)
        };
        body.when(exists, |body| {
            let (start, meetings) =
                (body.name(self.address(source, [&strip.image, &row, &first])), self.depthwise.meetings());
            let load = |&distance: &i64| {
                let exists = apply(IndexOp::Inside, &first + Expr::Int(distance), &source[1]);
                let address = &start + Expr::Int(distance) * &self.of.groups;
                load_run_or_zeros(body, self.memories[0], (address, exists), self.depthwise.lanes)
            };
            let (pixels, factors) = (Vec::from_iter(meetings.keys().map(load)), factors(body));
            let [pixels, factors] = [pixels, factors].map(|runs| {
                Vec::from_iter(runs.into_iter().map(|run| Vec::from_iter(run.into_iter().map(|x| body.name(x)))))
            });
            for (pixel, meetings) in pixels.iter().zip(meetings.into_values()) {
                for [sum, factor] in meetings.into_iter().map(pick) {
                    for ((sum, factor), x) in sums[sum].iter().zip(&factors[factor]).zip(pixel) {
                        body.set(sum, Expr::Fma(Box::new([x.clone(), factor.clone(), sum.clone()])));
                    }
                }
            }
        });
    }

    /// The output, or the input's gradient.
    fn pixels(&self, body: &mut Body<'_>, epilogue: &Epilogue, own: &Expr) {
        let &Depthwise { lanes, strip: length, plane, of: Geometry { window, .. }, product, .. } = self.depthwise;
        let (strip, sums) = (self.strip(body, own), self.zeros(body, length));
        body.repeat([0.into(), self.of.window[0].clone(), 1.into()], Unroll::By(1), |body, down| {
            let address = |place: usize| (&down * window[1] + place) * &self.of.groups + &self.channel;
            let weights = |body: &mut Body<'_>| {
                (0..window[1]).map(|at| load_run(body, self.memories[1], address(at), lanes)).collect()
            };
            self.add_row(body, (&strip, &down), &sums, weights, |[pixel, place]| [pixel, place]);
        });
        let (own, is_whole) = (self.planes()[0], plane[1] % length == 0 && !product.is_dynamic);
        let first = body.name(self.address(own, [&strip.image, &strip.row, &strip.column]));
        let run = |(pixel, sums): (usize, Vec<Expr>)| {
            let is_inside = if is_whole { TRUE } else { less(&strip.column + pixel, &own[1]) };
            Run { position: &first + &self.of.groups * pixel, column: self.channel.clone(), is_inside, sums }
        };
        epilogue.finish(body, &Vec::from_iter(sums.into_iter().enumerate().map(run)));
    }

    /// A thread has one row of the window, and one part of the strips.
    fn weights(&self, body: &mut Body<'_>, epilogue: &Epilogue, own: &Expr) {
        let &Depthwise { lanes, strip: length, strips, parts, of: Geometry { window, .. }, .. } = self.depthwise;
        let (down, part) = (body.name(own % &self.of.window[0]), body.name(own / &self.of.window[0]));
        let ([strips, parts], sums) =
            ([strips, parts].map(|size| body.size_parameter(size)), self.zeros(body, window[1]));
        body.repeat([part.clone(), strips, parts], Unroll::By(1), |body, number| {
            let strip = self.strip(body, &number);
            let gradients = |body: &mut Body<'_>| {
                let first = body.name(self.address(&self.of.output, [&strip.image, &strip.row, &strip.column]));
                let load = |pixel: usize| {
                    let (address, exists) =
                        (&first + &self.of.groups * pixel, less(&strip.column + pixel, &self.of.output[1]));
                    load_run_or_zeros(body, self.memories[1], (address, exists), lanes)
                };
                (0..length).map(load).collect()
            };
            self.add_row(body, (&strip, &down), &sums, gradients, |[pixel, place]| [place, pixel]);
        });
        for (place, sums) in sums.iter().enumerate() {
            let runs = epilogue.runs([&part, &0.into(), &(&down * window[1] + place), &self.channel], sums, None);
            epilogue.finish(body, &runs);
        }
    }
}
