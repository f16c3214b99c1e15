import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    BertConfig,
)

from elastic.config.load import load_config
from elastic.config.validation import validate_section
from elastic.data.tokenizers import byte_tokenizer
from elastic.models.condenser import attach_head
from elastic.operations.rescore import score_initial_weights
from elastic.tasks.registry import task_class
from elastic.training.local import train_locally
from tests.support.recipes import BERT, LLAMA, RETNET, T5, Prepared, save_base_model
from tests.support.runs import column, write_corpus

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


def options_of(config):
    return validate_section(task_class(config.task.type).Options, config.task.options, "task")


def millions(model):
    return round(sum(parameter.numel() for parameter in model.parameters()) / 1e6)


@pytest.mark.parametrize(
    ("name", "overrides", "size"),
    [
        ("retnet-300m", [], 300),
        ("retnet-300m", ["model.config.architecture=gated"], 404),
        ("retnet-2.7b", [], 2646),
        ("bert-base", [], 110),
        ("bert-large", [], 336),
        ("t5-base", [], 248),
    ],
)
def test_published_sizes_have_their_parameter_counts(name, overrides, size):
    config, tokenizer = load_config(f"configs/{name}.yaml", overrides), byte_tokenizer()
    recipe = task_class(config.task.type)
    task = recipe(config, options_of(config), tokenizer, recipe.resolve_model_config(config, tokenizer))
    with torch.device("meta"):
        assert millions(task.build_model()) == size


@pytest.mark.parametrize("name", ["condenser-base", "cocondenser-base"])
def test_the_published_head_adds_two_layers_to_bert_base(name):
    options = options_of(load_config(f"configs/{name}.yaml"))
    with torch.device("meta"):
        backbone = AutoModelForMaskedLM.from_config(BertConfig())
        assert millions(backbone) == 110
        assert millions(attach_head(backbone, options.n_head_layers, options.skip_from)) == 110 + 14


@pytest.mark.parametrize(
    "path",
    ["examples/cloze", *(f"configs/{name}-small" for name in ("retnet", "mlm", "bert", "t5", "condenser"))],
)
def test_small_configs_pass_the_checks_before_training(path, tmp_path):
    prepared = Prepared(
        load_config(f"{path}.yaml", [f"storage={tmp_path}", f"data.train={write_corpus(tmp_path)}"])
    )
    assert all(prepared.task.counts(prepared.batch([0, 1])).values())


def test_an_all_auto_zero2_file_trains_retnet_for_epochs_in_7_micro_batches_of_12(tmp_path):
    config = {
        "name": "auto",
        "storage": str(tmp_path),
        "model": {"config": RETNET},
        "data": {"train": [write_corpus(tmp_path, 30)], "seq_len": 16},
        "train": {"epochs": 4, "global_batch": 84, "micro_batch": 12},
        "optimizer": {"lr": 6e-3, "weight_decay": 0.05},
        "schedule": {"warmup": 4},
        "deepspeed": "configs/deepspeed/zero2-auto.json",
    }
    steps = math.ceil(4 * len(Prepared(config).view) / 84)
    train_locally(config, workers=2)
    shape = [math.log(t + 1) / math.log(4) if t < 4 else (steps - t) / (steps - 4) for t in range(steps)]
    assert steps > 8
    assert column(config, "lr") == pytest.approx([6e-3 * factor for factor in shape])
    assert column(config, "loss")[-1] < column(config, "loss")[0] - 0.5


@pytest.fixture(scope="module")
def docstring_rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, ROOT / "examples" / "docstring_rows.py", folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("path", "auto_class", "family"),
    [
        ("configs/classify", AutoModel, BERT),
        ("configs/seq2seq", AutoModelForSeq2SeqLM, T5),
        ("configs/dpo", AutoModelForCausalLM, LLAMA),
        ("configs/cocondenser-tiny", AutoModelForMaskedLM, BERT),
        ("examples/similarity", AutoModel, BERT),
    ],
    ids=["classify", "seq2seq", "dpo", "cocondenser", "similarity"],
)
def test_configs_for_hub_models_run_on_their_data_with_a_stand_in(
    docstring_rows, tmp_path, path, auto_class, family
):
    data = docstring_rows / Path(load_config(f"{path}.yaml").data.train_sets[0].files[0]).name
    base = save_base_model(tmp_path / "base", 0, auto_class, family)
    overrides = [f"storage={tmp_path}", f"data.train={data}", f"model.name={base}", "eval.max_samples=8"]
    score = score_initial_weights(Prepared(load_config(f"{path}.yaml", overrides)).job)
    assert math.isfinite(score.for_ranking) and score.metrics


@pytest.mark.parametrize("name", ["cloze", "similarity"])
def test_the_docs_show_an_example_task_as_it_is(name):
    assert Path(f"examples/{name}.py").read_text() in Path("docs/tasks.md").read_text(encoding="utf-8")
