import shutil

import pytest

from elastic.operations.locate import config_of
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.cli import elastic, write_config
from tests.support.runs import merged, tiny_config


@pytest.mark.parametrize(
    "command", ["status --json", "metrics", "checkpoints --json", "batch --step 2", "stop", "eval --json"]
)
def test_a_config_stands_for_its_run(command, finished, location, tmp_path):
    name, *options = command.split()
    by_config = elastic(name, write_config(tmp_path, finished), *options)
    assert by_config.code == 0 and by_config.out
    assert by_config.out == elastic(name, location, *options).out


def test_a_config_whose_run_has_not_begun_says_where_it_looked(tmp_path):
    result = elastic("status", write_config(tmp_path, tiny_config(tmp_path)))
    assert result.code == 2 and f"there is no run at {tmp_path}/runs/run" in result.err
    assert "cannot read" in elastic("status", tmp_path / "absent.yaml").err
    assert "there is no run at" in elastic("train", tmp_path).err


def test_a_run_stands_for_the_config_that_it_last_trained_with_wherever_it_is_moved(tmp_path):
    config = tiny_config(tmp_path)
    train_locally(config, faults=[Fault("pause", step=1)])
    train_locally(merged(config, {"checkpoint": {"keep_last": 5}}), faults=[Fault("pause", step=2)])
    moved = shutil.move(tmp_path / "runs", tmp_path / "elsewhere")
    shutil.move(moved / "run", moved / "renamed.yaml")

    stored = config_of(moved / "renamed.yaml", ["checkpoint.every=7"])

    assert (stored.checkpoint.keep_last, stored.checkpoint.every) == (5, 7)
    assert stored.run_location == str(moved / "renamed.yaml")
    assert train_locally(stored, faults=[Fault("pause", step=3)]).step == 3
