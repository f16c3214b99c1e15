"""Exact mode beside the default: its cost in time and memory, and the eval loss that it reaches."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measure import first, gpt2, run_config, show, show_ratio, timed_attempt
from elastic.checkpoint.catalog import Catalog
from elastic.config.load import load_config
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run
from elastic.training.local import train_locally

MODES = {"default": False, "exact": True}


def cost(folder: Path, runs: int, stage: int) -> None:
    """11 million parameters, 2,048 tokens in a micro-batch, two micro-batches for each of two workers."""
    seconds, memory = {mode: [] for mode in MODES}, {mode: [] for mode in MODES}
    for number in range(runs):
        for mode, exact in MODES.items():
            train = {"steps": 4, "global_batch": 32, "micro_batch": 8, "exact": exact}
            zero = {"zero_optimization": {"stage": stage}}
            config = run_config(folder, f"{mode}-{number}", gpt2(6, 384), 256, train=train, deepspeed=zero)
            memory[mode].append(first(timed_attempt(config, 2), "save.committed").peak_megabytes)
            rows = read_metrics(Run(load_config(config).run_location))
            seconds[mode].append(median(row["seconds"] for row in rows[1:]))
    for label, unit, figures, target in [
        ("step", "s", seconds, "at most 1.15"),
        ("peak memory", "MB", memory, "none"),
    ]:
        default, exact = (show(f"{label}, ZeRO-{stage}, {mode}", figures[mode], unit) for mode in MODES)
        show_ratio("ratio", exact / default, target)


def quality(folder: Path, runs: int, text: str) -> None:
    """The demo's model on real text, with several seeds."""
    for mode, exact in MODES.items():
        losses = []
        for seed in range(runs):
            changes = [
                f"storage={folder}",
                f"name=quality-{mode}-{seed}",
                f"seed={seed}",
                f"train.exact={exact}",
            ]
            config = load_config("configs/demo.yaml", [*changes, f"data.train=[{text}]", "eval.every=400"])
            train_locally(config, 2)
            losses.append(Catalog(Run(config.run_location)).latest().eval_loss)
        print(f"eval loss by seed, {mode:<8}", *(f"{loss:.4f}" for loss in losses), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "quality"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--text", default="demo/corpus.txt")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "quality":
            cost(Path(folder), options.runs, options.stage)
        if options.only != "cost":
            quality(Path(folder), options.runs, options.text)


if __name__ == "__main__":
    main()
