"""Write labelled rows, targets, preferences, scored pairs and documents, from Python's own docstrings."""

import ast
import json
import random
import re
import sys
import sysconfig
from pathlib import Path

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest")
VERBS = ("Add", "Check", "Create", "Get", "Remove", "Return", "Run", "Set")


def functions():
    """Each one's package, its name and the first sentence of its docstring. No sentence comes twice."""
    found = {}
    for package in PACKAGES:
        for path in sorted(LIBRARY.glob(f"{package}/*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    summary = " ".join((ast.get_docstring(node) or "").split()).partition(". ")[0]
                    if 20 < len(summary) < 100 and not node.name.startswith("__"):
                        found.setdefault(summary.rstrip(".") + ".", (package, node.name.strip("_")))
    return [(package, name, summary) for summary, (package, name) in found.items()]


def documents():
    """The long docstrings, one for each opening. They are shuffled, since neighbours are much alike."""
    found = {}
    for path in sorted([*LIBRARY.glob("*.py"), *LIBRARY.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages", "pydoc_data"):
            for text in re.findall(r'(?s):\n +"""(.*?)"""', path.read_text("utf-8", "replace")):
                if len(words := text.partition(">>>")[0].split()) >= 30:
                    found.setdefault(tuple(words[:8]), " ".join(words))
    return random.Random(0).sample([*found.values()], len(found))


def files(found):
    others = random.Random(0).sample(found, len(found))
    orders = [(name, *summary.split(" ", 1)) for _, name, summary in found if summary.split()[0] in VERBS]
    return {
        "labels": [{"text": summary, "label": package} for package, _, summary in found],
        "names": [{"source": summary, "target": name.replace("_", " ")} for _, name, summary in found],
        # PEP 257 asks for "Return", and not "Returns".
        "preferences": [
            {
                "question": f"Write the docstring of {name}.",
                "chosen": f"{verb} {rest}",
                "rejected": f"{verb}s {rest}",
            }
            for name, verb, rest in orders[::2]
        ],
        "pairs": [
            {"query": name, "passage": passage, "score": float(passage == summary)}
            for (_, name, summary), (_, _, other) in zip(found, others, strict=True)
            for passage in (summary, other)
        ],
        "documents": [{"text": text} for text in documents()],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files(functions()).items():
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )
