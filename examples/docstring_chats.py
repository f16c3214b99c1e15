"""Write chats that ask what functions of Python's standard library do, answered from their docstrings."""

import importlib
import inspect
import json
import sys
from pathlib import Path

MODULES = ("builtins", "calendar", "heapq", "inspect", "math", "operator", "os", "random", "shutil", "time")


def chats():
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not name.startswith("_") and summary[:1].isupper() and 20 < len(summary) < 100:
                yield [
                    {"role": "system", "content": "You document Python."},
                    {"role": "user", "content": f"What does {module}.{name} do?"},
                    {"role": "assistant", "content": summary},
                ]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats()), encoding="utf-8")
