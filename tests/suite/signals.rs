//! Fourier transforms and spectrograms.

use crate::support::*;
use oxyfuse::prelude::*;
use std::f64::consts::TAU;

#[test]
fn the_transforms_windows_and_filters_are_pytorchs() {
    let (given, new) = (op_reference(), FftOptions::new);
    let (x, z) = (&given["x"], &given["z"]);
    let frames =
        StftOptions::new().hop_length(3).window(&Tensor::hann_window(6, true).to(Device::best())).normalized(true);
    let spectrum = x.select(0, 0).stft(8, frames.clone());
    let both = |window: fn(usize, bool) -> Tensor| Tensor::cat(&[window(7, false), window(7, true)], 0);
    let results = [
        ("ifft", z.ifft(new().n(7).dim(1))),
        ("irfft", z.irfft(new())),
        ("irfft_odd", z.irfft(new().n(7).dim(-2).norm(FftNorm::Forward))),
        ("fft2", z.fft2(new().n((3, 4)).dim((0, 2)).norm(FftNorm::Ortho))),
        ("ifft2", z.ifft2(new())),
        ("rfft2", x.rfft2(new())),
        ("irfft2", z.irfft2(new().n((4, 9)))),
        ("stft_plain", x.slice((0, 0)).stft(9, StftOptions::new().center(false))),
        ("istft", Tensor::complex(&-spectrum.select(-1, 1), &spectrum.select(-1, 0)).istft(8, frames.length(20))),
        ("stft", spectrum),
        ("hann", both(Tensor::hann_window)),
        ("hamming", both(Tensor::hamming_window)),
        ("blackman", both(Tensor::blackman_window)),
        ("bartlett", both(Tensor::bartlett_window)),
        ("htk", Tensor::mel_filters(33, [100.0, 7000.0], 6, 16000, MelScale::Htk)),
    ];
    for (name, result) in results {
        println!("{name}");
        assert_same(&result, &given[name], 2e-5);
    }
    assert_same(
        &(Tensor::mel_filters(33, [100.0, 7000.0], 6, 16000, MelScale::Slaney) * 1e3),
        &(&given["slaney"] * 1e3),
        1e-5,
    );
    assert!(panic_of(|| x.fft(new())).contains("its last dimension must be 2"));
}

/// Where there is no library, these are one matmul, three factors, a prime factor, and a convolution.
#[test]
fn a_transform_of_any_length_is_the_sum_that_defines_it() {
    for n in [61, 8192, 2 * 67, 521] {
        let data: Vec<f64> = noise(&[2, n, 2], 1).to_data();
        let z = Tensor::from_slice(&data, [2, n, 2]).to_dtype(DType::F32).to(Device::best());
        let (spectrum, ortho) = (z.fft(FftOptions::new().norm(FftNorm::Ortho)), FftOptions::new().norm(FftNorm::Ortho));
        let frequencies = [0, 1, n / 3, n - 1];
        let sums = frequencies.map(|k| {
            data[2 * n..].chunks(2).enumerate().fold([0.0; 2], |[real, imaginary], (j, z)| {
                let (sin, cos) = (-TAU * (j * k % n) as f64 / n as f64).sin_cos();
                [real + z[0] * cos - z[1] * sin, imaginary + z[0] * sin + z[1] * cos]
            })
        });
        let found = spectrum.slice((1, &vector(&frequencies.map(|k| k as i64))));
        assert_close(&found, &sums.concat().iter().map(|sum| sum / (n as f64).sqrt()).collect::<Vec<_>>(), 1e-5);
        assert_same(&spectrum.ifft(ortho), &z, 1e-5);
    }
}

#[test]
fn a_repeated_spectrogram_gives_its_signal_back() {
    let options =
        StftOptions::new().window(&Tensor::hann_window(400, true).to(Device::best())).hop_length(160).length(2000);
    for seed in 0..5 {
        let x = noise(&[2, 2000], seed).to_dtype(DType::F32).to(Device::best());
        assert_same(&x.stft(400, options.clone()).istft(400, options.clone()), &x, 2e-5);
    }
}

#[test]
fn the_derivatives_are_the_slopes() {
    let new = FftOptions::new;
    check_gradients(&[noise(&[3, 3, 2], 1)], |z| z[0].ifft2(new()).fft(new().n(4)).irfft(new().n(5)));
    check_gradients(&[noise(&[9], 2)], |x| {
        grad(&x[0].stft(4, StftOptions::new()).square().istft(4, StftOptions::new()).sin(), &[&x[0]]).remove(0)
    });
}
