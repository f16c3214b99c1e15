"""What each config learns from a pretrained model, through a kill and a resize from two workers to one.

python examples/docstring_rows.py demo
python -m benchmarks.learning [NAME ...] [dotted.key=value ...]
"""

import contextlib
import sys
import tempfile

from elastic import Fault, Run, WorkerLostError, load_config, read_metrics, read_status, train_locally
from elastic.reports import units
from elastic.training.setup.job import prepare

CONFIGS = {name: f"configs/{name}.yaml" for name in ("classify", "seq2seq", "dpo", "cocondenser-tiny")} | {
    "similarity": "examples/similarity.yaml"
}


def report(name: str, overrides: list[str]) -> None:
    config = load_config(CONFIGS[name], ["train.threads=1", "checkpoint.every=5", *overrides])
    job, run = prepare(config), Run(config.run_location)
    with contextlib.suppress(WorkerLostError):
        train_locally(config, workers=2, faults=[Fault("kill", job.steps // 2 + 3, rank=1)])
    train_locally(config, workers=1)
    status, last = read_status(run), read_metrics(run)[-1]
    print(f"{name}: {job.data.train[0].documents} rows, {job.data.eval[0].documents} held out")
    for one in status.attempts:
        print(f"  steps {one.start_step} to {one.end_step} on {units.counted(one.workers, 'worker')}")
    scores = {
        "before": (status.initial_eval_loss, status.initial_eval_metrics),
        "after": (status.eval_loss, status.eval_metrics),
    }
    for when, (loss, metrics) in scores.items():
        print(f"  {when}: eval loss {units.loss(loss)}, {units.metrics(metrics)}", flush=True)
    for one in last.get("generations", ()):
        print(f"  {one['prompt'][-70:]!r} -> {one['output']!r} ({one['reference']!r})", flush=True)


if __name__ == "__main__":
    settings = [one for one in sys.argv[1:] if "=" in one]
    for name in [one for one in sys.argv[1:] if one not in settings] or CONFIGS:
        with tempfile.TemporaryDirectory() as storage:
            report(name, [f"storage={storage}", *settings])
