"""Timing a rank's own arithmetic. Time in collectives is left out, since it would blame those who wait."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch._dynamo.utils import counters

P = ParamSpec("P")
T = TypeVar("T")


class Effort(NamedTuple):
    """One rank's passes in one step, fillers included. With no tokens, it was not measured."""

    seconds: float = 0.0
    tokens: int = 0


class Stopwatch:
    """On a GPU it puts events in the stream of the passes, and reads them a step later, with no wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._stream: Any = None
        self._running = False
        self._marks: list[Any] = []
        """Starts and stops by turns."""
        self._unread: tuple[list[Any], int] = ([], 0)
        self.effort = Effort()
        """The newest that is known."""

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        self._stream = torch.cuda.current_stream() if self._on_gpu else None
        self._marks, graphs = [], _graphs_compiled()
        self._switch()
        yield
        self._switch()
        # Ranks compile and profile at different steps, and neither says anything of the machine.
        usual = graphs == _graphs_compiled() and not torch.autograd._profiler_enabled()
        timed = (self._marks, tokens) if usual else ([], 0)
        if self._on_gpu:
            timed, self._unread = self._unread, timed
        self.effort = self._read(*timed)

    def leaving_out(self, wait: Callable[P, T]) -> Callable[P, T]:
        """The same call, with the watch stopped while it lasts."""

        @wraps(wait)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if not self._running:
                return wait(*args, **kwargs)
            self._switch()
            result = wait(*args, **kwargs)
            self._switch()
            return result

        return call

    def _switch(self) -> None:
        self._running = not self._running
        if self._on_gpu:
            self._marks.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self._marks.append(time.perf_counter())

    def _read(self, marks: list[Any], tokens: int) -> Effort:
        starts, stops = marks[::2], marks[1::2]
        if self._on_gpu:
            # The all-reduce of their step has waited for the device, so they have all been reached.
            return Effort(sum(map(torch.cuda.Event.elapsed_time, starts, stops)) / 1000, tokens)
        return Effort(sum(stops) - sum(starts), tokens)


def _graphs_compiled() -> int:
    # Private: the compiler counts its work nowhere else.
    return int(counters["stats"]["unique_graphs"])
