//! Printing. The expected layouts are PyTorch's.

use crate::support::*;
use oxyfuse::prelude::*;

fn floats(data: &[f32]) -> Tensor {
    Tensor::from_vec(data.to_vec(), [data.len()])
}

#[test]
fn all_elements_share_one_notation_and_width() {
    let cases = [
        (Tensor::scalar(3.5), "tensor(3.5000)"),
        (Tensor::zeros([2]), "tensor([0., 0.])"),
        (floats(&[1.0, -20.0, 300.0]), "tensor([  1., -20., 300.])"),
        (floats(&[1.0, 2e4]), "tensor([1.0000e+00, 2.0000e+04])"),
        (floats(&[1e-5, 1.0, 0.0]), "tensor([1.0000e-05, 1.0000e+00, 0.0000e+00])"),
        (floats(&[0.5, -1.25, f32::NAN, f32::INFINITY]), "tensor([ 0.5000, -1.2500,     nan,     inf])"),
        (Tensor::from_data(vec![1i64, -200, 30, 4], [2, 2]), "tensor([[   1, -200],\n        [  30,    4]])"),
        (Tensor::from_data(vec![true, false], [2]), "tensor([ True, False])"),
    ];
    for (x, text) in cases {
        assert_eq!([x.to_string(), format!("{x:?}")], [text, text]);
    }
    assert_eq!(format!("{:.2}", floats(&[0.126, 10.0])), "tensor([ 0.13, 10.00])");
}

#[test]
fn blocks_are_set_apart_and_long_rows_wrap() {
    let blocks = "\
tensor([[[ 0.,  1.,  2.],
         [ 3.,  4.,  5.]],

        [[ 6.,  7.,  8.],
         [ 9., 10., 11.]]])";
    assert_eq!(Tensor::arange(0.0, 12.0, 1.0).reshape((2, 2, 3)).to_string(), blocks);
    let row = "\
tensor([0.0000, 0.2500, 0.5000, 0.7500, 1.0000, 1.2500, 1.5000, 1.7500, 2.0000,
        2.2500, 2.5000])";
    assert_eq!(Tensor::arange(0.0, 2.75, 0.25).to_string(), row);
}

#[test]
fn notes_tell_what_the_elements_do_not() {
    assert_eq!(Tensor::zeros([0]).to_string(), "tensor([])");
    assert_eq!(Tensor::full([0, 3], 1).to_string(), "tensor([], size=(0, 3), dtype=i64)");
    assert_eq!(Tensor::from_data(vec![u64::MAX], []).to_string(), "tensor(18446744073709551615, dtype=u64)");
    let wrapped = "\
tensor([0.0000, 0.2500, 0.5000, 0.7500, 1.0000, 1.2500, 1.5000, 1.7500],
       requires_grad=true)";
    assert_eq!(Tensor::arange(0.0, 2.0, 0.25).with_grad().to_string(), wrapped);
    let device = if Device::best() == Device::Cpu { String::new() } else { format!(", device='{}'", Device::best()) };
    assert_eq!(vector(&[bf16::ONE]).to_string(), format!("tensor([1.]{device}, dtype=bf16)"));
}

#[test]
fn a_large_tensor_shows_its_edges() {
    assert_eq!(Tensor::arange(0, 2000, 1).to_string(), "tensor([   0,    1,    2,  ..., 1997, 1998, 1999])");
    let edges = "\
tensor([[ 0.,  1.,  2.,  ...,  6.,  7.,  8.],
        [ 9., 10., 11.,  ..., 15., 16., 17.],
        [18., 19., 20.,  ..., 24., 25., 26.],
        ...,
        [36., 37., 38.,  ..., 42., 43., 44.],
        [45., 46., 47.,  ..., 51., 52., 53.],
        [54., 55., 56.,  ..., 60., 61., 62.]]";
    let text = Tensor::arange(0.0, 7063.0, 1.0).to(Device::best()).reshape((7, 1009)).fmod(100).to_string();
    assert!(text.starts_with(edges), "{text}");
}

#[test]
fn printing_fetches_only_what_it_shows() {
    let four_terabytes = tensor(&[7.0], [1, 1]).expand((1 << 20, 1 << 20));
    assert_eq!(four_terabytes.to_string().matches("7.").count(), 36);
}
