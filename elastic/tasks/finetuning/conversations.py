"""How the first release encoded chats. It is kept as it was, to make a stored run's tokens again.

New runs use `elastic.data.chat`.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from elastic.data.chat.template import DEFAULT_DATE, with_fixed_date
from elastic.data.documents import Document, Malformed, Row, Unusable
from elastic.data.encoders import describe

Message = dict[str, Any]
Span = tuple[int, int]
_MARKER = "\ue000answer\ue000"


class _BrokenRowError(Exception):
    pass


class _Rendered(NamedTuple):
    text: str
    answers: list[Span]
    """Character offsets into `text`."""
    is_chat: bool


class ConversationEncoder:
    """Each row becomes one document of at most `length` tokens, cut at its end.

    A row is tokenised whole, as the model will see it, and the answers are found by character offset.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, length: int, day: date = DEFAULT_DATE) -> None:
        self.day = day
        self.tokenizer = tokenizer
        self.length = length
        start = tokenizer.bos_token_id
        self._start = [start] if tokenizer("a")["input_ids"][:1] == [start] else []

    @property
    def fields(self) -> Sequence[Sequence[str]]:
        return [["messages", "tools"], ["messages"], ["prompt", "completion"]]

    @property
    def settings(self) -> Mapping[str, Any]:
        return {
            "encoder": "conversation",
            "length": self.length,
            "template": self.tokenizer.chat_template,
            "day": self.day.isoformat(),
        }

    def encode(self, rows: Sequence[Row]) -> Sequence[Document | Unusable | Malformed]:
        results = [self._render(row) for row in rows]
        rendered = [one for one in results if isinstance(one, _Rendered)]
        self._backends[False].encode_special_tokens = True  # Each time, since pickling forgets it.
        encodings = {
            is_chat: iter(
                backend.encode_batch(
                    [one.text for one in rendered if one.is_chat == is_chat], add_special_tokens=False
                )
            )
            for is_chat, backend in self._backends.items()
        }
        return [
            self._document(one, next(encodings[one.is_chat])) if isinstance(one, _Rendered) else one
            for one in results
        ]

    @cached_property
    def _backends(self) -> dict[bool, Tokenizer]:
        """A template spells special tokens on purpose. In a plain prompt they stay text."""
        backends = {}
        for is_chat in (False, True):
            backends[is_chat] = backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
            backend.no_padding()
            backend.no_truncation()
            backend.post_processor = None  # It may trim spaces out of the offsets.
        return backends

    def _document(self, row: _Rendered, encoding: Encoding) -> Document | Unusable:
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        tokens, is_answer = np.array(encoding.ids, np.int64), np.zeros(len(starts), bool)
        for start, end in row.answers:
            is_answer |= (ends > start) & (starts < end)
        if not row.is_chat:
            tokens = np.concatenate([np.array(self._start, np.int64), tokens, [self.tokenizer.eos_token_id]])
            is_answer = np.concatenate([np.zeros(len(self._start), bool), is_answer, [True]])
        # Nothing comes before the first token to predict it from.
        is_answer[:1] = False
        if not is_answer.any():
            return Unusable("no answer")
        if not is_answer[: self.length].any():
            return Unusable("no label left within data.seq_len")
        cut = "the answer runs past data.seq_len" if is_answer[self.length :].any() else None
        return Document(tokens[: self.length], loss_mask=is_answer[: self.length], cut=cut)

    def _render(self, row: Row) -> _Rendered | Unusable | Malformed:
        try:
            if "messages" in row:
                tools = _parsed(row["tools"], "tools") if row.get("tools") else None
                return self._chat(_messages(row["messages"], "messages"), 0, tools)
            prompt, completion = row["prompt"], row["completion"]
            if isinstance(prompt, list):
                asked = _messages(prompt, "prompt")
                if isinstance(completion, str):
                    completion = [{"role": "assistant", "content": completion}]
                return self._chat(asked + _messages(completion, "completion"), len(asked), None)
            prompt, completion = _text(prompt, "prompt"), _text(completion, "completion")
        except _BrokenRowError as error:
            return Malformed(str(error))
        if not completion.strip():
            return Unusable("no answer")
        return _Rendered(prompt + completion, [(len(prompt), len(prompt) + len(completion))], is_chat=False)

    def _chat(self, messages: list[Message], first_answer: int, tools: Any) -> _Rendered | Unusable:
        turns = [n for n in range(first_answer, len(messages)) if messages[n]["role"] == "assistant"]
        if not turns:
            return Unusable("no answer")
        text, marked = self._apply(messages, tools, marks=True)
        if marked:
            begin = len(self._apply(messages[:first_answer], tools)[0]) if first_answer else 0
            return _Rendered(text, [span for span in marked if span[1] > begin], is_chat=True)
        return _Rendered(text, [self._find_answer(messages, n, text, tools) for n in turns], is_chat=True)

    def _find_answer(self, messages: list[Message], turn: int, text: str, tools: Any) -> Span:
        """What the model would have to generate in this turn, through the token that ends it."""
        if turn:
            before, _ = self._apply(messages[:turn], tools, prompt=True)
            through, _ = self._apply(messages[: turn + 1], tools)
            if through.startswith(before) and text.startswith(through):
                ends_in_special = through.rstrip().endswith(self._specials)
                return len(before), len(through.rstrip() if ends_in_special else through)

        # Some templates render a turn differently once another follows it. See what its content replaces.
        swapped = [*messages[:turn], {"role": "assistant", "content": _MARKER}, *messages[turn + 1 :]]
        before, marker, after = self._apply(swapped, tools)[0].partition(_MARKER)
        if not (marker and text.startswith(before) and text.endswith(after)):
            raise _BrokenRowError(
                f"cannot tell where the chat template puts message {turn + 1}; set task.chat_template to one "
                "that wraps each answer in {% generation %} and {% endgeneration %}"
            )
        gap = "".join(takewhile(str.isspace, after))
        closing = max(
            (token for token in self._specials if after.startswith(gap + token)), key=len, default=""
        )
        return len(before), len(text) - len(after) + (len(gap + closing) if closing else 0)

    @cached_property
    def _specials(self) -> tuple[str, ...]:
        return tuple(str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    def _apply(
        self, messages: list[Message], tools: Any, *, prompt: bool = False, marks: bool = False
    ) -> tuple[str, list[Span]]:
        """The chat as text, and with `marks` the spans that the template itself marks as generated."""
        if not self.tokenizer.chat_template:
            raise _BrokenRowError(
                "the tokenizer has no chat template; set task.chat_template, or use prompt and completion"
            )
        template, dates = with_fixed_date(self.tokenizer.get_chat_template(tools=tools), self.day)
        marks = marks and "endgeneration" in template
        try:
            texts, spans = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=template,
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=marks,
                **self.tokenizer.special_tokens_map,
                **dates,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise _BrokenRowError(f"the chat template refuses these messages: {error}") from error
        return texts[0], spans[0] if marks else []


def _text(value: object, field: str) -> str:
    """A number is taken as its text, since a column of answers such as 42 is often typed as numbers."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    if value is None:
        return ""
    raise _BrokenRowError(f'field "{field}" is {describe(value)}, not text')


def _parsed(value: object, field: str) -> object:
    """A table with no nested values, such as CSV, holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise _BrokenRowError(f'field "{field}" is text that is not JSON; it should be a list') from None


def _messages(value: object, field: str) -> list[Message]:
    value = _parsed(value or [], field)
    if not isinstance(value, list):
        raise _BrokenRowError(f'field "{field}" is {describe(value)}, not a list of messages')
    messages = []
    for number, given in enumerate(value, 1):
        if not isinstance(given, dict):
            raise _BrokenRowError(f'message {number} of "{field}" is {describe(given)}, not an object')
        # Parquet gives every message each key that any has, and templates test whether a key is there.
        message = {key: item for key, item in given.items() if item is not None}
        if "tool_calls" in message:
            message.setdefault("content", "")
        if not isinstance(message.get("role"), str) or "content" not in message:
            found = ", ".join(f'"{key}"' for key in message) or "nothing"
            raise _BrokenRowError(f'message {number} of "{field}" needs "role" and "content" (found {found})')
        messages.append(message)
    return messages
