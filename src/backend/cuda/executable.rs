//! A plan's steps, ready to launch one by one or to record as a graph with their true dependencies.

use super::{
    Cuda,
    call::{CallArguments, Prepared},
    driver::{Failure, Function, Graph, Launch, Outcome, Stream},
    nvrtc,
};
use crate::{
    backend::{Bindings, Captured, Executable, Post, Readied},
    error::Result,
    ir::{
        loops::{self, Launches, Parameter},
        op::Routine,
        plan::{Call, Plan, Refusal, Work},
    },
    memory::{ALIGNMENT, Address},
};
use std::sync::Arc;

/// Calls with small workspaces take turns on this many, so that they can overlap. Those with large ones share one more.
const SMALL_WORKSPACES: usize = 3;
const SMALL_WORKSPACE_BYTES: usize = 4 << 20;
/// A plan of up to so many steps has no long chains to keep apart.
const FEW_STEPS: usize = 64;

enum Launcher {
    /// One after another.
    Kernels(Vec<(Arc<Function>, Launch, Vec<Parameter>)>),
    Call(Arc<dyn Prepared>),
}

impl Launcher {
    fn workspace_bytes(&self) -> usize {
        match self {
            Launcher::Call(call) => call.workspace_bytes(),
            Launcher::Kernels(kernels) => {
                kernels.iter().flat_map(|kernel| &kernel.2).map(Parameter::scratch_bytes).max().unwrap_or(0)
            }
        }
    }
}

pub(super) struct Compiled {
    cuda: &'static Cuda,
    plan: Arc<Plan>,
    launchers: Vec<Launcher>,
    /// By step.
    workspaces: Vec<Option<Lease>>,
    /// The kernel that posts the signal.
    post: Option<Arc<Function>>,
    workspace_bytes: [usize; SMALL_WORKSPACES + 1],
}

fn prepare(cuda: &'static Cuda, call: &Call) -> Outcome<Arc<dyn Prepared>> {
    match call.routine {
        Routine::Matmul { .. } | Routine::ScaledMatmul(_) => cuda.blas.prepare(call),
        Routine::Transpose => super::rows::transpose(cuda),
        Routine::Attention(attention) | Routine::AttentionGrad(attention) => {
            cuda.attention.prepare(cuda.cudnn()?, call, attention)
        }
        Routine::Convolution(convolution, part) => cuda.convolution.prepare(cuda.cudnn()?, call, convolution, part),
        Routine::GroupedMatmul(_)
        | Routine::PackedMatmul { .. }
        | Routine::Generated(_)
        | Routine::Flash(_)
        | Routine::KeptBits => {
            unreachable!("the compiler schedules it")
        }
        Routine::Scan(combiner) => super::rows::scan(cuda, call, combiner),
        Routine::Argsort { descending } => super::rows::argsort(cuda, call, descending),
        Routine::Select { rank } => super::rows::select(cuda, call, rank),
        Routine::Solver(solver) => cuda.solvers.prepare(cuda.context, &cuda.kernels, call, solver),
        Routine::Fourier(fourier) => cuda.fourier.prepare(cuda.context, call, fourier),
        Routine::Custom(source) => super::custom::prepare(cuda, call, source),
    }
}

pub(super) fn ready(cuda: &'static Cuda, plan: &Arc<Plan>, launches: Launches) -> Outcome<Readied> {
    let unscheduled = plan.steps.iter().zip(&launches.steps).filter(|(_, launches)| launches.is_empty());
    let calls: Vec<&Call> = unscheduled.filter_map(|(step, _)| step.work.call()).collect();
    let prepare_all = || {
        let prepared: Vec<_> = calls.iter().map(|call| prepare(cuda, call)).collect();
        (prepared, plan.signal.map(|_| cuda.kernels.one(nvrtc::POST.text)).transpose())
    };
    let (functions, (prepared, post)) = cuda.generated.load(&cuda.kernels, &launches.kernels, prepare_all)?;
    let refusals: Vec<Refusal> =
        calls.iter().zip(&prepared).filter_map(|(call, outcome)| refusal(call, outcome.as_ref().err()?)).collect();
    if !refusals.is_empty() {
        return Ok(Readied::Refused(refusals));
    }
    let calls = prepared.into_iter().collect::<Outcome<Vec<_>>>()?;
    let post = post?;

    let kernel = |launch: loops::Launch| {
        let loops = &launches.kernels[launch.kernel];
        let (threads, shared_bytes) = (loops.threads as u32, loops.shared_bytes() as u32);
        let grid = Launch { blocks: [launch.workgroups as u32, 1], threads, shared_bytes, early: false };
        (functions[launch.kernel].clone(), grid, launch.parameters)
    };
    let mut calls = calls.into_iter().map(Launcher::Call);
    let next = |own: Vec<loops::Launch>| match own.is_empty() {
        true => calls.next(),
        false => Some(Launcher::Kernels(own.into_iter().map(kernel).collect())),
    };
    let launchers: Vec<Launcher> = launches.steps.into_iter().filter_map(next).collect();
    let (plan, (workspaces, workspace_bytes)) = (plan.clone(), deal_workspaces(plan, &launchers));
    Ok(Readied::Executable(Box::new(Compiled { cuda, plan, launchers, workspaces, post, workspace_bytes })))
}

