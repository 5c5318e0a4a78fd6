#!/usr/bin/env python3
"""Writes what PyTorch and NumPy give for signals, distributions, reparameterized layers, L-BFGS and random indices.

The results go to tests/fixtures/ops.safetensors and indices.json. It needs `torch`, `numpy` and `transformers`.
"""

import json
import math
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch import distributions as d
from transformers.audio_utils import mel_filter_bank

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
INDEXED = (3, 4, 2, 3)


def signals() -> dict[str, Tensor]:
    x, z = torch.randn(2, 3, 22), torch.randn(2, 5, 6, dtype=torch.complex64)
    window = torch.hann_window(6)
    spectrum = torch.stft(x[0], 8, 3, 6, window, normalized=True, return_complex=True)
    results = {
        "x": x,
        "z": z,
        "ifft": torch.fft.ifft(z, n=7, dim=1),
        "irfft": torch.fft.irfft(z),
        "irfft_odd": torch.fft.irfft(z, n=7, dim=-2, norm="forward"),
        "fft2": torch.fft.fft2(z, s=(3, 4), dim=(0, 2), norm="ortho"),
        "ifft2": torch.fft.ifft2(z),
        "rfft2": torch.fft.rfft2(x),
        "irfft2": torch.fft.irfft2(z, s=(4, 9)),
        "stft": spectrum,
        "stft_plain": torch.stft(x[0, 0], 9, window=torch.ones(9), center=False, return_complex=True),
        "istft": torch.istft(spectrum * 1j, 8, 3, 6, window, normalized=True, length=20),
    }
    for name in ("hann", "hamming", "blackman", "bartlett"):
        results[name] = torch.cat([getattr(torch, f"{name}_window")(7, periodic) for periodic in (False, True)])
    for scale, norm in (("htk", None), ("slaney", "slaney")):
        results[scale] = torch.tensor(mel_filter_bank(33, 6, 100.0, 7000.0, 16000, norm, scale)).float()
    return {name: torch.view_as_real(y) if y.is_complex() else y for name, y in results.items()}


def distributions() -> dict[str, Tensor]:
    a, b = torch.rand(2, 3) * 3 + 0.2, torch.rand(2, 3) * 3 + 0.2
    roots = torch.randn(2, 2, 3, 3)
    one, other = roots @ roots.mT + torch.eye(3)
    pairs = {
        "normal": (d.Normal(a, b), d.Normal(b, a)),
        "uniform": (d.Uniform(a, a + b), d.Uniform(0.0, 9.0)),
        "multivariate": (d.MultivariateNormal(a, one), d.MultivariateNormal(b, other)),
        "bernoulli": (d.Bernoulli(a / 4), d.Bernoulli(logits=b)),
        "categorical": (d.Categorical(a), d.Categorical(logits=b)),
        "poisson": (d.Poisson(a), d.Poisson(b)),
        "gamma": (d.Gamma(a, b), d.Gamma(b, a)),
        "beta": (d.Beta(a, b), d.Beta(b, a)),
        "dirichlet": (d.Dirichlet(a), d.Dirichlet(b)),
    }
    results = {"a": a, "b": b, "one": one, "other": other}
    for name, (p, q) in pairs.items():
        value = p.sample((4,))
        results |= {f"{name}.value": value, f"{name}.log_prob": p.log_prob(value), f"{name}.kl": d.kl_divergence(p, q)}
        if name == "poisson":
            # PyTorch has no entropy for it.
            logs = p.log_prob(torch.arange(60.0)[:, None, None])
            results["poisson.entropy"] = -(logs.exp() * logs).sum(0)
        else:
            results[f"{name}.entropy"] = p.entropy()
    return results


def layers() -> dict[str, Tensor]:
    x = torch.randn(2, 3, 5)
    results: dict[str, Tensor] = {}
    for name, wrap in (("weight_norm", nn.utils.weight_norm), ("spectral_norm", nn.utils.spectral_norm)):
        layer = wrap(nn.ConvTranspose1d(3, 4, 2))
        nn.init.normal_(next(weight for key, weight in layer.named_parameters() if key != "bias"))
        results |= {f"{name}.state.{key}": value.clone() for key, value in layer.state_dict().items()}
        layer(x)
        results[f"{name}.output"] = layer(x)
        results[f"{name}.output"].square().sum().backward()
        results |= {f"{name}.grad.{key}": weight.grad for key, weight in layer.named_parameters()}
    return results | {"layer_input": x}


def lbfgs() -> dict[str, Tensor]:
    x = torch.tensor([-0.5, 0.3, 0.8], requires_grad=True)
    optimizer = torch.optim.LBFGS([x], lr=0.5, max_iter=4, history_size=3)

    def loss() -> Tensor:
        x.grad = None
        value = (x.cosh() * torch.arange(1, 4)).sum() + (x.sum() - 2).square()
        value.backward()
        return value

    for _ in range(2):
        optimizer.step(loss)
    return {"lbfgs": x}


def random_index(rng: random.Random) -> tuple[list[Any], list[Any]]:
    """An index for Python, and its description."""
    items: list[Any] = []
    described: list[Any] = []
    dim, has_ellipsis = 0, False
    while dim < len(INDEXED) and (has_ellipsis or not items or rng.random() < 0.85):
        size, kind = INDEXED[dim], rng.choice(["at", "range", "range", "new", "ellipsis", "tensor", "tensor", "mask"])
        item: Any
        text: Any
        if kind == "at":
            item = text = rng.randrange(-size, size)
        elif kind == "range":
            ends = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
            text = [*ends, rng.choice([1, 1, 2, -1, -2])]
            item = slice(*text)
        elif kind == "new":
            item, text, dim = None, "new", dim - 1
        elif kind == "ellipsis" and not has_ellipsis:
            item, text, dim, has_ellipsis = ..., "...", rng.randint(dim, len(INDEXED)) - 1, True
        else:
            is_mask = kind == "mask"
            shape = INDEXED[dim : dim + rng.randint(1, 2)] if is_mask else rng.choice([(2,), (1,), (3, 1), (1, 2)])
            numbers = [rng.random() < 0.5 if is_mask else rng.randrange(-size, size) for _ in range(math.prod(shape))]
            item, text = np.array(numbers).reshape(shape), {"shape": shape, "numbers": numbers}
            dim += len(shape) - 1 if is_mask else 0
        items.append(item)
        described.append(text)
        dim += 1
    return items, described


def indices() -> list[dict[str, Any]]:
    rng, places = random.Random(0), np.arange(math.prod(INDEXED)).reshape(INDEXED)
    cases: list[dict[str, Any]] = []
    while len(cases) < 200:
        items, described = random_index(rng)
        try:
            taken = np.array(places[tuple(items)])
        except IndexError:
            cases.append({"index": described})
            continue
        x = torch.zeros(places.size, requires_grad=True)
        (x[torch.tensor(taken.flatten())] * (torch.arange(taken.size) % 7)).sum().backward()
        gradient = [int(number) for number in x.grad]
        cases.append({"index": described, "shape": taken.shape, "places": taken.flatten().tolist(), "grad": gradient})
    return cases


def main() -> None:
    torch.manual_seed(0)
    results = signals() | distributions() | layers() | lbfgs()
    save_file({name: y.detach().contiguous().clone() for name, y in results.items()}, FIXTURES / "ops.safetensors")
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in indices())
    (FIXTURES / "indices.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
