//! What attention's three kernels share. A workgroup keeps a tile of one side's rows, and walks the other side's tiles that
//! are not hidden from it.

use super::{
    dropout::Dropout,
    fragment::{Fragment, Rows, Spread, float},
    multiplier::{Buffer, Multiplier, Staged},
    region::{Region, Scorer},
    stats::WalkedStats,
};
use crate::{
    compiler::{
        schedule::{
            arithmetic::{FALSE, TRUE, and, cast, equal, less, min, select},
            call::{CallTask, Tensor},
            code::{Code, Writer, load},
        },
        tiling::{Pass, Tiling},
    },
    dtype::DType,
    ir::{
        flash::{Flash, MAP_HEADER, Mark, Operands, Term},
        gpu::Gpu,
        loops::{Expr, Memory, Space, Statement},
        op::MapOp,
    },
};

/// Heads are taken so many at a time that their workgroups fill the GPU about this often.
const WAVES: usize = 8;

/// An operand of `[batch, heads, rows, ..]`, whose sizes and strides are parameters.
#[derive(Clone)]
pub(super) struct Heads {
    pub memory: Memory,
    strides: [Expr; 3],
    length: Expr,
    features: usize,
}

pub(super) struct Walk<'a> {
    pub tiling: Tiling,
    pub multiplier: &'a dyn Multiplier,
    pub region: &'a Region<'a>,
    pub operands: Operands<Tensor<'a>>,
    pub dropout: Option<Dropout>,
    pub kept_buffers: Vec<Buffer>,
    pub workgroups: usize,
    /// The workgroup's place. Its head is among the kept side's.
    pub batch: Expr,
    pub head: Expr,
    pub split: Expr,
    pub first_kept: Expr,
    pub first_feature: Expr,
    /// Of the queries.
    pub heads: Expr,
    pub queries: Expr,
    pub group: Expr,
    kept_length: Expr,
    splits: Option<Expr>,
    walked: [(Heads, Buffer); 2],
    map: Option<Heads>,
    captures: Vec<Option<Memory>>,
}

/// One walked tile, whose products have been started.
pub(super) struct Step<'a> {
    pub stage: &'a Expr,
    pub products: Vec<Fragment>,
    pub walked: [Staged<'a>; 2],
    /// Some of its scores may differ from the plain ones.
    pub is_mixed: Expr,
    first: Expr,
}

impl Heads {
    pub fn new(code: &mut Code, tensor: Tensor<'_>, terms: usize) -> Heads {
        let (memory, outer) = (tensor.pointer.bind(code), tensor.shape.len() - 4);
        let strides = [0, 1, 2].map(|dim| code.size_parameter(tensor.strides[outer + dim] as usize));
        Heads {
            memory,
            strides,
            length: code.size_parameter(tensor.shape[outer + 2]),
            features: tensor.shape[outer + 3] / terms,
        }
    }

    pub fn rows(&self, code: &mut Code, [batch, head]: [&Expr; 2], first: &Expr) -> Rows {
        let start = code.name(batch * &self.strides[0] + head * &self.strides[1]);
        let (stride, length) = (self.strides[2].clone(), self.length.clone());
        Rows { memory: self.memory, start, stride, first: first.clone(), length, features: self.features }
    }
}

fn uniform(value: &Expr) -> Expr {
    Expr::Uniform(Box::new(value.clone()))
}

