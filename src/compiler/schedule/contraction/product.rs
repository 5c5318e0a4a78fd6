//! Takes a call, and gives a batch of matrix products: their sizes, and where each element of their operands is.
//!
//! A convolution's matrices are never stored. It has a pair for each group, and all its tensors are channels-last.
//!
//! | Part | m | n | k |
//! |---|---|---|---|
//! | Output | Output pixel | Filter | Tap: a place in the window, and a channel |
//! | Input's gradient | Input pixel | Channel | A place in the window, and a filter |
//! | Weight's gradient | Filter | Tap | Output pixel |
//!
//! A depthwise one is no product of matrices. Its `n` is the channel, its `m` a pixel or a place, and its `k` the other.

use crate::{
    compiler::schedule::{
        arithmetic::{TRUE, and, apply, equal},
        call::{CallTask, Pointer, Tensor},
        code::Writer,
    },
    dtype::DType,
    ir::{
        gpu::{Gpu, Matrices, Team},
        loops::{Expr, IndexOp},
        op::{Contraction, Convolution, ConvolutionPart, Grouping},
        packing::Packing,
        plan::Operand,
    },
};

/// From this many multiply-adds on, a convolution gets a kernel of its own, in which its divisions are by constants.
const SPECIALISED_WORK: usize = 1 << 22;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// A or B. Its lines are those that the sum runs along: the rows of A, or the columns of B.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    pub pointer: Pointer,
    /// Neighbours in memory differ in k, as opposed to their line.
    pub along_k: bool,
    /// So many of them are loaded at once: they are aligned, and all inside or all outside.
    pub lanes: usize,
}

/// What multiplies a product's tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cores {
    Ordinary,
    Matrices(Matrices),
    Tensor(Team),
}

/// How the rows or the terms are shared out.
#[derive(Clone, Copy)]
pub(super) struct Groups {
    pub grouping: Grouping,
    pub ends: Pointer,
    pub count: usize,
}

/// B is a quantised matrix, whose columns are the terms unless it `is_backward`.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    pub packing: Packing,
    pub is_backward: bool,
    /// Of a strip.
    pub blocks: usize,
}

pub(super) struct Product {
    pub sizes: Sizes,
    pub groups: Option<Groups>,
    pub packed: Option<Packed>,
    pub factors: [Factor; 2],
    /// The result's strides by batch and by row.
    pub result_strides: [usize; 2],
    /// The neighbouring sums that are finished together.
    pub result_lanes: usize,
    pub cores: Cores,
    /// Its sizes vary, so it chooses among fewer kernels.
    pub is_dynamic: bool,
    pub addresses: Addresses<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Addresses<T> {
    /// By factor: its strides by batch, by line and by k.
    Strided([[T; 3]; 2]),
    Windows(ConvolutionPart, Geometry<T>),
}

/// Pairs are down and across. Channels and filters are those of one group.
#[derive(Clone, Copy)]
pub(super) struct Geometry<T> {
    pub input: [T; 2],
    pub output: [T; 2],
    pub window: [T; 2],
    pub stride: [T; 2],
    pub padding: [T; 2],
    pub dilation: [T; 2],
    channels: T,
    filters: T,
    pub groups: T,
}

impl Sizes {
    pub fn outputs(self) -> usize {
        self.batches * self.m * self.n
    }
}

impl Factor {
    /// Its runs of neighbours start at multiples of all these numbers, and end there.
    fn new(pointer: Pointer, along_k: bool, runs: &[usize]) -> Factor {
        let size = pointer.argument.dtype.size();
        let fits = |&lanes: &usize| lanes * size <= pointer.alignment && runs.iter().all(|run| run % lanes == 0);
        Factor { pointer, along_k, lanes: [8, 4].into_iter().find(fits).unwrap_or(1) }
    }
}

impl Product {
    pub fn of(task: &CallTask<'_>, contraction: Contraction, gpu: &Gpu) -> Product {
        let (mut groups, mut packed) = (None, None);
        let (sizes, mut factors, result_strides, addresses) = match contraction {
            Contraction::Matmul => matmul(task.inputs[0], task.inputs[1]),
            Contraction::GroupedMatmul(grouping) => {
                groups = Some(Groups { grouping, ends: task.inputs[2].pointer, count: task.inputs[2].shape[0] });
                grouped_matmul(task, grouping)
            }
            Contraction::PackedMatmul { packing, is_backward } => {
                packed = Some(Packed { packing, is_backward, blocks: task.inputs[1].shape[1] });
                packed_matmul(task, is_backward)
            }
            Contraction::Convolution(options, part) => convolution(task, options, part),
        };
        let dtype = task.inputs[0].dtype();
        let is_of_eights =
            dtype.is_half() && factors.iter().all(|factor| factor.lanes == 8) && sizes.n.is_multiple_of(8);
        let cores = match (gpu.tensor_cores, gpu.matrices) {
            (Some(team), _)
                if is_of_eights
                    || (dtype == DType::F32 && gpu.splits_floats(sizes.batches, [sizes.m, sizes.k, sizes.n])) =>
            {
                Cores::Tensor(team)
            }
            (_, Some(shape)) if dtype == DType::F16 => Cores::Matrices(shape),
            _ => Cores::Ordinary,
        };
        let widest = if cores == Cores::Ordinary || !dtype.is_half() { 4 } else { 8 };
        let mut result_lanes = if sizes.n.is_multiple_of(4) && dtype != DType::F64 { 4 } else { 1 };
        factors.iter_mut().for_each(|factor| factor.lanes = factor.lanes.min(widest));
        if task.is_dynamic && (result_lanes == 1 || factors.iter().any(|factor| factor.lanes < widest)) {
            (result_lanes, factors[0].lanes, factors[1].lanes) = (1, 1, 1);
        }
        Product {
            sizes,
            groups,
            packed,
            factors,
            result_strides,
            result_lanes,
            cores,
            is_dynamic: task.is_dynamic,
            addresses,
        }
    }

