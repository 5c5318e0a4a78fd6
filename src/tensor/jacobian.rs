//! Derivatives of a function as a whole. Forward mode is the reverse of reverse mode, which is linear in what it is given.

use super::{Tensor, backward::pull_back, modes::Modes, tape::TapeNode, vmap::map};
use crate::{
    layout::joined,
    origin::{Origin, enter, require},
};

/// A Jacobian with this many times more rows than columns is built by columns.
const TALL: usize = 4;

/// Runs `body` with gradients. Its results stay tracked only if they lead to something that was so before.
fn differentiating<const N: usize>(body: impl FnOnce() -> [Tensor; N]) -> [Tensor; N] {
    let (start, is_tracking) = (TapeNode::next_sequence(), Modes::current().records_grad);
    let _modes = (Modes { records_grad: true, ..Modes::current() }.apply(), Modes::shield());
    body().map(|mut result| {
        result.tape.take_if(|node| !(is_tracking && node.leads_beyond(start)));
        result
    })
}

#[track_caller]
fn origin_of(op: &'static str, inputs: &[&Tensor]) -> Origin {
    let _op = enter(op);
    inputs.iter().for_each(|input| input.require_float());
    Origin::current()
}

/// The function from tangents of the inputs to that of the output.
fn push_forward(output: &Tensor, inputs: &[&Tensor]) -> impl Fn(&[Tensor]) -> Tensor + use<> {
    let cotangent = Tensor::zeros_like(output).variable(true);
    let gradients = pull_back(output, &cotangent, inputs);
    move |tangents| {
        let terms = gradients.iter().zip(tangents).map(|(gradient, tangent)| (gradient * tangent).sum());
        let total =
            terms.fold(Tensor::constant(0, &[], cotangent.dtype(), cotangent.device()), |total, term| total + term);
        pull_back(&total, &Tensor::ones_like(&total), &[&cotangent]).remove(0)
    }
}

/// `f` of the primals, and how fast it changes as they move along the tangents.
#[track_caller]
pub fn jvp(f: impl FnOnce(&[Tensor]) -> Tensor, primals: &[&Tensor], tangents: &[&Tensor]) -> (Tensor, Tensor) {
    let origin = origin_of("jvp", primals);
    {
        let (_origin, [at, along]) =
            (origin.resume(), [primals, tangents].map(|all| Vec::from_iter(all.iter().map(|x| x.shape()))));
        require!(at == along, "the tangents are {along:?}, but the primals are {at:?}");
    }
    let results = differentiating(|| {
        let inputs = Vec::from_iter(primals.iter().map(|primal| primal.variable(true)));
        let (output, _origin) = (f(&inputs), origin.resume());
        let tangent =
            push_forward(&output, &Vec::from_iter(&inputs))(&Vec::from_iter(tangents.iter().copied().cloned()));
        [output, tangent]
    });
    results.into()
}

/// The derivative of each element of `f(x)` by each of `x`, in the shape of the one followed by that of the other.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0, 2.0], [2]);
/// assert_eq!(jacobian(|x| x * x.sum(), &x).to_vec(), [4.0, 1.0, 2.0, 5.0]);
/// assert_eq!(hessian(|x| x.pow(3).sum(), &x).to_vec(), [6.0, 0.0, 0.0, 12.0]);
/// ```
#[track_caller]
pub fn jacobian(f: impl FnOnce(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    jacobian_for(origin_of("jacobian", &[x]), f, x)
}

/// The second derivatives of `f(x).sum()`, in the shape of `x` twice.
#[track_caller]
pub fn hessian(f: impl FnOnce(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    let origin = origin_of("hessian", &[x]);
    let gradient = |x: &Tensor| {
        let (output, _origin) = (f(x), origin.resume());
        pull_back(&output, &Tensor::ones_like(&output), &[x]).remove(0)
    };
    jacobian_for(origin, gradient, x)
}

fn jacobian_for(origin: Origin, f: impl FnOnce(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    let basis = |like: &Tensor| {
        let positions = Tensor::positions(like.numel(), like.device());
        [positions.unsqueeze(1).eq(&positions).to_dtype(like.dtype()).view(&joined(&[&[like.numel()], like.shape()]))]
    };
    let [matrix] = differentiating(|| {
        let x = x.variable(true);
        let (y, _origin) = (f(&x), origin.resume());
        let matrix = if y.numel() > TALL * x.numel() {
            let tangent = push_forward(&y, &[&x]);
            map(origin, &basis(&x), |unit| vec![tangent(unit)]).remove(0).movedim(0, -1)
        } else {
            map(origin, &basis(&y), |unit| pull_back(&y, &unit[0], &[&x])).remove(0)
        };
        [matrix.view(&joined(&[y.shape(), x.shape()]))]
    });
    matrix
}
