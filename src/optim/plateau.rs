//! A learning rate that falls when a score stops improving.

use super::builders::settings;

/// PyTorch's `ReduceLROnPlateau`, as a function of the scores so far. So it too has no state to save.
///
/// [`Trainer::plateau`](crate::Trainer::plateau) takes one. By hand: `optimizer.set_lr(plateau.lr(first_lr, &losses))`.
#[derive(Clone, Copy, Debug)]
pub struct ReduceLrOnPlateau {
    factor: f64,
    patience: usize,
    threshold: f64,
    cooldown: usize,
    min_lr: f64,
}

impl Default for ReduceLrOnPlateau {
    fn default() -> ReduceLrOnPlateau {
        ReduceLrOnPlateau { factor: 0.1, patience: 10, threshold: 1e-4, cooldown: 0, min_lr: 0.0 }
    }
}

settings! {
    ReduceLrOnPlateau:
    /// What each fall multiplies the rate by.
    factor(f64) fraction;
    /// How many scores in a row may fail to improve before it falls.
    patience(usize);
    /// The share of the best score by which a new one must beat it.
    threshold(f64) non_negative;
    /// How many scores after a fall do not count as failures.
    cooldown(usize);
    /// The rate that it does not fall below.
    min_lr(f64) non_negative;
}

impl ReduceLrOnPlateau {
    /// It falls to a tenth after more than ten scores that are not better by 0.01%.
    pub fn new() -> ReduceLrOnPlateau {
        ReduceLrOnPlateau::default()
    }

    /// What has become of `lr` after these scores, of which less is better. Negate a score of which more is.
    pub fn lr(&self, lr: f64, scores: &[f64]) -> f64 {
        let (mut lowered, mut bar, mut failures, mut resting) = (lr, f64::INFINITY, 0, 0);
        for &score in scores {
            (bar, failures) = if score < bar { (score - score.abs() * self.threshold, 0) } else { (bar, failures + 1) };
            if resting > 0 {
                (resting, failures) = (resting - 1, 0);
            }
            if failures > self.patience {
                (lowered, resting, failures) = (lowered * self.factor, self.cooldown, 0);
            }
        }
        lowered.max(self.min_lr.min(lr))
    }
}
