"""What the benchmarks of the loop share: inputs, a run that times itself, and how figures are printed."""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist

from elastic.config.load import load_config
from elastic.runs.run import Run
from elastic.training.host import Phase
from elastic.training.local import LocalHost, train_locally


def gpt2(layers: int, width: int, vocabulary: int = 512, positions: int = 1024) -> dict[str, Any]:
    shape = {"n_layer": layers, "n_embd": width, "n_head": max(1, width // 64), "n_positions": positions}
    return {"model_type": "gpt2", "vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, **shape}


def random_tokens(folder: Path, tokens: int, vocabulary: int = 512) -> str:
    """A pre-tokenised corpus. Speed does not depend on what the tokens say."""
    path, generator = folder / f"{tokens}-of-{vocabulary}.parquet", np.random.default_rng(0)
    if not path.exists():
        with pq.ParquetWriter(path, pa.schema({"text": pa.list_(pa.int32())})) as writer:
            for start in range(0, tokens, 1 << 22):
                ids = generator.integers(vocabulary, size=min(1 << 22, tokens - start), dtype=np.int32)
                offsets = np.append(np.arange(0, len(ids), 1024), len(ids)).astype(np.int32)
                writer.write_table(pa.table({"text": pa.ListArray.from_arrays(offsets, ids)}))
    return str(path)


def run_config(
    folder: Path, name: str, model: dict[str, Any], seq_len: int, **sections: Any
) -> dict[str, Any]:
    """ZeRO-2 with one thread a worker, and no evaluation or save but the last, unless `sections` say so."""
    vocabulary = model["vocab_size"]
    base: dict[str, Any] = {
        "name": name,
        "storage": str(folder / "runs"),
        "model": {"config": model},
        "data": {"train": [random_tokens(folder, 1 << 20, vocabulary)], "seq_len": seq_len},
        "train": {"threads": 1},
        "eval": {"every": 10**9, "max_samples": 1},
        "checkpoint": {"every": 10**9},
        "deepspeed": {"zero_optimization": {"stage": 2}},
    }
    return base | {key: base.get(key, {}) | section for key, section in sections.items()}


def run_of(config: dict[str, Any]) -> Run:
    return Run(f"{config['storage']}/{config['name']}")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@dataclass
class Mark:
    phase: str
    step: int
    time: float
    peak_megabytes: float


class TimingHost(LocalHost):
    """Has rank 0 note each phase in a file, and asks for a pause at `last_step`."""

    def __init__(self, path: Path, last_step: int | None) -> None:
        super().__init__()
        self._path, self._last_step, self._step = path, last_step, 0

    def wants_pause(self) -> bool:
        return self._step == self._last_step

    def reached(self, phase: Phase, step: int) -> None:
        self._step = step if phase == "step" else self._step
        if dist.get_rank() == 0:
            with self._path.open("a") as file:
                print(json.dumps([phase, step, time.time(), peak_megabytes()]), file=file)


def timed_attempt(
    config: dict[str, Any], workers: int, last_step: int | None = None, host: type[TimingHost] = TimingHost
) -> list[Mark]:
    """Train one attempt with no Ray. The first mark, `called`, is from before the config is checked."""
    path = Path(config["storage"]).with_name("marks.jsonl")
    path.unlink(missing_ok=True)
    called = Mark("called", 0, time.time(), 0)
    train_locally(load_config(config), workers, host=host(path, last_step))
    return [called, *(Mark(*json.loads(line)) for line in path.read_text().splitlines())]


def first(marks: Sequence[Mark], phase: str) -> Mark:
    return next(mark for mark in marks if mark.phase == phase)


def show(label: str, values: Sequence[float], unit: str = "") -> float:
    """Print the median and the range, and return the median."""
    middle = statistics.median(values)
    print(
        f"{label:<52} {middle:9.4g} {unit:<8} ({min(values):.4g} to {max(values):.4g}, n={len(values)})",
        flush=True,
    )
    return middle


def show_ratio(label: str, ratio: float, target: str) -> None:
    print(f"{label:<52} {ratio:9.3f} {'':<8} (target: {target})\n", flush=True)


def run_parts(description: str | None, parts: Mapping[str, Callable[[Path, int], None]]) -> None:
    """A script's command line. Each part gets its own scratch folder, and the number of runs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options.runs)
