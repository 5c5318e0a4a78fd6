"""Writes the node cases of the `onnx` package as folders, for the test `onnx::corpus`.

    python scripts/onnx_cases.py DIR

A case is `model.onnx`, `tolerance.json`, and `N.in.safetensors` with `N.out.safetensors` for each set of data.
"""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx.backend.test.case.node import collect_testcases
from safetensors.numpy import save_file

INTEGERS = {T.BOOL, T.UINT8, T.UINT16, T.UINT32, T.UINT64, T.INT8, T.INT16, T.INT32, T.INT64}
DTYPES = INTEGERS | {T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE}


def write_case(folder: Path, data: list[tuple[dict, dict]], rtol: float, atol: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tolerance.json").write_text(json.dumps([rtol, atol]))
    for at, pair in enumerate(data):
        for side, arrays in zip(("in", "out"), pair, strict=True):
            arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
            save_file(arrays, folder / f"{at}.{side}.safetensors")


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def reason_to_leave_out(graph: onnx.GraphProto) -> str | None:
    types = [value.type for value in (*graph.input, *graph.output)]
    kinds = {kind.WhichOneof("value") for kind in types}
    dtypes = {kind.tensor_type.elem_type for kind in types}
    if "optional_type" in kinds or any(node.op_type.startswith("Optional") for node in nodes(graph)):
        return "optionals"
    if kinds != {"tensor_type"}:
        return "sequences"
    if T.STRING in dtypes:
        return "strings"
    if any(node.domain.endswith("training") for node in nodes(graph)):
        return "training ops"
    return None if dtypes <= DTYPES else "other dtypes"


def named(infos: Iterable[onnx.ValueInfoProto], values: Iterable[object]) -> dict:
    arrays = [onnx.numpy_helper.to_array(value) if isinstance(value, T) else value for value in values]
    return {info.name: array for info, array in zip(infos, arrays, strict=True)}


def main() -> None:
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for case in collect_testcases(None):
        graph = case.model.graph
        reason = reason_to_leave_out(graph)
        counts[reason or "written"] += 1
        if reason is None:
            folder = Path(sys.argv[1]) / case.name
            data = [(named(graph.input, inputs), named(graph.output, outputs)) for inputs, outputs in case.data_sets]
            write_case(folder, data, case.rtol, case.atol)
            onnx.save(case.model, folder / "model.onnx")
    print(dict(counts))


if __name__ == "__main__":
    main()
