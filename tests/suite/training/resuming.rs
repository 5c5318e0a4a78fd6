//! Checkpoints. Restoring one sets the process's random state, so each test has a process of its own.

use super::{classifier, flat, sectors};
use crate::support::*;
use oxyfuse::prelude::*;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

/// Images with noise that is drawn anew each time.
struct Augmented;

impl Dataset for Augmented {
    type Item = (Tensor, Tensor);

    fn len(&self) -> usize {
        22
    }

    fn get(&self, index: usize) -> (Tensor, Tensor) {
        (
            noise(&[2, 6, 6], index as u64).to_dtype(DType::F32) + Tensor::randn([2, 6, 6]) * 0.1,
            Tensor::scalar(index % 3),
        )
    }
}

/// Trains on the CPU from the checkpoint, if there is one, up to step `last`. Gives the bits of each loss.
fn train_until(last: usize, checkpoint: &Path) -> String {
    let stage = Sequential::new().add(Conv2d::new(2, 4, 3)).add(BatchNorm2d::new(4)).add(Relu).add(MaxPool2d::new(2));
    let model = stage.add(Flatten::new()).add(Dropout::new(0.3)).add(Linear::new(16, 3));
    let mut optimizer = Ema::new(Ranger::new(model.parameters(), 0.0), 0.9);
    let (loader, schedule) = (DataLoader::new(Augmented, 4).shuffle(true), OneCycleLr::new(0.05, 20));
    let mut first = 0;
    if checkpoint.exists() {
        let checkpoint = Checkpoint::load(checkpoint).unwrap();
        checkpoint.restore(&model, &mut optimizer).unwrap();
        loader.load_state_dict(&checkpoint.get("loader").unwrap()).unwrap();
        first = checkpoint.step();
    }
    let mut losses = String::new();
    for (step, (x, y)) in (first..last).zip(std::iter::repeat_with(|| loader.iter()).flatten()) {
        let loss = cross_entropy(&model.forward(&x), &y);
        optimizer.zero_grad();
        loss.backward();
        optimizer.set_lr(schedule.lr(step));
        optimizer.step();
        losses += &format!("{:x}\n", loss.item().to_bits());
    }
    Checkpoint::new(&model, &optimizer, last).with("loader", loader.state_dict()).save(checkpoint).unwrap();
    losses
}

#[test]
fn a_run_that_is_resumed_in_new_processes_has_bit_identical_losses() {
    if let Ok(last) = std::env::var("SUITE_LAST_STEP") {
        let checkpoint = PathBuf::from(std::env::var_os("SUITE_CHECKPOINT").unwrap());
        if !checkpoint.exists() {
            manual_seed(1);
        }
        return fs::write(checkpoint.with_extension("txt"), train_until(last.parse().unwrap(), &checkpoint)).unwrap();
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
    let run = |name: &str, last: &str| {
        let (checkpoint, mut command) = (folder.path().join(name), Command::new(std::env::current_exe().unwrap()));
        let output = command.args(["--exact", &test]).env("SUITE_CHECKPOINT", &checkpoint).env("SUITE_LAST_STEP", last);
        let output = output.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        fs::read_to_string(checkpoint.with_extension("txt")).unwrap()
    };
    let whole = run("whole", "20");
    // Within an epoch, and then at the end of one.
    assert_eq!(["8", "12", "20"].map(|last| run("parts", last)).concat(), whole);
    assert_eq!(whole.lines().count(), 20);
}

/// Three epochs of five steps, or until step `stop`. Gives the history and the weights.
fn fit(device: Device, precision: DType, checkpoint: &Path, stop: usize) -> (History, Tensor) {
    let (model, flag) = (classifier(0.2).to(device), AtomicBool::new(false));
    let mut optimizer = AdamW::new(model.parameters(), 0.0);
    let schedule = |step: usize| {
        flag.store(step + 1 == stop, Ordering::Relaxed);
        CosineAnnealingLr::new(0.05, 20).lr(step)
    };
    let trainer = Trainer::new(&model, &mut optimizer, cross_entropy).epochs(3).schedule(schedule).autocast(precision);
    let trainer = trainer.validation_split(0.25).metric(Metric::accuracy()).checkpoint(checkpoint).stop_flag(&flag);
    let mut history = trainer.progress(false).fit(&DataLoader::new(sectors(100, 1), 16).shuffle(true)).unwrap();
    history.epochs.iter_mut().for_each(|epoch| epoch.seconds = 0.0);
    (history, flat(model.state_dict().into_values()))
}

#[test]
fn a_stopped_trainer_goes_on_as_if_it_had_not_stopped() {
    alone(&[], || {
        for precision in [DType::F32, DType::F16] {
            let folder = tempfile::tempdir().unwrap();
            let run = |seed, name: &str, stop| {
                manual_seed(seed);
                fit(Device::Cpu, precision, &folder.path().join(name), stop)
            };
            let (whole, weights) = run(1, "whole", 0);
            let [(first, _), (second, _), (last, resumed)] =
                [(1, 7), (2, 10), (3, 0)].map(|(seed, stop)| run(seed, "parts", stop));
            assert!(first.stopped_early && second.stopped_early && !last.stopped_early);
            assert_eq!([first.resumed_at, second.resumed_at, last.resumed_at], [None, Some(7), Some(10)]);
            assert_eq!((last.epochs, resumed.to_vec()), (whole.epochs, weights.to_vec()));
        }
    });
}

#[test]
fn a_checkpoint_moves_between_devices() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let run = |device, name: &str, stop| {
            manual_seed(1);
            fit(device, DType::F32, &folder.path().join(name), stop).1
        };
        let expected = run(Device::Cpu, "whole", 0);
        let moves = [(Device::best(), 4), (Device::Cpu, 8), (Device::best(), 0)];
        assert_same(&moves.map(|(device, stop)| run(device, "moved", stop))[2], &expected, 1e-3);
    });
}

