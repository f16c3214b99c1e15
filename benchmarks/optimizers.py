"""Muon beside AdamW, and AdamW as a user's class: the eval loss that the demo reaches, and a step's time."""

import argparse
import tempfile
from statistics import median

from elastic import Run, load_config, read_metrics, train_locally

KINDS = ["adamw", "muon", "torch.optim:AdamW"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-3, 4e-3, 8e-3, 1.6e-2])
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    print(f"{'optimizer':20} {'rate':>7} {'eval loss':>10} {'ms a step':>10}")
    for rate in options.rates:
        for kind in options.kinds:
            with tempfile.TemporaryDirectory() as storage:
                changes = [f"storage={storage}", f"optimizer.type={kind}", f"optimizer.lr={rate}"]
                config = load_config("configs/demo.yaml", [*changes, "train.threads=1", *options.overrides])
                train_locally(config, options.workers)
                rows = read_metrics(Run(config.run_location))
            seconds = median(row["seconds"] for row in rows)
            print(f"{kind:20} {rate:7g} {rows[-1]['eval_loss']:10.4f} {1000 * seconds:10.1f}", flush=True)


if __name__ == "__main__":
    main()
