import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from elastic.errors import ConfigError, DataError
from elastic.operations.rescore import rescore, score_initial_weights
from elastic.tasks.finetuning.metrics import text_scores
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model
from tests.support.recipes import LLAMA, T5, Prepared, recipe_config, save_base_model
from tests.support.runs import column, run_of

BART = {"model_type": "bart", "d_model": 16, "max_position_embeddings": 32} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
ROWS = [{"source": "one two three"[:n], "target": "eins zwei"[: 12 - n]} for n in (3, 7, 10)]


def prepared_from(folder, rows, **changes):
    return Prepared(recipe_config(folder, "seq2seq", rows=rows, **changes))


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        ({"source": "do: cat", "target": "Katze"}, {}),
        ({"article": "cat", "highlights": "Katze", "id": 7}, {"task": {"prefix": "do: "}}),
        (
            {"translation": {"de": "Katze", "en": "do: cat"}},
            {"task": {"source_lang": "en", "target_lang": "de"}},
        ),
        ({"de": "Katze", "en": "do: cat"}, {"task": {"source_lang": "en", "target_lang": "de"}}),
        ({"a": "do: cat", "b": "Katze"}, {"data": {"columns": {"source": "a", "target": "b"}}}),
    ],
)
def test_each_shape_of_row_gives_its_source_and_a_target_that_ends(tmp_path, row, changes):
    prepared = prepared_from(tmp_path, [row], **changes)
    sample, tokenizer = prepared.sample(0), prepared.tokenizer
    assert sample["input_ids"].tolist() == tokenizer("do: cat")["input_ids"]
    assert tokenizer.decode(sample["labels"], skip_special_tokens=True) == "Katze"
    assert sample["labels"][-1] == tokenizer.eos_token_id


def test_what_is_cut_or_left_out_is_counted(tmp_path):
    rows = [
        {"source": "a" * 50, "target": "b"},
        {"source": "a", "target": "b" * 9},
        {"source": "a", "target": " "},
    ]
    prepared = prepared_from(tmp_path, rows, task={"max_target_len": 6})
    assert (len(prepared.sample(0)["input_ids"]), len(prepared.sample(1)["labels"])) == (32, 6)
    lost = {"the source runs past data.seq_len": 1, "the target runs past task.max_target_len": 1}
    assert (prepared.job.data.train[0].cut, prepared.unusable) == (lost, {'no text in "target"': 1})


def test_a_compiled_run_pads_to_a_few_widths_and_has_the_same_loss(tmp_path):
    (tmp_path / "compiled").mkdir()
    plain, compiled = (
        prepared_from(tmp_path, ROWS),
        prepared_from(tmp_path / "compiled", ROWS, train={"compile": True}),
    )
    model, unit = initial_model(plain.task).eval(), plain.task.config.data.seq_len // 8
    for index in range(len(ROWS)):
        batch = compiled.batch([index])
        assert [batch[name].shape[1] % unit for name in ("input_ids", "labels")] == [0, 0]
        torch.testing.assert_close(
            plain.mean_loss(model, batch), plain.mean_loss(model, plain.batch([index]))
        )


def test_a_translation_needs_its_languages(tmp_path):
    with pytest.raises(DataError, match=r"line 1: it has de, en; set task\.source_lang"):
        prepared_from(tmp_path, [{"translation": {"de": "Katze", "en": "cat"}}])


def test_a_model_with_no_encoder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"needs an encoder-decoder model.*task\.type: causal_lm"):
        prepared_from(tmp_path, ROWS, model={"name": save_base_model(tmp_path / "base", family=LLAMA)})


@pytest.mark.parametrize("family", [T5, BART], ids=["t5", "bart"])
def test_the_loss_and_the_scores_are_those_of_each_row_alone_in_transformers(tmp_path, family):
    base = save_base_model(tmp_path / "base", 0, AutoModelForSeq2SeqLM, family, decoder_start_token_id=2)
    prepared = prepared_from(
        tmp_path, ROWS, model={"name": base}, task={"generate": True, "max_target_len": 16}
    )
    model, total, count, rouge = AutoModelForSeq2SeqLM.from_pretrained(base), 0, 0, 0
    for row, sample in zip(ROWS, prepared.samples(), strict=True):
        source, labels = (torch.from_numpy(sample[name])[None] for name in ("input_ids", "labels"))
        total += model(source, labels=labels).loss.item() * labels.numel()
        count += labels.numel()
        written = initial_model(prepared.task).eval().generate(source, max_new_tokens=16)[0]
        rouge += text_scores(prepared.tokenizer.decode(written, skip_special_tokens=True), row["target"])[
            "rouge1"
        ]
    score = score_initial_weights(prepared.job)
    assert (score.loss, score.metrics["rouge1"]) == pytest.approx((total / count, rouge / 3), 1e-5)


def test_a_sharded_model_learns_to_write_its_targets(tmp_path):
    config = recipe_config(
        tmp_path,
        "seq2seq",
        stage=3,
        rows=[
            {"source": "x", "target": "a b"},
            {"source": "y", "target": "c"},
            {"source": "xx", "target": "a b"},
        ],
        task={"generate": True, "num_beams": 2, "max_target_len": 8},
        model={"config": {"dropout_rate": 0.0}},
        train={"steps": 30, "global_batch": 4},
        optimizer={"lr": 0.03},
        eval={"every": 30, "generations": 3, "metric": "exact_match", "mode": "max"},
        checkpoint={"every": 30},
    )
    train_locally(config, 2)
    metrics = column(config, "eval_metrics")[-1]
    assert metrics["exact_match"] == metrics["chrf"] == 1
    assert [one["output"] for one in column(config, "generations")[-1]] == ["a b", "c", "a b"]
    assert rescore(run_of(config))["eval_metrics"] == metrics
