#!/usr/bin/env python3
"""Writes what scikit-learn, torchvision and PyTorch give for metrics, image transforms and schedules.

The results go to tests/fixtures/data.safetensors, and a folder of small images to tests/fixtures/images/. It needs
`torch`, `torchvision`, `pillow` and `scikit-learn`.
"""

from pathlib import Path

import torch
import torchvision.transforms.v2.functional as F
from PIL import Image, ImageOps
from safetensors.torch import save_file
from sklearn import metrics
from torch import Tensor

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"


def scores() -> dict[str, Tensor]:
    labels = torch.multinomial(torch.tensor([0.8, 0.15, 0.05, 0.0]), 300, replacement=True)
    logits = torch.randn(300, 4) + 1.5 * torch.eye(4)[labels] - torch.tensor([0, 0, 0, 1])
    # Rounded, so that some tie.
    yes, is_rare = (logits[:, 1] * 2).round() / 2, (labels == 1).long()
    targets = torch.randn(300, 2) + torch.tensor([1000.0, 0.0])
    outputs = targets + torch.randn(300, 2) * torch.tensor([0.3, 0.8])
    chosen, chances = logits.argmax(1), logits.double().softmax(1)
    numbers = {
        "binary": metrics.precision_recall_fscore_support(is_rare, yes > 0, average="binary")[:3],
        "binary_auroc": metrics.roc_auc_score(is_rare, yes),
        "auroc": sum(metrics.roc_auc_score(labels == at, chances[:, at]) for at in range(3)) / 3,
        "perplexity": torch.tensor(metrics.log_loss(labels, chances, labels=range(4))).exp().item(),
        "r2": metrics.r2_score(targets.double(), outputs.double()),
        "confusion": metrics.confusion_matrix(labels, chosen),
    }
    for average in ("macro", "weighted", "micro"):
        numbers[average] = metrics.precision_recall_fscore_support(labels, chosen, average=average, zero_division=0)[:3]
    given = {"logits": logits, "labels": labels, "yes": yes, "targets": targets, "outputs": outputs}
    return given | {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}


def transforms() -> dict[str, Tensor]:
    pixels = (torch.rand(2, 3, 17, 20) ** 2 * 200 + 20).byte()
    x = pixels / 255
    return {
        "pixels": pixels,
        "brightness": F.adjust_brightness(x, 1.4),
        "contrast": F.adjust_contrast(x, 0.6),
        "saturation": F.adjust_saturation(x, 1.7),
        "sharpness": F.adjust_sharpness(x, 1.9),
        "hue": F.adjust_hue(x, -0.3),
        "posterize": F.posterize(pixels, 3) / 255,
        "solarize": F.solarize(x, 0.4),
        "autocontrast": F.autocontrast(x),
        "equalize": F.equalize(pixels) / 255,
        "standardize": F.normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[0],
        "resize": F.resize(x, [6, 23]),
        "shorter_side": F.resize(x, [7]),
        "center_crop": F.center_crop(x, [10, 23]),
    }


def images() -> dict[str, Tensor]:
    rows, columns = torch.meshgrid(torch.arange(24), torch.arange(32), indexing="ij")
    plain = F.to_pil_image(torch.stack([rows * 9, columns * 7, 250 - rows * 3 - columns * 4]).byte())
    turned, faint = Image.Exif(), plain.convert("RGBA")
    turned[0x0112] = 6
    faint.putalpha(100)
    files = {
        "Cats/ALPHA.PNG": faint,
        "Cats/cmyk.jpg": plain.convert("CMYK"),
        "Cats/deeper/grey.JPEG": plain.convert("L"),
        "dogs/palette.png": plain.convert("P"),
        "dogs/turned.jpg": plain,
    }
    resized, centres = [], []
    for name, image in files.items():
        path = FIXTURES / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=95, subsampling=0, exif=turned if "turned" in name else b"")
        read = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        resized.append(F.pil_to_tensor(F.resize(read, [6, 10])))
        centres.append(F.pil_to_tensor(F.center_crop(F.resize(read, [12]), [6, 6])))
    return {"resized": torch.stack(resized), "centres": torch.stack(centres)}


def schedules() -> dict[str, Tensor]:
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.5)
    optimizer.step()
    group, cycle, falls = optimizer.param_groups[0], [], []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20, three_phase=True)
    for _ in range(19):
        cycle.append([group["lr"], group["momentum"]])
        schedule.step()
    group["lr"], losses = 0.1, torch.rand(30, dtype=torch.float64) + torch.linspace(1, 0.5, 30)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, cooldown=2, min_lr=0.004)
    for loss in losses:
        plateau.step(loss)
        falls.append(group["lr"])
    rates = {"one_cycle": cycle, "plateau": falls}
    return {"losses": losses} | {name: torch.tensor(value, dtype=torch.float64) for name, value in rates.items()}


def main() -> None:
    torch.manual_seed(0)
    results = scores() | transforms() | images() | schedules()
    save_file({name: y.contiguous().clone() for name, y in results.items()}, FIXTURES / "data.safetensors")


if __name__ == "__main__":
    main()
