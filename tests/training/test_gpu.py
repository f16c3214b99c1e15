"""The resume guarantees on whatever GPUs there are. `make test-gpu` runs these."""

import pytest
import torch

from elastic.checkpoint.catalog import Catalog
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.recipes import recipe_config
from tests.support.runs import column, run_of, start_steps, tiny_config, train_until_killed, trajectory

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_killed_run_on_gpus_is_the_same_run(tmp_path, stage, precision, exact):
    workers, train = min(torch.cuda.device_count(), 2), {"precision": precision, "exact": exact}
    steady, killed = (tiny_config(tmp_path, name, stage, train=train) for name in ("steady", "killed"))
    train_locally(steady, 1 if exact else workers)
    train_until_killed(killed, workers, Fault("kill", 6, "save.committed"))
    train_locally(killed, workers)

    assert start_steps(killed) == [0, 6]
    assert Catalog(run_of(killed)).latest().manifest.probe.hardware["device"] == torch.cuda.get_device_name()
    if exact:
        assert trajectory(killed) == trajectory(steady)
    else:
        # Outside exact mode some GPU kernels add in no fixed order, even in two undisturbed runs.
        tolerance = 1e-5 if precision == "fp32" else 2e-3
        assert column(killed, "loss") == pytest.approx(column(steady, "loss"), abs=tolerance)


def test_a_model_with_buffers_trains_at_stage_3(tmp_path):
    config = recipe_config(tmp_path, "bert") | {"deepspeed": {"zero_optimization": {"stage": 3}}}
    assert train_locally(config).kind == "finished"
