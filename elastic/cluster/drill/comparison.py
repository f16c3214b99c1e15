"""Whether two runs are the same run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elastic.checkpoint.catalog import Checkpoint
from elastic.config.training import TrainConfig

Rows = Sequence[Mapping[str, Any]]
_TOLERANCES = {"fp32": 1e-4, "bf16": 5e-3, "fp16": 5e-3}


def default_tolerance(train: TrainConfig) -> float:
    """Outside exact mode, the number of workers decides the order of a sum, and so its rounding."""
    return 0.0 if train.exact else _TOLERANCES[train.precision]


@dataclass(frozen=True)
class Comparison:
    largest_difference: float
    """Of the training and eval losses."""
    at_step: int | None
    same_digest: bool
    """Whether the final weights and optimizer state are bit-identical."""
    problems: list[str]


def compare(calm: Rows, rough: Rows, digests: tuple[str, str], tolerance: float, exact: bool) -> Comparison:
    problems = []
    if [row["step"] for row in calm] != [row["step"] for row in rough]:
        problems.append(
            f"the runs have different steps: {len(calm)} rows undisturbed, {len(rough)} disturbed"
        )
    pairs = list(zip(calm, rough, strict=False))
    for field in (
        "lr",
        "tokens",
        "skipped",
        *(("grad_norm", "losses", "eval_losses", "eval_metrics") * exact),
    ):
        if steps := [one["step"] for one, other in pairs if one.get(field) != other.get(field)]:
            problems.append(f"`{field}` differs, first at step {steps[0]}")
    gaps = [
        (_gap(one.get(field), other.get(field)), one["step"])
        for one, other in pairs
        for field in ("loss", "eval_loss")
    ]
    largest, at_step = max(gaps, key=lambda gap: gap[0], default=(0.0, None))
    if largest > tolerance:
        first = next(step for gap, step in gaps if gap > tolerance)
        problems.append(f"the losses differ by more than {tolerance:g}, first at step {first}")
    if exact and digests[0] != digests[1]:
        problems.append(f"the final states differ: digest {digests[0]} undisturbed, {digests[1]} disturbed")
    return Comparison(largest, at_step if largest else None, digests[0] == digests[1], problems)


def compare_kept(calm: Sequence[Checkpoint], rough: Sequence[Checkpoint]) -> list[str]:
    """For exact mode. A stop makes a save of its own, which may displace one that is kept as last."""
    ours, theirs = ({one.step: one for one in kept} for kept in (calm, rough))
    missing, extra = ([a[step] for step in a.keys() - b.keys()] for a, b in ((ours, theirs), (theirs, ours)))
    # The displaced one may stay for another reason, so an extra one need not have a missing one.
    if len(missing) > len(extra) or any(one.kept_for != ["last"] for one in missing + extra):
        return [f"the kept checkpoints differ: steps {[*ours]} undisturbed, {[*theirs]} disturbed"]
    return [
        f"the checkpoints of step {step} differ"
        for step in sorted(ours.keys() & theirs.keys())
        if ours[step].digest != theirs[step].digest
    ]


def _gap(one: float | None, other: float | None) -> float:
    """None stands for a loss that was not measured, or not finite."""
    if one is None or other is None:
        return 0.0 if one is other else math.inf
    return abs(one - other)
