"""The shipped cluster files. Nothing here is launched: test_ray_up.py launches the on-premises one."""

import os
import shlex
import subprocess

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.staging import ROOT

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"


def cluster_file(name: str) -> dict:
    return yaml.safe_load((ROOT / f"configs/cluster/{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_a_cluster_file_meets_rays_schema_installs_elastic_and_keeps_workers_off_the_head(name):
    config = prepare_config(cluster_file(name))
    validate_config(config)

    setup = "\n".join(config["worker_setup_commands"])
    assert "constraints.txt ~/elastic" in setup and config["file_mounts"]["~/elastic"] == "."
    assert "ray-wheels" not in setup + "".join(config["head_setup_commands"]), "Ray's default is a nightly"
    head = config["head_start_ray_commands"][-1].split()
    assert {"--num-cpus=0", f"{STOP_WAIT}=600"} <= set(head)
    assert config["auth_mode"] == "token"
    assert not any(word.startswith("--dashboard-host") for word in head)


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_cloud_has_an_on_demand_head_and_spot_gpu_workers(name):
    config = cluster_file(name)
    kinds = config["available_node_types"]
    head = kinds.pop(config["head_node_type"])
    assert "spot" not in str(head).lower() and head["resources"] == {"CPU": 0}
    assert kinds and all(
        "spot" in str(kind["node_config"]).lower() and kind["resources"]["GPU"] for kind in kinds.values()
    )


def test_the_kuberay_job_retries_and_gives_a_save_time_on_every_pod():
    job = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    assert job["backoffLimit"] > 0
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert (ROOT / shlex.split(job["entrypoint"])[1].removeprefix("/opt/elastic/")).is_file()

    def variables(group: dict) -> dict[str, int]:
        return {one["name"]: int(one["value"]) for one in group["template"]["spec"]["containers"][0]["env"]}

    assert cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    assert variables(cluster["headGroupSpec"])[STOP_WAIT] == 600
    for group in cluster["workerGroupSpecs"]:
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert 30 < variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] < grace


@pytest.mark.parametrize(("driver", "job"), [(0, 0), (1, 1), (3, 0), (137, 137)])
def test_kuberay_is_not_told_to_retry_a_run_that_was_stopped(tmp_path, driver, job):
    (tmp_path / "python").write_text(f"#!/bin/sh\nexit {driver}\n")
    (tmp_path / "python").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(["sh", ROOT / "jobs/kuberay-entrypoint.sh"], env=environment).returncode == job


def test_every_aws_machine_has_a_profile_whose_permissions_the_docs_list():
    docs = (ROOT / "docs/clusters.md").read_text()
    for kind in cluster_file("aws")["available_node_types"].values():
        assert f"`{kind['node_config']['IamInstanceProfile']['Name']}`" in docs
