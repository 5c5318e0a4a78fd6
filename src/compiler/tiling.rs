//! The sizes of attention's kernels. `legalize` needs their tiles for its tile maps, and `schedule` all the rest.

use crate::{
    dtype::DType,
    ir::{
        flash::Tile,
        gpu::{Gpu, Matrices, Team},
    },
};

/// The halves in a row of a tile that tensor cores read.
pub(super) const PANEL: usize = 64;
/// The elements after each row of a tile that cooperative matrices read, which put neighbouring rows in different banks.
pub(super) const MATRIX_PADDING: usize = 8;
const WIDEST_HEAD: usize = 256;
/// The most features of each of its two gradients that a workgroup sums at once.
const WIDEST_PART: usize = 128;
/// Those of a multiprocessor, and what a thread needs beside its tiles.
const REGISTERS: usize = 1 << 16;
const SPARE_REGISTERS: usize = 40;

/// One of attention's three kernels, by what it computes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Output,
    QueryGrad,
    /// And the values' gradient.
    KeyGrad,
}

/// What multiplies the tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    TensorCores(Team),
    Matrices(Matrices),
    Fma,
}

#[derive(Clone, Copy)]
pub(super) struct Widths {
    /// Of the operands, as they are read.
    pub dtype: DType,
    /// Of a query, and of a value.
    pub features: [usize; 2],
    /// See [`Flash::terms`](crate::ir::flash::Flash::terms).
    pub terms: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub widths: Widths,
    pub pass: Pass,
    pub unit: Unit,
    pub kept: usize,
    pub walked: usize,
    pub threads: usize,
    /// With two, the next walked tile is copied in the background.
    pub stages: usize,
    /// How many workgroups share out the features of the sums. Each of them redoes the scores.
    pub parts: usize,
}

impl Tiling {
    /// The best that fits the GPU, for so many rows to keep.
    pub fn choose(gpu: &Gpu, widths: Widths, pass: Pass, rows: usize) -> Option<Tiling> {
        let widest = Some(widths.features[0].max(widths.features[1])).filter(|&widest| widest <= WIDEST_HEAD)?;
        let (best, least) = match (unit(gpu, widths), pass) {
            (Unit::TensorCores(team), _) => {
                let has_room = widest * widths.terms <= if pass == Pass::Output { 256 } else { 3 * PANEL };
                // A warpgroup waits for its products, so the tensor cores are busy only with several that share no barrier.
                let are_light = team == Team::Warpgroup && widest <= PANEL;
                let kept = if (pass == Pass::KeyGrad || are_light) && widths.terms == 1 { 64 } else { 128 };
                ([kept, if has_room { 64 } else { 32 }], [team.threads() / 2, 32])
            }
            (Unit::Matrices(shape), _) => ([64, 32], least_for(shape)),
            (Unit::Fma, _) if widest <= 64 => ([64, 64], [16, 16]),
            (Unit::Fma, _) => ([32, 32], [4, 8]),
        };
        let halvings =
            |from: usize, to: usize| std::iter::successors(Some(from), move |size| (*size > to).then_some(size / 2));
        let kept = if rows <= least[0] { least[0] } else { best[0] };
        let tiles =
            halvings(kept, least[0]).flat_map(|kept| halvings(best[1], least[1]).map(move |walked| [kept, walked]));
        let tilings = tiles
            .map(|[kept, walked]| Tiling::new(gpu, widths, pass, Tile { kept: kept as u16, walked: walked as u16 }));
        let fitting = tilings.filter(|tiling| tiling.shared_bytes() <= gpu.shared_bytes);
        fitting.max_by_key(|tiling| (tiling.kept * tiling.walked, tiling.kept.min(tiling.walked), tiling.kept))
    }

    pub fn new(gpu: &Gpu, widths: Widths, pass: Pass, tile: Tile) -> Tiling {
        Tiling::on(unit(gpu, widths), gpu, widths, pass, [tile.kept, tile.walked].map(usize::from))
    }

    fn on(unit: Unit, gpu: &Gpu, widths: Widths, pass: Pass, [kept, walked]: [usize; 2]) -> Tiling {
        let widest = widths.features[0].max(widths.features[1]);
        let parts = if pass == Pass::KeyGrad { widest.div_ceil(WIDEST_PART) } else { 1 };
        let stages = if gpu.tensor_cores.is_some() { 2 } else { 1 };
        let mut tiling = Tiling { widths, pass, unit, kept, walked, threads: 2 * kept, stages, parts };
        if unit == Unit::Fma {
            // Four rows to a thread if there are registers for their sums, and threads enough for a subgroup.
            let sums = tiling.sums().map(|operand| tiling.summed(operand)).sum::<usize>() / tiling.across();
            let (most, rows) = (kept * tiling.across(), (64 / sums).clamp(1, 4).next_power_of_two());
            // A tile with few rows is one of few, so each of those rows needs threads of its own.
            let rows = if kept <= 16 && pass == Pass::Output { 1 } else { rows };
            tiling.threads = (most / rows).clamp(32, gpu.workgroup).min(most);
        }
        tiling
    }