    /// The tiles of this height that one batch may need, as each group starts a new one.
    pub fn row_tiles(&self, height: usize) -> usize {
        let groups = self.groups.filter(|groups| groups.grouping == Grouping::Rows);
        self.sizes.m.div_ceil(height) + groups.map_or(0, |groups| groups.count)
    }

    /// The terms of a sum, in the mean.
    pub fn depth(&self) -> usize {
        let groups = self.groups.filter(|groups| groups.grouping == Grouping::Terms);
        self.sizes.k.div_ceil(groups.map_or(1, |groups| groups.count))
    }

    /// That of the operands.
    pub fn dtype(&self) -> DType {
        self.factors[0].pointer.argument.dtype
    }

    /// That of the sums.
    pub fn wide(&self) -> DType {
        self.dtype().computed_in()
    }

    /// Sizes are parameters, so that one kernel serves many products.
    pub fn addresses(&self, writer: &mut impl Writer) -> Addresses<Expr> {
        match self.addresses {
            Addresses::Strided(strides) => Addresses::Strided([0, 1].map(|side| {
                let [batch, lead] = [strides[side][0], strides[side][1].max(strides[side][2])];
                let [batch, lead] = [batch, lead].map(|stride| writer.size_parameter(stride));
                if self.factors[side].along_k { [batch, lead, 1.into()] } else { [batch, 1.into(), lead] }
            })),
            Addresses::Windows(part, of) => {
                let is_constant = !self.is_dynamic && self.sizes.outputs() * self.sizes.k >= SPECIALISED_WORK;
                let mut number = |size: usize| if is_constant { size.into() } else { writer.size_parameter(size) };
                let [input, output, window, stride, padding, dilation] =
                    [of.input, of.output, of.window, of.stride, of.padding, of.dilation]
                        .map(|pair| pair.map(&mut number));
                let [channels, filters, groups] = [of.channels, of.filters, of.groups].map(number);
                let geometry = Geometry { input, output, window, stride, padding, dilation, channels, filters, groups };
                Addresses::Windows(part, geometry)
            }
        }
    }
}

type Parts = (Sizes, [Factor; 2], [usize; 2], Addresses<usize>);

/// Either may be one matrix for all the batch.
fn matmul(a: Tensor<'_>, b: Tensor<'_>) -> Parts {
    let (&[.., m, k], &[.., n]) = (a.shape, b.shape) else { unreachable!("`legalize` passes matrices") };
    let sizes = Sizes { batches: if a.shape.len() > 2 { a.shape[0] } else { 1 }, m, n, k };
    let [(a, a_strides), (b, b_strides)] = [(0, a), (1, b)].map(|(side, tensor)| {
        let rank = tensor.shape.len();
        let (lead, is_row_major) =
            Operand::leading_dimension(tensor.shape, tensor.strides).expect("`legalize` passes matrices");
        let (batch, lead) =
            (if rank > 2 && tensor.shape[0] > 1 { tensor.strides[0] as usize } else { 0 }, lead as usize);
        let (along_k, length) = (is_row_major == (side == 0), tensor.shape[rank - if is_row_major { 1 } else { 2 }]);
        let strides = if along_k { [batch, lead, 1] } else { [batch, 1, lead] };
        (Factor::new(tensor.pointer, along_k, &[batch, lead, length]), strides)
    });
    (sizes, [a, b], [sizes.m * sizes.n, sizes.n], Addresses::Strided([a_strides, b_strides]))
}

/// A group stands where the batch would: in the addresses of B if it has rows, and in the result's if it has terms.
fn grouped_matmul(task: &CallTask<'_>, grouping: Grouping) -> Parts {
    let (a, b) = (task.inputs[0], task.inputs[1]);
    if grouping == Grouping::Rows {
        let (sizes, factors, [_, by_row], addresses) = matmul(a, b);
        return (sizes, factors, [0, by_row], addresses);
    }
    let (shape, strides) = ([a.shape[1], a.shape[0]], [a.strides[1], a.strides[0]]);
    let (sizes, factors, result_strides, addresses) = matmul(Tensor { shape: &shape, strides: &strides, ..a }, b);
    // A group may start anywhere.
    let factors = factors.map(|factor| if factor.along_k { Factor { lanes: 1, ..factor } } else { factor });
    (Sizes { batches: task.shape[0], ..sizes }, factors, result_strides, addresses)
}

/// B is fetched as if it were stored in A's dtype, with its columns side by side.
fn packed_matmul(task: &CallTask<'_>, is_backward: bool) -> Parts {
    let (a, n) = (task.inputs[0], task.shape[1]);
    let (sizes, words) = (Sizes { batches: 1, m: a.shape[0], n, k: a.shape[1] }, task.inputs[1].pointer);
    let a = Factor::new(a.pointer, true, &[sizes.k]);
    let b = Factor { pointer: words, along_k: !is_backward, lanes: a.lanes };
    (sizes, [a, b], [sizes.m * n, n], Addresses::Strided([[0, sizes.k, 1], [0; 3]]))
}

fn convolution(task: &CallTask<'_>, options: Convolution, part: ConvolutionPart) -> Parts {
    let [input, weight, output] = part.in_roles([task.inputs[0].shape, task.inputs[1].shape], task.shape);
    let groups = options.groups as usize;
    let (channels, filters, places) = (weight[1], weight[0] / groups, weight[2] * weight[3]);
    let (taps, pixels) = (places * channels, |shape: &[usize]| shape[0] * shape[2] * shape[3]);
    let factor = |at: usize, along_k: bool, run: usize| Factor::new(task.inputs[at].pointer, along_k, &[run]);
    let is_depthwise = options.is_depthwise(weight);
    let ([m, n, k], factors, result_strides) = match part {
        _ if is_depthwise => {
            let [m, k] = match part {
                ConvolutionPart::WeightGrad => [places, pixels(output)],
                _ => [pixels(task.shape), places],
            };
            ([m, groups, k], [0, 1].map(|at| factor(at, false, groups)), [0, groups])
        }
        ConvolutionPart::Output => {
            let factors = [factor(0, true, channels), factor(1, true, taps)];
            ([pixels(output), filters, taps], factors, [filters, groups * filters])
        }
        ConvolutionPart::InputGrad => {
            let factors = [factor(0, true, filters), factor(1, false, channels)];
            ([pixels(input), channels, places * filters], factors, [channels, groups * channels])
        }
        ConvolutionPart::WeightGrad => {
            let factors = [factor(1, false, filters), factor(0, false, channels)];
            ([filters, taps, pixels(output)], factors, [filters * taps, taps])
        }
    };
    let [input, output, window] = [input, output, weight].map(|shape| [shape[2], shape[3]]);
    let [stride, padding, dilation] =
        [options.stride, options.padding, options.dilation].map(|pair| pair.map(|number| number as usize));
    let geometry = Geometry { input, output, window, stride, padding, dilation, channels, filters, groups };
    (
        Sizes { batches: if is_depthwise { 1 } else { groups }, m, n, k },
        factors,
        result_strides,
        Addresses::Windows(part, geometry),
    )
}

impl Addresses<Expr> {
    /// The address of an element of A (side 0) or B, and whether there is one: padding has none.
    pub fn find(&self, writer: &mut impl Writer, side: usize, [batch, line, k]: [&Expr; 3]) -> (Expr, Expr) {
        use ConvolutionPart::*;
        let (part, of) = match self {
            Addresses::Strided(strides) => {
                let [by_batch, by_line, by_k] = &strides[side];
                return (batch * by_batch + line * by_line + k * by_k, TRUE);
            }
            Addresses::Windows(part, geometry) => (part, geometry),
        };
        match (part, side) {
            (Output, 0) => of.input_under(writer, batch, line, k),
            (Output, _) => (of.weight_at(batch, line, k.clone()), TRUE),
            (InputGrad, 0) => of.output_over(writer, batch, line, k),
            (InputGrad, _) => (of.weight_at(batch, &(k % &of.filters), k / &of.filters * &of.channels + line), TRUE),
            (WeightGrad, 0) => (of.output_at(batch, k.clone(), line.clone()), TRUE),
            (WeightGrad, _) => of.input_under(writer, batch, k, line),
        }
    }
}

/// The row and the column of a position among planes of this size.
fn spot_in([height, width]: &[Expr; 2], position: &Expr) -> [Expr; 2] {
    [position / width % height, position % width]
}

/// The pixel at a spot of the image that holds `pixel`, which is counted in planes of the size `from`.
fn pixel_at([height, width]: &[Expr; 2], [row, column]: [Expr; 2], pixel: &Expr, from: &[Expr; 2]) -> Expr {
    (pixel / (&from[0] * &from[1]) * height + row) * width + column
}

impl Geometry<Expr> {
    fn input_under(&self, writer: &mut impl Writer, group: &Expr, pixel: &Expr, tap: &Expr) -> (Expr, Expr) {
        let (outer, inner) = (spot_in(&self.output, pixel), spot_in(&self.window, &(tap / &self.channels)));
        let spot = [0, 1].map(|axis| {
            writer.name(&outer[axis] * &self.stride[axis] - &self.padding[axis] + &inner[axis] * &self.dilation[axis])
        });
        let [down, across] = [0, 1].map(|axis| apply(IndexOp::Inside, &spot[axis], &self.input[axis]));
        let source = pixel_at(&self.input, spot, pixel, &self.output);
        ((source * &self.groups + group) * &self.channels + tap % &self.channels, and(down, across))
    }

