"""The range of every number in a config, so that a slip of the exponent is a message and not a stall.

They apply to what a user gives. They are not in the schema, so that a stored run opens whatever it holds.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from elastic.config.schema import RunConfig
from elastic.errors import ConfigError

MAX_STEPS = 10**12
MAX_WHOLE_NUMBER = 2**63 - 1
MAX_NUMBER = 1e30


class Limit(NamedTuple):
    most: float
    least: float = 0
    """Whether 0 itself is allowed is the schema's business."""


_RAY_RESOURCE = Limit(10**14, 1e-4)
"""Ray's own range. It counts `memory` in bytes."""
LIMITS = {
    "seed": Limit(2**128),
    "task.n_head_layers": Limit(100),
    "task.mean_span_length": Limit(2**24),
    "task.max_predictions_per_seq": Limit(2**24),
    "task.max_target_len": Limit(2**24),
    "task.num_beams": Limit(64),
    "model.lora.r": Limit(2**16),
    "data.seq_len": Limit(2**24),
    "train.steps": Limit(MAX_STEPS),
    "train.epochs": Limit(10**6),
    "train.global_batch": Limit(2**20),
    "train.micro_batch": Limit(2**16),
    "train.threads": Limit(1024),
    "eval.generations": Limit(16),
    "eval.max_new_tokens": Limit(4096),
    "optimizer.clip": Limit(MAX_NUMBER, 1e-12),
    "optimizer.eps": Limit(MAX_NUMBER, 1e-37),
    "optimizer.muon.ns_steps": Limit(99),
    "schedule.warmup": Limit(MAX_STEPS),
    "schedule.decay": Limit(MAX_STEPS),
    "guard.window": Limit(10**6),
    "cluster.*_workers": Limit(2**16),
    "cluster.cpus_per_worker": _RAY_RESOURCE,
    "cluster.resources.*": _RAY_RESOURCE,
    "deepspeed.fp16.initial_scale_power": Limit(100),
}
"""Any other key may go up to MAX_WHOLE_NUMBER or MAX_NUMBER."""

_NOT_OURS = ("task.template_options", "model.config", "deepspeed.ignored")


def check_limits(config: RunConfig) -> None:
    is_built_in = ":" not in config.task.type
    for key, value in _numbers(config.model_dump(exclude=None if is_built_in else {"task"}), ""):
        _check(key, value)


def _check(key: str, value: float) -> None:
    most, least = _limit_of(key, value)
    if value > most:
        raise ConfigError(f"{key} is {_shown(value)}, but the limit is {_shown(most)}")
    if 0 < value < least:
        raise ConfigError(f"{key} is {_shown(value)}, but must be at least {_shown(least)}")


def _limit_of(key: str, value: float) -> Limit:
    usual = Limit(MAX_WHOLE_NUMBER if isinstance(value, int) else MAX_NUMBER)
    return next((limit for pattern, limit in LIMITS.items() if fnmatchcase(key, pattern)), usual)


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    """Each number under `key` whose meaning elastic knows, by its dotted key."""
    if isinstance(value, dict | list | tuple) and key not in _NOT_OURS:
        for part, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(inner, f"{key}.{part}".lstrip("."))
    elif type(value) in (int, float):
        yield key, value


def _shown(number: float) -> str:
    if isinstance(number, float):
        return f"{number:g}"
    return f"{number:,}" if number.bit_length() <= 160 else "a number of over 48 digits"
