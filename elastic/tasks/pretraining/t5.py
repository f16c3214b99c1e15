"""T5: an encoder and a decoder trained on span corruption."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedTokenizerBase

from elastic.config.schema import RunConfig
from elastic.config.section import Section
from elastic.data.documents import Sample, Samples
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.configs import resolve_model_config
from elastic.models.weights import empty_parameters
from elastic.tasks.base import Batch, Task, piecewise
from elastic.tasks.padding import count_labels, pad_batch, summed_cross_entropy
from elastic.tasks.pretraining.span_corruption import CorruptedBlocks, Noise
from elastic.tasks.requirements import require_model


class T5Options(Section):
    noise_density: float = Field(0.15, gt=0, le=0.9)
    """The share of tokens to hide."""
    mean_span_length: float = Field(3.0, ge=1)
    """The mean number of tokens in a hidden span."""


class T5(Task):
    Options = T5Options

    @classmethod
    def resolve_model_config(
        cls, config: RunConfig, tokenizer: PreTrainedTokenizerBase
    ) -> PreTrainedConfig | None:
        """A new model has an untied head, as T5 v1.1 does. A pretrained one stays as it is."""
        model = config.model
        if not model.name and model.config.get("model_type") == "t5":
            defaults = {"tie_word_embeddings": False, "decoder_start_token_id": tokenizer.pad_token_id}
            model = model.model_copy(update={"config": defaults | model.config})
        return resolve_model_config(model, tokenizer)

    @property
    def noise(self) -> Noise:
        return Noise(self.options.noise_density, self.options.mean_span_length)

    @property
    def has_own_head(self) -> bool:
        # T5Config always says that it is tied. This is the one trace it keeps of having been asked not to be.
        return not self.model_config.scale_decoder_outputs

    @cached_property
    def sentinels(self) -> np.ndarray:
        vocabulary = self.tokenizer.get_vocab()
        ids: list[int] = []
        while (name := f"<extra_id_{len(ids)}>") in vocabulary:
            ids.append(vocabulary[name])
        return np.array(ids, np.int64)

    def _check_tokenizer(self) -> None:
        seq_len = self.config.data.seq_len
        if (
            self.tokenizer.eos_token_id is None
            or self.tokenizer.pad_token_id is None
            or not len(self.sentinels)
        ):
            raise ConfigError(
                "t5 needs a tokenizer with end-of-text, padding and sentinels such as <extra_id_0>; "
                "set model.tokenizer to a T5 tokenizer, or bytes"
            )
        _, spans = self.noise.counts(self.noise.block_length(seq_len))
        if spans > len(self.sentinels):
            raise ConfigError(
                f"data.seq_len {seq_len} makes {spans} spans, but the tokenizer has {len(self.sentinels)} "
                "sentinels; shorten it, raise task.mean_span_length or lower task.noise_density"
            )

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        length = self.noise.block_length(self.config.data.seq_len)
        eos = self.tokenizer.eos_token_id
        return CorruptedBlocks(store, length, self.noise, self.sentinels, eos, keep_tail=not training)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        batch = pad_batch(samples, self.tokenizer.pad_token_id)
        if batch["attention_mask"].all():
            del batch["attention_mask"]
        return batch

    def build_model(self) -> nn.Module:
        require_model(self, ["t5"], min_seq_len=3)
        self._check_tokenizer()
        with empty_parameters():
            model = AutoModelForSeq2SeqLM.from_config(self.model_config)
            if self.has_own_head:
                model.lm_head = nn.Linear(model.config.d_model, model.config.vocab_size, bias=False)
                # Without these, any later `tie_weights` would undo it.
                del model.all_tied_weights_keys["lm_head.weight"]
                model._tied_weights_keys = dict(model.all_tied_weights_keys)
        return model

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"tokens": count_labels(batch)}

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        logits = model(
            input_ids=batch["input_ids"],
            attention_mask=batch.get("attention_mask"),
            decoder_input_ids=model.prepare_decoder_input_ids_from_labels(batch["labels"]),
            use_cache=False,
        ).logits
        return {"tokens": summed_cross_entropy(logits, batch["labels"])}

    @piecewise
    def export(self, model: Any, folder: Path, variant: str | None = None) -> None:
        super().export(model, folder, variant)
        if self.has_own_head:
            # As in the published v1.1 configs, so that every release of transformers reads it as untied.
            path = folder / "config.json"
            stated = json.loads(path.read_text()) | {"tie_word_embeddings": False}
            path.write_text(json.dumps(stated, indent=2, sort_keys=True) + "\n")
