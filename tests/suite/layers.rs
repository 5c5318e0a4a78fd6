//! The convolution and batch-norm layers.

use crate::support::*;
use oxyfuse::prelude::*;

#[test]
fn batch_norm_tracks_statistics_in_training_and_uses_them_in_eval() {
    let norm = BatchNorm2d::new(1).to(Device::best());
    let y = norm.forward(&tensor(&[2.0, 4.0, 9.0], [3, 1, 1, 1]));
    assert_close(&y, &[-1.019049, -0.339683, 1.358732], 2e-6);
    assert_close(&Tensor::cat(&[norm.running_mean.tensor(), norm.running_var.tensor()], 0), &[0.5, 2.2], 1e-6);

    norm.eval();
    let x = tensor(&[5.0], [1, 1, 1, 1]).with_grad();
    let y = norm.forward(&x);
    y.backward();
    assert_close(&Tensor::cat(&[y, x.grad().unwrap()], 0), &[3.033892, 0.674198], 2e-6);
    assert_close(&norm.running_mean.tensor(), &[0.5], 1e-6);
    assert_eq!(norm.state_dict()["num_batches_tracked"].to_data::<i64>(), [1]);
}

#[test]
fn the_state_has_pytorchs_names_and_shapes() {
    let model = Sequential::new().add(Conv2d::new(4, 6, (3, 2)).groups(2)).add(BatchNorm2d::new(6));
    let state: Vec<String> =
        model.state_dict().iter().map(|(name, value)| format!("{name} {:?}", value.shape())).collect();
    let expected = "0.bias [6], 0.weight [6, 2, 3, 2], 1.bias [6], 1.num_batches_tracked [], 1.running_mean [6], \
                    1.running_var [6], 1.weight [6]";
    assert_eq!(state.join(", "), expected);
}

#[test]
fn a_convolution_layer_applies_its_options() {
    let layer = Conv2d::new(3, 4, 3).stride((2, 1)).padding(1).dilation((1, 2)).bias(false).to(Device::best());
    let x = noise(&[2, 3, 9, 8], 1).to_dtype(DType::F32).to(Device::best());
    let options = ConvOptions::new().stride((2, 1)).padding(1).dilation((1, 2));
    assert_eq!(layer.forward(&x).shape(), [2, 4, 5, 6]);
    assert_same(&layer.forward(&x), &conv2d(&x, &layer.weight.tensor(), None, options), 1e-6);
    assert!(layer.weight.tensor().abs().max().item() <= 27f64.sqrt().recip() + 1e-7);
}

#[test]
fn a_convolutional_network_trains_under_autocast_and_keeps_its_statistics_in_step() {
    let (conv, norm) = (Conv2d::new(2, 8, 3).padding(1).to(Device::best()), BatchNorm2d::new(8).to(Device::best()));
    let [x, target] = [2, 8].map(|channels| noise(&[4, channels, 6, 6], 1).to_dtype(DType::F32).to(Device::best()));
    let mut optimizer = Adam::new([conv.parameters(), norm.parameters()].concat(), 0.05);
    let (mut losses, mut running) = (Vec::new(), Tensor::zeros_like(&norm.running_mean.tensor()));
    for _ in 0..12 {
        let hidden = autocast(DType::BF16, || conv.forward(&x));
        let y = autocast(DType::BF16, || norm.forward(&hidden));
        assert_eq!(y.dtype(), DType::BF16);
        running = running.lerp(hidden.detach().to_dtype(DType::F32).mean_dim((0, 2, 3)), 0.1);
        let loss = mse_loss(&y, &target);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        losses.push(loss.detach());
    }
    assert!(losses[11].item() < 0.5 * losses[0].item());
    assert_same(&norm.running_mean.tensor(), &running, 1e-5);
    assert_eq!(norm.state_dict()["num_batches_tracked"].item(), 12.0);
}
