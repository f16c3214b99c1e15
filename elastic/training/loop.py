"""The training loop. There is one, and it is the fault-tolerant one."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from elastic.ranks import Ranks
from elastic.runs.events import Rewound
from elastic.runs.recorder import Recorder
from elastic.training.audit.auditor import Auditor
from elastic.training.audit.verdict import MismatchError
from elastic.training.callbacks import CallbackRunner
from elastic.training.host import Host, Outcome
from elastic.training.policy.cadence import Cadence
from elastic.training.policy.guard import Divergence, Guard
from elastic.training.policy.scores import Scoreboard, Verdict
from elastic.training.policy.stragglers import PaceReport
from elastic.training.policy.timeline import Timeline
from elastic.training.resume.checkpointer import Checkpointer
from elastic.training.step.evaluation import Score
from elastic.training.step.stepper import Stepper, StepResult
from elastic.training.step.utilisation import Utilisation


class _Flags(NamedTuple):
    """Any rank may raise one. They are sent with the step's all-reduce, so all act at the same step."""

    pause: bool
    hand_over: bool
    writing: bool
    time_to_save: bool


@dataclass(frozen=True)
class Loop:
    """Every rank runs it, and takes the same branches. `worker.py` puts its parts together."""

    host: Host
    ranks: Ranks
    timeline: Timeline
    cadence: Cadence
    stepper: Stepper
    audits: Auditor
    pace: PaceReport
    around_step: Callable[[int], AbstractContextManager[None]]
    """Entered for each step's training, as the profiler is."""
    utilisation: Utilisation
    evaluate: Callable[[Callable[[], None]], Score | None]
    """Scores the eval sets, if there are any, and calls its argument as a sign of life."""
    scoreboard: Scoreboard
    patience: int | None
    guard: Guard
    record_rollback: Callable[[Divergence], Rewound]
    record_mismatch: Callable[[MismatchError], Rewound]
    checkpointer: Checkpointer
    callbacks: CallbackRunner
    recorder: Recorder | None
    """Only rank 0 has one."""

    def run(self, step: int) -> Outcome:
        """Go on from the end of `step`."""
        try:
            return self._run(step)
        except MismatchError as mismatch:
            rewound = self._go_back(mismatch.step, partial(self.record_mismatch, mismatch))
            self._warn(f"{rewound.cause}; going back to step {rewound.step}, which is known to be clean")
            return Outcome("corrupted", rewound.step, rewound.cause)

    def _run(self, step: int) -> Outcome:
        while not self._is_last(step):
            if step == self.timeline.stage_ends:
                self.checkpointer.finish(step)
                return Outcome("amended", step)
            step += 1
            with self.around_step(step):
                result = self._train(step)
            if divergence := self._watch(step, result):
                return self._roll_back(step, divergence)
            self.callbacks.after_step()
            score, verdict = self._evaluate(step)
            flags = self._as_agreed(result.flags)
            self._save_or_copy(step, flags, score, verdict)
            if (flags.pause or flags.hand_over) and not self._is_last(step):
                return self._leave(step, flags.pause)
        self.checkpointer.finish(step)
        return Outcome("finished", step, self._why_end_early(step) if step < self.timeline.total else "")

    def _is_last(self, step: int) -> bool:
        return step >= self.timeline.total or bool(self._why_end_early(step))

    def _why_end_early(self, step: int) -> str:
        if self.timeline.is_renewed_at(step):
            return ""
        if self.patience is not None and self.scoreboard.standing.evals_since_best >= self.patience:
            return f"no better {self.scoreboard.metric} in {self.patience} evaluations"
        return self.callbacks.stop_at(step)

    def _flags(self) -> _Flags:
        """This rank's. The clock is rank 0's."""
        time_to_save = self.ranks.leads and self.cadence.time_to_save(time.time())
        host = self.host
        return _Flags(host.wants_pause(), host.wants_handover(), self.checkpointer.writing, time_to_save)

    def _as_agreed(self, raised: list[bool]) -> _Flags:
        """With no copies in memory, the state can be handed over only through storage."""
        flags = _Flags(*raised)
        if flags.hand_over and not (flags.pause or self.checkpointer.copies.are_made()):
            return flags._replace(pause=True)
        return flags

    def _train(self, step: int) -> StepResult:
        self.host.reached("step", step)
        self.callbacks.begin_step(step)
        began, lr, scale = time.perf_counter(), self.timeline.rate(step), self.stepper.loss_scale
        if self.timeline.skips(step):
            result = self.stepper.skip(self._flags)
        else:
            result = self.audits.run(step, lr, self._flags)
        seconds = time.perf_counter() - began
        optional = {
            "amended": self.timeline.new_values(step),
            "loss_scale": scale,
            "skipped": None if result.updated else True,
            "losses": result.losses if len(result.losses or ()) > 1 else None,
            "mfu": self.utilisation.of(result.tokens, seconds),
            "peak_memory_bytes": result.peak_memory,
            "audited": result.audited or None,
            **self.pace.row(step, result.efforts),
        }
        self._record(
            step,
            loss=result.loss,
            lr=lr,
            workers=self.ranks.size,
            time=time.time(),
            tokens=result.tokens,
            grad_norm=result.grad_norm,
            seconds=seconds,
            **{field: value for field, value in optional.items() if value is not None},
        )
        return result

    def _watch(self, step: int, result: StepResult) -> Divergence | None:
        if self.timeline.skips(step) or result.scale_overflow or not result.losses:
            return None
        if not result.updated:
            self._warn(f"step {step} has a non-finite gradient, so its update is skipped")
        return self.guard.observe(step, result.loss, result.updated, result.source)

    def _evaluate(self, step: int) -> tuple[Score | None, Verdict]:
        planned = self.cadence.evaluates(step) or self.timeline.is_an_end(step)
        if not (planned or self.callbacks.wants_evaluation):
            return None, Verdict(ranked=False, enters_best=False)
        began, alive = time.perf_counter(), partial(self.host.reached, "evaluate", step)
        alive()
        if (score := self.evaluate(alive)) is None:
            return None, Verdict(ranked=False, enters_best=False)
        self._record(step, **score.as_row(), eval_seconds=time.perf_counter() - began)
        self.callbacks.after_evaluation()
        return score, self.scoreboard.judge(score.for_ranking)

    def _save_or_copy(self, step: int, flags: _Flags, score: Score | None, verdict: Verdict) -> None:
        stops = flags.pause or self._is_last(step) or step == self.timeline.stage_ends
        if stops or flags.hand_over:
            self.audits.before_leaving(step)
        on_time = flags.time_to_save and not flags.writing
        if stops or on_time or verdict.enters_best or self.cadence.saves(step) or self.callbacks.wants_save:
            self._save(step, score, verdict)
        else:
            self.checkpointer.pass_by(step, flags.writing, must_copy=flags.hand_over)

    def _save(self, step: int, score: Score | None, verdict: Verdict) -> None:
        began = time.perf_counter()
        self.checkpointer.begin(step, score, verdict.ranked)
        self._record(step, save_seconds=time.perf_counter() - began)

    def _leave(self, step: int, pause: bool) -> Outcome:
        """A handover does not wait for storage: the next attempt makes again the save that is in flight."""
        if pause:
            self.checkpointer.finish(step)
        return Outcome("paused" if pause else "handed_over", step)

    def _roll_back(self, step: int, divergence: Divergence) -> Outcome:
        rewound = self._go_back(step, partial(self.record_rollback, divergence))
        self._warn(f"{rewound.cause}; going back to step {rewound.step}, to skip those batches")
        return Outcome("rolled_back", rewound.step, rewound.cause)

    def _go_back(self, step: int, record: Callable[[], Rewound]) -> Rewound:
        self.checkpointer.finish(step)
        self.host.reached("rollback.decided", step)
        rewound = self.ranks.by_leader(record)
        self.host.reached("rollback.recorded", step)
        return rewound

    def _record(self, step: int, **fields: Any) -> None:
        self.callbacks.record({"step": step, **fields})

    def _warn(self, warning: str) -> None:
        if self.recorder:
            self.recorder.notice(warning, "warning")
