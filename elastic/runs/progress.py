"""Where an attempt is right now. Unlike the journal, none of this is needed to resume."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import Literal

from pydantic import BaseModel, Field

from elastic.errors import DamagedRunError
from elastic.runs.formats import Amount, Count, Stored, UnixTime, finite, parse
from elastic.runs.run import Run

_PROGRESS_NAME = re.compile(r"(\d{6})\.json")
_WAITING = "waiting.json"
_INITIAL_SCORE = "initial-score.json"
_FILES_AT_ONCE = 64


class Notice(BaseModel):
    """A plain line for the terminal."""

    number: int
    """From 1 in each attempt."""
    level: Literal["info", "warning"]
    text: str
    time: float = Field(default_factory=time.time)


class Copying(BaseModel):
    """How the state is being copied to memory."""

    every: Count | None
    """The steps from one copy to the next. None if none are made."""
    twins: bool = False
    """Whether another node holds each copy too."""
    detail: str = ""
    """Why not after every step."""


class Straggler(BaseModel):
    """A rank that has stayed slow."""

    rank: Count
    node_id: str
    slowdown: Amount
    """Its compute time for each token, over that of the usual rank."""
    since_step: Count
    until_step: Count | None = None
    """Set once it is back at the usual pace."""
    seconds_lost: Amount
    """For which the others have waited."""

    @property
    def steps(self) -> str:
        return (
            f"from {self.since_step}"
            if self.until_step is None
            else f"{self.since_step} to {self.until_step}"
        )

    def __str__(self) -> str:
        who = f"rank {self.rank} on node {self.node_id[:8]}"
        if self.until_step is not None:
            return f"{who} was slow from step {self.since_step} to step {self.until_step}"
        return f"{who} is slow: it takes {self.slowdown:.1f} times as long, since step {self.since_step}"


class Progress(Stored):
    """Each attempt has a file of its own, so one that has been replaced cannot hide its successor."""

    attempt: int
    start_step: Count
    step: Count
    total: Count
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    eval_loss: float | None = None
    eval_metrics: dict[str, float | None] = Field(default_factory=dict)
    """These two are the attempt's most recent."""
    tokens_per_second: Amount | None = None
    seconds_per_step: Amount | None = None
    """Of recent steps, with evaluation and saving: what an estimate of the time left needs."""
    mfu: float | None = None
    """Of its last step that had one."""
    peak_memory_bytes: Count | None = None
    copying: Copying | None = None
    step_seconds: Amount = 0.0
    eval_seconds: Amount = 0.0
    save_seconds: Amount = 0.0
    """These three are sums over the attempt."""
    stragglers: list[Straggler] = Field(default_factory=list)
    training_began: UnixTime | None = None
    """When its first step began."""
    last_step_ended: UnixTime | None = None
    flushes: int = 0
    """How many of its segments of metrics are durable, so that a reader can tell when the last is lost."""
    notices: list[Notice] = Field(default_factory=list)
    """The most recent."""
    time: UnixTime = Field(default_factory=time.time)


class InitialScore(Stored):
    """That of the weights that the run began from."""

    step: Count
    eval_loss: float | None
    eval_metrics: dict[str, float | None]


class _Waiting(Stored):
    text: str
    time: float = Field(default_factory=time.time)


def write_progress(run: Run, progress: Progress) -> None:
    run.folder.write(f"progress/{progress.attempt:06d}.json", progress.to_bytes(), durable=False)


def read_progress(run: Run, attempt: int | None = None) -> Progress | None:
    """That of `attempt`, or of the newest attempt that has any."""
    attempts = [attempt] if attempt is not None else _attempts_with_progress(run)[-1:]
    try:
        return next(iter(_read(run, attempts).values()), None)
    except FileNotFoundError:
        return None


def iter_progress(run: Run, from_attempt: int = 0) -> Iterator[Progress]:
    attempts = _attempts_with_progress(run, from_attempt)
    for start in range(0, len(attempts), _FILES_AT_ONCE):
        yield from _read(run, attempts[start : start + _FILES_AT_ONCE]).values()


def write_initial_score(run: Run, step: int, loss: float, metrics: Mapping[str, float]) -> None:
    score = InitialScore(step=step, eval_loss=finite(loss), eval_metrics=finite(dict(metrics)))
    run.folder.write(_INITIAL_SCORE, score.to_bytes())


def read_initial_score(run: Run) -> InitialScore | None:
    try:
        return parse(InitialScore, run.folder.read(_INITIAL_SCORE), run.folder / _INITIAL_SCORE)
    except FileNotFoundError:
        return None
    except DamagedRunError as error:
        run.note_damage(str(error))
        return None


def set_waiting(run: Run, text: str | None) -> None:
    """Say in `elastic status` what the driver waits for, or that it no longer does."""
    if text is None:
        run.folder.delete(_WAITING)
    else:
        run.folder.write(_WAITING, _Waiting(text=text).to_bytes(), durable=False)


def read_waiting(run: Run, since: float = 0.0) -> str | None:
    """What was said before `since` is an earlier driver's, and is ignored."""
    try:
        waiting = parse(_Waiting, run.folder.read(_WAITING), run.folder / _WAITING)
    except (FileNotFoundError, DamagedRunError):
        return None
    return waiting.text if waiting.time >= since else None


def _attempts_with_progress(run: Run, first: int = 0) -> list[int]:
    listed = (run.folder / "progress").list(start=f"{first:06d}")
    names = (_PROGRESS_NAME.fullmatch(entry.name) for entry in listed)
    return sorted(int(name[1]) for name in names if name)


def _read(run: Run, attempts: list[int]) -> dict[int, Progress]:
    names = [f"progress/{attempt:06d}.json" for attempt in attempts]
    found = {}
    for attempt, name, data in zip(attempts, names, run.folder.read_many(names), strict=True):
        try:
            progress = parse(Progress, data, run.folder / name)
        except DamagedRunError:
            continue  # These files are not synced, so a power cut may tear one.
        if progress.attempt == attempt:
            found[attempt] = progress
    return found
