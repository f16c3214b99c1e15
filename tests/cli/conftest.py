import shutil

import pytest

from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.runs import tiny_config, train_until_killed


@pytest.fixture(scope="session")
def _finished_run(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("finished"), checkpoint={"keep_every": 4})
    train_until_killed(config, 2, Fault("kill", step=8, rank=1))
    train_locally(config)
    return config


@pytest.fixture
def finished(_finished_run, tmp_path):
    """The config of a private copy of a run of 12 steps, which lost a worker and went on with one."""
    shutil.copytree(_finished_run["storage"], tmp_path / "runs")
    return _finished_run | {"storage": str(tmp_path / "runs")}


@pytest.fixture
def location(finished):
    return f"{finished['storage']}/{finished['name']}"
