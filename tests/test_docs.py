"""The manual is true: its commands parse and run, its configs fit the schema, and its links lead somewhere.

A `bash` block is run unless it needs a cluster, a cloud or a package index, or follows a comment of the form
`<!-- not run: reason -->`. Those are still parsed. A `python` block is run if it begins with an import; any
other is a fragment. A block whose first line is `# NAME.yaml` or `# NAME.py` is saved under that name, and a
tiny model stands in for each that the manual takes from the Hub.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import typer.main
import yaml
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from elastic.cli.main import app
from elastic.config.load import load_config
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.data.tokenizers import byte_tokenizer
from elastic.runs.storage import Folder
from elastic.tasks.registry import BUILT_IN, task_class
from elastic.training.local import train_locally
from scripts import config_reference
from tests.support.configs import MINIMAL
from tests.support.recipes import BERT, LLAMA, T5, save_base_model
from tests.support.runs import paragraphs, tiny_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGH = [ROOT / "docs" / name for name in ("commands.md", "monitoring.md", "from-trainer.md")]
"""One story, told over three pages."""
TUTORIAL = ROOT / "docs" / "tutorial.md"
HUB_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (AutoModelForCausalLM, LLAMA),
    "distilbert/distilgpt2": (AutoModelForCausalLM, LLAMA),
    "google-t5/t5-small": (AutoModelForSeq2SeqLM, T5),
    "google/bert_uncased_L-2_H-128_A-2": (AutoModel, BERT),
    "sentence-transformers/all-MiniLM-L6-v2": (AutoModel, BERT),
}

BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\s*)?^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
NEEDS_MORE = re.compile(
    r"\b(make (?!corpus)|pip |git |ray |kubectl |elastic submit|benchmarks\.|s3://|gs://)"
)


class Block(NamedTuple):
    language: str
    text: str
    runs: bool


def blocks(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [Block(language, text, not skip and can_run(language, text)) for skip, language, text in found]


def can_run(language, text):
    if language == "python":
        return text.startswith(("import ", "from "))
    return language == "bash" and not NEEDS_MORE.search(text)


def commands(page):
    """The words of each simple command, without its variables and redirections."""
    for block in (block for block in blocks(page) if block.language == "bash"):
        for line in block.text.replace("\\\n", " ").splitlines():
            words = " \0".join(shlex.split(line, comments=True))
            for command in re.split(r" \0(?:&&|\|\|?|;|&) \0", words):
                command = re.sub(r"^(\w+=[^\0]*\0)+| \0(\d?>|&$).*", "", command)
                if command:
                    yield command.removeprefix(".venv/bin/").split(" \0")


def name_of(page):
    return "index" if page == ROOT / "docs" / "README.md" else page.name


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_exists_with_the_options_and_configs_it_names(page):
    group, makefile = typer.main.get_command(app), (ROOT / "Makefile").read_text()
    for program, *arguments in commands(page):
        if program == "elastic":
            given = group.commands[arguments[0]].make_context(arguments[0], arguments[1:]).params
            if str(given.get("config")).startswith(("configs/", "examples/")):
                load_config(ROOT / given["config"], given.get("overrides") or ())
        elif program == "make":
            assert all(f"\n{target}:" in makefile for target in arguments if "=" not in target)
        elif program == "python" and arguments[0] == "-m":
            assert importlib.util.find_spec(arguments[1]), arguments[1]


def test_the_commands_page_lists_every_command():
    table = re.findall(r"`(\w+) (?:RUN|CONFIG|SOURCE|STORAGE|\[FILE)", WALKTHROUGH[0].read_text())
    assert set(table) == set(typer.main.get_command(app).commands)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_config_fits_the_schema(page):
    for block in (block for block in blocks(page) if block.language == "yaml"):
        given = yaml.safe_load(block.text)
        if not given.keys() & RunConfig.model_fields.keys():
            continue  # Ray's or Kubernetes'
        # A fragment shows only the keys that it is about.
        filled = {key: MINIMAL[key] | given.get(key, {}) for key in ("model", "data", "train")}
        if "epochs" in filled["train"]:
            del filled["train"]["steps"]
        task = load_config(MINIMAL | given | filled).task
        if task.type in BUILT_IN:
            validate_section(task_class(task.type).Options, task.options, "task")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, heading in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_index_lists_every_page():
    listed = re.findall(r"^\|.*\]\(([\w-]+\.md)\)", (ROOT / "docs" / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES if page.name != "README.md"]


def test_the_config_reference_is_what_the_schema_gives():
    current = config_reference.PAGE.read_text(encoding="utf-8") == config_reference.render()
    assert current, "run `python -m scripts.config_reference`"


def run_blocks(found, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    programs = {"bash": ["bash", "-eo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    for block in found:
        if named := re.match(r"# ([\w-]+\.(?:yaml|py))\n", block.text):
            (folder / named[1]).write_text(block.text)
        elif block.runs:
            command = [*programs[block.language], block.text]
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{block.text}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"


@pytest.mark.ray
def test_the_walkthrough_runs_from_an_empty_folder(tmp_path):
    run_blocks([block for page in WALKTHROUGH for block in blocks(page)], tmp_path)
    assert load_config(tmp_path / "tune.yaml").train.global_batch == 8
    assert all(
        (tmp_path / name).stat().st_size for name in ("model/config.json", "report.html", "metrics.jsonl")
    )


def has_commands_to_run(page):
    return page not in WALKTHROUGH and any(block.runs for block in blocks(page))


def stand_in_for_the_hub(folder):
    """A Hub id is also a relative path, and a folder at that path is taken first."""
    for name, (auto_class, family) in HUB_MODELS.items():
        save_base_model(folder / name, 0, auto_class, family, max_position_embeddings=2048)


def leave_another_trainers_checkpoint(folder):
    config = load_config(folder / "config.yaml").model.config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, vocab_size=len(byte_tokenizer())))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    source = folder / "old" / "checkpoint-5000"
    source.mkdir(parents=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source / "state.pt")


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("page", list(filter(has_commands_to_run, PAGES)), ids=name_of)
def test_the_commands_of_a_page_run_in_a_checkout(page, tmp_path):
    for name in ("configs", "examples", "jobs", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    subprocess.run(["make", "corpus"], cwd=tmp_path, check=True)
    stand_in_for_the_hub(tmp_path)
    found = blocks(page)
    own = "".join(block.text for block in found if block.runs)
    if "runs/my-run" in own and "elastic init" not in own:
        run_blocks(blocks(WALKTHROUGH[0])[:1], tmp_path)
    elif "config.yaml" in own and "elastic init" not in own:
        run_blocks(blocks(TUTORIAL)[:1], tmp_path)
    if re.search("^elastic import", own, re.MULTILINE):
        leave_another_trainers_checkpoint(tmp_path)
    run_blocks(found, tmp_path)


@pytest.mark.long
def test_the_commands_that_name_a_bucket_run_on_a_local_server(tmp_path, s3):
    config, check, *reading = (
        Block(block.language, block.text.replace("s3://my-bucket", s3.location), runs=True)
        for block in blocks(ROOT / "docs" / "pretrain-on-spot-nodes.md")
        if "s3://my-bucket" in block.text
    )
    stand_in_for_the_hub(tmp_path)
    Folder(s3.location).write("corpus/part-0.txt", "\n".join(paragraphs(500)).encode())
    run_blocks([config, check], tmp_path)
    # In place of the run that the guide submits to a cloud.
    train_locally(tiny_config(tmp_path, "llama-360m") | {"storage": f"{s3.location}/runs"})
    run_blocks(reading, tmp_path)
    assert all((tmp_path / name).stat().st_size for name in ("model/config.json", "report.html"))
