"""Which config changes leave a run the same run."""

import json
from collections.abc import Iterator
from typing import Any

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

_LENGTH = ("train.steps", "train.epochs")


def may_change(key: str) -> bool:
    return any(key == free or key.startswith(f"{free}.") for free in MAY_CHANGE)


def check_same_run(stored: dict[str, Any], config: RunConfig, *, also_steps: int | None = None) -> None:
    """Refuse a config that would not continue the run that began with `stored`.

    Data paths are not compared: files may move, and the caller compares their fingerprints. `also_steps` is
    a length that the run has been extended to, which `train.steps` may give in place of the original.
    """
    # Validating fills in the keys that were added after the run began.
    before, after = _fixed(validate_section(RunConfig, stored)), _fixed(config)
    changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    if also_steps is not None and config.train.steps == also_steps:
        changed = [key for key in changed if key not in _LENGTH]
    if not changed:
        return
    lines = [f"this config would not continue the run at {config.run_location}:"]
    lines += [
        f"  {key} was {_shown(before.get(key))}, and is now {_shown(after.get(key))}" for key in changed
    ]
    if any(key in _LENGTH for key in changed):
        steps = config.train.steps or 0
        longer = steps if steps > (also_steps or before.get("train.steps") or steps) else "N"
        lines.append(
            "Changing the length by hand would make the learning rate jump. To train for longer, put it back "
            f"and run `elastic extend {config.run_location} --steps {longer}`."
        )
    if any(key not in _LENGTH for key in changed):
        lines.append("Put the earlier values back, or choose another name to start a new run.")
    raise ConfigError("\n".join(lines))


def _fixed(config: RunConfig) -> dict[str, Any]:
    """The settings that decide the trajectory and the scores, by dotted key."""
    tree = config.model_dump(mode="json")
    tree["data"]["train"] = [one.model_dump(include={"name", "weight"}) for one in config.data.train_sets]
    tree["data"]["eval"] = [one.name for one in config.data.eval_sets] or "a split of data.train"
    if config.data.eval_sets:
        del tree["data"]["eval_fraction"], tree["data"]["eval_max_documents"]
    if config.train.precision != "fp16":
        tree["deepspeed"].pop("fp16", None)
    fixed = {key: value for key, value in _leaves(tree, "") if not may_change(key)}
    if config.train.exact:
        # The order of a kernel's sums follows its number of threads.
        fixed["train.threads"] = config.train.threads or 1
    return fixed


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _shown(value: Any) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value)
