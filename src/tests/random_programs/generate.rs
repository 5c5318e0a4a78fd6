//! Makes a program from a seed.
//!
//! Every op on `f32` is smooth or chooses by fresh data, and keeps values near one, so rounding stays small. The other
//! dtypes hold whole numbers from 0 to 4, on which every op is exact.

use super::program::{Line, Outcome, Program, Run, Variable, code, substitute};
use crate::{
    layout::{numel, resized},
    prelude::*,
};
use fastrand::Rng;

const SIZES: [usize; 12] = [1, 2, 3, 4, 5, 8, 12, 16, 33, 64, 100, 257];
/// Those of several blocks, and those with no elements.
const RARE_SHAPES: [&[usize]; 7] = [&[2, 40_003], &[66, 1200], &[3, 20_000], &[5000, 12], &[3, 0], &[0], &[2, 0, 5]];
const MOST_ELEMENTS: usize = 80_000;
const EXACT_DTYPES: [DType; 8] =
    [DType::U8, DType::I8, DType::I16, DType::I32, DType::U32, DType::I64, DType::F16, DType::BF16];
/// Enough for a plan to be captured and then replayed several times.
const STEPS: u64 = 8;

pub(super) struct Generator {
    pub program: Program,
    /// The lines so far, recorded but never computed, which tells each result's shape.
    pub run: Run,
    rng: Rng,
    /// What later lines may take.
    pool: Vec<Variable>,
}

pub(super) fn program(seed: u64) -> Program {
    let mut generator = Generator::forward(seed);
    generator.update();
    generator.habits();
    generator.program
}

fn shape(rng: &mut Rng) -> Vec<usize> {
    if let Some(rare) = RARE_SHAPES.get(rng.usize(..32)) {
        return rare.to_vec();
    }
    let mut any = || (0..rng.usize(..5)).map(|_| SIZES[rng.usize(..SIZES.len())]).collect::<Vec<_>>();
    std::iter::repeat_with(&mut any).find(|shape| numel(shape) <= MOST_ELEMENTS).expect("the draws never end")
}

/// With the first dimensions merged, or with ones in their place.
fn as_four_dims(shape: &[usize]) -> [usize; 4] {
    let from_end = |back: usize| shape.len().checked_sub(back).map_or(1, |dim| shape[dim]);
    [numel(&shape[..shape.len().saturating_sub(3)]), from_end(3), from_end(2), from_end(1)]
}

pub(super) fn noise(shape: Vec<usize>) -> Line {
    code!([], [shape], |run| run.noise(&shape))
}

impl Generator {
    /// Some ops, and a loss that depends on some of them.
    pub fn forward(seed: u64) -> Generator {
        let mut rng = Rng::with_seed(seed);
        let first = shape(&mut rng);
        let parameters = vec![first.clone(), first[first.len() / 2..].to_vec(), shape(&mut rng), first];
        let program = Program { seed, parameters, adam: rng.usize(..4) == 0, steps: STEPS, lines: Vec::new() };
        let mut this = Generator { run: Run::new(&program, Device::Cpu), program, rng, pool: Vec::new() };
        for at in 0..this.program.parameters.len() {
            let parameter = this.define(code!([], [at], |run| run.parameters[at].tensor()));
            this.pool.push(parameter);
        }
        for _ in 0..this.rng.usize(4..24) {
            let line = this.op();
            let result = this.define(line);
            this.pool.push(result);
        }
        for x in [this.pool[0].clone(), this.pick(), this.pick(), this.pool[this.pool.len() - 1].clone()] {
            let (y, scale) = (this.define(noise(x.shape.clone())), (numel(&x.shape) as f64 + 1.0).sqrt());
            let line = code!([x, y], [scale], |run| run.loss += (x * y).sum() / scale);
            this.run.execute(&line);
            this.program.lines.push(line);
        }
        this
    }

