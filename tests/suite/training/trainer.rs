//! The ready-made loop, and what it reports and writes.

use super::{classifier, flat, sectors};
use crate::support::*;
use oxyfuse::{Plot, prelude::*};
use std::{cell::Cell, fs, ops::ControlFlow};

#[test]
fn it_takes_the_steps_of_a_plain_loop_and_weighs_scores_by_samples() {
    let [model, twin] = [(); 2].map(|()| classifier(0.0).to(Device::best()));
    twin.load_state_dict(&model.state_dict()).unwrap();
    let loader = || DataLoader::new(sectors(40, 1), 16).shuffle(true).seed(5).device(Device::best());
    let (held_out, schedule) = (DataLoader::new(sectors(21, 2), 8), StepLr::new(0.5, 2).gamma(0.5));
    let mut optimizer = Sgd::new(model.parameters(), 0.0);
    let trainer = Trainer::new(&model, &mut optimizer, cross_entropy).epochs(2).schedule(schedule).clip_grad_norm(0.3);
    let history =
        trainer.validation(&held_out).metric(Metric::top_k(2)).metric(Metric::accuracy()).fit(&loader()).unwrap();

    let (mut optimizer, batches, mut sums) = (Sgd::new(twin.parameters(), 0.0), loader(), [0.0; 2]);
    for (step, (x, y)) in (0..2).flat_map(|_| batches.iter()).enumerate() {
        let loss = cross_entropy(&twin.forward(&x), &y);
        optimizer.zero_grad();
        loss.backward();
        let _ = clip_grad_norm(&twin.parameters(), 0.3);
        optimizer.set_lr(schedule.lr(step));
        optimizer.step();
        sums[step / 3] += loss.item() * x.size(0) as f64 / 40.0;
    }
    assert_same(&flat(model.state_dict().into_values()), &flat(twin.state_dict().into_values()), 1e-5);
    let (last, (x, y)) = (&history.epochs[1], sectors(21, 2).batch(&(0..21).collect::<Vec<_>>()));
    let (logits, y, scores) =
        (twin.forward(&x.to(Device::best())), y.to(Device::best()), last.validation.as_ref().unwrap());
    let expected = [cross_entropy(&logits, &y), accuracy(&logits, &y), top_k_accuracy(&logits, &y, 2)];
    assert_close(&flat(expected), &[scores.loss, scores.metrics["accuracy"], scores.metrics["top_2"]], 1e-5);
    assert_close(&Tensor::from_data(sums.to_vec(), [2]), &[history.epochs[0].training.loss, last.training.loss], 1e-5);
    assert_eq!((last.epoch, last.step, last.lr), (2, 6, 0.125));
}

#[test]
fn it_learns_writes_its_files_and_builds_no_plans_after_the_second_epoch() {
    alone(&[], || {
        manual_seed(0);
        let (folder, model) = (tempfile::tempdir().unwrap(), classifier(0.1).to(Device::best()));
        let (path, mut plans) = (|name: &str| folder.path().join("new").join(name), Vec::new());
        let mut optimizer = AdamW::new(model.parameters(), 0.05);
        let history = Trainer::new(&model, &mut optimizer, cross_entropy)
            .epochs(8)
            .validation_split(0.2)
            .metric(Metric::accuracy())
            .metric(Metric::new("=1+1, \"größte\"", |logits, _| logits.max_dim(1)))
            .csv_log(path("log.csv"))
            .loss_plot(path("loss.svg"))
            .save_best(path("best.safetensors"))
            .callback(|_| {
                plans.push(Device::best().stats().plans_built);
                ControlFlow::Continue(())
            })
            .fit(&DataLoader::new(sectors(300, 1), 32).shuffle(true))
            .unwrap();
        assert!(history.best().unwrap().validation.as_ref().unwrap().metrics["accuracy"] > 0.9);
        assert_eq!(plans[1], plans[7]);

        let mut log = csv::Reader::from_path(path("log.csv")).unwrap();
        assert_eq!(&log.headers().unwrap()[5], "training_=1+1, \"größte\"");
        let losses: Vec<f64> = log.records().map(|row| row.unwrap()[7].parse().unwrap()).collect();
        assert_eq!(
            losses,
            history.epochs.iter().map(|epoch| epoch.validation.as_ref().unwrap().loss).collect::<Vec<_>>()
        );
        assert!(fs::read_to_string(path("loss.svg")).unwrap().contains("validation"));
        load(&model, path("best.safetensors")).unwrap();
    });
}

