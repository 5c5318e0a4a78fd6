"""Checks the files that the tests left in `ONNX_EXPORTS` with `onnx.checker`, and runs them in onnxruntime.

python scripts/onnx_exports.py DIR
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file

TOLERANCE = 1e-4


def greatest_error(folder: Path) -> float:
    """As a share of each output's greatest magnitude, if that is over one."""
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    errors = []
    for path in folder.glob("*.in.safetensors"):
        expected = load_file(path.with_name(path.name.replace(".in.", ".out.")))
        for name, actual in zip(expected, session.run(list(expected), load_file(path)), strict=True):
            if (actual.shape, actual.dtype) != (expected[name].shape, expected[name].dtype):
                raise ValueError(f"{name} is {actual.dtype}{actual.shape}")
            ours = expected[name].astype(np.float64)
            errors.append(np.abs(actual - ours).max(initial=0) / np.abs(ours).max(initial=1))
    return float(np.max(errors))


def main() -> None:
    onnxruntime.set_default_logger_severity(4)
    errors, faults = [], []
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        try:
            errors.append(greatest_error(folder))
            if not errors[-1] <= TOLERANCE:
                faults.append(f"{folder.name}: off by {errors[-1]:.1e}")
        except Exception as error:
            faults.append(f"{folder.name}: {str(error)[:400]}")
    print(f"{len(errors)} files ran, within {max(errors):.1e}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
