//! Small inputs on which other tensor libraries have gone wrong, with the right answers.

use crate::support::*;
use oxyfuse::prelude::*;

fn gradient(data: &[f32], f: impl Fn(&Tensor) -> Tensor) -> Tensor {
    let x = vector(data).with_grad();
    f(&x).sum().backward();
    x.grad().unwrap()
}

/// The one element of `x`, by way of matmuls enough for the plan to be replayed.
fn the_long_way(x: &Tensor) -> Tensor {
    let identity = tensor(&[1.0, 0.0, 0.0, 1.0], [2, 2]);
    (0..4).fold(x.expand((2, 2)), |x, _| x.matmul(&identity)).mean()
}

#[test]
fn these_hold_in_eager_mode_too() {
    // A deep graph is never pending there, and each of its ops would wait for the device.
    let arguments = ["traps::", "--skip", "in_eager_mode", "--skip", "deep_graphs"];
    let report = rerun(&arguments, &[("OXYFUSE_EAGER", "1")]);
    assert!(report.contains("a_cast_is_never_fused_away ... ok"), "{report}");
}

#[test]
fn a_transposed_tensor_flattens_in_its_own_order() {
    assert_eq!(
        tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3]).t().reshape(-1).to_vec(),
        [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]
    );
}

#[test]
fn a_value_used_twice_gets_both_gradients() {
    let product_first = gradient(&[2.0], |w| Some(w * 3.0).map(|h| &h * &h + &h * 5.0).unwrap());
    let product_last = gradient(&[2.0], |w| Some(w * 3.0).map(|h| &h * 5.0 + &h * &h).unwrap());
    assert_eq!((product_first.item(), product_last.item()), (51.0, 51.0));
}

#[test]
fn fast_paths_keep_their_gradients() {
    let x = [1.0, 2.0, 4.0];
    assert_close(
        &gradient(&x, |x| layer_norm(x, [3], None, None, 1e-5).slice(0)),
        &[0.229082, -0.343620, 0.114538],
        2e-6,
    );
    assert_close(&gradient(&x, |x| x.softmax(0).slice(0)), &[0.040245, -0.004797, -0.035448], 2e-6);
}

#[test]
fn repeated_indices_add_their_gradients() {
    let picked = |x: &Tensor| x.index_select(0, &vector(&[2u8, 0, 2, 2])) * vector(&[1f32, 10.0, 100.0, 1000.0]);
    assert_eq!(gradient(&[0.0; 3], picked).to_vec(), [10.0, 0.0, 1101.0]);
}

#[test]
fn gradients_at_zero() {
    assert_eq!(gradient(&[3.0, 0.0, 5.0], Tensor::prod).to_vec(), [0.0, 15.0, 0.0]);
    assert_eq!(gradient(&[3.0, 0.0, 5.0], |x| x.cumprod(0)).to_vec(), [1.0, 18.0, 0.0]);
    assert_eq!(gradient(&[-2.0, 0.0, 3.0], Tensor::abs).to_vec(), [-1.0, 0.0, 1.0]);
    assert_eq!(gradient(&[-2.0, 0.0, 3.0], |x| x.pow(0.0)).to_vec(), [0.0; 3]);
}

#[test]
fn ignored_targets_are_not_counted() {
    let logits = tensor(&[1.0, 2.0, 3.0, 0.0, 0.0, 0.0, 5.0, 1.0, 1.0], [3, 3]);
    assert_close(&cross_entropy(&logits, &vector(&[2i64, -100, -100])), &[0.407606], 1e-6);
}

#[test]
fn a_query_that_sees_no_key_gives_zeros() {
    let (zeros, v) = (tensor(&[0.0; 4], [2, 2]).with_grad(), tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]));
    let attend = |mask: Tensor| {
        scaled_dot_product_attention(&zeros, &zeros, &v, AttentionOptions::new().mask(&mask.reshape((2, 1))))
    };
    let output = attend(vector(&[true, false]));
    output.sum().backward();
    assert_eq!((output.to_vec(), zeros.grad().unwrap().to_vec()), (vec![2.0, 3.0, 0.0, 0.0], vec![0.0; 4]));
    assert_eq!(attend(vector(&[0f32, -20000.0])).to_vec(), [2.0, 3.0, 2.0, 3.0]);
}

