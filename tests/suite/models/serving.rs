//! The engine, against `generate` on one prompt at a time.

use super::{
    folders::{copy_of, edit},
    *,
};
use crate::support::*;
use oxyfuse::{
    models::AutoLanguageModel,
    serve::{Completion, Engine, EngineOptions, EngineStats, Finish},
};
use serde_json::{Value, json};
use std::{
    sync::{Arc, Mutex, mpsc},
    time::{Duration, Instant},
};

fn llama() -> Arc<dyn LanguageModel> {
    Arc::<dyn Network>::from(small("llama"))
}

fn prompt(length: usize, seed: usize) -> Vec<u32> {
    (0..length).map(|at| ((at * at + 7 * seed + at * seed) % 23) as u32).collect()
}

pub fn tokens(count: usize) -> GenerateOptions {
    GenerateOptions::new(count).stop_tokens(&[])
}

fn alone_in_generate(model: &dyn LanguageModel, prompt: &[u32], options: GenerateOptions) -> Vec<u32> {
    generate(model, &[prompt], options).unwrap().remove(0)
}

/// Holds the engine's thread in a hook until the sender is dropped, so that what is submitted meanwhile joins together.
fn pause(engine: &Engine) -> (mpsc::Sender<()>, Completion) {
    let ((resume, resumed), (entered, has_entered)) = (mpsc::channel(), mpsc::channel());
    let resumed = Mutex::new(resumed);
    let hook = move |_: &[u32], _: &mut [f32]| {
        entered.send(()).unwrap();
        _ = resumed.lock().unwrap().recv();
    };
    let completion = engine.submit(&[1], tokens(1).logits_hook(hook)).unwrap();
    has_entered.recv().unwrap();
    (resume, completion)
}

fn together(engine: &Engine, requests: &[(Vec<u32>, GenerateOptions)]) -> Vec<Result<Vec<u32>>> {
    let paused = pause(engine);
    let all: Vec<_> =
        requests.iter().map(|(prompt, options)| engine.submit(prompt, options.clone()).unwrap()).collect();
    drop(paused);
    all.into_iter().map(Completion::ids).collect()
}

#[track_caller]
fn check_together(engine: &Engine, model: &dyn LanguageModel, requests: &[(Vec<u32>, GenerateOptions)]) {
    for (at, (tokens, (prompt, options))) in together(engine, requests).into_iter().zip(requests).enumerate() {
        assert_eq!(tokens.unwrap(), alone_in_generate(model, prompt, options.clone()), "request {at}");
    }
}

fn once_idle(engine: &Engine) -> EngineStats {
    let start = Instant::now();
    while engine.stats().running + engine.stats().waiting > 0 {
        assert!(start.elapsed() < Duration::from_secs(60), "{:?}", engine.stats());
        std::thread::sleep(Duration::from_millis(1));
    }
    engine.stats()
}

/// A user's model. Token 27 makes its keys and values NaN, and a chunk of 24 makes it panic.
#[derive(Module)]
struct OneLayer {
    tokens: Param,
    positions: Param,
    project: Param,
}

impl OneLayer {
    fn new() -> Arc<OneLayer> {
        let tokens = wave(&[29, 8], 1).slice_assign(27, Tensor::full([8], f32::NAN));
        let [tokens, positions, project] = [tokens, wave(&[90, 8], 2), wave(&[8, 24], 3)].map(Param::new);
        Arc::new(OneLayer { tokens, positions, project }.to(Device::best()))
    }
}

impl LanguageModel for OneLayer {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        assert!(ids.size(1) != 24, "an unlucky length");
        let x = embedding(ids, &self.tokens.tensor()) + embedding(&cache.advance(ids), &self.positions.tensor());
        let qkv = x.matmul(&self.project.tensor()).unsqueeze(1).chunk(3, -1);
        let x = x + cache.attend(0, &qkv[0], &qkv[1], &qkv[2]).squeeze(1);
        let logits = x.select(1, -1).sin().matmul(&self.tokens.tensor().narrow(0, 0, 27).t());
        Tensor::cat(&[&logits, &(logits.narrow(1, 0, 2) - 100.0)], 1)
    }

    fn context(&self) -> usize {
        90
    }
}

