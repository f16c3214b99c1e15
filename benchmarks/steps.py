"""Step time against a bare DeepSpeed loop, and tokens a second against Hugging Face's Trainer.

Ours is the whole product: `elastic train` on the embedded Ray, with metrics and TensorBoard on. Each peer
runs as it comes, and again with our allocator settings, to show how much of a difference is theirs. The bare
loop runs a third time, with DeepSpeed's `reduce_scatter` off too, as ours has it.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.loop_peers import bare_loop, trainer_loop, training_mark
from benchmarks.measure import gpt2, run_config, run_of, run_parts, show, show_ratio, timed_attempt
from benchmarks.turns import take_turns
from elastic.errors import RunNotFoundError
from elastic.reports.status import read_status
from elastic.runs.metrics import read_metrics
from elastic.runs.progress import read_progress
from elastic.training.local.processes import run_on_ranks
from elastic.training.setup.allocator import keep_freed_memory

WORKERS = 2
PLAIN, TUNED, ALIKE = "as it comes", "with our allocator settings", "with reduce_scatter off too"


def ours(config: dict[str, Any]) -> tuple[list[float], float]:
    """When each step ended, and the largest peak memory of a worker."""
    path = Path(config["storage"]).with_name("config.json")
    path.write_text(json.dumps(config | {"cluster": {"max_workers": WORKERS}}))
    run, peak, pids = run_of(config), 0.0, []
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
                log, _ = training.communicate(timeout=1)
    if training.returncode:
        raise RuntimeError(log.decode())
    return [row["time"] for row in read_metrics(run)], peak


def with_our_allocator(peer: Any, config: dict[str, Any]) -> Any:
    """A warm process has huge pages already."""
    keep_freed_memory()
    return peer(config)


def theirs(peer: Any, config: dict[str, Any], form: str) -> tuple[list[float], float]:
    peer = partial(peer, reduce_scatter=False) if form == ALIKE else peer
    work = partial(peer, config) if form == PLAIN else partial(with_our_allocator, peer, config)
    results = run_on_ranks(work, WORKERS, warm=form != PLAIN)
    return results[0][0], max(peak for _, peak in results)


def one_round(
    config: dict[str, Any], peer: Any, forms: list[str], name: str
) -> dict[str, tuple[float, float]]:
    configs = {who: config | {"name": f"{name}-{n}"} for n, who in enumerate((*forms, "elastic"))}

    def is_training(who: str) -> bool:
        progress = read_progress(run_of(configs[who]))
        return training_mark(configs[who]).exists() or bool(progress and progress.step)

    jobs = {form: partial(theirs, peer, configs[form], form) for form in forms}
    return take_turns(jobs | {"elastic": partial(ours, configs["elastic"])}, is_training)


def side_by_side(
    config: dict[str, Any], peer: Any, forms: list[str], runs: int
) -> dict[str, list[tuple[float, float]]]:
    """Each run's seconds a step and peak memory: for `elastic`, and for each form of the peer."""
    rounds = [one_round(config, peer, forms, f"{peer.__name__}-{number}") for number in range(runs)]
    return {who: [one[who] for one in rounds] for who in rounds[0]}


def compare(label: str, peer: str, figures: dict[str, list[float]], unit: str, target: str) -> None:
    show(f"{label}, elastic", figures["elastic"], unit)
    for form in (one for one in figures if one != "elastic"):
        wanted = target if form == TUNED else "none"
        show(f"{label}, {peer} {form}", figures[form], unit)
        ratios = [mine / other for mine, other in zip(figures["elastic"], figures[form], strict=True)]
        show(f"ratio within a run (target: {wanted})", ratios)


def against_bare_loop(folder: Path, runs: int) -> None:
    train = {"steps": 12, "global_batch": 8, "micro_batch": 2}
    config = run_config(folder, "", gpt2(6, 384), 256, train=train)
    figures = side_by_side(config, bare_loop, [PLAIN, TUNED, ALIKE], runs)
    seconds = {who: [step for step, _ in values] for who, values in figures.items()}
    compare("step", "bare loop", seconds, "s", "at most 1")


def against_trainer(folder: Path, runs: int) -> None:
    train, tokens = {"steps": 6, "global_batch": 16, "micro_batch": 4}, 16 * 256
    config = run_config(folder, "", gpt2(4, 256, 50_257), 256, train=train)
    figures = side_by_side(config, trainer_loop, [PLAIN, TUNED], runs)
    rates = {who: [tokens / step for step, _ in values] for who, values in figures.items()}
    compare("50,257 words", "Trainer", rates, "tokens/s", "at least 1.3")
    peaks = {who: [peak for _, peak in values] for who, values in figures.items()}
    compare("peak memory", "Trainer", peaks, "MB", "at most 1")


def compiled(folder: Path, runs: int) -> None:
    """With no Ray. Only the first compiled run finds the cache empty."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    firsts, others = defaultdict(list), defaultdict(list)
    for number in range(runs):
        for on in (False, True):
            train = {"steps": 8, "global_batch": 8, "micro_batch": 2, "compile": on}
            config = run_config(folder, f"compile-{on}-{number}", gpt2(6, 384), 256, train=train)
            timed_attempt(config, WORKERS)
            one, *rest = (row["seconds"] for row in read_metrics(run_of(config)))
            firsts[on].append(one)
            others[on].append(median(rest))
    ratio = show("step, compiled", others[True], "s") / show("step, eager", others[False], "s")
    show_ratio("ratio", ratio, "none")
    show("first compiled step, empty cache", firsts[True][:1], "s")
    if runs > 1:
        show("first compiled step, from the cache", firsts[True][1:], "s")


if __name__ == "__main__":
    run_parts(__doc__, {"bare": against_bare_loop, "trainer": against_trainer, "compile": compiled})
