import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic import ValidationError

from elastic.config.data import DataConfig
from elastic.data import cache, files
from elastic.data.encoders import TextEncoder
from elastic.data.prepare import PreparedData
from elastic.errors import DataError, NewerFormatError
from tests.support.data import prepare, prepare_whole, texts, tokenizer

LINES = [f"document number {n}" for n in range(3000)]


class Counting(TextEncoder):
    """Shows how many rows were tokenised."""

    def __init__(self, **options):
        super().__init__(tokenizer(), "text", **options)
        self.rows = 0

    def encode(self, rows):
        self.rows += len(rows)
        return super().encode(rows)


def write(path: Path, lines: list[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture
def corpus(tmp_path) -> Path:
    return write(tmp_path / "corpus.txt", LINES)


def test_a_corpus_is_tokenised_once_wherever_it_moves_and_rows_are_traced_to_its_new_name(tmp_path, corpus):
    encoder = Counting()
    first = prepare(tmp_path, corpus, encoder=encoder).train[0]
    moved = corpus.rename(tmp_path / "moved.txt")
    second = prepare(tmp_path, moved, encoder=encoder).train[0]
    assert encoder.rows == len(LINES)
    assert second.fingerprint == first.fingerprint
    assert second.open().source(0) == (str(moved), LINES.index(texts(second)[0]) + 1)


def test_other_encoder_settings_or_reading_options_do_not_get_the_cached_tokens(tmp_path, corpus):
    prepared = [
        prepare_whole(tmp_path, corpus, encoder=Counting()),
        prepare_whole(tmp_path, corpus, encoder=Counting(append_eos=False)),
        prepare_whole(tmp_path, corpus, encoder=Counting(), text_unit="file"),
    ]
    assert len({one.fingerprint for one in prepared}) == 3


def test_a_restart_does_not_read_a_large_corpus_yet_sees_an_edit_that_keeps_size_and_time(
    tmp_path, corpus, monkeypatch
):
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 0)
    before = prepare(tmp_path, corpus)
    prepare(tmp_path, corpus)
    with monkeypatch.context() as patch:
        patch.setattr(files.DataFile, "open", lambda file: pytest.fail(f"read {file.location}"))
        assert prepare(tmp_path, corpus) == before
    status = corpus.stat()
    write(corpus, [line.upper() for line in LINES])
    os.utime(corpus, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert texts(prepare(tmp_path, corpus).train[0])[0].isupper()


def test_a_cached_store_is_refused_by_row_for_a_model_with_a_smaller_vocabulary(tmp_path, corpus):
    prepare(tmp_path, corpus)
    with pytest.raises(DataError, match=r"line 1: token id 257 is outside the model's vocabulary of 256"):
        prepare(tmp_path, corpus, vocab_size=256)


def test_ids_past_sixteen_bits_are_kept(tmp_path):
    path = write(tmp_path / "ids.jsonl", ["[65535, 65536, 199999]"])
    store = prepare_whole(tmp_path, path, vocab_size=200_000).open()
    assert store.document(0).tokens.tolist() == [65535, 65536, 199999, 257]


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "manifest"])
def test_a_damaged_store_is_built_again(tmp_path, corpus, harm):
    before = prepare(tmp_path, corpus).train[0]
    expected, path = texts(before), before.open().path / "tokens.arrow"
    data = path.read_bytes()
    if harm == "delete":
        path.unlink()
    elif harm == "manifest":
        (path.parents[1] / "manifest.json").write_text("{")
    else:
        path.write_bytes(data[:5000] + (b"\x07" + data[5001:] if harm == "flip" else b""))
    assert texts(prepare(tmp_path, corpus).train[0]) == expected


def test_a_store_from_a_later_release_is_refused_and_a_lost_one_says_how_to_get_it_back(tmp_path, corpus):
    prepared = prepare(tmp_path, corpus).train[0]
    manifest = prepared.open().path.parent / "manifest.json"
    manifest.write_text(json.dumps({"format": cache.FORMAT + 1}))
    with pytest.raises(NewerFormatError):
        prepared.open()
    manifest.unlink()
    with pytest.raises(DataError, match="elastic check"):
        prepared.open()


def test_a_kill_while_tokenising_commits_nothing_and_its_leftovers_are_removed(tmp_path, corpus):
    def die(description, done, total):
        if done:
            os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(
        target=lambda: prepare(tmp_path, corpus, progress=die)
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert [path.suffix for path in (tmp_path / ".tokens").iterdir() if path.is_dir()] == [".partial"]
    prepare(tmp_path, write(tmp_path / "other.txt", LINES[:50]))
    assert not list((tmp_path / ".tokens").glob("*.partial"))
    assert texts(prepare_whole(tmp_path, corpus)) == LINES


def test_runs_that_start_together_share_one_tokenising(tmp_path, corpus):
    encoders = [Counting() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda encoder: prepare(tmp_path, corpus, encoder=encoder), encoders))
    assert sum(encoder.rows for encoder in encoders) == len(LINES)
    assert results[0] == results[1] == results[2]


