"""The demo, and the scripts that the manual gives for its figures, at their smallest."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.staging import ROOT

pytestmark = pytest.mark.long


@pytest.fixture
def python(tmp_path):
    """Runs in a folder that looks like a checkout after `make corpus`."""

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "configs").symlink_to(ROOT / "configs")
    run(ROOT / "scripts/corpus.py", "demo/corpus.txt")
    return run


@pytest.mark.ray
def test_the_demo_kills_a_worker_and_exports_a_model(python, tmp_path):
    assert "Killing worker" in python(ROOT / "scripts/demo.py")
    assert (tmp_path / "demo/model/model.safetensors").exists()


def test_the_gpu_report_can_be_tried_on_a_cpu(python):
    assert re.search(r"lost to a later save +\d", python("-m", "benchmarks.gpu_report", "--tiny"))


def test_optimizers_are_compared(python):
    options = ["--kinds", "adamw", "muon", "--rates", "4e-3", "--workers", "1"]
    table = python("-m", "benchmarks.optimizers", "train.steps=25", *options)
    assert re.findall(r"^(\w+) +0.004 +\d\.\d+", table, re.MULTILINE) == ["adamw", "muon"]


def test_estimates_are_compared_with_a_run(python):
    table = python("-m", "benchmarks.estimates", "--width", "128", "--case", "stage 2")
    estimated, stored = map(float, table.splitlines()[-1].split("|")[-3:-1])
    assert estimated == pytest.approx(stored, rel=0.02)


def test_a_recipe_is_scored_before_and_after_training(python):
    before, after = python("-m", "benchmarks.recipes", "mlm", "--workers", "1").splitlines()[-1].split()[2:4]
    assert float(after) < float(before)


def test_tokenising_is_measured(python):
    table = python("-m", "benchmarks.tokenising", "rate", "--megabytes", "0.5", "--repeats", "1")
    assert len(re.findall(r"words, \.\w+ \| \d", table)) == 4
    assert re.search(r"\d MB", python("-m", "benchmarks.tokenising", "memory", "--megabytes", "0.5"))


@pytest.mark.ray
def test_the_soak_counts_its_faults(python):
    said = python("-m", "benchmarks.soak", "--seeds", "1", "--first-seed", "2", "--faults", "2")
    assert "2 faults over 1 seeds: nothing lost" in said
