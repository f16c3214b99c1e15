"""Step time against a bare DeepSpeed loop, and tokens a second against Hugging Face's Trainer.

Ours is the whole product: `elastic train` on the embedded Ray, with metrics and TensorBoard on.
"""

import json
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.loop_peers import bare_loop, trainer_loop
from benchmarks.measure import gpt2, run_config, run_parts, show, show_ratio
from elastic.errors import RunNotFoundError
from elastic.reports.status import read_status
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run
from elastic.training.processes import run_on_ranks

WORKERS = 2


def ours(config: dict[str, Any], name: str) -> tuple[float, float]:
    """Median seconds from one step's end to the next, and the largest peak memory of a worker."""
    path = Path(config["storage"]).with_name("config.json")
    path.write_text(json.dumps(config | {"name": name, "cluster": {"max_workers": WORKERS}}))
    run, peak, pids = Run(f"{config['storage']}/{name}"), 0.0, []
    with subprocess.Popen(
        [sys.executable, "-m", "elastic", "train", path], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as training:
        while training.returncode is None:
            with suppress(RunNotFoundError, OSError):
                pids = pids or [worker.pid for worker in read_status(run).workers]
                for pid in pids:
                    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                    peak = max(peak, int(found[1]) / 1024 if found else 0)
            with suppress(subprocess.TimeoutExpired):
                log, _ = training.communicate(timeout=0.2)
    if training.returncode:
        raise RuntimeError(log.decode())
    return median(after["time"] - before["time"] for before, after in pairwise(read_metrics(run))), peak


def side_by_side(config: dict[str, Any], peer: Any, runs: int) -> tuple[list[Any], list[Any]]:
    mine, theirs = [], []
    for number in range(runs):
        results = run_on_ranks(partial(peer, config), WORKERS)
        theirs.append((median(results[0][0]), max(peak for _, peak in results)))
        mine.append(ours(config, f"{peer.__name__}-{number}"))
    return mine, theirs


def against_bare_loop(folder: Path, runs: int) -> None:
    train = {"steps": 16, "global_batch": 8, "micro_batch": 2}
    mine, theirs = side_by_side(run_config(folder, "", gpt2(6, 384), 256, train=train), bare_loop, runs)
    ratio = show("step, elastic", [one[0] for one in mine], "s")
    ratio /= show("step, bare DeepSpeed loop", [one[0] for one in theirs], "s")
    show_ratio("ratio", ratio, "at most 1.03")


def against_trainer(folder: Path, runs: int) -> None:
    train, tokens = {"steps": 6, "global_batch": 16, "micro_batch": 4}, 16 * 256
    config = run_config(folder, "", gpt2(4, 256, 50_257), 256, train=train)
    mine, theirs = side_by_side(config, trainer_loop, runs)
    ratio = show("50,257 words, elastic", [tokens / one[0] for one in mine], "tokens/s")
    ratio /= show("50,257 words, Trainer", [tokens / one[0] for one in theirs], "tokens/s")
    show_ratio("ratio", ratio, "at least 1.15")
    ratio = show("peak memory of a worker, elastic", [one[1] for one in mine], "MB")
    ratio /= show("peak memory of a worker, Trainer", [one[1] for one in theirs], "MB")
    show_ratio("ratio", ratio, "at most 1")


if __name__ == "__main__":
    run_parts(__doc__, {"bare": against_bare_loop, "trainer": against_trainer})
