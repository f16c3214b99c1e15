"""The shapes of row that `sft` reads: chats, instructions, questions and answers, and plain prompts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from elastic.data.chat.messages import ROLE_KEYS, Chat, Message, MessageReader
from elastic.data.chat.shapes import ANSWERS, CHATS, EXTRAS, QUESTIONS
from elastic.data.chat.template import RESERVED
from elastic.data.chat.values import (
    BrokenRowError,
    UnusableRowError,
    as_list,
    as_object,
    as_text,
    canonical,
    is_blank,
    parsed,
)
from elastic.data.documents import Row

PromptFormat = Literal["chat", "plain"]

_STARTS_AS_A_LIST = re.compile(r"\s*\[\s*\{")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_SAYS = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_NO_TEMPLATE_APPLIED = (
    "row(s) have prompt and completion as text, so the model's chat template is not applied; "
    "set task.prompt_format to chat to apply it, or to plain if they are meant as they are"
)
_UNUSED = 'row(s) have "{}", which a plain prompt does not use; set task.prompt_format: chat'
_WEIGHTED = 'row(s) have a "weight" other than 0 or 1, and count as if it were 1'
_REJECTED = 'row(s) have a "label" of false, as rejected completions do, and are learned like the others'
_TWO_SYSTEMS = 'row(s) have a system message, so their other "system" text is not used'


class Plain(NamedTuple):
    """Text that goes to the model as it is."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class RowReader:
    roles: Mapping[str, str]
    separator: str
    prompt_format: PromptFormat | None
    has_template: bool

    def read(self, row: Row, warnings: list[str]) -> Chat | Plain:
        _check_weight(row.get("weight"), warnings)
        reader = MessageReader(self.roles, self.separator, warnings)
        if name := next((name for name in CHATS if name in row), None):
            return _chat(row, reader.read(row[name], name), warnings)
        asks = min((name for name in QUESTIONS if name in row), key=EXTRAS.__contains__)
        answers = next(name for name in ANSWERS if name in row)
        if answers == "completion" and str(row.get("label")).lower() == "false":
            warnings.append(_REJECTED)
        if self._is_plain(row, asks, answers):
            return self._plain(row, asks, answers, warnings)
        asked = _turns(row, asks, reader) or [Message("user", _question(row, asks))]
        answered = _turns(row, answers, reader)
        if not answered:
            answered = [Message("assistant", _text(row, answers), is_learned=True)]
        if reasoning := _text(row, "reasoning_content") or _text(row, "reasoning"):
            answered[-1] = replace(answered[-1], reasoning=answered[-1].reasoning or reasoning)
        messages = [*_history(row, reader), *(replace(one, is_learned=False) for one in asked), *answered]
        return _chat(row, [replace(one, number=n) for n, one in enumerate(messages, 1)], warnings)

    def _is_plain(self, row: Row, asks: str, answers: str) -> bool:
        if _holds_messages(row, asks) or _holds_messages(row, answers):
            return False
        if self.prompt_format:
            return self.prompt_format == "plain"
        return (asks, answers) == ("prompt", "completion")

    def _plain(self, row: Row, asks: str, answers: str, warnings: list[str]) -> Plain:
        if self.has_template and not self.prompt_format:
            warnings.append(_NO_TEMPLATE_APPLIED)
        used = (asks, "weight", "label", *(() if asks == "prompt" else ("input", "context", "question")))
        unused = [name for name in EXTRAS if name not in used and not is_blank(row.get(name))]
        warnings += map(_UNUSED.format, unused)
        if not (completion := _text(row, answers)).strip():
            raise UnusableRowError("no answer")
        return Plain(_text(row, asks) if asks == "prompt" else _question(row, asks), completion)


def _text(row: Row, name: str) -> str:
    try:
        return as_text(row.get(name), f'field "{name}"')
    except BrokenRowError as error:
        way_out = f"; to leave it unread, set data.columns: {{{name}: null}}" if name in EXTRAS else ""
        raise BrokenRowError(f"{error}{way_out}") from None


def _holds_messages(row: Row, name: str) -> bool:
    return (name in ("prompt", "completion") or not isinstance(row[name], str)) and holds_messages(row[name])


def holds_messages(value: object) -> bool:
    """Any other JSON stays text, since a model may be taught to write it."""
    if isinstance(value, str):
        return bool(_STARTS_AS_A_LIST.match(value) and _NAMES_A_ROLE.search(value) and _SAYS.search(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _turns(row: Row, name: str, reader: MessageReader) -> list[Message]:
    value = row[name]
    if not _holds_messages(row, name):
        return []
    if isinstance(value, list) and all(isinstance(one, dict) and one.get("type") for one in value):
        role = "user" if name in QUESTIONS else "assistant"
        value = value if any(key in value[0] for key in ROLE_KEYS) else [{"role": role, "content": value}]
    return reader.read(value, name)


def _question(row: Row, asks: str) -> str:
    """The instruction, then what it is about, with a blank line between."""
    names = dict.fromkeys([asks, "context", "input", *["question"] * (asks == "instruction")])
    return "\n\n".join(dict.fromkeys(text for name in names if (text := _text(row, name)).strip()))


def _history(row: Row, reader: MessageReader) -> list[Message]:
    """Earlier turns: messages, or pairs of a question and its answer."""
    turns = as_list(row.get("history"), 'field "history"')
    if all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [{"role": roles[n], "content": pair[n]} for pair in turns for n in (0, 1)]
    return reader.read(turns, "history")


def _chat(row: Row, messages: list[Message], warnings: list[str]) -> Chat:
    if (system := _text(row, "system") or _text(row, "system_prompt")).strip():
        if not messages or messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif messages[0].content != system:
            warnings.append(_TWO_SYSTEMS)
    what = 'field "chat_template_kwargs"'
    options = as_object(parsed(row.get("chat_template_kwargs") or {}, what) or {}, what)
    if taken := sorted(options.keys() & RESERVED):
        raise BrokenRowError(f'{what} sets "{taken[0]}", which is not an option of a template')
    tools = _objects(row, "tools", warnings) or _objects(row, "functions", warnings)
    return Chat(messages, tools, _objects(row, "documents", warnings), canonical(options, warnings))


def _objects(row: Row, name: str, warnings: list[str]) -> list[dict[str, Any]]:
    entries, what = as_list(row.get(name), f'field "{name}"'), f'an entry of "{name}"'
    if name == "documents":
        entries = [{"text": one} if isinstance(one, str) else one for one in entries]
    return [as_object(canonical(parsed(one, what), warnings), what) for one in entries]


def _check_weight(value: object, warnings: list[str]) -> None:
    text = "1" if is_blank(value) else str(value).strip().lower()
    if text in ("0", "0.0", "false"):
        raise UnusableRowError("its weight is 0")
    if text not in ("1", "1.0", "true"):
        warnings.append(_WEIGHTED)
