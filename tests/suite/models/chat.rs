//! Templates, tokenizers and streams of text.

use super::{generation::Constant, serving::tokens, *};
use oxyfuse::{
    chat::{Chat, ChatTemplate, TextStream, Tokenizer, message},
    models::LlamaConfig,
    serve::{Engine, EngineOptions, Finish},
};
use serde_json::{Value, json};
use std::{fs, sync::Arc};

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";
const WORDS: [&str; 7] = ["<s>", "</s>", "▁", "a", "b", "▁a", "ab"];
const START: u32 = 256;
const END: u32 = 257;
const SPACE_A: u32 = 261;
const VOCAB: usize = 256 + WORDS.len();

/// A token for each byte, and then the words.
fn vocabulary() -> Vec<String> {
    (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(WORDS.map(str::to_owned)).collect()
}

fn tokenizer(config: Value) -> Tokenizer {
    let special = |id: u32| {
        let flags = ["single_word", "lstrip", "rstrip", "normalized"].map(|flag| (flag, json!(false)));
        let named = [("id", json!(id)), ("content", json!(vocabulary()[id as usize])), ("special", json!(true))];
        flags.into_iter().chain(named).collect::<Value>()
    };
    let replace = |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let strip = json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 });
    let decoders = json!([replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }, strip]);
    let vocab: Value = vocabulary().into_iter().zip(0..).collect();
    let file = json!({
        "added_tokens": [special(START), special(END)],
        "normalizer": replace(" ", "▁"),
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true },
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Tokenizer::from_pretrained(folder.path()).unwrap()
}

fn chatty() -> Tokenizer {
    tokenizer(json!({ "bos_token": { "content": "<s>" }, "eos_token": "</s>", "chat_template": TEMPLATE }))
}

/// Forces these tokens, one in each call.
fn scripted(ids: Vec<u32>) -> GenerateOptions {
    let (count, ids) = (ids.len(), std::sync::Mutex::new(ids.into_iter()));
    GenerateOptions::new(count)
        .logits_hook(move |_, logits| logits[ids.lock().unwrap().next().unwrap() as usize] += 1e4)
}

fn bytes(text: impl AsRef<[u8]>) -> Vec<u32> {
    text.as_ref().iter().map(|&byte| byte.into()).collect()
}

fn render(source: &str, variables: &[(&str, Value)]) -> Result<String> {
    ChatTemplate::new(source)?.render(&[json!({ "role": "user", "content": " Hi <b> ", "name": null })], variables)
}

