//! Constructors, reads and randomness.

use crate::support::*;
use oxyfuse::prelude::*;

#[test]
fn fills_and_ranges_have_pytorchs_values_and_dtypes() {
    let seen = |x: Tensor| (x.dtype(), x.shape().to_vec(), x.to(Device::best()).to_vec());
    assert_eq!(seen(Tensor::zeros([1, 2])), (DType::F32, vec![1, 2], vec![0.0; 2]));
    assert_eq!(seen(Tensor::ones([])), (DType::F32, vec![], vec![1.0]));
    assert_eq!(seen(Tensor::full(vec![2], 7)), (DType::I64, vec![2], vec![7.0; 2]));
    assert_eq!(seen(Tensor::scalar(0.5)), (DType::F32, vec![], vec![0.5]));
    assert_eq!(seen(Tensor::arange(5, -2, -3)), (DType::I64, vec![3], vec![5.0, 2.0, -1.0]));
    assert_eq!(seen(Tensor::arange(0, 1, 0.25)), (DType::F32, vec![4], vec![0.0, 0.25, 0.5, 0.75]));
    assert_eq!(seen(Tensor::arange(3, 3, 1)), (DType::I64, vec![0], vec![]));
    assert_eq!(seen(Tensor::linspace(-1, 0.1, 2)), (DType::F32, vec![2], vec![-1.0, 0.1]));
    assert_eq!(seen(Tensor::linspace(4, 9, 1)), (DType::F32, vec![1], vec![4.0]));
    assert_eq!(seen(Tensor::eye(2)), (DType::F32, vec![2, 2], vec![1.0, 0.0, 0.0, 1.0]));
    assert_eq!(seen(Tensor::one_hot(&[2, 0], 3)), (DType::F32, vec![2, 3], vec![0.0, 0.0, 1.0, 1.0, 0.0, 0.0]));
    assert_eq!(seen(Tensor::ones_like(&vector(&[0u8, 9]))), (DType::U8, vec![2], vec![1.0; 2]));
}

#[test]
fn every_dtype_goes_through_a_kernel_and_back() {
    fn check<T: oxyfuse::Element + PartialEq + std::fmt::Debug>(data: [T; 2]) {
        assert_eq!(vector(&data).flip(0).to_data::<T>(), [data[1], data[0]]);
    }
    macro_rules! extremes {
        ($($element:ty),+) => {$(check([<$element>::MIN, <$element>::MAX]);)+};
    }
    extremes!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32);
    if has_f64() {
        extremes!(f64);
    }
    check([true, false]);
}

#[test]
fn slices_follow_python() {
    let x = Tensor::arange(0, 12, 1).reshape((3, 4)).to(Device::best());
    assert_eq!(x.slice((-1, 1..=2)).to_vec(), [9.0, 10.0]);
    assert_eq!(x.slice((1..99, -1..)).shape(), [2, 1]);
    assert_eq!(x.slice(..=-1).shape(), [3, 4]);
    assert_eq!(x.slice_assign((.., 0), -1).slice((.., ..2)).to_vec(), [-1.0, 1.0, -1.0, 5.0, -1.0, 9.0]);
    assert_eq!(x.slice((0, 0)).item(), 0.0);
}

#[test]
fn random_tensors_have_their_distributions() {
    let like = Tensor::zeros([200_000]).to(Device::best());
    let moments = |x: Tensor| Tensor::stack(&[x.mean(), x.square().mean(), x.min(), x.max()], 0);
    for uniform in [Tensor::rand([200_000]), Tensor::rand_like(&like)] {
        assert_close(&moments(uniform), &[0.5, 1.0 / 3.0, 0.0, 1.0], 0.005);
    }
    for normal in [Tensor::randn([200_000]), Tensor::randn_like(&like)] {
        assert_close(&moments(normal).slice(..2), &[0.0, 1.0], 0.02);
    }
    assert_close(&moments(Tensor::uniform([200_000], -1, 3)), &[1.0, 7.0 / 3.0, -1.0, 3.0], 0.02);
    assert_close(&Tensor::kaiming_uniform([200_000], 24).max(), &[0.5], 0.001);
    assert_close(&Tensor::xavier_uniform([200_000], 4, 2).min(), &[-1.0], 0.001);
    assert!(Tensor::rand_like(&like.to_dtype(DType::BF16)).max().item() < 1.0);
}

#[test]
fn a_seed_fixes_the_draws_on_every_device_whenever_they_are_read() {
    alone(&[], || {
        let draw = |device: Device, reads_first: bool| {
            manual_seed(7);
            let [first, second] = [(); 2].map(|()| Tensor::rand_like(&Tensor::zeros([3, 333]).to(device)));
            if reads_first {
                assert_ne!(first.to_vec(), second.to_vec());
            }
            (second.t().to_vec(), first.to_vec())
        };
        assert_eq!(draw(Device::best(), false), draw(Device::Cpu, true));
    });
}

#[test]
fn devices_parse_and_print() {
    for (name, device) in
        [("cpu", Device::Cpu), ("cuda", Device::Cuda(0)), ("cuda:1", Device::Cuda(1)), ("wgpu:2", Device::Wgpu(2))]
    {
        assert_eq!((name.parse::<Device>().unwrap(), device.to_string()), (device, name.to_owned()));
    }
    assert!("gpu".parse::<Device>().unwrap_err().to_string().contains("\"gpu\""));
    assert!(Device::Cuda(99).check().unwrap_err().to_string().starts_with("cuda:99 is unavailable: "));
}