    fn define(&mut self, mut line: Line) -> Variable {
        let id = self.program.lines.len();
        line.result = Some(Variable { id, shape: Vec::new(), dtype: DType::F32 });
        let tensor = self.run.execute(&line).expect("an expression has a value");
        let result = line.result.insert(Variable { id, shape: tensor.shape().to_vec(), dtype: tensor.dtype() }).clone();
        self.program.lines.push(line);
        result
    }

    /// Most often a recent one, which makes for long chains.
    fn pick(&mut self) -> Variable {
        let back = if self.rng.bool() { 0 } else { self.rng.usize(..self.pool.len()) };
        self.pool[self.pool.len() - 1 - back].clone()
    }

    /// A variable of the same dtype that broadcasts to `x`.
    fn partner(&mut self, x: &Variable) -> Variable {
        let fits = |y: &&Variable| {
            let mut sizes = y.shape.iter().rev().zip(x.shape.iter().rev());
            y.dtype == x.dtype && y.shape.len() <= x.shape.len() && sizes.all(|(a, b)| a == b || *a == 1)
        };
        let known: Vec<&Variable> = self.pool.iter().filter(fits).collect();
        if self.rng.usize(..4) > 0 {
            return known[self.rng.usize(..known.len())].clone();
        }
        let shape: Vec<usize> = x.shape.iter().map(|&size| if self.rng.bool() { size } else { 1 }).collect();
        match x.dtype {
            DType::F32 => self.define(noise(shape)),
            dtype => self.define(code!([], [shape, dtype], |run| run.below(5, &shape).to_dtype(dtype))),
        }
    }

    fn op(&mut self) -> Line {
        let x = self.pick();
        let dim = self.rng.usize(..x.shape.len().max(1));
        let moved = if self.rng.usize(..3) == 0 { self.movement(&x, dim) } else { None };
        moved.unwrap_or_else(|| if x.dtype == DType::F32 { self.smooth(&x, dim) } else { self.exact(&x, dim) })
    }

    /// A view or a copy, in any dtype, unless the one that is drawn does not suit the shape.
    fn movement(&mut self, x: &Variable, dim: usize) -> Option<Line> {
        let (size, rank, elements) = (*x.shape.get(dim)?, x.shape.len(), numel(&x.shape));
        let (len, has_room) = (self.rng.usize(size.min(1)..=size), 6 * elements <= MOST_ELEMENTS && rank < 5);
        let (last, other) = (size - len, self.rng.usize(..rank));
        let start = self.rng.usize(..=last);
        Some(match self.rng.usize(..14) {
            0 | 1 => code!([x], [dim, other], |_| x.transpose(dim, other)),
            2 | 3 if elements > 0 => {
                let columns = (1..=len).rfind(|part| elements.is_multiple_of(*part))?;
                code!([x], [columns], |_| x.reshape((-1, columns)))
            }
            4 => code!([x], [dim, start, len], |_| x.narrow(dim, start, len)),
            5 => code!([x], [dim, last, len], |run| x.narrow(dim, run.data.usize(..=last), len)),
            6 => code!([x], [dim], |_| x.flip(dim)),
            7 if has_room => {
                let y = self.partner(x);
                code!([x, y], [dim], |_| Tensor::cat(&[x, &y.expand(x.shape())], dim))
            }
            8 if has_room => {
                let [a, b, c, d, e] = [(); 5].map(|()| self.partner(x));
                code!([x, a, b, c, d, e], [dim], |_| Tensor::cat(&[a, b, x, c, d, e].map(|y| y.expand(x.shape())), dim))
            }
            9 if size > 0 => code!([x], [dim, size, len], |run| x.index_select(dim, &run.below(size, &[len]))),
            10 if size > 0 => {
                let shape = resized(&x.shape, dim, if self.rng.bool() { 1 } else { len }).to_vec();
                code!([x], [dim, size, shape], |run| x.gather(dim, &run.below(size, &shape)))
            }
            11 if elements > 0 => {
                let (y, rows) = (self.partner(x), x.shape[0]);
                code!([x, y], [rows], |run| x.slice_assign(run.data.usize(..rows), y.expand(x.shape()).slice(0)))
            }
            12 if has_room => {
                let shape = [&x.shape[..dim], &[3], &x.shape[dim..]].concat();
                code!([x], [dim, shape], |_| x.unsqueeze(dim).expand(&shape))
            }
            13 if size > 0 => code!([x], [dim, start], |_| x.select(dim, start)),
            _ => return None,
        })
    }

