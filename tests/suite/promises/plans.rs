//! Planning is paid for only where it is used again, and what it leaves is bounded.

use super::*;

const WIDTH: usize = 16;
/// Pieces are for ops that are lazy, and whose sizes may vary.
const DEFAULT: &[(&str, &str)] = &[("OXYFUSE_EAGER", "0"), ("SUITE_FITTED", "0")];

/// A network whose graph is a random tree's.
struct Trees {
    join: Linear,
    leaves: Vec<Tensor>,
    optimizer: AdamW,
}

impl Trees {
    fn new(device: Device, rows: usize) -> Trees {
        let (join, values) =
            (Linear::new(2 * WIDTH, WIDTH), |shape: &[usize], seed| noise(shape, seed).to_dtype(DType::F32));
        join.parameters().iter().for_each(|parameter| parameter.set(values(parameter.tensor().shape(), 1) * 0.3));
        let (join, leaves) = (join.to(device), (0..12).map(|seed| values(&[rows, WIDTH], seed).to(device)).collect());
        Trees { optimizer: adam(&join), join, leaves }
    }

    fn encode(&self, leaves: &[Tensor], rng: &mut fastrand::Rng) -> Tensor {
        if let [leaf] = leaves {
            return leaf.clone();
        }
        let (left, right) = leaves.split_at(rng.usize(1..leaves.len()));
        self.join.forward(&Tensor::cat(&[&self.encode(left, rng), &self.encode(right, rng)], 1)).tanh()
    }

    fn loss(&self, seed: u64) -> Tensor {
        self.encode(&self.leaves, &mut fastrand::Rng::with_seed(seed)).square().mean()
    }

    fn learn(&mut self, loss: &Tensor) -> Result<()> {
        self.optimizer.zero_grad();
        loss.backward();
        self.optimizer.try_step()
    }

    fn losses(&mut self, seeds: impl IntoIterator<Item = u64>) -> Vec<f64> {
        let step = |seed| Some(self.loss(seed)).inspect(|loss| self.learn(loss).unwrap()).unwrap().item();
        seeds.into_iter().map(step).collect()
    }

    fn state(&self) -> Vec<Vec<f32>> {
        self.join.state_dict().values().chain(self.optimizer.state_dict().values()).map(Tensor::to_vec).collect()
    }
}

/// The plans that `work` builds, the kernels that it launches, and its replays.
fn cost(work: impl FnOnce()) -> [u64; 3] {
    let totals = || Some(Device::best().stats()).map(|all| [all.plans_built, all.launches, all.graph_replays]).unwrap();
    let before = totals();
    work();
    [0, 1, 2].map(|at| totals()[at] - before[at])
}

#[test]
fn a_structure_that_never_repeats_comes_to_build_no_plans_and_learns_the_same() {
    alone(DEFAULT, || {
        let (mut trees, mut losses) = (Trees::new(Device::best(), 2), Vec::new());
        losses.extend(trees.losses(0..20));
        let before = Device::best().stats();
        let [plans, ..] = cost(|| losses.extend(trees.losses(20..40)));
        assert!(plans <= 4, "{plans} plans");
        assert!(Device::best().stats().peak_bytes <= before.peak_bytes * 5 / 4);
        // Each in a new thread, which has missed nothing, and so plans it whole.
        let mut whole = Trees::new(Device::Cpu, 2);
        let in_a_thread = |seed| std::thread::scope(|scope| scope.spawn(|| whole.losses([seed])).join().unwrap());
        assert_close(&Tensor::from_data(losses, [40]), &(0..40).flat_map(in_a_thread).collect::<Vec<_>>(), 1e-4);
    });
}

#[test]
fn a_structure_that_returns_is_planned_whole_by_its_second_step() {
    alone(DEFAULT, || {
        let mut trees = Trees::new(Device::best(), 2);
        trees.losses(0..20);
        let [first, second, third] = [(); 3].map(|()| cost(|| drop(trees.losses([99]))));
        assert!(second[0] == 1 && second[1] < first[1], "{first:?}, then {second:?}");
        assert_eq!(third[..2], [0, second[1]]);
        trees.losses([99]);
        assert_eq!(cost(|| drop(trees.losses([99]))), [0, second[1], u64::from(Device::best() != Device::Cpu)]);
    });
}

