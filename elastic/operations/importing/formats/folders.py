"""Telling from a folder's files what wrote it, and reading it as that."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from elastic.errors import InputError
from elastic.operations.importing.formats.distributed import METADATA, read_distributed
from elastic.operations.importing.formats.files import Region, read_safetensors
from elastic.operations.importing.formats.foreign import TRAINER_ARGUMENTS, Foreign, IncompleteError, number
from elastic.operations.importing.formats.nested import NoOptimizerError, from_nested
from elastic.operations.importing.formats.pickles import load_torch
from elastic.operations.importing.formats.zero import is_deepspeed, read_deepspeed
from elastic.runs.storage import Folder

Listing = Mapping[str, bool]
"""The names in a folder, and whether each is a folder."""

_TRAINER_STATE = "trainer_state.json"
_WEIGHTS = [
    "pytorch_model_fsdp_0",
    "pytorch_model_fsdp.bin",
    *(
        f"{name}{index}"
        for name in ("model.safetensors", "pytorch_model.bin")
        for index in ("", ".index.json")
    ),
    "adapter_model.safetensors",
    "adapter_model.bin",
]
"""What Trainer and Accelerate call them. Where there are several, the first has the optimizer's names."""
_OTHER_STATE = re.compile(r"optimizer(_\d+)?(\.pt|\.bin)?|scaler\.pt")
_SAVED = re.compile(r"(?!training_args|rng_state|scheduler|sampler).*\.(pt|pth|bin|ckpt|tar|safetensors)")
_NUMBERED = re.compile(r"(?:checkpoint|ckpt|global_step|step|iter|epoch)[-_]?(\d+)")
_DESCRIPTIONS = ("config.json", "adapter_config.json", "tokenizer.json")
_LONGEST_TAG = 255


def read_foreign(source: str | os.PathLike[str], warn: Callable[[str], None]) -> Foreign:
    """`source` is a checkpoint's file or folder, or a folder of numbered checkpoints."""
    place = Folder(source)
    try:
        if names := _list(place):
            return _read_newest(place, names, warn)
        if not place.parent.exists(place.name) or (place.local_path and place.local_path.is_dir()):
            raise InputError(f"there is no checkpoint at {place}")
        tree = _read_entry(place.parent, place.name, is_folder=False)
        return replace(from_nested(tree, "torch.save", place.location), location=place.location)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{place} is not laid out as such checkpoints are: {cause!s:.300}") from error


def is_foreign_checkpoint(source: str | os.PathLike[str]) -> bool:
    """Whether the folder looks like another trainer's checkpoint, or like a folder of them."""
    names = _list(Folder(source))
    return _has_state(names) or bool(_numbered(names))


def _list(folder: Folder) -> Listing:
    return {entry.name: entry.is_dir for entry in folder.list()}


def _has_state(names: Listing) -> bool:
    return is_deepspeed(names) or any(
        name in ("latest", METADATA) or _OTHER_STATE.fullmatch(name) for name in names
    )


def _numbered(names: Listing) -> list[str]:
    """Newest first."""
    found = (match for name, is_folder in names.items() if is_folder and (match := _NUMBERED.fullmatch(name)))
    return [match[0] for match in sorted(found, key=lambda match: -int(match[1]))]


def _read_newest(folder: Folder, names: Listing, warn: Callable[[str], None]) -> Foreign:
    inside = _numbered(names)
    # Trainer leaves its state and the last weights beside its checkpoints too.
    if (
        _has_state(names)
        or not inside
        or f"global_step{_trainer_state(folder, names).get('global_step')}" in names
    ):
        return _read_folder(folder, names)
    faults: list[InputError] = []
    for name in inside:
        try:
            foreign = _read_folder(folder / name, _list(folder / name))
        except (IncompleteError, NoOptimizerError) as fault:
            faults.append(fault)
        else:
            for passed_over in faults:
                warn(f"a newer checkpoint is passed over: {str(passed_over).split('; ')[0].split('. ')[0]}")
            return foreign
    raise faults[0]


