"""Whatever the groups, an optimizer's numbers get their true names or none."""

from contextlib import suppress

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.foreign import Foreign, Group
from elastic.operations.importing.numbering import name_parameters


def naming_of(shapes, dealt):
    """What is found, and what is true. `dealt` is each parameter's group."""
    model = nn.ParameterList(torch.zeros(shape) for shape in shapes)
    numbers = {place: key for key, place in enumerate(sorted(range(len(shapes)), key=dealt.__getitem__))}
    groups = [
        Group([numbers[n] for n, its in enumerate(dealt) if its == one], {}) for one in sorted({*dealt})
    ]
    state = {key: {"exp_avg": LazyTensor.of(model[place])} for place, key in numbers.items()}
    return name_parameters(Foreign("", {}, groups, state), model, []), {k: str(n) for n, k in numbers.items()}


shapes = st.sampled_from([(2,), (3,), (2, 2), (2, 3)])


@given(st.lists(st.tuples(shapes, st.integers(0, 2)), min_size=1, max_size=9))
def test_a_naming_is_never_wrong(parameters):
    with suppress(InputError):
        found, true = naming_of(*zip(*parameters, strict=True))
        assert found == true


@given(st.lists(shapes, min_size=1, max_size=30))
def test_matrices_and_vectors_in_two_groups_are_always_named(shapes):
    found, true = naming_of(shapes, [len(shape) for shape in shapes])
    assert found == true
