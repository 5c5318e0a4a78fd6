//! Maps without shapes, lifted from recorded values so that an op can carry them.

use super::{
    Op, Value,
    op::{Formula, Step, Term},
};
use crate::{
    dtype::{DType, Number},
    ir::op::MapOp,
};
use rustc_hash::FxHashMap;

/// Lifting recurses, as does the compiler.
pub(crate) const MOST_STEPS: usize = 1024;

/// Why some values have no formula.
pub(crate) enum Unliftable {
    /// This op, which is no map, lies between the variable and a result.
    Through(Op),
    TooLong,
}

impl Formula {
    /// How `results` are made from `variable`, and the operands that it then takes.
    ///
    /// It has the maps recorded since `variable` that depend on it or span its last two dimensions. So no operand is as
    /// large as it is, unless that is made otherwise.
    pub fn lift(variable: &Value, results: &[&Value]) -> Result<(&'static Formula, Vec<Value>), Unliftable> {
        let (steps, operands, dependent, lifted) = Default::default();
        let mut lifter = Lifter { variable, steps, operands, dependent, lifted };
        let results = results.iter().map(|result| lifter.step(result, false, 0)).collect::<Result<_, _>>()?;
        let Lifter { steps, operands, .. } = lifter;
        Ok((Formula { steps, results, operands: operands.len() }.interned().0, operands))
    }

    /// Records one of the results. It may only broadcast to the variable's shape.
    pub fn apply(&self, result: usize, variable: &Value, operands: &[&Value]) -> Value {
        let mut values: Vec<Value> = Vec::new();
        for Step { term, dtype } in &self.steps[..=self.results[result]] {
            values.push(match term {
                Term::Variable => variable.clone(),
                Term::Operand(at) => operands[*at].clone(),
                Term::Constant(bits) => Value::leaf(Op::Constant(*bits), &[], *dtype, variable.device),
                Term::Map(op, inputs) => {
                    Value::map(*op, &inputs.iter().map(|&input| &values[input]).collect::<Vec<_>>(), *dtype)
                }
            });
        }
        values.pop().expect("a result is a step")
    }
}

struct Lifter<'a> {
    variable: &'a Value,
    steps: Vec<Step>,
    operands: Vec<Value>,
    /// By sequence: whether a value depends on the variable.
    dependent: FxHashMap<u64, bool>,
    /// By sequence, and whether it was narrowed: a value's step.
    lifted: FxHashMap<(u64, bool), usize>,
}

impl Lifter<'_> {
    /// If `narrows`, the value is an `i64` with a [`magnitude`], and the step gives it as an `i32`.
    fn step(&mut self, value: &Value, narrows: bool, depth: usize) -> Result<usize, Unliftable> {
        if let Some(&known) = self.lifted.get(&(value.sequence, narrows)) {
            return Ok(known);
        }
        if self.steps.len().max(depth) >= MOST_STEPS {
            return Err(Unliftable::TooLong);
        }
        let depends = self.depends(value, depth)?;
        let spans = value.shape.last_chunk().is_some_and(|[rows, columns]| *rows > 1 && *columns > 1);
        let pending = value.pending().filter(|_| value.sequence > self.variable.sequence && (depends || spans));
        let dtype = if narrows { DType::I32 } else { value.dtype };
        let step = match pending {
            _ if value.sequence == self.variable.sequence => self.push(Term::Variable, dtype),
            Some((Op::Map(op), inputs)) => {
                // A GPU has no 64-bit integer arithmetic of its own, and this is paid for each element.
                let is_indifferent = op.is_comparison() || op == MapOp::Cast;
                let narrows = narrows || (is_indifferent && inputs.iter().all(|x| magnitude(x, 0).is_some()));
                let inputs = inputs.iter().map(|input| self.step(input, narrows, depth + 1));
                let inputs: Box<[usize]> = inputs.collect::<Result<_, _>>()?;
                match op == MapOp::Cast && self.steps[inputs[0]].dtype == dtype {
                    true => inputs[0],
                    false => self.push(Term::Map(op, inputs), dtype),
                }
            }
            Some((Op::Expand | Op::Contiguous, inputs)) => self.step(&inputs[0], narrows, depth + 1)?,
            Some((Op::Composite(composite), inputs)) => {
                self.step(&(composite.expand)(&inputs).cast(dtype), false, depth + 1)?
            }
            Some((op, _)) if depends => return Err(Unliftable::Through(op)),
            _ if narrows => {
                let wide = self.step(value, false, depth)?;
                self.push(Term::Map(MapOp::Cast, [wide].into()), dtype)
            }
            _ => self.leaf(value),
        };
        self.lifted.insert((value.sequence, narrows), step);
        Ok(step)
    }

    fn leaf(&mut self, value: &Value) -> usize {
        let hides = |bits| value.dtype.is_float() && bits == Number::Float(f64::NEG_INFINITY).to_bits(value.dtype);
        let operand = match value.pending_op() {
            Some(Op::Constant(bits)) => return self.push(Term::Constant(bits), value.dtype),
            // The compiler must see this number, to skip what it hides.
            Some(Op::Scalar(bits)) if hides(bits) => return self.push(Term::Constant(bits), value.dtype),
            Some(scalar @ Op::Scalar(_)) => Value::leaf(scalar, &[], value.dtype, value.device),
            _ => value.clone(),
        };
        self.operands.push(operand);
        self.push(Term::Operand(self.operands.len() - 1), value.dtype)
    }

    fn push(&mut self, term: Term, dtype: DType) -> usize {
        self.steps.push(Step { term, dtype });
        self.steps.len() - 1
    }

    fn depends(&mut self, value: &Value, depth: usize) -> Result<bool, Unliftable> {
        if value.sequence <= self.variable.sequence {
            return Ok(value.sequence == self.variable.sequence);
        }
        if let Some(&known) = self.dependent.get(&value.sequence) {
            return Ok(known);
        }
        if depth >= MOST_STEPS {
            return Err(Unliftable::TooLong);
        }
        let mut depends = false;
        for input in value.pending().into_iter().flat_map(|(_, inputs)| inputs) {
            depends |= self.depends(&input, depth + 1)?;
        }
        self.dependent.insert(value.sequence, depends);
        Ok(depends)
    }
}

/// A bound on the absolute values of an `i64`, if the host can tell that it and all its terms fit an `i32`.
fn magnitude(value: &Value, depth: usize) -> Option<u64> {
    const DEEPEST: usize = 6;
    if value.dtype != DType::I64 || depth > DEEPEST {
        return None;
    }
    let bound = match value.pending() {
        Some((Op::Iota, _)) => value.numel() as u64,
        Some((Op::Constant(bits) | Op::Scalar(bits), _)) => (bits as i64).unsigned_abs(),
        Some((Op::Map(MapOp::Add | MapOp::Sub | MapOp::Neg | MapOp::Abs | MapOp::Min | MapOp::Max), inputs)) => {
            inputs.iter().map(|input| magnitude(input, depth + 1)).sum::<Option<u64>>()?
        }
        _ => value.known_range().map(|(least, most)| least.unsigned_abs().max(most.unsigned_abs()))?,
    };
    (bound <= i32::MAX as u64).then_some(bound)
}