def _read_folder(folder: Folder, names: Listing) -> Foreign:
    if "run.json" in names or ("manifest.json" in names and "layout.json" in names):
        raise InputError(
            f"{folder} is elastic's own; `elastic fork` starts a new run from a run's checkpoint"
        )
    if TRAINER_ARGUMENTS in names and _TRAINER_STATE not in names and _has_state(names):
        raise IncompleteError(
            f"{folder} has no {_TRAINER_STATE}, which Trainer writes last, so the checkpoint is not whole; "
            "choose an earlier one"
        )
    trainer = _trainer_state(folder, names)
    tag = f"global_step{trainer.get('global_step')}"
    if "latest" in names and not names["latest"] and tag not in names:
        tag = folder.read_range("latest", 0, _LONGEST_TAG).decode("utf-8-sig", "replace").strip()
        if not names.get(tag):
            raise IncompleteError(f"{folder / 'latest'} names {tag!r}, and there is no such folder beside it")
    if is_deepspeed(names):
        foreign = read_deepspeed(folder, names)
    elif tag in names:
        foreign = read_deepspeed(folder / tag, _list(folder / tag))
    elif METADATA in names or any(name.endswith(".distcp") for name in names):
        foreign = from_nested(read_distributed(folder), "torch.distributed.checkpoint", folder.location)
    else:
        foreign = _read_separate_files(folder, names)
    if trainer:
        inner = foreign.kind if tag in names else "FSDP" if any("_fsdp" in name for name in names) else ""
        kind = f"Trainer with {inner}" if inner else "Trainer"
        foreign = replace(
            foreign,
            kind=kind,
            step=int(trainer["global_step"]),
            total_steps=int(trainer.get("max_steps", 0)) or None,
        )
    descriptions = {name: Region.of(folder, name).json() for name in _DESCRIPTIONS if name in names}
    descriptions[TRAINER_ARGUMENTS] = arguments = _trainer_arguments(folder) if trainer else {}
    batch = foreign.global_batch or _trainer_batch(trainer, arguments, names)
    return replace(foreign, location=folder.location, descriptions=descriptions, global_batch=batch)


def _trainer_arguments(folder: Folder) -> dict[str, Any]:
    """They serve only for warnings, and may hold objects of the script's own that cannot be passed over."""
    with suppress(InputError):
        if isinstance(
            state := getattr(load_torch(Region.of(folder, TRAINER_ARGUMENTS)), "state", None), dict
        ):
            return state
    return {}


def _trainer_batch(trainer: Mapping[str, Any], arguments: Mapping[str, Any], names: Listing) -> int | None:
    ranks = sum(bool(re.fullmatch(r"rng_state(_\d+)?\.pth", name)) for name in names)
    per_rank, passes = (
        number(trainer.get("train_batch_size")),
        number(arguments.get("gradient_accumulation_steps")),
    )
    return int(per_rank * passes * ranks) if per_rank and passes and ranks else None


def _trainer_state(folder: Folder, names: Listing) -> dict[str, Any]:
    return Region.of(folder, _TRAINER_STATE).json() if _TRAINER_STATE in names else {}


def _read_separate_files(folder: Folder, names: Listing) -> Foreign:
    weights = next((name for name in _WEIGHTS if name in names), None)
    if weights and any(name.startswith("optimizer") and _OTHER_STATE.fullmatch(name) for name in names):
        chosen = {"model": weights} | {name: name for name in names if _OTHER_STATE.fullmatch(name)}
    elif weights and TRAINER_ARGUMENTS in names:
        chosen = {}
    else:
        chosen = {
            name: name
            for name, is_folder in names.items()
            if ((folder / name).exists(METADATA) if is_folder else _SAVED.fullmatch(name))
        }
    tree = {key: _read_entry(folder, name, names[name]) for key, name in chosen.items()}
    kind = "Accelerate" if "random_states_0.pkl" in names else "torch.save"
    is_distributed = kind == "torch.save" and any(names[name] for name in chosen.values())
    return from_nested(tree, "torch.distributed.checkpoint" if is_distributed else kind, folder.location)


def _read_entry(folder: Folder, name: str, is_folder: bool) -> Any:
    if is_folder:
        return read_distributed(folder / name)
    file = Region.of(folder, name)
    if name.endswith(".index.json"):
        shards = sorted(set(file.json()["weight_map"].values()))
        return {key: value for one in shards for key, value in _read_entry(folder, one, False).items()}
    return read_safetensors(file) if name.endswith(".safetensors") else load_torch(file)
