"""What a failure costs, beside stock Ray Train. Times run to the end of the first step afterwards."""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks.contenders import PATIENCE, Elastic, GaveUpError, Stock, training
from benchmarks.measure import run_parts, show, show_ratio

COLD, WORKER = "command to first step, cold", "worker killed"
SPARE, FEWER = "node killed, spare present", "node killed, one worker fewer"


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
    for row, target in {COLD: "at most 1", WORKER: "at most 0.25", SPARE: "at most 0.25"}.items():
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


if __name__ == "__main__":
    run_parts(__doc__, {"both": side_by_side, "stock-shrinks": stock_with_one_worker_fewer})
