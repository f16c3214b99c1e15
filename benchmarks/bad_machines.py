"""What audits cost a step, and how soon a run gets its pace back after one of its workers slows down."""

from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import gpt2, run_config, run_of, run_parts, show, show_ratio, timed_attempt
from benchmarks.turns import take_turns
from elastic.cluster.drill.stage import Stage
from elastic.config.load import load_config
from elastic.runs.events import AttemptBegan
from elastic.runs.metrics import read_metrics
from elastic.runs.progress import read_progress
from elastic.training.faults import Fault
from elastic.training.local import train_locally

AUDITED_STEPS = 400
"""Two of the default periods."""
SLOW_FROM, STEPS_TO_RECOVER, WINDOW = 41, 30, 30


def exact_job(folder: Path, steps: int, audit_every: int | None) -> dict[str, Any]:
    """Two workers with one pass each in a step, beside which an audit's pass weighs most."""
    folder.mkdir()
    train = {"steps": steps, "global_batch": 8, "micro_batch": 4, "exact": True}
    return run_config(folder, "run", gpt2(2, 128), 128, train=train, guard={"audit_every": audit_every})


def step_starts(config: dict[str, Any]) -> tuple[list[float], float]:
    return [mark.time for mark in timed_attempt(config, 2) if mark.phase == "step"], 0


def audits(folder: Path, runs: int) -> None:
    ratios, audited = [], []
    for number in range(runs):
        configs = {
            name: exact_job(folder / f"{name}-{number}", AUDITED_STEPS + 2, every)
            for name, every in [("none", 0), ("default", None)]
        }
        figures = take_turns(
            {name: partial(step_starts, config) for name, config in configs.items()},
            lambda name, configs=configs: read_progress(run_of(configs[name])) is not None,
        )
        ratios.append(figures["default"][0] / figures["none"][0])
        # The ratio above is near the noise, so the audited step is also timed among its neighbours.
        train_locally(config := exact_job(folder / f"often-{number}", 60, 3), 2)
        rows = read_metrics(run_of(config))[3:]
        plain, checked = (
            [row["seconds"] for row in rows if ("audited" in row) == it] for it in (False, True)
        )
        audited.append(median(checked) / median(plain))
    show("an audited step, against a plain one", audited)
    show_ratio("ratio", show("audits at their default, against none", ratios), "at most 1.02")


def slowed(folder: Path, leave: bool) -> tuple[dict[int, float], list[AttemptBegan]]:
    """Three workers and a spare node. Returns when each step ended, and the attempts."""
    folder.mkdir()
    train = {"steps": SLOW_FROM + STEPS_TO_RECOVER + WINDOW, "global_batch": 24, "micro_batch": 4}
    config = run_config(folder, "run", gpt2(2, 128), 128, train=train)
    config["cluster"] = {"min_workers": 3, "max_workers": 3}
    with closing(Stage(folder, 4)) as stage:
        driver = stage.driver(load_config(config), leave_slow_nodes=leave)
        driver.gate().close(SLOW_FROM)
        victim = stage.hold(driver.start(warm=True), SLOW_FROM)[1]
        driver.set_defect(victim.node_id, Fault("slow_worker", SLOW_FROM, slowdown=3))
        driver.gate().open()
        if driver.wait():
            raise RuntimeError(driver.output())
    attempts = [event for event in driver.run.history().events if isinstance(event, AttemptBegan)]
    return {row["step"]: row["time"] for row in read_metrics(driver.run)}, attempts


def straggler(folder: Path, runs: int) -> None:
    """Paces are by the clock, so a move that came late would count against the later one."""
    paces: dict[bool, list[float]] = {True: [], False: []}
    moves = []
    for number in range(runs):
        for leave, found in paces.items():
            ends, attempts = slowed(folder / f"slowed-{number}-{leave}", leave)
            healthy, late = SLOW_FROM - 1, SLOW_FROM - 1 + STEPS_TO_RECOVER
            found.append((ends[healthy] - ends[healthy - WINDOW]) / (ends[late + WINDOW] - ends[late]))
            for attempt in attempts[1:]:
                moves.append(sum(step >= SLOW_FROM and end < attempt.time for step, end in ends.items()))
                print(f"  {attempt.reason}: {attempt.detail}", flush=True)
    if moves:
        show("slow steps before the move", moves)
    show("share of the healthy pace, staying on the node", paces[False])
    label = f"share of the healthy pace after {STEPS_TO_RECOVER} steps"
    show_ratio("ratio", show(label, paces[True]), "at least 0.9")


if __name__ == "__main__":
    run_parts(__doc__, {"audits": audits, "straggler": straggler})
