//! The kernels that are not generated, at large and prime sizes, against plain Rust loops.

use crate::support::*;
use oxyfuse::prelude::*;

/// Small whole numbers with many ties. Their sums are exact in `f32`, in any order.
fn whole(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| f32::from(rng.i8(-8..=8))).collect()
}

#[test]
fn a_scan_is_a_running_sum() {
    for [rows, len] in [[1, 1_000_003], [5003, 37], [3, 4099], [67, 1024]] {
        let data = whole(rows * len, 1);
        let mut sums = data.clone();
        for row in sums.chunks_mut(len) {
            (1..len).for_each(|at| row[at] += row[at - 1]);
        }
        let x = tensor(&data, [rows, len]);
        assert!(x.cumsum(1).to_vec() == sums, "{rows} rows of {len}");
        assert!(x.to_dtype(DType::I8).t().cumsum(0).t().to_vec() == sums, "{rows} columns of {len} integers");
    }
}

#[test]
fn a_sort_is_stable_and_takes_nan_as_the_greatest() {
    for [rows, len] in [[1, 200_003], [1031, 37], [3, 4099], [5, 2048]] {
        let data: Vec<f32> = whole(rows * len, 2).into_iter().map(|x| if x == 8.0 { f32::NAN } else { x }).collect();
        let order = |sign: f32| {
            let sorted = |row: &[f32]| {
                let mut positions: Vec<i64> = (0..len as i64).collect();
                positions.sort_by_key(|&at| (sign * row[at as usize].min(100.0)) as i32);
                positions
            };
            data.chunks(len).flat_map(sorted).collect::<Vec<_>>()
        };
        let x = tensor(&data, [rows, len]);
        assert!(x.argsort(1).to_data::<i64>() == order(1.0), "{rows} rows of {len}");
        assert!(x.argsort_descending(1).to_data::<i64>() == order(-1.0), "{rows} rows of {len}, descending");
    }
}

#[test]
fn nonzero_and_masked_select_filter_in_order() {
    let (data, width) = (whole(1009 * 263, 3), 263);
    let kept = || data.iter().enumerate().filter(|(_, x)| **x > 5.0);
    let x = tensor(&data, [1009, width]);
    assert!(
        x.gt(5).nonzero().to_data::<u64>()
            == kept().flat_map(|(at, _)| [(at / width) as u64, (at % width) as u64]).collect::<Vec<_>>()
    );
    assert!(x.masked_select(&x.gt(5)).to_vec() == kept().map(|(_, &x)| x).collect::<Vec<_>>());
}

#[test]
fn a_scatter_adds_every_element_once() {
    let (data, bins) = (whole(1_000_003, 4), 101);
    let places: Vec<u32> = (0..data.len()).map(|at| (at * at % bins) as u32).collect();
    let mut sums = vec![0.0; bins];
    places.iter().zip(&data).for_each(|(&place, x)| sums[place as usize] += x);
    assert_eq!(vector(&vec![0f32; bins]).scatter_add(0, &vector(&places), &vector(&data)).to_vec(), sums);
}

#[test]
fn a_matmul_is_sums_of_products_in_floats_and_integers() {
    let [m, k, n] = [131, 257, 67];
    let (a, b) = (whole(m * k, 5), whole(k * n, 6));
    let product: Vec<f32> = (0..m * n).map(|at| (0..k).map(|i| a[at / n * k + i] * b[i * n + at % n]).sum()).collect();
    for dtype in [DType::F32, DType::I32] {
        assert!(tensor(&a, [m, k]).to_dtype(dtype).matmul(&tensor(&b, [k, n]).to_dtype(dtype)).to_vec() == product);
    }
}

const SIDES: [usize; 2] = [37, 29];
/// Of windows of 3 × 3, with a stride of two and a padding of one.
const WINDOWS: [usize; 2] = [19, 15];

/// Each tap of a window that lies in the image, with its place there.
fn taps(window: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..9).filter_map(move |tap| {
        let row = (window / WINDOWS[1] * 2 + tap / 3).checked_sub(1).filter(|&row| row < SIDES[0])?;
        let column = (window % WINDOWS[1] * 2 + tap % 3).checked_sub(1).filter(|&column| column < SIDES[1])?;
        Some((tap, row * SIDES[1] + column))
    })
}

