"""The loop's host when there is no Ray. Rank 0 keeps the checkpoints."""

import os
import signal
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch.distributed as dist

from elastic.checkpoint.memory.node import Memory
from elastic.checkpoint.offer import Commit, Offer
from elastic.checkpoint.retention import Keeper
from elastic.errors import ConfigError
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.training.defects import Defects
from elastic.training.faults import DEFECTS, Fault
from elastic.training.host import Outcome, Phase
from elastic.training.setup.job import Job


class LocalHost:
    """Follows one rank through the loop, and inflicts the faults. Subclass it to watch or to pause a run."""

    node_id = "local"
    memories: Mapping[str, Memory] = MappingProxyType({})
    """None, since nothing here restarts the workers."""

    def __init__(self, faults: Sequence[Fault] = ()) -> None:
        for fault in faults:
            if fault.kind not in ("kill_worker", "stop", *DEFECTS):
                raise ConfigError(f"the fault {fault.action} needs a cluster; here there are kill and pause")
        self._faults, self._pause = faults, False
        self._defects = Defects()

    def wants_pause(self) -> bool:
        return self._pause

    def wants_handover(self) -> bool:
        return False

    def report(self, commit: Commit) -> None:
        """Told of each commit."""

    def report_slow(self, slowdowns: Mapping[int, float]) -> None:
        """Nothing here moves the workers."""

    def reached(self, phase: Phase, step: int) -> None:
        for fault in self._faults:
            if (fault.phase, fault.step) == (phase, step) and fault.rank == dist.get_rank():
                if fault.kind == "kill_worker":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif fault.kind == "stop":
                    self._pause = True
                else:
                    self._defects.follow(fault)


class _KeepingHost:
    """A `LocalHost` with the duties that Ray's checkpoint manager has on a cluster."""

    def __init__(self, host: LocalHost, run: Run, writer: Writer) -> None:
        self.node_id, self.wants_pause = host.node_id, host.wants_pause
        self.memories, self.wants_handover = host.memories, host.wants_handover
        self._host, self._writer, self.report_slow = host, writer, host.report_slow
        # On other ranks it never begins an attempt, and so does nothing.
        self.keeper = Keeper(run, host.reached)

    def offer(self) -> Offer:
        return self.keeper.begin_attempt(self._writer)

    def report(self, commit: Commit) -> None:
        self.keeper.register(self._writer, commit.name)
        self._host.report(commit)

    def reached(self, phase: Phase, step: int) -> None:
        if phase == "step":
            self.keeper.follow_restore(self._writer)
        elif phase == "snapshot" and not self.wants_pause():
            self.keeper.flush()  # So that the disk never holds one checkpoint more than it must.
        self._host.reached(phase, step)


def run_worker(job: Job, writer: Writer, host: LocalHost) -> Outcome:
    # Here, so that only workers import DeepSpeed, and only once they know their device.
    if dist.get_backend() == "gloo":
        os.environ["DS_ACCELERATOR"] = "cpu"
    from elastic.training.worker import train_worker

    keeping = _KeepingHost(host, Run(job.config.run_location), writer)
    outcome = train_worker(job, writer, keeping)
    if dist.get_rank() == 0:
        keeping.keeper.close()
    return outcome
