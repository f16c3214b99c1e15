"""Print what `make test-oldest` installs: each requirement at its lower bound, but no Ray or linter."""

import re
import tomllib
from pathlib import Path

# The whole extra brings in a linter for CloudFormation, which needs a newer pydantic than our lowest.
LIGHTER = {"moto[server]": "moto[s3]\nflask\nflask-cors"}

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"] + project["optional-dependencies"]["dev"]:
        if not re.match(r"(ray|ruff|mypy|import-linter|types)\b", requirement):
            print(LIGHTER.get(requirement, requirement).replace(">=", "=="))
