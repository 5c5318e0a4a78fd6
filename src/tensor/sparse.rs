//! The ops of sparse networks, such as those that evaluate chess positions.

use super::{Operand, Tensor, arguments::lit, modes::Modes};
use crate::{
    dtype::DType,
    graph::Value,
    ir::op::Axes,
    origin::{enter, fail, require},
};

impl Tensor {
    /// `clamp(x, 0, 1)`. Its gradient is zero at both ends.
    #[track_caller]
    pub fn crelu(&self) -> Tensor {
        let _op = enter("crelu");
        self.require_float();
        let rule = |g: &Tensor, y: &Tensor, []: &[Tensor; 0]| g.zero_where(&y.le(lit(0.0)).either(&y.ge(lit(1.0))));
        self.detach().clamp(lit(0.0), lit(1.0)).recorder().wrt_result(self, [], rule).done()
    }

    /// The square of [`crelu`](Tensor::crelu).
    #[track_caller]
    pub fn screlu(&self) -> Tensor {
        let _op = enter("screlu");
        self.crelu().square()
    }

    /// The square of [`relu`](Tensor::relu).
    #[track_caller]
    pub fn sqr_relu(&self) -> Tensor {
        let _op = enter("sqr_relu");
        self.relu().square()
    }

    /// The first half of the last dimension times the second half.
    #[track_caller]
    pub fn pairwise_mul(&self) -> Tensor {
        let (_op, size) = (enter("pairwise_mul"), self.size(-1));
        require!(size % 2 == 0, "the last dimension of {:?} is odd, so it has no halves", self.shape());
        self.narrow(-1, 0, size / 2) * self.narrow(-1, size / 2, size / 2)
    }

    /// `|x|ᵖ`. Its gradient at zero is zero, whatever `p` is.
    #[track_caller]
    pub fn abs_pow(&self, p: f64) -> Tensor {
        let _op = enter("abs_pow");
        self.require_float();
        // Below a power of one the slope at zero is infinite, so the gradient is kept from there.
        let size = self.abs();
        size.eq(lit(0.0)).if_else(size.detach(), &size).pow(p)
    }

    /// `|x - target|ᵖ` for each element. [`power_error_loss`](crate::power_error_loss) is its mean.
    #[track_caller]
    pub fn power_error(&self, target: impl Operand, p: f64) -> Tensor {
        let _op = enter("power_error");
        (self - target).abs_pow(p)
    }

    /// From `[batch, buckets · m]`, the `m` values of each sample's bucket. `bucket` is `[batch]` or `[batch, 1]`.
    #[track_caller]
    pub fn select_bucket(&self, bucket: &Tensor, buckets: usize) -> Tensor {
        let _op = enter("select_bucket");
        let &[batch, width] = self.shape() else { fail!("{:?} is not [batch, buckets · m]", self.shape()) };
        require!(buckets > 0 && width % buckets == 0, "{buckets} buckets do not divide the rows of {:?}", self.shape());
        require!(
            *bucket.shape() == [batch] || *bucket.shape() == [batch, 1],
            "the buckets are {:?}, but {:?} needs one for each of its {batch} rows",
            bucket.shape(),
            self.shape()
        );
        let each = width / buckets;
        let index = bucket.view(&[batch, 1, 1]).broadcast(&[batch, 1, each]);
        self.view(&[batch, buckets, each]).gather(1, &index).view(&[batch, each])
    }
}

/// `bias + Σₖ valueₖ · weight[indexₖ]` over each row of `indices`, where -1 is an empty slot.
#[track_caller]
pub(crate) fn sparse_linear(
    indices: &Tensor,
    values: Option<&Tensor>,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Tensor {
    let (_op, _exact) = (enter("sparse_linear"), Modes { autocast: None, ..Modes::current() }.apply());
    let &[inputs, outputs] = weight.shape() else { fail!("the weight is {:?}, not [inputs, outputs]", weight.shape()) };
    let &[batch, slots] = indices.shape() else { fail!("the indices are {:?}, not [batch, slots]", indices.shape()) };
    weight.require_same_device(indices);
    require!(indices.dtype().is_integer(), "the indices must be integers, not {}", indices.dtype());
    let extremes = indices.value.known_range().into_iter().flat_map(|(least, most)| [least, most]);
    if let Some(bad) = { extremes }.find(|extreme| !(-1..inputs as i64).contains(extreme)) {
        fail!("index {bad} is out of range for {inputs} inputs. An empty slot is -1");
    }

    let indices = indices.to_dtype(if indices.dtype() == DType::I32 { DType::I32 } else { DType::I64 });
    let is_empty = indices.eq(-1);
    // An empty slot adds zeros to some row of the gradient. A row for each slot keeps those from piling up on one.
    let spare = Tensor::new(Value::positions(slots, 1, 2, weight.device()).cast(indices.dtype())).minimum(inputs - 1);
    let rows = weight.widened().index_select(0, &is_empty.if_else(spare, &indices).view(&[batch * slots]));
    let (mut rows, is_empty) = (rows.view(&[batch, slots, outputs]), is_empty.view(&[batch, slots, 1]));
    rows = rows.zero_where(&is_empty);
    if let Some(values) = values {
        require!(
            values.shape() == indices.shape(),
            "the values are {:?}, but the indices are {:?}",
            values.shape(),
            indices.shape()
        );
        rows *= values.to_dtype(rows.dtype()).view(&[batch, slots, 1]).zero_where(&is_empty);
    }
    let sums = rows.sum_over(Axes::one(1)).view(&[batch, outputs]);
    bias.into_iter().fold(sums, |sums, bias| sums + bias).to_dtype(weight.dtype())
}
