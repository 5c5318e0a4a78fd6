//! From a job's text to OpenAI's JSON, whole or as a stream of events.

use crate::{
    failure::Failure,
    request::{Api, Job, Model},
};
use oxyfuse::{
    chat::{Piece, TextStream},
    serve::Finish,
};
use serde_json::{Map, Value, json};
use std::time::UNIX_EPOCH;

/// JSON has no minus infinity, and OpenAI writes this for it.
const LEAST_LOGPROB: f32 = -9999.0;

pub struct Answer<'a> {
    model: &'a Model,
    api: Api,
    streams: bool,
    has_logprobs: bool,
    id: String,
    created: u64,
}

#[derive(Default)]
struct Usage {
    cached: usize,
    new: usize,
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl<'a> Answer<'a> {
    pub fn new(model: &'a Model, &Job { api, streams, has_logprobs, .. }: &Job) -> Answer<'a> {
        let id = format!("{}-{:032x}", if api == Api::Chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..));
        Answer { model, api, streams, has_logprobs, id, created: now() }
    }

    /// `None` if the client has left.
    pub fn whole(&self, job: Job, has_left: impl Fn() -> bool) -> Result<Option<Value>, Failure> {
        let (mut choices, mut usage) = (Vec::new(), Usage::default());
        for (index, mut text) in job.choices.into_iter().enumerate() {
            let pieces = text.by_ref().take_while(|_| !has_left()).collect::<Result<Vec<Piece>, _>>()?;
            if has_left() {
                return Ok(None);
            }
            usage.add(&text, pieces.len(), index % job.n == 0);
            choices.push(self.choice(index, &pieces, 0, text.finish()));
        }
        Ok(Some(self.envelope(choices, Some(usage.json(job.prompt_tokens)))))
    }

    /// The choices come one after another, though they run together. `send` says whether the client is still there.
    pub fn stream(&self, job: Job, mut send: impl FnMut(&str) -> bool) -> Option<()> {
        let mut event = |json: Value| send(&json.to_string()).then_some(());
        let mut usage = Usage::default();
        for (index, mut text) in job.choices.into_iter().enumerate() {
            let (mut count, mut offset) = (0, 0);
            if self.api == Api::Chat {
                let mut opening = self.choice(index, &[], 0, None);
                opening["delta"]["role"] = "assistant".into();
                event(self.envelope(vec![opening], None))?;
            }
            for piece in &mut text {
                let piece = match piece {
                    Ok(piece) => piece,
                    Err(error) => return event(Failure::from(error).json()),
                };
                let length = piece.text.chars().count();
                event(self.envelope(vec![self.choice(index, &[piece], offset, None)], None))?;
                (count, offset) = (count + 1, offset + length);
            }
            usage.add(&text, count, index % job.n == 0);
            event(self.envelope(vec![self.choice(index, &[], offset, text.finish())], None))?;
        }
        if job.streams_usage {
            event(self.envelope(Vec::new(), Some(usage.json(job.prompt_tokens))))?;
        }
        send("[DONE]").then_some(())
    }

    fn envelope(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let object = match self.api {
            Api::Text => "text_completion",
            Api::Chat if self.streams => "chat.completion.chunk",
            Api::Chat => "chat.completion",
        };
        let Answer { id, created, model, .. } = self;
        json!({ "id": id, "object": object, "created": created, "model": model.name, "choices": choices, "usage": usage })
    }

    /// `offset` counts the characters before these pieces.
    fn choice(&self, index: usize, pieces: &[Piece], offset: usize, finish: Option<Finish>) -> Value {
        let text: String = pieces.iter().map(|piece| piece.text.as_str()).collect();
        let logprobs = self.has_logprobs.then(|| self.logprobs(pieces, offset));
        let reason = finish.map(|finish| if finish == Finish::Length { "length" } else { "stop" });
        let mut choice = json!({ "index": index, "logprobs": logprobs, "finish_reason": reason });
        match self.api {
            Api::Text => choice["text"] = text.into(),
            Api::Chat if self.streams => choice["delta"] = json!({ "content": text }),
            Api::Chat => choice["message"] = json!({ "role": "assistant", "content": text }),
        }
        choice
    }

    fn logprobs(&self, pieces: &[Piece], offset: usize) -> Value {
        let named = |&(id, logprob): &(u32, f32)| (self.model.tokenizer.token_text(id), logprob.max(LEAST_LOGPROB));
        let own = |piece: &Piece| named(&(piece.token.id, piece.token.logprob.expect("the job asked for it")));
        if self.api == Api::Chat {
            let entry = |(token, logprob): (String, f32)| {
                // A token that is part of a character has lost its bytes.
                let bytes = (!token.contains(char::REPLACEMENT_CHARACTER)).then_some(token.as_bytes());
                json!({ "token": token, "logprob": logprob, "bytes": bytes })
            };
            let content = pieces.iter().map(|piece| {
                let mut json = entry(own(piece));
                json["top_logprobs"] = piece.token.top_logprobs.iter().map(named).map(entry).collect();
                json
            });
            return json!({ "content": content.collect::<Value>() });
        }
        let (tokens, logprobs): (Vec<String>, Vec<f32>) = pieces.iter().map(own).unzip();
        let top = pieces.iter().map(|piece| {
            // Of tokens with one text, the likeliest is written last.
            piece.token.top_logprobs.iter().rev().map(named).map(|(token, x)| (token, x.into())).collect::<Map<_, _>>()
        });
        let offsets =
            pieces.iter().scan(offset, |at, piece| Some(std::mem::replace(at, *at + piece.text.chars().count())));
        let (top, offsets) = (top.collect::<Value>(), offsets.collect::<Value>());
        json!({ "tokens": tokens, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets })
    }
}

impl Usage {
    /// A prompt counts once, however many choices it has.
    fn add(&mut self, text: &TextStream, tokens: usize, is_first: bool) {
        self.new += tokens;
        self.cached += if is_first { text.cached_tokens() } else { 0 };
    }

    fn json(&self, prompt: usize) -> Value {
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": self.new,
            "total_tokens": prompt + self.new,
            "prompt_tokens_details": { "cached_tokens": self.cached },
        })
    }
}
