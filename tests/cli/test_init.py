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
    assert "Not mapped:\n  neftune_noise_alpha = 5\n" in result.out
    assert "#   neftune_noise_alpha = 5\n" in Path("a.yaml").read_text()
    assert load_config("a.yaml").optimizer.lr == 2e-4


def test_an_argument_cannot_add_keys_through_the_comment_that_lists_it():
    Path("args.json").write_text('{"a\\nguard: 1\\u2028guard": "b\\nguard: 1", "learning_rate": -1}')
    assert "optimizer.lr is -1" in elastic("init", "--from-hf", "args.json").out
    assert load_config("config.yaml", ["optimizer.lr=1e-3"])


def test_trainers_flags_without_from_hf_are_refused():
    assert elastic("init", "--bf16").code == 2
    assert list(Path().iterdir()) == []
