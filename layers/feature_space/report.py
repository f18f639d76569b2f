"""The table that `FeatureSpace.summary` and `check` give."""

import copy
import html
import itertools
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np

from kprep.data.bad_rows import Finding
from kprep.kernel.dates import EARLIEST, LATEST
from kprep.layers.core.profiles import Profile, holds_dates, unseen_to_expect
from kprep.layers.feature_space import drift
from kprep.layers.feature_space.labels import AboutLabel
from kprep.layers.feature_space.watching import Watched, moving_with_time

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIGURES = ("distinct", "missing", "unknown", "collisions")
_LONGEST_TEXT = 40
_LONGEST_REASON = 200
# What MathJax's delimiters and commands start with. It looks for none across an element's edge.
_STARTS_MATH = re.compile(r"[$\\`]")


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

    From `check` it also has each figure for the new data, as `new_distinct` and so on, and:

    - `drifted`: whether the data differs by more than chance, or None with nothing to compare it
      to; and `drift_reason`, in what.
    - `drift`: the share of rows that would have to move between groups of values for the two
      distributions to agree.
    - `new_unseen`: the share of values that `adapt` did not see, or of numbers outside their
      range; and `unseen`, the share to expect of unchanged data.
    - `new_unknown_examples`: the commonest values that are unknown, or else unseen.
    - `bad`: the number of rows that are refused for this feature's columns; and `bad_rows`, the
      first of them.

    Attributes:
        bad_rows: Those of every column, each a dict of its "row", "column", "value" and "message".
    """

    # Also for the pickles of reports that had none.
    bad_rows: Sequence[Finding] = ()
    _notes: Sequence[str] = ()

    def __init__(
        self,
        rows: dict[str, Profile],
        charts: dict[str, Profile],
        is_check: bool,
        bad_rows: Sequence[Finding] = (),
        notes: Sequence[str] = (),
    ) -> None:
        self._notes = notes
        self._rows, self._charts, self._is_check = rows, charts, is_check
        self.bad_rows = list(bad_rows)
        self._was_printed = False

    def __getitem__(self, name: str) -> Profile:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_dict(self) -> dict[str, Profile]:
        """A copy of the figures by feature, in the types that `json.dumps` takes."""
        return copy.deepcopy(self._rows)

    def _cells(self) -> list[list[str]]:
        of_a_check = ["unseen", "drift", "bad", "drifted", "new unknown values"]
        has_reasons = not self._is_check and any(row.get("reason") for row in self._rows.values())
        header = ["feature", "encoding", "width", *_FIGURES]
        table = [header + of_a_check * self._is_check + ["why"] * has_reasons]
        for name, row in self._rows.items():
            cells = [printable(name), row["encoding"], _figure(row, "width")]
            for key in (*_FIGURES, *["unseen"] * self._is_check):
                has_new = row.get(f"new_{key}") is not None
                cells.append(_figure(row, key) + (f" -> {_figure(row, f'new_{key}')}" * has_new))
            if self._is_check:
                verdict = {True: f"yes: {row.get('drift_reason')}", False: "no", None: ""}
                examples = ", ".join(map(printable, row.get("new_unknown_examples") or ()))
                cells += [_figure(row, "drift"), _figure(row, "bad") if row.get("bad") else ""]
                cells += [verdict[row.get("drifted")], examples]
            table.append(
                cells + [printable(row.get("reason") or "", _LONGEST_REASON)] * has_reasons
            )
        return table

    def _all_notes(self) -> Sequence[str]:
        if not self.bad_rows:
            return self._notes
        row, column, value = (self.bad_rows[0][key] for key in ("row", "column", "value"))
        first = f"The first bad value is in row {row}, column {column!r}: {value}"
        return [*self._notes, printable(first, _LONGEST_REASON)]

    def __str__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        figures = range(2, 10 if self._is_check else 7)
        lines = [
            "  ".join(
                cell.rjust(width) if place in figures else cell.ljust(width)
                for place, (cell, width) in enumerate(zip(cells, widths, strict=True))
            ).rstrip()
            for cells in table
        ]
        notes = self._all_notes()
        return "\n".join([*lines, *[""] * bool(notes), *notes])

    def mark_printed(self) -> None:
        """Keeps a terminal from showing it a second time, as the value of a line."""
        self._was_printed = True

    def __repr__(self) -> str:
        return f"<Report of {len(self)} features>" if self._was_printed else str(self)

    def _repr_html_(self) -> str:
        header, *body = self._cells()

        def line(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{_as_html(cell)}</{tag}>" for cell in cells) + "</tr>"

        rows = "".join(line(cells, "td") for cells in body)
        table = f"<table><thead>{line(header, 'th')}</thead><tbody>{rows}</tbody></table>"
        notes = "".join(f"<p>{_as_html(note)}</p>" for note in self._all_notes())
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    def plot(self, max_features: int = 12) -> "Figure":
        """A matplotlib figure of up to `max_features` distributions, the most drifted first."""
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

    def _draw(self, axes: "Axes", name: str) -> None:
        labels, series = self._charts[name]["labels"], self._charts[name]["series"]
        used = np.flatnonzero(np.sum(list(series.values()), axis=0))
        for place, (label, shares) in enumerate(series.items()):
            offset = (place + 0.5) * 0.8 / len(series) - 0.4
            heights = np.array(shares)[used] * 100
            axes.bar(np.arange(len(used)) + offset, heights, 0.8 / len(series), label=label)
        ticks = [printable(labels[group], 14) for group in used]
        axes.set_xticks(range(len(used)), ticks, rotation=45, ha="right", parse_math=False)
        moved = _figure(self[name], "drift")
        axes.set_title(printable(name) + f", drift {moved}" * bool(moved), parse_math=False)
        axes.set_ylabel("% of values")


def printable(text: object, longest: int = _LONGEST_TEXT) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[: longest + 1])
    return shown if len(shown) <= longest else shown[: longest - 3] + "..."


def _as_html(text: str) -> str:
    return _STARTS_MATH.sub(r"<span>\g<0></span>", html.escape(text))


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
    features: Sequence[Watched],
    new: Mapping[str, Profile] | None = None,
    bad_rows: Sequence[Finding] = (),
    bad_counts: Mapping[str | None, int] | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """The summary, or with the profiles of `new` data the report of a check."""
    rows, charts, dated = {}, {}, moving_with_time(features)
    for one in features:
        profiles = {"": one.adapted} | ({} if new is None else {"new_": new[one.name]})
        row = dict(one.description)
        for prefix, figures in profiles.items():
            row = row | {prefix + key: figures.get(key) for key in _FIGURES} | one.description
            row[f"{prefix}distinct_is_exact"] = figures.get("is_exact")
        if new is not None:
            columns = [spec.name for spec in one.specs]
            row |= _comparison(one.adapted, new[one.name], one.name in dated)
            row["bad"] = sum((bad_counts or {}).get(name, 0) for name in columns)
            row["bad_rows"] = [bad for bad in bad_rows if bad["column"] in columns]
        labelled = zip(("adapted", "new"), profiles.values(), strict=False)
        series = {label: figures["shares"] for label, figures in labelled if figures}
        if series:
            figures = next(filter(None, profiles.values()))
            charts[one.name] = {"labels": _group_labels(one.layer, figures), "series": series}
        rows[one.name] = row
    if new is not None:
        for name, reason in drift.verdicts(features, new).items():
            rows[name] |= {"drifted": None if reason is None else bool(reason)}
            rows[name] |= {"drift_reason": reason or None}
    return Report(rows, charts, new is not None, bad_rows, notes)


def _comparison(old: Profile, new: Profile, moves_on: bool) -> Profile:
    return {
        "unseen": unseen_to_expect(old, new),
        "new_unseen": new.get("unseen") if old else None,
        "new_unknown_examples": new.get("examples"),
        "drift": drift.distance(old, new, moves_on),
    }


def label_notes(about: AboutLabel) -> list[str]:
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
        is_date = holds_dates(layer, figures)
        edges = [
            str(np.datetime64(int(x), "s"))[:10]
            if is_date and EARLIEST <= x <= LATEST
            else f"{x:.4g}"
            for x in figures["edges"]
        ]
        labels = [f"< {edges[0]}", *(f"≥ {edge}" for edge in edges)] if edges else ["all"]
    elif "unknown" in figures and hasattr(layer, "get_vocabulary"):
        tokens = layer.get_vocabulary(False)[:groups]
        labels = [*map(str, tokens[: groups - 1]), *[""] * groups][: groups - 1] + ["unknown"]
        if len(tokens) >= groups:
            labels[-2] = "others"
    else:
        labels = [f"group {group}" for group in range(groups)]
    return [*labels, "missing"]
