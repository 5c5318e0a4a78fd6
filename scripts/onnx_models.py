"""Writes whole models with onnxruntime's results at three sizes, in the layout of `onnx_cases.py`.

    python scripts/onnx_models.py DIR [NAME...]

The published ones are downloaded. The rest have random weights, and go through both of PyTorch's exporters.
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from onnx_cases import write_case
from onnxruntime.transformers.optimizer import optimize_model

Inputs = dict[str, np.ndarray]
RANDOM = np.random.default_rng(0)
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = {**SMALL, "vocab_size": 1000}


def images(side: int, batch: int, _: int) -> Inputs:
    return {"pixel_values": RANDOM.standard_normal((batch, 3, side, side), np.float32)}


def tokens(batch: int, length: int) -> Inputs:
    mask = np.ones((batch, length), np.int64)
    mask[1:, length * 2 // 3 :] = 0
    return {"input_ids": RANDOM.integers(5, 1000, (batch, length)), "attention_mask": mask}


def sentences(batch: int, length: int) -> Inputs:
    return {**tokens(batch, length), "token_type_ids": np.zeros((batch, length), np.int64)}


def phonemes(_: int, length: int) -> Inputs:
    scales = np.array([0, 1, 0], np.float32)
    return {"input": RANDOM.integers(1, 100, (1, length)), "input_lengths": np.array([length]), "scales": scales}


def sound(batch: int, length: int) -> Inputs:
    return {"input_values": RANDOM.standard_normal((batch, 400 * length), np.float32)}


def transformer(kind: str, **config: object) -> Callable[[], torch.nn.Module]:
    return lambda: transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))


class Recurrent(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(1000, 16)
        self.lstm = torch.nn.LSTM(16, 24, 2, batch_first=True, bidirectional=True)
        self.gru = torch.nn.GRU(48, 8, batch_first=True)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.gru(self.lstm(self.embedding(ids) * mask[..., None])[0])[0]


EXPORTED: dict[str, tuple[Callable[[], torch.nn.Module], Callable[[int, int], Inputs]]] = {
    "resnet18": (torchvision.models.resnet18, partial(images, 224)),
    "mobilenet_v3": (torchvision.models.mobilenet_v3_small, partial(images, 96)),
    "shufflenet": (torchvision.models.shufflenet_v2_x0_5, partial(images, 96)),
    "squeezenet": (torchvision.models.squeezenet1_1, partial(images, 96)),
    "lraspp": (
        partial(torchvision.models.get_model, "lraspp_mobilenet_v3_large", weights_backbone=None),
        partial(images, 96),
    ),
    "convnext": (partial(timm.create_model, "convnext_atto"), partial(images, 64)),
    "efficientnet": (partial(timm.create_model, "tf_efficientnet_lite0"), partial(images, 96)),
    "vit": (partial(timm.create_model, "vit_tiny_patch16_224", img_size=64, depth=3), partial(images, 64)),
    "swin": (
        partial(timm.create_model, "swin_tiny_patch4_window7_224", img_size=112, depths=(2, 2), num_heads=(3, 6)),
        partial(images, 112),
    ),
    "bert": (transformer("bert", **TEXT), tokens),
    "gpt2": (transformer("gpt2", **TEXT, use_cache=False), tokens),
    "llama": (transformer("llama", **TEXT, num_key_value_heads=2, use_cache=False), tokens),
    "deberta": (transformer("deberta-v2", **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]), tokens),
    "t5": (lambda: transformers.T5EncoderModel(transformers.T5Config(d_model=64, d_ff=128, num_layers=2)), tokens),
    "wav2vec2": (transformer("wav2vec2", **SMALL, conv_dim=[32] * 7), sound),
    "recurrent": (Recurrent, tokens),
}

MINILM = "Xenova/all-MiniLM-L6-v2"
PUBLISHED = {
    "minilm": (MINILM, "onnx/model.onnx", sentences),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        is_named = isinstance(self.model, transformers.PreTrainedModel)
        output = self.model(**dict(zip(self.names, inputs, strict=True))) if is_named else self.model(*inputs)
        return output if isinstance(output, torch.Tensor) else next(iter(output.values()))


def export(name: str, path: Path, dynamo: bool) -> None:
    build, make = EXPORTED[name]
    torch.manual_seed(0)
    example = make(2, 12)
    model, inputs = FirstOutput(build(), list(example)), tuple(map(torch.from_numpy, example.values()))
    # With the statistics that a batch norm starts with, a deep model's output would vanish.
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    model(*inputs)
    axes = [{0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for x in inputs]
    varying: dict[str, Any] = {"dynamic_axes": dict(zip(example, axes, strict=True))}
    if dynamo:
        varying = {"dynamic_shapes": (tuple({axis: torch.export.Dim.AUTO for axis in own} for own in axes),)}
    torch.onnx.export(model.eval(), inputs, path, input_names=list(example), dynamo=dynamo, verbose=False, **varying)


def write(folder: Path, create: Callable[[Path], object], make: Callable[[int, int], Inputs]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        create(folder / "model.onnx")
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        names = [output.name for output in session.get_outputs()]
        inputs = [make(batch, length) for batch, length in ((1, 7), (3, 33), (2, 90))]
        data = [(x, dict(zip(names, session.run(None, x), strict=True))) for x in inputs]
    except Exception as error:
        print(f"{folder.name} has no reference: {str(error)[:200]}")
        shutil.rmtree(folder)
        return
    write_case(folder, data, 1e-3, 1e-4 * max(float(np.abs(y).max()) for _, ys in data for y in ys.values()))
    print(folder.name, flush=True)


def fuse(source: str, path: Path) -> None:
    optimize_model(source, "bert", opt_level=0).save_model_to_file(str(path))


def main() -> None:
    root = Path(sys.argv[1])
    for name in sys.argv[2:] or [*PUBLISHED, *EXPORTED]:
        if name in PUBLISHED:
            repository, file, make = PUBLISHED[name]
            source = hf_hub_download(repository, file)
            write(root / name, partial(shutil.copyfile, source), make)
            if repository == MINILM:
                write(root / f"{name}-fused", partial(fuse, source), make)
            continue
        for exporter in ("script", "dynamo"):
            write(root / f"{name}-{exporter}", partial(export, name, dynamo=exporter == "dynamo"), EXPORTED[name][1])


if __name__ == "__main__":
    main()
