//! A published model's tokenizer.

use super::source::{read_json, read_text};
use anyhow::{Context, Error, Result, anyhow};
use std::path::Path;
use tokenizers::{
    AddedToken, Tokenizer, TruncationParams, models::wordpiece::WordPiece, normalizers::BertNormalizer,
    pre_tokenizers::bert::BertPreTokenizer, processors::bert::BertProcessing,
};

/// From `tokenizer.json`, or else from the `vocab.txt` of an older BERT. It cuts each text to the `longest`, and pads none.
pub fn open_tokenizer(folder: &Path, longest: Option<usize>) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut tokenizer = match path.exists() || !folder.join("vocab.txt").exists() {
        true => read_text(&path)?.parse().map_err(|error| anyhow!("{}: {error}", path.display()))?,
        false => word_pieces(folder).with_context(|| format!("{}: vocab.txt is unusable", folder.display()))?,
    };
    let truncation = longest.map(|max_length| TruncationParams { max_length, ..TruncationParams::default() });
    tokenizer.with_padding(None).with_truncation(truncation).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

fn word_pieces(folder: &Path) -> Result<Tokenizer> {
    let pieces = WordPiece::read_bytes(read_text(&folder.join("vocab.txt"))?.as_bytes()).map_err(Error::from_boxed)?;
    let mark =
        |name: &str| pieces.get(name).map(|&id| (name.to_owned(), id)).with_context(|| format!("it has no {name}"));
    let marks = BertProcessing::new(mark("[SEP]")?, mark("[CLS]")?);
    let path = folder.join("tokenizer_config.json");
    let settings = path.exists().then(|| read_json(&path)).transpose()?.unwrap_or_default();
    let is_on = |key: &str| settings[key] != false;
    let normalizer = BertNormalizer::new(
        true,
        is_on("tokenize_chinese_chars"),
        settings["strip_accents"].as_bool(),
        is_on("do_lower_case"),
    );

    let mut tokenizer = Tokenizer::new(WordPiece::builder().vocab(pieces).build().map_err(Error::from_boxed)?);
    tokenizer.with_normalizer(Some(normalizer)).map_err(Error::from_boxed)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(marks));
    let special = ["[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"].map(|name| AddedToken::from(name, true));
    tokenizer.add_special_tokens(special).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, texts: &[&str]) -> Result<Vec<Vec<u32>>> {
    let encodings = tokenizer.encode_batch_fast(texts.to_vec(), true).map_err(Error::from_boxed)?;
    Ok(encodings.iter().map(|encoding| encoding.get_ids().to_vec()).collect())
}
