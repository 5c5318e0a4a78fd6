//! Starts and finishes a workgroup's background copies, and its products on tensor cores.

use super::{
    background::{Background, Sums, unpack},
    memory::Value,
    threads::Workgroup,
};
use crate::ir::{
    gpu::Team,
    loops::{Caching, Expr, Left, Memory, Product, SharedTile, Space, Write},
};

impl Workgroup<'_> {
    pub(super) fn copy(&mut self, to: Memory, argument: usize, exprs: [&Expr; 3], thread: usize) -> Result<(), String> {
        let [at, address, is_there] = exprs.map(|expr| self.number(expr, thread));
        let (at, address, is_there, lanes) = (at?, address?, is_there?, 16 / self.loops.dtype_in(to).size());
        self.require_a_turn(to, at)?;
        for lane in 0..lanes {
            let mut value = Value { bits: 0, is_defined: is_there.is_defined };
            if is_there.bits != 0 {
                let (location, dtype, stamp) =
                    self.locate(Memory::Argument(argument), address, [lane, lanes], thread)?;
                value = self.memories.load(location, dtype, stamp);
            }
            let (location, dtype, stamp) = self.locate(to, at, [lane, lanes], thread)?;
            self.memories.store(location, dtype, stamp, Write::Own(Caching::Kept), Value::default())?;
            self.background.copies.push((thread, location, dtype, value));
        }
        Ok(())
    }

    pub(super) fn finish_copies(&mut self, pending: usize) -> Result<(), String> {
        let Background { copies, batches, .. } = &mut self.background;
        batches.push_back(std::mem::take(copies));
        let finished: Vec<_> = batches.drain(..batches.len().saturating_sub(pending)).flatten().collect();
        finished.into_iter().try_for_each(|(thread, location, dtype, value)| {
            let stamp = self.stamp(Space::Shared, thread);
            self.memories.store(location, dtype, stamp, Write::Own(Caching::Kept), value)
        })
    }

    pub(super) fn multiply(&mut self, team: Team, products: &[Product]) -> Result<(), String> {
        let mut sums = Sums::default();
        for product in products {
            for first in self.crew.clone().step_by(team.threads()) {
                let right = self.read_right(product, first)?;
                for warp in 0..team.threads() / 32 {
                    let left = self.read_left(product, first, warp)?;
                    self.add_products(product, first + 32 * warp, [&left, &right], &mut sums);
                }
            }
        }
        sums.keys().for_each(|&(variable, at)| self.variables[variable][at] = Value::default());
        self.background.products.push_back(sums);
        if team == Team::Subgroup {
            self.finish_products(0);
        }
        Ok(())
    }

    pub(super) fn finish_products(&mut self, pending: usize) {
        let finished = self.background.products.len().saturating_sub(pending);
        let finished: Vec<Sums> = self.background.products.drain(..finished).collect();
        for (place @ (variable, at), value) in finished.into_iter().flatten() {
            if self.background.products.iter().all(|running| !running.contains_key(&place)) {
                self.variables[variable][at] = value;
            }
        }
    }

    /// By column and then by step of the sum.
    fn read_right(&mut self, product: &Product, thread: usize) -> Result<Vec<Value>, String> {
        let places = (0..product.columns).flat_map(|column| (0..16).map(move |step| [column, step]));
        self.read_tile(&product.right, places, thread)
    }

    /// A warp's rows, likewise.
    fn read_left(&mut self, product: &Product, team: usize, warp: usize) -> Result<Vec<Value>, String> {
        let places = (0..16).flat_map(|row| (0..16).map(move |step| [row, step]));
        match product.left {
            Left::Shared(ref tile) => self.read_tile(tile, places.map(|[row, step]| [16 * warp + row, step]), team),
            Left::Registers(pairs, first) => {
                let element = |[row, step]: [usize; 2]| {
                    let thread = team + 32 * warp + row % 8 * 4 + step % 8 / 2;
                    let pair = self.variables[pairs][thread * self.size(pairs) + first + step / 8 * 2 + row / 8];
                    Value { bits: unpack(pair.bits, product.right.dtype)[step % 2], ..pair }
                };
                Ok(places.map(element).collect())
            }
        }
    }

    fn read_tile(
        &mut self,
        tile: &SharedTile,
        places: impl Iterator<Item = [usize; 2]>,
        thread: usize,
    ) -> Result<Vec<Value>, String> {
        let first = self.number(&tile.first, thread)?.bits as usize + tile.offset;
        if first % 512 >= 64 || !first.is_multiple_of(16) {
            return Err(format!("no tile starts at element {first}"));
        }
        let read = |[line, step]: [usize; 2]| {
            let [row, column] = if tile.along_rows { [line, step] } else { [line / 64 * 64 + step, line % 64] };
            let element = Value { bits: ((first + 64 * row + column) ^ (row % 8 * 8)) as u64, is_defined: true };
            let (location, dtype, stamp) =
                self.locate(Memory::Shared(tile.array, tile.dtype), element, [0, 1], thread)?;
            // No thread's own stores reach the tensor cores without a barrier.
            Ok(self.memories.load(location, dtype, super::memory::Stamp { thread: usize::MAX, ..stamp }))
        };
        places.map(read).collect()
    }

    fn add_products(&self, product: &Product, warp: usize, [left, right]: [&[Value]; 2], sums: &mut Sums) {
        let float = |value: &Value| f32::from_bits(value.bits as u32);
        for (lane, register) in (0..32).flat_map(|lane| (0..product.columns / 2).map(move |register| (lane, register)))
        {
            let (row, column) = (lane / 4 + register / 2 % 2 * 8, register / 4 * 8 + lane % 4 * 2 + register % 2);
            let place = (product.sum, (warp + lane) * self.size(product.sum) + product.first + register);
            let before = match product.adds {
                true => {
                    let mut running = [&*sums].into_iter().chain(self.background.products.iter().rev());
                    running.find_map(|batch| batch.get(&place)).copied().unwrap_or(self.variables[place.0][place.1])
                }
                false => Value { bits: 0, is_defined: true },
            };
            let (mut sum, mut is_defined) = (float(&before), before.is_defined);
            for (a, b) in left[16 * row..][..16].iter().zip(&right[16 * column..]) {
                (sum, is_defined) = (sum + float(a) * float(b), is_defined && a.is_defined && b.is_defined);
            }
            sums.insert(place, Value { bits: sum.to_bits().into(), is_defined });
        }
    }
}
