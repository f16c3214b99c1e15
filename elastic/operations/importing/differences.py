"""Where the config would not go on as the source did. The config has the last word, and the user is told."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from elastic.errors import InputError
from elastic.operations.importing.formats.foreign import TRAINER_ARGUMENTS, Foreign, number, some
from elastic.operations.importing.matching import Matched
from elastic.runs.history import History
from elastic.tasks.base import Task
from elastic.training.optim.groups import Setting, settings_of
from elastic.training.policy.timeline import Timeline
from elastic.training.setup.assets import MODEL, TOKENIZER
from elastic.training.setup.job import Job

_RATE_TOLERANCE = 0.01
_OF_NO_EFFECT = (
    "transformers_version",
    "architectures",
    "dtype",
    "torch_dtype",
    "use_cache",
    "initializer_range",
)


def check_adapter(foreign: Foreign, task: Task) -> None:
    """The scale of an adapter shows in no shape, and with another the same weights are another model."""
    theirs, ours = foreign.descriptions.get("adapter_config.json"), task.config.model.lora
    if not (theirs and ours):
        return
    for key, name in {
        "alpha": "lora_alpha",
        "use_rslora": "use_rslora",
        "alpha_pattern": "alpha_pattern",
    }.items():
        if theirs.get(name) is not None and theirs[name] != getattr(ours, key):
            raise InputError(
                f"its adapter was trained with {name} {theirs[name]}, and model.lora.{key} is "
                f"{getattr(ours, key)}; make them agree"
            )


def differences(
    foreign: Foreign, matched: Matched, job: Job, task: Task, model: nn.Module, step: int
) -> Iterator[str]:
    batch = job.config.train.global_batch
    settings = settings_of(job.config.optimizer, model)
    yield from _rate(matched, job, settings, step)
    yield from _optimizer(foreign, job)
    yield from _decay(matched, settings)
    yield from _trainer_arguments(foreign, job)
    if foreign.total_steps not in (None, job.steps):
        yield f"it was to be {foreign.total_steps:,} steps long, and this run is {job.steps:,}"
    if foreign.global_batch not in (None, batch):
        yield f"its batch was {foreign.global_batch:,} samples, and train.global_batch is {batch:,}"
    yield from _model(foreign, job, task)


def _rate(matched: Matched, job: Job, settings: Mapping[str, Setting], step: int) -> Iterator[str]:
    rate = Timeline(job.config, job.steps, History()).rate
    before, after = rate(step), rate(step + 1)
    theirs = {name: number(matched.settings.get(name, {}).get("lr")) for name in settings}
    if all(there is None for there in theirs.values()):
        yield "it does not record its learning rate, so check that the config's schedule goes on from it"
    jumps: dict[tuple[float, float], list[str]] = {}
    for name, there in theirs.items():
        # Some loops set the rate before each step, and others after it.
        low, high = sorted(one * settings[name].rate for one in (before, after))
        if there is not None and not low * (1 - _RATE_TOLERANCE) <= there <= high * (1 + _RATE_TOLERANCE):
            jumps.setdefault((there, after * settings[name].rate), []).append(name)
    for (there, here), names in jumps.items():
        whose = f" of {some(names, 2)}" if len(names) < len(settings) else ""
        yield (
            f"the learning rate{whose} would jump from {there:.3g} there to {here:.3g} at step {step + 1:,}; "
            f"check {'optimizer.groups' if whose else 'optimizer.lr'}, the schedule and the run's length"
        )


def _optimizer(foreign: Foreign, job: Job) -> Iterator[str]:
    ours = job.config.optimizer
    found: dict[str, tuple[Any, Any]] = {}
    if ours.is_a_class:
        yield from _options(foreign, ours.options)
        return
    if ours.type == "adafactor":
        if any(group.settings.get("scale_parameter") is False for group in foreign.groups):
            yield "its Adafactor did not scale each step by the weight's size, and the one here does"
        return
    # Beside Adam's groups there may be Muon's, whose `eps` is another.
    for settings in (group.settings for group in foreign.groups if "betas" in group.settings):
        betas = settings.get("betas") or ()
        pairs = {
            "betas": (tuple(map(number, betas)) or None, ours.betas),
            "eps": (number(settings.get("eps")), ours.eps),
            "bias_correction": (
                settings.get("bias_correction", settings.get("correct_bias")),
                ours.bias_correction,
            ),
            "type": (_adam_type(settings), ours.type if ours.type in ("adam", "adamw") else None),
        }
        found |= {key: pair for key, pair in pairs.items() if None not in pair and pair[0] != pair[1]}
    for key, (there, here) in found.items():
        yield f"optimizer.{key} is {here}, and was {there} there"


def _adam_type(settings: Mapping[str, Any]) -> str | None:
    """With no decay the two are the same."""
    if "decoupled_weight_decay" not in settings or not number(settings.get("weight_decay")):
        return None
    return "adamw" if settings["decoupled_weight_decay"] else "adam"


def _options(foreign: Foreign, options: Mapping[str, Any]) -> Iterator[str]:
    """Those of a user's class, which are its groups' settings by the same names."""
    for key, here in options.items():
        values = [group.settings[key] for group in foreign.groups if key in group.settings]
        if values and here not in [list(one) if isinstance(one, tuple) else one for one in values]:
            yield f"optimizer.options.{key} is {here}, and was {values[0]!s:.60} there"


def _trainer_arguments(foreign: Foreign, job: Job) -> Iterator[str]:
    theirs, clip = foreign.descriptions.get(TRAINER_ARGUMENTS, {}), job.config.optimizer.clip
    if (there := number(theirs.get("max_grad_norm"))) not in (None, clip):
        yield f"optimizer.clip is {clip:g}, and max_grad_norm was {there:g} there"


def _decay(matched: Matched, settings: Mapping[str, Setting]) -> Iterator[str]:
    changed: dict[tuple[float, float], list[str]] = {}
    for name, setting in settings.items():
        there = number(matched.settings.get(name, {}).get("weight_decay"))
        if there is not None and not math.isclose(there, setting.decay):
            changed.setdefault((there, setting.decay), []).append(name)
    for (there, here), names in changed.items():
        yield (
            f"the weight decay of {some(names, 2)} was {there:g} there, and is {here:g}; see "
            "optimizer.weight_decay, optimizer.decay_vectors and optimizer.groups"
        )


def _model(foreign: Foreign, job: Job, task: Task) -> Iterator[str]:
    theirs, ours = foreign.descriptions.get("config.json", {}), _asset(job, f"{MODEL}config.json")
    changed = [
        f"{key} was {theirs[key]!s:.60} and is {ours[key]!s:.60}"
        for key in sorted(theirs.keys() & ours.keys())
        if theirs[key] != ours[key] and key not in _OF_NO_EFFECT and not key.startswith("_")
    ]
    if changed:
        yield f"the model's config differs from its own: {some(changed, 6)}; see model.config"
    vocabularies = [
        model.get("vocab") if isinstance(model := one.get("model"), dict) else None
        for one in (foreign.descriptions.get("tokenizer.json", {}), _asset(job, f"{TOKENIZER}tokenizer.json"))
    ]
    if all(vocabularies) and vocabularies[0] != vocabularies[1]:
        yield "its tokenizer has another vocabulary than the config's; give its folder as model.tokenizer"
    base, name = (
        foreign.descriptions.get("adapter_config.json", {}).get("base_model_name_or_path"),
        task.config.model.name,
    )
    if base and name and str(base).rstrip("/") != name.rstrip("/"):
        yield f"its adapter was trained on {base}, and model.name is {name}; they must be the same weights"


def _asset(job: Job, name: str) -> dict[str, Any]:
    return json.loads(job.assets.get(name, b"{}"))
