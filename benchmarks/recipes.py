"""Each small config's eval loss before and after training, on the text that `make corpus` writes.

python -m benchmarks.recipes [--workers N] [NAME ...]
"""

import argparse
import tempfile
import time
from pathlib import Path

from elastic.config.load import load_config
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run
from elastic.training.export import export
from elastic.training.job import prepare
from elastic.training.local import train_locally
from elastic.training.rescore import score_initial_weights

CONFIGS = {
    **{name: f"configs/{name}-small.yaml" for name in ("retnet", "bert", "t5", "condenser", "cocondenser")},
    "cloze": "examples/cloze.yaml",
}


def measure(name: str, storage: Path, workers: int) -> None:
    overrides = [f"storage={storage}"]
    if name == "cocondenser":
        if not (storage / "condenser-small").exists():
            measure("condenser", storage, workers)
        export(Run(str(storage / "condenser-small")), storage / "start")
        overrides.append(f"model.name={storage / 'start'}")
    config = load_config(CONFIGS[name], overrides)
    before = score_initial_weights(prepare(config)).loss
    began = time.perf_counter()
    train_locally(config, workers)
    seconds, last = time.perf_counter() - began, read_metrics(Run(config.run_location))[-1]
    print(f"{name:12} {last['step']:5} {before:7.2f} {last['eval_loss']:7.2f} {seconds:8.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CONFIGS))
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    print(f"{'config':12} {'steps':>5} {'before':>7} {'after':>7} {'seconds':>8}")
    with tempfile.TemporaryDirectory() as storage:
        for name in arguments.names or CONFIGS:
            measure(name, Path(storage), arguments.workers)


if __name__ == "__main__":
    main()
