"""The drill from end to end."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elastic.checkpoint.catalog import Catalog
from elastic.cluster.drill.amending import create_with_course
from elastic.cluster.drill.comparison import Comparison, compare, compare_kept, default_tolerance
from elastic.cluster.drill.driver_process import DriverEndedError
from elastic.cluster.drill.schedule import draw_faults, steps_needed
from elastic.cluster.drill.stage import NotNoticedError, Recovery, Stage
from elastic.cluster.driver.connection import local_gpus, share_of_cores, worker_environment
from elastic.cluster.policy.sizes import worker_resources
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.errors import ConfigError, InputError, TrainingFailedError
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run

SAVE_EVERY = 4
_STEPS = 60
_EVAL_SAMPLES = 64
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}


@dataclass
class DrillReport:
    seed: int
    steps: int
    tolerance: float
    recoveries: list[Recovery] = field(default_factory=list)
    comparison: Comparison | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.comparison is not None and not self.problems


def drill(
    config: RunConfig,
    folder: Path,
    *,
    seed: int = 0,
    faults: int = 7,
    steps: int | None = None,
    nodes: int | None = None,
    tolerance: float | None = None,
    storage: str | None = None,
    on_stage: Callable[[str], None] = lambda text: None,
    on_recovery: Callable[[Recovery], None] = lambda recovery: None,
) -> DrillReport:
    """Both runs live in `storage`, or else in `folder`. The config's own storage is never touched."""
    steps = steps or max(min(config.train.steps or _STEPS, _STEPS), steps_needed(faults, SAVE_EVERY))
    gpus = _visible_gpus(local_gpus(config.cluster))
    sizes = _sizes(config, nodes, len(gpus))
    # It refuses too short a run before any work is done.
    kinds = {fault.kind for fault in draw_faults(seed, faults, steps, SAVE_EVERY, sizes)}
    audits = "wrong_arithmetic" in kinds
    storage = storage or str(folder.absolute())
    calm, rough = (
        _variant(config, storage, name, steps, sizes, audits) for name in ("undisturbed", "disturbed")
    )
    model_type = str(config.model.config.get("model_type", ""))
    env = _OFFLINE | worker_environment(config.cluster, model_type) | share_of_cores(sizes[-1])

    on_stage(f"starting a local Ray cluster of {sizes[-1]} nodes")
    worker = worker_resources(config.cluster, bool(gpus))
    with contextlib.closing(Stage(folder, sizes[-1], worker=worker, gpus=gpus, env=env)) as stage:
        on_stage(f"training {steps} steps undisturbed")
        _train_undisturbed(stage, calm)
        expected = read_metrics(Run(calm.run_location))
        schedule = draw_faults(seed, faults, len(expected), SAVE_EVERY, sizes)
        report = DrillReport(
            seed, len(expected), default_tolerance(config.train) if tolerance is None else tolerance
        )

        on_stage(f"training them again under {len(schedule)} faults, drawn from seed {seed}")
        driver = stage.driver(rough, leave_slow_nodes="slow_worker" in kinds)
        driver.gate().close(schedule[0].step)
        driver.start(warm=True)
        try:
            for fault in schedule:
                report.recoveries.append(stage.strike(driver, fault))
                on_recovery(report.recoveries[-1])
            driver.gate().open()
            if driver.wait():
                raise DriverEndedError(driver.last_words())
        except DriverEndedError as error:
            report.problems.append(f"the disturbed run did not finish as the undisturbed one did: {error}")
            return report
        except NotNoticedError as error:
            report.problems.append(str(error))
            return report

        if driver.run.history().course:
            on_stage("training them undisturbed with the same amendments")
            calm = calm.model_copy(update={"name": "undisturbed-amended"})
            create_with_course(calm, driver.run)
            _train_undisturbed(stage, calm)
            expected = read_metrics(Run(calm.run_location))

    digests = (_digest(calm), _digest(rough))
    report.comparison = compare(
        expected, read_metrics(driver.run), digests, report.tolerance, config.train.exact
    )
    report.problems += report.comparison.problems
    if config.train.exact:
        report.problems += compare_kept(*(Catalog(Run(one.run_location)).kept() for one in (calm, rough)))
    return report


def _train_undisturbed(stage: Stage, config: RunConfig) -> None:
    driver = stage.driver(config).start(warm=True)
    if (status := driver.wait()) == InputError.exit_code:
        hint = "\nThe drill is offline: `elastic check` fetches a model from the Hub." * bool(
            config.model.name
        )
        raise InputError(driver.last_words() + hint)
    if status:
        raise TrainingFailedError(f"the undisturbed run failed: {driver.last_words()}")


def _digest(config: RunConfig) -> str:
    return Catalog(Run(config.run_location)).select("latest").digest


def _visible_gpus(count: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def _sizes(config: RunConfig, nodes: int | None, gpus: int) -> range:
    """The config's own size may be a whole cluster's, which this machine could not hold."""
    most = min(config.train.micro_batches, gpus or config.train.micro_batches)
    if nodes and nodes > most:
        limit = f"this machine has {gpus} GPUs" if most == gpus else f"a step has {most} micro-batches"
        raise ConfigError(f"--nodes is {nodes}, but {limit}")
    nodes = nodes or min(most, max(2, min(config.cluster.max_workers, 3)))
    return range(config.cluster.min_workers if config.cluster.min_workers <= nodes else 1, nodes + 1)


def _variant(config: RunConfig, storage: str, name: str, steps: int, sizes: range, audits: bool) -> RunConfig:
    values = config.as_given()
    if remote := next(_uris(values["data"]), None):
        raise ConfigError(
            f"data: {remote} is not on this machine, and the drill is offline; use a local sample"
        )
    values["tracking"] = {"tensorboard": False}
    values |= {"name": name, "storage": storage}
    values["train"] |= {"steps": steps, "epochs": None}
    # The schedule and the evaluations are squeezed into the drill's length, so that faults meet all of them.
    spans = {key: values["schedule"][key] for key in ("warmup", "decay")}
    values["schedule"] |= {key: min(span, steps // 4) for key, span in spans.items()} | {
        "expected_steps": None
    }
    every = config.eval.every if isinstance(config.eval.every, int) else steps
    values["eval"] |= {
        "every": min(every, steps // 3),
        "max_samples": config.eval.max_samples or _EVAL_SAMPLES,
    }
    values["checkpoint"] |= {"every": SAVE_EVERY, "keep_last": max(3, config.checkpoint.keep_last)}
    if config.checkpoint.copy_every != "never":
        values["checkpoint"]["copy_every"] = 1
    values["guard"]["audit_every"] = SAVE_EVERY if audits else config.guard.audit_every
    values["cluster"] |= {
        "min_workers": sizes[0],
        "max_workers": sizes[-1],
        "hang_timeout": min(config.cluster.hang_timeout, 10),
        "grow_after": 0,
        "max_failures": max(config.cluster.max_failures, 10),
        "spot_notices": None,
        "spot_endpoint": None,
    }
    return validate_section(RunConfig, values)


def _uris(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _uris(inner)
    elif isinstance(value, str) and "://" in value and not value.startswith("file://"):
        yield value
