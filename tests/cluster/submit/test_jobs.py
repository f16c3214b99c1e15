"""Real jobs on real Ray nodes, through the Jobs API with its token check on."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

from elastic.cluster.embedded.cluster import LocalCluster
from elastic.cluster.worker.gates import GATES_VARIABLE, Gate
from elastic.reports.status import read_status
from elastic.runs.lease import lease_holder
from elastic.runs.storage import Folder
from elastic.training.local import train_locally
from tests.support.proxy import FaultyProxy
from tests.support.runs import merged, run_of, start_steps, tiny_config, trajectory
from tests.support.s3 import KEY_ID, SECRET
from tests.support.staging import ROOT, eventually

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1800)]

SETTINGS = {"train": {"steps": 16, "global_batch": 4, "exact": True}, "checkpoint": {"every": 4}}
PROGRAMS = Path(sys.executable).parent
PATIENCE = 600
RAYS_OWN_GRACE = 3


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("undisturbed"), **SETTINGS)
    train_locally(config, 1)
    return trajectory(config)


class Command:
    def __init__(self, arguments, folder: Path, log: Path) -> None:
        self._log = log
        with log.open("w") as output:
            command = [PROGRAMS / arguments[0], *map(str, arguments[1:])]
            self.process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def output(self) -> str:
        return self._log.read_text()

    def exits_with(self, code: int) -> str:
        assert self.process.wait(PATIENCE) == code, self.output()
        return self.output()

    def until(self, condition):
        def checked():
            assert self.process.poll() is None, self.output()
            return condition()

        return eventually(checked, PATIENCE)


@pytest.fixture
def start(tmp_path):
    """Starts a command in a project's folder."""
    (tmp_path / "project").mkdir()
    commands = []

    def start(*arguments) -> Command:
        commands.append(Command(arguments, tmp_path / "project", tmp_path / f"{len(commands)}.log"))
        return commands[-1]

    yield start
    for command in commands:
        command.process.kill()
        command.process.wait()


@contextlib.contextmanager
def cluster_of(nodes: int, tmp_path: Path, **environment: str):
    """Each node has a disk of its own, which is wiped with the cluster."""
    disks = tmp_path / "disks"
    environment |= {GATES_VARIABLE: str(tmp_path), "ELASTIC_CACHE_DIR": str(disks / "head")}
    with LocalCluster(dashboard=True, env=environment) as cluster:
        for number in range(nodes):
            cluster.add_node(env={"ELASTIC_CACHE_DIR": str(disks / f"node-{number}")})
        yield cluster
    shutil.rmtree(disks, ignore_errors=True)


def port_of(cluster: LocalCluster) -> int:
    return int(cluster.dashboard_url.rpartition(":")[2])


