"""A run and its config stand for each other, wherever either is asked for."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from elastic.config.load import ConfigSource, load_config
from elastic.config.schema import RunConfig
from elastic.errors import DamagedRunError
from elastic.runs.formats import Stored, parse
from elastic.runs.run import Run

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_LAST_JOB = "job.json"


class _LastJob(Stored):
    config: dict[str, Any]


def run_location(given: str | os.PathLike[str]) -> str:
    """Where the run is, given that or its config's file."""
    text = os.fspath(given)
    is_file = os.path.exists(os.path.expanduser(text)) or text.lower().endswith(_CONFIG_SUFFIXES)
    return load_config(text).run_location if is_file and not names_a_run(text) else text


def config_of(given: ConfigSource | Run, overrides: Sequence[str] = ()) -> RunConfig:
    """As `load_config`. For a run, it is the config that the run last trained with."""
    if isinstance(given, str | os.PathLike) and names_a_run(given):
        given = Run(given)
    return load_config(_stored_config(given) if isinstance(given, Run) else given, overrides)


def names_a_run(given: str | os.PathLike[str]) -> bool:
    """A config is a file on this machine, so a folder or a URI can only be a run."""
    return "://" in os.fspath(given) or Path(os.path.expanduser(given)).is_dir()


def _stored_config(run: Run) -> dict[str, Any]:
    config = run.require_record().config
    # The record has the first config. Keys such as `cluster.*` may have changed since.
    with suppress(FileNotFoundError, DamagedRunError):
        config = parse(_LastJob, run.folder.read(_LAST_JOB), run.folder / _LAST_JOB).config
    return config | {"storage": run.folder.parent.location, "name": run.folder.name}
