//! From a request's JSON to requests of the engine.

use crate::failure::Failure;
use oxyfuse::{
    GenerateOptions,
    chat::{Chat, TextStream, Tokenizer},
    serve::Engine,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use std::{collections::HashMap, fmt::Display, ops::RangeInclusive};

/// Prompts times `n`.
const MOST_CHOICES: usize = 16;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 256;
/// OpenAI's, for a completion that is no chat.
const DEFAULT_TOKENS: usize = 16;

pub struct Model {
    pub engine: Engine,
    pub tokenizer: Tokenizer,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Text,
    Chat,
}

/// A request whose choices are in the engine.
pub struct Job<'a> {
    pub api: Api,
    /// `n` for each prompt.
    pub choices: Vec<TextStream<'a>>,
    pub n: usize,
    pub prompt_tokens: usize,
    pub has_logprobs: bool,
    pub streams: bool,
    pub streams_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, or a list of strings, of tokens or of lists of tokens")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    Lists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// A request's fields. One that is null counts as absent.
struct Fields(Map<String, Value>);

impl<'a> Job<'a> {
    pub fn submit(model: &'a Model, api: Api, body: &[u8]) -> Result<Job<'a>, Failure> {
        let Model { engine, tokenizer, .. } = model;
        let parsed = serde_json::from_slice(body).map_err(|error| invalid("the body is not a JSON object", error));
        let fields = Fields(parsed?);
        fields.refuse_unsupported()?;
        let streams = fields.get("stream")?.unwrap_or(false);
        let streams_usage =
            fields.get("stream_options")?.is_some_and(|own: StreamOptions| own.include_usage == Some(true));
        let (n, stops) = (fields.within("n", 1..=MOST_CHOICES)?.unwrap_or(1), fields.stops()?);
        let seed: Option<i64> = fields.get("seed")?;
        let most = fields.within("max_completion_tokens", 0..=usize::MAX)?.or(fields.get("max_tokens")?);
        let (prompts, top) = match api {
            Api::Text => (fields.prompts(tokenizer, MOST_CHOICES / n)?, fields.get("logprobs")?),
            Api::Chat => {
                let top = fields.get("top_logprobs")?.unwrap_or(0);
                (vec![fields.conversation(tokenizer)?], fields.get("logprobs")?.unwrap_or(false).then_some(top))
            }
        };

        let (mut choices, context) = (Vec::new(), engine.context());
        for prompt in &prompts {
            if let Some(most) = most.filter(|&most| prompt.len().saturating_add(most) > context) {
                let reason =
                    format!("{} tokens of prompt and {most} new ones pass the context of {context}", prompt.len());
                return Err(Failure::bad_request(reason));
            }
            let most = most.unwrap_or(if api == Api::Text { DEFAULT_TOKENS } else { context });
            let options = fields.options(most, prompt.len(), engine.vocab())?;
            let options = options.stop_tokens(&Chat::new(engine, tokenizer).stop_tokens());
            for choice in 0..n as u64 {
                let own_seed = seed.map(|seed| (seed as u64).wrapping_add(choice << 32));
                let options = own_seed.into_iter().fold(options.clone(), GenerateOptions::seed);
                let completion = match top {
                    Some(top) => engine.submit_with_logprobs(prompt, options, top)?,
                    None => engine.submit(prompt, options)?,
                };
                let text = TextStream::new(completion, tokenizer).stop_strings(&stops);
                choices.push(if api == Api::Text { text.after(prompt) } else { text });
            }
        }
        let prompt_tokens = prompts.iter().map(Vec::len).sum();
        Ok(Job { api, choices, n, prompt_tokens, has_logprobs: top.is_some(), streams, streams_usage })
    }
}

fn invalid(what: &str, reason: impl Display) -> Failure {
    Failure::bad_request(format!("{what}: {reason}"))
}

impl Fields {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        Option::deserialize(self.0.get(name).unwrap_or(&Value::Null)).map_err(|error| invalid(name, error))
    }

    fn need<T: DeserializeOwned>(&self, name: &str) -> Result<T, Failure> {
        self.get(name)?.ok_or_else(|| invalid(name, "it is missing"))
    }

    fn within<T: DeserializeOwned + PartialOrd + Display>(
        &self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Failure> {
        match self.get(name)? {
            Some(value) if !range.contains(&value) => {
                Err(invalid(name, format_args!("{value} is not from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// To ignore one of these would give an answer to another question.
    fn refuse_unsupported(&self) -> Result<(), Failure> {
        let harmless = [
            ("best_of", json!(1)),
            ("echo", json!(false)),
            ("functions", json!([])),
            ("response_format", json!({ "type": "text" })),
            ("suffix", json!("")),
            ("tools", json!([])),
        ];
        let is_used = |(name, idle): &(&str, Value)| self.0.get(*name).is_some_and(|own| !own.is_null() && own != idle);
        harmless
            .into_iter()
            .find(is_used)
            .map_or(Ok(()), |(name, _)| Err(invalid(name, "this server does not support it")))
    }

    fn stops(&self) -> Result<Vec<String>, Failure> {
        let stops = match self.get("stop")? {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Many(stops)) => stops,
            None => Vec::new(),
        };
        if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
            return Err(invalid(
                "stop",
                format_args!("at most {MOST_STOPS} strings of {MOST_STOP_BYTES} bytes are taken"),
            ));
        }
        Ok(stops)
    }

    fn prompts(&self, tokenizer: &Tokenizer, most: usize) -> Result<Vec<Vec<u32>>, Failure> {
        let check = |count: usize| match count > most {
            true => Err(invalid("prompt", format_args!("prompts times `n` is more than {MOST_CHOICES}"))),
            false => Ok(()),
        };
        match self.need("prompt")? {
            Prompts::Text(text) => Ok(vec![tokenizer.encode(&text)?]),
            Prompts::Tokens(ids) => Ok(vec![ids]),
            Prompts::Texts(all) => {
                check(all.len()).and_then(|()| all.iter().map(|x| Ok(tokenizer.encode(x)?)).collect())
            }
            Prompts::Lists(all) => check(all.len()).map(|()| all),
        }
    }

    fn conversation(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, Failure> {
        let messages: Vec<Map<String, Value>> = self.need("messages")?;
        if messages.is_empty() {
            return Err(invalid("messages", "there are none"));
        }
        let messages = messages.into_iter().map(with_plain_content).collect::<Result<Vec<_>, _>>()?;
        let variables: Map<String, Value> = self.get("chat_template_kwargs")?.unwrap_or_default();
        let variables: Vec<_> = variables.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
        Ok(tokenizer.encode_chat(&messages, &variables)?)
    }

    fn options(&self, tokens: usize, prompt: usize, vocab: usize) -> Result<GenerateOptions, Failure> {
        let options = GenerateOptions::new(tokens).temperature(self.get("temperature")?.unwrap_or(1.0));
        let options = options.repetition_penalty(self.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0));
        // OpenAI takes a `top_p` of zero, for the likeliest token alone.
        let top_p = self.within("top_p", 0.0..=1.0)?.map(|p: f64| p.max(f64::MIN_POSITIVE));
        let options = top_p.into_iter().fold(options, GenerateOptions::top_p);
        let options = self.get("top_k")?.into_iter().fold(options, GenerateOptions::top_k);
        let options = self.get("min_p")?.into_iter().fold(options, GenerateOptions::min_p);

        let [presence, frequency] =
            ["presence_penalty", "frequency_penalty"].map(|name| self.within(name, -2f32..=2.0));
        let (presence, frequency) = (presence?.unwrap_or(0.0), frequency?.unwrap_or(0.0));
        let biases: HashMap<usize, f32> = self.get("logit_bias")?.unwrap_or_default();
        if let Some((id, bias)) = biases.iter().find(|&(&id, bias)| id >= vocab || bias.abs() > 100.0) {
            return Err(invalid(
                "logit_bias",
                format_args!("{id}: {bias} is not a token below {vocab} and a bias within ±100"),
            ));
        }
        if presence == 0.0 && frequency == 0.0 && biases.is_empty() {
            return Ok(options);
        }
        Ok(options.logits_hook(move |tokens, logits| {
            let mut counts: HashMap<u32, f32> = HashMap::new();
            tokens[prompt..].iter().for_each(|&id| *counts.entry(id).or_default() += 1.0);
            counts.into_iter().for_each(|(id, count)| logits[id as usize] -= presence + frequency * count);
            biases.iter().for_each(|(&id, bias)| logits[id] += bias);
        }))
    }
}

/// Most templates take a message's content only as a string, and know `developer` as `system`.
fn with_plain_content(mut message: Map<String, Value>) -> Result<Value, Failure> {
    match message.get("role").and_then(Value::as_str) {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err(invalid("messages", "each needs the role system, developer, user, assistant or tool")),
    }
    let content = match message.get("content") {
        Some(Value::String(text)) => Some(text.clone()),
        Some(Value::Array(parts)) => {
            parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>().map(|x| x.join("\n"))
        }
        None | Some(Value::Null) if message["role"] == "assistant" => Some(String::new()),
        _ => None,
    };
    let content =
        content.ok_or_else(|| invalid("messages", "each needs a content that is a string or parts of text"))?;
    message.insert("content".to_owned(), content.into());
    Ok(message.into())
}
