import numpy as np
import pytest

from elastic.tasks.finetuning import metrics

peer = pytest.importorskip("sklearn.metrics")
stats = pytest.importorskip("scipy.stats")


@pytest.mark.parametrize("classes", [2, 3, 30])
def test_the_metrics_of_classes_are_scikit_learns(classes):
    predicted, labels = np.random.default_rng(classes).integers(classes, size=(2, 40))
    expected = {
        "accuracy": peer.accuracy_score(labels, predicted),
        "macro_f1": peer.f1_score(labels, predicted, average="macro"),
        "matthews": peer.matthews_corrcoef(labels, predicted),
    } | ({"f1": peer.f1_score(labels, predicted)} if classes == 2 else {})
    assert metrics.class_metrics(predicted, labels, classes) == pytest.approx(expected)


def test_the_metrics_of_several_labels_are_scikit_learns():
    predicted, labels = np.random.default_rng(0).random((2, 40, 4)) < [0.5, 0.2, 0.1, 0]
    scores = {
        f"{kind}_f1": peer.f1_score(labels, predicted, average=kind, zero_division=0)
        for kind in ("micro", "macro")
    }
    expected = scores | {"accuracy": peer.accuracy_score(labels, predicted)}
    assert metrics.multi_label_metrics(predicted, labels) == pytest.approx(expected)


def test_the_metrics_of_regression_are_scipys_with_ties():
    predicted, labels = np.random.default_rng(0).normal(size=(2, 40)).round(1)
    assert metrics.regression_metrics(predicted[:, None], labels[:, None]) == pytest.approx(
        {
            "mse": peer.mean_squared_error(labels, predicted),
            "mae": peer.mean_absolute_error(labels, predicted),
            "pearson": stats.pearsonr(predicted, labels).statistic,
            "spearman": stats.spearmanr(predicted, labels).statistic,
        }
    )


def test_rouge_counts_shared_words_pairs_and_the_longest_sequence():
    scores = metrics.text_scores("The cat sat, on the mat", "on the mat the cat")
    assert scores == pytest.approx({"exact_match": 0, "rouge1": 10 / 11, "rouge2": 6 / 9, "rougeL": 6 / 11})
    assert set(metrics.text_scores("", "a b").values()) == {0}
    assert set(metrics.text_scores("a  b ", "a b").values()) == {1}


def test_chrf_weighs_recall_above_precision():
    # Of the characters 2 of 2 and 2 of 3 match, and of their pairs 1 of 1 and 1 of 2.
    recall = (2 / 3 + 1 / 2) / 2
    assert metrics.chrf(metrics.chrf_counts("a b", "abc")) == pytest.approx(5 * recall / (4 + recall))
