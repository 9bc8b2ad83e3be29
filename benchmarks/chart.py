"""Draws docs/speed.svg from the README's table, so that the two cannot disagree."""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
_ROW = re.compile(r"^\| ([^|]+) \|[^|]+" + r"\| ([\d.]+)× \| ([\d.]+) " * 2, re.MULTILINE)
_TICKS = (0.5, 1, 2, 4)
Spread = tuple[float, float]
"""The geometric mean of some ratios, and the lowest of them."""


def _results(page: str) -> Iterator[tuple[str, list[Spread]]]:
    """Each row's work, with its spreads on 1 and 2 threads."""
    for name, *cells in _ROW.findall(page):
        yield name, [(float(mean), float(lowest)) for mean, lowest in (cells[:2], cells[2:])]


def _draw(results: list[tuple[str, list[Spread]]]) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for index, (label, shift) in enumerate((("1 thread", -0.16), ("2 threads", 0.16))):
        heights = [row + shift for row in range(len(results))]
        means, lowest = zip(*(spreads[index] for _, spreads in results), strict=True)
        axes.hlines(heights, lowest, means, f"C{index}", alpha=0.5)
        axes.plot(means, heights, "o", color=f"C{index}", markersize=5, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}×" for tick in _TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(results)), [name for name, _ in results])
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the fastest peer: geometric mean, with a line to the worst case")
    axes.legend()
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilery"})  # small, and the same every time
    page = (ROOT / "README.md").read_text(encoding="utf-8")
    _draw(list(_results(page))).savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None})
