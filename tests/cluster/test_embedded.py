"""The real `elastic train`, on the Ray that it starts for itself."""

import ipaddress
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import elastic
from elastic.checkpoint.catalog import Catalog
from elastic.cluster.drill.driver_process import DriverProcess
from elastic.cluster.worker.gates import GATES_VARIABLE
from elastic.config.load import load_config
from elastic.reports.status import read_status
from elastic.training.local import train_locally
from tests.support.runs import four_step_epochs, tiny_config, trajectory
from tests.support.staging import ROOT, attempts, await_no_survivor, fork_server_and_forks

pytestmark = pytest.mark.ray

SETTINGS = {
    "train": {"threads": 1},
    "checkpoint": {"every": 4, "keep_best": 1, "keep_last": 2, "copy_every": 1},
    "cluster": {"max_workers": 2},
}


def hold(driver, step, after_attempt=0):
    driver.gate().close(step, after_attempt)
    return driver.until(driver.gate().held)


def everything_started_by(driver, held):
    return [*psutil.Process(driver.process.pid).children(recursive=True), *fork_server_and_forks(held[0].pid)]


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def addresses_of(processes):
    found = set()
    for process in processes:
        try:
            sockets = process.net_connections("inet")
        except psutil.NoSuchProcess:
            continue
        found |= {end.ip for one in sockets for end in (one.laddr, one.raddr) if end}
    return found


def test_a_run_is_bit_identical_after_a_killed_worker_a_killed_driver_a_torn_index_and_ctrl_c(tmp_path):
    from ray.train import Result

    reference, config = (tiny_config(tmp_path, name, **SETTINGS) for name in ("reference", "run"))
    train_locally(reference, 2)
    driver = DriverProcess(load_config(config), tmp_path, {})
    catalog, index = Catalog(driver.run), driver.run.folder.local_path / "checkpoint_manager_snapshot.json"
    try:
        driver.gate().close(7)
        driver.gate("copy.done").close(6)
        held = hold(driver.start(), 7)
        driver.until(catalog.latest)
        assert [(one.rank, one.pid) for one in read_status(driver.run).workers] == [
            (0, held[0].pid),
            (1, held[1].pid),
        ]
        addresses = addresses_of([psutil.Process(driver.process.pid), *everything_started_by(driver, held)])
        assert addresses and all(map(is_loopback, addresses))

        driver.until(driver.gate("copy.done").held)
        os.kill(held[1].pid, signal.SIGKILL)
        driver.gate("copy.done").open()
        hold(driver, 7, after_attempt=1)
        held = hold(driver, 10)
        driver.until(lambda: catalog.latest().step == 8)
        processes = everything_started_by(driver, held)
        scratch = next(part for one in processes for part in one.cmdline() if part.startswith("--temp_dir="))
        driver.kill()
        await_no_survivor(processes)
        assert not Path(scratch.partition("=")[2]).exists()
        assert read_status(driver.run).state == "failed"

        index.write_bytes(index.read_bytes()[:40])
        held = hold(driver.start(), 10, after_attempt=2)
        processes = everything_started_by(driver, held)
        # A terminal sends Ctrl-C to the driver's whole process group, so nothing else may be in that.
        assert os.getpgid(driver.process.pid) not in {os.getpgid(one.pid) for one in processes}
        driver.signal(signal.SIGINT)
        assert driver.wait() == 3
        await_no_survivor(processes)
        status = read_status(driver.run)
        assert (status.state, status.step, status.durable_step) == ("stopped", 10, 10)

        driver.gate().open()
        assert driver.start().wait() == 0
    finally:
        driver.kill()

    assert trajectory(config) == trajectory(reference)
    assert attempts(driver) == [
        ("start", 2, 0),
        ("worker_lost", 2, 6),
        ("driver_lost", 2, 8),
        ("resume", 2, 10),
    ]
    assert not re.search(r"raylet|DeepSpeed|Warning|Traceback", driver.output())
    assert (
        "Started training worker group" in (driver.run.folder / "logs").read("driver-0001-0001.log").decode()
    )

    result = Result.from_path(driver.run.location)
    assert [
        (checkpoint.path, metrics.get("eval_loss")) for checkpoint, metrics in result.best_checkpoints
    ] == [(one.folder.location, one.eval_loss) for one in catalog.kept()]
    assert result.checkpoint.path == catalog.latest().folder.location
    assert result.get_best_checkpoint("eval_loss", "min").path == catalog.best().folder.location

    events = driver.run.history().events
    assert elastic.train(config, quiet=True).state == "finished"
    assert driver.run.history().events == events


