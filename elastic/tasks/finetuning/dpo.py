"""Direct preference optimisation: raise the chosen answer's odds over the rejected one's."""

import inspect
import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from datetime import date
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional

from elastic.data.documents import Document, Encoder, Sample, Samples
from elastic.data.rows import Rows
from elastic.data.spelling import SpecialSpellings
from elastic.data.store import TokenStore
from elastic.models.cross_entropy import IGNORED
from elastic.tasks.base import REFERENCE, Batch
from elastic.tasks.finetuning.preferences import PreferenceEncoder
from elastic.tasks.finetuning.sft import ChatOptions, ChatTask, first_labels

_SIDES = ("chosen", "rejected")
_METRICS = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")


class DpoOptions(ChatOptions):
    beta: PositiveFloat = 0.1
    """The higher it is, the closer the model stays to the reference."""
    loss: Literal["sigmoid", "hinge", "ipo", "robust"] = "sigmoid"
    """The loss on each pair's margin, under TRL's name for it."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """For the `robust` loss: the share of pairs that are taken to be the wrong way round."""
    sft_weight: NonNegativeFloat = 0.0
    """Add this much of the ordinary loss on the chosen answers, as the term `sft`."""
    dropout: bool = False
    """Keep the model's own dropout on. It is noise in every margin, since the reference is scored without."""

    @model_validator(mode="after")
    def _smooths_a_robust_loss(self) -> "DpoOptions":
        if self.label_smoothing and self.loss != "robust":
            raise ValueError("task.label_smoothing is only for task.loss: robust")
        return self


class Dpo(ChatTask):
    """A micro-batch has its chosen sequences, then its rejected ones, and runs them in one pass."""

    Options = DpoOptions

    def encoder(self) -> Encoder:
        return PreferenceEncoder(super().encoder())

    def earlier_encoders(self, began: date) -> Sequence[Encoder]:
        return []

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return Rows(store, _pair)

    def shorten(self, sample: Sample) -> Sample:
        return _joined([*map(first_labels, _sides(sample))]) | {REFERENCE: np.zeros(2, np.float32)}

    def describe(self, sample: Sample) -> dict[str, str]:
        show, (chosen, rejected) = SpecialSpellings(self.tokenizer).show, _sides(sample)
        prompt = chosen["input_ids"][: np.argmax(chosen["labels"] != IGNORED)]
        texts = zip(("prompt", *_SIDES), (prompt, chosen["labels"], rejected["labels"]), strict=True)
        return {name: show(tokens.tolist()) for name, tokens in texts}

    def collate(self, samples: Sequence[Sample]) -> Batch:
        chosen, rejected = zip(*map(_sides, samples), strict=True)
        batch = super().collate([*chosen, *rejected])
        # Before the reference is scored a loss has a shape, but no value that could be mistaken for one.
        reference = np.stack([one.get(REFERENCE, np.full(2, math.nan, np.float32)) for one in samples])
        targets = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        places = (targets.flatten() != IGNORED).nonzero()[:, 0]
        return batch | {
            REFERENCE: torch.from_numpy(reference),
            "places": places,
            "targets": targets.flatten()[places],
        }

    def build_base(self) -> nn.Module:
        base = super().build_base()
        for module in () if self.options.dropout else base.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            # Attention keeps its rate as a number.
            vars(module).update(
                {k: 0.0 for k, v in vars(module).items() if "dropout" in k and type(v) is float}
            )
        return base

    def vet_model(self) -> list[str]:
        return self.vet_causality()

    def reference_scores(self, model: nn.Module, batch: Batch) -> Tensor:
        return _log_probabilities(self._forward(model, batch), batch)

    def counts(self, batch: Batch) -> dict[str, int]:
        pairs = len(batch[REFERENCE])
        sft = {"sft": int((batch["labels"][:pairs] != IGNORED).sum())} if self.options.sft_weight else {}
        return {"pairs": pairs, **sft, **self.router_counts()}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output = self._forward(model, batch)
        scores = _log_probabilities(output, batch)
        gains, options = scores - batch[REFERENCE], self.options
        losses = {"pairs": self._pair_losses(gains, batch).sum(), **self.router_losses(output)}
        if options.sft_weight:
            losses["sft"] = -options.sft_weight * scores[:, 0].sum()
        return losses

    def eval_step(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        losses, output = self.losses_and_output(model, batch)
        chosen, rejected = (
            self.options.beta * (_log_probabilities(output, batch) - batch[REFERENCE])
        ).unbind(1)
        return losses, dict(
            zip(_METRICS, (chosen > rejected, chosen - rejected, chosen, rejected), strict=True)
        )

    def metric_names(self) -> Collection[str] | None:
        is_own = inspect.unwrap(type(self).eval_step) is Dpo.eval_step and not self.defines("metrics")
        return _METRICS if is_own else None

    def _pair_losses(self, gains: Tensor, batch: Batch) -> Tensor:
        """`gains` are the two answers' log-probabilities, less the reference's."""
        options = self.options
        if options.loss == "ipo":
            by_token = gains / (batch["labels"] != IGNORED).sum(1).view(2, -1).T
            return (by_token[:, 0] - by_token[:, 1] - 1 / (2 * options.beta)) ** 2
        margin, flipped = options.beta * (gains[:, 0] - gains[:, 1]), options.label_smoothing
        if options.loss == "hinge":
            return functional.relu(1 - margin)
        as_given, reversed_ = functional.softplus(-margin), functional.softplus(margin)
        return ((1 - flipped) * as_given - flipped * reversed_) / (1 - 2 * flipped)

    def _forward(self, model: Any, batch: Batch) -> Any:
        ids, places = batch["input_ids"], batch["places"]

        def only_answers(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            """The logits of prompts and padding are never made."""
            if len(inputs) != 1 or inputs[0].shape[:-1] != ids.shape:
                return None
            return inputs[0].flatten(0, 1).index_select(0, places)[None]

        head = model.get_output_embeddings()
        hook = nullcontext() if head is None else head.register_forward_pre_hook(only_answers)
        with hook, self.routing_real_tokens(model, batch):
            return model(input_ids=ids, use_cache=False)


def _log_probabilities(output: Any, batch: Batch) -> Tensor:
    """Of each pair's two answers."""
    ids, places = batch["input_ids"], batch["places"]
    has_only_answers = len(output.logits) == 1  # A batch has at least two rows.
    logits = output.logits[0] if has_only_answers else output.logits.flatten(0, 1).index_select(0, places)
    by_token = -functional.cross_entropy(logits.float(), batch["targets"], reduction="none")
    # Summed along rows, since adding by index has no fixed order on a GPU.
    by_place = by_token.new_zeros(ids.numel()).index_copy(0, places, by_token)
    return by_place.view(ids.shape).sum(1).view(2, -1).T


def _pair(document: Document) -> Sample:
    labels = np.where(np.asarray(document.loss_mask), document.tokens, IGNORED)
    parts = document.parts()
    sides = zip(parts, np.split(labels, [len(parts[0])]), strict=True)
    return _joined([{"input_ids": ids, "labels": own} for ids, own in sides])


def _joined(sides: Sequence[Sample]) -> Sample:
    return {f"{side}_{name}": one[name] for side, one in zip(_SIDES, sides, strict=True) for name in one}


def _sides(sample: Sample) -> list[Sample]:
    return [{name: sample[f"{side}_{name}"] for name in ("input_ids", "labels")} for side in _SIDES]
