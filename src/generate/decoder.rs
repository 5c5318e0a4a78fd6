//! What sampling and beam search share: a batch of sequences that a model scores, token by token.

use crate::{prelude::*, runtime};

pub(super) struct Decoder<'a> {
    model: &'a dyn LanguageModel,
    cache: KvCache,
    penalty: f64,
    /// `[batch, vocab]`, with a one for each token in the sequence. Kept only under a penalty.
    seen: Option<Tensor>,
    pub device: Device,
    /// How many tokens may be added.
    pub limit: usize,
}

impl<'a> Decoder<'a> {
    /// The decoder, and the prompts as one `[batch, time]` tensor, padded on the left.
    #[track_caller]
    pub fn new(model: &'a dyn LanguageModel, prompts: &[&[u32]], options: &GenerateOptions) -> (Decoder<'a>, Tensor) {
        if let Some(empty) = prompts.iter().position(|prompt| prompt.is_empty()) {
            panic!("generate: prompt {empty} is empty. Give it the model's start token");
        }
        let (longest, context) = (prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0), model.context());
        assert!(longest < context, "generate: a prompt of {longest} tokens leaves no room in a context of {context}");
        let device = model.parameters().first().map_or(Device::Cpu, |parameter| parameter.tensor().device());

        // Padding repeats a token of the prompt, so the penalty sees nothing new in it.
        let padded = |prompt: &&[u32]| [&vec![prompt[0]; longest - prompt.len()], *prompt].concat();
        let ids = prompts.iter().flat_map(padded).map(i64::from).collect();
        let ids = Tensor::from_data(ids, [prompts.len(), longest]).to(device);
        let padding: Vec<i64> = prompts.iter().map(|prompt| (longest - prompt.len()) as i64).collect();
        let cache = match padding.iter().any(|&slots| slots > 0) {
            true => KvCache::padded(Tensor::from_data(padding, [prompts.len(), 1]).to(device)),
            false => KvCache::new(),
        };
        let limit = options.max_new_tokens.min(context - longest);
        (Decoder { model, cache, penalty: options.repetition_penalty, seen: None, device, limit }, ids)
    }

    /// Adds `ids` to the sequences, and scores each token that may follow: `from_logits`, then the penalty.
    pub fn scores(&mut self, ids: &Tensor, from_logits: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        let scores = from_logits(no_grad(|| self.model.next_logits(ids, &mut self.cache)).to_dtype(DType::F32));
        if self.penalty == 1.0 {
            return scores;
        }
        let seen = self.seen.take().unwrap_or_else(|| Tensor::zeros_like(&scores)).scatter(1, ids, 1.0);
        let penalized = scores.lt(0.0).if_else(&scores * self.penalty, &scores / self.penalty);
        self.seen.insert(seen).gt(0.0).if_else(penalized, scores)
    }

    /// Goes on with these sequences, which may repeat.
    pub fn select(&mut self, rows: Vec<i64>) {
        let count = rows.len();
        let rows = Tensor::from_data(rows, [count]).to(self.device);
        self.cache.select(&rows);
        self.seen = self.seen.take().map(|seen| seen.index_select(0, &rows));
    }
}

/// [`realize`], with a lack of memory as an error.
pub(super) fn start(tensors: &[&Tensor]) -> Result<()> {
    runtime::start(&tensors.iter().map(|tensor| tensor.value.clone()).collect::<Vec<_>>(), 0)
}
