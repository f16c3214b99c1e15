"""Trainer's evaluation loop, shared among any number of ranks with the same result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from elastic.api.trainer.batches import Batches, Inputs
from elastic.models.cross_entropy import IGNORED
from elastic.ranks import Ranks
from elastic.seeds import derive_seed

Predict = Callable[[nn.Module, Inputs], Any]


@dataclass(frozen=True)
class Place:
    """Where an evaluation runs: in the workers, or in the script's own process."""

    run: Callable[[Predict, Inputs, int], Any]
    """Calls the function with the model, in eval mode and under the seed."""
    ranks: Ranks = field(default_factory=Ranks)
    still_alive: Callable[[], None] = lambda: None
    is_sharded: bool = False
    """Whether the ranks must make the same number of forward passes."""


class _Result(NamedTuple):
    losses: Tensor | None
    """The batch's loss, once for each of its samples."""
    predictions: Any
    label_ids: Any
    inputs: Any


def evaluation_loop(
    trainer: Any,
    place: Place,
    loader: DataLoader,
    loss_only: bool,
    ignore_keys: list[str] | None,
    prefix: str,
    wants_predictions: bool,
) -> EvalLoopOutput:
    """Every rank gets the metrics, which rank 0 computes, and the predictions if they are wanted."""
    args, ranks = trainer.args, place.ranks
    batches, collected = Batches(loader, args.seed, f"the {prefix} data set"), _Collected(trainer)

    def predict(model: nn.Module, inputs: Inputs) -> Any:
        shown = None
        if "inputs" in args.include_for_metrics:
            main = getattr(model, "main_input_name", "input_ids")
            shown = dict(inputs) if args.batch_eval_metrics else inputs[main]
        loss, logits, labels = trainer.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return send_to_device((loss, logits, labels, shown), "cpu")

    for first in range(0, len(batches), ranks.size):
        # A rank with no batch of its own runs the round's first, to stay in ZeRO's collectives.
        is_filler = first + ranks.rank >= len(batches)
        number = first if is_filler else first + ranks.rank
        loss, *rest = place.run(predict, batches.load(0, number), derive_seed(args.seed, "eval", number))
        losses = None if loss is None else loss.float().repeat(len(batches.indices(0, number)))
        results = ranks.gather_on_leader(None if is_filler else _Result(losses, *rest))
        for number, result in enumerate(filter(None, results), first):
            collected.add(result, is_last=number == len(batches) - 1, keeps=wants_predictions)
        trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)
        place.still_alive()

    def conclude() -> EvalLoopOutput:
        metrics, predictions, labels = collected.conclude(prefix)
        kept = (predictions, labels) if wants_predictions or ranks.size == 1 else (None, None)
        return EvalLoopOutput(*kept, metrics, len(batches.dataset))

    return ranks.by_leader(conclude)


class _Collected:
    def __init__(self, trainer: Any) -> None:
        self._args, self._compute = trainer.args, trainer.compute_metrics
        self._columns = [
            EvalLoopContainer(self._args.eval_do_concat_batches, IGNORED) for _ in _Result._fields
        ]
        self._metrics: dict[str, Any] = {}

    def add(self, result: _Result, is_last: bool, keeps: bool) -> None:
        if self._args.batch_eval_metrics:
            self._measure(result, compute_result=is_last)
            result = result._replace(inputs=None) if keeps else _Result(result.losses, None, None, None)
        for column, value in zip(self._columns, result, strict=True):
            if value is not None:
                column.add(value)

    def conclude(self, prefix: str) -> tuple[dict[str, Any], Any, Any]:
        whole = _Result(*(column.get_arrays() for column in self._columns))
        if not self._args.batch_eval_metrics:
            self._measure(whole)
        metrics = denumpify_detensorize(dict(self._metrics))
        if whole.losses is not None:
            metrics[f"{prefix}_loss"] = self._mean(whole.losses)
        named = {
            name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": metrics[name] for name in metrics
        }
        return named, whole.predictions, whole.label_ids

    def _measure(self, result: _Result, **options: bool) -> None:
        if self._compute is not None and result.predictions is not None and result.label_ids is not None:
            losses = result.losses if "loss" in self._args.include_for_metrics else None
            shown = EvalPrediction(result.predictions, result.label_ids, inputs=result.inputs, losses=losses)
            self._metrics = self._compute(shown, **options) or {}

    def _mean(self, losses: Sequence[Any] | Any) -> float:
        flat = torch.from_numpy(np.hstack(losses) if isinstance(losses, list) else losses).double()
        finite = flat[flat.isfinite()]
        return (finite if self._args.logging_nan_inf_filter and len(finite) else flat).mean().item()
