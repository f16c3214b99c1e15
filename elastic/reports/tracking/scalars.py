"""The names that a row's numbers go by in a tracker."""

import math

from elastic.runs.metrics import Row

_NAMES = {
    "loss": "train/loss",
    "lr": "train/learning_rate",
    "grad_norm": "train/grad_norm",
    "loss_scale": "train/loss_scale",
    "skipped": "train/skipped",
    "eval_loss": "eval/loss",
    "workers": "run/workers",
    "seconds": "run/step_seconds",
}


def scalars(row: Row) -> dict[str, float]:
    """A stored null was not finite. It shows as NaN, since a gap would hide the divergence."""
    values = {name: row[field] for field, name in _NAMES.items() if field in row}
    for field, prefix in [("losses", "train/loss"), ("eval_losses", "eval/loss")]:
        parts = row.get(field) or {}
        if len(parts) > 1:
            values |= {f"{prefix}_{name}": value for name, value in parts.items()}
    if row.get("tokens") and row.get("seconds"):
        values["run/tokens_per_second"] = row["tokens"] / row["seconds"]
    return {name: math.nan if value is None else float(value) for name, value in values.items()}
