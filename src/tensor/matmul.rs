//! Matrix products.

use super::{Tensor, fp8, modes::Modes, packed::Packed, tape::ProductLayout};
use crate::{
    dtype::{DType, Scalar},
    graph::{Composite, Op, Value},
    layout,
    origin::{enter, fail, require},
};

impl Tensor {
    /// The matrix product, as `torch.matmul`: a vector stands for a row or a column, and leading dimensions broadcast.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        let _op = enter("matmul");
        let (a, b) = (self.autocast_down(), other.autocast_down());
        let (left, right) = (self.shape(), other.shape());
        require_alike(&a, &b);
        require!(a.ndim() > 0 && b.ndim() > 0, "{left:?} × {right:?}: a 0-d tensor is no matrix. Did you mean `*`?");
        let (inner, other_inner) = (left[left.len() - 1], right[right.len().saturating_sub(2)]);
        if inner != other_inner {
            let hint = match (left, right) {
                (_, [.., _, last]) if *last == inner => " Did you mean `.t()` on the right?",
                ([.., rows, _], _) if *rows == other_inner => " Did you mean `.t()` on the left?",
                _ => "",
            };
            fail!("{left:?} × {right:?}: the inner sizes {inner} and {other_inner} differ.{hint}");
        }

        let (rows, columns) = (&left[left.len().saturating_sub(2)..left.len() - 1], &right[right.len().max(2) - 1..]);
        let (m, n) = (layout::numel(rows), layout::numel(columns));
        let Some(batch) =
            layout::broadcast(&left[..left.len().saturating_sub(2)], &right[..right.len().saturating_sub(2)])
        else {
            fail!("{left:?} × {right:?}: the leading dimensions do not broadcast")
        };
        let product = if b.ndim() <= 2 {
            a.view(&[layout::numel(&batch) * m, inner]).times(&b.view(&[inner, n]), a.dtype())
        } else {
            a.broadcast(&layout::joined(&[&batch, &[m, inner]]))
                .times(&b.broadcast(&layout::joined(&[&batch, &[inner, n]])), a.dtype())
        };
        product.view(&layout::joined(&[&batch, rows, columns]))
    }

    /// The products of `[batch, m, k]` and `[batch, k, n]`. Unlike [`matmul`](Tensor::matmul), it does not broadcast.
    #[track_caller]
    pub fn bmm(&self, other: &Tensor) -> Tensor {
        let (_op, left, right) = (enter("bmm"), self.shape(), other.shape());
        require!(
            left.len() == 3 && right.len() == 3 && left[0] == right[0],
            "{left:?} × {right:?}: both must be [batch, rows, columns] with one batch size. `matmul` broadcasts"
        );
        self.matmul(other)
    }

    /// The matrix of each element of this vector times each of the other.
    #[track_caller]
    pub fn outer(&self, other: &Tensor) -> Tensor {
        let (_op, left, right) = (enter("outer"), self.shape(), other.shape());
        require!(left.len() == 1 && right.len() == 1, "{left:?} and {right:?} must both be vectors. Flatten them");
        self.unsqueeze(1) * other
    }

    /// `x + a · b`, for two matrices to whose product this tensor broadcasts.
    #[track_caller]
    pub fn addmm(&self, a: &Tensor, b: &Tensor) -> Tensor {
        let _op = enter("addmm");
        self.addmm_scaled(a, b, 1, 1)
    }

    /// `beta · x + alpha · a · b`. With a `beta` of zero, even a NaN in this tensor is ignored.
    #[track_caller]
    pub fn addmm_scaled(&self, a: &Tensor, b: &Tensor, beta: impl Scalar, alpha: impl Scalar) -> Tensor {
        let (_op, [x, a, b]) = (enter("addmm_scaled"), [self, a, b].map(|x| x.autocast_down().into_owned()));
        require_alike(&a, &b);
        require_alike(&x, &a);
        let (left, right) = (a.shape(), b.shape());
        require!(
            matches!((left, right), ([_, inner], [other, _]) if inner == other),
            "{left:?} × {right:?}: these must be [m, k] and [k, n]"
        );
        let is_plain = [beta.to_number(), alpha.to_number()].iter().all(|factor| factor.to_f64() == 1.0);
        if is_plain && a.dtype().is_float() && x.shape() == &right[1..] {
            return a.times_plus(&b, Some(&x), a.dtype());
        }
        let product = a.times(&b, a.dtype().computed_in());
        require!(
            layout::stretches_to(x.shape(), product.shape()),
            "{:?} does not broadcast to the product's {:?}",
            x.shape(),
            product.shape()
        );
        let kept = if beta.to_number().to_f64() == 0.0 { Tensor::zeros_like(&x) } else { x.widened().scaled(beta) };
        (product.scaled(alpha) + kept).to_dtype(a.dtype())
    }

    /// The product of matrices with the same leading dimensions and dtype. That of halves may be asked for in `f32`.
    #[track_caller]
    pub(super) fn times(&self, other: &Tensor, dtype: DType) -> Tensor {
        self.times_plus(other, None, dtype)
    }

    #[track_caller]
    fn times_plus(&self, other: &Tensor, bias: Option<&Tensor>, dtype: DType) -> Tensor {
        // A gradient is laid out as its operand is, so that an update reads both in order.
        let is_transposed = |x: &Tensor| matches!(x.value.pending_op(), Some(Op::Permute(_))) && x.ndim() == 2;
        let left = is_transposed(self);
        let right = if is_transposed(other) { ProductLayout::Viewed } else { ProductLayout::Plain };
        let product = self.value.matmul(&other.value, bias.map(|bias| &bias.value), dtype, Modes::current().tf32);
        let recorder = Tensor::record(product)
            .wrt(self, [other], move |g, [b]| match (left, g.to_dtype(b.dtype())) {
                (true, g) => b.times(&g.t(), b.dtype()).t(),
                (false, g) => g.times(&b.t(), b.dtype()),
            })
            .wrt_right(other, self, right, self.dtype());
        bias.into_iter().fold(recorder, |recorder, bias| recorder.through(bias)).done()
    }
}

