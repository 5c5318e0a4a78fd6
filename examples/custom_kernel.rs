//! Writes an activation as a kernel for each device, gives it a derivative, and trains through it.
//!
//! This one, snake (Ziyin, Hartwig and Ueda, 2020), would fuse better as tensor ops. That makes it easy to check.

use clap::Parser;
use oxyfuse::prelude::*;

/// Trains through a hand-written kernel.
#[derive(Parser)]
struct Args {
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

/// `x + sin²(x)`
fn snake() -> Lambda {
    let kernel = CustomKernel::new("snake", |inputs: &[&[f32]], output: &mut [f32], _shapes| {
        for (y, x) in output.iter_mut().zip(inputs[0]) {
            *y = x + x.sin().powi(2);
        }
    })
    .wgsl(
        "fn compute(i: u32) -> f32 {
             let s = sin(input0(i));
             return input0(i) + s * s;
         }",
    );
    let source = "__device__ void compute(const float* x, float* y, long long i) {
        float s = sinf(x[i]);
        y[i] = x[i] + s * s;
    }";
    // SAFETY: it is applied to one input, in the output's shape.
    let kernel = unsafe { kernel.cuda(source) };
    Lambda::new(move |x| {
        let y = kernel.apply(&[x], x.shape());
        y.with_derivative(&[x], |gradient, inputs, _output| vec![gradient * (1.0 + (2.0 * &inputs[0]).sin())])
    })
}

fn main() -> Result<()> {
    let device = Args::parse().device.unwrap_or_else(Device::best);
    device.check()?;
    manual_seed(0);
    let x = Tensor::linspace(-3.0, 3.0, 256).unsqueeze(1).to(device);

    let tracked = x.with_grad();
    let (own, composed) = (snake().forward(&tracked), &tracked + tracked.sin().square());
    let slopes = [&own, &composed].map(|y| grad(y, &[&tracked]).remove(0));
    println!("the values differ from tensor ops' by at most {:.1e}", (own - composed).abs().max().item());
    println!("the gradients differ by at most {:.1e}", (&slopes[0] - &slopes[1]).abs().max().item());

    let y = (3.0 * &x).sin() + &x;
    let model = Sequential::new().add(Linear::new(1, 32)).add(snake()).add(Linear::new(32, 1)).to(device);
    let mut optimizer = Adam::new(model.parameters(), 2e-2);
    for step in 0..=1000 {
        let loss = mse_loss(&model.forward(&x), &y);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        if step % 250 == 0 {
            println!("step {step}: loss {:.4}", loss.item());
        }
    }
    Ok(())
}
