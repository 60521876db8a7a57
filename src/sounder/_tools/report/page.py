"""The page: findings first, then for each task its results, curves, settings, time and diagnostics."""

import base64
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sounder._config.measure import EVAL_TOTAL, EVAL_TOTAL_HIGH
from sounder._health.findings import Finding
from sounder._runs import files
from sounder._tools.interval import estimate
from sounder._tools.report import charts
from sounder._tools.report.charts import Plot
from sounder._tools.report.markup import Markup, table, tag
from sounder._tools.report.setups import Record, Setup, by_task, differing, group, read, text
from sounder._training.results import VERDICT
from sounder._version import __version__
from sounder.errors import ConfigError

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PHASES = {
    "time_env": ("environment", "#27548a"),
    "time_act": ("acting", "#3d8f8a"),
    "time_learn": ("learning", "#a8642a"),
    "time_eval": ("evaluating", "#84589c"),
    "time_wait": ("waiting and overhead", "#8a94a3"),
}
_SHOWN_ELSEWHERE = ("steps", "seconds", "return_mean", "episodes", "updates", "eval_return", *_PHASES)
_SHOWN_ELSEWHERE += ("gradient_steps", "q_limit")
_MEANINGS = {
    "length_mean": "steps in an episode",
    "entropy": "how much the policy still explores",
    "kl": "how far an update moves the policy",
    "clip_fraction": "share of steps whose ratio was clipped",
    "explained_variance": "1 is a perfect critic, 0 no better than a constant",
    "q_mean": "mean value of replayed actions, in the environment's units",
    "rating": "Elo, against earlier versions; the untrained agent has 0",
    "opposed": "share of games in which some agents gained and others lost",
    "temperature": "weight of the entropy",
    "gradient_norm": "before clipping",
    "policy_lag": "updates between acting and learning",
    "first_ratio_error": "0 when actor and learner agree",
}
_MOST_CHARTS = 60


def _name(setup: Setup) -> Markup:
    colour, line = charts.colour(setup), charts.line_style(setup)
    style = f"background:{colour}" if line == "solid" else f"border:2px {line} {colour}"
    return tag("span", tag("i", style=style), setup.label, kind="key")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun == "search" else "s")


def _number(value: float | None, digits: int = 0) -> str:
    return "–" if value is None else f"{value:,.{digits}f}"


def _findings(setups: Sequence[Setup], problems: Sequence[str]) -> Iterator[Markup]:
    for problem in problems:
        yield tag("div", tag("b", "Left out. "), problem, kind="card finding")
    for setup in setups:
        by_code: dict[str, list[tuple[Record, Finding]]] = {}
        for record in setup.records:
            for finding in record.findings:
                by_code.setdefault(str(finding.code), []).append((record, finding))
        for code, found in by_code.items():
            record, first = found[0]
            hit = len({each.path for each, _ in found})
            where = (
                f"in {hit} of {len(setup.records)} seeds, such as {record.path}"
                if len(setup.records) > 1
                else record.path
            )
            yield tag(
                "div",
                tag("p", tag("code", code), _name(setup), tag("span", where, kind="note"), kind="row"),
                tag("p", first.evidence, " ", first.cause),
                tag("p", tag("b", first.advice)),
                kind="card finding",
            )
    if not any(record.findings for setup in setups for record in setup.records):
        yield tag("div", "No health findings.", kind="card clear")


def _total(record: Record, name: str) -> Markup:
    if record.deployed and (standing := record.deployed.standings().get(name)):
        return tag("span", standing, kind="" if record.deployed.is_within else "over")
    return tag("span", _number(record.result(EVAL_TOTAL + name), 2))


