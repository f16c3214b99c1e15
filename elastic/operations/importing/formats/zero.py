"""A checkpoint of DeepSpeed, at any ZeRO stage and any number of ranks.

Each rank saves a nameless flat partition of the fp32 weights and of the moments, for each group of
parameters. The model's file lists the names and shapes in each group, in order.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.files import Region, cut, joined
from elastic.operations.importing.formats.foreign import (
    Foreign,
    Group,
    IncompleteError,
    Key,
    LossScale,
    number,
)
from elastic.operations.importing.formats.nested import from_nested
from elastic.operations.importing.formats.pickles import load_torch
from elastic.runs.parallel import in_parallel
from elastic.runs.storage import Folder

Shapes = Mapping[str, Sequence[int]]

_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_MODEL_PARALLEL = re.compile(r".*mp_rank_(?!00_)\d+_.*|layer_\d+.*|.*expert_\d+.*|expp_rank_.*")


def is_deepspeed(names: Collection[str]) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names)


def read_deepspeed(folder: Folder, names: Collection[str]) -> Foreign:
    if split := next(filter(_MODEL_PARALLEL.fullmatch, names), None):
        raise InputError(
            f"{folder} has {split}, so its model was split by tensor, pipeline or expert parallelism; only "
            "ZeRO's data parallelism can be imported"
        )
    is_stage_3 = f"zero_pp_rank_0_{_MODEL}" in names
    model = _load(folder, f"zero_pp_rank_0_{_MODEL}" if is_stage_3 else _MODEL)
    if model.get("param_shapes"):
        foreign = _read_partitions(folder, names, model, is_stage_3)
    elif any(key.startswith("fp32_groups") for key in model.get("optimizer") or ()):
        raise InputError(
            f"{folder} was written in 16 bits with no ZeRO, where DeepSpeed does not say which parameter "
            "each fp32 weight belongs to; only its stages 1 to 3, and stage 0 in fp32, can be imported"
        )
    else:
        parts = {key: model.get(key) for key in ("module", "optimizer")}
        foreign = from_nested(parts, "DeepSpeed", folder.location)
    step, samples = model["global_steps"], model.get("global_samples")
    return replace(foreign, step=step, global_batch=samples // step if step and samples else None)


def _load(folder: Folder, name: str) -> dict[str, Any]:
    return load_torch(Region.of(folder, name))


def _read_partitions(
    folder: Folder, names: Collection[str], model: dict[str, Any], is_stage_3: bool
) -> Foreign:
    ranks = _optimizer_files(folder, names)
    masters = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    shapes: list[Shapes] = model["param_shapes"]
    paddings = ranks[0].get("param_alignment_paddings") or [[0] * len(group) for group in shapes]
    by_rank = [_flat_groups(rank, is_stage_3) for rank in ranks]
    if any(len(own) != len(shapes) for own in (*by_rank, *(rank[masters] for rank in ranks))):
        raise ValueError(f"its ranks do not all have the {len(shapes)} groups that its model lists")
    if len({number(own.get("step")) for flats in by_rank for _, own in flats[:1]}) > 1:
        raise IncompleteError(
            f"the ranks' files in {folder} are of different steps; choose another checkpoint"
        )

    weights = _outside_the_optimizer(folder, model, len(ranks), is_stage_3)
    groups: list[Group] = []
    state: dict[Key, dict[str, Any]] = {}
    for place, group in enumerate(shapes):
        split = partial(_striped, group) if is_stage_3 else partial(_end_to_end, group, paddings[place])
        weights |= split([rank[masters][place] for rank in ranks])
        settings, first = by_rank[0][place]
        groups.append(Group([*group], settings))
        for entry, value in first.items():
            is_flat = isinstance(value, LazyTensor) and value.shape and entry != "step"
            values = (
                split([own[place][1][entry] for own in by_rank]) if is_flat else dict.fromkeys(group, value)
            )
            for name, own in values.items():
                state.setdefault(name, {})[entry] = own
    stage = getattr(ranks[0].get("zero_stage", 1), "arguments", None) or [ranks[0].get("zero_stage", 1)]
    kind = f"DeepSpeed ZeRO-{stage[0]} on {len(ranks)} rank{'s' if ranks[1:] else ''}"
    return Foreign(kind, weights, groups, state, loss_scale=_loss_scale(ranks[0]))


def _optimizer_files(folder: Folder, names: Collection[str]) -> list[dict[str, Any]]:
    pattern = f"bf16_{_OPTIMIZER}" if f"bf16_{_OPTIMIZER.format(0)}" in names else _OPTIMIZER

    def load(rank: int) -> dict[str, Any]:
        return _load(folder, pattern.format(rank))["optimizer_state_dict"]

    first = load(0)
    count = first["partition_count"]
    size = count if isinstance(count, int) else max(count)
    Region.of(folder, pattern.format(size - 1))
    ranks = [first, *in_parallel(load, range(1, size), folder.connections)]
    if any(rank["partition_count"] != count for rank in ranks):
        raise IncompleteError(f"the files in {folder} were written at different numbers of ranks")
    return ranks


def _flat_groups(rank: dict[str, Any], is_stage_3: bool) -> list[tuple[Mapping[str, Any], dict[str, Any]]]:
    """The settings and the state of each flat partition. Stage 3 cuts a large group into several."""
    inner = rank["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"]
    if isinstance(inner, list):  # With `elastic_checkpoint`, which saves no settings.
        return [({"step": rank.get("base_optimizer_state_step")}, state) for state in inner]
    return [
        (group, inner["state"].get(key, {})) for group in inner["param_groups"] for key in group["params"]
    ]


def _end_to_end(shapes: Shapes, paddings: Sequence[int], parts: list[LazyTensor]) -> dict[str, LazyTensor]:
    """Stages 1 and 2 join a group's tensors, and cut the whole among the ranks."""
    flat, offset, tensors = joined(parts), 0, {}
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        tensors[name] = cut(flat, offset, shape)
        offset += math.prod(shape) + padding
    # The end is padded so that every rank's part is aligned.
    if flat.numel - offset >= 2 * len(parts):
        raise ValueError(f"a group has {flat.numel:,} elements, and its parameters have {offset:,}")
    return tensors


