import pytest
import torch
from torch.nn import functional
from torch.profiler import profile

from elastic.errors import DataError
from elastic.ranks import Ranks
from elastic.tasks.pretraining.sentences import part_edges
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model
from elastic.training.step.passes import MicroBatchRunner, share_out
from tests.support.recipes import Prepared, recipe_config, unmasked
from tests.support.runs import column

SPREAD_OUT = {"config": {"initializer_range": 0.2}}


def passes_of(prepared, step):
    return share_out(prepared.task, Ranks(), prepared.feed.plan.step(step), prepared.feed.sample, step)


def uncached_loss(prepared, model, step):
    """The whole step in one graph, each micro-batch under the dropout that the loop gives it."""
    masked_lm, labels, vectors = 0, 0, []
    for one in passes_of(prepared, step):
        torch.manual_seed(one.seed)
        sums, cls = prepared.task.masked_lm_losses(model, one.batch)
        masked_lm, labels = masked_lm + sum(sums.values()), labels + (one.batch["labels"] >= 0).sum()
        vectors.append(cls)
    spans = torch.cat(vectors)
    scores = (spans @ spans.T).masked_fill(torch.eye(len(spans), dtype=torch.bool), -torch.inf)
    siblings = torch.arange(len(spans)).view(-1, 2).flip(1).flatten()
    return masked_lm / labels + functional.cross_entropy(scores, siblings)


def cached_backward(prepared, model):
    runner = MicroBatchRunner.alone(prepared.task, model)
    passes = runner.with_whole_step(passes_of(prepared, 1))
    counts = {term: sum(one.counts[term] for one in passes) for term in passes[0].counts}
    total = 0
    for one in passes:
        with runner.running(one) as batch:
            loss = sum(value / counts[term] for term, value in prepared.task.losses(model, batch).items())
        loss.backward()
        total += loss.detach()
    return total


def test_the_gradient_cache_gives_the_uncached_loss_and_gradient_with_dropout_on(tmp_path):
    prepared = Prepared(recipe_config(tmp_path, "cocondenser", model=SPREAD_OUT))
    model = initial_model(prepared.task).train()
    expected = uncached_loss(prepared, model, 1)
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    torch.testing.assert_close(cached_backward(prepared, model), expected)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(gradients))


@pytest.mark.parametrize(("workers", "stage"), [(3, 2), pytest.param(2, 3, marks=pytest.mark.long)])
def test_deepspeed_follows_uncached_training_with_negatives_from_every_worker(tmp_path, workers, stage):
    changes = {"train": {"steps": 4}, "schedule": {"type": "constant", "warmup": 0}}
    optimizer = {"weight_decay": 0, "eps": 1e-4}
    config = recipe_config(
        tmp_path, "cocondenser", stage=stage, model=SPREAD_OUT, optimizer=optimizer, **changes
    )
    prepared = Prepared(config)
    model = initial_model(prepared.task).train()
    adam, losses, norms = torch.optim.AdamW(model.parameters(), lr=3e-3, **optimizer), [], []
    for step in range(1, 5):
        adam.zero_grad()
        loss = uncached_loss(prepared, model, step)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        adam.step()

    train_locally(config, workers)
    assert column(config, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(config, "grad_norm") == pytest.approx(norms, rel=1e-5)


def test_the_fp16_loss_scale_is_applied_once_to_the_cached_gradient(tmp_path):
    train, scaler = {"steps": 1, "precision": "fp16"}, {"fp16": {"initial_scale_power": 6}}
    config = recipe_config(tmp_path, "cocondenser", model=SPREAD_OUT, train=train, deepspeed=scaler)
    prepared = Prepared(config)
    model = initial_model(prepared.task).train()
    gradients = torch.autograd.grad(uncached_loss(prepared, model, 1), list(model.parameters()))
    train_locally(config)
    assert column(config, "loss_scale") == [64]
    assert column(config, "grad_norm") == pytest.approx(
        [torch.nn.utils.get_total_norm(gradients).item()], rel=0.02
    )


def test_peak_memory_stays_flat_as_the_batch_grows(tmp_path):
    def peak_bytes(global_batch, run):
        train = {"global_batch": global_batch, "micro_batch": 4}
        prepared = Prepared(recipe_config(tmp_path, "cocondenser", train=train))
        model = initial_model(prepared.task).train()
        with profile(profile_memory=True) as profiler:
            run(prepared, model)
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return torch.tensor(sizes).cumsum(0).max().item()

    def uncached(prepared, model):
        uncached_loss(prepared, model, 1).backward()

    assert peak_bytes(64, cached_backward) < 1.15 * peak_bytes(8, cached_backward)
    assert peak_bytes(32, uncached) > 3 * peak_bytes(8, uncached)


def test_a_sample_is_two_different_spans_of_one_document(tmp_path):
    rows = [
        {"spans": [[1, 2], [3, 4, 5], [6]]},
        {"spans": ["ab", "cd"]},
        {"spans": [[7, 8]]},
        {"text": "One."},
    ]
    prepared = Prepared(recipe_config(tmp_path, "cocondenser", rows=rows))

    def pairs(index):
        for epoch in range(60):
            batch = prepared.task.collate([prepared.sample(index, epoch)])
            yield tuple(unmasked({name: field[row] for name, field in batch.items()})[1] for row in (0, 1))

    assert set(pairs(0)) == {(a, b) for a in (1, 3, 6) for b in (1, 3, 6) if a != b}
    assert set(pairs(1)) == {(97, 99), (99, 97)}
    assert prepared.unusable == {"only one span": 2}


def test_raw_text_is_cut_between_sentences_into_spans_that_fit(tmp_path):
    rows = [{"text": "Aaaaaaaaa." + " Bbbbbbbb." * 8}, {"text": "One. Two. Three four."}]
    store = Prepared(recipe_config(tmp_path, "cocondenser", rows=rows)).feed.stores[0]
    assert [part_edges(store.document(n)).tolist() for n in (0, 1)] == [[0, 30, 60, 90], [0, 9, 21]]


def test_data_with_no_pair_of_spans_is_refused(tmp_path):
    with pytest.raises(DataError, match="only one span"):
        Prepared(recipe_config(tmp_path, "cocondenser", rows=[{"spans": [[1, 2, 3]]}]))


def test_a_span_is_retrieved_only_if_its_sibling_beats_every_other_held_out_span(tmp_path):
    task = Prepared(recipe_config(tmp_path, "cocondenser")).task
    # The last span's nearest is in another micro-batch, and is not its sibling.
    vectors = torch.tensor([[3.0, 0], [2, 0], [0, 1], [0.9, 1]])
    outputs = [(torch.tensor([1.0, 2]), vectors[:2]), (torch.tensor([3.0, 6]), vectors[2:])]
    assert task.metrics(outputs) == {"contrastive_loss": 3, "retrieval_accuracy": 0.75}
