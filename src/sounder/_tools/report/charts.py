"""Curves, drawn with matplotlib."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._config.measure import EVAL_TOTAL, EVALUATED, TOTAL, Measure
from sounder._tools.report.setups import Setup, by_task
from sounder.errors import _import_extra

_COLOURS = "#2563eb #e8710a #0d9467 #c2298a #7c4dcc #0aa2c0 #b08900 #d92d20 #5b6778 #6b9a00".split()  # noqa: SIM905
_LIMIT = "#1c2430"
_POINTS, _LEGEND_CHARACTERS = 300, 130
_STYLE = {
    "text.parse_math": False,  # Users' names are text, whatever dollar signs they hold.
    "svg.fonttype": "none",
    "svg.hashsalt": "sounder",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#b8c0cc",
    "axes.labelcolor": "#5b6778",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.01,
    "grid.color": "#e9ecf1",
    "xtick.color": "#5b6778",
    "ytick.color": "#5b6778",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_FLOORS = {"explained_variance": -1.0}
"""Early values far below these would flatten the rest of a curve."""


class Plot(NamedTuple):
    """Two columns of the rows."""

    title: str
    x: str
    y: str


def colour(setup: Setup) -> str:
    return _COLOURS[setup.number % len(_COLOURS)]


def line_style(setup: Setup) -> Any:
    """Return the style that sets apart setups of one colour, by a name that matplotlib and CSS share."""
    return ("solid", "dashed", "dotted")[setup.number // len(_COLOURS) % 3]


def own_measures(setups: Sequence[Setup]) -> list[Plot]:
    """The columns that `best_by` names, other than the returns."""
    measures = dict.fromkeys(Measure.of(setup.settings)[:2] for setup in setups)
    return [
        Plot(f"{column} (lower is better)" if sign < 0 else column, "steps", column)
        for column, sign in measures
        if column not in ("return_mean", "eval_return")
    ]


def limited(setups: Sequence[Setup]) -> list[str]:
    return list(dict.fromkeys(name for setup in setups for name in setup.limits))


def _has(setups: Sequence[Setup], column: str) -> bool:
    return any(record.last(column) is not None for setup in setups for record in setup.records)


def policy_returns(setups: Sequence[Setup]) -> list[str]:
    """The columns that have the return of each policy of a game."""
    names = (name for setup in setups for record in setup.records for row in record.rows for name in row)
    return [
        name for name in dict.fromkeys(names) if name.startswith("policy/") and name.endswith("/return_mean")
    ]


def headline(setups: Sequence[Setup]) -> list[Plot]:
    if setups[0].records[0].is_search:
        return [
            Plot("Best score so far", "evaluations", "best"),
            Plot("Mean score of a batch", "evaluations", "mean"),
        ]
    plots = [
        *own_measures(setups),
        *(Plot(f"Mean return of {name.split('/')[1]}", "steps", name) for name in policy_returns(setups)),
    ]
    if setups[0].records[0].has_env:
        plots += [
            Plot("Mean return by steps", "steps", "return_mean"),
            Plot("Mean return by time", "seconds", "return_mean"),
        ]
    elif all(plot.y != "policy_loss" for plot in plots):
        plots.append(Plot("Loss of the policy", "steps", "policy_loss"))
    if _has(setups, "eval_return"):
        plots.append(Plot("Return in evaluation", "steps", "eval_return"))
    for name in limited(setups):
        for prefix, where in ((EVAL_TOTAL, "evaluation"), (TOTAL, "training")):
            if all(plot.y != prefix + name for plot in plots):
                plots.append(Plot(f"Total {name} in {where}", "steps", prefix + name))
    return plots


def _short(value: float, least: float) -> str:
    """Return the number as text, which has a suffix from `least` upwards."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(size, least) <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:,.6g}"


def _draw_setup(axes: Any, setup: Setup, plot: Plot, each_seed: bool) -> None:
    curves = []
    for record in setup.records:
        x, y = record.column(plot.x), record.column(plot.y)
        if (known := ~np.isnan(x + y)).any():
            curves.append((x[known], y[known]))
    style = {"color": colour(setup), "linewidth": 1.7 if each_seed else 1.2}
    style["linestyle"] = line_style(setup)
    start, end = max((x[0] for x, _ in curves), default=0), min((x[-1] for x, _ in curves), default=0)
    together = len(curves) > 1 and start < end
    if together:  # Only where every seed has data, or the mean would jump as each one ends.
        grid = np.linspace(start, end, _POINTS)
        values = np.array([np.interp(grid, *curve) for curve in curves])
        axes.fill_between(grid, values.min(0), values.max(0), color=colour(setup), alpha=0.14, linewidth=0)
        axes.plot(grid, values.mean(0), **style)
    for x, y in curves:
        if not together:
            axes.plot(x, y, marker="o" if len(x) < 10 else "", markersize=3, **style)
        else:
            first = 0 if each_seed else np.searchsorted(x, end)
            axes.plot(x[first:], y[first:], color=colour(setup), linewidth=0.6, alpha=0.45)


