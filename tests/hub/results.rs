//! Published models from a text, an image or a sound to the result, against what `scripts/published_reference.py` writes.
//! `RESULTS_REFERENCE` names another file than the fixture.

#[path = "../../examples/pretrained/source.rs"]
mod source;
#[path = "../../examples/pretrained/text.rs"]
mod text;

use crate::{models::*, published::load_within_bounds, support::*};
use oxyfuse::{models::*, prelude::*};
use std::path::PathBuf;

const TEXTS: [&str; 2] = ["Translate to German: Ada Lovelace wrote her notes in London, in 1843.", "What a dull film."];

fn reference() -> StateDict {
    load_tensors(std::env::var("RESULTS_REFERENCE").unwrap_or(format!("{FIXTURES}/results.safetensors"))).unwrap()
}

fn check(name: &str, output: &Tensor) {
    let (reference, all) = (reference(), output.flatten(0, -1).to(Device::Cpu));
    let kept = all.slice((..).by(all.numel() as i64 / reference["kept"].item() as i64 + 1));
    assert_eq!(kept.shape(), reference[name].shape());
    let error = (&kept - &reference[name]).abs().max().item();
    println!("{name}: {} numbers are within {error:.1e}", kept.numel());
    assert!(error < 1e-3);
}

fn folder(name: &str) -> PathBuf {
    source::locate(name).unwrap()
}

fn encoded(name: &str) -> Vec<Vec<u32>> {
    text::encode(&text::open_tokenizer(&folder(name), None).unwrap(), &TEXTS).unwrap()
}

fn check_text_model(name: &str) {
    alone(&[], || {
        let (model, texts) = (load_within_bounds(name, |folder| AutoTextModel::from_pretrained(folder)), encoded(name));
        let logits = no_grad(|| model.forward_with(Inputs::padded(&texts, model.padding_token()).to(Device::best())));
        let unpadded = || Vec::from_iter(texts.iter().enumerate().map(|(row, ids)| logits.slice((row, ..ids.len()))));
        check(name, &if model.head() == Head::Sequence { logits.clone() } else { Tensor::cat(&unpadded(), 0) });
    });
}

fn check_image_model(name: &str) {
    alone(&[], || {
        let model = load_within_bounds(name, |folder| AutoImageModel::from_pretrained(folder));
        let file = image::open("tests/fixtures/images/dogs/palette.png").unwrap().into_rgb8();
        let shape = [file.height() as usize, file.width() as usize, 3];
        let images =
            [((wave(&[301, 417, 3], 0) + 1.0) * 127.0).to_dtype(DType::U8), Tensor::from_data(file.into_raw(), shape)];
        let processor = ImageProcessor::from_pretrained(folder(name)).unwrap();
        let images = Tensor::stack(&images.map(|image| processor.apply(&image.permute((2, 0, 1)))), 0);
        check(name, &no_grad(|| model.forward(&images.to(Device::best()))));
    });
}

#[test]
#[ignore = "downloads 90 MB"]
fn minilm_matches_sentence_transformers() {
    let name = "sentence-transformers/all-MiniLM-L6-v2";
    alone(&[], || {
        let model = load_within_bounds(name, |folder| SentenceEncoder::from_pretrained(folder));
        check(name, &model.embed(&encoded(name)).unwrap());
    });
}

#[test]
#[ignore = "downloads 430 MB"]
fn bert_for_names_matches_transformers() {
    check_text_model("dslim/bert-base-NER");
}

#[test]
#[ignore = "downloads 270 MB"]
fn distilbert_for_sentiment_matches_transformers() {
    check_text_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english");
}

#[test]
#[ignore = "downloads 500 MB"]
fn roberta_matches_transformers() {
    check_text_model("FacebookAI/roberta-base");
}

#[test]
#[ignore = "downloads 310 MB"]
fn flan_t5_matches_transformers() {
    let name = "google/flan-t5-small";
    alone(&[], || {
        let model = load_within_bounds(name, |folder| AutoSeq2Seq::from_pretrained(folder));
        let (source, tokens) =
            (Inputs::padded(&encoded(name), 0).to(Device::best()), &reference()[&format!("{name}.tokens")]);
        check(name, &no_grad(|| model.forward_with(&source, &tokens.to(Device::best()))));
        let unpadded = tokens.unbind(0).into_iter().map(|row| row.index_mask(&row.ne(0)).to_data::<u32>());
        assert_eq!(model.generate(&source, GenerateOptions::new(32)).unwrap(), Vec::from_iter(unpadded));
    });
}

#[test]
#[ignore = "downloads 150 MB"]
fn whisper_matches_transformers() {
    let name = "openai/whisper-tiny";
    alone(&[], || {
        let (model, sound) =
            (load_within_bounds(name, |folder| Whisper::from_pretrained(folder)), wave(&[1, 50_000], 0) / 4.0);
        let prompt = vector(&[50258i64, 50259, 50359, 50363]).unsqueeze(0);
        check(name, &no_grad(|| model.forward_with(&model.log_mel(&sound.to(Device::best())), &prompt)));
        let segments = model.transcribe(&sound.to_vec(), TranscribeOptions::new()).unwrap();
        let tokens = Vec::from_iter(segments.into_iter().flat_map(|segment| segment.tokens));
        assert_eq!(tokens, reference()[&format!("{name}.tokens")].to_data::<u32>());
    });
}

#[test]
#[ignore = "downloads 350 MB"]
fn vit_matches_transformers() {
    check_image_model("google/vit-base-patch16-224");
}

#[test]
#[ignore = "downloads 90 MB"]
fn dinov2_matches_transformers() {
    check_image_model("facebook/dinov2-small");
}

#[test]
#[ignore = "downloads 100 MB"]
fn microsofts_resnet_matches_transformers() {
    check_image_model("microsoft/resnet-50");
}
