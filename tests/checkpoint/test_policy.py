"""Retention and scoring, over any history of losses and restarts."""

import math
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from elastic.checkpoint.manifest import Retention
from elastic.checkpoint.policy import ranking, reasons_to_keep
from elastic.config.training import CheckpointConfig
from elastic.training.policy.scores import Scoreboard, Standing

LOSSES = st.lists(
    st.sampled_from([None, math.nan, math.inf, -1.0, 0.5, 1.0, 1.99, 2.0, 3.0]), min_size=1, max_size=25
)


def play(losses, config, restart_each_step=False):
    """What is on disk after saving every `config.every` steps, and whenever a score enters the best."""
    policy = Retention(keep_best=config.keep_best, keep_last=config.keep_last, keep_every=config.keep_every)
    disk, board = [], Scoreboard(config, Standing(), [])
    for step, loss in enumerate(losses, 1):
        if restart_each_step:
            board = Scoreboard(
                config, board.standing.model_copy(), [one.eval_loss for one in disk if one.ranked]
            )
        ranked, enters = (False, False) if loss is None else board.judge(loss)
        if enters or step % config.every == 0 or step == len(losses):
            disk.append(SimpleNamespace(step=step, eval_loss=loss, rank_key=None, ranked=ranked, period=0))
            disk = [one for one in disk if one.step in reasons_to_keep(disk, policy)]
    return disk, reasons_to_keep(disk, policy)


@given(LOSSES, st.integers(0, 3), st.integers(1, 3), st.sampled_from([None, 4]), st.booleans())
def test_what_is_kept_is_the_union_of_the_true_best_the_last_and_every_nth(losses, best, last, nth, restarts):
    config = CheckpointConfig(every=2, keep_best=best, keep_last=last, keep_every=nth)
    disk, reasons = play(losses, config, restarts)

    def kept_for(reason):
        return {step for step, why in reasons.items() if reason in why}

    scored = sorted(
        (loss, step) for step, loss in enumerate(losses, 1) if loss is not None and math.isfinite(loss)
    )
    assert kept_for("best") == {step for _, step in scored[:best]}
    assert kept_for("every") == (set(range(nth, len(losses) + 1, nth)) if nth else set())
    assert len(losses) in kept_for("last")
    assert len(kept_for("last")) == min(last, len(disk))
    assert {one.step for one in disk} == kept_for("best") | kept_for("every") | kept_for("last")


@given(LOSSES, st.integers(1, 3), st.booleans())
def test_best_is_the_last_score_that_min_improvement_accepted(losses, best, restarts):
    accepted = None
    for step, loss in enumerate(losses, 1):
        if (
            loss is not None
            and math.isfinite(loss)
            and (not accepted or loss < accepted[1] - 0.01 * abs(accepted[1]))
        ):
            accepted = step, loss
    disk, _ = play(losses, CheckpointConfig(every=1, keep_best=best, min_improvement=0.01), restarts)
    assert ranking(disk)[:1] == ([accepted[0]] if accepted else [])
