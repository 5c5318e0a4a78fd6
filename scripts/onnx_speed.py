"""Times onnxruntime on the CPU as the `onnx` example times oxyfuse.

python scripts/onnx_speed.py MODEL.onnx INPUTS.npz THREADS
"""

import statistics
import sys
import timeit

import numpy as np
import onnxruntime

RUNS = 20


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[3])
    session, inputs = onnxruntime.InferenceSession(sys.argv[1], options), dict(np.load(sys.argv[2]))
    times = timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=1 + RUNS)[1:]
    print(f"the median took {statistics.median(times) * 1e3:.2f} ms and the fastest {min(times) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