    fn smooth(&mut self, x: &Variable, dim: usize) -> Line {
        let (rank, elements, dtype) = (x.shape.len(), numel(&x.shape), EXACT_DTYPES[self.rng.usize(..8)]);
        let (size, width) = (x.shape.get(dim).copied().unwrap_or(1), x.shape.last().copied().unwrap_or(1));
        let (rows, is_plain) = (numel(&x.shape[..rank.saturating_sub(1)]), rank > 0 && elements > 0);
        let (len, root) = (self.rng.usize(1..=size.max(1)), (width.max(1) as f64).sqrt());
        let kind = self.rng.usize(..29);
        let y = if kind < 8 { self.partner(x) } else { x.clone() };
        match kind {
            0 | 1 => code!([x, y], [], |_| (x + y) * 0.7),
            2 => code!([x, y], [], |_| x * y.tanh()),
            3 => code!([x, y], [], |_| x / (y.square() + 1.0)),
            4 => code!([x, y], [], |run| run.noise(x.shape()).gt(0).if_else(x, y)),
            5 | 6 if rank > 1 && rows * x.shape[rank - 2] <= MOST_ELEMENTS => {
                let terms = width.max(1);
                code!([x, y], [terms], |_| x.matmul(&y.expand(x.shape()).t()) / terms)
            }
            7 => code!([x, y], [], |_| Some(x.with_grad()).map(|x| grad(&(x.sin() * y), &[&x]).remove(0)).unwrap()),
            8 => code!([x], [], |_| x.tanh()),
            9 => code!([x], [], |run| x.sin() * run.data.f64()),
            10 => code!([x], [], |run| x.to_dtype(run.wide).gelu().to_dtype(DType::F32)),
            11 => {
                let dtype = [DType::BF16, DType::F16, DType::I8][self.rng.usize(..3)];
                code!([x], [dtype], |run| x * (run.noise(x.shape()) * 9.0).to_dtype(dtype) / 9.0)
            }
            12 if is_plain => code!([x], [dim], |_| x.softmax(dim)),
            13 if is_plain => code!([x], [dim], |_| x - x.mean_keepdim(dim)),
            14 if is_plain => {
                let dims: Vec<usize> = (0..rank).filter(|_| self.rng.bool()).collect();
                code!([x], [dims], |_| x.mean_dim(dims.to_vec()))
            }
            15 if is_plain => code!([x], [dim], |_| x.logsumexp_dim(dim).tanh()),
            16 if is_plain => code!([x], [width], |_| layer_norm(x, [width], None, None, 0.5)),
            17 if is_plain => code!([x], [dim], |_| x - x.detach().max_keepdim(dim) * 0.5),
            18 if is_plain => code!([x], [dim, size], |_| x.cumsum(dim) / size),
            19 if rank > 0 && rows.max(width) * len <= MOST_ELEMENTS => {
                let [weight, bias] = [vec![len, width], vec![len]].map(|shape| self.define(noise(shape)));
                code!([x, weight, bias], [root], |_| linear(x, weight, Some(bias)) / root)
            }
            20 | 21 => {
                let shape = x.shape.clone();
                code!([], [shape, dtype], |run| run.below(5, &shape).to_dtype(dtype))
            }
            22 if is_plain && elements <= MOST_ELEMENTS / 8 => self.convolution(x),
            23 if is_plain && rows * rows <= MOST_ELEMENTS => self.attention(x),
            24 if is_plain => code!([x], [dim], |run| x.gather(dim, &run.noise(x.shape()).argsort(dim))),
            // Sorted values are continuous, and their gradient is not.
            25 if is_plain => code!([x], [dim], |_| (x + x.detach().sort_descending(dim).0) * 0.7),
            26 if is_plain && rows.max(width) * len <= MOST_ELEMENTS / 8 => {
                let (weight, terms) = (self.define(noise(vec![len, width])), self.rng.usize(2..24));
                code!([x, weight], [terms, root], |_| (0..terms)
                    .map(|at| linear(x, &(weight * (1.0 - at as f64 / 32.0)), None) / root)
                    .fold(x.mean(), |total, term| total * 0.5 + term * 0.5))
            }
            _ => code!([x], [dim], |_| x.sum_dim(dim).tanh() + 0.1),
        }
    }

