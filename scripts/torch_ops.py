#!/usr/bin/env python3
"""Times in eager PyTorch the ops of `bench ops`, at the same sizes and in strict f32."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

OPS = "conv3d grid-sample ctc-loss stft cholesky cholesky-large scatter-reduce median per-sample".split()


def per_sample(count: int) -> Callable[[], object]:
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 10))
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    x, classes = torch.randn(count, 1, 1, 28, 28), torch.randint(10, (count, 1))

    def loss(weights: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, (x,)), label)

    return lambda: torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, classes)


def step(op: str, on_cpu: bool, batches: int) -> Callable[[], object]:
    def size(gpu: int, cpu: int) -> int:
        return batches * (cpu if on_cpu else gpu)

    if op == "conv3d":
        x, w = torch.randn(size(8, 1), 32, 16, 56, 56).requires_grad_(), torch.randn(32, 32, 3, 3, 3).requires_grad_()
        seed = torch.randn_like(x)
        return lambda: torch.autograd.grad(F.conv3d(x, w, padding=1), (x, w), seed)
    if op == "grid-sample":
        x = torch.randn(size(32, 4), 16, 128, 128).requires_grad_()
        grid, seed = torch.randn(len(x), 128, 128, 2).tanh().requires_grad_(), torch.randn_like(x)
        return lambda: torch.autograd.grad(F.grid_sample(x, grid, align_corners=False), (x, grid), seed)
    if op == "ctc-loss":
        batch = size(32, 32)
        x, targets = torch.randn(200, batch, 32).requires_grad_(), torch.randint(1, 32, (batch, 40))
        return lambda: torch.autograd.grad(F.ctc_loss(x.log_softmax(-1), targets, [200] * batch, [40] * batch), x)
    if op == "stft":
        x, window = torch.randn(size(64, 8), 160_000), torch.hann_window(400)
        return lambda: torch.stft(x, 400, 160, window=window, return_complex=True)
    if op.startswith("cholesky"):
        count, n = (size(256, 64), 64) if op == "cholesky" else (batches, 1024 if on_cpu else 4096)
        root = torch.randn(count, n, n)
        a = root @ root.mT / n + torch.eye(n)
        return lambda: torch.linalg.cholesky(a)
    if op == "scatter-reduce":
        rows = size(1_000_000, 100_000)
        base, source, index = torch.randn(rows // 10, 64), torch.randn(rows, 64), torch.randint(rows // 10, (rows, 1))
        return lambda: base.scatter_reduce(0, index.expand(-1, 64), source, "amax")
    if op == "median":
        x = torch.randn(size(4096, 512), 4096)
        return lambda: x.median(1)
    return per_sample(size(128, 128))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.3)
    args = parser.parse_args()
    torch.set_default_device(args.device)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    def seconds_per_step(run: Callable[[], object], steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            run()
        if args.device != "cpu":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    for op in args.op:
        run = step(op, args.device == "cpu", args.batches)
        # The default device costs a call of Python for each op.
        torch.set_default_device(None)
        seconds_per_step(run, 5)
        steps = max(3, round(args.seconds / seconds_per_step(run, 5)))
        median = statistics.median(seconds_per_step(run, steps) for _ in range(7))
        print(json.dumps({"op": op, "mode": "eager", "step_ms": round(1e3 * median, 4)}), flush=True)
        torch.set_default_device(args.device)


if __name__ == "__main__":
    main()
