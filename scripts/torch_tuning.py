#!/usr/bin/env python3
"""A fine-tuning step of transformers' own models, with the modes and fields of torch_bench.py.

Each run saves its seeded model as target/tuning/NAME, for `bench fine-tune --pretrained`. The CPU gets two layers.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch_bench import Setup, Step, main


def tuned(setup: Setup, name: str, model: Any, **batch: Tensor) -> Step:  # noqa: ANN401
    model.save_pretrained(Path("target/tuning") / name)
    model.train().config.use_cache = False
    return setup.training(model, lambda: model(**batch).loss, setup.adamw(model, 1e-4, 0.01), bf16=True)


def tokens(setup: Setup, batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, length) if setup.gpu else (2, length // 8))


def mask(ids: Tensor) -> Tensor:
    """Lengths fall evenly from the whole to a half."""
    batch, length = ids.shape
    return (torch.arange(length) < length - torch.arange(batch)[:, None] * length // (2 * batch)).long()


def bert(setup: Setup) -> Step:
    config, ids = transformers.BertConfig(num_hidden_layers=12 if setup.gpu else 2), tokens(setup, 32, 256)
    model, labels = transformers.BertForSequenceClassification(config), torch.randint(2, (len(ids),))
    return tuned(setup, "bert", model, input_ids=ids, attention_mask=mask(ids), labels=labels)


def t5(setup: Setup) -> Step:
    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12 if setup.gpu else 2}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config), tokens(setup, 16, 512)
    return tuned(setup, "t5", model, input_ids=ids, attention_mask=mask(ids), labels=tokens(setup, 16, 128))


def whisper(setup: Setup) -> Step:
    side = {"layers": 12 if setup.gpu else 2, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{name}_{key}": size for name in ["encoder", "decoder"] for key, size in side.items()}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=768, **sizes))
    labels = tokens(setup, 8, 128)
    return tuned(setup, "whisper", model, input_features=torch.randn(len(labels), 80, 3000), labels=labels)


def qwen3(setup: Setup) -> Step:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(num_hidden_layers=28 if setup.gpu else 2, tie_word_embeddings=True, **sizes)
    ids = tokens(setup, 8, 1024)
    return tuned(setup, "qwen3", transformers.Qwen3ForCausalLM(config), input_ids=ids, labels=ids)


if __name__ == "__main__":
    main([bert, t5, whisper, qwen3], __doc__)
