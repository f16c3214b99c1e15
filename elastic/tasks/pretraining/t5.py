"""T5: an encoder and a decoder trained on span corruption."""

from functools import cached_property

import numpy as np
from pydantic import Field
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from elastic.config.schema import RunConfig
from elastic.config.section import Section
from elastic.data.documents import Samples
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.configs import resolve_model_config
from elastic.tasks.base import Batch, Generation
from elastic.tasks.encoder_decoder import EncoderDecoder
from elastic.tasks.generation import decoded, generate
from elastic.tasks.pretraining.span_corruption import CorruptedBlocks, Noise
from elastic.tasks.requirements import require_model


class T5Options(Section):
    noise_density: float = Field(0.15, gt=0, le=0.9)
    """The share of tokens to hide."""
    mean_span_length: float = Field(3.0, ge=1)
    """The mean number of tokens in a hidden span."""


class T5(EncoderDecoder):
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

    def build_model(self) -> nn.Module:
        require_model(self, ["t5"], min_seq_len=3)
        self._check_tokenizer()
        return super().build_model()

    def sample_generation(self, model: nn.Module, batch: Batch) -> Generation:
        settings = {"do_sample": False, "max_new_tokens": self.config.eval.max_new_tokens}
        written = generate(self, model, input_ids=batch["input_ids"], **settings)
        parts = batch["input_ids"][0], written[0, 1:], batch["labels"][0]
        return Generation(*(decoded(self, part) for part in parts))
