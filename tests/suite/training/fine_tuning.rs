//! The trainer with batches of any type, accumulation, reports by steps, and other sources of data.

use super::{classifier, flat, sectors};
use crate::support::*;
use oxyfuse::{Loader, prelude::*};
use std::{ops::ControlFlow, path::Path};

type Batch = (Tensor, Tensor, Tensor);

fn tagger() -> Sequential {
    let model = Sequential::new().add(Embedding::new(7, 4)).add(Linear::new(4, 3));
    for (seed, parameter) in (0..).zip(model.parameters()) {
        parameter.set(noise(parameter.tensor().shape(), seed).to_dtype(DType::F32));
    }
    model.to(Device::best())
}

/// Ids, a mask and labels. The third and the fourth have no label that counts.
fn sentences() -> Padded<Samples<Batch>> {
    let sentence = |(at, len): (usize, usize)| {
        let ids = (Tensor::arange(0, len, 1) + at).remainder(7);
        let labels = if at / 2 == 1 { Tensor::full([len], -100) } else { ids.remainder(3) };
        (ids, Tensor::ones([len]), labels)
    };
    Padded::new(Samples([1, 2, 3, 3, 9, 4, 2, 6].into_iter().enumerate().map(sentence).collect()), &[0, 0, -100])
}

#[test]
fn four_batches_of_unequal_token_counts_take_the_step_of_one() {
    let run = |batch: usize, by_mask: bool| {
        let model = tagger();
        let (mut optimizer, mut losses) = (Sgd::new(model.parameters(), 0.5).momentum(0.9), Vec::new());
        let step = |(ids, mask, labels): &Batch| {
            let logits = model.forward(ids);
            match by_mask {
                true => Step::new((logits.square().sum_dim(2) * mask).sum() / mask.sum()).weight(&mask.sum()),
                false => Step::new(cross_entropy(&logits.transpose(1, 2), labels)),
            }
        };
        let trainer =
            Trainer::with_step(&model, &mut optimizer, step).epochs(2).accumulate(8 / batch).clip_grad_norm(0.4);
        let mut trainer =
            trainer.progress(false).on_step(|_, loss| (losses.push(loss.clone()), ControlFlow::Continue(())).1);
        let history = trainer.fit(&DataLoader::new(sentences(), batch)).unwrap();
        drop(trainer);
        assert_eq!((history.epochs[1].step, losses.len()), (2, 2));
        flat(model.state_dict().into_values().chain(losses).chain([Tensor::scalar(history.epochs[1].training.loss)]))
    };
    for by_mask in [false, true] {
        assert_same(&run(2, by_mask), &run(8, by_mask), 1e-5);
    }
}

#[test]
fn reports_by_steps_pick_the_best_by_a_metric_and_predictions_keep_their_order() {
    let (folder, model) = (tempfile::tempdir().unwrap(), classifier(0.0).to(Device::best()));
    let (matrices, rest) = model.parameters().into_iter().partition(|weight| weight.tensor().ndim() == 2);
    let mut optimizer = Combined::new(Muon::new(matrices, 0.1), AdamW::new(rest, 0.02));
    let held = DataLoader::new(sectors(50, 2), 16).shuffle(true).augment(|(x, y)| (x * 0.0, y));
    let trainer = Trainer::new(&model, &mut optimizer, cross_entropy)
        .epochs(2)
        .validation(&held)
        .evaluate_every(3)
        .progress(false);
    let trainer = trainer
        .metric(Metric::f1(Average::Macro))
        .metric(Metric::new("size", |logits, _| logits.abs().mean()))
        .minimize("size");
    let mut trainer = trainer
        .save_best(folder.path().join("best"))
        .plateau(ReduceLrOnPlateau::new().patience(0).threshold(0.99).factor(0.5));
    let history = trainer.fit(&DataLoader::new(sectors(80, 1), 16)).unwrap();
    let reports = Vec::from_iter(history.reports.iter().map(|report| (report.step, report.is_finished, report.lr)));
    assert_eq!(reports, [(3, false, 0.1), (5, true, 0.1), (6, false, 0.05), (9, false, 0.025), (10, true, 0.0125)]);
    let size = |report: &Epoch| report.validation.as_ref().unwrap().metrics["size"];
    assert!(history.reports.iter().all(|report| size(report) >= size(history.best().unwrap())));

    load(&model, folder.path().join("best")).unwrap();
    let (logits, (x, _)) = (trainer.predict(&held).unwrap(), sectors(50, 2).batch(&Vec::from_iter(0..50)));
    assert_same(&logits, &model.forward(&x.to(Device::best())), 1e-5);
    assert_close(&logits.abs().mean(), &[size(history.best().unwrap())], 1e-5);
}

#[test]
fn evaluation_keeps_the_last_batch_that_training_drops() {
    let model = classifier(0.0);
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    let trainer = Trainer::new(&model, &mut optimizer, cross_entropy).progress(false);
    assert_eq!(trainer.predict(&DataLoader::new(sectors(10, 1), 4).drop_last(true)).unwrap().size(0), 10);
    assert_eq!(trainer.predict(&stream(10).drop_last(true)).unwrap().size(0), 10);
}

#[test]
fn padding_that_a_dtype_cannot_hold_is_refused() {
    let bytes = Padded::new(Samples(Vec::from([1, 2].map(|len| Tensor::ones([len]).to_dtype(DType::U8)))), &[-100]);
    assert!(panic_of(|| bytes.batch(&[0, 1])).contains("u8 cannot hold the padding -100"));
}

