#!/usr/bin/env python3
"""Each kind of model of examples/bench in PyTorch, as fast as an expert would make it.

    torch_kinds.py KIND MODE [--device cuda|cpu]

prints one JSON line. docs/benchmarks.md defines the kinds, modes and fields.
"""

import itertools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_bench import Setup, Step, main

Sizes = tuple[int, ...]


def sizes(setup: Setup, large: Sizes, small: Sizes) -> Sizes:
    return large if setup.gpu else small


def images(batch: int, side: int) -> Tensor:
    return torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)


def with_adamw(setup: Setup, model: nn.Module, loss: Callable[[], Tensor], bf16: bool = True) -> Step:
    return setup.training(model, loss, setup.adamw(model, 1e-4, 0.01), bf16=bf16)


def channels_last(model: nn.Module) -> nn.Module:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    return model.to(memory_format=torch.channels_last)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool = True) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)

    def forward(self, x: Tensor, mask: Tensor | None = None, dropout: float = 0.0, causal: bool = False) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        return self.out(F.scaled_dot_product_attention(q, k, v, mask, dropout, causal).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.dropout = Attention(width, heads), nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), self.dropout, nn.Linear(4 * width, width))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Under a mask the norms come last, as in BERT, and without one first, as in ViT."""
        if mask is None:
            x = x + self.attention(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        x = self.norm1(x + self.dropout(self.attention(x, mask, self.dropout.p * self.training)))
        return self.norm2(x + self.dropout(self.mlp(x)))


class Encoder(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, vocab: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(512, width)
        self.norm, self.dropout, self.head = nn.LayerNorm(width), nn.Dropout(0.1), nn.Linear(width, 2)
        self.layers = nn.ModuleList(Layer(width, heads, 0.1) for _ in range(layers))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.dropout(self.norm(self.tokens(ids) + self.positions.weight[: ids.size(1)]))
        for layer in self.layers:
            x = layer(x, (ids != 0)[:, None, None])
        return x


def classifier(setup: Setup, batch: int, lengths: Iterable[int]) -> Step:
    model = Encoder(*sizes(setup, (12, 768, 12, 50265), (4, 256, 4, 8192)))

    def padded(length: int) -> Tensor:
        real = torch.tensor([[length - length * (37 * row % 50) // 100] for row in range(batch)])
        return torch.randint(1, model.tokens.num_embeddings, (batch, length)) * (torch.arange(length) < real)

    batches, y = itertools.cycle([padded(length) for length in lengths]), (torch.arange(batch) % 4 == 0).long()
    loss = setup.compiled(lambda ids: F.cross_entropy(model.head(model(ids)[:, 0]), y))
    optimizer, uncompiled = setup.adamw(model, 1e-4, 0.01), Setup(setup.device, "eager")
    return uncompiled.training(model, lambda: loss(next(batches)), optimizer, bf16=True)


def encoder(setup: Setup) -> Step:
    batch, length = sizes(setup, (16, 512), (8, 128))
    return classifier(setup, batch, [length])


def encoder_lengths(setup: Setup) -> Step:
    if setup.captures:
        raise SystemExit("one graph cannot serve several lengths: use `eager` or `compile`")
    batch, least, count = sizes(setup, (32, 64, 193), (8, 32, 61))
    setup.period = count
    return classifier(setup, batch, (least + 71 * at % count for at in range(count)))


def vit(setup: Setup) -> Step:
    layers, width, heads, batch, side = sizes(setup, (12, 768, 12, 64, 224), (4, 192, 3, 16, 128))
    patches = channels_last(nn.Conv2d(3, width, 16, 16))
    extras = nn.ParameterList([torch.zeros(1, 1, width), torch.randn((side // 16) ** 2 + 1, width) * 0.02])
    trunk = nn.Sequential(*(Layer(width, heads, 0.0) for _ in range(layers)))
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000))
    x, y = images(batch, side), torch.randint(1000, (batch,))

    def loss() -> Tensor:
        tokens = torch.cat([extras[0].expand(batch, 1, width), patches(x).flatten(2).transpose(1, 2)], 1)
        return F.cross_entropy(head(trunk(tokens + extras[1])[:, 0]), y)

    return with_adamw(setup, nn.ModuleList([patches, extras, trunk, head]), loss)


def efficientnet(setup: Setup) -> Step:
    import torchvision

    model = channels_last(torchvision.models.efficientnet_b0(dropout=0.0, stochastic_depth_prob=0.0))
    batch, side = sizes(setup, (128, 224), (8, 128))
    x, y = images(batch, side), torch.randint(1000, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    return setup.training(model, lambda: F.cross_entropy(model(x), y), optimizer, bf16=True)


def activated(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: int, attends: bool) -> None:
        super().__init__()
        self.first, self.second = activated(inputs, outputs), activated(outputs, outputs)
        self.time = nn.Linear(time, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.attention = nn.ModuleList(
            [nn.GroupNorm(32, outputs), Attention(outputs, outputs // 64)] if attends else []
        )

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x = self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.skip(x)
        if self.attention:
            x = x + self.attention[1](self.attention[0](x).flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        return x


class Unet(nn.Module):
    def __init__(self, base: int) -> None:
        super().__init__()
        wide, time = 2 * base, 4 * base

        def blocks(widths: list[tuple[int, int]]) -> nn.ModuleList:
            return nn.ModuleList(Residual(*pair, time, at // 2 == 1) for at, pair in enumerate(widths))

        self.time = nn.Sequential(nn.Linear(base, time), nn.SiLU(), nn.Linear(time, time), nn.SiLU())
        self.stem, self.head = nn.Conv2d(3, base, 3, padding=1), activated(base, 3)
        self.down = blocks([(base, base)] * 2 + [(base, wide)] + [(wide, wide)] * 3)
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in (base, wide))
        self.middle = nn.ModuleList(Residual(wide, wide, time, attends) for attends in (True, False))
        self.up = blocks([(2 * wide, wide)] * 4 + [(wide + base, base), (wide, base)])
        self.grow = nn.ModuleList(nn.Conv2d(wide, wide, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        time, x, skips = self.time(time), self.stem(x), []
        for at, block in enumerate(self.down):
            x = block(self.shrink[at // 2 - 1](x) if at in (2, 4) else x, time)
            skips.append(x)
        for block in self.middle:
            x = block(x, time)
        for at, block in enumerate(self.up):
            if at in (2, 4):
                x = self.grow[at // 2 - 1](F.interpolate(x, scale_factor=2))
            x = block(torch.cat([x, skips.pop()], 1), time)
        return self.head(x)


def unet(setup: Setup) -> Step:
    base, batch = sizes(setup, (128, 128), (32, 8))
    model, x, noise, time = channels_last(Unet(base)), images(batch, 32), images(batch, 32), torch.randn(batch, base)
    return with_adamw(setup, model, lambda: F.mse_loss(model(x + noise, time), noise))


def tagger(setup: Setup, bf16: bool) -> Step:
    """The compiler does not take cuDNN's LSTM, and autocast would run that in f16. So its weights are cast instead."""
    torch.backends.cudnn.allow_tf32 = False
    (width, length), batch = sizes(setup, (1024, 200), (256, 50)), 32
    lstm = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
    model = nn.ModuleList([nn.Embedding(8192, width), lstm, nn.Linear(2 * width, 32)])
    model.to(torch.bfloat16 if bf16 and setup.gpu else torch.float32)
    x, y = torch.randint(8192, (batch, length)), torch.randint(32, (batch * length,))
    return with_adamw(setup, model, lambda: F.cross_entropy(model[2](lstm(model[0](x))[0]).flatten(0, 1), y), False)


