"""Goodput over ten minutes with a worker killed each minute, beside stock Ray Train."""

import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.contenders import SETTLE_SECONDS, Contender, Elastic, Stock, training
from benchmarks.measure import run_parts, show

MINUTES = 10
CALM_SECONDS = 60


def usual_seconds(ends: dict[int, float], first: int, last: int) -> float:
    """What these steps would take at the median pace of each hundred, which follows the machine's speed."""
    paces = np.diff([ends[step] for step in range(first, last + 1)])
    return sum(len(part) * np.median(part) for part in np.array_split(paces, len(paces) // 100 or 1))


def goodput(kind: type[Contender]) -> tuple[float, float]:
    """The time that the steps gained would have taken undisturbed, over the time that they took.

    The undisturbed time comes from a calm minute beforehand: as it is, and corrected for the machine's drift.
    """
    with training(kind, nodes=2) as job:
        time.sleep(SETTLE_SECONDS)
        first = job.position()[0]
        time.sleep(CALM_SECONDS)
        calm, began = job.position()[0], time.monotonic()
        for minute in range(MINUTES):
            time.sleep(max(0, began + 60 * minute + 5 - time.monotonic()))
            if not minute:
                calm_ends = job.step_ends()  # The first kill may replay some of these.
            workers = job.workers()
            psutil.Process(workers[minute % 2].pid).kill()
            job.until(lambda workers=workers: job.first_step_without({one.pid for one in workers}))
        time.sleep(max(0, began + 60 * MINUTES - time.monotonic()))
        ends = job.step_ends()
    last = max(ends)
    calm_seconds, seconds = calm_ends[calm] - calm_ends[first], ends[last] - calm_ends[calm]
    plain = (last - calm) / seconds / ((calm - first) / calm_seconds)
    corrected = usual_seconds(ends, calm, last) / seconds
    corrected /= usual_seconds(calm_ends, first, calm) / calm_seconds
    print(f"{kind.name}: {last - calm} steps in {seconds:.0f} s; {plain:.1%}, corrected {corrected:.1%}")
    return 100 * plain, 100 * corrected


def side_by_side(folder: Path, runs: int) -> None:
    rounds = [{kind.name: goodput(kind) for kind in (Elastic, Stock)} for _ in range(runs)]
    for name in rounds[0]:
        plain, corrected = zip(*(one[name] for one in rounds), strict=True)
        show(f"goodput, {name}", plain, "%")
        show(f"goodput, {name}, corrected for drift", corrected, "%")
    print("target: at least 85% for elastic")


if __name__ == "__main__":
    run_parts(__doc__, {"both": side_by_side})
