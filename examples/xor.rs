//! Learns exclusive or, the smallest problem that needs a hidden layer.

use clap::Parser;
use oxyfuse::prelude::*;

/// Learns exclusive or.
#[derive(Parser)]
struct Args {
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

fn main() -> Result<()> {
    let device = Args::parse().device.unwrap_or_else(Device::best);
    device.check()?;
    manual_seed(0);
    let x = Tensor::from_vec(vec![0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0], [4, 2]).to(device);
    let y = Tensor::from_vec(vec![0.0, 1.0, 1.0, 0.0], [4, 1]).to(device);

    let model = Sequential::new().add(Linear::new(2, 8)).add(Tanh).add(Linear::new(8, 1)).to(device);
    let mut optimizer = Adam::new(model.parameters(), 0.05);
    for _ in 0..300 {
        let loss = binary_cross_entropy_with_logits(&model.forward(&x), &y);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
    }

    let logits = model.forward(&x);
    for (input, probability) in x.to_vec().chunks(2).zip(logits.sigmoid().to_vec()) {
        println!("{} xor {} = {probability:.3}", input[0], input[1]);
    }
    println!("accuracy {:.2}", accuracy(&logits, &y).item());
    Ok(())
}
