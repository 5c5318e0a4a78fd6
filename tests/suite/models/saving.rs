//! Writing a model's folder, and changing its head first.

use super::{families::FAMILIES, folders::copy_of, *};
use crate::support::*;
use oxyfuse::models::*;
use std::{fs, path::Path};

fn files(folder: &Path) -> Vec<String> {
    let mut names =
        Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn ids() -> Tensor {
    Tensor::from_data(vec![7i64, 9, 8, 11, 6, 12], [2, 3])
}

#[test]
fn a_folder_is_replaced_whole_and_keeps_no_outdated_weights() {
    let (source, folder) = (copy_of("llama"), tempfile::tempdir().unwrap());
    fs::write(source.path().join("tokenizer.json"), "{}").unwrap();
    let model = AutoLanguageModel::from_pretrained(&source).unwrap();
    for target in [source.path(), folder.path()] {
        model.save_pretrained(target).unwrap();
        assert_eq!(files(target), ["config.json", "model.safetensors", "tokenizer.json"]);
    }
    model.parameters()[1].set(model.parameters()[1].tensor() * 2.0);
    model.save_pretrained_in_shards(&folder, 4000).unwrap();
    assert!(files(folder.path()).len() > 4 && !folder.path().join("model.safetensors").exists());
    let (logits, written) = (model.forward(&ids()), files(folder.path()));
    assert_same(&Llama::from_pretrained(&folder).unwrap().forward(&ids()), &logits, 0.0);

    model.parameters()[1].set(model.parameters()[1].tensor() * f64::NAN);
    assert!(model.save_pretrained(&folder).unwrap_err().to_string().contains("has become NaN"));
    assert_eq!(files(folder.path()), written);
    assert_same(&Llama::from_pretrained(&folder).unwrap().forward(&ids()), &logits, 0.0);
}

#[test]
fn a_model_from_scratch_is_saved_with_its_adapters_beside_it() {
    let (model, folder) =
        (Gpt2::new(Gpt2Config::new().layers(1).heads(2).width(8).vocab(20).context(4)), tempfile::tempdir().unwrap());
    let lora = Lora::attach(&model, LoraOptions::new(2));
    lora.parameters().iter().for_each(|matrix| matrix.set(wave(matrix.tensor().shape(), 3)));
    model.save_pretrained(&folder).unwrap();
    assert_same(&AutoLanguageModel::from_pretrained(&folder).unwrap().forward(&ids()), &model.forward(&ids()), 1e-6);
    lora.merge();
    assert!(model.save_pretrained(&folder).unwrap_err().to_string().contains("it holds an adapter"));
}

#[test]
fn a_grown_vocabulary_keeps_the_logits_of_the_known_tokens() {
    for name in ["llama", "llama3"] {
        let (mut model, folder) =
            (AutoLanguageModel::from_pretrained(format!("{FIXTURES}/{name}")).unwrap(), tempfile::tempdir().unwrap());
        let before = model.forward(&ids());
        model.grow_vocabulary(before.size(2) + 3);
        model.save_pretrained(&folder).unwrap();
        let after = AutoLanguageModel::from_pretrained(&folder).unwrap().forward(&ids());
        assert_same(&after, &Tensor::cat(&[&before, &before.mean_keepdim(2).expand([2, 3, 3])], 2), 1e-5);
    }
}

#[test]
fn each_encoder_takes_each_head_and_opens_again_with_it() {
    let heads = [
        (Head::Sequence, 2, &[2, 2][..]),
        (Head::MaskedWords, 0, &[2, 3, 23]),
        (Head::Answers, 0, &[2, 3, 2]),
        (Head::None, 0, &[2, 3, 8]),
    ];
    for family in ["bert", "roberta", "distilbert"] {
        let mut model = AutoTextModel::from_pretrained(format!("{FAMILIES}/text-{family}-0")).unwrap();
        for (head, count, shape) in heads {
            let (labels, folder) = (&["ja", "nein"][..count], tempfile::tempdir().unwrap());
            model = model.with_head(head, labels).unwrap();
            model.save_pretrained(&folder).unwrap();
            let (again, output) = (AutoTextModel::from_pretrained(&folder).unwrap(), model.forward(&ids()));
            assert!(again.head() == head && again.config().labels() == labels && output.shape() == shape);
            assert_same(&again.forward(&ids()), &output, 0.0);
        }
    }
}

#[test]
fn the_error_for_an_unknown_architecture_lists_the_known_ones() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), r#"{"model_type": "mamba"}"#).unwrap();
    for (error, known) in [
        (AutoLanguageModel::from_pretrained(&folder).unwrap_err(), "qwen3_moe"),
        (AutoTextModel::from_pretrained(&folder).unwrap_err(), "xlm-roberta"),
        (AutoSeq2Seq::from_pretrained(&folder).unwrap_err(), "whisper"),
        (AutoImageModel::from_pretrained(&folder).unwrap_err(), "convnext"),
    ] {
        assert!(error.to_string().contains("model_type is \"mamba\"") && error.to_string().contains(known), "{error}");
    }
}

