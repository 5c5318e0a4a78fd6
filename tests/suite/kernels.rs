//! Each kind of kernel at large, odd and prime sizes, against the CPU in `f64`.

use crate::support::*;
use oxyfuse::prelude::*;

/// Compares `f` and its gradients in `dtype` with those in `f64`, relative to each result's greatest magnitude.
#[track_caller]
fn check(dtype: DType, tolerance: f64, shapes: &[&[usize]], f: impl Fn(&[Tensor]) -> Tensor) {
    if dtype == DType::F64 && !has_f64() {
        return;
    }
    let inputs: Vec<Tensor> = shapes.iter().zip(1..).map(|(shape, seed)| noise(shape, seed).to_dtype(dtype)).collect();
    let run = |device: Device, run_dtype: DType| {
        let leaves: Vec<Tensor> = inputs.iter().map(|input| input.to_dtype(run_dtype).to(device).with_grad()).collect();
        let output = f(&leaves);
        output.backward_with(&noise(output.shape(), 0).to_dtype(dtype).to(device));
        let results: Vec<Tensor> = leaves.iter().map(|leaf| leaf.grad().unwrap()).chain([output]).collect();
        realize(&results.iter().collect::<Vec<_>>());
        results
    };
    for (at, (actual, expected)) in run(Device::best(), dtype).iter().zip(run(Device::Cpu, DType::F64)).enumerate() {
        let error = (actual.to(Device::Cpu) - &expected).abs().max().item() / expected.abs().max().item();
        assert!(error <= tolerance, "result {at} for {shapes:?} in {dtype} is off by {error}");
    }
}

fn positions(count: usize, size: usize, like: &Tensor) -> Tensor {
    Tensor::from_data((0..count).map(|at| (at * 7919 % size) as i64).collect(), [count]).to(like.device())
}

#[test]
fn maps() {
    for shapes in [[&[1_000_003][..], &[1_000_003]], [&[1009, 331], &[331]], [&[512, 3, 264], &[512, 1, 1]]] {
        check(DType::F32, 1e-5, &shapes, |x| (&x[0] * &x[1]).tanh() + x[0].gelu());
    }
    check(DType::F32, 1e-6, &[&[517, 1031], &[1031, 517]], |x| x[0].t() * &x[1]);
    check(DType::BF16, 2e-2, &[&[100_003]], |x| x[0].gelu_tanh());
}

#[test]
fn rows() {
    for shape in [[10_007, 3], [1031, 97], [600, 768], [67, 4099], [65, 8192], [67, 20_011], [70, 16_400], [1, 300_007]]
    {
        check(DType::F32, 2e-5, &[&shape], |x| (&x[0] * 5.0).softmax(-1));
    }
}

#[test]
fn columns() {
    for shape in [&[100_003, 3][..], &[4099, 263], &[37, 20_011], &[2048, 1024], &[31, 5003], &[67, 61, 59]] {
        check(DType::F32, 2e-5, &[shape], |x| x[0].square().sum_dim(0) + x[0].max_dim(0));
    }
    check(DType::F32, 2e-5, &[&[37, 13, 1021]], |x| x[0].exp().mean_dim((0, 2)) * x[0].min());
}

/// As the gradients of a model's biases are: at a first size, and then at sizes that vary.
#[test]
fn columns_of_many_tensors() {
    let factors = Tensor::arange(1, 769, 1).to_dtype(DType::F32);
    for rows in [8420, 3001, 8000] {
        let ones =
            |at: usize| Tensor::arange(0, rows, 1).remainder(at + 2).eq(0).to_dtype(DType::F32).to(Device::best());
        let all = Vec::from_iter((0..12).map(|at| ones(at).unsqueeze(1) * factors.to(Device::best())));
        realize(&Vec::from_iter(&all));
        let sums = Vec::from_iter(all.iter().map(|x| x.sum_dim(0)));
        realize(&Vec::from_iter(&sums));
        for (at, sum) in sums.iter().enumerate() {
            assert_same(sum, &(&factors * usize::div_ceil(rows, at + 2)), 0.0);
        }
    }
}