#[test]
fn a_callback_or_a_lack_of_progress_stops_it() {
    let (model, loader) = (classifier(0.0).to(Device::best()), DataLoader::new(sectors(8, 1), 8));
    let mut optimizer = Sgd::new(model.parameters(), 0.0);
    let second = |epoch: &Epoch| if epoch.epoch == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let told = Trainer::new(&model, &mut optimizer, cross_entropy).epochs(9).callback(second).fit(&loader).unwrap();
    let stalled = Trainer::new(&model, &mut optimizer, cross_entropy).epochs(9).patience(3).fit(&loader).unwrap();
    assert_eq!([told, stalled].map(|history| (history.epochs.len(), history.stopped_early)), [(2, true), (4, true)]);
}

#[test]
fn divergence_keeps_the_last_checkpoint_and_a_bad_path_fails_before_training() {
    let (folder, model) = (tempfile::tempdir().unwrap(), classifier(0.0).to(Device::best()));
    let (path, loader, steps) = (folder.path().join("run"), DataLoader::new(sectors(40, 1), 8), Cell::new(0));
    let loss = |logits: &Tensor, y: &Tensor| {
        cross_entropy(logits, y) * if steps.replace(steps.get() + 1) < 3 { 1.0 } else { f64::NAN }
    };
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    let outcome = Trainer::new(&model, &mut optimizer, loss).checkpoint(&path).checkpoint_every(2).fit(&loader);
    assert!(matches!(outcome, Err(Error::Diverged { step: 4, .. })));
    assert_eq!(Checkpoint::load(&path).unwrap().step(), 2);

    let outcome = Trainer::new(&model, &mut optimizer, loss).csv_log(path.join("log.csv")).fit(&loader);
    assert!(matches!(outcome, Err(Error::File { .. })) && steps.get() == 4);
    let mut trainer = Trainer::new(&model, &mut optimizer, loss).validation_split(0.01);
    assert!(panic_of(|| trainer.fit(&loader)).contains("the validation set has no batches"));
}

#[test]
fn a_plot_keeps_text_as_text_and_takes_any_numbers() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    let lines = [vec![], vec![(1.0, 1.0)], vec![(0.0, f64::NAN), (1e17, 1e-300), (1e17 + 16.0, f64::MAX)]];
    for points in lines {
        Plot::new("<script>a & b\u{1}</script>", "y").line("</text>", points).save(&path).unwrap();
        let svg = fs::read_to_string(&path).unwrap();
        assert!(svg.contains("&lt;script&gt;a &amp; b &lt;") && !svg.contains("<script") && !svg.contains("NaN"));
        assert_eq!(svg.matches("<text").count(), svg.matches("</text>").count());
    }
}

#[test]
fn a_summary_counts_tied_and_frozen_parameters() {
    let shared = std::sync::Arc::new(Linear::new(40, 40));
    let head = Linear::new(40, 1).bias(false);
    head.set_requires_grad(false);
    let summary = Sequential::new().add(shared.clone()).add(shared).add(head).summary();
    assert_eq!((summary.total(), summary.trainable()), (1680, 1640));
    let lines = [
        "0.weight  f32[40, 40]  1,600",
        "0.bias    f32[40]         40",
        "2.weight  f32[1, 40]      40  frozen",
        "1,680 parameters, 1,640 trainable, 6.56 KiB",
    ];
    assert_eq!(summary.to_string(), lines.join("\n"));
}

#[derive(Module)]
struct Normed {
    first: BatchNorm1d,
    second: BatchNorm1d,
    head: Linear,
}

impl Forward for Normed {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.head.forward(&self.second.forward(&self.first.forward(x)))
    }
}

#[test]
fn fit_and_evaluate_keep_the_modes_that_parts_were_given() {
    let model = Normed { first: BatchNorm1d::new(3), second: BatchNorm1d::new(3), head: Linear::new(3, 1) };
    let (model, loader) = (model.to(Device::best()), super::regression(8, 4));
    let mut optimizer = Sgd::new(model.parameters(), 0.01);
    let mut trainer = Trainer::new(&model, &mut optimizer, mse_loss).progress(false).epochs(2).validation(&loader);
    let moved = |body: &mut dyn FnMut()| {
        let variances = || [&model.first, &model.second].map(|norm| norm.running_var.tensor().to_vec());
        let before = variances();
        body();
        [0, 1].map(|at| variances()[at] != before[at])
    };
    model.first.eval();
    assert_eq!(moved(&mut || drop(trainer.evaluate(&loader).unwrap())), [false, false]);
    assert_eq!(moved(&mut || drop(model.forward(&tensor(&[1.0, 2.0, 3.0, 5.0, 7.0, 9.0], [2, 3])))), [false, true]);
    let mut fit = || moved(&mut || drop(trainer.fit(&loader).unwrap()));
    assert_eq!([fit(), fit()], [[false, true]; 2]);
    model.train();
    model.eval();
    assert_eq!(fit(), [true, true]);
    model.second.set_requires_grad(false);
    assert_eq!([fit(), fit()], [[true, false]; 2]);
}
