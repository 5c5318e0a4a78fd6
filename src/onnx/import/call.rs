//! One node with its inputs, as an op sees it. An op that is given something wrong calls `fail!`.

use super::{
    datum::{Datum, Place, integer},
    graph::{Attribute, Graph, Node},
};
use crate::{
    DType, Element, Tensor,
    dtype::{Number, Scalar},
    layout,
    onnx::proto,
    origin::{fail, require},
};

pub(super) struct Call<'a> {
    pub node: &'a Node,
    pub inputs: &'a [Option<Datum>],
    pub place: Place,
    pub is_training: bool,
    /// Runs a subgraph.
    pub run: &'a dyn Fn(&Graph, Vec<Datum>) -> Vec<Datum>,
}

impl Call<'_> {
    pub fn given(&self, input: usize) -> Option<&Datum> {
        self.inputs.get(input)?.as_ref()
    }

    pub fn datum(&self, input: usize) -> &Datum {
        self.given(input).unwrap_or_else(|| fail!("input {input} is missing"))
    }

    pub fn data(&self) -> Vec<Datum> {
        (0..self.inputs.len()).map(|input| self.datum(input).clone()).collect()
    }

    pub fn x(&self, input: usize) -> Tensor {
        self.datum(input).tensor(self.place)
    }

    pub fn optional(&self, input: usize) -> Option<Tensor> {
        self.given(input).map(|datum| datum.tensor(self.place))
    }

    /// There is at least one.
    pub fn all(&self) -> Vec<Tensor> {
        (0..self.inputs.len().max(1)).map(|input| self.x(input)).collect()
    }

    /// An input's elements. Here and below, one that is not on the host is waited for.
    pub fn integers(&self, input: usize) -> Option<Vec<i64>> {
        self.given(input).map(|datum| datum.numbers().iter().copied().map(integer).collect())
    }

    pub fn reals(&self, input: usize) -> Option<Vec<f64>> {
        self.given(input).map(|datum| datum.numbers().iter().copied().map(Number::to_f64).collect())
    }

    pub fn integer(&self, input: usize) -> Option<i64> {
        self.given(input).map(|datum| integer(datum.number()))
    }

    pub fn real(&self, input: usize) -> Option<f64> {
        self.given(input).map(|datum| datum.number().to_f64())
    }

    pub fn count(&self, input: usize) -> usize {
        size(integer(self.datum(input).number()))
    }

    pub fn sizes(&self, input: usize) -> Vec<usize> {
        let sizes: Vec<usize> =
            self.datum(input).numbers().iter().copied().map(|number| size(integer(number))).collect();
        require!(layout::is_addressable(&sizes), "the sizes {sizes:?} are too large");
        sizes
    }

    /// An input's only element, if the host has it.
    pub fn known(&self, input: usize) -> Option<Number> {
        self.given(input)?.host().filter(|host| host.numbers.len() == 1).map(|host| host.numbers[0])
    }

    /// What is an attribute in early opsets, and an input in later ones.
    pub fn setting(&self, name: &str, input: usize) -> Option<Vec<i64>> {
        self.ints(name).map(<[i64]>::to_vec).or_else(|| self.integers(input))
    }

    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(Option::is_some)
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.node.attributes.iter().find(|(own, _)| own == name).map(|(_, value)| value)
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.attribute(name).map(|value| if let Attribute::Ints(ints) = value { &ints[..] } else { mistyped(name) })
    }

    pub fn floats(&self, name: &str) -> Option<&[f64]> {
        self.attribute(name).map(|value| if let Attribute::Floats(all) = value { &all[..] } else { mistyped(name) })
    }

    pub fn texts(&self, name: &str) -> Option<&[String]> {
        self.attribute(name).map(|value| if let Attribute::Texts(all) = value { &all[..] } else { mistyped(name) })
    }

    pub fn graph(&self, name: &str) -> &Graph {
        if let Some(Attribute::Graph(graph)) = self.attribute(name) { graph } else { mistyped(name) }
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.ints(name).map_or(default, |ints| *only(ints, name))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    /// An attribute that must be there, and be at least one.
    pub fn positive(&self, name: &str) -> usize {
        let count = self.int(name, 0);
        require!((1..1 << 31).contains(&count), "the attribute {name} must be from 1 to 2^31, not {count}");
        count as usize
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.floats(name).map_or(default, |floats| *only(floats, name))
    }

    pub fn text<'a>(&'a self, name: &str, default: &'a str) -> &'a str {
        self.texts(name).map_or(default, |texts| only(texts, name).as_str())
    }

    /// As the file has it: see [`Place::dtype`].
    pub fn dtype(&self, name: &str) -> Option<DType> {
        let code = Some(self.int(name, 0)).filter(|&code| code != 0)?;
        Some(proto::dtype(code).unwrap_or_else(|what| fail!("{what} is unsupported")))
    }

    pub fn axis(&self, default: i64, rank: usize) -> usize {
        axis(self.int("axis", default), rank)
    }

    pub fn full(&self, shape: &[usize], number: impl Scalar, dtype: DType) -> Tensor {
        Place { float: None, ..self.place }.full(shape, number.to_number(), dtype)
    }

    /// `0..size`, followed by dimensions of size one.
    pub fn positions(&self, size: usize, trailing: usize) -> Tensor {
        require!(layout::is_addressable(&[size]), "{size} elements are too many");
        Tensor::positions(size, self.place.device).reshape([vec![size], vec![1; trailing]].concat())
    }

    pub fn upload<T: Element>(&self, data: Vec<T>, shape: &[usize]) -> Tensor {
        Tensor::from_data(data, shape).to(self.place.device)
    }
}

fn mistyped(name: &str) -> ! {
    fail!("the attribute {name} is missing or has the wrong type")
}

fn only<'a, T>(values: &'a [T], name: &str) -> &'a T {
    if let [value] = values { value } else { mistyped(name) }
}

pub(super) fn size(integer: i64) -> usize {
    integer.try_into().unwrap_or_else(|_| fail!("{integer} is not a size"))
}

/// A negative one counts from the end.
pub(super) fn axis(axis: i64, rank: usize) -> usize {
    require!((-(rank as i64)..rank as i64).contains(&axis), "{axis} is out of range for {rank} places");
    axis.rem_euclid(rank as i64) as usize
}

pub(super) fn axes(axes: &[i64], rank: usize) -> Vec<usize> {
    axes.iter().map(|&own| axis(own, rank)).collect()
}

/// The sizes of a tensor that must have `N` dimensions.
pub(super) fn dims<const N: usize>(x: &Tensor) -> [usize; N] {
    x.shape().try_into().unwrap_or_else(|_| fail!("{:?} must have {N} dimensions", x.shape()))
}

/// For a table that an op builds on the host, or a loop that it runs there.
pub(super) fn bounded(sizes: &[usize]) -> usize {
    const MOST: usize = 1 << 24;
    let count = sizes.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
    require!(count <= MOST, "{sizes:?} is past the limit of {MOST} elements for work on the host");
    layout::numel(sizes)
}
