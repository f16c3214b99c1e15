"""Programs read the commands' JSON, so no field that a release has printed may go."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.cli import elastic

RELEASED = {
    "status runs/tiny --json": """
        name location state detail step total_steps durable_step loss eval_loss tokens_per_second
        seconds_left driver workers attempts.attempt attempts.workers attempts.start_step attempts.end_step
        attempts.reason attempts.detail attempts.outcome attempts.began attempts.ended attempts.steps_lost
        attempts.seconds_lost goodput time.training time.evaluating time.saving time.lost time.starting
        time.recovering time.other
    """,
    "checkpoints runs/tiny --json --verify": """
        step path eval_loss kept_for digest bytes time sound damage
    """,
    "metrics runs/tiny": """
        step loss lr workers time tokens grad_norm seconds eval_loss eval_seconds save_seconds
    """,
    "eval runs/tiny --json": """
        step eval_loss recorded_eval_loss eval_losses
    """,
    "batch runs/tiny --step 2 --json": """
        step skipped samples.micro_batch samples.data_set samples.epoch samples.index samples.sources.file
        samples.sources.row samples.text samples.values
    """,
    "check config.yaml --json": """
        run exists parameters trainable_parameters train.documents train.tokens train.samples train.unusable
        train.sets.name train.sets.documents train.sets.tokens train.sets.samples train.sets.epochs
        eval.documents eval.tokens eval.samples eval.unusable eval.sets.name eval.sets.documents
        eval.sets.tokens eval.sets.samples eval.sets.epochs steps steps_per_epoch micro_batches even_workers
        memory.workers memory.on_gpu memory.weights memory.gradients memory.optimizer memory.activations
        memory.host memory.total disk.checkpoint_bytes disk.checkpoints disk.token_bytes disk.total
        sample.micro_batch sample.data_set sample.epoch sample.index sample.sources.file sample.sources.row
        sample.text sample.values warnings
    """,
}


def fields_in(value, prefix=""):
    if isinstance(value, list):
        for one in value:
            yield from fields_in(one, prefix)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from fields_in(inner, f"{prefix}{key}.")


@pytest.mark.parametrize("command", RELEASED)
def test_every_released_field_is_still_printed(command, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    result = elastic(*command.split())
    printed = result.json() if "--json" in command else [*map(json.loads, result.out.splitlines())]
    assert set(RELEASED[command].split()) - set(fields_in(printed)) == set()