def test_a_file_edited_while_it_is_tokenised_is_not_cached_under_its_old_content(tmp_path, corpus):
    with pytest.raises(DataError, match="changed while it was being read"):
        prepare(tmp_path, corpus, progress=lambda _, done, total: done or write(corpus, LINES[:100]))


def test_a_missing_eval_file_is_refused_before_anything_is_tokenised(tmp_path, corpus):
    with pytest.raises(DataError, match=r"data\.eval: no file"):
        prepare(tmp_path / "runs", corpus, eval=tmp_path / "absent.txt")
    assert not (tmp_path / "runs").exists()


def test_data_of_no_use_is_refused_with_the_reasons(tmp_path):
    with pytest.raises(DataError, match=r"no text \(2 rows\)"):
        prepare(tmp_path, write(tmp_path / "a.jsonl", ['{"text": null}', '{"text": ""}']))


def test_an_empty_shard_among_others_is_noted(tmp_path):
    write(tmp_path / "part-0.txt", [])
    write(tmp_path / "part-1.txt", ["a"])
    assert prepare_whole(tmp_path / "runs", tmp_path / "part-*").notes == [f"{tmp_path}/part-0.txt: is empty"]


def test_notes_too_many_to_show_are_counted(tmp_path):
    for number in range(23):
        write(tmp_path / f"part-{number}.txt", [])
    write(tmp_path / "part-last.txt", ["a"])
    notes = prepare_whole(tmp_path / "runs", tmp_path / "part-*").notes
    assert len(notes) == 21 and "3 more notes" in notes[-1]


def test_progress_rises_to_the_size_of_the_files(tmp_path):
    path, seen = write(tmp_path / "long.txt", ["x" * 100_000] * 50), []
    prepare(tmp_path, path, progress=lambda _, done, total: seen.append(done / total))
    assert seen == sorted(seen)
    assert seen[0] == 0 < seen[1] < 0.6
    assert seen.count(1) == 1


def test_the_default_split_is_a_partition_in_file_order_that_shuffling_and_more_data_leave_alone(
    tmp_path, corpus
):
    data = prepare(tmp_path, corpus)
    held = texts(data.eval[0])
    assert 16 <= len(held) <= 60
    assert held == [line for line in LINES if line in held]
    assert texts(data.train[0]) == [line for line in LINES if line not in held]
    grown = write(tmp_path / "grown.txt", [*LINES[::-1], *held, *map(str.upper, LINES)])
    assert sorted(line for line in texts(prepare(tmp_path, grown).eval[0]) if line.islower()) == sorted(
        held * 2
    )


def test_the_split_follows_its_fraction_up_to_its_limit(tmp_path, corpus):
    assert 500 < prepare(tmp_path, corpus, eval_fraction=0.2).eval[0].documents < 700
    assert prepare(tmp_path, corpus, eval_fraction=0.2, eval_max_documents=50).eval[0].documents == 50


@pytest.mark.parametrize("lines", [["a", "b"], LINES[:9], ["same"] * 500, ["a", "b", "c"] * 200, ["x" * 900]])
def test_neither_side_of_the_split_is_empty_however_small_or_repetitive_the_corpus(tmp_path, lines):
    data = prepare(tmp_path, write(tmp_path / "a.txt", lines))
    train, held = data.train[0].tokens, data.eval[0].tokens
    assert 0 < held <= train
    assert train + held == sum(len(line) + 1 for line in lines)


def test_named_sets_keep_their_names_weights_and_columns_and_each_gives_an_eval_set(tmp_path, corpus):
    code = write(tmp_path / "code.jsonl", [json.dumps({"content": f"x = {n}"}) for n in range(40)])
    sets = [
        {"name": "prose", "files": str(corpus), "weight": 3},
        {"name": "code", "files": [str(code)], "weight": 1, "text_field": "content"},
    ]
    data = prepare(tmp_path, sets)
    assert [(one.name, one.weight) for one in data.train] == [("prose", 3), ("code", 1)]
    assert {one.name: texts(one)[0][:3] for one in data.eval} == {"prose": "doc", "code": "x ="}
    assert PreparedData.model_validate_json(data.model_dump_json()) == data


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"train": ["a", {"name": "b", "files": "b", "weight": 1}]}, "mixed by weight, but a has none"),
        ({"train": [{"name": "b", "files": "b", "weight": 1}], "mixing": "size"}, "would ignore the weight"),
        ({"train": [{"name": "b", "files": "a"}, {"name": "b", "files": "b"}]}, "2 sets named b"),
        ({"train": "a", "eval": [{"name": "b", "files": "b", "weight": 1}]}, "eval sets count by size"),
        ({"train": "a", "delimiter": '"'}, "cannot separate columns"),
        ({"train": "a", "encoding": "rot13"}, "not a text encoding"),
    ],
)
def test_a_data_section_that_could_not_be_honoured_is_refused(section, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig.model_validate(section)
