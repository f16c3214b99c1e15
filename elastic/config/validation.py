"""Turning the schema's complaints into one message that names each key and its fix."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from elastic.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)

_MAX_PROBLEMS = 8
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


def validate_section(cls: type[Model], mapping: Mapping[str, Any], where: str = "") -> Model:
    """`mapping` as a `cls`, or a ConfigError. `where` is the section's dotted key, such as `task`."""
    try:
        return cls.model_validate(mapping)
    except ValidationError as error:
        problems = _problems(cls, mapping, error.errors(), where)
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    raise ConfigError("\n  ".join(problems))


def nearest(word: str, choices: Sequence[str]) -> str | None:
    """The choice that `word` is most likely a slip for."""
    word = word.strip().lower().replace("-", "_")
    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word, lowered, n=1)
    return lowered[close[0]] if close else None


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The models that a field of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _problems(cls: type[BaseModel], mapping: Any, errors: list[ErrorDetails], where: str) -> list[str]:
    # A union reports once for each of its members, so errors are grouped by the key that the user wrote.
    by_key: dict[tuple[str, ...], list[ErrorDetails]] = {}
    for error in sorted(errors, key=lambda one: one["type"] != "extra_forbidden"):
        by_key.setdefault(_written_key(mapping, error), []).append(error)
    problems, suggested = [], set()
    for key, group in by_key.items():
        dotted = ".".join(filter(None, (where, *key)))
        kind = group[0]["type"]
        if kind == "extra_forbidden":
            meant, known = _meant(cls, key)
            suggested.add(meant)
            if meant:
                advice = f"did you mean {'.'.join(filter(None, (where, *meant)))}?"
            else:
                advice = f"the keys here are {', '.join(known)}" if known else "this section takes no options"
            problems.append(f"unknown key {dotted}; {advice}")
        elif kind == "missing":
            if key not in suggested:
                problems.append(f"{dotted} is required")
        elif not any(other[: len(key)] == key and other != key for other in by_key):
            problems.append(_wrong_value(dotted, group))
    return problems


def _written_key(mapping: Any, error: ErrorDetails) -> tuple[str, ...]:
    """The error's location without the names that pydantic gives to the members of a union."""
    key, value = [], mapping
    for position, part in enumerate(error["loc"], start=1):
        in_mapping = isinstance(value, Mapping) and part in value
        if in_mapping or (isinstance(value, list) and isinstance(part, int) and part < len(value)):
            key.append(str(part))
            value = value[part]
        elif position == len(error["loc"]) and error["type"] in ("missing", "extra_forbidden"):
            key.append(str(part))
    return tuple(key)


def _meant(cls: type[BaseModel], key: tuple[str, ...]) -> tuple[tuple[str, ...] | None, list[str]]:
    """The key that an unknown one probably stands for, and the keys allowed in its place."""
    models = [cls]
    for part in key[:-1]:
        fields = [model.model_fields[part] for model in models if part in model.model_fields]
        if fields:
            models = [inner for field in fields for inner in sections_in(field.annotation)]
    known = [name for model in models for name in model.model_fields]
    elsewhere = [
        (section, name)
        for section, field in cls.model_fields.items()
        for inner in sections_in(field.annotation)
        for name in inner.model_fields
        if name == {"learning_rate": "lr", "batch_size": "global_batch"}.get(key[-1], key[-1])
    ]
    if len(elsewhere) == 1:
        return elsewhere[0], known
    near = nearest(key[-1], known)
    return ((*key[:-1], near) if near else None), known


def _wrong_value(dotted: str, group: list[ErrorDetails]) -> str:
    value = group[0]["input"]
    for error in group:
        if error["type"] == "value_error":
            message = error["msg"].removeprefix("Value error, ")
            return message if not dotted or f"{dotted}." in message else f"{dotted}: {message}"
    wanted = " or ".join(dict.fromkeys(_wanted(error) for error in group))
    shown = "empty" if value is None else _SHORT.repr(value)
    return f"{dotted} is {shown}, but should {wanted}"


def _wanted(error: ErrorDetails) -> str:
    kind = error["type"]
    if kind in ("model_type", "dict_type"):
        return "hold keys and values"
    if kind.startswith("int_"):
        return "be a whole number"
    if kind.startswith("float_"):
        return "be a number, such as 0.001 or 1e-3"
    if kind.startswith("bool_"):
        return "be true or false"
    if kind == "string_type":
        return "be text (put it in quotes)"
    return error["msg"].partition(" should ")[2] or error["msg"]
