//! A user's kernel: their function for one element, in a launch that calls it for each.

use super::{
    Cuda,
    call::{CallArguments, Prepared},
    driver::{Function, Outcome, Stream},
    rows::{THREADS, grid},
};
use crate::{dtype::DType, ir::plan::Call, layout};
use std::sync::Arc;

struct Custom {
    function: Arc<Function>,
    elements: u64,
}

pub(super) fn prepare(cuda: &Cuda, call: &Call, source: &str) -> Outcome<Arc<dyn Prepared>> {
    let shapes: Vec<&[usize]> = call.inputs.iter().chain(&call.outputs).map(|operand| &*operand.shape).collect();
    let function = cuda.kernels.one(&wrap(source, call.outputs[0].dtype, &shapes))?;
    Ok(Arc::new(Custom { function, elements: layout::numel(&call.outputs[0].shape) as u64 }))
}

/// The user's names are in a namespace, where they cannot clash with the prelude's.
fn wrap(source: &str, dtype: DType, shapes: &[&[usize]]) -> String {
    let (element, last) = (if dtype.is_half() { DType::U16 } else { dtype }, shapes.len() - 1);
    // A source that does not ask for the sizes is compiled once for them all.
    let table = source.contains("shapes").then(|| {
        let rows = format!("{shapes:?}").replace('[', "{").replace(']', "}");
        format!("__device__ const long long shapes[{}][{}] = {rows};", shapes.len(), layout::MAX_RANK)
    });
    let inputs: String = (0..last).map(|at| format!("(const {element}*)parameters.words[{at}], ")).collect();
    format!(
        "namespace custom {{\n{}\n#line 1\n{source}\n}}
        extern \"C\" __global__ void __launch_bounds__({THREADS}) fused(const Parameters<{}> parameters) {{
            const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
            if (i < (i64)parameters.words[{}]) custom::compute({inputs}({element}*)parameters.words[{last}], i);
        }}\n",
        table.unwrap_or_default(),
        last + 2,
        last + 1
    )
}

impl Prepared for Custom {
    fn workspace_bytes(&self) -> usize {
        0
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let mut words: Vec<u64> = arguments.inputs().chain(arguments.outputs()).chain([self.elements]).collect();
        self.function.launch(stream, grid(self.elements, THREADS.into())?, THREADS, &mut words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::{libraries, nvrtc};

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_a_source_only_if_its_signature_fits() {
        libraries::nvrtc_version().expect("NVRTC is found");
        let source = "__device__ float power(float x) { return x * x; }
            __device__ void compute(const float* x, const float* y, float* output, long long i) {
                output[i] = power(x[i * shapes[0][1]]) + hypotf(y[0], 1.0f);
            }";
        let compile = |dtype| nvrtc::compile(&wrap(source, dtype, &[&[3, 5], &[], &[3]]), 75).map_err(|why| why.0);
        compile(DType::F32).unwrap();
        assert!(compile(DType::F64).unwrap_err().contains("const float"));
    }
}
