"""One script under both trainers: the same batches, logs, events and weights."""

import datasets
import peft
import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, EarlyStoppingCallback

import elastic
from elastic import Fault
from tests.support import scripts
from tests.support.scripts import arguments, logs, model, tokenizer, without_ray

ZERO_3 = {"deepspeed.zero_optimization.stage": 3}


def assert_agree(ours, theirs):
    assert [entry.keys() for entry in logs(ours)] == [entry.keys() for entry in logs(theirs)]
    for mine, expected in zip(logs(ours), logs(theirs), strict=True):
        assert mine == pytest.approx(expected, abs=1e-5, rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=1e-5, rtol=0)


def both(script, folder, kind="Trainer", **settings):
    theirs = script(getattr(transformers, kind), folder / "theirs")
    theirs.train()
    ours = script(getattr(elastic, kind), folder / "ours", elastic=settings)
    ours.train()
    return ours, theirs


def classifier(kind, folder, **more):
    class Weighted(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            weight = torch.tensor([1.0, 1.0 + self.state.global_step / 4])
            loss = torch.nn.functional.cross_entropy(outputs.logits, labels, weight)
            return (loss, outputs) if return_outputs else loss

    model("classifier").save_pretrained(folder / "pretrained")
    return Weighted(
        model_init=lambda: transformers.AutoModelForSequenceClassification.from_pretrained(
            folder / "pretrained"
        ),
        args=arguments(
            folder,
            gradient_accumulation_steps=3,
            per_device_eval_batch_size=3,
            num_train_epochs=2.5,
            learning_rate=1e-3,
            adam_epsilon=1e-6,
            weight_decay=0.1,
            warmup_steps=2,
            logging_steps=2,
            eval_strategy="epoch",
            save_strategy="epoch",
            eval_on_start=True,
            load_best_model_at_end=True,
            metric_for_best_model="accuracy",
        ),
        train_dataset=datasets.Dataset.from_list(scripts.texts(15)),
        eval_dataset=datasets.Dataset.from_list(scripts.texts(7, seed=1)),
        processing_class=tokenizer(),
        compute_metrics=scripts.accuracy,
        preprocess_logits_for_metrics=scripts.likeliest,
        callbacks=[scripts.Diary()],
        **more,
    )


def test_a_classifier_with_its_own_loss_agrees_through_a_kill_and_a_resize(tmp_path, monkeypatch):
    without_ray(monkeypatch, (1, Fault("kill", 6)), (2,))
    ours, theirs = both(classifier, tmp_path, **{"checkpoint.every": 2})
    assert [one.workers for one in elastic.read_status(ours.elastic_run).attempts] == [1, 2]
    assert_agree(ours, theirs)
    assert ours.pop_callback(scripts.Diary).events == theirs.pop_callback(scripts.Diary).events
    assert ours.state.best_global_step == theirs.state.best_global_step < ours.state.global_step
    assert ours.state.best_metric == theirs.state.best_metric

    rows = scripts.texts(5, seed=2)
    mine, expected = ours.predict(rows), theirs.predict(rows)
    assert (mine.predictions == expected.predictions).all() and (mine.label_ids == expected.label_ids).all()
    assert mine.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-5)
    ours.save_model()
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(saved.state_dict(), theirs.model.state_dict(), atol=1e-5, rtol=0)


def causal(kind, folder, adapted=False, changes=(), **more):
    base, words = model("causal"), tokenizer()
    usual = {"gradient_accumulation_steps": 2, "max_steps": 7, "learning_rate": 1e-3, "adam_epsilon": 1e-6}
    return kind(
        peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")) if adapted else base,
        arguments(folder, **usual | {"eval_strategy": "steps", "eval_steps": 3} | dict(changes)),
        train_dataset=scripts.unlabelled(13),
        eval_dataset={"a": scripts.unlabelled(3, seed=1), "b": scripts.unlabelled(9, seed=2)},
        data_collator=DataCollatorForLanguageModeling(words, mlm=False),
        **more,
    )


