#!/usr/bin/env python3
"""Writes the fixtures of tests/suite/training: what PyTorch computes, and files that PyTorch and NumPy wrote.

tests/fixtures/training.safetensors holds, computed in f64:

- for each layer and loss, `NAME.state.*`, `NAME.input.N`, `NAME.output.N`, the `NAME.buffers` afterwards, and the
  `NAME.grads` of the float inputs and then the parameters, under the upstream gradient cos(0), cos(1), ...
- `optimizer.NAME`, the weights after twenty steps, and `schedule.NAME`, twenty rates

It needs `torch`, `torchvision`, `numpy` and `safetensors`.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.nn.utils import rnn
from torch.optim import lr_scheduler
from torchvision.ops import sigmoid_focal_loss

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
FILES = FIXTURES / "files"
STEPS = 20

tensors: dict[str, Tensor] = {}
randn = torch.randn


def flat(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.detach().flatten().float() for part in [*parts, torch.zeros(0)]])


def leaves(output: Tensor | tuple) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else [leaf for part in output for leaf in leaves(part)]


def case(name: str, module: nn.Module, *inputs: Tensor, call: Callable | None = None, pt: bool = False) -> None:
    """Records a forward and a backward pass. With `pt`, the state goes to a file of its own by `torch.save`."""
    for key, value in module.state_dict().items():
        # Nothing stays at zero or one, where a mistake in its use would not show.
        if value.is_floating_point():
            value.uniform_(0.5 if "running_var" in key else -0.6, 0.6)
        if not pt:
            tensors[f"{name}.state.{key}"] = value.clone()
    if pt:
        torch.save(module.state_dict(), FILES / f"{name}.pt")
    tensors.update({f"{name}.input.{at}": x.clone() for at, x in enumerate(inputs)})

    module.double()
    wide = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    outputs = leaves(call(module, *wide) if call else module(*wide))
    upstream = [torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape) for y in outputs]
    sources = [x for x in wide if x.requires_grad] + list(module.parameters())
    grads = torch.autograd.grad(outputs, sources, upstream, materialize_grads=True)
    tensors.update({f"{name}.output.{at}": y.detach().float().contiguous() for at, y in enumerate(outputs)})
    tensors[f"{name}.grads"] = flat(list(grads))
    tensors[f"{name}.buffers"] = flat([buffer for _, buffer in sorted(module.named_buffers())])


def layers() -> None:
    line, image, ids = randn(2, 4, 7), randn(2, 2, 5, 4), torch.tensor([[0, 2, 2], [4, 1, 0]])
    case("linear", nn.Linear(7, 3), line)
    case("embedding", nn.Embedding(5, 3, padding_idx=2), ids)
    case("embedding_bag", nn.EmbeddingBag(5, 3, padding_idx=0), ids)
    case("embedding_bag_runs", nn.EmbeddingBag(5, 3, mode="sum"), ids.flatten(), torch.tensor([0, 2, 2]), randn(6))
    case("conv1d", nn.Conv1d(4, 2, 3, stride=2, padding=1, groups=2), line)
    case("conv1d_causal", nn.Conv1d(4, 2, 3, dilation=2), line, call=lambda m, x: m(functional.pad(x, (4, 0))))
    case("conv2d", nn.Conv2d(2, 4, 3, padding="same", dilation=(2, 1), groups=2, bias=False), image)
    case("conv_transpose1d", nn.ConvTranspose1d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2), line)
    case("conv_transpose2d", nn.ConvTranspose2d(2, 1, (2, 3), stride=(2, 1), dilation=(1, 2)), image)
    case("max_pool1d", nn.MaxPool1d(3, stride=2, padding=1), line)
    case("max_pool2d", nn.MaxPool2d(2, ceil_mode=True), image)
    case("avg_pool1d", nn.AvgPool1d(2), line)
    case("avg_pool2d", nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False), image)
    case("adaptive_avg_pool1d", nn.AdaptiveAvgPool1d(3), line)
    case("adaptive_avg_pool2d", nn.AdaptiveAvgPool2d((3, 2)), image)
    case("adaptive_max_pool1d", nn.AdaptiveMaxPool1d(5), line)
    case("adaptive_max_pool2d", nn.AdaptiveMaxPool2d((3, 2)), image)
    case("upsample", nn.Upsample(scale_factor=2), line)
    case("upsample_bilinear", nn.Upsample(size=(3, 6), mode="bilinear", align_corners=True), image)
    case("batch_norm1d", nn.BatchNorm1d(4, momentum=0.3), line)
    case("batch_norm1d_rows", nn.BatchNorm1d(3), randn(5, 3))
    case("batch_norm2d", nn.BatchNorm2d(2), image)
    case("layer_norm", nn.LayerNorm(7), line)
    case("rms_norm", nn.RMSNorm(7), line)
    case("group_norm", nn.GroupNorm(2, 4), line)
    case("flatten", nn.Flatten(), image)
    for kind in (nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Mish, nn.Softplus, nn.LogSigmoid, nn.Hardsigmoid):
        case(kind.__name__.lower(), kind(), 3 * randn(8))
    others = [nn.Hardswish(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.Hardtanh(-1, 2), nn.Softmax(0), nn.LogSoftmax(-1)]
    for layer in [*others, nn.GLU(1)]:
        case(type(layer).__name__.lower(), layer, 3 * randn(2, 4))
    case("gelu_tanh", nn.GELU("tanh"), 3 * randn(8))

    convolution = nn.Conv2d(2, 3, 3, padding=1)
    convolution.weight.data = convolution.weight.data.contiguous(memory_format=torch.channels_last)
    stage = [convolution, nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)]
    cnn = nn.Sequential(*stage, nn.Flatten(), nn.Dropout(0.5), nn.Linear(12, 2))
    case("cnn", cnn.eval(), image, pt=True)


def sequences() -> None:
    x, memory = randn(3, 2, 4), randn(5, 2, 4)
    padding = torch.tensor([[False] * 5, [False, False, False, True, True]])
    future = torch.ones(3, 3, dtype=torch.bool).triu(1)
    lstm = nn.LSTM(4, 2, num_layers=2, bidirectional=True, batch_first=True)
    case("lstm", lstm, x, randn(4, 3, 2), randn(4, 3, 2), call=lambda m, x, h, c: m(x, (h, c)), pt=True)
    case("lstm_unbatched", nn.LSTM(4, 3, bias=False), randn(5, 4))
    case("gru", nn.GRU(4, 2, num_layers=2, bidirectional=True), x, randn(4, 2, 2))

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **masks: Tensor) -> Tensor:
        return module(q, k, v, **masks)[0]

    attention = partial(nn.MultiheadAttention, 4, 2)
    case("self_attention", attention(batch_first=True), randn(2, 3, 4), call=lambda m, x: attend(m, x, x, x))
    case("causal_attention", attention(), randn(3, 4), call=lambda m, x: attend(m, x, x, x, attn_mask=future))
    case(
        "cross_attention",
        attention(bias=False),
        *(x, memory, padding, torch.rand(4, 3, 5).index_fill(2, torch.tensor(0), 0) > 0.7),
        call=lambda m, q, kv, padding, mask: attend(m, q, kv, kv, key_padding_mask=padding, attn_mask=mask),
    )
    case(
        "attention_of_other_sizes",
        attention(kdim=3, vdim=2),
        *(x, randn(5, 2, 3), randn(5, 2, 2), randn(3, 5)),
        call=lambda m, q, k, v, mask: attend(m, q, k, v, attn_mask=mask),
    )

    layer = nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4), enable_nested_tensor=False).eval()
    case("encoder", encoder, randn(2, 5, 4), padding, call=lambda m, x, p: m(x, src_key_padding_mask=p), pt=True)
    decoder = nn.TransformerDecoderLayer(4, 2, 6, dropout=0, layer_norm_eps=1e-3, norm_first=True, bias=False)
    case("decoder_layer", decoder, x, memory)
    case(
        "transformer",
        nn.Transformer(4, 2, 1, 1, 6, dropout=0, batch_first=True),
        *(randn(2, 5, 4), randn(2, 3, 4), padding),
        call=lambda m, src, tgt, p: m(src, tgt, tgt_mask=future, src_key_padding_mask=p, memory_key_padding_mask=p),
    )


def recurrences() -> None:
    x, lengths = randn(5, 3, 4), torch.tensor([3, 5, 1])

    def packed(module: nn.Module, x: Tensor, lengths: Tensor, *state: Tensor) -> tuple:
        output, last = module(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state or None)
        return rnn.pad_packed_sequence(output)[0], last

    projected = nn.LSTM(4, 3, num_layers=2, bidirectional=True, proj_size=2)
    case("lstm_projected_padded", projected, x, lengths, randn(4, 3, 2), randn(4, 3, 3), call=packed)
    case("gru_padded", nn.GRU(4, 2, bidirectional=True), x, lengths, call=packed)
    case("rnn", nn.RNN(4, 3, num_layers=2, bidirectional=True), x, randn(4, 3, 3))
    case("rnn_relu", nn.RNN(4, 3, nonlinearity="relu", bias=False, batch_first=True), x)
    case("lstm_cell", nn.LSTMCell(4, 2), x[0], randn(3, 2), randn(3, 2), call=lambda m, x, h, c: m(x, (h, c)))
    case("gru_cell", nn.GRUCell(4, 2), x[0, 0], randn(2))
    case("rnn_cell", nn.RNNCell(4, 2, bias=False), x[0])


def sparse_adam() -> None:
    table = nn.Embedding.from_pretrained(torch.arange(60.0).double().cos().view(20, 3), freeze=False, sparse=True)
    optimizer = optim.SparseAdam(table.parameters(), lr=0.02, betas=(0.8, 0.9), eps=1e-3)
    for step in range(STEPS):
        optimizer.zero_grad()
        (3 * table((torch.arange(5) ** 2 + 3 * step) % 15) + step).sin().sum().backward()
        optimizer.step()
    tensors["optimizer.sparse_adam"] = table.weight.detach()


def losses() -> None:
    a, b, c, p, q = randn(4, 3), randn(4, 3), randn(4, 3), torch.rand(4, 3), torch.rand(4, 3)
    labels, signs, weight = torch.tensor([2, 0, -100, 1]), torch.tensor([1, -1, -1, 1]), torch.tensor([0.5, 1, 2.0])

    def loss(name: str, function: Callable, *inputs: Tensor, **keywords: object) -> None:
        def reduced(_: nn.Module, *wide: Tensor) -> tuple:
            return tuple(function(*wide, reduction=reduction, **keywords) for reduction in ("mean", "sum", "none"))

        case(name, nn.Identity(), *inputs, call=reduced)

    loss("cross_entropy", functional.cross_entropy, a, labels, weight=weight.double(), label_smoothing=0.1)
    loss("soft_cross_entropy", functional.cross_entropy, a, b.softmax(1))
    loss("nll", functional.nll_loss, a, labels.abs() % 3, ignore_index=0)
    loss("mse", functional.mse_loss, a, b)
    loss("l1", functional.l1_loss, a, b)
    loss("huber", functional.huber_loss, a, b, delta=0.7)
    loss("smooth_l1", functional.smooth_l1_loss, a, b, beta=0.7)
    loss("bce", functional.binary_cross_entropy, p, q)
    loss("bce_with_logits", functional.binary_cross_entropy_with_logits, a, q, pos_weight=weight.double())
    loss("kl_div", functional.kl_div, a, q)
    loss("gaussian_nll", functional.gaussian_nll_loss, a, b, q + 0.1, full=True)
    loss("poisson_nll", functional.poisson_nll_loss, a, 3 * q)
    loss("triplet_margin", functional.triplet_margin_loss, a, b, c, swap=True)
    loss("cosine_embedding", functional.cosine_embedding_loss, a, b, signs, margin=-0.3)
    loss("margin_ranking", functional.margin_ranking_loss, a[:, 0], b[:, 0], signs, margin=0.4)
    loss("sigmoid_focal", sigmoid_focal_loss, a, q)


def weights() -> list[nn.Parameter]:
    """A tall matrix and a wide one."""
    return [nn.Parameter(torch.arange(12.0).double().cos().view(shape)) for shape in ((4, 3), (2, 6))]


def objective(parameters: list[nn.Parameter], step: int) -> Tensor:
    return torch.stack([(3 * w + step).sin().sum() + w.square().sum() for w in parameters]).sum()


def optimizers() -> None:
    cases: dict[str, Callable] = {
        "sgd": optim.SGD,
        "sgd_momentum": partial(optim.SGD, momentum=0.8, dampening=0.3, weight_decay=0.1),
        "sgd_nesterov": partial(optim.SGD, momentum=0.8, nesterov=True),
        "adam": partial(optim.Adam, weight_decay=0.1),
        "adam_amsgrad": partial(optim.Adam, betas=(0.8, 0.7), eps=1e-3, amsgrad=True),
        "adamw": optim.AdamW,
        "radam": partial(optim.RAdam, weight_decay=0.1),
        "radam_decoupled": partial(optim.RAdam, betas=(0.8, 0.9), weight_decay=0.1, decoupled_weight_decay=True),
        "rmsprop": optim.RMSprop,
        "rmsprop_centered": partial(optim.RMSprop, alpha=0.9, momentum=0.5, centered=True, weight_decay=0.1),
        "adagrad": optim.Adagrad,
        "adagrad_decayed": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5, weight_decay=0.1),
        "adadelta": partial(optim.Adadelta, rho=0.8, eps=1e-2, weight_decay=0.1),
        "muon": optim.Muon,
        "muon_matched": partial(optim.Muon, nesterov=False, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
    }
    for name, make in cases.items():
        parameters = weights()
        optimizer = make(parameters, lr=0.02)
        for step in range(STEPS):
            optimizer.zero_grad()
            objective(parameters, step).backward()
            optimizer.step()
        tensors[f"optimizer.{name}"] = nn.utils.parameters_to_vector(parameters).detach()

    for name, make in {"adam": optim.Adam, "radam": optim.RAdam}.items():
        parameters, scales = weights(), []
        optimizer, scaler = make(parameters, lr=0.02), torch.amp.GradScaler("cpu", growth_interval=3)
        for step in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(objective(parameters, step) * (torch.inf if step in (0, 1, 9) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        tensors[f"optimizer.scaled_{name}"] = nn.utils.parameters_to_vector(parameters).detach()
        tensors["scales"] = torch.tensor(scales)


def schedules() -> None:
    def sequence(optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler:
        stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return lr_scheduler.SequentialLR(optimizer, [*stages, lr_scheduler.CosineAnnealingLR(optimizer, 8)], [7, 11])

    cases: dict[str, Callable] = {
        "constant": lr_scheduler.ConstantLR,
        "step": partial(lr_scheduler.StepLR, step_size=6),
        "linear": partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0.1, total_iters=15),
        "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.9),
        "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=15, eta_min=0.01),
        "one_cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS, cycle_momentum=False),
        "sequence": sequence,
        "closure": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    }
    for name, make in cases.items():
        optimizer, rates = optim.SGD(weights(), lr=0.1), []
        scheduler = make(optimizer)
        for _ in range(STEPS):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        tensors[f"schedule.{name}"] = torch.tensor(rates, dtype=torch.float64)


def files() -> None:
    """Each tensor counts up from zero in some view, so the tests need no second copy of the values."""
    block = torch.arange(24.0).view(2, 3, 4)
    views: dict[str, Any] = OrderedDict(
        whole=block,
        transposed=torch.arange(6.0).view(2, 3).t(),
        permuted=block.permute(2, 0, 1),
        sliced=block[1, :, 1::2],
        expanded=block[0, 1].expand(2, 4),
        windows=block.flatten()[:5].unfold(0, 3, 1),
        scalar=block[1, 1, 1],
        empty=block[:, :0],
        nested={"epoch": 3, "note": "text", "list": [0.5, nn.Parameter(torch.arange(2.0))], 7: torch.arange(3)},
    )
    torch.save(views, FILES / "views.pt")
    torch.save(views, FILES / "views-legacy.pth", _use_new_zipfile_serialization=False)
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
    torch.save(
        {name: torch.arange(3).to(getattr(torch, name)) for name in names}, FILES / "dtypes.bin", pickle_protocol=4
    )
    torch.save(nn.Linear(1, 1), FILES / "module.pt")

    array = np.arange(24).reshape(2, 3, 4)
    np.save(FILES / "plain.npy", array.astype("<f4"))
    np.save(FILES / "fortran-big-endian.npy", np.asfortranarray(array.astype(">f8")))
    arrays: dict[str, Any] = {name: np.arange(3).astype(name) for name in names if name != "bfloat16"}
    np.savez_compressed(FILES / "dtypes.npz", **arrays)
    np.savez(FILES / "shapes.npz", np.array(5, ">i2"), empty=np.zeros((0, 2)))


def main() -> None:
    FILES.mkdir(exist_ok=True)
    for part in (layers, sequences, recurrences, losses, optimizers, sparse_adam, schedules, files):
        torch.manual_seed(0)
        part()
    save_file(tensors, FIXTURES / "training.safetensors")


if __name__ == "__main__":
    main()