#[test]
fn a_convolution_and_its_gradients_are_sums_over_windows() {
    let (batch, inputs, outputs, pixels, windows) = (3, 7, 5, SIDES[0] * SIDES[1], WINDOWS[0] * WINDOWS[1]);
    let (x, w, g) =
        (whole(batch * inputs * pixels, 7), whole(outputs * inputs * 9, 8), whole(batch * outputs * windows, 9));
    let [mut y, mut by_x, mut by_w] = [g.len(), x.len(), w.len()].map(|len| vec![0f64; len]);
    for at in 0..y.len() {
        let (sample, output) = (at / windows / outputs, at / windows % outputs);
        for (input, (tap, pixel)) in (0..inputs).flat_map(|input| taps(at % windows).map(move |tap| (input, tap))) {
            let (in_x, in_w) = ((sample * inputs + input) * pixels + pixel, (output * inputs + input) * 9 + tap);
            y[at] += f64::from(x[in_x] * w[in_w]);
            by_x[in_x] += f64::from(g[at] * w[in_w]);
            by_w[in_w] += f64::from(g[at] * x[in_x]);
        }
    }
    let (x, w) =
        (tensor(&x, [batch, inputs, SIDES[0], SIDES[1]]).with_grad(), tensor(&w, [outputs, inputs, 3, 3]).with_grad());
    let output = conv2d(&x, &w, None, ConvOptions::new().stride(2).padding(1));
    output.backward_with(&tensor(&g, output.shape()));
    // A library may go through a transform, and so miss a whole number by a little.
    assert_close(&output.round(), &y, 0.0);
    assert_close(&x.grad().unwrap().round(), &by_x, 0.0);
    assert_close(&w.grad().unwrap().round(), &by_w, 0.0);
}

#[test]
fn max_pooling_gives_the_gradient_to_the_first_greatest() {
    let (planes, pixels, windows) = (13, SIDES[0] * SIDES[1], WINDOWS[0] * WINDOWS[1]);
    let data = whole(planes * pixels, 10);
    let (mut greatest, mut wins) = (Vec::new(), vec![0.0; data.len()]);
    for at in 0..planes * windows {
        let places = taps(at % windows).map(|(_, pixel)| at / windows * pixels + pixel);
        let first = places.reduce(|best, place| if data[place] > data[best] { place } else { best }).unwrap();
        greatest.push(data[first]);
        wins[first] += 1.0;
    }
    let x = tensor(&data, [planes, SIDES[0], SIDES[1]]).with_grad();
    let pooled = max_pool2d(&x, 3, MaxPoolOptions::new().stride(2).padding(1));
    pooled.sum().backward();
    assert!(pooled.to_vec() == greatest && x.grad().unwrap().to_vec() == wins);
}

#[test]
fn a_selection_takes_the_position_that_a_sort_would() {
    for [rows, len] in [[1, 70_001], [37, 300], [3, 4099], [5, 2]] {
        let x = tensor(&whole(rows * len, 3), [rows, len]);
        let spread = noise(&[rows, len], 4).to_dtype(DType::F32).to(Device::best());
        for x in [x.masked_fill(&x.eq(8), f64::NAN), x.to_dtype(DType::I16), spread] {
            for k in [1, len / 2, len] {
                assert_eq!(
                    x.kthvalue(k, 1).1.to_data::<i64>(),
                    x.argsort(1).select(1, k - 1).to_data::<i64>(),
                    "{k} of {len}"
                );
            }
        }
    }
}

#[test]
fn scattered_extremes_keep_signs_infinities_and_nans() {
    let (count, places) = (20_003, 101);
    let mut terms = Vec::from_iter(whole(count, 5).iter().enumerate().map(|(at, x)| x + (at % places) as f32 - 50.0));
    (terms[3], terms[4], terms[5], terms[6]) = (f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    let index = vector(&Vec::from_iter((0..count).map(|at| (at % places) as i64)));
    for (reduction, sign) in [(ScatterReduction::Amax, 1.0), (ScatterReduction::Amin, -1.0)] {
        let extreme = |best: f64, &term: &f32| {
            if term.is_nan() || sign * f64::from(term) > sign * best { term.into() } else { best }
        };
        let expected =
            Vec::from_iter((0..places).map(|place| terms[place..].iter().step_by(places).fold(-3.0, extreme)));
        let base = Tensor::full([places], -3.0).to(Device::best());
        assert_close(&base.scatter_reduce(0, &index, &vector(&terms), reduction, true), &expected, 0.0);
    }
}
