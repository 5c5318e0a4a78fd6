//! Whole architectures, to load from a folder in the Hugging Face layout, to train, and to save in that layout again.
//!
//! | Type | For |
//! |---|---|
//! | [`AutoLanguageModel`] | Predicting the next token: GPT-2, Llama, Mistral, Qwen, Gemma, Phi-3, Mixtral |
//! | [`AutoTextModel`] | Labelling texts or tokens: BERT, RoBERTa, XLM-R, DistilBERT, and those decoders |
//! | [`SentenceEncoder`] | A vector for each text, as in sentence-transformers |
//! | [`AutoSeq2Seq`], [`Whisper`] | T5 and Whisper |
//! | [`AutoImageModel`], [`Clip`] | ViT, DINOv2, CLIP, ConvNeXt, ResNet |
//! | [`Gpt2`], [`Llama`], [`ResNet`] | Training from scratch |

mod activation;
mod decoder;
mod image;
mod inputs;
mod parts;
mod pretrained;
mod seq2seq;
mod text;
mod transformer;
mod vocabulary;

pub use decoder::{AutoLanguageModel, Gpt2, Gpt2Config, Llama, LlamaConfig};
pub use image::{AutoImageModel, Clip, ImageProcessor, ResNet, ResNetConfig};
pub use inputs::Inputs;
pub use pretrained::{ModelConfig, PretrainedOptions};
pub use seq2seq::{AutoSeq2Seq, Segment, TranscribeOptions, Whisper};
pub use text::{AutoTextModel, Head, SentenceEncoder};

#[cfg(feature = "hub")]
pub(crate) use {
    pretrained::{
        CONFIG_FILE, GENERATION_FILE, MODULES_FILE, PREPROCESSOR_FILE, TOKENIZER_FILES, WEIGHTS_FILES, is_index,
        named_weights, shard_names,
    },
    text::sentence_files,
};
