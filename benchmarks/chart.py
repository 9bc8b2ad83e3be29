"""Draws docs/speed.svg from the tables of docs/performance.md, so that the two cannot disagree."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
_TABLE = re.compile(r"^\|(.*)\|\n\|[-:|]*\n((?:\|.*\n)+)", re.MULTILINE)
_TICKS = (0.5, 1, 2, 4, 8)
Spread = tuple[float, float]
"""The geometric mean of some ratios, and the lowest of them."""


def _results(page: str) -> Iterator[tuple[str, list[Spread]]]:
    """A table of cases gives one result, and a table of means one for each row. Each has 1 and 2 threads."""
    for header, body in _TABLE.findall(page):
        titles = [title.strip() for title in header.split("|")]
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in body.splitlines() if "**" not in line]
        if titles.count("lowest") == 2:
            places = [place for place, title in enumerate(titles) if title == "lowest"]
            for row in rows:
                yield row[0], [(float(row[place - 1]), float(row[place])) for place in places]
        elif "ms, 2 threads" in titles:
            columns = [[float(row[place]) for row in rows] for place, title in enumerate(titles) if title == "ratio"]
            yield titles[0], [(statistics.geometric_mean(ratios), min(ratios)) for ratios in columns]


def _draw(results: list[tuple[str, list[Spread]]]) -> Figure:
    figure = Figure(figsize=(8, 1 + 0.3 * len(results)), layout="constrained")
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
    axes.set_yticks(range(len(results)), [name.partition(",")[0] for name, _ in results])
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the fastest peer: geometric mean, with a line to the worst case")
    axes.legend()
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilery"})  # small, and the same every time
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    _draw(list(_results(page))).savefig(DOCS / "speed.svg", metadata={"Date": None})