#[test]
fn rows_with_columns() {
    for [rows, width] in [[4099, 96], [1031, 769], [700, 384], [263, 4096], [67, 9001]] {
        let f = |x: &[Tensor]| layer_norm(&x[0], [width], Some(&x[1]), Some(&x[2]), 1e-5);
        check(DType::F32, 2e-5, &[&[rows, width], &[width], &[width]], f);
    }
}

#[test]
fn gathers_and_scatters() {
    check(DType::F32, 1e-5, &[&[101, 263]], |x| embedding(&positions(5003, 101, &x[0]), &x[0]));
    check(DType::F32, 1e-5, &[&[263, 101]], |x| x[0].index_select(1, &positions(1009, 101, &x[0])));
    check(DType::F32, 1e-5, &[&[67, 50_257]], |x| cross_entropy(&x[0], &positions(67, 50_257, &x[0])));
    check(DType::BF16, 1e-2, &[&[67, 16_384]], |x| cross_entropy(&x[0], &positions(67, 16_384, &x[0])));
}

#[test]
fn matmuls_in_every_layout() {
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-5), (DType::BF16, 1e-2), (DType::F16, 2e-3)] {
        for [m, k, n] in [[257, 131, 67], [1, 509, 263], [64, 256, 128], [33, 1, 17]] {
            check(dtype, tolerance, &[&[m, k], &[n, k], &[n]], |x| linear(&x[0], &x[1], Some(&x[2])));
        }
        check(dtype, tolerance, &[&[5, 67, 34], &[1, 29, 70]], |x| {
            x[0].t().slice((.., 1..)).matmul(&x[1].slice((.., .., 3..)).t())
        });
    }
}

#[test]
fn a_few_rows_or_many_times_a_large_matrix() {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 1e-2)] {
        for rows in [3, 531] {
            check(dtype, tolerance, &[&[rows, 263], &[523, 263], &[523]], |x| linear(&x[0], &x[1], Some(&x[2])));
        }
    }
}

#[test]
fn f32_matmul_keeps_all_its_bits_unless_tf32_is_allowed() {
    let (x, identity) =
        (noise(&[256, 256], 1).to_dtype(DType::F32).to(Device::best()), Tensor::eye(256).to(Device::best()));
    assert_same(&x.matmul(&identity), &x, 0.0);
    assert_same(&allow_tf32(|| x.matmul(&identity)), &x, 1e-3);
}

#[test]
fn attention_in_half_precision() {
    let attend = |x: &[Tensor], causal| {
        scaled_dot_product_attention(&x[0], &x[1], &x[2], AttentionOptions::new().causal(causal))
    };
    for (shape, causal) in
        [([2, 3, 256, 64], true), ([1, 2, 101, 32], true), ([2, 1, 128, 40], false), ([2, 2, 37, 12], true)]
    {
        check(DType::BF16, 2e-2, &[&shape, &shape, &shape], |x| attend(x, causal));
    }
    check(DType::F16, 3e-3, &[&[2, 2, 67, 64], &[2, 2, 128, 64], &[2, 2, 128, 64]], |x| attend(x, false));
    check(DType::BF16, 2e-2, &[&[2, 128, 3, 4, 64]], |x| {
        attend(&[0, 1, 2].map(|part| x[0].slice((.., .., part)).transpose(1, 2)), true).transpose(1, 2).flatten(2, 3)
    });
}

#[test]
fn scatters_that_collide_and_that_do_not() {
    check(DType::F32, 1e-5, &[&[7, 263], &[10_007, 263]], |x| x[0].index_add(0, &positions(10_007, 7, &x[0]), &x[1]));
    check(DType::BF16, 1e-2, &[&[67, 101], &[67, 1009]], |x| x[0].index_add(1, &positions(1009, 101, &x[0]), &x[1]));
    check(DType::F32, 0.0, &[&[100_003], &[50_021]], |x| x[0].scatter(0, &positions(50_021, 100_003, &x[0]), &x[1]));
}