def _draw_limits(axes: Any, setups: Sequence[Setup], plot: Plot) -> None:
    """Draw the limits on a total and, on the curves of evaluations, a dot for each agent that a run gives."""
    limits = {
        limit
        for setup in setups
        for name, limit in setup.limits.items()
        if plot.y in (TOTAL + name, EVAL_TOTAL + name)
    }
    for limit in limits:
        axes.axhline(limit, color=_LIMIT, linewidth=1, linestyle="--")
        place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axes.text(0.995, limit, f"limit {limit:g}", color=_LIMIT, **place)
    for setup in setups if plot.y.startswith(EVALUATED) else ():
        for agent in (record.deployed for record in setup.records):
            if agent and agent.is_within and (value := agent.row.get(plot.y)) is not None:
                axes.plot(
                    agent.row["steps"], value, "o", color=colour(setup), mec="white", clip_on=False, zorder=5
                )


def _draw(axes: Any, setups: Sequence[Setup], plot: Plot, each_seed: bool) -> None:
    for setup in setups:
        _draw_setup(axes, setup, plot, each_seed)
    if not axes.lines:
        axes.text(0.5, 0.5, "Nothing to draw yet", ha="center", color="#5b6778", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    if plot.y == "return_mean":
        for target in {t for setup in setups if isinstance(t := setup.settings.get("target"), int | float)}:
            axes.axhline(target, color="#5b6778", linewidth=0.8, linestyle="--")
    _draw_limits(axes, setups, plot)
    low, high = axes.get_ylim()
    if low < _FLOORS.get(plot.y, low) < high:
        axes.set_ylim(_FLOORS[plot.y], 1.05)
    axes.set_xlim(left=0)
    axes.set_xlabel(plot.x)
    axes.locator_params(nbins=6 if each_seed else 4)
    axes.xaxis.set_major_formatter(lambda value, _: _short(value, 1e3))
    axes.yaxis.set_major_formatter(lambda value, _: _short(value, 1e4))


@contextlib.contextmanager
def _figure(width: float, height: float, **options: Any) -> Iterator[Any]:
    figures = _import_extra("matplotlib.figure", "report")
    from matplotlib import style

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield figures.Figure(figsize=(width, height), **options)


def svg(setups: Sequence[Setup], plot: Plot, large: bool) -> bytes:
    """Return a chart with no title or legend, since the page has those as text."""
    width, height = (5.6, 3.3) if large else (3.6, 2.1)
    with _figure(width, height) as figure:
        # Fixed margins line the charts up, and save laying each one out twice.
        figure.subplots_adjust(0.62 / width, 0.42 / height, 1 - 0.2 / width, 1 - 0.08 / height)
        _draw(figure.subplots(), setups, plot, each_seed=large)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    return buffer.getvalue()


def _grid(charts: int) -> tuple[int, int]:
    return math.ceil(charts / 2), min(charts, 2)


def png(setups: Sequence[Setup]) -> bytes:
    """The learning curves, with a block for each task."""
    tasks = by_task(setups)
    grids = [_grid(len(headline(own))) for own in tasks.values()]
    heights = [0.6 + 3.2 * lines for lines, _ in grids]
    with _figure(10, sum(heights), layout="constrained") as figure:
        from matplotlib.lines import Line2D

        rows = figure.subfigures(len(tasks), squeeze=False, height_ratios=heights)[:, 0]
        for row, grid, (task, own) in zip(rows, grids, tasks.items(), strict=True):
            for n, plot in enumerate(headline(own), 1):
                axes = row.add_subplot(*grid, n)
                _draw(axes, own, plot, each_seed=True)
                title = plot.title if own[0].records[0].is_search else f"{task[-40:]}: {plot.title.lower()}"
                axes.set_title(title, loc="left", fontsize=10)
            labels = [f"{s.label}, {len(s.records)} seeds" if len(s.records) > 1 else s.label for s in own]
            lines = [Line2D([], [], color=colour(s), linestyle=line_style(s)) for s in own]
            columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 8))
            row.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return buffer.getvalue()
