//! Attention through cuDNN, which picks its fused engine by the pattern of a graph: steps that look idle must stay.

use super::{
    call::{CallArguments, Prepared},
    cudnn::{Cudnn, Descriptor, Finished, Graph, Home, Layout, Plan, data_type},
    driver::{Outcome, Stream},
};
use crate::{
    dtype::DType::{self, F32},
    ir::{
        op::Attention,
        plan::{Call, Operand},
    },
    memory::{ALIGNMENT, Address},
};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*, cudnnBackendDescriptorType_t::*,
    cudnnPointwiseMode_t as Mode, cudnnPointwiseMode_t::*, cudnnReduceTensorOp_t as Combiner, cudnnReduceTensorOp_t::*,
};
use lru::LruCache;
use parking_lot::Mutex;
use std::{num::NonZero, sync::Arc};

const CACHED_PROBLEMS: NonZero<usize> = NonZero::new(256).unwrap();

pub(super) struct Plans(Mutex<LruCache<Problem, Arc<Fused>>>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Problem {
    attention: Attention,
    dtype: DType,
    /// The call's inputs, then its outputs.
    layouts: Vec<Layout>,
}

struct Fused {
    plan: Plan,
    /// The sizes of the graph's own temporaries, which come first in the workspace.
    temporaries: Vec<usize>,
}

impl Default for Plans {
    fn default() -> Plans {
        Plans(Mutex::new(LruCache::new(CACHED_PROBLEMS)))
    }
}

impl Plans {
    pub fn prepare(&self, cudnn: &'static Cudnn, call: &Call, attention: Attention) -> Outcome<Arc<dyn Prepared>> {
        let layouts = call.inputs.iter().chain(&call.outputs).map(layout_of).collect();
        let problem = Problem { attention, dtype: call.inputs[0].dtype, layouts };
        let build = || -> Outcome<Arc<Fused>> {
            let mut builder = Builder { problem: &problem, graph: Graph::default(), temporaries: Vec::new() };
            if call.inputs.len() == 3 { builder.forward() } else { builder.backward() }?;
            let plan = builder.graph.plan(cudnn, &builder.graph.engines(cudnn)?)?;
            Ok(Arc::new(Fused { plan, temporaries: builder.temporaries }))
        };
        Ok(self.0.lock().try_get_or_insert(problem.clone(), build)?.clone())
    }
}

impl Prepared for Fused {
    fn workspace_bytes(&self) -> usize {
        self.temporaries.iter().sum::<usize>() + self.plan.workspace_bytes
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let (mut arguments, mut free): (Vec<Address>, _) =
            (arguments.inputs().chain(arguments.outputs()).collect(), arguments.workspace);
        for &bytes in &self.temporaries {
            arguments.push(free);
            free += bytes as Address;
        }
        self.plan.run(&arguments, free, stream)
    }
}

/// A batch or head of size one may have any stride, but cuDNN checks it, so it gets that of the whole.
fn layout_of(operand: &Operand) -> Layout {
    let sizes = [0, 1, 2, 3].map(|dim| operand.shape[dim] as i64);
    let whole = (0..4).filter(|&dim| sizes[dim] > 1).map(|dim| sizes[dim] * operand.strides[dim]).max().unwrap_or(1);
    let stride = |dim: usize| {
        if dim == 3 {
            1
        } else if sizes[dim] == 1 {
            whole
        } else {
            operand.strides[dim]
        }
    };
    Layout(sizes, [0, 1, 2, 3].map(stride))
}

fn packed(sizes: [i64; 4]) -> Layout {
    Layout(sizes, [sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1])
}

fn transposed(Layout(mut sizes, mut strides): Layout) -> Layout {
    sizes.swap(2, 3);
    strides.swap(2, 3);
    Layout(sizes, strides)
}

struct Builder<'a> {
    problem: &'a Problem,
    graph: Graph,
    temporaries: Vec<usize>,
}

