"""Write the reference text that ships with Python as a corpus, one paragraph a line."""

import sys
from pathlib import Path
from pydoc_data.topics import topics


def main(path: Path) -> None:
    found = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Several topics repeat whole sections, which would put training text among the held-out.
    paragraphs = dict.fromkeys(text for text in found if len(text) >= 40)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{text}\n" for text in paragraphs), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
