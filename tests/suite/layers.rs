//! The layers for images and volumes.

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

#[test]
fn a_volume_of_one_slice_is_treated_as_an_image() {
    let (x, conv) = (
        noise(&[2, 3, 1, 6, 6], 1).to_dtype(DType::F32).to(Device::best()),
        Conv3d::new(3, 4, (1, 3, 3)).to(Device::best()),
    );
    let (norm, pool) = (BatchNorm3d::new(4).to(Device::best()), MaxPool3d::new((1, 2, 2)));
    let bias = conv.bias.as_ref().map(Param::tensor);
    let flat = conv2d(&x.squeeze(2), &conv.weight.tensor().squeeze(2), bias.as_ref(), ConvOptions::new());
    let expected = MaxPool2d::new(2).forward(&BatchNorm2d::new(4).to(Device::best()).forward(&flat));
    assert_same(&pool.forward(&norm.forward(&conv.forward(&x))), &expected.unsqueeze(2), 1e-4);
}

#[test]
fn channels_and_samples_are_dropped_whole() {
    let x = Tensor::ones([40, 10, 3]).to(Device::best());
    let (channels, samples) = (Dropout2d::new(0.5), StochasticDepth::new(0.5));
    for (y, len) in [(channels.forward(&x), 3), (samples.forward(&x), 30)] {
        let values = y.to_vec();
        assert!(values.chunks(len).all(|part| [0.0, 2.0].iter().any(|kept| part.iter().all(|value| value == kept))));
        assert!(values.contains(&0.0) && values.contains(&2.0));
    }
    samples.eval();
    assert!(samples.forward(&x).equal(&x));
}

#[test]
fn prelu_and_instance_norm_start_as_pytorchs_do() {
    let x = tensor(&[-4.0, 2.0, 1.0, 5.0], [1, 2, 2]);
    assert_close(&PRelu::new(2).to(Device::best()).forward(&x), &[-1.0, 2.0, 1.0, 5.0], 0.0);
    assert_close(&InstanceNorm::new(2).affine(true).to(Device::best()).forward(&x), &[-1.0, 1.0, -1.0, 1.0], 1e-5);
}

#[test]
fn a_truncated_normal_is_not_a_clamped_one() {
    let weight = Param::new(Tensor::zeros([40_000]).to(Device::best()));
    init::trunc_normal(&weight, 0.0, 1.0, 0.0, 1.0);
    let drawn = weight.tensor();
    assert!(drawn.min().item() >= 0.0 && drawn.max().item() <= 1.0);
    // (φ(0) - φ(1)) / (Φ(1) - Φ(0)). A uniform draw gives 0.5, and a clamped one 0.32.
    assert_close(&drawn.mean(), &[0.45986], 0.01);
}

#[test]
fn a_users_check_names_the_first_element_that_differs() {
    let (x, y) = (tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]), Tensor::from_slice(&[1.0f32, 2.0, 3.5, 4.5], [2, 2]));
    oxyfuse::testing::assert_close(&(&x + 1e-6), &x);
    let message = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| oxyfuse::testing::assert_close(&x, &y)));
    let message = message.unwrap_err().downcast::<String>().unwrap();
    assert_eq!(*message, "2 of 4 elements differ. The first is at [1, 0]: 3, and not 3.5");
}

#[test]
fn weight_norm_and_spectral_norm_load_and_train_as_pytorchs() {
    let (given, layer) = (op_reference(), || ConvTranspose1d::new(3, 4, 2).to(Device::best()));
    let layers: [(&str, Box<dyn Forward>); 2] =
        [("weight_norm", Box::new(WeightNorm::new(layer()))), ("spectral_norm", Box::new(SpectralNorm::new(layer())))];
    for (name, layer) in layers {
        let state = given
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(&format!("{name}.state."))?.to_owned(), value.clone())));
        layer.load_state_dict(&state.collect()).unwrap();
        let [_, output] = [(); 2].map(|()| layer.forward(&given["layer_input"]));
        assert_same(&output, &given[&format!("{name}.output")], 1e-5);
        output.square().sum().backward();
        for (key, weight) in layer.named_parameters() {
            assert_same(&weight.grad().unwrap(), &given[&format!("{name}.grad.{key}")], 1e-4);
        }
    }
}
