"""`causal_lm` on the families that people train, and with `torch.compile`."""

from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from elastic.errors import ConfigError
from elastic.operations.export import export
from elastic.operations.rescore import score_model
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup import compilation
from elastic.training.setup.job import Job
from tests.support.families import FAMILIES, family
from tests.support.runs import (
    column,
    merged,
    run_of,
    start_steps,
    tiny_config,
    train_until_killed,
    trajectory,
)

QUICK = [("llama", "plain"), ("qwen3", "recomputed in bf16"), ("qwen3_moe", "plain")]
WAYS = {
    "plain": {},
    "recomputed in bf16": {"train": {"activation_checkpointing": True, "precision": "bf16"}},
    "LoRA, recomputed": {
        "train": {"activation_checkpointing": True},
        "model": {"lora": {"r": 2, "dropout": 0.1}},
    },
}
WIDE = [
    *product(FAMILIES, list(WAYS)[:2]),
    ("llama", "LoRA, recomputed"),
    ("gemma3_text", "LoRA, recomputed"),
]


@pytest.mark.parametrize(
    ("model_type", "way"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.long) for case in WIDE],
)
def test_exact_mode_gives_one_digest_at_any_size_and_stage(tmp_path, model_type, way):
    def config(name, stage):
        train = {"steps": 4, "global_batch": 6, "exact": True}
        # Otherwise ZeRO-3 would keep so small a model whole from its forward pass to its backward pass.
        zero = {"zero_optimization": {"stage3_max_reuse_distance": 0} if stage == 3 else {}}
        tiny = tiny_config(tmp_path, name, stage, train=train, deepspeed=zero)
        return merged(tiny | {"model": family(model_type)}, WAYS[way])

    train_locally(config("alone", 0), 1)
    train_locally(config("resized", 3), 2, [Fault("pause", 3)])
    train_locally(config("resized", 2), 3)
    assert trajectory(config("resized", 2)) == trajectory(config("alone", 0))


@pytest.mark.parametrize("model_type", ["qwen3_moe", pytest.param("llama", marks=pytest.mark.long)])
def test_a_killed_run_resumes_bit_for_bit_outside_exact_mode(tmp_path, model_type):
    steady, killed = (
        tiny_config(tmp_path, name, 3, train={"steps": 4, "global_batch": 6}) | {"model": family(model_type)}
        for name in ("steady", "killed")
    )
    train_locally(steady, 2)
    train_until_killed(killed, 2, Fault("kill", 2, "save.committed"))
    train_locally(killed, 2)
    assert start_steps(killed) == [0, 2]
    assert trajectory(killed) == trajectory(steady)


@pytest.mark.long
@pytest.mark.parametrize("model_type", FAMILIES)
def test_it_resizes_exports_and_starts_again_from_its_export(tmp_path, model_type):
    def config(name, stage, model):
        changes = {"train": {"steps": 4, "global_batch": 6}, "eval": {"every": 1}}
        return tiny_config(tmp_path, name, stage, **changes) | {"model": model}

    model = family(model_type)
    steady, resized = config("steady", 0, model), config("resized", 3, model)
    train_locally(steady)
    train_locally(config("resized", 2, model), 2, [Fault("pause", 2)])
    train_locally(resized, 2)
    assert column(resized, "loss") == pytest.approx(column(steady, "loss"), abs=1e-5)

    best = export(run_of(resized), tmp_path / "model")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values()), report
    job = Job.from_run(run_of(resized))
    assert score_model(job, job.task(), loaded).loss == pytest.approx(best.eval_loss, abs=1e-5)

    again = config("again", 3, {"name": str(tmp_path / "model")})
    train_locally(again, 2, [Fault("pause", 1)])
    assert column(again, "eval_loss") == [pytest.approx(best.eval_loss, abs=1e-5)]


@pytest.mark.long
def test_a_compiled_model_resumes_exactly_from_a_cache_that_outlives_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    train = {"steps": 4, "global_batch": 4, "compile": True, "exact": True}
    steady, paused = (tiny_config(tmp_path, name, train=train) for name in ("steady", "paused"))
    train_locally(steady)
    built = sorted((tmp_path / "cache").rglob("*.so"))
    train_locally(paused, 2, [Fault("pause", 2)])
    train_locally(paused, 1)
    assert trajectory(paused) == trajectory(steady)
    assert built
    assert sorted((tmp_path / "cache").rglob("*.so")) == built


def test_a_shape_past_the_compilers_limit_is_refused_with_advice(monkeypatch):
    monkeypatch.setattr(compilation, "_MOST_SHAPES", 2)
    block = torch.nn.Tanh()
    compilation.compile_blocks(block)
    with torch.compiler.set_stance(force_backend="eager"):  # The limit needs no kernels built.
        for width in (2, 3, 2):
            block(torch.ones(width))
        with pytest.raises(ConfigError, match=r"more than 2 shapes of batch.*pad_to_multiple_of"):
            block(torch.ones(4))
