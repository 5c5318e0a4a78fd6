//! Branches, loops and sequences. A condition that is not on the host is waited for, and loops are unrolled.

use super::{Operator, data};
use crate::{
    DType, Tensor,
    dtype::Number,
    onnx::import::{
        call::{Call, axis, bounded, size},
        datum::{Datum, Host},
        graph::Graph,
    },
    origin::{fail, require},
};
use std::rc::Rc;

pub(super) const OPS: &[Operator] = &[
    data("If", "then_branch else_branch", |c| {
        (c.run)(c.graph(if holds(c.datum(0)) { "then_branch" } else { "else_branch" }), Vec::new())
    }),
    data("Loop", "body", repeat),
    data(
        "Scan",
        "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        scan,
    )
    .refusing(|node| (node.opset < 9).then_some("opset 8")),
    data("SequenceEmpty", "dtype=dtype", |_| sequence(Vec::new())),
    data("SequenceConstruct", "", |c| sequence(c.all())),
    data("SequenceLength", "", |c| vec![Datum::Host(Host::integers(&[], [items(c).len() as i64]))]),
    data("SequenceAt", "", |c| vec![Datum::Tensor(items(c)[axis(c.integer(1).unwrap_or(0), items(c).len())].clone())]),
    data("SequenceInsert", "", insert),
    data("SequenceErase", "", |c| {
        let mut items = items(c).to_vec();
        drop(items.remove(axis(c.integer(1).unwrap_or(-1), items.len())));
        sequence(items)
    }),
    data("SplitToSequence", "axis keepdims", split),
    data("ConcatFromSequence", "axis new_axis", |c| {
        let (items, dim) = (items(c), c.int("axis", 0));
        vec![Datum::Tensor(if c.flag("new_axis") { Tensor::stack(items, dim) } else { Tensor::cat(items, dim) })]
    }),
];

/// A step may wait for the device, so this ends a loop without an end long before the limit on nodes would.
const MOST_TRIPS: i64 = 1 << 16;

fn holds(condition: &Datum) -> bool {
    condition.number().to_f64() != 0.0
}

/// The values that a loop carries, and what its steps have given besides.
struct Steps<'a> {
    c: &'a Call<'a>,
    states: Vec<Datum>,
    rows: Vec<Vec<Tensor>>,
}

impl<'a> Steps<'a> {
    /// The body's first `skipped` outputs are neither.
    fn new(c: &'a Call<'a>, body: &Graph, states: Vec<Datum>, skipped: usize) -> Steps<'a> {
        let rows = body.outputs.len().checked_sub(skipped + states.len());
        Steps { c, states, rows: vec![Vec::new(); rows.unwrap_or_else(|| fail!("the body has too few outputs"))] }
    }

    fn take(&mut self, mut outputs: Vec<Datum>) {
        let rows = outputs.split_off(self.states.len());
        self.rows.iter_mut().zip(rows).for_each(|(rows, row)| rows.push(row.tensor(self.c.place)));
        self.states = outputs;
    }
}

fn repeat(c: &Call) -> Vec<Datum> {
    let (body, most) = (c.graph("body"), c.integer(0).unwrap_or(i64::MAX));
    let mut steps = Steps::new(c, body, (2..c.inputs.len()).map(|input| c.datum(input).clone()).collect(), 1);
    let mut goes_on = c.given(1).is_none_or(holds);
    for step in 0..most {
        if !goes_on {
            break;
        }
        require!(step < MOST_TRIPS, "the loop has run past the limit of {MOST_TRIPS} steps");
        let counters = [Host::integers(&[], [step]), Host::new(DType::Bool, &[], [Number::Int(1)])].map(Datum::Host);
        let mut outputs = (c.run)(body, counters.into_iter().chain(steps.states.iter().cloned()).collect());
        let condition = outputs.remove(0);
        steps.take(outputs);
        goes_on = c.given(1).is_none() || holds(&condition);
    }
    let stacked = steps.rows.iter().enumerate().map(|(at, rows)| match rows.is_empty() {
        true => no_rows(c, body, 1 + steps.states.len() + at),
        false => Tensor::stack(rows, 0),
    });
    steps.states.iter().cloned().chain(stacked.map(Datum::Tensor)).collect()
}

/// What a loop that never ran has stacked. Only the body's declared output tells its dtype and sizes.
fn no_rows(c: &Call, body: &Graph, output: usize) -> Tensor {
    let Some((dtype, sizes)) = &body.declared[output] else {
        fail!("the body never ran, and does not declare the type of output {output}")
    };
    c.place.full(&[&[0], &sizes[..]].concat(), Number::Int(0), *dtype)
}

fn scan(c: &Call) -> Vec<Datum> {
    let (body, mut states) = (c.graph("body"), c.data());
    let first = states.len().checked_sub(c.positive("num_scan_inputs")).unwrap_or_else(|| fail!("inputs are missing"));
    let setting = |name: &str, at: usize| c.ints(name).and_then(|list| list.get(at)).copied().unwrap_or(0);
    let timed = states.split_off(first).into_iter().enumerate().map(|(at, x)| {
        let x = x.tensor(c.place).movedim(setting("scan_input_axes", at), 0);
        if setting("scan_input_directions", at) != 0 { x.flip(0) } else { x }
    });
    let (timed, mut steps) = (timed.collect::<Vec<_>>(), Steps::new(c, body, states, 0));
    let times = timed[0].size(0);
    require!(timed.iter().all(|x| x.size(0) == times), "the scanned inputs differ in length");
    for time in 0..times {
        let slices = timed.iter().map(|x| Datum::Tensor(x.select(0, time)));
        steps.take((c.run)(body, steps.states.iter().cloned().chain(slices).collect()));
    }
    let stacked = steps.rows.iter().enumerate().map(|(at, rows)| {
        let y = if rows.is_empty() { no_rows(c, body, first + at) } else { Tensor::stack(rows, 0) };
        let y = if setting("scan_output_directions", at) != 0 { y.flip(0) } else { y };
        Datum::Tensor(y.movedim(0, setting("scan_output_axes", at)))
    });
    steps.states.iter().cloned().chain(stacked).collect()
}

fn sequence(items: Vec<Tensor>) -> Vec<Datum> {
    vec![Datum::Sequence(Rc::new(items))]
}

fn items<'a>(c: &'a Call) -> &'a [Tensor] {
    if let Datum::Sequence(items) = c.datum(0) { items } else { fail!("input 0 is not a sequence") }
}

fn insert(c: &Call) -> Vec<Datum> {
    let mut items = items(c).to_vec();
    let at = c.integer(2).filter(|&at| at != items.len() as i64).map_or(items.len(), |at| axis(at, items.len()));
    items.insert(at, c.x(1));
    sequence(items)
}

fn split(c: &Call) -> Vec<Datum> {
    let (x, dim) = (c.x(0), c.int("axis", 0));
    // Each part takes about as much of the host's memory as this many numbers.
    const PART: usize = 64;
    let each = |size: usize| {
        bounded(&[x.size(dim) / size.max(1), PART]);
        x.split(size, dim)
    };
    sequence(match c.given(1) {
        Some(size) if size.shape().is_empty() => each(c.count(1)),
        Some(_) => x.split_with_sizes(c.integers(1).into_iter().flatten().map(size).collect::<Vec<_>>(), dim),
        None if c.int("keepdims", 1) != 0 => each(1),
        None => each(1).iter().map(|part| part.squeeze(dim)).collect(),
    })
}
