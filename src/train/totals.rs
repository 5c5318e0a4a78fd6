//! The sums of an epoch's scores. Each batch's scores go into a table on the device, so that no step waits for them, and
//! the host adds them up in `f64`, which not every device has.

use super::{
    Metric, Scores,
    metric::Kind,
    tally::{Rows, Tally},
};
use crate::{
    Buffer, DType, Device, Result, Tensor,
    distributed::{ProcessGroup, ReduceOp},
    graph::Value,
    tensor::{Count, counting},
};

/// The batches that the table holds. It is read when it is full.
const ROWS: usize = 1024;

#[derive(Clone)]
pub(super) struct Sums {
    /// Of each batch's score times its weight: for the loss, and then for each metric that is a mean.
    pub scores: Vec<f64>,
    pub weights: Vec<f64>,
    /// For each of the other metrics.
    pub rows: Vec<Rows>,
}

impl Sums {
    pub fn zeros(metrics: &[Metric]) -> Sums {
        let means = 1 + metrics.iter().filter(|metric| matches!(metric.kind, Kind::Mean(..))).count();
        Sums {
            scores: vec![0.0; means],
            weights: vec![0.0; means],
            rows: vec![Rows::default(); 1 + metrics.len() - means],
        }
    }

    pub fn scores(&self, metrics: &[Metric]) -> Scores {
        let (mut means, mut rows) =
            (self.scores.iter().zip(&self.weights).map(|(sum, weight)| sum / weight), self.rows.iter());
        let loss = means.next();
        let metrics = metrics.iter().filter_map(|metric| {
            let score = match &metric.kind {
                Kind::Mean(_, finish) => finish(means.next()?),
                Kind::Tallied(statistic) => statistic.score(rows.next()?),
            };
            Some((metric.name.clone(), score))
        });
        Scores { loss: loss.unwrap_or(f64::NAN), metrics: metrics.collect() }
    }
}

/// Those of all ranks. Each rank's rows go to a place of their own among zeros, so one sum serves both kinds.
pub(super) fn rows_over(tally: &Tally, group: &ProcessGroup) -> Result<Rows> {
    let Rows { width, numbers } = tally.rows()?;
    let mut sizes = vec![0.0; group.world_size() + 1];
    (sizes[group.rank()], sizes[group.world_size()]) = (numbers.len() as f64, width as f64);
    let mut sizes = Vec::from_iter(group.agree(sizes, ReduceOp::Max)?.into_iter().map(|size| size as usize));
    let width = sizes.pop().unwrap_or(width);
    let (start, len) =
        if tally.statistic.is_summed() { (0, width) } else { (sizes[..group.rank()].iter().sum(), sizes.iter().sum()) };
    let mut all = vec![0.0; len];
    all[start..][..numbers.len()].copy_from_slice(&numbers);
    Ok(Rows { width, numbers: if len == 0 { all } else { group.agree(all, ReduceOp::Sum)? } })
}

struct Column {
    scores: Buffer,
    weights: Buffer,
    /// Each row's weight, unless only the device knows it.
    known: Vec<Option<usize>>,
}

impl Column {
    /// Each row's score and weight.
    fn read(&self) -> Result<Vec<(f64, f64)>> {
        let scores: Vec<f32> = self.scores.tensor().try_to_data()?;
        let weights: Vec<f32> = if self.known.contains(&None) { self.weights.tensor().try_to_data()? } else { vec![] };
        let weight = |row: usize| self.known[row].map_or_else(|| weights[row].into(), |known| known as f64);
        Ok((0..self.known.len()).map(|row| (scores[row].into(), weight(row))).collect())
    }
}

pub(super) struct Totals {
    /// Of the batches before those in the table.
    earlier: Sums,
    table: Vec<Column>,
    tallies: Vec<Tally>,
    device: Device,
    /// Since it was made.
    pub samples: usize,
}

impl Totals {
    pub fn new(metrics: &[Metric], mut earlier: Sums, device: Device) -> Totals {
        // Uploaded, so that an epoch's first step has the same plan as the others.
        let blank = || Buffer::new(Tensor::from_vec(vec![0.0; ROWS], [ROWS]).to(device));
        let table = earlier.scores.iter().map(|_| Column { scores: blank(), weights: blank(), known: Vec::new() });
        let statistics = metrics
            .iter()
            .filter_map(|metric| if let Kind::Tallied(statistic) = metric.kind { Some(statistic) } else { None });
        let tallies =
            statistics.zip(earlier.rows.drain(..)).map(|(statistic, rows)| Tally::new(statistic, rows)).collect();
        Totals { table: table.collect(), tallies, earlier, device, samples: 0 }
    }

    /// Call it before each batch.
    pub fn make_room(&mut self) -> Result<()> {
        if self.table[0].known.len() == ROWS {
            self.earlier = self.means()?;
            self.tallies.iter_mut().try_for_each(Tally::drain)?;
            self.table.iter_mut().for_each(|column| column.known.clear());
        }
        Ok(())
    }

    /// Only records. The next step computes it.
    pub fn add(
        &mut self,
        loss: (Tensor, Count),
        metrics: &[Metric],
        scored: Option<(&Tensor, &Tensor)>,
        samples: usize,
    ) {
        let mut scores = vec![loss];
        if let Some((outputs, targets)) = scored {
            self.tallies.iter_mut().for_each(|tally| tally.add(outputs, targets));
            scores.extend(metrics.iter().filter_map(|metric| {
                let Kind::Mean(score, _) = &metric.kind else { return None };
                let (score, count) = counting(|| score(outputs, targets));
                Some((score, count.unwrap_or(Count::Known(samples))))
            }));
        }
        let is_row = Tensor::new(Value::positions(ROWS, 0, 1, self.device)).eq(self.table[0].known.len());
        let write = |buffer: &Buffer, number: &Tensor| buffer.set(is_row.if_else(number, buffer.tensor()));
        for (column, (score, count)) in self.table.iter_mut().zip(&scores) {
            write(&column.scores, &score.to_dtype(DType::F32).mean());
            column.known.push(match count {
                Count::Known(count) => Some(*count),
                _ => {
                    write(&column.weights, &count.tensor(self.device));
                    None
                }
            });
        }
        self.samples += samples;
    }

    /// Those of all ranks.
    pub fn over(&self, group: &ProcessGroup) -> Result<Sums> {
        let Sums { scores, weights, .. } = self.means()?;
        let mut scores = group.agree([scores, weights].concat(), ReduceOp::Sum)?;
        let rows = self.tallies.iter().map(|tally| rows_over(tally, group)).collect::<Result<_>>()?;
        Ok(Sums { weights: scores.split_off(self.table.len()), scores, rows })
    }

    /// This waits for the device.
    pub fn sums(&self) -> Result<Sums> {
        Ok(Sums { rows: self.tallies.iter().map(Tally::rows).collect::<Result<_>>()?, ..self.means()? })
    }

    /// The same, without rows.
    pub fn means(&self) -> Result<Sums> {
        let columns: Vec<Vec<(f64, f64)>> = self.table.iter().map(Column::read).collect::<Result<_>>()?;
        let mut sums = self.earlier.clone();
        for (at, column) in columns.iter().enumerate() {
            // A batch with no weight in the loss has none in a metric.
            for ((score, weight), _) in column.iter().zip(&columns[0]).filter(|(own, loss)| own.1 * loss.1 != 0.0) {
                sums.scores[at] += score * weight;
                sums.weights[at] += weight;
            }
        }
        Ok(sums)
    }
}
