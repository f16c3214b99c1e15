"""A real driver in a process of its own, which can be watched, held at its gates and killed."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self, TypeVar

from elastic.cluster.warm import launcher
from elastic.cluster.warm.pool import POOL_VARIABLE
from elastic.cluster.worker.gates import GATES_VARIABLE, Gate, set_defect
from elastic.cluster.worker.shipping import PACKAGE
from elastic.config.schema import RunConfig
from elastic.errors import TrainingFailedError
from elastic.runs.run import Run
from elastic.training.faults import Fault

T = TypeVar("T")


class DriverEndedError(TrainingFailedError):
    """The driver exited while more was expected of it."""


class DriverProcess:
    """`elastic train` as a process, with gates for its workers. It can be started again."""

    def __init__(self, config: RunConfig, folder: Path, environment: Mapping[str, str]) -> None:
        self.config = config
        self.run = Run(config.run_location)
        self._folder = folder / f"{config.name}.driver"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._environment = {**os.environ, **environment, GATES_VARIABLE: str(self._folder)}
        self.config_path = self._folder / "config.json"
        self.config_path.write_text(json.dumps(config.as_given()))
        self.process: subprocess.Popen[bytes] | None = None

    def gate(self, phase: str = "step") -> Gate:
        return Gate(self._folder, phase)

    def set_defect(self, node_id: str, fault: Fault | None) -> None:
        set_defect(self._folder, node_id, fault)

    def start(self, *overrides: str, warm: bool = False) -> Self:
        """With `warm`, the driver too is forked from the cluster's fork server, which saves its imports."""
        command = [sys.executable, "-P", "-m", "elastic"]
        if warm and (pool := self._environment.get(POOL_VARIABLE)):
            main = PACKAGE / "__main__.py"
            command = [sys.executable, launcher.__file__, pool, str(main)]
        with (self._folder / "output.txt").open("a") as output:
            self.process = subprocess.Popen(
                [*command, "train", str(self.config_path), *overrides],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return self

    def output(self) -> str:
        return (self._folder / "output.txt").read_text()

    def wait(self) -> int:
        assert self.process
        return self.process.wait()

    def signal(self, number: signal.Signals) -> None:
        assert self.process
        self.process.send_signal(number)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def until(self, condition: Callable[[], T | None]) -> T:
        """Wait for a true value, for as long as the driver lives."""
        assert self.process
        while not (value := condition()):
            if (status := self.process.poll()) is not None:
                raise DriverEndedError(f"the driver exited with status {status}:\n{self.last_words()}")
            time.sleep(0.05)
        return value

    def last_words(self) -> str:
        before, mark, error = self.output().rpartition("error: ")
        return (error if mark and before[-1:] in ("", "\n") else self.output()[-3000:]).strip()