#[test]
fn a_checkpoint_of_format_1_resumes() {
    alone(&[], || {
        let (folder, fixture) = (tempfile::tempdir().unwrap(), "tests/fixtures/checkpoint-1.safetensors");
        let (model, stored) = (classifier(0.2).to(Device::best()), load_tensors(fixture).unwrap());
        load(&model, fixture).unwrap();
        assert_same(&model.state_dict()["3.weight"], &stored["model.3.weight"], 0.0);

        let path = folder.path().join("run");
        fs::write(&path, fs::read(fixture).unwrap()).unwrap();
        let (history, _) = fit(Device::best(), DType::F32, &path, 0);
        assert_eq!((history.resumed_at, history.epochs[2].step), (Some(7), 15));
        assert_eq!(history.epochs[0].training.loss, stored["trainer.history.training_loss"].item());
        assert!(history.epochs[2].training.loss < 0.7 * history.epochs[0].training.loss);
    });
}

#[test]
fn a_checkpoint_that_does_not_fit_changes_nothing_and_names_its_file() {
    let (folder, [saved, model]) = (tempfile::tempdir().unwrap(), [(); 2].map(|()| classifier(0.0).to(Device::best())));
    let (path, before) = (folder.path().join("run.safetensors"), flat(model.state_dict().into_values()));
    Checkpoint::new(&saved, &Adam::new(saved.parameters(), 0.1), 3).save(&path).unwrap();
    let checkpoint = Checkpoint::load(&path).unwrap();
    let message = checkpoint.restore(&model, &mut Sgd::new(model.parameters(), 0.1)).unwrap_err().to_string();
    assert!(message.contains("run.safetensors") && message.contains("0.exp_avg"), "{message}");
    assert_same(&flat(model.state_dict().into_values()), &before, 0.0);
    assert!(checkpoint.get("loader").unwrap_err().to_string().contains("missing: loader"));
    save(&model, &path).unwrap();
    assert!(Checkpoint::load(&path).unwrap_err().to_string().contains("not a checkpoint"));
}

#[test]
fn a_resumed_run_takes_the_rate_that_the_program_gives() {
    alone(&[], || {
        let (folder, model) = (tempfile::tempdir().unwrap(), classifier(0.0).to(Device::best()));
        let (path, loader) = (folder.path().join("run"), DataLoader::new(sectors(8, 1), 8));
        let fit = |lr, epochs| {
            let mut optimizer = Adam::new(model.parameters(), lr);
            let trainer = Trainer::new(&model, &mut optimizer, cross_entropy).progress(false).epochs(epochs);
            trainer.checkpoint(&path).fit(&loader).unwrap().epochs.iter().map(|epoch| epoch.lr).collect::<Vec<_>>()
        };
        assert_eq!((fit(0.1, 1), fit(0.01, 2)), (vec![0.1], vec![0.1, 0.01]));

        // A rate that the loop lowered holds for as long as the program stays the same.
        let optimizer = |lr| Ema::new(Adam::new(model.parameters(), lr), 0.9);
        let mut lowered = optimizer(0.1);
        lowered.set_lr(0.05);
        Checkpoint::new(&model, &lowered, 0).save(&path).unwrap();
        let resumed = [0.1, 0.3].map(|lr| {
            let mut optimizer = optimizer(lr);
            Checkpoint::load(&path).unwrap().restore(&model, &mut optimizer).unwrap();
            optimizer.lr()
        });
        assert_eq!(resumed, [0.05, 0.3]);
    });
}