def _results(setups: Sequence[Setup]) -> Markup:
    search = setups[0].records[0].is_search
    returns = {"return_mean": "mean return"} if setups[0].records[0].has_env else {}
    returns |= {"eval_return": "evaluation"}
    own = {plot.y: plot.title for plot in charts.own_measures(setups)}
    columns = {"best": "best score"} if search else own | returns
    columns = {
        name: title
        for n, (name, title) in enumerate(columns.items())
        if n == 0 or any(record.last(name) is not None for setup in setups for record in setup.records)
    }
    totals = {"evaluations": 0} if search else {"steps": 0, "seconds": 1}
    rows: list[list[Any]] = []
    limited = charts.limited(setups)
    for setup in setups:
        several = len(setup.records) > 1
        if several:
            kept = [record for record in setup.records if not record.deployed or record.deployed.is_within]
            scores = [estimate([record.result(name) for record in kept]) for name in columns]
            cells = [tag("b", str(score or "–")) for score in scores]
            share = f"{len(kept)} of {len(setup.records)} kept the limits"
            cells += [tag("b", share if name in setup.limits else "–") for name in limited]
            rows.append([_name(setup), f"{len(setup.records)} seeds", *cells, *[""] * (len(totals) + 1)])
        for record in setup.records:
            path = tag("span", record.path, kind="note path")
            rows.append(
                [
                    path if several else [_name(setup), path],
                    record.settings.get("seed"),
                    *(_number(record.result(name), 4 if search else 2) for name in columns),
                    *(_total(record, name) for name in limited),
                    *(_number(record.last(name), digits) for name, digits in totals.items()),
                    tag("span", record.state, kind="live" if record.state == "in progress" else ""),
                ]
            )
    titles = [*columns.values(), *(f"total {name}" for name in limited), *totals]
    return table(["setup", "seed", *titles, "state"], rows, kind="numbers")


def _chart(setups: Sequence[Setup], plot: Plot, large: bool) -> Markup:
    source = "data:image/svg+xml;base64," + base64.b64encode(charts.svg(setups, plot, large)).decode()
    caption = tag(
        "figcaption",
        tag("b", plot.title),
        tag(
            "span",
            _MEANINGS.get(plot.y.rpartition("/")[2] if plot.y.startswith("policy/") else plot.y),
            kind="note",
        ),
        kind="row",
    )
    return tag("figure", caption, tag("img", src=source, alt=f"{plot.y} by {plot.x}"), kind="card")


def _verdicts(setups: Sequence[Setup]) -> Iterator[Markup]:
    for setup in setups:
        for record in setup.records:
            if record.rows and (verdict := record.rows[-1].get(VERDICT)):
                seed = f"seed {record.settings.get('seed')}" if len(setup.records) > 1 else None
                yield tag(
                    "p", _name(setup), seed and tag("span", seed, kind="note"), str(verdict), kind="row"
                )


def _curves(setups: Sequence[Setup]) -> Iterator[Markup]:
    plots = charts.headline(setups)
    yield tag("p", map(_name, setups), kind="row")
    yield tag("div", [_chart(setups, plot, large=True) for plot in plots], kind="grid large")
    if any(len(setup.records) > 1 for setup in setups):
        note = (
            "A thick line is the mean of the seeds, as far as all have run, and its band spans the "
            "lowest to the highest. In the table, ± is a 95% t interval."
        )
        yield tag("p", note, kind="note")
    if charts.limited(setups):
        note = (
            "A run with limits gives its best agent within them, which a dot marks. The table has that agent's "
            "evaluation, or else the last one. A mean is over the seeds that kept the limits."
        )
        yield tag("p", note, kind="note")


def _settings(setups: Sequence[Setup]) -> Iterator[Markup]:
    if names := differing([setup.settings for setup in setups]):
        yield tag("h3", "Settings that differ")
        rows = ([name, *(text(setup.settings.get(name)) for setup in setups)] for name in names)
        yield table(["setting", *map(_name, setups)], rows)
    shared = {
        name: value for name, value in setups[0].records[0].settings.items() if name not in (*names, "seed")
    }
    yield tag(
        "details",
        tag("summary", "Settings in common" if names else "Settings"),
        table(["setting", "value"], ([name, text(value)] for name, value in shared.items())),
    )


def _time(setups: Sequence[Setup]) -> Iterator[Markup]:
    bars, used = [], set[str]()
    for setup in setups:
        spent = {
            name: sum(
                np.nansum(r.column(name) * np.diff(r.column("seconds"), prepend=0)) for r in setup.records
            )
            for name in _PHASES
        }
        if (total := sum(spent.values())) > 0:
            shares = {name: seconds / total for name, seconds in spent.items() if seconds > 0}
            used |= shares.keys()
            parts = [
                tag(
                    "span",
                    f"{share:.0%}" if share > 0.05 else "",
                    title=f"{_PHASES[name][0]}: {share:.1%}",
                    style=f"width:{share:.2%};background:{_PHASES[name][1]}",
                )
                for name, share in shares.items()
            ]
            rate = sum(record.last("steps") or 0 for record in setup.records) / total
            bars.append([_name(setup), tag("div", parts, kind="bar"), tag("span", f"{rate:,.0f} steps/s")])
    if bars:
        keys = [
            tag("span", tag("i", style=f"background:{colour}"), title, kind="key")
            for name, (title, colour) in _PHASES.items()
            if name in used
        ]
        yield tag("h3", "Where the time went")
        yield tag("div", tag("div", bars, kind="bars"), tag("p", keys, kind="row note"), kind="card")


