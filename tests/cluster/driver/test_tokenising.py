"""Real drivers that tokenise on a cluster of separate raylets."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from elastic.cluster.drill.stage import Stage
from elastic.config.load import load_config
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from tests.support.data import paged_files
from tests.support.runs import run_of, tiny_config, trajectory
from tests.support.staging import ROOT, await_no_survivor

pytestmark = pytest.mark.ray

FILES = 8


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with contextlib.closing(Stage(tmp_path, 2)) as stage:
        yield stage


def test_a_lost_node_and_a_killed_driver_cost_only_the_shards_in_flight(stage, tmp_path):
    (data := tmp_path / "data").mkdir()
    (notes := tmp_path / "notes").mkdir()
    for number in range(FILES):
        (data / f"{number}.txt").write_text("".join(f"{number} {n} {'x' * 100_000}\n" for n in range(11)))
    config = tiny_config(
        tmp_path,
        task={"type": "tests.support.noting_task:Noting", "notes": str(notes)},
        data={"train": [str(data)]},
        train={"steps": 1},
    )

    def begun():
        """The file and the process of each shard that has been begun."""
        return [tuple(map(int, path.stem.split("-"))) for path in notes.glob("*.begun")]

    def allow(*numbers):
        for number in numbers:
            (notes / f"{number}.allowed").touch()

    def committed():
        return len(list(Path(config["storage"]).glob(".tokens/shards/*.json")))

    allow(0, 1)
    driver = stage.driver(load_config(config)).start(warm=True)
    driver.until(lambda: committed() == 2 and len(begun()) == 4)
    in_flight = {number: pid for number, pid in begun() if number > 1}
    assert len(set(in_flight.values())) == 2 and driver.process.pid not in in_flight.values()

    stage.remove_node(stage.nodes[0])
    (lost,) = (number for number, pid in in_flight.items() if not psutil.pid_exists(pid))
    stage.add_node()
    allow(*range(FILES - 1))
    driver.until(lambda: committed() == FILES - 1 and FILES - 1 in dict(begun()))
    last = psutil.Process(dict(begun())[FILES - 1])
    driver.kill()
    await_no_survivor([last])
    allow(FILES - 1)
    assert driver.start(warm=True).wait() == 0, driver.output()

    numbers = [number for number, _ in begun()]
    assert {number for number in numbers if numbers.count(number) > 1} == {lost, FILES - 1}
    assert "Tokenising data.train" in driver.output()
    alone = prepare(load_config(config | {"storage": str(tmp_path / "alone"), "task": {"type": "causal_lm"}}))
    stored = json.loads(run_of(config).folder.read("job.json"))["data"]
    assert stored["train"][0]["fingerprint"] == alone.data.train[0].fingerprint


@pytest.mark.long
def test_what_no_node_can_reach_is_done_by_the_driver_and_an_error_arrives_as_itself(stage, tmp_path):
    script = """
import os, sys
from dataclasses import dataclass
from elastic.cluster.driver.connection import joined
from elastic.cluster.driver.tokenising import ClusterWorkers
from elastic.cluster.worker.shipping import pack
from elastic.errors import DataError

@dataclass
class Job:
    is_shared: bool
    def is_in_reach(self):
        return self.is_shared

def is_on_a_node(job, driver=os.getpid()):
    return driver not in (os.getpid(), os.getppid())

def refuse(job):
    raise DataError("a bad row")

workers = ClusterWorkers(sys.argv[1], pack("causal_lm"), print)
with joined(lambda line: None):
    print(sorted(filter(None, workers(is_on_a_node, [Job(True)] * 2))))
    print(sorted(filter(None, workers(is_on_a_node, [Job(False)] * 3))))
    for function in (refuse, lambda job: os._exit(1)):
        try:
            list(workers(function, [Job(True)]))
        except DataError as error:
            print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, str(tmp_path / "runs")],
        env=os.environ | stage.cluster.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    shared, warning, unshared, error, deaths = done.stdout.splitlines()
    assert shared == "[(0, True), (1, True)]"
    assert "does not share the data files" in warning
    assert unshared == "[(0, False), (1, False), (2, False)]"
    assert error == "a bad row"
    assert deaths.startswith("a task died 8 times")


@pytest.mark.long
def test_tokens_harmed_under_a_live_driver_are_made_again_or_else_named(stage, tmp_path):
    settings = {"train": {"steps": 9, "exact": True}, "checkpoint": {"every": 1}}
    undisturbed, config = tiny_config(tmp_path / "other", **settings), tiny_config(tmp_path, **settings)
    train_locally(undisturbed)
    driver, tokens = stage.driver(load_config(config)).start(warm=True), tmp_path / "runs/.tokens"

    def zero_a_block():
        path = max(paged_files(tokens.parent), key=lambda path: path.stat().st_size)
        with path.open("r+b") as file:
            file.write(bytes(4096))
        return path

    attempt = 0
    for step, harm in ((3, zero_a_block), (5, partial(shutil.rmtree, tokens))):
        (worker,) = stage.hold(driver, step, attempt)
        harm()
        psutil.Process(worker.pid).kill()
        attempt = worker.attempt

    (worker,) = stage.hold(driver, 7, attempt)
    corpus = Path(config["data"]["train"][0])
    away, damaged = corpus.rename(tmp_path / "away.txt"), zero_a_block()
    before = paged_files(tokens.parent)
    psutil.Process(worker.pid).kill()
    assert driver.wait() == 2
    assert f"{damaged} is damaged or missing, and it cannot be made again" in driver.last_words()
    assert paged_files(tokens.parent) == before

    away.rename(corpus)
    train_locally(config)
    assert trajectory(config) == trajectory(undisturbed)