#[test]
fn scans_and_sorts() {
    for shape in [[1, 100_003], [4099, 67], [13, 5003]] {
        check(DType::F32, 1e-4, &[&shape], |x| x[0].cumsum(1));
        check(DType::F32, 0.0, &[&shape], |x| x[0].sort(1).0);
    }
    check(DType::F32, 1e-4, &[&[1009, 13]], |x| (&x[0] * 0.01 + 1.0).cumprod(0));
    check(DType::F32, 1e-4, &[&[13, 1009]], |x| (&x[0] * 0.01 + 1.0).prod_dim(1));
    check(DType::BF16, 0.0, &[&[1031, 7]], |x| x[0].topk(37, 0).0);
}

#[test]
fn the_greatest_and_least_few_start_a_stable_sort() {
    let tied = (noise(&[3, 700], 1) * 20.0).round().to_dtype(DType::F32);
    let rising = Tensor::arange(0, 2100, 1).reshape([3, 700]).to_dtype(DType::F32);
    let special = tied.masked_fill(&tied.eq(3.0), f64::NAN).masked_fill(&tied.eq(-2.0), f64::NEG_INFINITY);
    for x in [tied.to_dtype(DType::I32), special, rising].map(|x| x.to(Device::best())) {
        let [falling, rising] = [x.argsort_descending(1), x.argsort(1)].map(|order| order.to_data::<i64>());
        for k in [0, 1, 9, 346, 700] {
            let first = |order: &[i64]| Vec::from_iter(order.chunks(700).flat_map(|row| &row[..k]).copied());
            assert_eq!(x.topk(k, 1).1.to_data::<i64>(), first(&falling));
            assert_eq!(x.t().topk_smallest(k, 0).1.t().to_data::<i64>(), first(&rising));
            assert_eq!(vmap(|row: &[Tensor]| vec![row[0].topk(k, 0).1], &[&x])[0].to_data::<i64>(), first(&falling));
        }
    }
}

#[test]
fn convolutions_and_both_their_gradients() {
    let plain = ConvOptions::new;
    let cases: [(&[usize], &[usize], ConvOptions); 6] = [
        (&[3, 17, 31, 29], &[13, 17, 3, 3], plain().padding(1)),
        (&[2, 3, 67, 61], &[16, 3, 7, 7], plain().stride(2).padding(3)),
        (&[1, 6, 41, 5], &[134, 3, 3, 4], plain().groups(2).stride((3, 1)).dilation(2).padding(4)),
        (&[5, 64, 13, 11], &[32, 64, 1, 1], plain().stride((2, 3))),
        (&[2, 14, 23, 19], &[14, 1, 3, 5], plain().groups(14).dilation((2, 1)).padding_same()),
        (&[2, 12, 17, 17], &[9, 4, 2, 2], plain().groups(3).padding_same()),
    ];
    for (input, weight, options) in cases {
        for (dtype, tolerance) in [(DType::F32, 5e-5), (DType::BF16, 2e-2)] {
            check(dtype, tolerance, &[input, weight, &weight[..1]], |x| {
                conv2d(&x[0], &x[1], Some(&x[2]), options.clone())
            });
        }
    }
    check(DType::F32, 5e-5, &[&[3, 7, 1009], &[5, 7, 11]], |x| {
        conv1d(&x[0], &x[1], None, plain().stride(3).dilation(2))
    });
    let transposed = ConvTransposeOptions::new().stride(2).padding(1).output_padding(1);
    check(DType::F32, 5e-5, &[&[3, 13, 17, 19], &[13, 7, 3, 3]], |x| {
        conv_transpose2d(&x[0], &x[1], None, transposed.clone())
    });
}

#[test]
fn pooling_and_resizing() {
    let images: &[&[usize]] = &[&[3, 13, 67, 61]];
    check(DType::F32, 1e-6, images, |x| max_pool2d(&x[0], 3, MaxPoolOptions::new().stride(2).padding(1)));
    check(DType::BF16, 1e-2, images, |x| max_pool2d(&x[0], (17, 19), MaxPoolOptions::new().stride(5).ceil_mode(true)));
    check(DType::F32, 1e-5, images, |x| {
        avg_pool2d(&x[0], (5, 3), AvgPoolOptions::new().stride(2).padding(1).count_include_pad(false))
    });
    check(DType::F32, 1e-5, images, |x| adaptive_avg_pool2d(&x[0], (7, 1)));
    check(DType::F32, 1e-5, images, |x| {
        interpolate(&x[0], InterpolateOptions::new().size((101, 37)).mode(InterpolateMode::Bicubic))
    });
}

