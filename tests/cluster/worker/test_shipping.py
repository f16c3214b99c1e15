import importlib
import pickle
import shutil
import subprocess
import sys

import pytest

from elastic.cluster.worker.shipping import pack

WORKER = """
import pathlib, pickle, sys
pickle.load(sys.stdin.buffer).unpack(pathlib.Path(sys.argv[1]))
from shipped_package import task
print(task.GREETING, task.__file__)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    files = {
        "shipped_package/__init__.py": "",
        "shipped_package/words.txt": "hello",
        "shipped_package/.env": "SECRET=1",
        "shipped_package/task.py": "import pathlib, shipped_helper\n"
        "GREETING = shipped_helper.shout(pathlib.Path(__file__).with_name('words.txt').read_text())",
        "shipped_helper.py": "shout = str.upper",
        "unrelated.py": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)
    importlib.import_module("shipped_package.task")
    yield root
    for name in [name for name in sys.modules if name.startswith("shipped_")]:
        del sys.modules[name]


def in_worker(shipment, scratch):
    output = subprocess.check_output([sys.executable, "-c", WORKER, scratch], input=pickle.dumps(shipment))
    return output.decode().split()


def test_a_task_travels_with_what_it_imports_and_nothing_else(project, tmp_path):
    shipment = pack("shipped_package.task:Task")
    assert {name.rpartition("/")[2] for files in shipment.roots.values() for name in files} == {
        "__init__.py",
        "task.py",
        "words.txt",
        "shipped_helper.py",
    }
    assert in_worker(shipment, tmp_path) == ["HELLO", str(project / "shipped_package/task.py")]
    shutil.rmtree(project)
    assert in_worker(shipment, tmp_path)[0] == "HELLO"


def test_editing_a_task_does_not_change_what_a_restarted_worker_runs(project, tmp_path):
    shipment = pack("shipped_package.task:Task")
    (project / "shipped_helper.py").write_text("shout = str.title")
    assert in_worker(shipment, tmp_path)[0] == "HELLO"


@pytest.mark.parametrize("task", ["causal_lm", "pytest:Item"])
def test_installed_code_is_not_sent(task):
    assert pack(task).roots == {}
