"""Filling the state at the start of an attempt: from the newest sound checkpoint, or for a new run afresh."""

from dataclasses import dataclass, field

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.checkpoint.manifest import step_and_attempt
from elastic.checkpoint.node_copy import NodeCopy
from elastic.config.schema import RunConfig
from elastic.errors import CheckpointError, DamagedCheckpointError, ElasticError, RestoreMismatchError
from elastic.runs.events import Restored, Rewound
from elastic.training.probe import Prober, mismatch
from elastic.training.state import TrainingState


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    older: list[Checkpoint] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """The checkpoints that were passed over, and why."""
    warnings: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def restore(state: TrainingState, catalog: Catalog, prober: Prober, offered: str | None) -> Start:
    """Every rank ends on the same checkpoint. A run that has had one never starts again from zero."""
    ranks, config = state.runner.ranks, state.runner.task.config
    candidates, damaged = ranks.by_leader(lambda: _find(catalog, offered))
    while candidates:
        checkpoint = candidates.pop()
        if cause := _read(state, checkpoint, NodeCopy(catalog.run)):
            damaged[checkpoint.name] = cause
            continue
        state.adopt()
        start = Start(checkpoint, candidates, damaged)
        start.warnings = [
            f"checkpoint {name} is damaged ({cause}); set aside, going on from step {start.step}"
            for name, cause in damaged.items()
        ]
        start.warnings += _check_restore(state, checkpoint, prober, config)
        return start
    if damaged:
        causes = "; ".join(f"{name}: {cause}" for name, cause in sorted(damaged.items()))
        raise CheckpointError(
            f"{catalog.run.location} has no sound checkpoint, and will not start again from zero: {causes}. "
            "Restore its files from a copy, or choose another name for a new run."
        )
    drawn = state.initialise()
    if config.model.name and (new := [name for name in drawn if ".lora_" not in name]):
        shown = ", ".join(new[:4]) + (f" and {len(new) - 4} more" if len(new) > 4 else "")
        return Start(warnings=[f"{config.model.name} has no weights for {shown}; they start at random"])
    return Start()


def _find(catalog: Catalog, offered: str | None) -> tuple[list[Checkpoint], dict[str, str]]:
    """The checkpoints to try, oldest first, and those that should be among them but cannot be read."""
    survey, history = catalog.survey(), catalog.run.history()
    damaged = dict(survey.unreadable)
    newest = survey.lineage[-1].step if survey.lineage else 0
    turns = [event for event in history.events if isinstance(event, Restored | Rewound)]
    restored = turns[-1].checkpoint if turns and isinstance(turns[-1], Restored) else None
    for name in (catalog.last_commit(), offered, restored):
        step, attempt = step_and_attempt(name or "") or (0, 0)
        if name and step > newest and history.on_lineage(attempt, step):
            damaged.setdefault(name, "it was committed, and its manifest is now missing")
    if turns and turns[-1].step and not survey.lineage and not damaged:
        damaged[f"step {turns[-1].step}"] = "its manifest is missing"
    return survey.lineage, damaged


def _read(state: TrainingState, checkpoint: Checkpoint, node_copy: NodeCopy) -> str | None:
    """The damage that any rank found. An outage is not damage, and is raised."""
    ranks = state.runner.ranks
    failure: ElasticError | None = None
    try:
        if ranks.leads:
            checkpoint.assets()
        state.read(checkpoint, node_copy.folder(checkpoint.name))
    except ElasticError as error:
        failure = error
    failures = [one for one in ranks.gather(failure) if one is not None]
    for one in failures:
        if not isinstance(one, DamagedCheckpointError):
            raise one
    return str(failures[0]) if failures else None


def _check_restore(
    state: TrainingState, checkpoint: Checkpoint, prober: Prober, config: RunConfig
) -> list[str]:
    problem = None
    if (digest := state.digest()) != checkpoint.digest:
        problem = f"the state in memory has digest {digest}, not the {checkpoint.digest} that was saved"
    elif checkpoint.manifest.probe:
        problem = mismatch(checkpoint.manifest.probe, prober.take(), config.train.precision)
    if problem is None:
        return []
    if config.checkpoint.verify_restore:
        raise RestoreMismatchError(
            f"the restore of {checkpoint.folder.location} failed its check: {problem}. Undo the change, or "
            "set checkpoint.verify_restore=false to go on with it."
        )
    return [f"going on although {problem}"]
