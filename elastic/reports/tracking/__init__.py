"""Mirrors of the run's metrics in other tools.

They are fed from the stored metrics, not from the loop, so a replayed step appears once, a tracker that is
down catches up later, and none can slow a step or fail a run.
"""

import importlib.util
import threading
from collections.abc import Callable
from typing import Protocol

from elastic.config.schema import RunConfig
from elastic.config.tracking import TrackingConfig
from elastic.errors import ConfigError, ElasticError
from elastic.reports.tracking.mlflow import MlflowMirror
from elastic.reports.tracking.tensorboard import TensorBoardMirror
from elastic.reports.tracking.wandb import WandbMirror
from elastic.runs.holders import newest_generation
from elastic.runs.run import Run

_LOCAL_PAUSE, _OBJECT_PAUSE = 5.0, 30.0
_CLOSE_TIMEOUT = 120.0


class Tracker(Protocol):
    name: str

    def sync(self, *, last: bool) -> None:
        """Catch up with the run. Until the `last` time, its newest row may still gain fields."""


def missing_package(tracking: TrackingConfig) -> str | None:
    """What to tell the user, if the config asks for a tracker that this machine lacks."""
    for name in ("wandb", "mlflow"):
        if getattr(tracking, name) and not importlib.util.find_spec(name):
            return f"tracking.{name} needs the {name} package wherever `train` runs; run `pip install {name}`"
    return None


class Trackers:
    """Keeps the mirrors that the config asks for up to date, each in a thread of its own."""

    def __init__(self, config: RunConfig, warn: Callable[[str], None]) -> None:
        if problem := missing_package(config.tracking):
            raise ConfigError(problem)
        self._config = config
        self._warn = warn
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, run: Run) -> None:
        """Calls after the first do nothing."""
        if self._threads:
            return
        mirrors: list[Tracker] = [TensorBoardMirror(run)] if self._config.tracking.tensorboard else []
        if self._config.tracking.wandb:
            mirrors.append(WandbMirror(run, self._config))
        if self._config.tracking.mlflow:
            mirrors.append(MlflowMirror(run, self._config))
        generation = run.newest_generation()
        for mirror in mirrors:
            thread = threading.Thread(target=self._feed, args=(mirror, run, generation), name=mirror.name)
            thread.daemon = True
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_CLOSE_TIMEOUT)
            if thread.is_alive():
                self._warn(f"{thread.name} has not caught up; the same command goes on with it")

    def _feed(self, mirror: Tracker, run: Run, generation: int) -> None:
        last = failing = False
        while not last:
            last = self._closed.wait(_LOCAL_PAUSE if run.folder.local_path else _OBJECT_PAUSE)
            try:
                newest = newest_generation(run.folder, generation)
                if newest > generation:
                    return  # the mirror is now another driver's
                if newest == generation:  # Otherwise the run's folder may have been deleted.
                    mirror.sync(last=last)
                failing = False
            except Exception as error:
                if not failing:
                    # Trouble with the run's own storage does affect it.
                    aside = (
                        "" if isinstance(error, ElasticError | OSError) else ", which does not affect the run"
                    )
                    self._warn(f"{mirror.name} is behind{aside}: {error}")
                failing = True
