//! The CPU's kernels, for their values, their bits and their temporaries.

use super::{
    fused::Program,
    simd::{FORCED_WIDTH, Width},
};
use crate::{ir::plan::Work, prelude::*, tensor::random::with_seed};

fn noise(shape: &[usize], dtype: DType) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(shape.iter().product::<usize>() as u64);
    let values = (0..shape.iter().product()).map(|_| 4.0 * rng.f32() - 2.0);
    Tensor::from_vec(values.collect(), shape).to_dtype(dtype).with_grad()
}

fn rounded(weight: &Tensor, bits: u8) -> Tensor {
    Quantization::bits(bits).apply("weight", weight).unwrap().tensor()
}

type Case = (&'static str, &'static [&'static [usize]], fn(&[Tensor]) -> Tensor);

/// Each is large enough to be shared among threads.
const CASES: [Case; 24] = [
    ("a few rows times codes", &[&[3, 515], &[301, 515]], |x| linear(&x[0], &rounded(&x[1], 5), None)),
    ("unpacked panels", &[&[37, 515], &[301, 515]], |x| linear(&x[0], &rounded(&x[1], 4), None)),
    ("maps", &[&[30_011]], |x| x[0].tanh() * x[0].erf() + x[0].exp().log() * x[0].sigmoid()),
    ("angles and powers", &[&[30_011]], |x| {
        x[0].sin().asin() * x[0].tan().atan2(x[0].cosh()) + x[0].abs().pow(x[0].expm1()) * x[0].exp2().log10().fmod(0.3)
    }),
    ("tables", &[&[64, 301]], |x| Tensor::stack(&[x[0].roll(5, 1), x[0].tanh()], 2)),
    ("many tiny matrices", &[&[700, 3, 4], &[700, 4, 5]], |x| x[0].matmul(&x[1])),
    ("rows and columns", &[&[531, 97], &[97]], |x| layer_norm(&x[0], [97], Some(&x[1]), None, 1e-5).softmax(-1)),
    ("long rows", &[&[3, 40_009]], |x| x[0].log_softmax(-1) * x[0].sum()),
    ("pooling", &[&[3, 19, 17, 24]], |x| max_pool2d(&x[0].permute((0, 3, 1, 2)), 3, MaxPoolOptions::new().stride(2))),
    ("bags", &[&[13, 333]], |x| {
        let indices = Tensor::from_data((0..900i64).map(|at| at * at % 13).collect(), [100, 9]);
        embedding_bag(&indices, &x[0], EmbeddingBagOptions::new())
    }),
    ("one row", &[&[1, 515], &[301, 515]], |x| linear(&x[0], &x[1], None)),
    ("a few rows", &[&[3, 515], &[301, 515], &[301]], |x| linear(&x[0], &x[1], Some(&x[2]))),
    ("a large matrix", &[&[37, 515], &[301, 515], &[301]], |x| linear(&x[0], &x[1], Some(&x[2]))),
    ("small matrices", &[&[5, 19, 263], &[5, 263, 37]], |x| x[0].matmul(&x[1])),
    ("attention", &[&[1, 2, 131, 20]], |x| {
        scaled_dot_product_attention(&x[0], &x[0].flip(2), &x[0].tanh(), AttentionOptions::new().causal(true))
    }),
    ("attention in a window, with dropout", &[&[1, 2, 290, 8], &[1, 1, 290, 8], &[1, 1, 290, 5]], |x| {
        let options = AttentionOptions::new().enable_gqa(true).sliding_window(70).soft_cap(3.0).dropout(0.2);
        with_seed(1, || scaled_dot_product_attention(&x[0], &x[1], &x[2], options))
    }),
    ("attention of short heads", &[&[2, 5, 13, 24], &[2, 1, 300, 24]], |x| {
        scaled_dot_product_attention(&x[0], &x[1], &x[1], AttentionOptions::new().enable_gqa(true).causal_offset(250))
    }),
    ("attention of a few queries", &[&[2, 4, 2, 40], &[2, 2, 530, 40]], |x| {
        scaled_dot_product_attention(&x[0], &x[1], &x[1], AttentionOptions::new().enable_gqa(true))
    }),
    ("convolution", &[&[2, 5, 31, 29], &[19, 5, 3, 3]], |x| conv2d(&x[0], &x[1], None, ConvOptions::new().padding(1))),
    ("convolution by transformed tiles", &[&[2, 72, 15, 18], &[40, 72, 3, 3]], |x| {
        conv2d(&x[0], &x[1], None, ConvOptions::new().padding(1))
    }),
    ("blocks of a matrix", &[&[203, 270], &[1030, 270]], |x| linear(&x[0], &x[1], None)),
    ("groups of rows", &[&[150, 70], &[3, 70, 90]], |x| {
        grouped_matmul(&x[0], &x[1], &Tensor::from_data(vec![101i64, 101, 140], [3]))
    }),
    ("depthwise convolution", &[&[2, 125, 23, 29], &[125, 1, 3, 5]], |x| {
        conv2d(&x[0], &x[1], None, ConvOptions::new().padding(2).groups(125))
    }),
    ("grouped convolution", &[&[1, 12, 61, 47], &[10, 6, 3, 2]], |x| {
        conv2d(&x[0], &x[1], None, ConvOptions::new().stride(2).dilation(2).groups(2))
    }),
];

/// The bits of a case's result and of its gradients.
fn bits((_, shapes, function): Case, dtype: DType, threads: usize, width: Width) -> Vec<u32> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
    pool.start_handler(move |_| FORCED_WIDTH.set(Some(width))).build().unwrap().install(|| {
        let inputs: Vec<Tensor> = shapes.iter().map(|shape| noise(shape, dtype)).collect();
        let output = function(&inputs);
        output.backward_with(&noise(output.shape(), dtype).detach());
        let results: Vec<Tensor> = inputs.iter().filter_map(Tensor::grad).chain([output]).collect();
        realize(&results.iter().collect::<Vec<_>>());
        results.iter().flat_map(Tensor::to_vec).map(f32::to_bits).collect()
    })
}

#[test]
fn each_width_of_vector_gives_the_portable_ones_bits() {
    for (case, dtype) in CASES.into_iter().flat_map(|case| [(case, DType::F32), (case, DType::BF16)]) {
        let portable = bits(case, dtype, 1, Width::Portable);
        for width in Width::available().into_iter().skip(1) {
            assert!(bits(case, dtype, 1, width) == portable, "{} in {dtype} with {width:?}", case.0);
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    for (case, dtype) in CASES.into_iter().flat_map(|case| [DType::F32, DType::F16, DType::F64].map(|d| (case, d))) {
        let results = [7, 3, 2, 1].map(|threads| bits(case, dtype, threads, Width::current()));
        assert!(results.iter().all(|result| *result == results[0]), "{} in {dtype}", case.0);
    }
}

#[test]
fn transformed_tiles_give_the_plain_sums_and_their_infinities() {
    let cases = [([1, 32, 9, 7], 32, [1, 1]), ([3, 136, 6, 5], 72, [0, 2]), ([1, 72, 37, 30], 32, [3, 0])];
    for ((shape, filters, padding), channels_last) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let weight = match channels_last {
            true => noise(&[filters, 3, 3, shape[1]], DType::F32).permute((0, 3, 1, 2)),
            false => noise(&[filters, shape[1], 3, 3], DType::F32),
        };
        let (x, weight) = (noise(&shape, DType::F32).detach(), weight.detach());
        for x in [x.clone(), x.slice_assign((0, 5, 3, 2), f64::INFINITY)] {
            let [own, exact] = [DType::F32, DType::F64].map(|dtype| {
                let x = x.to_dtype(dtype).with_grad();
                let y = conv2d(&x, &weight.to_dtype(dtype), None, ConvOptions::new().padding(padding));
                y.backward_with(&noise(y.shape(), dtype).detach());
                [y.to_data::<f64>(), x.grad().unwrap().to_data::<f64>()].concat()
            });
            for (own, exact) in own.into_iter().zip(exact) {
                assert!(own == exact || (own - exact).abs() < 2e-4, "{shape:?}: {own} is not {exact}");
            }
            let [own, exact] = [DType::F32, DType::F64].map(|dtype| {
                let weight = weight.to_dtype(dtype).with_grad();
                let y = conv2d(&x.to_dtype(dtype), &weight, None, ConvOptions::new().padding(padding));
                y.backward_with(&noise(y.shape(), dtype).detach());
                weight.grad().unwrap().to_data::<f64>()
            });
            let greatest =
                exact.iter().filter(|exact| exact.is_finite()).fold(0.0, |most, exact| exact.abs().max(most));
            for (own, exact) in own.into_iter().zip(exact) {
                assert!(own == exact || (own - exact).abs() < 2e-6 * greatest, "{shape:?}: {own} is not {exact}");
            }
        }
    }
}

/// The bytes of the temporaries behind a result and its gradients, over those of the operands and the result.
fn temporaries(shapes: &[&[usize]], dtype: DType, function: impl Fn(&[Tensor]) -> Tensor) -> f64 {
    let computed = |shape: &[usize]| {
        let zeros = Tensor::zeros(shape).to_dtype(dtype);
        realize(&[&zeros]);
        zeros
    };
    let inputs: Vec<Tensor> = shapes.iter().map(|shape| computed(shape).with_grad()).collect();
    let output = function(&inputs);
    output.backward_with(&computed(output.shape()));
    let results: Vec<Tensor> = inputs.iter().filter_map(Tensor::grad).chain([output]).collect();
    let plan = explain(&results.iter().collect::<Vec<_>>()).plans.swap_remove(0).1;
    plan.arena_bytes as f64 / results.iter().map(|result| result.numel() * dtype.size()).sum::<usize>() as f64
}

#[test]
fn windows_scores_and_widened_halves_are_never_stored_whole() {
    let convolve = |x: &[Tensor]| conv2d(&x[0], &x[1], None, ConvOptions::new().padding(3));
    assert!(temporaries(&[&[8, 16, 64, 64], &[16, 16, 7, 7]], DType::F32, convolve) < 1.1);
    let attend = |x: &[Tensor]| scaled_dot_product_attention(&x[0], &x[0], &x[0], AttentionOptions::new());
    assert!(temporaries(&[&[1, 2, 4096, 16]], DType::F32, attend) < 2.0);
    assert_eq!(temporaries(&[&[512, 1024], &[1024, 1024]], DType::BF16, |x| x[0].matmul(&x[1])), 0.0);
}

/// In `f64` the routines are decomposed, so that is another way to the same numbers.
fn agrees_with_f64(shapes: &[Vec<usize>], function: impl Fn(&[Tensor]) -> Tensor) -> bool {
    let [single, double] = [DType::F32, DType::F64].map(|dtype| {
        let inputs: Vec<Tensor> = shapes.iter().map(|shape| noise(shape, dtype)).collect();
        let output = function(&inputs);
        output.backward_with(&noise(output.shape(), dtype).detach());
        inputs.iter().filter_map(Tensor::grad).chain([output]).collect::<Vec<_>>()
    });
    let is_close = |(a, b): (&Tensor, &Tensor)| (a - b).abs().max().item() <= 2e-5 * b.abs().max().item().max(1.0);
    single.iter().zip(&double).all(is_close)
}

#[test]
fn routines_of_random_sizes_agree_with_f64() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut up_to = |most: usize| rng.usize(1..=most);
        let [kernel, stride, dilation, padding] = [4, 3, 2, 4].map(|most| [up_to(most), up_to(most)]);
        let [height, width] = [0, 1].map(|axis| (kernel[axis] - 1) * dilation[axis] + up_to(20));
        let (groups, channels, filters) = (up_to(3), up_to(12), up_to(80));
        let options = ConvOptions::new().stride(stride).dilation(dilation).padding(padding.map(|pad| pad - 1));
        let shapes =
            [vec![up_to(3), groups * channels, height, width], vec![groups * filters, channels, kernel[0], kernel[1]]];
        let convolve = |x: &[Tensor]| conv2d(&x[0], &x[1], None, options.clone().groups(groups));
        assert!(agrees_with_f64(&shapes, convolve), "the convolution of seed {seed}");

        let shapes = [vec![up_to(3), 1 + 2 * filters, height, width], vec![1 + 2 * filters, 1, kernel[0], kernel[1]]];
        let convolve = |x: &[Tensor]| conv2d(&x[0], &x[1], None, options.clone().groups(1 + 2 * filters));
        assert!(agrees_with_f64(&shapes, convolve), "the depthwise convolution of seed {seed}");

        let (causal, heads, queries, features) = (up_to(2) == 1, up_to(3), up_to(110), up_to(70));
        let keys = if causal { queries } else { up_to(300) };
        let shapes = [queries, keys, keys].map(|time| vec![1, heads, time, features]);
        let options = AttentionOptions::new().causal(causal);
        let attend = |x: &[Tensor]| scaled_dot_product_attention(&x[0], &x[1].sin(), &x[2], options.clone());
        assert!(agrees_with_f64(&shapes, attend), "the attention of seed {seed}");

        let (rows, inputs, outputs) = (up_to(if seed % 4 == 0 { 300 } else { 50 }), up_to(600), up_to(600));
        let shapes = [vec![rows, inputs], vec![outputs, inputs], vec![outputs]];
        assert!(agrees_with_f64(&shapes, |x| linear(&x[0], &x[1], Some(&x[2]))), "the matmul of seed {seed}");

        let [batch, rows, terms, columns] = [300, 20, 20, 20].map(&mut up_to);
        let shapes = [vec![batch, terms, rows], vec![batch, columns, terms]];
        let multiply = |x: &[Tensor]| x[0].t().matmul(&x[1].t());
        let by_maps = |x: &[Tensor]| (x[0].unsqueeze(3) * x[1].t().unsqueeze(2)).sum_dim(1);
        let product = |x: &[Tensor]| if x[0].dtype() == DType::F64 { by_maps(x) } else { multiply(x) };
        assert!(agrees_with_f64(&shapes, product), "the small matmuls of seed {seed}");
    }
}

