//! A plan's steps, ready to launch one by one or to record as a graph with their true dependencies.

use super::{
    Cuda,
    call::{CallArguments, Prepared},
    driver::{Failure, Function, Graph, Launch, Outcome, Stream, TensorMap},
    nvrtc,
    workspaces::{self, Lease, SMALL_WORKSPACES},
};
use crate::{
    backend::{Bindings, Captured, Executable, Post, Readied},
    error::Result,
    ir::{
        launch::{self, Launches, Parameter},
        loops::Source,
        op::Routine,
        plan::{Call, Plan, Refusal, Work},
    },
    memory::Address,
};
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

struct Kernel {
    function: Arc<Function>,
    launch: Launch,
    parameters: Vec<Parameter>,
    sources: Vec<Source>,
}

struct Rival {
    steps: Range<usize>,
    kernel: Kernel,
    /// The key of its loop IR.
    loops: u128,
    /// Settled when the plan is captured.
    wins: AtomicBool,
}

enum Launcher {
    /// One after another.
    Kernels(Vec<Kernel>),
    Call(Arc<dyn Prepared>),
}

impl Launcher {
    fn workspace_bytes(&self) -> usize {
        match self {
            Launcher::Call(call) => call.workspace_bytes(),
            Launcher::Kernels(kernels) => {
                kernels.iter().flat_map(|kernel| &kernel.parameters).map(Parameter::scratch_bytes).max().unwrap_or(0)
            }
        }
    }
}

pub(super) struct Compiled {
    cuda: &'static Cuda,
    plan: Arc<Plan>,
    launchers: Vec<Launcher>,
    /// In the order of their steps.
    rivals: Vec<Rival>,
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

    let kernel = |launch: launch::Launch| {
        let loops = &launches.kernels[launch.kernel];
        let (threads, shared_bytes) = (loops.threads as u32, loops.shared_bytes() as u32);
        let grid = Launch { blocks: [launch.workgroups as u32, 1], threads, shared_bytes, early: false };
        let (function, sources) = (functions[launch.kernel].1.clone(), loops.sources.clone());
        Kernel { function, launch: grid, parameters: launch.parameters, sources }
    };
    let rival = |launch::Rival { steps, launch }| Rival {
        steps,
        loops: functions[launch.kernel].0,
        kernel: kernel(launch),
        wins: false.into(),
    };
    let rivals = launches.rivals.into_iter().map(rival).collect();
    let mut calls = calls.into_iter().map(Launcher::Call);
    let next = |own: Vec<launch::Launch>| match own.is_empty() {
        true => calls.next(),
        false => Some(Launcher::Kernels(own.into_iter().map(kernel).collect())),
    };
    let launchers: Vec<Launcher> = launches.steps.into_iter().filter_map(next).collect();
    let (plan, (workspaces, workspace_bytes)) =
        (plan.clone(), workspaces::deal(plan, launchers.iter().map(Launcher::workspace_bytes)));
    Ok(Readied::Executable(Box::new(Compiled { cuda, plan, launchers, rivals, workspaces, post, workspace_bytes })))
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

    fn launch_kernel(
        &self,
        kernel: &Kernel,
        stream: Stream,
        (step, bindings): (usize, &Bindings),
        early: bool,
    ) -> Outcome {
        let words = kernel.parameters.iter().map(|parameter| match *parameter {
            Parameter::Number(number) => number,
            Parameter::Buffer(slice) => bindings.address(slice),
            Parameter::Scratch(_) => self.workspace(step, bindings),
            Parameter::Faults => self.cuda.faults.as_ptr().expose_provenance() as u64,
        });
        let mut words: Vec<u64> = words.collect();
        let maps = kernel.sources.iter().map(|source| TensorMap::of_panels(&words[source.parameter..]));
        let mut maps = maps.collect::<Outcome<Vec<_>>>()?;
        let launch = Launch { early: early && self.cuda.context.architecture >= 90, ..kernel.launch };
        kernel.function.launch_as(launch, stream, (&mut words, &mut maps))
    }

    fn launch_as_planned(&self, stream: Stream, step: usize, bindings: &Bindings, early: bool) -> Outcome {
        match &self.launchers[step] {
            Launcher::Call(call) => call.launch(self.arguments(step, bindings), stream),
            Launcher::Kernels(kernels) => {
                kernels.iter().try_for_each(|kernel| self.launch_kernel(kernel, stream, (step, bindings), early))
            }
        }
    }

    /// A rival that won runs as the first of its steps.
    fn launch_on(&self, stream: Stream, step: usize, bindings: &Bindings, early: bool) -> Outcome {
        let rival = self.rivals.get(self.rivals.partition_point(|rival| rival.steps.end <= step));
        match rival.filter(|rival| rival.steps.contains(&step) && rival.wins.load(Ordering::Relaxed)) {
            Some(rival) if rival.steps.start == step => {
                self.launch_kernel(&rival.kernel, stream, (step, bindings), early)
            }
            Some(_) => Ok(()),
            None => self.launch_as_planned(stream, step, bindings, early),
        }
    }

    /// It may overwrite what the steps write.
    fn hold_contest(&self, Rival { steps, kernel, loops, wins }: &Rival, bindings: &Bindings) -> Outcome {
        let planned = |stream: Stream| {
            steps.clone().try_for_each(|step| self.launch_as_planned(stream, step, bindings, stream.follows_kernels()?))
        };
        let generated = |stream: Stream| self.launch_kernel(kernel, stream, (steps.start, bindings), false);
        let key = self.cuda.winners.key(*loops, &kernel.parameters);
        let is_faster = self.cuda.winners.is_faster(key, self.cuda.context, [&generated, &planned])?;
        wins.store(is_faster, Ordering::Relaxed);
        Ok(())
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
                kernels.iter().map(|kernel| size_of_val(kernel) + size_of_val(&*kernel.parameters)).sum()
            }
            Launcher::Call(_) => 0,
        });
        let rivals = self.rivals.iter().map(|rival| size_of_val(rival) + size_of_val(&*rival.kernel.parameters));
        words.chain(rivals).sum::<usize>()
            + self.launchers.capacity() * size_of::<Launcher>()
            + size_of_val(&*self.workspaces)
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
            self.rivals.iter().try_for_each(|rival| self.hold_contest(rival, bindings))?;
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
