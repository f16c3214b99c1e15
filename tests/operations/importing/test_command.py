"""`elastic import` on files as scripts really save them, on those that it must refuse, and when cut short."""

import argparse
import collections
import copy
import dataclasses
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import save_file

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.load import CheckpointReader
from elastic.checkpoint.pieces import Piece
from elastic.errors import InputError, RunNotFoundError
from elastic.operations.importing import import_checkpoint
from elastic.runs.storage import Folder
from elastic.training.local import train_locally
from tests.support.capped import run_capped
from tests.support.cli import elastic, snapshot, write_config
from tests.support.mutations import randoms
from tests.support.other_trainers import ADAM, LLAMA, Lesson, adamw, decay_groups, taking_over
from tests.support.runs import column, run_of


@dataclasses.dataclass
class ScriptSettings:
    name: str = "mine"


class Call:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def trained(model, *optimizers):
    """Their states after three steps on random gradients."""
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        for optimizer in optimizers:
            optimizer.step()
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] *= 0.75
    return {
        "model": model.state_dict(),
        **{f"opt{n or ''}": o.state_dict() for n, o in enumerate(optimizers)},
    }


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    return Lesson.of(taking_over(tmp_path_factory.mktemp("lesson")))


@pytest.fixture
def state(lesson):
    model = lesson.model()
    return trained(model, adamw(decay_groups(model)))


@pytest.fixture
def take(tmp_path):
    """Imports a tree, which it saves first, or a path."""

    def take(source, *arguments):
        if isinstance(source, dict):
            torch.save(source, tmp_path / "last.pt")
            source = tmp_path / "last.pt"
        return elastic("import", source, write_config(tmp_path, taking_over(tmp_path)), *arguments, "--json")

    return take


def stored(tmp_path, kind, name, like):
    piece = Piece.whole(kind, name, torch.empty_like(like))
    CheckpointReader(Catalog(run_of(taking_over(tmp_path))).latest()).read([piece])
    return piece.data.view(like.shape)


def digest(tmp_path, name):
    return Catalog(run_of(taking_over(tmp_path, name))).latest().digest


def test_however_a_script_lays_its_state_out_the_run_is_the_same(state, take, tmp_path):
    weights, optimizer = state["model"], state["opt"]
    folder = tmp_path / "two files"
    folder.mkdir()
    save_file({name: one.clone() for name, one in weights.items()}, folder / "net.safetensors")
    torch.save(optimizer, folder / "adam.pth")
    extras = {
        "args": argparse.Namespace(out=Path("out")),
        "settings": ScriptSettings(),
        "rng": (np.random.get_state(), random.getstate(), torch.get_rng_state()),
        "losses": collections.deque([np.float32(2)]),
        "ema": {name: one * 0 for name, one in weights.items()},
    }
    lightning = {f"model.{name}": one for name, one in weights.items()}
    transposed = {name: one.t().contiguous().t() for name, one in weights.items()}
    layouts = [state | extras, {"state_dict": lightning, "optimizer_states": [optimizer]}, folder]
    layouts += [{"opt": optimizer, "net": transposed}, {"both": (weights, optimizer)}]
    assert take(state).json()["step"] == 3
    for number, layout in enumerate(layouts):
        assert len(take(layout, f"name=layout{number}").json()["warnings"]) == 1
        assert digest(tmp_path, f"layout{number}") == digest(tmp_path, "run")


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (["optimizer.lr=0.1"], "rate would jump from 0.0075 there to 0.075 at step 4"),
        (["train.steps=600"], "rate would jump"),
        (["optimizer.groups=[{match: [model.norm], lr: 1}]"], "rate of model.norm.weight would jump"),
        (["optimizer.betas=[0.9, 0.95]"], "optimizer.betas is (0.9, 0.95), and was (0.9, 0.999) there"),
        (["optimizer.decay_vectors=true"], "was 0 there, and is 0.1"),
        (["optimizer.type=adam"], "optimizer.type is adam, and was adamw there"),
        (["model.freeze=[model.norm]"], "it trained model.norm.weight, which the config freezes"),
    ],
)
def test_a_config_that_would_not_go_on_alike_is_warned_of(state, take, tmp_path, arguments, warning):
    result = take(state, *arguments, "--dry-run")
    assert any(warning in one for one in result.json()["warnings"]) and warning in result.err
    assert not (tmp_path / "runs/run").exists()


