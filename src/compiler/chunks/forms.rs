//! Takes a product, and gives what becomes of each node if that product is made in chunks of rows.

use super::draft::Draft;
use crate::{
    graph::{Op, Recorded},
    ir::op::{Axes, Combiner},
    layout,
};

/// A product's sizes, and the rows in a chunk.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub rows: usize,
    pub columns: usize,
    pub chunk: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// It needs no chunk.
    Free,
    /// Each chunk has its own rows of it.
    Rows,
    /// The transpose of that.
    Columns,
    /// A further product of each chunk's rows, which ends the chunk.
    Stacked,
    /// Each chunk adds to it.
    Sum,
    /// It waits for all the chunks.
    Later,
}

impl Grid {
    /// `None` if something needs a whole value of the product's size.
    pub fn forms(self, draft: &Draft, product: usize) -> Option<Vec<Form>> {
        let (nodes, mut forms) = (&draft.program.nodes, vec![Form::Free; product]);
        let is_huge = |id: usize, form: Form| {
            matches!(form, Form::Rows | Form::Columns) && 2 * nodes[id].numel() > self.rows * self.columns
        };
        for (id, node) in nodes.iter().enumerate().skip(product) {
            let operands: Vec<(&Recorded, Form)> = node.inputs.iter().map(|&at| (&nodes[at], forms[at])).collect();
            let takes_huge = node.inputs.iter().any(|&input| is_huge(input, forms[input]));
            let form = self.form(node, &operands, takes_huge);
            if (form == Form::Later && takes_huge) || (is_huge(id, form) && draft.outputs.contains_key(&id)) {
                return None;
            }
            forms.push(form);
        }
        (forms[product] == Form::Rows).then_some(forms)
    }

    /// The dimensions that make up the rows. At most one follows them.
    pub fn leading(self, shape: &[usize]) -> Option<&[usize]> {
        [&shape[..shape.len().saturating_sub(1)], shape].into_iter().find(|sizes| layout::numel(sizes) == self.rows)
    }

    fn form(self, node: &Recorded, operands: &[(&Recorded, Form)], takes_huge: bool) -> Form {
        use Form::*;
        let (forms, rank): (Vec<Form>, _) = (operands.iter().map(|operand| operand.1).collect(), node.shape.len());
        let leading = self.leading(&node.shape);
        let has_its_rows = |operand: &Recorded| operand.shape.len() == rank && self.leading(&operand.shape) == leading;
        let is_along_rows = |dim: u8| {
            leading.is_some_and(|leading| leading.len() == usize::from(dim))
                && operands.iter().all(|x| has_its_rows(x.0))
        };
        let is_like_the_product = leading.is_some() && node.numel() == self.rows * self.columns;
        // As a product: of two matrices, with at most a row added.
        let is_plain = rank == 2 && operands.get(2).is_none_or(|bias| bias.0.shape.len() == 1);
        let are_rows = forms.iter().all(|form| matches!(form, Free | Rows));
        match (node.op(), &*forms) {
            (Some(Op::Matmul { .. }), [Free, Free] | [Free, Free, Free]) if is_plain && is_like_the_product => Rows,
            // The gradient of a pick from each row.
            (Some(Op::Scatter { dim, .. }), _) if are_rows && is_like_the_product && is_along_rows(dim) => Rows,
            _ if forms.iter().all(|&form| form == Free) => Free,
            (Some(Op::Matmul { .. }), _) if !is_plain || !takes_huge => Later,
            (Some(Op::Matmul { .. }), [Rows, Free] | [Rows, Free, Free]) if node.shape[0] == self.rows => Stacked,
            (Some(Op::Matmul { .. }), [Columns, Free | Rows] | [Free, Rows]) if operands[1].0.shape[0] == self.rows => {
                Sum
            }
            _ if !are_rows => Later,
            (Some(Op::Permute(_)), _) if takes_huge && rank == 2 && node.shape[1] == self.rows => Columns,
            (Some(Op::Reduce { combiner, axes }), _) => {
                let source = &operands[0].0.shape;
                let is_sum_of_rows = node.numel() == 1 || (node.numel() == self.columns && !axes.contains(rank - 1));
                match axes == Axes::one(rank - 1) && layout::numel(&source[..rank - 1]) == self.rows {
                    true => Rows,
                    false if takes_huge && combiner == Combiner::Sum && is_sum_of_rows => Sum,
                    false => Later,
                }
            }
            _ if leading.is_none() => Later,
            (Some(Op::Reshape | Op::Contiguous), _) => Rows,
            (Some(Op::Map(_) | Op::Expand), _) if operands.iter().all(|x| x.1 == Free || has_its_rows(x.0)) => Rows,
            (Some(Op::Gather { dim }), _) if is_along_rows(dim) => Rows,
            _ => Later,
        }
    }
}
