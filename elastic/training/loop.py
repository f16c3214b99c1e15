"""The training loop. There is one, and it is the fault-tolerant one."""

import os
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.node_copy import NodeCopy
from elastic.checkpoint.retention import prune
from elastic.checkpoint.save import Saver
from elastic.ranks import Ranks
from elastic.runs.events import Restored, SetAside, Worker
from elastic.runs.recorder import Recorder
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.training.cadence import Cadence
from elastic.training.device import claim_device
from elastic.training.evaluation import Score, evaluate
from elastic.training.feed import EvalSet, Feed
from elastic.training.guard import Divergence, Guard, GuardHistory
from elastic.training.host import Host, Outcome
from elastic.training.job import Job
from elastic.training.probe import Prober
from elastic.training.restore import Start, restore
from elastic.training.rollback import record_rollback
from elastic.training.saving import Saves
from elastic.training.schedules import Schedule
from elastic.training.scores import Scoreboard, Standing, Verdict
from elastic.training.state import TrainingState
from elastic.training.step import Stepper, StepResult


def train_worker(job: Job, writer: Writer, host: Host) -> Outcome:
    """One rank's part in one attempt."""
    with ExitStack() as cleanup:
        return _Loop(job, writer, host, cleanup).run()


class _Loop:
    def run(self) -> Outcome:
        step = self._start_step
        while not self._is_last(step):
            step += 1
            result = self._train(step)
            pause, writing, time_to_save = result.flags
            if divergence := self._watch(step, result):
                return self._roll_back(step, divergence)
            score, verdict = self._evaluate(step)
            due = self._cadence.saves(step) or (time_to_save and not writing)
            if due or verdict.enters_best or pause or self._is_last(step):
                self._save(step, score, verdict)
            elif not writing:
                self._saves.finish(step)
            if pause and not self._is_last(step):
                self._saves.finish(step)
                return Outcome("paused", step)
        return self._finish(step)

    def __init__(self, job: Job, writer: Writer, host: Host, cleanup: ExitStack) -> None:
        host.reached("start", 0)
        self._config, self._writer, self._host = job.config, writer, host
        device = claim_device(job.config.train)
        self._ranks = Ranks.everyone()
        self._catalog = Catalog(Run(job.config.run_location))
        task = job.task()
        feed = Feed(job.data, task)
        self._eval_sets = [EvalSet(one, task) for one in job.data.eval]
        self._state = TrainingState(task, self._ranks, device)
        prober = Prober(self._state.runner, feed, device)

        host.reached("restore", 0)
        start = restore(self._state, self._catalog, prober, host.offered_checkpoint())
        workers = self._ranks.gather(Worker(rank=self._ranks.rank, pid=os.getpid(), node_id=host.node_id))
        self._ranks.by_leader(partial(self._record_start, start, workers))
        history = self._ranks.by_leader(self._catalog.run.history)
        self._start_step, self._total = start.step, history.total_steps(job.steps)
        self._schedule = Schedule(job.config, job.steps, history.extensions)
        self._skipped = history.skipped_steps
        self._extended_at = {extension.at_step for extension in history.extensions}
        self._earlier_ends = self._extended_at & {job.steps, *(one.steps for one in history.extensions)}
        self._cadence = Cadence(job.config, feed.plan.ends_epoch, history, time.time())

        saved = start.checkpoint.manifest.run_state if start.checkpoint else {}
        kept = [one.manifest for one in (*start.older, start.checkpoint) if one]
        scores = [one.eval_loss for one in kept if one.ranked and one.eval_loss is not None]
        self._scoreboard = Scoreboard(job.config.checkpoint, Standing(**saved.get("standing", {})), scores)
        self._guard = Guard(job.config.guard, GuardHistory(**saved.get("guard", {})))

        self._recorder = None
        if self._ranks.leads:
            self._recorder = cleanup.enter_context(
                Recorder(self._catalog.run, writer.attempt, start.step, self._total)
            )
            for warning in [*([] if start.step else job.data.remarks()), *start.warnings]:
                self._recorder.notice(warning, "warning")
        saver = Saver(self._catalog, writer, job.files(), self._recorder, host.reached)
        parent = start.checkpoint.name if start.checkpoint else None
        self._saves = Saves(saver, self._state, prober, self._cadence, host, writer, parent)
        self._stepper = Stepper(self._state, feed, before_update=self._saves.settle)
        cleanup.callback(self._stepper.close)

    def _record_start(self, start: Start, workers: list[Worker]) -> None:
        run, (generation, attempt) = self._catalog.run, self._writer
        name = start.checkpoint.name if start.checkpoint else None
        for checkpoint, cause in start.damaged.items():
            run.append(SetAside(checkpoint=checkpoint, cause=cause), generation)
        run.append(Restored(attempt=attempt, step=start.step, checkpoint=name, workers=workers), generation)
        prune(self._catalog, self._writer, name, lambda phase: self._host.reached(phase, start.step))

    def _is_last(self, step: int) -> bool:
        patience = self._config.eval.patience
        spent = patience is not None and self._scoreboard.standing.evals_since_best >= patience
        return step >= self._total or (spent and step not in self._extended_at)

    def _train(self, step: int) -> StepResult:
        self._host.reached("step", step)
        if step - 1 in self._extended_at:
            self._scoreboard.standing.evals_since_best = 0
        began, lr, scaler = time.perf_counter(), self._schedule.rate(step), self._state.scaler
        row: dict[str, Any] = {"loss_scale": scaler.scale} if scaler.enabled else {}

        def flags() -> tuple[bool, ...]:
            return self._host.wants_pause(), *self._saves.flags()

        result = self._stepper.skip(flags) if step in self._skipped else self._stepper.run(step, lr, flags)
        if not result.updated:
            row["skipped"] = True
        if result.losses and len(result.losses) > 1:
            row["losses"] = result.losses
        self._record(
            step,
            loss=result.loss,
            lr=lr,
            workers=self._ranks.size,
            time=time.time(),
            tokens=result.tokens,
            grad_norm=result.grad_norm,
            seconds=time.perf_counter() - began,
            **row,
        )
        return result

    def _watch(self, step: int, result: StepResult) -> Divergence | None:
        if step in self._skipped or result.scale_overflow or not result.losses:
            return None
        if not result.updated:
            self._notice(f"step {step} has a non-finite gradient, so its update is skipped")
        return self._guard.observe(step, result.loss, result.updated, result.source)

    def _evaluate(self, step: int) -> tuple[Score | None, Verdict]:
        if not (self._cadence.evaluates(step) or step == self._total or step in self._earlier_ends):
            return None, Verdict(ranked=False, enters_best=False)
        began, alive = time.perf_counter(), partial(self._host.reached, "evaluate", step)
        alive()
        score = evaluate(self._state.runner, self._eval_sets, alive)
        by_set = {"eval_losses": score.by_set} if len(score.by_set) > 1 else {}
        self._record(step, eval_loss=score.loss, eval_seconds=time.perf_counter() - began, **by_set)
        return score, self._scoreboard.judge(score.loss)

    def _save(self, step: int, score: Score | None, verdict: Verdict) -> None:
        began = time.perf_counter()
        self._saves.begin(step, score, verdict.ranked, self._scoreboard, self._guard)
        self._record(step, save_seconds=time.perf_counter() - began)

    def _roll_back(self, step: int, divergence: Divergence) -> Outcome:
        self._saves.finish(step)
        self._host.reached("rollback.decided", step)
        decide = partial(record_rollback, self._catalog, self._writer, self._config.guard, divergence)
        rewound = self._ranks.by_leader(decide)
        self._host.reached("rollback.recorded", step)
        self._notice(f"{rewound.cause}; going back to step {rewound.step}, to skip those batches")
        return Outcome("rolled_back", rewound.step, rewound.cause)

    def _finish(self, step: int) -> Outcome:
        self._saves.finish(step)
        NodeCopy(self._catalog.run).discard()
        early = (
            f"no better eval loss in {self._config.eval.patience} evaluations" if step < self._total else ""
        )
        return Outcome("finished", step, early)

    def _record(self, step: int, **fields: Any) -> None:
        if self._recorder:
            self._recorder.step({"step": step, **fields})

    def _notice(self, warning: str) -> None:
        if self._recorder:
            self._recorder.notice(warning, "warning")
