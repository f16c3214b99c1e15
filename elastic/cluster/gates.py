"""Gates hold the workers at a chosen point, so that a fault lands there however fast the steps are.

The drill, the tests and the benchmarks use them. A gate is a file in a folder that all workers can see.
"""

import time
from collections.abc import Callable
from pathlib import Path

GATES_VARIABLE = "ELASTIC_GATES"
"""The folder of gates, in the driver's environment. Without it, workers never look for one."""

_CHECK_SECONDS = 0.02


class Gate:
    def __init__(self, folder: Path, phase: str, step: int | None = None) -> None:
        """With no step, the gate stands at every passage through the phase."""
        self._path = folder / f"{phase}@{'any' if step is None else step}"
        self._arrivals = folder / f"{self._path.name}.reached"

    def close(self) -> None:
        self._arrivals.unlink(missing_ok=True)
        self._path.touch()

    def open(self) -> None:
        self._path.unlink(missing_ok=True)

    def is_closed(self) -> bool:
        return self._path.exists()

    def arrivals(self) -> dict[int, int]:
        """The pid of each rank that has come to the gate since it closed."""
        lines = self._arrivals.read_text().splitlines() if self._arrivals.exists() else []
        return {int(rank): int(pid) for rank, pid in map(str.split, lines)}

    def wait(self, rank: int, pid: int, keep_waiting: Callable[[], bool]) -> None:
        with self._arrivals.open("a") as arrivals:
            arrivals.write(f"{rank} {pid}\n")
        while self.is_closed() and keep_waiting():
            time.sleep(_CHECK_SECONDS)