#[test]
fn batch_and_group_norms_in_both_layouts() {
    let normed = |x: &Tensor, affine: &[Tensor]| {
        batch_norm(x, None, None, Some(&affine[0]), Some(&affine[1]), BatchNormOptions::new().training(true))
    };
    check(DType::F32, 5e-5, &[&[7, 13, 37, 31], &[13], &[13]], |x| normed(&x[0], &x[1..]));
    check(DType::BF16, 2e-2, &[&[7, 37, 31, 64], &[64], &[64]], |x| normed(&x[0].permute((0, 3, 1, 2)), &x[1..]));
    check(DType::F32, 5e-5, &[&[7, 15, 1009], &[15], &[15]], |x| group_norm(&x[0], 5, Some(&x[1]), Some(&x[2]), 1e-5));
}

#[test]
fn attention_in_single_precision() {
    let shapes: &[&[usize]] = &[&[2, 3, 67, 13], &[2, 3, 131, 13], &[2, 3, 131, 7], &[3, 67, 131]];
    check(DType::F32, 2e-5, shapes, |x| {
        scaled_dot_product_attention(&x[0], &x[1], &x[2], AttentionOptions::new().causal_offset(64).mask(&x[3]))
    });
    check(DType::F32, 2e-5, &[&[1, 2, 257, 17]], |x| {
        scaled_dot_product_attention(&x[0], &x[0].sin(), &x[0].cos(), AttentionOptions::new().causal(true))
    });
}

#[test]
fn products_with_a_size_of_one() {
    for [m, k, n] in [[1, 769, 2304], [1, 5003, 1031], [4099, 263, 1], [517, 1, 1031], [1, 100_003, 1]] {
        check(DType::F32, 2e-5, &[&[m, k], &[k, n]], |x| x[0].matmul(&x[1]));
    }
    check(DType::BF16, 2e-2, &[&[1, 768], &[3072, 768], &[3072]], |x| linear(&x[0], &x[1], Some(&x[2])));
    check(DType::F32, 2e-5, &[&[12, 1, 256], &[12, 256, 64]], |x| x[0].softmax(-1).matmul(&x[1]));
}

#[test]
fn a_half_classifier_with_an_odd_number_of_classes() {
    check(DType::BF16, 2e-2, &[&[264, 104], &[10_007, 104]], |x| {
        cross_entropy(&linear(&x[0], &x[1], None), &positions(264, 10_007, &x[0]))
    });
}

#[test]
fn bags_from_a_small_table() {
    for [entries, width, bags, each] in
        [[61, 96, 8200, 16], [97, 100, 4099, 7], [1500, 64, 8192, 32], [4000, 72, 16384, 16]]
    {
        check(DType::F32, 2e-5, &[&[entries, width]], |x| {
            let indices = positions(bags * each, entries, &x[0]).reshape((bags, each));
            embedding_bag(&indices, &x[0], EmbeddingBagOptions::new())
        });
    }
}

#[test]
fn half_batch_norm_far_from_zero_and_with_outliers() {
    let mut values: Vec<f64> = (noise(&[64, 4, 16, 16], 1) * 8.0 + 100.0).to_data();
    (values[0], values[32 * 1024 + 256 + 8 * 16 + 8]) = (-30_000.0, 30_000.0);
    let x = Tensor::from_data(values, [64, 4, 16, 16]).to_dtype(DType::BF16);
    let variance = |x: Tensor| {
        let norm = BatchNorm2d::new(4).to(x.device());
        realize(&[&norm.forward(&x)]);
        norm.state_dict()["running_var"].clone()
    };
    assert_same(&variance(x.to(Device::best())), &variance(x.to_dtype(DType::F32)), 1e-4);
}
