"""Condenser: masked-LM pretraining that makes the CLS vector carry the text's meaning, for retrieval."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM

from elastic.config.section import Section
from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.encoders import TextEncoder
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.condenser import HEAD, PREDICTORS, WEIGHTS_FILE, attach_head, save_with_head, saved_head
from elastic.models.pretrained import rearranged, unread
from elastic.models.weights import empty_parameters, load_whole
from elastic.tasks.base import Batch, Task, piecewise
from elastic.tasks.padding import (
    count_labels,
    pad_batch,
    summed_cross_entropy,
    where_scored,
    with_scored_positions,
)
from elastic.tasks.pretraining.masking import Masker
from elastic.tasks.pretraining.sentences import Shares, random_crop
from elastic.tasks.requirements import require_model

_MAX_PREDICTIONS = 512


class CondenserOptions(Section):
    n_head_layers: PositiveInt = 2
    """Layers in the head."""
    skip_from: NonNegativeInt = 2
    """The hidden state that the head reads at every position but CLS: 0 is the embeddings."""
    late_mlm: bool = False
    """Add the backbone's own masked-LM loss."""
    mask_probability: float = Field(0.15, gt=0, lt=1)
    """The share of a sample's tokens to predict."""
    new_head: bool = False
    """Start with a random head, whether or not `model.name` comes with one."""


class MaskedPassages(Shares):
    """`[CLS] text [SEP]`. The crop and the masked words are drawn afresh in each epoch."""

    def __init__(self, store: TokenStore, room: int, masker: Masker) -> None:
        super().__init__(store, room)
        self.room = room
        self.masker = masker

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        _, document, start, stop = self.share(index)
        return self.masker.mask_words(random_crop(document.tokens[start:stop], self.room, rng), rng)


class Condenser(Task):
    Options = CondenserOptions
    expects_saved_head: ClassVar[bool] = False

    @property
    def room(self) -> int:
        """Tokens of text in a sample."""
        return self.config.data.seq_len - 2

    @cached_property
    def masker(self) -> Masker:
        return Masker(self.tokenizer, self.options.mask_probability, _MAX_PREDICTIONS)

    def encoder(self) -> Encoder:
        data = self.config.data
        return TextEncoder(
            self.tokenizer, data.text_field, append_eos=False, parse_special_tokens=data.parse_special_tokens
        )

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return MaskedPassages(store, self.room, self.masker)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return with_scored_positions(pad_batch(samples, self.tokenizer.pad_token_id, self.config))

    def build_model(self) -> nn.Module:
        require_model(self, PREDICTORS, min_seq_len=3)
        if self.options.skip_from > (layers := self.model_config.num_hidden_layers):
            raise ConfigError(
                f"task.skip_from is {self.options.skip_from}, but the model has {layers} layers; "
                "about half of them is usual"
            )
        with empty_parameters():
            return self._with_head(AutoModelForMaskedLM.from_config(self.model_config))

    def pretrained_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        backbone = super().pretrained_weights(model)
        source = self.config.model
        if not source.name or self.options.new_head:
            return backbone
        head = saved_head(model.get_submodule(HEAD), source.name, source.revision)
        if head is None and self.expects_saved_head:
            raise ConfigError(
                f"model.name: {source.name} has no {WEIGHTS_FILE}; start from the export of a condenser run, "
                "or set task.new_head: true to train a new head"
            )
        named = {f"{HEAD}.{name}": value for name, value in (head or {}).items()}
        return rearranged(backbone, {**unread(backbone), **named})

    def counts(self, batch: Batch) -> dict[str, int]:
        terms = ("head_lm", "late_lm") if self.options.late_mlm else ("head_lm",)
        return dict.fromkeys(terms, count_labels(batch))

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.masked_lm_losses(model, batch)[0]

    def masked_lm_losses(self, model: Any, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The summed losses, and each sequence's final CLS vector."""
        mask, labels = batch["attention_mask"], where_scored(batch["labels"], batch)
        head, predictor = model.get_submodule(HEAD), model.get_submodule(PREDICTORS[model.config.model_type])
        encoded = model.base_model(batch["input_ids"], attention_mask=mask, output_hidden_states=True)
        late = encoded.last_hidden_state
        states = {"head_lm": head(encoded.hidden_states[head.skip_from], late, mask)}
        if self.options.late_mlm:
            states["late_lm"] = late
        losses = {
            term: summed_cross_entropy(predictor(where_scored(state, batch)), labels)
            for term, state in states.items()
        }
        return losses, late[:, 0]

    @piecewise
    def export(self, model: nn.Module, folder: Path, variant: str | None = None) -> None:
        if variant is not None:
            raise ConfigError(f"task {self.config.task.type} has no {variant} export")
        save_with_head(model, folder)

    def load_export(self, folder: Path) -> nn.Module:
        model = self._with_head(load_whole(AutoModelForMaskedLM, folder))
        head = model.get_submodule(HEAD)
        weights = saved_head(head, str(folder))
        if weights is None:
            raise ConfigError(f"{folder} has no {WEIGHTS_FILE}, so it is not the export of a Condenser run")
        head.load_state_dict(weights)
        return model.eval()

    def _with_head(self, backbone: nn.Module) -> nn.Module:
        return attach_head(backbone, self.options.n_head_layers, self.options.skip_from)
