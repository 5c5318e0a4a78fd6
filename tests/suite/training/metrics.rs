//! Metrics of a whole set, and schedules that follow them. `scripts/data_reference.py` writes the fixture.

use super::DATA;
use crate::support::*;
use oxyfuse::prelude::*;

/// In the order of the metrics' names.
fn scores(metrics: impl IntoIterator<Item = Metric>, outputs: &Tensor, targets: &Tensor, batch: usize) -> Tensor {
    let mut meter = Meter::new(metrics);
    for (outputs, targets) in outputs.split(batch, 0).iter().zip(targets.split(batch, 0)) {
        meter.update(&outputs.to(Device::best()), &targets.to(Device::best())).unwrap();
    }
    let scores = Vec::from_iter(meter.compute().unwrap().into_values());
    Tensor::from_slice(&scores, [scores.len()]).squeeze_all()
}

#[test]
fn metrics_are_scikit_learns_for_any_batch_size() {
    let three =
        |average| [Metric::precision(average).named("a"), Metric::recall(average).named("b"), Metric::f1(average)];
    // With rows that are ignored.
    let logits = Tensor::cat(&[&DATA["logits"], &Tensor::ones([9, 4])], 0);
    let labels = Tensor::cat(&[&DATA["labels"], &Tensor::full([9], -100)], 0);
    for batch in [3, 103, 309] {
        for (name, average) in [("macro", Average::Macro), ("weighted", Average::Weighted), ("micro", Average::Micro)] {
            assert_same(&scores(three(average), &logits, &labels, batch), &DATA[name], 1e-12);
        }
        let is_rare = DATA["labels"].eq(1).to_dtype(DType::F32);
        assert_same(&scores(three(Average::Binary), &DATA["yes"], &is_rare, batch), &DATA["binary"], 1e-12);
        assert_same(&scores([Metric::auroc()], &DATA["yes"], &is_rare, batch), &DATA["binary_auroc"], 1e-12);
        assert_same(&scores([Metric::auroc()], &logits, &labels, batch), &DATA["auroc"], 1e-12);
        assert_same(&scores([Metric::perplexity()], &logits, &labels, batch), &DATA["perplexity"], 1e-6);
        assert_same(&scores([Metric::r2()], &DATA["outputs"], &DATA["targets"], batch), &DATA["r2"], 1e-6);
        let mut matrix = ConfusionMatrix::new();
        for (logits, labels) in logits.split(batch, 0).iter().zip(labels.split(batch, 0)) {
            matrix.update(&logits.to(Device::best()), &labels.to(Device::best())).unwrap();
        }
        assert_same(&matrix.compute().unwrap(), &DATA["confusion"], 0.0);
    }
}

#[test]
fn a_set_of_more_batches_than_the_device_keeps_loses_none() {
    let [logits, labels] = [DATA["logits"].repeat([4, 1]), DATA["labels"].repeat([4])];
    let expected = [DATA["auroc"].item(), DATA["macro"].select(0, 2).item()];
    assert_close(&scores([Metric::auroc(), Metric::f1(Average::Macro)], &logits, &labels, 1), &expected, 1e-12);
}

#[test]
fn three_phases_momentum_and_plateaus_are_pytorchs() {
    let cycle = OneCycleLr::new(0.1, 20).three_phase(true).cycle_momentum(0.85, 0.95);
    assert_close(
        &DATA["one_cycle"],
        &Vec::from_iter((0..19).flat_map(|step| [cycle.lr(step), cycle.momentum(step).unwrap()])),
        1e-15,
    );
    let (plateau, losses) =
        (ReduceLrOnPlateau::new().factor(0.5).patience(1).cooldown(2).min_lr(0.004), DATA["losses"].to_data());
    assert_close(&DATA["plateau"], &Vec::from_iter((1..=30).map(|count| plateau.lr(0.1, &losses[..count]))), 1e-15);
}
