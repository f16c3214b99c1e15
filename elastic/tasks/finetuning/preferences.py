"""The encoder of `dpo`: a pair of answers, in the shapes that are published, as two rows of `sft`."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from elastic.data.chat.encoder import ChatEncoder
from elastic.data.chat.messages import MessageReader
from elastic.data.chat.rows import holds_messages
from elastic.data.chat.shapes import CHATS, EXTRAS, PREFERENCES, QUESTIONS
from elastic.data.chat.values import BrokenRowError, UnusableRowError, as_list, as_text, is_blank
from elastic.data.documents import Document, Malformed, Row, Unusable
from elastic.data.rows import RowEncoder

_PROMPTS = (*QUESTIONS, *CHATS)
_KEPT = tuple(name for name in EXTRAS if name not in ("label", "reasoning", "reasoning_content"))


class PreferenceEncoder(RowEncoder):
    """A document's two parts are the prompt with the chosen answer, and the prompt with the rejected one."""

    fields = PREFERENCES
    optional_fields = tuple(dict.fromkeys((*_PROMPTS, *_KEPT)))
    reads_json = True

    def __init__(self, chats: Any) -> None:
        self._chats: ChatEncoder = chats

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**self._chats.settings, "encoder": "preferences"}

    def encode_row(self, row: Row) -> Document | Unusable | Malformed:
        sides = []
        for name, side in zip(("chosen", "rejected"), self._chats.encode(self._as_sft(row)), strict=True):
            if isinstance(side, Malformed):
                return Malformed(side.cause.replace('"completion"', f'"{name}"'))
            if isinstance(side, Unusable):
                return Unusable(f"{side.reason} ({name})")
            sides.append(side)
        chosen, rejected = sides
        if np.array_equal(chosen.tokens, rejected.tokens):
            return Unusable(f"the two answers are the same{' within data.seq_len' if chosen.cut else ''}")
        return Document.of_parts(
            [chosen.tokens, rejected.tokens],
            loss_mask=np.concatenate([np.asarray(one.loss_mask) for one in sides]),
            cut=chosen.cut or rejected.cut,
            warnings=tuple(dict.fromkeys(chosen.warnings + rejected.warnings)),
        )

    def _as_sft(self, row: Row) -> list[Row]:
        names = next(pair for pair in PREFERENCES if pair[0] in row)
        answers: list[Any] = [_answer(row[name], name) for name in names]
        if blank := [name for name, answer in zip(names, answers, strict=True) if is_blank(answer)]:
            raise UnusableRowError(f'no answer in "{blank[0]}"')
        asked = _asked(row)
        if all(isinstance(one, list) for one in answers):
            shared = self._shared_turns(answers, asked.get("prompt"))
            if shared:  # The answers are whole conversations, so any other prompt only repeats them.
                asked = {name: value for name, value in asked.items() if name not in (*QUESTIONS, "history")}
                asked["prompt"], answers = answers[0][:shared], [one[shared:] for one in answers]
        elif asked.keys().isdisjoint(QUESTIONS) and all(isinstance(one, str) for one in answers):
            # It ends before a space, so that no word is cut in two and each answer starts as a word does.
            common = re.match(r"(?s).*\S(?=\s)", os.path.commonprefix(answers))  # noqa: RUF071
            if common:
                asked["prompt"], answers = common[0], [one[common.end() :] for one in answers]
        if asked.keys().isdisjoint(QUESTIONS):
            raise UnusableRowError("no prompt, and the two answers do not begin alike")
        return [{**asked, "completion": answer} for answer in answers]

    def _shared_turns(self, answers: Sequence[list[Any]], prompt: object) -> int:
        """How many messages of each are the conversation before its answer. 0 if they are only answers."""
        alike = len(
            [*takewhile(lambda pair: pair[0] == pair[1], zip(*(one[:-1] for one in answers), strict=False))]
        )
        reader = MessageReader(self._chats.options.roles, "", [])
        opens_with_answer = [reader.read(one[:1], "chosen")[0].role == "assistant" for one in answers]
        if any(opens_with_answer) and prompt:
            return 0
        if isinstance(prompt, list) and answers[0][: len(prompt)] != prompt:
            raise BrokenRowError(
                "the answers are whole conversations, and do not begin with the row's prompt"
            )
        if not alike and not any(opens_with_answer):
            raise UnusableRowError("the two conversations do not begin alike")
        return alike


def _answer(value: object, name: str) -> str | list[Any]:
    if isinstance(value, dict) or holds_messages(value):
        return as_list(value, f'field "{name}"')
    return "" if is_blank(value) else as_text(value, f'field "{name}"')


def _asked(row: Row) -> dict[str, Any]:
    """The row's prompt and all that goes with it, under the names that `sft` reads."""
    asked = {name: row[name] for name in (*QUESTIONS, *_KEPT) if name in row}
    if isinstance(request := asked.get("input"), dict) and "messages" in request:  # As OpenAI's API takes it.
        del asked["input"]
        return asked | {"prompt": request["messages"], "tools": request.get("tools")}
    chat = next((row[name] for name in CHATS if name in row), None)
    if chat is not None and asked.keys().isdisjoint(QUESTIONS):
        asked["prompt"] = chat
    if holds_messages(asked.get("prompt")):
        asked["prompt"] = as_list(asked["prompt"], 'field "prompt"')
    return asked
