"""Jobs that take turns on the machine, so that a drift in its speed slows them all alike.

A shared machine can drift by a fifth within a minute, which would hide a difference of a few percent.
"""

import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

_TURN_SECONDS = 1.5
_SLACK = 0.05
"""The seconds that a signal may take to reach every process."""
_PR_SET_CHILD_SUBREAPER = 36


class Player:
    """A job in processes of its own, which are stopped outside its turns."""

    def __init__(self, work: Callable[[], Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._results, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_play, args=(work, sender))
        self._process.start()
        sender.close()
        self._family: list[psutil.Process] = []
        self._clock = [(time.time(), 0.0)]

    @property
    def done(self) -> bool:
        return self._results.poll()

    def play(self, until: Callable[[], bool] = lambda: True) -> None:
        began, spent = time.time(), self._clock[-1][1]
        self._signal(signal.SIGCONT)
        while not self._results.poll(_TURN_SECONDS) and not until():
            pass
        root = psutil.Process(self._process.pid)
        self._family = [root, *root.children(recursive=True)]
        self._signal(signal.SIGSTOP)
        self._clock += [(began, spent), (time.time(), spent + time.time() - began)]

    def own_time(self, moments: Sequence[float]) -> list[float]:
        """Unix times, on a clock that runs only during this job's turns. Any other time is an error."""
        turns = [
            (began, ended)
            for (began, _), (ended, _) in zip(self._clock[1::2], self._clock[2::2], strict=True)
        ]
        stray = [one for one in moments if not any(a - _SLACK <= one <= b + _SLACK for a, b in turns)]
        if stray:
            raise RuntimeError(f"{len(stray)} of {len(moments)} steps ended outside their job's turns")
        return np.interp(moments, *zip(*self._clock, strict=True)).tolist()

    def result(self) -> Any:
        self._signal(signal.SIGCONT)
        return self._results.recv()

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):  # In a session of its own, it gets no Ctrl-C.
            self._family += psutil.Process(self._process.pid).children(recursive=True)
        self._signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def _signal(self, number: signal.Signals) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def _play(work: Callable[[], Any], results: Connection) -> None:
    # The kernel wakes a stopped process group when the shell that started it exits, as under `nohup`.
    os.setsid()
    # Daemons that it starts then stay among its descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    results.send(work())


def take_turns(
    jobs: Mapping[str, Callable[[], tuple[list[float], float]]], is_training: Callable[[str], bool]
) -> dict[str, tuple[float, float]]:
    """Each job returns when its steps ended, and its peak memory. Gives mean seconds a step, and that peak.

    They start one by one, in order, and take turns once all are training. Two steps each are warm-up.
    """
    with ExitStack() as stack:
        players = {}
        for name, work in jobs.items():
            players[name] = Player(work)
            stack.callback(players[name].close)
            players[name].play(until=lambda name=name: is_training(name))
        while playing := [player for player in players.values() if not player.done]:
            for player in playing:
                player.play()
        figures = {}
        for name, player in players.items():
            ends, peak = player.result()
            figures[name] = float(np.diff(player.own_time(ends[1:])).mean()), peak
        return figures
