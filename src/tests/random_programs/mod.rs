//! Seeded random training loops, whose fused results must be those of running each op alone on the CPU.

#[cfg(feature = "onnx")]
mod exported;
mod generate;
mod program;
mod shrink;

use super::{H200, interpreted};
use crate::{
    prelude::*,
    runtime::{Mode, with_mode},
    target::Target,
};
use program::{Line, Program};
use std::{
    ops::Range,
    panic::{self, AssertUnwindSafe},
};

/// What is compared with eager ops on the CPU.
#[derive(Clone, Copy)]
struct Subject {
    mode: Mode,
    device: Device,
    tamper: fn(&Line, &mut Tensor),
}

impl Subject {
    fn new(mode: Mode, device: Device) -> Subject {
        Subject { mode, device, tamper: |_, _| () }
    }

    /// The results, or the message of a panic.
    fn run(self, program: &Program) -> Result<Vec<Vec<f32>>, String> {
        let run = AssertUnwindSafe(|| program.run(self.device, self.tamper));
        let outcome = with_mode(self.mode, || panic::catch_unwind(run));
        outcome.map_err(|payload| format!("it panics: {}", payload.downcast_ref::<String>().map_or("", String::as_str)))
    }

    /// What it gets wrong, if anything. A program that cannot run eagerly is an `Err`.
    fn fault(self, program: &Program) -> Result<Option<String>, String> {
        let expected = Subject::new(Mode::Eager, Device::Cpu).run(program)?;
        Ok(self.run(program).map_or_else(Some, |actual| difference(&actual, &expected)))
    }

    /// If the seed's program goes wrong: the fault, a small program that has it, and the command that repeats it.
    fn report(self, seed: u64) -> Option<String> {
        let whole = with_mode(Mode::Fused, || generate::program(seed));
        let (fault, program) = match self.fault(&whole).transpose()? {
            Err(panic) => (format!("even on the eager CPU, {panic}"), whole),
            Ok(first) => {
                let small = shrink::shrink(whole, |program| matches!(self.fault(program), Ok(Some(_))));
                (self.fault(&small).ok().flatten().unwrap_or(format!("now and then, {first}")), small)
            }
        };
        let (device, end, thread) = (self.device, seed + 1, std::thread::current());
        let test = thread.name().unwrap_or("random_programs");
        let command = format!("OXYFUSE_DEVICE={device} RANDOM_PROGRAMS={seed}..{end} cargo test --lib {test}");
        Some(format!("seed {seed}: {fault}\n\n{program}\n\nTo repeat it: {command}"))
    }

    fn check(self, default: Range<u64>) {
        let reports: Vec<String> = seeds(default).filter_map(|seed| self.report(seed)).take(MOST_REPORTS).collect();
        assert!(reports.is_empty(), "{}", reports.join("\n\n"));
    }
}

/// `RANDOM_PROGRAMS=first..last` runs other seeds.
pub(super) fn seeds(default: Range<u64>) -> Range<u64> {
    std::env::var("RANDOM_PROGRAMS").map_or(default, |range| {
        let (first, last) = range.split_once("..").expect("RANDOM_PROGRAMS is first..last");
        first.parse().unwrap()..last.parse().unwrap()
    })
}

/// A long run goes on past a fault, as the next may be of another kind.
const MOST_REPORTS: usize = 3;

fn difference(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Option<String> {
    if !actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)) {
        return Some("the results have other sizes".to_owned());
    }
    actual.iter().zip(expected).enumerate().find_map(|(read, (actual, expected))| {
        let scale = expected.iter().fold(1f32, |scale, x| scale.max(x.abs()));
        let at = actual.iter().zip(expected).position(|(a, b)| (a - b).is_nan() || (a - b).abs() > 2e-4 * scale)?;
        Some(format!("element {at} of {} in read {read} is {}, not {}", actual.len(), actual[at], expected[at]))
    })
}

