"""Generating from a model that may be sharded."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from elastic.tasks.base import Task


def generate(task: Task, model: Any, **arguments: Any) -> Tensor:
    """`model.generate`, for use in evaluation.

    At ZeRO-3 every forward pass gathers weights from all workers. So a worker whose answers have ended
    goes on running the model until everyone's have.
    """
    is_sharded = task.config.zero_stage == 3 and dist.is_initialized() and dist.get_world_size() > 1
    return model.generate(**{"use_cache": True, **arguments, "synced_gpus": is_sharded})


def decoded(task: Task, tokens: Tensor, skip_special_tokens: bool = False) -> str:
    """Without what is no token: ignored labels, and the spare rows of a padded vocabulary."""
    size = len(task.tokenizer)
    known = [token for token in tokens.tolist() if 0 <= token < size]
    return task.tokenizer.decode(known, skip_special_tokens=skip_special_tokens)
