"""TensorBoard event files that hold exactly the run's rows: one run, one value a step.

Each file holds a fixed range of steps. It grows while the run only adds to it. Once a restart or a rewind
undoes one of its steps, it gives way to a file of a new name, which a running TensorBoard then picks up.
"""

import re
import struct
import textwrap
import time
from itertools import groupby
from typing import NamedTuple

import google_crc32c

from elastic.config.changes import listed
from elastic.reports.tracking.rows import GENERATION_COLUMNS, GENERATIONS, generations, scalars, settled_rows
from elastic.runs.metrics import Row
from elastic.runs.run import Run

STEPS_PER_FILE = 5000
_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.from-(\d+)\.journal-(\d+)")


class _File(NamedTuple):
    stamp: int
    """TensorBoard reads files in the order of their names."""
    first_step: int
    events: int
    """How much of the journal was known when it was begun."""

    @property
    def name(self) -> str:
        return f"events.out.tfevents.{self.stamp}.from-{self.first_step}.journal-{self.events}"


class TensorBoardMirror:
    name = "TensorBoard"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._folder = run.folder / "tensorboard"
        self._events_seen: int | None = None
        """None while what the folder holds is not known."""
        self._files: list[_File] = []
        self._step = 0
        self._newest = b""
        """What the last file holds."""

    def sync(self, *, last: bool) -> None:
        history = self._run.history()
        events = history.summary.event_count
        seen, self._events_seen = self._events_seen, None
        compare = seen is None
        if seen is None:
            names = (_NAME.fullmatch(entry.name) for entry in self._folder.list())
            self._files = sorted(_File(*map(int, name.groups())) for name in names if name)
            self._step = self._files[-1].first_step - 1 if self._files else 0
            seen = self._files[-1].events if self._files else events
        undone = history.undone_past(seen)
        if compare or undone < self._step:
            self._step, compare = _first_in_file(int(min(self._step, undone)) + 1) - 1, True
        rows = settled_rows(self._run, self._step, last=last)
        for first_step, group in groupby(rows, key=lambda row: _first_in_file(row["step"])):
            added = list(group)
            self._add(first_step, b"".join(map(_record, added)), compare, events)
            self._step = added[-1]["step"]
        if compare:
            self._drop_from(self._step + 1)
        self._events_seen = events

    def _add(self, first_step: int, records: bytes, compare: bool, events: int) -> None:
        file = next((one for one in self._files if one.first_step == first_step), None)
        if file and not compare:
            held, wanted = self._newest, self._newest + records
        else:
            held, wanted = self._folder.read(file.name) if file else b"", _header() + records
        if file is None or not wanted.startswith(held):
            stamp = max([int(time.time()), *(one.stamp + 1 for one in self._files)])
            self._drop_from(first_step)
            file, held = _File(stamp, first_step, events), b""
            self._files.append(file)
        if wanted != held:
            self._grow(file, wanted, len(held))
        self._newest = wanted

    def _grow(self, file: _File, content: bytes, held: int) -> None:
        root = self._run.folder.local_path
        path = root.resolve() / "tensorboard" / file.name if root else None
        if held and path and path.resolve() == path:
            # TensorBoard keeps the file open, and would not see one that was put in its place.
            with path.open("ab") as stream:
                stream.write(content[held:])
        else:
            self._folder.write(file.name, content, durable=False)

    def _drop_from(self, step: int) -> None:
        while self._files and self._files[-1].first_step >= step:
            self._folder.delete(self._files.pop().name)


def _first_in_file(step: int) -> int:
    return step - (step - 1) % STEPS_PER_FILE


def _header() -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    return _framed(Event(file_version="brain.Event:2").SerializeToString())


def _record(row: Row) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.summary import text

    event = Event(step=row["step"], wall_time=row.get("time") or 0)
    for tag, value in scalars(row).items():
        event.summary.value.add(tag=tag, simple_value=value)
    for number, texts in enumerate(generations(row), 1):
        event.summary.value.extend(text(f"{GENERATIONS}/{number}", _markdown(texts)).value)
    if "amended" in row:
        # Indented, so that Markdown shows it as it is.
        event.summary.value.extend(
            text("run/amendment", textwrap.indent(listed(row["amended"]), "    ")).value
        )
    return _framed(event.SerializeToString())


def _markdown(texts: list[str]) -> str:
    """Each text is a block of code, so that nothing in it is taken for markup."""
    blocks = ("".join(f"    {line}\n" for line in one.splitlines()) for one in texts)
    return "".join(f"**{name}**\n\n{block}\n" for name, block in zip(GENERATION_COLUMNS, blocks, strict=True))


def _framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """The masked CRC of a TFRecord. tensorboardX's own is pure Python, and would hold the driver's GIL."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