#[test]
fn attention_of_random_sizes_and_options_agrees_with_f64() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut up_to = |most: usize| rng.usize(1..=most);
        let (batch, key_heads, group, features, value_features) = (up_to(2), up_to(2), up_to(3), up_to(36), up_to(70));
        let queries = up_to([4, 24, 130][seed as usize % 3]);
        let keys = 4 * (queries.div_ceil(4) + up_to(150));
        let (heads, key) = (key_heads * group, Tensor::arange(0, keys, 1));
        let mut options = AttentionOptions::new().enable_gqa(true).causal_offset(up_to(keys));
        for _ in 0..up_to(3) {
            options = match up_to(7) {
                1 => options.sliding_window(up_to(200)),
                2 => options.soft_cap(2.0),
                3 => options.dropout(0.3),
                // Some heads see nothing, and others have hidden tiles between those that they see.
                4 => options.mask(&(&key / Tensor::arange(1, heads + 1, 1).reshape((-1, 1, 1)) / 70).floor().eq(1.0)),
                5 => options.mask(&key.lt(20).logical_or(key.gt(up_to(keys)))),
                // Its index is linear only within runs.
                6 => options.mask(&noise(&[queries, keys / 4], DType::F32).gt(0.0).repeat_interleave(4, 1)),
                _ => options.score_mod(|score, at| score * score.sigmoid() + (&at.key - &at.query) / (&at.head + 50.0)),
            };
        }
        let shapes = [[heads, queries, features], [key_heads, keys, features], [key_heads, keys, value_features]];
        let shapes = shapes.map(|[heads, time, features]| vec![batch, heads, time, features]);
        // The values' features are not adjacent in half of the cases.
        let strided = |x: &Tensor| if seed % 2 == 0 { x.clone() } else { x.reshape((batch, key_heads, -1, keys)).t() };
        let attend = |x: &[Tensor]| {
            with_seed(seed, || scaled_dot_product_attention(&x[0], &x[1].sin(), &strided(&x[2]), options.clone()))
        };
        assert!(agrees_with_f64(&shapes, attend), "seed {seed}");
    }
}

