//! Lends the memory of outputs, until they are first written, to the temporaries that are alive at a plan's peak.
//!
//! A training step has all its activations alive before it writes any gradient.

use super::{Site, tasks::Storage};
use crate::memory::ALIGNMENT;
use std::cmp::Reverse;

/// An output's first writer waits for its lodgers' last users. With these steps between them, that holds nothing up.
const MARGIN: usize = 2;
const SEARCHED_OUTPUTS: usize = 1024;

/// Gives some temporaries a site, and by storage, the temporaries that were there before it.
///
/// `lives` has each storage's first and last step, or `None` if it uses another's memory.
pub(super) fn lodge(sites: &mut [Option<Site>], storages: &[Storage], lives: &[Option<[usize; 2]>]) -> Vec<Vec<usize>> {
    let mut lodgers = vec![Vec::new(); storages.len()];
    let lived = || lives.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?)));
    let mut temporaries: Vec<(usize, [usize; 2])> = lived().filter(|(id, _)| sites[*id].is_none()).collect();
    let Some(peak) = peak_step(&temporaries, storages) else { return lodgers };
    temporaries.retain(|(_, [first, last])| (*first..=*last).contains(&peak));
    temporaries.sort_by_key(|(id, _)| Reverse(storages[*id].bytes));

    // Each is its first step, its storage, its output and the bytes that are lent. The soonest written are tried first.
    let host = |(id, [first, _]): (usize, [usize; 2])| match sites[id] {
        Some(Site::Output(output)) if first > peak => Some((first, id, output, 0)),
        _ => None,
    };
    let mut hosts: Vec<(usize, usize, usize, usize)> = lived().filter_map(host).collect();
    hosts.sort_by_key(|host| Reverse(storages[host.1].bytes));
    hosts.truncate(SEARCHED_OUTPUTS);
    hosts.sort_unstable();
    for (id, [_, last]) in temporaries {
        let bytes = storages[id].bytes;
        let fits = |host: &&mut (usize, usize, usize, usize)| {
            host.0 > last + MARGIN && host.3 + bytes <= storages[host.1].bytes
        };
        if let Some((_, host, output, lent)) = hosts.iter_mut().find(fits) {
            sites[id] = Some(Site::Lodged { output: *output, offset: *lent });
            *lent += bytes.next_multiple_of(ALIGNMENT);
            lodgers[*host].push(id);
        }
    }
    lodgers
}

/// The step during which the temporaries take the most bytes.
fn peak_step(temporaries: &[(usize, [usize; 2])], storages: &[Storage]) -> Option<usize> {
    let mut changes = vec![0isize; temporaries.iter().map(|(_, [_, last])| last + 2).max()?];
    for &(id, [first, last]) in temporaries {
        changes[first] += storages[id].bytes as isize;
        changes[last + 1] -= storages[id].bytes as isize;
    }
    let alive = changes.iter().scan(0, |bytes, change| {
        *bytes += change;
        Some(*bytes)
    });
    alive.enumerate().max_by_key(|(_, bytes)| *bytes).map(|(step, _)| step)
}
