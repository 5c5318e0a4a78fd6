//! From a sound of any length to its words, a window at a time.

use super::{log_mel::LogMel, model::AutoSeq2Seq, whisper};
use crate::{
    generate::refusal,
    io::{Config, Json},
    models::{
        Inputs, PretrainedOptions,
        parts::module_of,
        pretrained::{GENERATION_FILE, loadable},
    },
    origin::{enter, require},
    prelude::*,
};
use std::{collections::BTreeMap, ops::Deref};

/// An [`AutoSeq2Seq`] for speech, with its front end and its way of decoding.
///
/// ```no_run
/// use oxyfuse::models::{TranscribeOptions, Whisper};
/// # let samples = vec![0.0; 16_000];
///
/// let model = Whisper::from_pretrained("models/whisper-tiny")?;
/// for segment in model.transcribe(&samples, TranscribeOptions::new().timestamps(true))? {
///     println!("{:.2} s: {:?}", segment.start, segment.tokens);
/// }
/// # Ok::<(), oxyfuse::Error>(())
/// ```
#[derive(Debug)]
pub struct Whisper {
    model: AutoSeq2Seq,
    front: LogMel,
    /// By their codes.
    languages: BTreeMap<String, u32>,
    tasks: BTreeMap<String, u32>,
    /// What follows the start token by default. A gap is for the language.
    forced: Vec<Option<u32>>,
    /// All tokens after this one are timestamps.
    no_timestamps: Option<u32>,
    latest_start: Option<usize>,
}

module_of!(Whisper: model);
loadable!(Whisper);

impl Deref for Whisper {
    type Target = AutoSeq2Seq;

    fn deref(&self) -> &AutoSeq2Seq {
        &self.model
    }
}

/// The keyword arguments of [`Whisper::transcribe`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TranscribeOptions {
    language: Option<String>,
    translate: bool,
    timestamps: bool,
}

impl TranscribeOptions {
    /// In the language that the model hears in the first window.
    pub fn new() -> TranscribeOptions {
        TranscribeOptions::default()
    }

    /// The code of the spoken language, such as `en`.
    pub fn language(self, code: &str) -> TranscribeOptions {
        TranscribeOptions { language: Some(code.to_lowercase()), ..self }
    }

    /// Whether the words are put into English.
    pub fn translate(self, translate: bool) -> TranscribeOptions {
        TranscribeOptions { translate, ..self }
    }

    /// Whether a sound of one window is cut into timed segments, as a longer one always is.
    pub fn timestamps(self, timestamps: bool) -> TranscribeOptions {
        TranscribeOptions { timestamps, ..self }
    }
}

/// A stretch of speech.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// In seconds.
    pub start: f64,
    /// Likewise.
    pub end: f64,
    /// Its words, with no timestamps or stop token.
    pub tokens: Vec<u32>,
}

impl Whisper {
    fn open(given: &Config, options: PretrainedOptions) -> Result<Whisper> {
        let file = given.with_defaults(whisper::DEFAULTS);
        file.one_of("model_type", None, &["whisper"])?;
        let (front, model) = (LogMel::read(&file)?, AutoSeq2Seq::open(given, options)?);
        let generation = file.beside(GENERATION_FILE)?.unwrap_or(file.clone());
        let known = |id: &Json| {
            if let Json::Int(id) = id {
                u32::try_from(*id).ok().filter(|&id| (id as usize) < model.vocab())
            } else {
                None
            }
        };
        let token = |file: &Config, key: &str| file.get(key, "one of the model's tokens", known);
        let table = |key| -> Result<BTreeMap<String, u32>> {
            let section = generation.section(key)?;
            let named = |(name, entry): (&str, Config)| {
                Ok((name.trim_matches(['<', '|', '>']).to_owned(), entry.need(name, token)?))
            };
            section.iter().flat_map(Config::entries).map(named).collect()
        };
        let pair = |pair: &Json| match pair {
            Json::Array(pair) if pair.len() == 2 => {
                if pair[1] == Json::Null {
                    Some(None)
                } else {
                    known(&pair[1]).map(Some)
                }
            }
            _ => None,
        };
        let forced = |file: &Config| file.list("forced_decoder_ids", "a list of places and tokens", pair);
        let (languages, tasks, forced) =
            (table("lang_to_id")?, table("task_to_id")?, forced(&generation)?.or(forced(&file)?));
        let no_timestamps = token(&generation, "no_timestamps_token_id")?;
        let latest_start = generation.not_negative("max_initial_timestamp_index")?.map(|index| index as usize);
        Ok(Whisper { model, front, languages, tasks, forced: forced.unwrap_or_default(), no_timestamps, latest_start })
    }