def _diagnostics(setups: Sequence[Setup]) -> Iterator[Markup]:
    """Every other column that holds numbers, whoever logged it."""
    records = [record for setup in setups for record in setup.records]
    names = dict.fromkeys(name for record in records for row in record.rows for name in row)
    shown = {*_SHOWN_ELSEWHERE, *(plot.y for plot in charts.headline(setups))}
    varied, constant = [], []
    for name in (name for name in names if name not in shown and not name.startswith(EVAL_TOTAL_HIGH)):
        values = np.concatenate([record.column(name) for record in records])
        if len(values := values[~np.isnan(values)]):
            if values.min() < values.max():
                varied.append(name)
            else:
                constant.append(f"{name} = {values[0]:g}")
    varied.sort(key=lambda name: (not name.startswith(("info/", "eval_info/")), name not in _MEANINGS))
    if varied or constant:
        yield tag("h3", "Diagnostics")
    plots = (Plot(name, "steps", name) for name in varied[:_MOST_CHARTS])
    yield tag("div", [_chart(setups, plot, large=False) for plot in plots], kind="grid")
    for title, rest in (("Constant throughout", constant), ("Only in metrics.jsonl", varied[_MOST_CHARTS:])):
        if rest:
            yield tag("p", f"{title}: {', '.join(rest)}.", kind="note")


def _section(task: str, setups: Sequence[Setup]) -> Markup:
    search = setups[0].records[0].is_search
    parts: list[Any] = [
        tag("h2", "Search" if search else task),
        _verdicts(setups),
        _curves(setups),
        _results(setups),
    ]
    if search:
        records = (record for setup in setups for record in setup.records)
        choices = ([r.path, tag("code", json.dumps(r.best_choice, ensure_ascii=False))] for r in records)
        return tag(
            "section",
            parts,
            tag("h3", "Best choice"),
            table(["search", "choice"], choices),
            _settings(setups),
        )
    return tag("section", parts, _settings(setups), _time(setups), _diagnostics(setups))


def _page(setups: Sequence[Setup], problems: Sequence[str]) -> str:
    """`problems` says why folders were left out."""
    own = [setup for setup in setups if not setup.is_candidate]
    kinds = ["search" if record.is_search else "run" for setup in own for record in setup.records]
    counts = " and ".join(_count(kinds.count(kind), kind) for kind in dict.fromkeys(kinds))
    written = f"{time.strftime('%Y-%m-%d %H:%M')} · Sounder {__version__}"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Sounder report: {counts}"),
        tag("style", Markup(Path(__file__).with_name("page.css").read_text("utf-8"))),
    ]
    body = [
        tag("h1", "Sounder report"),
        tag("p", f"{counts} in {_count(len(own), 'setup')} · {written}", kind="note"),
        tag("section", _findings(setups, problems), id="findings"),
        [_section(task, alike) for task, alike in by_task(setups).items()],
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")


def _paths(runs: Any) -> list[Path]:
    if isinstance(runs, str | os.PathLike):
        return [Path(runs).expanduser()]
    if hasattr(runs, "path"):
        if runs.path is None:
            raise ConfigError("A report is made from folders, and this run has none. Train it with out=.")
        return [runs.path]
    if not isinstance(runs, Iterable) or isinstance(runs, Mapping):
        raise ConfigError(f"report takes runs or the paths of their folders, not {runs!r:.80}.")
    return [path for each in runs for path in _paths(each)]


def _write(file: Path, data: bytes) -> None:
    with files.writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(file.absolute(), data)


def report(
    *runs: Any, out: str | os.PathLike[str] | None = None, png: str | os.PathLike[str] | None = None
) -> Path:
    """Write one HTML page about runs and searches, and return its path.

    Each of the `runs` is a folder that is or holds some, a result that has a `path`, or a list of those. The page is
    `out`, or else `report.html`: in the folder if there is one, and here if there are several. `png` names a picture of
    the learning curves.

    See docs/tools.md#report.
    """
    if not (paths := _paths(runs)):
        raise ConfigError("There is nothing to report on. Name a run, or a folder of runs.")
    records, problems = read(paths)
    for problem in problems:
        warnings.warn(f"left out: {problem}", stacklevel=2)
    setups, beside = group(records), paths[0] if len(paths) == 1 else Path()
    file = Path(out or beside / "report.html").expanduser()
    _write(file, _page(setups, problems).encode(errors="replace"))
    if png:
        _write(Path(png).expanduser(), charts.png(setups))
    return file
