"""What a failure costs, beside stock Ray Train. Times run to the end of the first step afterwards."""

import re
import statistics
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.contenders import PATIENCE, SETTLE_SECONDS, Elastic, GaveUpError, Stock, training
from benchmarks.measure import run_parts, show, show_ratio
from elastic.runs.events import AttemptBegan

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
    """A node is frozen, so that it neither answers nor refuses."""
    noticed, recovered = [], []
    for _ in range(runs):
        with training(Elastic, nodes=3) as job:
            time.sleep(SETTLE_SECONDS)
            workers, frozen = job.workers(), time.time()
            job.cluster.node(workers[-1].node_id).freeze()
            pids = {one.pid for one in workers}
            recovered.append(job.until(lambda job=job, pids=pids: job.first_step_without(pids)) - frozen)
            noticed.append(job.last(AttemptBegan).time - frozen)
    show("node silent, to the next attempt (target: at most 10)", noticed, "s")
    show("node silent, to the end of the next step", recovered, "s")


def many_recoveries(folder: Path, runs: int) -> None:
    """One worker survives them all, and the other is killed again and again. It is run once."""
    with training(Elastic, nodes=2, checkpoint={"every": 10}) as job:
        survivor, held, seconds = job.workers()[0], [], []
        watched = {
            "the survivor": psutil.Process(survivor.pid),
            "the driver": psutil.Process(job.process.pid),
        }
        for number in range(1, RECOVERIES + 1):
            time.sleep(SETTLE_SECONDS / 2)  # For a new standby.
            workers, killed = job.workers(), time.time()
            (victim,) = (one for one in workers if one.pid != survivor.pid)
            psutil.Process(victim.pid).kill()
            pids = {one.pid for one in workers}
            seconds.append(job.until(lambda pids=pids: job.first_step_without(pids)) - killed)
            if number in (1, RECOVERIES):
                time.sleep(SETTLE_SECONDS)
                everything = psutil.Process().children(recursive=True)
                held.append({name: holdings([one]) for name, one in watched.items()})
                held[-1]["Ray's own processes and the driver"] = holdings(everything)
    show(f"worker killed, {RECOVERIES} times", seconds, "s")
    for name in held[0]:
        for unit, first, last in zip(("MB", "open files"), held[0][name], held[1][name], strict=True):
            print(f"{name}: {first:.0f} {unit} after the first, {last:.0f} after the last")
            show_ratio("ratio", last / first, "at most 1.05")


def holdings(processes: list[psutil.Process]) -> tuple[float, float]:
    """Resident megabytes and open files. Medians, since a save holds more of both for a moment."""
    samples = []
    for _ in range(21):
        time.sleep(0.1)
        samples.append(
            (sum(one.memory_info().rss for one in processes) / 1e6, sum(one.num_fds() for one in processes))
        )
    memory, files = zip(*samples, strict=True)
    return statistics.median(memory), statistics.median(files)


if __name__ == "__main__":
    parts = {"both": side_by_side, "stock-shrinks": stock_with_one_worker_fewer}
    run_parts(__doc__, parts | {"silent": silent_node, "many": many_recoveries})
