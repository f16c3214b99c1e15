"""The driver's end of `elastic amend` on a running run."""

import contextlib
import threading

from elastic.errors import StorageError
from elastic.operations.steering import requests
from elastic.runs.run import Run


class Steering:
    """Watches in a thread, so that slow storage never holds up the watch on the workers."""

    def __init__(self, run: Run) -> None:
        self.is_asked = False
        """An amendment waits for the workers to save and return."""
        self._run = run
        self._closed, self._looking = threading.Event(), threading.Lock()
        self._look()
        threading.Thread(target=self._watch, name="elastic-steering", daemon=True).start()

    def serve(self, generation: int, step: int) -> None:
        with self._looking:
            requests.serve(self._run, generation, step)
            self.is_asked = False

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(0.25 if self._run.folder.local_path else 2):
            self._look()

    def _look(self) -> None:
        with self._looking, contextlib.suppress(StorageError):
            self.is_asked = requests.is_waiting(self._run)
