//! T5's relative positions: a learnt bias on each score, by the bucket of the distance between its tokens.

use crate::{
    io::Config,
    models::parts::{Init, Named, module_of, named},
    prelude::*,
};
use parking_lot::Mutex;

#[derive(Debug)]
pub(super) struct RelativeBias {
    biases: Named<Embedding>,
    /// The bucket of each distance from minus the reach to the reach, on the device of its last use.
    buckets: Mutex<Tensor>,
    reach: i64,
}

module_of!(RelativeBias: biases);

impl RelativeBias {
    pub fn new(file: &Config, heads: usize, is_causal: bool, init: Init) -> Result<RelativeBias> {
        let (count, reach) =
            (file.count(&["relative_attention_num_buckets"])?, file.count(&["relative_attention_max_distance"])?);
        let each_way = if is_causal { count } else { count / 2 };
        let exact = each_way / 2;
        if exact == 0 || reach <= exact {
            return Err(file.error(format_args!(
                "relative_attention_num_buckets is {count}, which does not suit a distance of {reach}"
            )));
        }
        // In the steps and the precision of `transformers`, as some distances lie just on the edge of a bucket.
        let span = (reach as f64 / exact as f64).ln() as f32;
        let far = |distance: usize| {
            exact + ((distance as f32 / exact as f32).ln() / span * (each_way - exact) as f32) as usize
        };
        let bucket = |ahead: i64| {
            let distance = if is_causal { ahead.min(0) } else { ahead }.unsigned_abs() as usize;
            let own = if distance < exact { distance } else { far(distance).min(each_way - 1) };
            (own + if !is_causal && ahead > 0 { each_way } else { 0 }) as i64
        };
        let buckets = Tensor::from_data((-(reach as i64)..=reach as i64).map(bucket).collect(), [2 * reach + 1]);
        let biases = named("block.0.layer.0.SelfAttention.relative_attention_bias", init.embedding(count, heads, None));
        Ok(RelativeBias { biases, buckets: Mutex::new(buckets), reach: reach as i64 })
    }

    /// `[heads, queries, keys]`, from how far each key lies after each query.
    pub fn at(&self, distances: &Tensor) -> Tensor {
        let buckets = {
            let mut known = self.buckets.lock();
            *known = known.to(distances.device());
            known.clone()
        };
        let places = distances.clamp(-self.reach, self.reach) + self.reach;
        let biases = self.biases.forward(&buckets).t().index_select(1, &places.flatten(0, -1));
        biases.reshape((biases.size(0), distances.size(-2), distances.size(-1)))
    }
}
