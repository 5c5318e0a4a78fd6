//! Distributions, against PyTorch's formulas and by the moments of their draws.

use crate::support::*;
use oxyfuse::{distributions::*, prelude::*};

const DRAWS: usize = 100_000;

fn has_solvers() -> bool {
    matches!(Device::best(), Device::Cuda(_)) || (Device::best() == Device::Cpu && cfg!(feature = "linalg"))
}

#[test]
fn densities_entropies_and_divergences_are_pytorchs() {
    fn check<D: Distribution>(given: &StateDict, name: &str, p: D, q: D) {
        let (expected, _) = (|what: &str| &given[&format!("{name}.{what}")], println!("{name}"));
        assert_same(&p.log_prob(expected("value")), expected("log_prob"), 2e-5);
        assert_same(&p.entropy(), expected("entropy"), 2e-5);
        assert_same(&kl_divergence(&p, &q), expected("kl"), 2e-5);
        let draws = p.sample(&[4]);
        assert_eq!((draws.shape(), draws.dtype()), (expected("value").shape(), expected("value").dtype()));
    }
    let given = &op_reference();
    let (a, b) = (&given["a"], &given["b"]);
    check(given, "normal", Normal::new(a, b), Normal::new(b, a));
    check(given, "uniform", Uniform::new(a, a + b), Uniform::new(Tensor::zeros_like(a), 9));
    check(given, "bernoulli", Bernoulli::new(a / 4), Bernoulli::from_logits(b));
    check(given, "categorical", Categorical::new(a), Categorical::from_logits(b));
    check(given, "poisson", Poisson::new(a), Poisson::new(b));
    check(given, "gamma", Gamma::new(a, b), Gamma::new(b, a));
    check(given, "beta", Beta::new(a, b), Beta::new(b, a));
    check(given, "dirichlet", Dirichlet::new(a), Dirichlet::new(b));
    if has_solvers() {
        check(
            given,
            "multivariate",
            MultivariateNormal::new(a, &given["one"]),
            MultivariateNormal::new(b, &given["other"]),
        );
    }
}

/// Each mean is within five of its standard errors.
#[track_caller]
fn assert_means(draws: &Tensor, expected: &[f64]) {
    let draws = draws.detach().to(Device::Cpu).to_dtype(DType::F64);
    let (means, errors) =
        (draws.mean_dim(0).to_data::<f64>(), (draws.std_dim(0) / (DRAWS as f64).sqrt()).to_data::<f64>());
    assert_eq!(means.len(), expected.len());
    let is_near = |at: usize| (means[at] - expected[at]).abs() <= 5.0 * errors[at];
    assert!((0..means.len()).all(is_near), "{means:?} ± {errors:?} is not {expected:?}");
}

#[track_caller]
fn assert_moments(distribution: &dyn Distribution, means: &[f64], variances: &[f64]) {
    let draws = distribution.sample(&[DRAWS]);
    assert!(distribution.log_prob(&draws).isfinite().all().item() == 1.0);
    assert_means(&draws, means);
    assert_means(&(draws.to(Device::Cpu) - Tensor::from_slice(means, [means.len()])).square(), variances);
}

#[test]
fn draws_have_their_moments_and_follow_the_seed() {
    alone(&[], || {
        manual_seed(0);
        let pair = |a: f32, b: f32| vector(&[a, b]);
        assert_moments(&Normal::new(pair(1.0, -2.0), 3), &[1.0, -2.0], &[9.0; 2]);
        assert_moments(&Uniform::new(pair(1.0, -2.0), 4), &[2.5, 1.0], &[0.75, 3.0]);
        assert_moments(&Bernoulli::new(pair(0.25, 1.0)), &[0.25, 1.0], &[0.1875, 0.0]);
        assert_moments(&Categorical::new(&tensor(&[1.0, 0.0, 3.0], [1, 3])), &[1.5], &[0.75]);
        assert_moments(&Poisson::new(vector(&[0f32, 0.5, 300.0])), &[0.0, 0.5, 300.0], &[0.0, 0.5, 300.0]);
        assert_moments(&Gamma::new(pair(0.0625, 7.0), 2), &[0.03125, 3.5], &[0.015625, 1.75]);
        assert_moments(&Beta::new(pair(0.001, 2.0), pair(0.001, 3.0)), &[0.5, 0.4], &[0.25 / 1.002, 0.04]);
        assert_moments(&Dirichlet::new(&vector(&[1f32, 1.0, 2.0])), &[0.25, 0.25, 0.5], &[0.0375, 0.0375, 0.05]);
        if has_solvers() {
            let draws =
                MultivariateNormal::new(&pair(0.0, 0.0), &tensor(&[2.0, -1.0, -1.0, 3.0], [2, 2])).sample(&[DRAWS]);
            assert_means(&(draws.unsqueeze(1) * draws.unsqueeze(2)), &[2.0, -1.0, -1.0, 3.0]);
        }
        let seeded = |seed| (manual_seed(seed), Gamma::new(pair(1.0, 2.0), 1).sample(&[3]).to_vec()).1;
        assert!(seeded(1) == seeded(1) && seeded(1) != seeded(2));

        // The mean of the gradients is the gradient of the mean.
        let shapes = [0.3, 4.0, 900.0, 4e5];
        let a = vector(&shapes.map(|shape| shape as f32)).expand([DRAWS, 4]).with_grad();
        let draws = Gamma::new(&a, 1).rsample(&[]);
        assert_means(&grad(&draws, &[&a])[0], &[1.0; 4]);
        assert_means(&grad(&draws.square(), &[&a])[0], &shapes.map(|a| 2.0 * a + 1.0));
        assert_means(
            &grad(&Beta::new(&a, 2).rsample(&[]), &[&a])[0].narrow(1, 0, 2),
            &[2.0 / 2.3f64.powi(2), 2.0 / 36.0],
        );
    });
}

#[test]
fn normals_that_share_a_covariance_each_have_an_entropy() {
    let [loc, scale] = [Tensor::zeros([8, 2]), Tensor::eye(2)].map(|part| part.to(Device::best()));
    let entropy = MultivariateNormal::from_scale_tril(&loc, &scale).entropy();
    assert_close(&entropy, &[std::f64::consts::TAU.ln() + 1.0; 8], 1e-6);
}

#[test]
fn certain_and_impossible_outcomes_make_no_nan() {
    let logits = vector(&[0.0, f32::NEG_INFINITY, 0.0]).with_grad();
    let entropy = Categorical::from_logits(&logits).entropy();
    assert_close(
        &Tensor::cat(&[entropy.reshape(1), grad(&entropy, &[&logits]).remove(0)], 0),
        &[2f64.ln(), 0.0, 0.0, 0.0],
        1e-6,
    );
    let sure = Bernoulli::new(vector(&[0f32, 1.0]));
    assert_eq!(
        Tensor::cat(&[sure.entropy(), sure.log_prob(&vector(&[1f32]))], 0).to_vec(),
        [0.0, 0.0, f32::NEG_INFINITY, 0.0]
    );
    // From sums in higher precision.
    assert_close(&Poisson::new(vector(&[0f32, 99.0, 101.0])).entropy(), &[0.0, 3.7156524, 3.7256696], 1e-4);
    assert!(panic_of(|| Gamma::new(-1.0, 1.0).sample(&[])).contains("the concentration -1 is not"));
}