#[test]
fn greedy_tokens_are_the_same_alone_in_a_batch_and_after_a_shared_prefix() {
    for model in [llama(), OneLayer::new()] {
        let engine = Engine::new(model.clone(), EngineOptions::new().batch(4).chunk(16)).unwrap();
        let (first, fork) = (prompt(50, 0), [prompt(35, 0), prompt(9, 1)].concat());
        let expected = alone_in_generate(&*model, &first, tokens(20));
        for cached in [0, 48] {
            let mut completion = engine.submit(&first, tokens(20)).unwrap();
            assert_eq!(completion.by_ref().map(|choice| choice.unwrap().id).collect::<Vec<_>>(), expected);
            assert_eq!((completion.cached_tokens(), completion.finish()), (cached, Some(Finish::Length)));
        }
        let requests = [
            (fork, tokens(12)),
            (prompt(1, 2), tokens(40).repetition_penalty(1.5)),
            ([&first[..], &expected[..16]].concat(), tokens(9)),
            (prompt(32, 0), tokens(30).stop_tokens(&expected[..2])),
            (prompt(17, 3), tokens(1)),
            (prompt(16, 4), tokens(25).logits_hook(|tokens, logits| logits[tokens[tokens.len() - 1] as usize] -= 9.0)),
        ];
        check_together(&engine, &*model, &requests);
        assert_eq!(once_idle(&engine).pages_in_use, 0);
    }
}

#[test]
fn windows_caps_experts_and_learnt_positions_give_the_same_tokens() {
    for family in ["gemma2", "mixtral", "gpt2"] {
        let folder = format!("tests/fixtures/families/language-{family}-0");
        let model = Arc::new(AutoLanguageModel::from_pretrained_with(folder, on_best()).unwrap());
        let engine = Engine::new(model.clone(), EngineOptions::new().chunk(8).draft(model.clone(), 2)).unwrap();
        check_together(&engine, &*model, &[(prompt(19, 0), tokens(99)), (prompt(3, 1), tokens(12))]);
    }
}

fn phi3_with(key: &str, value: Value) -> Arc<AutoLanguageModel> {
    let folder = copy_of("../families/language-phi3-0");
    edit(&folder.path().join("config.json"), |config| config[key] = value);
    Arc::new(AutoLanguageModel::from_pretrained_with(folder, on_best()).unwrap())
}

#[test]
fn keys_turned_by_long_frequencies_serve_no_short_sequence() {
    let rope = json!({ "rope_type": "longrope", "short_factor": [1, 1], "long_factor": [5, 9] });
    let model = phi3_with("rope_parameters", rope);
    assert_eq!(Engine::new(model.clone(), EngineOptions::new()).unwrap().context(), 12);

    let (ids, mut cache) = (vector(&prompt(14, 0)).to_dtype(DType::I64).unsqueeze(0), KvCache::new());
    realize(&[&no_grad(|| model.next_logits(&ids, &mut cache))]);
    cache.truncate(8);
    let next = no_grad(|| model.next_logits(&ids.narrow(1, 8, 1), &mut cache));
    assert_same(&next, &model.forward(&ids.narrow(1, 0, 9)).select(1, -1), 2e-5);
}

#[test]
fn a_draft_model_changes_no_token_greedy_or_sampled() {
    let model = llama();
    let requests = [
        (prompt(20, 0), tokens(33)),
        (prompt(3, 1), tokens(30).temperature(0.7).top_k(9).top_p(0.95).repetition_penalty(1.2).seed(5)),
        (prompt(20, 0), tokens(10).logits_hook(|tokens, logits| logits[tokens.len() % 29] += 2.0)),
        (prompt(80, 2), tokens(20).min_p(0.1).seed(6).stop_tokens(&[4])),
    ];
    let plain = Engine::new(model.clone(), EngineOptions::new().batch(1)).unwrap();
    let expected: Vec<_> = together(&plain, &requests).into_iter().map(Result::unwrap).collect();
    // The second has a shorter context, and gives NaN after some tokens.
    for (draft, is_right) in [(model.clone(), true), (OneLayer::new(), false)] {
        let engine = Engine::new(model.clone(), EngineOptions::new().draft(draft, 3)).unwrap();
        assert_eq!(together(&engine, &requests).into_iter().map(Result::unwrap).collect::<Vec<_>>(), expected);
        let EngineStats { drafted, accepted, .. } = once_idle(&engine);
        // Only the guesses after a stop token are lost on a draft that is always right.
        assert!(drafted > 40 && (accepted + 3 >= drafted) == is_right, "{accepted} of {drafted}");
    }
}

#[test]
fn requests_wait_or_make_way_when_pages_run_out() {
    let model = OneLayer::new();
    let engine = Engine::new(model.clone(), EngineOptions::new().cache_tokens(96)).unwrap();
    let requests: Vec<_> = (0..5).map(|seed| (prompt(5 + 6 * seed, seed), tokens(50))).collect();
    check_together(&engine, &*model, &requests);
    let stats = once_idle(&engine);
    assert!(stats.preemptions > 0 && (stats.pages, stats.pages_in_use) == (6, 0), "{stats:?}");

    let small = Engine::new(model, EngineOptions::new().cache_tokens(32)).unwrap();
    assert_eq!(small.submit(&prompt(30, 0), tokens(99)).unwrap().count(), 2);
}

