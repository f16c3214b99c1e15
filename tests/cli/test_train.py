"""What `elastic train` does without starting Ray. They are marked `ray` because a failure would start it."""

import json
from pathlib import Path

import pytest

import elastic as library
from tests.support.cli import elastic, snapshot, write_config
from tests.support.runs import run_of, tiny_config, write_corpus

pytestmark = pytest.mark.ray


def test_the_same_command_on_a_finished_run_trains_nothing_and_exits_0(finished, location, tmp_path):
    config = write_config(tmp_path, finished)
    before = snapshot(location)
    result = elastic("train", config, "cluster.max_workers=3", "deepspeed.zero_optimization.stage=3")
    assert result.code == 0 and "already finished at step 12" in result.out
    mirrored = snapshot(location)
    assert {path: data for path, data in mirrored.items() if "tensorboard" not in path.parts} == before
    assert library.train(config, quiet=True).state == library.train(finished, quiet=True).state == "finished"
    assert snapshot(location) == mirrored


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.global_batch=28", "train.global_batch was 14, and is now 28"),
        ("model.config.n_layer=2", "model.config.n_layer was 1, and is now 2"),
        ("data.train={other}", "data.train has changed"),
        ("train.steps=24", "elastic extend {location} --steps 24"),
    ],
)
def test_a_changed_batch_model_data_set_or_length_is_refused_by_name(
    finished, location, tmp_path, override, message
):
    before = snapshot(location)
    result = elastic(
        "train", write_config(tmp_path, finished), override.format(other=write_corpus(tmp_path, 99))
    )
    assert result.code == 2 and message.format(location=location) in result.err
    assert snapshot(location) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.setps=5", "unknown key train.setps; did you mean train.steps?"),
        ("task.type=causal", "did you mean causal_lm?"),
        ("data.train=missing.txt", "missing.txt"),
        ("data.train=empty.txt", "empty.txt"),
        ("data.train=ids.jsonl", "999999"),
        ("storage=empty.txt/runs", "cannot write to"),
    ],
)
def test_bad_input_is_exit_2_and_one_message_before_ray_with_nothing_harmed(
    tmp_path, monkeypatch, override, message
):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("ids.jsonl").write_text("".join(json.dumps({"text": [n, 999_999]}) + "\n" for n in range(50)))
    config = write_config(tmp_path, tiny_config(tmp_path))
    before = snapshot(tmp_path)
    result = elastic("train", config, override)
    assert result.code == 2
    assert result.err.startswith("error: ") and result.err.count("\n") == 1 and message in result.err
    # A driver takes the run's lease, which is a file, before it starts Ray.
    assert {path: data for path, data in snapshot(tmp_path).items() if ".tokens" not in path.parts} == before


def test_the_library_raises_typed_errors(tmp_path):
    config = tiny_config(tmp_path)
    with pytest.raises(library.ConfigError, match="did you mean"):
        library.train(config, ["sed=1"])
    with pytest.raises(library.DataError, match=r"missing\.txt"):
        library.train(config, ["data.train=missing.txt"])
    assert run_of(config).record() is None
