//! Metrics that are no mean over batches. Each keeps sums or rows for the whole set, and is worked out from them on the host.

use super::classes::predictions;
use crate::{
    Buffer, DType, Result, Tensor,
    origin::{enter, require},
};

/// How the classes' own scores become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Average {
    /// That of class 1.
    Binary,
    /// The mean over the classes that occur among the labels or the predictions.
    Macro,
    /// Likewise, with each class weighted by its labels.
    Weighted,
    /// From the counts of all classes together.
    Micro,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Statistic {
    Precision(Average),
    Recall(Average),
    F1(Average),
    Confusion,
    Auroc,
    R2,
}

/// What the host has of one statistic: the length of a row, and the rows. Counts are one row.
#[derive(Clone, Default)]
pub(super) struct Rows {
    pub width: usize,
    pub numbers: Vec<f64>,
}

impl Statistic {
    pub fn is_summed(self) -> bool {
        !matches!(self, Statistic::Auroc | Statistic::R2)
    }

    /// A batch's rows.
    #[track_caller]
    fn of(self, outputs: &Tensor, targets: &Tensor) -> Tensor {
        let _op = enter("metric");
        if let Statistic::R2 = self {
            require!(
                outputs.ndim() > 0 && outputs.numel() == targets.numel(),
                "R² needs outputs like its targets, not {:?} and {:?}",
                outputs.shape(),
                targets.shape()
            );
            let [outputs, targets] = [outputs, targets].map(|x| x.to_dtype(DType::F32).reshape((outputs.size(0), -1)));
            // From the first target on, so that a large mean costs no digits.
            let (first, count) = (targets.select(0, 0), targets.size(0));
            let shifted = &targets - &first;
            let spread = (&shifted - shifted.mean_keepdim(0)).square().sum_dim(0);
            let parts = [
                Tensor::full_like(&first, count),
                first,
                shifted.mean_dim(0),
                spread,
                (outputs - targets).square().sum_dim(0),
            ];
            return Tensor::stack(&parts, 1).reshape((1, -1));
        }
        let (scores, labels) = predictions(outputs, targets);
        let classes = scores.size(1);
        let counts = labels.ge(0).logical_and(labels.lt(classes));
        if let Statistic::Auroc = self {
            // The margin orders two classes as their probabilities do, and does not round to one.
            let scores =
                if classes == 2 { scores.narrow(1, 1, 1) - scores.narrow(1, 0, 1) } else { scores.log_softmax(1) };
            return Tensor::cat(
                &[counts.if_else(&labels, -1).to_dtype(DType::F32).unsqueeze(1), scores.to_dtype(DType::F32)],
                1,
            );
        }
        let (labels, chosen) = (counts.if_else(&labels, 0), scores.argmax_dim(1));
        let count = |size: usize, places: &Tensor, ones: &Tensor| {
            Tensor::zeros([size]).to_dtype(DType::I64).to(places.device()).scatter_add(
                0,
                places,
                &ones.to_dtype(DType::I64),
            )
        };
        match self {
            Statistic::Confusion => count(classes * classes, &(labels * classes + chosen), &counts),
            _ => {
                let hits = count(classes, &labels, &counts.logical_and(labels.eq(&chosen)));
                Tensor::stack(&[hits, count(classes, &chosen, &counts), count(classes, &labels, &counts)], 1)
            }
        }
        .reshape((1, -1))
    }

    pub fn score(self, Rows { width, numbers }: &Rows) -> f64 {
        let share = |part: f64, whole: f64| if whole == 0.0 { 0.0 } else { part / whole };
        let averaged = |average: Average, score: &dyn Fn([f64; 3]) -> f64| {
            let classes = numbers.as_chunks::<3>().0;
            let mean = |weight: &dyn Fn(&[f64; 3]) -> f64| {
                classes.iter().map(|class| weight(class) * score(*class)).sum::<f64>()
                    / classes.iter().map(weight).sum::<f64>()
            };
            match average {
                Average::Binary => classes.get(1).map_or(f64::NAN, |class| score(*class)),
                Average::Macro => mean(&|[_, chosen, labels]| f64::from(chosen + labels > 0.0)),
                Average::Weighted => mean(&|[.., labels]| *labels),
                Average::Micro => score([0, 1, 2].map(|at| classes.iter().map(|class| class[at]).sum())),
            }
        };
        let mean = |scores: Vec<f64>| scores.iter().sum::<f64>() / scores.len() as f64;
        match self {
            _ if numbers.is_empty() => f64::NAN,
            Statistic::Precision(average) => averaged(average, &|[hits, chosen, _]| share(hits, chosen)),
            Statistic::Recall(average) => averaged(average, &|[hits, _, labels]| share(hits, labels)),
            Statistic::F1(average) => averaged(average, &|[hits, chosen, labels]| share(2.0 * hits, chosen + labels)),
            Statistic::Confusion => unreachable!("a matrix is no score"),
            Statistic::Auroc => {
                let rows = || numbers.chunks(*width).filter(|row| row[0] >= 0.0);
                let class = |column: usize| if *width == 2 { 1.0 } else { (column - 1) as f64 };
                mean(
                    (1..*width)
                        .filter_map(|at| area(rows().map(|row| (row[at], row[0] == class(at))).collect()))
                        .collect(),
                )
            }
            Statistic::R2 => mean(
                (0..*width)
                    .step_by(5)
                    .map(|at| explained(numbers.chunks(*width).map(|row| &row[at..at + 5])))
                    .collect(),
            ),
        }
    }
}