#[test]
fn halves_are_summed_in_f32() {
    let ones = |shape: &[usize], dtype| Tensor::ones(shape).to_dtype(dtype).to(Device::best());
    assert_eq!(ones(&[5000], DType::F16).sum().item(), 5000.0);
    assert_eq!(ones(&[5000, 2], DType::F16).sum_dim(0).to_vec(), [5000.0; 2]);
    assert_eq!(ones(&[70_000], DType::F16).mean().item(), 1.0);
    assert_eq!(ones(&[1024], DType::BF16).sum().item(), 1024.0);
}

#[test]
fn functions_hold_at_the_ends_of_their_ranges() {
    assert_eq!(vector(&[-100f32, 44.0, 100.0]).tanh().to_vec(), [-1.0, 1.0, 1.0]);
    assert_close(&vector(&[-3f32, -3.0]).pow(vector(&[2f32, 3.0])), &[9.0, -27.0], 1e-6);
}

#[test]
fn nan_is_not_skipped() {
    let x = vector(&[2.0, f32::NAN, 7.0, f32::NAN]);
    assert!(x.max().item().is_nan());
    assert_eq!((x.argmax().item(), x.argmin().item()), (1.0, 1.0));
}

#[test]
fn remainders_have_their_signs() {
    let (a, b) = (vector(&[-7i32, 7]), vector(&[3i32, -3]));
    assert_eq!((a.remainder(&b).to_data::<i32>(), a.fmod(&b).to_data::<i32>()), (vec![2, -2], vec![-1, 1]));
}

#[test]
fn empty_tensors() {
    assert_eq!(tensor(&[], [3, 0]).sum_dim(1).to_vec(), [0.0; 3]);
    assert_eq!(tensor(&[], [2, 0]).matmul(&tensor(&[], [0, 3])).to_vec(), [0.0; 6]);
    assert!(tensor(&[], [0]).mean().item().is_nan());
    assert!(panic_of(|| tensor(&[], [0]).max()).contains("no elements"));
}

#[test]
fn sizes_past_a_grids_limits() {
    let ones = |shape: &[usize]| Tensor::ones(shape).to(Device::best());
    assert!(ones(&[70_000, 1, 2]).matmul(&ones(&[70_000, 2, 1])).to_vec().iter().all(|&x| x == 2.0));
    assert!((vector(&vec![1u8; 16_777_219]) + 1).to_data::<u8>().iter().all(|&x| x == 2));
}

#[test]
#[ignore = "needs 5 GiB"]
fn counts_past_32_bits() {
    let ones = Tensor::zeros([(1 << 32) + 5]).to_dtype(DType::U8).to(Device::best()) + 1;
    if let Device::Wgpu(_) = ones.device() {
        let refusal = ones.sum().try_to_data::<i64>().unwrap_err();
        return assert!(
            matches!(refusal, Error::Backend { .. }) && refusal.to_string().contains("elements"),
            "{refusal}"
        );
    }
    realize(&[&ones]);
    assert_eq!(ones.sum().to_data::<i64>(), [4_294_967_301]);
}

#[test]
fn deep_graphs_need_no_deep_stack() {
    let chain = |x: &Tensor| (0..200_000).fold(x.clone(), |x, _| x + 1.0);
    let body = move || {
        let x = vector(&[1f32]).with_grad();
        drop(chain(&x));
        let y = chain(&x);
        y.backward();
        (y.item(), x.grad().unwrap().item())
    };
    assert_eq!(
        std::thread::Builder::new().stack_size(256 << 10).spawn(body).unwrap().join().unwrap(),
        (200_001.0, 1.0)
    );
}

#[test]
fn a_pending_read_does_not_see_a_later_write() {
    for reads_old_first in [true, false] {
        let p = Param::new(vector(&[1f32, 2.0, 3.0]));
        let y = p.tensor() * 10.0;
        p.set(p.tensor().slice_assign(0, 7.0));
        assert!(reads_old_first || p.tensor().to_vec() == [7.0, 2.0, 3.0]);
        assert_eq!((y.to_vec(), p.tensor().to_vec()), (vec![10.0, 20.0, 30.0], vec![7.0, 2.0, 3.0]));
    }
}

#[test]
fn an_update_that_reads_another_index_is_not_done_in_place() {
    let mut x = Tensor::arange(0, 1 << 21, 1).to(Device::best());
    realize(&[&x]);
    x += x.flip(0);
    assert!(x.to_data::<i64>().iter().all(|&sum| sum == 2_097_151));
}

#[test]
fn a_cast_is_never_fused_away() {
    assert_eq!(vector(&[1.003f32, 257.0]).to_dtype(DType::BF16).to_dtype(DType::F32).to_vec(), [1.0, 256.0]);
    assert_eq!(vector(&[70_000f32]).to_dtype(DType::F16).to_dtype(DType::F32).to_vec(), [f32::INFINITY]);
}

