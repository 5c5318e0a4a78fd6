//! What a trainer does with one batch, and with the batches of one step.

use super::{Scores, Trainer, totals::Totals};
use crate::{
    Buffer, DType, Device, Loader, Pass, Result, Tensor, Tensors, autocast, clip_grad_norm,
    distributed::{ReduceOp, mixing_group_of},
    nn::{hooks_of, in_eval, with_condition},
    no_grad,
    origin::{enter, fail, require},
    runtime,
    tensor::{Count, counting},
};

impl<T: Tensors> Trainer<'_, T> {
    /// The scores on these samples, in eval mode and without gradients. Each part's mode is then put back.
    #[track_caller]
    pub fn evaluate(&self, loader: &(impl Loader<T> + ?Sized)) -> Result<Scores> {
        let mut totals = self.no_totals();
        let batches = self.in_evaluation(loader, |batch| {
            totals.make_room()?;
            drop(self.score(batch, &mut totals));
            runtime::step()
        })?;
        require_batches(Some(batches), "evaluate", "the loader");
        Ok(totals.sums()?.scores(&self.metrics))
    }

    /// The outputs for all these samples, in their order and on the CPU, likewise. Outputs that are shorter than another batch's
    /// are padded with zeros.
    #[track_caller]
    pub fn predict(&self, loader: &(impl Loader<T> + ?Sized)) -> Result<Tensor> {
        let mut all = Vec::new();
        let batches = self.in_evaluation(loader, |batch| {
            let outputs = autocast(self.precision, || (self.outputs)(batch));
            let Some(outputs) = outputs else { without_outputs("predict") };
            runtime::step_with(std::slice::from_ref(&outputs.value))?;
            // One behind, so that the device has the next batch meanwhile.
            all.last_mut().into_iter().for_each(|last: &mut Tensor| *last = last.to(Device::Cpu));
            all.push(outputs);
            Ok(())
        })?;
        require_batches(Some(batches), "predict", "the loader");
        let _op = enter("predict");
        let longest =
            |dim: usize| all.iter().filter_map(|outputs| outputs.shape().get(dim)).max().copied().unwrap_or(0);
        let padded = |outputs: &Tensor| {
            let amounts = (1..outputs.ndim()).rev().flat_map(|dim| [0, longest(dim) - outputs.size(dim)]);
            crate::pad(&outputs.to(Device::Cpu), Vec::from_iter(amounts), crate::PadMode::Constant(0.0))
        };
        let joined = Tensor::cat(&Vec::from_iter(all.iter().map(padded)), 0);
        runtime::start(std::slice::from_ref(&joined.value), 0).map(|()| joined)
    }

    /// Gives the number of batches.
    fn in_evaluation(
        &self,
        loader: &(impl Loader<T> + ?Sized),
        mut each: impl FnMut(&T) -> Result<()>,
    ) -> Result<usize> {
        let (mut batches, mut count) = (loader.source(self.device(), Pass::Evaluation).start(), 0);
        in_eval(self.model, || {
            while let Some(batch) = batches.try_next()? {
                no_grad(|| each(&batch))?;
                count += 1;
            }
            Ok(count)
        })
    }

    /// Adds a batch's scores to the totals, and gives its loss and the weight of that.
    fn score(&self, batch: &T, totals: &mut Totals) -> (Tensor, Count) {
        let samples = batch.parts().first().and_then(|first| first.shape().first()).copied().unwrap_or(1);
        let mut rest = None;
        let (loss, noted) = counting(|| rest.insert(autocast(self.precision, || (self.step)(batch))).loss.clone());
        let step = rest.expect("it has run");
        if step.scored.is_none() && !self.metrics.is_empty() {
            without_outputs("metric");
        }
        no_grad(|| {
            let mut count = step.weight.map(Count::Unknown).or(noted).unwrap_or(Count::Known(samples));
            // Such targets may hold more than labels, and what is left of the loss then counts.
            if step.scored.as_ref().is_some_and(|(_, targets)| targets.dtype().is_float()) && !count.is_positive() {
                let labels = count.tensor(loss.device());
                count = Count::Unknown(labels.masked_fill(&labels.eq(0).logical_and(loss.ne(0).any()), samples));
            }
            let scored = step.scored.as_ref().map(|(outputs, targets)| (outputs, targets));
            totals.add((loss.clone(), count.clone()), &self.metrics, scored, samples);
            (loss, count)
        })
    }

    /// Takes one step on these batches, and gives their mean loss. A batch with no labels that count leaves the model's
    /// `buffers` as they were. If all are such and it `may_skip`, no step is taken.
    pub(super) fn take_step(
        &mut self,
        batches: Vec<T>,
        totals: &mut Totals,
        buffers: &[Buffer],
        may_skip: bool,
    ) -> Result<Tensor> {
        self.optimizer.zero_grad();
        let (last, parameters, mut so_far) = (batches.len() - 1, self.optimizer.parameters(), None::<Accumulated>);
        // Gradients that are already mixed can only be scaled alike.
        let group = (last > 0).then(|| mixing_group_of(&parameters)).flatten();
        let common =
            |count: Tensor| group.as_ref().map_or(Ok(count.clone()), |group| group.all_reduce(&count, ReduceOp::Mean));
        for (at, batch) in batches.into_iter().enumerate() {
            totals.make_room()?;
            let earlier: Vec<Tensor> = buffers.iter().map(Buffer::tensor).collect();
            let (loss, count) = self.score(&batch, totals);
            let counts = (!count.is_positive()).then(|| count.tensor(loss.device()).ne(0));
            for (buffer, old) in buffers.iter().zip(earlier) {
                if let Some(counts) = counts.as_ref().filter(|_| buffer.tensor().value.sequence != old.value.sequence) {
                    buffer.set(counts.to(old.device()).if_else(buffer.tensor(), old));
                }
            }
            if last == 0 {
                if may_skip && matches!(count, Count::Known(0)) {
                    return runtime::step().map(|()| loss.detach());
                }
                self.backward(&loss);
                return self.descend(counts.filter(|_| may_skip), loss.detach());
            }
            let sums = match &mut so_far {
                Some(sums) => sums,
                none => none.insert(Accumulated::new(&common(count.tensor(loss.device()))?)),
            };
            self.backward(&sums.weigh(&loss, count));
            if at < last {
                let gradients = parameters.iter().filter_map(|parameter| Some(parameter.grad()?.value));
                runtime::step_with(&Vec::from_iter(gradients))?;
            }
        }
        let Accumulated { unit, count, loss } = so_far.expect("a step has batches");
        let total = common(count.tensor(loss.device()))?;
        if group.is_some() {
            hooks_of(&parameters).iter().try_for_each(|hook| hook.try_prepare())?;
        }
        let factor = total.eq(0).if_else(0.0, unit / &total);
        for (parameter, gradient) in parameters.iter().filter_map(|parameter| Some((parameter, parameter.grad()?))) {
            parameter.set_grad(Some((gradient.widened() * factor.to(gradient.device())).to_dtype(gradient.dtype())));
        }
        self.descend((may_skip && !count.is_positive()).then(|| total.ne(0)), loss * factor)
    }

    fn backward(&self, loss: &Tensor) {
        self.scaler.as_ref().map_or_else(|| loss.clone(), |scaler| scaler.scale(loss)).backward();
    }

    /// The update takes effect only if the `condition` turns out true.
    fn descend(&mut self, condition: Option<Tensor>, loss: Tensor) -> Result<Tensor> {
        if let Some(scaler) = &mut self.scaler {
            scaler.unscale(&self.optimizer);
        }
        if let Some(max_norm) = self.max_norm {
            let _ = clip_grad_norm(&self.optimizer.parameters(), max_norm);
        }
        with_condition(condition, || match &mut self.scaler {
            Some(scaler) => scaler.try_step(&mut self.optimizer).map(|()| scaler.update()),
            None => self.optimizer.try_step(),
        })?;
        Ok(loss)
    }
}

/// The batches of a step so far. Each loss is weighted by its count, as the total is known only at the end.
struct Accumulated {
    /// The count that has a weight of one, which keeps gradients in the range of one batch's.
    unit: Tensor,
    count: Count,
    loss: Tensor,
}

impl Accumulated {
    fn new(first: &Tensor) -> Accumulated {
        Accumulated { unit: first.clamp_min(1.0), count: Count::Known(0), loss: Tensor::scalar(0.0).to(first.device()) }
    }

    fn weigh(&mut self, loss: &Tensor, count: Count) -> Tensor {
        let weighted = loss * (count.tensor(loss.device()) / &self.unit);
        self.loss = &self.loss + weighted.detach().to_dtype(DType::F32).sum();
        self.count = self.count.clone().plus(count, loss.device());
        weighted
    }
}

fn without_outputs(op: &'static str) -> ! {
    let _op = enter(op);
    fail!("the step gives no outputs. Give them with `Step::outputs`")
}

#[track_caller]
pub(super) fn require_batches(batches: Option<usize>, op: &'static str, what: &str) {
    let _op = enter(op);
    require!(batches != Some(0), "{what} has no batches: it has no samples, or `drop_last` leaves them all out");
}
