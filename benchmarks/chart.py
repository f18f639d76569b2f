"""Draws the README's table of ratios as docs/speed.svg."""

import pathlib
import re

import matplotlib
import numpy as np
from matplotlib.figure import Figure

ROOT = pathlib.Path(__file__).parent.parent
BACKENDS = {"tensorflow": "#e69f00", "jax": "#0072b2", "torch": "#cc79a7"}
_ROW = re.compile(r"^\| (.+?) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", re.MULTILINE)


def draw() -> Figure:
    rows = _ROW.findall((ROOT / "README.md").read_text())
    figure = Figure(figsize=(8, 0.6 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    for index, (backend, colour) in enumerate(BACKENDS.items()):
        shown = [row[index + 1] for row in rows]
        places = np.arange(len(rows)) + (index - 1) * 0.27
        lengths = np.array(shown, float) - 1
        bars = axes.barh(places, lengths, 0.25, left=1, color=colour, label=backend)
        axes.bar_label(bars, shown, padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row[0].replace("`", "") for row in rows])
    axes.set(xscale="log", xlim=(1, 100), xlabel="Times faster than Keras (log scale)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    return figure


if __name__ == "__main__":
    # Fixed ids and no date, so that the file changes only with the figures.
    with matplotlib.rc_context({"svg.hashsalt": "kprep", "svg.fonttype": "none"}):
        draw().savefig(ROOT / "docs/speed.svg", metadata={"Date": None})