/// A step's use of a workspace.
#[derive(Clone, Copy)]
struct Lease {
    number: usize,
    /// Its last user, if the graph is to have an edge from that.
    after: Option<usize>,
}

/// Gives each step's workspace, and their sizes.
///
/// In a long plan a step prefers one whose last user it waits for in any case, so that independent chains stay so. In a short
/// one calls take turns, and keep even the edges that others imply: the driver then runs the graph 3% faster.
fn deal_workspaces(plan: &Plan, launchers: &[Launcher]) -> (Vec<Option<Lease>>, [usize; SMALL_WORKSPACES + 1]) {
    let (mut sizes, mut last_users) = ([0; SMALL_WORKSPACES + 1], [None; SMALL_WORKSPACES + 1]);
    let (is_short, mut turn) = (plan.steps.len() <= FEW_STEPS, 0);
    // By step and by workspace: the last of its users that the step waits for, or is.
    let mut awaited: Vec<[Option<usize>; SMALL_WORKSPACES + 1]> = Vec::new();
    let each = plan.steps.iter().zip(launchers).enumerate().map(|(index, (step, launcher))| {
        let mut own = std::array::from_fn(|at| step.after.iter().filter_map(|&earlier| awaited[earlier][at]).max());
        let bytes = launcher.workspace_bytes().next_multiple_of(ALIGNMENT);
        turn += usize::from(step.work.call().is_some());
        let cost = |&at: &usize| (own[at] != last_users[at], last_users[at].is_none(), last_users[at]);
        let small = if is_short { Some(turn % SMALL_WORKSPACES) } else { (0..SMALL_WORKSPACES).min_by_key(cost) };
        let number = small.filter(|_| bytes <= SMALL_WORKSPACE_BYTES).unwrap_or(SMALL_WORKSPACES);
        let after = last_users[number].filter(|&last| is_short || own[number] != Some(last));
        let lease = (bytes > 0).then_some(Lease { number, after });
        if let Some(Lease { number: at, .. }) = lease {
            (sizes[at], last_users[at], own[at]) = (sizes[at].max(bytes), Some(index), Some(index));
        }
        awaited.push(own);
        lease
    });
    (each.collect(), sizes)
}

/// If the compiler has another way for the call.
fn refusal(call: &Call, Failure(reason): &Failure) -> Option<Refusal> {
    let is_only_way = matches!(
        call.routine,
        Routine::Transpose
            | Routine::Scan(_)
            | Routine::Argsort { .. }
            | Routine::Select { .. }
            | Routine::Solver(_)
            | Routine::Custom(_)
    );
    (!is_only_way).then(|| Refusal { call: call.signature(), reason: reason.clone() })
}

impl Compiled {
    fn workspace(&self, step: usize, bindings: &Bindings) -> Address {
        let before = &self.workspace_bytes[..self.workspaces[step].map_or(0, |lease| lease.number)];
        bindings.scratch + before.iter().sum::<usize>() as Address
    }

    fn arguments<'a>(&'a self, step: usize, bindings: &'a Bindings) -> CallArguments<'a> {
        let Work::Call(call) = &self.plan.steps[step].work else { unreachable!("each launcher is made from its step") };
        CallArguments { call, bindings, workspace: self.workspace(step, bindings) }
    }

