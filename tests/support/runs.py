"""A tiny run on real text, and ways to compare two runs."""

import copy
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.config.load import load_config
from elastic.runs.events import Restored
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run
from elastic.training.local import WorkerLostError, train_locally


def paragraphs(count):
    """Python's own reference text, which every machine has."""
    found = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    return [text for text in found if 40 < len(text) < 400][:count]


def write_corpus(folder, count=120):
    path = Path(folder) / f"corpus-{count}.txt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(paragraphs(count)) + "\n", encoding="utf-8")
    return str(path)


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else value
    return result


def tiny_config(folder, name="run", stage=2, **changes):
    """A GPT-2 with dropout on and 7 micro-batches, which divide by neither 2 nor 3. Sections are merged."""
    # With no threshold, stage 3 keeps no parameter whole, however small.
    zero = {"stage": stage, **({"stage3_param_persistence_threshold": 0} if stage == 3 else {})}
    base = {
        "name": name,
        "storage": str(Path(folder) / "runs"),
        "model": {
            "config": {"model_type": "gpt2", "n_layer": 1, "n_embd": 22, "n_head": 2, "n_positions": 32},
            "tokenizer": "bytes",
        },
        "data": {"train": [write_corpus(folder)], "seq_len": 32},
        "train": {"steps": 12, "global_batch": 14, "micro_batch": 2},
        "optimizer": {"lr": 3e-3, "weight_decay": 0.01},
        "schedule": {"type": "cosine", "warmup": 3},
        "eval": {"every": 4, "max_samples": 6},
        "checkpoint": {"every": 2},
        "deepspeed": {"zero_optimization": zero},
    }
    return merged(base, changes)


def run_of(config):
    return Run(load_config(config).run_location)


def train_until_killed(config, workers, *faults):
    with pytest.raises(WorkerLostError):
        train_locally(config, workers, faults)


def column(config, field):
    return [row.get(field) for row in read_metrics(run_of(config))]


def trajectory(config):
    """All that must be bit-identical between two runs: each step's numbers, and the final state."""
    fields = ("step", "loss", "lr", "grad_norm", "eval_loss", "loss_scale", "skipped")
    return {field: column(config, field) for field in fields} | {
        "digest": Catalog(run_of(config)).latest().digest
    }


def start_steps(config):
    return [event.step for event in run_of(config).history().events if isinstance(event, Restored)]


def four_step_epochs(folder):
    """A `data` section whose 56 samples make an epoch of exactly four steps."""
    path = Path(folder) / "56-samples.txt"
    text = " ".join(paragraphs(40)).encode("ascii", "ignore").replace(b" ", b"_")
    path.write_bytes(text[: 56 * 32 - 1] + b"\n")
    return {"train": [str(path)], "eval": [write_corpus(folder, 5)]}
