//! `vmap` against a loop, and Jacobians against one gradient after another.

use crate::support::*;
use oxyfuse::prelude::*;

fn drawn(shape: &[usize], seed: u64) -> Tensor {
    noise(shape, seed).to_dtype(DType::F32).to(Device::best()).with_grad()
}

type Function<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Tensor;

fn looped(f: Function<'_>, x: &Tensor, y: &Tensor) -> Tensor {
    Tensor::stack(&Vec::from_iter(x.unbind(0).iter().zip(y.unbind(0)).map(|(x, y)| f(x, &y))), 0)
}

#[test]
fn a_mapped_function_gives_the_values_and_gradients_of_a_loop() {
    let (x, y, w) = (drawn(&[3, 4, 4], 1), drawn(&[3, 4], 2), drawn(&[4, 4], 3));
    let (image, filters) = (|x: &Tensor| x.reshape([1, 2, 2, 4]), |w: &Tensor| w.reshape([2, 2, 2, 2]));
    let (heads, experts) = (|x: &Tensor| x.reshape([2, 4, 2]), vector(&[1i64, 4]));
    let functions: [Function<'_>; 16] = [
        &|x, y| (x * y + w.exp()).t().flip(0).slice((1.., (..).by(2))).softmax(0),
        &|x, y| linear(x, &w, Some(&w.select(0, 0))).gelu() + linear(&w, x, Some(y)),
        &|x, y| w.matmul(x).matmul(y) + x.matmul(x).sum_dim(0),
        &|x, y| x.index_select(1, &y.argsort(0)).cumsum(0) + w.slice(y.argmax()),
        &|x, y| w.scatter_add(0, &x.argsort(1), x).slice_assign(1, y),
        &|x, y| Tensor::cat(&[x, &w, &y.expand((2, 4))], 0).median_dim(0).0,
        &|x, _| conv2d(&image(x), &filters(&w), None, ConvOptions::new().padding(1)),
        &|x, _| {
            max_pool2d(&conv2d(&image(&w), &filters(x), None, ConvOptions::new().padding(1)), 2, MaxPoolOptions::new())
        },
        &|x, _| scaled_dot_product_attention(&heads(x), &heads(&w), &heads(x), AttentionOptions::new().causal(true)),
        &|x, y| scaled_dot_product_attention(x, &w, &w, AttentionOptions::new().mask(&y.gt(-0.5))),
        &|x, y| {
            scan([y.clone()], [x], ScanOptions::new().reverse(true), |[h], [x]| ([(h.matmul(&w) + x).tanh()], [h])).1[0]
                .clone()
        },
        &|x, y| checkpoint(|| layer_norm(&x.matmul(&w), [4], Some(y), None, 1e-5).sin()),
        &|x, _| grouped_matmul(x, &w.reshape([2, 4, 2]), &experts),
        &|x, y| vmap(|row| vec![(&row[0] * y).matmul(&w)], &[x]).remove(0).rfft(FftOptions::new()),
        &|_, y| jacobian(|y| y.matmul(&w).tanh(), y),
        &|_, _| w.clone(),
    ];
    for (at, f) in functions.into_iter().enumerate() {
        println!("function {at}");
        let results = [vmap(|sample| vec![f(&sample[0], &sample[1])], &[&x, &y]).remove(0), looped(f, &x, &y)];
        assert_same(&results[0], &results[1], 1e-5);
        let gradients = results
            .each_ref()
            .map(|result| no_grad(|| grad(result, &[&w])).into_iter().chain(grad(&result.sin(), &[&x, &y, &w])));
        let [mapped, expected] = gradients.map(|all| Tensor::cat(&Vec::from_iter(all.map(|x| x.flatten(0, -1))), 0));
        assert_same(&mapped, &expected, 1e-4);
        if at < 3 {
            assert_same(&grad(&mapped.square(), &[&w])[0], &grad(&expected.square(), &[&w])[0], 1e-3);
        }
    }
}

