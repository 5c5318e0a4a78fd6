//! A user's language model, with each kind of layer that the cache serves, against its plain forward pass.

use super::{serving::tokens, *};
use crate::support::*;
use oxyfuse::serve::{Engine, EngineOptions};
use std::sync::Arc;

const TAPS: usize = 4;

#[derive(Module)]
struct Hybrid {
    tokens: Param,
    filters: Param,
    project: Param,
    head: Param,
    waves: SinusoidalPositions,
    rotary: RotaryPositions,
    is_recurrent: bool,
}

fn attention() -> AttentionOptions {
    AttentionOptions::new().sliding_window(5).scale(0.7).soft_cap(3.0)
}

fn decay([state]: [Tensor; 1], [x]: [Tensor; 1]) -> ([Tensor; 1], [Tensor; 1]) {
    let state = (state * 0.9 + x + 0.3).sin();
    ([state.clone()], [state])
}

impl Hybrid {
    fn new(is_recurrent: bool) -> Arc<Hybrid> {
        let shapes: [&[usize]; 4] = [&[29, 8], &[8, 1, TAPS], &[8, 24], &[8, 29]];
        let [tokens, filters, project, head] = std::array::from_fn(|at| Param::new(wave(shapes[at], at as u64 + 1)));
        let (waves, rotary) = (SinusoidalPositions::new(8), RotaryPositions::new(4));
        Arc::new(Hybrid { tokens, filters, project, head, waves, rotary, is_recurrent }.to(Device::best()))
    }

    fn convolve(&self, padded: &Tensor) -> Tensor {
        conv1d(&padded.t(), &self.filters.tensor(), None, ConvOptions::new().groups(8)).t()
    }

    fn heads(&self, x: &Tensor) -> Vec<Tensor> {
        x.matmul(&self.project.tensor()).unflatten(2, (6, 4)).transpose(1, 2).chunk(3, 1)
    }

    /// The logits after all of a text, with no cache.
    fn plain(&self, text: &[u32]) -> Tensor {
        let x = self.waves.forward(&embedding(&ids(text), &self.tokens.tensor()));
        let before = |x: &Tensor, count| pad(x, [0, 0, count, 0], PadMode::Constant(0.0));
        let mut x = &x + self.convolve(&before(&x, TAPS - 1));
        let qkv = self.heads(&x);
        let [q, k] = [0, 1].map(|at| self.rotary.forward(&qkv[at]));
        x += scaled_dot_product_attention(&q, &k, &qkv[2], attention().causal(true)).transpose(1, 2).flatten(2, 3);
        x = &x - before(&x, 1).narrow(1, 0, text.len()) * 0.5;
        if self.is_recurrent {
            let (_, [y]) = scan([Tensor::ones_like(&x.select(1, 0))], [&x.transpose(0, 1)], ScanOptions::new(), decay);
            x += y.transpose(0, 1);
        }
        x.select(1, -1).sin().matmul(&self.head.tensor())
    }
}

impl LanguageModel for Hybrid {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let positions = cache.advance(ids);
        let x = self.waves.forward_with(&embedding(ids, &self.tokens.tensor()), &positions);
        let mut x = &x + self.convolve(&cache.with_previous(&x, TAPS - 1));
        let qkv = self.heads(&x);
        let [q, k] = [0, 1].map(|at| self.rotary.forward_with(&qkv[at], &positions));
        x += cache.attend_with(0, &q, &k, &qkv[2], attention()).transpose(1, 2).flatten(2, 3);
        x = &x - cache.with_previous(&x, 1).narrow(1, 0, ids.size(1)) * 0.5;
        if self.is_recurrent {
            let [y] = cache.scan([Tensor::ones_like(&x.select(1, 0))], [&x.transpose(0, 1)], decay);
            x += y.transpose(0, 1);
        }
        x.select(1, -1).sin().matmul(&self.head.tensor())
    }

    fn context(&self) -> usize {
        300
    }
}

fn ids(text: &[u32]) -> Tensor {
    Tensor::from_data(text.iter().map(|&id| i64::from(id)).collect(), [1, text.len()]).to(Device::best())
}

fn text(length: u32) -> Vec<u32> {
    (0..length).map(|at| (at * at + 3 * at + 1) % 29).collect()
}

/// Each is the start of the next, so an engine shares their pages.
fn prompts() -> [Vec<u32>; 4] {
    [1, 2, 19, 35].map(text)
}

fn greedy(model: &Hybrid, prompt: &[u32], count: usize) -> Vec<u32> {
    let mut text = prompt.to_vec();
    for _ in 0..count {
        text.push(no_grad(|| model.plain(&text)).argmax_dim(1).item() as u32);
    }
    text.split_off(prompt.len())
}

