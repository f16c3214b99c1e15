"""What a mirror takes from the run: its new rows, and the names that their numbers go by."""

import math
from collections.abc import Iterator
from itertools import pairwise

from elastic.runs.metrics import Row, iter_metrics
from elastic.runs.run import Run

_NAMES = {
    "loss": "train/loss",
    "lr": "train/learning_rate",
    "grad_norm": "train/grad_norm",
    "loss_scale": "train/loss_scale",
    "skipped": "train/skipped",
    "eval_loss": "eval/loss",
    "workers": "run/workers",
    "seconds": "run/step_seconds",
    "mfu": "run/mfu",
    "peak_memory_bytes": "run/peak_memory_bytes",
}

GENERATIONS, GENERATION_COLUMNS = "eval/generations", ["set", "prompt", "output", "reference"]


def settled_rows(run: Run, after: int, *, last: bool) -> Iterator[Row]:
    """Until the `last` time, the newest row is left out: it may still gain fields."""
    rows = iter_metrics(run, after)
    return rows if last else (row for row, _ in pairwise(rows))


def generations(row: Row) -> list[list[str]]:
    """As the lines of a table with `GENERATION_COLUMNS`."""
    return [[one[column] for column in GENERATION_COLUMNS] for one in row.get("generations", ())]


def scalars(row: Row) -> dict[str, float]:
    """A stored null was not finite. It shows as NaN, since a gap would hide the divergence."""
    values = {name: row[field] for field, name in _NAMES.items() if field in row}
    for field, prefix in [("losses", "train/loss"), ("eval_losses", "eval/loss")]:
        parts = row.get(field) or {}
        if len(parts) > 1:
            values |= {f"{prefix}_{name}": value for name, value in parts.items()}
    values |= {f"eval/{name}": value for name, value in (row.get("eval_metrics") or {}).items()}
    logged = (row.get("logged") or {}).items()
    values |= {f"logged/{name}": value for name, value in logged if isinstance(value, int | float | None)}
    if "amended" in row:
        values["run/amended"] = 1
    if row.get("tokens") and row.get("seconds"):
        values["run/tokens_per_second"] = row["tokens"] / row["seconds"]
    return {name: math.nan if value is None else float(value) for name, value in values.items()}
