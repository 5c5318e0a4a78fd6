//! The cache, the ways to choose tokens, and streams.

use super::*;
use crate::support::*;
use std::f64::consts::E;

/// As in the script.
const PROMPT: [u32; 5] = [3, 14, 15, 9, 26];
const STOPS: [u32; 2] = [6, 8];

fn searches() -> [(&'static str, GenerateOptions); 6] {
    let options = || GenerateOptions::new(12).stop_tokens(&[]);
    [
        ("greedy", options()),
        ("penalty", options().repetition_penalty(1.5)),
        ("beams", options().beams(3)),
        ("beams_stop", options().beams(4).stop_tokens(&STOPS).length_penalty(0.5)),
        ("beams_long", options().beams(3).stop_tokens(&STOPS).length_penalty(2.0)),
        ("beams_penalty", options().beams(2).repetition_penalty(1.5)),
    ]
}

fn one(model: &dyn LanguageModel, prompt: &[u32], options: GenerateOptions) -> Vec<u32> {
    generate(model, &[prompt], options).unwrap().remove(0)
}

/// Gives the same logits whatever it has seen.
#[derive(Module)]
pub struct Constant(Param);

impl Constant {
    pub fn new(chances: &[f32]) -> Constant {
        Constant(Param::new(vector(chances).log()))
    }
}

impl LanguageModel for Constant {
    fn next_logits(&self, ids: &Tensor, _cache: &mut KvCache) -> Tensor {
        self.0.tensor().expand((ids.size(0), -1))
    }

    fn context(&self) -> usize {
        100
    }
}

#[test]
fn each_search_gives_the_tokens_of_transformers() {
    for (name, model) in LANGUAGE_MODELS.map(|name| (name, small(name))) {
        for (search, options) in searches() {
            assert_eq!(one(&*model, &PROMPT, options), expected(name, search).to_data::<u32>(), "{name}, {search}");
        }
    }
}

#[test]
fn prompts_of_unequal_length_continue_as_they_do_alone() {
    let prompts = [&[7][..], &PROMPT, &[20, 4, 11]];
    for model in ["gpt2", "llama"].map(small) {
        for (search, options) in searches().into_iter().filter(|(search, _)| ["penalty", "beams_stop"].contains(search))
        {
            let options = options.stop_tokens(&STOPS);
            let alone = prompts.map(|prompt| one(&*model, prompt, options.clone()));
            assert_eq!(generate(&*model, &prompts, options).unwrap(), alone, "{search}");
        }
    }
}

#[test]
fn cached_logits_are_the_uncached_ones_however_the_tokens_are_cut() {
    for name in LANGUAGE_MODELS {
        let (model, ids, logits) = (small(name), expected(name, "ids").to(Device::best()), expected(name, "logits"));
        let (mut cache, mut start) = (KvCache::new(), 0);
        for end in [4, 5, 6, 13, 14, 15, 16, 20] {
            let next = no_grad(|| model.next_logits(&ids.slice((.., start..end)), &mut cache));
            assert_same(&next, &logits.slice((.., end - 1)), 2e-5);
            start = end;
        }
    }
}

#[test]
fn a_clone_goes_its_own_way_and_a_truncated_cache_takes_other_tokens() {
    let model = small("llama");
    let text = |seed: i64| (Tensor::arange(0, 300, 1) * seed).remainder(29).unsqueeze(0).to(Device::best());
    let check = |cache: &mut KvCache, ids: Tensor| {
        let next = no_grad(|| model.next_logits(&ids.slice((.., cache.len()..)), cache));
        assert_same(&next, &model.forward(&ids).slice((.., -1)), 1e-4);
    };
    let forked = |kept: usize| Tensor::cat(&[&text(3).narrow(1, 0, kept), &text(5).narrow(1, 0, 20 - kept)], 1);
    let mut cache = KvCache::new();
    check(&mut cache, text(3).narrow(1, 0, 10));
    check(&mut cache.clone(), forked(10));
    check(&mut cache, text(3));
    for kept in [12, 0] {
        cache.truncate(kept);
        check(&mut cache, forked(kept));
    }
}

#[test]
fn a_hook_sees_each_sequence_until_it_ends() {
    let (model, seen) = (Constant::new(&[0.2; 5]), std::sync::Arc::new(std::sync::Mutex::new(Vec::new())));
    let noted = seen.clone();
    let counting = GenerateOptions::new(9).stop_tokens(&[4]).logits_hook(move |tokens, logits| {
        noted.lock().unwrap().push(tokens.to_vec());
        logits[(tokens[tokens.len() - 1] as usize + 1) % 5] += 0.1;
    });
    assert_eq!(generate(&model, &[&[0, 3][..], &[1]], counting).unwrap(), [&[4][..], &[2, 3, 4]]);
    assert_eq!(*seen.lock().unwrap(), [&[0, 3][..], &[1], &[1, 2], &[1, 2, 3]]);

    let sums = GenerateOptions::new(4).beams(3).logits_hook(|tokens, scores| {
        scores[tokens.iter().sum::<u32>() as usize % 5] += 1.0;
    });
    assert_eq!(generate(&model, &[[1], [2]], sums).unwrap(), [[1, 2, 4, 3], [2, 4, 3, 1]]);
}

#[test]
fn a_seed_in_the_options_fixes_the_draws() {
    let draw = |seed| one(&Constant::new(&[0.2; 5]), &[0], GenerateOptions::new(30).temperature(1.0).seed(seed));
    assert!(draw(1) == draw(1) && draw(1) != draw(2));
}

#[test]
fn generation_stays_greedy_as_the_cache_grows() {
    let (model, prompt) = (small("llama"), PROMPT.repeat(50));
    let tokens = one(&*model, &prompt, GenerateOptions::new(usize::MAX).stop_tokens(&[]));
    assert_eq!(prompt.len() + tokens.len(), model.context());
    let ids = vector(&[&prompt[..], &tokens].concat()).to_dtype(DType::I64).unsqueeze(0);
    let logits = model.forward(&ids).slice((0, prompt.len() as i64 - 1..-1));
    let chosen = logits.gather(1, &ids.slice((0, prompt.len()..)).unsqueeze(1));
    assert_same(&chosen, &logits.max_keepdim(1), 1e-4);

    let mut cache = KvCache::new();
    for (start, end) in [(0, 256), (256, 257), (257, 599)] {
        let next = no_grad(|| model.next_logits(&ids.slice((.., start..end)), &mut cache));
        assert_same(&next.select(0, 0), &logits.select(0, end - prompt.len()), 1e-4);
    }
}

#[test]
fn in_steady_state_a_token_is_one_cached_plan_that_writes_in_place() {
    alone(&[], || {
        let (model, device) = (small("llama"), Device::best());
        let sampled = GenerateOptions::new(250).temperature(0.9).top_k(20).top_p(0.9).repetition_penalty(1.2);
        for options in [GenerateOptions::new(250), sampled] {
            let mut stream = generate_stream(&*model, &[&PROMPT[..], &[7]], options.stop_tokens(&[]));
            let mut stats_after = |steps: usize| {
                assert_eq!(stream.by_ref().take(2 * steps).map(Result::unwrap).count(), 2 * steps);
                device.stats()
            };
            let (early, late) = (stats_after(40), stats_after(200));
            assert_eq!((late.plans_built, late.kernels_compiled), (early.plans_built, early.kernels_compiled));
            assert_eq!((late.peak_bytes, late.allocations), (early.peak_bytes, early.allocations));
            if matches!(device, Device::Cuda(_)) {
                // The stream runs up to 32 steps ahead.
                assert!((168..=232).contains(&(late.graph_replays - early.graph_replays)), "{early:?} {late:?}");
            }
        }
    });
}

#[test]
fn samples_follow_the_filtered_distribution() {
    let (model, options) = (Constant::new(&[0.1, 0.4, 0.0, 0.3, 0.2]), || GenerateOptions::new(40));
    let cases = [
        (options().temperature(1.0), [1.0, 4.0, 0.0, 3.0, 2.0]),
        (options().temperature(0.5), [1.0, 16.0, 0.0, 9.0, 4.0]),
        (options().temperature(0.0).top_k(3), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (options().temperature(1e-60), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (options().temperature(1e300), [1.0, 1.0, 0.0, 1.0, 1.0]),
        (options().top_k(2), [0.0, 4.0, 0.0, 3.0, 0.0]),
        (options().top_k(99).top_p(0.75), [0.0, 4.0, 0.0, 3.0, 2.0]),
        (options().top_k(3).top_p(0.75), [0.0, 4.0, 0.0, 3.0, 0.0]),
        (options().min_p(0.45), [0.0, 4.0, 0.0, 3.0, 2.0]),
        (options().temperature(0.5).min_p(0.3), [0.0, 16.0, 0.0, 9.0, 0.0]),
        (options().top_p(1e-6), [0.0, 1.0, 0.0, 0.0, 0.0]),
    ];
    cases.into_iter().for_each(|(options, weights)| check_shares(&model, options, weights));
}

#[test]
fn ties_are_kept_and_cut_as_transformers_does() {
    let (model, options) = (Constant::new(&[1.0, 2.0, 1.0, 0.0, 1.0].map(f32::exp)), || GenerateOptions::new(40));
    check_shares(&model, options().top_k(2), [1.0, E, 1.0, 0.0, 1.0]);
    check_shares(&model, options().top_p(0.6), [0.0, E, 0.0, 0.0, 1.0]);
    check_shares(&model, options().top_k(2).top_p(0.7), [0.0, E, 1.0, 0.0, 1.0]);
}

#[track_caller]
fn check_shares(model: &Constant, options: GenerateOptions, weights: [f64; 5]) {
    let tokens = generate(model, &[[0]; 500], options).unwrap().concat();
    for (id, weight) in (0..).zip(weights) {
        let (draws, chance) = (tokens.len() as f64, weight / weights.iter().sum::<f64>());
        let count = tokens.iter().filter(|&&token| token == id).count() as f64;
        let deviation = (draws * chance * (1.0 - chance)).sqrt();
        assert!((count - draws * chance).abs() <= 6.0 * deviation, "{count} of token {id}, for {weights:?}");
    }
}

#[test]
fn a_seed_fixes_the_samples_and_what_is_drawn_after_them() {
    alone(&[], || {
        let model = Constant::new(&[0.25; 4]);
        let run = |seed, tokens| {
            manual_seed(seed);
            let stream = generate_stream(&model, &[[0]], GenerateOptions::new(90).temperature(1.0));
            (stream.take(tokens).map(|token| token.unwrap().id).collect::<Vec<_>>(), Tensor::rand([4]).to_vec())
        };
        let (long, short) = (run(1, 90), run(1, 20));
        assert_eq!((&long.0[..20], &long.1), (&short.0[..], &short.1));
        assert_ne!(long.0, run(2, 90).0);
    });
}

#[test]
fn a_sequence_ends_at_its_stop_token_and_the_others_go_on() {
    let model = Constant::new(&[0.1, 0.4, 0.3, 0.2]);
    let options = GenerateOptions::new(9).repetition_penalty(100.0).stop_tokens(&[3]);
    let tokens = generate_stream(&model, &[[1], [0]], options).map(Result::unwrap);
    assert_eq!(
        tokens.map(|token| (token.sequence, token.id)).collect::<Vec<_>>(),
        [(0, 2), (1, 1), (0, 3), (1, 2), (1, 3)]
    );
    for beams in [1, 9] {
        assert_eq!(generate(&model, &[[0]], GenerateOptions::new(0).beams(beams)).unwrap(), [[0u32; 0]]);
        assert_eq!(generate(&model, &[[0]], GenerateOptions::new(2).beams(beams)).unwrap(), [[1, 1]]);
        assert!(generate(&model, &[[0]; 0], GenerateOptions::new(2).beams(beams)).unwrap().is_empty());
    }
}

#[test]
fn a_lack_of_memory_is_an_error_and_the_model_goes_on() {
    alone(&[], || {
        let (model, device) = (small("gpt2"), Device::best());
        device.set_memory_limit(Some(device.stats().bytes_in_use + 4096));
        assert!(matches!(generate(&*model, &[PROMPT], GenerateOptions::new(12)), Err(Error::OutOfMemory { .. })));
        device.set_memory_limit(None);
        assert_eq!(one(&*model, &PROMPT, GenerateOptions::new(12)), expected("gpt2", "greedy").to_data::<u32>());
    });
}

#[test]
fn a_cache_that_is_misused_panics_at_the_callers_line() {
    let x = Tensor::zeros([1, 1, 1, 2]);
    assert!(panic_of(|| KvCache::new().attend(0, &x, &x, &x)).contains("`advance`"));
}

#[test]
fn a_bad_request_is_an_error_and_the_model_goes_on() {
    let options = || GenerateOptions::new(3);
    for name in ["gpt2", "llama"] {
        let model = small(name);
        let refused = |prompts: &[&[u32]], options: GenerateOptions, cause: &str| {
            let message = generate(&*model, prompts, options.clone()).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
            assert!(matches!(generate_stream(&*model, prompts, options).collect::<Vec<_>>()[..], [Err(_)]), "{cause}");
        };
        for options in [options(), options().beams(2), options().top_k(3).repetition_penalty(2.0)] {
            refused(&[&[0], &[]], options.clone(), "prompt 1 is empty");
            refused(&[&vec![0; model.context()]], options.clone(), "leaves no room in a context");
            refused(&[&[1, 29]], options.clone(), "index 29 is out of range");
            refused(&[&[1, 2], &[u32::MAX]], options.clone(), "is out of range");
            refused(&[&PROMPT], options.stop_tokens(&[29, 3]), "stop token 29");
        }
        let cases = [
            (options().top_p(1.5), "top_p: 1.5"),
            (options().top_p(0.0), "top_p: 0"),
            (options().top_p(f64::NAN), "top_p: NaN"),
            (options().top_k(0), "top_k"),
            (options().temperature(-1.0), "temperature: -1"),
            (options().temperature(f64::NAN), "temperature: NaN"),
            (options().repetition_penalty(0.0), "repetition_penalty: 0"),
            (options().repetition_penalty(1e300), "repetition_penalty: 1e300"),
            (options().length_penalty(f64::INFINITY), "length_penalty: inf"),
            (options().beams(0), "beams: 0"),
            (options().beams(usize::MAX), "is not from 1 to 1024"),
            (options().beams(2).top_k(5), "does not sample"),
        ];
        cases.into_iter().for_each(|(options, cause)| refused(&[&PROMPT], options, cause));
        refused(&[&PROMPT[..]; 17], options().beams(1024), "candidates");
        assert_eq!(one(&*model, &PROMPT, options()), expected(name, "greedy").to_data::<u32>()[..3]);
    }
}

#[test]
fn logits_with_no_best_token_are_an_error() {
    let options = || GenerateOptions::new(4);
    let broken = small("gpt2");
    broken.parameters().iter().for_each(|parameter| parameter.set(parameter.tensor() * f64::NAN));
    let constants = [[0.5, f32::NAN, 0.2], [0.5, f32::INFINITY, 0.2], [0.0; 3]].map(|chances| Constant::new(&chances));
    for model in constants.iter().map(|model| model as &dyn LanguageModel).chain([&*broken as &dyn LanguageModel]) {
        for options in [options(), options().top_p(0.9), options().top_k(1), options().beams(2)] {
            let result = generate(model, &[[1, 2]], options.clone());
            assert!(matches!(result, Err(Error::InvalidLogits { sequence: 0, .. })), "{options:?}: {result:?}");
        }
    }
}

#[test]
fn a_stream_gives_its_tokens_up_to_the_first_nan() {
    let (model, whole) = (small("gpt2"), expected("gpt2", "greedy").to_data::<u32>());
    let positions = &model.parameters()[1];
    positions.set(positions.tensor().detach().slice_assign(PROMPT.len() + 2, f64::NAN));
    let items: Vec<_> = generate_stream(&*model, &[PROMPT], GenerateOptions::new(12)).collect();
    assert!(matches!(items[..], [Ok(_), Ok(_), Ok(_), Err(Error::InvalidLogits { .. })]), "{items:?}");
    // Steps that ran ahead of a stop token do not count.
    assert_eq!(one(&*model, &PROMPT, GenerateOptions::new(12).stop_tokens(&whole[..1])), whole[..1]);
}

#[test]
fn a_prompt_that_fills_the_context_does_not_cut_the_others_short() {
    let (model, long) = (small("gpt2"), [7; 37]);
    for options in [GenerateOptions::new(8), GenerateOptions::new(8).beams(2)] {
        let (prompts, options) = ([&long[..], &PROMPT], options.stop_tokens(&[]));
        let alone = prompts.map(|prompt| one(&*model, prompt, options.clone()));
        assert_eq!(alone.each_ref().map(Vec::len), [3, 8]);
        assert_eq!(generate(&*model, &prompts, options).unwrap(), alone);
    }
}
