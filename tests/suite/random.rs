//! The discrete random ops. Each test has its own process, and so its own seed.

use crate::support::*;
use oxyfuse::prelude::*;

fn seeded(body: impl FnOnce()) {
    alone(&[], || {
        manual_seed(5);
        body();
    });
}

/// Each class's share of the draws is within five standard errors of its probability, and zero if that is.
#[track_caller]
fn assert_shares(draws: &Tensor, probabilities: &[f64]) {
    let draws = draws.to_data::<i64>();
    assert!(draws.iter().all(|draw| (0..probabilities.len() as i64).contains(draw)));
    for (class, p) in (0..).zip(probabilities) {
        let share = draws.iter().filter(|&&draw| draw == class).count() as f64 / draws.len() as f64;
        assert!((share - p).abs() <= 5.0 * (p * (1.0 - p) / draws.len() as f64).sqrt(), "{class} has {share}, not {p}");
    }
}

#[test]
fn randint_is_uniform_over_its_range() {
    seeded(|| {
        let draws = Tensor::randint(-2, 3, [100, 500]);
        assert_eq!((draws.dtype(), draws.shape()), (DType::I64, &[100, 500][..]));
        assert_shares(&(draws + 2), &[0.2; 5]);
        assert_shares(&Tensor::randint(i64::MIN, i64::MAX, [10_000]).lt(0), &[0.5; 2]);
        assert!(panic_of(|| Tensor::randint(3, 3, [1])).starts_with("randint: there is no integer from 3"));
    });
}

#[test]
fn randperm_has_each_number_once_in_any_place() {
    seeded(|| {
        let order = Tensor::randperm(10_007);
        assert_eq!(order.sort(0).0.to_data::<i64>(), (0..10_007).collect::<Vec<_>>());
        assert_ne!(order.to_vec(), Tensor::randperm(10_007).to_vec());
        let firsts: Vec<f32> = (0..1000).map(|_| Tensor::randperm(4).to_vec()[0]).collect();
        assert_shares(&Tensor::from_vec(firsts, [1000]), &[0.25; 4]);
    });
}

#[test]
fn bernoulli_follows_each_probability() {
    seeded(|| {
        for dtype in [DType::F32, DType::BF16] {
            let probabilities = [0.0, 1.0 / 1024.0, 0.75, 1.0];
            let draws = tensor(&probabilities, [4, 1]).to_dtype(dtype).expand((4, 200_003)).bernoulli();
            assert_eq!(draws.dtype(), dtype);
            for (row, p) in draws.to(Device::Cpu).unbind(0).iter().zip(probabilities.map(f64::from)) {
                assert_shares(row, &[1.0 - p, p]);
            }
        }
    });
}

#[test]
fn multinomial_follows_the_weights_with_and_without_replacement() {
    seeded(|| {
        let (weights, shares) = (vector(&[1f32, 0.0, 6.0, 3.0, 0.0]), [0.1, 0.0, 0.6, 0.3, 0.0]);
        assert_shares(&weights.multinomial(50_000, true), &shares);
        let rows = weights.expand((20_011, 5));
        assert_shares(&rows.multinomial(1, false), &shares);
        let all = rows.multinomial(3, false).to(Device::Cpu);
        assert_shares(&all.select(1, 0), &shares);
        assert!(all.sort(1).0.to_data::<i64>().chunks(3).all(|row| row == [0, 2, 3]));
    });
}

#[test]
fn multinomial_refuses_weights_that_it_cannot_draw_from() {
    assert!(panic_of(|| vector(&[1f32, -1.0]).multinomial(1, true)).contains("a weight is negative"));
    assert!(panic_of(|| vector(&[1f32, 0.0]).multinomial(2, false)).contains("needs 2 or more positive weights"));
}

#[test]
fn a_seed_repeats_the_discrete_draws() {
    alone(&[], || {
        let [first, second] = [(); 2].map(|()| {
            manual_seed(9);
            let p = vector(&[0.5f32; 64]);
            [Tensor::randint(0, 1000, [8]), Tensor::randperm(8), p.bernoulli(), p.multinomial(8, false)]
                .map(|x| x.to_vec())
        });
        assert_eq!(first, second);
    });
}
