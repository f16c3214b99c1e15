"""Which config changes leave a run the same run, and which an amendment can make."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from elastic.config.files import parse_value
from elastic.config.model import SCRIPT
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.errors import ConfigError

MAY_CHANGE = (
    "name",
    "storage",
    "cluster",
    "checkpoint",
    "guard",
    "tracking",
    "eval.every",
    "eval.patience",
    "eval.generations",
    "eval.max_new_tokens",
    "train.threads",
    "train.activation_checkpointing",
    "model.trust_remote_code",
    "schedule.expected_steps",
    "deepspeed.zero_optimization",
    "deepspeed.communication_data_type",
    "deepspeed.ignored",
    # How files are read is judged by the fingerprint of what was read.
    "data.format",
    "data.encoding",
    "data.delimiter",
    "data.quoting",
    "data.max_row_bytes",
)
"""Every other key is fixed, so that a new one is safe until someone decides otherwise."""

LENGTH = ("train.steps", "train.epochs")
AMENDABLE = (
    *LENGTH,
    "train.global_batch",
    "train.micro_batch",
    "train.precision",
    "train.compile",
    "train.threads",
    "train.activation_checkpointing",
    "model.config.attn_implementation",
    "model.config.experts_implementation",
    "deepspeed",
    "optimizer.lr",
    "optimizer.betas",
    "optimizer.eps",
    "optimizer.weight_decay",
    "optimizer.decay_vectors",
    "optimizer.bias_correction",
    "optimizer.clip",
    "optimizer.groups",
    "optimizer.muon",
    "schedule",
    "data.train",
    "data.eval",
    "data.mixing",
    "data.seq_len",
    "eval",
    "checkpoint",
    "guard",
)
_OPEN_SECTIONS = ("deepspeed", "model.config")
"""They have no schema, so a key that is not set is absent."""


def is_among(key: str, names: Iterable[str]) -> bool:
    """Whether the key is one of these, or lies in a section that is."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def may_change(key: str) -> bool:
    return is_among(key, MAY_CHANGE)


def may_amend(key: str) -> bool:
    return is_among(key, AMENDABLE)


def amendable_in(config: RunConfig) -> tuple[str, ...]:
    """A script decides its own batches, and a scheduler of its own gives each step's rate."""
    if config.task.type != SCRIPT:
        return AMENDABLE
    rates = () if "scheduler" in config.task.options else ("train.steps", "optimizer.lr", "schedule")
    optimizer = ("optimizer.clip", "optimizer.betas", "optimizer.eps")
    return (*rates, *optimizer, "train.compile", "checkpoint", "guard")


def values_of(config: RunConfig) -> dict[str, Any]:
    """Every setting, by dotted key."""
    return dict(flattened(config.model_dump(mode="json")))


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differences(before: RunConfig, after: RunConfig) -> dict[str, tuple[Any, Any]]:
    return _differing(values_of(before), values_of(after))


def with_values(config: RunConfig, values: Mapping[str, Any]) -> RunConfig:
    present = values_of(config)
    if all(present.get(key) == value for key, value in values.items()):
        return config
    tree = config.as_given()
    for key, value in values.items():
        _set(tree, key.split("."), value, drop=value is None and is_among(key, _OPEN_SECTIONS))
    return validate_section(RunConfig, tree)


def check_same_run(expected: RunConfig, config: RunConfig) -> None:
    """Refuse a config that would not continue a run which goes on under `expected`.

    Data paths are not compared: files may move, and the caller compares their fingerprints.
    """
    changed = _differing(_fixed(expected), _fixed(config))
    if not changed:
        return
    lines = [f"this config would not continue the run at {config.run_location}:"]
    lines += [f"  {key} was {shown(was)}, and is now {shown(now)}" for key, (was, now) in changed.items()]
    every = differences(expected, config)
    # The others only came into view, as `data.eval_fraction` does when `data.eval` is removed.
    keys = [key for key in changed if key in every] or [*changed]
    if fixed := [key for key in keys if not is_among(key, amendable_in(expected))]:
        lines.append(
            f"No amendment can change {', '.join(fixed)}. Put the earlier values back, or choose another "
            "name to start a new run."
        )
    else:
        steps = config.train.steps or 0
        if steps > (expected.train.steps or steps) and keys == ["train.steps"]:
            lines.append(f"To train for longer, run `elastic extend {config.run_location} --steps {steps}`.")
            lines.append("That is short for")
        else:
            lines.append("Put the earlier values back, or make the change from the next step on with")
        lines.append(f"  {amend_command(config, keys)}")
    raise ConfigError("\n".join(lines))


def amend_command(config: RunConfig, keys: Iterable[str]) -> str:
    """The command that gives the run this config's values of these keys."""
    values = values_of(config)
    for key in ("data.train", "data.eval"):
        values[key] = values[key] and [*map(_without_nulls, values[key])]
    # Giving one length unsets the other.
    keys = [key for key in keys if key not in LENGTH or values[key] is not None]
    overrides = (f"{key}={_as_override(values.get(key))}" for key in keys)
    return shlex.join(["elastic", "amend", config.run_location, *overrides])


def shown(value: Any) -> str:
    """A value as messages give it."""
    if value is None:
        return "not set"
    if isinstance(value, list):
        value = [*map(_without_nulls, value)]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={'null' if value is None else shown(value)}" for key, value in values.items())


def _as_override(value: Any) -> str:
    is_word = isinstance(value, str) and value.isidentifier()
    return (
        value if is_word and parse_value(value, "a value") == value else json.dumps(value, ensure_ascii=False)
    )


def _without_nulls(entry: Any) -> Any:
    return {key: one for key, one in entry.items() if one is not None} if isinstance(entry, dict) else entry


def _differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
    return {key: (was, now) for key, (was, now) in pairs.items() if was != now}


def _set(tree: dict[str, Any], path: list[str], value: Any, drop: bool) -> None:
    name, *below = path
    if below:
        tree[name] = tree.get(name) or {}
        _set(tree[name], below, value, drop)
    else:
        tree[name] = value
    if drop and not tree[name]:
        del tree[name]


def _fixed(config: RunConfig) -> dict[str, Any]:
    """The settings that decide the trajectory and the scores, by dotted key."""
    tree = config.model_dump(mode="json")
    tree["data"]["train"] = [one.model_dump(include={"name", "weight"}) for one in config.data.train_sets]
    tree["data"]["eval"] = [one.name for one in config.data.eval_sets] or "a split of data.train"
    if config.data.eval_sets:
        del tree["data"]["eval_fraction"], tree["data"]["eval_max_documents"]
    if config.train.precision != "fp16":
        tree["deepspeed"].pop("fp16", None)
    fixed = {key: value for key, value in flattened(tree) if not may_change(key)}
    if config.train.exact:
        # The order of a kernel's sums follows its number of threads.
        fixed["train.threads"] = config.train.threads or 1
    return fixed
