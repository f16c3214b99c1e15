"""What a failure costs, beside stock Ray Train with DeepSpeed's own checkpoints.

    scripts/offline python -m benchmarks.recovery [--repeats 3] [--goodput-minutes 10]

Both train a 2-layer GPT-2 with 2 workers under ZeRO-2, each on a fresh cluster of separate raylets with Ray's
default settings. elastic runs with its defaults, as on a user's cluster: it starts its own fork server.
Times run to the end of the first step afterwards. Use loopback only: stock's store listens everywhere.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil

from elastic.cluster.local import LOCAL_VARIABLE, LocalCluster
from elastic.runs.events import AttemptBegan, Restored, Worker
from elastic.runs.metrics import read_metrics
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

    def __init__(self, cluster: LocalCluster, folder: Path, min_workers: int) -> None:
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
        (folder / "config.json").write_text(json.dumps(config))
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

    def rows(self) -> list[dict[str, Any]]:
        path = self.folder / "steps.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines[-2000:]]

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

    def position(self) -> tuple[int, float]:
        progress = read_progress(self.run)
        return (progress.step, progress.last_step_ended or 0) if progress else (0, 0)

    def first_step_without(self, pids: set[int]) -> float | None:
        restored = self.last(Restored)
        if not restored or restored.workers[0].pid in pids:
            return None
        return next((row["time"] for row in read_metrics(self.run) if row["step"] > restored.step), None)

    def breakdown(self, killed: float, seconds: float) -> dict[str, float]:
        def started() -> list[str]:
            log = "".join(path.read_text() for path in sorted((self.folder / "run/logs").glob("driver-*")))
            return re.findall(r"(\S+) \[driver\].*Started training worker group", log)[began.attempt - 1 :]

        began = self.last(AttemptBegan)
        running = datetime.fromisoformat(self.until(started)[0]).timestamp()
        marks = [killed, began.time, running, self.last(Restored).time, killed + seconds]
        names = ["notice it, and count the nodes", "Ray starts processes", "build and load", "the first step"]
        return {name: end - start for name, start, end in zip(names, marks, marks[1:], strict=False)}


@contextlib.contextmanager
def training(kind: type[Contender], nodes: int, min_workers: int = 2) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, LocalCluster(warm=False, env=RAY_DEFAULTS) as cluster:
        for _ in range(nodes):
            cluster.add_node()
        contender = kind(cluster, Path(folder), min_workers)
        try:
            contender.cold = contender.until(lambda: contender.first_step_without(set())) - contender.began
            yield contender
        finally:
            contender.process.kill()
            contender.process.wait()
            cluster.close()


def measure_recoveries(kind: type[Contender], figures: dict[str, dict[str, list[float]]]) -> None:
    with training(kind, nodes=3, min_workers=1 if kind is Elastic else 2) as job:
        figures["command to first step, cold"][kind.name].append(job.cold)
        rows = {"worker killed": False, "node killed, spare present": True}
        for row, node in (
            rows | ({"node killed, one worker fewer": True} if kind is Elastic else {})
        ).items():
            killed, seconds = job.recovery(node)
            figures[row][kind.name].append(seconds)
            if kind is Elastic:
                for part, spent in job.breakdown(killed, seconds).items():
                    figures[f"  {row}: {part}"][kind.name].append(spent)


def stock_with_one_worker_fewer() -> str:
    """It needs Ray's elastic policy, which would only slow stock's other rows, so it is a run of its own."""
    with training(Stock, nodes=2, min_workers=1) as job:
        try:
            return f"{job.recovery(node=True)[1]:.1f} s"
        except GaveUpError:
            errors = re.findall(r"\w+(?:Exception|Error)\b", (job.folder / "output.txt").read_text())
            return f"no step within {PATIENCE} s (errors: {', '.join(dict.fromkeys(errors)) or 'none'})"


def goodput(kind: type[Contender], minutes: float) -> float:
    """The time that the steps gained would have taken undisturbed, over the time that they took."""
    with training(kind, nodes=2) as job:
        time.sleep(SETTLE_SECONDS)
        first = job.position()
        time.sleep(min(120, 30 * minutes))
        calm = job.position()
        began = time.monotonic()
        for minute in range(round(minutes)):
            time.sleep(max(0, began + 60 * minute + 5 - time.monotonic()))
            workers = job.workers()
            psutil.Process(workers[minute % 2].pid).kill()
            job.until(lambda workers=workers: job.first_step_without({one.pid for one in workers}))
        time.sleep(max(0, began + 60 * round(minutes) - time.monotonic()))
        rough = job.position()
    pace = (calm[1] - first[1]) / (calm[0] - first[0])
    print(f"  {kind.name}: {pace * 1000:.0f} ms a step undisturbed", flush=True)
    return (rough[0] - calm[0]) * pace / (rough[1] - calm[1])


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else ""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--goodput-minutes", type=float, default=10, help="0 leaves goodput out")
    parser.add_argument("--no-stock-shrink", action="store_true", help="leave out the run that stock fails")
    options = parser.parse_args()

    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    if options.repeats:
        with training(Stock, nodes=2):
            pass  # DeepSpeed compiles an operator on its first use, which is not held against it.
    for _ in range(options.repeats):
        for kind in (Elastic, Stock):
            measure_recoveries(kind, figures)
    print(f"{'seconds: median (range)':<66}{'elastic':<26}{'stock':<26}ratio")
    for row, values in figures.items():
        ours, theirs = values["elastic"], values["stock"]
        ratio = f"{statistics.median(ours) / statistics.median(theirs):.2f}" if theirs else ""
        print(f"{row:<66}{spread(ours):<26}{spread(theirs):<26}{ratio}", flush=True)
    if options.repeats and not options.no_stock_shrink:
        print(f"stock, node killed, one worker fewer: {stock_with_one_worker_fewer()}", flush=True)
    if options.goodput_minutes:
        print(f"goodput over {options.goodput_minutes:g} minutes, with a worker killed each minute")
        for kind in (Elastic, Stock):
            print(f"  {kind.name}: {goodput(kind, options.goodput_minutes):.1%}", flush=True)


if __name__ == "__main__":
    main()
