"""A user's hooks on each step's record. They run in the workers, and all ranks heed them at the same step."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import BaseModel
from torch import nn

from elastic.checkpoint.offer import Commit
from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.runs.recorder import Recorder
from elastic.runs.segments import Row
from elastic.tasks.base import Task
from elastic.training.host import Outcome
from elastic.training.run_state import RunState

_PART = "callbacks"


@dataclass(frozen=True)
class Context:
    """Where an attempt begins."""

    step: int
    """The step that was restored: 0 for a new run."""
    total: int
    steps_per_epoch: float
    rank: int
    workers: int
    task: Task
    """It has the run's `config` and `tokenizer`."""
    model: nn.Module
    """At ZeRO stage 3 its parameters are empty outside a forward pass."""
    still_alive: Callable[[int], None]
    """Call it with the step during long work, which might otherwise be taken for a hang."""


class Control:
    """What a callback asks of the step that it is being shown."""

    def __init__(self) -> None:
        self.logged: Row = {}
        self.said: list[str] = []
        self.warnings: list[str] = []
        self.evaluates = self.saves = False
        self.stop_reason: str | None = None

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add JSON to the step's row, under `logged`. The trackers show each value that is a number."""
        given = {**(values or {}), **more}
        self.logged |= json.loads(_as_json("what a callback logged", given, _as_number))

    def say(self, text: str) -> None:
        """Print a line on the driver's terminal."""
        self.said.append(text)

    def warn(self, text: str) -> None:
        """Print a warning on the driver's terminal."""
        self.warnings.append(text)

    def evaluate(self) -> None:
        self.evaluates = True

    def save(self) -> None:
        self.saves = True

    def stop(self, reason: str = "") -> None:
        """Save, and finish the run at this step."""
        self.stop_reason = str(reason)


class Callback:
    """Override the hooks that you need. Each attempt gets a fresh copy, with the state of its first step."""

    every_rank: ClassVar[bool] = False
    """Whether it runs on all ranks, and not on rank 0 alone. One rank's request is enough."""

    @property
    def name(self) -> str:
        """What its state is stored under."""
        return type(self).__name__

    def on_start(self, context: Context) -> None:
        """An attempt has restored the run, or begun it."""

    def on_step_begin(self, step: int) -> None:
        """The step is about to be trained."""

    def on_step(self, row: Row, control: Control) -> None:
        """The step's update is made."""

    def on_evaluate(self, row: Row, control: Control) -> None:
        """The step's row has gained its eval loss."""

    def on_save(self, commit: Commit) -> None:
        """A checkpoint is committed. It was written in the background, so training may be further on."""

    def on_end(self, outcome: Outcome) -> None:
        """The attempt has ended without a failure."""

    def state_dict(self) -> Any:
        """JSON, which is saved with the weights. None stores nothing."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Called before `on_start`, if there is a stored state."""


class _Stop(BaseModel):
    step: int
    callback: str
    reason: str


class _Remembered(BaseModel):
    states: dict[str, str] = {}
    """JSON as text, which can hold the infinity that a best score so often starts from."""
    stop: _Stop | None = None
    """Kept so that a kill after the last save does not let the run go on."""


