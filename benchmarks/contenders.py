"""elastic and stock Ray Train as jobs to kill, each on a fresh cluster of separate raylets.

Both train a 2-layer GPT-2 with 2 workers under ZeRO-2, with Ray's default settings. elastic runs with its
defaults, as on a user's cluster: it starts its own fork server. Use loopback only: stock's store listens
everywhere.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil

from elastic.cluster.embedded.cluster import LOCAL_VARIABLE, LocalCluster
from elastic.runs.events import AttemptBegan, Restored, Worker
from elastic.runs.metrics import iter_metrics, read_metrics
from elastic.runs.progress import read_progress
from elastic.runs.run import Run

RAY_DEFAULTS = {
    "RAY_enable_worker_prestart": "1",
    "RAY_prestart_worker_first_driver": "1",
    "RAY_worker_niceness": "15",
}
PATIENCE = 240
SETTLE_SECONDS = 8


class GaveUpError(Exception):
    pass


class Contender(ABC):
    """A training job on a cluster, seen from outside."""

    name: str
    command: list[str]

    def __init__(self, cluster: LocalCluster, folder: Path, min_workers: int, **sections: Any) -> None:
        self.cluster, self.folder = cluster, folder
        (folder / "corpus.txt").write_text("\n".join(topics.values()))
        model = {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 2, "n_positions": 128}
        config = {
            "name": "run",
            "storage": str(folder),
            "model": {"config": model | {"vocab_size": 384}, "tokenizer": "bytes"},
            "data": {"train": [str(folder / "corpus.txt")], "seq_len": 128},
            "train": {"steps": 10**6, "global_batch": 8, "micro_batch": 4, "threads": 1},
            "optimizer": {"lr": 1e-3},
            "schedule": {"type": "constant"},
            "eval": {"every": 10**6},
            "deepspeed": {"zero_optimization": {"stage": 2}},
            "cluster": {"min_workers": min_workers, "max_workers": 2, "max_failures": 20},
        }
        (folder / "config.json").write_text(json.dumps(config | sections))
        environment = os.environ | {k: v for k, v in cluster.environment.items() if k != LOCAL_VARIABLE}
        self.began = time.time()
        with (folder / "output.txt").open("w") as output:
            command = [sys.executable, "-m", *self.command, str(folder / "config.json")]
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    @abstractmethod
    def workers(self) -> list[Worker]:
        """Those that took the latest step."""

    @abstractmethod
    def position(self) -> tuple[int, float]:
        """The latest step, and when it ended."""

    @abstractmethod
    def step_ends(self) -> dict[int, float]:
        """When each step ended. For one that was replayed, the last time."""

    @abstractmethod
    def first_step_without(self, pids: set[int]) -> float | None:
        """When the workers that followed these ended their first step."""

    def until(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise GaveUpError((self.folder / "output.txt").read_text()[-2000:])
            time.sleep(0.5)  # The times come from the job's own records, so looking rarely costs nothing.
        return value

    def recovery(self, node: bool) -> tuple[float, float]:
        """Kill rank 1, or its node. Returns when, and the seconds to the first step afterwards."""
        time.sleep(SETTLE_SECONDS)
        self.until(lambda: self.position()[0] > 60)  # Both have a checkpoint by then.
        workers = self.workers()
        killed = time.time()
        (self.cluster.node(workers[-1].node_id) if node else psutil.Process(workers[-1].pid)).kill()
        return killed, self.until(lambda: self.first_step_without({one.pid for one in workers})) - killed


class Stock(Contender):
    name = "stock"
    command = ["benchmarks.stock_ray"]  # noqa: RUF012

    def rows(self, last: int = 2000) -> list[dict[str, Any]]:
        path = self.folder / "steps.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines[-last:]]

    def step_ends(self) -> dict[int, float]:
        return {row["step"]: row["time"] for row in self.rows(sys.maxsize) if row["rank"] == 0}

    def workers(self) -> list[Worker]:
        latest = {row["rank"]: row for row in self.rows()}
        return [Worker(**latest[rank]) for rank in sorted(latest)]

    def position(self) -> tuple[int, float]:
        return next(((row["step"], row["time"]) for row in reversed(self.rows())), (0, 0))

    def first_step_without(self, pids: set[int]) -> float | None:
        rows = self.rows()
        last_old = max((index for index, row in enumerate(rows) if row["pid"] in pids), default=-1)
        return next((row["time"] for row in rows[last_old + 1 :]), None)


class Elastic(Contender):
    name = "elastic"
    command = ["elastic", "train"]  # noqa: RUF012

    @property
    def run(self) -> Run:
        return Run(self.folder / "run")

    def last(self, kind: type) -> Any:
        return next((event for event in reversed(self.run.history().events) if isinstance(event, kind)), None)

    def workers(self) -> list[Worker]:
        return list(self.last(Restored).workers)

    def step_ends(self) -> dict[int, float]:
        return {row["step"]: row["time"] for row in read_metrics(self.run)}

    def position(self) -> tuple[int, float]:
        progress = read_progress(self.run)
        return (progress.step, progress.last_step_ended or 0) if progress else (0, 0)

    def first_step_without(self, pids: set[int]) -> float | None:
        restored = self.last(Restored)
        if not restored or {one.pid for one in restored.workers} == pids:
            return None
        return next((row["time"] for row in iter_metrics(self.run, after=restored.step)), None)

    def breakdown(self, killed: float, seconds: float) -> dict[str, float]:
        def started() -> list[str]:
            log = "".join(path.read_text() for path in sorted((self.folder / "run/logs").glob("driver-*")))
            return re.findall(r"(\S+) \[driver\].*Started training worker group", log)[began.attempt - 1 :]

        began = self.last(AttemptBegan)
        running = datetime.fromisoformat(self.until(started)[0]).timestamp()
        marks = [killed, began.time, running, self.last(Restored).time, killed + seconds]
        names = ["notice it, and count the nodes", "regroup", "build and load", "the first step"]
        return {name: end - start for name, start, end in zip(names, marks, marks[1:], strict=False)}


@contextlib.contextmanager
def training(kind: type[Contender], nodes: int, min_workers: int = 2, **sections: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, LocalCluster(warm=False, env=RAY_DEFAULTS) as cluster:
        for _ in range(nodes):
            cluster.add_node()
        contender = kind(cluster, Path(folder), min_workers, **sections)
        try:
            contender.cold = contender.until(lambda: contender.first_step_without(set())) - contender.began
            yield contender
        finally:
            contender.process.kill()
            contender.process.wait()
            cluster.close()