#[test]
fn a_bad_index_in_attentions_scores_is_reported() {
    let (x, table) = (noise(&[1, 1, 70, 8], DType::F32).detach(), noise(&[100], DType::F32).detach());
    let attend = |offset: i64| {
        let (table, offset) = (table.clone(), Tensor::from_data(vec![offset], []));
        let options = AttentionOptions::new().score_mod(move |score, at| {
            let distances = (&at.key - &at.query).abs() + &offset;
            score + table.index_select(0, &distances.reshape(-1)).reshape((70, 70))
        });
        scaled_dot_product_attention(&x, &x, &x, options).try_to_data::<f32>()
    };
    assert!(matches!(attend(31), Err(Error::IndexOutOfRange { index: 100, .. })));
    assert!(attend(30).is_ok());
}

#[test]
fn a_scatter_whose_columns_collide_adds_in_row_major_order() {
    let (source, places) = (noise(&[512, 64], DType::F32).detach(), (0..512 * 64).map(|at| at * at % 10));
    let mut expected = [0.0; 10];
    places.clone().zip(source.t().to_vec()).for_each(|(place, term)| expected[place as usize] += term);
    let indices = Tensor::from_data(places.collect::<Vec<i64>>(), [512 * 64]);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    assert_eq!(pool.install(|| Tensor::zeros([10]).index_add(0, &indices, &source.t().reshape(-1)).to_vec()), expected);
}

