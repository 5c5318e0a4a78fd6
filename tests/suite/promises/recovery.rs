//! After a lack of memory or a bad index, a run goes on as if that batch had never come.

use super::*;

const WIDTH: usize = 512;
const ROWS: usize = 16;
/// Enough for a library's workspace.
const ROOM: usize = 112 << 20;

/// One layer's activations exceed `ROOM`. On wgpu they must still fit a binding, or that is the error.
fn too_many_rows() -> usize {
    (if matches!(Device::best(), Device::Wgpu(_)) { 120 << 20 } else { 512 << 20 }) / (4 * WIDTH)
}

struct Run {
    model: Sequential,
    optimizer: Box<dyn Optimizer>,
    scaler: Option<GradScaler>,
    /// State that is replaced by a value that does not depend on the old one.
    latest_loss: Buffer,
}

impl Run {
    fn new<O: Optimizer + 'static>(optimizer: impl Fn(&Sequential) -> O) -> Run {
        let model = classifier(WIDTH, 1).to(Device::best());
        Run {
            optimizer: Box::new(optimizer(&model)),
            model,
            scaler: None,
            latest_loss: Buffer::new(tensor(&[0.0], [])),
        }
    }

    fn forward(&self, (x, labels): (Tensor, Tensor)) -> Tensor {
        let loss = cross_entropy(&self.model.forward(&x), &labels);
        self.latest_loss.set(loss.clone());
        loss
    }

    fn learn(&mut self, loss: &Tensor) -> Result<()> {
        self.optimizer.zero_grad();
        let Some(scaler) = &mut self.scaler else {
            loss.backward();
            return self.optimizer.try_step();
        };
        scaler.scale(loss).backward();
        scaler.try_step(&mut self.optimizer)?;
        // Both changes belong to this step, though it is the next that computes them.
        scaler.update();
        let last = self.model.parameters().pop().unwrap();
        last.set(last.tensor() * 0.5);
        Ok(())
    }

    fn step(&mut self, batch: (Tensor, Tensor)) -> Result<Tensor> {
        let loss = self.forward(batch);
        self.learn(&loss).map(|()| loss)
    }

    fn losses(&mut self, steps: std::ops::Range<usize>) -> Vec<f64> {
        steps.map(|step| self.step(batch(ROWS, step, Device::best())).unwrap().item()).collect()
    }

    /// All its state, by way of a file.
    fn saved(&self) -> StateDict {
        let mut rest = self.scaler.as_ref().map(GradScaler::state_dict).unwrap_or_default();
        rest.insert("latest_loss".to_owned(), self.latest_loss.tensor());
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.safetensors");
        Checkpoint::new(&self.model, &self.optimizer, 0).with("rest", rest).save(&path).unwrap();
        load_tensors(&path).unwrap().into_iter().filter(|(name, _)| !name.starts_with("checkpoint.")).collect()
    }

    fn assert_same_state(&self, other: &Run) {
        let (actual, expected) = (self.saved(), other.saved());
        assert!(actual.keys().eq(expected.keys()));
        for (name, value) in &expected {
            let gaps = actual[name].to_data::<f64>().into_iter().zip(value.to_data::<f64>());
            let wrong = { gaps }.find(|(a, b)| (a - b).is_nan() || (a - b).abs() > 1e-4 * b.abs().max(1.0));
            assert_eq!(wrong, None, "in {name}");
        }
    }
}

/// Views of a small batch, so that only the activations need memory.
fn vast_batch(rows: usize) -> (Tensor, Tensor) {
    let (x, labels) = batch(ROWS, 99, Device::best());
    (x.expand((rows / ROWS, ROWS, FEATURES)).flatten(0, 1), labels.expand((rows / ROWS, ROWS)).flatten(0, 1))
}

/// Holds a run that meets the `mishap` to one that does not. It comes before the first step, and among replayed ones.
fn assert_recovers(start: impl Fn() -> Run, mut mishap: impl FnMut(&mut Run)) {
    let (mut run, mut twin) = (start(), start());
    for steps in [0..6, 6..12] {
        mishap(&mut run);
        run.assert_same_state(&twin);
        assert_close(&Tensor::from_data(run.losses(steps.clone()), [6]), &twin.losses(steps), 1e-4);
    }
    run.assert_same_state(&twin);
}

/// The limit stays, so what follows must fit in it too.
fn limit_memory() -> usize {
    let limit = Device::best().stats().bytes_in_use + ROOM;
    Device::best().set_memory_limit(Some(limit));
    limit
}

