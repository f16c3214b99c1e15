"""Taking engines apart, so that a process can build the next as a new process would.

DeepSpeed expects one engine and one process group in a process's life, so this needs its private names.
tests/training/test_regroup.py checks that nothing is left, and that the next engine gives the same bits.
"""

import weakref
from typing import Any

from deepspeed.comm import comm
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.utils import groups
from torch import nn

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_engines: weakref.WeakSet[Any] = weakref.WeakSet()
_parameters: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()


def note_model(model: nn.Module) -> None:
    """Call before DeepSpeed sees it, since a peer may die while the engine is half built."""
    _models.add(model)
    _parameters.update({id(parameter): parameter for parameter in model.parameters()})


def note_engine(engine: Any) -> None:
    _engines.add(engine)


def take_apart() -> None:
    """Call once no thread uses an engine. What is left of them is garbage for the collector."""
    for engine in list(_engines):
        engine.destroy()
    _engines.clear()
    for parameter in list(_parameters.values()):
        # These lead back to the engine through autograd's C++ objects, where the collector cannot follow.
        for hooks in (parameter._post_accumulate_grad_hooks, parameter._backward_hooks):
            (hooks or {}).clear()
        vars(parameter).clear()
    _forget_groups()
    _restart_numbering()


def holds_a_model() -> bool:
    return bool(_models or _parameters)


def _forget_groups() -> None:
    comm.cdb = None
    groups._WORLD_GROUP = groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
    groups._ALL_TO_ALL_GROUP.clear()


def _restart_numbering() -> None:
    """ZeRO-3's ranks compare the numbers of their modules and parameters, and a newcomer counts from zero."""
    Init.param_id = Init.num_persisted_parameters = Init.num_persisted_elements = 0
    (modules_numbered,) = parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__
    modules_numbered[0] = 0
    parameter_offload.FWD_MODULE_STACK.clear()
