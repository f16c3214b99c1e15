"""Break each main guarantee on purpose, in a copy of the checkout, and see that a test fails.

scripts/offline python -m scripts.mutants [WORD ...]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]


class Mutant(NamedTuple):
    guarantee: str
    file: str
    """Under `elastic/`. It holds `sound` exactly once."""
    sound: str
    broken: str
    tests: str
    """A file under `tests/`."""
    keyword: str = ""
    """For pytest's `-k`."""


MUTANTS = [
    Mutant(
        "dropout does not depend on the rank",
        "training/step/passes.py",
        '"dropout", key, first + index)',
        '"dropout", key, first + index, ranks.rank)',
        "training/test_resize.py",
        "follow_one_curve",
    ),
    Mutant(
        "a filler pass counts for nothing",
        "training/step/stepper.py",
        "0.0 if one.filler else self._state.scaler.scale",
        "self._state.scaler.scale",
        "training/test_reference.py",
        "plain_pytorch and adamw-2-3",
    ),
    Mutant(
        "a loss is never a mean of means",
        "training/step/evaluation.py",
        "sums[term].append(total)\n        counts[term] += count",
        "sums[term].append(total / max(count, 1))\n        counts[term] += 1",
        "training/test_reference.py",
        "plain_pytorch and adamw-2-3",
    ),
    Mutant(
        "evaluation counts each sample once",
        "training/step/evaluation.py",
        "if one.filler:",
        "if False:",
        "training/test_reference.py",
        "eval_loss_is_the_same",
    ),
    Mutant(
        "metrics see the samples in their order",
        "training/step/evaluation.py",
        "for key in sorted(found)]",
        "for key in found]",
        "training/step/test_eval_metrics.py",
        "each_sample_once",
    ),
    Mutant(
        "exact mode adds gradients in the step's order",
        "training/engine/exchange.py",
        "incoming[: self.live])",
        "incoming[: self.live].flip(0))",
        "training/test_resize.py",
        "one_digest_at_any_size",
    ),
    Mutant(
        "a sample's masks do not depend on the process",
        "training/step/feed.py",
        '"sample", source, epoch, index)',
        '"sample", source, epoch, index, id(self))',
        "tasks/test_conformance.py",
        "mlm",
    ),
    Mutant(
        "Adam's counter is restored",
        "training/state.py",
        'int(contents.optimizer["updates"])',
        "0",
        "training/test_resume.py",
        "epoch_boundary",
    ),
    Mutant(
        "the loss scale is restored",
        "training/state.py",
        "self.scaler.restore(contents.optimizer)",
        "pass",
        "training/test_resume.py",
        "loss_scale",
    ),
    Mutant(
        "any workers read what any others wrote",
        "checkpoint/load.py",
        "offset * width, into",
        "0, into",
        "checkpoint/test_resharding.py",
    ),
    Mutant(
        "a damaged checkpoint is never loaded",
        "checkpoint/shard.py",
        "!= self.index.chunks[chunk]:",
        "is None:",
        "checkpoint/test_resharding.py",
    ),
    Mutant(
        "a shard is checked before it is committed",
        "checkpoint/save.py",
        "if not confirmed:",
        "if False:",
        "checkpoint/test_save.py",
    ),
    Mutant(
        "a non-finite state is never committed",
        "checkpoint/save.py",
        "if key := snapshot.first_non_finite():",
        "if key := None:",
        "training/test_divergence.py",
        "never_committed",
    ),
    Mutant(
        "a non-finite gradient reaches no weight",
        "training/step/stepper.py",
        "if sound:",
        "if True:",
        "training/test_divergence.py",
        "reaches_no_weight",
    ),
    Mutant(
        "a restore checks its digest",
        "training/resume/restore.py",
        "!= checkpoint.digest:",
        "is None:",
        "training/test_restore_checks.py",
        "not_what_was_saved",
    ),
    Mutant(
        "a restore notices changed model code",
        "training/resume/restore.py",
        "elif checkpoint.manifest.probe and",
        "elif False and",
        "training/test_restore_checks.py",
        "changed_model_code",
    ),
    Mutant(
        "a run never starts again from zero",
        "checkpoint/retention.py",
        "if damaged:",
        "if False:",
        "checkpoint/test_retention.py",
    ),
    Mutant(
        "the best checkpoints stay",
        "checkpoint/policy.py",
        "steps[: policy.keep_best]",
        "steps[-policy.keep_best :]",
        "checkpoint/test_policy.py",
    ),
    Mutant(
        "scores of different periods are never ranked together",
        "checkpoint/policy.py",
        "(-one.period, score, one.step)",
        "(0, score, one.step)",
        "operations/test_amendments.py",
        "best_of_each_period",
    ),
    Mutant(
        "a replaced driver cannot write",
        "runs/run.py",
        "if newest > generation:",
        "if False:",
        "runs/test_lease.py",
    ),
    Mutant(
        "a replaced attempt cannot commit",
        "checkpoint/save.py",
        "self._catalog.run.check_writer(*self._writer)",
        "pass",
        "checkpoint/test_save.py",
    ),
    Mutant(
        "a replaced attempt cannot delete",
        "checkpoint/retention.py",
        "self._catalog.run.check_writer(*self.writer)",
        "pass",
        "checkpoint/test_retention.py",
    ),
    Mutant(
        "metrics are stored before their checkpoint commits",
        "checkpoint/save.py",
        "self._recorder.flush()",
        "pass",
        "training/test_damage.py",
        "each_phase",
    ),
    Mutant(
        "metrics show no step that was undone",
        "runs/metrics.py",
        'if line["step"] <= horizon:',
        "if True:",
        "runs/test_metrics.py",
    ),
    Mutant(
        "a crash loses no step",
        "training/resume/restore.py",
        "if start := self._from_memory(offer):",
        "if start := None:",
        "training/test_memory.py",
        "cost_no_step",
    ),
    Mutant(
        "a copy's twin is on another node",
        "checkpoint/memory/twins.py",
        "[*ring[1:], ring[0]]",
        "ring",
        "checkpoint/test_memory.py",
    ),
    Mutant(
        "a copy that was undone is not used",
        "checkpoint/memory/copies.py",
        " and on_lineage(header.attempt, header.step):",
        ":",
        "checkpoint/test_memory.py",
    ),
    Mutant(
        "a save that a crash cut short is still made",
        "training/resume/from_memory.py",
        "if saving is None or saving <= saved_step:",
        "if True:",
        "training/test_memory.py",
        "save_that_is_owed",
    ),
    Mutant(
        "metrics have no gap after a crash",
        "training/resume/restore.py",
        "recorder.carry_over(route.newest.record.rows)",
        "pass",
        "training/test_memory.py",
        "cost_no_step",
    ),
    Mutant(
        "the guard and the scoreboard survive a restart",
        "training/resume/checkpointer.py",
        "run_state=self.run_state.dump(),",
        "run_state={},",
        "training/test_best.py",
        "patience",
    ),
    Mutant(
        "a rollback skips the batches that it blames",
        "training/policy/timeline.py",
        "return step in self._skipped",
        "return False",
        "training/test_divergence.py",
        "poisoned_batch",
    ),
    Mutant(
        "a failed audit goes back to a clean checkpoint",
        "training/audit/going_back.py",
        " if checkpoint.step <= clean]",
        "]",
        "training/audit/test_audits.py",
        "outvoted",
    ),
    Mutant(
        "a spike is audited before the data is blamed",
        "training/audit/auditor.py",
        "if self.trail.every and self._is_suspicious(step, summed):",
        "if False:",
        "training/audit/test_audits.py",
        "before_the_data_is_blamed",
    ),
    Mutant(
        "uneven data makes no straggler",
        "training/policy/stragglers.py",
        " * np.maximum(1, tokens / tokens[usual]) ** 2",
        "",
        "training/test_stragglers.py",
        "uneven_data",
    ),
    Mutant(
        "a changed setting is refused",
        "config/changes.py",
        "if not may_change(key)}",
        'if not may_change(key) and key != "optimizer.lr"}',
        "config/test_changes.py",
    ),
    Mutant(
        "an amendment repeats no sample",
        "data/order/remix.py",
        "return one.drawn + taken",
        "return taken",
        "data/test_order.py",
    ),
    Mutant(
        "a newer format is refused",
        "runs/formats.py",
        "if version > FORMAT:",
        "if False:",
        "runs/test_run.py",
        "cannot_be_read",
    ),
    Mutant(
        "a released run still opens",
        "runs/formats.py",
        '(version > 1 or "checksum" in fields) and ',
        "",
        "test_stored_runs.py",
    ),
]


