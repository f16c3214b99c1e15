"""Write the tables of docs/configuration.md from the schema: `python -m scripts.config_reference`."""

import inspect
import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from elastic.config.changes import may_change
from elastic.config.schema import RunConfig
from elastic.config.validation import sections_in
from elastic.tasks.registry import BUILT_IN, task_class

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- What follows is written from the schema by `python -m scripts.config_reference`. -->"

_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "boolean", dict: "mapping"}


def render() -> str:
    """The page as it should be: its own introduction, then a table for each section."""
    parts = [PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER, "## Top level"]
    parts += [_table(RunConfig, ""), *_sections(RunConfig, "")]
    for name in BUILT_IN:
        if (options := task_class(name).Options).model_fields:
            parts += [f"## Options of task `{name}`", _table(options, "task.")]
    return "\n\n".join(parts) + "\n"


def _sections(model: type[BaseModel], prefix: str) -> Iterator[str]:
    seen = set()
    for name, field in model.model_fields.items():
        for section in set(sections_in(field.annotation)) - seen:
            seen.add(section)
            key = f"{prefix}{name}"
            key += "[]" if get_origin(field.annotation) is list else ""
            yield from [f"{'###' if prefix else '##'} `{key}`", _prose(inspect.getdoc(section))]
            yield _table(section, f"{key}.")
            yield from _sections(section, f"{key}.")


def _table(model: type[BaseModel], prefix: str) -> str:
    rows = ["| Key | Type | Default | May change | Meaning |", "|---|---|---|---|---|"]
    for name, field in model.model_fields.items():
        if not prefix and any(sections_in(field.annotation)):
            continue
        if not field.description:
            raise ValueError(f"{model.__name__}.{name} has no docstring")
        default = "required" if field.is_required() else _value(field.get_default(call_default_factory=True))
        free = "yes" if may_change(prefix + name) else ""
        cells = [f"`{name}`", _type(field.annotation), default, free, _prose(field.description)]
        rows.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    return "\n".join(rows)


def _type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0])
    if origin is Literal:
        return ", ".join(map(_value, arguments))
    if origin in (Union, types.UnionType):
        return " or ".join(_type(one) for one in arguments if one is not type(None))
    if origin in (list, tuple):
        return "list"
    return _TYPE_NAMES.get(origin or annotation, "mapping")


def _value(value: Any) -> str:
    if value is None or value in ([], {}) or isinstance(value, BaseModel):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _prose(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
