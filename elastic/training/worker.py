"""One rank's part in one attempt: build the state, fill it, and put the loop together."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.node_copy import NodeCopy
from elastic.checkpoint.save import AsyncSaver
from elastic.config.doubts import doubts
from elastic.config.tracking import TrackingConfig
from elastic.data.plan import SampleRef
from elastic.ranks import Ranks
from elastic.runs.recorder import Recorder
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.tasks.base import Task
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
from elastic.training.resume.checkpointer import Checkpointer
from elastic.training.resume.copies import Copies
from elastic.training.resume.crossing import Crossing
from elastic.training.resume.from_memory import MemoryRestorer
from elastic.training.resume.probe import Prober
from elastic.training.resume.restore import Restorer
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
    config, run = job.config, Run(job.config.run_location)
    device = claim_device(config.train, offloads=offloads_optimizer(config))
    ranks, catalog, task = Ranks.everyone(), Catalog(run), job.task()
    feed, state = job.feed(task), TrainingState(task, ranks, device)
    runner = MicroBatchRunner(task, state.model, state.engine.module, ranks, device)
    score_references(task, job.data, state, runner, ranks, partial(host.reached, "reference", 0))
    evaluate = job.evaluation(task, runner, ranks)
    prober = Prober(Evaluator(task, runner, ranks), task.shorten(feed.sample(SampleRef(0, 0, 0))), device)

    host.reached("restore", 0)
    crossing = Crossing(job.course, job.stage)
    restorer = Restorer(
        config, state, prober, catalog, ranks, MemoryRestorer(state, run, host, ranks), crossing
    )
    offer = ranks.by_leader(host.offer)
    start = restorer.restore(offer)
    nodes = restorer.record(start, writer, host.node_id)
    if not crossing.reaches(start.step):
        return Outcome("amended", start.step)
    history = ranks.by_leader(run.history)
    timeline = job.timeline(history)
    cadence = Cadence(config, feed.plan.ends_epoch, history, time.time())
    run_state = RunState(crossing.run_state(start.step, start.run_state))
    scoreboard = Scoreboard(
        config.checkpoint, run_state.part("standing", Standing), start.scores, config.eval.metric
    )
    guard = Guard(config.guard, run_state.part("guard", GuardHistory))
    trail = Trail.resume(config.audit_every, run_state, offer.steps(but=start.damaged), history)

    warnings = [*(job.data.stand_ins if start.step else job.data.remarks()), *start.warnings]
    warnings += [] if start.step else doubts(config, timeline.total, job.steps_per_epoch)
    with _recording(ranks, run, writer, start.step, timeline.total, warnings) as recorder:
        callbacks = CallbackRunner(job.callbacks, run_state, ranks, recorder)
        saver = AsyncSaver(catalog, writer, job.files(), recorder, host.reached)
        copies = Copies(
            config.checkpoint.copy_every,
            state,
            cadence,
            host,
            writer.attempt,
            recorder,
            start.step,
            restorer.memory.release,
        )
        checkpointer = Checkpointer(
            saver,
            copies,
            state,
            run_state,
            guard,
            trail,
            prober,
            cadence,
            config.checkpoint,
            host,
            writer,
            start.name,
            callbacks.after_save,
            crossing.period,
        )
        with closing(copies), closing(Prefetcher(task, feed, ranks, device)) as inputs:
            restorer.catch_up(start, checkpointer, recorder)
            place = (start.step, timeline.total, job.steps_per_epoch, ranks.rank, ranks.size)
            callbacks.start(Context(*place, task, state.model, partial(host.reached, "evaluate")))
            if job.scores_start(history, start.step):
                score_start(
                    evaluate, partial(host.reached, "evaluate", start.step), run, start.step, recorder
                )
            stepper = Stepper(task, state, runner, inputs, ranks, before_update=checkpointer.settle)
            outcome = Loop(
                host=host,
                ranks=ranks,
                timeline=timeline,
                cadence=cadence,
                stepper=stepper,
                audits=build_auditor(config, state, stepper, trail, guard, ranks, nodes, host, recorder),
                pace=PaceReport(nodes, recorder, host.report_slow),
                around_step=_profiler(config.tracking, run, writer, ranks).around,
                utilisation=_utilisation(task, state, ranks),
                evaluate=evaluate,
                scoreboard=scoreboard,
                patience=config.eval.patience,
                guard=guard,
                record_rollback=partial(record_rollback, catalog, writer, config.guard),
                record_mismatch=partial(record_mismatch, catalog, writer, trail, nodes),
                checkpointer=checkpointer,
                callbacks=callbacks,
                recorder=recorder,
            ).run(start.step)
            copies.finish()
        callbacks.end(outcome)
    if outcome.kind == "finished":
        NodeCopy(run).discard()
    return outcome


def _profiler(tracking: TrackingConfig, run: Run, writer: Writer, ranks: Ranks) -> Profiler:
    steps = tracking.profile_steps if ranks.rank in tracking.profile_ranks else []
    return Profiler(steps, run.folder / "traces", writer.attempt, ranks.rank)


def _utilisation(task: Task, state: TrainingState, ranks: Ranks) -> Utilisation:
    weights, config = [*state.engine.masters, *state.engine.frozen], task.config
    return Utilisation(
        flops_per_token(state.model, weights, task.model_config, config.data.seq_len),
        peak_flops(ranks.device, config.tracking.peak_tflops, ranks.size),
    )


@contextmanager
def _recording(
    ranks: Ranks, run: Run, writer: Writer, step: int, total: int, warnings: Sequence[str]
) -> Iterator[Recorder | None]:
    if not ranks.leads:
        yield None
        return
    with Recorder(run, writer.attempt, step, total) as recorder:
        for warning in warnings:
            recorder.notice(warning, "warning")
        yield recorder
