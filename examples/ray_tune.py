"""Search for a config's learning rate with Ray Tune, which stops the trials that fall behind.

    python examples/ray_tune.py CONFIG [key=value ...]

Each trial is a run of its own, named NAME-TRIAL, and survives failures as any run does.
"""

import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import ray
from ray import tune

import elastic

RATES = [3e-3, 3e-5]
# More would be faster, up to the cluster's room divided by `cluster.max_workers`.
TRIALS_AT_ONCE = 1


class Scores(elastic.DriverCallback):
    def __init__(self):
        self.queue = queue.Queue()

    def on_row(self, row):
        if "eval_loss" in row:
            loss = row["eval_loss"]  # None if it was not finite.
            self.queue.put({"step": row["step"], "eval_loss": float("inf") if loss is None else loss})


class Trial(tune.Trainable):
    """A class and not a function, because Tune waits for `cleanup`, in which a stopped run saves."""

    def setup(self, choices, base, folder):
        if os.path.isdir(folder):  # Tune has left it, and the config's paths may be relative.
            os.chdir(folder)
        self.run = elastic.load_config(
            base, [f"name={base.name}-{self.trial_id}", f"optimizer.lr={choices['lr']}"]
        )
        self.scores = Scores()
        self.training = ThreadPoolExecutor().submit(
            elastic.train, self.run, quiet=True, callbacks=[self.scores]
        )
        self.training.add_done_callback(lambda _: self.scores.queue.put(None))

    def step(self):
        score = self.scores.queue.get()
        if score is None:
            status = self.training.result()
            score = {"step": status.step, "eval_loss": status.eval_loss, "done": True}
        return score | {"run": self.run.run_location}

    def cleanup(self):
        self.scores.stop("Tune ended the trial")
        self.training.exception()


def main(path, *overrides):
    base = elastic.load_config(path, overrides)
    trial = tune.with_parameters(Trial, base=base, folder=os.getcwd())
    ray.init()
    results = tune.Tuner(
        # A trial is only the run's driver. With no CPU of its own, it can never crowd out the workers.
        tune.with_resources(trial, {"cpu": 0, "memory": 2**28}),
        param_space={"lr": tune.grid_search(RATES)},
        tune_config=tune.TuneConfig(
            metric="eval_loss",
            mode="min",
            scheduler=tune.schedulers.ASHAScheduler(max_t=10**6, reduction_factor=2),
            max_concurrent_trials=TRIALS_AT_ONCE,
        ),
        run_config=tune.RunConfig(
            storage_path=os.path.abspath("tune"),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # The runs keep their own.
        ),
    ).fit()
    best = results.get_best_result()
    print(
        f"best: lr {best.config['lr']}, eval loss {best.metrics['eval_loss']:.4f}, in {best.metrics['run']}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
