"""Checkpoints that other libraries really wrote go on as those libraries went on."""

from functools import partial

import pytest
import torch
from transformers.optimization import Adafactor

from elastic.checkpoint.catalog import Catalog
from elastic.operations.importing import import_checkpoint
from elastic.training.local import train_locally
from elastic.training.local.processes import run_on_ranks
from elastic.training.setup.job import Job
from elastic.training.setup.model import load_model
from tests.support.other_trainers import (
    ADAM,
    LLAMA,
    SAVED_AT,
    Lesson,
    by_hand,
    save_as_trainer_does,
    save_by_number,
    taking_over,
    with_accelerate,
    with_deepspeed,
    with_first_fsdp,
    with_fsdp,
    with_trainer,
)
from tests.support.runs import column, run_of, start_steps

DISTRIBUTED = "torch.distributed.checkpoint"
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 3, "num_key_value_heads": 2}
MIXTRAL |= {"intermediate_size": 24}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 22, "n_head": 2, "n_positions": 32}
GPT2 |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def written_by(trainer, ranks, config, tmp_path):
    """The checkpoint, and what its trainer did after it."""
    folder = tmp_path / "theirs"
    folder.mkdir()
    sequel = run_on_ranks(partial(trainer, Lesson.of(config), folder), ranks)[0]
    return next(folder.glob(f"checkpoint-{SAVED_AT}"), folder), sequel


def assert_has_weights(config, expected, tolerance):
    run = run_of(config)
    checkpoint = Catalog(run).latest()
    model = load_model(Job.from_checkpoint(run, checkpoint).task(), checkpoint)
    ours = {name: one.detach() for name, one in model.named_parameters() if one.requires_grad}
    theirs = {name: torch.tensor(values) for name, values in expected.items()}
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_goes_on_alike(config, workers, sequel):
    train_locally(config, workers)
    assert start_steps(config) == [SAVED_AT]
    assert column(config, "step") == [4, 5, 6]
    assert column(config, "loss") == pytest.approx(sequel.losses, abs=1e-5)
    assert_has_weights(config, sequel.weights, 1e-5)


@pytest.mark.parametrize(
    ("trainer", "ranks", "kind", "stage", "workers"),
    [
        (with_trainer, 1, "Trainer", 3, 2),
        (partial(with_trainer, stage=3), 2, "Trainer with DeepSpeed ZeRO-3 on 2 ranks", 0, 1),
        (partial(with_deepspeed, stage=2), 3, "DeepSpeed ZeRO-2 on 3 ranks", 0, 1),
        (with_fsdp, 2, DISTRIBUTED, 0, 1),
        (partial(by_hand, prefix="module._orig_mod."), 1, "torch.save", 0, 1),
        long(with_trainer, 2, "Trainer", 2, 3),
        long(partial(with_trainer, stage=1), 3, "Trainer with DeepSpeed ZeRO-1 on 3 ranks", 3, 2),
        long(partial(with_trainer, stage=2), 2, "Trainer with DeepSpeed ZeRO-2 on 2 ranks", 1, 3),
        long(partial(with_deepspeed, stage=0), 2, "DeepSpeed", 2, 3),
        long(partial(with_deepspeed, stage=1), 2, "DeepSpeed ZeRO-1 on 2 ranks", 3, 3),
        long(partial(with_deepspeed, stage=2), 1, "DeepSpeed ZeRO-2 on 1 rank", 2, 2),
        long(partial(with_deepspeed, stage=3, sub_group_size=900), 3, "DeepSpeed ZeRO-3 on 3 ranks", 2, 2),
        long(
            partial(with_deepspeed, stage=2, round_robin_gradients=True),
            2,
            "DeepSpeed ZeRO-2 on 2 ranks",
            0,
            1,
        ),
        long(partial(with_fsdp, flatten=True), 3, DISTRIBUTED, 3, 2),
        long(partial(with_fsdp, save=save_by_number), 2, DISTRIBUTED, 0, 1),
        long(partial(with_fsdp, save=save_as_trainer_does, kind="SHARDED_STATE_DICT"), 3, DISTRIBUTED, 2, 2),
        long(partial(with_fsdp, save=save_as_trainer_does, kind="FULL_STATE_DICT"), 2, "torch.save", 0, 1),
        long(with_accelerate, 2, "Accelerate", 1, 3),
    ],
)
def test_the_next_steps_are_the_sources_own(tmp_path, trainer, ranks, kind, stage, workers):
    config = taking_over(tmp_path, stage=stage)
    source, sequel = written_by(trainer, ranks, config, tmp_path)
    imported = import_checkpoint(source, config)
    assert (imported.kind, imported.step) == (kind, SAVED_AT)
    (only_warning,) = imported.warnings
    assert "order of data cannot carry over" in only_warning
    assert_goes_on_alike(config, workers, sequel)


