"""Object storage with failing requests."""

import numpy as np
import pytest

from elastic.errors import ConfigError, StorageError
from elastic.runs.run import Run
from elastic.runs.storage import Folder
from tests.support.s3 import KEY_ID, SECRET

OPERATIONS = {
    "read": lambda folder: folder.read("file"),
    "size": lambda folder: folder.size("file"),
    "exists": lambda folder: folder.exists("file"),
    "list": lambda folder: [entry.name for entry in folder.list()],
    "write": lambda folder: folder.write("file", b"data"),
    "create": lambda folder: folder.create("file", b"other"),
    "delete": lambda folder: folder.delete("other"),
    "delete_all": lambda folder: (folder / "other").delete_all(),
}


@pytest.fixture
def folder(s3) -> Folder:
    folder = Folder(s3.location)
    folder.write("file", b"data")
    return folder


@pytest.mark.parametrize("failure", [503, "drop"])
def test_requests_that_fail_for_a_while_are_retried(s3, folder, failure):
    for name, operation in OPERATIONS.items():
        expected = operation(folder)
        s3.proxy.fail_next(3, failure)
        assert operation(folder) == expected, name
    assert s3.proxy.failures == 3 * len(OPERATIONS)


@pytest.mark.parametrize("failure", [500, 403, 404, "drop"])
def test_an_outage_is_never_taken_for_an_absent_file(s3, folder, failure, monkeypatch):
    monkeypatch.setenv("ELASTIC_STORAGE_PATIENCE", "0")
    s3.proxy.fail_all(failure)
    for operation in OPERATIONS.values():
        with pytest.raises(StorageError, match="s3://elastic-tests"):
            operation(folder)
    s3.proxy.heal()
    assert folder.read("file") == b"data"


@pytest.mark.parametrize("failure", [403, 404])
def test_nor_is_an_outage_of_google_cloud_storage(gcs, failure, monkeypatch):
    monkeypatch.setenv("ELASTIC_STORAGE_PATIENCE", "0")
    folder = Folder(gcs.location)
    folder.write("file", b"data")
    gcs.proxy.fail_all(failure)
    for operation in OPERATIONS.values():
        with pytest.raises(StorageError, match="gs://elastic-tests"):
            operation(folder)


@pytest.mark.parametrize("server", ["s3", "gcs"])
def test_a_creator_whose_reply_was_lost_still_knows_whether_it_won(server, request):
    server = request.getfixturevalue(server)
    folder = Folder(server.location)
    server.proxy.fail_next(1, "lose_reply")
    assert folder.create("claim", b"mine")
    server.proxy.fail_next(1, "lose_reply")
    assert not folder.create("claim", b"theirs")
    assert server.proxy.failures == 2


def test_a_read_that_is_cut_short_is_not_returned_short(s3, folder):
    data = np.random.default_rng(0).bytes(100_000)
    folder.write("file", data)
    s3.proxy.fail_next(4, "cut_short", method="GET")
    assert folder.read("file") == data
    assert s3.proxy.failures == 4


def test_an_upload_that_fails_part_way_keeps_the_old_file(s3, folder, monkeypatch):
    monkeypatch.setenv("ELASTIC_STORAGE_PATIENCE", "0")
    s3.proxy.rule = lambda request: 500 if "partNumber=2" in request.path else None
    with pytest.raises(StorageError):
        folder.write("file", [bytes(15 << 20), bytes(10 << 20)])
    assert s3.proxy.failures
    assert folder.read("file") == b"data"


def test_a_ranged_read_fetches_only_its_range(s3, folder):
    folder.write("file", bytes(4 << 20))
    before = s3.proxy.bytes_served
    assert len(folder.read_range("file", 1 << 20, 1000)) == 1000
    assert s3.proxy.bytes_served - before == 1000


def test_a_bucket_that_does_not_exist_is_not_a_run_that_has_not_begun(s3):
    with pytest.raises(StorageError, match="no bucket s3://misspelt"):
        Run("s3://misspelt/demo").record()


def test_a_server_that_ignores_conditional_writes_is_refused(s3):
    s3.proxy.rule = lambda request: 200 if "if-none-match" in request.headers else None
    with pytest.raises(ConfigError, match="ignores conditional writes"):
        Run(s3.location).check_writable()


def test_credentials_that_a_server_echoes_stay_out_of_messages(s3, folder):
    s3.proxy.error_body = (
        f"<Error><Code>AccessDenied</Code><Message>{KEY_ID} {SECRET}</Message></Error>".encode()
    )
    s3.proxy.fail_all(403)
    for name in ("list", "write", "create"):
        with pytest.raises(StorageError, match="<AWS_SECRET_ACCESS_KEY>") as failure:
            OPERATIONS[name](folder)
        assert SECRET not in str(failure.value) and KEY_ID not in str(failure.value)
        assert failure.value.__suppress_context__


def test_an_endpoint_in_the_location_wins_and_is_passed_on(s3, s3_port, folder):
    s3.proxy.fail_all(403)
    direct = Folder(f"{s3.location}?endpoint_override=127.0.0.1:{s3_port}&scheme=http")
    assert Folder((direct / "sub").location).create("file", b"data")
    assert direct.read("sub/file") == b"data"


@pytest.mark.parametrize("server", ["s3", "gcs"])
def test_a_whole_file_is_read_in_one_request_so_that_replacing_it_cannot_tear_it(server, request):
    server = request.getfixturevalue(server)
    folder = Folder(server.location)
    folder.write("file", b"data")
    server.proxy.requests.clear()
    assert folder.read("file") == b"data"
    assert [(one.method, one.headers.get("range")) for one in server.proxy.requests] == [("GET", None)]
