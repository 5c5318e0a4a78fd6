//! Running sums that stay on the device, so that no step waits for them.

use crate::{
    Buffer, DType, Device, Result, Tensor,
    distributed::{ProcessGroup, ReduceOp},
};

/// The sums over an epoch's samples of the loss and of each metric.
pub(super) struct Totals {
    sums: Vec<Buffer>,
    pub samples: usize,
}

impl Totals {
    /// Uploaded even if they are zeros, so that an epoch's first step has the same plan as the others.
    pub fn new(sums: &[f32], samples: usize, device: Device) -> Totals {
        let sums = sums.iter().map(|&sum| Buffer::new(Tensor::from_vec(vec![sum], []).to(device)));
        Totals { sums: sums.collect(), samples }
    }

    /// Only records. The next step computes it.
    pub fn add(&mut self, scores: &[Tensor], samples: usize) {
        for (sum, score) in self.sums.iter().zip(scores) {
            sum.set(sum.tensor() + score.to_dtype(DType::F32).mean() * samples);
        }
        self.samples += samples;
    }

    /// The sums and the samples of all ranks. This waits for the device, as does `means`.
    pub fn over(&self, group: &ProcessGroup) -> Result<(Vec<f64>, usize)> {
        let own = self.sums()?.into_iter().map(f64::from).chain([self.samples as f64]);
        let mut sums = group.agree(own.collect::<Vec<_>>(), ReduceOp::Sum)?;
        let samples = sums.pop().unwrap_or(0.0);
        Ok((sums, samples as usize))
    }

    fn sums(&self) -> Result<Vec<f32>> {
        self.sums.iter().map(|sum| Ok(sum.tensor().try_to_data()?[0])).collect()
    }

    pub fn means(&self) -> Result<Vec<f64>> {
        Ok(self.sums()?.into_iter().map(|sum| f64::from(sum) / self.samples as f64).collect())
    }
}
