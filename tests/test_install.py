"""The package works when it is installed, far from its checkout. Nothing here needs a network."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.own_script import write_script
from tests.support.runs import write_corpus

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]


def run(*command, cwd):
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    return next((source / "dist").glob("*.whl"))


def from_git(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--no-verify", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[from_wheel, from_git])
def environment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    source, environment = folder / "source", folder / "venv"
    shutil.copytree(ROOT / "elastic", source / "elastic", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    # A plain path lends the dependencies, but not the hook by which an editable install finds the checkout.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text(
        sysconfig.get_path("purelib")
    )
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", request.param(source), cwd=folder)
    shutil.rmtree(source)
    assert run(python, "-c", "import elastic; print(elastic.__file__)", cwd=folder).startswith(
        str(environment)
    )
    return environment


@pytest.mark.ray
def test_installed_outside_the_checkout_it_writes_a_starter_trains_and_reports(environment, tmp_path):
    elastic, work = environment / "bin" / "elastic", tmp_path / "work"
    corpus = write_corpus(work)
    run(elastic, "init", cwd=work)
    run(
        elastic,
        "train",
        "config.yaml",
        f"data.train={corpus}",
        "train.steps=3",
        "cluster.max_workers=1",
        cwd=work,
    )
    status = json.loads(run(elastic, "status", "runs/my-run", "--json", cwd=work))
    assert (status["state"], status["durable_step"]) == ("finished", 3)
    run(elastic, "report", "runs/my-run", cwd=work)
    assert list((work / "runs" / "my-run" / "tensorboard").iterdir())


@pytest.mark.ray
@pytest.mark.parametrize(
    "environment", [from_wheel, pytest.param(from_git, marks=pytest.mark.long)], indirect=True
)
def test_installed_outside_the_checkout_it_runs_a_trainer_script(environment, tmp_path):
    write_script(tmp_path, "elastic")
    run(environment / "bin" / "python", "train.py", "out", "{}", cwd=tmp_path)
    seen, _ = json.loads((tmp_path / "out" / "result.json").read_text())
    status = json.loads(
        run(environment / "bin" / "elastic", "status", "out/_elastic/out", "--json", cwd=tmp_path)
    )
    assert (seen, status["state"], status["durable_step"]) == ([*range(1, 9)], "finished", 8)
