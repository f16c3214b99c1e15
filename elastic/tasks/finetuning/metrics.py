"""The usual metrics of classifiers, regressors and generated text."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

_CHRF_ORDERS, _CHRF_BETA = range(1, 7), 2
# Chinese and Japanese put no space between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


def class_metrics(predicted: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, float]:
    """`f1` is that of the second class, and is given only for two."""
    right = predicted == labels
    hits, guesses, truths = (
        np.bincount(one, minlength=classes).astype(float) for one in (labels[right], predicted, labels)
    )
    f1, total = _f1(hits, guesses, truths), float(len(labels))
    spread = math.sqrt((total**2 - guesses @ guesses) * (total**2 - truths @ truths))
    return {
        "accuracy": right.mean(),
        "macro_f1": f1[guesses + truths > 0].mean(),
        "matthews": (hits.sum() * total - guesses @ truths) / spread if spread else 0.0,
    } | ({"f1": f1[1]} if classes == 2 else {})


def multi_label_metrics(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Both have a boolean for each sample and label. A sample is accurate only if all of its labels are."""
    counts = (predicted & labels).sum(0), predicted.sum(0), labels.sum(0)
    return {
        "accuracy": (predicted == labels).all(1).mean(),
        "micro_f1": float(_f1(*(one.sum() for one in counts))),
        "macro_f1": _f1(*counts).mean(),
    }


def regression_metrics(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Both have a column for each output. A correlation is the mean of the columns'."""
    columns, errors = list(zip(predicted.T, labels.T, strict=True)), predicted - labels
    return {
        "mse": np.square(errors).mean(),
        "mae": np.abs(errors).mean(),
        "pearson": float(np.mean([_correlation(ours, theirs) for ours, theirs in columns])),
        "spearman": float(np.mean([_correlation(_ranks(ours), _ranks(theirs)) for ours, theirs in columns])),
    }


def text_scores(output: str, reference: str) -> dict[str, float]:
    """One sample's. ROUGE is the F-measure over lower-case words, with no stemming."""
    ours, theirs = (_WORD.findall(text.lower()) for text in (output, reference))
    common = _longest_common_subsequence(ours, theirs)
    return {
        "exact_match": float(output.split() == reference.split()),
        "rouge1": float(_f1(*_overlap(ours, theirs, 1))),
        "rouge2": float(_f1(*_overlap(ours, theirs, 2))),
        "rougeL": float(_f1(common, len(ours), len(theirs))),
    }


def chrf_counts(output: str, reference: str) -> np.ndarray:
    """One sample's part in `chrf`. Runs of characters that are longer than its reference do not count."""
    ours, theirs = ("".join(text.split()) for text in (output, reference))
    return np.array([_overlap(ours, theirs, n) if n <= len(theirs) else (0, 0, 0) for n in _CHRF_ORDERS])


def chrf(counts: np.ndarray) -> float:
    """The character F-score of a corpus, from 0 to 1, given the sum of its samples' counts."""
    hits, guesses, truths = counts[(counts[:, 1:] > 0).all(1)].T
    if not hits.any():
        return 0.0
    precision, recall = (hits / guesses).mean(), (hits / truths).mean()
    return (1 + _CHRF_BETA**2) * precision * recall / (_CHRF_BETA**2 * precision + recall)


def _f1(hits: np.ndarray | int, guesses: np.ndarray | int, truths: np.ndarray | int) -> np.ndarray:
    return 2 * hits / np.maximum(guesses + truths, 1)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    spread = math.sqrt((first @ first) * (second @ second))
    return first @ second / spread if spread else math.nan


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (np.cumsum(counts) - (counts - 1) / 2)[places])


def _overlap(ours: Sequence[str], theirs: Sequence[str], n: int) -> tuple[int, int, int]:
    """How many runs of `n` are in both, in ours and in theirs."""
    mine, other = (
        Counter(tuple(one[at : at + n]) for at in range(len(one) - n + 1)) for one in (ours, theirs)
    )
    return (mine & other).total(), mine.total(), other.total()


def _longest_common_subsequence(ours: Sequence[str], theirs: Sequence[str]) -> int:
    lengths, others = np.zeros(len(theirs) + 1, np.int64), np.array(theirs, str)
    for word in ours:
        lengths[1:] = np.maximum.accumulate(np.maximum(lengths[1:], lengths[:-1] + (others == word)))
    return int(lengths[-1])
