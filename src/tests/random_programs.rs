//! Seeded random training loops, whose fused results must be those of running each op alone on the CPU.

use crate::{
    prelude::*,
    runtime::{Mode, with_mode},
};
use fastrand::Rng;

const SIZES: [usize; 12] = [1, 2, 3, 4, 5, 8, 12, 16, 33, 64, 100, 257];
const MOST_ELEMENTS: usize = 80_000;

/// One pass through a program. Each has the same ops, and its own data and offsets.
struct Pass {
    structure: Rng,
    data: Rng,
    device: Device,
    pool: Vec<Tensor>,
    log: Vec<String>,
}

impl Pass {
    fn new(seed: u64, iteration: u64, device: Device, pool: Vec<Tensor>) -> Pass {
        Pass {
            structure: Rng::with_seed(seed),
            data: Rng::with_seed(seed << 8 | iteration),
            device,
            pool,
            log: Vec::new(),
        }
    }

    fn shape(&mut self) -> Vec<usize> {
        match self.structure.usize(..24) {
            0 => vec![2, 40_003],
            1 => vec![66, 1200],
            2 => vec![3, 20_000],
            3 => vec![5000, 12],
            4 => vec![3, 0],
            _ => loop {
                let shape: Vec<usize> =
                    (0..self.structure.usize(..5)).map(|_| SIZES[self.structure.usize(..SIZES.len())]).collect();
                if shape.iter().product::<usize>() <= MOST_ELEMENTS {
                    break shape;
                }
            },
        }
    }

    fn fresh(&mut self, shape: &[usize]) -> Tensor {
        Tensor::from_vec((0..shape.iter().product()).map(|_| 2.0 * self.data.f32() - 1.0).collect(), shape)
            .to(self.device)
    }

    fn indices(&mut self, shape: &[usize], size: usize) -> Tensor {
        Tensor::from_data((0..shape.iter().product()).map(|_| self.data.i32(0..size as i32)).collect(), shape)
            .to(self.device)
    }

    /// Most often a recent one, which makes for long chains.
    fn pick(&mut self) -> Tensor {
        let back = if self.structure.bool() { 0 } else { self.structure.usize(..self.pool.len()) };
        self.pool[self.pool.len() - 1 - back].clone()
    }

    /// A tensor that broadcasts to `x`.
    fn partner(&mut self, x: &Tensor) -> Tensor {
        let fits = |y: &&Tensor| {
            y.ndim() <= x.ndim() && y.shape().iter().rev().zip(x.shape().iter().rev()).all(|(a, b)| a == b || *a == 1)
        };
        let known: Vec<Tensor> = self.pool.iter().filter(fits).cloned().collect();
        if self.structure.usize(..4) > 0 {
            return known[self.structure.usize(..known.len())].clone();
        }
        let shape: Vec<usize> = x.shape().iter().map(|&size| if self.structure.bool() { size } else { 1 }).collect();
        self.fresh(&shape)
    }

    /// Every op is smooth or chooses by fresh data, and keeps values near one, so rounding stays small.
    fn op(&mut self) {
        let x = self.pick();
        let (dim, kind) = (self.structure.usize(..x.ndim().max(1)), self.structure.usize(..26));
        let size = x.shape().get(dim).copied().unwrap_or(1);
        let (is_plain, has_room) = (x.ndim() > 0 && x.numel() > 0, 6 * x.numel() <= MOST_ELEMENTS && x.ndim() < 5);
        let len = self.structure.usize(1..=size.max(1));
        let start =
            if self.structure.bool() { &mut self.structure } else { &mut self.data }.fork().usize(..=size.max(1) - len);
        let y = match kind {
            0 => x.tanh(),
            1 => x.sin() * self.data.f64(),
            2 | 3 => (&x + self.partner(&x)) * 0.7,
            4 => &x * self.partner(&x).tanh(),
            5 => &x / (self.partner(&x).square() + 1.0),
            6 => self.fresh(x.shape()).gt(0).if_else(&x, self.partner(&x)),
            7 if self.device.has_f64() => x.to_dtype(DType::F64).gelu().to_dtype(DType::F32),
            7 => x.gelu(),
            8 => &x * (self.fresh(x.shape()) * 9.0).to_dtype([DType::BF16, DType::I8][dim % 2]) / 9.0,
            9 if is_plain => x.softmax(dim),
            10 if is_plain => &x - x.mean_keepdim(dim),
            11 if is_plain => x.mean_dim((0..x.ndim()).filter(|_| self.structure.bool()).collect::<Vec<_>>()),
            12 if is_plain => x.logsumexp_dim(dim).tanh(),
            13 if is_plain => layer_norm(&x, [x.size(-1)], None, None, 0.5),
            14 if x.ndim() > 0 => x.transpose(dim, self.structure.usize(..x.ndim())),
            15 if is_plain => x.reshape((-1, (1..=len).rfind(|part| x.numel().is_multiple_of(*part)).unwrap_or(1))),
            16 if is_plain => x.narrow(dim, start, len),
            17 => x.flip(dim),
            18 if x.ndim() > 0 && has_room => {
                let parts: Vec<Tensor> =
                    (0..self.structure.usize(2..7)).map(|_| self.partner(&x).expand(x.shape())).collect();
                Tensor::cat(&parts, dim)
            }
            19 if is_plain => x.index_select(dim, &self.indices(&[len], size)),
            20 if is_plain => {
                let shape = crate::layout::resized(x.shape(), dim, if self.structure.bool() { 1 } else { len });
                x.gather(dim, &self.indices(&shape, size))
            }
            21 if is_plain => x.slice_assign(start.min(x.size(0) - 1), self.partner(&x).mean()),
            22 if is_plain && x.numel() / x.size(-1) * len <= MOST_ELEMENTS && x.size(-1) * len <= MOST_ELEMENTS => {
                linear(&x, &self.fresh(&[len, x.size(-1)]), Some(&self.fresh(&[len]))) / (x.size(-1) as f64).sqrt()
            }
            23 if is_plain && x.ndim() > 1 && x.numel() / x.size(-1) * x.size(-2) <= MOST_ELEMENTS => {
                x.matmul(&self.partner(&x).expand(x.shape()).t()) / x.size(-1)
            }
            24 if has_room => x.unsqueeze(dim).expand([&x.shape()[..dim], &[3], &x.shape()[dim..]].concat()),
            25 if is_plain => &x - x.detach().max_keepdim(dim) * 0.5,
            _ => x.sum_dim(dim).tanh() + 0.1,
        };
        self.log.push(format!("op {kind} on {:?} along {dim} gives {:?}", x.shape(), y.shape()));
        self.pool.push(y);
    }

