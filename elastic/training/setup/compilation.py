"""`torch.compile`, arranged so that the kernels a step runs do not depend on the steps before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from elastic.errors import ConfigError

_MOST_SHAPES = 256


def compile_blocks(model: nn.Module) -> None:
    """Compile the model's longest stack of blocks, which then share one graph for each shape of input."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for block in max(stacks, key=len) if stacks else [model]:
        block.forward = _compiled_for_training(block.forward)


def _compiled_for_training(eager: Callable[..., Any]) -> Callable[..., Any]:
    # Dropout stays PyTorch's own, so that a pass with no graph draws the masks that training will.
    compiled = torch.compile(eager, dynamic=False, options={"fallback_random": True})
    # Past its limit the compiler would fall back to eager kernels, which round otherwise.
    limits = {"recompile_limit": _MOST_SHAPES, "fail_on_recompile_limit_hit": True}

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return eager(*args, **kwargs)
        with torch._dynamo.config.patch(limits):
            try:
                return compiled(*args, **kwargs)
            except torch._dynamo.exc.FailOnRecompileLimitHit as error:
                raise ConfigError(
                    f"train.compile has met more than {_MOST_SHAPES} shapes of batch, and each is compiled "
                    "anew; pad to a few widths (give pad_batch the config, or a collator "
                    "pad_to_multiple_of), or turn it off with `elastic amend RUN train.compile=false`"
                ) from error

    return forward
