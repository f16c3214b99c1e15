import contextlib
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from elastic.config.files import MAX_BYTES, MAX_DEPTH, parse_value, plain_copy, read_mapping
from elastic.errors import ConfigError

YAML = "# réglages\nname: demo\ntrain:\n  steps: 20\noptimizer: {lr: 1e-3}\n"
VALUES = {"name": "demo", "train": {"steps": 20}, "optimizer": {"lr": 0.001}}


@pytest.fixture
def read(tmp_path):
    def read(content, name="run.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_mapping(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.yaml", YAML),
        ("run.json", json.dumps(VALUES, indent="\t")),
        ("run.cfg", json.dumps(VALUES, indent="\t")),
    ],
    ids=["yaml", "json", "json-by-content"],
)
def test_a_config_saved_on_windows_reads_as_the_clean_file(read, encoding, newline, name, text):
    assert read(text.replace("\n", newline).encode(encoding), name) == VALUES


def test_json_may_have_the_comments_and_trailing_commas_that_deepspeed_allows(read):
    assert read('{\n  // sizes\n  "a": 2e8,\n  "b": [1, 2,],\n}', "ds.json") == {"a": 2e8, "b": [1, 2]}


def test_only_what_looks_like_a_number_is_one(read):
    text = "a: 1e-3\nb: 2e8\nc: 10_000\nd: 010\ne: 1:30\nf: 2026-01-01\ng: -.5\nh: no"
    assert list(read(text).values()) == [0.001, 2e8, 10000, "010", "1:30", "2026-01-01", -0.5, False]


def test_anchors_and_merges_work(read):
    assert read("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  steps: 1\nname: a\ntrain: {}", "line 4: train is already set on line 1"),
        ("train:\n\tsteps: 1", "line 2: YAML is indented with spaces"),
        ("train:\n\u00a0\u00a0steps: 1", "line 2: this line has a no-break space"),
        ('storage: "C:\\Users"', "line 1: a backslash in double quotes"),
        ("data: {train: [a\nname: b\n", "starts on line 1"),
        ("name: café".encode("cp1252"), "name holds bytes that are not UTF-8"),
        ("```yaml\nname: a\n```", "remove the ```"),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
        ("# nothing\n", "is empty"),
        ("- a\n- b", "not a list"),
        (b"PK\x03\x04\x00\x00", "not a YAML or JSON file"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
)
def test_a_broken_file_is_refused_with_the_place_and_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"a": 1,\n"a": 2}', "a is set twice"), ('{"a": {\n"b": 1}', "line 2: not valid")],
)
def test_broken_json_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, "ds.json")


def _aliases(form):
    lines = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.yaml", "#" * (MAX_BYTES + 1), "over 1 MiB"),
        ("run.yaml", "a: " + "[" * 200_000, "nested more than"),
        ("run.json", '{"a":' * 100_000, "nested more than"),
        ("run.json", '{"a":' * 40 + "1" + "}" * 40, "nested more than"),
        ("run.yaml", "a: &a [*a]", "nested more than"),
        ("run.yaml", _aliases("[{}]"), "more than 100,000 values"),
        ("run.yaml", _aliases("{{<<: [{}]}}"), "more than 100,000 values"),
    ],
    ids=["size", "deep-yaml", "deep-json", "just-too-deep", "cycle", "aliases", "merges"],
)
def test_a_config_past_a_limit_is_refused_by_that_limit(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


def test_a_config_within_the_limits_is_read(read):
    shards = [f"shards/part-{n:05}.parquet" for n in range(5000)]
    assert read(f"train: {shards}") == {"train": shards}
    assert read("a: " + "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1))


def test_a_mapping_that_contains_itself_is_refused():
    mapping = {}
    mapping["a"] = mapping
    with pytest.raises(ConfigError, match="nested more than"):
        plain_copy(mapping, "the config")


@pytest.mark.parametrize("text", ["*.txt", "a: b", "#1", "pkg.tasks:Mine", "s3://bucket/x", "10m", "C:\\x"])
def test_a_typed_value_that_is_not_a_yaml_scalar_stays_text(text):
    assert parse_value(text, "key") == text


@given(st.text(alphabet="ab01:-_[]{},&*!<>|'\"#%.e?= \t\n\\", max_size=40))
def test_any_text_gives_a_value_or_a_config_error(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()
    for path in (folder / "any.yaml", folder / "any.json"):
        path.write_text(text)
        with contextlib.suppress(ConfigError):
            assert isinstance(read_mapping(path), dict)
    with contextlib.suppress(ConfigError):
        yaml.safe_dump(parse_value(text, "key"))
