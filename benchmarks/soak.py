"""The soak: drills in exact mode over several seeds, ZeRO stages and kinds of storage. Any lost bit fails it.

scripts/offline python -m benchmarks.soak [--seeds 3] [--faults 22]
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

from elastic.cli.drill import describe
from elastic.cluster.drill.run import drill
from elastic.cluster.drill.stage import Recovery
from elastic.config.load import load_config
from elastic.config.schema import RunConfig
from tests.support.s3 import BUCKET, s3_environment, s3_server


def soak_config(folder: Path, stage: int) -> RunConfig:
    (folder / "corpus.txt").write_text("\n".join(topics.values()))
    model = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 32}
    return load_config(
        {
            "name": "soak",
            "model": {"config": model},
            "data": {"train": [str(folder / "corpus.txt")], "seq_len": 32},
            "train": {"steps": 1000, "global_batch": 10, "micro_batch": 2, "exact": True},
            "checkpoint": {"keep_best": 2, "keep_every": 20},
            "optimizer": {"lr": 3e-3},
            "eval": {"every": 10, "max_samples": 8},
            "deepspeed": {"zero_optimization": {"stage": stage}},
            "cluster": {"max_workers": 3},
        }
    )


@contextmanager
def storage_for(seed: int, folder: Path) -> Iterator[str]:
    """Every third seed is in a bucket, so twelve seeds pair each kind of storage with each stage."""
    if seed % 3:
        yield str(folder)
        return
    (folder / "s3").mkdir()
    with s3_server(folder / "s3") as port:
        os.environ.update(s3_environment(f"http://127.0.0.1:{port}"))
        yield f"s3://{BUCKET}/seed-{seed}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=22, help="for each seed; 22 have every kind")
    options = parser.parse_args()

    by_kind: dict[str, list[Recovery]] = defaultdict(list)
    failed = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        folder, stage = Path(tempfile.mkdtemp(prefix="elastic-soak-")), seed % 4
        with storage_for(seed, folder) as storage:
            print(f"seed {seed}, ZeRO stage {stage}, in {storage}", flush=True)
            report = drill(
                soak_config(folder, stage),
                folder,
                seed=seed,
                faults=options.faults,
                storage=storage,
                on_recovery=lambda recovery: print(describe(recovery), flush=True),
            )
        for recovery in report.recoveries:
            by_kind[recovery.fault.kind].append(recovery)
        if report.passed:
            print("  the metrics, the kept checkpoints and the final digest are equal", flush=True)
            shutil.rmtree(folder)
        else:
            print(*report.problems, f"both runs are in {folder}", sep="\n", flush=True)
            failed.append(seed)

    print(f"\n{'fault':<18}{'count':>6}{'median s lost':>15}{'most steps lost':>17}")
    for kind, recoveries in sorted(by_kind.items()):
        seconds = statistics.median(one.seconds_lost for one in recoveries)
        print(
            f"{kind:<18}{len(recoveries):>6}{seconds:>15.1f}{max(one.steps_lost for one in recoveries):>17}"
        )
    total = sum(map(len, by_kind.values()))
    print(
        f"{total} faults over {options.seeds} seeds: "
        + (f"FAILED at seeds {failed}" if failed else "nothing lost")
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
