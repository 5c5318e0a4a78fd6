//! From recorded values to a draft's nodes.

use super::{
    draft::{Draft, Id, Item, Node, int, ints, text},
    large::{self, Large, fill},
};
use crate::{
    DType, Tensor,
    dtype::{Number, sealed::Scalar},
    graph::{Body, Op, Value},
    ir::op::{AttentionPart, Combiner, Grouping, MapOp, Merge},
    layout::resized,
};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

pub(super) struct Lowering<'a> {
    pub draft: Draft,
    /// By sequence, as are the names.
    pub ids: FxHashMap<u64, Id>,
    pub names: &'a FxHashMap<u64, String>,
    /// A value from before this sequence is a weight, even if it is still pending.
    pub start: u64,
    /// By body and operands: the `Scan` that gives all of a loop's results.
    pub loops: FxHashMap<(usize, Vec<Id>), Id>,
}

/// What arithmetic on a dtype is done in. Runtimes have few kernels for the others.
fn usual(dtype: DType) -> DType {
    match dtype {
        DType::Bool | DType::U8 | DType::I8 | DType::U16 | DType::I16 => DType::I32,
        DType::U32 => DType::I64,
        DType::BF16 => DType::F32,
        _ => dtype,
    }
}

impl Lowering<'_> {
    fn pending(&self, value: &Value) -> Option<(Op, crate::graph::Inputs)> {
        let is_weight = self.names.contains_key(&value.sequence) || value.sequence < self.start;
        value.pending().filter(|(op, _)| !is_weight || (op.is_fill() && !self.names.contains_key(&value.sequence)))
    }

    /// Lowers what it is made from in recording order, as a graph may be deeper than the stack. A leaf waits for its first
    /// reader, so that a table has one place whether this trace made it or an earlier one.
    pub fn id(&mut self, value: &Value) -> Id {
        let (mut found, mut open) = (BTreeMap::new(), vec![value.clone()]);
        while let Some(next) = open.pop() {
            if !self.ids.contains_key(&next.sequence) && !found.contains_key(&next.sequence) {
                let inputs = self.pending(&next).into_iter().flat_map(|(_, inputs)| inputs);
                open.extend(inputs.filter(|input| self.pending(input).is_some_and(|(_, own)| !own.is_empty())));
                found.insert(next.sequence, next);
            }
        }
        for (sequence, next) in found {
            let _origin = next.origin.resume();
            let id = self.lower(&next);
            self.draft.entries[id].source.get_or_insert((next.shape.to_vec(), next.origin));
            self.ids.insert(sequence, id);
        }
        self.ids[&value.sequence]
    }

    fn id_as(&mut self, value: &Value, dtype: DType) -> Id {
        match fill(value).filter(|_| value.rank() == 0 && !self.names.contains_key(&value.sequence)) {
            Some(number) => self.number(number, dtype),
            None => {
                let id = self.id(value);
                self.draft.cast(id, value.dtype, dtype)
            }
        }
    }

    fn number(&mut self, number: impl Scalar, dtype: DType) -> Id {
        self.draft.push(Item::Number(Number::from_bits(number.to_number().to_bits(dtype), dtype), dtype))
    }

    fn shaped(&mut self, op: &'static str, id: Id, shape: &[usize]) -> Id {
        let shape = self.draft.sizes(shape);
        self.draft.node(op, &[id, shape], [])
    }

    /// onnxruntime expands every dtype but `bf16`.
    fn expand(&mut self, id: Id, value: &Value) -> Id {
        let wide = if value.dtype == DType::BF16 { DType::F32 } else { value.dtype };
        let widened = self.draft.cast(id, value.dtype, wide);
        let expanded = self.shaped("Expand", widened, &value.shape);
        self.draft.cast(expanded, wide, value.dtype)
    }

    fn range(&mut self, len: usize) -> Id {
        let bounds = [0, len, 1].map(|number| self.number(number, DType::I64));
        self.draft.node("Range", &bounds, [])
    }

    fn iota(&mut self, value: &Value) -> Id {
        let range = self.range(value.numel());
        let shaped = self.shaped("Reshape", range, &value.shape);
        self.draft.cast(shaped, DType::I64, value.dtype)
    }

    fn unsupported(&mut self, what: impl std::fmt::Display, value: &Value) -> Id {
        self.draft.push(Item::Unsupported(format!("{} needs {what}", value.origin)))
    }

    fn leaf(&mut self, value: &Value) -> Id {
        if let Some(error) = value.failure() {
            return self.draft.push(Item::Unsupported(error.to_string()));
        }
        // Positions that were counted on the host, or moved to a device, follow the sizes as any others do.
        let is_count = value.sequence >= self.start && value.known_range() == Some((0, value.numel() as i64 - 1));
        let counted =
            || Tensor::untracked(value.clone()).try_to_data::<i64>().is_ok_and(|all| all.is_sorted_by(i64::lt));
        if is_count && counted() {
            return self.iota(value);
        }
        self.draft.push(Item::Weight(self.names.get(&value.sequence).cloned(), value.clone()))
    }

    fn lower(&mut self, value: &Value) -> Id {
        if value.dtype.fp8().is_some() {
            return self.unsupported("8-bit floats", value);
        }
        let Some((op, x)) = self.pending(value) else { return self.leaf(value) };
        if let Some(large) = large::recognize(value) {
            return self.large(large, value);
        }
        let ids: Vec<Id> = x.iter().map(|input| self.id(input)).collect();
        let (shape, dtype) = (&*value.shape, value.dtype);
        match op {
            Op::Constant(bits) | Op::Scalar(bits) => {
                let number = self.number(Number::from_bits(bits, dtype), dtype);
                if shape.is_empty() { number } else { self.expand(number, value) }
            }
            Op::Iota => self.iota(value),
            Op::Map(MapOp::Cast) => self.id_as(&x[0], dtype),
            Op::Map(map) => self.map(map, &x, value),
            Op::Reshape => self.reshape(ids[0], shape),
            Op::Expand => self.expand(ids[0], value),
            Op::Permute(order) => {
                let order = order.order(shape.len()).into_iter().map(|dim| dim as i64);
                self.draft.node("Transpose", &ids, [ints("perm", order)])
            }
            Op::Slice { dim, start, step } => self.slice(&x[0], dim.into(), start, step, shape[usize::from(dim)]),
            Op::Unfold { dim, step, dilation } => self.unfold(&x[0], dim.into(), [step, dilation], shape),
            Op::Contiguous => ids[0],
            Op::Reduce { combiner, axes } => {
                let op = match combiner {
                    Combiner::Sum => "ReduceSum",
                    Combiner::Prod => "ReduceProd",
                    Combiner::Max => "ReduceMax",
                    Combiner::Min => "ReduceMin",
                };
                let node =
                    Large { op, operands: x.to_vec(), axes: Some(axes), attributes: vec![], needs_reshape: false };
                self.large(node, value)
            }
            Op::Gather { dim } => self.gather(&x[0], dim.into(), &x[1]),
            Op::Scatter { dim, merge } => {
                let reduction = match merge {
                    Merge::Replace => "none",
                    Merge::Add => "add",
                    Merge::Max => "max",
                };
                let inputs = [ids[0], self.id_as(&x[1], DType::I64), ids[2]];
                self.draft.node("ScatterElements", &inputs, [int("axis", dim.into()), text("reduction", reduction)])
            }
            Op::Assign => self.id(&assigned(&x)),
            Op::Concat { dim } => self.draft.node("Concat", &ids, [int("axis", dim.into())]),
            Op::Matmul { .. } => {
                let wide = usual(dtype);
                let operands: Vec<Id> = x.iter().map(|operand| self.id_as(operand, wide)).collect();
                let product = self.draft.node("MatMul", &operands[..2], []);
                let sum = operands[2..].iter().fold(product, |y, &bias| self.draft.node("Add", &[y, bias], []));
                self.draft.cast(sum, wide, dtype)
            }
            Op::GroupedMatmul(Grouping::Rows) => self.id(&large::grouped_matmul([&x[0], &x[1], &x[2]])),
            Op::Attention(settings, AttentionPart::Output) => self.id_as(&large::attention(settings, &x), dtype),
            Op::Attention(settings, part) => self.id(&settings.decompose(part, &x)),
            Op::Convolution(settings, part) => self.id(&settings.decompose(part, [&x[0], &x[1]], shape)),
            Op::Fourier(transform) => self.id(&transform.decompose(&x[0])),
            Op::Composite(composite) => self.id_as(&(composite.expand)(&x), dtype),
            Op::Scan(Combiner::Sum) => {
                let axis = self.number(1, DType::I64);
                self.draft.node("CumSum", &[ids[0], axis], [])
            }
            Op::Argsort { descending } => self.ranked(ids[0], shape[1], descending),
            Op::Select { rank } => {
                let (order, last) = (self.ranked(ids[0], rank + 1, false), self.draft.ints([-1]));
                self.draft.node("Gather", &[order, last], [int("axis", 1)])
            }
            Op::Loop { body, result } => {
                let key = (std::ptr::from_ref(body.0).addr(), ids);
                let scan = self.loops.get(&key).copied().unwrap_or_else(|| self.scan(&body, &x));
                self.loops.insert(key, scan);
                if result == 0 { scan } else { self.draft.push(Item::Output(scan, result as usize)) }
            }
            Op::Random => self.unsupported("random numbers. Call `eval` first, or make them an input", value),
            Op::Scan(_) => self.unsupported("a running product, which opset 21 lacks", value),
            Op::Solver(_) => self.unsupported("a matrix decomposition, which ONNX lacks", value),
            Op::Unpack(_) | Op::PackedMatmul { .. } => {
                self.unsupported("quantised weights, whose blocks ONNX lacks. Export the model in floats", value)
            }
            Op::Custom(_) | Op::GroupedMatmul(_) | Op::Placeholder(_) => {
                self.unsupported("a kernel that ONNX lacks", value)
            }
        }
    }

    /// One that follows another takes its place.
    fn reshape(&mut self, id: Id, shape: &[usize]) -> Id {
        match &self.draft.entries[id].item {
            Item::Node(earlier) if earlier.op == "Reshape" => self.shaped("Reshape", earlier.inputs[0], shape),
            _ => self.shaped("Reshape", id, shape),
        }
    }

    fn large(&mut self, Large { op, operands, axes, attributes, needs_reshape }: Large, value: &Value) -> Id {
        let dtype = usual(operands[0].dtype);
        let mut inputs: Vec<Id> = operands.iter().map(|operand| self.id_as(operand, dtype)).collect();
        inputs.extend(axes.map(|axes| self.draft.ints(axes.iter().map(|dim| dim as i64))));
        let id = self.draft.push(Item::Node(Node { op, inputs, attributes, outputs: 1, body: None }));
        let id = if op == "IsNaN" { id } else { self.draft.cast(id, dtype, value.dtype) };
        if needs_reshape { self.reshape(id, &value.shape) } else { id }
    }

    fn map(&mut self, op: MapOp, x: &[Value], value: &Value) -> Id {
        use MapOp::*;
        let conditions = usize::from(op == Select);
        // A number has the dtype that its half is computed in.
        let common = x[conditions..].iter().map(|operand| operand.dtype).reduce(DType::promote).unwrap_or(value.dtype);
        let is_logical = common == DType::Bool && matches!(op, Not | And | Or | Xor | Eq | Select);
        let wide = match op {
            _ if is_logical => common,
            Shl | Shr => common,
            // A choice only moves bits, and onnxruntime has none among `u64`s.
            Select if common == DType::U64 => DType::I64,
            _ => usual(common),
        };
        let widened = x[conditions..].iter().map(|operand| operand.cast(common.computed_in()));
        if let Some(spelled) = large::spelled_out(op, &Vec::from_iter(x[..conditions].iter().cloned().chain(widened))) {
            return self.id_as(&spelled, value.dtype);
        }
        let mut attributes = Vec::new();
        let name = match op {
            Not | And | Or | Xor => {
                let at = [Not, And, Or, Xor].iter().position(|own| *own == op).unwrap_or(0);
                match is_logical {
                    true => ["Not", "And", "Or", "Xor"][at],
                    false => ["BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor"][at],
                }
            }
            Shl | Shr if !common.is_unsigned() => {
                return self.unsupported("a signed shift, which opset 21 lacks", value);
            }
            Shl | Shr => {
                attributes.push(text("direction", if op == Shl { "LEFT" } else { "RIGHT" }));
                "BitShift"
            }
            Rem => {
                attributes.push(int("fmod", 1));
                "Mod"
            }
            Neg => "Neg",
            Abs => "Abs",
            Floor => "Floor",
            Ceil => "Ceil",
            Round => "Round",
            Sqrt => "Sqrt",
            Exp | QuickExp => "Exp",
            Log => "Log",
            Sin => "Sin",
            Cos => "Cos",
            Tan => "Tan",
            Asin => "Asin",
            Acos => "Acos",
            Atan => "Atan",
            Sinh => "Sinh",
            Cosh => "Cosh",
            Tanh => "Tanh",
            Sigmoid => "Sigmoid",
            Erf | QuickErf => "Erf",
            Encode(_) => unreachable!("only the compiler makes it"),
            Add => "Add",
            Sub => "Sub",
            Mul => "Mul",
            Div => "Div",
            Pow => "Pow",
            Max => "Max",
            Min => "Min",
            Eq => "Equal",
            Lt => "Less",
            Le => "LessOrEqual",
            Select => "Where",
            Cast | Trunc | Rsqrt | Exp2 | Expm1 | Log2 | Log10 | Log1p | Atan2 | Ne => {
                unreachable!("it is spelled out")
            }
        };
        let dtype = |at: usize| if at < conditions { DType::Bool } else { wide };
        let inputs = x.iter().enumerate().map(|(at, operand)| self.id_as(operand, dtype(at))).collect();
        let id = self.draft.push(Item::Node(Node { op: name, inputs, attributes, outputs: 1, body: None }));
        self.draft.cast(id, if op.is_comparison() { DType::Bool } else { wide }, value.dtype)
    }

    /// With zeros along `dim` wherever it lacks an element from `least` to `most`, and how many came before it.
    fn covering(&mut self, x: &Value, dim: usize, least: i64, most: i64) -> (Id, i64) {
        let pads = [(-least).max(0), (most + 1 - x.shape[dim] as i64).max(0)];
        if pads == [0, 0] {
            return (self.id(x), 0);
        }
        let wide = usual(x.dtype);
        let inputs = [self.id_as(x, wide), self.draft.ints(pads), self.number(0, wide), self.draft.sizes(&[dim])];
        let padded = self.draft.node("Pad", &inputs, []);
        (self.draft.cast(padded, wide, x.dtype), pads[0])
    }

    fn slice(&mut self, x: &Value, dim: usize, start: i64, step: i64, len: usize) -> Id {
        let last = start + (len as i64 - 1) * step;
        let (source, before) = self.covering(x, dim, start.min(last), start.max(last));
        if step == 1 && start <= 0 && last + 1 >= x.shape[dim] as i64 {
            return source;
        }
        // A negative end would count from the back.
        let end = Some(before + last + step.signum()).filter(|&end| end >= 0).unwrap_or(i64::MIN);
        let bounds = [start + before, end, dim as i64, step].map(|number| self.draft.ints([number]));
        self.draft.node("Slice", &[&[source], &bounds[..]].concat(), [])
    }

    fn unfold(&mut self, x: &Value, dim: usize, steps: [i64; 2], shape: &[usize]) -> Id {
        let [across, within] = [0, 1].map(|at| (shape[dim + at] as i64 - 1) * steps[at]);
        let (source, before) = self.covering(x, dim, across.min(0) + within.min(0), across.max(0) + within.max(0));
        let number = |number: i64| Value::scalar(number, &[], DType::I64, x.device);
        let [windows, offsets] =
            [0, 1].map(|at| Value::positions(shape[dim + at], at, 2, x.device) * number(steps[at]));
        let index = self.id(&(windows + offsets + number(before)));
        self.draft.node("Gather", &[source, index], [int("axis", dim as i64)])
    }

    fn gather(&mut self, source: &Value, dim: usize, index: &Value) -> Id {
        let (len, narrow) = (index.shape[dim], index.peel(|op| op == Op::Expand));
        let is_vector = narrow.shape == resized(&vec![1; index.rank()], dim, len);
        let (op, index) = match is_vector && resized(&source.shape, dim, len) == index.shape {
            true => ("Gather", narrow.reshape(&[len])),
            false => ("GatherElements", index.clone()),
        };
        let inputs = [self.id(source), self.id_as(&index, DType::I64)];
        self.draft.node(op, &inputs, [int("axis", dim as i64)])
    }

    /// The positions of each row's first elements in sorted order.
    fn ranked(&mut self, rows: Id, count: usize, descending: bool) -> Id {
        let (inputs, attributes) = (vec![rows, self.draft.sizes(&[count])], vec![int("largest", descending.into())]);
        let top = self.draft.push(Item::Node(Node { op: "TopK", inputs, attributes, outputs: 2, body: None }));
        self.draft.push(Item::Output(top, 1))
    }

    fn scan(&mut self, body: &Body, x: &[Value]) -> Id {
        let (operands, captures) = x.split_at(body.states + body.slices);
        let (mut values, mut variables) = (Vec::new(), Vec::new());
        for (at, operand) in operands.iter().enumerate() {
            let shape = &operand.shape[usize::from(at >= body.states)..];
            values.push(Value::leaf(Op::Placeholder(at), shape, operand.dtype, operand.device));
            variables.push(self.draft.push(Item::Variable(operand.dtype)));
            self.ids.insert(values[at].sequence, variables[at]);
        }
        let results = body.step(values, captures).iter().map(|result| self.id(result)).collect();
        let directions = |count: usize| vec![i64::from(body.is_reversed); count];
        let mut attributes =
            vec![int("num_scan_inputs", body.slices as i64), ints("scan_input_directions", directions(body.slices))];
        let stacked = body.results.len() - body.states;
        attributes.extend((stacked > 0).then(|| ints("scan_output_directions", directions(stacked))));
        let (inputs, outputs) = (operands.iter().map(|operand| self.id(operand)).collect(), body.results.len());
        self.draft.push(Item::Node(Node { op: "Scan", inputs, attributes, outputs, body: Some([variables, results]) }))
    }
}

/// `(base, source, starts...)` as a choice between the base and the padded source.
fn assigned(x: &[Value]) -> Value {
    let (base, source) = (&x[0], &x[1]);
    let partial = (0..base.rank()).filter(|&dim| source.shape[dim] < base.shape[dim]);
    let starts = partial.zip(x[2..].iter().map(|start| fill(start).expect("a start is a number").to_f64() as i64));
    let starts: Vec<(usize, i64)> = starts.collect();
    let placed = |x: Value| starts.iter().fold(x, |x, &(dim, start)| x.slice(dim, -start, 1, base.shape[dim]));
    placed(Value::constant(1, &source.shape, DType::Bool, base.device)).select(&placed(source.clone()), base)
}
