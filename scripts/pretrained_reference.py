#!/usr/bin/env python3
"""Writes what `transformers` and `timm` compute, for the tests of `oxyfuse::models`.

`small` writes tests/fixtures/pretrained/: seeded models as `save_pretrained` lays them out, and their logits and
generated tokens in expected.safetensors. `published` downloads five models and writes their logits and greedy tokens,
but none of their weights. It needs `torch`, `transformers` and `timm`.
"""

import argparse
import math
import shutil
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

FIXTURES = Path(__file__).parent.parent / "tests/fixtures/pretrained"
VOCAB, STOPS = 29, [6, 8]
PROMPT = [3, 14, 15, 9, 26]
SEARCHES: dict[str, dict[str, object]] = {
    "greedy": {},
    "penalty": {"repetition_penalty": 1.5},
    "beams": {"num_beams": 3},
    "beams_stop": {"num_beams": 4, "eos_token_id": STOPS, "length_penalty": 0.5},
    "beams_long": {"num_beams": 3, "eos_token_id": STOPS, "length_penalty": 2.0},
    "beams_penalty": {"num_beams": 2, "repetition_penalty": 1.5},
}
LANGUAGE_MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
IMAGE_MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
TEXT = "The history of the printing press begins in the fifteenth century, when"


def wave(shape: list[int], phase: int) -> Tensor:
    """Numbers within ±1 that the tests compute too, so that large inputs need not be stored."""
    steps = torch.arange(math.prod(shape), dtype=torch.int64)
    return (((steps * steps + 7919 * phase) % 10007).double() / 5003 - 1).float().view(shape)


def new_tokens(model: nn.Module, ids: Tensor, count: int, **options: object) -> Tensor:
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return output[0, ids.shape[1] :].clone()


def small_language_model(name: str, config: object, dtype: torch.dtype, shard_bytes: int) -> dict[str, Tensor]:
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        # No weight stays at zero or one, where a mistake in its use would not show.
        is_gain = parameter.dim() == 1 and key.endswith("weight")
        nn.init.normal_(parameter, mean=float(is_gain), std=0.3)
    model.to(dtype).save_pretrained(FIXTURES / name, max_shard_size=shard_bytes)
    (FIXTURES / name / "generation_config.json").unlink()

    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=torch.float32)
    ids, prompt = torch.randint(VOCAB, (2, 20)), torch.tensor([PROMPT])
    expected = {"ids": ids, "logits": model(ids).logits}
    expected |= {search: new_tokens(model, prompt, 12, **options) for search, options in SEARCHES.items()}
    return {f"{name}.{key}": value for key, value in expected.items()}


def small_resnet(name: str) -> dict[str, Tensor]:
    model = timm.create_model(name, num_classes=10).eval()
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            noise = wave(list(value.shape), sum(key.encode()))
            is_gain = value.dim() == 1 and key.endswith(("weight", "running_var"))
            value.copy_(noise * (3 / value[0].numel()) ** 0.5 if value.dim() > 1 else noise * 0.3 + float(is_gain))
    images = wave([2, 3, 40, 36], 0)
    expected = {f"{name}.logits": model(images), f"{name}.tensors": torch.tensor(len(model.state_dict()))}
    return expected | {f"{name}.training_logits": model.double().train()(images.double()).float()}


def small() -> dict[str, Tensor]:
    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    gpt2 = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=16, n_inner=24, n_positions=40, layer_norm_epsilon=0.01, **shared
    )
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4} | shared
    llama = transformers.LlamaConfig(
        num_key_value_heads=2,
        tie_word_embeddings=True,
        max_position_embeddings=600,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        rms_norm_eps=0.01,
        **sizes,
    )
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    llama3 = transformers.LlamaConfig(
        num_key_value_heads=1,
        head_dim=8,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "llama3", "rope_theta": 100.0} | scaling,
        **sizes,
    )
    for name in ("gpt2", "llama", "llama3"):
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    return (
        small_language_model("gpt2", gpt2, torch.float32, 10**6)
        | small_language_model("llama", llama, torch.bfloat16, 6000)
        | small_language_model("llama3", llama3, torch.float16, 10**6)
        | small_resnet("resnet18")
        | small_resnet("resnet50")
    )


def published(stride: int) -> dict[str, Tensor]:
    expected = {"stride": torch.tensor(stride)}
    for name in LANGUAGE_MODELS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        expected[f"{name}.ids"] = ids
        expected[f"{name}.logits"] = model(ids).logits.flatten()[::stride].clone()
        expected[f"{name}.greedy"] = new_tokens(model, ids, 32)
    for name in IMAGE_MODELS:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        expected[f"{name}.logits"] = model(wave([1, 3, 224, 224], 0))
    return expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", choices=["small", "published"])
    parser.add_argument("--stride", type=int, default=499, help="keep one in so many of a language model's logits")
    parser.add_argument("--out", type=Path, help="in place of the fixture")
    args = parser.parse_args()
    with torch.no_grad():
        expected = small() if args.models == "small" else published(args.stride)
    fixture = FIXTURES / ("expected.safetensors" if args.models == "small" else "published.safetensors")
    save_file(expected, args.out or fixture)


if __name__ == "__main__":
    main()
