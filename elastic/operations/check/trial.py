"""One small step of the task, forward and backward, so that its mistakes show before a cluster starts."""

import numbers
import traceback
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from elastic.data.documents import Sample
from elastic.errors import ConfigError, ElasticError
from elastic.operations.check.estimates import ModelSize
from elastic.operations.check.stand_ins import give_stand_ins, skipping_zeros
from elastic.tasks.base import Batch, Task
from elastic.tasks.causal_lm import CausalLM
from elastic.training.setup.model import DTYPES, build_model, initial_model

_MOST_PARAMETERS = 1 << 22
"""A larger model is never held whole."""
_TOKENS = 32
_NOT_THE_USERS = ("/site-packages/", "/dist-packages/", "/elastic/operations/check/")


def try_a_step(task: Task, sample: Sample, size: ModelSize) -> list[str]:
    """Raises what training would. Returns warnings of what may be due to this machine or the stand-ins."""
    name, is_small = task.config.task.type, size.trainable + size.frozen <= _MOST_PARAMETERS
    try:
        model = initial_model(task) if is_small and not task.config.model.name else build_model(task)
        give_stand_ins(model, DTYPES[task.config.train.precision], zeros=not is_small)
        batch = task.collate([task.shorten(sample) if is_small else _shortest(task, sample)])
        with nullcontext() if is_small else skipping_zeros():
            loss = _loss(task, model.train(), batch)
            if loss.requires_grad:
                loss.backward()
    except ElasticError:
        raise
    except Exception as error:  # The user's own task runs here, and any model's code.
        failure = f"a trial step of task {name} failed: {_described(error)}"
        if task.config.cluster.device == "gpu":
            return [f"{failure}. It ran on this machine's CPU, which may be the cause"]
        raise ConfigError(f"{failure}. If the task can run only on a GPU, set cluster.device: gpu") from error
    if is_small and not loss.requires_grad:
        raise ConfigError(f"task {name}: its losses depend on no parameter that trains; is one detached?")
    if is_small and not loss.isfinite():
        return [f"a trial step of task {name} gave a loss of {loss.item()}; training skips such a step"]
    return []


def _shortest(task: Task, sample: Sample) -> Sample:
    """A long prompt would cost a large model minutes. Only a causal model's samples can be cut anywhere."""
    sample = task.shorten(sample)
    if type(task).losses is CausalLM.losses:
        return {field: values[-_TOKENS:] for field, values in sample.items()}
    return sample


def _loss(task: Task, model: nn.Module, batch: Batch) -> Tensor:
    counts = task.counts(batch)
    with torch.no_grad():
        extras = task.whole_step(lambda function: [function(model, batch)])
    losses = task.losses(model, batch | extras[0] if extras else batch)
    if problem := _broken_promise(counts, losses):
        raise ConfigError(f"task {task.config.task.type}: {problem}")
    return torch.stack([losses[term].float() / max(count, 1) for term, count in counts.items()]).sum()


def _broken_promise(counts: Any, losses: Any) -> str | None:
    for method, terms in [("counts", counts), ("losses", losses)]:
        if not isinstance(terms, Mapping) or not terms:
            return f"{method} must return a dict with an entry for each term, and gave {_kind(terms)}"
    if counts.keys() != losses.keys():
        return (
            f"it counts {sorted(counts)} but gives losses for {sorted(losses)}; both must name the same terms"
        )
    for term, count in counts.items():
        number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
        if not isinstance(number, numbers.Real) or number < 0 or float(number) % 1:
            return (
                f"counts gives {count!r:.80} for {term}, but should give how many things the loss sums over"
            )
        if not isinstance(loss := losses[term], Tensor) or loss.ndim:
            return f"losses gives {_kind(loss)} for {term}, but should give its sum, as a tensor with no axes"
    return None


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "an empty one" if value == {} else f"a {type(value).__name__}"


def _described(error: Exception) -> str:
    """With the innermost line that is not a library's, which is where the user can mend it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [one for one in frames if not any(part in one.filename for part in _NOT_THE_USERS)]
    frame = (own or frames)[-1]
    return (
        f"{type(error).__name__}: {' '.join(str(error).split())[:400]} ({frame.filename} line {frame.lineno})"
    )