#[test]
fn another_models_tokenizer_and_settings_do_not_outlast_it() {
    let (sources, folder) = (["llama", "gpt2"].map(copy_of), tempfile::tempdir().unwrap());
    let tools = "additional_chat_templates/tool_use.jinja";
    fs::create_dir(sources[1].path().join("additional_chat_templates")).unwrap();
    let _ = fs::remove_file(sources[1].path().join("generation_config.json"));
    let own = [["tokenizer.json", "vocab.txt", "generation_config.json"], ["tokenizer.json", "merges.txt", tools]];
    for (at, source) in sources.iter().enumerate() {
        own[at].iter().for_each(|name| fs::write(source.path().join(name), format!("{{\"own\": {at}}}")).unwrap());
        AutoLanguageModel::from_pretrained(source).unwrap().save_pretrained(&folder).unwrap();
    }
    let wanted = ["additional_chat_templates", "config.json", "merges.txt", "model.safetensors", "tokenizer.json"];
    assert_eq!(files(folder.path()), wanted);
    own[1].iter().for_each(|name| assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), "{\"own\": 1}"));

    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [1, 2, 3]}"#).unwrap();
    let from_gguf = AutoLanguageModel::from_pretrained("tests/fixtures/quantized/qwen3.gguf").unwrap();
    from_gguf.save_pretrained(&folder).unwrap();
    assert_eq!(AutoLanguageModel::from_pretrained(&folder).unwrap().stop_tokens(), from_gguf.stop_tokens());
}

#[test]
fn a_language_model_embeds_by_its_last_token_from_any_file_and_once_saved() {
    for source in [&format!("{FIXTURES}/llama"), "tests/fixtures/quantized/qwen3.gguf"] {
        let (model, folder) = (SentenceEncoder::from_pretrained(source).unwrap(), tempfile::tempdir().unwrap());
        let last = model.hidden_states(&ids()).pop().unwrap().select(1, -1);
        model.save_pretrained(&folder).unwrap();
        for model in [model, SentenceEncoder::from_pretrained(&folder).unwrap()] {
            assert_same(&model.forward(&ids()), &last, 1e-5);
        }
    }
}

#[test]
fn an_adapter_on_a_pooler_that_the_head_ignores_opens_again() {
    let model = AutoTextModel::from_pretrained(format!("{FAMILIES}/text-bert-0")).unwrap();
    let model = model.with_head(Head::Sequence, &["a", "b"]).unwrap().with_head(Head::Tokens, &["a", "b"]).unwrap();
    let (_lora, folder) = (Lora::attach(&model, LoraOptions::new(2)), tempfile::tempdir().unwrap());
    model.save_pretrained(&folder).unwrap();
    assert_same(&AutoTextModel::from_pretrained(&folder).unwrap().forward(&ids()), &model.forward(&ids()), 1e-5);
}
