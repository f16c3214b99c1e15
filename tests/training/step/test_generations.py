"""Sample generations: the same at any size, shown as text, and with no effect on the run."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from elastic.checkpoint.catalog import Catalog
from elastic.errors import ConfigError
from elastic.operations.rescore import score_initial_weights, score_model
from elastic.reports.page import render_report
from elastic.reports.tracking.tensorboard import TensorBoardMirror
from elastic.training.local import train_locally
from elastic.training.setup.model import load_model
from tests.support.recipes import Prepared, recipe_config
from tests.support.runs import column, run_of, tiny_config, trajectory

ROWS = [{"prompt": f"<script>{'a' * n}", "completion": "b" * n} for n in range(1, 7)]


def sft_config(folder, name, generations):
    changes = {"train": {"steps": 2, "global_batch": 6}, "optimizer": {"lr": 0.02}, "schedule": {"warmup": 0}}
    settings = {"every": 1, "generations": generations, "max_new_tokens": 5}
    return recipe_config(folder, "sft", rows=ROWS, name=name, stage=3, eval=settings, **changes)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    config = sft_config(tmp_path_factory.mktemp("generations"), "sharded", 3)
    train_locally(config, 2)
    return config


def test_a_sharded_model_writes_what_the_whole_one_does(sharded):
    prepared, written = Prepared(sharded), column(sharded, "generations")[-1]
    model, tokenizer = load_model(prepared.task, Catalog(run_of(sharded)).latest()), prepared.tokenizer
    for row, one in zip(ROWS[::2], written, strict=True):
        prompt = torch.tensor([tokenizer(one["prompt"], add_special_tokens=False)["input_ids"]])
        expected = model.generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :]
        assert (
            one["prompt"].endswith(row["prompt"])
            and one["reference"] == row["completion"] + tokenizer.eos_token
        )
        assert one["output"] == tokenizer.decode(expected)
    assert score_model(prepared.job, prepared.task, model).generations == written


def test_they_leave_the_run_as_it_is(sharded, tmp_path):
    silent = sft_config(tmp_path, "silent", 0)
    train_locally(silent, 2)
    assert trajectory(silent) == trajectory(sharded)
    assert column(silent, "generations") == [None, None]


def test_the_report_and_tensorboard_show_them_as_text(sharded):
    run = run_of(sharded)
    page = render_report(run)
    assert "&lt;script&gt;aaa<" in page and "<script" not in page
    assert page.count("At step 1") == page.count("At step 2") == 3
    TensorBoardMirror(run).sync(last=True)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    texts = events.Tensors("eval/generations/2/text_summary")
    assert [one.step for one in texts] == [1, 2]
    assert b"<script>aaa\n" in texts[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("recipe", ["causal_lm", "retnet", "dpo", "t5", "seq2seq"])
def test_each_task_that_writes_text_gives_them_within_its_positions(tmp_path, recipe):
    settings = {"generations": 2, "max_new_tokens": 40}
    is_default = recipe == "causal_lm"
    config = (
        tiny_config(tmp_path, eval=settings) if is_default else recipe_config(tmp_path, recipe, eval=settings)
    )
    first, second = score_initial_weights(Prepared(config).job).generations
    assert first["prompt"] != second["prompt"] and first["reference"]


def test_a_task_that_writes_no_text_refuses_them(tmp_path):
    with pytest.raises(ConfigError, match="task mlm writes no text"):
        Prepared(recipe_config(tmp_path, "mlm", eval={"generations": 1}))