#[test]
fn a_full_queue_is_an_error_and_a_dropped_request_frees_its_place_and_pages() {
    let engine = Engine::new(llama(), EngineOptions::new().batch(1).queue(2)).unwrap();
    let steps = Arc::new(Mutex::new([0; 5]));
    // Left alone, it would take half a minute.
    let submit = |id: u32| {
        let steps = steps.clone();
        let slow = move |_: &[u32], _: &mut [f32]| {
            steps.lock().unwrap()[id as usize] += 1;
            std::thread::sleep(Duration::from_millis(50));
        };
        engine.submit(&[id], tokens(usize::MAX).logits_hook(slow))
    };
    let paused = pause(&engine);
    let [first, second] = [0, 1].map(|id| submit(id).unwrap());
    assert!(matches!(submit(2), Err(Error::QueueFull { limit: 2, .. })));
    drop(second);
    let mut third = submit(3).unwrap();
    drop((first, paused));
    third.next().unwrap().unwrap();
    drop(third);
    assert_eq!(once_idle(&engine).pages_in_use, 0);
    assert!(matches!(*steps.lock().unwrap(), [0, 0, 0, 1..300, 0]));

    let orphan = submit(4).unwrap();
    drop(engine);
    assert!(matches!(orphan.ids(), Err(Error::Aborted { .. })));
}