#[test]
fn each_samples_gradients_take_the_launches_of_one_batch() {
    let model = Sequential::new()
        .add(Conv2d::new(1, 3, 3))
        .add(Relu)
        .add(Flatten::new())
        .add(Linear::new(27, 4))
        .to(Device::best());
    let weights = Vec::from_iter(model.parameters().iter().map(Param::tensor));
    let gradients = |x: &Tensor, label: &Tensor| {
        grad(&cross_entropy(&model.forward(&x.unsqueeze(0)), &label.unsqueeze(0)), &Vec::from_iter(&weights))
    };
    let batch =
        |size: usize| [drawn(&[size, 1, 5, 5], 1).detach(), Tensor::arange(0, size, 1).remainder(4).to(Device::best())];
    let mapped = |[x, labels]: &[Tensor; 2]| vmap(|sample| gradients(&sample[0], &sample[1]), &[x, labels]);
    let few = batch(3);
    for (at, all) in mapped(&few).iter().enumerate() {
        assert_same(all, &looped(&|x, label| gradients(x, label).remove(at), &few[0], &few[1]), 1e-5);
    }
    assert!(explain(&Vec::from_iter(&mapped(&batch(128)))).launches() < 30);
}

#[test]
fn each_sample_draws_its_own_numbers_and_keeps_them_for_its_gradient() {
    let x = Tensor::ones([4, 3, 64]).to(Device::best()).with_grad();
    let y = vmap(|rows| vmap(|row| vec![dropout(&row[0], 0.5, true)], &[&rows[0]]), &[&x]).remove(0);
    let rows = y.to_vec();
    assert_eq!(rows.chunks(64).map(|row| format!("{row:?}")).collect::<std::collections::BTreeSet<_>>().len(), 12);
    y.sum().backward();
    assert_eq!(x.grad().unwrap().to_vec(), rows);
    // A Jacobian's rows are of one draw, even if that is redone.
    let mut output = None;
    let matrix = jacobian(|x| output.insert(checkpoint(|| dropout(x, 0.5, true) * x)).clone(), &x.slice((0, 0)));
    assert_same(&matrix, &(output.unwrap() * 2.0).diag(0), 0.0);
}

#[test]
fn what_one_sample_cannot_do_is_refused() {
    let (x, norm) = (drawn(&[3, 2, 4], 1), BatchNorm1d::new(4).to(Device::best()));
    assert!(panic_of(|| vmap(|x| vec![&x[0] * x[0].sum().item()], &[&x])).contains("is given a stand-in"));
    assert!(panic_of(|| vmap(|x| vec![norm.forward(&x[0])], &[&x])).contains("a buffer was set"));
    assert_eq!(norm.state_dict()["running_mean"].to_vec(), [0.0; 4]);
    assert!(panic_of(|| vmap(|x| x.to_vec(), &[&x, &x.t().select(0, 0)])).contains("differ in their first size"));
}

#[test]
fn jacobians_tangents_and_hessians_agree_with_gradients() {
    let (x, along) = (drawn(&[5, 1, 2], 1).detach(), drawn(&[5, 1, 2], 2).detach());
    let (lstm, w) = (Lstm::new(2, 2).to(Device::best()), drawn(&[2, 9], 3));
    let functions: [&dyn Fn(&Tensor) -> Tensor; 2] = [&|x| lstm.forward(x), &|x| x.cumsum(0).matmul(&w).silu()];
    for f in functions {
        let by_rows = |f: &dyn Fn(&Tensor) -> Tensor| {
            let x = x.with_grad();
            Tensor::stack(
                &Vec::from_iter(f(&x).flatten(0, -1).unbind(0).iter().map(|y| grad(y, &[&x])[0].flatten(0, -1))),
                0,
            )
        };
        let (matrix, expected) = (jacobian(f, &x), by_rows(f));
        assert_eq!(matrix.shape(), [f(&x).shape(), x.shape()].concat());
        assert_same(&matrix.reshape((-1, 10)), &expected, 1e-5);
        assert_same(&grad(&matrix.square(), &[&w])[0], &grad(&expected.square(), &[&w])[0], 1e-4);
        let (_, tangent) = no_grad(|| jvp(|x| f(&x[0]), &[&x], &[&along]));
        assert_same(&tangent.flatten(0, -1), &expected.matmul(&along.flatten(0, -1)), 1e-5);
        assert_same(&hessian(f, &x).reshape([10, 10]), &by_rows(&|x| grad(&f(x), &[x]).remove(0)), 1e-4);
    }
    assert!(!jacobian(Tensor::sin, &x).requires_grad());
}
