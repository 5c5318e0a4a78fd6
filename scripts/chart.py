#!/usr/bin/env python3
"""Draws docs/speed.svg from the tables of CUDA's timings in docs/benchmarks.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
TIMINGS = re.compile(r"^\| `([\w-]+)` \| ([\d.]+) \| ([\d.]+) \| [\d.]+× \|", re.MULTILINE)


def main() -> None:
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").split("\n## ")[1]
    ratios = {name: float(theirs) / float(ours) for name, ours, theirs in TIMINGS.findall(section)}
    names = sorted(ratios, key=ratios.__getitem__)

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oxyfuse", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 0.6 + 0.25 * len(names)), layout="constrained")
    bars = axes.barh(names, [ratios[name] for name in names], color="#c8552b")
    axes.bar_label(bars, fmt="%.2f×", padding=4)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.set_xlabel("Times as fast as PyTorch at its best, on an H200")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
