//! Merges drafts at several sizes into one, in which each number that varied is computed from the tensors' shapes.

use super::draft::{Draft, Id, Item, int};
use crate::{DType, dtype::Number};
use rustc_hash::FxHashMap;

/// A size of a tensor of the graph.
struct Size {
    id: Id,
    dim: usize,
    /// In each draft.
    values: Vec<i64>,
}

/// By their places among the sizes.
#[derive(Clone)]
enum Term {
    Product(Vec<usize>),
    Sum([usize; 2], &'static str),
    /// `(size + offset) / divisor`, rounded down.
    Quotient(usize, i64, i64),
}

struct Merger<'a> {
    drafts: &'a [&'a Draft],
    merged: Draft,
    /// Those that vary, of the tensors so far, without repeats.
    sizes: Vec<Size>,
    /// By its values in the drafts: a vector of one `i64`.
    known: FxHashMap<Vec<i64>, Id>,
}

/// The drafts must be alike. The error says which op has a number that follows no formula.
pub(super) fn merge(drafts: &[&Draft]) -> Result<Draft, String> {
    let (first, (merged, sizes, known)) = (drafts[0], Default::default());
    let (mut merger, mut places, scopes) = (Merger { drafts, merged, sizes, known }, Vec::new(), first.scopes());
    for (id, entry) in first.entries.iter().enumerate() {
        let mut item = entry.item.clone();
        item.reads().into_iter().for_each(|read| *read = places[*read]);
        let place = merger.item(id, item);
        places
            .push(place.ok_or_else(|| format!("{} has a number that is no simple formula of them", first.origin(id)))?);
        if scopes[id].is_none() {
            merger.note_sizes(id, places[id]);
        }
    }
    let mut merged = Draft { inputs: first.inputs.clone(), outputs: first.outputs.clone(), ..merger.merged };
    merged.inputs.iter_mut().chain(&mut merged.outputs).for_each(|end| end.id = places[end.id]);
    Ok(merged)
}

fn varies<T: PartialEq>(values: &[T]) -> bool {
    values.iter().any(|value| *value != values[0])
}

/// `[a, b]` such that `a · term + b` fits all the targets. Two points would fit anything, so there must be a third.
fn line(terms: &[i64], targets: &[i64], fits: &dyn Fn(usize, i64) -> bool) -> Option<[i64; 2]> {
    let other = terms.iter().position(|&term| term != terms[0])?;
    terms.iter().find(|term| ![terms[0], terms[other]].contains(term))?;
    let slope = targets[other].checked_sub(targets[0])? / (terms[other] - terms[0]);
    let offset = targets[0].checked_sub(slope.checked_mul(terms[0])?)?;
    let holds = |at: usize| Some(fits(at, slope.checked_mul(terms[at])?.checked_add(offset)?));
    (0..terms.len()).all(|at| holds(at) == Some(true)).then_some([slope, offset])
}

