"""What a step costs beside the model's arithmetic, counted in real workers."""

import threading

import pytest
import torch

from benchmarks.scale.step import one_rank
from benchmarks.step_meter import CountingHost, counting
from elastic.errors import DataError
from elastic.ranks import Ranks
from elastic.tasks.causal_lm import CausalLM
from elastic.tasks.padding import where_scored
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.recipes import recipe_config
from tests.support.runs import column, merged, tiny_config

QUIET = {
    "train": {"steps": 3, "global_batch": 6},
    "eval": {"every": 100, "max_samples": 1},
    "checkpoint": {"every": 100},
}
HOOKS = [f"training/engine/{name}.py" for name in ("accumulation", "exchange", "saved_weights", "stopwatch")]
"""Autograd and ZeRO call these, for each gradient, each saved tensor or each module that is gathered."""


def second_step(folder, config, workers=2):
    host = CountingHost(folder / "counts.json", 2)
    train_locally(merged(config, QUIET), workers, host=host)
    return host.counts()


def outside_hooks(counts):
    return {file: count for file, count in counts.items() if file not in HOOKS}


@pytest.mark.parametrize(
    ("stage", "exact", "optimizer"), [(2, False, "adamw"), (3, False, "rms_adamw"), (1, True, "rms_adamw")]
)
def test_a_step_has_one_collective_or_two_one_wait_and_no_loop_over_parameters(
    tmp_path, stage, exact, optimizer
):
    def counts(layers):
        changes = {"train": {"exact": exact}, "optimizer": {"type": optimizer}}
        model = {"config": {"n_layer": layers, "n_embd": 16}}
        return second_step(tmp_path, tiny_config(tmp_path, f"of-{layers}", stage, model=model, **changes))

    shallow, deep = counts(2), counts(3)
    assert outside_hooks(deep["collectives"]) == {"ranks.py": 2 if exact else 1}
    assert deep["waits"] == {"ranks.py": 1}
    for kind in ("operations", "lines"):
        assert outside_hooks(deep[kind]) == outside_hooks(shallow[kind])
    # One bucket in each of the two passes, and the handover.
    assert sum(deep["collectives"].get(file, 0) for file in HOOKS) == (3 if exact else 0)


def test_exact_mode_does_no_more_as_one_of_512_ranks_than_of_8(tmp_path):
    few, many = (one_rank(tmp_path, size, 2, True, timed_steps=1)[1] for size in (8, 512))
    assert many["collectives"] == few["collectives"]
    for kind in ("operations", "lines"):
        assert sum(many[kind].values()) <= 1.5 * sum(few[kind].values())


@pytest.mark.parametrize("recipe", ["bert", "condenser"])
def test_masked_positions_are_picked_without_waiting_for_the_device(tmp_path, recipe):
    config = merged(recipe_config(tmp_path, recipe), {"train": {"micro_batch": 2}})
    assert second_step(tmp_path, config, workers=1)["waits"] == {"ranks.py": 1}


def test_the_meter_sees_a_wait_of_ours_and_not_one_of_anothers():
    labels = torch.tensor([[5, -100]])
    with counting() as counts:
        where_scored(labels, {"labels": labels})
        Ranks().tally({"one": labels})
        labels.sum().item()
    assert counts["waits"] == {"tasks/padding.py": 1, "ranks.py": 1}


class BadThirdStep(CausalLM):
    """The last rank cannot build its first micro-batch of the third step."""

    built = 0

    def counts(self, batch):
        if threading.current_thread().name.startswith("elastic-prefetch") and torch.distributed.get_rank():
            self.built += 1
            if self.built > 2:
                raise DataError("row 7 is damaged")
        return super().counts(batch)


def test_a_batch_that_cannot_be_built_ahead_fails_only_a_run_that_gets_to_it(tmp_path):
    def config(name):
        changes = {"task": {"type": f"{__name__}:BadThirdStep"}, "train": {"global_batch": 4}}
        return merged(tiny_config(tmp_path, name, **QUIET), changes)

    assert train_locally(config("paused"), 2, [Fault("pause", 2)]).step == 2
    assert column(config("paused"), "tokens") == [4 * 32] * 2
    with pytest.raises(DataError, match="row 7"):
        train_locally(config("to-the-end"), 2)
