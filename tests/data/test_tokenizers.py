import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, GPT2Config, PreTrainedTokenizerFast

from elastic.config.model import ModelConfig
from elastic.data.encoders import PlainText, TextEncoder
from elastic.data.tokenizers import (
    load_tokenizer,
    tokenizer_files,
    tokenizer_fingerprint,
    tokenizer_from_files,
)
from elastic.errors import CheckpointError, ConfigError
from tests.support.data import tokenizer

BYTES = PlainText(tokenizer())


def words(*vocabulary: str) -> PreTrainedTokenizerFast:
    """Adds a start token, as Llama's does."""
    ids = {word: n for n, word in enumerate(["?", "<s>", "</s>", *vocabulary])}
    backend = Tokenizer(models.WordLevel(ids, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def encoded(encoder: TextEncoder, **row) -> list[int]:
    return encoder.encode([row])[0].tokens.tolist()


@given(st.text() | st.sampled_from(["a</s>b", "<extra_id_3>"]))
def test_the_fast_path_for_bytes_gives_what_the_tokenizer_does_and_decodes_to_the_text(text):
    ids = BYTES([text])[0].tolist()
    assert ids == tokenizer()(text, split_special_tokens=True)["input_ids"] == list(text.encode())
    assert tokenizer().decode(ids) == text


def test_the_byte_tokenizer_loads_with_plain_transformers_with_its_sentinels_on_top(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("hé")["input_ids"] == [104, 195, 169]
    assert loaded.convert_tokens_to_ids(["<extra_id_0>", "<extra_id_1>"]) == [
        len(loaded) - 1,
        len(loaded) - 2,
    ]
    roles = ("pad", "eos", "mask", "cls", "sep")
    assert [getattr(loaded, f"{role}_token_id") for role in roles] == [256, 257, 258, 259, 260]


@pytest.mark.parametrize("make", [tokenizer, lambda: words("a", "b")])
def test_a_fingerprint_survives_saving_and_use(make):
    loaded = tokenizer_from_files(tokenizer_files(make()))
    loaded("a b a b", truncation=True, max_length=2)
    assert tokenizer_fingerprint(loaded) == tokenizer_fingerprint(make())


def test_a_fingerprint_tells_vocabularies_apart():
    assert tokenizer_fingerprint(words("a", "b")) != tokenizer_fingerprint(words("b", "a"))


def test_a_stored_tokenizer_cannot_write_outside_its_folder(tmp_path):
    with pytest.raises(CheckpointError, match="outside"):
        tokenizer_from_files({str(tmp_path / "planted"): b""})
    assert not (tmp_path / "planted").exists()


def test_a_document_is_framed_once_whether_it_comes_as_text_or_as_ids():
    encoder = TextEncoder(words("a", "b"), "text")
    assert encoded(encoder, text="a b") == [1, 3, 4, 2]
    assert encoded(encoder, text=[3, 4]) == encoded(encoder, input_ids=[1, 3, 4, 2]) == [1, 3, 4, 2]
    assert encoded(encoder, input_ids=[1, 3, 4, 0, 0], attention_mask=[1, 1, 1, 0, 0]) == [1, 3, 4, 2]
    assert encoded(TextEncoder(words("a", "b"), "text", append_eos=False), text="a b") == [3, 4]


def test_text_that_spells_a_special_token_stays_text():
    assert encoded(TextEncoder(words("a"), "text"), text="a </s> a").count(2) == 1


def test_a_tokenizer_saved_with_truncation_does_not_cut_documents():
    truncating = words("a")
    truncating.backend_tokenizer.enable_truncation(4)
    assert len(PlainText(truncating)(["a " * 50])[0]) == 50


def test_a_folder_with_no_tokenizer_is_refused_by_its_field(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"model\.name: .*set model\.tokenizer"):
        load_tokenizer(ModelConfig(name=str(tmp_path)))
    with pytest.raises(ConfigError, match=r"model\.tokenizer: there is no folder"):
        load_tokenizer(ModelConfig(name="gpt2", tokenizer=str(tmp_path / "absent")))
