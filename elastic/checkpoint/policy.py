"""What to keep. Each rule says what it wants, and the result is the union."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Protocol

from elastic.checkpoint.manifest import Retention


class Candidate(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def eval_loss(self) -> float | None: ...
    @property
    def rank_key(self) -> float | None: ...
    @property
    def ranked(self) -> bool: ...
    @property
    def period(self) -> int: ...


def ranked_score(candidate: Candidate) -> float | None:
    """What it competes for best with, where lower is better. None if it does not compete."""
    if not candidate.ranked:
        return None
    return candidate.eval_loss if candidate.rank_key is None else candidate.rank_key


def ranking(candidates: Sequence[Candidate]) -> list[int]:
    """The steps that compete for best in the newest period that has any: the best first, or the earlier."""
    return next(iter(_rankings(candidates)), [])


def _rankings(candidates: Sequence[Candidate]) -> list[list[int]]:
    scores = sorted(
        (-one.period, score, one.step) for one in candidates if (score := ranked_score(one)) is not None
    )
    return [[step for *_, step in period] for _, period in groupby(scores, key=lambda entry: entry[0])]


def _best(candidates: Sequence[Candidate], policy: Retention) -> list[int]:
    return [step for steps in _rankings(candidates) for step in steps[: policy.keep_best]]


def _last(candidates: Sequence[Candidate], policy: Retention) -> list[int]:
    return sorted(one.step for one in candidates)[-policy.keep_last :]


def _every(candidates: Sequence[Candidate], policy: Retention) -> list[int]:
    return [one.step for one in candidates if policy.keep_every and one.step % policy.keep_every == 0]


def _rollback(candidates: Sequence[Candidate], policy: Retention) -> list[int]:
    if policy.sound_step is None:
        return []
    steps = sorted(one.step for one in candidates)
    # With none that early, the run's first checkpoint stays, as proof that going back to step 0 loses none.
    return [step for step in steps if step <= policy.sound_step][-1:] or steps[:1]


def _clean(candidates: Sequence[Candidate], policy: Retention) -> list[int]:
    """What going back needs: its checkpoint, and the best ones so far, which a false score could displace."""
    vouched = [one for one in candidates if policy.clean_step is not None and one.step <= policy.clean_step]
    if len(vouched) == len(candidates):
        return []
    return sorted({*sorted(one.step for one in vouched)[-1:], *_best(vouched, policy)})


_RULES: dict[str, Callable[[Sequence[Candidate], Retention], list[int]]] = {
    "best": _best,
    "last": _last,
    "every": _every,
    "rollback": _rollback,
    "clean": _clean,
}


def reasons_to_keep(
    candidates: Sequence[Candidate], policy: Retention, held: Collection[int] = ()
) -> dict[int, list[str]]:
    """For each step that is kept, the rules that want it. The steps in `held` stay whatever the rules say."""
    reasons: dict[int, list[str]] = {}
    for name, rule in _RULES.items():
        for step in rule(candidates, policy):
            reasons.setdefault(step, []).append(name)
    for step in held:
        reasons.setdefault(step, []).append("held")
    return reasons


def to_hold(candidates: Sequence[Candidate], before: Retention, after: Retention) -> list[int]:
    """The milestones and best checkpoints that would go, now or later, only because the policy changes."""
    milestones = set(_every(candidates, before)) - set(_every(candidates, after))
    # All of them: one that is still among the best would be displaced sooner than it was promised.
    best = _best(candidates, before) if after.keep_best < before.keep_best else []
    return sorted(milestones.union(best) - set(_every(candidates, after)))
