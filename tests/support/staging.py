"""Helpers for tests that run real drivers."""

import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import psutil

from elastic.forkserver.client import SERVER_MODULE
from elastic.process_tree import is_alive
from elastic.reports.status import read_status
from elastic.runs.events import Restored

ROOT = Path(__file__).parents[2]


def elastic(*arguments, **options):
    command = [sys.executable, "-m", "elastic", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return value


def attempts(driver):
    return [(one.reason, one.workers, one.start_step) for one in read_status(driver.run).attempts]


def survivors(driver):
    """For each attempt but the first, how many of its workers' processes were in the one before."""
    restores = (event for event in driver.run.history().events if isinstance(event, Restored))
    pids = [{worker.pid for worker in event.workers} for event in restores]
    return [len(before & after) for before, after in pairwise(pids)]


def fork_server_and_forks(worker_pid):
    server = psutil.Process(worker_pid).parent()
    assert SERVER_MODULE in server.cmdline(), "the worker started cold"
    return [server, *server.children(recursive=True)]


def await_no_survivor(processes):
    eventually(lambda: not any(map(is_alive, processes)))
