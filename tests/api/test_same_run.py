"""A script's run is the same run through kills and resizes, with all that is random in it."""

from contextlib import ExitStack

import pytest
import torch
from transformers import DataCollatorForLanguageModeling

import elastic
from elastic import Fault
from elastic.api.trainer import front
from elastic.api.trainer.job import prepare_script
from elastic.runs.progress import read_progress
from elastic.training.driver import driving
from tests.support import scripts
from tests.support.regrouping import Regrouping
from tests.support.scripts import Meddler, Watcher, arguments, logs, without_ray


def masked(folder, rows=17, settings=(), **changes):
    words = scripts.tokenizer()
    trainer = elastic.Trainer(
        scripts.model("masked"),
        arguments(
            folder,
            **{"gradient_accumulation_steps": 3, "num_train_epochs": 2, "neftune_noise_alpha": 5} | changes,
        ),
        train_dataset=scripts.Noisy(scripts.unlabelled(rows)),
        eval_dataset=scripts.unlabelled(11, seed=1),
        data_collator=DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=1),
        elastic={"train.exact": True} | dict(settings),
    )
    trainer.add_callback(Watcher(trainer))
    return trainer


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    trainer = masked(tmp_path_factory.mktemp("undisturbed"))
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch)
        trainer.train()
    return trainer


def assert_same(trainer, undisturbed):
    assert logs(trainer) == logs(undisturbed)
    torch.testing.assert_close(trainer.model.state_dict(), undisturbed.model.state_dict(), atol=0, rtol=0)
    ours, expected = (one.callback_handler.callbacks[-1] for one in (trainer, undisturbed))
    assert (ours.meter.total, ours.by_step) == (expected.meter.total, expected.by_step)


def test_kills_resizes_and_a_second_process_change_no_bit(undisturbed, tmp_path, monkeypatch):
    without_ray(monkeypatch, (2, Fault("kill", 5, rank=1)), (1, Fault("pause", 5)))
    with pytest.raises(elastic.RunStoppedError, match="at step 5 of 6; run the script again"):
        masked(tmp_path, dataloader_num_workers=1).train()
    without_ray(monkeypatch, (2,))
    again = masked(tmp_path, settings={"deepspeed.zero_optimization.stage": 3})
    torch.nn.init.zeros_(
        again.model.cls.predictions.transform.dense.weight
    )  # As an unseeded head would differ.
    again.train()
    assert_same(again, undisturbed)
    (loaded := masked(undisturbed.args.output_dir)).load_checkpoint()
    assert again.evaluate()["eval_loss"] == loaded.evaluate()["eval_loss"]


@pytest.mark.long
def test_a_workers_process_lets_go_of_the_script_and_serves_the_next_attempt(tmp_path, monkeypatch):
    def script(name):
        trainer = masked(tmp_path / name, dataloader_num_workers=1)
        trainer.data_collator.seed = None
        return trainer

    without_ray(monkeypatch)
    (calm := script("calm")).train()
    rough = script("rough")
    with ExitStack() as stack:
        run = Regrouping(stack, prepare_script(rough, print), tmp_path)
        survivor, lost = run.newcomer(), run.newcomer()
        run.begin([survivor, lost], stuck=lost, at=("step", 5))
        assert isinstance(held := survivor.leave(), dict), held
        lost.kill()
        run.finish([survivor])
    rough.load_checkpoint()
    torch.testing.assert_close(rough.model.state_dict(), calm.model.state_dict(), atol=0, rtol=0)


def test_callbacks_log_evaluate_save_and_print(undisturbed):
    run, watcher = undisturbed.elastic_run, undisturbed.callback_handler.callbacks[-1]
    rows = elastic.read_metrics(run)
    assert [row["step"] for row in rows if "eval_loss" in row] == [2]
    assert "save_seconds" in rows[2]
    assert rows[4]["logged"]["mine"] == 7 and rows[4]["logged"]["extra_loss"] > 0
    # As in transformers, a callback's own log takes the place of its step's, and the next has the mean.
    *early, fifth, sixth = (row["loss"] for row in rows)
    assert watcher.meter.total == pytest.approx(sum(early) + (fifth + sixth) / 2)
    assert any("said at step 5" in one.text for one in read_progress(run, 1).notices)


def test_a_finished_run_gives_its_results_again(undisturbed, monkeypatch):
    monkeypatch.setattr(
        front, "follow", lambda config, prepared: elastic.read_status(undisturbed.elastic_run)
    )
    again = masked(undisturbed.args.output_dir)
    assert again.train().global_step == 6
    assert_same(again, undisturbed)
    assert again.load_checkpoint("best").step == 2
    assert not torch.equal(again.model.cls.predictions.bias, undisturbed.model.cls.predictions.bias)


