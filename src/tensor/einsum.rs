//! Einstein summation, as diagonals, sums and batched matmuls.

use super::{Tensor, modes::Modes};
use crate::{
    ir::op::Axes,
    layout::{self, Sizes},
    origin::{enter, fail, require},
};
use std::{borrow::Borrow, collections::BTreeMap, fmt};

/// The name of a dimension. They sort as an implicit output lists them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One that `...` stands for, counted from the end: the last is -1.
    Elided(isize),
    Letter(char),
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Label::Elided(_) => f.write_str("..."),
            Label::Letter(letter) => letter.fmt(f),
        }
    }
}

/// A tensor with a label on each dimension.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Multiplies the operands, whose dimensions the equation names, and sums over the names that the output lacks.
    ///
    /// Without `->`, the output has the names that occur once, in alphabetical order. `...` stands for any further
    /// dimensions, and sizes of one broadcast. Operands are contracted from left to right.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// let (q, k) = (Tensor::ones([2, 5, 8]), Tensor::ones([2, 7, 8]));
    /// assert_eq!(Tensor::einsum("bqd,bkd->bqk", &[&q, &k]).shape(), [2, 5, 7]);
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl Borrow<Tensor>]) -> Tensor {
        let (_op, equation) = (enter("einsum"), equation.replace(' ', ""));
        let (inputs, output) =
            equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
        let named = inputs.split(',').count();
        require!(named == operands.len(), "`{equation}` names {named} operands, but there are {}", operands.len());
        let mut terms = Vec::new();
        for (subscripts, operand) in inputs.split(',').zip(operands.iter().map(Borrow::borrow)) {
            operands[0].borrow().require_same_device(operand);
            let labels = labels(subscripts, operand.ndim().saturating_sub(subscripts.replace("...", "").len()));
            require!(
                labels.len() == operand.ndim(),
                "`{subscripts}` does not name each dimension of {:?}",
                operand.shape()
            );
            terms.push(Term { tensor: operand.autocast_down().into_owned(), labels });
        }
        let sizes = sizes(&terms);
        let output = output_labels(output, &terms, &sizes);

        let _exact = Modes { autocast: None, ..Modes::current() }.apply();
        let mut rest = Vec::new();
        for term in terms.into_iter().rev() {
            rest.push(term.diagonalized().without_broadcasts(&sizes));
        }
        let mut product = rest.pop().expect("an equation names at least one operand");
        while let Some(next) = rest.pop() {
            let needed: Vec<Label> = rest.iter().flat_map(|term| &term.labels).chain(&output).copied().collect();
            product = product.contracted(next, &needed, &sizes);
        }
        product.summed(|label| !output.contains(label)).ordered(&output)
    }
}

/// The labels of one operand or of the output, where `...` stands for `elided` dimensions.
#[track_caller]
fn labels(subscripts: &str, elided: usize) -> Vec<Label> {
    let (before, elided, after) =
        subscripts.split_once("...").map_or((subscripts, 0, ""), |(before, after)| (before, elided, after));
    require!(
        before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()),
        "`{subscripts}` may have only the letters a-z and A-Z, and one `...`"
    );
    let elided = (-(elided as isize)..0).map(Label::Elided);
    before.chars().map(Label::Letter).chain(elided).chain(after.chars().map(Label::Letter)).collect()
}

#[track_caller]
fn sizes(terms: &[Term]) -> BTreeMap<Label, usize> {
    let mut sizes = BTreeMap::new();
    for term in terms {
        for (&label, &size) in term.labels.iter().zip(term.tensor.shape()) {
            let known = sizes.entry(label).or_insert(1);
            require!(
                size == 1 || *known == 1 || size == *known,
                "`{label}` has size {size} in {:?}, but {known} before that",
                term.tensor.shape()
            );
            if size != 1 {
                *known = size;
            }
        }
    }
    sizes
}

