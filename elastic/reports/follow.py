"""Telling the terminal what a run does. It reads only the run's folder, so workers never print."""

import threading
from contextlib import suppress
from typing import NamedTuple

from elastic.checkpoint.catalog import Catalog, Survey
from elastic.errors import ElasticError
from elastic.reports import units
from elastic.reports.status import RunStatus
from elastic.reports.terminal import Terminal
from elastic.runs.course import described
from elastic.runs.events import AttemptBegan, Event, Restored
from elastic.runs.history import History
from elastic.runs.progress import Progress, read_progress, read_waiting
from elastic.runs.run import Run

_LOCAL_PAUSE, _OBJECT_PAUSE = 0.5, 2.0


class _Line(NamedTuple):
    attempt: int
    text: str
    warning: bool = False


class Follower:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._seen = History()
        self._notices_seen: dict[int, int] = {}
        """By attempt, for those that may have more to say."""
        self._waiting: str | None = None
        self._survey = Survey()
        self._best_step: int | None = None

    def start(self, run: Run) -> None:
        self._terminal.say(f"run {run.location}")
        self._seen = run.history()
        for one in self._seen.course:
            self._terminal.say(f"amended after step {one.at_step}: {described(one)}")
        self._thread = threading.Thread(target=self._follow, args=(run,), name="elastic-follow", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(5 * _OBJECT_PAUSE)
        self._terminal.close()

    def conclude(self, status: RunStatus) -> None:
        line = f"{status.state} at step {status.step} of {status.total_steps}"
        if not status.total_steps:
            line = f"{status.state} before its first step"
        if self._thread is None and status.state == "finished":
            line = f"{status.location} is already {line}"
        if status.detail:
            line += f" ({status.detail.removeprefix(f'{status.state} ')})"
        if status.eval_loss is not None:
            line += f", last eval loss {units.loss(status.eval_loss)}"
        if status.eval_metrics:
            line += f" ({units.metrics(status.eval_metrics)})"
        self._terminal.say(line if status.state == "finished" else f"{line}; the same command goes on")

    def _follow(self, run: Run) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(_LOCAL_PAUSE if run.folder.local_path else _OBJECT_PAUSE)
            # The driver reports trouble with storage itself.
            with suppress(ElasticError):
                self._look(run)

    def _look(self, run: Run) -> None:
        history = run.history()
        events = [*history.since(self._seen)]
        begun = {event.attempt: 0 for event in events if isinstance(event, AttemptBegan)}
        seen = self._notices_seen | begun
        progress = [one for attempt in seen if (one := read_progress(run, attempt))]
        waiting = read_waiting(run)

        lines = [line for event in events if (line := _line_for(event))]
        for one in progress:
            fresh = [notice for notice in one.notices if notice.number > seen[one.attempt]]
            lines += [_Line(one.attempt, notice.text, notice.level == "warning") for notice in fresh]
            seen[one.attempt] = max([seen[one.attempt], *(notice.number for notice in fresh)])
        # Nodes' clocks differ, so lines are ordered by attempt: a restart follows the saves before it.
        for line in sorted(lines, key=lambda line: line.attempt):
            (self._terminal.warn if line.warning else self._terminal.say)(line.text)
        if waiting and waiting != self._waiting:
            self._terminal.say(waiting)
        if lines:  # Every save and restart has one, and nothing else changes the best.
            self._find_best(Catalog(run))
        if progress and progress[-1].attempt == history.last_attempt:
            self._show(progress[-1])

        self._seen, self._waiting = history, waiting
        self._notices_seen = {attempt: n for attempt, n in seen.items() if attempt == history.last_attempt}

    def _find_best(self, catalog: Catalog) -> None:
        with suppress(ElasticError):
            self._survey = catalog.survey(self._survey.manifests)
            self._best_step = catalog.best_step(self._survey)

    def _show(self, progress: Progress) -> None:
        if progress.step == progress.start_step:
            return
        figures = [f"step {progress.step}/{progress.total}", f"loss {units.loss(progress.loss)}"]
        if progress.tokens_per_second:
            figures.append(f"{progress.tokens_per_second:,.0f} tokens/s")
        if progress.mfu:
            figures.append(f"MFU {progress.mfu:.0%}")
        if progress.seconds_per_step and progress.step < progress.total:
            figures.append(
                f"ETA {units.duration(progress.seconds_per_step * (progress.total - progress.step))}"
            )
        if progress.lr is not None:
            figures.append(f"lr {progress.lr:.2e}")
        if progress.grad_norm is not None:
            figures.append(f"grad {progress.grad_norm:.3g}")
        if self._best_step is not None:
            figures.append(f"best step {self._best_step}")
        self._terminal.progress("training", progress.step, progress.total, "  ".join(figures))


def _line_for(event: Event) -> _Line | None:
    if isinstance(event, AttemptBegan):
        workers = units.counted(event.workers, "worker")
        if event.reason == "start":
            return _Line(event.attempt, f"starting {workers}")
        why = ": ".join(filter(None, [event.reason.replace("_", " "), event.detail.partition("\n")[0]]))
        return _Line(event.attempt, f"restarting with {workers} ({why})")
    if isinstance(event, Restored) and event.step:
        source = ", from the copies in memory" * (event.restored_from == "memory")
        return _Line(event.attempt, f"resumed from step {event.step}{source}")
    return None
