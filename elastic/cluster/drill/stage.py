"""A local cluster of separate raylets, and the means to hurt it or a driver on it."""

import contextlib
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.cluster.drill.amending import amend
from elastic.cluster.drill.damage import damage_checkpoint, damage_copies
from elastic.cluster.drill.driver_process import DriverProcess
from elastic.cluster.drill.schedule import SLOW_STEPS, TAKE_A_NODE
from elastic.cluster.embedded.cluster import LocalCluster, LocalNode
from elastic.cluster.policy.sizes import largest_size, passes
from elastic.cluster.worker.gates import Arrival
from elastic.config.schema import RunConfig
from elastic.errors import TrainingFailedError
from elastic.runs.events import AttemptBegan, Restored
from elastic.runs.metrics import read_metrics
from elastic.runs.progress import read_waiting
from elastic.runs.run import Run
from elastic.training.faults import DEFECTS, Fault

_GROWTH_SECONDS = 300
_MOVE_SECONDS = 60


class NotNoticedError(TrainingFailedError):
    """The run did not act on a bad machine."""


@dataclass(frozen=True)
class Recovery:
    fault: Fault
    workers_before: int
    workers_after: int
    reasons: list[str]
    """Those of the attempts that it took."""
    steps_lost: int
    seconds_lost: float
    """From the fault until the workers were back at its step."""
    restored_from: str | None = None