    /// The samples in a second of the sound that it takes.
    pub fn sample_rate(&self) -> usize {
        self.front.rate
    }

    /// From `[batch, samples]` within ±1 to the encoder's `[batch, bins, frames]`. Silence fills a sound up to the window
    /// of 30 s, and a longer one gives more frames than the encoder takes at once.
    #[track_caller]
    pub fn log_mel(&self, sounds: &Tensor) -> Tensor {
        let _op = enter("log_mel");
        require!(
            sounds.ndim() == 2 && sounds.dtype().is_float(),
            "the sounds are {} {:?}, not float [batch, samples]",
            sounds.dtype(),
            sounds.shape()
        );
        self.front.of(sounds)
    }

    /// The likeliest words for one channel of samples at the [`sample_rate`](Self::sample_rate), as `transformers` gives them.
    ///
    /// Each window starts where the last whole segment of the one before it ended.
    pub fn transcribe(&self, samples: &[f32], options: TranscribeOptions) -> Result<Vec<Segment>> {
        if let Some(at) = samples.iter().position(|sample| !sample.is_finite()) {
            return Err(refusal(format!("sample {at} is {}", samples[at])));
        } else if samples.is_empty() {
            return Ok(Vec::new());
        }
        let features = self.front.of(&Tensor::from_slice(samples, [1, samples.len()]).to(self.device()));
        let (frames, width) = (features.size(2), self.front.frames);
        let first_timestamp = self.no_timestamps.map_or(u32::MAX, |token| token + 1);
        let is_timed = options.timestamps || frames > width;
        if is_timed && self.no_timestamps.is_none() {
            return Err(refusal(format!(
                "timestamps and long sounds need no_timestamps_token_id in {GENERATION_FILE}"
            )));
        }
        let seconds = |frame: usize| (frame * self.front.hop).min(samples.len()) as f64 / self.front.rate as f64;
        let (mut seek, mut prompt, mut segments) = (0, Vec::new(), Vec::new());
        while seek < frames {
            let length = width.min(frames - seek);
            let window = pad(&features.narrow(2, seek, length), (0, width - length), PadMode::Constant(0.0));
            let mut decoder = self.given(&Inputs::new(&window));
            if prompt.is_empty() {
                let suppressed = std::mem::take(&mut decoder.suppressed);
                prompt = self.prompt(&decoder, &options, is_timed)?;
                decoder.suppressed = suppressed;
            }
            let tokens = self.decode(&decoder, &prompt, is_timed.then_some(first_timestamp))?;
            let (whole, heard) = cut(&tokens, first_timestamp, length);
            for tokens in whole {
                // A timestamp counts pairs of frames.
                let frame = |token: Option<&u32>| token?.checked_sub(first_timestamp).map(|pairs| 2 * pairs as usize);
                let (start, end) = (frame(tokens.first()).unwrap_or(0), frame(tokens.last()).unwrap_or(length));
                let tokens = Vec::from_iter(tokens.iter().copied().filter(|&token| token < first_timestamp));
                segments.push(Segment { start: seconds(seek + start), end: seconds(seek + end), tokens });
            }
            seek += heard;
        }
        segments.retain(|segment| !segment.tokens.is_empty());
        Ok(segments)
    }

    fn prompt(&self, decoder: &dyn LanguageModel, options: &TranscribeOptions, is_timed: bool) -> Result<Vec<u32>> {
        let find = |table: &BTreeMap<String, u32>, name: &str| {
            let known = || refusal(format!("the model has no token for {name:?}. It has {:?}", table.keys()));
            table.get(name).copied().ok_or_else(known)
        };
        let mut rest = self.forced.clone();
        // A model for English alone has no token for that.
        let language = options.language.as_deref().filter(|&code| code != "en" || !self.languages.is_empty());
        if language.is_some() || options.translate {
            let task = find(&self.tasks, if options.translate { "translate" } else { "transcribe" })?;
            rest = vec![language.map(|code| find(&self.languages, code)).transpose()?, Some(task)];
        }
        if !self.languages.is_empty() && rest.first().is_none_or(Option::is_none) {
            let scores = self.scores(decoder, &[self.start_token], &mut KvCache::new())?;
            let heard =
                self.languages.values().copied().max_by(|&a, &b| scores[a as usize].total_cmp(&scores[b as usize]));
            rest.splice(..rest.len().min(1), [heard]);
        }
        let rest = rest.into_iter().flatten().filter(|&token| Some(token) != self.no_timestamps);
        Ok([self.start_token].into_iter().chain(rest).chain(self.no_timestamps.filter(|_| !is_timed)).collect())
    }

