//! Fusing a long sum does not store all its terms.

use super::*;

const MIB: usize = 1 << 20;

fn peak_mib() -> usize {
    Device::Cpu.stats().peak_bytes / MIB
}

/// The weights take 4 MiB, as does each time step's share of their gradient.
#[test]
fn a_recurrent_weights_gradient_is_not_stored_once_for_each_time_step() {
    alone(&[], || {
        let model = Lstm::new(16, 512);
        let mut optimizer = Sgd::new(model.parameters(), 1e-3);
        model.forward(&Tensor::randn([50, 4, 16])).square().mean().backward();
        optimizer.step();
        assert!(peak_mib() <= 48, "peak {} MiB", peak_mib());
    });
}

/// Each of the ensemble's outputs takes 4 MiB.
#[test]
fn a_sum_of_many_products_does_not_store_them_all() {
    alone(&[], || {
        let (model, x) = (Linear::new(16, 1024), Tensor::randn([1024, 16]));
        no_grad(|| (0..40).map(|at| model.forward(&(&x + at))).reduce(|a, b| a + b).unwrap()).sum().item();
        assert!(peak_mib() <= 40, "peak {} MiB", peak_mib());
    });
}
