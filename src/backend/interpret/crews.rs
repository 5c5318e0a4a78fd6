//! Crews, one after another. Slots only ever pass down their line, so a queue of any length gives the same results.
//!
//! A slot's elements are in shared memory only while a crew holds it, and are undefined at any other time.

use super::{
    background::Traffic,
    memory::{Location, Value},
    threads::{Active, Workgroup},
};
use crate::{
    dtype::DType,
    ir::{
        launch::Parameter,
        loops::{Caching, Crew, Expr, Handover, Memory, Queue, Source, Write},
    },
};

const PANEL: i64 = 64;

fn element(at: i64) -> Value {
    Value { bits: at as u64, is_defined: true }
}

impl Workgroup<'_> {
    pub(super) fn run_crews(&mut self, crews: &[Crew]) -> Result<(), String> {
        for Queue { array, slots, .. } in crews.iter().filter_map(|crew| crew.fills) {
            self.queues
                .insert(array, Traffic { slot_length: self.loops.shared[array].length / slots, ..Traffic::default() });
        }
        for crew in crews {
            self.crew = crew.threads.clone();
            self.block(
                &crew.body,
                &Vec::from_iter(self.crew.clone().map(|thread| Active { thread, is_defined: true })),
            )?;
        }
        self.crew = 0..self.loops.threads;
        match self.queues.values().all(|Traffic { steps, .. }| steps[0] == steps[1] && steps[0] % 2 == 0) {
            true => Ok(()),
            false => Err("a queue's producers and consumers take different turns".to_owned()),
        }
    }

    pub(super) fn hand_over(&mut self, step: Handover, queue: Queue, turn: &Expr) -> Result<(), String> {
        if self.background.is_multiplying()
            || self.background.batches.iter().any(|batch| !batch.is_empty())
            || !self.background.copies.is_empty()
        {
            return Err("a product or a copy may still be running".to_owned());
        }
        let turn = self.int(turn, self.crew.start)? as usize;
        let mut traffic = self.queues.remove(&queue.array).ok_or("no crew fills the queue")?;
        let (side, is_second) = (step as usize / 2, step as usize % 2);
        if traffic.steps[side] != 2 * turn + is_second {
            return Err(format!("it is not the time for this step of turn {turn}"));
        }
        traffic.steps[side] += 1;
        let slot = turn % queue.slots * traffic.slot_length..(turn % queue.slots + 1) * traffic.slot_length;
        let locate =
            |at: usize| Ok(self.locate(Memory::Shared(queue.array, DType::U16), element(at as i64), [0, 1], 0)?.0);
        let locations = slot.clone().map(locate).collect::<Result<Vec<Location>, String>>()?;
        let held = locations.iter().map(|&location| self.memories.take_half(location)).collect();
        traffic.acquired = 0..0;
        match step {
            Handover::Acquire => traffic.acquired = slot,
            Handover::Commit => traffic.committed.push_back(held),
            Handover::Wait => {
                let values = traffic.committed.pop_front().ok_or("it would wait for ever")?;
                locations.into_iter().zip(values).for_each(|(location, value)| self.memories.put_half(location, value));
            }
            Handover::Release => {}
        }
        self.queues.insert(queue.array, traffic);
        Ok(())
    }

    /// Before a write.
    pub(super) fn require_a_turn(&self, memory: Memory, at: Value) -> Result<(), String> {
        let Memory::Shared(array, _) = memory else { return Ok(()) };
        match self.queues.get(&array).is_none_or(|traffic| traffic.acquired.contains(&(at.bits as usize))) {
            true => Ok(()),
            false => Err("the crew has not acquired that slot".to_owned()),
        }
    }

    pub(super) fn copy_panel(
        &mut self,
        (queue, turn, at): (Queue, &Expr, &Expr),
        source: Source,
        corner: &[Expr; 3],
        thread: usize,
    ) -> Result<(), String> {
        let [
            ..,
            Parameter::Number(columns),
            Parameter::Number(rows),
            Parameter::Number(batches),
            Parameter::Number(by_row),
            Parameter::Number(by_batch),
        ] = self.launch.parameters[..source.parameter + 6]
        else {
            return Err("the source has no sizes".to_owned());
        };
        let [turn, first, left, top, batch] =
            [turn, at, &corner[0], &corner[1], &corner[2]].map(|expr| self.int(expr, thread));
        let (first, left, top, batch) = (first?, left?, top?, batch?);
        if self.queues[&queue.array].steps[0] as i64 != 2 * turn? + 1
            || first % (8 * PANEL) != 0
            || (by_row | by_batch) % 8 != 0
        {
            return Err("the panel is out of turn, or not aligned".to_owned());
        }
        let from = Memory::Argument(source.argument);
        let to = Memory::Shared(queue.array, self.loops.dtype_in(from));
        self.locate(from, element(0), [0, 8], thread)?;
        for (row, column) in (0..PANEL).flat_map(|row| (0..PANEL).map(move |column| (row, column))) {
            let mut value = element(0);
            if [(left + column, columns), (top + row, rows), (batch, batches)]
                .iter()
                .all(|&(at, size)| (at as u64) < size)
            {
                let address = element(batch * by_batch as i64 + (top + row) * by_row as i64 + left + column);
                let (location, dtype, stamp) = self.locate(from, address, [0, 1], thread)?;
                value = self.memories.load(location, dtype, stamp);
            }
            let at = element((first + row * PANEL + column) ^ (row % 8 * 8));
            self.require_a_turn(to, at)?;
            let (location, dtype, stamp) = self.locate(to, at, [0, 1], thread)?;
            self.memories.store(location, dtype, stamp, Write::Own(Caching::Kept), value)?;
        }
        Ok(())
    }
}
