//! The routines of linear algebra and the Fourier transforms, with the shapes that they give.

use crate::layout::{Sizes, resized};
use smallvec::smallvec;

/// Its operands are `[matrices, columns, rows]`, so each matrix is column-major, and so are its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Solver {
    /// The factor, in the lower triangle.
    Cholesky,
    /// Both factors in one matrix; and the order of its rows, followed by the number of swaps.
    Lu,
    /// `(a, b)` to `a⁻¹ b`. It reads one triangle of `a`, and its diagonal unless that is `unit`.
    Triangular { upper: bool, unit: bool },
    /// R, in the upper triangle of a matrix like the operand; and Q, which is square if `complete`.
    Qr { complete: bool },
    /// From the lower triangle: the vectors, and the values in ascending order.
    Eigh,
    /// Of a square matrix: U, V, and the values in descending order.
    Svd,
}

impl Solver {
    /// Of its results, from that of its last operand.
    pub fn shapes(self, operand: &[usize]) -> Vec<Sizes> {
        let (&[matrices, columns, rows], same) = (operand, Sizes::from_slice(operand)) else {
            unreachable!("an operand is a batch of matrices")
        };
        match self {
            Solver::Cholesky | Solver::Triangular { .. } => vec![same],
            Solver::Lu => vec![same, smallvec![matrices, rows + 1]],
            Solver::Qr { complete } => vec![same, resized(operand, 1, if complete { rows } else { rows.min(columns) })],
            Solver::Eigh => vec![same, smallvec![matrices, rows]],
            Solver::Svd => vec![same.clone(), same, smallvec![matrices, rows]],
        }
    }

    /// Whether its call has one more result: an `i32` for each matrix, which is zero if that one succeeded.
    pub fn has_status(self) -> bool {
        matches!(self, Solver::Cholesky | Solver::Eigh | Solver::Svd)
    }
}

/// A transform of each row, without scaling. A complex number is a last dimension of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fourier {
    /// Of `[rows, n, 2]`; likewise `Inverse`.
    Forward,
    Inverse,
    /// From `[rows, n]` to `[rows, n / 2 + 1, 2]`.
    Real,
}

impl Fourier {
    pub fn shape(self, operand: &[usize]) -> Sizes {
        smallvec![operand[0], if self == Fourier::Real { operand[1] / 2 + 1 } else { operand[1] }, 2]
    }
}