    fn convolution(&mut self, x: &Variable) -> Line {
        let shape = as_four_dims(&x.shape);
        let (groups, side) = (if self.rng.bool() { 1 } else { shape[1] }, self.rng.usize(1..=3));
        let (filters, channels) = (groups * self.rng.usize(1..=4), shape[1] / groups);
        let (stride, padding) = (self.rng.usize(1..=2), side / 2);
        let (noise, terms) = (self.define(noise(vec![filters, channels, side, side])), (channels * side * side) as f64);
        // The weight gets a gradient too.
        let (weight, root) = (self.define(code!([noise, x], [], |_| noise + x.mean().tanh() * 0.1)), terms.sqrt());
        code!([x, weight], [shape, stride, padding, groups, root], |_| {
            let options = ConvOptions::new().stride(stride).padding(padding).groups(groups);
            conv2d(&x.reshape(shape), weight, None, options) / root
        })
    }

    fn attention(&mut self, x: &Variable) -> Line {
        let (y, shape, causal) = (self.partner(x), as_four_dims(&x.shape), self.rng.bool());
        let (kind, size, shared) = (self.rng.usize(..12), self.rng.usize(1..20), [1, shape[1]][self.rng.usize(..2)]);
        let spanned = [shape[0], 1, shape[2], shape[2]].map(|size| [1, size][self.rng.usize(..2)]);
        let drawn = self.define(noise(spanned.into()));
        code!([x, y, drawn], [shape, causal, kind, size, shared], |_| {
            let [q, k, v] = [x.tanh(), y.expand(x.shape()).tanh(), x.clone()].map(|part| part.reshape(shape));
            let (options, bias) = (AttentionOptions::new().causal(causal).enable_gqa(true), drawn.clone());
            let options = match kind {
                0 => options.mask(&drawn.gt(-0.5)),
                1 => options.mask(drawn),
                2 => options.mask(&(drawn * x.mean().tanh())),
                3 => options.causal_offset(size).sliding_window(size + 2),
                4 => options.soft_cap(0.1 * size as f64).sliding_window(size),
                5 => options.sequence_lengths(&[shape[2] / 3, shape[2] - shape[2] / 3]),
                6 => options.score_mod(move |score, at| score.tanh() + &bias - (&at.key - &at.query).abs() * 0.1),
                _ => options,
            };
            let [k, v] = [k, v].map(|part| part.narrow(1, 0, shared));
            scaled_dot_product_attention(&q, &k, &v, options)
        })
    }

    fn exact(&mut self, x: &Variable, dim: usize) -> Line {
        let (y, dtype, own) = (self.partner(x), EXACT_DTYPES[self.rng.usize(..8)], x.dtype);
        let is_plain = !x.shape.is_empty() && numel(&x.shape) > 0;
        match self.rng.usize(..11) {
            0 => code!([x], [dtype], |_| x.to_dtype(dtype)),
            1 => code!([x, y], [], |_| (x * y + 1).minimum(4)),
            2 => code!([x, y], [], |_| x.lt(y).if_else(y - x, x)),
            3 if is_plain => code!([x], [dim], |_| x.max_keepdim(dim)),
            4 if is_plain => code!([x], [dim, own], |_| x.argmax_dim(dim).remainder(5).to_dtype(own)),
            5 if own.is_integer() => code!([x], [dim, own], |_| x.sum_dim(dim).remainder(5).to_dtype(own)),
            6 if is_plain => code!([x], [dim], |_| x.sort(dim).0),
            _ => {
                let y = self.partner_in_f32(x);
                code!([x, y], [], |_| (x.to_dtype(DType::F32) / 2.0 - 1.0) * y)
            }
        }
    }

