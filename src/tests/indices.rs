//! Random index expressions, which need a list of selections that is not known when the test is compiled.

use crate::{
    prelude::*,
    tensor::arguments::{Selection, sealed},
};
use serde_json::Value;
use smallvec::SmallVec;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Clone, Copy)]
struct Described<'a>(&'a [Value]);

fn numbers(list: &Value) -> Vec<i64> {
    list.as_array().unwrap().iter().map(|number| number.as_i64().unwrap_or(i64::from(number == true))).collect()
}

impl sealed::Ranges for Described<'_> {
    fn selections(&self) -> SmallVec<[Selection; 6]> {
        let selection = |item: &Value| match item {
            Value::Number(at) => Selection::At(at.as_i64().unwrap()),
            Value::Array(range) => Selection::Between(range[0].as_i64(), range[1].as_i64(), range[2].as_i64().unwrap()),
            Value::String(word) if word == "new" => Selection::NewAxis,
            Value::String(_) => Selection::Ellipsis,
            _ => {
                let all = numbers(&item["numbers"]);
                let index = Tensor::from_slice(&all, [all.len()]).reshape(numbers(&item["shape"]));
                Selection::Tensor(if item["numbers"][0].is_boolean() { index.gt(0) } else { index }.to(Device::best()))
            }
        };
        self.0.iter().map(selection).collect()
    }
}

/// `scripts/ops_reference.py` wrote them.
#[test]
fn random_indices_take_what_numpy_takes_with_pytorchs_gradients() {
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read("tests/fixtures/indices.json").unwrap()).unwrap();
    let x = Tensor::arange(0.0, 72.0, 1.0).reshape([3, 4, 2, 3]).to(Device::best()).with_grad();
    for case in cases {
        let (index, name) = (Described(case["index"].as_array().unwrap()), &case["index"]);
        if case["shape"].is_null() {
            assert!(catch_unwind(AssertUnwindSafe(|| x.slice(index))).is_err(), "{name}");
            continue;
        }
        let (part, gradient) = (x.slice(index), numbers(&case["grad"]));
        assert_eq!(Vec::from_iter(part.shape().iter().map(|&size| size as i64)), numbers(&case["shape"]), "{name}");
        assert_eq!(part.to_data::<i64>(), numbers(&case["places"]), "{name}");
        let weights =
            Tensor::arange(0, part.numel(), 1).remainder(7).reshape(part.shape()).to_dtype(DType::F32).to(x.device());
        assert_eq!(grad(&(&part * &weights), &[&x])[0].to_data::<i64>(), gradient, "{name}");
        assert_eq!(Tensor::zeros_like(&x).slice_add(index, weights).to_data::<i64>(), gradient, "{name}");
        let marked = Vec::from_iter((0..72).map(|at| if numbers(&case["places"]).contains(&at) { -at } else { at }));
        assert_eq!(x.slice_assign(index, -part).to_data::<i64>(), marked, "{name}");
    }
}
