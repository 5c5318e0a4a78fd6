//! Convolution and its two gradients through cuDNN, on channels-last tensors.

use super::{
    call::{CallArguments, Prepared},
    cudnn::{Cudnn, Descriptor, Finished, Graph, Home, Layout, Plan, data_type},
    driver::{Context, Outcome, Stream},
};
use crate::{
    dtype::DType,
    ir::{
        op::{Convolution, ConvolutionPart},
        plan::{Call, Operand},
    },
    memory::Address,
};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t as Type,
    cudnnBackendAttributeType_t::*, cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION,
    cudnnBackendDescriptorType_t::*, cudnnBackendHeurMode_t::*, cudnnBackendNumericalNote_t as Note,
    cudnnBackendNumericalNote_t::*, cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
};
use lru::LruCache;
use parking_lot::Mutex;
use std::{num::NonZero, sync::Arc};

const CACHED_PROBLEMS: NonZero<usize> = NonZero::new(1024).unwrap();
/// For `f32`, the heuristic may list dozens of TF32 engines before the first strict one.
const ENGINES: usize = 256;
const TIMED_ENGINES: usize = 12;
/// The engines that are timed may take a workspace of twice their operands' bytes, up to this.
const WORKSPACE_BYTES: usize = 64 << 20;

pub(super) struct Plans(Mutex<LruCache<Problem, Arc<Engines>>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    convolution: Convolution,
    part: ConvolutionPart,
    dtype: DType,
    /// The call's two inputs, then its output.
    layouts: [Layout; 3],
}

struct Engines {
    cudnn: &'static Cudnn,
    graph: Graph,
    workspace_bytes: usize,
    /// The plan to run, and the engines that have yet to be timed against it.
    state: Mutex<(Plan, Vec<Finished>)>,
}

impl Default for Plans {
    fn default() -> Plans {
        Plans(Mutex::new(LruCache::new(CACHED_PROBLEMS)))
    }
}

impl Plans {
    pub fn prepare(
        &self,
        cudnn: &'static Cudnn,
        call: &Call,
        convolution: Convolution,
        part: ConvolutionPart,
    ) -> Outcome<Arc<dyn Prepared>> {
        let layouts =
            [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(|operand: &Operand| channels_last(&operand.shape));
        let problem = Problem { convolution, part, dtype: call.outputs[0].dtype, layouts };
        let build = || -> Outcome<Arc<Engines>> {
            let graph = problem.graph()?;
            let plan = |mode| -> Outcome<_> {
                let engines = problem.acceptable(graph.engines_by(cudnn, mode, ENGINES)?);
                Ok((graph.plan(cudnn, &engines)?, engines))
            };
            let (chosen, engines) = plan(CUDNN_HEUR_MODE_A).or_else(|_| plan(CUDNN_HEUR_MODE_FALLBACK))?;
            let untimed = engines.into_iter().filter(is_precompiled).take(TIMED_ENGINES).collect();
            let elements: i64 = layouts.iter().map(|layout| layout.0.iter().product::<i64>()).sum();
            let room = (2 * elements as usize * problem.dtype.size()).min(WORKSPACE_BYTES);
            let (workspace_bytes, state) = (chosen.workspace_bytes.max(room), Mutex::new((chosen, untimed)));
            Ok(Arc::new(Engines { cudnn, graph, workspace_bytes, state }))
        };
        Ok(self.0.lock().try_get_or_insert(problem, build)?.clone())
    }
}

/// The compiler lets a dimension of size one have any stride, but cuDNN tells the format by them all.
fn channels_last(shape: &[usize]) -> Layout {
    let sizes @ [_, channels, height, width] = [0, 1, 2, 3].map(|dim| shape[dim] as i64);
    Layout(sizes, [height * width * channels, 1, width * channels, channels])
}

impl Problem {
    /// cuDNN finds the groups from the sizes.
    fn graph(&self) -> Outcome<Graph> {
        let Convolution { stride, padding, dilation, .. } = self.convolution;
        let how = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
            .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[data_type(DType::F32)])
            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[CUDNN_CROSS_CORRELATION])
            .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, &[2i64])
            .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, &padding.map(i64::from))
            .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, &padding.map(i64::from))
            .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, &dilation.map(i64::from))
            .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, &stride.map(i64::from));
        // The operands are in the call's order.
        let (kind, operands, [description, alpha, beta]) = match self.part {
            ConvolutionPart::Output => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                ],
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
            ),
            ConvolutionPart::InputGrad => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                ],
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
            ),
            ConvolutionPart::WeightGrad => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                ],
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
            ),
        };
        let mut graph = Graph::default();
        let mut operation = Descriptor::new(kind)
            .child(description, &how.finish()?)
            .set(alpha, CUDNN_TYPE_FLOAT, &[1f32])
            .set(beta, CUDNN_TYPE_FLOAT, &[0f32]);
        for (place, name) in operands.into_iter().enumerate() {
            operation = operation.child(name, &graph.tensor(self.dtype, self.layouts[place], Home::Argument(place))?);
        }
        graph.add(operation).map(|()| graph)
    }

    /// The engines that keep the precision that was asked for.
    fn acceptable(&self, engines: Vec<Finished>) -> Vec<Finished> {
        let strict = self.dtype == DType::F32 && !self.convolution.tf32;
        // On `f32`, tensor cores mean TF32. The two transforms lose more bits than a sum in any order does.
        let refused: &[Note] = match strict {
            true => &[CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_WINOGRAD, CUDNN_NUMERICAL_NOTE_FFT],
            false => &[],
        };
        let always = [CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION];
        let is_exact = |engine: &Finished| {
            notes(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE)
                .is_ok_and(|notes| !refused.iter().chain(&always).any(|note| notes.contains(&(*note as u32))))
        };
        engines.into_iter().filter(is_exact).collect()
    }
}

