//! What each batch counts for.

use super::flat;
use crate::support::*;
use oxyfuse::prelude::*;

#[test]
fn scores_do_not_drift_over_many_batches() {
    let samples = 4000;
    let data = TensorDataset::new(Tensor::full([samples, 1], 0.7), Tensor::zeros([samples, 1]));
    let (model, mut optimizer) = (Linear::new(1, 1).bias(false).to(Device::best()), Sgd::new(Vec::new(), 0.1));
    init::constant(&model.weight, 1.0);
    let trainer = Trainer::new(&model, &mut optimizer, l1_loss).metric(Metric::new("square", mse_loss));
    let scores = trainer.evaluate(&DataLoader::new(data, 1).num_workers(0)).unwrap();
    assert!((scores.loss - 0.7).abs() < 1e-7 && (scores.metrics["square"] - 0.49).abs() < 1e-7, "{scores:?}");
}

/// Batches of four: whole, partly ignored, all ignored, and partly ignored.
const LABELS: [i64; 16] = [0, 1, 2, 0, -100, 1, -100, -100, -100, -100, -100, -100, 2, 2, -100, 1];

fn labelled(rows: impl Iterator<Item = usize>) -> TensorDataset {
    let all = TensorDataset::new(noise(&[16, 2], 1).to_dtype(DType::F32), Tensor::from_data(LABELS.to_vec(), [16]));
    TensorDataset::from_tensors(all.batch(&rows.collect::<Vec<_>>()))
}

type Loss = fn(&Tensor, &Tensor) -> Tensor;

const LOSSES: [Loss; 5] = [
    cross_entropy,
    // Only the device knows these labels.
    |logits, y| cross_entropy(logits, &(y + 0)),
    |logits, y| CrossEntropyLoss::new().weight(&vector(&[0.5f32, 1.0, 3.0])).label_smoothing(0.1).forward(logits, y),
    |logits, y| NllLoss::new().ignore_index(7).forward(&logits.log_softmax(1), &y.masked_fill(&y.lt(0), 7)),
    |logits, y| focal_loss(logits, y) + cross_entropy(logits, y) * 0.5,
];

fn network() -> Sequential {
    Sequential::new().add(Linear::new(2, 3).bias(false)).add(BatchNorm1d::new(3)).to(Device::best())
}

#[test]
fn scores_over_ignored_labels_are_those_of_the_whole_set() {
    let (model, mut optimizer) = (network(), Sgd::new(Vec::new(), 0.1));
    model.eval();
    let (x, y) = DataLoader::new(labelled(0..16), 16).device(Device::best()).iter().next().unwrap();
    for loss in LOSSES {
        let trainer = Trainer::new(&model, &mut optimizer, loss).metric(Metric::accuracy());
        let scores = trainer.evaluate(&DataLoader::new(labelled(0..16), 4)).unwrap();
        let whole = flat([loss(&model.forward(&x), &y), accuracy(&model.forward(&x), &y)]);
        assert_close(&whole, &[scores.loss, scores.metrics["accuracy"]], 1e-5);
    }
}

#[test]
fn a_batch_whose_labels_are_all_ignored_counts_for_nothing() {
    let start = network().state_dict();
    let cases = LOSSES.map(|loss| (loss, DType::F32)).into_iter().chain([(LOSSES[1], DType::F16)]);
    for (loss, precision) in cases {
        let fit = |data: TensorDataset| {
            let model = network();
            model.load_state_dict(&start).unwrap();
            let mut optimizer = AdamW::new(model.parameters(), 0.05).weight_decay(0.5);
            let trainer = Trainer::new(&model, &mut optimizer, loss).autocast(precision).progress(false).epochs(2);
            let mut trainer = trainer.metric(Metric::accuracy()).metric(Metric::new("mean", |logits, _| logits.abs()));
            let scores = trainer.fit(&DataLoader::new(data, 4)).unwrap().epochs.remove(1).training;
            let scores = [scores.loss, scores.metrics["accuracy"], scores.metrics["mean"]].map(Tensor::scalar);
            flat(model.state_dict().into_values().chain(scores))
        };
        assert_same(&fit(labelled(0..16)), &fit(labelled((0..8).chain(12..16))), 1e-5);
    }
}

