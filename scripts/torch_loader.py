#!/usr/bin/env python3
"""Times torchvision's loader on a folder of images, as `transfer --time-loader` times ours."""

import argparse
import time

import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    # At its best: bytes go to the device, and become floats there.
    images = ImageFolder(args.folder, v2.Compose([v2.RandomResizedCrop(224, (0.6, 1.0)), v2.PILToTensor()]))
    on_gpu = args.device != "cpu"
    loader = torch.utils.data.DataLoader(
        images, 64, shuffle=True, num_workers=args.workers, persistent_workers=True, pin_memory=on_gpu
    )
    mean, std = (torch.full((3, 1, 1), number, device=args.device) for number in (0.45, 0.23))
    for _ in range(3):
        start = time.perf_counter()
        for x, _ in loader:
            x = x.to(args.device, non_blocking=True) / 255
            flips = torch.rand(len(x), 1, 1, 1, device=args.device) < 0.5
            x = (torch.where(flips, x.flip(-1), x) - mean) / std
        x.sum().item()
        print(f"{len(images) / (time.perf_counter() - start):.0f} images a second")


if __name__ == "__main__":
    main()