    pub fn tile(&self) -> Tile {
        Tile { kept: self.kept as u16, walked: self.walked as u16 }
    }

    /// How many threads share a row of scores.
    pub fn across(&self) -> usize {
        match self.unit {
            Unit::TensorCores(_) => 4,
            Unit::Matrices(_) => 2,
            Unit::Fma => (self.walked / 4).min(8),
        }
    }

    /// The walked operands that the weights multiply. The first has a query's width, and the second a value's.
    pub fn sums(&self) -> std::ops::Range<usize> {
        match self.pass {
            Pass::Output => 1..2,
            Pass::QueryGrad => 0..1,
            Pass::KeyGrad => 0..2,
        }
    }

    /// How many products of a kept operand and a walked one it starts from.
    pub fn products(&self) -> usize {
        if self.pass == Pass::Output { 1 } else { 2 }
    }

    /// The features of an operand that a workgroup sums.
    pub fn summed(&self, operand: usize) -> usize {
        let unit = match self.unit {
            Unit::TensorCores(_) => 16,
            Unit::Matrices(_) => self.walked,
            Unit::Fma => 4 * self.across(),
        };
        if self.parts > 1 { WIDEST_PART } else { self.widths.features[operand].next_multiple_of(unit) }
    }

    /// The features of an operand in shared memory, where zeros follow the real ones.
    pub fn width(&self, operand: usize) -> usize {
        let all = self.summed(operand) * self.parts;
        if self.has_panels() { all.next_multiple_of(PANEL) } else { all }
    }

    /// The same for a kept operand. On tensor cores, the output leaves through the queries' memory.
    pub fn kept_width(&self, operand: usize) -> usize {
        let is_reused = self.pass == Pass::Output && self.has_panels();
        if is_reused { self.width(0).max(self.width(1)) } else { self.width(operand) }
    }

    /// How many threads a multiprocessor has registers and shared memory for.
    pub fn resident_threads(&self, gpu: &Gpu) -> Option<usize> {
        let sums: usize = self.sums().map(|operand| self.summed(operand)).sum();
        // The keys' two sums each have their weights in flight while the other's are made.
        let scores = self.walked * if self.pass == Pass::KeyGrad { 3 } else { self.products() };
        let registers = SPARE_REGISTERS + (sums + scores) / 2;
        let workgroups = (REGISTERS / (registers * self.threads)).min(gpu.shared_bytes / self.shared_bytes());
        self.has_panels().then_some(workgroups.max(1) * self.threads)
    }

    fn has_panels(&self) -> bool {
        matches!(self.unit, Unit::TensorCores(_))
    }

    fn shared_bytes(&self) -> usize {
        let row = |width: usize| match self.unit {
            Unit::TensorCores(_) => 2 * self.widths.terms * width,
            Unit::Matrices(_) => 2 * (width + MATRIX_PADDING),
            Unit::Fma => 4 * (width + 4),
        };
        let kept: usize = (0..self.products()).map(|operand| self.kept * row(self.kept_width(operand))).sum();
        // Dropout's bits, and three numbers for each query.
        let notes =
            4 * (self.kept * self.walked.div_ceil(32) + self.walked * self.kept.div_ceil(32)) + 12 * self.walked;
        let walked = self.walked * (row(self.width(0)) + row(self.width(1))) + notes;
        let exchanged = match self.unit {
            Unit::TensorCores(_) => 0,
            // The weights in halves, and the results in `f32`.
            Unit::Matrices(_) => 3 * row(self.walked),
            Unit::Fma => row(self.walked) + 4 * self.across(),
        };
        kept + self.stages * walked + self.kept * exchanged
    }
}

fn unit(gpu: &Gpu, widths: Widths) -> Unit {
    let suits = |&shape: &Matrices| {
        let (unit, least) = (Unit::Matrices(shape), least_for(shape));
        let fits = || Tiling::on(unit, gpu, widths, Pass::KeyGrad, least).shared_bytes() <= gpu.shared_bytes;
        widths.dtype == DType::F16 && least[1] <= 32 && fits()
    };
    let tensor_cores = gpu.tensor_cores.filter(|_| widths.dtype.is_half()).map(Unit::TensorCores);
    tensor_cores.or(gpu.matrices.filter(suits).map(Unit::Matrices)).unwrap_or(Unit::Fma)
}

/// The least tile that has whole subgroups, at two threads to a row, and a matrix for each.
fn least_for(Matrices { size, subgroup }: Matrices) -> [usize; 2] {
    [(subgroup / 2).max(16), (2 * size * size / subgroup).max(16)]
}
