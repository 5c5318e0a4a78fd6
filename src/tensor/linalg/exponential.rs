//! The matrix exponential, by a Taylor series with scaling and squaring.

use crate::{
    dtype::DType,
    tensor::{Tensor, arguments::lit},
};

impl Tensor {
    /// `Σ Aᵏ / k!`. It is made of matmuls, so it runs on every device, and it waits for the greatest norm.
    #[track_caller]
    pub fn matrix_exp(&self) -> Tensor {
        let (_op, a) = self.enter_squares("matrix_exp");
        if a.numel() == 0 {
            return self.clone();
        }
        let norms = a.detach().abs().sum_keepdim(-2).max_keepdim(-1);
        let halvings = norms.log2().ceil().clamp_min(lit(0.0)).only_where(&norms.isfinite());
        // For a norm of up to one, the first term that is left out is below the dtype's ε.
        let (scaled, terms) = (&a * (-&halvings).exp2(), if a.dtype() == DType::F64 { 18 } else { 10 });
        let identity = a.identities([a.size(-1); 2]);
        let mut power = &identity + &scaled / lit(terms.into());
        for k in (1..terms).rev() {
            power = &identity + scaled.matmul(&power) / lit(k.into());
        }
        for done in 0..halvings.max().item() as usize {
            // A matrix that is finished must not overflow on the side, or its gradient would be NaN.
            let goes_on = halvings.gt(done);
            let factor = power.only_where(&goes_on);
            power = goes_on.if_else(factor.matmul(&factor), &power);
        }
        power.into_dtype(self.dtype())
    }
}
