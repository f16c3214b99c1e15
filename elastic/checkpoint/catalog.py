"""A run's checkpoints, as storage has them now."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from elastic.checkpoint.commits import Commits
from elastic.checkpoint.manifest import Manifest, read_checked, read_manifest, step_and_attempt
from elastic.checkpoint.offer import MANIFEST_GONE, Commit
from elastic.checkpoint.policy import Candidate, ranking, reasons_to_keep
from elastic.errors import CheckpointError, DamagedCheckpointError, UnknownCheckpointError
from elastic.runs.events import Restored
from elastic.runs.history import History
from elastic.runs.metrics import iter_metrics
from elastic.runs.run import Run
from elastic.runs.storage import Folder

ASSETS = "assets/"
FOLDER_GONE = "it was committed, and its folder is now missing"


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    manifest: Manifest
    kept_for: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def eval_loss(self) -> float | None:
        return self.manifest.eval_loss

    @property
    def eval_metrics(self) -> dict[str, float | None]:
        return self.manifest.eval_metrics

    @property
    def digest(self) -> str:
        return self.manifest.digest

    def read(self, file: str) -> bytes:
        return read_checked(self.folder, file, self.manifest.files[file])

    def assets(self) -> dict[str, bytes]:
        """The tokenizer, the model's config and the run's config."""
        return {f.removeprefix(ASSETS): self.read(f) for f in self.manifest.files if f.startswith(ASSETS)}


@dataclass
class Survey:
    """Every checkpoint that has a folder, or that should have one, in one class each, by step."""

    lineage: list[Checkpoint] = field(default_factory=list)
    """Committed, and part of the run as it now stands. Those that no rule keeps are due for deletion."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Part of the run, with a manifest that is damaged or lost; and the cause."""
    damaged: list[str] = field(default_factory=list)
    rewound: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    """Never committed, half deleted, or committed by an attempt that had been replaced."""
    unnoted: dict[str, Manifest | None] = field(default_factory=dict)
    """Those of the lineage, the unreadable and the rewound whose manifest has no spare copy."""

    @property
    def kept(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.lineage if checkpoint.kept_for]

    @property
    def manifests(self) -> dict[str, Manifest]:
        return {checkpoint.name: checkpoint.manifest for checkpoint in self.lineage}


