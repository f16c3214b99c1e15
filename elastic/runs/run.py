"""A run: its folder, what it is, and who may write to it."""

import logging
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import Field

from elastic.errors import ConfigError, DamagedRunError, LeaseLostError, RunNotFoundError, StorageError
from elastic.runs.events import AttemptBegan, Event, Reason, Restored, Rewound
from elastic.runs.formats import Count, Stored, UnixTime, damaged, parse
from elastic.runs.half_made import half_made
from elastic.runs.history import History
from elastic.runs.holders import newest_generation
from elastic.runs.journal import Journal, entry_name, lost_tail
from elastic.runs.mirror import Mirror
from elastic.runs.storage import Folder

_RECORD = "run.json"
_STOP = "stop.json"
_BY_ATTEMPT = {"progress": re.compile(r"(\d{6})\.json"), "metrics": re.compile(r"(\d{6})-\d+-\d+\.jsonl")}
"""The folders whose files are named for the attempt that wrote them."""

log = logging.getLogger(__name__)


class RunRecord(Stored):
    """What the run was when it began."""

    config: dict[str, Any]
    steps: Count
    steps_per_epoch: float
    data: dict[str, str]
    """The fingerprint of each data set, by name."""
    created: UnixTime = Field(default_factory=time.time)


class Run:
    """Making one touches nothing. It can be pickled, and shared between threads."""

    def __init__(self, location: str | os.PathLike[str], warn: Callable[[str], None] | None = None) -> None:
        """`warn` hears of the damage that reading gets past."""
        self.folder, self.warn = Folder(location), warn
        self.damage: dict[str, None] = {}
        """What has been found so far, in order."""
        self._mirror = Mirror(self.folder, self.note_damage)
        self._journal = Journal(self.folder, self.note_damage)

    def __reduce__(self) -> tuple[type["Run"], tuple[str]]:
        return Run, (self.location,)

    def __repr__(self) -> str:
        return f"Run({self.location!r})"

    @classmethod
    def open(cls, location: str | os.PathLike[str], warn: Callable[[str], None] = log.warning) -> "Run":
        run = cls(location, warn)
        run.require_record()
        run.check_journal()
        run.check_made()
        return run

    @property
    def location(self) -> str:
        return self.folder.location

    def note_damage(self, text: str, *, is_a_loss: bool = False) -> None:
        """Each is told once. With no `warn`, what a spare copy makes good goes untold."""
        if text not in self.damage:
            self.damage[text] = None
            if warn := self.warn or (log.warning if is_a_loss else None):
                warn(text)

    def record(self) -> RunRecord | None:
        """None only where there has never been a run."""
        record = self._mirror.read(_RECORD, _decode_record)
        if record is None and self.folder.exists(entry_name(1)):
            # A driver may have written both since the first look.
            record = self._mirror.read(_RECORD, _decode_record)
            if record is None:
                raise DamagedRunError(
                    f"{self.folder / _RECORD} is missing, though the run has a journal; restore it from a "
                    "copy, or choose another name to start a new run"
                )
        return record

    def require_record(self) -> RunRecord:
        if record := self.record():
            return record
        raise half_made(self.folder) or RunNotFoundError(
            f"there is no run at {self.location}; a run lives at <storage>/<name>, as its config gives them"
        )

    def check_made(self) -> None:
        """Raises RunNotFoundError while a fork or an import has yet to give the run its first checkpoint."""
        if (error := half_made(self.folder)) and not self.history().origin:
            raise error

    def create(self, record: RunRecord) -> None:
        """The record is written once, by the holder of the lease."""
        if not self._mirror.create(_RECORD, record):
            raise ConfigError(f"there is already a run at {self.location}; give this one another name")

    def check_writable(self) -> None:
        """Try the writes that a run depends on, and leave nothing behind."""
        folder = self.folder
        if folder.local_path:
            folder = Folder(_nearest_existing(folder.local_path))
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            created = folder.create(probe, b"first")
            try:
                overwritten = folder.create(probe, b"second")
            finally:
                folder.delete(probe)
        except StorageError as error:
            cause = str(error).partition(f"{folder / probe}: ")[2] or error
            raise ConfigError(
                f"storage: cannot write to {self.location}: {cause}; choose a place that you can write to"
            ) from None
        if overwritten or not created:
            raise ConfigError(
                f"storage: {self.location} ignores conditional writes, so two drivers could overwrite "
                "each other; upgrade the server, or use other storage"
            )

    def history(self) -> History:
        return self._journal.read()

    def read_whole_journal(self) -> None:
        """Check the entries that its summary covers too, which nothing that trains has to read."""
        for _ in self.history().since(History()):
            pass

    def check_journal(self) -> None:
        """Raises DamagedRunError if an attempt has stored something, and the journal does not know of it."""
        known = self.history().last_restored
        for folder, pattern in _BY_ATTEMPT.items():
            for file in (self.folder / folder).list(start=f"{known + 1:06d}"):
                if match := pattern.fullmatch(file.name):
                    self.check_attempt(int(match[1]), f"{folder}/{file.name}")

    def check_attempt(self, attempt: int, file: str) -> None:
        """Call once `file` has been seen: an attempt records its start before it stores anything."""
        if attempt > (history := self.history()).last_restored:
            evidence = f"it has no start of attempt {attempt}, which wrote {file}"
            raise lost_tail(self.folder, history.summary, evidence)

    def mend(self) -> None:
        """Check the record and the journal, and put back what has a sound copy. For the lease's holder."""
        self.check_journal()
        self.require_record()
        self._mirror.mend()
        self._journal.mend()

    def newest_generation(self) -> int:
        """That of the lease's last claim, or of the journal's last writer if its claim has been deleted."""
        written = self.history().generation
        return max(written, newest_generation(self.folder, written))

    def append(self, event: Event, generation: int) -> None:
        """Record a decision. Raises LeaseLostError if its writer has been replaced."""
        self._check_lease(generation)

        def unless_replaced(history: History) -> Event:
            by_worker = isinstance(event, Restored) or (isinstance(event, Rewound) and event.automatic)
            self._check_history(history, generation, getattr(event, "attempt", None) if by_worker else None)
            return event

        self._journal.append(generation, unless_replaced)

    def begin_attempt(self, generation: int, workers: int, reason: Reason, detail: str = "") -> int:
        """Give out the next attempt's number. From here on, earlier attempts fail `check_writer`."""
        self._check_lease(generation)

        def next_attempt(history: History) -> Event:
            self._check_history(history, generation, None)
            return AttemptBegan(
                attempt=history.last_attempt + 1, workers=workers, reason=reason, detail=detail
            )

        began = self._journal.append(generation, next_attempt)
        assert isinstance(began, AttemptBegan)
        return began.attempt

    def check_writer(self, generation: int, attempt: int) -> None:
        """Call before every commit and delete. Raises LeaseLostError if a newer lease or attempt exists."""
        history = self.history()
        self._check_history(history, generation, attempt)
        self._check_lease(generation)
        if history.last_attempt < attempt:
            raise lost_tail(self.folder, history.summary, f"attempt {attempt} is running and is not in it")

    def request_stop(self) -> None:
        self.folder.write(_STOP, Stored().to_bytes())

    def stop_requested(self) -> bool:
        return self.folder.exists(_STOP)

    def clear_stop(self) -> None:
        self.folder.delete(_STOP)

    def _check_lease(self, generation: int) -> None:
        newest = newest_generation(self.folder, generation)
        if newest > generation:
            raise self._taken_over(generation, newest)
        if newest < generation:
            raise StorageError(
                f"{self.folder / 'lease'} lacks this driver's claim, number {generation}: the folder was "
                "deleted or unmounted, or this machine does not share it with the driver"
            )

    def _check_history(self, history: History, generation: int, attempt: int | None) -> None:
        if history.generation > generation:
            raise self._taken_over(generation, history.generation)
        if attempt is not None and history.last_attempt > attempt:
            raise LeaseLostError(
                f"attempt {history.last_attempt} of {self.location} has begun, "
                f"so attempt {attempt} may not write"
            )

    def _taken_over(self, generation: int, newest: int) -> LeaseLostError:
        return LeaseLostError(
            f"another driver has taken over {self.location} (lease {newest}; this one held {generation}), "
            "so this one may not write"
        )


def _decode_record(data: bytes, file: Folder) -> RunRecord:
    record = parse(RunRecord, data, file)
    if record.is_checked:
        return record
    # Format 1 has no checksum. But it stored every key of the config, which gives the length a second time.
    match record.config:
        case {"model": dict(), "data": {"seq_len": int()}, "train": {"steps": steps}}:
            if steps not in (None, record.steps):
                raise damaged(file, f"its steps are {record.steps}, and its config's are {steps}")
            return record
    raise damaged(file, "its config is not whole")


def _nearest_existing(path: Path) -> Path:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return _nearest_existing(path.parent)
    except OSError:
        pass  # Such as a name that is too long: the probe will meet the same error, and report it.
    return path