#[test]
fn a_request_that_fails_takes_no_other_with_it() {
    let model = OneLayer::new();
    let engine = Engine::new(model.clone(), EngineOptions::new().cache_tokens(96).chunk(24)).unwrap();
    let requests = [
        (vec![27; 16], tokens(5)),
        (prompt(3, 0), tokens(30)),
        (prompt(24, 1), tokens(5)),
        (vec![27; 40], tokens(5).temperature(1.0)),
        (prompt(2, 2), tokens(5).logits_hook(|tokens, _| assert!(tokens.len() < 4, "a bad hook"))),
        (prompt(2, 3), tokens(5).logits_hook(|_, logits| logits.fill(f32::NEG_INFINITY))),
        (prompt(4, 4), tokens(30)),
    ];
    let causes = ["NaN", "", "an unlucky length", "an unlucky length", "a bad hook", "NaN", ""];
    for ((result, (prompt, options)), cause) in together(&engine, &requests).into_iter().zip(requests).zip(causes) {
        match cause {
            "" => assert_eq!(result.unwrap(), alone_in_generate(&*model, &prompt, options)),
            _ => assert!(result.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{result:?}"),
        }
    }
    // The page that this leaves is the next to be given out.
    assert!(matches!(engine.submit(&[27; 15], tokens(5)).unwrap().ids(), Err(Error::InvalidLogits { .. })));
    assert_eq!(engine.submit(&[5], tokens(5)).unwrap().ids().unwrap(), alone_in_generate(&*model, &[5], tokens(5)));
}

#[test]
fn bad_requests_and_options_are_refused_by_name() {
    let engine = Engine::new(OneLayer::new(), EngineOptions::new()).unwrap();
    let new = |options| Engine::new(OneLayer::new(), options).unwrap_err();
    let refusals = [
        (engine.submit(&[], tokens(1)).unwrap_err(), "empty"),
        (engine.submit(&[1; 90], tokens(1)).unwrap_err(), "context of 90"),
        (engine.submit(&[1, 29], tokens(1)).unwrap_err(), "token 29"),
        (engine.submit(&[1], tokens(1).stop_tokens(&[30])).unwrap_err(), "stop token 30"),
        (engine.submit(&[1], tokens(1).min_p(1.5)).unwrap_err(), "min_p"),
        (engine.submit(&[1], tokens(1).beams(2)).unwrap_err(), "beams"),
        (engine.submit_with_logprobs(&[1], tokens(1), 21).unwrap_err(), "21"),
        (Engine::new(phi3_with("is_causal", false.into()), EngineOptions::new()).unwrap_err(), "causal"),
        (new(EngineOptions::new().batch(0)), "batch"),
        (new(EngineOptions::new().cache_tokens(usize::MAX)), "cache_tokens"),
        (new(EngineOptions::new().draft(OneLayer::new(), 0)), "draft"),
    ];
    for (error, cause) in refusals {
        assert!(matches!(error, Error::InvalidRequest { .. }) && error.to_string().contains(cause), "{error}");
    }
    assert_eq!(engine.submit(&[1], tokens(0)).unwrap().count(), 0);
}

#[test]
fn log_probabilities_are_those_of_the_models_own_logits() {
    let (model, prompt) = (small("llama"), prompt(5, 0));
    let engine = Engine::new(llama(), EngineOptions::new().draft(llama(), 2)).unwrap();
    let options = tokens(6).temperature(2.0).repetition_penalty(1.3).seed(1);
    let choices: Vec<_> = engine.submit_with_logprobs(&prompt, options, 3).unwrap().map(Result::unwrap).collect();
    let ids: Vec<i64> = prompt.iter().copied().chain(choices.iter().map(|choice| choice.id)).map(i64::from).collect();
    let logprobs = model.forward(&vector(&ids).unsqueeze(0)).select(0, 0).log_softmax(1);
    for (at, choice) in choices.iter().enumerate() {
        let (own, (top, values)): (_, (Vec<u32>, Vec<f32>)) =
            (logprobs.select(0, at + 4), choice.top_logprobs.iter().copied().unzip());
        assert_close(&own.narrow(0, choice.id as usize, 1), &[choice.logprob.unwrap().into()], 1e-4);
        assert_same(&vector(&values), &own.topk(3, 0).0, 1e-4);
        assert_eq!(top, own.topk(3, 0).1.to_data::<u32>());
    }
}

#[test]
fn each_request_samples_from_its_own_filtered_distribution() {
    let model = super::generation::Constant::new(&[0.1, 0.4, 0.0, 0.3, 0.2]);
    let engine = Engine::new(Arc::new(model), EngineOptions::new().batch(128)).unwrap();
    let cases = [
        (tokens(99).temperature(1.0), [1.0, 4.0, 0.0, 3.0, 2.0]),
        (tokens(99).temperature(0.5), [1.0, 16.0, 0.0, 9.0, 4.0]),
        (tokens(99).top_k(3), [0.0, 4.0, 0.0, 3.0, 2.0]),
        (tokens(99).top_k(3).top_p(0.75), [0.0, 4.0, 0.0, 3.0, 0.0]),
        (tokens(99).temperature(0.5).min_p(0.3), [0.0, 16.0, 0.0, 9.0, 0.0]),
        (tokens(99), [0.0, 1.0, 0.0, 0.0, 0.0]),
    ];
    let requests: Vec<_> = (0..120).map(|at| (vec![0], cases[at % 6].0.clone().seed(at as u64))).collect();
    let results: Vec<Vec<u32>> = together(&engine, &requests).into_iter().map(Result::unwrap).collect();
    for (at, (_, weights)) in cases.iter().enumerate() {
        let draws: Vec<u32> = results.iter().skip(at).step_by(6).flatten().copied().collect();
        for (token, weight) in weights.iter().enumerate() {
            let (chance, total) = (weight / weights.iter().sum::<f64>(), draws.len() as f64);
            let count = draws.iter().filter(|&&draw| draw as usize == token).count() as f64;
            assert!((count - chance * total).abs() <= 4.0 * (total * chance * (1.0 - chance)).sqrt(), "{at}, {token}");
        }
        assert_eq!(engine.submit(&[0], requests[at].1.clone()).unwrap().ids().unwrap(), results[at]);
    }
}

#[test]
fn a_steady_step_is_one_cached_plan_that_writes_the_pages_in_place() {
    alone(&[], || {
        let (model, device) = (llama(), Device::best());
        let before = device.stats().bytes_in_use;
        let engine = Engine::new(model, EngineOptions::new().cache_tokens(1 << 16)).unwrap();
        let pools = device.stats().bytes_in_use - before;
        let run = |seed: usize, count: usize| {
            let sampled = tokens(count).temperature(0.9).top_p(0.9).repetition_penalty(1.2).seed(1);
            together(&engine, &[(prompt(5, seed), tokens(count)), (prompt(9, seed), sampled)]);
            once_idle(&engine);
            device.stats()
        };
        let [_, _, _, early, short, long] = [(0, 9), (1, 9), (2, 9), (3, 9), (4, 9), (5, 109)].map(|(a, b)| run(a, b));
        assert_eq!((long.plans_built, long.kernels_compiled), (early.plans_built, early.kernels_compiled));
        assert!(long.peak_bytes - before < pools + pools / 8, "{pools} bytes of pages, and {long:?}");
        if matches!(device, Device::Cuda(_)) {
            assert_eq!(long.graph_replays + early.graph_replays - 2 * short.graph_replays, 100);
        }
    });
}
