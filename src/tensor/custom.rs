//! The escape hatches: a derivative and a kernel that the user writes.

use super::{Shape, Tensor, arguments::checked};
use crate::{
    device::Device,
    dtype::{DType, Element, sealed},
    graph::{Op, Value},
    layout,
    origin::{Origin, enter, fail, require},
};
use parking_lot::Mutex;
use std::{collections::BTreeSet, fmt, sync::Arc};

impl Tensor {
    /// The same value, whose gradient reaches `inputs` by `rule` in place of the ops that made it.
    ///
    /// The rule takes this tensor's gradient, the inputs and this tensor, and gives a gradient for each input, in that
    /// input's shape. If it is written in tensor ops, it can be differentiated again. A tracked tensor that is not among
    /// `inputs` gets nothing from here.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// // The straight-through estimator: round, but pass the gradient on as it is.
    /// let x = Tensor::from_vec(vec![0.4, 1.7], [2]).with_grad();
    /// let y = x.round().with_derivative(&[&x], |gradient, _inputs, _output| vec![gradient.clone()]);
    /// (y * 3.0).sum().backward();
    /// assert_eq!(x.grad().unwrap().to_vec(), [3.0, 3.0]);
    /// ```
    #[track_caller]
    pub fn with_derivative(
        &self,
        inputs: &[&Tensor],
        rule: impl Fn(&Tensor, &[Tensor], &Tensor) -> Vec<Tensor> + Send + Sync + 'static,
    ) -> Tensor {
        let _op = enter("with_derivative");
        self.require_float();
        let checked_rule = move |gradient: &Tensor, saved: &[Tensor]| {
            let (output, inputs) = saved.split_last().expect("the output is saved last");
            let (gradients, line) = (rule(gradient, inputs, output), Origin::current().location);
            let (given, needed) = (gradients.len(), inputs.len());
            require!(given == needed, "the rule at {line} gave {given} gradients for {needed} inputs");
            for (at, (gradient, input)) in gradients.iter().zip(inputs).enumerate() {
                require!(
                    !input.requires_grad() || (gradient.shape(), gradient.device()) == (input.shape(), input.device()),
                    "the rule at {line} gave {:?} on {} for input {at}, which is {:?} on {}",
                    gradient.shape(),
                    gradient.device(),
                    input.shape(),
                    input.device()
                );
            }
            gradients
        };
        self.clone().recorder().wrt_all(inputs, Arc::new(checked_rule)).done()
    }
}

type Closure = dyn Fn(&[&Tensor], &[usize]) -> Tensor + Send + Sync;

/// An op that the user writes: a Rust closure for the CPU, and source code for each other device that it should run on.
///
/// Its inputs and its output have one dtype, and are row-major. It fuses with nothing, and has no derivative until
/// [`Tensor::with_derivative`] gives its result one.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let hypot = CustomKernel::new("hypot", |inputs: &[&[f32]], output: &mut [f32], _shapes| {
///     for (i, result) in output.iter_mut().enumerate() {
///         *result = inputs[0][i].hypot(inputs[1][i]);
///     }
/// })
/// .wgsl("fn compute(i: u32) -> f32 { return length(vec2(input0(i), input1(i))); }");
/// let source = "__device__ void compute(const float* a, const float* b, float* output, long long i) {
///     output[i] = hypotf(a[i], b[i]);
/// }";
/// // SAFETY: it is applied to two inputs in the output's shape.
/// let hypot = unsafe { hypot.cuda(source) };
///
/// let [a, b] = [3.0, 4.0].map(|side| Tensor::full([2], side).to(Device::best()));
/// assert_eq!(hypot.apply(&[&a, &b], [2]).round().to_vec(), [5.0, 5.0]);
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomKernel {
    name: &'static str,
    dtype: DType,
    closure: Arc<Closure>,
    cuda: Option<&'static str>,
    wgsl: Option<&'static str>,
}

