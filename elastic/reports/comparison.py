"""Several runs on the same charts, as one self-contained HTML page."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elastic.errors import InputError
from elastic.reports.charts import Mark, Point, Series, chart
from elastic.reports.curves import Curves
from elastic.reports.status import RunStatus, read_status
from elastic.reports.templates import render
from elastic.runs.events import Adopted
from elastic.runs.metrics import iter_metrics
from elastic.runs.progress import read_initial_score
from elastic.runs.run import Run

MOST_RUNS = 8
"""The style sheet has this many colours that can be told apart."""


@dataclass(frozen=True)
class _Compared:
    label: str
    style: str
    status: RunStatus
    curves: Curves
    origin: Adopted | None
    settings: dict[str, str]
    """Its config, by dotted key."""


def render_comparison(runs: Sequence[Run]) -> str:
    if len(runs) > MOST_RUNS:
        raise InputError(f"a report can draw {MOST_RUNS} runs, and {len(runs)} were given")
    names = Counter(run.folder.name for run in runs)
    compared = [
        _read(run, run.folder.name if names[run.folder.name] == 1 else run.location, f"run{number}")
        for number, run in enumerate(runs)
    ]
    starts = [
        Mark(one.label, one.style, origin.step, None, f"{one.label}: {origin.how} of {origin.source}")
        for one in compared
        if (origin := one.origin)
    ]

    def each(points: Callable[[Curves], Sequence[Point]], dots: bool = False) -> list[Series]:
        return [Series(one.label, one.style, points(one.curves), dots) for one in compared]

    evaluations = each(lambda curves: curves.eval_loss.points, dots=True)
    charts = [
        chart("Loss", "step", each(lambda curves: curves.loss.points), starts, y_scale="fit", wide=True),
        chart("Eval loss", "step", evaluations, starts, y_scale="fit", wide=True),
        chart("Learning rate", "step", each(lambda curves: curves.rate.points)),
        chart("Tokens a second", "step", each(lambda curves: curves.throughput.points)),
    ]
    keys = dict.fromkeys(key for one in compared for key in one.settings)
    differing = [key for key in keys if len({one.settings.get(key) for one in compared}) > 1]
    return str(render("comparison.html", runs=compared, charts=charts, keys=differing, now=time.time()))


def _read(run: Run, label: str, style: str) -> _Compared:
    status = read_status(run)
    curves = Curves(iter_metrics(run), status.step, initial=read_initial_score(run))
    config = {key: value for key, value in run.require_record().config.items() if key != "name"}
    return _Compared(label, style, status, curves, run.history().origin, dict(_flattened(config)))


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
