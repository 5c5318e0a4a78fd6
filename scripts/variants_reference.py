#!/usr/bin/env python3
"""Writes what `transformers` and `peft` make of the small models when they are configured or stored in other ways.

tests/fixtures/pretrained/variants.json lists the changes to each folder, which the tests make too. The results go to
variants.safetensors, beside PyTorch's files in llama_bin/ and adapters in peft_*/. It needs `torch`, `transformers`
and `peft`.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

FIXTURES = Path(__file__).parent.parent / "tests/fixtures/pretrained"
PROMPT = [3, 14, 15, 9, 26]
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama3": {
        "target_modules": ["q_proj", "down_proj", "lm_head"],
        "use_rslora": True,
        "rank_pattern": {"down_proj": 1},
        "alpha_pattern": {"^model.layers.1.self_attn.q_proj": 1.5, r"layers\.\d+\..*_proj": 3},
        "lora_dropout": 1.0,
    },
    "gpt2": {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True, "layers_to_transform": [1]},
    "llama": {"target_modules": ["v_proj"]},
}


def ids_of(base: str) -> Tensor:
    return load_file(FIXTURES / "expected.safetensors")[f"{base}.ids"]


def open_model(folder: Path) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_folder(folder: Path, variant: dict[str, Any]) -> None:
    base = FIXTURES / variant["base"]
    config = json.loads((base / "config.json").read_text()) | variant.get("config", {})
    (folder / "config.json").write_text(json.dumps(config))
    if "generation" in variant:
        (folder / "generation_config.json").write_text(json.dumps(variant["generation"]))
    state = {name: value for shard in base.glob("*.safetensors") for name, value in load_file(shard).items()}
    state |= {name: state[source] * factor for name, (source, factor) in variant.get("copy", {}).items()}
    kept = (name for name in state if name not in variant.get("drop", []))
    state = {name.removeprefix(variant.get("strip", "")): state[name] for name in kept}
    save_file(state, folder / variant.get("file", "model.safetensors"), {"format": "pt"})


def results_of(variant: dict[str, Any]) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), variant)
        model, prompt = open_model(Path(folder)), torch.tensor([PROMPT])
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
        logits = model.train(variant.get("training", False))(ids_of(variant["base"]), use_cache=False).logits
        results = {"greedy": tokens[0, len(PROMPT) :].to(torch.uint8), "logits": logits.detach().mean(1)}
        if model.training:
            logits.square().mean().backward()
            results["gradient"] = model.get_input_embeddings().weight.grad.sum(1)
        return results


def write_adapter(base: str, options: dict[str, Any]) -> Tensor:
    folder, model = FIXTURES / f"peft_{base}", open_model(FIXTURES / base)
    config = peft.LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, **options)
    # One is trained on the trunk alone, whose names have no prefix.
    adapted = peft.get_peft_model(model.model if base == "llama" else model, config)
    adapted.save_pretrained(folder, safe_serialization=base != "gpt2")
    (folder / "README.md").unlink()
    saved = folder / "adapter_config.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"base_model_name_or_path": None}, indent=2))
    return model.eval()(ids_of(base)).logits.detach().mean(1)


def write_pytorch_files() -> None:
    """Whole and in shards, with the tied head stored too."""
    folder, state = FIXTURES / "llama_bin", open_model(FIXTURES / "llama").bfloat16().state_dict()
    folder.mkdir(exist_ok=True)
    shutil.copy(FIXTURES / "llama/config.json", folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 15]}))
    torch.save(state, folder / "pytorch_model.bin")
    shards = {name: f"shard-{int('layers' in name)}.bin" for name in state}
    for shard in set(shards.values()):
        torch.save({name: state[name] for name in state if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def main() -> None:
    torch.manual_seed(0)
    variants = json.loads((FIXTURES / "variants.json").read_text())
    expected = {f"{name}.{key}": value for name in variants for key, value in results_of(variants[name]).items()}
    expected |= {f"peft_{base}.logits": write_adapter(base, options) for base, options in ADAPTERS.items()}
    save_file(expected, FIXTURES / "variants.safetensors")
    write_pytorch_files()


if __name__ == "__main__":
    main()
