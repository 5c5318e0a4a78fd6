//! Losses for a choice among classes.

use super::{Reduction, count::Count};
use crate::{
    dtype::DType,
    graph::Value,
    ir::op::Axes,
    layout::resized,
    origin::{fail, require, require_fraction},
    tensor::{Tensor, composite::composition},
};

loss! {
    /// The mean negative log-probability of each target class.
    ///
    /// The logits are `[classes]`, `[batch, classes]` or `[batch, classes, ..]`. The targets are integers in that shape
    /// without the classes, of which -100 is ignored, or else probabilities in the logits' shape.
    cross_entropy(logits, targets), CrossEntropyLoss {
        /// The target that counts for nothing.
        ignore_index: i64 = -100;
        /// The share of each target that is spread evenly over all classes.
        label_smoothing: f64 = 0.0;
        [
            /// A factor for each class. The mean over integer targets divides by the sum of their factors.
            weight;
        ]
    }
}

loss! {
    /// [`cross_entropy`] of log-probabilities and integer targets.
    nll_loss(input, targets), NllLoss {
        /// The target that counts for nothing.
        ignore_index: i64 = -100;
        [
            /// A factor for each class. The mean divides by the sum of the targets' factors.
            weight;
        ]
    }
}

impl CrossEntropyLoss {
    #[track_caller]
    fn compute(&self, logits: &Tensor, targets: &Tensor) -> Tensor {
        let smoothing = self.label_smoothing;
        require_fraction("label smoothing", smoothing);
        let is_plain = self.weight.is_none() && smoothing == 0.0 && self.reduction == Reduction::Mean;
        if is_plain && logits.numel() > 0 && !targets.dtype().is_float() {
            return mean_cross_entropy(logits, targets, self.ignore_index);
        }
        let mut scores = Scores::new(logits, targets, self.weight.as_ref());
        scores.log_probabilities = scores.log_probabilities.log_softmax(scores.dim);
        if targets.shape() == logits.shape() && targets.dtype().is_float() {
            return scores.against_probabilities(targets, smoothing, self.reduction);
        }
        scores.against_classes(targets, self.ignore_index, smoothing, self.reduction)
    }
}

impl NllLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, targets: &Tensor) -> Tensor {
        let scores = Scores::new(input, targets, self.weight.as_ref());
        scores.against_classes(targets, self.ignore_index, 0.0, self.reduction)
    }
}

/// The usual case, with a derivative of its own: that has a quarter of the nodes, and one sum fewer along each row.
#[track_caller]
fn mean_cross_entropy(logits: &Tensor, targets: &Tensor, ignored: i64) -> Tensor {
    let scores = Scores::new(&logits.detach(), targets, None);
    scores.check_classes(targets, ignored);
    let is_checked = targets.is_known_below(logits.size(scores.dim));
    let (wide, labels) = (&scores.log_probabilities, targets.to_dtype(DType::I64).unsqueeze(scores.dim));
    let counted = labels.ne(ignored);
    let classes = labels.only_where(&counted);
    let picked = LOG_SOFTMAX.apply(&[wide], wide.shape(), wide.dtype()).gather(scores.dim, &classes);
    let rule = move |g: &Tensor, [logits, classes, counted]: &[Tensor; 3]| {
        let checked = (!is_checked).then(|| classes.checked_for(logits.shape(), class_dim(logits)));
        MEAN_GRAD.apply(&[logits, checked.as_ref().unwrap_or(classes), counted, g], logits.shape(), g.dtype())
    };
    let mut mean = NEGATIVE_MEAN.apply(&[&picked, &counted], &[], wide.dtype());
    if Count::note(|| Count::of(targets, ignored, &counted)) {
        mean = mean.only_where(&counted.any());
    }
    mean.recorder().wrt(logits, [logits, &classes, &counted], rule).done().to_dtype(scores.dtype)
}

fn class_dim(logits: &Tensor) -> usize {
    usize::from(logits.ndim() > 1)
}

composition!(LOG_SOFTMAX, "log_softmax", |x| x[0].log_softmax(class_dim(&x[0])));
composition!(
    /// `(picked, counted)`
    NEGATIVE_MEAN,
    "mean",
    |x| -x[0].only_where(&x[1]).sum() / x[1].sum()
);
composition!(
    /// `(logits, classes, counted, gradient)`
    MEAN_GRAD,
    "cross_entropy gradient",
    |x| {
        let (logits, dim, share) = (x[0].widened(), class_dim(&x[0]), (&x[3] / x[2].sum()).only_where(&x[2]));
        let is_target = Tensor::new(Value::positions(logits.size(dim), dim, logits.ndim(), logits.device())).eq(&x[1]);
        logits.log_softmax(dim).quick_exp() * &share - share.only_where(&is_target)
    }
);