#[test]
fn a_template_gives_the_text_of_transformers() {
    let tool = json!({ "z": [1, 2.0, 1e-5, 1e16, true, null], "a": "é<\"\n", "e": {} });
    let cases = [
        ("{% for m in messages %}\n  {% if m %}\n{{ m.content.strip() }}\n  {% endif %}\n{% endfor %}\n", "Hi <b>\n"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a {%- generation -%} b {%- endgeneration %}", "ab"),
        ("{{ 'name' in messages[0] }} {{ documents is none }} {{ add_generation_prompt }}", "False True True"),
        (
            "{{ none is iterable }} {{ 'a' is sequence }} {{ {} is sequence }} {{ 1 is sequence }}",
            "False True True False",
        ),
        ("{{ 'a\n\nb\n' | indent(2, first=true) }}|{{ 'a\nb' | indent }}", "  a\n\n  b\n|a\n    b"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ tools | tojson }}", r#"{"z": [1, 2.0, 1e-05, 1e+16, true, null], "a": "é<\"\n", "e": {}}"#),
        ("{{ {'b': [1], 'a': []} | tojson(indent=2, sort_keys=true) }}", "{\n  \"a\": [],\n  \"b\": [\n    1\n  ]\n}"),
        ("{{ ['é😀', 1] | tojson(ensure_ascii=true, separators=(',', ':')) }}", r#"["\u00e9\ud83d\ude00",1]"#),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source, &[("tools", tool.clone())]).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_template_that_never_ends_or_refuses_is_an_error() {
    let doubled = |first: &str, step: &str, last: &str| {
        format!(
            "{{% set n = namespace(x={first}) %}}{{% for i in range(90) %}}{{% set n.x = {step} %}}{{% endfor %}}{last}"
        )
    };
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".to_owned(), "steps"),
        (doubled("'a'", "n.x ~ n.x", ""), "steps"),
        (doubled("'a' * 999", "[n.x, n.x]", "{{ n.x | tojson }}"), "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion"),
        ("{{ raise_exception('Roles must alternate') }}".to_owned(), "Roles must alternate"),
        ("{% if %}".to_owned(), "syntax"),
    ];
    for (source, cause) in cases {
        let error = render(&source, &[]).unwrap_err();
        assert!(matches!(error, Error::Template { .. }) && error.to_string().contains(cause), "{source}: {error}");
    }
}

#[test]
fn a_folder_gives_its_template_and_special_tokens() {
    let hello = [message("user", "Hi")];
    assert_eq!(chatty().template().unwrap().render(&hello, &[]).unwrap(), "<s>user: Hi</s>assistant: ");
    assert_eq!((chatty().encode_chat(&hello, &[]).unwrap()[0], chatty().stop_tokens()), (START, &[END][..]));

    let named = json!([{ "name": "tool_use", "template": "tools" }, { "name": "default", "template": "plain" }]);
    let named = tokenizer(json!({ "chat_template": named }));
    let text = |tools| named.template().unwrap().render(&hello, &[("tools", tools)]).unwrap();
    assert_eq!([Value::Null, json!([])].map(text), ["plain", "tools"]);
    assert!(tokenizer(json!({})).template().unwrap_err().to_string().contains("no chat template"));
}

#[test]
fn text_streams_in_whole_characters_up_to_a_stop() {
    let (tokenizer, model) = (chatty(), Constant::new(&[1.0; VOCAB]));
    let engine = Engine::new(Arc::new(model), EngineOptions::new()).unwrap();
    let check = |ids: Vec<u32>, stops: &[&str], expected: &[&str], finish| {
        let (prompt, options) = (bytes("é"), scripted(ids).stop_tokens(&[END, b'!'.into()]));
        let stream = TextStream::new(engine.submit(&prompt, options).unwrap(), &tokenizer);
        let mut stream = stream.after(&prompt).stop_strings(stops);
        assert_eq!(stream.by_ref().map(|piece| piece.unwrap().text).collect::<Vec<_>>(), expected);
        assert_eq!(stream.finish(), Some(finish));
    };
    check(bytes("é😀x"), &[], &["", "é", "", "", "", "😀", "x"], Finish::Length);
    check(vec![SPACE_A, START, SPACE_A, END, SPACE_A], &[], &[" a", "", " a", ""], Finish::Stop);
    check(bytes(b"x\xc3"), &[], &["x", "\u{fffd}"], Finish::Length);
    check([bytes(b"x\xff"), vec![SPACE_A]].concat(), &[], &["x", "", "\u{fffd} a"], Finish::Length);
    check(bytes("xxyxéz"), &["", "xé", "xyz"], &["", "x", "", "xy", "", ""], Finish::Stop);
    check(bytes("x!y"), &["xy"], &["", "x"], Finish::Stop);
}

#[test]
fn a_chat_keeps_its_messages_and_its_cache_between_turns() {
    let model = Llama::new(LlamaConfig::new().layers(1).width(8).heads(2).hidden(8).vocab(VOCAB).context(99));
    let (engine, tokenizer) =
        (Engine::new(Arc::new(model.to(Device::best())), EngineOptions::new()).unwrap(), chatty());
    let (mut chat, answer) = (Chat::new(&engine, &tokenizer), "x".repeat(30));
    let reply = chat.say("Hi", scripted([bytes(&answer), vec![END, SPACE_A]].concat())).unwrap();
    assert_eq!(reply.text().unwrap(), answer);
    let first_turn = [message("user", "Hi"), message("assistant", &answer)];
    assert!(chat.say(&answer.repeat(4), tokens(1)).is_err());
    assert_eq!(chat.messages, first_turn);

    let mut reply = chat.say("Go", scripted(bytes("yz"))).unwrap();
    assert_eq!((reply.next().unwrap().unwrap().text.as_str(), reply.cached_tokens()), ("y", 48));
    drop(reply);
    assert_eq!(chat.messages[2..], [message("user", "Go"), message("assistant", "y")]);
}

/// A file with no tensors.
fn from_gguf(fields: &Value) -> Result<Tokenizer> {
    fn encoded(value: &Value) -> (u32, Vec<u8>) {
        match value {
            Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
            Value::Array(items) => {
                let head = [&encoded(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
                (9, head.into_iter().chain(items.iter().flat_map(|item| encoded(item).1)).collect())
            }
            number => (11, number.as_i64().unwrap().to_le_bytes().into()),
        }
    }
    let fields = fields.as_object().unwrap();
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(fields.len() as u64).to_le_bytes()].concat();
    for (key, value) in fields {
        let (kind, value) = encoded(value);
        bytes.extend([encoded(&format!("tokenizer.{key}").into()).1, kind.to_le_bytes().into(), value].concat());
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Tokenizer::from_pretrained(file)
}

#[test]
fn a_gguf_file_gives_its_tokenizer_and_template() {
    let kinds = [vec![6; 256], vec![3, 3, 1, 1, 1, 1, 1]].concat();
    let pieces = json!({
        "ggml.model": "llama", "ggml.tokens": vocabulary(), "ggml.token_type": kinds, "chat_template": TEMPLATE,
        "ggml.scores": Vec::from_iter(0..VOCAB), "ggml.bos_token_id": START, "ggml.eos_token_id": END,
    });
    let tokenizer = from_gguf(&pieces).unwrap();
    // `ab` has a better score than `▁a`.
    let ids = [START, 258, 262, SPACE_A, 0xc3, 0xa9, END];
    assert_eq!(tokenizer.encode("ab aé</s>").unwrap(), ids);
    assert_eq!((tokenizer.decode(&ids).unwrap(), tokenizer.token_text(SPACE_A)), ("ab aé".into(), " a".into()));
    assert_eq!(tokenizer.template().unwrap().render(&[], &[]).unwrap(), "<s>assistant: ");
    assert_eq!(
        (tokenizer.encode_chat(&[], &[]).unwrap()[..2].to_vec(), tokenizer.stop_tokens()),
        (vec![START, SPACE_A], &[END][..])
    );

    let bytes = json!({
        "ggml.model": "gpt2", "ggml.pre": "qwen2", "ggml.tokens": ["a", "1", "Ġ", "Ġa", "11"], "ggml.merges": ["Ġ a", "1 1"],
    });
    let with = |fields: &Value, key: &str, value: Value| {
        let mut fields = fields.clone();
        fields[key] = value;
        from_gguf(&fields)
    };
    for (name, ids) in [("qwen2", &[0, 3, 1, 1][..]), ("llama-bpe", &[0, 3, 4])] {
        let tokenizer = with(&bytes, "ggml.pre", name.into()).unwrap();
        assert_eq!((tokenizer.encode("a a11").unwrap(), tokenizer.decode(ids).unwrap()), (ids.into(), "a a11".into()));
    }
    let refusals = [
        (with(&bytes, "ggml.pre", "bloom".into()), "bloom"),
        (with(&bytes, "ggml.model", "bert".into()), "bert"),
        (with(&bytes, "ggml.merges", json!(["Ġa Ġa"])), "makes no token"),
        (with(&pieces, "ggml.scores", json!([1])), "scores has 1 items"),
    ];
    for (result, cause) in refusals {
        assert!(result.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{result:?}");
    }
}

/// `SUITE_VOCABULARIES` lists files such as llama.cpp's `models/ggml-vocab-qwen2.gguf`, with texts and tokens beside them.
#[test]
#[ignore = "it needs published vocabularies"]
fn published_vocabularies_give_their_own_tokens() {
    for path in std::env::var("SUITE_VOCABULARIES").unwrap().split(',') {
        let tokenizer = Tokenizer::from_pretrained(path).unwrap();
        let ([texts, lists], start) = (
            ["inp", "out"].map(|end| fs::read_to_string(format!("{path}.{end}")).unwrap()),
            tokenizer.encode("").unwrap(),
        );
        for (text, list) in texts.split("\n__ggml_vocab_test__\n").zip(lists.lines()) {
            let ids: Vec<u32> = list.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text).unwrap(), [&start[..], &ids].concat(), "{path}: {text:?}");
            assert_eq!(tokenizer.decode(&ids).unwrap(), text, "{path}");
        }
        println!("{path}: {} texts", lists.lines().count());
    }
}

/// `SUITE_CHAT` names the file that `scripts/chat_reference.py` wrote.
#[test]
#[ignore = "it needs published templates"]
fn published_templates_give_the_text_of_transformers() {
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(std::env::var("SUITE_CHAT").unwrap()).unwrap()).unwrap();
    let differs = |case: &&Value| {
        let variables = case["variables"].as_object().unwrap().iter().map(|(name, x)| (name.as_str(), x.clone()));
        let text = ChatTemplate::new(case["template"].as_str().unwrap())
            .and_then(|template| template.render(case["messages"].as_array().unwrap(), &variables.collect::<Vec<_>>()));
        let is_same = text.as_deref().ok() == case["text"].as_str();
        if !is_same {
            println!("{}\n  ours: {text:?}\n  theirs: {}", case["name"], case["text"]);
        }
        !is_same
    };
    assert!(!cases.is_empty());
    assert_eq!(cases.iter().filter(differs).count(), 0, "of {}", cases.len());
}
