"""What a run trains on: files, Hub data sets, and the sets that LLaMA-Factory lists by name."""

import os
import re
from typing import Any
from urllib.parse import urlencode

from elastic.config.files import read_mapping
from elastic.config.from_trainer.draft import Draft, Toolkit, is_on
from elastic.errors import ConfigError

_RENAMED = {
    "data_path": "data.train",
    "train_file": "data.train",
    "eval_data_path": "data.eval",
    "validation_file": "data.eval",
    "text_column_name": "data.text_field",
    "max_eval_samples": "eval.max_samples",
}
_LENGTHS = ("block_size", "max_seq_length", "max_length", "cutoff_len", "model_max_length", "max_seq_len")
_USUAL_LENGTH = {Toolkit.TRL: 1024, Toolkit.FASTCHAT: 512, Toolkit.LLAMA_FACTORY: 2048}

_FIELDS = {"prompt": "instruction", "query": "input", "response": "output"}
"""LLaMA-Factory's names for the parts of an Alpaca row, and ours."""
_ROLES = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}
_USUAL_TAGS = {
    "role",
    "content",
    "from",
    "speaker",
    "text",
    "value",
    "human",
    "gpt",
    "observation",
    "function_call",
    *_ROLES.values(),
}
_UNREAD = ("images", "videos", "audios", "kto_tag")


def convert_data(draft: Draft) -> None:
    if draft.toolkit is Toolkit.LLAMA_FACTORY:
        _listed_sets(draft)
    _hub_sets(draft)
    draft.rename(_RENAMED)
    if (field := draft.first("dataset_text_field")) and draft.get("task.type") != "sft":
        draft.set("data.text_field", field)
        draft.set("data.parse_special_tokens", True)  # Such text has often been through a chat template.
    elif field not in (None, "text", "messages", "conversations"):
        draft.skip("dataset_text_field", field, "sft reads chats, not text; see data.columns")
    if length := draft.first(*_LENGTHS) or _USUAL_LENGTH.get(draft.toolkit):
        draft.set("data.seq_len", length)
    else:
        draft.notes.append("No sequence length was given; check that data.seq_len is what your script used.")
    held_out = draft.number("val_size", 0) or draft.number("validation_split_percentage", 0) / 100
    if held_out >= 1:
        draft.set("data.eval_fraction", 0.5)
        draft.set("data.eval_max_documents", int(held_out))
    elif held_out:
        draft.set("data.eval_fraction", held_out)


def _hub_sets(draft: Draft) -> None:
    name, subset = draft.first("dataset_name"), draft.first("dataset_config", "dataset_config_name")
    train, test = draft.first("dataset_train_split"), draft.first("dataset_test_split")
    if name:
        draft.set("data.train", _address(draft, name, subset, train))
        evaluates = draft.given & {"eval_strategy", "evaluation_strategy"}
        if draft.toolkit is Toolkit.TRL and evaluates and draft.get("data.train").startswith("hf://"):
            draft.set("data.eval", _address(draft, name, subset, test or "test"))
    if not is_on(mixture := draft.take("datasets")):
        return
    addresses = []
    for one in mixture if isinstance(mixture, list) else [mixture]:
        if not isinstance(one, dict) or {k for k in one if one[k]} - {"path", "name", "split", "columns"}:
            draft.refuse("datasets", one, "only path, name and split are carried over; see data.train")
        else:
            addresses.append(_address(draft, one.get("path"), one.get("name"), one.get("split")))
    draft.set("data.train", addresses)
    if share := draft.number("test_split_size", 0):
        draft.set("data.eval_fraction", share)


def _address(draft: Draft, name: Any, subset: Any = None, split: Any = None, folder: Any = None) -> str:
    """As `load_dataset` reads a name: a path if there is one, or else a data set on the Hub."""
    name = str(name)
    is_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not re.search(
        r"\.(jsonl?|csv|txt|parquet)$", name
    )
    if os.path.exists(name) or not is_id:
        return name
    if "/" not in name:
        note = f"Fill in the OWNER of the data set {name}, as its page on the Hub gives it."
        draft.notes += [note] if note not in draft.notes else []
        name = f"OWNER/{name}"
    if split and not re.fullmatch(r"[\w.-]+", str(split)):
        draft.refuse("split", split, "a split is read whole; name one, with no slice or sum")
    query = urlencode({key: value for key, value in [("config", subset), ("split", split)] if value})
    return f"hf://datasets/{name}" + (f"/{folder}" if folder else "") + (f"?{query}" if query else "")


def _listed_sets(draft: Draft) -> None:
    folder = str(draft.take("dataset_dir", "data"))
    names = {"train": draft.names("dataset"), "eval": draft.names("eval_dataset")}
    if not names["train"]:
        return
    listing = os.path.join(folder, "dataset_info.json")
    try:
        known = {name: {"hf_hub_url": name} for name in names["train"] + names["eval"]}
        known = known if folder == "ONLINE" else read_mapping(listing)
    except ConfigError as error:
        draft.skip("dataset", ", ".join(names["train"]), f"{error}; run this where LLaMA-Factory ran")
        return
    for role, listed in names.items():
        if sets := [_listed_set(draft, name, known.get(name), folder) for name in listed]:
            draft.set(f"data.{role}", sets)
    if str(draft.take("mix_strategy", "concat")) != "concat":
        shares = draft.names("interleave_probs") or ["1"] * len(names["train"])
        for one, share in zip(draft.get("data.train"), shares, strict=False):
            one["weight"] = draft.number("interleave_probs", 1, {"interleave_probs": share})
        draft.notes.append("The sets are drawn by weight, and an epoch is as many samples as they all hold.")


def _listed_set(draft: Draft, name: str, entry: Any, folder: str) -> dict[str, Any]:
    found: dict[str, Any] = {"name": re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:64] or "set"}
    entry = entry if isinstance(entry, dict) else {}
    columns, tags = (
        one if isinstance(one, dict) else {} for one in (entry.get("columns"), entry.get("tags"))
    )
    if entry.get("hf_hub_url"):
        place = [entry.get(key) for key in ("hf_hub_url", "subset", "split", "folder")]
        found["files"] = _address(draft, *place)
    elif entry.get("file_name") or entry.get("cloud_file_name"):
        found["files"] = entry.get("cloud_file_name") or os.path.join(folder, str(entry["file_name"]))
    else:
        draft.refuse("dataset", name, "dataset_info.json gives it neither a file nor a Hub id")
    if other := [key for key in _UNREAD if columns.get(key)]:
        draft.refuse("dataset", name, f"its rows have {other[0]}, and no task here reads that")
    elif columns.get("chosen") or columns.get("rejected"):
        advice = "for task dpo, write a config as docs/post-training.md shows"
        draft.refuse("dataset", name, f"its rows are preference pairs; {advice}")
    if entry.get("num_samples"):
        draft.drop(f"{name}.num_samples", entry["num_samples"], "every row is trained on, once an epoch")
    if draft.get("task.type") != "sft":
        return found | {"text_field": columns.get("prompt", "instruction")}
    for tag, value in tags.items():
        if tag in _ROLES and str(value) not in _USUAL_TAGS:
            draft.set("task.roles", (draft.get("task.roles") or {}) | {str(value): _ROLES[tag]})
        elif str(value) not in _USUAL_TAGS:
            draft.refuse(
                "dataset", name, f"its {tag} is {value}; turns need role and content, or from and value"
            )
    ours = {_FIELDS.get(part, part): column for part, column in columns.items()}
    renamed = {field: column or None for field, column in ours.items() if column != field}
    return found | ({"columns": renamed} if renamed else {})
