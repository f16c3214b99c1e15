"""What the copies in memory cost a step, and the steps that a kill still costs. Two workers on two nodes."""

import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.contenders import SETTLE_SECONDS, Elastic, training
from benchmarks.measure import gpt2, run_parts, show
from benchmarks.turns import take_turns
from elastic.runs.progress import read_progress

WARM_UP = 8
"""An attempt copies at each of its first steps, to learn the cost."""
KILLS = 10


def batch(size: int) -> dict[str, Any]:
    return {"train": {"steps": 10**6, "global_batch": size, "micro_batch": 4, "threads": 1}}


JOBS = {
    "0.5M parameters": (batch(8), 500),
    "11M parameters": (batch(16) | {"model": {"config": gpt2(6, 384), "tokenizer": "bytes"}}, 24),
}
"""The config's sections, and the steps to time."""


def timed(sections: dict[str, Any], steps: int, copy_every: str, mark: Path) -> tuple[list[float], float]:
    """When each step ended, and the steps between copies."""
    with training(Elastic, 2, checkpoint={"every": 10**6, "copy_every": copy_every}, **sections) as job:
        job.until(lambda: job.position()[0] > WARM_UP)
        first = job.position()[0] + 2
        mark.touch()
        for step in range(first, first + steps):  # Each wait has a deadline, and the other's turns count.
            job.until(lambda step=step: job.position()[0] > step)
        ends = job.until(lambda: (ends := job.step_ends()) and first + steps in ends and ends)
        return [ends[step] for step in range(first, first + steps)], read_progress(job.run).copying.every


def cost(folder: Path, runs: int) -> None:
    for label, (sections, steps) in JOBS.items():
        rounds = []
        for number in range(runs):
            marks = {how: folder / f"{label}-{number}-{how}" for how in ("never", "auto")}
            jobs = {how: partial(timed, sections, steps, how, mark) for how, mark in marks.items()}
            rounds.append(take_turns(jobs, lambda how, marks=marks: marks[how].exists()))
        show(f"{label}: a step with no copies", [one["never"][0] for one in rounds], "s")
        show(f"{label}: steps between copies", [one["auto"][1] for one in rounds])
        show(f"{label}: with copies, against none", [one["auto"][0] / one["never"][0] for one in rounds])


def redone(folder: Path, runs: int) -> None:
    """Kills fall at random moments. The steps begun and not kept are counted from the pace before each."""
    for size in (8, 128):
        counts, kills = [], []
        with training(Elastic, 2, **batch(size)) as job:
            for number in range(KILLS * runs):
                time.sleep(SETTLE_SECONDS + random.Random(number).random())
                workers, every = job.workers(), read_progress(job.run).copying.every
                kills.append(time.time())
                psutil.Process(workers[number % 2].pid).kill()
                job.until(partial(job.first_step_without, {one.pid for one in workers}))
            ends = np.array([end for _, end in sorted(job.step_ends().items())])
        for killed in kills:
            kept = ends[ends < killed][-5:]
            counts.append(1 + int((killed - kept[-1]) / (pace := np.diff(kept).mean())))
        print(f"steps of {pace:.2f} s, copied every {every}; done again at each kill:", *counts, flush=True)


if __name__ == "__main__":
    run_parts(__doc__, {"cost": cost, "redone": redone})