    /// Records the ops and gives a loss that depends on some of them.
    fn loss(&mut self) -> Tensor {
        (0..self.structure.usize(4..20)).for_each(|_| self.op());
        let terms = [self.pool[0].clone(), self.pick(), self.pick(), self.pool[self.pool.len() - 1].clone()];
        Tensor::stack(
            &terms.map(|term| (&term * self.fresh(term.shape())).sum() / (term.numel() as f64 + 1.0).sqrt()),
            0,
        )
        .sum()
    }
}

fn parameters(seed: u64, device: Device) -> Vec<Param> {
    let mut setup = Pass::new(!seed, 0, device, Vec::new());
    let shape = setup.shape();
    let shapes = [shape.clone(), shape[shape.len() / 2..].to_vec(), setup.shape(), shape];
    shapes.iter().map(|shape| Param::new(setup.fresh(shape))).collect()
}

/// The values that a loop holds on to, and its ops.
fn run(seed: u64, device: Device) -> (Vec<Vec<f32>>, Vec<String>) {
    let parameters = parameters(seed, device);
    let mut optimizer = Sgd::new(parameters.clone(), 0.02).momentum(0.5);
    let (mut held, mut log, mut total) = (Vec::new(), Vec::new(), Tensor::scalar(0.0).to(device));
    for iteration in 0..8 {
        let mut pass = Pass::new(seed, iteration, device, parameters.iter().map(Param::tensor).collect());
        let loss = pass.loss();
        let (kept, habit) = (pass.pick().detach(), pass.structure.usize(..8));
        if habit != 0 {
            pass.pool.clear();
        }
        if habit == 1 {
            loss.item();
        }
        optimizer.zero_grad();
        loss.backward();
        total += loss.detach();
        held.extend((habit < 4 || iteration == 5).then_some(kept));
        held.extend((habit == 5 && iteration == 4).then(|| parameters[0].tensor()));
        optimizer.step();
        held.extend(parameters[0].grad().filter(|_| habit == 6 || iteration == 0));
        log = pass.log;
    }
    held.extend(parameters.iter().map(Param::tensor).chain([total]));
    let mut order: Vec<usize> = (0..held.len()).collect();
    Rng::with_seed(seed).shuffle(&mut order);
    (order.into_iter().map(|at| held[at].to_vec()).collect(), log)
}

#[cfg(feature = "cuda")]
pub(super) fn gpu_plan_of(seed: u64) -> crate::plan::Plan {
    let parameters = parameters(seed, Device::Cpu);
    let loss = Pass::new(seed, 0, Device::Cpu, parameters.iter().map(Param::tensor).collect()).loss();
    loss.backward();
    let results: Vec<Tensor> = parameters.iter().filter_map(Param::grad).chain([loss]).collect();
    super::gpu_plan(&results.iter().collect::<Vec<_>>())
}

/// `RANDOM_PROGRAMS=first..last` runs other seeds.
fn seeds(default: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("RANDOM_PROGRAMS") else { return default };
    let (first, last) = range.split_once("..").expect("RANDOM_PROGRAMS is first..last");
    first.parse().unwrap()..last.parse().unwrap()
}

fn agree(seed: u64, mode: Mode, device: Device) {
    let (expected, log) = with_mode(Mode::Eager, || run(seed, Device::Cpu));
    let (actual, _) = with_mode(mode, || run(seed, device));
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(actual.len(), expected.len());
        let scale = expected.iter().fold(1f32, |scale, x| scale.max(x.abs()));
        let wrong = actual.iter().zip(expected).position(|(a, b)| (a - b).is_nan() || (a - b).abs() > 2e-4 * scale);
        if let Some(at) = wrong {
            panic!(
                "RANDOM_PROGRAMS={seed}..{}: element {at} is {}, not {}\n{}",
                seed + 1,
                actual[at],
                expected[at],
                log.join("\n")
            );
        }
    }
}

#[test]
fn fused_programs_agree_with_eager_ones() {
    let device = Device::best();
    seeds(0..if device == Device::Cpu { 150 } else { 40 }).for_each(|seed| agree(seed, Mode::Fused, device));
}

#[test]
fn plans_made_for_a_gpu_agree_with_eager_ones_on_the_cpu() {
    seeds(1000..1100).for_each(|seed| agree(seed, Mode::GpuShaped, Device::Cpu));
}

#[test]
fn eager_programs_agree_across_devices() {
    seeds(2000..2003).for_each(|seed| agree(seed, Mode::Eager, Device::best()));
}
