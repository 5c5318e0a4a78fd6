"""Writes cases for onnxruntime's own ops, with its results, in the layout of `onnx_cases.py`.

python scripts/onnx_fused.py DIR
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx_cases import write_case

RANDOM = np.random.default_rng(0)
# An op, its inputs with None for those left out, how many outputs it has, and its attributes.
Case = tuple[str, list[Any], int, dict[str, Any]]


def floats(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32) / 2


def levels(dtype: type, *shape: int) -> np.ndarray:
    """Of seven bits, as onnxruntime's products saturate with eight on some processors."""
    return np.asarray(RANDOM.integers(0, 128, shape) - 64 * (dtype == np.int8), dtype)


def ints(values: object) -> np.ndarray:
    return np.array(values, np.int32)


def scale(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def layers() -> Iterator[Case]:
    x, row = floats(2, 5, 8), floats(8)
    yield "Gelu", [x], 1, {}
    yield "BiasGelu", [x, row], 1, {}
    yield "FastGelu", [x, row], 1, {}
    yield "QuickGelu", [x], 1, {"alpha": 1.5}
    yield "FusedMatMul", [x, floats(2, 3, 8)], 1, {"alpha": 0.3, "transB": 1}
    yield "FusedGemm", [x[0], floats(8, 3), floats(3)], 1, {"activation": "LeakyRelu", "activation_alpha": 0.2}
    convolved = [floats(1, 2, 5, 5), floats(3, 2, 3, 3), floats(3), floats(1, 3, 3, 3)]
    yield "FusedConv", convolved, 1, {"activation": "Clip", "activation_params": [0.0, 0.6]}
    yield "FusedConv", convolved[:3], 1, {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}
    yield "SkipLayerNormalization", [x, floats(2, 5, 8), row, floats(8), floats(8)], 1, {"epsilon": 1e-3}
    yield "SkipSimplifiedLayerNormalization", [x, floats(2, 5, 8), row], 1, {"epsilon": 1e-3}
    ids = [ints([[3, 1, 2], [0, 4, 4]]), ints([[0, 1, 1], [0, 0, 1]])]
    tables = [floats(5, 8), floats(4, 8), floats(2, 8), row, floats(8)]
    yield "EmbedLayerNormalization", [*ids, *tables, ints([[1, 1, 1], [1, 1, 0]])], 3, {"epsilon": 1e-3}


def attentions() -> Iterator[Case]:
    x, heads, padding = floats(2, 3, 32), {"num_heads": 2}, ints([[1, 1, 1], [1, 1, 0]])
    packed, causal = [x, floats(32, 96), floats(96)], {**heads, "unidirectional": 1}
    for mask in (None, ints([3, 2]), ints([3, 3, 0, 1]), padding):
        yield "Attention", [*packed, mask], 1, heads
    yield "Attention", [*packed, None, floats(2, 2, 2, 4, 16)], 2, causal
    yield "Attention", [*packed, padding, None, floats(1, 2, 3, 3)], 1, {**heads, "scale": 0.1}
    q, k, v = (floats(2, 3, 32) for _ in range(3))
    past = [floats(2, 2, 4, 16), floats(2, 2, 4, 16)]
    yield "MultiHeadAttention", [q, k, v, floats(96), padding, floats(2, 2, 3, 3)], 1, heads
    yield "MultiHeadAttention", [q, k, v, None, None, None, *past], 3, causal
    yield "MultiHeadAttention", [q, *past], 1, heads
    angles = [floats(9, 8), floats(9, 8)]
    for interleaved in (0, 1):
        yield "RotaryEmbedding", [x, np.array([[0, 1, 2], [4, 5, 8]]), *angles], 1, {"interleaved": interleaved}
    yield "RotaryEmbedding", [past[0], np.array([2]), *angles], 1, {}
    grouped = {"num_heads": 4, "kv_num_heads": 2}
    prompt = [floats(2, 3, 64), k, v, None, None, ints([2, 2]), ints(3)]
    step = [floats(2, 1, 64), k[:, :1], v[:, :1], *past, ints([4, 4]), ints(5)]
    for inputs in (prompt, step):
        yield "GroupQueryAttention", inputs, 3, {**grouped, "softcap": 0.5}
        yield "GroupQueryAttention", [*inputs, *angles], 3, {**grouped, "do_rotary": 1, "local_window_size": 2}
    yield "GroupQueryAttention", [floats(2, 1, 128), None, None, *step[3:]], 3, grouped


def quantized() -> Iterator[Case]:
    x, a, b, zero = floats(2, 3, 32), levels(np.uint8, 2, 3, 32), levels(np.int8, 32, 96), np.array(60, np.uint8)
    scales = np.abs(floats(96)) / 50
    yield "DynamicQuantizeMatMul", [x, b, scales, None, floats(96)], 1, {}
    yield "MatMulIntegerToFloat", [a, b, scale(0.02), scales, zero, None, floats(96)], 1, {}
    yield "QAttention", [a, b, floats(96), scale(0.02), scale(0.01), ints([3, 2]), zero], 1, {"num_heads": 2}
    for op in ("QLinearAdd", "QLinearMul"):
        yield op, [a, scale(0.0213), zero, a[0], scale(0.0171), zero, scale(0.0313), zero], 1, {}
    image, wide = [a, scale(0.0213), zero], [scale(0.00713), zero]
    for op in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
        yield op, [*image, *wide], 1, {}
    yield "QLinearConcat", [scale(0.0313), zero, *image, a[:, :1], *wide], 1, {"axis": 1}
    gemm = [a[0], scale(0.02), zero, b.T, scales, np.zeros(96, np.int8), ints(np.arange(96))]
    yield "QGemm", gemm, 1, {"transB": 1, "alpha": 0.5}
    yield "QGemm", [*gemm, scale(0.0313), zero], 1, {"transB": 1}
    for bits in (4, 8):
        weights = [RANDOM.integers(0, 256, (6, 2, 2 * bits), np.uint8), floats(6, 2) / 10]
        sizes = {"K": 32, "N": 6, "bits": bits, "block_size": 16}
        yield "MatMulNBits", [x, *weights], 1, sizes
        yield "MatMulNBits", [x, *weights, levels(np.uint8, 6, bits // 4), None, floats(6)], 1, sizes


def write(folder: Path, case: Case) -> None:
    op, arrays, count, attributes = case
    names = ["" if array is None else f"x{at}" for at, array in enumerate(arrays)]
    inputs = {name: np.array(array, order="C") for name, array in zip(names, arrays, strict=True) if name}
    outputs = [f"y{at}" for at in range(count)]
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    node = helper.make_node(op, names, outputs, domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], op, typed, list(map(helper.make_empty_tensor_value_info, outputs)))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(outputs, inputs)
    write_case(folder, [(inputs, dict(zip(outputs, results, strict=True)))], 1e-4, 1e-5)
    onnx.save(model, folder / "model.onnx")


def main() -> None:
    for at, case in enumerate([*layers(), *attentions(), *quantized()]):
        write(Path(sys.argv[1]) / f"test_{case[0]}_{at}", case)


if __name__ == "__main__":
    main()
