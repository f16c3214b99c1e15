import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM

from elastic.errors import ConfigError
from elastic.tasks.pretraining.span_corruption import Noise
from elastic.training.setup.model import initial_model
from elastic.training.step.feed import EvalSet
from tests.support.recipes import Prepared, recipe_config

EOS, FIRST_SENTINEL = 257, 360


def is_sentinel(ids):
    return np.asarray(ids) > 260


def spans(ids):
    """The runs of tokens around the sentinels."""
    return [
        [token for token in part if not is_sentinel(token)]
        for part in np.split(ids, np.flatnonzero(is_sentinel(ids)))
    ]


def test_lengths_are_the_published_ones():
    noise = Noise(0.15, 3.0)
    assert (noise.block_length(512), noise.counts(568), noise.lengths(568)) == (568, (85, 28), (512, 114))
    assert (noise.block_length(128), noise.lengths(141)) == (141, (128, 29))


@given(st.integers(3, 300), st.floats(0.01, 0.9), st.floats(1, 20))
def test_the_block_is_the_longest_whose_input_fits(seq_len, density, mean_span_length):
    noise = Noise(density, mean_span_length)
    fitting = [length for length in range(2, 11 * seq_len) if noise.lengths(length)[0] <= seq_len]
    assert noise.block_length(seq_len) == max(fitting)


def test_input_and_target_put_the_packed_text_back_together(tmp_path):
    t5 = Prepared(recipe_config(tmp_path, "t5", data={"seq_len": 512}))
    store = t5.feed.stores[0]
    assert len(t5.view) == store.token_count // 568
    for index, sample in enumerate(t5.samples()):
        inputs, labels = sample["input_ids"], sample["labels"]
        assert (len(inputs), len(labels), inputs[-1], labels[-1]) == (512, 114, EOS, EOS)
        for ids in (inputs, labels):
            assert ids[is_sentinel(ids)].tolist() == list(range(FIRST_SENTINEL, FIRST_SENTINEL - 28, -1))
        kept, hidden = spans(inputs[:-1])[:-1], spans(labels[:-1])[1:]
        assert all(kept) and all(hidden)
        rebuilt = [token for pair in zip(kept, hidden, strict=True) for part in pair for token in part]
        assert rebuilt == store.window(568 * index, 568 * (index + 1)).tolist()


def test_every_split_into_spans_is_equally_likely(tmp_path):
    t5 = Prepared(recipe_config(tmp_path, "t5", data={"seq_len": 37}))
    splits = Counter(tuple(map(len, spans(t5.sample(0, epoch)["labels"][:-1])[1:])) for epoch in range(2000))
    assert set(splits) == {(1, 5), (2, 4), (3, 3), (4, 2), (5, 1)}
    assert [count / 2000 for count in splits.values()] == pytest.approx([0.2] * 5, abs=0.03)


def test_the_loss_is_that_of_transformers_even_with_a_short_last_block(tmp_path):
    t5 = Prepared(recipe_config(tmp_path, "t5", rows=[{"text": list(range(84))}]))
    held_out = EvalSet(t5.job.data.eval[0], t5.task)
    assert (len(t5.view), len(held_out)) == (2, 3)
    model, batch = initial_model(t5.task).eval(), t5.task.collate([held_out.sample(n) for n in range(3)])
    assert not batch["attention_mask"].all()
    torch.testing.assert_close(t5.mean_loss(model, batch), model(**batch).loss)


def test_weights_start_at_t5s_own_scales(tmp_path):
    model = initial_model(Prepared(recipe_config(tmp_path, "t5")).task)
    attention = model.encoder.block[0].layer[0].SelfAttention
    found = [module.weight.std().item() for module in (model.shared, model.lm_head, attention.q, attention.k)]
    assert found == pytest.approx([1, 1, (18 * 6) ** -0.5, 18**-0.5], rel=0.15)


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_untied_unless_asked_and_stays_so_through_export_and_further_training(tmp_path, tied):
    t5 = Prepared(
        recipe_config(tmp_path, "t5", model={"config": {"tie_word_embeddings": True} if tied else {}})
    )
    model, batch, folder = initial_model(t5.task).eval(), t5.batch([0, 1]), tmp_path / "export"
    model.tie_weights()
    t5.task.export(model, folder)
    t5.tokenizer.save_pretrained(folder)
    loaded, report = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    further = initial_model(Prepared(recipe_config(tmp_path, "t5", model={"name": str(folder)})).task).eval()

    assert not any(report.values())
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is tied
    for one in (model, loaded, further):
        assert (one.lm_head.weight is one.shared.weight) is tied
        assert one.encoder.embed_tokens.weight is one.shared.weight is one.decoder.embed_tokens.weight
        assert torch.equal(one(**batch).logits, model(**batch).logits)


def test_more_spans_than_sentinels_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"data.seq_len 2048 makes 114 spans.*100 sentinels"):
        Prepared(recipe_config(tmp_path, "t5", data={"seq_len": 2048}))
