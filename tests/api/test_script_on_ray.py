"""A real script, with its classes in `__main__`, on real Ray."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import elastic
from elastic.cluster.embedded.cluster import LocalCluster
from elastic.cluster.worker.gates import GATES_VARIABLE, Gate
from tests.support.own_script import write_script
from tests.support.staging import ROOT, eventually

pytestmark = pytest.mark.ray


@contextmanager
def running(folder, library, settings=(), launcher=(), environment=()):
    write_script(project := folder / "project", library)
    command = [*launcher, sys.executable, "train.py", str(folder / "out"), json.dumps(dict(settings))]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), GATES_VARIABLE: str(folder), **dict(environment)}
    with (folder / "output.txt").open("a") as output:
        process = subprocess.Popen(command, cwd=project, env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def hold(folder, process, step, after_attempt=0):
    def held():
        assert process.poll() is None, (folder / "output.txt").read_text()
        return gate.held()

    (gate := Gate(folder, "step")).close(step, after_attempt)
    return eventually(held, 600)


def finish(folder, process):
    Gate(folder, "step").open()
    assert process.wait(600) == 0, (folder / "output.txt").read_text()
    seen, figures = json.loads((folder / "out" / "result.json").read_text())
    assert seen == [1, 2, 3, 4, 5, 6, 7, 8]
    return figures


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    with running(folder, "transformers") as process:
        return pytest.approx(finish(folder, process), abs=1e-5)


@pytest.mark.long
def test_with_only_the_import_changed_it_survives_a_killed_worker_and_a_killed_script(tmp_path, expected):
    with running(tmp_path, "elastic") as process:
        (worker,) = hold(tmp_path, process, 4)
        os.kill(worker.pid, signal.SIGKILL)
        hold(tmp_path, process, 7, worker.attempt)
    with running(tmp_path, "elastic") as process:
        assert finish(tmp_path, process) == expected
    attempts = elastic.read_status(elastic.Run(tmp_path / "out" / "_elastic" / "out")).attempts
    assert [one.reason for one in attempts] == ["start", "worker_lost", "driver_lost"]
    assert attempts[2].start_step >= 4
    assert "{'loss': " in (tmp_path / "output.txt").read_text()


@pytest.mark.long
def test_as_a_ray_job_it_uses_the_cluster_and_outlives_a_node(tmp_path, expected):
    settings = {"elastic": {"cluster.max_workers": 2, "train.global_batch": 4}}
    with LocalCluster(dashboard=True, env={GATES_VARIABLE: str(tmp_path)}) as cluster:
        cluster.add_node()
        cluster.add_node()
        ray = Path(sys.executable).with_name("ray")
        submit = [ray, "job", "submit", "--address", cluster.dashboard_url, "--working-dir", ".", "--"]
        environment = cluster.environment | {"RAY_ADDRESS": cluster.dashboard_url}
        with running(tmp_path, "elastic", settings, submit, environment) as process:
            _, second = hold(tmp_path, process, 4)
            cluster.node(second.node_id).kill()
            assert finish(tmp_path, process) == expected
    attempts = elastic.read_status(elastic.Run(tmp_path / "out" / "_elastic" / "out")).attempts
    assert (attempts[0].workers, attempts[-1].workers) == (2, 1)
