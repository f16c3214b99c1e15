import pytest

from elastic.runs.run import Run, RunRecord


@pytest.fixture(params=["local", "s3", "gcs"])
def storage(request, tmp_path) -> str:
    """An empty place in each kind of storage."""
    if request.param == "local":
        return str(tmp_path / "storage")
    return request.getfixturevalue(request.param).location


@pytest.fixture
def run(tmp_path) -> Run:
    run = Run(tmp_path / "run")
    run.create(RunRecord(config={}, steps=100, steps_per_epoch=10, data={}))
    return run
