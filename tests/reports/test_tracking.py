"""Each mirror is read back with its own tool's reader."""

import json
import math
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from elastic.errors import ConfigError
from elastic.reports.tracking import Trackers, tensorboard
from elastic.reports.tracking.tensorboard import TensorBoardMirror
from elastic.reports.tracking.wandb import WandbMirror
from elastic.runs.events import Rewound
from elastic.runs.run import Run
from tests.support.configs import minimal_config
from tests.support.records import attempt, held_run, record_steps


@pytest.fixture
def config(tmp_path):
    return minimal_config(f"storage={tmp_path}")


def in_tensorboard(run, tag="train/loss"):
    """Every stored value, with none of the purging by which TensorBoard would hide a duplicate."""
    files = sorted((run.folder.local_path / "tensorboard").iterdir())
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [
        (event.step, one.simple_value) for event in events for one in event.summary.value if one.tag == tag
    ]


def losses(*spans):
    return [(step, loss) for first, last, loss in spans for step in range(first, last + 1)]


@pytest.mark.parametrize("new_driver", [False, True])
@pytest.mark.parametrize("restored", [0, 3, 5, 11, 12])
def test_tensorboard_holds_one_value_a_step_across_a_restart(config, monkeypatch, restored, new_driver):
    monkeypatch.setattr(tensorboard, "STEPS_PER_FILE", 5)
    with held_run(config) as (run, generation):
        mirror = TensorBoardMirror(run)
        with attempt(run, generation, 0) as recorder:
            for steps in (range(1, 4), range(4, 13)):
                record_steps(recorder, steps, loss=2.0)
                mirror.sync(last=False)
        mirror = TensorBoardMirror(run) if new_driver else mirror
        with attempt(run, generation, restored) as recorder:
            mirror.sync(last=False)
            assert len(in_tensorboard(run)) <= restored
            record_steps(recorder, range(restored + 1, 18), loss=1.0)
        mirror.sync(last=True)
    assert in_tensorboard(run) == losses((1, restored, 2.0), (restored + 1, 17, 1.0))


def test_a_running_tensorboard_sees_new_steps_a_late_eval_loss_and_divergence(config):
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        mirror = TensorBoardMirror(run)
        record_steps(recorder, range(1, 4))
        mirror.sync(last=False)
        running = EventAccumulator(str(run.folder.local_path / "tensorboard")).Reload()
        recorder.step({"step": 3, "eval_loss": 2.5})
        record_steps(recorder, [4], loss=math.inf)
        mirror.sync(last=True)
    running.Reload()
    assert [(one.step, one.value) for one in running.Scalars("eval/loss")] == [(3, 2.5)]
    assert [math.isnan(one.value) for one in running.Scalars("train/loss")] == [False, False, False, True]


def test_tensorboard_marks_an_amendment_and_has_its_values_as_text(config):
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, range(1, 4))
        recorder.step({"step": 3, "amended": {"optimizer.lr": 0.5}})
    TensorBoardMirror(run).sync(last=True)
    (text,) = (
        EventAccumulator(str(run.folder.local_path / "tensorboard"))
        .Reload()
        .Tensors("run/amendment/text_summary")
    )
    assert (text.step, text.tensor_proto.string_val) == (3, [b"    optimizer.lr=0.5"])
    assert in_tensorboard(run, "run/amended") == [(3, 1)]


def test_a_file_torn_by_a_kill_is_completed(config):
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, range(1, 9))
        TensorBoardMirror(run).sync(last=True)
        (file,) = (run.folder.local_path / "tensorboard").iterdir()
        file.write_bytes(file.read_bytes()[:-200])
        TensorBoardMirror(run).sync(last=True)
    assert in_tensorboard(run) == losses((1, 8, 2.0))


def test_a_tracker_that_fails_warns_and_raises_nothing(config):
    warnings = []
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, [1])
        run.folder.write("tensorboard", b"a file is in the way")
        trackers = Trackers(config, warnings.append)
        trackers.start(run)
        trackers.close()
    assert len(warnings) == 1 and warnings[0].startswith("TensorBoard is behind")


