"""What `mlm` does beyond the conformance suite."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from elastic.config.load import load_config
from elastic.errors import ConfigError
from elastic.operations.check.preflight import preflight
from elastic.operations.export import export
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model
from tests.support.recipes import BERT, LLAMA, Prepared, recipe_config, unmasked
from tests.support.runs import run_of, trajectory

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
FAMILIES = {
    "modernbert": SIZES,
    "roberta": SIZES,
    "deberta-v2": SIZES,
    "albert": SIZES,
    "mobilebert": SIZES | {"embedding_size": 8},
    "fnet": {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16},
    "ibert": SIZES,
    "bart": BART,
}
CLS, SEP, END = 259, 260, 257


def prepared(folder, settings=BERT, rows=None, **changes):
    return Prepared(recipe_config(folder, "mlm", rows=rows, **changes) | {"model": {"config": settings}})


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_loss_is_that_of_the_models_own_logits_at_the_masked_positions(tmp_path, model_type):
    rows = [{"text": "The ferry leaves at dawn."}, {"text": "It is back."}]
    run = prepared(tmp_path, FAMILIES[model_type] | {"model_type": model_type}, rows, task={"packing": False})
    model, batch = initial_model(run.task).eval(), run.batch([0, 1])
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    ours, theirs = run.mean_loss(model, batch), cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(loss, model.get_input_embeddings().weight) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients)


def test_the_default_length_leaves_out_the_positions_that_roberta_skips(tmp_path):
    model = SIZES | {"model_type": "roberta", "max_position_embeddings": 280}
    config = recipe_config(tmp_path, "mlm") | {"model": {"config": model}}
    del config["data"]["seq_len"]
    run = Prepared(config)
    assert run.task.config.data.seq_len == 280 - run.tokenizer.pad_token_id - 1
    assert run.mean_loss(initial_model(run.task), run.batch([0])).isfinite()


def test_packed_samples_hold_all_the_text_and_mask_no_special_token(tmp_path):
    rows = [{"text": f"Row {number:05}"} for number in range(300)]
    samples = prepared(tmp_path, rows=rows, task={"mask_probability": 0.25}).samples()
    assert {(ids[0], len(ids), ids[-1]) for ids in map(unmasked, samples)} == {(CLS, 32, SEP)}
    text = [token for sample in samples for token in unmasked(sample)[1:-1]]
    assert text == [token for row in rows for token in (*row["text"].encode(), END)]
    labels = np.concatenate([sample["labels"] for sample in samples])
    assert (labels >= 0).mean() == 0.25
    assert labels.max() < 256


def test_whole_words_are_masked_together(tmp_path):
    run = prepared(tmp_path, rows=[{"text": " abc" * 7}] * 9, task={"packing": False, "whole_words": True})
    assert {bytes(one["labels"][one["labels"] >= 0].tolist()) for one in run.samples()} == {b" abc"}


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("mlm", LLAMA, "needs a masked language model, and llama is not one; set task.type: causal_lm"),
        ("mlm", SIZES | {"model_type": "camembert", "max_position_embeddings": 280}, "has 23 positions"),
        ("bert", LLAMA, "this one's is llama; set task.type: causal_lm"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, task, settings, message):
    with pytest.raises(ConfigError, match=message):
        prepared(tmp_path, settings, task={"type": task})


def test_task_bert_trains_another_masked_model_as_mlm_does_and_says_so(tmp_path):
    def config(task_type, **options):
        task = {"type": task_type, "mask_probability": 0.3, **options}
        return recipe_config(tmp_path, "mlm", name=task_type, task=task, train={"steps": 3})

    with pytest.raises(ConfigError, match=r"task\.short_seq_probability is only for a model of type bert"):
        Prepared(config("bert", short_seq_probability=0.5))
    warnings = " ".join(preflight(load_config(config("bert"))).warnings)
    assert "next-sentence prediction is left out" in warnings and "task.type: mlm" in warnings
    for task_type in ("bert", "mlm"):
        train_locally(config(task_type), 1)
    assert trajectory(config("bert")) == trajectory(config("mlm"))
    assert export(run_of(config("bert")), tmp_path / "export").step == 3
