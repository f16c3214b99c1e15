"""Goodput with a worker killed each minute, and every 15 seconds, beside stock Ray Train."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.contenders import SETTLE_SECONDS, Contender, Elastic, Stock, training
from benchmarks.measure import run_parts, show

KILLS = 5
WARM_SECONDS = 3
"""After a recovery's first step, all that is slower than the calm pace still counts against it."""
CALM_SECONDS = 3


def seconds_lost(ends: np.ndarray, killed: float) -> float:
    """From the last step that was kept until the run is warm again, less what the steps between are worth.

    They are worth the faster of the paces just before and just after. So a drift of the machine can only add
    to the loss. `ends` has the time at which each step ended for the last time.
    """
    first = np.searchsorted(ends, killed) - 1
    last = np.searchsorted(ends, ends[first + 1] + WARM_SECONDS)
    before = ends[np.searchsorted(ends, ends[first] - CALM_SECONDS) : first + 1]
    after = ends[last : np.searchsorted(ends, ends[last] + CALM_SECONDS) + 1]
    pace = min(np.diff(before).mean(), np.diff(after).mean())
    return float(ends[last] - ends[first] - (last - first) * pace)


def losses(kind: type[Contender], interval: float) -> list[float]:
    """A kill is put off until the run has been calm again, as the measure needs. Only stock's ever is."""
    kills = []
    with training(kind, nodes=2) as job:
        time.sleep(SETTLE_SECONDS)
        job.until(lambda: job.position()[0] > 60)  # Both have a checkpoint by then.
        for number in range(KILLS):
            workers = job.workers()
            kills.append(time.time())
            psutil.Process(workers[number % 2].pid).kill()
            back = job.until(partial(job.first_step_without, {one.pid for one in workers}))
            calm = back + WARM_SECONDS + 2 * CALM_SECONDS
            time.sleep(max(0, max(calm, kills[-1] + interval * (number + 1 < KILLS)) - time.time()))
        ends = np.array([end for _, end in sorted(job.step_ends().items())])
    return [seconds_lost(ends, killed) for killed in kills]


def goodput(lost: Sequence[float], interval: float) -> float:
    return 100 * max(0.0, 1 - float(np.mean(lost)) / interval)


def side_by_side(interval: float, folder: Path, runs: int) -> None:
    rounds = [{kind.name: losses(kind, interval) for kind in (Elastic, Stock)} for _ in range(runs)]
    for name in rounds[0]:
        show(f"lost at a kill, {name}", [lost for one in rounds for lost in one[name]], "s")
        show(
            f"goodput, a kill every {interval} s, {name}",
            [goodput(one[name], interval) for one in rounds],
            "%",
        )


if __name__ == "__main__":
    run_parts(__doc__, {"minute": partial(side_by_side, 60), "often": partial(side_by_side, 15)})