def test_a_peft_model_agrees_at_stage_3_under_a_tabulated_schedule(tmp_path, monkeypatch):
    def script(kind, folder, **more):
        changes = {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}, "data_seed": 5}
        return causal(kind, folder, adapted=True, changes=changes, **more)

    without_ray(monkeypatch, (2,))
    assert_agree(*both(script, tmp_path, **ZERO_3))


def test_a_checkpoint_of_trainer_goes_on_as_it_would_have(tmp_path, monkeypatch):
    changes = {"save_strategy": "steps", "save_steps": 3}
    theirs = causal(transformers.Trainer, tmp_path / "theirs", changes=changes)
    theirs.train()
    without_ray(monkeypatch)
    ours = causal(elastic.Trainer, tmp_path / "ours", changes=changes)
    ours.train(resume_from_checkpoint=str(tmp_path / "theirs" / "checkpoint-3"))
    assert elastic.read_metrics(ours.elastic_run)[0]["step"] == 4
    for trainer in (ours, theirs):
        del trainer.state.log_history[-1]  # Its mean loss is over the steps that each has made.
    assert_agree(ours, theirs)

    with pytest.raises(elastic.ConfigError, match="did not begin there"):
        ours.train(resume_from_checkpoint=str(tmp_path / "theirs" / "checkpoint-6"))


@pytest.mark.long
def test_a_batch_for_two_devices_is_one_of_twice_the_accumulation(tmp_path, monkeypatch):
    smoothed = {"label_smoothing_factor": 0.1}
    theirs = causal(transformers.Trainer, tmp_path / "theirs", changes=smoothed)
    theirs.train()
    without_ray(monkeypatch, (2,))
    changes = smoothed | {"gradient_accumulation_steps": 1}
    ours = causal(elastic.Trainer, tmp_path / "ours", changes=changes, elastic={"cluster.max_workers": 2})
    ours.train()
    assert_agree(ours, theirs)


def test_a_plain_module_agrees_under_its_own_optimizer_and_stops_early(tmp_path, monkeypatch):
    def script(kind, folder, **more):
        module = scripts.Regressor()
        first, _, last = module.layers
        groups = [{"params": first.parameters(), "lr": 0.01, "momentum": 0.5}, {"params": [last.weight]}]
        optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.01)
        judged = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        return kind(
            module,
            arguments(folder, train_sampling_strategy="sequential", dataloader_drop_last=True, **judged),
            train_dataset=scripts.Growing(11),
            eval_dataset=scripts.points(9),
            optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)),
            callbacks=[EarlyStoppingCallback(3, early_stopping_threshold=100), scripts.Scribe()],
            **more,
        )

    without_ray(monkeypatch, (1, Fault("kill", 8)), (1,))
    ours, theirs = both(script, tmp_path, **{"checkpoint.every": 3})
    assert ours.state.global_step == 8 < ours.state.max_steps
    for name in ("ours", "theirs"):  # A file that a callback has opened gets its last lines, and is closed.
        written = (tmp_path / name / "losses.txt").read_text()
        assert written.endswith("7 8 8 end") and written.count("end") == 1
    assert_agree(ours, theirs)


@pytest.mark.long
def test_seq2seq_generates_alike_at_stage_3(tmp_path, monkeypatch):
    def script(kind, folder, **more):
        rows = [{**row, "labels": row["input_ids"][:3]} for row in scripts.unlabelled(11)]
        translator = model("seq2seq")
        generating = {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2}
        return kind(
            translator,
            arguments(
                folder,
                transformers.Seq2SeqTrainingArguments,
                gradient_accumulation_steps=2,
                per_device_eval_batch_size=2,
                num_train_epochs=2,
                learning_rate=1e-3,
                adam_epsilon=1e-6,
                eval_strategy="epoch",
                **generating,
            ),
            train_dataset=rows,
            eval_dataset=rows[:6],
            data_collator=DataCollatorForSeq2Seq(tokenizer(), translator),
            compute_metrics=lambda shown: {
                "sum": int((shown.predictions * range(shown.predictions.shape[1])).sum())
            },
            **more,
        )

    without_ray(monkeypatch, (2,))
    ours, theirs = both(script, tmp_path, "Seq2SeqTrainer", **ZERO_3)
    assert any(entry.get("eval_sum") for entry in logs(ours))
    assert_agree(ours, theirs)
