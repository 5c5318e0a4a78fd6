//! Convolution and its two gradients through cuDNN, on channels-last tensors.

use super::{
    cudnn::{Cudnn, Descriptor, Finished, Graph, Home, Layout, Plan, data_type},
    driver::{Outcome, Stream},
    executable::{CallSite, Prepared},
};
use crate::{
    DType,
    graph::{Convolution, ConvolutionPart},
    memory::Address,
    plan::{Call, Operand},
};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*, cudnnBackendDescriptorType_t::*,
    cudnnBackendHeurMode_t::*, cudnnBackendNumericalNote_t as Note, cudnnBackendNumericalNote_t::*,
    cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
};
use lru::LruCache;
use parking_lot::Mutex;
use std::{num::NonZero, sync::Arc};

const CACHED_PROBLEMS: NonZero<usize> = NonZero::new(1024).unwrap();
/// For `f32`, the heuristic may list dozens of TF32 engines before the first strict one.
const ENGINES: usize = 256;

pub(super) struct Plans(Mutex<LruCache<Problem, Arc<Plan>>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    convolution: Convolution,
    part: ConvolutionPart,
    dtype: DType,
    /// The call's two inputs, then its output.
    layouts: [Layout; 3],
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
        let build = || -> Outcome<Arc<Plan>> {
            let graph = problem.graph()?;
            let plan = |mode| graph.plan(cudnn, &problem.acceptable(graph.engines_by(cudnn, mode, ENGINES)?));
            plan(CUDNN_HEUR_MODE_A).or_else(|_| plan(CUDNN_HEUR_MODE_FALLBACK)).map(Arc::new)
        };
        Ok(self.0.lock().try_get_or_insert(problem, build)?.clone())
    }
}

/// The planner lets a dimension of size one have any stride, but cuDNN tells the format by them all.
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

    /// The engines that keep the precision that was asked for, the deterministic ones first.
    fn acceptable(&self, engines: Vec<Finished>) -> Vec<Finished> {
        let strict = self.dtype == DType::F32 && !self.convolution.tf32;
        // On `f32`, tensor cores mean TF32. The two transforms lose more bits than a sum in any order does.
        let refused: &[Note] = match strict {
            true => &[CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_WINOGRAD, CUDNN_NUMERICAL_NOTE_FFT],
            false => &[],
        };
        let always = [CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION];
        let judged = engines.into_iter().filter_map(|engine| {
            let notes = notes(&engine).ok()?;
            let has = |note: &Note| notes.contains(&(*note as u32));
            (!refused.iter().chain(&always).any(has)).then(|| (has(&CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC), engine))
        });
        let mut judged: Vec<(bool, Finished)> = judged.collect();
        judged.sort_by_key(|(varies, _)| *varies);
        judged.into_iter().map(|(_, engine)| engine).collect()
    }
}

/// As plain numbers, since a later cuDNN may have notes that the bindings lack.
fn notes(configuration: &Finished) -> Outcome<Vec<u32>> {
    let mut notes = Vec::new();
    for engine in configuration.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)? {
        let mut found = [0u32; 32];
        let count = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &mut found)?;
        notes.extend(&found[..count]);
    }
    Ok(notes)
}

impl Prepared for Plan {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn launch(&self, site: CallSite<'_>, stream: Stream) -> Outcome {
        self.run(&site.inputs().chain(site.outputs()).collect::<Vec<Address>>(), site.workspace, stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cudnn_accepts_the_description_of_each_part() {
        if Cudnn::find().is_none() {
            return;
        }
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
