#!/usr/bin/env python3
"""Writes tests/fixtures/ordinary: what people keep beside their weights, as PyTorch and NumPy write it.

The weights are those of `network`, and each counts up from zero. It needs `torch` and `numpy`.
"""

import argparse
import dataclasses
import datetime
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

FOLDER = Path(__file__).parent.parent / "tests/fixtures/ordinary"


class Stage(enum.Enum):
    FIT = 1


class Tagged(Tensor):
    pass


class Attributes(dict):
    pass


@dataclasses.dataclass
class Run:
    model: Any
    parent: Any = None


def network() -> nn.Module:
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    for value in model.state_dict().values():
        value.copy_(torch.arange(value.numel()).view(value.shape))
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    return model


def objects() -> dict[str, Any]:
    """Nothing here gives a tensor."""
    cycle = Run(torch.ones(3))
    cycle.parent = (cycle, [cycle])
    return {
        "args": argparse.Namespace(lr=0.1, resume=True, out=PurePosixPath("runs/1")),
        "run": cycle,
        "stage": Stage.FIT,
        "sets": [{1, 2}, frozenset("a"), Counter("aa"), deque([1.0], maxlen=5), range(3), slice(1, 2)],
        "numbers": [2**40, -(2**70), 2**2100, 1j, float("nan")],
        "bytes": [b"\xff\x00", bytearray(b"ab")],
        "numpy": [np.float64(0.5), np.arange(3), np.dtype("f4")],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([2]), nn.ReLU, nn.ReLU()],
        "time": datetime.datetime(2020, 1, 2),
        "grid": [[0] * 100] * 1000,
    }


def wrapped() -> dict[str, Any]:
    """Each gives 0, 1."""
    noted, parameter = torch.arange(2.0), nn.Parameter(torch.arange(2.0))
    noted.note = parameter.note = Stage.FIT
    return {
        "noted": noted,
        "parameter": parameter,
        "subclass": torch.arange(2.0).as_subclass(Tagged),
        "defaultdict": defaultdict(list, a=torch.arange(2.0)),
        "attributes": Attributes(a=torch.arange(2.0)),
        "deque": deque([torch.arange(2.0)]),
    }


def unreadable() -> dict[str, Tensor]:
    """Each is [2, 3]."""
    ones = torch.ones(2, 3)
    return {
        "complex": ones.to(torch.complex64),
        "fp8": ones.to(torch.float8_e4m3fn),
        "sparse": ones.to_sparse(),
        "quantised": torch.quantize_per_tensor(ones, 0.1, 0, torch.qint8),
        "meta": ones.to("meta"),
    }


# The old format would hold each module's source, and where it is installed.
@mock.patch("torch.serialization.get_source_lines_and_file", lambda _: (["source"], 1, "file.py"))
def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    model = network()
    state = OrderedDict(model=model.state_dict(), objects=objects(), wrapped=wrapped(), unreadable=unreadable())
    # A stem of 21 bytes puts the zip64 records where they mislead a reader that guesses the archive's start.
    torch.save(state, FOLDER / "checkpoint_epoch_0010.pt")
    torch.save(state, FOLDER / "protocol-1-legacy.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    torch.save(model, FOLDER / "module-legacy.pt", _use_new_zipfile_serialization=False, pickle_protocol=4)
    torch.save(Run(model.state_dict()), FOLDER / "dataclass.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(state, FOLDER / "protocol-5-no-crc.pt", pickle_protocol=5)

    np.savez_compressed(
        FOLDER / "mixed.npz",
        names=np.array(["cat", "dog"]),
        raw=np.array([b"a"]),
        settings=np.array({"lr": 0.1}),
        dates=np.array(["2020-01-02"], "datetime64[D]"),
        records=np.zeros(2, [("shape", "f4"), ("descr", "U2")]),
        spectrum=np.ones((2, 3), "c8"),
        x=np.arange(2.0),
    )


if __name__ == "__main__":
    main()
