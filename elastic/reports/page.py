"""A run as one self-contained HTML page. Every text from the run is escaped, and no script may run."""

import json
import time
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.reports import units
from elastic.reports.charts import Mark, Point, Series, chart
from elastic.reports.status import RunStatus, read_status
from elastic.runs.events import Extended, Restored, Rewound, SetAside
from elastic.runs.journal import History
from elastic.runs.metrics import Row, read_metrics
from elastic.runs.run import Run

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_CLOCKS = [(86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")]
_SET_STYLES = 4
_THROUGHPUT_POINTS = 200


def render_report(run: Run) -> str:
    status, rows, kept = read_status(run), read_metrics(run), Catalog(run).kept()
    history = run.history()
    style = (resources.files("elastic.reports") / "page.css").read_text(encoding="utf-8")
    config = json.dumps(run.require_record().config, indent=2, ensure_ascii=False)
    restarts = [
        Mark("restart", "restart", one.start_step, None, f"attempt {one.attempt}: {one.reason} {one.detail}")
        for one in status.attempts[1:]
    ]
    rates = Series("rate", "train", [(row["step"], row.get("lr")) for row in rows])
    speeds = Series("tokens a second", "train", _throughput(rows))
    parts = [
        _heading(status),
        _figures(status, rows, kept),
        chart("Loss", "step", _losses(rows), restarts + _kept(kept, rows), y_scale="fit", wide=True),
        chart("Learning rate", "step", [rates]),
        _workers(status, history),
        chart("Tokens a second", "step", [speeds], restarts),
        _time_spent(status),
        _attempts(status),
        _checkpoints(kept),
        _amendments(history),
        f'<details class="wide"><summary>Original config</summary><pre>{escape(config)}</pre></details>',
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(status.name)}: training report</title><style>{style}</style></head>\n<body><main>\n"
        + "\n".join(parts)
        + "\n</main></body></html>\n"
    )


def _heading(status: RunStatus) -> str:
    detail = f"<p>{escape(status.detail)}</p>" if status.detail else ""
    return (
        f'<header class="wide"><h1>{escape(status.name)}</h1><span class="state {status.state}">'
        f'{status.state}</span>{detail}<p class="muted">{escape(status.location)}, '
        f"as of {_when(time.time())}</p></header>"
    )


def _figures(status: RunStatus, rows: list[Row], kept: list[Checkpoint]) -> str:
    best = [one.eval_loss for one in kept if "best" in one.kept_for and one.eval_loss is not None]
    figures = {
        "step": f"{status.step:,} of {status.total_steps:,}",
        "best eval loss": units.loss(min(best, default=None)),
        "tokens": f"{sum(row.get('tokens') or 0 for row in rows):,}",
        "time": units.duration(status.time.total),
        "restarts": f"{max(0, len(status.attempts) - 1):,}",
        "goodput": f"{status.goodput or 0:.1%}",
    }
    items = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f'<dl class="wide">{items}</dl>'


def _losses(rows: list[Row]) -> list[Series]:
    scored = [row for row in rows if "eval_loss" in row]
    sets = list(dict.fromkeys(name for row in scored for name in row.get("eval_losses") or {}))
    series = [Series("loss", "train", [(row["step"], row.get("loss")) for row in rows])]
    for number, name in enumerate(sets if len(sets) > 1 else []):
        points = [(row["step"], (row.get("eval_losses") or {}).get(name)) for row in scored]
        series.append(Series(f"eval: {name}", f"set{number % _SET_STYLES}", points))
    return [
        *series,
        Series("eval loss", "eval", [(row["step"], row["eval_loss"]) for row in scored], dots=True),
    ]


def _kept(kept: list[Checkpoint], rows: list[Row]) -> list[Mark]:
    steps = {checkpoint.step for checkpoint in kept}
    losses = {row["step"]: row.get("loss") for row in rows if row["step"] in steps}
    return [
        Mark(
            "kept checkpoint",
            "kept",
            one.step,
            losses.get(one.step) if one.eval_loss is None else one.eval_loss,
            f"checkpoint at step {one.step}, kept for {', '.join(one.kept_for)}",
        )
        for one in kept
    ]


def _throughput(rows: list[Row]) -> list[Point]:
    """Over groups of steps, each as its tokens divided by its time."""
    timed = [row for row in rows if row.get("tokens") and row.get("seconds")]
    width = max(1, len(timed) // _THROUGHPUT_POINTS)
    groups = (timed[start : start + width] for start in range(0, len(timed), width))
    return [
        (group[-1]["step"], sum(row["tokens"] for row in group) / sum(row["seconds"] for row in group))
        for group in groups
    ]


def _workers(status: RunStatus, history: History) -> str:
    """Workers count from when they have restored, so that each recovery shows as a gap."""
    ready = {event.attempt: event.time for event in history.events if isinstance(event, Restored)}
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


def _time_spent(status: RunStatus) -> str:
    total = status.time.total or 1
    bars = "".join(
        f'<tr><td>{name}</td><td class="track"><div class="bar {"train" if name == "training" else "idle"}" '
        f'style="width:{seconds / total:.2%}"></div></td><td class="number">{units.duration(seconds)}</td>'
        f'<td class="number">{seconds / total:.1%}</td></tr>'
        for name, seconds in status.time.model_dump().items()
    )
    return f'<section class="half spent"><h2>Where the time went</h2><table>{bars}</table></section>'


def _attempts(status: RunStatus) -> str:
    rows = (
        [
            one.attempt,
            _when(one.began),
            one.workers,
            f"{one.start_step:,} to {one.end_step:,}",
            "" if one.reason == "start" else units.cost(one.seconds_lost, one.steps_lost),
            ": ".join(filter(None, [one.reason.replace("_", " "), one.detail])),
        ]
        for one in status.attempts
    )
    return _table("Attempts", ["Attempt", "Began", "Workers", "Steps", "Cost", "Why it began"], rows)


def _checkpoints(kept: list[Checkpoint]) -> str:
    rows = (
        [
            f"{one.step:,}",
            _when(one.manifest.time),
            units.loss(one.eval_loss),
            units.size(one.manifest.size),
            ", ".join(one.kept_for),
            one.digest,
        ]
        for one in kept
    )
    return _table("Kept checkpoints", ["Step", "Saved", "Eval loss", "Size", "Kept for", "Digest"], rows)


def _amendments(history: History) -> str:
    rows = []
    for event in history.events:
        if isinstance(event, Extended):
            what = f"Extended to {event.steps:,} steps after step {event.at_step:,}"
        elif isinstance(event, Rewound):
            skipping = f", skipping {units.counted(len(event.skip), 'step')}" if event.skip else ""
            what = f"Rewound to step {event.step:,}{skipping}: {event.cause}"
        elif isinstance(event, SetAside):
            what = f"Set {event.checkpoint} aside: {event.cause}"
        else:
            continue
        rows.append([_when(event.time), what])
    return _table("Changes of course", ["When", "What"], rows)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{name}</th>" for name in header)
    return (
        body and f'<section class="wide list"><h2>{title}</h2><table><tr>{head}</tr>{body}</table></section>'
    )


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment))