def bilstm(setup: Setup) -> Step:
    return tagger(setup, bf16=True)


def bilstm_f32(setup: Setup) -> Step:
    return tagger(setup, bf16=False)


def sage(setup: Setup) -> Step:
    nodes, edges = sizes(setup, (250_000, 2_000_000), (20_000, 160_000))
    own, neighbours = (nn.ModuleList(nn.Linear(128, size, bias) for size in (128, 128, 40)) for bias in (True, False))
    features, y, (sources, targets) = (
        torch.randn(nodes, 128),
        torch.randint(40, (nodes,)),
        torch.randint(nodes, (2, edges)),
    )
    degrees = torch.zeros(nodes, 1).index_add(0, targets, torch.ones(edges, 1)).clamp(min=1)

    def loss() -> Tensor:
        x = features
        for at in range(3):
            x = x.relu() if at else x
            x = own[at](x) + neighbours[at](
                torch.zeros_like(x).index_add(0, targets, x.index_select(0, sources)) / degrees
            )
        return F.cross_entropy(x, y)

    return with_adamw(setup, nn.ModuleList([own, neighbours]), loss, bf16=False)


def recommender(setup: Setup) -> Step:
    """The compiler does not take sparse gradients, so the look-ups stay outside it."""
    rows, width, batch = sizes(setup, (1_000_000, 64, 16384), (100_000, 32, 2048))

    def network(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, outputs))

    weights = (torch.randn(rows, width) * 0.05 for _ in range(26))
    tables = nn.ModuleList(nn.Embedding.from_pretrained(weight, freeze=False, sparse=True) for weight in weights)
    bottom, top = network(13, width), network(width + 27**2, 1)
    ids, dense, clicks = torch.randint(rows, (26, batch)), torch.randn(batch, 13), (torch.rand(batch, 1) < 0.25).float()

    @setup.compiled
    def loss(vectors: list[Tensor]) -> Tensor:
        first = bottom(dense)
        stacked = torch.stack([first, *vectors], 1)
        pairs = stacked.bmm(stacked.transpose(1, 2)).flatten(1)
        return F.binary_cross_entropy_with_logits(top(torch.cat([first, pairs], 1)), clicks)

    model = nn.ModuleList([tables, bottom, top])
    optimizer, uncompiled = torch.optim.SGD(model.parameters(), 0.1), Setup(setup.device, "eager")
    return uncompiled.training(
        model, lambda: loss([table(own) for table, own in zip(tables, ids, strict=True)]), optimizer
    )