    fn launch_on(&self, stream: Stream, step: usize, bindings: &Bindings, early: bool) -> Outcome {
        match &self.launchers[step] {
            Launcher::Call(call) => call.launch(self.arguments(step, bindings), stream),
            Launcher::Kernels(kernels) => kernels.iter().try_for_each(|(function, launch, parameters)| {
                let words = parameters.iter().map(|parameter| match *parameter {
                    Parameter::Number(number) => number,
                    Parameter::Buffer(slice) => bindings.address(slice),
                    Parameter::Scratch(_) => self.workspace(step, bindings),
                    Parameter::Faults => self.cuda.faults.as_ptr().expose_provenance() as u64,
                });
                let launch = Launch { early: early && self.cuda.context.architecture >= 90, ..*launch };
                function.launch_as(launch, stream, &mut words.collect::<Vec<u64>>())
            }),
        }
    }

    /// With nothing but the edges from each step to the next, a graph runs with the shortest gaps.
    fn record_chain(&self, stream: Stream, bindings: &Bindings) -> Outcome {
        for index in 0..self.launchers.len() {
            self.launch_on(stream, index, bindings, stream.follows_kernels()?)?;
            if let Some((early, post)) = self.plan.signal.zip(self.post.as_ref())
                && early.step == index
            {
                post.launch(stream, [1, 1], 1, &mut [bindings.address(early.slice), self.cuda.mailbox.address()])?;
            }
        }
        Ok(())
    }

    fn record(&self, stream: Stream, bindings: &Bindings) -> Outcome {
        if self.plan.is_chain() {
            return self.record_chain(stream, bindings);
        }
        let mut ends = Vec::new();
        let mut is_followed = vec![false; self.launchers.len()];
        let nodes_of = |ends: &[Vec<_>], steps: &mut dyn Iterator<Item = usize>| {
            let mut nodes: Vec<_> = steps.flat_map(|step| ends[step].iter().copied()).collect();
            nodes.sort_unstable();
            nodes.dedup();
            nodes
        };
        for (index, (step, workspace)) in self.plan.steps.iter().zip(&self.workspaces).enumerate() {
            let last_user = workspace.and_then(|lease| lease.after);
            let mut earlier =
                step.after.iter().copied().chain(last_user).inspect(|&earlier| is_followed[earlier] = true);
            stream.set_frontier(&mut nodes_of(&ends, &mut earlier))?;
            self.launch_on(stream, index, bindings, stream.follows_kernels()?)?;
            ends.push(stream.frontier()?);
        }
        // A recording must end with all its branches joined.
        stream.set_frontier(&mut nodes_of(&ends, &mut (0..ends.len()).filter(|&step| !is_followed[step])))
    }
}

impl Executable for Compiled {
    fn host_bytes(&self) -> usize {
        let words = self.launchers.iter().map(|launcher| match launcher {
            Launcher::Kernels(kernels) => {
                kernels.iter().map(|kernel| size_of_val(kernel) + size_of_val(&*kernel.2)).sum()
            }
            Launcher::Call(_) => 0,
        });
        words.sum::<usize>() + self.launchers.capacity() * size_of::<Launcher>() + size_of_val(&*self.workspaces)
    }

    fn scratch_bytes(&self) -> usize {
        self.workspace_bytes.iter().sum()
    }

    fn launch(&self, step: usize, bindings: &Bindings) -> Result<()> {
        self.cuda.call(|| self.launch_on(self.cuda.context.stream, step, bindings, true))
    }

    fn capture(&self, bindings: &Bindings) -> Result<Box<dyn Captured>> {
        self.cuda.call(|| {
            for (step, launcher) in self.launchers.iter().enumerate() {
                if let Launcher::Call(call) = launcher {
                    call.tune(self.cuda.context, self.arguments(step, bindings))?;
                }
            }
            let graph = self.cuda.context.record(|stream| self.record(stream, bindings))?;
            Ok(Box::new(Replay { cuda: self.cuda, graph, posts: self.post.is_some() }) as _)
        })
    }
}

struct Replay {
    cuda: &'static Cuda,
    graph: Graph,
    posts: bool,
}

impl Captured for Replay {
    fn launch(&self) -> Result<Option<Post>> {
        self.cuda.call(|| self.graph.launch())?;
        Ok(self.posts.then(|| Post(self.cuda.mailbox.expect())))
    }
}
