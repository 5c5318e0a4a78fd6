//! What comes before and after a network: images, sounds and pooling. `scripts/preparing_reference.py` writes the results.

use super::{families::FAMILIES, *};
use crate::support::*;
use oxyfuse::models::*;
use serde_json::Value;
use std::fs;
use tempfile::TempDir;

/// For each case of a kind: a folder with the files that it names, over those of any `base`; and its results.
fn cases(kind: &str) -> Vec<(TempDir, Tensor)> {
    let cases: Value = serde_json::from_slice(&fs::read(format!("{FIXTURES}/preparing.json")).unwrap()).unwrap();
    let results = load_tensors(format!("{FIXTURES}/preparing.safetensors")).unwrap();
    let case = |(number, case): (usize, &Value)| {
        let folder = tempfile::tempdir().unwrap();
        for entry in case["base"]
            .as_str()
            .into_iter()
            .flat_map(|base| fs::read_dir(format!("{FAMILIES}/{base}")).unwrap())
            .flatten()
        {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        for (name, contents) in case["files"].as_object().unwrap() {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let weight = |(name, shape): (&String, &Value)| {
                (name.clone(), wave(&serde_json::from_value::<Vec<usize>>(shape.clone()).unwrap(), 0))
            };
            match name.ends_with(".json") {
                true => fs::write(path, contents.to_string()).unwrap(),
                false => save_tensors(&contents.as_object().unwrap().iter().map(weight).collect(), path).unwrap(),
            }
        }
        (folder, results[&format!("{kind}.{number}")].clone())
    };
    cases[kind].as_array().unwrap().iter().enumerate().map(case).collect()
}

#[test]
fn images_get_the_very_pixels_of_transformers_and_timm() {
    let images =
        [[37, 53], [9, 5]].map(|[height, width]| ((wave(&[3, height, width], 0) + 1.0) * 127.0).to_dtype(DType::U8));
    for (folder, expected) in cases("images") {
        let processor = ImageProcessor::from_pretrained(&folder).unwrap();
        assert_same(
            &Tensor::cat(&images.each_ref().map(|image| processor.apply(image).flatten(0, -1)), 0),
            &expected,
            1e-5,
        );
    }
}

#[test]
fn texts_get_the_vectors_of_sentence_transformers_in_any_batch_and_after_saving() {
    let texts = [vec![7, 8, 9], vec![10, 6, 12, 20, 7], vec![15]];
    for (folder, expected) in cases("sentences") {
        let (model, saved) =
            (SentenceEncoder::from_pretrained_with(&folder, on_best()).unwrap(), tempfile::tempdir().unwrap());
        assert_same(&model.embed(&texts).unwrap(), &expected, 1e-5);
        model.save_pretrained(&saved).unwrap();
        assert_same(
            &SentenceEncoder::from_pretrained(&saved).unwrap().embed(&texts[2..]).unwrap(),
            &expected.slice(2..),
            1e-5,
        );
        for (text, cause) in [(vec![], "has 0 tokens"), (vec![1; 99], "has 99 tokens"), (vec![23], "has the id 23")] {
            assert!(model.embed(&[text]).unwrap_err().to_string().contains(cause));
        }
    }
}

#[test]
fn a_sound_of_several_windows_gets_the_words_of_transformers() {
    for (folder, expected) in cases("sounds") {
        let model = Whisper::from_pretrained_with(&folder, on_best()).unwrap();
        let segments = model.transcribe(&wave(&[700], 0).to_vec(), TranscribeOptions::new()).unwrap();
        assert!(segments.len() > 2 && segments.is_sorted_by(|a, b| a.start <= b.start));
        assert_eq!(Vec::from_iter(segments.into_iter().flat_map(|segment| segment.tokens)), expected.to_data::<u32>());
        let refusal = |samples: &[f32], options| model.transcribe(samples, options).unwrap_err().to_string();
        assert!(refusal(&[0.0, f32::NAN], TranscribeOptions::new()).contains("sample 1 is NaN"));
        assert!(refusal(&[0.0], TranscribeOptions::new().language("xx")).contains("no token for \"xx\""));
    }
}

#[test]
fn training_drops_layers_and_hides_spans_of_sound_and_eval_does_not() {
    for (key, value) in [("decoder_layerdrop", Value::from(1.0)), ("apply_spec_augment", true.into())] {
        let (folder, _) = cases("sounds").remove(0);
        let [features, ids] = [wave(&[2, 4, 10], 0), Tensor::full([2, 3], 7)].map(|x| x.to(Device::best()));
        let plain = AutoSeq2Seq::from_pretrained_with(&folder, on_best()).unwrap().forward_with(&features, &ids);
        super::folders::edit(&folder.path().join("config.json"), |config| {
            (config[key], config["mask_time_length"]) = (value, 3.into())
        });
        let model = AutoSeq2Seq::from_pretrained_with(&folder, on_best()).unwrap();
        assert_same(&model.forward_with(&features, &ids), &plain, 1e-6);
        model.train();
        assert!((model.forward_with(&features, &ids) - plain).abs().max().item() > 1e-4);
    }
}
