"""`elastic status`."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from elastic.cli.arguments import AsJson, RunLocation, open_run
from elastic.cli.output import print_json, table
from elastic.reports import units
from elastic.reports.text import printable

if TYPE_CHECKING:
    from elastic.reports.status import RunStatus
    from elastic.runs.progress import Copying, Straggler
    from elastic.runs.run import Run

_WATCH_PAUSE = 2.0
_WATCHED_ATTEMPTS = 8
_WATCHED_WORKERS = 8


def status(
    location: RunLocation,
    as_json: AsJson = False,
    watch: Annotated[
        bool,
        typer.Option("--watch", help="Keep it up to date while the run is running. JSON is a line each."),
    ] = False,
) -> None:
    """Show the run's state, workers, restarts and use of time."""
    from elastic.reports.status import read_status

    run = open_run(location)
    if watch and not as_json and sys.stdout.isatty():
        _watch_in_place(run)
        return
    for one in _statuses(run) if watch else [read_status(run)]:
        if as_json:
            print_json(one.model_dump(), indent=None if watch else 2)
        elif watch and one.state == "running":
            print(printable(_headline(one)))
        else:
            print(describe(one))
        sys.stdout.flush()


def describe(status: "RunStatus", *, brief: bool = False) -> str:
    """`brief` fits a screen, by leaving out early attempts and high ranks."""
    facts = {
        "durable step": status.durable_step,
        "loss": status.loss is not None and units.loss(status.loss),
        "rate": status.lr is not None and f"{status.lr:.3g}",
        "grad norm": status.grad_norm is not None and f"{status.grad_norm:.3g}",
        "eval loss": _eval_loss(status),
        "metrics": units.metrics(status.eval_metrics) or False,
        "best step": status.best_step is not None
        and f"{status.best_step} (eval loss {units.loss(status.best_eval_loss)})",
        "speed": status.tokens_per_second is not None and f"{status.tokens_per_second:,.0f} tokens/s",
        "MFU": status.mfu is not None and f"{status.mfu:.1%}",
        "peak memory": status.peak_memory_bytes is not None and units.size(status.peak_memory_bytes),
        "copies": status.copying is not None and _copying(status.copying),
        "time left": status.seconds_left is not None and units.duration(status.seconds_left),
        "goodput": bool(status.time.total) and f"{status.goodput or 0:.1%}",
        "driver": status.driver or False,
    }
    lines = [_headline(status), *(f"  {name:<13}{fact}" for name, fact in facts.items() if fact is not False)]
    parts = ["\n".join(lines)]
    if status.workers:
        workers = status.workers[:_WATCHED_WORKERS] if brief else status.workers
        parts.append(table(["rank", "pid", "node"], ([one.rank, one.pid, one.node_id] for one in workers)))
        if len(workers) < len(status.workers):
            parts[-1] += f"\nand {len(status.workers) - len(workers)} more"
    if slow := [(one.attempt, rank) for one in status.attempts for rank in one.stragglers]:
        parts.append(_stragglers(slow[-_WATCHED_WORKERS:] if brief else slow))
    if status.attempts:
        parts.append(_attempts(status, _WATCHED_ATTEMPTS if brief else len(status.attempts)))
    if status.amendments:
        parts.append(_amendments(status, _WATCHED_ATTEMPTS if brief else len(status.amendments)))
    if total := status.time.total:
        spent = [(name, seconds) for name, seconds in status.time.model_dump().items() if seconds]
        rows = ([name, units.duration(seconds), f"{seconds / total:.1%}"] for name, seconds in spent)
        parts.append(table(["time", units.duration(total), ""], rows))
    return printable("\n\n".join(parts))


def _eval_loss(status: "RunStatus") -> str | bool:
    if status.initial_eval_loss is None:
        return status.eval_loss is not None and units.loss(status.eval_loss)
    return f"{units.loss(status.eval_loss)} ({units.loss(status.initial_eval_loss)} before the first step)"


def _headline(status: "RunStatus") -> str:
    line = f"{status.name}: {status.state} at step {status.step} of {status.total_steps}"
    return f"{line} ({status.detail})" if status.detail else line


def _copying(copying: "Copying") -> str:
    how = "none in memory"
    if copying.every:
        where = "on two nodes each" if copying.twins else "on one node"
        how = f"in memory {units.every(copying.every)}, {where}"
    return f"{how} ({copying.detail})" if copying.detail else how


def _stragglers(by_attempt: list[tuple[int, "Straggler"]]) -> str:
    return table(
        ["slow rank", "node", "attempt", "steps", "takes", "cost"],
        (
            [
                one.rank,
                one.node_id[:8],
                attempt,
                one.steps,
                f"{one.slowdown:.1f}x",
                units.duration(one.seconds_lost),
            ]
            for attempt, one in by_attempt
        ),
    )


def _attempts(status: "RunStatus", count: int) -> str:
    return table(
        ["attempt", "began", "workers", "steps", "from", "cost", "why"],
        (
            [
                one.attempt,
                time.strftime("%m-%d %H:%M:%S", time.localtime(one.began)),
                one.workers,
                f"{one.start_step}-{one.end_step}",
                one.restored_from or "",
                units.cost(one.seconds_lost, one.steps_lost) if one.reason != "start" else "",
                ": ".join(filter(None, [one.reason, one.detail.partition("\n")[0]])),
            ]
            for one in status.attempts[-count:]
        ),
    )


def _amendments(status: "RunStatus", count: int) -> str:
    from elastic.runs.course import described

    rows = (
        [one.at_step, described(one) + (" (still to come)" if one.at_step > status.step else "")]
        for one in status.amendments[-count:]
    )
    return table(["after step", "amendment"], rows)


def _statuses(run: "Run") -> Iterator["RunStatus"]:
    from elastic.reports.status import StatusReader

    reader = StatusReader(run)
    while True:
        current = reader.read()
        yield current
        if current.state != "running":
            return
        time.sleep(_WATCH_PAUSE)


def _watch_in_place(run: "Run") -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for one in _statuses(run):
            live.update(Text(describe(one, brief=one.state == "running")), refresh=True)