class CallbackRunner:
    """The loop's side of the callbacks. Every rank calls it alike; with none, it takes no collective."""

    def __init__(
        self, callbacks: Sequence[Callback], run_state: RunState, ranks: Ranks, recorder: Recorder | None
    ) -> None:
        self._all, self._ranks, self._recorder = _by_name(callbacks), ranks, recorder
        self._mine = {name: one for name, one in self._all.items() if ranks.leads or one.every_rank}
        self._remembered = _Remembered(**run_state.restored.get(_PART, {}))
        self._row: Row = {}
        self.wants_evaluation = self.wants_save = False
        run_state.add(_PART, self._dump)

    def start(self, context: Context) -> None:
        for name, state in self._remembered.states.items():
            if name in self._mine:
                self._mine[name].load_state_dict(json.loads(state))
            elif name not in self._all:
                self._warn(f"the run had the callback {name}, and goes on without it; its state is kept")
        for callback in self._mine.values():
            callback.on_start(context)
        self._dump()  # A state that cannot be stored should not wait for the first save to say so.

    def begin_step(self, step: int) -> None:
        self._row, self.wants_evaluation, self.wants_save = {}, False, False
        for callback in self._mine.values():
            callback.on_step_begin(step)

    def record(self, fields: Row) -> None:
        """Add to the step's row, which is stored and is what the hooks are shown."""
        self._row |= fields
        if self._recorder:
            self._recorder.step(fields)

    def after_step(self) -> None:
        self._consult("on_step")

    def after_evaluation(self) -> None:
        self._consult("on_evaluate")

    def after_save(self, commit: Commit) -> None:
        for callback in self._mine.values():
            callback.on_save(commit)

    def end(self, outcome: Outcome) -> None:
        for callback in self._mine.values():
            callback.on_end(outcome)

    def stop_at(self, step: int) -> str:
        """Why the run ends at this step, if one of its callbacks has said that it does."""
        stop = self._remembered.stop
        if stop is None or stop.step != step or stop.callback not in self._all:
            return ""
        return f"stopped by {stop.callback}" + (f": {stop.reason}" if stop.reason else "")

    def _consult(self, hook: str) -> None:
        if not self._all:
            return
        step, evaluate, save, stop = self._row["step"], False, False, None
        for name, callback in self._mine.items():
            control = Control()
            getattr(callback, hook)(dict(self._row), control)
            if control.logged:
                self.record({"step": step, "logged": self._row.get("logged", {}) | control.logged})
            if control.said and self._recorder:
                self._recorder.notice("\n".join(control.said))
            for warning in control.warnings:
                self._warn(f"{name}, at step {step}: {warning}")
            evaluate, save = evaluate or control.evaluates, save or control.saves
            if stop is None and control.stop_reason is not None:
                stop = _Stop(step=step, callback=name, reason=control.stop_reason)
        asked = self._ranks.tally({"asked": torch.tensor([evaluate, save, stop is not None])})["asked"]
        self.wants_evaluation |= bool(asked[0])
        self.wants_save |= bool(asked[1])
        if asked[2]:
            self._remembered.stop = next(one for one in self._ranks.gather(stop) if one)

    def _dump(self) -> dict[str, Any] | None:
        remembered = self._remembered
        for name, callback in self._mine.items():
            if (state := callback.state_dict()) is None:
                remembered.states.pop(name, None)
            else:
                remembered.states[name] = _as_json(f"the state_dict() of the callback {name}", state)
        return remembered.model_dump(exclude_defaults=True) or None

    def _warn(self, warning: str) -> None:
        if self._recorder:
            self._recorder.notice(warning, "warning")


def state_in(run_state: Mapping[str, Any], name: str) -> Any:
    """What the callback of that name had as its `state_dict` at a checkpoint."""
    return json.loads(run_state[_PART]["states"][name])


def run_state_with(states: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint that is made outside the loop."""
    return {_PART: {"states": {name: json.dumps(state) for name, state in states.items()}}}


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Those that share a name are told apart by their order."""
    seen, named = Counter[str](), {}
    for callback in callbacks:
        seen[callback.name] += 1
        named[callback.name + (f"#{seen[callback.name]}" if seen[callback.name] > 1 else "")] = callback
    return named


def _as_number(value: Any) -> Any:
    if getattr(value, "shape", None) != ():
        raise TypeError(f"it holds a {type(value).__name__} that is not one number")
    return value.item()


def _as_json(what: str, value: Any, convert: Callable[[Any], Any] | None = None) -> str:
    try:
        text = json.dumps(value, default=convert)
        _check_keys(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{what} is not JSON: {error}") from None
    return text


def _check_keys(value: Any) -> None:
    """`json` turns a number that is a key into text, and the restored callback would not find it."""
    if isinstance(value, dict):
        if keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"its key {keys[0]!r} is not a string")
        value = [*value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)
