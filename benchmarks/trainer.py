"""One script under `transformers.Trainer` and under `elastic.Trainer`: steps a second, and memory.

The peer runs as its users would run it: with plain `python` on one worker, and with `torchrun` on two.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import run_parts, show
from benchmarks.turns import take_turns

SCRIPT = Path(__file__).with_name("trainer_script.py")
STEPS = {"classifier": 40, "causal": 12}
OURS = {"elastic": {}, "elastic with no copies": {"checkpoint.copy_every": "never"}}
"""A worker maps its copies in memory, so they count as its own. The peer makes none."""
PLAYERS = (*OURS, "transformers")


def run_script(player: str, kind: str, workers: int, folder: Path) -> tuple[list[float], float]:
    """When each step ended, and the largest peak memory of a worker."""
    launcher, settings, library = [], [], player.split()[0]
    if player in OURS:
        settings = [json.dumps({"cluster.max_workers": workers, "train.threads": 1} | OURS[player])]
    elif workers > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={workers}", "--master-addr=127.0.0.1"]
    command = [
        sys.executable,
        *launcher,
        str(SCRIPT),
        library,
        kind,
        str(folder),
        str(STEPS[kind]),
        *settings,
    ]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    ranks = [[*map(json.loads, path.read_text().splitlines())] for path in sorted(folder.glob("rank-*"))]
    if [*map(len, ranks)] != [STEPS[kind]] * workers:
        raise RuntimeError(f"{library} did not make each step once on each of {workers} workers")
    return [end for end, _ in ranks[0]], max(steps[-1][1] for steps in ranks)


def one_round(kind: str, workers: int, folder: Path) -> dict[str, tuple[float, float]]:
    jobs = {name: partial(run_script, name, kind, workers, folder / name) for name in PLAYERS}
    return take_turns(jobs, lambda name: (folder / name / "rank-0.jsonl").exists())


def compare(kind: str, workers: int, scratch: Path, runs: int) -> None:
    folders = [scratch / f"{kind}-{workers}-{number}" for number in range(runs)]
    rounds = [one_round(kind, workers, folder) for folder in folders]
    rates = {name: [1 / one[name][0] for one in rounds] for name in PLAYERS}
    peaks = {name: [one[name][1] for one in rounds] for name in PLAYERS}
    for figures, unit, target in [(rates, "steps/s", "at least 1"), (peaks, "MB", "at most 1")]:
        show(f"{kind} on {workers}, transformers", figures["transformers"], unit)
        for name in OURS:
            show(f"{kind} on {workers}, {name}", figures[name], unit)
            ratios = [
                ours / theirs for ours, theirs in zip(figures[name], figures["transformers"], strict=True)
            ]
            show(f"ratio within a run (target: {target})", ratios)
    own = [json.loads((folder / "elastic" / "script.json").read_text()) for folder in folders]
    show("beside the workers, the script's own process", own, "MB")


if __name__ == "__main__":
    cases = [(kind, workers) for kind in STEPS for workers in (1, 2)]
    run_parts(__doc__, {f"{kind}-{workers}": partial(compare, kind, workers) for kind, workers in cases})