def test_the_optimizers_count_is_the_step_unless_another_is_given(state, take):
    assert "its iter_num is 2" in take(state | {"iter_num": 2}, "--dry-run").err
    imported = take(state, "--step", 4).json()
    assert "stopped at step 4 of 6 (imported from" in elastic("status", imported["run"]).out


def _changed(state, entry, change):
    for own in state["opt"]["state"].values():
        own[entry] = change(own[entry])
    return state


def _with_one_buffer(state):
    for own in state["opt"]["state"].values():
        own["exp_avg"] = own["exp_avg_sq"]
    return state


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        (lambda state: state["model"], [], "holds no optimizer's state"),
        (lambda state: state["opt"], [], "no model's state dict"),
        (lambda state: state | {"again": state["opt"].copy()}, [], "its optimizer has 40 parameters"),
        (lambda state: _changed(state, "exp_avg", lambda one: one / 0), [], "is not finite"),
        (lambda state: _changed(state, "exp_avg", lambda one: one.to(torch.uint8)), [], "quantised"),
        (lambda state: _changed(state, "step", lambda _: None), [], "--step"),
        (_with_one_buffer, [], "one was lost as it was saved"),
        (dict, ["model.config.intermediate_size=24"], "is (23, 20) there, and (24, 20) in the config's"),
        (dict, ["model.config.num_hidden_layers=3"], "has no weights for model.layers.2"),
        (dict, ["model.config.num_hidden_layers=1"], "its optimizer has 20 parameters"),
        (dict, ["model.config.tie_word_embeddings=false"], "the tying of weights"),
        (dict, ["optimizer.type=adafactor"], "not the state of adafactor"),
        (dict, ["train.steps=2"], "it is at step 3, and the config's run is 2 steps long"),
    ],
)
def test_what_does_not_fit_is_refused_and_leaves_the_name_free(state, take, change, arguments, cause):
    sound = copy.deepcopy(state)
    result = take(change(state), *arguments)
    assert result.code == 2 and cause in result.err, result.err
    assert take(sound).code == 0