impl<'a> Walk<'a> {
    /// Finds the workgroup's place, and starts to copy the kept tiles.
    pub fn enter(
        code: &mut Code,
        (task, flash, gpu): (&CallTask<'a>, Flash, &Gpu),
        tiling: Tiling,
        multiplier: &'a dyn Multiplier,
        region: &'a Region<'a>,
    ) -> Walk<'a> {
        let operands = flash.name(task.inputs.iter().copied());
        let by_keys = tiling.pass == Pass::KeyGrad;
        let of_queries = [Some(operands.q), operands.gradient.as_ref().map(|gradient| gradient.incoming)];
        let mut sides = [of_queries, [Some(operands.k), Some(operands.v)]].map(|side| side.into_iter().flatten());
        sides.rotate_left(usize::from(by_keys));
        let [kept, walked]: [Vec<Tensor<'_>>; 2] = sides.map(Iterator::collect);

        let (batch_size, heads, length) = (kept[0].shape[0], kept[0].shape[1], kept[0].shape[2]);
        let (tiles, splits) = (length.div_ceil(tiling.kept), usize::from(flash.splits));
        let walked_bytes = walked.iter().map(|tensor| tensor.shape[2] * tensor.shape[3] * tensor.dtype().size());
        let cached = gpu.cache_bytes.unwrap_or(0) / walked_bytes.sum::<usize>();
        let most = cached.min(WAVES * gpu.multiprocessors / tiles).max(1);
        let together = (1..=most).rfind(|&count| (batch_size * heads).is_multiple_of(count)).unwrap_or(1);
        let mut rest = Expr::Workgroup;
        let mut digit = |code: &mut Code, base: &Expr| {
            let digit = code.name(&rest % base);
            rest = code.name(&rest / base);
            digit
        };
        let split_count = (splits > 1).then(|| code.size_parameter(splits));
        let [part, split] =
            [tiling.parts.into(), split_count.clone().unwrap_or(Expr::Int(1))].map(|base| digit(code, &base));
        let [among, tile_count, head_count] = [together, tiles, heads].map(|size| code.size_parameter(size));
        let (neighbour, tile) = (digit(code, &among), digit(code, &tile_count));
        // The tiles that a causal mask leaves the most work go first, those of several heads at once, so the last end together.
        let tile = if by_keys { tile } else { tile_count - 1 - tile };
        let head = code.name(rest * among + neighbour);
        let (batch, head) = (code.name(&head / &head_count), code.name(head % head_count));
        let (first_kept, first_feature) = (code.name(tile * tiling.kept), code.name(part * tiling.summed(0)));

        let terms = tiling.widths.terms;
        let kept: Vec<Heads> = kept.into_iter().map(|tensor| Heads::new(code, tensor, terms)).collect();
        let kept_buffers: Vec<Buffer> =
            (0..kept.len()).map(|at| multiplier.buffer(code, tiling.kept, tiling.kept_width(at), 1)).collect();
        let walked = [0, 1].map(|at| {
            (
                Heads::new(code, walked[at], terms),
                multiplier.buffer(code, tiling.walked, tiling.width(at), tiling.stages),
            )
        });
        let map = operands.maps.get(usize::from(by_keys)).map(|&map| Heads::new(code, map, 1));
        let captures = task.captures.iter().map(|pointer| pointer.map(|pointer| pointer.bind(code))).collect();
        code.push(Statement::LetNextKernelLaunch);
        code.push(Statement::WaitForEarlierKernels);
        for (operand, &buffer) in kept.iter().zip(&kept_buffers) {
            let rows = operand.rows(code, [&batch, &head], &first_kept);
            multiplier
                .copy(code, Staged { buffer, stage: &Expr::Int(0) }, &rows)
                .into_iter()
                .for_each(|store| code.push(store));
        }

        let (q, k) = (operands.q.shape, operands.k.shape);
        let scores = if by_keys { [tiling.walked, tiling.kept] } else { [tiling.kept, tiling.walked] };
        Walk {
            dropout: operands
                .dropout
                .map(|scalars| Dropout::new(code, (scalars, flash.reads_dropout), scores, k[2], tiling.stages)),
            workgroups: batch_size * heads * tiles * splits * tiling.parts,
            heads: code.size_parameter(q[1]),
            queries: code.size_parameter(q[2]),
            group: code.size_parameter(q[1] / k[1]),
            kept_length: kept[0].length.clone(),
            splits: split_count,
            tiling,
            multiplier,
            region,
            operands,
            kept_buffers,
            batch,
            head,
            split,
            first_kept,
            first_feature,
            walked,
            map,
            captures,
        }
    }

    pub fn spread(&self) -> &Spread {
        self.multiplier.spread()
    }

    /// The position of one of the thread's rows. One past the end stands in for the last.
    pub fn kept_position(&self, row: &Expr) -> Expr {
        min(&self.first_kept + self.spread().row(row), &self.kept_length - 1)
    }

    /// The place of a head's first query among those of all heads.
    pub fn first_query(&self, head: &Expr) -> Expr {
        (&self.batch * &self.heads + head) * &self.queries
    }

    /// As a query and a key.
    fn in_order(&self, kept: Expr, walked: Expr) -> [Expr; 2] {
        if self.tiling.pass == Pass::KeyGrad { [walked, kept] } else { [kept, walked] }
    }

    /// `head` is among the queries'; likewise in `run`.
    pub fn scorer(&self, code: &mut Code, head: &Expr, terms: &[Term]) -> Scorer<'_> {
        let (place, kept) = ([self.batch.clone(), head.clone()], |row: &Expr| self.kept_position(row));
        Scorer::new(code, (self.region, &self.captures), place, (self.spread(), kept), terms)
    }

    /// A sum of one of the walked operands' features, which starts at zero.
    pub fn sum(&self, code: &mut Code, operand: usize) -> Fragment {
        let sum = self.multiplier.sum(code, self.tiling.summed(operand));
        sum.update(code, |_, _, _| float(0.0));
        sum
    }