/// The others take up to a second each to build, which timing would not repay.
fn is_precompiled(engine: &Finished) -> bool {
    notes(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE)
        .is_ok_and(|notes| !notes.contains(&(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32)))
}

/// As plain numbers, since a later cuDNN may have notes that the bindings lack.
fn notes(configuration: &Finished, name: Name, kind: Type) -> Outcome<Vec<u32>> {
    let mut notes = Vec::new();
    for engine in configuration.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)? {
        let mut found = [0u32; 32];
        let count = engine.get(name, kind, &mut found)?;
        notes.extend(&found[..count]);
    }
    Ok(notes)
}

fn run(plan: &Plan, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
    plan.run(&arguments.inputs().chain(arguments.outputs()).collect::<Vec<Address>>(), arguments.workspace, stream)
}

impl Prepared for Engines {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        run(&self.state.lock().0, arguments, stream)
    }

    fn tune(&self, context: &'static Context, arguments: CallArguments<'_>) -> Outcome {
        let (chosen, untimed) = &mut *self.state.lock();
        let time = |plan: &Plan| context.time(2, |stream| run(plan, arguments, stream));
        let mut best = if untimed.is_empty() { return Ok(()) } else { time(chosen)? };
        for engine in untimed.drain(..) {
            if let Ok(plan) = self.graph.plan(self.cudnn, &[engine])
                && plan.workspace_bytes <= self.workspace_bytes
                && run(&plan, arguments, context.stream).is_ok()
                && let Some(time) = time(&plan).ok().filter(|time| *time < best)
            {
                (best, *chosen) = (time, plan);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs cuDNN"]
    fn cudnn_accepts_the_description_of_each_part() {
        Cudnn::find().expect("cuDNN is found");
        let convolution = Convolution { stride: [2, 1], padding: [1, 2], dilation: [1, 2], groups: 2, tf32: false };
        let [x, w, y] = [[3, 4, 10, 9], [6, 2, 3, 2], [3, 6, 5, 11]].map(|shape| channels_last(&shape));
        for (part, layouts) in [
            (ConvolutionPart::Output, [x, w, y]),
            (ConvolutionPart::InputGrad, [y, w, x]),
            (ConvolutionPart::WeightGrad, [x, y, w]),
        ] {
            for dtype in [DType::F32, DType::BF16] {
                Problem { convolution, part, dtype, layouts }.graph().unwrap_or_else(|failure| panic!("{}", failure.0));
            }
        }
    }
}
