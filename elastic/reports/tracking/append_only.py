"""What trackers share that cannot take a step back: one run across restarts, with one value a step.

That suits a restart, whose replayed steps are the same steps. After a rewind they are not, so the run goes on
under a new id, with its history so far.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import Any

import xxhash

from elastic.config.changes import listed
from elastic.config.schema import RunConfig
from elastic.reports.tracking.rows import settled_rows
from elastic.runs.metrics import Row
from elastic.runs.run import Run


class AppendOnlyMirror(ABC):
    rows_at_once: int

    def __init__(self, run: Run, config: RunConfig) -> None:
        self._run, self._config = run, config
        self._rewinds = 0
        self._step: int | None = None
        """The last that the tracker has. None while no run is open there."""

    def sync(self, *, last: bool) -> None:
        rewinds = self._count_rewinds()
        if self._step is not None and rewinds != self._rewinds:
            self._step = None
            self._finish(superseded=True)
        if self._step is None:
            self._rewinds, name = rewinds, self._config.name
            key = xxhash.xxh3_64_hexdigest(
                f"{name} {self._run.require_record().created!r} {rewinds}".encode()
            )
            self._step = self._open(key, f"{name}-rewind-{rewinds}" if rewinds else name)
        rows = settled_rows(self._run, self._step, last=last)
        while (batch := [*islice(rows, self.rows_at_once)]) and self._count_rewinds() == rewinds:
            self._log(batch)
            self._step = batch[-1]["step"]
        if last:
            self._step = None
            self._finish(superseded=False)

    def _count_rewinds(self) -> int:
        history = self._run.history()
        return len(history.rewinds) + sum(one.undoes_steps for one in history.revisions)

    @staticmethod
    def _amendment(row: Row) -> dict[str, str]:
        """The text to keep of the amendment that the row is the first under. Paths are left out."""
        given = row.get("amended", {}).items()
        values = {key: "changed" if key in ("data.train", "data.eval") else value for key, value in given}
        return {f"amended_after_step_{row['step'] - 1}": listed(values)} if values else {}

    def _settings(self) -> dict[str, Any]:
        """Without the locations, which may hold secrets."""
        private: dict[str, Any] = {"storage": True, "data": {"train", "eval"}, "tracking": {"mlflow"}}
        return self._config.model_dump(mode="json", exclude=private)

    @abstractmethod
    def _open(self, key: str, name: str) -> int:
        """Create or find the tracker's run. Returns the last step that it has."""

    @abstractmethod
    def _log(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def _finish(self, *, superseded: bool) -> None: ...