    fn partner_in_f32(&mut self, x: &Variable) -> Variable {
        let known = self.pool.iter().rfind(|y| y.dtype == DType::F32 && y.shape == x.shape).cloned();
        known.unwrap_or_else(|| self.define(noise(x.shape.clone())))
    }

    /// The backward pass and the step, in one of the ways that loops are written.
    fn update(&mut self) {
        let (at, style) = (self.rng.usize(..self.program.parameters.len()), self.rng.usize(..8));
        let lines = &mut self.program.lines;
        lines.push(code!([], [], |run| run.loss.backward()));
        lines.push(match self.rng.bool() {
            true => code!([], [], |run| run.total += run.loss.detach()),
            false => code!([], [], |run| run.total += &run.loss),
        });
        match style {
            0 => lines.push(code!([], [], |run| run.optimizer.set_lr(0.02 / (run.step + 1) as f64))),
            1 => lines.push(code!([], [], |run| drop(clip_grad_norm(&run.parameters, 1.0)))),
            _ => {}
        }
        lines.push(match style {
            2 => code!([], [], |run| run.optimizer.update()),
            3 => code!([], [], |run| (0..run.step % 2).for_each(|_| run.optimizer.step())),
            _ => code!([], [], |run| run.optimizer.step()),
        });
        let end = if self.rng.usize(..4) == 0 { STEPS } else { 1 };
        lines.push(code!([], [at, end], |run| if run.step < end {
            run.parameters[at].grad().iter().for_each(|gradient| run.hold(gradient))
        }));
        lines.push(match style {
            3 => code!([], [], |run| (0..run.step % 2).for_each(|_| run.optimizer.zero_grad())),
            _ => code!([], [], |run| run.optimizer.zero_grad()),
        });
        if style == 4 {
            lines.push(code!([], [at], |run| run.parameters[at].set(run.parameters[at].tensor().flip(0) * 0.9)));
        }
    }

    /// Puts reads, holds and drops at random places.
    fn habits(&mut self) {
        for _ in 0..self.rng.usize(..5) {
            let (x, step) = (self.pick(), self.rng.u64(..STEPS));
            let line = match self.rng.usize(..8) {
                0 => code!([x], [], |run| run.read(x)),
                1 => code!([x], [], |_| realize(&[x])),
                2 => code!([x], [step], |run| if run.step == step {
                    run.read(x)
                }),
                3 | 4 => code!([x], [step], |run| if run.step == step {
                    run.hold(x)
                }),
                5 => code!([], [], |run| run.read(&run.loss.clone())),
                _ => code!([x], [], |run| run.hold(x)),
            };
            let defined = self.program.lines.iter().position(|line| line.result.as_ref() == Some(&x));
            let first = defined.expect("the pool's variables are defined") + 1;
            self.program.lines.insert(self.rng.usize(first..=self.program.lines.len()), line);
        }
        // What is not dropped lives to the end of the step, as a local does.
        let dropped = [0.0, 0.5, 0.9, 1.0, 1.0][self.rng.usize(..5)];
        let lines = &mut self.program.lines;
        for x in lines.iter().filter_map(|line| line.result.clone()).collect::<Vec<_>>() {
            let last = lines.iter().rposition(|line| line.mentions(&x)).expect("a line defines it");
            if self.rng.f64() < dropped {
                lines.insert(
                    last + 1,
                    Line { result: None, operands: vec![("x", x)], text: "drop(x)".into(), code: None },
                );
            }
        }
    }
}
