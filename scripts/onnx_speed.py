"""Times onnxruntime on the CPU, as `bench infer` times oxyfuse.

It saves each seeded model as target/speed/NAME, with its export as model.onnx in that folder.
"""

import argparse
import json
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

RUNS = 20
MODELS: dict[str, Callable[[], Any]] = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False),
    "resnet18": lambda: resnet(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
    "resnet50": lambda: resnet(layer_type="bottleneck"),
}


def resnet(**config: object) -> torch.nn.Module:
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **config))


def inputs(name: str, batch: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    if name == "bert":
        return {"input_ids": random.integers(0, 1000, (batch, 128)), "attention_mask": np.ones((batch, 128), np.int64)}
    return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}


def exported(name: str) -> Path:
    path = Path("target/speed") / name / "model.onnx"
    if not path.exists():
        torch.manual_seed(0)
        model, examples = MODELS[name]().eval(), {key: torch.from_numpy(x) for key, x in inputs(name, 2).items()}
        model.save_pretrained(path.parent)
        shapes = {key: {0: "batch"} for key in examples}
        torch.onnx.export(model, (), path, kwargs=examples, dynamic_shapes=shapes, verbose=False)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batches", type=int, nargs="*", default=[1])
    parser.add_argument("--threads", type=int, default=0, help="by default, one for each core")
    args = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = onnxruntime.InferenceSession(exported(args.model), options, ["CPUExecutionProvider"])
    for batch in args.batches:
        times = timeit.repeat(partial(session.run, None, inputs(args.model, batch)), number=1, repeat=1 + RUNS)[1:]
        step_ms = round(1e3 * statistics.median(times), 2)
        print(json.dumps({"workload": args.model, "mode": "onnxruntime", "batch": batch, "step_ms": step_ms}))


if __name__ == "__main__":
    main()