struct Scores {
    log_probabilities: Tensor,
    /// The dimension of the classes.
    dim: usize,
    /// Broadcasts with the log-probabilities.
    weight: Option<Tensor>,
    /// That of the loss.
    dtype: DType,
}

impl Scores {
    #[track_caller]
    fn new(input: &Tensor, targets: &Tensor, weight: Option<&Tensor>) -> Scores {
        input.require_float();
        input.require_same_device(targets);
        require!(input.ndim() > 0, "the input has no dimension of classes");
        let (dim, wide) = (class_dim(input), input.dtype().computed_in());
        let classes = input.shape()[dim];
        if let Some(weight) = weight {
            input.require_same_device(weight);
            require!(
                *weight.shape() == [classes],
                "the weight is {:?}, but there are {classes} classes",
                weight.shape()
            );
        }
        let weight = weight.map(|weight| weight.to_dtype(wide).view(&resized(&vec![1; input.ndim()], dim, classes)));
        Scores { log_probabilities: input.widened(), dim, weight, dtype: input.autocast_up_dtype() }
    }

    /// Each class's log-probability times its weight.
    #[track_caller]
    fn weighted(&self) -> Tensor {
        self.weight.iter().fold(self.log_probabilities.clone(), |scores, weight| scores * weight)
    }

    #[track_caller]
    fn against_probabilities(&self, targets: &Tensor, smoothing: f64, reduction: Reduction) -> Tensor {
        let mut targets = targets.to_dtype(self.log_probabilities.dtype());
        if smoothing > 0.0 {
            targets = &targets * (1.0 - smoothing) + smoothing / targets.size(self.dim) as f64;
        }
        reduction.apply(-(self.weighted() * targets).sum_dim(self.dim), self.dtype)
    }

    #[track_caller]
    fn against_classes(&self, labels: &Tensor, ignored: i64, smoothing: f64, reduction: Reduction) -> Tensor {
        let (dim, shape) = (self.dim, self.log_probabilities.shape());
        self.check_classes(labels, ignored);
        let targets = labels.to_dtype(DType::I64).unsqueeze(dim);
        let counted = targets.ne(ignored);
        let targets = targets.only_where(&counted);
        let weights = self.weight.as_ref().map(|weight| weight.broadcast(shape).gather(dim, &targets));
        let mut picked = self.weighted().gather(dim, &targets);
        if smoothing > 0.0 {
            picked = picked * (1.0 - smoothing) + self.weighted().sum_keepdim(dim) * (smoothing / shape[dim] as f64);
        }
        let picked = picked.only_where(&counted);
        if reduction != Reduction::Mean {
            Count::note(|| Count::of(labels, ignored, &counted).all_or_none(labels.numel()));
            return reduction.apply(-picked.without(Axes::one(dim)), self.dtype);
        }
        let mut count = weights.as_ref().map_or(counted.clone(), |weights| weights.only_where(&counted)).sum();
        let noted = || match weights {
            Some(_) => Count::Unknown(count.detach().to_dtype(DType::F32)),
            None => Count::of(labels, ignored, &counted),
        };
        if Count::note(noted) {
            count = count.masked_fill(&count.eq(0), 1);
        }
        (-picked.sum() / count).to_dtype(self.dtype)
    }

    #[track_caller]
    fn check_classes(&self, targets: &Tensor, ignored: i64) {
        let (dim, shape) = (self.dim, self.log_probabilities.shape());
        let (classes, expected) = (shape[dim], [&shape[..dim], &shape[dim + 1..]].concat());
        require!(
            targets.shape() == expected,
            "logits of {shape:?} have their classes in dimension {dim}, so the targets must be {expected:?}, not {:?}",
            targets.shape()
        );
        require!(
            targets.dtype().is_integer(),
            "the targets must be integers, not {}. Use `.to_dtype(DType::I64)`",
            targets.dtype()
        );
        let extremes = targets.value.known_range().into_iter().flat_map(|(least, most)| [least, most]);
        if let Some(bad) = { extremes }.find(|&target| target != ignored && !(0..classes as i64).contains(&target)) {
            fail!("target {bad} is out of range for {classes} classes");
        }
    }
}
