//! Turns groups into work on numbered storages, none of which has a place in memory yet.

use super::{
    Call, Member, Operand, Place, Step, Work,
    group::{Group, Sweep},
    import::Stored,
    lower::Lowering,
    terms::{Id, Kind, Terms},
};
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) struct Storage {
    pub role: Role,
    pub bytes: usize,
    /// Several stages each write a part.
    pub joined: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Input { index: usize, released: bool },
    Slot(usize),
    Temporary,
    Output(usize),
}

struct Builder<'a> {
    terms: &'a Terms,
    released: &'a [bool],
    /// By the term that owns the memory.
    outputs: FxHashMap<Id, usize>,
    numbers: FxHashMap<Id, usize>,
    storages: Vec<Storage>,
}

/// A step for each group, whose `after` so far lists only the steps whose results it reads.
pub(super) fn build(
    terms: &Terms,
    staged: &[bool],
    groups: &[Group],
    results: &[Stored],
    released: &[bool],
) -> (Vec<Step>, Vec<Storage>) {
    let outputs = results.iter().enumerate().map(|(index, result)| (terms[result.term].home.0, index)).collect();
    let mut builder = Builder { terms, released, outputs, numbers: FxHashMap::default(), storages: Vec::new() };
    // Last to first, so that a stage is lowered after all that might read it from memory.
    let mut in_memory: FxHashSet<Id> = results.iter().map(|result| result.term).collect();
    let steps = groups.iter().rev().map(|group| match group.sweep {
        Some(sweep) => builder.kernel(group, sweep, staged, &mut in_memory),
        None => builder.call(group, &mut in_memory),
    });
    let mut steps: Vec<Step> = steps.collect();
    steps.reverse();
    (steps, builder.storages)
}

impl Builder<'_> {
    fn kernel(&mut self, group: &Group, sweep: Sweep, staged: &[bool], in_memory: &mut FxHashSet<Id>) -> Step {
        let terms = self.terms;
        let mut lowering = Lowering::new(terms, staged, sweep.domain, sweep.extent);
        for &stage in &group.stages {
            let home = terms[stage].home.0;
            lowering.stage(stage, home != stage || in_memory.contains(&stage));
            in_memory.insert(home);
        }
        in_memory.extend(lowering.arguments.iter().map(|argument| argument.term));

        let touched = lowering.arguments.iter().map(|argument| &terms[argument.term]);
        let touched = touched.filter(|term| !matches!(term.kind, Kind::Slot(_)));
        let bytes = touched.map(|term| term.numel().min(sweep.elements()) * term.dtype.size()).sum();
        let arguments = lowering.arguments.iter().map(|argument| self.place(argument.term, argument.offset)).collect();
        let work = Work::Kernel(lowering.kernel, vec![Member { extent: sweep.extent, arguments }]);
        Step { work, after: group.needs.clone(), origins: lowering.origins, bytes }
    }

    fn call(&mut self, group: &Group, in_memory: &mut FxHashSet<Id>) -> Step {
        let (terms, id) = (self.terms, group.stages[0]);
        let Kind::Call(routine) = terms[id].kind else { unreachable!("only a call has no sweep") };
        let mut bytes = 0;
        let mut operand = |id: Id| {
            let term = &terms[id];
            let (base, offset) = term.window.expect("a call's operands are windows");
            in_memory.insert(base);
            bytes += term.bytes().min(terms[base].bytes());
            let (shape, strides) = (term.shape.clone(), term.strides.clone());
            Operand { place: self.place(base, offset), shape, strides, dtype: term.dtype }
        };
        let inputs = terms[id].inputs.iter().map(|&input| operand(input)).collect();
        let outputs = terms.outputs[&id].iter().map(|&output| operand(output)).collect();
        let work = Work::Call(Call { routine, inputs, outputs });
        Step { work, after: group.needs.clone(), origins: vec![terms[id].origin], bytes }
    }

    fn place(&mut self, id: Id, offset: i64) -> Place {
        let (owner, start) = self.terms[id].home;
        let term = &self.terms[owner];
        let storage = *self.numbers.entry(owner).or_insert_with(|| {
            let role = match term.kind {
                Kind::Input(index) => Role::Input { index, released: self.released[index] },
                Kind::Slot(index) => Role::Slot(index),
                _ => self.outputs.get(&owner).map_or(Role::Temporary, |&index| Role::Output(index)),
            };
            let bytes = if let Role::Slot(_) = role { 8 } else { term.bytes() };
            self.storages.push(Storage { role, bytes, joined: term.kind == Kind::Join });
            self.storages.len() - 1
        });
        Place { storage, offset: (start + offset) as usize * term.dtype.size() }
    }
}
