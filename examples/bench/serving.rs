//! Many requests at once in an engine, on the Llama of `prompts`. `scripts/torch_serve.py` makes the same requests.

use crate::prompts::Served;
use anyhow::Result;
use oxyfuse::{
    prelude::*,
    serve::{Engine, EngineOptions},
};
use serde_json::{Value, json};
use std::{thread, time::Instant};

const REQUESTS: usize = 256;

/// A prompt and the length of its answer, each of 100 to 1,000 tokens, or a tenth of that. No two of any pass have a
/// prefix in common.
fn request(index: usize, pass: usize, vocab: usize, is_small: bool) -> (Vec<u32>, usize) {
    let length = |stride: usize| (100 + index * stride % 901) / if is_small { 10 } else { 1 };
    let token = |at: usize| ((pass * REQUESTS + index + at * at * 31) % vocab) as u32;
    ((0..length(557)).map(token).collect(), length(383))
}

/// The first pass builds the plans, and the second is reported.
pub fn measure(served: &Served, device: Device, dtype: DType, is_small: bool) -> Result<Value> {
    let (model, vocab) = served.model(device, dtype, 2048);
    let tokens =
        (0..REQUESTS).map(|index| request(index, 0, vocab, is_small)).map(|(prompt, new)| prompt.len() + new + 16);
    let options = EngineOptions::new().batch(REQUESTS).cache_tokens(tokens.sum());
    let engine = Engine::new(model.into(), options)?;
    let (warmup, ..) = pass(&engine, 0, is_small)?;
    let before = device.stats();
    let (seconds, tokens, waits) = pass(&engine, 1, is_small)?;
    let after = device.stats();
    eprintln!(
        "{} graph replays, {} plans built, {} kernels compiled",
        after.graph_replays - before.graph_replays,
        after.plans_built - before.plans_built,
        after.kernels_compiled - before.kernels_compiled
    );
    let milliseconds = |seconds: f64| (1e3 * seconds).round();
    Ok(json!({
        "workload": "serve",
        "mode": "oxyfuse",
        "device": if device == Device::Cpu { "cpu".to_owned() } else { device.name()? },
        "tokens": tokens,
        "tokens_per_s": (tokens as f64 / seconds).round(),
        "first_token_ms": { "least": milliseconds(waits[0]), "median": milliseconds(waits[REQUESTS / 2]), "most": milliseconds(waits[REQUESTS - 1]) },
        "warmup_s": milliseconds(warmup) / 1e3,
        "peak_mib": after.peak_bytes.div_ceil(1 << 20),
    }))
}

/// The seconds for all the requests, their new tokens, and the seconds until each one's first, in order.
fn pass(engine: &Engine, pass: usize, is_small: bool) -> Result<(f64, usize, Vec<f64>)> {
    let requests: Vec<_> = (0..REQUESTS).map(|index| request(index, pass, engine.vocab(), is_small)).collect();
    let start = Instant::now();
    let answers = thread::scope(|scope| {
        let mut clients = Vec::new();
        for (prompt, tokens) in &requests {
            let mut completion = engine.submit(prompt, GenerateOptions::new(*tokens).stop_tokens(&[]))?;
            clients.push(scope.spawn(move || {
                let first = completion.next().transpose()?;
                Ok((start.elapsed().as_secs_f64(), first.iter().count() + completion.ids()?.len()))
            }));
        }
        clients.into_iter().map(|client| client.join().expect("it does not panic")).collect::<Result<Vec<_>>>()
    })?;
    let (seconds, (mut waits, counts)): (_, (Vec<f64>, Vec<usize>)) = (start.elapsed(), answers.into_iter().unzip());
    waits.sort_by(f64::total_cmp);
    Ok((seconds.as_secs_f64(), counts.iter().sum(), waits))
}
