import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from elastic.cli.status import describe
from elastic.errors import ConfigError, DataError
from elastic.operations.export import export
from elastic.operations.rescore import score_initial_weights
from elastic.reports.page import render_report
from elastic.reports.status import read_status
from elastic.tasks.finetuning.classify import Classify
from elastic.training.local import train_locally
from elastic.training.setup.model import base_warnings, initial_model
from tests.support.recipes import BERT, LLAMA, Prepared, recipe_config, save_base_model
from tests.support.runs import column, paragraphs, run_of

TEXTS = [text[: 9 + 4 * number] for number, text in enumerate(paragraphs(6))]


def labelled(folder, labels, **changes):
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=False)]
    return Prepared(recipe_config(folder, "classify", rows=rows, **changes))


def from_file(folder, path, **changes):
    data = {"train": [str(path)], "eval": [str(path)]} | changes.pop("data", {})
    return Prepared(recipe_config(folder, "classify", data=data, **changes))


def targets(prepared):
    return [one["label"].tolist() for one in prepared.samples()]


@pytest.mark.parametrize(
    ("labels", "options", "problem", "names", "expected"),
    [
        (["spam", "ham", " spam "], {}, "single_label", ("ham", "spam"), [1, 0, 1]),
        ([10, "2", 1.0], {}, "single_label", ("1", "2", "10"), [2, 1, 0]),
        ([True, "FALSE"], {}, "single_label", ("false", "true"), [1, 0]),
        (["b", 1], {"labels": ["b", "a"]}, "single_label", ("b", "a"), [0, 1]),
        ([["a", "c"], [], ["b"]], {}, "multi_label", ("a", "b", "c"), [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ([[1, 0, 1], [0, 1, 0]], {}, "multi_label", ("0", "1", "2"), [[1, 0, 1], [0, 1, 0]]),
        (["a, b", "b"], {"problem": "multi_label"}, "multi_label", ("a", "b"), [[1, 1], [0, 1]]),
        (["a;b;", "b;"], {"problem": "multi_label"}, "multi_label", ("a", "b"), [[1, 1], [0, 1]]),
        ([0.5, "2"], {}, "regression", ("score",), [[0.5], [2]]),
        ([1, 5], {"problem": "regression"}, "regression", ("score",), [[1], [5]]),
        ([[0.5, 1], [2, 3]], {}, "regression", ("0", "1"), [[0.5, 1], [2, 3]]),
    ],
)
def test_the_problem_and_its_labels_come_from_the_rows(tmp_path, labels, options, problem, names, expected):
    prepared = labelled(tmp_path, labels, task=options)
    assert (prepared.task.labels.problem, prepared.task.labels.names) == (problem, names)
    assert targets(prepared) == expected


def test_a_label_is_found_after_any_number_of_combinations_of_others(tmp_path):
    cells = [f"a{first}, b{second}" for first in range(35) for second in range(35)]
    rows = [{"text": "some text", "label": cell} for cell in [*cells, "late"]]
    prepared = Prepared(recipe_config(tmp_path, "classify", rows=rows, task={"problem": "multi_label"}))
    assert len(prepared.task.labels.names) == 71


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "b", "A"], {}, "line 3: labels 'A' and 'a' differ only in case"),
        (["a", "b", "a."], {}, "line 3: labels 'a.' and 'a' differ only in how they are typed"),
        (["a b", "b", "\uff41\xa0b"], {}, "line 3: .* differ only in how they are typed"),
        ([0, 1, "NaN"], {}, "line 3: label 'NaN' may be a class"),
        ([0, 1, -1], {}, "line 3: label -1 may be a class"),
        (["a", "b", "a,b"], {}, "line 3: .* may be one class or several"),
        ([[0, 1], [1]], {}, "line 1: .* set task.multi_hot"),
        (["spam", "hamm"], {"labels": ["spam", "ham"]}, "line 2: .* did you mean 'ham'"),
        ([0.5, "1,5"], {"problem": "regression"}, "line 2: .* decimal point"),
        ([0.5, "nan"], {}, "line 2: .* not a finite number"),
        (["a", "a"], {}, "nothing to tell apart"),
        (["a", {"b": 1}], {}, "line 2: a label is an object"),
    ],
)
def test_a_doubtful_label_is_refused_with_its_line(tmp_path, labels, options, message):
    with pytest.raises(DataError, match=message):
        labelled(tmp_path, labels, task=options)


def test_rows_with_no_label_are_counted(tmp_path):
    prepared = labelled(tmp_path, [0, None, 1, "", -1], task={"labels": [0, 1]})
    assert (targets(prepared), prepared.unusable) == ([0, 1], {"no label": 3})


def test_a_missing_label_column_names_the_way_out(tmp_path):
    rows = [{"text": text, "stars": number % 2} for number, text in enumerate(TEXTS)]
    with pytest.raises(DataError, match=r'no field "text" with "label".*data.columns.*label: COLUMN'):
        Prepared(recipe_config(tmp_path, "classify", rows=rows))
    config = recipe_config(tmp_path, "classify", rows=rows, data={"columns": {"label": "stars"}})
    assert targets(Prepared(config)) == [0, 1] * 3


