//! The families of decoders, with what `transformers` assumes for the keys that a file leaves out.

use crate::models::pretrained::Family;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::models) enum Kind {
    Gpt2,
    Llama,
    Mistral,
    Mixtral,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma2,
    Gemma3,
}

/// Llama's, which the others share unless they say otherwise.
pub(super) const USUAL: &str = r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "rope_theta": 1e4, "attention_dropout": 0, "tie_word_embeddings": false}"#;

const MISTRAL: &str = r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096}"#;

const GEMMA3: &str = r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072, "pad_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": true,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
    "rope_local_base_freq": 1e4}"#;

pub(in crate::models) const FAMILIES: &[Family<Kind>] = &[
    Family {
        model_type: "gpt2",
        class: "GPT2",
        kind: Kind::Gpt2,
        defaults: r#"{"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768,
            "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "embd_pdrop": 0.1, "attn_pdrop": 0.1,
            "resid_pdrop": 0.1, "tie_word_embeddings": true}"#,
    },
    Family { model_type: "llama", class: "Llama", kind: Kind::Llama, defaults: "{}" },
    Family { model_type: "mistral", class: "Mistral", kind: Kind::Mistral, defaults: MISTRAL },
    Family { model_type: "ministral", class: "Ministral", kind: Kind::Mistral, defaults: MISTRAL },
    Family {
        model_type: "mixtral",
        class: "Mixtral",
        kind: Kind::Mixtral,
        defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}"#,
    },
    Family {
        model_type: "phi3",
        class: "Phi3",
        kind: Kind::Phi3,
        defaults: r#"{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "pad_token_id": 32000,
            "eos_token_id": 32000}"#,
    },
    Family {
        model_type: "qwen2",
        class: "Qwen2",
        kind: Kind::Qwen2,
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    },
    Family {
        model_type: "qwen3",
        class: "Qwen3",
        kind: Kind::Qwen3,
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
            "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3Moe",
        kind: Kind::Qwen3Moe,
        defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": 128,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1}"#,
    },
    Family {
        model_type: "gemma2",
        class: "Gemma2",
        kind: Kind::Gemma2,
        defaults: r#"{"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
            "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0, "eos_token_id": 1, "sliding_window": 4096,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "final_logit_softcapping": 30,
            "attn_logit_softcapping": 50}"#,
    },
    Family { model_type: "gemma3_text", class: "Gemma3", kind: Kind::Gemma3, defaults: GEMMA3 },
    // Its text model is taken, and its vision tower passed over.
    Family { model_type: "gemma3", class: "Gemma3", kind: Kind::Gemma3, defaults: GEMMA3 },
];
