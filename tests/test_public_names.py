"""Programs written against a release keep working."""

import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import elastic
from elastic._moved import MOVED

RELEASED = [
    "elastic.ElasticError",
    "elastic.cli.main.main",
    "elastic.config.load.load_config",
    "elastic.config.section.Section",
    "elastic.data.packing.Blocks",
    "elastic.models.retnet.RetNetForCausalLM",
    "elastic.models.weights.empty_parameters",
    "elastic.models.weights.pretrained_weights",
    "elastic.tasks.base.Task",
    "elastic.tasks.padding.pad_batch",
    "elastic.testing.TaskConformance",
    "elastic.train",
    "elastic.training.faults.Fault",
    "elastic.training.local.train_locally",
    "elastic.training.model.load_model",
]


@pytest.mark.parametrize("path", RELEASED + [f"elastic.{name}" for name in elastic.__all__])
def test_a_public_path_gives_the_object_of_that_name(path):
    assert pkgutil.resolve_name(path).__name__ == path.rpartition(".")[2]


@pytest.mark.parametrize("old", [old for old in MOVED if ".cluster." not in old])
def test_an_old_path_gives_the_very_module_that_moved(old):
    assert import_module(old) is import_module(MOVED[old])


def test_the_manual_lists_exactly_the_public_names():
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    assert sorted(name for cell in first_cells for name in re.findall(r"`(\w+)", cell)) == elastic.__all__


def test_the_package_and_its_light_names_import_neither_torch_nor_ray():
    script = (
        "import sys; from elastic import ElasticError, Run, load_config, read_metrics, read_status, train\n"
        "import elastic; elastic.errors.DamagedRunError\n"
        "assert not {'torch', 'ray', 'transformers', 'boto3', 'google.cloud'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
