"""How fast a corpus is prepared beside the tokenizer's own batch encoding, and in how much memory.

    python -m benchmarks.tokenising rate
    python -m benchmarks.tokenising memory --megabytes 1000

The corpus is made of the words of Python's reference text, and by default the tokenizer is a byte-level BPE
trained on that text, so nothing is downloaded.
"""

import argparse
import json
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from elastic.config.load import load_config
from elastic.config.model import ModelConfig
from elastic.data.encoders import TextEncoder
from elastic.data.prepare import PreparedData, prepare_data
from elastic.data.tokenizers import load_tokenizer

_WORDS = {"documents": 400, "lines": 10}
_BATCH = 1000


def documents(megabytes: float, mean_words: int) -> Iterator[str]:
    words, draw, size = " ".join(topics.values()).split(), random.Random(0), 0
    while size < megabytes * 1e6:
        start = draw.randrange(len(words))
        text = " ".join([str(size), *words[start : start + 1 + int(draw.expovariate(1 / mean_words))]])
        size += len(text) + 1
        yield text


def write_corpus(path: Path, texts: Iterator[str] | list[str]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text in texts:
            print(json.dumps({"text": text}) if path.suffix == ".jsonl" else text, file=file)
    return path


def make_tokenizer(name: str | None) -> PreTrainedTokenizerBase:
    if name:
        return load_tokenizer(ModelConfig(name=name))
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        topics.values(), vocab_size=8000, special_tokens=["</s>"], show_progress=False
    )
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="</s>")


_fresh = count()


def prepare(path: Path, tokenizer: PreTrainedTokenizerBase) -> PreparedData:
    """All that `elastic check` does to the data: hash, read, tokenise, split, write and commit."""
    config = load_config(
        {
            "name": "benchmark",
            "storage": str(path.parent / f"storage-{next(_fresh)}"),
            "model": {"config": {"model_type": "gpt2"}},
            "data": {"train": [str(path)]},
            "train": {"steps": 1},
        }
    )
    return prepare_data(config, tokenizer, TextEncoder(tokenizer, "text"), None)


def call_tokenizer(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> None:
    for start in range(0, len(texts), _BATCH):
        tokenizer(
            texts[start : start + _BATCH],
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
        )


def call_backend(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> None:
    """The quickest way to ids that the tokenizers library has."""
    for start in range(0, len(texts), _BATCH):
        encoded = tokenizer.backend_tokenizer.encode_batch_fast(
            texts[start : start + _BATCH], add_special_tokens=False
        )
        _ = [one.ids for one in encoded]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rate(folder: Path, tokenizer: PreTrainedTokenizerBase, megabytes: float, repeats: int) -> None:
    print(
        "| Corpus | elastic (MB/s) | Over `tokenizer(batch)` | Over `encode_batch_fast` |\n|---|---|---|---|"
    )
    for kind, mean_words in _WORDS.items():
        texts = list(documents(megabytes, mean_words))
        for suffix in ("txt", "jsonl"):
            path = write_corpus(folder / f"{kind}.{suffix}", texts)
            works = [partial(prepare, path), partial(call_tokenizer, texts), partial(call_backend, texts)]
            # Turn about, so that a busy machine slows all three alike.
            rounds = [[seconds(partial(work, tokenizer)) for work in works] for _ in range(repeats)]
            ours, called, backend = map(statistics.median, zip(*rounds, strict=True))
            name = f"{kind} of {mean_words} words, .{suffix}"
            print(
                f"| {name} | {megabytes / ours:.1f} | {called / ours:.2f} | {backend / ours:.2f} |",
                flush=True,
            )


def memory(folder: Path, tokenizer: PreTrainedTokenizerBase, megabytes: float) -> None:
    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    path = write_corpus(folder / "corpus.jsonl", documents(megabytes, _WORDS["documents"]))
    before, began = peak_megabytes(), time.perf_counter()
    data = prepare(path, tokenizer)
    print(
        f"{path.stat().st_size / 1e6:.0f} MB, {data.train[0].tokens + data.eval[0].tokens:,} tokens, "
        f"{time.perf_counter() - began:.0f} s; peak resident memory {peak_megabytes():.0f} MB, "
        f"of which {before:.0f} MB before the corpus was opened"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["rate", "memory"], nargs="?", default="rate")
    parser.add_argument("--megabytes", type=float, help="the default is 20 for rate and 1000 for memory")
    parser.add_argument("--tokenizer", help="a Hub id, a folder or bytes")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    tokenizer = make_tokenizer(options.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "rate":
            rate(Path(scratch), tokenizer, options.megabytes or 20, options.repeats)
        else:
            memory(Path(scratch), tokenizer, options.megabytes or 1000)


if __name__ == "__main__":
    main()
