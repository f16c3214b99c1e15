"""configs/cluster/on-premises.yaml as it is shipped, launched with `ray up` over SSH onto test hosts."""

import contextlib
import json
import os
import shutil

import pytest
import yaml

from elastic.reports.status import read_status
from elastic.runs.run import Run
from elastic.training.local import train_locally
from tests.support.hosts import NEEDED, SHARED, Network
from tests.support.runs import merged, tiny_config, trajectory
from tests.support.staging import ROOT, eventually

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.timeout(2400)]

CLUSTER_FILE = "configs/cluster/on-premises.yaml"
PATIENCE = 900


@pytest.fixture
def network(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, NEEDED)):
        give_up = pytest.fail if os.environ.get("ELASTIC_TEST_RAY_UP") else pytest.skip
        give_up(f"needs root, and {', '.join(NEEDED)}")
    provider = yaml.safe_load((ROOT / CLUSTER_FILE).read_text())["provider"]
    addresses = dict(zip(("head", "one", "two"), (provider["head_ip"], *provider["worker_ips"]), strict=True))
    with contextlib.closing(Network(tmp_path, addresses)) as network:
        for name in addresses:
            network.boot(name)
        yield network


def test_a_job_on_a_cluster_from_ray_up_survives_the_loss_of_a_host(network, tmp_path):
    from ray._private.utils import get_num_cpus

    settings = {"train": {"steps": 300, "global_batch": 4, "exact": True}, "eval": {"every": 100}}
    undisturbed = tiny_config(network.shared, "undisturbed", **settings, checkpoint={"every": 10})
    train_locally(undisturbed, 1)
    config = merged(undisturbed, {"name": "survivor"})
    # A worker takes a whole host.
    cluster = {"min_workers": 1, "max_workers": 2, "cpus_per_worker": get_num_cpus()}
    as_hosts_see_it = json.dumps(config | {"cluster": cluster}).replace(str(network.shared), SHARED)
    (network.shared / "run.json").write_text(as_hosts_see_it)
    (network.shared / "job").mkdir()

    laptop, log = network.laptop, tmp_path / "submit.log"
    laptop.run("ray", "up", "--yes", "--no-config-cache", CLUSTER_FILE)
    assert list(network.hosts["head"].home.glob("elastic-env/lib/*/site-packages/elastic/__init__.py"))
    with (tmp_path / "tunnel.log").open("w") as output:
        laptop.start("ray", "dashboard", CLUSTER_FILE, stdout=output, stderr=output)
    both_joined = "until [ $(ray list nodes --format json | grep -o ALIVE | wc -l) = 3 ]; do sleep 5; done"
    laptop.run("timeout", PATIENCE, "sh", "-c", f"export RAY_ADDRESS=http://127.0.0.1:8265; {both_joined}")

    with log.open("w") as output:
        arguments = [f"{SHARED}/run.json", "--working-dir", f"{SHARED}/job"]
        submit = laptop.start("elastic", "submit", *arguments, stdout=output, stderr=output)
    run = Run(network.shared / "runs/survivor")

    def trains_on_both_hosts() -> bool:
        assert submit.poll() is None, log.read_text()
        status = run.record() and read_status(run)
        return bool(status and status.durable_step and len({one.node_id for one in status.workers}) == 2)

    eventually(trains_on_both_hosts, PATIENCE)
    network.hosts["one"].pull_the_plug()

    assert submit.wait(PATIENCE) == 0, log.read_text()
    last = read_status(run).attempts[-1]
    assert (last.reason, last.workers) == ("node_lost", 1) and last.start_step > 0
    assert trajectory(config) == trajectory(undisturbed)

    head, control_store = network.hosts["head"], "ps -C gcs_server -o stat= | grep -qv Z"
    head.run("sh", "-c", control_store)
    laptop.run("ray", "down", "--yes", CLUSTER_FILE)
    head.run("sh", "-c", f"! {control_store}")