fn stream(count: usize) -> StreamLoader {
    let data = sectors(count, 1);
    StreamLoader::new(move || Ok((0..count).map(Ok)), 4, move |indices: &[usize]| Ok(data.batch(indices)))
        .shuffle(10)
        .seed(3)
}

/// The weights and the scores, once it has ended or has stopped at this step.
fn resumed(loader: &impl Loader<(Tensor, Tensor)>, checkpoint: &Path, stop: usize) -> Vec<f64> {
    manual_seed(0);
    let model = classifier(0.2);
    let mut optimizer = Sgd::new(model.parameters(), 0.1).momentum(0.9);
    let trainer =
        Trainer::new(&model, &mut optimizer, cross_entropy).epochs(3).accumulate(2).evaluate_every(4).progress(false);
    let trainer = trainer
        .metric(Metric::auroc())
        .metric(Metric::f1(Average::Macro))
        .schedule(OneCycleLr::new(0.3, 20).cycle_momentum(0.8, 0.9));
    let trainer = trainer.plateau(ReduceLrOnPlateau::new().patience(0).factor(0.5)).checkpoint(checkpoint);
    let history = trainer
        .on_step(|step, _| if step == stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        .fit(loader)
        .unwrap();
    let scores = history
        .reports
        .iter()
        .flat_map(|report| [report.lr, report.training.metrics["auroc"], report.training.metrics["f1"]]);
    flat(model.state_dict().into_values()).to_data().into_iter().chain(scores).collect()
}

#[test]
fn a_run_with_a_sampler_a_stream_augmentation_and_accumulation_resumes_to_the_same_bits() {
    fn check<L: Loader<(Tensor, Tensor)>>(loader: impl Fn() -> L) {
        let folder = tempfile::tempdir().unwrap();
        let [whole, cut] = ["whole", "cut"].map(|name| folder.path().join(name));
        let expected = resumed(&loader(), &whole, 0);
        for stop in [3, 4, 5, 7] {
            assert_ne!(resumed(&loader(), &cut, stop), expected);
        }
        assert_eq!(resumed(&loader(), &cut, 0), expected);
    }
    alone(&[], || {
        let noisy = |(x, y): (Tensor, Tensor)| (&x + Tensor::randn_like(&x) * 0.1, y);
        let (weights, lengths) =
            (Vec::from_iter((0..30).map(f64::from)), Vec::from_iter((0..30).map(|at| at * 7 % 11)));
        check(|| DataLoader::new(sectors(30, 1), 4).weighted(&weights, 35).by_length(&lengths).seed(3).augment(noisy));
        check(|| stream(35).augment(noisy));
    });
}

#[test]
fn samplers_draw_by_weight_and_group_by_length() {
    let numbers = |count: usize| TensorDataset::from_tensors(Tensor::arange(0, count, 1));
    let drawn = DataLoader::new(numbers(4), 8000).weighted(&[1.0, 0.0, 3.0, 0.0], 8000).seed(1).iter().next().unwrap();
    assert_close(&(drawn.bincount(None, 4) / 8000), &[0.25, 0.0, 0.75, 0.0], 0.02);
    assert_eq!(drawn.remainder(2).sum().item(), 0.0);

    let loader = DataLoader::new(numbers(103), 10).shuffle(true).by_length(&Vec::from_iter(0..103)).seed(1);
    let batches = Vec::from_iter(loader.iter().map(|batch| batch.to_data::<i64>()));
    assert!(batches[..10].iter().all(|batch| batch[9] - batch[0] <= 12) && !batches[..10].is_sorted());
    let mut all = batches.concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..103));
}

#[test]
fn a_streams_error_comes_after_its_good_batches_and_ends_a_run() {
    let records =
        || Ok((0..9).map(|at| if at == 5 { Err(Error::file("part-2.txt", "it is cut short")) } else { Ok(at) }));
    let loader = StreamLoader::new(records, 2, |indices: &[usize]| Ok(sectors(9, 1).batch(indices)));
    let mut batches = loader.iter();
    assert_eq!([(); 3].map(|()| batches.try_next().is_ok()), [true, true, false]);
    let model = classifier(0.0);
    let error = Trainer::new(&model, &mut Sgd::new(model.parameters(), 0.1), cross_entropy).fit(&loader).unwrap_err();
    assert_eq!(error.to_string(), "part-2.txt: it is cut short");
}

/// `scripts/check_events.py` has TensorBoard read what this leaves in `SUITE_EVENTS`.
#[test]
#[cfg(feature = "tensorboard")]
fn event_files_hold_scalars_histograms_and_images() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, model) =
        (std::env::var_os("SUITE_EVENTS").map_or(scratch.path().join("new"), Into::into), classifier(0.0));
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    Trainer::new(&model, &mut optimizer, cross_entropy)
        .epochs(2)
        .evaluate_every(2)
        .tensorboard(&folder)
        .fit(&DataLoader::new(sectors(9, 1), 3))
        .unwrap();
    let writer = oxyfuse::SummaryWriter::new(&folder).unwrap();
    [(1, 0.0), (2, -1.5)].into_iter().for_each(|(step, value)| writer.add_scalar("größe", value, step).unwrap());
    writer
        .add_histogram("weights", &Tensor::cat(&[Tensor::arange(0.0, 128.0, 1.0), Tensor::full([1], f64::NAN)], 0), 1)
        .unwrap();
    writer.add_image("picture", &tensor(&[0.0, 0.2, 0.0, 0.6, 0.0, 1.5], [3, 1, 2]), 1).unwrap();
    let files =
        Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap()));
    // Every event file starts so: a record of 24 bytes, and the checksum of that number.
    assert!(
        files.len() == 2
            && files.iter().all(|bytes| bytes.starts_with(&[24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]))
    );
}
