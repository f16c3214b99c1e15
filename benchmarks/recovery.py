"""What a failure costs, beside stock Ray Train. Times run to the end of the first step afterwards."""

import contextlib
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks.contenders import PATIENCE, SETTLE_SECONDS, Elastic, GaveUpError, Stock, training
from benchmarks.measure import gpt2, run_config, run_parts, show, show_ratio
from elastic.cluster.drill.stage import Stage
from elastic.config.load import load_config
from elastic.process_tree import is_alive
from elastic.runs.events import AttemptBegan
from elastic.training.faults import Fault

COLD, WORKER = "command to first step, cold", "worker killed"
SPARE, FEWER = "node killed, spare present", "node killed, one worker fewer"
RECOVERIES = 50


def side_by_side(folder: Path, runs: int) -> None:
    ours, stock, parts = defaultdict(list), defaultdict(list), defaultdict(list)
    with training(Stock, nodes=2):
        pass  # DeepSpeed compiles an operator on its first use, which is not held against it.
    for _ in range(runs):
        with training(Elastic, nodes=3, min_workers=1) as job:
            ours[COLD].append(job.cold)
            for row in (WORKER, SPARE, FEWER):
                killed, seconds = job.recovery(node=row != WORKER)
                ours[row].append(seconds)
                for part, spent in job.breakdown(killed, seconds).items():
                    parts[row, part].append(spent)
        with training(Stock, nodes=3) as job:
            stock[COLD].append(job.cold)
            for row in (WORKER, SPARE):
                stock[row].append(job.recovery(node=row != WORKER)[1])
    medians = {}
    for row, target in {COLD: "at most 1", WORKER: "at most 0.05", SPARE: "at most 0.05"}.items():
        medians[row] = show(f"{row}, elastic", ours[row], "s")
        show_ratio("ratio", medians[row] / show(f"{row}, stock", stock[row], "s"), target)
    fewer = show(f"{FEWER}, elastic", ours[FEWER], "s")
    show_ratio("ratio to ours with a spare", fewer / medians[SPARE], "at most 1.5")
    for (row, part), values in parts.items():
        show(f"{row}: {part}", values, "s")


def stock_with_one_worker_fewer(folder: Path, runs: int) -> None:
    """It needs Ray's elastic policy, which would only slow stock's other rows. It is run once."""
    with training(Stock, nodes=2, min_workers=1) as job:
        try:
            result = f"{job.recovery(node=True)[1]:.1f} s"
        except GaveUpError:
            errors = re.findall(r"\w+(?:Exception|Error)\b", (job.folder / "output.txt").read_text())
            result = f"no step within {PATIENCE} s (errors: {', '.join(dict.fromkeys(errors)) or 'none'})"
    print(f"{FEWER}, stock: {result}", flush=True)


def silent_node(folder: Path, runs: int) -> None:
    """A node is frozen, so that it neither answers nor refuses. A drill's nodes know their own forks."""
    sections = {"train": {"steps": 1000, "global_batch": 8, "micro_batch": 4}, "cluster": {"max_workers": 2}}
    config, seconds = load_config(run_config(folder, "silent", gpt2(2, 128), 128, **sections)), []
    with contextlib.closing(Stage(folder, 2)) as stage:
        driver = stage.driver(config)
        driver.gate().close(10)
        driver.start(warm=True)
        for step in range(10, 10 * runs + 1, 10):
            stage.add_node()
            stage.hold(driver, step)
            time.sleep(SETTLE_SECONDS)
            seconds.append(stage.strike(driver, Fault("partition", step, rank=1)).seconds_lost)
            detail = driver.run.history().last(AttemptBegan).detail
            assert "was silent" in detail, detail
    show("node silent, until the run is back at its step", seconds, "s")
    print("(target: noticed within 10 s)\n", flush=True)


def many_recoveries(folder: Path, runs: int) -> None:
    """One worker survives them all, and the other is killed again and again. It is run once."""
    with training(Elastic, nodes=2, checkpoint={"every": 10}) as job:
        survivor, held, seconds = job.workers()[0], [], []
        watched = {
            "the survivor": lambda: [psutil.Process(survivor.pid)],
            "the driver": lambda: [psutil.Process(job.process.pid)],
            "the nodes' agents": partial(descendants, "ray::NodeAgent"),
            "Ray's log monitors": partial(descendants, "log_monitor.py"),
            "the whole cluster": descendants,
        }
        for number in range(1, RECOVERIES + 1):
            time.sleep(SETTLE_SECONDS / 2)  # For a new standby.
            workers, killed = job.workers(), time.time()
            (victim,) = (one for one in workers if one.pid != survivor.pid)
            psutil.Process(victim.pid).kill()
            seconds.append(job.until(partial(job.first_step_without, {one.pid for one in workers})) - killed)
            if number in (1, RECOVERIES):
                time.sleep(SETTLE_SECONDS)
                held.append({name: holdings(processes) for name, processes in watched.items()})
    show(f"worker killed, {RECOVERIES} times", seconds, "s")
    for name in watched:
        for unit, first, last in zip(("MB", "open files"), held[0][name], held[1][name], strict=True):
            print(f"{name}: {first:.0f} {unit} after the first, {last:.0f} after the last")
            show_ratio("ratio", last / first, "at most 1.05")


def descendants(title: str = "") -> list[psutil.Process]:
    alive = filter(is_alive, psutil.Process().children(recursive=True))
    return [one for one in alive if title in " ".join(one.cmdline())]


def holdings(processes: Callable[[], list[psutil.Process]]) -> tuple[float, float]:
    """Resident megabytes and open files. Medians, since a save holds more of both for a moment."""
    samples = []
    for _ in range(21):
        time.sleep(0.1)
        with contextlib.suppress(psutil.NoSuchProcess):
            held = [(one.memory_info().rss / 1e6, one.num_fds()) for one in processes()]
            samples.append([*map(sum, zip(*held, strict=True))])
    memory, files = zip(*samples, strict=True)
    return statistics.median(memory), statistics.median(files)


if __name__ == "__main__":
    parts = {"both": side_by_side, "stock-shrinks": stock_with_one_worker_fewer}
    run_parts(__doc__, parts | {"silent": silent_node, "many": many_recoveries})