impl Merger<'_> {
    fn note_sizes(&mut self, id: Id, place: Id) {
        let shapes = self.drafts.iter().map(|draft| draft.entries[id].source.as_ref().map(|(shape, _)| shape));
        let Some(shapes) = shapes.collect::<Option<Vec<_>>>() else { return };
        for dim in 0..shapes.iter().map(|shape| shape.len()).min().unwrap_or(0) {
            let values: Vec<i64> = shapes.iter().map(|shape| shape[dim] as i64).collect();
            if varies(&values) && self.sizes.iter().all(|size| size.values != values) {
                self.sizes.push(Size { id: place, dim, values });
            }
        }
    }

    fn item(&mut self, id: Id, item: Item) -> Option<Id> {
        let drafts = self.drafts;
        let all = || drafts.iter().map(|draft| &draft.entries[id].item);
        match item {
            Item::Ints(own) => {
                let lists = Vec::from_iter(
                    all().filter_map(|item| if let Item::Ints(list) = item { Some(list) } else { None }),
                );
                if !varies(&lists) {
                    return Some(self.merged.ints(own));
                }
                let part = |at: usize| self.integer(lists.iter().map(|list| list[at]).collect());
                let parts: Vec<Id> = (0..own.len()).map(part).collect::<Option<_>>()?;
                Some(if let [only] = parts[..] { only } else { self.merged.node("Concat", &parts, [int("axis", 0)]) })
            }
            Item::Number(own, dtype) => {
                let number = |item: &Item| if let Item::Number(number, _) = item { *number } else { own };
                let numbers: Vec<Number> = all().map(number).collect();
                match varies(&Vec::from_iter(numbers.iter().map(|number| number.to_bits(dtype)))) {
                    true => self.number(&numbers, dtype),
                    false => Some(self.merged.push(item)),
                }
            }
            _ => Some(self.merged.push(item)),
        }
    }

    fn integer(&mut self, values: Vec<i64>) -> Option<Id> {
        if let Some(&known) = self.known.get(&values) {
            return Some(known);
        }
        let id = if varies(&values) {
            self.formula(&values, &|at, own| own == values[at])?
        } else {
            self.merged.ints([values[0]])
        };
        self.known.insert(values, id);
        Some(id)
    }

    /// A count, or for a float also its reciprocal, its root or that one's reciprocal.
    fn number(&mut self, numbers: &[Number], dtype: DType) -> Option<Id> {
        type Function = fn(f64) -> f64;
        const FORMS: [(&[&str], Function, Function); 4] = [
            (&[], |n| n, |x| x),
            (&["Reciprocal"], f64::recip, f64::recip),
            (&["Sqrt"], f64::sqrt, |x| x * x),
            (&["Sqrt", "Reciprocal"], |n| n.sqrt().recip(), |x| (x * x).recip()),
        ];
        FORMS[..if dtype.is_float() { 4 } else { 1 }].iter().find_map(|&(ops, apply, invert)| {
            let counts: Vec<i64> = numbers.iter().map(|number| invert(number.to_f64()).round() as i64).collect();
            let fits =
                |at: usize, count: i64| Number::Float(apply(count as f64)).to_bits(dtype) == numbers[at].to_bits(dtype);
            let vector = self.formula(&counts, &fits)?;
            let count = self.merged.node("Squeeze", &[vector], []);
            let wide = self.merged.cast(count, DType::I64, dtype.computed_in());
            let number = ops.iter().fold(wide, |x, op| self.merged.node(op, &[x], []));
            Some(self.merged.cast(number, dtype.computed_in(), dtype))
        })
    }

    fn values(&self, term: &Term) -> Vec<i64> {
        let each = |draft: usize| {
            let size = |at: usize| self.sizes[at].values[draft];
            match *term {
                Term::Product(ref factors) => {
                    factors.iter().fold(1i64, |product, &at| product.saturating_mul(size(at)))
                }
                Term::Sum([a, b], op) => size(a) + if op == "Add" { size(b) } else { -size(b) },
                Term::Quotient(at, offset, divisor) => (size(at) + offset) / divisor,
            }
        };
        (0..self.drafts.len()).map(each).collect()
    }

    /// The simplest that fits.
    fn formula(&mut self, targets: &[i64], fits: &dyn Fn(usize, i64) -> bool) -> Option<Id> {
        const GREATEST_DIVISOR: i64 = 32;
        let count = self.sizes.len();
        let fitted = |term: Term| line(&self.values(&term), targets, fits).map(|line| (term, line));
        let pairs = || (0..count).flat_map(|a| (0..=a).map(move |b| [a, b]));
        let mut terms = (0..count)
            .map(|a| Term::Product(vec![a]))
            .chain(pairs().map(|pair| Term::Product(pair.into())))
            .chain(pairs().flat_map(|pair| ["Add", "Sub"].map(|op| Term::Sum(pair, op))))
            .chain(pairs().flat_map(|[a, b]| (0..=b).map(move |c| Term::Product(vec![a, b, c]))));
        // The sizes that were tried may leave a quotient's offset open, and a guess would be wrong at others.
        let quotient = |at: usize| {
            let all = (2..=GREATEST_DIVISOR).flat_map(|by| (0..by).map(move |offset| Term::Quotient(at, offset, by)));
            let mut fitting = all.filter_map(fitted);
            fitting.next().filter(|_| fitting.next().is_none())
        };
        let is_exact = |size: &Size| size.values.iter().enumerate().all(|(at, &own)| fits(at, own));
        let exact = self.sizes.iter().position(is_exact).map(|at| (Term::Product(vec![at]), [1, 0]));
        let (term, [slope, offset]) =
            exact.or_else(|| terms.find_map(fitted)).or_else(|| (0..count).find_map(quotient))?;

        let id = match term {
            Term::Product(factors) => {
                let factors: Vec<Id> = factors.into_iter().map(|at| self.size(at)).collect();
                factors.into_iter().reduce(|a, b| self.merged.node("Mul", &[a, b], []))?
            }
            Term::Sum(pair, op) => {
                let pair = pair.map(|at| self.size(at));
                self.merged.node(op, &pair, [])
            }
            Term::Quotient(at, offset, divisor) => {
                let size = self.size(at);
                self.apply(size, [("Add", offset, 0), ("Div", divisor, 1)])
            }
        };
        Some(self.apply(id, [("Mul", slope, 1), ("Add", offset, 0)]))
    }

    /// Each op with its number, unless that is the one which changes nothing.
    fn apply(&mut self, id: Id, steps: [(&'static str, i64, i64); 2]) -> Id {
        steps.into_iter().filter(|(_, number, neutral)| number != neutral).fold(id, |id, (op, number, _)| {
            let number = self.merged.ints([number]);
            self.merged.node(op, &[id, number], [])
        })
    }

    fn size(&mut self, at: usize) -> Id {
        let Size { id, dim, ref values } = self.sizes[at];
        let bounds = [int("start", dim as i64), int("end", dim as i64 + 1)];
        *self.known.entry(values.clone()).or_insert_with(|| self.merged.node("Shape", &[id], bounds))
    }
}