#[test]
fn a_first_batch_may_be_ignored_but_a_whole_epoch_may_not() {
    let (folder, model) = (tempfile::tempdir().unwrap(), network());
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    let mut fit = |name: &str, rows| {
        let trainer = Trainer::new(&model, &mut optimizer, cross_entropy).progress(false);
        trainer.checkpoint(folder.path().join(name)).checkpoint_every(1).fit(&DataLoader::new(labelled(rows), 4))
    };
    assert!(fit("some", 8..16).unwrap().epochs[0].training.loss.is_finite());
    assert!(fit("none", 8..12).unwrap_err().to_string().contains("labels were ignored"));
}

#[test]
fn the_rest_of_a_loss_counts_when_targets_hold_more_than_labels() {
    let (model, mut optimizer) = (network(), Sgd::new(Vec::new(), 0.1));
    let loss =
        |out: &Tensor, y: &Tensor| cross_entropy(out, &y.select(1, 0).to_dtype(DType::I64)) + y.select(1, 1).mean();
    let data = TensorDataset::new(Tensor::ones([2, 2]), Tensor::from_vec(vec![-100.0, 1.0, -100.0, 2.0], [2, 2]));
    assert_eq!(Trainer::new(&model, &mut optimizer, loss).evaluate(&DataLoader::new(data, 1)).unwrap().loss, 1.5);
}

#[test]
fn a_label_that_is_no_class_counts_in_no_accuracy() {
    let logits = tensor(&[3.0, 2.0, 1.0].repeat(6), [6, 3]);
    let labels = [0u8, 255, 1, 3, 255, 255];
    for targets in [vector(&labels), vector(&labels).to_dtype(DType::I64) + 0] {
        assert_close(&flat([accuracy(&logits, &targets), top_k_accuracy(&logits, &targets, 2)]), &[0.5, 1.0], 0.0);
    }
    // The batches have one, two and no labels that count.
    let data = TensorDataset::new(logits.to(Device::Cpu), Tensor::from_data(vec![0i64, 255, 1, 0, 255, 255], [6]));
    let (model, mut optimizer) = (Sequential::new().add(Relu), Sgd::new(Vec::new(), 0.1));
    let loss = |logits: &Tensor, y: &Tensor| CrossEntropyLoss::new().ignore_index(255).forward(logits, y);
    let trainer = Trainer::new(&model, &mut optimizer, loss).metric(Metric::accuracy());
    let score = trainer.evaluate(&DataLoader::new(data, 2)).unwrap().metrics["accuracy"];
    assert!((score - 2.0 / 3.0).abs() < 1e-6, "{score}");
}

#[test]
fn one_logit_is_a_yes_or_no_for_a_vector_of_labels_too() {
    assert_close(&accuracy(&tensor(&[2.0, -1.0, 3.0, 1.0], [4, 1]), &vector(&[1, 0, 1, 0])), &[0.75], 0.0);
    assert_close(&accuracy(&vector(&[2f32, 2.0, -2.0]), &vector(&[1, -100, 255])), &[1.0], 0.0);
}

#[test]
fn no_loss_pairs_a_column_with_a_row() {
    let (column, row) = (tensor(&[0.0, 1.0, 2.0], [3, 1]), tensor(&[0.0, 1.0, 2.0], [3]));
    let wide = row.unsqueeze(0);
    let refusals = [
        panic_of(|| mse_loss(&column, &row)),
        panic_of(|| mse_loss(&row, &column)),
        panic_of(|| l1_loss(&column, &wide)),
        panic_of(|| huber_loss(&column, &row)),
        panic_of(|| smooth_l1_loss(&column, &row)),
        panic_of(|| power_error_loss(&column, &row)),
        panic_of(|| kl_div(&column, &row)),
        panic_of(|| poisson_nll_loss(&column, &row)),
        panic_of(|| sigmoid_focal_loss(&column, &row)),
        panic_of(|| gaussian_nll_loss(&column, &row, &column)),
        panic_of(|| margin_ranking_loss(&column, &column, &wide)),
        panic_of(|| triplet_margin_loss(&column, &column, &wide)),
    ];
    refusals.iter().for_each(|message| assert!(message.contains("stretch to [3, 3]"), "{message}"));
    assert_close(&flat([mse_loss(&wide, &row), l1_loss(&column, &tensor(&[3.0], []))]), &[0.0, 2.0], 1e-6);
}
