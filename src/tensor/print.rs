//! Printing, in PyTorch's layout.

use super::Tensor;
use crate::{
    device::Device,
    dtype::{DType, Number, sealed::Element, with_element},
    error::Result,
    graph::Value,
};
use std::fmt;

const PREFIX: &str = "tensor(";
const LINE_WIDTH: usize = 80;
const DIGITS: usize = 4;
/// Of a tensor with more elements than this, only the edges are shown.
const MOST_ELEMENTS: usize = 1000;
const EDGE: usize = 3;

/// Prints as PyTorch does, with four decimals unless a precision is given, as in `{:.2}`.
///
/// This computes the value and waits for it. Of more than 1,000 elements, only the three at each end of each dimension
/// are fetched and shown. If the value cannot be computed, the error stands in its place.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0, -2.5], [2]);
/// assert_eq!(x.to_string(), "tensor([ 1.0000, -2.5000])");
/// assert_eq!(format!("{:.1}", x.to_dtype(DType::F64)), "tensor([ 1.0, -2.5], dtype=f64)");
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = PREFIX.to_owned();
        text += &match self.shown_numbers() {
            Ok(numbers) if numbers.is_empty() => "[]".to_owned(),
            Ok(numbers) => {
                let cells = cells(&numbers, self.dtype(), f.precision().unwrap_or(DIGITS));
                nested(&cells, self.shape(), self.numel() > MOST_ELEMENTS, PREFIX.len())
            }
            Err(error) => format!("<{error}>"),
        };
        for note in self.notes() {
            let line = text.lines().last().map_or(0, str::len);
            let fits = line + note.len() + 4 <= LINE_WIDTH;
            text += &if fits { format!(", {note}") } else { format!(",\n{:1$}{note}", "", PREFIX.len()) };
        }
        write!(f, "{text})")
    }
}

/// The same as `Display`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Tensor {
    fn shown_numbers(&self) -> Result<Vec<Number>> {
        let mut shown = self.value.clone();
        for (dim, &size) in self.shape().iter().enumerate() {
            if self.numel() > MOST_ELEMENTS && size > 2 * EDGE {
                shown = Value::concat(&[0, size - EDGE].map(|start| shown.slice(dim, start as i64, 1, EDGE)), dim);
            }
        }
        let shown = Tensor::untracked(shown);
        with_element!(self.dtype(), T => Ok(shown.try_to_data::<T>()?.into_iter().map(T::number).collect()))
    }

    /// What the elements do not tell.
    fn notes(&self) -> impl Iterator<Item = String> {
        let is_empty = self.numel() == 0;
        let is_implied = self.dtype() == DType::F32 || (!is_empty && matches!(self.dtype(), DType::I64 | DType::Bool));
        let sizes: Vec<String> = self.shape().iter().map(usize::to_string).collect();
        let notes = [
            (self.device() != Device::Cpu).then(|| format!("device='{}'", self.device())),
            (is_empty && self.ndim() != 1).then(|| format!("size=({})", sizes.join(", "))),
            (!is_implied).then(|| format!("dtype={}", self.dtype())),
            self.requires_grad().then(|| "requires_grad=true".to_owned()),
        ];
        notes.into_iter().flatten()
    }
}

/// The numbers as text, and the width of a column.
#[derive(Clone, Copy)]
struct Cells<T> {
    texts: T,
    width: usize,
}

/// All in one notation. As in PyTorch, zeros, infinities and NaN have no say in it, nor in the width.
fn cells(numbers: &[Number], dtype: DType, digits: usize) -> Cells<Vec<String>> {
    let has_say = |number: &Number| !dtype.is_float() || (number.to_f64().is_finite() && number.to_f64() != 0.0);
    let magnitudes = || numbers.iter().filter(|number| has_say(number)).map(|number| number.to_f64().abs());
    let (least, most) = (magnitudes().fold(f64::INFINITY, f64::min), magnitudes().fold(0.0, f64::max));
    let is_scientific = most / least > 1e3 || most > 1e8 || least < 1e-4;
    let is_whole = magnitudes().all(|magnitude| magnitude.fract() == 0.0);
    let text = |number: &Number| match *number {
        Number::Int(truth) if dtype == DType::Bool => (if truth == 0 { "False" } else { "True" }).to_owned(),
        Number::Int(integer) => integer.to_string(),
        Number::Float(x) if !x.is_finite() => x.to_string().to_lowercase(),
        Number::Float(x) if is_scientific => scientific(x, digits),
        Number::Float(x) if is_whole => format!("{x:.0}."),
        Number::Float(x) => format!("{x:.digits$}"),
    };
    let width = numbers.iter().filter(|number| has_say(number)).map(|number| text(number).len()).max().unwrap_or(1);
    Cells { texts: numbers.iter().map(|number| format!("{:>width$}", text(number))).collect(), width }
}

/// With a sign and at least two digits in the exponent.
fn scientific(x: f64, digits: usize) -> String {
    let text = format!("{x:.digits$e}");
    let (mantissa, exponent) = text.split_once('e').expect("the notation has an exponent");
    format!("{mantissa}e{:+03}", exponent.parse::<i32>().expect("an exponent is an integer"))
}

/// The cells in brackets, the outermost of which stands in column `indent`.
fn nested(cells: &Cells<impl AsRef<[String]>>, shape: &[usize], is_summary: bool, indent: usize) -> String {
    let (texts, width) = (cells.texts.as_ref(), cells.width);
    let Some((&size, inner)) = shape.split_first() else { return texts[0].clone() };
    let is_cut = is_summary && size > 2 * EDGE;
    let parts = texts.chunks(texts.len() / if is_cut { 2 * EDGE } else { size });
    let mut items: Vec<String> =
        parts.map(|texts| nested(&Cells { texts, width }, inner, is_summary, indent + 1)).collect();
    if is_cut {
        items.insert(EDGE, (if inner.is_empty() { " ..." } else { "..." }).to_owned());
    }
    let per_line = if inner.is_empty() { ((LINE_WIDTH - indent) / (width + 2)).max(1) } else { 1 };
    let lines: Vec<String> = items.chunks(per_line).map(|line| line.join(", ")).collect();
    format!("[{}]", lines.join(&format!(",{}{}", "\n".repeat(inner.len().max(1)), " ".repeat(indent + 1))))
}