#[track_caller]
fn assert_gives_the_sizes(error: &Error, rows: usize, expected_limit: Option<usize>) {
    let &Error::OutOfMemory { device, requested, in_use, limit, .. } = error else { panic!("{error}") };
    assert!(device == Device::best() && requested >= 4 * rows * WIDTH && limit == expected_limit, "{error}");
    let sizes = format!("{requested} bytes were asked for with {in_use} in use");
    for part in [&sizes, "at tests/suite/promises/recovery.rs:", &rows.to_string()] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

fn step_past_the_limit(run: &mut Run) {
    let limit = limit_memory();
    assert_gives_the_sizes(&run.step(vast_batch(too_many_rows())).unwrap_err(), too_many_rows(), Some(limit));
}

#[test]
fn a_step_past_the_memory_limit_leaves_no_trace() {
    alone(FUSED, || {
        assert_recovers(|| Run::new(adam), step_past_the_limit);
        let sgd = |model: &Sequential| Sgd::new(model.parameters(), 0.05).momentum(0.9);
        assert_recovers(|| Run::new(|model| Ema::new(Lookahead::new(sgd(model)).k(4), 0.9)), step_past_the_limit);
    });
}

#[test]
#[ignore = "needs a CUDA GPU with less than 256 GiB"]
fn a_step_that_is_larger_than_the_gpu_leaves_no_trace() {
    // The host may promise memory that it does not have, and then kill the process.
    assert!(matches!(Device::best(), Device::Cuda(_)), "this needs a CUDA GPU");
    alone(FUSED, || {
        let rows = (256 << 30) / (4 * WIDTH);
        let mishap = |run: &mut Run| assert_gives_the_sizes(&run.step(vast_batch(rows)).unwrap_err(), rows, None);
        assert_recovers(|| Run::new(adam), mishap);
    });
}

#[test]
fn a_failed_step_keeps_what_was_changed_after_the_step_before() {
    alone(FUSED, || assert_recovers(|| Run { scaler: Some(GradScaler::new()), ..Run::new(adam) }, step_past_the_limit));
}

#[test]
fn a_read_past_the_memory_limit_in_mid_step_leaves_no_trace() {
    alone(FUSED, || {
        let mishap = |run: &mut Run| {
            let (limit, loss) = (limit_memory(), run.forward(vast_batch(too_many_rows())));
            assert_gives_the_sizes(&loss.try_to_data::<f32>().unwrap_err(), too_many_rows(), Some(limit));
        };
        assert_recovers(|| Run::new(adam), mishap);
    });
}

#[test]
fn a_step_whose_second_batch_is_past_the_memory_limit_keeps_only_the_statistics_of_the_first() {
    alone(FUSED, || {
        let (mut run, mut twin) = (Run::new(adam), Run::new(adam));
        limit_memory();
        for (x, labels) in [batch(ROWS, 0, Device::best()), vast_batch(too_many_rows())] {
            cross_entropy(&run.model.forward(&x), &labels).backward();
        }
        assert!(matches!(run.optimizer.try_step(), Err(Error::OutOfMemory { .. })));
        drop(twin.model.forward(&batch(ROWS, 0, Device::best()).0));
        run.assert_same_state(&twin);
        assert_close(&Tensor::from_data(run.losses(0..6), [6]), &twin.losses(0..6), 1e-4);
    });
}

#[test]
fn a_batch_with_no_room_on_the_device_fails_its_step() {
    alone(FUSED, || {
        let mishap = |run: &mut Run| {
            let (device, rows) = (Device::best(), 2 * ROWS);
            device.set_memory_limit(Some(1));
            let too_large = batch(rows, 0, device);
            device.set_memory_limit(None);
            let error = run.step(too_large).unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested >= 8 * rows), "{error}");
        };
        assert_recovers(|| Run::new(adam), mishap);
    });
}

#[test]
fn a_running_loss_that_took_in_a_failed_batch_holds_up_no_later_step() {
    alone(FUSED, || {
        let (mut run, device) = (Run::new(adam), Device::best());
        limit_memory();
        let (mut total, mut plans) = (tensor(&[0.0], []), Vec::new());
        for step in 0..12 {
            let loss = run.forward(if step == 2 { vast_batch(too_many_rows()) } else { batch(ROWS, step, device) });
            total += loss.detach();
            assert_eq!(run.learn(&loss).is_err(), step == 2, "in step {step}");
            plans.push(device.stats().plans_built);
        }
        assert_eq!(plans[7], plans[11]);
        assert!(matches!(total.try_to_data::<f32>(), Err(Error::OutOfMemory { .. })));
    });
}