    /// The output that takes this input pixel at a place in its window.
    fn output_over(&self, writer: &mut impl Writer, group: &Expr, pixel: &Expr, k: &Expr) -> (Expr, Expr) {
        let (outer, inner) = (spot_in(&self.input, pixel), spot_in(&self.window, &(k / &self.filters)));
        let [(row, down), (column, across)] = [0, 1].map(|axis| {
            let (stride, span) = (&self.stride[axis], &self.output[axis] * &self.stride[axis]);
            let corner = writer.name(&outer[axis] + &self.padding[axis] - &inner[axis] * &self.dilation[axis]);
            let is_on_a_step = equal(apply(IndexOp::Guard, &corner, &span) % stride, 0);
            (&corner / stride, and(apply(IndexOp::Inside, &corner, span), is_on_a_step))
        });
        let source = pixel_at(&self.output, [row, column], pixel, &self.input);
        (self.output_at(group, source, k % &self.filters), and(down, across))
    }

    fn output_at(&self, group: &Expr, pixel: Expr, filter: Expr) -> Expr {
        (pixel * &self.groups + group) * &self.filters + filter
    }

    fn weight_at(&self, group: &Expr, filter: &Expr, tap: Expr) -> Expr {
        (group * &self.filters + filter) * (&self.window[0] * &self.window[1] * &self.channels) + tap
    }
}
