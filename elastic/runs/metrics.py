"""Reading a run's rows, one a step, in memory and time that do not depend on the steps passed over.

Damage costs only the rows that it touches, and is told: a month of metrics is worth more than one line.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby

from elastic.errors import DamagedRunError, StorageError
from elastic.runs.formats import parse, problem_in
from elastic.runs.progress import iter_progress
from elastic.runs.run import Run
from elastic.runs.segments import Header, Row, Segment, decode, has_gap, list_segments, uncovered
from elastic.runs.storage import Folder

__all__ = ["Row", "iter_metrics", "metrics_by_set", "read_metrics"]

_READ_TRIES = 8
_BLOCK_BYTES = 1 << 20
_PROBE_BYTES = 1 << 14
_HEADER_BYTES = 256
_LONGEST_LINE = 1 << 20
_OPEN_STEPS = 1024
"""A row is held back for this many steps, in which later lines may add to it."""


def read_metrics(run: Run) -> list[Row]:
    """The run's rows by step. A step that was replayed appears once, and one that was undone not at all."""
    return [*iter_metrics(run)]


def iter_metrics(run: Run, after: int = 0) -> Iterator[Row]:
    """The rows of `read_metrics` past step `after`, one at a time."""
    fruitless, durable = 0, run.history().durable_step
    while fruitless < _READ_TRIES:
        fruitless += 1
        try:
            for row in _by_step(_lines_on_lineage(run, after), after):
                note_missing_rows(run, after + 1, row["step"] - 1)
                after, fruitless = row["step"], 0
                yield row
            note_missing_rows(run, after + 1, min(durable, run.history().durable_step))
            return
        except FileNotFoundError:
            continue  # A segment was merged into another after the listing.
    raise StorageError(f"{run.folder / 'metrics'} kept changing while it was being read")


def metrics_by_set(names: Collection[str]) -> dict[str, list[str]]:
    """Each of the task's metrics among `names`, with its `SET/NAME` for each eval set.

    A slash alone does not tell them apart: a task's own name may hold one, as `rewards/chosen` does.
    """
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name.count("/")):
        if (whole := name.partition("/")[2]) in found:
            found[whole].append(name)
        else:
            found[name] = []
    return found


def note_missing_rows(run: Run, first: int, last: int) -> None:
    if first <= last and (first := max(first, run.history().first_step)) <= last:
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        run.note_damage(f"{run.folder / 'metrics'} has no row for {steps}", is_a_loss=True)


def _by_step(lines: Iterable[tuple[int, Row]], after: int) -> Iterator[Row]:
    """An attempt's lines for one step make one row, which replaces that of an earlier attempt."""
    held: dict[int, tuple[int, Row]] = {}
    for attempt, line in lines:
        if (step := line["step"]) <= after:
            continue
        earlier = held.get(step)
        held[step] = (attempt, earlier[1] | line if earlier and earlier[0] == attempt else line)
        if len(held) >= 2 * _OPEN_STEPS:
            closed = sorted(held)[:_OPEN_STEPS]
            yield from (held.pop(one)[1] for one in closed)
            after = closed[-1]
    for step in sorted(held):
        yield held[step][1]


def _lines_on_lineage(run: Run, after: int) -> Iterator[tuple[int, Row]]:
    folder, first_attempt = run.folder / "metrics", run.history().first_attempt_past(after)
    # Each is read after the one before it, so that it can only be ahead of that one.
    flushed = {one.attempt: one.flushes for one in iter_progress(run, first_attempt)}
    sizes = _whole_listing(folder, first_attempt, flushed)
    history = run.history()
    if history.last_restored and (newest := max(sizes, default=None)):
        run.check_attempt(newest.attempt, f"metrics/{newest.name}")
    if lost := _first_lost(uncovered(sizes), flushed):
        run.note_damage(f"{folder} lacks a segment of attempt {lost}, and so its rows", is_a_loss=True)
    for attempt, group in groupby(uncovered(sizes), key=lambda segment: segment.attempt):
        segments, horizon = [*group], history.horizon(attempt)
        index, offset = _seek(folder, segments, sizes, after) if after else (0, 0)
        for segment in segments[index:]:
            for line in _read(run, segment, offset, sizes[segment]):
                if line["step"] <= horizon:
                    yield attempt, line
            offset = 0


def _whole_listing(folder: Folder, from_attempt: int, flushed: Mapping[int, int]) -> dict[Segment, int]:
    """A listing that runs during a merge may see neither the parts nor the whole."""
    listed = list_segments(folder, from_attempt)
    while (
        _first_lost(uncovered(listed), flushed) and (again := list_segments(folder, from_attempt)) != listed
    ):
        listed = again
    return listed


def _first_lost(segments: list[Segment], flushed: Mapping[int, int]) -> int | None:
    """The first attempt that lacks a segment, between others or at its end."""
    by_attempt = {attempt: [*group] for attempt, group in groupby(segments, key=lambda one: one.attempt)}
    for attempt in sorted({*by_attempt, *flushed}):
        own = by_attempt.get(attempt, [])
        if has_gap(own) or (own[-1].last if own else 0) < flushed.get(attempt, 0):
            return attempt
    return None


def _seek(
    folder: Folder, segments: list[Segment], sizes: Mapping[Segment, int], after: int
) -> tuple[int, int]:
    """A segment's index and an offset in it, before which the attempt has no row past `after`.

    Steps only rise within an attempt, so this goes back from the end in strides that double.
    """
    stride = _PROBE_BYTES
    for index, segment in reversed([*enumerate(segments)]):
        offset = sizes[segment]
        while offset:
            offset = max(0, offset - stride)
            whole_lines = folder.read_range(segment.name, offset, _PROBE_BYTES).split(b"\n")[1:-1]
            first = next(filter(None, (decode(line, False) for line in whole_lines)), None)
            if first and first["step"] <= after:
                return index, offset
            stride *= 2 if offset else 1
    return 0, 0


def _read(run: Run, segment: Segment, offset: int, size: int) -> Iterator[Row]:
    folder, faults = run.folder / "metrics", []
    file, lines = folder / segment.name, _split(folder, segment.name, offset, size)
    first_line = next(lines, b"")  # Part-way into the file, this is the end of a line that is not wanted.
    if offset:
        first_line = folder.read_range(segment.name, 0, _HEADER_BYTES).partition(b"\n")[0]
    try:
        header = parse(Header, first_line, file)
    except DamagedRunError as error:
        header = Header()
        run.note_damage(f"the first line of {problem_in(error)}", is_a_loss=True)
    if header.name not in (None, segment.name):
        run.note_damage(f"{file} holds the rows of {header.name}, which are left out", is_a_loss=True)
        return
    count = damaged = 0
    for line in filter(bytes.strip, lines):
        count += 1
        if row := decode(line, has_checksum=header.lines is not None):
            yield row
        else:
            damaged += 1
    if damaged:
        faults.append(f"left out {damaged} damaged line(s)")
    if not offset and header.lines not in (None, count):
        faults.append(f"it was written with {header.lines} line(s) of rows, and has {count}")
    if faults:
        run.note_damage(f"{file} is damaged: {'; '.join(faults)}", is_a_loss=True)


def _split(folder: Folder, name: str, offset: int, size: int) -> Iterator[bytes]:
    """Of a line that is too long to be a row, only the end is kept."""
    rest = b""
    for start in range(offset, size, _BLOCK_BYTES):
        *lines, rest = (rest[-_LONGEST_LINE:] + folder.read_range(name, start, _BLOCK_BYTES)).split(b"\n")
        yield from lines
    if rest:
        yield rest