@pytest.mark.long
def test_closing_the_terminal_saves_and_an_error_that_is_not_utf8_is_shown(tmp_path):
    trouble = tmp_path / "trouble"
    task = {"type": "tests.support.tasks:NamingAFile", "trouble": str(trouble)}
    driver = DriverProcess(
        load_config(tiny_config(tmp_path, task=task, checkpoint={"every": 100})), tmp_path, {}
    )
    window, terminal = pty.openpty()
    in_terminal = ["env", "--default-signal=HUP", "setsid", "--ctty"]  # The suite may be under `nohup`.
    try:
        driver.gate().close(3)
        driver.process = subprocess.Popen(
            [*in_terminal, sys.executable, "-m", "elastic", "train", driver.config_path],
            env=os.environ | {GATES_VARIABLE: str(driver.config_path.parent), "PYTHONUNBUFFERED": ""},
            **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
        )
        os.close(terminal)
        driver.until(driver.gate().held)
        os.close(window)
        assert driver.wait() == 3
        status = read_status(driver.run)
        assert (status.state, status.durable_step) == ("stopped", 3) and "SIGHUP" in status.detail

        trouble.write_text("other")
        driver.gate().open()
        assert driver.start().wait() == 1
        for text in (driver.last_words(), read_status(driver.run).detail):
            assert r"raised ValueError at step 4: cannot read caf\xe9.txt" in text
    finally:
        driver.kill()


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_driver_killed_on_an_epoch_boundary_and_mid_epoch_leaves_no_trace(tmp_path, stage, precision):
    changes = SETTINGS | {"train": {"threads": 1, "precision": precision}, "data": four_step_epochs(tmp_path)}
    changes["checkpoint"] = {"every": 2}
    reference, config = (tiny_config(tmp_path, name, stage, **changes) for name in ("reference", "run"))
    train_locally(reference, 2)
    driver = DriverProcess(load_config(config), tmp_path, {})
    try:
        for attempt, saved in enumerate([4, 10]):
            driver.gate().close(saved + 1, attempt)
            hold(driver.start(), saved + 1, attempt)
            driver.until(lambda saved=saved: read_status(driver.run).durable_step == saved)
            driver.kill()
        driver.gate().open()
        assert driver.start().wait() == 0
    finally:
        driver.kill()
    assert attempts(driver) == [("start", 2, 0), ("driver_lost", 2, 4), ("driver_lost", 2, 10)]
    assert trajectory(config) == trajectory(reference)


@pytest.mark.long
def test_one_process_can_train_one_run_after_another_and_gets_its_environment_and_signals_back(tmp_path):
    first, second = (tiny_config(tmp_path, name, **SETTINGS) for name in ("first", "second"))
    second["cluster"]["warm_start"] = False
    script = f"""
import os, signal, psutil, elastic
def state():
    ours = [os.getenv(name) for name in ("RAY_ADDRESS", "ELASTIC_LOCAL_CLUSTER", "GLOO_SOCKET_IFNAME")]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return ours, handlers, psutil.Process().children()
before = state()
for config in {[first, second]!r}:
    assert elastic.train(config).state == "finished"
    assert state() == before, (state(), before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert trajectory(first) == trajectory(second), "a cold start trains as a warm one does"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(
    "command",
    [["train"], pytest.param(["drill", "--faults", "1", "--steps", "12"], marks=pytest.mark.long)],
    ids=["train", "drill"],
)
def test_no_process_binds_to_or_calls_any_address_but_loopback(tmp_path, command):
    config, trace = tmp_path / "run.yaml", tmp_path / "trace"
    config.write_text(yaml.safe_dump(tiny_config(tmp_path, **SETTINGS)))
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmmsg", "-o", trace]
    subprocess.run([*strace, sys.executable, "-m", "elastic", *command, config], check=True, cwd=ROOT)
    calls = trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses and all(map(is_loopback, addresses)), addresses
    assert "htons(53)" not in calls, "a name was looked up"