class Catalog:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.folder = run.folder / "checkpoints"
        self.commits = Commits(run)

    def survey(self, known: Mapping[str, Manifest] = {}) -> Survey:
        """`known` are manifests, by name, that need not be read again."""
        survey = self._look(known)
        if suspects := survey.unreadable:
            # One that a live run commits or deletes during a look seems lost, but not in the next look too.
            survey = self._look({**known, **survey.manifests})
            for name in survey.unreadable.keys() - suspects.keys():
                del survey.unreadable[name]
                survey.unnoted.pop(name, None)
        for name, cause in survey.unreadable.items():
            self.run.note_damage(f"{name} is damaged: {cause}")
        return survey

    def kept(self) -> list[Checkpoint]:
        return self.survey().kept

    def latest(self) -> Checkpoint | None:
        kept = self.kept()
        return kept[-1] if kept else None

    def best(self) -> Checkpoint | None:
        """Raises DamagedCheckpointError if the best cannot be read."""
        survey = self.survey()
        step = self.best_step(survey)
        return None if step is None else self._pick(survey, step, "best")

    def select(self, which: str | int) -> Checkpoint:
        """The checkpoint that a user means by `best`, `latest` or a step. Another never stands in for it."""
        survey = self.survey()
        steps = [*(one.step for one in survey.kept), *map(step_of, survey.unreadable)]
        if not steps:
            raise CheckpointError(f"{self.run.location} has no checkpoint")
        if which == "latest":
            return self._pick(survey, max(steps), which)
        if which != "best":
            return self._pick(survey, int(which) if str(which).isdecimal() else None, which)
        if (best := self.best_step(survey)) is None:
            raise CheckpointError(f"no checkpoint of {self.run.location} has an eval loss; ask for latest")
        return self._pick(survey, best, which)

    def explain(self, name: str, cause: str) -> str:
        """Why it is unreadable, and how to mend that if its manifest has a sound copy."""
        if cause != FOLDER_GONE and self.commits.manifest(name):
            return f"{cause} (`elastic checkpoints {self.run.location} --repair` puts back a sound copy)"
        return cause

    def lost_step(self, survey: Survey, history: History) -> int | None:
        """A step that the journal says was saved, and of which no trace is left. `history` is from before."""
        names = [*survey.manifests, *survey.unreadable, *history.damaged, *history.discarded]
        step = min(history.durable_step, self.run.history().durable_step)
        return step if step > max(map(step_of, names), default=0) else None

    def last_commit(self) -> str | None:
        """The name of the last checkpoint known to be committed, unless the run has gone back past it."""
        name = self.commits.last()
        place = step_and_attempt(name or "")
        return name if place and self.run.history().saved_on_lineage(place[1], place[0]) else None

    def manifest(self, name: str) -> Manifest | DamagedCheckpointError | None:
        """None if there is none, which is so until the checkpoint is committed."""
        try:
            return read_manifest(self.folder / name)
        except FileNotFoundError:
            return None
        except DamagedCheckpointError as damage:
            return damage

    def best_step(self, survey: Survey) -> int | None:
        lost = map(self._as_committed, survey.unreadable)
        return next(iter(ranking([*(one.manifest for one in survey.kept), *lost])), None)

    def _pick(self, survey: Survey, step: int | None, which: str | int) -> Checkpoint:
        for checkpoint in survey.kept:
            if checkpoint.step == step:
                return checkpoint
        others = ", ".join(str(checkpoint.step) for checkpoint in survey.kept)
        for name, cause in survey.unreadable.items():
            if step_of(name) == step:
                remedy = f"choose another by its step: {others}" if others else "train a new run"
                raise DamagedCheckpointError(
                    f"checkpoint {which} of {self.run.location} is {name}, which is damaged: "
                    f"{self.explain(name, cause)}. Restore it, or {remedy}"
                )
        raise UnknownCheckpointError(
            f"{self.run.location} has no checkpoint {which}; choose best, latest or {others}"
        )

    def _look(self, known: Mapping[str, Manifest]) -> Survey:
        # Each of these is written after the next, so in this order no word of a commit is ahead of it.
        last, noted = self.last_commit(), self.commits.names()
        folders = {entry.name for entry in self.folder.list() if step_and_attempt(entry.name)}
        if newest := max(folders | noted, key=_attempt_of, default=None):
            self.run.check_attempt(_attempt_of(newest), f"checkpoints/{newest}")
        history, survey = self.run.history(), Survey()
        restored = history.last(Restored)
        witnessed = [
            name for name in (last, restored and restored.checkpoint) if name and step_and_attempt(name)
        ]
        vouched = set(sorted(witnessed, key=step_of)[-1:])
        attested = noted | vouched
        names = sorted(folders | attested, key=lambda name: (step_of(name), _attempt_of(name)))
        with ThreadPoolExecutor(16) as pool:
            found = pool.map(lambda name: known.get(name) or self.manifest(name), names)
            manifests = dict(zip(names, found, strict=True))

        absent, rewinds = [], history.rewinds
        for name, manifest in manifests.items():
            step, attempt = step_of(name), _attempt_of(name)
            is_there = name in folders and (manifest is not None or name in noted)
            if name in history.discarded:
                survey.leftovers.append(name)
            elif name in history.damaged:
                (survey.damaged if name in folders else survey.leftovers).append(name)
            elif is_there and any(rewind.attempt >= attempt and rewind.step < step for rewind in rewinds):
                survey.rewound.append(name)
            elif not history.saved_on_lineage(attempt, step):
                survey.leftovers.append(name)
            elif isinstance(manifest, Manifest) and name in folders:
                survey.lineage.append(Checkpoint(self.folder / name, manifest))
            elif is_there:
                survey.unreadable[name] = str(manifest or MANIFEST_GONE)
            else:
                absent.append(name)

        head = survey.lineage[-1].step if survey.lineage else 0
        committed = max([history.durable_step, *(step_of(name) for name in absent if name in attested)])
        lineage = [*survey.manifests.values()]
        rivals = [[one for one in manifests.values() if isinstance(one, Manifest)]]
        # Where manifests have copies, lacking one points to a deletion, whose cause may now be rewound.
        if noted.isdisjoint(survey.manifests):
            rivals.append(lineage)
        for name in absent:
            if step_of(name) >= head:
                is_lost = name in attested or step_of(name) <= committed
            elif name in noted:
                is_lost = self._is_wanted(name, lineage, history)
            else:
                # The run has gone on from it, so it was committed; but its deletion may have been cut short.
                is_lost = name in folders and any(self._is_wanted(name, one, history) for one in rivals)
            if is_lost:
                survey.unreadable[name] = MANIFEST_GONE if name in folders else FOLDER_GONE
            else:
                survey.leftovers.append(name)
        survey.leftovers = [name for name in survey.leftovers if name in folders or name in noted]
        survey.lineage = judged(survey.lineage, history)
        for name in {*survey.manifests, *survey.unreadable, *survey.rewound} - noted:
            survey.unnoted[name] = manifest if isinstance(manifest := manifests[name], Manifest) else None
        return survey

    def _is_wanted(self, name: str, beside: Sequence[Manifest], history: History) -> bool:
        """Whether a checkpoint with no manifest would be kept, if it had one."""
        reasons = reasons_to_keep([*beside, self._as_committed(name)], beside[-1].retention)
        return step_of(name) in reasons or name in history.held

    def _as_committed(self, name: str) -> Candidate:
        """What retention knew of it: from the spare copy of its manifest, or else from its row of metrics."""
        if manifest := self.commits.manifest(name):
            return manifest
        step = step_of(name)
        row = next(iter_metrics(self.run, after=step - 1), {})
        if row.get("step") != step:
            return Commit(name, step, None)
        loss, period = row.get("eval_loss"), self.run.history().period_of(step)
        return Commit(
            name, step, loss, row.get("rank_key", loss) is not None, row.get("rank_key"), {}, period
        )


def judged(lineage: Sequence[Checkpoint], history: History) -> list[Checkpoint]:
    """Each with the reasons to keep it, under the policy of the newest."""
    if not lineage:
        return []
    held = [one.step for one in lineage if one.name in history.held] if history.held else []
    reasons = reasons_to_keep([one.manifest for one in lineage], lineage[-1].manifest.retention, held)
    return [
        one if one.kept_for == (why := reasons.get(one.step, [])) else replace(one, kept_for=why)
        for one in lineage
    ]


def step_of(name: str | None) -> int:
    return (step_and_attempt(name or "") or (0, 0))[0]


def _attempt_of(name: str) -> int:
    return (step_and_attempt(name) or (0, 0))[1]
