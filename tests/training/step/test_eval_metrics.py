"""Named metrics: each sample counts once, and checkpoints may be ranked by one."""

import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.config.load import load_config
from elastic.errors import ConfigError
from elastic.operations.rescore import rescore
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from tests.support.runs import column, run_of, tiny_config, write_corpus


@pytest.mark.parametrize(("workers", "stage"), [(1, 0), (3, 3)])
def test_metrics_see_each_sample_once_and_in_order_and_can_generate(tmp_path, workers, stage):
    sets = [{"name": name, "files": [write_corpus(tmp_path, size)]} for name, size in [("a", 5), ("b", 6)]]
    config = tiny_config(
        tmp_path,
        stage=stage,
        task={"type": "tests.support.measuring:Numbered"},
        data={"eval": sets},
        train={"steps": 1},
        eval={"max_samples": 7},
    )
    train_locally(config, workers)
    (metrics,) = column(config, "eval_metrics")
    assert (metrics["samples"], metrics["a/samples"], metrics["b/samples"]) == (14, 7, 7)
    assert metrics["a/in_order"] == metrics["b/in_order"] == 1
    assert metrics == rescore(run_of(config), "latest")["eval_metrics"], "as one whole model gives them"


def test_a_metric_ranks_checkpoints_and_spends_patience_through_restarts(tmp_path):
    scores = [1.0, 4.0, 3.0, None, 2.0, 3.5, 9.0]
    config = tiny_config(
        tmp_path,
        task={"type": "tests.support.measuring:Marked", "scores": scores},
        train={"steps": len(scores), "global_batch": 2},
        eval={"every": 1, "patience": 4, "metric": "mark", "mode": "max"},
        checkpoint={"every": 100, "keep_last": 1, "keep_best": 2},
    )
    train_locally(config, 1, [Fault("pause", 4)])
    outcome = train_locally(config)
    assert (outcome.step, outcome.detail) == (6, "no better mark in 4 evaluations")
    catalog = Catalog(run_of(config))
    assert {one.step: one.kept_for for one in catalog.kept()} == {2: ["best"], 6: ["best", "last"]}
    assert catalog.best().eval_metrics == {"mark": 4.0}


def test_a_metric_that_the_task_lacks_is_refused_before_training(tmp_path):
    config = tiny_config(tmp_path, eval={"metric": "accuracy", "mode": "max"})
    with pytest.raises(ConfigError, match="task causal_lm has no metric accuracy; it has none"):
        prepare(load_config(config))


@pytest.mark.parametrize("given", [{"metric": "accuracy"}, {"mode": "max"}])
def test_the_direction_of_a_metric_is_never_guessed(tmp_path, given):
    with pytest.raises(ConfigError, match=r"eval\.mode"):
        load_config(tiny_config(tmp_path, eval=given))
