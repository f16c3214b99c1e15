"""From `key=value` to checked configs and tokens, for whichever step the change comes to act at."""

import uuid
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from elastic.config.changes import (
    LENGTH,
    amendable_in,
    differences,
    is_among,
    may_amend,
    may_change,
    with_values,
)
from elastic.config.limits import check_limits
from elastic.config.load import load_config
from elastic.config.model import SCRIPT
from elastic.config.optimization import READ_BY
from elastic.config.schema import RunConfig
from elastic.data.prepared import PreparedData
from elastic.errors import ConfigError
from elastic.runs.course import Course
from elastic.runs.events import Amendment
from elastic.runs.formats import Stored
from elastic.runs.run import Run

if TYPE_CHECKING:
    from elastic.data.prepare import Progress
    from elastic.training.setup.job import Job

ORDER = ("data", "train.global_batch", "train.epochs")
"""The keys that need to know how far the run has come through its data."""
_PLAIN = (
    "train.steps",
    "train.compile",
    "optimizer",
    "schedule",
    "checkpoint",
    "guard",
    "eval.every",
    "eval.patience",
)
"""The schema is all that these need to be checked against, so neither torch nor the task is imported."""


class Target(BaseModel):
    """A stage as it is to be."""

    config: dict[str, Any]
    data: PreparedData | None = None
    """None in a run whose data has never been amended."""
    rewarm: int | None = None
    cause: str = ""
    replaces: Amendment | None = None
    """An amendment that the run has gone back past, and that is made again on top of the new one."""


class Proposal(Stored):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    revision: int
    stage: int
    """It holds only for as long as the run is in this stage, of this revision of its course."""
    config: dict[str, Any]
    data: PreparedData | None = None
    targets: list[Target]
    scores_whole_steps: bool = False
    """Whether the eval loss depends on the global batch."""

    def fits(self, course: Course, step: int) -> bool:
        return (self.revision, self.stage) == (course.revision, course.stage_after(step))


def propose(
    run: Run,
    config: RunConfig,
    step: int,
    overrides: Sequence[str],
    *,
    rewarm: int | None = None,
    cause: str = "",
    job: "Job | None" = None,
    progress: "Progress | None" = None,
) -> Proposal:
    """`config` and `job` may be those of any stage. With a `cause`, it is the run's own decision."""
    course = Course.of(run.require_record(), run.history())
    stage = course.stage_after(step)
    configs = [course.config(config, stage)]
    configs.append(_overridden(configs[0], overrides))
    keys = {*map(key_of, overrides), *differences(*configs)}
    _refuse_fixed(run, differences(*configs))
    _refuse_other_state(*configs)
    _refuse_what_a_script_decides(config, keys)
    later = course.amendments[stage:]
    for amendment in later:
        configs.append(_amended_again(configs[-1], amendment, without=() if cause else keys))
    for amended in configs[1:]:
        amended.check_compile()

    stages = [stage, *range(stage, stage + len(later) + 1)]
    data = [PreparedData.model_validate(known) if (known := course.data(n)) else None for n in stages]
    scores_whole_steps = False
    if not all(is_among(key, _PLAIN) and not is_among(key, ["optimizer.groups"]) for key in keys):
        from elastic.operations.steering.vetting import vet

        found, scores_whole_steps = vet(run, job, course, stage, configs, keys, progress)
        data = [*found] or data
    first, *dumps = (one.model_dump(mode="json") for one in configs)
    targets = [Target(config=dumps[0], data=data[1], rewarm=rewarm, cause=cause)]
    for dump, tokens, one in zip(dumps[1:], data[2:], later, strict=True):
        targets.append(Target(config=dump, data=tokens, cause=one.cause, replaces=one))
    return Proposal(
        revision=course.revision,
        stage=stage,
        config=first,
        data=data[0],
        targets=targets,
        scores_whole_steps=scores_whole_steps,
    )


def key_of(override: str) -> str:
    return override.partition("=")[0]


def _overridden(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
    """A stored config spells out what a user's leaves to follow from other keys. That gives way here."""
    raw, given = config.as_given(), dict(one.partition("=")[::2] for one in overrides)
    if "data.train" in given and config.data.mixing != "size":
        del raw["data"]["mixing"]
    for option, types in READ_BY.items():
        if given.get("schedule.type", types[0]) not in types:
            del raw["schedule"][option]
    return load_config(raw, overrides)


def _refuse_fixed(run: Run, changed: Collection[str]) -> None:
    fixed = [key for key in changed if not may_amend(key)]
    if free := [key for key in fixed if may_change(key) and key not in ("name", "storage")]:
        raise ConfigError(
            f"{free[0]} is not amended, since it may differ each time the run is started; stop the run, "
            f"and go on with `elastic train {run.location} {free[0]}=...`"
        )
    if fixed:
        raise ConfigError(
            f"no amendment can change {', '.join(fixed)}; that takes a new run. An amendment changes the "
            "batch, the precision, the optimizer's settings, the schedule, the length, the data or evaluation"
        )


def _refuse_other_state(before: RunConfig, after: RunConfig) -> None:
    """A group's `muon` and `options` decide what the optimizer stores for its parameters."""
    old, new = (
        [(one.match, one.muon, one.options) for one in config.optimizer.groups] for config in (before, after)
    )
    if old != new and any(muon is not None or options for _, muon, options in old + new):
        raise ConfigError(
            "optimizer.groups: where a group sets muon or options, only each group's lr and weight_decay "
            "can be amended"
        )


def _refuse_what_a_script_decides(config: RunConfig, keys: Collection[str]) -> None:
    allowed = amendable_in(config)
    if config.task.type == SCRIPT and (wrong := sorted(key for key in keys if not is_among(key, allowed))):
        raise ConfigError(
            f"this run belongs to a script that uses elastic.Trainer, which decides {', '.join(wrong)}. "
            f"An amendment of it may change {', '.join(allowed)}"
        )


def _amended_again(config: RunConfig, amendment: Amendment, without: Collection[str]) -> RunConfig:
    """The newest word on a key stands, so a later amendment loses the keys that are being set now."""
    if any(key in LENGTH for key in without):
        without = {*without, *LENGTH}
    values = {
        key: value
        for key, value in amendment.values.items()
        if not (is_among(key, without) or any(is_among(one, [key]) for one in without))
    }
    try:
        amended = with_values(config, values | ({"train.epochs": None} if values.get("train.steps") else {}))
        check_limits(amended)
    except ConfigError as error:
        raise ConfigError(
            f"the amendment after step {amendment.at_step} is still to come, and would then not fit: "
            f"{error}. Give {', '.join(values)} here too, to take its place"
        ) from None
    return amended