def run_tests(mutant: Mutant, checkout: Path) -> tuple[int, str]:
    """pytest's exit code, and the line that names the first failure."""
    command = [sys.executable, "-m", "pytest", "-xq", f"tests/{mutant.tests}", "-k", mutant.keyword]
    done = subprocess.run(
        [*command, "--basetemp", checkout.parent / "temp"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    failures = (line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR")))
    return done.returncode, next(failures, "")


def is_caught(mutant: Mutant, checkout: Path) -> bool:
    """The tests must also pass without the mutation, or their failure would show nothing."""
    file = checkout / "elastic" / mutant.file
    source = file.read_text()
    file.write_text(source.replace(mutant.sound, mutant.broken))
    code, failure = run_tests(mutant, checkout)
    file.write_text(source)
    if code != pytest.ExitCode.TESTS_FAILED:
        verdict = f"NOT CAUGHT (pytest ended with {code})"
    elif run_tests(mutant, checkout)[0] != pytest.ExitCode.OK:
        verdict = "NOT CAUGHT (the tests fail on the sound code too)"
    else:
        verdict = f"caught by {failure.split()[1]}"
    print(f"{mutant.guarantee}: {verdict}", flush=True)
    return verdict.startswith("caught")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the guarantees that have one of these in their name")
    words = parser.parse_args().words
    chosen = [one for one in MUTANTS if not words or any(word in one.guarantee for word in words)]
    with tempfile.TemporaryDirectory(prefix="elastic-mutants-") as folder:
        checkout = Path(folder) / "checkout"
        shutil.copytree(
            ROOT, checkout, ignore=shutil.ignore_patterns(".venv*", ".git", "*cache__", ".*_cache")
        )
        caught = sum(is_caught(one, checkout) for one in chosen)
    print(f"{caught} of {len(chosen)} mutants were caught")
    sys.exit(not chosen or caught < len(chosen))


if __name__ == "__main__":
    main()
