import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from elastic.errors import DamagedRunError, DataError, RestoreMismatchError
from elastic.operations.amend import amend_run
from elastic.operations.fork import fork_run
from elastic.operations.locate import config_of
from elastic.operations.rescore import rescore, score_files
from elastic.tasks.base import REFERENCE
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model
from tests.support.recipes import Prepared, recipe_config, save_base_model
from tests.support.runs import column, run_of, train_until_killed, trajectory


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def prepared_from(folder, *rows, **changes):
    return Prepared(recipe_config(folder, "dpo", rows=rows, **changes))


def arrays(sample):
    return {name: values.tolist() for name, values in sample.items()}


CHAT = {"prompt": [user("Hi")], "chosen": [assistant("Hello")], "rejected": [assistant("Go")]}
WHOLE = {"chosen": [user("Hi"), assistant("Hello")], "rejected": [user("Hi"), assistant("Go")]}


@pytest.mark.parametrize(
    "row",
    [
        WHOLE,
        WHOLE | {"prompt": "Hi", "messages": WHOLE["chosen"], "score_chosen": 8.0},
        {"system": "", "question": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"instruction": "Hi", "chosen_response": "Hello", "rejected_response": "Go"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Hello"},
            "rejected": {"from": "gpt", "value": "Go"},
        },
        {
            "input": {"messages": [user("Hi")]},
            "preferred_output": [assistant("Hello")],
            "non_preferred_output": [assistant("Go")],
        },
    ],
    ids=["implicit", "ultrafeedback", "orca", "argilla", "sharegpt", "openai"],
)
def test_each_published_shape_of_a_chat_gives_the_same_pair(tmp_path, row):
    assert arrays(prepared_from(tmp_path, row).sample(0)) == arrays(prepared_from(tmp_path, CHAT).sample(0))


def test_only_the_last_answers_are_scored(tmp_path):
    before = [user("a"), assistant("b")]
    prepared = prepared_from(tmp_path, {name: before + turns for name, turns in WHOLE.items()})
    shown = prepared.task.describe(prepared.sample(0))
    assert (
        shown["chosen"].startswith("Hello") and shown["rejected"].startswith("Go") and "Hi" in shown["prompt"]
    )


def test_two_whole_texts_are_cut_at_the_word_where_they_part(tmp_path):
    whole = prepared_from(tmp_path, {"chosen": "Q: Hi\nA: Hello", "rejected": "Q: Hi\nA: Help"})
    cut = prepared_from(tmp_path, {"prompt": "Q: Hi\nA:", "chosen": " Hello", "rejected": " Help"})
    assert arrays(whole.sample(0)) == arrays(cut.sample(0))


