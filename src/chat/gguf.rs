//! A tokenizer and its template, from a GGUF file's metadata.
//!
//! The file has the vocabulary, but gives the rule that splits a text into words only as a name.

use super::tokenizer::{Settings, Tokenizer};
use crate::{
    Result,
    io::{Gguf, blame},
};
use serde_json::{Map, Value, from_value, json};
use std::path::Path;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    models::bpe::{BPE, Merges, Vocab},
};

/// Of `token_type`.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
/// In bytes. Finding a token's merges takes the square of its length.
const LONGEST_PIECE: usize = 1024;

type Parsed<T> = tokenizers::Result<T>;

struct Vocabulary<'a> {
    metadata: &'a Map<String, Value>,
    tokens: Vec<&'a str>,
    kinds: Vec<u64>,
    ids: Vocab,
}

/// The stages of a tokenizer, as `tokenizer.json` spells them.
struct Pipeline {
    model: BPE,
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    /// Unless the file says.
    adds_start: bool,
}

pub(super) fn open(path: &Path) -> Result<Tokenizer> {
    let file = Gguf::open(path)?;
    let parts =
        Vocabulary::new(file.metadata()).and_then(|own| Ok((own.tokenizer()?, own.settings(file.stop_tokens()))));
    let (inner, settings) = parts.map_err(|cause| blame(path, cause))?;
    Tokenizer::new(inner, path, settings)
}

fn field<'a>(metadata: &'a Map<String, Value>, key: &str) -> &'a Value {
    metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null)
}

fn list<'a, T>(metadata: &'a Map<String, Value>, key: &str, item: fn(&'a Value) -> Option<T>) -> Parsed<Vec<T>> {
    let items = field(metadata, key).as_array().and_then(|items| items.iter().map(item).collect());
    Ok(items.ok_or_else(|| format!("tokenizer.ggml.{key} is missing, or is not a list of the right type"))?)
}

impl<'a> Vocabulary<'a> {
    fn new(metadata: &'a Map<String, Value>) -> Parsed<Vocabulary<'a>> {
        let tokens = list(metadata, "tokens", Value::as_str)?;
        let ids = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
        let mut own = Vocabulary { metadata, kinds: vec![NORMAL; tokens.len()], tokens, ids };
        if !field(metadata, "token_type").is_null() {
            own.kinds = own.for_each_token("token_type", Value::as_u64)?;
        }
        Ok(own)
    }

    fn for_each_token<T>(&self, key: &str, item: fn(&'a Value) -> Option<T>) -> Parsed<Vec<T>> {
        let (items, tokens) = (list(self.metadata, key, item)?, self.tokens.len());
        if items.len() != tokens {
            return Err(format!("tokenizer.ggml.{key} has {} items, for {tokens} tokens", items.len()).into());
        }
        Ok(items)
    }

    /// The id and the text of `bos`, `eos` and their like.
    fn special(&self, name: &str) -> Option<(u32, &'a str)> {
        let id = u32::try_from(field(self.metadata, &format!("{name}_token_id")).as_u64()?).ok()?;
        Some((id, self.tokens.get(id as usize)?))
    }

    fn flag(&self, key: &str, default: bool) -> bool {
        field(self.metadata, key).as_bool().unwrap_or(default)
    }

    fn tokenizer(&self) -> Parsed<tokenizers::Tokenizer> {
        let pipeline = match field(self.metadata, "model") {
            name if name == "gpt2" => self.byte_level()?,
            name if name == "llama" => self.sentence_piece()?,
            name => return Err(format!("tokenizer.ggml.model is {name}, and only gpt2 and llama are read").into()),
        };
        let mut tokenizer = tokenizers::Tokenizer::new(pipeline.model);
        tokenizer.with_normalizer(from_value::<Option<NormalizerWrapper>>(pipeline.normalizer)?)?;
        tokenizer.with_pre_tokenizer(from_value::<Option<PreTokenizerWrapper>>(pipeline.pre_tokenizer)?);
        tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(pipeline.decoder)?));
        tokenizer.with_post_processor(Some(from_value::<PostProcessorWrapper>(self.marks(pipeline.adds_start))?));
        let added =
            self.tokens.iter().zip(&self.kinds).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        tokenizer
            .add_tokens(added.map(|(&token, &kind)| AddedToken::from(token, kind != USER_DEFINED).normalized(false)))?;
        Ok(tokenizer)
    }

    /// What goes around a prompt.
    fn marks(&self, adds_start: bool) -> Value {
        let [start, end] = [("bos", adds_start), ("eos", false)].map(|(name, default)| {
            let (id, text) = self.special(name).filter(|_| self.flag(&format!("add_{name}_token"), default))?;
            Some((name, json!({ "id": name, "ids": [id], "tokens": [text] })))
        });
        let piece =
            |mark: &Option<(&str, Value)>| Some(json!({ "SpecialToken": { "id": mark.as_ref()?.0, "type_id": 0 } }));
        let text = Some(json!({ "Sequence": { "id": "A", "type_id": 0 } }));
        let single: Value = [piece(&start), text, piece(&end)].into_iter().flatten().collect();
        let marks: Value = [start, end].into_iter().flatten().collect();
        json!({ "type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": marks })
    }

