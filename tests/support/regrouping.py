"""Workers that go from attempt to attempt in their own processes, with no Ray."""

import contextlib
import pickle
import threading
import traceback
import uuid
from functools import partial
from multiprocessing import Pipe

import psutil
import torch.distributed as dist

from elastic.forkserver import call
from elastic.ranks import COLLECTIVE_TIMEOUT
from elastic.training.driver import driving
from elastic.training.local import LocalHost, processes
from elastic.training.local.host import run_worker
from elastic.training.regroup import NotReusableError, WorkerProcess


class _Host(LocalHost):
    """Tells the test when it comes to the point that the test is waiting for."""

    def __init__(self, process, pipe, point):
        super().__init__()
        self._process, self._pipe, self._point = process, pipe, point

    def reached(self, phase, step):
        self._process.check()
        if (phase, step) == self._point:
            self._pipe.send("arrived")
            threading.Event().wait()


def _serve(pipe, _lifeline):
    process, ended = WorkerProcess(), []

    def train(job, writer, store, rank, size, point):
        try:
            dist.init_process_group("gloo", store, COLLECTIVE_TIMEOUT, rank=rank, world_size=size)
            ended.append(run_worker(pickle.loads(job), writer, _Host(process, pipe, point)).kind)
        except Exception:
            ended.append(traceback.format_exc())
            if point:
                pipe.send(ended[-1])

    while True:
        match pipe.recv():
            case ("train", *arguments):
                thread = threading.Thread(target=train, args=arguments, daemon=True)
                thread.start()
            case ("join",):
                thread.join()
                pipe.send(ended[-1])
            case ("leave", seconds):
                try:
                    process.leave_attempt(thread, seconds)
                    me = psutil.Process()
                    pipe.send(
                        {"memory": me.memory_info().rss, "files": me.num_fds(), "threads": me.num_threads()}
                    )
                except NotReusableError as error:
                    pipe.send(str(error))


class Worker:
    def __init__(self, stack):
        self._life = stack.enter_context(contextlib.ExitStack())
        environment = processes._environment(0, 1)
        lifeline = self._life.enter_context(processes._process(processes._live_pool(), environment))
        self.pipe, theirs = Pipe()
        with theirs:
            call.send(lifeline, partial(_serve, theirs))

    def ask(self, *question):
        self.pipe.send(question)
        return self.pipe.recv()

    def leave(self, seconds=60):
        """What the process holds once it is at rest, or why it cannot be used again."""
        return self.ask("leave", seconds)

    def kill(self):
        self._life.close()


class Regrouping:
    """Stands where the driver would."""

    def __init__(self, stack, job, folder):
        self._stack, self._folder = stack, folder
        self._driver = stack.enter_context(driving(job))

    def newcomer(self):
        return Worker(self._stack)

    def begin(self, workers, stuck=None, at=None):
        """Returns once the worker `stuck` has come to the phase and step `at`, where it stays."""
        driver, store = self._driver, f"file://{self._folder}/{uuid.uuid4().hex}"
        writer = driver.begin_attempt(len(workers), driver.first_reason())
        for rank, worker in enumerate(workers):
            point = at if worker is stuck else None
            worker.pipe.send(("train", pickle.dumps(driver.job), writer, store, rank, len(workers), point))
        if stuck:
            answer = stuck.pipe.recv()
            assert answer == "arrived", answer

    def finish(self, workers):
        self.begin(workers)
        assert [worker.ask("join") for worker in workers] == ["finished"] * len(workers)