def test_a_change_to_the_script_is_noticed(undisturbed):
    folder = undisturbed.args.output_dir
    edited, other_model, other_collator = masked(folder), masked(folder), masked(folder)
    edited.train_dataset.rows[11]["input_ids"][2] += 1
    other_model.model.cls.requires_grad_(False)
    other_collator.data_collator.mlm_probability = 0.9
    for trainer, cause in [
        (edited, "train_dataset has changed .* its rows"),
        (other_collator, "train_dataset has changed .* the collator"),
        (masked(folder, rows=18), "it had 17 rows, and has 18"),
        (masked(folder, learning_rate=0.02), "optimizer.lr was 0.01, and is now 0.02"),
        (masked(folder, per_device_train_batch_size=1), "No amendment can change train.global_batch"),
        (masked(folder, label_smoothing_factor=0.1), "label_smoothing_factor was 0.0"),
        (masked(folder, lr_scheduler_type="cosine_with_restarts"), "task.scheduler was not set"),
        (other_model, "model.config.parameters was"),
    ]:
        with pytest.raises(elastic.ConfigError, match=f"(?s){cause}.*another output_dir"):
            trainer.train()


def test_commands_that_need_the_model_lead_back_to_the_script(undisturbed, tmp_path):
    run = undisturbed.elastic_run
    for command in (
        lambda: elastic.export(run, tmp_path / "out"),
        lambda: elastic.rescore(run),
        lambda: elastic.train(run),
        lambda: elastic.amend_run(run, ["eval.every=2"]),
        lambda: elastic.fork_run(run, "other"),
    ):
        with pytest.raises(elastic.InputError, match="belongs to a script"):
            command()


@pytest.mark.long
@pytest.mark.parametrize("is_edited", [False, True])
def test_an_amended_run_goes_on_whether_or_not_the_script_is_edited(tmp_path, monkeypatch, is_edited):
    def script(steps, rate):
        given = arguments(tmp_path, max_steps=steps, learning_rate=rate, lr_scheduler_type="constant")
        return elastic.Trainer(scripts.Regressor(), given, train_dataset=scripts.points(8))

    without_ray(monkeypatch)
    (first := script(2, 0.01)).train()
    elastic.amend_run(first.elastic_run, ["train.steps=5", "optimizer.lr=0.02"], rewarm=1)
    again = script(5, 0.02) if is_edited else script(2, 0.01)
    assert again.train().global_step == again.state.max_steps == 5
    rates = [entry["learning_rate"] for entry in logs(again) if "loss" in entry]
    assert rates == [0.01, 0.01, 0.02, 0.02, 0.02]


class DearerCompiled(scripts.Regressor):
    def forward(self, x, labels=None):
        output = super().forward(x, labels)
        return output | {"loss": output["loss"] + 1000 * torch.compiler.is_compiling()}


@pytest.mark.long
def test_an_amendment_turns_a_scripts_compiling_off(tmp_path, monkeypatch):
    def script():
        given = arguments(tmp_path, max_steps=2, torch_compile=True, lr_scheduler_type="constant")
        return elastic.Trainer(DearerCompiled(), given, train_dataset=scripts.points(8))

    without_ray(monkeypatch)
    (first := script()).train()
    elastic.amend_run(first.elastic_run, ["train.steps=4", "train.compile=false"], rewarm=1)
    (again := script()).train()
    assert [entry["loss"] > 1000 for entry in logs(again) if "loss" in entry] == [True, True, False, False]


def test_no_amendment_compiles_a_run_at_stage_3(tmp_path):
    settings = {"deepspeed": {"zero_optimization": {"stage": 3}}}
    trainer = elastic.Trainer(
        scripts.Regressor(), arguments(tmp_path), train_dataset=scripts.points(8), elastic=settings
    )
    with driving(prepare_script(trainer, print)):
        pass
    with pytest.raises(elastic.ConfigError, match="cannot resume exactly at ZeRO stage 3"):
        elastic.amend_run(trainer.elastic_run, ["train.compile=true"])


def test_what_a_scripts_own_scheduler_gives_cannot_be_amended(tmp_path):
    given = arguments(tmp_path, lr_scheduler_type="polynomial")
    trainer = elastic.Trainer(scripts.Regressor(), given, train_dataset=scripts.points(8))
    with driving(prepare_script(trainer, print)):
        pass
    for override in ("train.steps=99", "optimizer.lr=1"):
        with pytest.raises(elastic.ConfigError, match=f"decides {override.partition('=')[0]}"):
            elastic.amend_run(trainer.elastic_run, [override])


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_trains_float_inputs_and_keeps_the_models_type(tmp_path, monkeypatch, dtype):
    without_ray(monkeypatch, (1, Fault("kill", 9)), (2,))
    trainer = elastic.Trainer(
        scripts.Regressor().to(dtype),
        arguments(tmp_path, bf16=True, gradient_accumulation_steps=2, max_steps=40, learning_rate=0.05),
        train_dataset=scripts.points(32),
        eval_dataset=scripts.points(8),
        elastic={"checkpoint.every": 4},
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert {one.dtype for one in trainer.model.parameters()} == {dtype}
    assert trainer.evaluate()["eval_loss"] < before / 5


@pytest.mark.long
@pytest.mark.parametrize("what", ["param_groups", "requires_grad", "should_epoch_stop"])
def test_a_callback_that_would_have_no_effect_is_refused(tmp_path, monkeypatch, what):
    without_ray(monkeypatch)
    trainer = elastic.Trainer(
        scripts.Regressor(), arguments(tmp_path), train_dataset=scripts.points(8), callbacks=[Meddler(what)]
    )
    with pytest.raises(elastic.ConfigError, match=f"a callback .*{what}"):
        trainer.train()
