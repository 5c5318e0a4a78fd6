//! Fits a curve with a small network: the whole training loop on one page.

use oxyfuse::prelude::*;

#[derive(Module)]
struct Net {
    hidden: Linear,
    head: Linear,
}

impl Forward for Net {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.head.forward(&self.hidden.forward(x).gelu())
    }
}

fn main() -> Result<()> {
    let device = Device::best(); // or Device::Cuda(0)
    let x = Tensor::linspace(-3.0, 3.0, 256).reshape((-1, 1)).to(device);
    let y = (2.0 * &x).sin() + &x * 0.5;

    let model = Net { hidden: Linear::new(1, 64), head: Linear::new(64, 1) }.to(device);
    let mut optimizer = AdamW::new(model.parameters(), 1e-2);
    for step in 0..2000 {
        let loss = mse_loss(&model.forward(&x), &y);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        if step % 500 == 0 {
            println!("step {step}: loss {:.4}", loss.item());
        }
    }
    save(&model, "net.safetensors")
}