#[test]
fn loops_that_repeat_never_run_in_pieces_however_many_there_are() {
    alone(DEFAULT, || {
        for seed in 0..10 {
            let mut trees = Trees::new(Device::best(), 2);
            let [plans, ..] = cost(|| drop(trees.losses([seed; 4])));
            assert!(plans <= 3, "{plans} plans for tree {seed}");
        }
    });
}

#[test]
fn experts_with_new_sizes_in_each_step_come_to_build_few_plans() {
    alone(DEFAULT, || {
        let device = Device::best();
        let experts: Vec<Linear> = (0..6).map(|_| Linear::new(WIDTH, WIDTH).to(device)).collect();
        let (x, mut optimizer, mut rng) =
            (tensor(&[0.5; 16 * WIDTH], [16, WIDTH]), adam(&experts), fastrand::Rng::with_seed(0));
        let mut step = |_| {
            let output = experts.iter().fold(x.clone(), |output, expert| {
                let rows = vector(&(0..rng.i64(4..16)).collect::<Vec<_>>());
                output.index_add(0, &rows, &expert.forward(&x.index_select(0, &rows)).tanh())
            });
            optimizer.zero_grad();
            output.square().mean().backward();
            optimizer.step();
        };
        (0..30).for_each(&mut step);
        let [plans, ..] = cost(|| (0..20).for_each(&mut step));
        assert!(plans <= 6, "{plans} plans");
    });
}

#[test]
fn a_step_in_pieces_that_fails_has_not_happened() {
    alone(DEFAULT, || {
        let (mut trees, device) = (Trees::new(Device::best(), 64), Device::best());
        trees.losses(0..8);
        let mut failures = 0;
        // Whichever piece is the first to find no room.
        for (seed, room) in (8..).zip((0..40).map(|step| step << 12)) {
            trees.optimizer.zero_grad();
            let (before, loss) = (trees.state(), trees.loss(seed));
            device.set_memory_limit(Some(device.stats().bytes_in_use + room));
            let outcome = trees.learn(&loss);
            device.set_memory_limit(None);
            assert_eq!(trees.state() == before, outcome.is_err(), "with room for {room} bytes");
            failures += usize::from(outcome.is_err());
        }
        assert!(failures >= 10, "{failures}");

        let before = trees.state();
        let loss = trees.loss(99) * tensor(&[1.0], [1]).index_select(0, &(vector(&[1i64]) * 1)).sum();
        assert!(matches!(trees.learn(&loss).and(device.synchronize()), Err(Error::IndexOutOfRange { .. })));
        // A GPU may tell too late.
        if device == Device::Cpu || trees.join.weight.tensor().try_to_data::<f32>().is_ok() {
            assert_eq!(trees.state(), before);
        }
    });
}

#[test]
fn the_plan_cache_is_bounded_in_bytes_and_counts_them() {
    alone(DEFAULT, || {
        let x = Tensor::from_vec(vec![0.0; 4], [2, 2]);
        let (resident, mut most) = (memory::resident_bytes(), 0);
        for length in 400.. {
            // Twice, so that it is planned whole.
            let chain = || (0..length).fold(x.clone(), |y, _| y.matmul(&x).gelu().softmax(1)).sum().item();
            assert_eq!([chain(), chain()], [2.0; 2]);
            let bytes = Device::Cpu.stats().plan_cache_bytes;
            assert!(bytes > 0 && bytes <= 256 << 20, "{bytes}");
            if bytes + (64 << 10) < most {
                break;
            }
            most = bytes;
        }
        let grown = memory::resident_bytes() - resident;
        println!("{most} bytes are counted, and the process has grown by {grown}");
        assert!(
            most > 200 << 20 && grown < most * 5 / 4,
            "{most} bytes are counted, but the process has grown by {grown}"
        );
    });
}
