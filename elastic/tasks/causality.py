"""Whether a model's predictions depend on later tokens, found by trying a miniature of it."""

import math

import torch
from torch import nn
from transformers.utils import logging

from elastic.models.sizes import miniature
from elastic.models.weights import replace_data
from elastic.tasks.adapted import Adapted

_LENGTH = 8
_MOST_ELEMENTS = 1 << 26
_NOISE_LENGTH = 65_521
"""A prime, so that no two nearby rows of a matrix are the same."""
_ROUNDING = 1e-3
"""Experts that are given other batches round otherwise, by about 1e-6. A leak is near 1."""


def sees_later_tokens(task: Adapted) -> bool | None:
    """None if the miniature cannot be built or run, which says nothing against the model itself."""
    small = task.without_adapters()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Building the real model has already said whatever there is to say.
    try:
        small.model_config = miniature(task.model_config)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = small.build_model().eval()
            if sum(map(math.prod, {one.shape for one in model.parameters() if one.is_meta})) > _MOST_ELEMENTS:
                return None
            _fill_with_noise(model)
            vocabulary = small.model_config.get_text_config().vocab_size
            tokens = torch.randint(vocabulary, (3, _LENGTH))
            tokens[:, : _LENGTH // 2] = tokens[0, : _LENGTH // 2]
            logits = model(input_ids=tokens, use_cache=False).logits[:, : _LENGTH // 2]
    except Exception:  # Any model's code runs here, at sizes that it was not written for.
        return None
    finally:
        logging.set_verbosity(verbosity)
    return (
        bool((logits - logits[0]).abs().max() > _ROUNDING * logits.std()) if logits.isfinite().all() else None
    )


def _fill_with_noise(model: nn.Module) -> None:
    """Far larger than a model starts with, so that every path shows. Like matrices share their memory."""
    noise, made = torch.randn(_NOISE_LENGTH), {}
    for parameter in (one for one in model.parameters() if one.is_meta):
        shape, count = parameter.shape, parameter.numel()
        if shape not in made:
            values = noise.repeat(count // _NOISE_LENGTH + 1)[:count].view(shape)
            made[shape] = values.div_(math.sqrt(shape[-1])) if len(shape) > 1 else values.mul_(0.1).add_(1)
        replace_data(parameter, made[shape])
