//! Attention as the crate's own kernels take it: a tile of scores at a time, with any mask and any change to the scores.

/// A call's settings. Its [operands](Operands) follow from them.
///
/// Its region has a row for each batch, head and query, and a column for each key. It is given the product of the two in
/// `f32`, and gives each [`Term`] up to the last that the call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Flash {
    pub is_gradient: bool,
    pub has_dropout: bool,
    /// Which weights are kept is read from [`Routine::KeptBits`](super::op::Routine::KeptBits), in the place of the key.
    pub reads_dropout: bool,
    /// Above one, `q`, `k`, `v` and the output's gradient are each the sum of so many `bf16`, which tensor cores multiply
    /// exactly. Three hold all of an `f32`. A row has all its features of one term, and then those of the next.
    pub terms: u8,
    /// How many workgroups share the keys of a tile of queries. Only the output is ever split.
    pub splits: u16,
    /// Where a workgroup keeps queries and walks the keys.
    pub by_queries: Tile,
    /// Where it keeps keys and walks the queries, as their gradient and the values' do.
    pub by_keys: Tile,
    pub has_maps: bool,
}

/// The scores that a workgroup has at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tile {
    pub kept: u16,
    pub walked: u16,
}

/// The region's results, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Term {
    /// What goes into the softmax, in `f32`. A hidden one is minus infinity.
    Score,
    /// The same in a [plain](Mark::Plain) tile, for less work.
    PlainScore,
    /// The score's derivative by the product, unless it is hidden.
    Slope,
    PlainSlope,
}

/// What a tile map says of a tile. Scores past the last query or key do not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// All are hidden.
    Hidden = 0,
    /// Nothing is known.
    Mixed = 1,
    /// Each score is its [`Term::PlainScore`].
    Plain = 2,
}

/// A row of a tile map starts with the first walked tile that is not hidden, and the one after the last. If all are, the
/// second is not the greater. A [`Mark`] for each walked tile follows.
pub(crate) const MAP_HEADER: usize = 2;

/// A call's inputs, in this order. Those of `[batch, heads, time, features]` have a multiple of eight features, which lie
/// side by side; all their other strides are multiples of eight, and they start at a multiple of 16 bytes. So do the outputs.
///
/// | Call | Outputs |
/// |---|---|
/// | Whole | The output, and the stats |
/// | Split | Row-major in `f32`: `[splits, batch, heads, queries, features]`, not yet divided by the sum; and `[splits, batch, heads, queries, 2]`, a shift near the greatest score and the sum. A split that sees nothing gives zeros, minus infinity and zero |
/// | Gradient | Those of `q`, `k` and `v` |
pub(crate) struct Operands<T> {
    pub q: T,
    /// Each of its heads serves a run of `q`'s; likewise `v`.
    pub k: T,
    pub v: T,
    pub gradient: Option<Gradient<T>>,
    /// Scalar arguments: Philox's key, the `u32` below which a weight is dropped, and the `f32` that scales the others.
    /// A weight's bits are those of its row-major position among all the scores.
    pub dropout: Option<[T; 3]>,
    /// `i32[batch, heads, kept tiles, 2 + walked tiles]` by queries and, for the gradient, by keys. A stride may be zero.
    /// Without maps every tile is plain, if the two scores are one value, and otherwise mixed.
    pub maps: Vec<T>,
}

pub(crate) struct Gradient<T> {
    /// Row-major `f32[batch, heads, queries, 2]`: a shift, and the log of the sum of `exp(score - shift)`. They stay
    /// apart because their sum loses the second under large scores. A query that sees no key has zeros.
    pub stats: T,
    /// Row-major `f32[batch, heads, queries, 1]`: the sum along each row of the output times its gradient.
    pub means: T,
    /// The output's gradient.
    pub incoming: T,
}

impl Flash {
    /// Gives the inputs their names.
    pub fn name<T>(self, inputs: impl IntoIterator<Item = T>) -> Operands<T> {
        let mut inputs = inputs.into_iter();
        let mut next = || inputs.next().expect("the settings say how many inputs there are");
        let (q, k, v) = (next(), next(), next());
        let gradient = self.is_gradient.then(|| Gradient { stats: next(), means: next(), incoming: next() });
        let dropout = self.has_dropout.then(|| [next(), next(), next()]);
        let maps = (0..usize::from(self.has_maps) << usize::from(self.is_gradient)).map(|_| next()).collect();
        Operands { q, k, v, gradient, dropout, maps }
    }
}
