//! Linear algebra on the last two dimensions. Halves are computed in `f32`, whatever `autocast` and `allow_tf32` say.

mod decompose;
mod exponential;
mod solve;

use super::{
    Tensor,
    modes::{Modes, Restore},
};
use crate::{
    device::Device,
    dtype::DType,
    graph::{Op, Value},
    ir::solver::Solver,
    layout::{self, joined},
    origin::{Scope, enter, fail, require},
};

impl Tensor {
    /// Starts an op on this batch of matrices, and gives them widened.
    #[track_caller]
    fn enter_matrices(&self, op: &'static str) -> ((Scope, Restore), Tensor) {
        let scope = (enter(op), Modes { autocast: None, tf32: false, ..Modes::current() }.apply());
        self.require_float();
        require!(self.ndim() >= 2, "{:?} is not a matrix, nor a batch of them", self.shape());
        (scope, self.widened())
    }

    #[track_caller]
    fn enter_squares(&self, op: &'static str) -> ((Scope, Restore), Tensor) {
        let entered = self.enter_matrices(op);
        require!(self.size(-1) == self.size(-2), "the matrices of {:?} are not square", self.shape());
        entered
    }

    fn batch_shape(&self) -> &[usize] {
        &self.shape()[..self.ndim() - 2]
    }

    /// Ones on the diagonal, for each of these matrices.
    #[track_caller]
    fn identities(&self, [rows, columns]: [usize; 2]) -> Tensor {
        let is_diagonal =
            Tensor::positions(rows, self.device()).unsqueeze(1).eq(Tensor::positions(columns, self.device()));
        is_diagonal.to_dtype(self.dtype()).broadcast(&joined(&[self.batch_shape(), &[rows, columns]]))
    }

    #[track_caller]
    fn main_diagonal(&self) -> Tensor {
        self.diagonal(0, -2, -1)
    }

    /// The solver's results, with no derivative. The operands have one batch shape.
    #[track_caller]
    fn solver<const N: usize>(solver: Solver, operands: &[&Tensor]) -> [Tensor; N] {
        let last = operands[operands.len() - 1];
        match last.device() {
            Device::Wgpu(_) => fail!("wgpu has no matrix decompositions. Move the matrices with `.to(Device::Cpu)`"),
            Device::Cpu if cfg!(not(feature = "linalg")) => fail!("on the CPU this needs oxyfuse's feature `linalg`"),
            Device::Cpu | Device::Cuda(_) => {}
        }
        let (batch, count) = (last.batch_shape(), layout::numel(last.batch_shape()));
        let inputs = operands.iter().map(|x| x.value.t().reshape(&[count, x.size(-1), x.size(-2)]));
        let shapes = solver.shapes(&[count, last.size(-1), last.size(-2)]);
        let lengths = Vec::from_iter(shapes.iter().map(|shape| layout::numel(&shape[1..])));
        let packed = [count, lengths.iter().sum()];
        let rows = Tensor::new(match last.numel() {
            0 => Value::constant(0, &packed, last.dtype(), last.device()),
            _ => Value::record(Op::Solver(solver), inputs.collect(), layout::copied(&packed), last.dtype()),
        });
        let parts = rows.split_with_sizes(lengths, 1);
        std::array::from_fn(|at| {
            let part = parts[at].view(&joined(&[batch, &shapes[at][1..]]));
            if shapes[at].len() == 3 { part.t() } else { part }
        })
    }
}

fn cast<const N: usize>(parts: [Tensor; N], dtype: DType) -> [Tensor; N] {
    parts.map(|part| part.into_dtype(dtype))
}