def test_every_form_of_file_gives_the_same_documents(tmp_path):
    names, numbers = ["neg", "pos"], [1, 0, 0, 1]
    with (tmp_path / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = zip(TEXTS, (names[number] for number in numbers), strict=False)
        csv.writer(file, delimiter=";").writerows([("Text", "Label"), *rows])
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    table = pa.table({"text": TEXTS[:4], "label": numbers}, metadata={"huggingface": json.dumps(features)})
    pq.write_table(table, tmp_path / "hub.parquet")
    plain = labelled(tmp_path, [names[number] for number in numbers])
    for other in (from_file(tmp_path, tmp_path / name) for name in ("sheet.csv", "hub.parquet")):
        assert other.task.labels == plain.task.labels
        assert other.job.data.fingerprints == plain.job.data.fingerprints


def test_a_changed_label_is_changed_data(tmp_path):
    first, second = labelled(tmp_path, ["a", "b", "a"]), labelled(tmp_path, ["a", "b", "b"])
    assert first.job.data.train[0].fingerprint != second.job.data.train[0].fingerprint


def test_a_column_for_each_label(tmp_path):
    rows = [{"text": text, "rude": n % 2, "spam": n // 3} for n, text in enumerate(TEXTS)]
    config = recipe_config(tmp_path, "classify", rows=rows, task={"label_columns": ["spam", "rude"]})
    assert targets(Prepared(config)) == [[row["spam"], row["rude"]] for row in rows]


def test_a_pair_is_framed_and_cut_as_the_tokenizer_does_it(tmp_path):
    rows = [{"premise": text, "hypothesis": text[:6], "label": n % 2} for n, text in enumerate(TEXTS)]
    prepared = Prepared(recipe_config(tmp_path, "classify", rows=rows))
    for row, sample in zip(rows, prepared.samples(), strict=True):
        expected = prepared.tokenizer(row["premise"], row["hypothesis"], truncation=True, max_length=32)
        assert {
            name: sample[name].tolist() for name in expected if name in sample
        }.items() <= expected.items()
    assert prepared.job.data.train[0].cut


@pytest.mark.parametrize("family", [BERT, LLAMA], ids=["encoder", "decoder"])
@pytest.mark.parametrize("labels", [[0, 1, 2, 1], [["a"], ["a", "b"], ["c"], []], [0.5, 1, -2, 3]], ids=str)
def test_the_loss_is_that_of_transformers_whatever_the_padding(tmp_path, family, labels):
    prepared = labelled(tmp_path, labels, model={"name": save_base_model(tmp_path / "base", family=family)})
    model, expected = initial_model(prepared.task).eval(), []
    for batch in (prepared.batch([index]) for index in range(4)):
        expected.append(model(labels=batch.pop("label"), **batch).loss.item())
    assert prepared.mean_loss(model, prepared.batch(range(4))).item() == pytest.approx(
        np.mean(expected), 1e-5
    )


def test_a_trained_head_is_kept_for_its_own_labels_and_replaced_for_more(tmp_path):
    own = {"id2label": {0: "POSITIVE", 1: "NEGATIVE"}}
    base = save_base_model(tmp_path / "base", 0, AutoModelForSequenceClassification, BERT, **own)
    same = labelled(tmp_path, ["negative", "positive"], model={"name": base})
    assert (same.task.labels.names, base_warnings(same.task)) == (("positive", "negative"), [])
    more = labelled(tmp_path, ["a", "b", "c"], model={"name": base})
    assert "no weights for classifier.weight, classifier.bias" in base_warnings(more.task)[0]
    assert np.isfinite(score_initial_weights(more.job).loss)


def test_a_metric_of_another_problem_is_refused_before_training(tmp_path):
    with pytest.raises(ConfigError, match="no metric accuracy; it has mse, mae, pearson, spearman"):
        labelled(tmp_path, [0.5, 1], eval={"metric": "accuracy", "mode": "max"})


def test_the_export_names_its_labels_and_has_the_recorded_accuracy(tmp_path):
    config = recipe_config(tmp_path, "classify", train={"steps": 4}, eval={"max_samples": None})
    train_locally(config)
    export(run_of(config), tmp_path / "export")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    tokenizer, store = (
        AutoTokenizer.from_pretrained(tmp_path / "export"),
        Prepared(config).job.data.eval[0].open(),
    )
    lines = (tmp_path / "rows.jsonl").read_text().splitlines()
    rows = [json.loads(lines[store.source(index)[1] - 1]) for index in range(len(store))]
    with torch.no_grad():
        logits = model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits
    right = [
        model.config.id2label[n] == row["label"]
        for n, row in zip(logits.argmax(1).tolist(), rows, strict=True)
    ]
    assert column(config, "eval_metrics")[-1]["accuracy"] == pytest.approx(np.mean(right))
    assert f"accuracy {np.mean(right):.4g}" in describe(read_status(run_of(config)))
    assert "macro_f1" in render_report(run_of(config))


class Doubled(Classify):
    def losses(self, model, batch):
        return {term: 2 * loss for term, loss in super().losses(model, batch).items()}


@pytest.mark.parametrize("model", [{}, {"lora": {"r": 2}}], ids=["whole", "lora"])
def test_a_subclass_with_its_own_loss_is_evaluated_by_it_and_keeps_the_metrics(tmp_path, model):
    plain, doubled = (
        score_initial_weights(labelled(tmp_path, [0, 1, 1], task={"type": name}, model=model).job)
        for name in ("classify", f"{__name__}:Doubled")
    )
    assert (doubled.loss, doubled.metrics) == (2 * plain.loss, plain.metrics)