#[track_caller]
pub(super) fn require_alike(a: &Tensor, b: &Tensor) {
    a.require_same_device(b);
    require!(
        a.dtype() == b.dtype(),
        "one operand is {} and another {}. Cast one with `to_dtype`",
        a.dtype(),
        b.dtype()
    );
}

/// `(input, weight, bias?)`
static LINEAR: Composite =
    Composite { name: "linear", expand: |x| x[0].matmul(&x[1].t(), x.get(2), x[0].dtype, false) };

/// `input · weightᵀ + bias`, for an input of `[.., inputs]`, a weight of `[outputs, inputs]` and a bias of `[outputs]`.
#[track_caller]
pub fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let _op = enter("linear");
    let &[outputs, inputs] = weight.shape() else { fail!("the weight is {:?}, not [outputs, inputs]", weight.shape()) };
    let Some((_, leading)) = input.shape().split_last().filter(|(last, _)| **last == inputs) else {
        fail!(
            "the input is {:?}, but the weight {:?} takes a last dimension of {inputs}",
            input.shape(),
            weight.shape()
        )
    };
    let rows = (leading.len() != 1).then(|| input.view(&[layout::numel(leading), inputs]));
    // A number stands in for a quantised weight, which a cast would unpack.
    let packed = Packed::standing_for(weight);
    let like = packed.as_ref().map(|_| Tensor::constant(0, &[], weight.dtype(), weight.device()));
    let [x, w] = [rows.as_ref().unwrap_or(input), like.as_ref().unwrap_or(weight)].map(Tensor::autocast_down);
    let b = bias.map(Tensor::autocast_down);
    require_alike(&x, &w);
    if let Some(b) = &b {
        require_alike(&x, b);
        require!(
            *b.shape() == [outputs],
            "the bias is {:?}, but the weight {:?} needs [{outputs}]",
            b.shape(),
            weight.shape()
        );
    }

    let shaped =
        |output: Tensor| if rows.is_some() { output.view(&layout::joined(&[leading, &[outputs]])) } else { output };
    if let Some(packed) = packed {
        return shaped(packed.linear(&x, b.as_deref()));
    }

    if Modes::current().fp8 && x.dtype() == DType::BF16 && fp8::pays(x.shape()[0], [outputs, inputs]) {
        return shaped(fp8::linear(&x, weight, bias));
    }

    // Under autocast the weight's gradient comes out of the matmul in `f32`, with no cast after it.
    let gradient_dtype = if weight.dtype() == DType::F32 { DType::F32 } else { x.dtype() };
    let (bias_value, tf32) = (b.as_ref().map(|b| &b.value), Modes::current().tf32);
    let product = match tf32 || inputs == 0 {
        true => x.value.matmul(&w.value.t(), bias_value, x.dtype(), tf32),
        false => {
            let mut operands = Value::inputs(&[&x.value, &w.value]);
            bias_value.inspect(|&bias| operands.push(bias.clone()));
            Value::record(Op::Composite(&LINEAR), operands, layout::copied(&[x.shape()[0], outputs]), x.dtype())
        }
    };
    let recorder = Tensor::record(product).wrt(&x, [&w], |g, [w]| g.times(w, w.dtype())).wrt_right(
        weight,
        &x,
        ProductLayout::Transposed,
        gradient_dtype,
    );
    shaped(bias.into_iter().fold(recorder, |recorder, bias| recorder.through(bias)).done())
}
