//! Takes a program, and gives one in which no huge product is whole, if that product is only ever used row by row.
//!
//! A language model's logits are such a product. Each chunk of rows is multiplied, scored, turned into its gradient and
//! multiplied back before the next begins. So no product is redone, and only the order of some sums changes.

mod draft;
mod forms;

use crate::{
    graph::{Op, Program, Recorded, Source, Value},
    ir::op::{Axes, Combiner},
    layout::{self, Sizes},
    target::Target,
};
use draft::Draft;
use forms::{Form, Grid};
use std::ops::Range;

/// Each chunk reads the weights anew and adds to their gradient. With so many rows, the products hide that.
const LEAST_ROWS: usize = 512;
const ROW_MULTIPLE: usize = 128;
/// A product that is less than so many times as wide as its operand saves too little.
const WIDENING: usize = 4;

/// `stored` says by node whether it is an output.
pub(super) fn in_chunks(program: &Program, stored: &[bool], target: &Target) -> Option<Draft> {
    let is_huge = |node: &Recorded| {
        node.op().is_some_and(|op| !op.is_view()) && is_nearly_twice(node.bytes(), target.chunk_bytes)
    };
    if !program.nodes.iter().any(is_huge) {
        return None;
    }
    let (mut draft, mut is_changed, mut next) = (Draft::expanded(program, stored, is_huge), false, 0);
    while let Some(node) = draft.program.nodes.get(next) {
        let grid = is_huge(node).then(|| grid_of(&draft.program, node, target)).flatten();
        if let Some((grid, forms)) = grid.and_then(|grid| Some((grid, grid.forms(&draft, next)?)))
            && widened_sums(&draft.program, &forms) < node.bytes() / grid.rows * (grid.rows - grid.chunk)
        {
            (draft, is_changed) = (rewrite(&draft, grid, &forms), true);
        }
        next += 1;
    }
    is_changed.then_some(draft)
}

/// The bytes in which the chunks would add up results that are halves, such as the gradient of a weight in `bf16`.
fn widened_sums(program: &Program, forms: &[Form]) -> usize {
    let sums = program.nodes.iter().zip(forms).filter(|(node, form)| **form == Form::Sum && node.dtype.is_half());
    sums.map(|(node, _)| node.numel() * node.dtype.computed_in().size()).sum()
}

fn is_nearly_twice(whole: usize, chunk: usize) -> bool {
    whole / 7 >= chunk / 4
}

fn grid_of(program: &Program, node: &Recorded, target: &Target) -> Option<Grid> {
    let (Some(Op::Matmul { .. }), &[rows, columns]) = (node.op(), &*node.shape) else { return None };
    let most = (target.chunk_bytes / (columns * node.dtype.size())).max(LEAST_ROWS);
    let chunk = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(ROW_MULTIPLE);
    let widens = columns >= WIDENING * program.nodes[node.inputs[0]].shape[1];
    (widens && is_nearly_twice(rows, most)).then_some(Grid { rows, columns, chunk })
}

/// What waits for the chunks' results moves behind them.
fn rewrite(old: &Draft, grid: Grid, forms: &[Form]) -> Draft {
    let nodes = &old.program.nodes;
    let mut new = Rewriter { nodes, grid, forms, draft: Draft::default(), wholes: vec![usize::MAX; nodes.len()] };
    let members: Vec<usize> = (0..nodes.len()).filter(|&id| !matches!(forms[id], Form::Free | Form::Later)).collect();
    let is_before = |id: &usize| forms[*id] == Form::Free && members.last() > Some(id);
    (0..nodes.len()).filter(is_before).for_each(|id| new.copy(id));
    new.chunks(&members);
    (0..nodes.len()).filter(|id| !is_before(id) && members.binary_search(id).is_err()).for_each(|id| new.copy(id));
    old.outputs.iter().for_each(|(&id, &recorded)| new.draft.store(new.wholes[id], &nodes[id], recorded));
    new.draft
}

struct Rewriter<'a> {
    nodes: &'a [Recorded],
    grid: Grid,
    forms: &'a [Form],
    draft: Draft,
    /// By old node: the new one, unless it exists only in parts.
    wholes: Vec<usize>,
}

