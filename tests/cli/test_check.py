import json
from pathlib import Path

import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.cli.main import main
from elastic.runs.progress import read_progress
from elastic.training.local import train_locally
from tests.support.runs import paragraphs, run_of, tiny_config


@pytest.fixture
def check(tmp_path, capsys):
    def run(config, *arguments, code=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(SystemExit) as exit_:
            main(["check", str(tmp_path / "config.json"), *arguments])
        printed = capsys.readouterr()
        assert exit_.value.code == code, printed.err
        return json.loads(printed.out) if "--json" in arguments else printed

    return run


def test_check_counts_the_data_and_the_steps_as_json_alone_and_creates_no_run(tmp_path, check):
    config = tiny_config(tmp_path, train={"steps": None, "epochs": 2, "global_batch": 12})
    found = check(config, "--json")
    train, held = found["train"], found["eval"]
    assert train["documents"] + held["documents"] == 120
    assert train["tokens"] + held["tokens"] == sum(len(text.encode()) + 1 for text in paragraphs(120))
    assert found["steps_per_epoch"] == train["tokens"] // 32 / 12
    assert found["steps"] == -(-(train["tokens"] // 32) // 6)
    assert found["even_workers"] == [1, 2, 3, 6]
    assert found["warnings"] == []
    assert not Path(config["storage"], "run").exists()


def test_check_shows_a_sample_with_its_labels_and_warns_of_what_would_be_wasted(tmp_path, check):
    rows = [{"prompt": "Capital? \x1b[2J", "completion": "Paris"}, {"prompt": "x" * 99, "completion": "cut"}]
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    data = {"train": [str(path)], "eval": [str(path)]}
    printed = check(tiny_config(tmp_path, task={"type": "sft"}, data=data), "cluster.max_workers=5")
    fields = dict(line.split(maxsplit=1) for line in printed.out.splitlines()[-3:])
    assert fields == {"from": f"{path}:1", "input_ids": "Capital? \ufffd[2JParis</s>", "labels": "Paris</s>"}
    assert "data.train: 1 row(s) not used" in printed.err
    assert "is in both data.train and data.eval" in printed.err
    assert "max_workers is 5, but 4 workers would be as fast" in printed.err


def test_check_exits_2_on_data_too_small_for_one_sample(tmp_path, check):
    (tmp_path / "few.txt").write_text("a\nb\n")
    printed = check(tiny_config(tmp_path, data={"train": [str(tmp_path / "few.txt")]}), code=2)
    assert "too small" in printed.err


def test_check_sizes_a_model_far_larger_than_this_machine(tmp_path, check):
    config = tiny_config(tmp_path, stage=3, train={"precision": "bf16"}, cluster={"device": "gpu"})
    shape = {"hidden_size": 16384, "intermediate_size": 131072, "num_hidden_layers": 3, "vocab_size": 512}
    config["model"]["config"] = {"model_type": "llama", **shape}
    alone, among_seven = (check(config, "--json", f"cluster.min_workers={n}") for n in (1, 7))
    assert alone["parameters"] > 20e9
    # Mixed-precision Adam takes 2 bytes for a weight, 4 for its gradient and 12 for its state.
    assert alone["memory"]["total"] / alone["parameters"] == pytest.approx(18, rel=0.1)
    assert among_seven["memory"]["optimizer"] == pytest.approx(alone["memory"]["optimizer"] / 7)
    assert alone["memory"]["activations"] > 0
    # Beside its share, a worker holds a tensor in use, and the 5e8 weights that ZeRO-3 keeps for reuse.
    gathered = among_seven["memory"]["weights"] - alone["memory"]["weights"] / 7
    assert gathered / 2 == pytest.approx(16384 * 131072 + 5e8, rel=0.02)
    assert alone["memory"]["overhead"] == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"freeze": ["transformer.h.0.mlp"]}, "train": {"precision": "bf16"}},
        {"stage": 0, "optimizer": {"type": "adafactor"}},
    ],
)
def test_the_estimated_checkpoint_is_the_size_of_a_real_one(tmp_path, check, changes):
    config = tiny_config(tmp_path, **changes)
    config["model"]["config"]["n_embd"] = 256
    config["train"] |= {"steps": 1, "global_batch": 2}
    estimate = check(config, "--json")["disk"]["checkpoint_bytes"]
    train_locally(config)
    files = Catalog(run_of(config)).latest().folder.local_path.rglob("*")
    assert estimate == pytest.approx(sum(file.stat().st_size for file in files if file.is_file()), rel=0.02)
    assert check(config, "--json")["exists"]


def test_check_says_which_task_it_assumed(tmp_path, check):
    config = tiny_config(tmp_path)
    assert "task     causal_lm (assumed, since the config has no task.type)\n" in check(config).out
    stated = check(config, "--json", "task.type=causal_lm")
    assert (stated["task"], stated["task_assumed"]) == ("causal_lm", False)


def test_a_doubtful_setting_is_a_warning_in_check_and_in_training(tmp_path, check):
    config = tiny_config(tmp_path, train={"steps": 1}, optimizer={"lr": 3e4})
    found = check(config, "--json")["warnings"]
    assert [warning.split()[0] for warning in found] == ["optimizer.lr", "schedule.warmup"]
    train_locally(config)
    assert set(found) <= {notice.text for notice in read_progress(run_of(config)).notices}


def test_check_counts_the_copies_in_memory_and_says_when_they_are_rare_or_off(tmp_path, check):
    config = tiny_config(tmp_path, stage=3, cluster={"device": "gpu"})
    small = check(config, "--json", "train.global_batch=200000")
    assert small["copies"]["bytes"] == 3 * 12 * small["parameters"]
    assert small["copies"]["every"] == 1 and not any("copies" in one for one in small["warnings"])
    assert check(config, "--json", "checkpoint.copy_every=never")["copies"]["bytes"] == 0
    shape = {"hidden_size": 16384, "intermediate_size": 131072, "num_hidden_layers": 40, "vocab_size": 512}
    config["model"]["config"] = {"model_type": "llama", **shape}
    large = check(config, "--json")
    assert large["copies"]["every"] > 1
    assert any("where a node has too little they are off" in one for one in large["warnings"])