def _striped(shapes: Shapes, parts: list[LazyTensor]) -> dict[str, LazyTensor]:
    """Stage 3 cuts every tensor among the ranks, and each rank joins its parts."""
    offset, tensors = 0, {}
    for name, shape in shapes.items():
        length = -(-math.prod(shape) // len(parts))
        tensors[name] = cut(joined([cut(part, offset, [length]) for part in parts]), 0, shape)
        offset += length
    if any(part.numel != offset for part in parts):
        raise ValueError(f"a partition has {parts[0].numel:,} elements, and its parameters have {offset:,}")
    return tensors


def _outside_the_optimizer(
    folder: Folder, model: dict[str, Any], size: int, is_stage_3: bool
) -> dict[str, LazyTensor]:
    """Buffers and frozen weights. At stage 3 the model's other tensors are empty."""
    kept = {
        name: value
        for name, value in model["module"].items()
        if isinstance(value, LazyTensor) and name not in (model.get("shared_params") or ())
    }
    if not is_stage_3:
        return kept
    kept = {name: value for name, value in kept.items() if name in model["buffer_names"]}
    if frozen := model.get("frozen_param_shapes"):
        files = [f"zero_pp_rank_{rank}_{_MODEL}" for rank in range(size)]
        ranks = in_parallel(
            lambda file: _load(folder, file)["frozen_param_fragments"], files, folder.connections
        )
        kept |= {name: cut(joined([own[name] for own in ranks]), 0, shape) for name, shape in frozen.items()}
    return kept


def _loss_scale(rank: dict[str, Any]) -> LossScale | None:
    if not rank.get("dynamic_loss_scale"):
        return None
    scaler = rank["loss_scaler"].state
    clean_steps = (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"]
    return LossScale(float(scaler["cur_scale"]), clean_steps)
