"""Goodput over ten minutes with a worker killed each minute, beside stock Ray Train."""

import time
from pathlib import Path

import psutil

from benchmarks.contenders import SETTLE_SECONDS, Contender, Elastic, Stock, training
from benchmarks.measure import run_parts, show

MINUTES = 10
CALM_SECONDS = 60


def goodput(kind: type[Contender]) -> float:
    """The time that the steps gained would have taken undisturbed, over the time that they took."""
    with training(kind, nodes=2) as job:
        time.sleep(SETTLE_SECONDS)
        first = job.position()
        time.sleep(CALM_SECONDS)
        calm, began = job.position(), time.monotonic()
        for minute in range(MINUTES):
            time.sleep(max(0, began + 60 * minute + 5 - time.monotonic()))
            workers = job.workers()
            psutil.Process(workers[minute % 2].pid).kill()
            job.until(lambda workers=workers: job.first_step_without({one.pid for one in workers}))
        time.sleep(max(0, began + 60 * MINUTES - time.monotonic()))
        rough = job.position()
    pace = (calm[1] - first[1]) / (calm[0] - first[0])
    steps, seconds = rough[0] - calm[0], rough[1] - calm[1]
    print(f"{kind.name}: {pace:.4f} s a step undisturbed, then {steps} steps in {seconds:.0f} s", flush=True)
    return steps * pace / seconds


def side_by_side(folder: Path, runs: int) -> None:
    ours, stock = zip(*((goodput(Elastic), goodput(Stock)) for _ in range(runs)), strict=True)
    show("goodput, elastic (target: at least 85)", [100 * one for one in ours], "%")
    show("goodput, stock", [100 * one for one in stock], "%")


if __name__ == "__main__":
    run_parts(__doc__, {"both": side_by_side})
