"""The private names of DeepSpeed that `engine/adapter.py` depends on."""

import inspect
import os
from importlib import import_module

import pytest

from elastic.training.local import train_locally
from tests.support.runs import tiny_config

PRIVATE_NAMES = {
    "comm.torch": ["def build_shm_op", "= build_shm_op()"],
    "runtime.zero.muon.muon_optimizer": ["class MuonWithAuxAdam"],
    "utils.tensor_fragment": ["lp_fragment_address", "hp_fragment_address", "hp_fragment:"],
    "utils.mixed_precision_linkage": ["._hp_mapping ="],
    "runtime.fp16.unfused_optimizer": ["self.fp32_groups ="],
    "runtime.bf16_optimizer": [
        "self.fp32_groups_gradient_flat_partition =",
        "self._grad_acc_hooks",
        "def update_lp_params",
    ],
    "runtime.zero.stage_1_and_2": [
        "self.averaged_gradients =",
        "self.single_partition_of_fp32_groups =",
        "self.cpu_offload =",
        "self.overflow =",
        "self._grad_acc_hooks",
        "def _wait_for_offload_copies",
        "def update_lp_params",
    ],
    "runtime.zero.stage3": [
        "self.fp16_groups =",
        "self.persistent_parameters =",
        "self._grad_acc_hooks",
        "self._leaf_module_hooks",
        "def _get_fp32_opt_state_partition",
        "def _get_fp32_grad_state_partition",
        "def _partition_all_parameters",
        "def _reassign_or_swap_out_partitioned_parameters",
    ],
}


@pytest.mark.parametrize("module", PRIVATE_NAMES)
def test_deepspeed_still_has_the_private_names_that_the_adapter_uses(module):
    source = inspect.getsource(import_module(f"deepspeed.{module}"))
    moved = [name for name in PRIVATE_NAMES[module] if name not in source]
    assert not moved, f"deepspeed.{module} has changed; update elastic/training/engine/adapter.py"


def test_training_needs_no_compiler_and_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("CXX", os.devnull)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    assert train_locally(tiny_config(tmp_path, train={"steps": 1}), 2).kind == "finished"
    assert not (tmp_path / "extensions").exists()