impl CustomKernel {
    /// The closure takes the inputs' elements, the output's, which start at zero, and the shapes of the inputs and then
    /// of the output. It runs inside [`apply`](CustomKernel::apply), on the calling thread.
    pub fn new<T: Element>(
        name: &'static str,
        closure: impl Fn(&[&[T]], &mut [T], &[&[usize]]) + Send + Sync + 'static,
    ) -> CustomKernel {
        // Outside any plan, so that it holds no lock: it may panic, use threads, or use tensors.
        let closure = move |inputs: &[&Tensor], shape: &[usize]| {
            let data: Vec<Vec<T>> = inputs.iter().map(|input| input.to_data()).collect();
            let Ok(zeros) = bytemuck::try_zeroed_vec(layout::numel(shape)) else {
                fail!("there is no memory for an output of {shape:?}")
            };
            let mut output = <T as sealed::Element>::from_raw(zeros);
            let shapes: Vec<&[usize]> = inputs.iter().map(|input| input.shape()).chain([shape]).collect();
            closure(&data.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut output, &shapes);
            Tensor::upload(&output, shape, Device::Cpu)
        };
        CustomKernel { name, dtype: T::DTYPE, closure: Arc::new(closure), cuda: None, wgsl: None }
    }

    /// CUDA C, without headers, that defines `__device__ void compute(const T* input, ..., T* output, long long i)`.
    ///
    /// It is called once for each element `i` of the output, and must write it. `shapes[operand][dim]` holds the sizes
    /// that the closure gets. A half is the `unsigned short` of its bits. An error in the source comes out of the next
    /// read.
    ///
    /// # Safety
    /// Nothing checks its pointers. For all that the kernel is applied to, `compute` must take one pointer for each input,
    /// read only within the inputs, and write only element `i` of the output.
    #[allow(unsafe_code)]
    pub unsafe fn cuda(self, source: &str) -> CustomKernel {
        CustomKernel { cuda: Some(interned(source)), ..self }
    }

    /// WGSL that defines `fn compute(i: u32) -> T`, which gives element `i` of the output.
    ///
    /// It reads the inputs' elements through `input0(index)`, `input1(index)` and so on, and `shapes[operand][dim]` holds
    /// the sizes that the closure gets. `T` is `bool`, `f64`, `f32` for the other floats, `i32` or `u32` for integers of
    /// up to 32 bits, and a `vec2u` of the low and high words for those of 64. An error in the source comes out of the
    /// next read.
    pub fn wgsl(self, source: &str) -> CustomKernel {
        CustomKernel { wgsl: Some(interned(source)), ..self }
    }

    /// Runs the kernel on the inputs' device, for an output of `shape`.
    ///
    /// # Panics
    /// If it has no source for that device.
    #[track_caller]
    pub fn apply(&self, inputs: &[&Tensor], shape: impl Shape) -> Tensor {
        let (_op, shape) = (enter(self.name), checked(shape.sizes()));
        let Some(first) = inputs.first() else { fail!("a kernel needs an input, whose device it runs on") };
        for (at, input) in inputs.iter().enumerate() {
            first.require_same_device(input);
            let (own, needed) = (input.dtype(), self.dtype);
            require!(own == needed, "input {at} is {own}, but the kernel takes {needed}. Cast it with `to_dtype`");
        }
        let (language, source) =
            if let Device::Wgpu(_) = first.device() { ("wgsl", self.wgsl) } else { ("cuda", self.cuda) };
        let output = match (first.device(), source) {
            (Device::Cpu, _) => (self.closure)(inputs, &shape),
            (_, Some(source)) => {
                require!(inputs.iter().all(|input| input.numel() > 0) || shape.contains(&0), "an input is empty");
                let values = inputs.iter().map(|input| input.value.clone()).collect();
                Tensor::new(Value::record(Op::Custom(source), values, shape, self.dtype))
            }
            (device, None) => {
                fail!(
                    "the kernel has no source for {device}. Add one with `.{language}(source)`, or move the inputs to the CPU"
                )
            }
        };
        let refuse = |_: &Tensor| -> Tensor {
            let line = Origin::current().location;
            fail!(
                "the kernel at {line} has no derivative. Call `with_derivative` on its result, or `detach` its inputs"
            )
        };
        inputs.iter().fold(output.recorder(), |recorder, input| recorder.linear(input, refuse)).done()
    }
}

impl fmt::Debug for CustomKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<&str> = self.cuda.map(|_| "cuda").into_iter().chain(self.wgsl.map(|_| "wgsl")).collect();
        write!(f, "CustomKernel({} of {}, with sources for {sources:?})", self.name, self.dtype)
    }
}

/// Plans outlive a kernel, so each distinct source is kept for good, once.
fn interned(source: &str) -> &'static str {
    static SOURCES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut sources = SOURCES.lock();
    let kept = sources.get(source).copied().unwrap_or_else(|| String::leak(source.to_owned()));
    sources.insert(kept);
    kept
}
