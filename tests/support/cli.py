"""Running the `elastic` command in the test's own process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from elastic.cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def json_lines(self):
        assert self.code == 0, self.err
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]


def elastic(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    return Result(exit_.value.code or 0, out.getvalue(), err.getvalue())


def write_config(folder, config):
    path = Path(folder) / f"{config['name']}.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def snapshot(folder):
    """Every file under the folder with its bytes."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
