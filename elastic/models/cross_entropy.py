"""The next-token loss of a causal model, without ever holding all its logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORED = -100
_LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 28}
_takes_shortcut: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def scored_pass(model: Any, labels: Tensor, **inputs: Tensor) -> tuple[Tensor, Any]:
    """The fp32 sum of next-token cross-entropies, and the model's output, whose logits are not to be used.

    `labels` line up with the inputs, and -100 is not scored.
    """
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    head = model.get_output_embeddings()
    if model not in _takes_shortcut:
        _takes_shortcut[model] = _logits_are_the_heads_own(model, head, inputs["input_ids"])
    if not _takes_shortcut[model]:
        output = model(**inputs, use_cache=False)
        logits = output.logits.flatten(0, 1).float()
        return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum"), output
    # The loss is computed as the head's own forward pass, since only there is its weight whole at ZeRO-3.
    with _forward_replaced(head, partial(_loss_as_logits, head, targets)):
        output = model(**inputs, use_cache=False)
    return output.logits.sum(), output


def loss_is_cross_entropy(model: Any) -> bool:
    """Whether the model's own loss is `scored_pass` over `num_items_in_batch`, with no term of its own."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return False
    device, items = head.weight.device, 7
    tokens = torch.tensor([[1, 3, 2, 5]], device=device) % head.out_features
    marker = torch.linspace(-8, 8, head.out_features, device=device).repeat(*tokens.shape, 1)
    devices = [device] if tokens.is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices), _forward_replaced(head, lambda _: marker.clone()):
        output = model(input_ids=tokens, labels=tokens, num_items_in_batch=items, return_dict=True)
    expected = F.cross_entropy(marker[0, :-1], tokens[0, 1:], reduction="sum") / items
    return output.get("aux_loss") is None and torch.allclose(output.loss.float(), expected, rtol=1e-6)


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), targets, reduction="sum")`, a few rows at a time."""
    return _ChunkedCrossEntropy.apply(hidden, weight, bias, targets, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Gradients are taken in the forward pass, while a chunk's logits are at hand, and scaled later."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, training: bool
    ) -> Tensor:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        to_hidden = torch.empty_like(hidden) if wanted[0] else None
        to_weight = to_bias = None
        total = hidden.new_zeros((), dtype=torch.float32)
        chunks = -(-len(hidden) * len(weight) // _LOGITS_PER_CHUNK.get(hidden.device.type, 1 << 28))
        rows = -(-len(hidden) // chunks)
        scratch = hidden.new_empty(len(weight) * rows)
        for start in range(0, len(hidden), rows):
            part, target = hidden[start : start + rows], targets[None, start : start + rows]
            scored, target = (target != IGNORED).float(), target.clamp(min=0)
            # A column for each token: BLAS fills a tall matrix much faster than a wide one.
            logits = torch.mm(weight, part.T, out=scratch[: len(weight) * len(part)].view(-1, len(part)))
            logits = logits.float()
            if bias is not None:
                logits += bias[:, None]
            logits -= logits.amax(0, keepdim=True)
            chosen = logits.gather(0, target)
            mass = logits.exp_().sum(0, keepdim=True)
            total += ((mass.log() - chosen) * scored).sum()
            if not any(wanted):
                continue
            # The softmax's division is left to the small matrices, which saves a pass over the large one.
            errors, scale = logits.scatter_add_(0, target, -mass).to(hidden.dtype), (scored / mass).T
            if to_hidden is not None:
                to_hidden[start : start + rows] = (errors.T @ weight) * scale
            if wanted[1]:
                to_weight = _add_product(to_weight, errors, (part * scale).to(hidden.dtype))
            if wanted[2]:
                to_bias = _add_product(to_bias, logits, scale)
        ctx.gradients = to_hidden, to_weight, None if to_bias is None else to_bias[:, 0]
        ctx.dtype = hidden.dtype
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if one is None else one.mul_(scale).to(ctx.dtype) for one in gradients), None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, summed in fp32."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def _loss_as_logits(head: nn.Linear, targets: Tensor, hidden: Tensor) -> Tensor:
    return chunked_cross_entropy(hidden.flatten(0, 1), head.weight, head.bias, targets).view(1, 1, 1)


def _logits_are_the_heads_own(model: Any, head: nn.Module | None, input_ids: Tensor) -> bool:
    """Whether the model returns what its head gives. Some cap, scale or cast it first."""
    # In fp16 the gradients need their loss scale from the start, which comes only with the backward pass.
    if head is None or type(head) is not nn.Linear or head.weight.dtype == torch.float16:
        return False
    tokens = input_ids[:1, :2]
    marker = torch.linspace(-1e3, 1e3, head.out_features, device=tokens.device).repeat(*tokens.shape, 1)
    devices = [tokens.device] if tokens.is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices), _forward_replaced(head, lambda _: marker.clone()):
        logits = model(input_ids=tokens, use_cache=False).logits
    return logits.dtype == marker.dtype and torch.equal(logits, marker)


@contextmanager
def _forward_replaced(module: nn.Module, forward: Any) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