def test_groups_that_fit_in_two_ways_are_refused_until_they_have_names(lesson, take, tmp_path):
    model = lesson.model()
    keys = [layer.self_attn.k_proj.weight for layer in model.model.layers]
    others = [one for one in model.parameters() if not any(one is key for key in keys)]
    optimizer = adamw([{"params": others}, {"params": keys}])
    result = take(trained(model, optimizer))
    assert result.code == 2 and "fit the model in more than one way" in result.err

    names = {parameter: name for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["param_names"] = [names[parameter] for parameter in group["params"]]
    assert take({"model": model.state_dict(), "opt": optimizer.state_dict()}).code == 0
    for parameter, name in names.items():
        assert torch.equal(
            stored(tmp_path, "exp_avg", name, parameter), optimizer.state[parameter]["exp_avg"]
        )


def test_muon_and_adamw_that_shared_the_parameters_become_one_optimizer(lesson, take, tmp_path):
    model = lesson.model()
    hidden = {name: one for name, one in model.named_parameters() if "_proj" in name}
    muon = torch.optim.Muon(hidden.values(), lr=ADAM["lr"])
    adam = adamw([one for name, one in model.named_parameters() if name not in hidden])
    assert take(trained(model, muon, adam), "optimizer.type=muon").json()["step"] == 3
    for name, one in hidden.items():
        assert torch.equal(stored(tmp_path, "momentum_buffer", name, one), muon.state[one]["momentum_buffer"])


def test_nothing_that_a_pickle_names_is_called(state, take, tmp_path):
    result = take(state | {"extra": Call(tmp_path / "made")})
    assert result.code == 2 and "mkdir to be called" in result.err
    assert not (tmp_path / "made").exists()


def test_a_pickle_with_a_vast_index_is_refused_before_it_is_loaded(take, tmp_path):
    (folder := tmp_path / "distributed").mkdir()
    (folder / ".metadata").write_bytes(b"\x80\x02Nr\x00\x00\x10\x00.")
    assert "cut short or damaged" in take(folder).err


def test_a_run_that_exists_is_left_as_it_is(state, take, tmp_path):
    take(state)
    before = snapshot(tmp_path / "runs")
    assert "there is already a run" in take(state).err
    assert snapshot(tmp_path / "runs") == before


def test_of_trainers_folder_the_newest_whole_checkpoint_is_taken(state, take, tmp_path):
    for step in (2, 3, 10):
        (folder := tmp_path / "out" / f"checkpoint-{step}").mkdir(parents=True)
        torch.save(state["model"], folder / "pytorch_model.bin")
        torch.save(state["opt"], folder / "optimizer.pt")
        torch.save(
            argparse.Namespace(gradient_accumulation_steps=2, max_grad_norm=0.5), folder / "training_args.bin"
        )
        for rank in range(4):
            (folder / f"rng_state_{rank}.pth").touch()
        if step < 10:
            (folder / "trainer_state.json").write_text(
                json.dumps({"global_step": step, "train_batch_size": 3})
            )
    result = take(tmp_path / "out", f"storage={tmp_path / 'out'}")
    assert result.json()["source"].endswith("checkpoint-3")
    for warning in (
        "a newer checkpoint is passed over",
        "batch was 24",
        "max_grad_norm was 0.5",
        "stored inside",
    ):
        assert warning in result.err
    assert "is not whole" in take(tmp_path / "out/checkpoint-10").err


@settings(max_examples=60)
@given(randoms)
def test_a_damaged_file_is_read_or_refused_with_a_reason(lesson, tmp_path_factory, chance):
    path = tmp_path_factory.getbasetemp() / "sound.pt"
    if not path.exists():
        model = lesson.model()
        torch.save(trained(model, adamw(decay_groups(model))), path)
    data = bytearray(path.read_bytes())
    for _ in range(chance.randint(1, 3)):  # The pickle is at the start, and the archive's index at the end.
        data[chance.randrange(-6000, 6000)] = chance.randrange(256)
    (damaged := path.with_name("damaged.pt")).write_bytes(
        data[: chance.choice([None, chance.randrange(len(data))])]
    )
    config = taking_over(path.parent, f"damaged-{chance.getrandbits(64)}")
    try:
        assert import_checkpoint(damaged, config, warn=lambda _: None).step > 0
    except InputError as error:
        assert str(damaged) in str(error)


@pytest.mark.long
def test_a_source_in_a_bucket_gives_the_same_run(state, take, tmp_path, s3):
    take(state)
    Folder(s3.location).write("last.pt", (tmp_path / "last.pt").read_bytes())
    assert take(f"{s3.location}/last.pt", "name=from-bucket").code == 0
    assert digest(tmp_path, "from-bucket") == digest(tmp_path, "run")


@pytest.mark.long
def test_a_killed_import_never_trains_from_step_0_and_can_be_given_again(state, take, tmp_path):
    take(state, "name=whole")
    config = taking_over(tmp_path)
    script = (
        "import os, sys; from elastic.operations.importing import import_checkpoint;"
        "import_checkpoint(*sys.argv[1:], progress=lambda what, *_: what == 'importing' and os._exit(9))"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "last.pt", tmp_path / "run.yaml"])
    assert killed.returncode == 9
    with pytest.raises(RunNotFoundError, match="give that command again"):
        train_locally(config)
    assert take(tmp_path / "last.pt").code == 0
    assert digest(tmp_path, "run") == digest(tmp_path, "whole")
    (tmp_path / "last.pt").unlink()
    train_locally(config)
    assert column(config, "step") == [4, 5, 6]


@pytest.mark.long
def test_no_process_holds_the_whole_state(tmp_path):
    large = LLAMA | {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 6}
    config = taking_over(tmp_path, model={"config": large, "tokenizer": "bytes"})
    model = Lesson.of(config).model()
    torch.save(trained(model, adamw(decay_groups(model))), tmp_path / "last.pt")
    command = ["import", tmp_path / "last.pt", write_config(tmp_path, config), "--json"]
    ((result, grown),) = run_capped([command], megabytes=600, seconds=120)
    assert grown < result.json()["size"] / 4 and result.json()["size"] > 750e6
    shutil.rmtree(tmp_path)