#[test]
fn a_bad_label_from_the_host_names_its_line_and_training_goes_on() {
    let mut run = Run::new(adam);
    let first = run.losses(0..6)[0];
    for bad in [-1, CLASSES as i64] {
        let (logits, labels) = (run.model.forward(&batch(2, 0, Device::best()).0), vector(&[0, bad]));
        let message = panic_of(|| cross_entropy(&logits, &labels));
        assert_eq!(message, format!("cross_entropy: target {bad} is out of range for 4 classes"));
    }
    assert!(run.losses(0..1)[0] < first);
}

/// A batch with one bad label, which only the device sees.
fn mislabelled(label: i64) -> (Tensor, Tensor) {
    let (x, labels) = batch(ROWS, 0, Device::best());
    (x, labels.slice_assign(3, vector(&[label]).sum()))
}

/// A batch whose inputs are gathered with a bad index, so that its statistics fail too.
fn misgathered() -> (Tensor, Tensor) {
    let (x, labels) = batch(ROWS, 0, Device::best());
    (x.index_select(0, &(Tensor::arange(0, ROWS, 1).to(x.device()) + 1)), labels)
}

#[test]
fn a_step_on_a_loss_that_was_read_as_a_bad_index_leaves_no_trace() {
    alone(FUSED, || {
        let mishap = |run: &mut Run, batch| {
            let loss = run.forward(batch);
            assert!(matches!(loss.try_to_data::<f32>(), Err(Error::IndexOutOfRange { .. })));
            assert!(matches!(run.learn(&loss), Err(Error::IndexOutOfRange { .. })));
        };
        assert_recovers(|| Run::new(adam), |run| mishap(run, misgathered()));
        let skip = |run: &mut Run| assert!(run.forward(misgathered()).try_to_data::<f32>().is_err());
        assert_recovers(|| Run::new(adam), skip);
    });
}

#[test]
fn on_the_cpu_a_step_with_a_bad_index_leaves_no_trace() {
    alone(&[FUSED, &[("OXYFUSE_DEVICE", "cpu")]].concat(), || {
        let scaled = || Run { scaler: Some(GradScaler::new()), ..Run::new(adam) };
        for batch in [|| mislabelled(CLASSES as i64), misgathered] {
            let mishap = |run: &mut Run| assert!(matches!(run.step(batch()), Err(Error::IndexOutOfRange { .. })));
            assert_recovers(|| Run::new(adam), mishap);
            assert_recovers(scaled, mishap);
        }
    });
}

/// On a GPU the weights are overwritten before the host hears of the label.
#[test]
fn a_bad_label_in_a_replayed_step_names_its_line_saves_nothing_and_a_load_recovers() {
    alone(FUSED, || {
        let start = || Run { scaler: Some(GradScaler::new()), ..Run::new(adam) };
        let (mut run, mut twin, folder) = (start(), start(), tempfile::tempdir().unwrap());
        let path = folder.path().join("run.safetensors");
        let save = |run: &Run| {
            let checkpoint = Checkpoint::new(&run.model, &run.optimizer, 0);
            checkpoint.with("scaler", run.scaler.as_ref().unwrap().state_dict()).save(&path)
        };
        for (round, label) in [CLASSES as i64, -1, 1 << 40].into_iter().enumerate() {
            let steps = 6 * round..6 * round + 6;
            assert_close(&Tensor::from_data(run.losses(steps.clone()), [6]), &twin.losses(steps), 1e-4);
            save(&run).unwrap();
            let good = std::fs::read(&path).unwrap();

            let (x, labels) = mislabelled(label);
            let (loss, line) = (cross_entropy(&run.model.forward(&x), &labels), line!());
            let mut outcome = run.learn(&loss);
            for step in 0..2 {
                outcome = outcome.and_then(|()| run.step(batch(ROWS, step, Device::best())).map(drop));
            }
            let message = outcome.unwrap_err().to_string();
            assert!(message.starts_with(&format!("cross_entropy at {}:{line}:", file!())), "{message}");
            assert!(message.ends_with("is out of range for a dimension of size 4"), "{message}");
            assert!(label == 1 << 40 || message.contains(&format!("index {label} ")), "{message}");

            if Device::best() != Device::Cpu {
                assert!(matches!(save(&run), Err(Error::IndexOutOfRange { .. })));
                assert!(matches!(run.step(batch(ROWS, 0, Device::best())), Err(Error::IndexOutOfRange { .. })));
                assert_eq!(std::fs::read(&path).unwrap(), good);
            }
            let checkpoint = Checkpoint::load(&path).unwrap();
            checkpoint.restore(&run.model, &mut run.optimizer).unwrap();
            run.scaler.as_mut().unwrap().load_state_dict(&checkpoint.get("scaler").unwrap()).unwrap();
        }
        run.losses(0..1);
        twin.losses(0..1);
        run.assert_same_state(&twin);
        Device::best().synchronize().unwrap();
    });
}
