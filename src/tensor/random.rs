//! Random tensors. Each draw takes its own Philox key when it is called, so it does not matter when it is computed.

use super::{Dim, Shape, Tensor, arguments::checked};
use crate::{
    device::Device,
    dtype::{DType, Number, Scalar},
    graph::{Op, Value},
    ir::op::MapOp,
    origin::{enter, require, require_fraction},
    shield::shield,
};
use parking_lot::Mutex;
use scopeguard::guard;
use smallvec::smallvec;
use std::{
    cell::{Cell, RefCell},
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicU64, Ordering},
};

#[derive(Clone, Copy)]
struct Generator {
    /// Of a SplitMix64 sequence of keys. Until it is seeded, the first draw takes it from the system.
    state: Option<u64>,
    /// Goes into the keys of draws, and not into the state, so that rank 0's checkpoint serves all ranks.
    rank: u64,
    /// Until then, draws on the CPU make data and weights, which the ranks must agree on.
    is_training: bool,
}

impl Generator {
    const UNSEEDED: Generator = Generator { state: None, rank: 0, is_training: false };

    fn seeded(seed: u64) -> Generator {
        Generator { state: Some(mix(seed)), ..Generator::UNSEEDED }
    }

    fn state(&mut self) -> &mut u64 {
        self.state.get_or_insert_with(|| RandomState::new().hash_one(0))
    }

    fn next_key(&mut self) -> u64 {
        let state = self.state();
        *state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        mix(*state)
    }
}

static GENERATOR: Mutex<Generator> = Mutex::new(Generator::UNSEEDED);

/// Seeds every random op of the process, on all devices. A seed gives the same uniform numbers on each.
pub fn manual_seed(seed: u64) {
    let generator = &mut *GENERATOR.lock();
    (generator.state, generator.is_training) = (Some(mix(seed)), false);
}

thread_local! {
    /// Takes the process's generator's place on this thread.
    static OWN_GENERATOR: Cell<Option<Generator>> = const { Cell::new(None) };
    static COUNTS_UNSEEDED: Cell<bool> = const { Cell::new(false) };
}

static UNSEEDED_DRAWS: AtomicU64 = AtomicU64::new(0);

/// From now on, this thread's draws outside [`with_seed`] are counted, and leave the process's generator alone.
pub(crate) fn count_unseeded_draws() {
    COUNTS_UNSEEDED.set(true);
}

pub(crate) fn unseeded_draws() -> u64 {
    UNSEEDED_DRAWS.load(Ordering::Relaxed)
}

fn with_generator<R>(body: impl FnOnce(&mut Generator) -> R) -> R {
    let Some(mut own) = OWN_GENERATOR.get() else {
        return match COUNTS_UNSEEDED.get() {
            true => body(&mut Generator::seeded(UNSEEDED_DRAWS.fetch_add(1, Ordering::Relaxed))),
            false => body(&mut GENERATOR.lock()),
        };
    };
    let result = body(&mut own);
    OWN_GENERATOR.set(Some(own));
    result
}

/// All that decides the draws from now on, on every rank.
pub(crate) fn state() -> u64 {
    with_generator(|generator| *generator.state())
}

/// Goes on with a run.
pub(crate) fn set_state(new: u64) {
    with_generator(|generator| (generator.state, generator.is_training) = (Some(new), true));
}

/// Makes draws on a GPU this rank's own. Rank 0's are those of a process that is alone.
pub(crate) fn set_rank(rank: usize) {
    with_generator(|generator| generator.rank = rank as u64);
}

/// Makes those on the CPU its own too, until the next seed.
pub(crate) fn begin_training() {
    with_generator(|generator| generator.is_training = true);
}

/// Runs `body` with draws that depend on `seed` alone, and that leave the process's generator where it is.
pub(crate) fn with_seed<R>(seed: u64, body: impl FnOnce() -> R) -> R {
    let outer = OWN_GENERATOR.replace(Some(Generator::seeded(seed)));
    let _outer = (guard(outer, |outer| OWN_GENERATOR.set(outer)), shield(&OWN_GENERATOR));
    body()
}

/// 64 fresh bits, on the host.
pub(crate) fn next_key() -> u64 {
    with_generator(Generator::next_key)
}

pub(crate) fn mix(state: u64) -> u64 {
    let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ state >> 31
}