impl Rewriter<'_> {
    fn copy(&mut self, id: usize) {
        let inputs = self.nodes[id].inputs.iter().map(|&input| self.wholes[input]).collect();
        self.wholes[id] = self.draft.push(Recorded { inputs, ..self.nodes[id].clone() });
    }

    fn chunks(&mut self, members: &[usize]) {
        // By old node: one for each chunk so far.
        let mut parts = vec![Vec::new(); self.nodes.len()];
        for start in (0..self.grid.rows).step_by(self.grid.chunk) {
            for &id in members {
                self.draft.origin = self.nodes[id].origin;
                let part = self.part(id, start..self.grid.rows.min(start + self.grid.chunk), &parts);
                parts[id].push(part);
            }
        }
        for &id in members {
            let Recorded { ref shape, dtype, origin, .. } = self.nodes[id];
            self.draft.origin = origin;
            self.wholes[id] = self.draft.record(&parts[id], |parts| match self.forms[id] {
                Form::Sum => parts[parts.len() - 1].reshape(shape).cast(dtype),
                Form::Columns => Value::concat(parts, 1),
                _ => Value::concat(parts, 0).reshape(shape),
            });
        }
    }

    /// These rows of a node, as a matrix, or its sum over all rows up to them.
    fn part(&mut self, id: usize, rows: Range<usize>, parts: &[Vec<usize>]) -> usize {
        let (node, form) = (&self.nodes[id], self.forms[id]);
        let Source::Op { op, scalar } = node.source else { unreachable!("an input is whole") };
        let mut inputs: Vec<usize> = (node.inputs.iter().enumerate())
            .map(|(at, &input)| parts[input].last().copied().unwrap_or_else(|| self.operand(id, at, &rows)))
            .collect();
        let op = match (op, form) {
            (Op::Reshape | Op::Contiguous, _) => return inputs[0],
            (Op::Permute(_), _) => return self.draft.record(&inputs, |x| x[0].t()),
            (_, Form::Sum) => {
                inputs.extend(parts[id].last());
                return self.draft.record(&inputs, |x| match op {
                    Op::Matmul { tf32 } => x[0].matmul(&x[1], x.get(2), node.dtype.computed_in(), tf32),
                    _ => {
                        let axes = if node.numel() == 1 { Axes::from_iter(0..2) } else { Axes::one(0) };
                        x[1..].iter().fold(x[0].reduce(Combiner::Sum, axes), |sum, earlier| sum + earlier)
                    }
                });
            }
            (Op::Reduce { combiner, .. }, _) => Op::Reduce { combiner, axes: Axes::one(1) },
            (Op::Gather { .. }, _) => Op::Gather { dim: 1 },
            (Op::Scatter { merge, .. }, _) => Op::Scatter { dim: 1, merge },
            _ => op,
        };
        let shape = Sizes::from_slice(&[rows.len(), node.numel() / self.grid.rows]);
        self.draft.add(Source::Op { op, scalar }, inputs.into(), shape, node.dtype)
    }

    /// What these rows of a node need of an operand that is whole.
    fn operand(&mut self, id: usize, at: usize, rows: &Range<usize>) -> usize {
        let (node, is_sum) = (&self.nodes[id], self.forms[id] == Form::Sum);
        let cut = |x: &Value, dim: usize| x.slice(dim, rows.start as i64, 1, rows.len());
        self.draft.record(&[self.wholes[node.inputs[at]]], |x| match (&x[0], node.op()) {
            (x, Some(Op::Matmul { .. })) if is_sum => cut(x, 1 - at),
            (x, Some(Op::Matmul { .. })) if at == 0 => cut(x, 0),
            (x, Some(Op::Matmul { .. })) => x.clone(),
            (x, op) => {
                let leading = self.grid.leading(&node.shape).expect("the node has rows");
                let width = x.shape.last().filter(|_| leading.len() < node.shape.len()).map_or(1, |&last| last);
                if x.numel() == width && matches!(op, Some(Op::Map(_))) {
                    return x.reshape(&[width]);
                }
                let last = &[width][..node.shape.len() - leading.len()];
                cut(&x.expand(&layout::joined(&[leading, last])).reshape(&[self.grid.rows, width]), 0)
            }
        })
    }
}
