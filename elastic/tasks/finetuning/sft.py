"""Supervised fine-tuning: prompts or chats, with the loss on the answers alone."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import JsonValue, field_validator
from torch import nn

from elastic.config.section import Section
from elastic.data.chat.encoder import ChatEncoder, ChatSettings
from elastic.data.chat.rows import PromptFormat
from elastic.data.chat.template import DEFAULT_DATE, RESERVED, is_dated
from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.cross_entropy import IGNORED
from elastic.tasks.base import Batch
from elastic.tasks.causal_lm import CausalLM
from elastic.tasks.finetuning.conversations import ConversationEncoder
from elastic.tasks.padding import pad_batch

PACKABLE = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "starcoder2",
)
"""Models that a test shows to keep rows apart when `position_ids` restart. Others may silently mix them."""
_PROBE_LABELS = 16


class ChatOptions(Section):
    chat_template: str | None = None
    """A Jinja template to use, and export, in place of the tokenizer's own."""
    template_options: dict[str, JsonValue] | None = None
    """Variables for the chat template, such as `{enable_thinking: false}`. A row's own
    `chat_template_kwargs` override them."""
    template_date: date | None = None
    """The day that a chat template takes for today. The default is 2026-01-01."""
    prompt_format: PromptFormat | None = None
    """Whether a question and its answer go through the template as a `chat`, or are joined as `plain` text.
    By default `prompt` with `completion` is plain, and every other pair is a chat."""
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] | None = None
    """What the files' own names for roles mean, such as `{customer: user, agent: assistant}`."""

    @field_validator("template_options")
    @classmethod
    def _are_options(cls, options: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        if taken := sorted(RESERVED.intersection(options or ())):
            raise ValueError(f"{taken[0]} is set for each row, and is not an option of a template")
        return options


class SftOptions(ChatOptions):
    packing: bool = False
    """Fill each sample with several rows, none of which attends to another."""


class Packs:
    """The rows of each packed sample. Packing takes every row's length, so it is done once and stored.

    The table holds the number of packs, then where each starts and the last ends, then their rows.
    """

    def __init__(self, store: TokenStore, capacity: int) -> None:
        self._table = store.table(f"packs of {capacity}", partial(self._build, store, capacity))
        self._count = int(self._table[0])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> list[int]:
        place = 1 + range(self._count)[index]
        start, stop = self._table[place : place + 2]
        return self._table[start:stop].tolist()

    @staticmethod
    def _build(store: TokenStore, capacity: int) -> Iterator[np.ndarray]:
        packs = pack_rows(store.lengths(), capacity)
        yield np.array([len(packs)])
        yield np.cumsum([len(packs) + 2, *map(len, packs)])
        yield np.fromiter(chain.from_iterable(packs), np.int64)


class Answers:
    """One row a sample, or with `packs` several."""

    def __init__(self, store: TokenStore, packs: Packs | None) -> None:
        self.store = store
        self.packs = packs

    def __len__(self) -> int:
        return len(self.store if self.packs is None else self.packs)

    def documents(self, index: int) -> Sequence[int]:
        return [index] if self.packs is None else self.packs[index]

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        rows: list[Any] = [self.store.document(number) for number in self.documents(index)]
        sample = {
            "input_ids": np.concatenate([row.tokens for row in rows]),
            "labels": np.concatenate([np.where(row.loss_mask, row.tokens, IGNORED) for row in rows]),
        }
        if self.packs is not None:
            sample["position_ids"] = np.concatenate([np.arange(len(row.tokens)) for row in rows])
        return sample


def pack_rows(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Best fit, longest row first. No row is split."""
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    order = np.argsort(-lengths, kind="stable")
    for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            room = capacity
            pack: list[int] = []
            packs.append(pack)
        else:
            room = rooms[place]
            pack = by_room[room].pop()
            if not by_room[room]:
                del rooms[place]
        pack.append(row)
        if not by_room[room - length]:
            insort(rooms, room - length)
        by_room[room - length].append(pack)
    return packs


def first_labels(sample: Sample) -> Sample:
    """The prompt and the start of its answer."""
    stop = np.flatnonzero(sample["labels"] != IGNORED)[:_PROBE_LABELS][-1] + 1
    return {name: values[:stop] for name, values in sample.items()}


class ChatTask(CausalLM):
    """What the recipes that read prompts and chats share."""

    Options: ClassVar[type[Section]] = ChatOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.options.chat_template is not None:
            self.tokenizer.chat_template = self.options.chat_template

    def encoder(self) -> Encoder:
        if not self.tokenizer.is_fast or self.tokenizer.eos_token_id is None:
            raise ConfigError(
                f"{self.config.task.type} needs a tokenizer with an end-of-text token and a tokenizer.json; "
                "set model.tokenizer"
            )
        encoder = self._chat_encoder()
        if self.options.chat_template is not None and (fault := encoder.template_fault()):
            raise ConfigError(f"task.chat_template: {fault}")
        return encoder

    def stop_tokens(self) -> list[int]:
        return self._chat_encoder().stop_tokens()

    def collate(self, samples: Sequence[Sample]) -> Batch:
        batch = pad_batch(samples, self.tokenizer.pad_token_id, self.config)
        # No causal model looks right, to the padding; and given a mask, none would look for packed rows.
        del batch["attention_mask"]
        return self.mark_padding(batch, samples)

    def _chat_encoder(self) -> ChatEncoder:
        data, options = self.config.data, self.options
        settings = ChatSettings(
            length=data.seq_len,
            prompt_format=options.prompt_format,
            roles=options.roles or {},
            template_options=options.template_options or {},
            template_date=options.template_date or DEFAULT_DATE,
            parse_special_tokens=data.parse_special_tokens,
        )
        return ChatEncoder(self.tokenizer, settings)


class Sft(ChatTask):
    Options = SftOptions

    def earlier_encoders(self, began: date) -> Sequence[Encoder]:
        # A template read the clock where and when the tokens were made, which may be before the run began.
        shifts = (0, -1, 1, -2) if is_dated(str(self.tokenizer.chat_template)) else (0,)
        days = [began + timedelta(shift) for shift in shifts]
        return [ConversationEncoder(self.tokenizer, self.config.data.seq_len, day) for day in days]

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return Answers(store, Packs(store, self.config.data.seq_len) if self.options.packing else None)

    def shorten(self, sample: Sample) -> Sample:
        return first_labels(sample)

    def build_model(self) -> nn.Module:
        model = super().build_model()
        if self.options.packing:
            self._check_packing()
        return model

    def _check_packing(self) -> None:
        if self.model_config.model_type not in PACKABLE:
            raise ConfigError(
                f"task.packing: a {self.model_config.model_type} model is not known to keep rows apart; "
                f"turn packing off, or use one of {', '.join(PACKABLE)}"
            )
        attention = self.config.model.config.get("attn_implementation") or ""
        if "flash" in attention and self.config.train.micro_batch > 1:
            raise ConfigError(
                f"task.packing: {attention} keeps packed rows apart only with train.micro_batch: 1; "
                "set that, and raise data.seq_len instead"
            )
