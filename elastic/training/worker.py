"""One rank's part in one attempt: build the state, fill it, and put the loop together."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.node_copy import NodeCopy
from elastic.checkpoint.offer import Offer
from elastic.checkpoint.save import AsyncSaver
from elastic.config.doubts import doubts
from elastic.data.plan import SampleRef
from elastic.ranks import Ranks
from elastic.runs.history import History
from elastic.runs.recorder import Recorder
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.training.audit.assembly import build_auditor
from elastic.training.audit.going_back import record_mismatch
from elastic.training.audit.trail import Trail
from elastic.training.callbacks import CallbackRunner, Context
from elastic.training.host import Host, Outcome
from elastic.training.loop import Loop
from elastic.training.policy.cadence import Cadence
from elastic.training.policy.guard import Guard, GuardHistory
from elastic.training.policy.rollback import record_rollback
from elastic.training.policy.scores import Scoreboard, Standing
from elastic.training.policy.stragglers import PaceReport
from elastic.training.policy.timeline import Timeline
from elastic.training.resume.checkpointer import Checkpointer
from elastic.training.resume.copies import Copies
from elastic.training.resume.crossing import Crossing
from elastic.training.resume.from_memory import MemoryRestorer
from elastic.training.resume.probe import Prober
from elastic.training.resume.restore import Restorer, Start
from elastic.training.run_state import RunState
from elastic.training.setup.device import claim_device, offloads_optimizer
from elastic.training.setup.initial_score import score_start
from elastic.training.setup.job import Job
from elastic.training.setup.reference import score_references
from elastic.training.state import TrainingState
from elastic.training.step.evaluation import Evaluator
from elastic.training.step.passes import MicroBatchRunner
from elastic.training.step.prefetch import Prefetcher
from elastic.training.step.profiling import Profiler
from elastic.training.step.stepper import Stepper
from elastic.training.step.utilisation import Utilisation, flops_per_token, peak_flops


def train_worker(job: Job, writer: Writer, host: Host) -> Outcome:
    host.reached("start", 0)
    worker = _Worker(job, writer, host)
    host.reached("restore", 0)
    offer = worker.ranks.by_leader(host.offer)
    start = worker.restorer.restore(offer)
    nodes = worker.restorer.record(start, writer, host.node_id)
    if not worker.crossing.reaches(start.step):
        return Outcome("amended", start.step)
    outcome = worker.train(start, worker.policies(start, offer), nodes)
    if outcome.kind == "finished":
        NodeCopy(worker.run).discard()
    return outcome


@dataclass(frozen=True)
class _Policies:
    """What decides the run's course, as it stood at the step that the attempt starts from."""

    history: History
    run_state: RunState
    timeline: Timeline
    cadence: Cadence
    scoreboard: Scoreboard
    guard: Guard
    trail: Trail


