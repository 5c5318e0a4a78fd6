#!/usr/bin/env python3
"""The `attention` workload of examples/bench in PyTorch, forward and backward, each variant on its best kernel.

It prints a JSON line for each variant and length. docs/benchmarks.md defines the variants and the fields.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch_bench import Step, captured

KERNELS = {
    "causal": "cudnn",
    **dict.fromkeys(["padded", "windowed", "packed", "capped", "alibi"], "flex"),
    **dict.fromkeys(["dropout", "f32"], "efficient"),
}
TOKENS = 32768
CAP = 50.0
DROPOUT = 0.1
# A case that has taken this many seconds over its turn is stuck.
TURN_LIMIT = 30

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Case:
    variant: str
    length: int
    batch: int
    heads: int
    key_heads: int
    width: int


def unpadded_lengths(case: Case) -> list[int]:
    return [case.length - case.length * (37 * row % 50) // 100 for row in range(case.batch)]


def packed_lengths(length: int) -> list[int]:
    lengths: list[int] = []
    while left := length - sum(lengths):
        lengths.append(min(left, max(1, length * (2 + 7 * len(lengths) % 13) // 67)))
    return lengths


def flex(case: Case, device: str) -> Attend:
    lengths = torch.tensor(unpadded_lengths(case), dtype=torch.int32, device=device)
    documents = torch.repeat_interleave(torch.tensor(packed_lengths(case.length))).to(device, torch.int32)
    slopes = torch.exp2(-8 * torch.arange(1, case.heads + 1, device=device) / case.heads)
    window = max(1, min(1024, case.length // 4))
    masks = {
        "padded": lambda b, h, query, key: (key <= query) & (key < lengths[b]),
        "windowed": lambda b, h, query, key: (key <= query) & (query - key < window),
        "packed": lambda b, h, query, key: (key <= query) & (documents[query] == documents[key]),
    }
    scores = {
        "capped": lambda score, b, h, query, key: CAP * torch.tanh(score / CAP),
        "alibi": lambda score, b, h, query, key: score + slopes[h] * (key - query),
    }
    mask = masks.get(case.variant, lambda b, h, query, key: key <= query)
    batch = case.batch if case.variant == "padded" else None
    blocks = create_block_mask(mask, batch, None, case.length, case.length, device=device)
    compiled, score = torch.compile(flex_attention, dynamic=False), scores.get(case.variant)
    return lambda q, k, v: compiled(q, k, v, score, blocks, enable_gqa=case.key_heads != case.heads)


def sdpa(case: Case, device: str) -> Attend:
    is_cudnn, group = KERNELS[case.variant] == "cudnn", case.heads // case.key_heads
    backend = SDPBackend.CUDNN_ATTENTION if is_cudnn else SDPBackend.EFFICIENT_ATTENTION
    dropout = DROPOUT if case.variant == "dropout" else 0.0

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if group > 1 and not is_cudnn:  # The memory-efficient kernel takes no groups.
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        with sdpa_kernel(backend if device == "cuda" else SDPBackend.MATH):
            grouped = q.size(1) != k.size(1)
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)

    return attend


def forward_and_backward(case: Case, device: str) -> Step:
    attend = (flex if KERNELS[case.variant] == "flex" else sdpa)(case, device)
    dtype = torch.bfloat16 if device == "cuda" and case.variant != "f32" else torch.float32
    q, k, v, incoming = (
        torch.randn(case.batch, heads, case.length, case.width, dtype=dtype, device=device)
        for heads in (case.heads, case.key_heads, case.key_heads, case.heads)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attend(*inputs), inputs, incoming)


def work(case: Case, device: str, seconds: float, parent: Connection) -> None:
    """Compiles and says so, then times the case when its turn comes."""
    gpu = device == "cuda"

    def seconds_per_step(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    step = forward_and_backward(case, device)
    if gpu:
        torch.cuda.empty_cache()  # Making the block mask may have taken gigabytes.
        torch.cuda.reset_peak_memory_stats()
        _work, step = step, captured(step)  # `_work` keeps the graph's tensors alive
    seconds_per_step(1)
    parent.send({})

    parent.recv()
    seconds_per_step(2)
    steps = max(3, round(seconds / seconds_per_step(3)))
    times = [seconds_per_step(steps) * 1e3 for _ in range(7)]
    result = {
        "device": torch.cuda.get_device_name() if gpu else "cpu",
        "step_ms": round(statistics.median(times), 4),
        "spread": round(max(times) / min(times) - 1, 3),
        "peak_mib": round(torch.cuda.max_memory_allocated() / 2**20) if gpu else None,
    }
    parent.send(result)
    parent.poll(None)  # Giving its memory back would disturb the next case.


def answer(worker: Connection, seconds: float) -> dict:
    try:
        return worker.recv() if worker.poll(max(seconds, 0)) else {"error": "it ran out of time"}
    except (EOFError, ConnectionError):
        return {"error": "it failed, and says why on stderr"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", nargs="+", choices=KERNELS, default=["causal"])
    parser.add_argument("--length", nargs="+", type=int, default=[2048])
    parser.add_argument("--batch", type=int, help=f"by default, enough for about {TOKENS} tokens")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--key-heads", type=int)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each window of timing is")
    parser.add_argument("--compile-limit", type=float, default=600, help="the seconds that compiling may take")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    key_heads = args.key_heads or args.heads
    cases = [
        Case(variant, length, args.batch or max(1, TOKENS // length), args.heads, key_heads, args.width)
        for variant in args.variant
        for length in args.length
    ]

    # All cases compile at once, each in a process of its own, which then needs no pool of compilers.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, deadline, workers = multiprocessing.get_context("spawn"), time.monotonic() + args.compile_limit, []
    for case in cases:
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(case, args.device, args.seconds, theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((process, ours))
    results = [answer(pipe, deadline - time.monotonic()) for _, pipe in workers]
    for (process, _), result in zip(workers, results, strict=True):
        if "error" in result:
            process.kill()
            process.join()

    for case, (process, pipe), result in zip(cases, workers, results, strict=True):
        if "error" not in result:
            with contextlib.suppress(BrokenPipeError):  # Its answer then says that it failed.
                pipe.send("go")
            result |= answer(pipe, TURN_LIMIT + 10 * args.seconds)
        if "error" in result:
            process.kill()
        print(
            json.dumps({"workload": "attention", "mode": KERNELS[case.variant], **asdict(case), **result}), flush=True
        )
    sys.exit(any("error" in result for result in results))


if __name__ == "__main__":
    main()
