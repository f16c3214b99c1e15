"""`make mutants` takes long, so this keeps its list in step with the source meanwhile."""

import pytest

from scripts.mutants import MUTANTS, ROOT


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda one: one.guarantee)
def test_a_mutant_changes_one_place_and_leaves_valid_python(mutant):
    source = (ROOT / "elastic" / mutant.file).read_text()
    assert source.count(mutant.sound) == 1
    compile(source.replace(mutant.sound, mutant.broken), mutant.file, "exec")
    assert (ROOT / "tests" / mutant.tests).is_file()