#[test]
fn a_padded_batch_and_its_beams_keep_each_sequences_state() {
    let model = Hybrid::new(true);
    let expected = prompts().map(|prompt| greedy(&model, &prompt, 6));
    assert_eq!(generate(&*model, &prompts(), tokens(6)).unwrap(), expected);

    // As many beams as tokens find the best pair.
    let prompt = text(2);
    let scores = |text: &[u32]| no_grad(|| model.plain(text)).log_softmax(1).to_vec();
    let pairs = (0..).zip(scores(&prompt)).flat_map(|(first, score)| {
        (0..).zip(scores(&[&prompt[..], &[first]].concat())).map(move |(second, next)| (score + next, [first, second]))
    });
    let best = pairs.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1;
    assert_eq!(generate(&*model, &[prompt, text(7)], tokens(2).beams(29)).unwrap()[0], best);
}

#[test]
fn a_cache_that_grows_or_is_cut_back_gives_the_plain_logits() {
    let whole = text(260);
    for (model, cut) in [(Hybrid::new(false), 100), (Hybrid::new(true), 0)] {
        let mut cache = KvCache::new();
        for (start, end) in [(0, 255), (255, 256), (256, 260), (cut, cut + 3), (cut + 3, cut + 4)] {
            cache.truncate(start);
            let logits = no_grad(|| model.next_logits(&ids(&whole[start..end]), &mut cache));
            assert_same(&logits, &model.plain(&whole[..end]), 1e-3);
        }
    }
}

#[test]
fn an_engine_serves_convolutions_in_chunks_and_with_a_draft() {
    let model = Hybrid::new(false);
    let expected = prompts().map(|prompt| greedy(&model, &prompt, 6));
    for options in [EngineOptions::new().chunk(7), EngineOptions::new().draft(model.clone(), 3)] {
        let engine = Engine::new(model.clone(), options).unwrap();
        for _ in 0..2 {
            let completions = prompts().map(|prompt| engine.submit(&prompt, tokens(6)).unwrap());
            assert_eq!(completions.map(|completion| completion.ids().unwrap()), expected);
        }
    }
}

/// Linear attention over pairs of tokens, whose state is far larger than what a token adds to it.
#[derive(Module)]
struct Retention(Param);

impl LanguageModel for Retention {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let (_, table) = (cache.advance(ids), self.0.tensor());
        let before = cache.with_previous(&ids.unsqueeze(2), 1).squeeze(2).narrow(1, 0, ids.size(1));
        let [keys, values] = [&before, ids].map(|ids| embedding(&ids.t(), &table));
        let initial = Tensor::zeros([ids.size(0), 64, 64]).to(ids.device());
        let [y] = cache.scan([initial], [&keys, &values], |[state], [key, value]| {
            let state = state * 0.9 + key.unsqueeze(2) * value.unsqueeze(1);
            ([state.clone()], [(state * value.unsqueeze(2)).sum_dim(1)])
        });
        y.select(0, -1)
    }

    fn context(&self) -> usize {
        256
    }
}

#[test]
fn one_plan_serves_every_token_of_a_recurrent_model() {
    alone(FUSED, || {
        let (device, model) = (Device::best(), Retention(Param::new(wave(&[64, 64], 1))).to(Device::best()));
        let built_for = |count: usize| {
            let before = device.stats().plans_built;
            generate(&model, &[text(3)], tokens(count)).unwrap();
            device.stats().plans_built - before
        };
        assert!(built_for(4) > 0);
        assert_eq!(built_for(100), 0);
    });
}

/// Gives these logits, whatever it is asked.
#[derive(Module)]
struct Mistaken(#[module(skip)] fn(&KvCache) -> Tensor);

impl LanguageModel for Mistaken {
    fn next_logits(&self, _: &Tensor, cache: &mut KvCache) -> Tensor {
        self.0(cache)
    }

    fn context(&self) -> usize {
        64
    }
}

#[test]
fn what_would_give_wrong_tokens_is_refused() {
    let model = Hybrid::new(true);
    let refusal = Engine::new(model.clone(), EngineOptions::new()).unwrap_err();
    assert!(refusal.to_string().contains("recurrent state"), "{refusal}");

    let (mut cache, x) = (KvCache::new(), Tensor::zeros([1, 1, 3, 4]));
    drop(model.next_logits(&ids(&text(3)), &mut cache));
    assert!(panic_of(|| KvCache::new().with_previous(&x, 1)).contains("Call `advance` first"));
    assert!(panic_of(|| cache.truncate(2)).contains("cannot be taken back"));
    assert!(panic_of(|| cache.attend_with(1, &x, &x, &x, attention().mask(&x))).contains("a mask goes by where"));
    assert!(panic_of(|| cache.with_previous(&x, 1)).contains("is not [batch, 3, features]"));
    assert!(panic_of(|| model.rotary.forward_with(&x, &x)).contains("not [batch, time] or [1, time]"));

    let message = |body: fn()| *std::panic::catch_unwind(body).unwrap_err().downcast::<String>().unwrap();
    let with_times = || drop(generate(&Mistaken(|_| Tensor::zeros([1, 1, 9])), &[[1]], tokens(2)));
    assert!(message(with_times).contains("not [batch, vocab]"));
    let counting =
        || drop(Engine::new(Arc::new(Mistaken(|cache| Tensor::zeros([1, 9]) + cache.len())), EngineOptions::new()));
    assert!(message(counting).contains("Take their positions from `advance`"));
}