class Experts(nn.Module):
    def __init__(self, width: int, count: int, top: int) -> None:
        super().__init__()
        self.count, self.top, self.gate = count, top, nn.Linear(width, count, bias=False)
        self.up, self.down = (nn.Parameter(torch.randn(count, size, width) / width**0.5) for size in (2 * width, width))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = x.flatten(0, 1)
        probabilities = self.gate(tokens).float().softmax(1)
        weights, chosen = probabilities.topk(self.top, 1)
        order, loads = (
            chosen.flatten().argsort(),
            (chosen.view(-1, 1) == torch.arange(self.count, device=x.device)).sum(0),
        )
        dtype, ends = torch.bfloat16 if x.is_cuda else x.dtype, loads.cumsum(0).int()
        gate, up = F.grouped_mm(tokens[order // self.top].to(dtype), self.up.to(dtype).mT, offs=ends).chunk(2, 1)
        outputs = F.grouped_mm(F.silu(gate) * up, self.down.to(dtype).mT, offs=ends)[order.argsort()]
        mixed = (outputs.unflatten(0, (-1, self.top)) * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)
        return mixed.view(x.shape), (loads * probabilities.mean(0)).sum() * self.count / len(tokens)


def moe(setup: Setup) -> Step:
    (layers, width, batch, length), vocab = sizes(setup, (4, 1024, 8, 1024), (2, 256, 4, 128)), 8192
    blocks = [
        [nn.RMSNorm(width), Attention(width, width // 64, bias=False), nn.RMSNorm(width), Experts(width, 16, 2)]
        for _ in range(layers)
    ]
    tokens, head = nn.Embedding(vocab, width), nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocab, bias=False))
    ids, y = torch.randint(vocab, (2, batch, length))

    def loss() -> Tensor:
        x, imbalances = tokens(ids), []
        for norm1, attention, norm2, experts in blocks:
            x = x + attention(norm1(x), causal=True)
            mixed, imbalance = experts(norm2(x))
            x = x + mixed
            imbalances.append(imbalance)
        return F.cross_entropy(head(x).flatten(0, 1), y.flatten()) + 0.01 * torch.stack(imbalances).mean()

    return with_adamw(setup, nn.ModuleList([tokens, head, *itertools.chain(*blocks)]), loss)


class Adapted(nn.Module):
    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False, dtype=dtype).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(inputs, 16, bias=False), nn.Linear(16, outputs, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.adapter(x)


def lora(setup: Setup) -> Step:
    large, small = (28, 3072, 24, 8, 8192, 128_256, 4, 1024), (4, 384, 6, 2, 1024, 8192, 4, 128)
    layers, width, heads, kv_heads, hidden, vocab, batch, length = sizes(setup, large, small)
    dtype, features = torch.bfloat16 if setup.gpu else torch.float32, width // heads

    def frozen(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype) * 0.02

    def normed(x: Tensor) -> Tensor:
        return F.rms_norm(x, (width,), gain, 1e-5)

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)

    outputs = (width, kv_heads * features, kv_heads * features, width)
    attentions = [[Adapted(width, size, dtype) for size in outputs] for _ in range(layers)]
    networks = [(frozen(hidden, width), frozen(hidden, width), frozen(width, hidden)) for _ in range(layers)]
    angles = torch.arange(length).outer(10_000 ** (-torch.arange(0, features, 2) / features)).repeat(1, 2)
    cos, sin, tokens, gain = angles.cos(), angles.sin(), frozen(vocab, width), torch.ones(width, dtype=dtype)
    ids, y = torch.randint(vocab, (2, batch, length))

    def loss() -> Tensor:
        x = F.embedding(ids, tokens)
        for (*projections, out), (gate, up, down) in zip(attentions, networks, strict=True):
            seen = normed(x)
            q, k, v = (layer(seen).unflatten(2, (-1, features)).transpose(1, 2) for layer in projections)
            attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
            x = x + out(attended.transpose(1, 2).flatten(2))
            seen = normed(x)
            x = x + F.linear(F.silu(F.linear(seen, gate)) * F.linear(seen, up), down)
        return F.cross_entropy(F.linear(normed(x), tokens).flatten(0, 1), y.flatten())

    return with_adamw(setup, nn.ModuleList(layer.adapter for layer in itertools.chain(*attentions)), loss)


def host_to_host(setup: Setup, forward: Callable[[Tensor], Tensor], request: Tensor) -> Step:
    """Its copies are from and to pinned memory, so that they can be captured too."""
    request, forward = request.cpu(), setup.compiled(forward)
    with torch.no_grad():
        answer = forward(request.to(setup.device)).cpu()
    if setup.gpu:
        request, answer = request.pin_memory(), answer.pin_memory()
    setup.waits = True

    @torch.no_grad()
    def step() -> None:
        answer.copy_(forward(request.to(setup.device, non_blocking=True)), non_blocking=True)

    return step


def resnet_latency(setup: Setup) -> Step:
    import torchvision

    return host_to_host(setup, channels_last(torchvision.models.resnet50()).eval(), images(1, 224))


def minilm_latency(setup: Setup) -> Step:
    model = Encoder(6, 384, 12, 30522).eval()
    return host_to_host(setup, lambda ids: model(ids).mean(1), torch.arange(1, 33)[None] * 911)


if __name__ == "__main__":
    main(
        [encoder, encoder_lengths, vit, efficientnet, unet, bilstm, bilstm_f32, sage, recommender, moe, lora]
        + [resnet_latency, minilm_latency],
        __doc__,
    )
