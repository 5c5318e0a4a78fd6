//! Takes tensor IR, and says which changes to the lives of its temporaries there is memory for.
//!
//! Fusion stores fewer values, but it moves reads later and writes earlier, and so keeps the others alive for longer. The
//! count starts from an eager run, in which each node is stored from its place in the graph to its last user's. A change is
//! granted if no moment that it touches then passes that run's peak by more than the slack.

use crate::{
    ir::tensor::{Graph, NodeId, Op},
    target::Target,
};
use std::ops::Range;

/// The slack is this share of all that an eager run holds, if that is more than `Target::spare_bytes`.
const SLACK_SHARE: usize = 8;

/// The places in the graph, or in any order of steps, at which a temporary takes memory.
pub(super) type Life = Range<usize>;

/// An empty life, which any first use starts sooner.
pub(super) const UNTOUCHED: Life = Life { start: usize::MAX, end: 0 };

pub(super) struct Budget {
    /// By node. Only a temporary that owns its memory has any: inputs and outputs are there for the whole plan.
    bytes: Vec<usize>,
    lives: Vec<Life>,
    eager_ends: Vec<usize>,
    /// `None` if all the temporaries together are within the limit.
    alive: Option<Profile>,
    pub limit: usize,
    /// How far the limit is above the eager peak.
    pub slack: usize,
}

impl Budget {
    pub fn new(graph: &Graph, target: &Target) -> Budget {
        let (mut bytes, lives) = (vec![0; graph.nodes.len()], eager_lives(graph));
        let mut inputs = 0;
        for (id, node) in graph.nodes.iter().enumerate() {
            match node.op {
                Op::Input(_) => inputs += node.bytes(),
                Op::Call(_) => {}
                _ if lives[id].is_empty() => {}
                _ if node.strided == Some((id, 0)) && node.alias.0 == id => bytes[id] = node.bytes(),
                _ => {}
            }
        }
        graph.outputs.iter().for_each(|output| bytes[graph[output.node].alias.0] = 0);
        let outputs: usize = graph.outputs.iter().map(|output| output.bytes).sum();

        let eager_ends = lives.iter().map(|life| life.end).collect();
        let temporaries = || bytes.iter().copied().zip(lives.iter().cloned());
        let eager_peak = peak(temporaries());
        let slack = target.spare_bytes.max(eager_peak.saturating_add(outputs.max(inputs)) / SLACK_SHARE);
        let limit = eager_peak.saturating_add(slack);
        let total = bytes.iter().copied().fold(0, usize::saturating_add);
        let alive = (total > limit).then(|| Profile::new(changes(temporaries()), graph.nodes.len() + 1));
        Budget { bytes, lives, eager_ends, alive, limit, slack }
    }

    /// Whether every change will be granted.
    pub fn is_ample(&self) -> bool {
        self.alive.is_none()
    }

    pub fn bytes(&self, owner: NodeId) -> usize {
        self.bytes[owner]
    }

    pub fn life(&self, owner: NodeId) -> Life {
        self.lives[owner].clone()
    }

    /// Whether there is memory for the node's users to read its sources in its place. If so, that is now counted.
    pub fn try_inline(&mut self, id: NodeId, sources: impl Iterator<Item = NodeId>) -> bool {
        if self.is_ample() {
            return true;
        }
        let end = self.eager_ends[id];
        let longer = sources.filter(|&source| self.bytes[source] > 0 && self.lives[source].end < end);
        let changes = longer.map(|source| (source, self.lives[source].start..end)).chain([(id, id..id)]);
        self.try_change(changes.collect(), id..end)
    }

    /// Counts a node as stored, in case it was inlined before.
    pub fn store(&mut self, id: NodeId) {
        if self.lives[id].end < self.eager_ends[id] {
            self.set(id, id..self.eager_ends[id]);
        }
    }

    /// Gives temporaries these lives, in order, unless that takes too much memory at one of the `moments`.
    pub fn try_change(&mut self, mut changes: Vec<(NodeId, Life)>, moments: Range<usize>) -> bool {
        let most = |budget: &Budget| budget.alive.as_ref().map_or(0, |alive| alive.peak_during(&moments));
        changes.iter_mut().for_each(|(owner, life)| *life = self.set(*owner, life.clone()));
        let after = if self.alive.as_ref().is_some_and(|alive| alive.peak() > self.limit) { most(self) } else { 0 };
        if after <= self.limit {
            return true;
        }
        changes.iter_mut().rev().for_each(|(owner, life)| *life = self.set(*owner, life.clone()));
        // What a device's limits have forced may be past the limit already.
        let is_no_worse = after <= most(self);
        if is_no_worse {
            for (owner, life) in changes {
                self.set(owner, life);
            }
        }
        is_no_worse
    }

    /// Gives the life that it had.
    fn set(&mut self, owner: NodeId, life: Life) -> Life {
        let (old, bytes) = (std::mem::replace(&mut self.lives[owner], life.clone()), self.bytes[owner] as i128);
        if let Some(alive) = self.alive.as_mut().filter(|_| bytes > 0) {
            for (from, to, change) in [(old.start, life.start, bytes), (old.end, life.end, -bytes)] {
                if from != to {
                    alive.add_from(from, -change);
                    alive.add_from(to, change);
                }
            }
        }
        old
    }
}

