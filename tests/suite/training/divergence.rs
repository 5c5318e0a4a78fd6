//! What is not finite ends a run, and replaces no good file.

use super::regression;
use crate::support::*;
use oxyfuse::prelude::*;
use std::{cell::Cell, fs};

/// A linear layer beside a buffer that takes whatever `next` gives for each batch.
#[derive(Module)]
struct Noting {
    layer: Linear,
    note: Buffer,
    #[module(skip)]
    next: fn(&Tensor) -> Tensor,
}

impl Forward for Noting {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.note.set((self.next)(&self.note.tensor()));
        self.layer.forward(x)
    }
}

fn noting(first: f32, next: fn(&Tensor) -> Tensor) -> Noting {
    Noting { layer: Linear::new(3, 1), note: Buffer::new(Tensor::full([2], first)), next }.to(Device::best())
}

/// Runs two steps an epoch, of which the fourth spoils the state. Gives the error, once it has seen that the files are
/// those of the first epoch.
fn spoilt(model: &impl Forward, optimizer: &mut impl Optimizer, spoil: fn(Tensor) -> Tensor) -> String {
    let (folder, calls, mut first) = (tempfile::tempdir().unwrap(), Cell::new(0), None);
    let [run, best] = ["run", "best"].map(|name| folder.path().join(name));
    let files = || [&run, &best].map(|path| fs::read(path).unwrap());
    let loss = |output: &Tensor, target: &Tensor| match calls.replace(calls.get() + 1) {
        3 => spoil(mse_loss(output, target)),
        _ => mse_loss(output, target),
    };
    let trainer = Trainer::new(model, optimizer, loss).progress(false).epochs(3).checkpoint(&run).save_best(&best);
    let note = |_: &Epoch| std::ops::ControlFlow::Continue(_ = first.get_or_insert_with(files));
    let error = trainer.callback(note).fit(&regression(8, 4)).unwrap_err();
    assert!(matches!(error, Error::Diverged { step: 4, .. }), "{error}");
    assert_eq!(first, Some(files()));
    error.to_string()
}

#[test]
fn a_finite_loss_that_spoils_weights_state_or_buffers_leaves_both_files() {
    let model = Linear::new(3, 1).to(Device::best());
    let message = spoilt(&model, &mut Sgd::new(model.parameters(), 0.05), |loss| (loss * 0.0).sqrt());
    assert!(message.contains("model.bias became NaN"), "{message}");

    // The gradient's square overflows, and the weights stay finite.
    let model = Linear::new(3, 1).to(Device::best());
    let message = spoilt(&model, &mut Adam::new(model.parameters(), 0.05), |loss| loss * 1e30);
    assert!(message.contains("exp_avg_sq"), "{message}");

    let model = noting(1.0, |note| note * 1e10);
    let message = spoilt(&model, &mut Sgd::new(model.parameters(), 0.05), |loss| loss);
    assert!(message.contains("model.note"), "{message}");
}

#[test]
fn a_run_with_no_files_does_not_end_well_on_spoilt_weights() {
    let model = Linear::new(3, 1).to(Device::best());
    let mut optimizer = Sgd::new(model.parameters(), 0.05);
    let loss = |output: &Tensor, target: &Tensor| (mse_loss(output, target) * 0.0).sqrt();
    let outcome = Trainer::new(&model, &mut optimizer, loss).progress(false).fit(&regression(4, 4));
    assert!(matches!(outcome, Err(Error::Diverged { step: 1, .. })));
}

#[test]
fn masks_and_a_scalers_skipped_steps_are_no_divergence() {
    let masked: fn(&Tensor) -> Tensor = |note| Tensor::zeros_like(note) + f64::NEG_INFINITY;
    for model in [noting(f32::INFINITY, Tensor::clone), noting(0.0, masked)] {
        let (folder, before) = (tempfile::tempdir().unwrap(), model.layer.weight.tensor().to_vec());
        let mut optimizer = Adam::new(model.parameters(), 0.05);
        let overflowing = |output: &Tensor, target: &Tensor| mse_loss(output, target) * 1e9;
        let trainer = Trainer::new(&model, &mut optimizer, overflowing).autocast(DType::F16).progress(false).epochs(2);
        let mut trainer = trainer.checkpoint(folder.path().join("run")).checkpoint_every(1);
        assert_eq!(trainer.fit(&regression(8, 4)).unwrap().epochs.len(), 2);
        assert_eq!(model.layer.weight.tensor().to_vec(), before);
    }
}

#[test]
fn a_validation_loss_that_is_not_finite_is_an_error() {
    for input in [f32::NAN, 1e30] {
        let model = Linear::new(3, 1).to(Device::best());
        let mut optimizer = Sgd::new(model.parameters(), 0.01);
        let held = DataLoader::new(TensorDataset::new(Tensor::full([4, 3], input), Tensor::zeros([4, 1])), 2);
        let mut trainer = Trainer::new(&model, &mut optimizer, mse_loss).progress(false).epochs(3).validation(&held);
        assert!(trainer.fit(&regression(8, 4)).unwrap_err().to_string().contains("the validation loss became"));
    }
}

#[test]
fn a_loop_of_your_own_cannot_save_a_spoilt_model_over_a_good_one() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Linear::new(3, 1).to(Device::best()));
    let [run, best, other] = ["run", "best", "other"].map(|name| folder.path().join(name));
    let optimizer = Adam::new(model.parameters(), 0.05);
    let extra = |loss: f64| StateDict::from([("best_loss".to_owned(), Tensor::scalar(loss))]);
    let save_both =
        |loss| [Checkpoint::new(&model, &optimizer, 0).with("own", extra(loss)).save(&run), save(&model, &best)];
    assert!([1.0, f64::INFINITY].into_iter().flat_map(save_both).all(|outcome| outcome.is_ok()));
    let good = [&run, &best].map(|path| fs::read(path).unwrap());
    for value in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        init::constant(&model.weight, value);
        assert!(
            save_both(1.0).into_iter().all(|outcome| outcome.unwrap_err().to_string().contains("weight has become"))
        );
        assert_eq!([&run, &best].map(|path| fs::read(path).unwrap()), good);
        save(&model, &other).unwrap();
    }
    assert_close(&load_tensors(&other).unwrap()["weight"], &[f64::NEG_INFINITY; 3], 0.0);
}
