//! A plan in words and as a Graphviz picture.

use super::{
    describe::describe,
    engine::{Engine, devices_of},
};
use crate::{
    error::Result,
    graph::{Program, Value},
    ir::plan::{Plan, Step},
    origin::Origin,
};
use std::{
    fmt::{self, Write},
    sync::Arc,
};

/// What computing some tensors would run, from [`explain`](crate::explain). `Display` lists the kernels.
pub struct Explanation {
    /// One for each device.
    pub(crate) plans: Vec<(Program, Arc<Plan>)>,
}

impl Explanation {
    pub(crate) fn of(values: &[Value]) -> Result<Explanation> {
        let plan = |device| Engine::of(device)?.explain(values);
        let plans = devices_of(values.iter().map(|value| value.device)).into_iter().map(plan);
        Ok(Explanation { plans: plans.collect::<Result<_>>()? })
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.plans.iter().flat_map(|(_, plan)| &plan.steps)
    }

    /// The number of kernels and library calls.
    pub fn launches(&self) -> usize {
        self.steps().count()
    }

    /// The bytes that they read and write.
    pub fn bytes_moved(&self) -> usize {
        self.steps().map(|step| step.bytes).sum()
    }

    /// The recorded primitives before fusion, a line each.
    pub fn graph(&self) -> String {
        let nodes = self.plans.iter().flat_map(|(program, _)| recorded(program).enumerate());
        nodes.fold(String::new(), |mut text, (id, (label, inputs))| {
            let operands: String = inputs.iter().map(|input| format!(" %{input}")).collect();
            let _ = writeln!(text, "%{id} = {}{operands}  {}  {}", label[0], label[1], label[2]);
            text
        })
    }

    /// The buffers and steps after fusion, with each kernel's code. The text is for reading, and may change.
    pub fn plan(&self) -> String {
        self.plans.iter().map(|(_, plan)| plan.to_string()).collect()
    }

    /// The recorded primitives before fusion, as Graphviz DOT.
    pub fn graph_dot(&self) -> String {
        dot(self.plans.iter().map(|(program, _)| recorded(program).collect()))
    }

    /// The kernels after fusion and what each waits for, as Graphviz DOT.
    pub fn dot(&self) -> String {
        fn node(step: &Step) -> (Vec<String>, &[usize]) {
            ([describe(step), amount(step.bytes)].into_iter().chain(by_line(&step.origins)).collect(), &step.after)
        }
        dot(self.plans.iter().map(|(_, plan)| plan.steps.iter().map(node).collect()))
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.plans.iter().flat_map(|(program, _)| &program.nodes).filter(|node| node.op().is_some());
        let temporaries = amount(self.plans.iter().map(|(_, plan)| plan.arena_bytes).sum());
        let (launches, moved) = (self.launches(), amount(self.bytes_moved()));
        writeln!(f, "primitives: {}, launches: {launches}, moved: {moved}, temporaries: {temporaries}", nodes.count())?;
        for (index, step) in self.steps().enumerate() {
            writeln!(f, "{:>4}. {}: {}", index + 1, describe(step), amount(step.bytes))?;
            by_line(&step.origins).iter().try_for_each(|line| writeln!(f, "        {line}"))?;
        }
        self.plans.iter().flat_map(|(_, plan)| &plan.refusals).try_for_each(|refusal| writeln!(f, "{refusal}"))
    }
}

impl fmt::Debug for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Each node's op, type and origin, and its inputs.
fn recorded(program: &Program) -> impl Iterator<Item = (Vec<String>, &[usize])> {
    program.nodes.iter().map(|node| {
        let name = node.op().map_or("input".to_owned(), |op| op.name());
        (vec![name, format!("{}{:?}", node.dtype, node.shape), node.origin.to_string()], &*node.inputs)
    })
}

fn dot<'a>(graphs: impl Iterator<Item = Vec<(Vec<String>, &'a [usize])>>) -> String {
    let mut text = String::from("digraph oxyfuse {\n  node [shape=box, fontname=monospace];\n");
    for (graph, nodes) in graphs.enumerate() {
        for (id, (lines, inputs)) in nodes.iter().enumerate() {
            let escape = |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;") + "\\l";
            let _ = writeln!(text, "  n{graph}_{id} [label=\"{}\"];", lines.iter().map(escape).collect::<String>());
            for input in *inputs {
                let _ = writeln!(text, "  n{graph}_{input} -> n{graph}_{id};");
            }
        }
    }
    text + "}\n"
}

/// `file:line: op, op`, for each line.
fn by_line(origins: &[Origin]) -> Vec<String> {
    let mut lines: Vec<(String, Vec<String>)> = Vec::new();
    for origin in origins {
        let line = format!("{}:{}", origin.location.file(), origin.location.line());
        match lines.iter_mut().find(|(known, _)| *known == line) {
            Some((_, ops)) => ops.push(origin.name()),
            None => lines.push((line, vec![origin.name()])),
        }
    }
    lines.into_iter().map(|(line, ops)| format!("{line}: {}", ops.join(", "))).collect()
}

fn amount(bytes: usize) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let unit = units.into_iter().find(|(size, _)| bytes as f64 >= *size);
    unit.map_or(format!("{bytes} B"), |(size, unit)| format!("{:.1} {unit}", bytes as f64 / size))
}