def test_pairs_that_teach_nothing_are_counted_and_broken_ones_refused(tmp_path):
    same, empty = ({"prompt": "a", "chosen": "b", "rejected": text} for text in ("b", ""))
    reasons = {"the two answers are the same": 1, 'no answer in "rejected"': 1}
    assert prepared_from(tmp_path, CHAT, same, empty).unusable == reasons
    with pytest.raises(DataError, match=r"line 2: .*do not begin with the row's prompt"):
        prepared_from(tmp_path, CHAT, WHOLE | {"prompt": [user("Bye")]})
    with pytest.raises(DataError, match=r"set task\.type: dpo"):
        Prepared(recipe_config(tmp_path, "sft", rows=[WHOLE]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"beta": 0.3}, {"beta": 0.3}),
        ({"loss": "hinge"}, {"loss_type": "hinge"}),
        ({"loss": "ipo"}, {"loss_type": "ipo"}),
        ({"loss": "robust", "label_smoothing": 0.2}, {"loss_type": "robust", "label_smoothing": 0.2}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_are_trls_on_the_same_rows(tmp_path, ours, theirs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [{"prompt": "why " * n, "chosen": "because"[n:], "rejected": "no" * n} for n in (1, 2, 3)]
    start, trained = (save_base_model(tmp_path / str(seed), seed, attention_dropout=0.0) for seed in (0, 1))
    prepared = prepared_from(tmp_path, *rows, task=ours, model={"name": start})
    batch, model = prepared.batch(range(3)), AutoModelForCausalLM.from_pretrained(trained)
    with torch.no_grad():
        batch[REFERENCE] = prepared.task.reference_scores(initial_model(prepared.task), batch)
    loss = prepared.mean_loss(model, batch)

    settings = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    peer = trl.DPOTrainer(
        *map(AutoModelForCausalLM.from_pretrained, (trained, start)),
        args=trl.DPOConfig(str(tmp_path / "trl"), **settings, **theirs),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=prepared.tokenizer,
    )
    expected = peer.compute_loss(peer.model, peer.data_collator([*peer.train_dataset]))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [
        torch.autograd.grad(one, [*of.parameters()]) for one, of in [(loss, model), (expected, peer.model)]
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def stored_scores(config):
    return {
        path: path.stat().st_mtime_ns
        for path in sorted(run_of(config).folder.local_path.glob("reference/*/*"))
    }


def test_the_reference_is_scored_once_whatever_befalls_the_run(tmp_path):
    rows = [{"prompt": f"{n}", "chosen": "y", "rejected": "no"} for n in range(1100)]
    common = {
        "rows": rows,
        "model": {"name": save_base_model(tmp_path / "base")},
        "train": {"steps": 4, "global_batch": 200, "micro_batch": 100, "exact": True},
    }
    calm, rough = (recipe_config(tmp_path, "dpo", name=name, **common) for name in ("calm", "rough"))
    train_locally(calm)
    assert column(calm, "loss")[0] == pytest.approx(math.log(2), abs=1e-5), (
        "the model starts as its reference"
    )
    assert column(calm, "eval_metrics")[-1]["reward_accuracy"] == 1

    train_locally(rough, 2, [Fault("pause", 2)])
    first, second, held_out = sorted(stored_scores(rough), key=stored_scores(rough).get)
    second.unlink()  # As after an amendment of the data, when the weights have trained since.
    before = stored_scores(rough)
    save_base_model(tmp_path / "base", seed=1)
    with pytest.raises(RestoreMismatchError, match="not the one that gave the stored scores"):
        train_locally(rough)
    save_base_model(tmp_path / "base")
    train_locally(rough)
    assert trajectory(rough) == trajectory(calm)
    assert before.items() < stored_scores(rough).items()

    held_out.write_text(held_out.read_text().replace("-", "-1", 1))
    with pytest.raises(DamagedRunError, match=r"checksum.*delete .*reference"):
        rescore(run_of(rough))
    held_out.unlink()
    assert rescore(run_of(rough))["eval_loss"] == pytest.approx(column(calm, "eval_loss")[-1], rel=1e-5)
    first.unlink()
    with pytest.raises(DamagedRunError, match="is missing"):
        Prepared(rough).sample(0)


def test_other_pairs_have_the_same_reference_in_eval_an_amendment_and_a_fork(tmp_path):
    rows = [{"prompt": f"{n}", "chosen": "yes", "rejected": "no"} for n in range(48)]
    (other := tmp_path / "other.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[40:]))
    config = recipe_config(tmp_path, "dpo", rows=rows[:40], train={"steps": 4, "exact": True})
    train_locally(config, faults=[Fault("pause", 2)])
    run = run_of(config)
    amend_run(run, [f"data.eval={other}", "train.micro_batch=1", "eval.max_samples=null"])
    train_locally(twin := config_of(fork_run(run, "twin").run))
    train_locally(config)
    assert trajectory(twin)["digest"] == trajectory(config)["digest"]
    recorded = column(config, "eval_loss")[-1]
    assert recorded < math.log(2) - 1e-3
    assert score_files(run, [str(other)], "latest")["eval_loss"] == pytest.approx(recorded, rel=1e-5)


@pytest.mark.long
def test_a_run_killed_while_its_reference_is_scored_is_the_same_run(tmp_path):
    calm, rough = (
        recipe_config(tmp_path, "dpo", name=name, stage=3, train={"steps": 4}) for name in ("a", "b")
    )
    train_locally(calm, 2)
    train_until_killed(rough, 3, Fault("kill", 0, "reference", rank=1))
    train_locally(rough, 2)
    assert trajectory(rough) == trajectory(calm)
    assert np.isfinite(column(rough, "loss")).all()