@pytest.mark.parametrize(
    ("rule", "optimizer"),
    [
        (partial(torch.optim.NAdam, **ADAM), {"type": "torch.optim:NAdam", "options": {"eps": ADAM["eps"]}}),
        long(
            partial(torch.optim.SGD, lr=ADAM["lr"], momentum=0.9, weight_decay=ADAM["weight_decay"]),
            {"type": "torch.optim:SGD", "options": {"momentum": 0.9}},
        ),
        long(
            partial(Adafactor, lr=ADAM["lr"], weight_decay=ADAM["weight_decay"], relative_step=False),
            {"type": "adafactor"},
        ),
    ],
)
def test_other_optimizers_go_on(tmp_path, rule, optimizer):
    config = taking_over(tmp_path, optimizer=optimizer | {"eps": 1e-8})
    source, sequel = written_by(partial(by_hand, rule=rule), 1, config, tmp_path)
    assert len(import_checkpoint(source, config, step=SAVED_AT).warnings) == 1
    assert_goes_on_alike(config, 2, sequel)


@pytest.mark.long
@pytest.mark.parametrize("sharded", [True, False])
def test_the_first_fsdp_goes_on(tmp_path, sharded):
    config = taking_over(tmp_path, optimizer={"weight_decay": 0})
    source, sequel = written_by(partial(with_first_fsdp, sharded=sharded), 2, config, tmp_path)
    assert len(import_checkpoint(source, config).warnings) == 1
    assert_goes_on_alike(config, 3, sequel)


@pytest.mark.long
@pytest.mark.parametrize("model", [GPT2, MIXTRAL], ids=["biases", "experts saved under other names"])
def test_other_families_go_on_from_trainer(tmp_path, model):
    config = taking_over(tmp_path, model={"config": model, "tokenizer": "bytes"})
    source, sequel = written_by(with_trainer, 1, config, tmp_path)
    import_checkpoint(source, config)
    assert_goes_on_alike(config, 2, sequel)


@pytest.mark.parametrize(
    ("trainer", "ranks"),
    [
        (with_trainer, 1),
        long(partial(with_trainer, stage=3), 2),
        long(partial(with_trainer, stage=2), 3),
        long(by_hand, 1),
    ],
)
def test_lora_goes_on_and_its_base_is_not_stored(tmp_path, trainer, ranks):
    Lesson.of(taking_over(tmp_path)).model().save_pretrained(tmp_path / "base")
    lora = {"r": 3, "alpha": 5, "target_modules": ["q_proj", "v_proj"]}
    config = taking_over(tmp_path, model={"name": str(tmp_path / "base"), "tokenizer": "bytes", "lora": lora})
    source, sequel = written_by(trainer, ranks, config, tmp_path)
    imported = import_checkpoint(source, config)
    assert imported.size == 3 * 4 * sum(torch.tensor(one).numel() for one in sequel.weights.values())
    assert_goes_on_alike(config, 1, sequel)


@pytest.mark.long
@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (3, "bf16"), (2, "fp16")])
def test_in_16_bits_the_fp32_weights_and_the_loss_scale_come_over(tmp_path, stage, precision):
    config = taking_over(tmp_path, train={"precision": precision})
    trainer = partial(with_deepspeed, stage=stage, precision=precision, stop=SAVED_AT)
    source, at_the_save = written_by(trainer, 2, config, tmp_path)
    import_checkpoint(source, config)
    assert_has_weights(config, at_the_save.weights, 0)
    scale = {"loss_scale": 128, "clean_steps": SAVED_AT, "overflows": 0} if precision == "fp16" else {}
    assert Catalog(run_of(config)).latest().manifest.optimizer == {"updates": SAVED_AT, **scale}
