//! A Jinja template that turns messages into a prompt.

use super::jinja::environment;
use crate::{Error, Result};
use minijinja::{Environment, ErrorKind, value::Serde};
use regex_lite::Regex;
use serde_json::{Map, Value};
use std::fmt;

/// A template is a downloaded program. A unit pays for an instruction or for 64 bytes, so this bounds time and memory.
const FUEL: u64 = 1_000_000;
/// Lower than `minijinja`'s own, as a request's thread may have a small stack.
const MOST_DEPTH: usize = 150;
const DEFAULT: &str = "chat_template";
const TOOL_USE: &str = "tool_use";
/// Clients give a message's reasoning under any of these.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// How a model wants a conversation written out.
///
/// ```
/// use oxyfuse::chat::{ChatTemplate, message};
///
/// let template = ChatTemplate::new("{% for m in messages %}<{{ m.role }}>{{ m.content.strip() }}{% endfor %}{{ end }}")?;
/// assert_eq!(template.render(&[message("user", " Hello ")], &[("end", "!".into())])?, "<user>Hello!");
/// # Ok::<(), oxyfuse::Error>(())
/// ```
pub struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// From its Jinja source. A model's own is [`Tokenizer::template`](super::Tokenizer::template).
    pub fn new(source: &str) -> Result<ChatTemplate> {
        ChatTemplate::of_model(source, None, Map::new())
    }

    pub(super) fn of_model(
        own: &str,
        for_tools: Option<&str>,
        special_tokens: Map<String, Value>,
    ) -> Result<ChatTemplate> {
        let mut environment = environment().map_err(failure)?;
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MOST_DEPTH);
        // `generation` only marks the assistant's text for training, so a block that does nothing stands in for it.
        let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("it is valid");
        for (name, source) in [(DEFAULT, own)].into_iter().chain(for_tools.map(|source| (TOOL_USE, source))) {
            let source = generation.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
            environment.add_template_owned(name, source).map_err(failure)?;
        }
        Ok(ChatTemplate { environment, special_tokens })
    }

    /// The text of `transformers`' `apply_chat_template`. A message is a JSON object, as [`message`](super::message) makes.
    ///
    /// `variables` are its other arguments, such as `tools` or `enable_thinking`. `add_generation_prompt` is true unless
    /// it is among them.
    ///
    /// # Errors
    /// [`Error::Template`] if the template refuses the messages, fails, or runs for too long.
    pub fn render(&self, messages: &[Value], variables: &[(&str, Value)]) -> Result<String> {
        let mut context = self.special_tokens.clone();
        let defaults = [("add_generation_prompt", true.into()), ("tools", Value::Null), ("documents", Value::Null)];
        context.extend(defaults.iter().chain(variables).map(|(name, value)| ((*name).to_owned(), value.clone())));
        context.insert("messages".to_owned(), messages.iter().map(normalized).collect());

        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| !context["tools"].is_null());
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok);
        template.and_then(|template| template.render(Serde(&context))).map_err(failure)
    }
}

/// Without its nulls, which templates would print, and with any reasoning under the names that they read.
fn normalized(message: &Value) -> Value {
    let Value::Object(mut fields) = message.clone() else { return message.clone() };
    fields.retain(|_, value| !value.is_null());
    if let Some(reasoning) = REASONING.iter().find_map(|&name| fields.get(name)).cloned() {
        fields.entry(REASONING[1]).or_insert_with(|| reasoning.clone());
        fields.insert(REASONING[0].to_owned(), reasoning);
    }
    fields.into()
}

fn failure(error: minijinja::Error) -> Error {
    let reason = match error.kind() {
        ErrorKind::OutOfFuel => format!("it took more than the {FUEL} steps that it is allowed: {error}"),
        _ => error.to_string(),
    };
    Error::Template { reason }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").finish_non_exhaustive()
    }
}