class _Worker:
    """It is made with the parts that are the same wherever the attempt starts."""

    def __init__(self, job: Job, writer: Writer, host: Host) -> None:
        self.job, self.writer, self.host = job, writer, host
        self.config = config = job.config
        self.run = Run(config.run_location)
        self.catalog = Catalog(self.run)
        self.device = device = claim_device(config.train, offloads=offloads_optimizer(config))
        self.ranks = ranks = Ranks.everyone()
        self.task = task = job.task()
        self.feed = job.feed(task)
        self.state = state = TrainingState(task, ranks, device)
        self.runner = runner = MicroBatchRunner(task, state.model, state.engine.module, ranks, device)
        score_references(task, job.data, state, runner, ranks, partial(host.reached, "reference", 0))
        self.evaluate = job.evaluation(task, runner, ranks)
        first_sample = task.shorten(self.feed.sample(SampleRef(0, 0, 0)))
        self.prober = Prober(Evaluator(task, runner, ranks), first_sample, device)
        self.crossing = Crossing(job.course, job.stage)
        memory = MemoryRestorer(state, self.run, host, ranks)
        self.restorer = Restorer(config, state, self.prober, self.catalog, ranks, memory, self.crossing)

    def policies(self, start: Start, offer: Offer) -> _Policies:
        config, history = self.config, self.ranks.by_leader(self.run.history)
        run_state = RunState(self.crossing.run_state(start.step, start.run_state))
        standing = run_state.part("standing", Standing)
        checkpoints = offer.steps(but=start.damaged) + ([start.owed_step] if start.owed_step else [])
        return _Policies(
            history=history,
            run_state=run_state,
            timeline=self.job.timeline(history),
            cadence=Cadence(config, self.feed.plan.ends_epoch, history, time.time()),
            scoreboard=Scoreboard(config.checkpoint, standing, start.scores, config.eval.metric),
            guard=Guard(config.guard, run_state.part("guard", GuardHistory)),
            trail=Trail.resume(config.audit_every, run_state, checkpoints, history),
        )

    def train(self, start: Start, policies: _Policies, nodes: list[str]) -> Outcome:
        job, ranks, total = self.job, self.ranks, policies.timeline.total
        evaluating = partial(self.host.reached, "evaluate")
        with self._recording(start, total) as recorder:
            callbacks = CallbackRunner(job.callbacks, policies.run_state, ranks, recorder)
            checkpointer = self._checkpointer(start, policies, callbacks, recorder)
            with (
                closing(checkpointer.copies) as copies,
                closing(Prefetcher(self.task, self.feed, ranks, self.device)) as inputs,
            ):
                self.restorer.catch_up(start, checkpointer, recorder)
                place = (start.step, total, job.steps_per_epoch, ranks.rank, ranks.size)
                callbacks.start(Context(*place, self.task, self.state.model, evaluating))
                if job.scores_start(policies.history, start.step):
                    score_start(
                        self.evaluate, partial(evaluating, start.step), self.run, start.step, recorder
                    )
                outcome = self._loop(policies, nodes, inputs, checkpointer, callbacks, recorder).run(
                    start.step
                )
                copies.finish()
            callbacks.end(outcome)
        return outcome

    @contextmanager
    def _recording(self, start: Start, total: int) -> Iterator[Recorder | None]:
        if not self.ranks.leads:
            yield None
            return
        job = self.job
        warnings = [*(job.data.stand_ins if start.step else job.data.remarks()), *start.warnings]
        warnings += [] if start.step else doubts(self.config, total, job.steps_per_epoch)
        with Recorder(self.run, self.writer.attempt, start.step, total) as recorder:
            for warning in warnings:
                recorder.notice(warning, "warning")
            yield recorder

    def _checkpointer(
        self, start: Start, policies: _Policies, callbacks: CallbackRunner, recorder: Recorder | None
    ) -> Checkpointer:
        policy, host, writer = self.config.checkpoint, self.host, self.writer
        return Checkpointer(
            saver=AsyncSaver(self.catalog, writer, self.job.files(), recorder, host.reached),
            copies=Copies(
                policy.copy_every,
                self.state,
                policies.cadence,
                host,
                writer.attempt,
                recorder,
                start.step,
                self.restorer.memory.release,
            ),
            state=self.state,
            run_state=policies.run_state,
            guard=policies.guard,
            trail=policies.trail,
            prober=self.prober,
            cadence=policies.cadence,
            policy=policy,
            host=host,
            writer=writer,
            parent=start.name,
            on_commit=callbacks.after_save,
            period=self.crossing.period,
        )

    def _loop(
        self,
        policies: _Policies,
        nodes: list[str],
        inputs: Prefetcher,
        checkpointer: Checkpointer,
        callbacks: CallbackRunner,
        recorder: Recorder | None,
    ) -> Loop:
        config, state, ranks, host = self.config, self.state, self.ranks, self.host
        trail, guard = policies.trail, policies.guard
        stepper = Stepper(self.task, state, self.runner, inputs, ranks, before_update=checkpointer.settle)
        return Loop(
            host=host,
            ranks=ranks,
            timeline=policies.timeline,
            cadence=policies.cadence,
            stepper=stepper,
            audits=build_auditor(config, state, stepper, trail, guard, ranks, nodes, host, recorder),
            pace=PaceReport(nodes, recorder, host.report_slow),
            around_step=self._profiler().around,
            utilisation=self._utilisation(),
            evaluate=self.evaluate,
            scoreboard=policies.scoreboard,
            patience=config.eval.patience,
            guard=guard,
            record_rollback=partial(record_rollback, self.catalog, self.writer, config.guard),
            record_mismatch=partial(record_mismatch, self.catalog, self.writer, trail, nodes),
            checkpointer=checkpointer,
            callbacks=callbacks,
            recorder=recorder,
        )

    def _profiler(self) -> Profiler:
        tracking, rank = self.config.tracking, self.ranks.rank
        steps = tracking.profile_steps if rank in tracking.profile_ranks else []
        return Profiler(steps, self.run.folder / "traces", self.writer.attempt, rank)

    def _utilisation(self) -> Utilisation:
        state, config = self.state, self.task.config
        weights = [*state.engine.masters, *state.engine.frozen]
        return Utilisation(
            flops_per_token(state.model, weights, self.task.model_config, config.data.seq_len),
            peak_flops(self.ranks.device, config.tracking.peak_tflops, self.ranks.size),
        )