def test_a_driver_that_has_been_replaced_leaves_the_mirror_alone(config):
    trackers = Trackers(config, pytest.fail)
    with held_run(config) as (run, _):
        trackers.start(run)
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, [1])
        trackers.close()
    assert not (run.folder / "tensorboard").list()


def test_asking_for_wandb_without_the_package_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match="pip install wandb"):
        Trackers(minimal_config("tracking.wandb=true"), print)


def in_wandb(run):
    """The losses of each offline run, by its name."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = {}
    for file in sorted((run.folder.local_path / "wandb").glob("offline-run-*/*.wandb")):
        records = [Record.FromString(data) for data in _log_records(file.read_bytes())]
        (name,) = {record.run.display_name for record in records if record.HasField("run")}
        assert name not in found
        found[name] = [
            (record.history.step.num, json.loads(item.value_json))
            for record in records
            for item in record.history.item
            if "train/loss" in (item.key, *item.nested_key)
        ]
    return found


def _log_records(data):
    """A `.wandb` file is a 7-byte header, then a LevelDB log: 32 KiB blocks of fragments."""
    position, record = 7, b""
    while position + 7 <= len(data):
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if -position % 32768 < 7:
            position += -position % 32768
        if kind in (1, 4):
            yield record
            record = b""


@pytest.fixture
def _wandb_home(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


@pytest.mark.ray  # W&B starts a service of its own, which must have no network to find.
def test_offline_wandb_is_one_run_across_restarts_and_a_new_one_after_a_rewind(tmp_path, _wandb_home):
    config = minimal_config(f"storage={tmp_path}", "tracking.wandb.mode=offline")
    with held_run(config) as (run, generation):
        mirror = WandbMirror(run, config)
        for start, end in [(0, 7), (4, 9)]:
            with attempt(run, generation, start) as recorder:
                record_steps(recorder, range(start + 1, end + 1))
            mirror.sync(last=end == 9)
    assert in_wandb(run) == {"demo": losses((1, 9, 2.0))}

    with held_run(config) as (run, generation):
        mirror = WandbMirror(run, config)
        with attempt(run, generation, 8) as recorder:
            record_steps(recorder, range(9, 14))
        mirror.sync(last=False)
        run.append(Rewound(attempt=3, step=8), generation)
        with attempt(run, generation, 8, "rollback") as recorder:
            record_steps(recorder, range(9, 11), loss=1.0)
            recorder.step({"step": 10, "amended": {"optimizer.lr": 0.5}})
        mirror.sync(last=True)
    written = b"".join(
        file.read_bytes() for file in (run.folder.local_path / "wandb").glob("offline-*/*.wandb")
    )
    assert b"amended_after_step_9" in written
    assert in_wandb(run) == {"demo": losses((1, 12, 2.0)), "demo-rewind-1": losses((1, 8, 2.0), (9, 10, 1.0))}


@pytest.mark.ray
def test_both_mirrors_are_one_run_in_object_storage_across_drivers(s3, tmp_path, _wandb_home):
    config = minimal_config(f"storage={s3.location}", "tracking.wandb.mode=offline")
    for start, end in [(0, 7), (4, 9)]:
        with held_run(config) as (run, generation):
            trackers = Trackers(config, pytest.fail)
            trackers.start(run)
            with attempt(run, generation, start) as recorder:
                record_steps(recorder, range(start + 1, end + 1), loss=float(end))
            trackers.close()
    copy = Run(tmp_path / "copy")
    for entry in run.folder.list(recursive=True):
        if not entry.is_dir:
            copy.folder.write(entry.name, run.folder.read(entry.name))
    assert in_tensorboard(copy) == in_wandb(copy)["demo"] == losses((1, 4, 7.0), (5, 9, 9.0))


@pytest.mark.ray
def test_wandb_gets_generations_as_a_table(tmp_path, _wandb_home):
    config = minimal_config(f"storage={tmp_path}", "tracking.wandb.mode=offline")
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(
            recorder, [1], generations=[{"set": "eval", "prompt": "a", "output": "b", "reference": "c"}]
        )
    WandbMirror(run, config).sync(last=True)
    (table,) = run.folder.local_path.glob("wandb/offline-run-*/files/media/table/eval/generations*")
    assert json.loads(table.read_text())["data"] == [["eval", "a", "b", "c"]]
