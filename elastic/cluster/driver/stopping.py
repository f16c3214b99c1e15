"""The ways of asking a driver to stop: Ctrl-C, SIGTERM, a closed terminal, `elastic stop` and a callback."""

import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any, Self

from elastic.errors import StorageError
from elastic.runs.run import Run


def ending_signals() -> list[signal.Signals]:
    """`ray job stop` sends SIGTERM, and a closed terminal SIGHUP. Under `nohup` that must stay ignored."""
    return [signal.SIGTERM, *([] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP])]


class StopRequests:
    """While open, a first request means save and stop, and a second Ctrl-C means stop now."""

    def __init__(self, run: Run, callers_cause: Callable[[], str | None] = lambda: None) -> None:
        self.cause: str | None = None
        self.at_once = False
        self._run, self._callers_cause = run, callers_cause
        self._closed = threading.Event()
        self._interrupts = 0
        self._handlers: dict[signal.Signals, Any] = {}
        self._watcher = threading.Thread(target=self._watch, name="elastic-stop", daemon=True)

    def __enter__(self) -> Self:
        self._run.clear_stop()  # One that is there now was meant for an earlier driver.
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, *ending_signals()]
            self._handlers = {number: signal.getsignal(number) for number in numbers}
        self.claim_signals()
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def claim_signals(self) -> None:
        """Connecting to Ray installs a handler that exits at once, so this is called again afterwards."""
        for number in self._handlers:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self.cause = self.cause or ("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
        # The others often come twice, from a process and from its group.
        self._interrupts += number == signal.SIGINT
        self.at_once = self._interrupts > 1
        if self._interrupts > 2:
            raise KeyboardInterrupt

    def _watch(self) -> None:
        """In a thread, so that slow storage never holds up the watch on the workers."""
        while not self._closed.wait(0.25 if self._run.folder.local_path else 2):
            with contextlib.suppress(StorageError):
                if (cause := self._callers_cause()) or self._run.stop_requested():
                    self.cause = self.cause or cause or "elastic stop"
                    return
