#!/usr/bin/env python3
"""Writes tests/fixtures/gpt.safetensors: what PyTorch computes for a small GPT-2, in f64, from f32 weights.

The file holds the weights (`weight.*`), a batch (`ids`, `targets`), the first step's `logits` and gradients (`grad.*`),
and the `losses` and gradient `norms` of ten clipped AdamW steps. It needs `torch` and `safetensors`.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, CONTEXT, VOCAB, BATCH = 2, 2, 16, 12, 23, 3


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.c_attn = nn.Linear(WIDTH, 3 * WIDTH)
        self.c_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.c_attn(x).view(BATCH, CONTEXT, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(WIDTH, 4 * WIDTH), "c_proj": nn.Linear(4 * WIDTH, WIDTH)})

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte = nn.Embedding(VOCAB, WIDTH)
        self.wpe = nn.Embedding(CONTEXT, WIDTH)
        self.h = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.linear(self.ln_f(self.h(self.wte(ids) + self.wpe.weight)), self.wte.weight)


def main() -> None:
    torch.manual_seed(0)
    model = Gpt()
    for name, parameter in model.named_parameters():
        # No weight stays at zero or one, where a mistake in its use would not show.
        nn.init.normal_(parameter, mean=float("ln_" in name and name.endswith("weight")), std=0.2)
    ids, targets = torch.randint(VOCAB, (BATCH, CONTEXT)), torch.randint(VOCAB, (BATCH * CONTEXT,))
    tensors = {"ids": ids, "targets": targets}
    tensors |= {f"weight.{name}": value.clone() for name, value in model.state_dict().items()}

    model.double()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.99))
    losses, norms = [], []
    for step in range(10):
        logits = model(ids)
        loss = functional.cross_entropy(logits.flatten(0, 1), targets)
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            tensors["logits"] = logits.detach().float()
            tensors |= {f"grad.{name}": p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    tensors |= {"losses": torch.tensor(losses), "norms": torch.tensor(norms)}
    save_file(tensors, Path(__file__).parent.parent / "tests/fixtures/gpt.safetensors")
    print(losses, norms)


if __name__ == "__main__":
    main()
