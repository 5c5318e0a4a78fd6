//! The schedule of a flat kernel: one vector to a thread.

use super::{
    arithmetic::{equal, less},
    body::{Body, Span},
    code::{Scheduled, Writer},
    lanes::Lanes,
    launch::{Entry, Task},
    tile::{self, THREADS},
};
use crate::ir::{
    gpu::{Gpu, Vectors},
    loops::{Expr, Unroll},
};

pub(super) fn schedule(task: &Task<'_>, gpu: &Gpu) -> Vec<Scheduled> {
    let lanes = tile::lanes(task, gpu);
    let has_tail = task.extents.iter().any(|extent| extent % lanes != 0);
    match gpu.vectors {
        // Whether a dynamic kernel's extent is whole vectors must not change its text.
        Vectors::Bytes16 => vec![vectors(task, gpu, lanes, lanes > 1 && (has_tail || task.kernel.is_dynamic()))],
        Vectors::Four => {
            let whole = (task.extents[0] >= lanes).then(|| vectors(task, gpu, lanes, false));
            whole.into_iter().chain(has_tail.then(|| tail(task, gpu, lanes))).collect()
        }
    }
}

/// With `has_tail`, the thread after the last whole vector takes the elements that are left.
fn vectors(task: &Task<'_>, gpu: &Gpu, count: usize, has_tail: bool) -> Scheduled {
    let (mut body, lanes) = (Body::new(task, gpu, THREADS), Lanes::along_rows(task.kernel, count));
    let (Entry { workgroup, extent }, workgroups) =
        task.enter(&mut body, task.locality.reversed, |extent| extent.div_ceil(count * THREADS));
    body.begin(&lanes);
    let (vector, whole) = (body.name(workgroup * THREADS + Expr::Thread), body.name(&extent / count));
    let tail = |body: &mut Body<'_>| {
        let one = Lanes::along_rows(task.kernel, 1);
        let left = [&whole * count, extent, Expr::Int(1)];
        body.repeat(left, Unroll::By(1), |body, column| compute(body, &one, &column));
    };
    body.either(
        less(&vector, &whole),
        |body| compute(body, &lanes, &vector),
        |body| {
            if has_tail {
                body.when(equal(&vector, &whole), tail);
            }
        },
    );
    body.finish(workgroups)
}

/// The elements after the last whole vector, in a launch of their own.
fn tail(task: &Task<'_>, gpu: &Gpu, count: usize) -> Scheduled {
    let (mut body, lanes) = (Body::new(task, gpu, count), Lanes::along_rows(task.kernel, 1));
    let (Entry { extent, .. }, workgroups) = task.enter(&mut body, false, |_| 1);
    body.begin(&lanes);
    let column = body.name(&extent / count * count + Expr::Thread);
    body.when(less(&column, extent), |body| compute(body, &lanes, &column));
    body.finish(workgroups)
}

pub(super) fn compute(body: &mut Body<'_>, lanes: &Lanes, vector: &Expr) {
    let span = Span { lanes, count: 1, vector: &|_| vector.clone(), limit: None };
    body.sweep(&body.kernel.phases(true)[0], &span, Body::store_elements);
}
