#!/usr/bin/env python3
"""Each workload of examples/bench in PyTorch, as fast as an expert would make it.

    torch_bench.py WORKLOAD MODE [--device cuda|cpu]

prints one JSON line. docs/benchmarks.md defines the workloads, modes and fields.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], object]


@dataclass
class Setup:
    device: str
    mode: str
    # Each step ends in a wait for the device.
    waits: bool = False
    # The steps after which its batches come round. Each has come once before any is timed.
    period: int = 1

    @property
    def gpu(self) -> bool:
        return self.device == "cuda"

    def compiled(self, function: Callable) -> Callable:
        if self.mode == "eager":
            return function
        flavour = {"graphs": "reduce-overhead", "tuned": "max-autotune-no-cudagraphs"}
        return torch.compile(function, mode=flavour.get(self.mode))

    def adamw(self, model: nn.Module, lr: float, decay: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True, capturable=self.captures)

    @property
    def captures(self) -> bool:
        return self.mode in ("captured", "tuned")

    def training(
        self,
        model: nn.Module,
        loss_of: Callable[[], Tensor],
        optimizer: torch.optim.Optimizer,
        bf16: bool = False,
        clip_norm: float | None = None,
        after: Step = lambda: None,
    ) -> Step:
        loss_of = self.compiled(loss_of)

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast(self.device, torch.bfloat16, enabled=bf16 and self.gpu):
                loss = loss_of()
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            after()

        return step


class SpelledNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        variance = (centred * centred).mean(-1, keepdim=True)
        return centred / (variance + self.eps).sqrt() * self.weight + self.bias


def spelled_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


def spelled_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.float()
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return (shifted.exp().sum(-1, keepdim=True).log() - shifted.gather(-1, targets.unsqueeze(-1))).mean()


@dataclass
class Ops:
    norm: Callable[[int], nn.Module]
    gelu: Callable[[Tensor], Tensor]
    cross_entropy: Callable[[Tensor, Tensor], Tensor]


BUILT_IN = Ops(nn.LayerNorm, lambda x: F.gelu(x, approximate="tanh"), F.cross_entropy)
SPELLED = Ops(SpelledNorm, spelled_gelu, spelled_cross_entropy)


def init_matrices(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.02)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, ops: Ops) -> None:
        super().__init__()
        self.heads, self.gelu = heads, ops.gelu
        self.norm1, self.norm2 = ops.norm(width), ops.norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, cache: tuple | None = None) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).split(width, dim=2)
        )
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            keys, values, position, mask = cache
            keys[:, :, position], values[:, :, position] = k, v
            y = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask)
        x = x + self.out(y.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(self.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int, vocab: int, ops: Ops = BUILT_IN) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, ops) for _ in range(layers))
        self.norm = ops.norm(width)
        init_matrices(self)

    def forward(self, ids: Tensor, positions: Tensor, caches: list | None = None) -> Tensor:
        x = self.tokens(ids) + self.positions(positions)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else None)
        return F.linear(self.norm(x), self.tokens.weight)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int) -> None:
        super().__init__()
        self.features, self.is_grouped = width // heads, kv_heads < heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        outputs = (heads, kv_heads, kv_heads, heads)
        self.q, self.k, self.v, self.out = (nn.Linear(width, count * self.features, bias=False) for count in outputs)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(part: Tensor) -> Tensor:
            first, second = part.chunk(2, -1)
            return (part * cos + torch.cat([-second, first], -1) * sin).to(part.dtype)

        normed = self.norm1(x)
        q, k, v = (own(normed).unflatten(2, (-1, self.features)).transpose(1, 2) for own in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=self.is_grouped)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(
        self, layers: int, width: int, heads: int, kv_heads: int, hidden: int, context: int, vocab: int
    ) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocab, width), nn.RMSNorm(width, 1e-5)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, kv_heads, hidden) for _ in range(layers))
        features = width // heads
        angles = torch.arange(context).outer(10_000 ** (-torch.arange(0, features, 2) / features)).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.head = nn.Linear(width, vocab, bias=False)
        self.head.weight = self.tokens.weight
        init_matrices(self)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        x, cos, sin = self.tokens(ids), self.cos[positions], self.sin[positions]
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


def mlp(setup: Setup) -> Step:
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    x, y = torch.randn(128, 784), torch.randint(10, (128,))
    return setup.training(model, lambda: F.cross_entropy(model(x), y), setup.adamw(model, 1e-3, 0))


def language_model(setup: Setup, model: Gpt | Llama, batch: int, context: int, ops: Ops = BUILT_IN) -> Step:
    x, y = torch.randint(model.tokens.num_embeddings, (2, batch, context))
    positions = torch.arange(context)

    def loss() -> Tensor:
        return ops.cross_entropy(model(x, positions).flatten(0, 1), y.flatten())

    return setup.training(model, loss, setup.adamw(model, 3e-4, 0.1), bf16=True, clip_norm=1.0)


def gpt_mini(setup: Setup) -> Step:
    if setup.gpu:
        return language_model(setup, Gpt(6, 384, 6, 256, 128), 64, 256)
    return language_model(setup, Gpt(4, 128, 4, 64, 128), 12, 64)


def gpt2(setup: Setup) -> Step:
    return language_model(setup, Gpt(12, 768, 12, 1024, 50304), 16, 1024)


def gpt2_spelled(setup: Setup) -> Step:
    return language_model(setup, Gpt(12, 768, 12, 1024, 50304, SPELLED), 16, 1024, SPELLED)


def llama(setup: Setup) -> Step:
    return language_model(setup, Llama(12, 768, 12, 12, 2048, 1024, 50304), 16, 1024)


def pretrain(setup: Setup, convert: Callable[[Llama], Llama] = lambda model: model) -> Step:
    if setup.gpu:
        return language_model(setup, convert(Llama(16, 2048, 32, 8, 8192, 2048, 128256)), 4, 2048)
    return language_model(setup, convert(Llama(2, 256, 4, 1, 1024, 2048, 128256)), 4, 128)


def pretrain_fp8(setup: Setup) -> Step:
    from torchao.float8 import convert_to_float8_training

    return pretrain(setup, convert_to_float8_training)


def head(setup: Setup) -> Step:
    tokens, width = (32768, 2048) if setup.gpu else (2048, 64)
    layer, y = nn.Linear(width, 128256, bias=False), torch.randint(128256, (tokens,))
    x = nn.Parameter(torch.randn(tokens, width, dtype=torch.bfloat16 if setup.gpu else torch.float32))
    loss_of = setup.compiled(lambda: F.cross_entropy(layer(x), y))

    def step() -> None:
        layer.weight.grad = x.grad = None
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.gpu):
            loss = loss_of()
        loss.backward()

    return step


def resnet50(setup: Setup) -> Step:
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    x = torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last)
    y = torch.randint(1000, (128,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    return setup.training(model, lambda: F.cross_entropy(model(x), y), optimizer, bf16=True)


def cnn(setup: Setup) -> Step:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    model = nn.Sequential(*stage(1, 32), *stage(32, 64), nn.Flatten(), nn.Linear(64 * 7 * 7, 10))
    model = model.to(memory_format=torch.channels_last)
    x, y = torch.randn(128, 1, 28, 28), torch.randint(10, (128,))
    return setup.training(model, lambda: F.cross_entropy(model(x), y), setup.adamw(model, 1e-3, 0))


def nnue(setup: Setup) -> Step:
    batch = 16384 if setup.gpu else 2048
    table, head = nn.EmbeddingBag(768, 1024, mode="sum"), nn.Linear(2048, 1)
    nn.init.normal_(table.weight, std=0.05)
    bias = nn.Parameter(torch.zeros(1024))
    model = nn.ParameterList([table.weight, bias, head.weight, head.bias])
    ours, theirs = torch.randint(768, (2, batch, 32))
    target = torch.rand(batch, 1)

    def loss() -> Tensor:
        hidden = torch.cat([table(ours) + bias, table(theirs) + bias], 1).clamp(0, 1).square()
        return F.mse_loss(head(hidden).sigmoid(), target)

    @torch.no_grad()
    def clip_weights() -> None:
        torch._foreach_clamp_min_(list(model), -1.98)
        torch._foreach_clamp_max_(list(model), 1.98)

    return setup.training(model, loss, setup.adamw(model, 1e-3, 0.01), after=clip_weights)


def decode(setup: Setup) -> Step:
    dtype = torch.bfloat16 if setup.gpu else torch.float32
    model = Gpt(12, 768, 12, 1024, 50304).to(dtype).requires_grad_(False)
    slots = torch.arange(256)
    stores = [[torch.zeros(1, 12, 256, 64, dtype=dtype) for _ in "kv"] for _ in model.blocks]
    token, position = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    for state in (token, position, *sum(stores, [])):
        torch._dynamo.mark_static_address(state)

    def next_token() -> None:
        mask = (slots <= position).view(1, 1, 1, -1)
        logits = model(token, position, [(k, v, position, mask) for k, v in stores])
        token.copy_(logits.argmax(-1))
        position.copy_((position + 1) % 256)

    return setup.compiled(next_token)


def chain(setup: Setup) -> Step:
    x, y = torch.randn(2, 16384 if setup.gpu else 2048, 4096)
    scale = torch.randn(4096)
    return setup.compiled(lambda: ((x * scale + y).tanh() * x.sigmoid() + 0.5 * y * y).softmax(-1))


def matmul(setup: Setup) -> Step:
    size = 4096 if setup.gpu else 1024
    a, b = torch.randn(2, size, size)
    return setup.compiled(lambda: a @ b)


def captured(step: Step) -> Step:
    """The whole step, optimizer included, as one CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main(builders: Sequence[Callable[[Setup], Step]], description: str | None) -> None:
    workloads = {builder.__name__.replace("_", "-"): builder for builder in builders}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("mode", choices=["eager", "compile", "graphs", "captured", "tuned"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each window of timing is")
    parser.add_argument("--wait", action="store_true", help="read a line before timing, so that others can compile")
    args = parser.parse_args()
    setup = Setup(args.device, args.mode)
    torch.manual_seed(0)
    with torch.device(args.device):
        step = workloads[args.workload](setup)

    def seconds_per_step(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
            if setup.gpu and setup.waits:
                torch.cuda.synchronize()
        if setup.gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    start = time.perf_counter()
    if setup.captures:
        _work, step = step, captured(step)  # `_work` keeps the graph's tensors alive
    seconds_per_step(5)
    warmup = time.perf_counter() - start
    seconds_per_step(setup.period)
    if args.wait:
        input("ready\n")
    steps = max(3, setup.period // 4, round(args.seconds / seconds_per_step(5)))
    times = [seconds_per_step(steps) * 1e3 for _ in range(7)]
    result = {
        "workload": args.workload,
        "mode": args.mode,
        "device": torch.cuda.get_device_name() if setup.gpu else "cpu",
        "step_ms": round(statistics.median(times), 4),
        "spread": round((max(times) - min(times)) / min(times), 3),
        "warmup_s": round(warmup, 2),
        "peak_mib": round(torch.cuda.max_memory_allocated() / 2**20) if setup.gpu else None,
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    language = [gpt_mini, gpt2, gpt2_spelled, llama, pretrain, pretrain_fp8, head, decode]
    main([mlp, cnn, resnet50, nnue, chain, matmul, *language], __doc__)