#[test]
fn threads_that_share_a_scatters_targets_store_each_row_once_and_in_order() {
    let (rows, targets, columns) = (3000, 200, 40);
    let mut terms = noise(&[rows, columns], DType::F32).to_vec();
    terms[7 * columns + 3] = f32::NAN;
    let places = Vec::from_iter((0..rows).map(|row| (row * row / 7 % targets) as i64));
    let [mut sums, mut greatest] = [(); 2].map(|()| vec![0f32; targets * columns]);
    for (at, &term) in terms.iter().enumerate() {
        let to = places[at / columns] as usize * columns + at % columns;
        sums[to] += term;
        greatest[to] = if term > greatest[to] || term.is_nan() { term } else { greatest[to] };
    }
    let (source, places) = (Tensor::from_vec(terms, [rows, columns]), Tensor::from_data(places, [rows, 1]));
    let (zeros, places) = (Tensor::zeros([targets, columns]), places.expand([rows, columns]));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    for (reduction, expected) in [(ScatterReduction::Sum, sums), (ScatterReduction::Amax, greatest)] {
        let actual = pool.install(|| zeros.scatter_reduce(0, &places, &source, reduction, true).to_vec());
        assert!(actual.iter().zip(&expected).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())), "{reduction:?}");
    }
}

#[test]
fn a_loop_does_two_ops_or_sums_products_and_keeps_their_bits() {
    let [a, b, c] = [0.0, 0.3, 0.7].map(|shift| (noise(&[37, 515], DType::F32).detach() + shift).sin());
    realize(&[&a, &b, &c]);
    let loops = |result: &Tensor| {
        let plan = explain(&[result]).plans.swap_remove(0).1;
        let Work::Kernel(kernel, items) = &plan.steps[0].work else { panic!("{plan}") };
        Program::new(kernel, items).maps()
    };
    let stored = |x: Tensor| {
        realize(&[&x]);
        x
    };
    for first in [|a, b| a + b, |a, b| a - b, |a, b| a * b] as [fn(Tensor, Tensor) -> Tensor; 3] {
        for second in [|x, c| x + c, |x, c| x - c, |x, c| c - x, |x, c| c * x] as [fn(Tensor, Tensor) -> Tensor; 4] {
            let both = second(first(a.clone(), b.clone()), c.clone());
            assert_eq!(loops(&both), 1);
            assert_eq!(both.to_vec(), second(stored(first(a.clone(), b.clone())), c.clone()).to_vec());
        }
    }
    for dim in [0, 1] {
        let sums = (&a * &b).sum_dim(dim);
        assert_eq!(loops(&sums), 0);
        assert_eq!(sums.to_vec(), stored(&a * &b).sum_dim(dim).to_vec());
    }
}

#[test]
fn the_greatest_few_are_found_with_no_room_for_the_order_of_all() {
    let (values, _) = noise(&[4, 5000], DType::F32).detach().topk(3, 1);
    let plan = explain(&[&values]).plans.swap_remove(0).1;
    let Work::Call(sort) = &plan.steps[0].work else { panic!("{plan}") };
    assert_eq!(sort.outputs[0].shape[..], [4, 3]);
}
