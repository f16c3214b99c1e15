"""What a proposal comes to at a step. It reads no data and builds no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic.config.changes import differences, is_among, may_amend, may_change
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.data.order.carry import Mix, Source, carry
from elastic.data.prepared import PreparedData
from elastic.errors import InputError
from elastic.operations.steering.proposal import ORDER, Proposal, Target
from elastic.runs.course import Course
from elastic.runs.events import Amended, Amendment, Change
from elastic.runs.metrics import iter_metrics
from elastic.runs.run import Run
from elastic.training.optim.schedules import Schedule

_CURVE = ("train.steps", "train.epochs", "schedule")
_JUMP = 0.1
"""The share of the peak by which the rate must move in one step for that to be worth a note."""


@dataclass(frozen=True)
class Effect:
    event: Amendment
    """All that is different after its step, with what earlier amendments at that step have left."""
    later: list[Amendment]
    """Those that the run has gone back past, and that will act again."""
    is_new: bool
    """False if the run's course is as it was."""
    notes: list[str]
    steps_before: int
    before: Schedule
    after: Schedule

    @property
    def course(self) -> list[Amendment]:
        return [one for one in (self.event, *self.later) if one.changes]

    @property
    def steps(self) -> int:
        return [self.event, *self.later][-1].steps


class _Stage(NamedTuple):
    config: RunConfig
    data: PreparedData | None
    steps: int


def settle(proposal: Proposal, course: Course, step: int, *, has_finished: bool = False) -> Effect:
    """An amendment at the step of another is merged with it, since no step was made under that one."""
    config, made_under = validate_section(RunConfig, proposal.config), course.stage_of(step)
    recorded = course.data(made_under)
    data = PreparedData.model_validate(recorded) if recorded else proposal.data
    stage = _Stage(course.config(config, made_under), data, course.steps(made_under))
    past, replaced = course.amendments[:made_under], course.amendments[made_under:]
    merged = next((one for one in replaced if one.at_step == step), None)
    before = Schedule(config, course.first_steps, course.amendments)

    amendments, notes = [], list[str]()
    for target in proposal.targets:
        at_step = target.replaces.at_step if target.replaces else step
        amendment, following, remarks = _amend(stage, target, at_step, proposal.scores_whole_steps)
        if target.replaces and (at_step > stage.steps or at_step >= following.steps or not amendment.changes):
            notes.append(f"the amendment after step {at_step} will no longer act")
            continue
        if amendment.changes and amendment.steps <= at_step:
            raise InputError(
                f"the run has made {at_step} steps and would be {amendment.steps} long, so no step would be "
                "left for the amendment to act on; give a larger train.steps"
            )
        former = target.replaces or merged
        amendment.rewarm = _rewarm(amendment, target.rewarm, former, stage.steps, before)
        amendment.renews |= bool(former and former.renews) or (has_finished and not target.replaces)
        amendments.append(amendment)
        stage, notes = following, notes + remarks

    event, *later = amendments
    standing = [one for one in amendments if one.changes]
    after = Schedule(stage.config, course.first_steps, [*past, *standing])
    notes += _on_the_rate(event, after, config.optimizer.lr)
    is_new = _essence(standing) != _essence(replaced)
    return Effect(event, later, is_new, notes, course.steps(len(course.amendments)), before, after)


def record(run: Run, generation: int, proposal: Proposal, step: int) -> Effect:
    """For the holder of the lease, while no attempt is training. `step` is that of the newest checkpoint."""
    history = run.history()
    has_finished = history.ended is not None and history.ended.state == "finished"
    effect = settle(proposal, Course.of(run.require_record(), history), step, has_finished=has_finished)
    if effect.is_new:
        event = Amended(
            attempt=history.last_attempt,
            step=step,
            course=effect.course,
            undoes_steps=any(iter_metrics(run, after=step)),
            proposal=proposal.id,
        )
        run.append(event, generation)
    return effect


