"""The table that `FeatureSpace.summary` and `check` give."""

import html
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kprep.kernel.dates import EARLIEST, LATEST
from kprep.layers.feature_space.chain import layers_of, up_to_reported
from kprep.layers.feature_space.labels import AboutLabel
from kprep.layers.feature_space.outputs import width_of
from kprep.layers.feature_space.profiles import Profile
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.plan import Features

_FIGURES = ("distinct", "missing", "unknown", "collisions")
_LONGEST_TEXT = 40
_LONGEST_REASON = 200


class Report(Mapping[str, Profile]):
    """Figures by feature: text in a terminal, and a table in a notebook.

    Each feature has its `encoding` and `width`, and these, or None where they do not apply:

    - `distinct`: the number of distinct values, or of words.
    - `missing`: the share of values that are missing.
    - `unknown`: the share of the others that are out of vocabulary.
    - `collisions`: the share of distinct values that have a hash bin in common with another. For
      a cross it is an estimate, for the case that every combination of ids occurs.
    - `reason`: why `from_data` chose it for the label.
    - `leak`: if its column gives the label away, the share of its variance that it explains.

    From `check` it also has each figure for the new data, as `new_distinct` and so on;
    `new_unknown_examples`; and `drift`, the share of rows that would have to move between groups
    of values for the two distributions to agree.
    """

    # Also for the pickles of reports that had none.
    _notes: Sequence[str] = ()

    def __init__(
        self,
        rows: dict[str, Profile],
        charts: dict[str, Profile],
        is_check: bool,
        notes: Sequence[str] = (),
    ) -> None:
        self._notes = notes
        self._rows, self._charts, self._is_check = rows, charts, is_check
        self._was_printed = False

    def __getitem__(self, name: str) -> Profile:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _cells(self) -> list[list[str]]:
        header = ["feature", "encoding", "width", *_FIGURES]
        has_reasons = not self._is_check and any(row.get("reason") for row in self._rows.values())
        table = [header + ["drift", "new unknown values"] * self._is_check + ["why"] * has_reasons]
        for name, row in self._rows.items():
            cells = [printable(name), row["encoding"], _figure(row, "width")]
            for key in _FIGURES:
                has_new = row.get(f"new_{key}") is not None
                cells.append(_figure(row, key) + (f" -> {_figure(row, f'new_{key}')}" * has_new))
            if self._is_check:
                examples = row.get("new_unknown_examples") or ()
                cells += [_figure(row, "drift"), ", ".join(map(printable, examples))]
            table.append(
                cells + [printable(row.get("reason") or "", _LONGEST_REASON)] * has_reasons
            )
        return table

    def __str__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        figures = range(2, 8 if self._is_check else 7)
        lines = [
            "  ".join(
                cell.rjust(width) if place in figures else cell.ljust(width)
                for place, (cell, width) in enumerate(zip(cells, widths, strict=True))
            ).rstrip()
            for cells in table
        ]
        return "\n".join([*lines, *[""] * bool(self._notes), *self._notes])

    def mark_printed(self) -> None:
        """Keeps a terminal from showing it a second time, as the value of a line."""
        self._was_printed = True

    def __repr__(self) -> str:
        return f"<Report of {len(self)} features>" if self._was_printed else str(self)

    def _repr_html_(self) -> str:
        header, *body = self._cells()

        def safe(text: str) -> str:
            # Or a notebook would read what lies between two dollar signs as mathematics.
            return html.escape(text).replace("$", "<span>$</span>")

        def line(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{safe(cell)}</{tag}>" for cell in cells) + "</tr>"

        rows = "".join(line(cells, "td") for cells in body)
        notes = "".join(f"<p>{safe(note)}</p>" for note in self._notes)
        return f"<table><thead>{line(header, 'th')}</thead><tbody>{rows}</tbody></table>{notes}"

    def plot(self, max_features: int = 12) -> Any:
        """A matplotlib figure of the features' distributions, those that drifted most first."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError('Plotting needs matplotlib: pip install "kprep[plot]".') from error
        by_drift = sorted(self._charts, key=lambda name: -(self[name].get("drift") or 0))
        names = by_drift[:max_features]
        if not names:
            raise ValueError("There is no distribution to plot. Adapt the space, or check data.")
        across = min(len(names), 3)
        down = math.ceil(len(names) / across)
        figure, grid = pyplot.subplots(
            down, across, figsize=(4 * across, 2.8 * down), squeeze=False, layout="constrained"
        )
        for axes, name in itertools.zip_longest(grid.flat, names):
            if name is None:
                axes.set_axis_off()
            else:
                self._draw(axes, name)
        grid.flat[0].legend()
        # Or a notebook would show it twice.
        if "ipykernel" in sys.modules and _in_notebook():
            pyplot.close(figure)
        return figure

    def _draw(self, axes: Any, name: str) -> None:
        labels, series = self._charts[name]["labels"], self._charts[name]["series"]
        used = np.flatnonzero(np.sum(list(series.values()), axis=0))
        for place, (label, shares) in enumerate(series.items()):
            offset = (place + 0.5) * 0.8 / len(series) - 0.4
            heights = np.array(shares)[used] * 100
            axes.bar(np.arange(len(used)) + offset, heights, 0.8 / len(series), label=label)
        ticks = [printable(labels[group], 14) for group in used]
        axes.set_xticks(range(len(used)), ticks, rotation=45, ha="right", parse_math=False)
        drift = _figure(self[name], "drift")
        axes.set_title(printable(name) + f", drift {drift}" * bool(drift), parse_math=False)
        axes.set_ylabel("% of values")


def printable(text: object, longest: int = _LONGEST_TEXT) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[: longest + 1])
    return shown if len(shown) <= longest else shown[: longest - 3] + "..."


def _figure(row: Profile, key: str) -> str:
    value = row.get(key)
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{'>' * (row.get(f'{key}_is_exact') is False)}{value:,}"
    shown = "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}"
    return "~" * row["encoding"].startswith("cross") + shown


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def show(report: Report) -> Report:
    """Prints the report, unless a notebook is about to show it as the cell's value."""
    if not _in_notebook():
        print(report)
        report.mark_printed()
    return report


def make_report(
    table: Features, adapted: dict[str, Profile], new: dict[str, Profile] | None
) -> Report:
    rows, charts, about = {}, {}, table.layer.about_label
    by_name = {output.name: output for output in table.outputs}
    for name in [*(one.name for one in table.features), *table.layer.crosses_by_name]:
        output = by_name[name]
        layer, is_list = (
            up_to_reported(output.layer)[-1],
            any(None in x.shape for x in output.specs),
        )
        encoding = ", ".join(
            getattr(one, "encoding_name", "") or type(one).__name__
            for one in layers_of(output.layer)
        )
        row: Profile = {
            "encoding": ("cross" if output.sources else encoding) + " list" * is_list,
            "width": width_of(table, output),
        }
        if name in table.layer.embedded.features:
            row["encoding"] += ", embedded"
        if about.reasons:
            column = output.specs[0].name if len(output.specs) == 1 else None
            row |= {"reason": about.reasons.get(name), "leak": about.leaks.get(column)}
        profiles = {"": adapted.get(name, {})}
        if new is not None:
            profiles["new_"] = new.get(name, {})
        for prefix, figures in profiles.items():
            row |= {prefix + key: figures.get(key) for key in _FIGURES}
            row[f"{prefix}distinct_is_exact"] = figures.get("is_exact")
        if output.sources:
            combinations = math.prod(table.num_ids(by_name[source]) for source in output.sources)
            row["collisions"] = 1 - (1 - 1 / layer.num_bins) ** float(combinations - 1)
        labelled = zip(("adapted", "new"), profiles.values(), strict=False)
        series = {label: figures["shares"] for label, figures in labelled if figures}
        if new is not None:
            row["new_unknown_examples"] = profiles["new_"].get("examples")
            gaps = np.abs(np.subtract(*series.values())) if len(series) == 2 else None
            row["drift"] = None if gaps is None else float(gaps.sum() / 2)
        if series:
            figures = next(filter(None, profiles.values()))
            charts[name] = {"labels": _group_labels(layer, figures), "series": series}
        rows[name] = row
    return Report(rows, charts, new is not None, _notes(about) if new is None else ())


def _notes(about: AboutLabel) -> list[str]:
    leaks = [
        f"Possible leak: '{printable(name)}' gives the label away, as it alone explains "
        f"{share:.0%} of it. If it is not known before the label is, drop it in overrides."
        for name, share in about.leaks.items()
    ]
    left_out = about.left_out.items()
    return leaks + [
        f"Left out: '{printable(name)}', as {printable(why, _LONGEST_REASON)}."
        for name, why in left_out
    ]


def _group_labels(layer: keras.Layer, figures: Profile) -> list[str]:
    groups = len(figures["shares"]) - 1
    if "edges" in figures:
        is_date = bool(getattr(layer, "parts", ())) and layer.reads.kind == "times"
        edges = [
            str(np.datetime64(int(x), "s"))[:10]
            if is_date and EARLIEST <= x <= LATEST
            else f"{x:.4g}"
            for x in figures["edges"]
        ]
        labels = [f"< {edges[0]}", *(f"≥ {edge}" for edge in edges)] if edges else ["all"]
    elif isinstance(layer, LookupLayer):
        tokens = layer.get_vocabulary(False)[:groups]
        labels = [*map(str, tokens[: groups - 1]), *[""] * groups][: groups - 1] + ["unknown"]
        if len(tokens) >= groups:
            labels[-2] = "others"
    else:
        labels = [f"group {group}" for group in range(groups)]
    return [*labels, "missing"]