    fn scores(&self, decoder: &dyn LanguageModel, ids: &[u32], cache: &mut KvCache) -> Result<Vec<f32>> {
        let ids = Tensor::from_data(ids.iter().map(|&id| i64::from(id)).collect(), [1, ids.len()]).to(self.device());
        let scores: Vec<f32> = no_grad(|| decoder.next_logits(&ids, cache)).try_to_data()?;
        let is_valid = scores.iter().all(|&score| score < f32::INFINITY);
        if is_valid { Ok(scores) } else { Err(Error::InvalidLogits { sequence: 0 }) }
    }

    /// The tokens of one window, without the stop token.
    fn decode(&self, decoder: &dyn LanguageModel, prompt: &[u32], first_timestamp: Option<u32>) -> Result<Vec<u32>> {
        let (mut tokens, mut cache) = (Vec::new(), KvCache::new());
        while prompt.len() + tokens.len() < decoder.context() {
            let mut scores = self.scores(decoder, tokens.last().map_or(prompt, std::slice::from_ref), &mut cache)?;
            first_timestamp.into_iter().for_each(|first| self.keep_timestamps_in_order(&mut scores, &tokens, first));
            let best = (0..scores.len()).rev().max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or(0) as u32;
            if self.stop_tokens.contains(&best) {
                break;
            }
            tokens.push(best);
        }
        Ok(tokens)
    }

    /// Timestamps open and close each segment, and never go back. One is taken if together they outweigh any word.
    fn keep_timestamps_in_order(&self, scores: &mut [f32], tokens: &[u32], first: u32) {
        let is_timestamp = |back: usize| tokens.len().checked_sub(back).map(|at| tokens[at] >= first);
        let (has_closed, has_opened) = match (is_timestamp(1), is_timestamp(2)) {
            (Some(true), before) => (before == Some(false), before != Some(false)),
            _ => (false, false),
        };
        let (words, times) = scores.split_at_mut(first as usize);
        let forbid = |scores: &mut [f32], count: usize| {
            scores.iter_mut().take(count).for_each(|score| *score = f32::NEG_INFINITY)
        };
        forbid(&mut words[first as usize - 1..], 1);
        forbid(words, if has_closed { self.stop_tokens.first().map_or(0, |&stop| stop as usize) } else { 0 });
        let passed = tokens
            .iter()
            .rfind(|&&token| token >= first)
            .map_or(0, |&last| (last - first) as usize + usize::from(!has_closed));
        forbid(times, if has_opened { usize::MAX } else { passed });
        if let Some(late) =
            self.latest_start.filter(|_| tokens.is_empty()).and_then(|latest| times.get_mut(latest.saturating_add(1)..))
        {
            forbid(late, usize::MAX);
        }
        let best = f64::from(words.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        if tokens.is_empty() || times.iter().map(|&score| (f64::from(score) - best).exp()).sum::<f64>() > 1.0 {
            forbid(words, usize::MAX);
        }
    }
}

/// The whole segments among a window's tokens, and how many of its frames they account for.
fn cut(tokens: &[u32], first_timestamp: u32, frames: usize) -> (Vec<&[u32]>, usize) {
    let mut segments = Vec::from_iter(tokens.chunk_by(|&a, &b| a < first_timestamp || b < first_timestamp));
    let is_finished = matches!(tokens, [.., word, time] if *word < first_timestamp && *time >= first_timestamp);
    if segments.len() < 2 || is_finished {
        return (segments, frames);
    }
    // The last was cut off by the window's end, so the next window hears it again.
    segments.pop();
    let end = segments.last().and_then(|last| last.last()).map_or(0, |&time| 2 * (time - first_timestamp) as usize);
    (segments, if end > 0 { end } else { frames })
}