@pytest.mark.long
def test_submit_outlasts_its_driver_its_head_and_every_disk_on_failing_s3(s3, start, tmp_path, undisturbed):
    config = tiny_config(tmp_path, storage=f"{s3.location}/runs", cluster={"max_workers": 2}, **SETTINGS)
    Folder(s3.location).upload("corpus.txt", config["data"]["train"][0])
    config = merged(config, {"data": {"train": [f"{s3.location}/corpus.txt"]}})
    (tmp_path / "project/run.json").write_text(json.dumps(config))
    run, gate, asked_for_a_head = run_of(config), Gate(tmp_path, "step"), tmp_path / "restart"
    dice = random.Random(0)
    s3.proxy.rule = lambda request: dice.choice([503, "drop", "lose_reply"]) if dice.random() < 0.03 else None

    def hold_once_durable(durable_step: int) -> None:
        submit.until(lambda: gate.held() and read_status(run).durable_step == durable_step)

    # The proxy is the address that outlives a head, as a tunnel or a Kubernetes service would.
    with contextlib.closing(FaultyProxy(0)) as address:
        arguments = ["elastic", "submit", "run.json", "--address", address.url]
        with cluster_of(2, tmp_path) as cluster:
            address.target_port = port_of(cluster)
            gate.close(6)
            submit = start(*arguments, "--restart-head", f"touch {asked_for_a_head}", "--restart-after", 0)
            hold_once_durable(4)
            assert "is held by Ray job elastic-run-" in start(*arguments).exits_with(2)

            # What is submitted again is what was packed, not what is there now.
            (tmp_path / "project/run.json").write_text("edited")
            os.kill(lease_holder(run).pid, signal.SIGKILL)
            gate.close(10, after_attempt=gate.held()[0].attempt)
            hold_once_durable(8)
            assert not list((tmp_path / "disks").glob("node-*/*")), "a worker needs no disk for tokens"
            asked_for_a_head.unlink(missing_ok=True)

        submit.until(asked_for_a_head.exists)
        gate.open()
        with cluster_of(1, tmp_path) as cluster:
            address.target_port = port_of(cluster)
            output = submit.exits_with(0)

    s3.proxy.heal()
    assert s3.proxy.failures > 0
    assert trajectory(config) == undisturbed
    assert start_steps(config) == [0, 4, 8]
    assert [one.reason for one in read_status(run).attempts] == ["start", "driver_lost", "driver_lost"]
    assert output.count("submitted job") == 3 and "signal 9" in output and "finished" in output
    stored = [entry.name for entry in Folder(s3.location).list(recursive=True) if not entry.is_dir]
    everything = b"".join([output.encode(), *Folder(s3.location).read_many(stored)])
    assert any("/logs/" in name for name in stored)
    assert SECRET.encode() not in everything and KEY_ID.encode() not in everything


@pytest.mark.long
def test_a_plain_ray_job_trains_and_both_ways_of_stopping_a_job_save_first(start, tmp_path, undisturbed):
    project, gate = tmp_path / "project", Gate(tmp_path, "step")
    config = tiny_config(tmp_path, **SETTINGS)
    shutil.copy(config["data"]["train"][0], project / "corpus.txt")
    shutil.copytree(ROOT / "jobs", project / "jobs")
    (project / "run.json").write_text(json.dumps(merged(config, {"data": {"train": ["corpus.txt"]}})))
    run = run_of(config)

    with cluster_of(1, tmp_path, PATH=f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}") as cluster:
        address = ["--address", cluster.dashboard_url]
        assert requests.get(f"{cluster.dashboard_url}/api/jobs/").status_code == 401

        gate.close(6)
        options = ["--working-dir", ".", "--runtime-env", "jobs/runtime-env.yaml", "--submission-id", "plain"]
        job = start("ray", "job", "submit", *address, *options, "--", "python", "jobs/train.py", "run.json")
        job.until(gate.held)
        assert "Ray job plain" in read_status(run).driver
        saving = Gate(tmp_path, "save.begin")
        saving.close(6)
        stopping = start("ray", "job", "stop", *address, "plain")
        job.until(saving.held)
        time.sleep(2 * RAYS_OWN_GRACE)  # The slow save that this test is about.
        saving.open()
        stopping.exits_with(0)
        job.exits_with(0)
        assert (read_status(run).state, read_status(run).durable_step) == ("stopped", 6)

        gate.close(10, after_attempt=1)
        first = start("elastic", "submit", "run.json", *address)
        first.until(gate.held)
        first.process.kill()
        attached = start("elastic", "submit", "run.json", *address, "--attach")
        attached.until(lambda: "step" in attached.output())
        attached.process.send_signal(signal.SIGINT)
        assert "submitted job" not in attached.exits_with(3)
        assert (read_status(run).state, read_status(run).durable_step) == ("stopped", 10)

        gate.open()
        refused = start("elastic", "submit", "run.json", "seed=1", *address).exits_with(2)
        assert "seed" in refused.partition("error: ")[2] and refused.count("submitted job") == 1
        start("elastic", "submit", "run.json", *address).exits_with(0)
    assert trajectory(config) == undisturbed
