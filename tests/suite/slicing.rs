//! NumPy's indexing.

use crate::support::*;
use oxyfuse::prelude::*;

/// The shapes and the positions are NumPy's.
#[test]
#[expect(clippy::reversed_empty_ranges, reason = "a negative step goes down")]
fn a_slice_reads_writes_and_adds_at_the_positions_that_numpy_takes() {
    let x = Tensor::arange(0.0, 24.0, 1.0).reshape([2, 3, 4]).to(Device::best()).with_grad();
    let (i, j) = (vector(&[1i64, 0, -1]), vector(&[2i64, -3]).unsqueeze(1));
    let (mask, last) = (vector(&[1, 0, 1, 0, 0, 1]).reshape([2, 3]).gt(0), vector(&[1, 0, 0, 1]).gt(0));
    macro_rules! check {
        ($ranges:expr, $shape:expr, $places:expr) => {
            let (part, places, name): (_, &[usize], _) = (x.slice($ranges), &$places, stringify!($ranges));
            assert_eq!(part.shape(), $shape, "{name}");
            assert_eq!(part.to_vec(), Vec::from_iter(places.iter().map(|&at| at as f32)), "{name}");
            let counts = Vec::from_iter((0..24).map(|at| places.iter().filter(|&&place| place == at).count() as f32));
            assert_eq!(grad(&part.sum(), &[&x])[0].to_vec(), counts, "{name}");
            assert_eq!((x.slice_add($ranges, 1) - &x).to_vec(), counts, "{name}");
            let negated = Vec::from_iter((0..24).map(|at| if places.contains(&at) { -(at as f32) } else { at as f32 }));
            assert_eq!(x.slice_assign($ranges, -part).to_vec(), negated, "{name}");
        };
    }
    check!((.., .., (..).by(-3)), [2, 3, 2], [3, 0, 7, 4, 11, 8, 15, 12, 19, 16, 23, 20]);
    check!((-1, (0..9).by(2), (3..0).by(-2)), [2, 2], [15, 13, 23, 21]);
    check!((NewAxis, Ellipsis, 1, NewAxis), [1, 2, 3, 1], [1, 5, 9, 13, 17, 21]);
    check!((.., (1..1).by(2)), [2, 0, 4], []);
    check!((&i, .., &i), [3, 3], [13, 17, 21, 0, 4, 8, 15, 19, 23]);
    check!((.., &j, &i), [2, 2, 3], [9, 8, 11, 1, 0, 3, 21, 20, 23, 13, 12, 15]);
    check!((1, 1.., &i), [3, 2], [17, 21, 16, 20, 19, 23]);
    check!((&i, NewAxis, &j, 0), [2, 3, 1], [20, 8, 20, 12, 0, 12]);
    check!((&mask, (1..).by(2)), [3, 2], [1, 3, 9, 11, 21, 23]);
    check!((&mask, &i), [3], [1, 8, 23]);
    check!((Ellipsis, &last), [2, 3, 2], [0, 3, 4, 7, 8, 11, 12, 15, 16, 19, 20, 23]);
}

#[test]
fn an_index_does_not_pass_into_the_next_dimension() {
    let x = tensor(&[0.0; 12], [3, 4]);
    // Computed, so that its range is not known when it is recorded.
    let columns = (tensor(&[2.0], [1]) * 2).to_dtype(DType::I64);
    let message = panic_of(|| x.slice((&vector(&[0i64]), &columns)).to_vec());
    assert!(message.contains("index") && message.contains('4'), "{message}");
}

#[test]
fn a_bad_slice_names_its_fault() {
    let x = tensor(&[0.0; 12], [3, 4]);
    assert!(panic_of(|| x.slice((..).by(0))).contains("a step must not be zero"));
    assert!(panic_of(|| x.slice((Ellipsis, 0, Ellipsis))).contains("only one"));
    assert!(panic_of(|| x.slice(vector(&[true, false]))).contains("the mask [2] does not have the sizes of [3, 4]"));
    assert!(panic_of(|| x.slice(vector(&[0.0f32]))).contains("must be an integer tensor"));
    assert!(panic_of(|| x.slice_assign((..).by(2), &x)).contains("does not broadcast to the slice's [2, 4]"));
}
