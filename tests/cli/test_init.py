from pathlib import Path

import pytest

from elastic.config.load import load_config
from tests.support.cli import elastic


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_starter_is_commented_and_valid():
    assert elastic("init").code == 0
    assert load_config("config.yaml").name == "my-run"
    assert Path("config.yaml").read_text() == elastic("init", "--to", "-").out
    assert Path("config.yaml").read_text().startswith("# ")


def test_an_existing_file_is_replaced_only_by_force():
    Path("mine.yaml").write_text("mine")
    assert elastic("init", "mine.yaml").code == 2
    assert Path("mine.yaml").read_text() == "mine"
    assert elastic("init", "mine.yaml", "--force").code == 0
    assert load_config("mine.yaml")


@pytest.mark.parametrize(
    "arguments",
    [
        ["a.yaml", "--from-hf", "--learning_rate 2e-4 --max_steps -1 --neftune_noise_alpha 5"],
        ["a.yaml", "--from-hf", "--learning_rate", "2e-4", "--max_steps", "-1", "--neftune_noise_alpha", "5"],
        ["--to", "a.yaml", "--from-hf", "--", "--neftune_noise_alpha=5", "--learning_rate", "2e-4"],
        ["--from-hf", "args.json", "a.yaml"],
    ],
)
def test_a_conversion_lists_what_it_could_not_map_on_screen_and_in_the_file(arguments):
    Path("args.json").write_text('{"learning_rate": 2e-4, "neftune_noise_alpha": 5}')
    result = elastic("init", *arguments)
    assert "Not mapped:\n  neftune_noise_alpha = 5: " in result.out
    assert "#   neftune_noise_alpha = 5: " in Path("a.yaml").read_text()
    assert load_config("a.yaml").optimizer.lr == 2e-4


def test_an_argument_cannot_add_keys_through_the_comment_that_lists_it():
    Path("args.json").write_text('{"a\\nguard: 1\\u2028guard": "b\\nguard: 1", "learning_rate": -1}')
    assert "optimizer.lr is -1" in elastic("init", "--from-hf", "args.json").out
    assert load_config("config.yaml", ["optimizer.lr=1e-3"])


def test_trainers_flags_without_from_hf_are_refused():
    assert elastic("init", "--bf16").code == 2
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("flag", "value", "effect"),
    [
        ("max_train_samples", 100, "every row is trained on"),
        ("label_smoothing_factor", 0.1, "plain cross-entropy"),
        ("neftune_noise_alpha", 5, "no noise"),
        ("optim", "sgd", "adamw was chosen"),
    ],
)
def test_dropping_what_changes_the_result_is_warned_of_even_when_the_config_is_piped(flag, value, effect):
    result = elastic("init", "--to", "-", "--from-hf", f"--{flag} {value}")
    assert result.err.startswith(f"warning: {flag} = {value}: not carried over") and effect in result.err
    assert f"# Warning: {flag}" in result.out


@pytest.mark.parametrize(
    ("given", "source"), [("'out/a b/checkpoint-5'", "'out/a b/checkpoint-5'"), ("True", "out/a")]
)
def test_a_command_that_resumes_leads_to_import_and_keeps_out_of_trainers_folder(given, source):
    result = elastic("init", "--from-hf", f"--output_dir out/a --resume_from_checkpoint {given}")
    assert f"`elastic import {source} config.yaml`" in result.err
    assert load_config("config.yaml").run_location == "out/a-continued"
