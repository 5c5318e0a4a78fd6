//! Attention over keys and values that lie in pages. Where they lie is data on the device, so one plan serves any placement.

use crate::{origin::require, prelude::*};

/// The tokens in a page.
pub(crate) const PAGE: usize = 16;
/// Padding writes here, and no token attends to it.
pub(crate) const SPARE_PAGE: u32 = 0;

/// What is kept of each token. All are `[pages · PAGE, features]`, with the heads side by side.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pools {
    /// Each layer's keys and values.
    layers: Vec<[Tensor; 2]>,
    /// One for each call of `with_previous` in a step.
    histories: Vec<Tensor>,
}

impl Pools {
    pub fn iter(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flatten().chain(&self.histories)
    }
}

/// Where the tokens of a step are. All are `i32`.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// `[sequences, time]`: each token's place in its sequence, or -1 for padding. The last is the greatest.
    pub positions: Tensor,
    /// `[sequences · time]`: each token's row in the pools.
    pub slots: Tensor,
    /// `[sequences, width]`: each sequence's pages in order.
    pub table: Tensor,
}

/// The cache during one step.
///
/// The model may be given the tokens as `[sequences · time, 1]`. Each then passes for a sequence's last, and gets logits.
#[derive(Clone, Debug)]
pub(crate) struct Paged {
    pub pools: Pools,
    pages: usize,
    placement: Placement,
    pub(super) longest: usize,
    /// The model may say that its sequences can share a step only up to this length.
    pub limit: Option<usize>,
    pub is_causal: bool,
    pub is_recurrent: bool,
}

impl Paged {
    /// A layer that has no pools yet gets them, with so many pages.
    pub fn new(pools: Pools, pages: usize, placement: Placement, longest: usize) -> Paged {
        Paged { pools, pages, placement, longest, limit: None, is_causal: true, is_recurrent: false }
    }

    #[track_caller]
    pub(super) fn advance(&mut self, shape: &[usize], causal: bool) -> Tensor {
        self.is_causal = causal;
        self.placement.positions.clamp_min(0).to_dtype(DType::I64).reshape(shape)
    }

    #[track_caller]
    pub(super) fn attend(
        &mut self,
        layer: usize,
        [q, k, v]: [&Tensor; 3],
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        let Placement { positions, slots, table } = &self.placement;
        let (sequences, time, keys) = (positions.size(0), positions.size(1), table.size(1) * PAGE);
        for x in [q, k, v] {
            assert!(
                x.ndim() == 4 && x.size(0) * x.size(2) == sequences * time,
                "KvCache::attend: {:?} is not [batch, heads, time, features], for the tokens given to `advance`",
                x.shape()
            );
        }
        if layer == self.pools.layers.len() {
            let empty = |x: &Tensor| Tensor::zeros([self.pages * PAGE, x.size(1) * x.size(3)]).to_dtype(x.dtype());
            self.pools.layers.push([k, v].map(|x| empty(x).to(x.device())));
        }
        let Some(pools) = self.pools.layers.get_mut(layer) else {
            panic!("KvCache::attend: layer {layer} is unknown. The first tokens must pass each, in order from zero")
        };
        let [k, v] = [(0, k), (1, v)].map(|(at, new)| {
            let rows = new.transpose(1, 2).reshape((sequences * time, -1));
            pools[at] = pools[at].scatter(0, &slots.unsqueeze(1).expand(rows.shape()), &rows);
            let pages = pools[at].reshape((self.pages, -1)).index_select(0, &table.reshape(-1));
            pages.reshape([sequences, keys, new.size(1), new.size(3)])
        });

        let key = Tensor::positions(keys, q.device()).to_dtype(DType::I32);
        let query = positions.reshape([sequences, 1, time, 1]);
        let mut visible = key.le(&query);
        if let Some(size) = window.filter(|&size| size < keys) {
            visible = visible.logical_and(key.gt(&query - size));
        }
        // What an earlier sequence left in a page may be NaN, which a weight of zero would not hide.
        let v = key.reshape([keys, 1, 1]).le(query.narrow(2, time - 1, 1)).if_else(v, 0.0);
        let queries = q.transpose(1, 2).reshape([sequences, time, q.size(1), q.size(3)]);
        let [queries, k, v] = [queries, k, v].map(|x| x.transpose(1, 2));
        let mixed = scaled_dot_product_attention(&queries, &k, &v, options.enable_gqa(true).and_mask(&visible));
        mixed.transpose(1, 2).reshape([q.size(0), q.size(2), q.size(1), v.size(3)]).transpose(1, 2)
    }

    /// A row's padding gets the tokens that really came before, so that no gap lies between them and the new ones.
    #[track_caller]
    pub(super) fn with_previous(&mut self, call: usize, x: &Tensor, count: usize) -> Tensor {
        let Placement { positions, slots, table } = &self.placement;
        require!(
            x.ndim() == 3 && x.size(0) * x.size(1) == positions.numel(),
            "{:?} is not [batch, time, features], for the tokens given to `advance`",
            x.shape()
        );
        let (rows, span, features) = (x.size(0), count + x.size(1), x.size(2));
        if call == self.pools.histories.len() {
            self.pools.histories.push(Tensor::zeros([self.pages * PAGE, features]).to_dtype(x.dtype()).to(x.device()));
        }
        let (pool, new) = (&mut self.pools.histories[call], x.flatten(0, 1));
        *pool = pool.scatter(0, &slots.unsqueeze(1).expand(new.shape()), &new);

        let last = positions.reshape((rows, -1)).narrow(1, x.size(1) - 1, 1).to_dtype(DType::I64);
        let wanted = (last + Tensor::positions(span, x.device()) - (span - 1)).reshape((table.size(0), -1));
        let (is_token, wanted) = (wanted.ge(0).reshape((-1, 1)), wanted.clamp_min(0));
        let slots = table.gather(1, &wanted.div_floor(PAGE)).to_dtype(DType::I64) * PAGE + wanted.remainder(PAGE);
        pool.index_select(0, &slots.reshape(-1)).only_where(&is_token).reshape([rows, span, features])
    }
}
