"""The loop's side of a save: what goes into it, when to wait for it, and telling the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from elastic.checkpoint.manifest import Contents, Retention
from elastic.checkpoint.offer import Commit
from elastic.checkpoint.save import AsyncSaver
from elastic.config.training import CheckpointConfig
from elastic.runs.formats import finite
from elastic.runs.writer import Writer
from elastic.training.audit.trail import Trail
from elastic.training.host import Host
from elastic.training.policy.cadence import Cadence
from elastic.training.policy.guard import Guard
from elastic.training.resume.copies import Copies
from elastic.training.resume.probe import Prober
from elastic.training.run_state import RunState
from elastic.training.setup.model import ties
from elastic.training.state import TrainingState
from elastic.training.step.evaluation import Score


@dataclass
class Checkpointer:
    saver: AsyncSaver
    copies: Copies
    state: TrainingState
    run_state: RunState
    guard: Guard
    trail: Trail
    prober: Prober
    cadence: Cadence
    policy: CheckpointConfig
    host: Host
    writer: Writer
    parent: str | None
    """The checkpoint that the next one follows."""
    on_commit: Callable[[Commit], None]
    period: int
    _blocked: float = 0.0
    _saving: int | None = None

    @property
    def writing(self) -> bool:
        return self.saver.writing

    @property
    def _on_cpu(self) -> bool:
        return not next(self.state.model.parameters()).is_cuda

    def contents(self, step: int, score: Score | None, ranked: bool) -> Contents:
        """All of the run at the end of `step` that is not a tensor."""
        state, policy = self.state, self.policy
        return Contents(
            step=step,
            attempt=self.writer.attempt,
            generation=self.writer.generation,
            parent=self.parent,
            eval_loss=finite(score.loss) if score else None,
            eval_losses=finite(score.by_set) if score else {},
            eval_metrics=finite(score.metrics) if score else {},
            rank_key=finite(score.rank_key) if score else None,
            ranked=ranked,
            period=self.period,
            retention=Retention(
                keep_best=policy.keep_best,
                keep_last=policy.keep_last,
                keep_every=policy.keep_every,
                sound_step=self.guard.sound_step(step),
                clean_step=self.trail.clean_step,
            ),
            optimizer=state.scalars(),
            run_state=self.run_state.dump(),
            ties=ties(state.model),
            base=state.base,
        )

    def begin(self, step: int, score: Score | None, ranked: bool) -> None:
        """Wait for the save in flight, then copy the state. The rest happens in the background."""
        self.finish(step)
        self.host.reached("snapshot", step)
        self.trail.saving(step)
        self._begin(self.contents(step, score, ranked))

    def begin_again(self, contents: Contents) -> None:
        """Make the save that an earlier attempt began. The state must be that of its step."""
        writer = self.writer
        ours = {"attempt": writer.attempt, "generation": writer.generation, "parent": self.parent}
        self._begin(contents.model_copy(update=ours))
        self.settle()

    def pass_by(self, step: int, writing: bool, *, must_copy: bool) -> None:
        """End a step that is not saved. `writing` is whether any rank is still busy with an earlier save."""
        if not writing:
            self.finish(step)
        if must_copy or self.copies.is_due(step):
            self.copies.take(self.contents(step, None, ranked=False), self._saving)

    def settle(self) -> None:
        """Return once the state may be changed. On a GPU, this is where the copy holds training up."""
        began = time.perf_counter()
        self.saver.settle()
        self._blocked += time.perf_counter() - began
        self.copies.settle()

    def finish(self, step: int) -> None:
        """Wait for the save in flight, if there is one, and report it. Every rank must call this together."""
        if not self.saver.in_flight:
            return
        if self.saver.writing:
            self.host.reached("wait_for_save", step)
        saved = self.saver.finish()
        self.parent, self._saving = saved.name, None
        # On a CPU, the background work takes its time from training.
        self.cadence.save_cost(self._blocked + saved.cpu_seconds * self._on_cpu, saved.seconds)
        commit = Commit.of(saved.name, saved.contents)
        self.host.report(commit)
        self.on_commit(commit)

    def _begin(self, contents: Contents) -> None:
        began, self._saving = time.perf_counter(), contents.step
        self.cadence.save_began(time.time())
        taken = self.copies.take(contents, self._saving)
        # The probe runs beside the write, unless both would only compete for the same CPU.
        probe = self.prober.take() if self._on_cpu and not self.saver.uploads else None
        self.saver.start(contents, self.state.pieces(), lambda: probe or self.prober.take(), taken)
        self._blocked = time.perf_counter() - began