pub(super) fn gradients_of(seed: u64) -> crate::graph::Program {
    let program::Run { parameters, loss, .. } = generate::Generator::forward(seed).run;
    loss.backward();
    let results: Vec<Tensor> = parameters.iter().filter_map(Param::grad).chain([loss]).collect();
    super::program_of(&results.iter().collect::<Vec<_>>())
}

#[test]
fn fused_programs_agree_with_eager_ones() {
    let device = Device::best();
    Subject::new(Mode::Fused, device).check(0..if device == Device::Cpu { 150 } else { 16 });
}

#[test]
fn plans_made_for_a_gpu_agree_with_eager_ones_on_the_cpu() {
    let with_the_cpus_kernels = |target: &mut Target, _: &mut _| *target = Target { gpu: None, ..H200 };
    Subject::new(Mode::Altered(with_the_cpus_kernels), Device::Cpu).check(1000..1100);
}

#[test]
fn interpreted_schedules_agree_with_eager_ones() {
    for (gpu, first) in interpreted::GPUS.into_iter().zip((5000..).step_by(3)) {
        Subject::new(Mode::Altered(gpu), Device::Cpu).check(first..first + 3);
    }
}

#[test]
fn plans_with_no_memory_to_spare_agree_with_eager_ones() {
    Subject::new(Mode::Altered(|target, _| target.spare_bytes = 0), Device::Cpu).check(5000..5040);
}

#[test]
fn fused_programs_peak_near_eager_ones() {
    use super::peaks::{eager_peak, planned_peak, targets};
    let mut too_high = Vec::new();
    for seed in seeds(0..200) {
        let program = gradients_of(seed);
        for (name, target) in targets() {
            // These programs are smaller than a device's allowances.
            let target = super::Target { spare_bytes: 0, overlaps_steps: false, ..target };
            let peak = |eager| {
                planned_peak(&super::compile(&program, &target, &super::Choices { eager, ..Default::default() }))
            };
            // A decomposition's temporaries show only in a plan.
            let (fused, eager) = (peak(false), peak(true).max(eager_peak(&program)));
            too_high.extend(
                (fused > eager + eager / 2 + 8192).then(|| format!("seed {seed} on {name}: {fused} and {eager}")),
            );
        }
    }
    assert!(too_high.is_empty(), "{too_high:#?}");
}

#[test]
fn dynamic_kernels_agree_with_eager_ones() {
    Subject::new(Mode::Altered(|_, choices| interpreted::dynamic(choices)), Device::best()).check(3000..3012);
}

#[test]
fn kernels_that_outgrow_the_cache_agree_with_eager_ones() {
    let device = Device::best();
    let uncached =
        Mode::Altered(|target, _| target.gpu.iter_mut().for_each(|gpu| gpu.cache_bytes = gpu.cache_bytes.and(Some(1))));
    Subject::new(uncached, device).check(4000..if matches!(device, Device::Cuda(_)) { 4016 } else { 4001 });
}

#[test]
fn programs_that_run_in_pieces_agree_with_eager_ones() {
    let device = Device::best();
    Subject::new(Mode::Pieces, device).check(5000..if device == Device::Cpu { 5040 } else { 5003 });
}

#[test]
fn eager_programs_agree_across_devices() {
    Subject::new(Mode::Eager, Device::best()).check(2000..2003);
}

#[test]
fn a_wrong_result_is_reported_as_a_small_program() {
    let tamper = |line: &Line, result: &mut Tensor| {
        if line.text.contains(".softmax(") {
            *result *= 1.5;
        }
    };
    let subject = Subject { tamper, ..Subject::new(Mode::Fused, Device::Cpu) };
    let (seed, report) = (0..100).find_map(|seed| Some((seed, subject.report(seed)?))).unwrap();
    let body: Vec<&str> = report.lines().filter(|line| line.starts_with("    ")).collect();
    assert!(body.len() <= 8 && generate::program(seed).lines.len() > 20, "{report}");
    assert!(body.iter().any(|line| line.starts_with("    let v") && line.contains(".softmax(")), "{report}");
    assert!(report.contains(&format!("RANDOM_PROGRAMS={seed}..{} cargo test --lib", seed + 1)), "{report}");
    println!("{report}");
}