    /// Stores a sum to the workgroup's rows of an output, through the memory of one of the kept operands.
    pub fn store(&self, code: &mut Code, sum: Fragment, output: Tensor<'_>, spare: usize) {
        let mut rows = Heads::new(code, output, 1).rows(code, [&self.batch, &self.head], &self.first_kept);
        if self.splits.is_some() {
            rows.start = rows.start + &self.split * code.size_parameter(output.strides[0] as usize);
        }
        self.multiplier.store(code, sum, &rows, &self.first_feature, self.kept_buffers[spare]);
    }

    /// Gives `visit` each tile that is not hidden. All that it starts must have finished when it returns.
    pub fn run(
        &self,
        code: &mut Code,
        head: &Expr,
        stats: Option<&WalkedStats>,
        visit: impl FnOnce(&mut Code, &Step<'_>),
    ) {
        let (Tiling { walked: size, stages, pass, .. }, index) = (self.tiling, code.loops.index);
        let walked_head = if pass == Pass::KeyGrad { head.clone() } else { code.name(head / &self.group) };
        let sources =
            self.walked.each_ref().map(|(heads, _)| heads.rows(code, [&self.batch, &walked_head], &Expr::Int(0)));
        let marks = self.map.as_ref().map(|map| {
            let row = map.rows(code, [&self.batch, head], &(&self.first_kept / self.tiling.kept));
            (map.memory, code.name(row.address(&Expr::Int(0), &Expr::Int(0))))
        });
        let entry = |at: Expr| marks.as_ref().map(|(memory, row)| uniform(&cast(load(*memory, row + at), index)));
        let [first, end] = self.range(code, [0, 1].map(|at| entry(at.into())));
        let is_marked = |tile: &Expr, mark: Mark| {
            entry(min(tile, &end - 1) + MAP_HEADER).map(|found| equal(found, Expr::Int(mark as i64)))
        };
        let skip_hidden = |code: &mut Code, tile: &Expr| {
            if let Some(is_hidden) = is_marked(&uniform(tile), Mark::Hidden) {
                let body = code.block(|code| code.set(tile, tile + 1));
                code.push(Statement::While { condition: and(less(uniform(tile), &end), is_hidden), body });
            }
        };
        let load = |code: &mut Code, tile: &Expr, stage: &Expr| {
            let first = code.name(tile * size);
            let copy = |(source, &(_, buffer)): (&Rows, &(_, Buffer))| {
                self.multiplier.copy(code, Staged { buffer, stage }, &Rows { first: first.clone(), ..source.clone() })
            };
            let mut stores: Vec<Statement> = sources.iter().zip(&self.walked).flat_map(copy).collect();
            if let Some(dropout) = &self.dropout {
                let [query, key] = self.in_order(self.first_kept.clone(), first);
                stores.extend(code.block(|code| dropout.draw(code, stage, [self.first_query(head) + query, key])));
            }
            stores
        };
        let fetch = |code: &mut Code, tile: &Expr, stage: &Expr| {
            load(code, tile, stage).into_iter().for_each(|store| code.push(store))
        };
        let load_stats = |code: &mut Code, tile: &Expr| {
            let among_all = |query: Expr| self.first_query(head) + min(tile * size + query, &self.queries - 1);
            stats.map(|stats| (stats, stats.load(code, among_all)))
        };
        let fetch_now = |code: &mut Code, tile: &Expr| {
            let (stores, loaded) = (load(code, tile, &Expr::Int(0)), load_stats(code, tile));
            if stages == 1 {
                code.push(Statement::Barrier(Space::Shared));
            }
            stores.into_iter().for_each(|store| code.push(store));
            loaded.into_iter().for_each(|(stats, loaded)| stats.store(code, &Expr::Int(0), loaded));
        };

        let tile = code.mutable(index, first);
        skip_hidden(code, &tile);
        let has_tile = less(uniform(&tile), &end);
        let stage = if stages == 2 { code.mutable(index, Expr::Int(0)) } else { Expr::Int(0) };
        if stages == 2 {
            if pass == Pass::KeyGrad {
                code.push(Statement::Barrier(Space::Shared));
            }
            code.when(has_tile.clone(), |code| fetch_now(code, &tile));
        }
        let features = self.tiling.widths.features;
        let body = code.block(|code| {
            let now = Expr::Read(code.define(index.into(), uniform(&tile)), None);
            code.set(&tile, &now + 1);
            skip_hidden(code, &tile);
            let first = code.name(&now * size);
            let is_mixed = self.is_mixed(code, is_marked(&now, Mark::Mixed), &first);
            if stages == 2 {
                code.push(Statement::WaitForCopies { pending: 0 });
            } else {
                fetch_now(code, &now);
            }
            code.push(Statement::Barrier(Space::Shared));

            let walked = self.walked.each_ref().map(|&(_, buffer)| Staged { buffer, stage: &stage });
            let products = (0..self.tiling.products())
                .map(|at| self.multiplier.products(code, self.kept_buffers[at], walked[at], features[at]));
            let step = Step { stage: &stage, products: products.collect(), walked, is_mixed, first };
            if stages == 1 {
                return visit(code, &step);
            }
            let other = code.name(Expr::Int(1) - &stage);
            code.when(has_tile.clone(), |code| fetch(code, &tile, &other));
            let loaded = load_stats(code, &tile);
            visit(code, &step);
            loaded.into_iter().for_each(|(stats, loaded)| stats.store(code, &other, loaded));
            code.set(&stage, other);
        });
        code.push(Statement::While { condition: has_tile, body });
        if stages == 2 {
            // With no tile to walk, nothing has waited for the kept ones.
            code.push(Statement::WaitForCopies { pending: 0 });
        }
    }

    /// The first tile to walk and the one after the last, given what the map says.
    fn range(&self, code: &mut Code, [first, end]: [Option<Expr>; 2]) -> [Expr; 2] {
        let all = (&self.walked[0].0.length + (self.tiling.walked - 1)) / self.tiling.walked;
        let end = code.name(end.unwrap_or(all));
        let first = code.name(first.map_or(Expr::Int(0), |first| min(first, &end)));
        let Some(splits) = &self.splits else { return [first, end] };
        let each = code.name((&end - &first + splits - 1) / splits);
        [0, 1].map(|at| code.name(min(&first + (&self.split + at) * &each, &end)))
    }

    /// Whether the walked tile that starts here passes the end.
    fn is_last(&self, first: &Expr) -> Expr {
        less(&self.walked[0].0.length - first, self.tiling.walked)
    }

    fn is_mixed(&self, code: &mut Code, is_marked: Option<Expr>, first: &Expr) -> Expr {
        let is_last = self.is_last(first);
        match is_marked.unwrap_or(if self.region.are_one(Term::Score, Term::PlainScore) { FALSE } else { TRUE }) {
            TRUE => TRUE,
            FALSE => code.name(is_last),
            is_marked => code.name(Expr::Map(MapOp::Or, vec![is_marked, is_last], DType::Bool)),
        }
    }

    /// Turns a step's first products into scores, and gives their slopes if there is room for them. In a plain tile it
    /// leaves them as they are if `defers_scale`.
    pub fn score(
        &self,
        code: &mut Code,
        scorer: &mut Scorer<'_>,
        step: &Step<'_>,
        slopes: Option<Fragment>,
        defers_scale: bool,
    ) {
        let (scores, length) = (step.products[0], &self.walked[0].0.length);
        let walked = |column: &Expr| &step.first + self.spread().column(scores, column);
        let mut sweep = |code: &mut Code, terms: [Term; 2], last: Option<Expr>| {
            let (terms, kept) = (&terms[..1 + usize::from(slopes.is_some())], |row: &Expr| self.kept_position(row));
            scorer.sweep(code, (scores, terms), [&kept, &walked], last, |code, [row, column], terms| {
                let targets = [Some(scores), slopes].into_iter().flatten();
                targets.zip(terms).for_each(|(target, term)| code.set(&target.at(row, column), term));
            });
        };
        let mixed = code.block(|code| {
            sweep(code, [Term::Score, Term::Slope], self.region.reads_along_walk().then(|| length - 1));
            code.when(self.is_last(&step.first), |code| {
                let hidden = float(f32::NEG_INFINITY);
                scores.update(code, |score, _, column| select(less(walked(column), length), score, hidden, DType::F32));
            });
        });
        match step.is_mixed.clone() {
            TRUE => code.loops.body.extend(mixed),
            condition if defers_scale => code.push(Statement::If { condition, then: mixed, otherwise: Vec::new() }),
            condition => {
                let otherwise = code.block(|code| sweep(code, [Term::PlainScore, Term::PlainSlope], None));
                code.push(Statement::If { condition, then: mixed, otherwise });
            }
        }
    }

    /// An element of a step's scores, or zero if dropout drops it.
    pub fn if_kept(&self, step: &Step<'_>, [row, column]: [&Expr; 2], value: Expr) -> Expr {
        let Some(dropout) = &self.dropout else { return value };
        let place = self.in_order(self.spread().row(row), self.spread().column(step.products[0], column));
        select(dropout.keeps(step.stage, place), value, float(0.0), DType::F32)
    }
}
