#!/usr/bin/env python3
"""Writes the cases of tests/suite/models/preparing.rs, and what transformers, timm and sentence-transformers give."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from sentence_transformers.util import import_from_string

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
Case = dict[str, Any]


def wave(*shape: int) -> torch.Tensor:
    steps = torch.arange(math.prod(shape))
    return ((steps * steps % 10007).double() / 5003 - 1).float().reshape(shape)


def processed(model_type: str, **settings: object) -> Case:
    return {"files": {"config.json": {"model_type": model_type}, "preprocessor_config.json": settings}}


def pooled(pooling: dict[str, object], *later: str) -> Case:
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{at}_{kind}" * (at > 0), "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    files: Case = {"modules.json": modules, "1_Pooling/config.json": {"word_embedding_dimension": 8} | pooling}
    if "Dense" in later:
        files["2_Dense/config.json"] = {
            "in_features": 16,
            "out_features": 3,
            "activation_function": "torch.nn.modules.activation.Tanh",
        }
        files["2_Dense/model.safetensors"] = {"linear.weight": [3, 16], "linear.bias": [3]}
    return {"base": "text-bert-0", "files": files}


TIMM = {
    "input_size": [3, 8, 8],
    "crop_pct": 0.7,
    "interpolation": "bicubic",
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.4],
}
GENERATION = {
    "decoder_start_token_id": 2,
    "eos_token_id": 12,
    "pad_token_id": 12,
    "no_timestamps_token_id": 16,
    "max_length": 24,
}
GENERATION |= {"max_initial_timestamp_index": 2}
SPEECH = {
    "lang_to_id": {"<|en|>": 13, "<|de|>": 14},
    "task_to_id": {"transcribe": 15},
    "suppress_tokens": [2, 7, 13, 14, 15],
}
CASES: dict[str, list[Case]] = {
    "images": [
        processed("vit", size={"height": 7, "width": 10}),
        processed(
            "resnet", feature_extractor_type="ConvNextFeatureExtractor", size=8, crop_pct=0.7, image_std=[0.2, 0.3, 0.4]
        ),
        processed("dinov2", image_processor_type="BitImageProcessor", size={"shortest_edge": 6}, crop_size=9),
        processed("clip", size=11, crop_size={"height": 6, "width": 8}, resample=2, do_normalize=False),
        {"files": {"config.json": {"architecture": "resnet18", "pretrained_cfg": TIMM}}},
    ],
    "sentences": [
        pooled({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "Dense", "Normalize"),
        pooled({"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean"]}),
    ],
    "sounds": [
        {
            "base": "seq2seq-whisper-0",
            "files": {
                "preprocessor_config.json": {"feature_size": 4, "n_fft": 32, "hop_length": 16},
                "generation_config.json": GENERATION | SPEECH,
            },
        }
    ],
}


def images(folder: Path) -> torch.Tensor:
    pixels = [((wave(3, *sides) + 1) * 127).byte().permute(1, 2, 0).numpy() for sides in [(37, 53), (9, 5)]]
    if (folder / "preprocessor_config.json").exists():
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        results = [processor(Image.fromarray(x), return_tensors="pt").pixel_values for x in pixels]
    else:
        results = [timm.data.create_transform(**TIMM)(Image.fromarray(x)) for x in pixels]
    return torch.cat([x.flatten() for x in results])


def sentences(folder: Path) -> torch.Tensor:
    model = transformers.AutoModel.from_pretrained(folder)
    mask = torch.arange(5) < torch.tensor([[3], [5], [1]])
    ids = torch.tensor([[7, 8, 9, 0, 0], [10, 6, 12, 20, 7], [15, 0, 0, 0, 0]])
    features = {"token_embeddings": model(ids, attention_mask=mask).last_hidden_state, "attention_mask": mask.long()}
    for module in json.loads((folder / "modules.json").read_text())[1:]:
        features = import_from_string(module["type"]).load(str(folder / module["path"]))(features)
    return features["sentence_embedding"]


def sounds(folder: Path) -> torch.Tensor:
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(
        wave(700).numpy(), truncation=False, padding="longest", sampling_rate=16000, return_tensors="pt"
    )
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained(folder).generate(features.input_features)
    return tokens[tokens <= GENERATION["no_timestamps_token_id"]]


def result(kind: str, case: Case) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "base" in case:
            shutil.copytree(FIXTURES / "families" / case["base"], folder, dirs_exist_ok=True)
        for module in case["files"].get("modules.json", []):
            (folder / module["path"]).mkdir(exist_ok=True)
        for name, contents in case["files"].items():
            if name.endswith(".json"):
                (folder / name).write_text(json.dumps(contents))
            else:
                save_file({key: wave(*shape) for key, shape in contents.items()}, folder / name)
        return {"images": images, "sentences": sentences, "sounds": sounds}[kind](folder).detach().contiguous()


if __name__ == "__main__":
    results = {f"{kind}.{at}": result(kind, case) for kind, cases in CASES.items() for at, case in enumerate(cases)}
    save_file(results, FIXTURES / "pretrained/preparing.safetensors")
    (FIXTURES / "pretrained/preparing.json").write_text(json.dumps(CASES, indent=1) + "\n")