def _amend(
    before: _Stage, target: Target, step: int, scores_whole_steps: bool
) -> tuple[Amendment, _Stage, list[str]]:
    config = validate_section(RunConfig, target.config)
    changes = {
        key: Change(before=was, after=now)
        for key, (was, now) in differences(before.config, config).items()
        if may_amend(key)
    }
    amendment = Amendment(
        at_step=step, changes=changes, steps=config.train.steps or before.steps, cause=target.cause
    )
    data, notes = before.data, list[str]()
    if before.data and target.data:
        for role in _roles_with_other_tokens(before.data, target.data):
            # The files have been edited in place.
            same = config.model_dump(mode="json")["data"][role]
            if not any(is_among(key, ["data"]) for key in changes):
                amendment.changes[f"data.{role}"] = Change(before=same, after=same)
        if any(is_among(key, ORDER) for key in amendment.changes):
            data, notes = _reorder(amendment, before, config, target.data)
    scoring = [key for key in changes if is_among(key, ["eval"]) and not may_change(key)]
    if scoring or "data.seq_len" in changes or (scores_whole_steps and "train.global_batch" in changes):
        amendment.new_period = True
    if amendment.new_period and step:
        notes.append(
            f"eval scores after step {step} are not compared with earlier ones; the best of each period stays"
        )
    amendment.renews = amendment.steps > before.steps or amendment.new_period
    return amendment, _Stage(config, data, amendment.steps), notes


def _reorder(
    amendment: Amendment, before: _Stage, config: RunConfig, data: PreparedData
) -> tuple[PreparedData, list[str]]:
    """Give the amendment each set's position, and the length that its epochs come to from there."""
    assert before.data and before.data.position
    old, new = _mix(before.config, before.data), _mix(config, data)
    position, notes = carry(config.seed, before.data.position, old, new, amendment.at_step)
    data = data.model_copy(update={"position": position})
    amendment.data = Change(before=before.data.model_dump(mode="json"), after=data.model_dump(mode="json"))
    amendment.new_samples = (old.sources, old.mixing, old.seq_len) != (new.sources, new.mixing, new.seq_len)
    amendment.new_period = "eval" in _roles_with_other_tokens(before.data, data)
    if config.train.epochs:
        amendment.steps = max(0, new.plan(config.seed, position).steps_for(config.train.epochs))
    known = before.data.remarks()
    return data, notes + [remark for remark in data.remarks() if remark not in known]


def _mix(config: RunConfig, data: PreparedData) -> Mix:
    assert data.position
    sets = zip(data.train, data.position.sizes, config.data.train_sets, strict=True)
    sources = [Source(one.name, one.fingerprint, size, given.weight) for one, size, given in sets]
    return Mix(sources, config.data.mixing, config.train.global_batch, config.data.seq_len)


def _roles_with_other_tokens(before: PreparedData, after: PreparedData) -> list[str]:
    def tokens(data: PreparedData, role: str) -> list[str]:
        return sorted(one.fingerprint for one in getattr(data, role))

    return [role for role in ("train", "eval") if tokens(before, role) != tokens(after, role)]


def _rewarm(
    amendment: Amendment, asked: int | None, former: Amendment | None, steps_before: int, schedule: Schedule
) -> int:
    """A longer schedule is far above one that was near its end, so the rate climbs to it by degrees."""
    left = amendment.steps - amendment.at_step
    if asked is None:
        if former and former.steps == amendment.steps:
            return former.rewarm
        return schedule.usual_rewarm(left) if amendment.steps > steps_before else 1
    if amendment.steps == steps_before and not any(is_among(key, _CURVE) for key in amendment.changes):
        raise InputError("--rewarm is for a new schedule or length, and this amendment changes neither")
    if not 1 <= asked <= left:
        raise InputError(
            f"--rewarm is {asked}, but must be from 1 to {left}, the steps left after {amendment.at_step}"
        )
    return asked


def _on_the_rate(amendment: Amendment, schedule: Schedule, peak: float) -> list[str]:
    step, keys = amendment.at_step, amendment.changes
    if not step or "optimizer.lr" in keys or not any(is_among(key, _CURVE) for key in keys):
        return []
    last, then, later = map(schedule.rate, (step, step + 1, step + 2))
    if abs(then - last) <= max(_JUMP * peak, 2 * abs(later - then)):
        return []
    return [f"the rate jumps from {last:.3e} to {then:.3e}; with --rewarm N it moves there over N steps"]


def _essence(course: Sequence[Amendment]) -> list[object]:
    """Without what may differ between two tries of one command."""
    return [
        (one.at_step, one.values, one.steps, one.rewarm, one.data and _fingerprints(one.data))
        for one in course
    ]


def _fingerprints(data: Change) -> dict[str, str]:
    return PreparedData.model_validate(data.after).fingerprints
