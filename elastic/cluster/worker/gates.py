"""Gates hold the workers at a chosen point, so that a fault lands there however fast the steps are.

The drill, the tests and the benchmarks use them. A gate is a file in a folder that all workers can see.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from elastic.training.faults import Fault

GATES_VARIABLE = "ELASTIC_GATES"
"""The folder of gates, in the driver's environment. Without it, workers never look for one."""

_CHECK_SECONDS = 0.05


class Arrival(NamedTuple):
    attempt: int
    step: int
    rank: int
    workers: int
    pid: int
    node_id: str
    time: float


class Gate:
    """Stands at the beginning of one phase of the loop."""

    def __init__(self, folder: Path, phase: str) -> None:
        self._path = folder / phase
        self._arrivals = folder / f"{phase}.arrivals"

    def close(self, from_step: int = 0, after_attempt: int = 0) -> None:
        """Hold later attempts at this step or beyond, and let all else through."""
        _put(self._path, [from_step, after_attempt])

    def open(self) -> None:
        self._path.unlink(missing_ok=True)

    def holds(self, attempt: int, step: int) -> bool:
        try:
            from_step, after_attempt = json.loads(self._path.read_text())
        except FileNotFoundError:
            return False
        return bool(step >= from_step and attempt > after_attempt)

    def held(self) -> list[Arrival]:
        """By rank, once all of an attempt's workers are here; until then, none."""
        lines = self._arrivals.read_text().split("\n")[:-1] if self._arrivals.exists() else []
        arrivals = sorted(Arrival(*json.loads(line)) for line in lines)
        last = [one for one in arrivals if one[:2] == arrivals[-1][:2]]
        return last if last and len(last) == last[0].workers and self.holds(*last[0][:2]) else []

    def wait(self, arrival: Arrival, keep_waiting: Callable[[], bool]) -> None:
        with self._arrivals.open("a") as arrivals:
            arrivals.write(json.dumps(arrival) + "\n")
        while self.holds(arrival.attempt, arrival.step) and keep_waiting():
            time.sleep(_CHECK_SECONDS)


def set_defect(folder: Path, node_id: str, fault: Fault | None) -> None:
    """Every worker on that node has it from its next step on, in later attempts too. None mends the node."""
    _put(folder / f"defect-{node_id}", fault and asdict(fault))


def defect_of(folder: Path, node_id: str) -> Fault | None:
    path = folder / f"defect-{node_id}"
    fields = json.loads(path.read_text()) if path.exists() else None
    return Fault(**fields) if fields else None


def _put(path: Path, value: object) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(value))
    os.replace(draft, path)