thread_local! {
    /// For each `vmap` that is being recorded, a stand-in for a zero.
    static SAMPLE_ZEROS: RefCell<Vec<Value>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` with this added to the key of each draw.
pub(super) fn with_keys_from<R>(zero: &Value, body: impl FnOnce() -> R) -> R {
    SAMPLE_ZEROS.with_borrow_mut(|zeros| zeros.push(zero.clone()));
    let _inner = (guard((), |()| drop(SAMPLE_ZEROS.with_borrow_mut(Vec::pop))), shield(&SAMPLE_ZEROS));
    body()
}

fn key_bits(device: Device) -> u64 {
    with_generator(|generator| {
        let is_own = generator.is_training || device != Device::Cpu;
        generator.next_key() ^ if is_own { mix(generator.rank) } else { 0 }
    })
}

/// The key of a draw that the host makes for this device.
#[track_caller]
pub(crate) fn host_key(device: Device) -> u64 {
    require!(
        SAMPLE_ZEROS.with_borrow(Vec::is_empty),
        "this draws on the host, which `vmap` cannot. Draw for the batch beforehand"
    );
    key_bits(device)
}

/// The key of one draw.
fn key(device: Device) -> Value {
    let key = Value::leaf(Op::Scalar(key_bits(device)), &[], DType::U64, device);
    let add = |key: Value, zero: &Value| {
        require!(zero.device == device, "inside `vmap`, draw on the inputs' device, as `Tensor::randn_like` does");
        key + zero
    };
    SAMPLE_ZEROS.with_borrow(|zeros| zeros.iter().fold(key, add))
}

/// 32 fresh bits for each element.
fn bits(shape: &[usize], device: Device) -> Value {
    Value::record(Op::Random, smallvec![key(device)], shape.into(), DType::U32)
}

/// 64 fresh bits for each element, on the CPU.
pub(super) fn wide_bits(shape: &[usize]) -> Value {
    let [high, low] = [(); 2].map(|()| bits(shape, Device::Cpu).cast(DType::U64));
    high.binary(MapOp::Shl, &high.literal(32)).binary(MapOp::Or, &low)
}

/// Exponential with a rate of one, in `f32` or `f64`. It is positive and finite, and as fine near zero as 64 bits allow:
/// the least of many such draws is what picks a sample.
pub(super) fn exponential(shape: &[usize], dtype: DType, device: Device) -> Value {
    let [high, low] = [(); 2].map(|()| bits(shape, device).cast(dtype));
    let fraction = (high + (low + 0.5) * 2f64.powi(-32)) * 2f64.powi(-32);
    let below_one = fraction.binary(MapOp::Min, &fraction.literal(1.0 - 2f64.powi(-24)));
    below_one.unary(MapOp::Neg).unary(MapOp::Log1p).unary(MapOp::Neg)
}

/// In `[0, 1)`, with as many bits as the dtype holds exactly, so that rounding never gives one.
fn unit(shape: &[usize], dtype: DType, device: Device) -> Value {
    let fraction = |kept: i32, wide: DType| {
        let bits = bits(shape, device);
        bits.binary(MapOp::Shr, &bits.literal(32 - kept)).cast(wide) * 2f64.powi(-kept)
    };
    match dtype {
        DType::F64 => fraction(32, dtype) + fraction(21, dtype) * 2f64.powi(-32),
        DType::F8E4M3 => fraction(4, DType::F32).cast(dtype),
        DType::F8E5M2 => fraction(3, DType::F32).cast(dtype),
        DType::F16 => fraction(11, DType::F32).cast(dtype),
        DType::BF16 => fraction(8, DType::F32).cast(dtype),
        DType::F32 => fraction(24, dtype),
        DType::Bool
        | DType::U8
        | DType::U16
        | DType::U32
        | DType::U64
        | DType::I8
        | DType::I16
        | DType::I32
        | DType::I64 => unreachable!("a fraction is a float"),
    }
}

/// By the Box–Muller transform.
fn normal(shape: &[usize], dtype: DType, device: Device) -> Value {
    let unit = || unit(shape, dtype.computed_in(), device);
    let radius = ((1.0 - unit()).unary(MapOp::Log) * -2.0).unary(MapOp::Sqrt);
    (radius * (unit() * std::f64::consts::TAU).unary(MapOp::Cos)).cast(dtype)
}

impl Tensor {
    /// Uniform in `[0, 1)`, in `f32`.
    #[track_caller]
    pub fn rand(shape: impl Shape) -> Tensor {
        let _op = enter("rand");
        Tensor::new(unit(&checked(shape.sizes()), DType::F32, Device::Cpu))
    }

    /// Standard normal, in `f32`.
    #[track_caller]
    pub fn randn(shape: impl Shape) -> Tensor {
        let _op = enter("randn");
        Tensor::new(normal(&checked(shape.sizes()), DType::F32, Device::Cpu))
    }

    /// Uniform in `[0, 1)`, with the shape, dtype and device of `other`.
    #[track_caller]
    pub fn rand_like(other: &Tensor) -> Tensor {
        let _op = enter("rand_like");
        other.require_float();
        Tensor::new(unit(other.shape(), other.dtype(), other.device()))
    }

    /// Standard normal, with the shape, dtype and device of `other`.
    #[track_caller]
    pub fn randn_like(other: &Tensor) -> Tensor {
        let _op = enter("randn_like");
        other.require_float();
        Tensor::new(normal(other.shape(), other.dtype(), other.device()))
    }

    /// Exponential with a rate of one, like this tensor, which is in `f32` or `f64`.
    #[track_caller]
    pub(crate) fn exponential_like(&self) -> Tensor {
        Tensor::new(exponential(self.shape(), self.dtype(), self.device()))
    }

    /// Uniform over the integers from `low` up to but without `high`, in `i64`.
    #[track_caller]
    pub fn randint(low: impl Dim, high: impl Dim, shape: impl Shape) -> Tensor {
        let (_op, low, high) = (enter("randint"), low.signed(), high.signed());
        require!(low < high, "there is no integer from {low} up to but without {high}");
        let count = Value::scalar(Number::Int(high.abs_diff(low).into()), &[], DType::U64, Device::Cpu);
        Tensor::new(wide_bits(&checked(shape.sizes())).binary(MapOp::Rem, &count).cast(DType::I64)) + low
    }

    /// For each probability, one with that chance and otherwise zero, in the same dtype.
    #[track_caller]
    pub fn bernoulli(&self) -> Tensor {
        let _op = enter("bernoulli");
        self.require_float();
        Tensor::rand_like(&self.widened()).lt(self).to_dtype(self.dtype())
    }

    /// Uniform between `lo` and `hi`, in `f32`.
    #[track_caller]
    pub fn uniform(shape: impl Shape, lo: impl Scalar, hi: impl Scalar) -> Tensor {
        let _op = enter("uniform");
        let (lo, hi) = (lo.to_number().to_f64(), hi.to_number().to_f64());
        require!(lo <= hi && (hi - lo).is_finite(), "{lo} to {hi} is not a finite range");
        Tensor::rand(shape) * (hi - lo) + lo
    }

    /// Uniform within ±√(6 / `fan_in`).
    #[track_caller]
    pub fn kaiming_uniform(shape: impl Shape, fan_in: usize) -> Tensor {
        let _op = enter("kaiming_uniform");
        require!(fan_in > 0, "the fan is zero");
        let bound = (6.0 / fan_in as f64).sqrt();
        Tensor::uniform(shape, -bound, bound)
    }

    /// Uniform within ±√(6 / (`fan_in` + `fan_out`)).
    #[track_caller]
    pub fn xavier_uniform(shape: impl Shape, fan_in: usize, fan_out: usize) -> Tensor {
        let _op = enter("xavier_uniform");
        Tensor::kaiming_uniform(shape, fan_in + fan_out)
    }
}

/// While `training`, zeroes each element with probability `p` and scales the others by `1 / (1 - p)`.
#[track_caller]
pub fn dropout(input: &Tensor, p: f64, training: bool) -> Tensor {
    let _op = enter("dropout");
    require_probability(p);
    input.require_float();
    if !training || p == 0.0 {
        return input.clone();
    }
    if p == 1.0 {
        return input * 0.0;
    }
    let dropped = Tensor::new(bits(input.shape(), input.device()).binary(MapOp::Lt, &threshold(p, input.device())));
    (input * (1.0 / (1.0 - p))).zero_where(&dropped)
}

/// The key, the threshold and the gain with which an op drops just what [`dropout`] would.
#[track_caller]
pub(super) fn dropout_scalars(p: f64, dtype: DType, device: Device) -> Option<[Value; 3]> {
    require_probability(p);
    let gain = |gain: f64| Value::scalar(gain, &[], dtype, device);
    match p {
        0.0 => None,
        1.0 => Some([Value::scalar(0, &[], DType::U64, device), threshold(0.0, device), gain(0.0)]),
        _ => Some([key(device), threshold(p, device), gain(1.0 / (1.0 - p))]),
    }
}

/// An element whose bits are below this is dropped.
fn threshold(p: f64, device: Device) -> Value {
    Value::scalar(p * 2f64.powi(32), &[], DType::U32, device)
}

#[track_caller]
fn require_probability(p: f64) {
    require_fraction("probability", p);
}
