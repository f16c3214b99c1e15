"""Several runs on the same charts, as one self-contained HTML page."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from elastic.config.changes import shown, values_of
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.errors import InputError
from elastic.reports.charts import Mark, Point, Series, chart
from elastic.reports.curves import Curves
from elastic.reports.status import RunStatus, read_status
from elastic.reports.templates import render
from elastic.runs.course import described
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
    """Its config with every amendment, by dotted key."""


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
    amended = [
        Mark(one.label, one.style, at, None, f"{one.label}, after step {at}: {described(amendment)}")
        for one in compared
        for amendment in one.status.amendments
        if (one.origin.step if one.origin else 0) <= (at := amendment.at_step) <= one.status.step
    ]
    marks = starts + amended

    def each(points: Callable[[Curves], Sequence[Point]], dots: bool = False) -> list[Series]:
        return [Series(one.label, one.style, points(one.curves), dots) for one in compared]

    evaluations = each(lambda curves: curves.eval_loss.points, dots=True)
    charts = [
        chart("Loss", "step", each(lambda curves: curves.loss.points), marks, y_scale="fit", wide=True),
        chart("Eval loss", "step", evaluations, marks, y_scale="fit", wide=True),
        chart("Learning rate", "step", each(lambda curves: curves.rate.points), amended),
        chart("Tokens a second", "step", each(lambda curves: curves.throughput.points), amended),
    ]
    keys = dict.fromkeys(key for one in compared for key in one.settings)
    differing = [key for key in keys if len({one.settings.get(key) for one in compared}) > 1]
    page = render(
        "comparison.html", runs=compared, charts=charts, keys=differing, described=described, now=time.time()
    )
    return str(page)


def _read(run: Run, label: str, style: str) -> _Compared:
    status = read_status(run)
    curves = Curves(iter_metrics(run), status.step, initial=read_initial_score(run))
    # Validating fills in the keys that were added after the run began.
    values = values_of(validate_section(RunConfig, run.require_record().config))
    del values["name"]
    for amendment in status.amendments:
        values |= amendment.values
    settings = {key: shown(value) for key, value in values.items() if value is not None}
    return _Compared(label, style, status, curves, run.history().origin, settings)
