"""Draws the ratios in the rows that `turns.print_comparison` prints."""

import re
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_ROW = re.compile(r"\| (.+?) \|.*\| \*\*([\d.]+)x\*\* \|")


def draw_chart(lines: Iterable[str], path: Path) -> None:
    ratios = {row[1]: float(row[2]) for row in map(_ROW.fullmatch, lines) if row}
    figure = Figure(figsize=(7.5, 0.9 + 0.32 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), 0.65), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Times as fast as TorchRec's fastest path, on CPU")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tpurec"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