/// The chance that a positive is above a negative, with half for a tie. There is none without both.
fn area(mut scores: Vec<(f64, bool)>) -> Option<f64> {
    if scores.iter().any(|(score, _)| score.is_nan()) {
        return Some(f64::NAN);
    }
    scores.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let (mut pairs, mut positives, mut negatives) = (0.0, 0.0, 0.0);
    for ties in scores.chunk_by(|a, b| a.0 == b.0) {
        let own = ties.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
        let others = ties.len() as f64 - own;
        (pairs, positives, negatives) = (pairs + own * (negatives + others / 2.0), positives + own, negatives + others);
    }
    (positives * negatives > 0.0).then(|| pairs / (positives * negatives))
}

/// From each batch's count, first target, mean from that, squares around the mean, and squared errors.
fn explained<'a>(batches: impl Iterator<Item = &'a [f64]> + Clone) -> f64 {
    let sum = |term: &dyn Fn(&[f64]) -> f64| batches.clone().map(term).sum::<f64>();
    let mean = sum(&|batch| batch[0] * (batch[1] + batch[2])) / sum(&|batch| batch[0]);
    match (sum(&|batch| batch[4]), sum(&|batch| batch[3] + batch[0] * (batch[1] + batch[2] - mean).powi(2))) {
        (errors, 0.0) => f64::from(errors == 0.0),
        (errors, spread) => 1.0 - errors / spread,
    }
}

/// One statistic's rows so far.
pub(super) struct Tally {
    pub statistic: Statistic,
    earlier: Rows,
    /// What the next step computes, or has: the running sum, or each batch's rows.
    on_device: Vec<Buffer>,
}

impl Tally {
    pub fn new(statistic: Statistic, earlier: Rows) -> Tally {
        Tally { statistic, earlier, on_device: Vec::new() }
    }

    /// Only records.
    #[track_caller]
    pub fn add(&mut self, outputs: &Tensor, targets: &Tensor) {
        let (rows, _op) = (self.statistic.of(&outputs.detach(), targets), enter("metric"));
        require!(
            [0, rows.size(1)].contains(&self.earlier.width),
            "the outputs {:?} have other classes than earlier ones",
            outputs.shape()
        );
        if let Statistic::Precision(Average::Binary)
        | Statistic::Recall(Average::Binary)
        | Statistic::F1(Average::Binary) = self.statistic
        {
            require!(
                rows.size(1) == 6,
                "`Average::Binary` needs two classes, and the outputs are {:?}",
                outputs.shape()
            );
        }
        self.earlier.width = rows.size(1);
        if !self.statistic.is_summed() {
            self.on_device.push(Buffer::new(Tensor::zeros_like(&rows)));
            return self.on_device[self.on_device.len() - 1].set(rows);
        }
        if self.on_device.is_empty() {
            // Uploaded, so that an epoch's first step has the same plan as the others.
            self.on_device
                .push(Buffer::new(Tensor::from_data(vec![0i64; rows.numel()], rows.shape()).to(rows.device())));
        }
        self.on_device[0].set(self.on_device[0].tensor() + rows);
    }

    /// This waits for the device.
    pub fn rows(&self) -> Result<Rows> {
        let mut rows = self.earlier.clone();
        for buffer in &self.on_device {
            let numbers: Vec<f64> = buffer.tensor().to(crate::Device::Cpu).try_to_data()?;
            match self.statistic.is_summed() && !rows.numbers.is_empty() {
                true => rows.numbers.iter_mut().zip(numbers).for_each(|(sum, number)| *sum += number),
                false => rows.numbers.extend(numbers),
            }
        }
        Ok(rows)
    }

    /// Moves what the device has to the host.
    pub fn drain(&mut self) -> Result<()> {
        self.earlier = self.rows()?;
        self.on_device.clear();
        Ok(())
    }
}
