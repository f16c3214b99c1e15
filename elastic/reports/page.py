"""A run as one self-contained HTML page, in which no script may run."""

import json
import time
from typing import Any

from markupsafe import Markup

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.reports.charts import Mark, Point, Series, chart, drawable
from elastic.reports.curves import Curves
from elastic.reports.status import RunStatus, StatusReader
from elastic.reports.templates import render
from elastic.runs.course import described
from elastic.runs.metrics import iter_metrics, metrics_by_set
from elastic.runs.progress import read_initial_score
from elastic.runs.run import Run

_CLOCKS = [(86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")]
_SET_STYLES = 4
_MOST_METRICS = 24


def render_report(run: Run) -> str:
    reader = StatusReader(run)
    status, kept = reader.read(), Catalog(run).kept()
    curves = Curves(iter_metrics(run), status.step, (one.step for one in kept), read_initial_score(run))
    amended = [
        Mark("amendment", "amended", one.at_step, None, f"after step {one.at_step}: {described(one)}")
        for one in status.amendments
        if one.at_step <= status.step
    ]
    restarts = [
        Mark("restart", "restart", one.start_step, None, f"attempt {one.attempt}: {one.reason} {one.detail}")
        for one in status.attempts[1:]
        if one.reason != "amend"
    ]
    charts = [
        chart(
            "Loss",
            "step",
            _losses(curves),
            restarts + amended + _kept(kept, curves),
            y_scale="fit",
            wide=True,
        ),
        *_metrics(curves),
        chart("Learning rate", "step", [Series("rate", "train", curves.rate.points)], amended),
        _workers(status, reader.ledger.restore_times()),
        chart(
            "Tokens a second",
            "step",
            [Series("tokens a second", "train", curves.throughput.points)],
            restarts + amended,
        ),
    ]
    page = render(
        "page.html",
        status=status,
        now=time.time(),
        best_eval_loss=status.best_eval_loss,
        curves=curves,
        charts=charts,
        stragglers=[(one.attempt, rank) for one in status.attempts for rank in one.stragglers],
        kept=kept,
        generations=_generations(curves),
        described=described,
        decisions=run.history().decisions,
        config=json.dumps(run.require_record().config, indent=2, ensure_ascii=False),
    )
    return str(page)


def _losses(curves: Curves) -> list[Series]:
    sets = curves.eval_losses if len(curves.eval_losses) > 1 else {}
    return [
        Series("loss", "train", curves.loss.points),
        *(
            Series(f"eval: {name}", f"set{number % _SET_STYLES}", curve.points)
            for number, (name, curve) in enumerate(sets.items())
        ),
        Series("eval loss", "eval", curves.eval_loss.points, dots=True),
    ]


def _metrics(curves: Curves) -> list[Markup]:
    """A chart for each metric, with a line for each eval set."""
    charts, metrics = [], curves.eval_metrics
    for name, sets in [*metrics_by_set(metrics).items()][:_MOST_METRICS]:
        series = [Series(key, f"set{n % _SET_STYLES}", metrics[key].points) for n, key in enumerate(sets)]
        whole = Series(name, "eval", metrics[name].points, dots=True)
        charts.append(chart(name, "step", [*series, whole], y_scale="fit"))
    return charts


def _generations(curves: Curves) -> list[dict[str, Any]]:
    """The newest, each with what the first evaluation wrote for the same prompt."""
    if not curves.generations:
        return []
    first, last = curves.generations[0], curves.generations[-1]
    before = {one["prompt"]: one["output"] for one in first["generations"]}
    shown = []
    for one in last["generations"]:
        outputs = {first["step"]: before[one["prompt"]]} if one["prompt"] in before else {}
        shown.append(one | {"outputs": outputs | {last["step"]: one["output"]}})
    return shown


def _kept(kept: list[Checkpoint], curves: Curves) -> list[Mark]:
    return [
        Mark(
            "kept checkpoint",
            "kept",
            one.step,
            drawable(curves.loss_at[one.step] if one.eval_loss is None else one.eval_loss),
            f"checkpoint at step {one.step}, kept for {', '.join(one.kept_for)}",
        )
        for one in kept
    ]


def _workers(status: RunStatus, ready: dict[int, float]) -> Markup:
    """Workers count from when they have restored, so that each recovery shows as a gap."""
    worked = [one for one in status.attempts if one.attempt in ready]
    spans = [(ready[one.attempt], one.ended or time.time(), one.workers) for one in worked]
    began, ended = (status.attempts[0].began, spans[-1][1]) if spans else (0.0, 0.0)
    unit, name = next((clock for clock in _CLOCKS if ended - began >= 3 * clock[0]), _CLOCKS[-1])
    points: list[Point] = []
    for start, end, workers in spans:
        left, right = max(0.0, start - began) / unit, max(0.0, end - began) / unit
        points += [(left, 0), (left, workers), (right, workers), (right, 0)]
    if worked and worked[-1].ended is None:
        points.pop()
    return chart("Workers", f"{name} from the start", [Series("workers", "train", points)], y_scale="count")
