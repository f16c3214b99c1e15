"""A run stored by any release opens, whole, in this one. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.verify import verify
from elastic.errors import DamagedRunError
from elastic.operations.export import export
from elastic.operations.locate import config_of
from elastic.operations.rescore import rescore
from elastic.reports.page import render_report
from elastic.reports.status import read_status
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run
from elastic.training.driver import driving
from elastic.training.local import train_locally
from elastic.training.setup.job import Job
from tests.support.cli import elastic, snapshot

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A stopped run, and in `expected.json` what the release that wrote it showed and went on to train."""
    shutil.copytree(request.param, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    return Run.open("runs/tiny"), json.loads(Path("expected.json").read_text())


def test_there_is_a_fixture():
    assert FIXTURES


def test_its_history_metrics_and_checkpoints_read_as_they_did(stored):
    run, expected = stored
    status = read_status(run)
    assert (status.state, status.durable_step, status.total_steps) == ("stopped", 8, 12)
    assert [[one.reason, one.workers, one.start_step] for one in status.attempts] == expected["attempts"]
    assert [row["loss"] for row in read_metrics(run)] == expected["losses"][:8]
    kept = Catalog(run).kept()
    assert [[one.step, one.kept_for, one.digest] for one in kept] == expected["checkpoints"]
    for checkpoint in kept:
        verify(checkpoint)
    assert kept[-1].digest in render_report(run)


def test_it_can_be_forked_and_amended_without_its_data_files(stored):
    run, _ = stored
    Path("corpus.txt").unlink()
    batch = run.require_record().config["train"]["global_batch"]
    assert elastic("fork", run.location, "wider", f"train.global_batch={2 * batch}").code == 0
    assert train_locally("config.yaml").step == train_locally(config_of("runs/wider")).step == 12
    last, wider = read_metrics(run)[-1], read_metrics(Run("runs/wider"))[-1]
    assert (wider["tokens"], wider["lr"]) == (2 * last["tokens"], last["lr"])


def test_it_rescores_and_exports(stored):
    run, _ = stored
    result = rescore(run)
    assert result["eval_loss"] == pytest.approx(result["recorded_eval_loss"], abs=1e-5)
    export(run, "model")
    assert not any(AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)[1].values())


def test_once_check_has_made_its_deleted_tokens_again_it_shows_the_same_samples(stored):
    before = elastic("batch", "runs/tiny", "--step", 9, "--json").json()
    shutil.rmtree("runs/.tokens")
    assert "elastic check" in elastic("batch", "runs/tiny", "--step", 9).err
    assert elastic("check", "config.yaml").code == 0
    assert elastic("batch", "runs/tiny", "--step", 9, "--json").json() == before


@pytest.mark.parametrize("gone", ["nothing", "the data files", "the tokens"])
def test_it_resumes_onto_the_curve_that_its_own_release_gave(stored, gone):
    run, expected = stored
    if gone == "the data files":
        Path("corpus.txt").unlink()
    elif gone == "the tokens":
        shutil.rmtree("runs/.tokens")
    assert train_locally("config.yaml").kind == "finished"
    assert read_status(run).attempts[-1].start_step == 8
    rows = read_metrics(run)
    assert [row["lr"] for row in rows] == pytest.approx(expected["rates"], rel=1e-12)
    assert [row["loss"] for row in rows] == pytest.approx(expected["losses"], abs=1e-5)
    assert elastic("checkpoints", run.location, "--verify")[::2] == (0, "")

    # From here on, the records that it came with are checked too.
    rewind = next(
        path for path in sorted(Path(run.location).glob("journal/0*")) if "rewound" in path.read_text()
    )
    edit(rewind, '"skip":[7]', '"skip":[9]')
    assert Run(run.location).history().events == run.history().events
    assert rewind.name in elastic("checkpoints", run.location, "--verify").err


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("stored", FIXTURES[:1], indirect=True, ids=["format-1"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("journal/00000010.json", {'"step":6': '"step":2'}),
        ("journal/00000010.json", {'"attempt":3': '"attempt":2'}),
        ("journal/00000008.json", {'"generation":4': '"generation":1'}),
        ("journal/00000009.json", None),
        ("run.json", {'"seq_len":16': '"seq_len":[]'}),
        ("run.json", {'"steps":6,"steps_per': '"steps":9,"steps_per'}),
        ("run.json", {'"steps":6,"steps_per': '"steps":9,"steps_per', '"steps":6,"ep': '"steps":9,"ep'}),
    ],
)
def test_with_no_checksums_what_other_files_contradict_is_still_refused(stored, name, changes):
    folder = Path(stored[0].location)
    job = Job.from_run(stored[0])
    for old, new in (changes or {}).items():
        edit(folder / name, old, new)
    for path in [] if changes else folder.glob("journal/*"):
        if path >= folder / name:
            path.unlink()
    before = snapshot(folder)
    with pytest.raises(DamagedRunError, match=name), driving(job):
        pass
    assert snapshot(folder).items() >= before.items() and not (folder / "spare").exists()