    fn byte_level(&self) -> Parsed<Pipeline> {
        let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex });
        // Each family's published pattern is its words and numbers, and then the same rules for signs and spaces.
        let split = |words: &str, after_signs: &str| {
            let pattern = format!(r"{words}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
            let split =
                json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
            json!([split, bytes(false)])
        };
        let (lead, endings) = (r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)");
        let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let (name, mut normalizer) = (field(self.metadata, "pre"), Value::Null);
        // Llama 3 and Tekken come from tiktoken, where a word that is a token is never split.
        let (stages, is_tiktoken) = match name.as_str() {
            Some("gpt-2") => (json!([bytes(true)]), false),
            Some("smollm") => (json!([{ "type": "Digits", "individual_digits": true }, bytes(true)]), false),
            Some("llama-bpe" | "llama-v3" | "llama3" | "falcon3") => {
                (split(&format!(r"{endings}|{lead}\p{{L}}+|\p{{N}}{{1,3}}"), ""), true)
            }
            Some("smaug-bpe") => (split(&format!(r"{endings}|{lead}\p{{L}}+|\p{{N}}{{1,3}}"), ""), false),
            Some("qwen2" | "deepseek-r1-qwen") => {
                normalizer = json!({ "type": "NFC" });
                (split(&format!(r"{endings}|{lead}\p{{L}}+|\p{{N}}"), ""), false)
            }
            Some("tekken") => (split(&format!(r"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|\p{{N}}"), "/"), true),
            _ => {
                let known = "gpt-2, llama-bpe, qwen2, smaug-bpe, smollm and tekken";
                return Err(format!("tokenizer.ggml.pre is {name}, and only {known} are read").into());
            }
        };
        let merge = |text: &str| match text.split_once(' ') {
            // `tokenizers` panics on a merge that is longer than every token.
            Some((a, b)) if self.ids.contains_key(&[a, b].concat()) => Ok((a.to_owned(), b.to_owned())),
            _ => Err(format!("the merge {text:?} makes no token")),
        };
        let merges = list(self.metadata, "merges", Value::as_str)?.into_iter().map(merge).collect::<Result<_, _>>()?;
        let model = BPE::builder().vocab_and_merges(self.ids.clone(), merges).ignore_merges(is_tiktoken).build()?;
        let pre_tokenizer = json!({ "type": "Sequence", "pretokenizers": stages });
        Ok(Pipeline { model, normalizer, pre_tokenizer, decoder: bytes(false), adds_start: is_tiktoken })
    }

    fn sentence_piece(&self) -> Parsed<Pipeline> {
        let model = BPE::builder().vocab_and_merges(self.ids.clone(), self.merges_by_score()?).byte_fallback(true);
        let model =
            self.special("unknown").into_iter().fold(model, |model, (_, text)| model.unk_token(text.to_owned()));
        let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self.flag("add_space_prefix", true) {
            normalizers.push(json!({ "type": "Prepend", "prepend": "▁" }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        Ok(Pipeline {
            model: model.build()?,
            normalizer: json!({ "type": "Sequence", "normalizers": normalizers }),
            pre_tokenizer: Value::Null,
            decoder: json!({ "type": "Sequence", "decoders": decoders }),
            adds_start: true,
        })
    }

    /// SentencePiece joins whichever neighbours make the token with the best score.
    fn merges_by_score(&self) -> Parsed<Merges> {
        let scores = self.for_each_token("scores", Value::as_f64)?;
        let mut order: Vec<usize> = (0..self.tokens.len()).filter(|&id| self.kinds[id] == NORMAL).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut merges = Merges::new();
        for token in order.into_iter().map(|id| self.tokens[id]) {
            if token.len() > LONGEST_PIECE {
                return Err(format!("a token has {} bytes, and at most {LONGEST_PIECE} are read", token.len()).into());
            }
            let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            let known = halves.filter(|&(a, b)| self.ids.contains_key(a) && self.ids.contains_key(b));
            merges.extend(known.map(|(a, b)| (a.to_owned(), b.to_owned())));
        }
        Ok(merges)
    }

    fn settings(&self, stop_tokens: Vec<u32>) -> Settings {
        let template = |key: &str| Some(self.metadata.get(key)?.as_str()?.to_owned());
        let names = [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];
        let texts = names.into_iter().filter_map(|(own, name)| Some((name.to_owned(), self.special(own)?.1.into())));
        Settings {
            template: template("tokenizer.chat_template"),
            tool_template: template("tokenizer.chat_template.tool_use"),
            special_tokens: texts.collect(),
            stop_tokens,
        }
    }
}
