//! The sums of an epoch's scores. Each batch's scores go into a table on the device, so that no step waits for them, and
//! the host adds them up in `f64`, which not every device has.

use crate::{
    Buffer, DType, Device, Result, Tensor,
    distributed::{ProcessGroup, ReduceOp},
    graph::Value,
    tensor::Count,
};

/// The batches that the table holds. It is read when it is full.
const ROWS: usize = 1024;

/// For the loss and then for each metric.
#[derive(Clone)]
pub(super) struct Sums {
    /// Of each batch's score times its weight.
    pub scores: Vec<f64>,
    pub weights: Vec<f64>,
}

impl Sums {
    pub fn zeros(len: usize) -> Sums {
        Sums { scores: vec![0.0; len], weights: vec![0.0; len] }
    }

    pub fn means(&self) -> Vec<f64> {
        self.scores.iter().zip(&self.weights).map(|(sum, weight)| sum / weight).collect()
    }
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
    device: Device,
    /// Since it was made.
    pub samples: usize,
}

impl Totals {
    pub fn new(earlier: Sums, device: Device) -> Totals {
        // Uploaded, so that an epoch's first step has the same plan as the others.
        let blank = || Buffer::new(Tensor::from_vec(vec![0.0; ROWS], [ROWS]).to(device));
        let table = earlier.scores.iter().map(|_| Column { scores: blank(), weights: blank(), known: Vec::new() });
        Totals { table: table.collect(), earlier, device, samples: 0 }
    }

    /// Call it before each batch.
    pub fn make_room(&mut self) -> Result<()> {
        if self.table[0].known.len() == ROWS {
            self.earlier = self.sums()?;
            self.table.iter_mut().for_each(|column| column.known.clear());
        }
        Ok(())
    }

    /// Only records. The next step computes it.
    pub fn add(&mut self, scores: &[(Tensor, Count)], samples: usize) {
        let is_row = Tensor::new(Value::positions(ROWS, 0, 1, self.device)).eq(self.table[0].known.len());
        let write = |buffer: &Buffer, number: &Tensor| buffer.set(is_row.if_else(number, buffer.tensor()));
        for (column, (score, count)) in self.table.iter_mut().zip(scores) {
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
        let Sums { scores, weights } = self.sums()?;
        let mut scores = group.agree([scores, weights].concat(), ReduceOp::Sum)?;
        Ok(Sums { weights: scores.split_off(self.table.len()), scores })
    }

    /// This waits for the device.
    pub fn sums(&self) -> Result<Sums> {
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