#[test]
fn threads_share_a_pending_value_from_one_that_has_ended() {
    let t = std::thread::spawn(|| vector(&[0f32, 1.0, 2.0, 3.0]) * 2.0).join().unwrap();
    let readers =
        [0, 1, 2, 3].map(|k| Some(t.clone()).map(|t| std::thread::spawn(move || (t + k).sum().item())).unwrap());
    assert_eq!(readers.map(|reader| reader.join().unwrap()), [12.0, 16.0, 20.0, 24.0]);
}

#[test]
fn a_replay_does_not_overwrite_earlier_results() {
    let sum = |i: u8| the_long_way(&(vector(&[f32::from(i), 1.0]) * 2.0).sum());
    let sums: Vec<Tensor> = (1..=10).map(sum).inspect(|sum| realize(&[sum])).collect();
    assert_eq!(sums.iter().map(|sum| sum.item() as i32).collect::<Vec<_>>(), [4, 6, 8, 10, 12, 14, 16, 18, 20, 22]);
}

#[test]
fn a_changing_learning_rate_is_not_frozen() {
    let p = Param::new(vector(&[1f32]));
    let mut optimizer = Adam::new(vec![p.clone()], 0.1);
    let path = [0.9, 0.850206, 0.817137, 0.792427, 0.772730, 0.756373, 0.742403, 0.730221, 0.719430, 0.709751];
    for (step, expected) in (1..).zip(path) {
        optimizer.set_lr(0.1 / f64::from(step));
        optimizer.zero_grad();
        the_long_way(&p.tensor()).square().backward();
        optimizer.step();
        assert_close(&p.tensor(), &[expected], 2e-6);
    }
}

#[test]
fn dropout_draws_a_new_mask_in_each_replay() {
    alone(&[], || {
        let (identity, layer) = (Tensor::eye(64).to(Device::best()), Dropout::new(0.5));
        let step = || {
            let x = Tensor::ones([64, 64]).to(Device::best()).with_grad();
            let y = layer.forward(&x.matmul(&identity)).matmul(&identity);
            y.sum().backward();
            realize(&[&y, &x.grad().unwrap()]);
            assert_eq!(x.grad().unwrap().to_vec(), y.to_vec());
            y.to_vec()
        };
        let [masks, again] = [(); 2].map(|()| {
            manual_seed(3);
            [(); 12].map(|()| step())
        });
        assert_eq!(masks, again);
        for pair in masks.windows(2) {
            assert!((1850..2250).contains(&pair[0].iter().zip(&pair[1]).filter(|(a, b)| a == b).count()));
        }
    });
}

#[test]
fn scans_and_sorts_heed_strides_and_offsets() {
    assert_eq!(tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3]).t().cumsum(1).to_vec(), [1.0, 5.0, 2.0, 7.0, 3.0, 9.0]);
    let rows = vector(&[9, 8, 7, 2, 3, 1, 5, 4, 6]).reshape((3, 3)).slice(1..);
    assert_eq!(rows.argsort(1).to_data::<i64>(), [2, 0, 1, 1, 0, 2]);
}

#[test]
fn a_transposed_convolution_has_both_gradients() {
    let counting = |from: i32, side: usize| {
        Tensor::arange(f64::from(from), f64::from(from) + (side * side) as f64, 1)
            .reshape((1, 1, side, side))
            .to(Device::best())
    };
    let (x, kernel) = (counting(1, 2).with_grad(), counting(1, 3).with_grad());
    let options = ConvTransposeOptions::new().stride(2).padding(1).output_padding(1);
    conv_transpose2d(&x, &kernel, None, options).backward_with(&counting(0, 4));
    assert_close(&x.grad().unwrap(), &[83.0, 178.0, 330.0, 528.0], 1e-6);
    assert_close(&kernel.grad().unwrap(), &[20.0, 36.0, 43.0, 38.0, 68.0, 78.0, 62.0, 108.0, 118.0], 1e-6);
}

#[test]
fn large_logits_keep_their_loss_and_gradient() {
    let (logits, targets) = ([120.0, -120.0, 120.0], vector(&[0f32, 1.0, 1.0]));
    let losses = |x: &Tensor| BceWithLogitsLoss::new().reduction(Reduction::None).forward(x, &targets);
    assert_eq!(losses(&vector(&logits)).to_vec(), [120.0, 120.0, 0.0]);
    assert_eq!(gradient(&logits, losses).to_vec(), [1.0, -1.0, 0.0]);
}
