#!/usr/bin/env python3
"""Small quantised files from the tools that people make them with, and what those tools say is in them.

It writes what tests/suite/models/quantized.rs reads. It needs a checkout of llama.cpp, and `auto-gptq` and `autoawq`,
which can be installed without their dependencies.
"""

import argparse
import importlib
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

Settings = dict[str, Any]
State = dict[str, torch.Tensor]

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5, 22, 8]])
SIZES = {"vocab_size": 23, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0, "rope_theta": 500.0}
ORIGINAL = {"original_max_position_embeddings": 16}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 4}
FAMILIES: dict[str, tuple[str, Settings]] = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "attention_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": None, "rms_norm_eps": 0.01}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 300.0} | ORIGINAL}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": ("gemma2", GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
}
# Where each type's blocks have their halves.
HALVES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "IQ4_NL": [0]}
HALVES |= {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def blocks(folder: Path) -> State:
    """Random bytes of each type, with scales of both signs and some that are subnormal."""
    import gguf

    rng, writer, expected = np.random.default_rng(0), gguf.GGUFWriter(folder / "blocks.gguf", "none"), {}
    for name, places in HALVES.items():
        kind = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        data = rng.integers(0, 256, (2 * 512 // length, size), dtype=np.uint8)
        for at in places:
            halves = rng.normal(size=(len(data), 1)) * 10.0 ** rng.integers(-6, 1, (len(data), 1))
            data[:, at : at + 2] = halves.astype(np.float16).view(np.uint8)
        writer.add_tensor(name, data.reshape(2, -1), raw_dtype=kind)
        expected[name] = torch.from_numpy(gguf.quants.dequantize(data.reshape(2, -1), kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return expected


def seeded(model_type: str, settings: Settings) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | HEADS | TOKENS | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def converted(path: Path, model_type: str, settings: Settings) -> torch.Tensor:
    """Through llama.cpp's converter, from weights that its rounding to Q8_0 leaves as they are."""
    import conversion
    import gguf

    model, kind = seeded(model_type, settings), gguf.GGMLQuantizationType.Q8_0
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(matrix.numpy(), kind), kind)))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # Gemma 3's converter asks this file for the size of the vocabulary.
        (Path(folder) / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 23}, "added_tokens": []}))
        converter = conversion.get_model_class(type(model).__name__)
        converter.set_vocab = lambda self: self.gguf_writer.add_eos_token_id(2)
        converter(Path(folder), gguf.LlamaFileType.MOSTLY_Q8_0, path, model_name=path.stem).write()
    return model(IDS).logits


def submodule(name: str) -> types.ModuleType:
    """Without running its packages, which import what an older transformers had."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        spec = sys.modules[package].__spec__ if package in sys.modules else importlib.util.find_spec(package)
        assert spec is not None
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def rounded(folder: Path, method: str, bits: int, size: int, shuffles: bool) -> torch.Tensor:
    """A Llama whose layers are packed by the method's own library."""
    model = seeded("llama", {"hidden_size": 64, "intermediate_size": 96})
    state = dict(model.state_dict())
    for name, layer in model.model.named_modules(prefix="model"):
        if not isinstance(layer, torch.nn.Linear):
            continue
        outputs, inputs = layer.weight.shape
        groups = torch.arange(inputs) // (size if size > 0 else inputs)
        groups = groups[torch.randperm(inputs)] if shuffles else groups
        scales = ((0.5 + torch.rand(outputs, int(groups.max()) + 1)) / 2**bits).half().float()
        zeros = torch.randint(1, 2**bits, scales.shape).float()
        layer.weight.copy_(scales[:, groups] * (torch.randint(2**bits, (outputs, inputs)) - zeros[:, groups]))
        if method == "gptq":
            packed = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
                bits, size, inputs, outputs, True
            )
            packed.pack(layer, scales, zeros, groups.int())
        else:
            awq = submodule("awq.modules.linear.gemm").WQLinear_GEMM
            packed = awq.from_linear(layer, bits, size, scales=scales.T, zeros=zeros.T)
        del state[f"{name}.weight"]
        state |= {f"{name}.{key}": value for key, value in packed.state_dict().items()}
    own = {"desc_act": shuffles, "sym": False} if method == "gptq" else {"version": "gemm", "zero_point": True}
    model.config.quantization_config = {"quant_method": method, "bits": bits, "group_size": size} | own
    model.config.save_pretrained(folder)
    save_file({name: x.contiguous() for name, x in state.items()}, folder / "model.safetensors")
    return model(IDS).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("--out", type=Path, default=Path("tests/fixtures/quantized"))
    args = parser.parse_args()
    sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]
    args.out.mkdir(exist_ok=True)
    torch.set_grad_enabled(False)
    expected = blocks(args.out)
    expected |= {f"{name}.gguf": converted(args.out / f"{name}.gguf", *case) for name, case in FAMILIES.items()}
    for name, case in {
        "gptq-4": ("gptq", 4, 32, True),
        "gptq-3": ("gptq", 3, -1, False),
        "awq": ("awq", 4, 32, False),
    }.items():
        expected[name] = rounded(args.out / name, *case)
    save_file(expected | {"ids": IDS}, args.out / "expected.safetensors")


if __name__ == "__main__":
    main()
