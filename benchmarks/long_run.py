"""How long `elastic status` and `elastic metrics` take on the folder of a long run with many restarts."""

import argparse
import subprocess
import sys
import tempfile
import time

from elastic.runs.events import AttemptEnded, Restored, RunEnded
from elastic.runs.lease import Lease
from elastic.runs.recorder import Recorder
from elastic.runs.run import Run, RunRecord


def write_run(run: Run, steps: int, attempts: int) -> None:
    """Through the real journal and recorder, with made-up rows and no checkpoints."""
    each = steps // attempts
    with Lease.acquire(run) as lease:
        run.create(RunRecord(config={}, steps=steps, steps_per_epoch=steps, data={}))
        for start in range(0, each * attempts, each):
            attempt = run.begin_attempt(lease.generation, 8, "node_lost" if start else "start")
            run.append(Restored(attempt=attempt, step=start, checkpoint=None, workers=[]), lease.generation)
            with Recorder(run, attempt, start, steps) as recorder:
                for step in range(start + 1, start + each + 1):
                    row = {"step": step, "loss": 1 / step, "lr": 1e-4 / 3, "workers": 8, "time": time.time()}
                    recorder.step(row | {"tokens": 2**20, "grad_norm": 1 / 3, "seconds": 2.5})
            run.append(AttemptEnded(attempt=attempt), lease.generation)
        run.append(RunEnded(state="finished", step=each * attempts), lease.generation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--attempts", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_run(Run(folder), options.steps, options.attempts)
        print(f"{options.steps:,} steps in {options.attempts} attempts, on a local disk")
        for command in (["status", "--json"], ["metrics"]):
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "elastic", *command, folder], stdout=subprocess.DEVNULL, check=True
            )
            print(f"elastic {command[0]}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
