"""`elastic init`."""

import shlex
import textwrap
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from elastic.cli.output import warn
from elastic.errors import ConfigError, InputError
from elastic.reports.text import printable

PASS_FLAGS_THROUGH = {"ignore_unknown_options": True}
_DEFAULT_FILE = "config.yaml"


def init(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]", help=f"The config to write; {_DEFAULT_FILE} by default."),
    ] = None,
    from_hf: Annotated[
        str | None,
        typer.Option(
            "--from-hf",
            metavar="FILE|FLAGS",
            help="Convert a Hugging Face training command: flags, a JSON or YAML file, or a launch script.",
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="With --from-hf: the devices that Trainer ran on.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="With --from-hf: what the script trains, where it cannot be told."),
    ] = None,
    to: Annotated[
        str | None, typer.Option("--to", metavar="FILE", help="The same as FILE; - is standard output.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a starter config, or convert one from Trainer."""
    words = list(words or [])
    if to is None and words and (words[0].endswith((".yaml", ".yml")) or from_hf is None):
        to = words.pop(0)
    to = to or _DEFAULT_FILE
    if from_hf is None and (words or workers or task or to.startswith("--")):
        raise InputError("init takes one file name; to convert Trainer's flags, put --from-hf before them")
    remarks: list[str] = []
    if from_hf is None:
        text = (resources.files("elastic.config") / "starter.yaml").read_text(encoding="utf-8")
    else:
        remarks, text = _convert([from_hf, *words], workers, task, to)
    if to == "-":
        print(text, end="")
        return
    _write(Path(to), text, force)
    print(*remarks, printable(f"wrote {to}; edit it, then run `elastic check {to}`"), sep="\n")


def _convert(words: list[str], workers: int | None, task: str | None, to: str) -> tuple[list[str], str]:
    """What the user should know, and the config with that as its opening comment."""
    import yaml

    from elastic.config.from_trainer import Conversion
    from elastic.config.from_trainer.command import read_trainer_arguments
    from elastic.config.load import load_config
    from elastic.config.schema import RunConfig

    conversion = Conversion(read_trainer_arguments(words), workers, task)
    remarks = list(conversion.notes)
    try:
        load_config(conversion.config)
    except ConfigError as error:
        remarks.append(f"Mend this before training: {error}")
    if conversion.unmapped:
        remarks += ["Not mapped:", *(f"  {line}" for line in conversion.unmapped)]
    if conversion.not_needed:
        names = ", ".join(conversion.not_needed)
        remarks += [
            "Not needed here:",
            textwrap.fill(names, 100, initial_indent="  ", subsequent_indent="  "),
        ]
    warnings = [*conversion.warnings]
    if conversion.checkpoint:
        command = shlex.join(["elastic", "import", conversion.checkpoint, _DEFAULT_FILE if to == "-" else to])
        warnings.append(f"run `{command}` before `elastic train`, or the run starts from step 0")
    for warning in warnings:
        warn(warning)
    opening = ["Converted from Hugging Face Trainer's arguments.", *(f"Warning: {one}" for one in warnings)]
    header = "".join(f"# {line}\n" for line in printable("\n".join([*opening, *remarks])).splitlines())
    remarks = printable("\n".join(remarks)).splitlines()
    ordered = {key: conversion.config[key] for key in RunConfig.model_fields if key in conversion.config}
    return remarks, f"{header}\n{yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True)}"


def _write(path: Path, text: str, force: bool) -> None:
    if path.is_file() and not force:
        raise InputError(f"{path} exists; name another file, or give --force to replace it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
