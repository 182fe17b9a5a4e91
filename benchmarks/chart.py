"""Draws the first table of docs/benchmarks.md as docs/images/speed.png."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main():
    overview = (DOCS / "benchmarks.md").read_text(encoding="utf-8").split("\n## ")[0]
    rows = re.findall(r"^\| (.+) \| (.+) \| ([\d.]+)x \|$", overview, re.MULTILINE)[::-1]
    ratios = [float(ratio) for _, _, ratio in rows]
    figure = Figure((8, 0.38 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if ratio >= 2 else "#a0aec0" for ratio in ratios]
    bars = axes.barh([work for work, _, _ in rows], ratios, color=colours)
    axes.bar_label(
        bars, [f"{ratio}x {peer}" for _, peer, ratio in rows], padding=4, backgroundcolor="white"
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.3 * max(ratios)), xlabel="Speed against the fastest peer, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