impl Builder<'_> {
    fn forward(&mut self) -> Outcome {
        let (scores, rows) = self.scores_and_rows();
        let (q, k_t, v, output) = (self.operand(0)?, self.transposed_operand(1)?, self.operand(2)?, self.operand(3)?);
        let stats = self.graph.tensor(F32, rows, Home::Argument(4))?;
        let scale = self.scale()?;
        let x = self.matmul(&q, &k_t, scores)?;
        let x = self.map(CUDNN_POINTWISE_MUL, &[&x, &scale], scores)?;
        let x = self.mask(x, scores)?;
        let max = self.reduce(CUDNN_REDUCE_TENSOR_MAX, &x, rows)?;
        let x = self.map(CUDNN_POINTWISE_SUB, &[&x, &max], scores)?;
        let exp = self.map(CUDNN_POINTWISE_EXP, &[&x], scores)?;
        let sum = self.reduce(CUDNN_REDUCE_TENSOR_ADD, &exp, rows)?;
        let log = self.map(CUDNN_POINTWISE_LOG, &[&sum], rows)?;
        self.map_into(CUDNN_POINTWISE_ADD, None, &[&max, &log], &stats)?;
        let weights = self.graph.tensor(self.problem.dtype, scores, Home::Virtual)?;
        self.map_into(CUDNN_POINTWISE_DIV, None, &[&exp, &sum], &weights)?;
        self.matmul_into(&weights, &v, &output)
    }

    fn backward(&mut self) -> Outcome {
        let ((scores, rows), dtype) = (self.scores_and_rows(), self.problem.dtype);
        let sizes @ [_, heads, time, features] = self.problem.layouts[0].0;
        let (q, k_t, v_t) = (self.operand(0)?, self.transposed_operand(1)?, self.transposed_operand(2)?);
        let (stats, output, d_output) =
            (self.graph.tensor(F32, rows, Home::Argument(3))?, self.operand(4)?, self.operand(5)?);
        let (d_q, d_k, d_v) = (self.operand(6)?, self.operand(7)?, self.operand(8)?);
        let (row_dots, d_q_sum) = (self.temporary(rows)?, self.temporary(packed(sizes))?);
        let (scale, one) = (self.scale()?, self.number(1.0)?);

        let products = Layout(sizes, [heads * time * features, time * features, heads * features, 1]);
        let x = self.map(CUDNN_POINTWISE_MUL, &[&d_output, &output], products)?;
        let x = self.reduce(CUDNN_REDUCE_TENSOR_ADD, &x, rows)?;
        self.map_into(CUDNN_POINTWISE_MUL, None, &[&x, &one], &row_dots)?;

        let x = self.matmul(&q, &k_t, scores)?;
        let x = self.map(CUDNN_POINTWISE_MUL, &[&x, &scale], scores)?;
        let x = self.map(CUDNN_POINTWISE_SUB, &[&x, &stats], scores)?;
        let x = self.mask(x, scores)?;
        let weights = self.map(CUDNN_POINTWISE_EXP, &[&x], scores)?;
        let weights_t = self.reshape(&weights, dtype, transposed(scores))?;
        self.sum_over_groups(&weights_t, &d_output, &d_v)?;

        let x = self.matmul(&d_output, &v_t, scores)?;
        let x = self.map(CUDNN_POINTWISE_SUB, &[&x, &row_dots], scores)?;
        let x = self.map(CUDNN_POINTWISE_MUL, &[&x, &weights], scores)?;
        let d_scores = self.map(CUDNN_POINTWISE_MUL, &[&x, &scale], scores)?;
        let d_scores_t = self.reshape(&d_scores, dtype, transposed(scores))?;
        self.sum_over_groups(&d_scores_t, &q, &d_k)?;
        let k = self.reshape(&k_t, F32, self.problem.layouts[1])?;
        self.matmul_into(&d_scores, &k, &d_q_sum)?;
        self.map_into(CUDNN_POINTWISE_IDENTITY, None, &[&d_q_sum], &d_q)
    }

    /// A gradient of the keys or values: a product for each head, added up over those that share one.
    fn sum_over_groups(&mut self, a: &Finished, b: &Finished, result: &Finished) -> Outcome {
        let ([batch, heads, ..], [_, key_heads, keys, features]) =
            (self.problem.layouts[0].0, self.problem.layouts[1].0);
        if heads == key_heads {
            return self.matmul_into(a, b, result);
        }
        let each = self.graph.tensor(self.problem.dtype, packed([batch, heads, keys, features]), Home::Virtual)?;
        self.matmul_into(a, b, &each)?;
        self.reduce_into(CUDNN_REDUCE_TENSOR_ADD, &each, result)
    }

    /// The layouts of the scores, and of one value for each of their rows.
    fn scores_and_rows(&self) -> (Layout, Layout) {
        let ([batch, heads, queries, _], keys) = (self.problem.layouts[0].0, self.problem.layouts[1].0[2]);
        (packed([batch, heads, queries, keys]), packed([batch, heads, queries, 1]))
    }

    fn operand(&mut self, place: usize) -> Outcome<Finished> {
        self.graph.tensor(self.problem.dtype, self.problem.layouts[place], Home::Argument(place))
    }

    fn transposed_operand(&mut self, place: usize) -> Outcome<Finished> {
        self.graph.tensor(self.problem.dtype, transposed(self.problem.layouts[place]), Home::Argument(place))
    }

    fn temporary(&mut self, layout: Layout) -> Outcome<Finished> {
        let place = self.problem.layouts.len() + self.temporaries.len();
        self.temporaries.push((layout.0.iter().product::<i64>() as usize * F32.size()).next_multiple_of(ALIGNMENT));
        self.graph.tensor(F32, layout, Home::Argument(place))
    }

    fn number(&mut self, number: f32) -> Outcome<Finished> {
        self.graph.tensor(F32, packed([1; 4]), Home::Host(number))
    }

    fn scale(&mut self) -> Outcome<Finished> {
        self.number(f64::from_bits(self.problem.attention.scale) as f32)
    }

    fn mask(&mut self, x: Finished, scores: Layout) -> Outcome<Finished> {
        if !self.problem.attention.causal {
            return Ok(x);
        }
        let mut positions = |axis| -> Outcome<Finished> {
            let positions = self.graph.tensor(DType::I32, scores, Home::Virtual)?;
            self.map_into(CUDNN_POINTWISE_GEN_INDEX, Some(axis), &[&x], &positions).map(|()| positions)
        };
        let (query, key) = (positions(2)?, positions(3)?);
        let visible = self.graph.tensor(DType::Bool, scores, Home::Virtual)?;
        self.map_into(CUDNN_POINTWISE_CMP_GE, None, &[&query, &key], &visible)?;
        let hidden = self.number(f32::NEG_INFINITY)?;
        self.map(CUDNN_POINTWISE_BINARY_SELECT, &[&x, &hidden, &visible], scores)
    }

    fn map(&mut self, mode: Mode, operands: &[&Finished], layout: Layout) -> Outcome<Finished> {
        let result = self.graph.tensor(F32, layout, Home::Virtual)?;
        self.map_into(mode, None, operands, &result).map(|()| result)
    }

    fn map_into(&mut self, mode: Mode, axis: Option<i64>, operands: &[&Finished], result: &Finished) -> Outcome {
        let precision = data_type(if mode == CUDNN_POINTWISE_CMP_GE { DType::Bool } else { F32 });
        let how = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, &[mode])
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, &[precision]);
        let how = axis.into_iter().fold(how, |how, axis| how.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, &[axis]));
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
            .child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &how.finish()?)
            .child(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result)
            .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_TYPE_FLOAT, &[1f32])
            .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT, &[1f32]);
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        self.graph.add(
            names
                .into_iter()
                .zip(operands)
                .fold(operation, |operation, (name, operand)| operation.child(name, operand)),
        )
    }

    fn matmul(&mut self, a: &Finished, b: &Finished, layout: Layout) -> Outcome<Finished> {
        let result = self.graph.tensor(F32, layout, Home::Virtual)?;
        self.matmul_into(a, b, &result).map(|()| result)
    }

    fn matmul_into(&mut self, a: &Finished, b: &Finished, result: &Finished) -> Outcome {
        let how = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR).set(
            CUDNN_ATTR_MATMUL_COMP_TYPE,
            CUDNN_TYPE_DATA_TYPE,
            &[data_type(F32)],
        );
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            .child(CUDNN_ATTR_OPERATION_MATMUL_DESC, &how.finish()?)
            .child(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a)
            .child(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b)
            .child(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result);
        self.graph.add(operation)
    }

    fn reduce(&mut self, combiner: Combiner, x: &Finished, layout: Layout) -> Outcome<Finished> {
        let result = self.graph.tensor(F32, layout, Home::Virtual)?;
        self.reduce_into(combiner, x, &result).map(|()| result)
    }

    fn reduce_into(&mut self, combiner: Combiner, x: &Finished, result: &Finished) -> Outcome {
        let how = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
            .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[data_type(F32)])
            .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, &[combiner]);
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
            .child(CUDNN_ATTR_OPERATION_REDUCTION_DESC, &how.finish()?)
            .child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x)
            .child(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result);
        self.graph.add(operation)
    }

    fn reshape(&mut self, x: &Finished, dtype: DType, layout: Layout) -> Outcome<Finished> {
        let result = self.graph.tensor(dtype, layout, Home::Virtual)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
            .child(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x)
            .child(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, &result);
        self.graph.add(operation).map(|()| result)
    }
}
