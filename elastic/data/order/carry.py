"""Carrying each set's position across an amendment."""

from collections.abc import Sequence
from typing import NamedTuple

from elastic.config.data import Mixing
from elastic.data.order.position import Position, SetPosition
from elastic.data.order.remix import RemixedPlan, plan_from
from elastic.data.order.shuffles import split_shuffle
from elastic.data.plan import Plan
from elastic.seeds import derive_seed


class Source(NamedTuple):
    """A training set."""

    name: str
    fingerprint: str
    size: int
    weight: float | None = None


class Mix(NamedTuple):
    """All that decides the order of the samples, but for the seed."""

    sources: Sequence[Source]
    mixing: Mixing
    global_batch: int
    seq_len: int = 0

    def plan(self, seed: int, position: Position) -> Plan:
        return plan_from(position, seed, self.global_batch, [one.weight for one in self.sources], self.mixing)


def carry(seed: int, position: Position, before: Mix, after: Mix, step: int) -> tuple[Position, list[str]]:
    """The position from which `after` goes on at the end of `step`, and a note on each set that cannot."""
    if not step:
        return Position(sizes=[one.size for one in after.sources]), []
    plan = before.plan(seed, position)
    if (list(before.sources), before.mixing) == (list(after.sources), after.mixing):
        if before.global_batch == after.global_batch:
            return position, []
        if after.mixing != "size":
            return position.model_copy(update={"step": step, "offset": plan.seen(step)}), []
    known = [*_sets_after(plan, before.sources, step), *position.idle]
    found = _match(after.sources, known, by_name=before.seq_len != after.seq_len)
    sets, notes = [], []
    for number, (source, old) in enumerate(zip(after.sources, found, strict=True)):
        sets.append(_going_on(source, old, order=len(known) + number))
        if old and old.size != source.size and old.drawn % old.size:
            notes.append(
                f"set {source.name} is cut into other samples, so it begins a new pass: text from the first "
                f"{old.drawn % old.size / old.size:.0%} of its present pass will come again"
            )
        elif not old and any(one.name == source.name for one in before.sources):
            notes.append(
                f"set {source.name} has other tokens, so it counts as a new set and starts from its "
                "beginning; to add files and repeat nothing, give them as a set of their own"
            )
    return Position(
        sizes=[one.size for one in sets],
        step=step,
        epochs=str(plan.epochs_in(plan.seen(step))),
        sets=_with_dues(sets, found, after),
        idle=[one for one in known if not any(one is old for old in found)],
    ), notes


def _sets_after(plan: Plan, sources: Sequence[Source], step: int) -> list[SetPosition]:
    if isinstance(plan, RemixedPlan):
        return plan.sets_after(step)
    sets = [
        SetPosition(name=one.name, fingerprint=one.fingerprint, size=one.size, order=order)
        for order, one in enumerate(sources)
    ]
    epoch, place = divmod(plan.seen(step), plan.samples_per_epoch)
    if plan.mixing == "weight":
        for one, drawn in zip(sets, plan.shares.counts(plan.seen(step)), strict=True):
            one.drawn = drawn
    elif plan.mixing == "concatenate" and len(sets) == 1:
        sets[0].order, sets[0].drawn = None, plan.seen(step)
    elif not place:
        for one in sets:
            one.drawn = epoch * one.size
    else:
        batch = plan.global_batch if plan.mixing == "size" else None
        key, unit = derive_seed(plan.seed, "tickets" if batch else "order", epoch), batch or 1
        shuffles = split_shuffle([used // unit for used in plan.used], key, epoch, place // unit, batch)
        for one, used, shuffle in zip(sets, plan.used, shuffles, strict=True):
            given = shuffle.marks[0] * unit
            one.drawn, one.due, one.shuffle = epoch * one.size + given, used - given, shuffle
    return sets


def _match(
    sources: Sequence[Source], known: Sequence[SetPosition], by_name: bool
) -> list[SetPosition | None]:
    """A set is known by its tokens, so it may be renamed. A new `seq_len` can change the tokens, though."""
    found: list[SetPosition | None] = [None] * len(sources)
    for fields in (["name", "fingerprint"], ["fingerprint"], *([["name"]] if by_name else [])):
        for place, source in enumerate(sources):
            free = (one for one in known if not any(one is taken for taken in found))
            alike = (one for one in free if all(getattr(one, f) == getattr(source, f) for f in fields))
            found[place] = found[place] or next(alike, None)
    return found


def _going_on(source: Source, old: SetPosition | None, order: int) -> SetPosition:
    identity = {"name": source.name, "fingerprint": source.fingerprint, "size": source.size}
    if old is None:
        return SetPosition.model_validate(identity | {"order": order})
    if old.size != source.size:
        passes = -(-old.drawn // old.size)
        return SetPosition.model_validate(identity | {"order": old.order, "drawn": passes * source.size})
    is_within = old.shuffle and old.shuffle.epoch == old.drawn // old.size
    return old.model_copy(update=identity | {"shuffle": old.shuffle if is_within else None})


def _with_dues(sets: list[SetPosition], found: Sequence[SetPosition | None], mix: Mix) -> list[SetPosition]:
    """A set owes the rest of its pass. If an epoch is under way, a set that starts afresh joins it."""
    turn = mix.global_batch if mix.mixing == "size" else 1
    for one in sets:
        left = one.size - one.drawn % one.size if one.due or one.drawn % one.size else 0
        one.due = 0 if mix.mixing == "weight" else left - left % turn
    if any(one.due for one in sets):
        for one, old in zip(sets, found, strict=True):
            if old is None or old.size != one.size:
                one.due = one.size - one.size % turn
    return sets
