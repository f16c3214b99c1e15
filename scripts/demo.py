"""Train a small GPT on two workers, kill one of them part-way, and export the best model."""

import shutil
import subprocess
import sys
import time

import psutil

from elastic.config.load import load_config
from elastic.errors import RunNotFoundError
from elastic.reports.status import RunStatus, read_status
from elastic.runs.run import Run

CONFIG, EXPORT = "configs/demo.yaml", "demo/model"
ELASTIC = [sys.executable, "-m", "elastic"]


def main() -> int:
    config = load_config(CONFIG)
    location = config.run_location
    shutil.rmtree(location, ignore_errors=True)
    with subprocess.Popen([*ELASTIC, "train", CONFIG]) as training:
        if status := wait_until_part_way(location, training):
            victim = status.workers[-1]
            print(
                f"\n>>> Killing worker {victim.rank} (pid {victim.pid}) at step {status.step}\n", flush=True
            )
            psutil.Process(victim.pid).kill()
    if training.returncode:
        return training.returncode
    if len(read_status(Run.open(location)).attempts) < 2:
        print("The run ended before a worker was killed, so it has shown no recovery.", file=sys.stderr)
        return 1
    for command in (["status", location], ["checkpoints", location], ["export", location, "--to", EXPORT]):
        print(f"\n$ elastic {' '.join(command)}", flush=True)
        if code := subprocess.call([*ELASTIC, *command]):
            return code
    return 0


def wait_until_part_way(location: str, training: subprocess.Popen[bytes]) -> RunStatus | None:
    while training.poll() is None:
        try:
            status = read_status(Run.open(location))
        except RunNotFoundError:
            status = None
        if status and status.workers and status.durable_step and status.step >= 0.4 * status.total_steps:
            return status
        time.sleep(0.25)
    return None


if __name__ == "__main__":
    sys.exit(main())
