"""A user's hooks in the driver. Like the trackers they follow storage, and so cannot slow a step."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from elastic.checkpoint.catalog import Catalog
from elastic.errors import ElasticError
from elastic.reports.tracking.rows import settled_rows
from elastic.runs.events import Amended, AttemptBegan, Rewound
from elastic.runs.history import History
from elastic.runs.metrics import Row
from elastic.runs.run import Run

_LOCAL_PAUSE, _OBJECT_PAUSE = 0.5, 5.0


class DriverCallback:
    """Override the hooks that you need. They are called in order, on one thread, a few seconds late."""

    stop_reason: str | None = None

    def on_row(self, row: Row) -> None:
        """A step's whole row. A step is shown again only if a rollback or an amendment has changed it."""

    def on_attempt(self, attempt: AttemptBegan) -> None:
        """Workers are being started. It has their number as `workers`, with a `reason` and its `detail`."""

    def stop(self, reason: str = "") -> None:
        """Ask the run to save and stop, as `elastic stop` does. Any thread may call it."""
        self.stop_reason = reason


class DriverCallbacks:
    """Shows the callbacks what the run does from `start` on."""

    def __init__(self, callbacks: Sequence[DriverCallback], warn: Callable[[str], None]) -> None:
        self._callbacks, self._warn = callbacks, warn
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._seen, self._step = History(), 0
        self._failing: set[tuple[int, str]] = set()
        self._exit: SystemExit | None = None
        for callback in callbacks:
            callback.stop_reason = None  # One that is there now was meant for an earlier run.

    def start(self, run: Run) -> None:
        if self._callbacks:
            self._seen = run.history()
            self._step = latest.step if (latest := Catalog(run).latest()) else 0
            self._thread = threading.Thread(target=self._follow, args=(run,), name="elastic-callbacks")
            self._thread.daemon = True
            self._thread.start()

    def stop_cause(self) -> str | None:
        for callback in self._callbacks:
            if (reason := callback.stop_reason) is not None:
                return type(callback).__name__ + (f": {reason}" if reason else "")
        return None

    def close(self) -> None:
        """Returns once the callbacks have seen the last row."""
        self._closed.set()
        if self._thread:
            self._thread.join()
        if self._exit:
            raise self._exit

    def _follow(self, run: Run) -> None:
        last = False
        while not (last or self._exit):
            last = self._closed.wait(_LOCAL_PAUSE if run.folder.local_path else _OBJECT_PAUSE)
            # The driver reports trouble with storage itself.
            with suppress(ElasticError):
                self._look(run, last=last)

    def _look(self, run: Run, *, last: bool) -> None:
        history = run.history()
        events, self._seen = [*history.since(self._seen)], history
        for event in events:
            if isinstance(event, Rewound | Amended):
                self._step = min(self._step, event.step)
            elif isinstance(event, AttemptBegan):
                self._call("on_attempt", event)
        for row in settled_rows(run, self._step, last=last):
            self._step = row["step"]
            self._call("on_row", row)

    def _call(self, hook: str, argument: object) -> None:
        for callback in self._callbacks:
            if self._exit:
                return
            try:
                getattr(callback, hook)(argument)
                self._failing.discard((id(callback), hook))
            except SystemExit as request:  # It is how `ray.tune.report` ends a trial.
                self._exit = request
                callback.stop("it exited")
            except Exception as error:
                if (id(callback), hook) not in self._failing:
                    self._warn(f"{type(callback).__name__}.{hook} raised {error!r}; the run goes on")
                self._failing.add((id(callback), hook))
