//! Layers whose weight is computed from other parameters.

use super::{Buffer, Forward, Mode, Module, Param, Visitor};
use crate::{DType, Tensor, autocast, nn::hooks::Hooks, no_grad, normalize, origin::enter};

/// A layer that can run with another weight in place of its own. [`Linear`](super::Linear) and the convolutions are.
pub trait Weighted: Module {
    /// The dimension of the weight that counts the outputs.
    const OUTPUTS: usize = 0;

    /// Its own weight and bias.
    fn weight_and_bias(&self) -> (&Param, &Option<Param>);

    /// Applies the layer with this weight.
    #[track_caller]
    fn forward_with_weight(&self, x: &Tensor, weight: &Tensor) -> Tensor;
}

/// A layer whose weight is a length times a direction (Salimans and Kingma, 2016), as `nn.utils.weight_norm` makes it.
///
/// Its state is `weight_g`, `weight_v` and `bias`.
#[derive(Debug)]
pub struct WeightNorm<L> {
    layer: L,
    lengths: Param,
}

/// Of each slice along the first dimension.
#[track_caller]
fn lengths(weight: &Tensor) -> Tensor {
    weight.vector_norm_keepdim(2.0, Vec::from_iter(1..weight.ndim())).to_dtype(weight.dtype())
}

impl<L: Weighted> WeightNorm<L> {
    /// It starts by giving what the layer gave.
    #[track_caller]
    pub fn new(layer: L) -> WeightNorm<L> {
        let _op = enter("WeightNorm::new");
        WeightNorm { lengths: Param::new(lengths(&layer.weight_and_bias().0.tensor().detach())), layer }
    }

    /// The weight that it applies.
    #[track_caller]
    pub fn weight(&self) -> Tensor {
        let direction = self.layer.weight_and_bias().0.tensor();
        &direction * (self.lengths.tensor() / lengths(&direction))
    }

    /// The plain layer, with that weight.
    #[track_caller]
    pub fn remove(self) -> L {
        self.layer.weight_and_bias().0.replace(&self.weight());
        self.layer
    }
}

impl<L: Weighted> Module for WeightNorm<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let (weight, bias) = self.layer.weight_and_bias();
        visitor.child("bias", bias);
        visitor.child("weight_g", &self.lengths);
        visitor.child("weight_v", weight);
    }
}

impl<L: Weighted> Forward for WeightNorm<L> {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(self.layer.forward_with_weight(x, &self.weight()))
    }
}

/// A layer whose weight is divided by its greatest singular value (Miyato and others, 2018), as `nn.utils.spectral_norm` makes it.
///
/// In training, each call takes one step of the power method. Its state is `weight_orig`, `weight_u`, `weight_v` and `bias`.
#[derive(Debug)]
pub struct SpectralNorm<L> {
    layer: L,
    /// The estimates of the left and the right singular vector.
    vectors: [Buffer; 2],
    mode: Mode,
}

impl<L: Weighted> SpectralNorm<L> {
    /// So that the estimate is sound before any training, as in PyTorch's parametrization.
    const FIRST_STEPS: usize = 15;

    /// With estimates that start from random vectors.
    #[track_caller]
    pub fn new(layer: L) -> SpectralNorm<L> {
        let (_op, matrix) = (enter("SpectralNorm::new"), Self::matrix(&layer).detach());
        let start = [matrix.select(1, 0), matrix.select(0, 0)].map(|like| Tensor::randn_like(&like));
        let vectors = (0..Self::FIRST_STEPS).fold(start, |[u, _], _| power_step(&matrix, &u));
        crate::realize(&vectors.each_ref());
        SpectralNorm { layer, vectors: vectors.map(Buffer::new), mode: Mode::new() }
    }

    #[track_caller]
    fn matrix(layer: &L) -> Tensor {
        layer.weight_and_bias().0.tensor().movedim(L::OUTPUTS, 0).flatten(1, -1)
    }

    /// The weight, by the present estimates.
    #[track_caller]
    pub fn weight(&self) -> Tensor {
        let [u, v] = self.vectors.each_ref().map(Buffer::tensor);
        self.layer.weight_and_bias().0.tensor()
            / autocast(DType::F32, || u.matmul(&Self::matrix(&self.layer).matmul(&v)))
    }
}

fn power_step(matrix: &Tensor, u: &Tensor) -> [Tensor; 2] {
    autocast(DType::F32, || {
        let v = normalize(&u.matmul(matrix), 2.0, 0, 1e-12);
        [normalize(&matrix.matmul(&v), 2.0, 0, 1e-12), v]
    })
}

impl<L: Weighted> Module for SpectralNorm<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let (weight, bias) = self.layer.weight_and_bias();
        visitor.child("bias", bias);
        visitor.child("weight_orig", weight);
        visitor.child("weight_u", &self.vectors[0]);
        visitor.child("weight_v", &self.vectors[1]);
        visitor.child("mode", &self.mode);
    }
}

impl<L: Weighted> Forward for SpectralNorm<L> {
    fn forward(&self, x: &Tensor) -> Tensor {
        if self.mode.is_training() {
            let next = no_grad(|| power_step(&Self::matrix(&self.layer), &self.vectors[0].tensor()));
            self.vectors.iter().zip(next).for_each(|(vector, next)| vector.set(next));
        }
        Hooks::of(self.hook_key()).apply(self.layer.forward_with_weight(x, &self.weight()))
    }
}