class Stage:
    """Each node has room for one worker. The head has none."""

    def __init__(
        self,
        folder: Path,
        nodes: int,
        *,
        worker: Mapping[str, float] | None = None,
        gpus: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._folder = folder
        self._free_gpus = list(gpus)
        self._gpu_of: dict[LocalNode, str] = {}
        self._drivers: list[DriverProcess] = []
        self.nodes: list[LocalNode] = []
        self.cluster = LocalCluster(worker=worker, env=env)
        try:
            for _ in range(nodes):
                self.add_node()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.kill_drivers()
        self.cluster.close()

    def kill_drivers(self) -> None:
        for driver in self._drivers:
            driver.kill()

    def driver(self, config: RunConfig, *, leave_slow_nodes: bool = False) -> DriverProcess:
        # The faults are ours and not the nodes', so a node that is struck twice stays in the run.
        cluster = config.cluster.model_copy(
            update={"avoid_node_for": 0.0, "leave_slow_nodes": leave_slow_nodes}
        )
        config = config.model_copy(update={"cluster": cluster})
        self._drivers.append(DriverProcess(config, self._folder, self.cluster.environment))
        return self._drivers[-1]

    def add_node(self) -> LocalNode:
        gpu = self._free_gpus.pop() if self._free_gpus else None
        node = self.cluster.add_node(env={} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        if gpu is not None:
            self._gpu_of[node] = gpu
        self.nodes.append(node)
        return node

    def remove_node(self, node: LocalNode) -> None:
        node.kill()
        self.nodes.remove(node)
        if node in self._gpu_of:
            self._free_gpus.append(self._gpu_of.pop(node))

    def processes(self) -> list[psutil.Process]:
        return [process for node in self.nodes for process in node.processes()]

    def hold(self, driver: DriverProcess, step: int, after_attempt: int = 0) -> list[Arrival]:
        """Let the run come to the step, and to the size that it will stay at."""
        driver.gate().close(step, after_attempt)
        work = driver.config.train.micro_batches
        best = passes(min(len(self.nodes), largest_size(driver.config.cluster, work)), work)

        def settled() -> list[Arrival] | None:
            held = driver.gate().held()
            if held and passes(len(held), work) > best:
                if time.time() - max(began, held[0].time) > _GROWTH_SECONDS:
                    raise TrainingFailedError(
                        f"the run stayed at {len(held)} workers on {len(self.nodes)} nodes"
                    )
                return None
            return held

        began = time.time()
        return driver.until(settled)

    def strike(self, driver: DriverProcess, fault: Fault) -> Recovery:
        """Returns once the run has recovered, with its workers held where the fault found them."""
        if fault.phase != "step":
            raise ValueError(f"a stage strikes as a step begins, not at {fault.phase}")
        before = self.hold(driver, fault.step)
        victim = before[fault.rank % len(before)]
        node = self.cluster.node(victim.node_id)
        if fault.kind == "corrupt":
            damage_checkpoint(_newest_checkpoint(driver, victim.step))
        began = time.time()
        self._inflict(driver, fault, before, victim)
        if fault.kind in TAKE_A_NODE:
            if node in self.nodes:
                # It stays as it is until the run has left it, so that the run cannot be told any other way.
                driver.until(
                    lambda: driver.run.history().last_attempt > victim.attempt or self._waits(driver)
                )
                self.remove_node(node)
            if len(self.nodes) < driver.config.cluster.min_workers:
                self.add_node()
        # A node that would make no step faster is kept as a spare.
        restarts = fault.kind not in ("add_node", *DEFECTS)
        after = self.hold(driver, victim.step, victim.attempt if restarts else 0)
        return _account(driver.run, fault, before, after, began)

    def _inflict(self, driver: DriverProcess, fault: Fault, held: list[Arrival], victim: Arrival) -> None:
        node = self.cluster.node(victim.node_id)
        match fault.kind:
            case "kill_worker":
                psutil.Process(victim.pid).kill()
            case "corrupt":
                with _holding_the_recovery(driver, victim):
                    damage_copies(self.processes())
            case "kill_node":
                self.remove_node(node)
            case "kill_two":
                psutil.Process(held[(victim.rank + 1) % len(held)].pid).kill()
                self.remove_node(node)
            case "kill_in_recovery":
                with _holding_the_recovery(driver, victim) as recovering:
                    psutil.Process(recovering[-1].pid).kill()
            case "kill_in_copy":
                driver.gate("copy.sealed").close(victim.step)
                self.hold(driver, victim.step + 1)
                psutil.Process(victim.pid).kill()
                driver.gate("copy.sealed").open()
            case "kill_two_nodes":
                # The next rank's node holds the victim's twin. Frozen first, so that both go at one moment.
                both = {node, self.cluster.node(held[(victim.rank + 1) % len(held)].node_id)}
                for one in both:
                    one.freeze()
                for one in both:
                    self.remove_node(one)
                if len(both) > 1:
                    self.add_node()
            case "slow_worker":
                self._slow_down(driver, fault, held, victim)
            case "wrong_arithmetic":
                self._spoil(driver, fault, victim)
            case "freeze":
                psutil.Process(victim.pid).suspend()
                driver.gate().close(victim.step, victim.attempt)
            case "partition":
                node.freeze()
                driver.gate().close(victim.step, victim.attempt)
            case "drain":
                self.cluster.drain(node)
            case "add_node":
                self.add_node()
            case "kill_driver":
                driver.kill()
                _await_end(held)
                driver.start()
            case "amend":
                amend(driver.run, driver.config)
            case "stop":
                driver.signal(signal.SIGTERM)
                driver.wait()
                driver.start(warm=True)

    def _slow_down(self, driver: DriverProcess, fault: Fault, held: list[Arrival], victim: Arrival) -> None:
        """A node that the run can do without is replaced once the run has left it. Any other is mended."""
        cluster = driver.config.cluster
        driver.set_defect(victim.node_id, fault)
        driver.gate().close(victim.step + SLOW_STEPS)
        after = driver.until(driver.gate().held)
        if cluster.leave_slow_nodes and len(held) > 1 and len(self.nodes) > cluster.min_workers:
            deadline = time.monotonic() + _MOVE_SECONDS
            while any(one.node_id == victim.node_id for one in after):
                if time.monotonic() > deadline:
                    raise NotNoticedError(f"the run stayed on the node of rank {victim.rank}, which is slow")
                time.sleep(0.05)
                after = driver.until(driver.gate().held)
            self._replace(victim)
        driver.set_defect(victim.node_id, None)

    def _spoil(self, driver: DriverProcess, fault: Fault, victim: Arrival) -> None:
        """The node is replaced once an audit has named it."""
        driver.set_defect(victim.node_id, fault)
        driver.gate().close(after_attempt=victim.attempt)
        driver.until(lambda: driver.run.history().last_attempt > victim.attempt)
        if victim.node_id not in driver.run.history().wrong_nodes:
            raise NotNoticedError(f"no audit named the node of rank {victim.rank}, which computes wrongly")
        last = driver.until(driver.gate().held)
        self._replace(victim)
        if any(one.node_id == victim.node_id for one in last):  # It was needed to reach the minimum.
            driver.until(lambda: driver.run.history().last_attempt > last[0].attempt)

    def _replace(self, victim: Arrival) -> None:
        self.remove_node(self.cluster.node(victim.node_id))
        self.add_node()

    @staticmethod
    def _waits(driver: DriverProcess) -> bool:
        return "waiting for workers" in (read_waiting(driver.run) or "")


def _await_end(workers: Sequence[Arrival]) -> None:
    """Ray ends them with their driver. Until it has, a new driver would find no room."""
    while any(psutil.pid_exists(one.pid) for one in workers):
        time.sleep(0.05)


@contextlib.contextmanager
def _holding_the_recovery(driver: DriverProcess, victim: Arrival) -> Iterator[list[Arrival]]:
    """Kill the victim, and keep the next attempt's workers from restoring."""
    gate = driver.gate("restore")
    gate.close(after_attempt=victim.attempt)
    psutil.Process(victim.pid).kill()
    yield driver.until(gate.held)
    gate.open()


def _newest_checkpoint(driver: DriverProcess, step: int) -> Checkpoint:
    """Once the save that may be in flight has landed."""
    every, catalog = driver.config.checkpoint.every, Catalog(driver.run)
    due = (step - 1) // every * every if isinstance(every, int) else 0
    return driver.until(lambda: next((one for one in catalog.kept()[:0:-1] if one.step >= due), None))


def _account(run: Run, fault: Fault, before: list[Arrival], after: list[Arrival], began: float) -> Recovery:
    old, events = before[0], run.history().events
    reasons = [
        str(one.reason) for one in events if isinstance(one, AttemptBegan) and one.attempt > old.attempt
    ]
    restores = [one for one in events if isinstance(one, Restored) and one.attempt > old.attempt]
    steps_lost = max(0, old.step - 1 - min((one.step for one in restores), default=old.step))
    if fault.kind in ("drain", "add_node", "stop", "amend"):
        # Without a gate, training would have gone on until the workers were asked to save.
        began = next((row["time"] for row in read_metrics(run) if row["step"] == old.step), began)
    seconds = max(one.time for one in after) - began if reasons else 0.0
    source = restores[0].restored_from if restores else None
    return Recovery(fault, len(before), len(after), reasons, steps_lost, max(0.0, seconds), source)
