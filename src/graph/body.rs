//! The body of a loop over time, lifted from the values that one step recorded.

use super::{
    Composite, Inputs, Op, Value,
    op::{Body, BodyStep, Interned},
};
use crate::layout::Sizes;
use rustc_hash::FxHashMap;

/// No op looks through a composite, so none can lose sight of a variable.
static VARIABLE: Composite = Composite { name: "variable", expand: |x| x[0].clone() };

/// A body, and the values from outside the loop that it reads.
pub(crate) struct Lifted {
    body: Interned<Body>,
    pub captures: Vec<Value>,
}

/// What one step was given or gave: its states, and then the values of its own time.
pub(crate) struct Ends {
    pub values: Vec<Value>,
    pub states: usize,
}

impl Value {
    /// The same elements, as a step's variable.
    pub fn variable(&self) -> Value {
        Value::new(
            Op::Composite(&VARIABLE),
            [self.clone()].into_iter().collect(),
            self.shape.clone(),
            self.dtype,
            self.device,
        )
    }
}

impl Lifted {
    /// `None` if the step cannot stand for all times: it draws random numbers, checks an index, or has computed values
    /// other than the `known` ones.
    pub fn new(variables: &Ends, results: &Ends, is_reversed: bool, known: &[Value]) -> Option<Lifted> {
        let first = variables.values.iter().map(|variable| variable.sequence).min()?;
        let mut places: FxHashMap<u64, usize> = variables.values.iter().map(|value| value.sequence).zip(0..).collect();
        let (mut recorded, mut open) = (FxHashMap::default(), results.values.clone());
        while let Some(value) = open.pop() {
            let sequence = value.sequence;
            let is_met = places.contains_key(&sequence) || recorded.contains_key(&sequence);
            if sequence > first && !is_met && known.iter().all(|known| known.sequence != sequence) {
                let (op, inputs) = value.pending().filter(|(op, _)| *op != Op::Random)?;
                open.extend(inputs.iter().cloned());
                recorded.insert(sequence, (value, op, inputs));
            }
        }
        let mut recorded: Vec<_> = recorded.into_values().collect();
        recorded.sort_unstable_by_key(|(value, ..)| value.sequence);
        recorded.retain(|(value, _, inputs)| {
            let varies = inputs.iter().any(|input| places.contains_key(&input.sequence));
            varies && places.insert(value.sequence, places.len()).is_none()
        });

        let mut captures = Vec::new();
        let mut place = |value: &Value| {
            let next = places.len();
            *places.entry(value.sequence).or_insert_with(|| (captures.push(value.clone()), next).1)
        };
        let mut steps = Vec::new();
        for (value, op, inputs) in recorded {
            if matches!(op, Op::Gather { .. } | Op::Scatter { .. }) {
                return None;
            }
            let inputs = inputs.iter().map(&mut place).collect();
            steps.push(BodyStep { op, inputs, shape: value.shape.clone(), dtype: value.dtype });
        }
        let (states, slices) = (variables.states, variables.values.len() - variables.states);
        let body = Body { states, slices, steps, results: results.values.iter().map(place).collect(), is_reversed };
        Some(Lifted { body: body.interned(), captures })
    }

    /// The last states, and then the other results stacked over time. `like` are one step's.
    pub fn record(&self, operands: &[Value], like: &[Value]) -> Vec<Value> {
        let (states, inputs): (_, Inputs) =
            (self.body.states, operands.iter().chain(&self.captures).cloned().collect());
        let result = |(result, like): (u32, &Value)| {
            let times = (result as usize >= states).then_some(operands[states].shape[0]);
            let shape: Sizes = times.into_iter().chain(like.shape.iter().copied()).collect();
            Value::record(Op::Loop { body: self.body, result }, inputs.clone(), shape, like.dtype)
        };
        (0..).zip(like).map(result).collect()
    }
}

impl Body {
    /// Records one step from its variables, and gives its results.
    pub fn step(&self, mut values: Vec<Value>, captures: &[Value]) -> Vec<Value> {
        let first_capture = values.len() + self.steps.len();
        let at = |values: &[Value], place: usize| {
            values.get(place).unwrap_or_else(|| &captures[place - first_capture]).clone()
        };
        for step in &self.steps {
            let inputs = step.inputs.iter().map(|&place| at(&values, place)).collect();
            values.push(Value::record(step.op, inputs, step.shape.clone(), step.dtype));
        }
        self.results.iter().map(|&place| at(&values, place)).collect()
    }

    /// Records its steps for each time, and gives the loop's results.
    pub(super) fn unroll(&self, inputs: &[Value]) -> Vec<Value> {
        let (variables, captures) = inputs.split_at(self.states + self.slices);
        let (mut states, stacks) = (variables[..self.states].to_vec(), &variables[self.states..]);
        let (times, mut rows) = (stacks[0].shape[0] as i64, vec![Vec::new(); self.results.len() - self.states]);
        for time in (0..times).map(|count| if self.is_reversed { times - 1 - count } else { count }) {
            let mut values = states;
            values.extend(stacks.iter().map(|stack| stack.slice(0, time, 1, 1).reshape(&stack.shape[1..])));
            states = self.step(values, captures);
            rows.iter_mut()
                .zip(states.split_off(self.states))
                .for_each(|(rows, row)| rows.push(row.regrouped(0, 0, &[1])));
        }
        states.extend(rows.into_iter().map(|mut rows| {
            if self.is_reversed {
                rows.reverse();
            }
            Value::concat(&rows, 0)
        }));
        states
    }
}