/// By node: from the first write to its memory to the last use of it, through any views. Empty if nothing needs it.
fn eager_lives(graph: &Graph) -> Vec<Life> {
    let written = |id: NodeId| if graph[id].op == Op::Result { graph[id].inputs[0] } else { id };
    let mut lives: Vec<Life> = (0..graph.nodes.len()).map(|id| written(id)..0).collect();
    graph.outputs.iter().for_each(|output| lives[output.node].end = graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let (end, owner) = (lives[id].end, node.alias.0);
        if end > 0 {
            let until = if node.is_view() { end } else { id + 1 };
            node.inputs.iter().for_each(|&input| lives[input].end = lives[input].end.max(until));
            lives[owner] = lives[owner].start.min(id)..lives[owner].end.max(end);
        }
    }
    lives
}

/// The most bytes that are alive at once.
pub(super) fn peak(temporaries: impl Iterator<Item = (usize, Life)>) -> usize {
    highest(temporaries).1
}

/// The last moment at which the most bytes are alive, and those.
pub(in crate::compiler) fn highest(temporaries: impl Iterator<Item = (usize, Range<usize>)>) -> (usize, usize) {
    let alive = changes(temporaries).into_iter().scan(0, |alive, change| {
        *alive += change;
        Some(as_bytes(*alive))
    });
    alive.enumerate().max_by_key(|(_, bytes)| *bytes).unwrap_or_default()
}

/// By moment: how many more bytes are alive than at the one before.
fn changes(temporaries: impl Iterator<Item = (usize, Life)>) -> Vec<i128> {
    let mut changes = Vec::new();
    for (bytes, life) in temporaries.filter(|(_, life)| !life.is_empty()) {
        changes.resize(changes.len().max(life.end + 1), 0);
        changes[life.start] += bytes as i128;
        changes[life.end] -= bytes as i128;
    }
    changes
}

/// A node that is never stored can be of any size, so sums are wider than an address.
fn as_bytes(sum: i128) -> usize {
    usize::try_from(sum.max(0)).unwrap_or(usize::MAX)
}

/// The bytes that are alive at each moment, as a segment tree over their changes. The root is at 1.
struct Profile(Vec<Span>);

#[derive(Clone, Copy, Default)]
struct Span {
    /// The sum of its changes.
    change: i128,
    /// The greatest sum of its first so many.
    peak: i128,
}

impl Profile {
    fn new(changes: Vec<i128>, moments: usize) -> Profile {
        let leaves = moments.next_power_of_two();
        let mut profile = Profile(vec![Span::default(); 2 * leaves]);
        profile.0[leaves..].iter_mut().zip(changes).for_each(|(leaf, change)| *leaf = Span { change, peak: change });
        (1..leaves).rev().for_each(|at| profile.join(at));
        profile
    }

    fn join(&mut self, at: usize) {
        let (left, right) = (self.0[2 * at], self.0[2 * at + 1]);
        self.0[at] = Span { change: left.change + right.change, peak: left.peak.max(left.change + right.peak) };
    }

    fn add_from(&mut self, moment: usize, bytes: i128) {
        let mut at = self.0.len() / 2 + moment;
        let change = self.0[at].change + bytes;
        self.0[at] = Span { change, peak: change };
        while at > 1 {
            at /= 2;
            self.join(at);
        }
    }

    fn peak(&self) -> usize {
        as_bytes(self.0[1].peak)
    }

    fn peak_during(&self, moments: &Range<usize>) -> usize {
        as_bytes(self.search(1, 0..self.0.len() / 2, 0, moments))
    }

    /// `before` is what is alive as the span starts.
    fn search(&self, at: usize, span: Range<usize>, before: i128, moments: &Range<usize>) -> i128 {
        if span.end <= moments.start || moments.end <= span.start {
            return 0;
        }
        if moments.start <= span.start && span.end <= moments.end {
            return before + self.0[at].peak;
        }
        let middle = span.start.midpoint(span.end);
        let left = self.search(2 * at, span.start..middle, before, moments);
        left.max(self.search(2 * at + 1, middle..span.end, before + self.0[2 * at].change, moments))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_knows_the_peak_of_any_stretch() {
        let mut rng = fastrand::Rng::with_seed(0);
        let (mut profile, mut alive) = (Profile::new(Vec::new(), 38), [0; 37]);
        for _ in 0..500 {
            let [life, moments] = [(); 2].map(|()| rng.usize(..37)).map(|start| start..rng.usize(start + 1..=37));
            let bytes = rng.usize(..100);
            profile.add_from(life.start, bytes as i128);
            profile.add_from(life.end, -(bytes as i128));
            alive[life].iter_mut().for_each(|alive| *alive += bytes);
            assert_eq!(Some(&profile.peak_during(&moments)), alive[moments].iter().max());
        }
    }
}
