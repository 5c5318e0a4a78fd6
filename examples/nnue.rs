//! Trains a chess evaluator of the NNUE kind: a sparse layer that is applied from each side's view, and an output bucket
//! chosen by the number of pieces. The positions are random, and scored by a simple rule that it has to discover.

use clap::Parser;
use oxyfuse::prelude::*;
use std::num::NonZero;

/// Two colours, six kinds of piece, 64 squares.
const FEATURES: usize = 2 * 6 * 64;
const SLOTS: usize = 32;
const HIDDEN: usize = 64;
const BUCKETS: usize = 8;
const BATCH: usize = 1024;

/// Trains a chess evaluator on positions that it generates.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "10")]
    epochs: NonZero<usize>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

/// Each side's features, padded with -1; the buckets; and the chance that the side to move wins.
type Positions = (Tensor, Tensor, Tensor, Tensor);

fn positions(count: usize, seed: u64) -> Positions {
    let (mut rng, mut squares) = (fastrand::Rng::with_seed(seed), (0..64).collect::<Vec<i32>>());
    let (mut views, mut buckets, mut chances) = ([(); 2].map(|()| vec![-1; count * SLOTS]), Vec::new(), Vec::new());
    for position in 0..count {
        let (pieces, mut score) = (rng.usize(2..=SLOTS), 0.0);
        rng.shuffle(&mut squares);
        for (slot, &square) in squares[..pieces].iter().enumerate() {
            // The kings come first.
            let (colour, kind) = if slot < 2 { (slot as i32, 5) } else { (rng.i32(0..2), rng.i32(0..5)) };
            views[0][position * SLOTS + slot] = (colour * 6 + kind) * 64 + square;
            views[1][position * SLOTS + slot] = ((1 - colour) * 6 + kind) * 64 + (square ^ 56);
            let rank = if colour == 0 { square / 8 } else { 7 - square / 8 };
            score += (1 - 2 * colour) as f32 * ([1.0, 3.0, 3.0, 5.0, 9.0, 0.0][kind as usize] + 0.1 * rank as f32);
        }
        buckets.push(((pieces - 1) * BUCKETS / SLOTS) as i32);
        // A lead counts for more on an emptier board.
        chances.push(1.0 / (1.0 + (-score / (2.0 + pieces as f32 / 2.0)).exp()));
    }
    let [ours, theirs] = views.map(|features| Tensor::from_data(features, [count, SLOTS]));
    (ours, theirs, Tensor::from_data(buckets, [count]), Tensor::from_vec(chances, [count, 1]))
}

#[derive(Module)]
struct Nnue {
    features: SparseLinear,
    head: Linear,
}

impl Nnue {
    fn loss(&self, (ours, theirs, buckets, chances): &Positions) -> Tensor {
        let hidden = Tensor::cat(&[self.features.forward(ours), self.features.forward(theirs)], 1).screlu();
        self.head.forward(&hidden).select_bucket(buckets, BUCKETS).sigmoid().power_error(chances, 2.0).mean()
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, epochs) = (args.device.unwrap_or_else(Device::best), args.epochs.get());
    device.check()?;
    manual_seed(0);
    let loader =
        |count, seed| DataLoader::new(TensorDataset::from_tensors(positions(count, seed)), BATCH).device(device);
    let (training, held_out) = (loader(64 * BATCH, 1).shuffle(true), loader(8 * BATCH, 2));

    let model =
        Nnue { features: SparseLinear::new(FEATURES, HIDDEN), head: Linear::new(2 * HIDDEN, BUCKETS) }.to(device);
    // The clamp keeps the weights within what an engine's integers can hold.
    let mut optimizer = AdamW::new(model.parameters(), 0.0).clamp_weights(-1.98, 1.98);
    let schedule = CosineAnnealingLr::new(1e-2, epochs);
    let held_out_error = || {
        let total: f64 = held_out.iter().map(|batch| no_grad(|| model.loss(&batch)).item()).sum();
        (total / held_out.len() as f64).sqrt()
    };

    println!("before training: held-out error {:.4}", held_out_error());
    for epoch in 0..epochs {
        optimizer.set_lr(schedule.lr(epoch));
        for batch in &training {
            optimizer.zero_grad();
            model.loss(&batch).backward();
            optimizer.step();
        }
        println!("epoch {}: held-out error {:.4}", epoch + 1, held_out_error());
    }
    Ok(())
}
