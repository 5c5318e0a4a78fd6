//! Traces at other sizes than the example's, to learn whether one graph serves them all.

use super::{draft::Draft, options::ExportOptions, trace::Subject};
use crate::{StateDict, Tensor};
use std::{collections::BTreeSet, ops::RangeInclusive};

/// A prime that is past the windows and thresholds of models.
const FAR: usize = 262_147;
/// How many sizes of each dimension must give the same graph.
const FEWEST: usize = 4;

/// A size for each varying dimension.
pub(super) type Sizes = Vec<usize>;

/// The dimensions that vary.
pub(super) struct Varying<'a> {
    options: &'a ExportOptions,
    inputs: &'a StateDict,
    pub names: Vec<&'a str>,
    example: Sizes,
}

pub(super) struct Probes {
    pub alike: Vec<(Sizes, Draft)>,
    /// The sizes whose graph is another, as a size of one or a whole slice records fewer ops. Each has the reason.
    pub odd: Vec<(Sizes, String)>,
}

impl<'a> Varying<'a> {
    pub fn new(options: &'a ExportOptions, inputs: &'a StateDict) -> Result<Varying<'a>, String> {
        let (mut names, mut example) = (Vec::new(), Vec::new());
        for (input, dim, name) in &options.varying {
            let x =
                inputs.get(input).ok_or_else(|| format!("there is no input {input:?}, only {:?}", inputs.keys()))?;
            let size = *x.shape().get(*dim).ok_or_else(|| format!("{input} {:?} has no dimension {dim}", x.shape()))?;
            match names.iter().position(|own| own == name) {
                _ if size == 0 => return Err(format!("the example's {name} is 0, which shows nothing")),
                Some(at) if example[at] != size => return Err(format!("{name} is both {} and {size}", example[at])),
                Some(_) => {}
                None => {
                    names.push(name.as_str());
                    example.push(size);
                }
            }
        }
        match options.least.keys().chain(options.most.keys()).find(|name| !names.contains(&name.as_str())) {
            Some(name) => Err(format!("{name} has a bound, but does not vary")),
            None => Ok(Varying { options, inputs, names, example }),
        }
    }

    fn shapes(&self, sizes: &[usize]) -> Vec<Vec<usize>> {
        let shape = |(input, x): (&String, &Tensor)| {
            let mut shape = x.shape().to_vec();
            for (_, dim, name) in self.options.varying.iter().filter(|(own, ..)| own == input) {
                shape[*dim] = sizes[self.names.iter().position(|own| own == name).expect("each name was noted")];
            }
            shape
        };
        self.inputs.iter().map(shape).collect()
    }

    /// The example, cut or repeated to these sizes.
    pub fn inputs(&self, sizes: &[usize]) -> StateDict {
        let resized = |((name, x), shape): ((&String, &Tensor), Vec<usize>)| {
            let times: Vec<usize> = shape.iter().zip(x.shape()).map(|(new, old)| new.div_ceil(*old.max(&1))).collect();
            (name.clone(), shape.iter().enumerate().fold(x.repeat(times), |x, (dim, &size)| x.narrow(dim, 0, size)))
        };
        self.inputs.iter().zip(self.shapes(sizes)).map(resized).collect()
    }

    fn describe(&self, sizes: &[usize]) -> String {
        Vec::from_iter(self.names.iter().zip(sizes).map(|(name, size)| format!("{name} = {size}"))).join(", ")
    }

    /// The sizes that the file must hold for, as far as they are tried.
    fn range(&self, axis: usize) -> RangeInclusive<usize> {
        let [least, most] = [&self.options.least, &self.options.most].map(|all| all.get(self.names[axis]).copied());
        least.unwrap_or(1).max(1)..=most.unwrap_or(FAR)
    }

    fn reason(&self, (sizes, draft): &(Sizes, Draft), (usual_sizes, usual): &(Sizes, Draft)) -> Option<String> {
        let [here, there] = [sizes, usual_sizes].map(|sizes| self.describe(sizes));
        let at = draft.origin(draft.difference(usual)?);
        Some(format!("with {here} it records other ops or constants than with {there}, from {at} on"))
    }

    /// A size at which the closure panics is one that the model does not take, such as a length past its positions.
    pub fn probe(&self, subject: &Subject) -> Result<Probes, String> {
        let trace = |sizes: Sizes| subject.trace(&self.shapes(&sizes)).map(|draft| (sizes, draft));
        let with = |sizes: &Sizes, axis: usize, size| crate::layout::resized(sizes, axis, size).to_vec();
        let mut all = vec![trace(self.example.clone())?];
        // Away from the example, which may be one or the greatest that the model takes.
        let mut base = self.example.clone();
        for (axis, &size) in self.example.iter().enumerate() {
            let near =
                [size - 1, size + 1, size + 2].into_iter().filter(|own| *own > 2 && self.range(axis).contains(own));
            base = near.map(|own| with(&base, axis, own)).find(|sizes| trace(sizes.clone()).is_ok()).unwrap_or(base);
        }
        let mut failures = vec![None; base.len()];
        for (axis, &n) in base.iter().enumerate() {
            let sizes = [n, n + 2, n + 3, n - 1, n.saturating_sub(3), n / 2, n / 2 + 1, 2 * n, 2 * n + 5, 3 * n, 4 * n];
            for size in sizes.into_iter().filter(|size| *size > 1 && self.range(axis).contains(size)) {
                let sizes = with(&base, axis, size);
                if all.iter().all(|(own, _)| *own != sizes) {
                    let blame = |cause| format!("with {} it fails: {cause}", self.describe(&sizes));
                    all.extend(trace(sizes.clone()).map_err(|cause| failures[axis].get_or_insert(blame(cause))).ok());
                }
            }
        }

        // One is the commonest batch, and where `squeeze` and broadcasting change their meaning. And a formula that fits
        // each dimension alone may not fit two.
        let least = (0..base.len()).map(|axis| with(&base, axis, *self.range(axis).start()));
        let all_changed = base.iter().enumerate().map(|(axis, n)| (n + 2).min(*self.range(axis).end())).collect();
        for sizes in least.chain([all_changed]) {
            if all.iter().all(|(own, _)| *own != sizes) {
                all.extend(trace(sizes).ok());
            }
        }

        let likes = |own: &Draft| all.iter().filter(|(_, other)| own.difference(other).is_none()).count();
        let usual = (0..all.len()).find(|&at| 2 * likes(&all[at].1) > all.len()).unwrap_or(0);
        let mut probes = Probes { alike: vec![all.remove(usual)], odd: Vec::new() };
        for probe in all {
            match self.reason(&probe, &probes.alike[0]) {
                Some(reason) => probes.odd.push((probe.0, reason)),
                None => probes.alike.push(probe),
            }
        }
        for (axis, (name, failure)) in self.names.iter().zip(failures).enumerate() {
            let sizes: BTreeSet<usize> = probes.alike.iter().map(|(sizes, _)| sizes[axis]).collect();
            if sizes.len() < FEWEST {
                let reason = probes.odd.pop().map(|(_, reason)| reason).or(failure);
                return Err(format!(
                    "{name} cannot vary: {}",
                    reason.unwrap_or("its bounds leave too few sizes".into())
                ));
            }
            let Ok(far) = trace(with(&base, axis, *self.range(axis).end())) else { continue };
            match self.reason(&far, &probes.alike[0]) {
                None => probes.alike.push(far),
                Some(reason) if self.options.most.contains_key(*name) => probes.odd.push((far.0, reason)),
                Some(reason) => return Err(format!("{name} cannot vary without `at_most`: {reason}")),
            }
        }
        Ok(probes)
    }
}