#[track_caller]
fn output_labels(subscripts: Option<&str>, terms: &[Term], sizes: &BTreeMap<Label, usize>) -> Vec<Label> {
    let is_elided = |label: &Label| matches!(label, Label::Elided(_));
    let Some(subscripts) = subscripts else {
        let uses = |label: &Label| terms.iter().flat_map(|term| &term.labels).filter(|&used| used == label).count();
        return sizes.keys().copied().filter(|label| is_elided(label) || uses(label) == 1).collect();
    };
    let output = labels(subscripts, sizes.keys().copied().filter(is_elided).count());
    for (at, label) in output.iter().enumerate() {
        require!(sizes.contains_key(label), "the output has `{label}`, which no operand has");
        require!(!output[..at].contains(label), "the output has `{label}` twice");
    }
    output
}

impl Term {
    fn place(&self, label: &Label) -> usize {
        self.labels.iter().position(|own| own == label).expect("the term has the label")
    }

    fn axes(&self, is_chosen: impl Fn(usize, &Label) -> bool) -> Axes {
        self.labels.iter().enumerate().filter(|(dim, label)| is_chosen(*dim, label)).map(|(dim, _)| dim).collect()
    }

    /// Drops dimensions of size one.
    #[track_caller]
    fn without(&self, axes: Axes) -> Term {
        let kept = self.labels.iter().enumerate().filter(|(dim, _)| !axes.contains(*dim));
        Term { tensor: self.tensor.without(axes), labels: kept.map(|(_, &label)| label).collect() }
    }

    /// With no label twice.
    #[track_caller]
    fn diagonalized(mut self) -> Term {
        while let Some(second) = (0..self.labels.len()).find(|&dim| self.place(&self.labels[dim]) < dim) {
            let (label, shape) = (self.labels[second], self.tensor.shape());
            let first = self.place(&label);
            if shape[first] != shape[second] {
                fail!("`{label}` names dimensions {first} and {second} of {shape:?}, whose sizes differ");
            }
            self.tensor = self.tensor.diagonal(0, first, second);
            self.labels.remove(second);
            self.labels.remove(first);
            self.labels.push(label);
        }
        self
    }

    /// A term is constant along a dimension that it lacks, just as along one that it would broadcast.
    #[track_caller]
    fn without_broadcasts(&self, sizes: &BTreeMap<Label, usize>) -> Term {
        self.without(self.axes(|dim, label| self.tensor.shape()[dim] != sizes[label]))
    }

    #[track_caller]
    fn summed(self, is_summed: impl Fn(&Label) -> bool) -> Term {
        let axes = self.axes(|_, label| is_summed(label));
        if axes == Axes::default() { self } else { Term { tensor: self.tensor.sum_over(axes), ..self }.without(axes) }
    }

    #[track_caller]
    fn ordered(&self, labels: &[Label]) -> Tensor {
        self.tensor.permute(&*labels.iter().map(|label| self.place(label)).collect::<Sizes>())
    }

    /// The product with `other`, summed over the labels that are not `needed`.
    #[track_caller]
    fn contracted(self, other: Term, needed: &[Label], sizes: &BTreeMap<Label, usize>) -> Term {
        let dtypes = [self.tensor.dtype(), other.tensor.dtype()];
        let left = self.summed(|label| !needed.contains(label) && !other.labels.contains(label));
        let right = other.summed(|label| !needed.contains(label) && !left.labels.contains(label));
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();

        let shape = |labels: &[Label]| labels.iter().map(|label| sizes[label]).collect::<Sizes>();
        let matrices = |term: &Term, groups: [&[Label]; 3], dtype| {
            term.ordered(&groups.concat()).view(&groups.map(|group| layout::numel(&shape(group)))).to_dtype(dtype)
        };
        let a = matrices(&left, [&batch, &rows, &inner], dtypes[0]);
        let b = matrices(&right, [&batch, &inner, &columns], dtypes[1]);
        let product = if inner.is_empty() { a * b } else { a.matmul(&b) };
        let labels = [batch, rows, columns].concat();
        Term { tensor: product.view(&shape(&labels)), labels }
    }
}
