"""What each private name of Ray Core does for us, on a real cluster. An upgrade that changes one fails here.

Starting nodes and staying on loopback are in test_local.py and test_embedded.py, and jobs in submit/.
"""

import ast
import os
import subprocess
import sys
import textwrap

import pytest

from elastic.cluster.embedded.cluster import LocalCluster
from tests.support.staging import ROOT

PRELUDE = """
import time, ray
from elastic.cluster.adapter import core
from elastic.cluster.runtime import on_node, scratch_folder

def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def drive():
    """Runs a driver's script. `NODE` has room for two workers."""
    with LocalCluster(warm=False, env={"RAY_enable_autoscaler_v2": "1"}) as cluster:
        node = cluster.add_node(2)

        def drive(script):
            text = f"{PRELUDE}\nNODE = {node.node_id!r}\n{textwrap.dedent(script)}"
            environment = os.environ | cluster.environment
            done = subprocess.run(
                [sys.executable, "-c", text], env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr[-3000:]
            return done.stdout

        yield drive


@pytest.mark.ray
def test_a_workers_output_is_diverted_and_its_room_is_not_free_and_no_cluster_starts_by_itself(drive):
    printed = drive("""
        lines = []
        with core.diverted_output(lines.append):
            ray.init()
            @ray.remote(num_cpus=1, label_selector=on_node(NODE))
            class Talker:
                def talk(self):
                    print("a worker's words", flush=True)
            eventually(lambda: core.free_resources()[NODE].get("CPU") == 2)
            talker = Talker.remote()
            ray.get(talker.talk.remote())
            eventually(lambda: any("a worker's words" in line for line in lines))
            eventually(lambda: core.free_resources()[NODE].get("CPU") == 1)
        assert (scratch_folder() / "logs").is_dir()
        ray.shutdown()

        assert core.set_auto_init(False) is True
        try:
            ray.put(0)
        except Exception:
            pass
        assert not ray.is_initialized()
    """)
    assert "a worker's words" not in printed


@pytest.mark.ray
def test_a_driver_outlives_its_connection_while_another_thread_frees_references(drive):
    printed = drive("""
        import threading
        from elastic.cluster.driver.connection import joined

        def free_one_by_one():
            while references and not left.wait(0.0002):
                references.pop()

        left, freeing = threading.Event(), threading.Thread(target=free_one_by_one)
        with joined(print):
            references = [ray.put(number) for number in range(5000)]
            freeing.start()
        left.set()
        freeing.join()
        with joined(print):
            print(ray.get(ray.put("joined again")))
    """)
    assert "joined again" in printed


@pytest.mark.ray
def test_the_autoscaler_tells_its_limits_and_hears_each_request_until_it_is_cancelled(drive):
    drive("""
        from ray.autoscaler.v2.sdk import get_cluster_status
        from ray.core.generated.autoscaler_pb2 import ClusterConfig
        from elastic.cluster.adapter.autoscaler import AutoscalerRequest

        address = ray.init().address_info["gcs_address"]
        assert core.autoscaler_limits() == {}
        config = ClusterConfig()
        group = config.node_group_configs.add(name="gpu", max_count=3)
        group.resources.update({"CPU": 8, "GPU": 2})
        core.GcsClient(address=address).report_cluster_config(config.SerializeToString())
        assert core.autoscaler_limits()["GPU"] == 6

        def asked():
            demands = get_cluster_status(address).resource_demands.cluster_constraint_demand
            counted = [one for demand in demands for one in demand.bundles_by_count]
            return [one.bundle for one in counted for _ in range(one.count)]

        request = AutoscalerRequest("run")
        request.renew(4, {"CPU": 1})
        eventually(lambda: asked() == [{"CPU": 1}] * 4)
        request.renew(6, {"CPU": 1, "GPU": 1})
        eventually(lambda: asked() == [{"CPU": 1, "GPU": 1}] * 6)
        request.cancel()
        eventually(lambda: asked() == [])
    """)


@pytest.mark.ray
def test_a_drain_is_announced_and_seen(drive):
    drive("""
        address = ray.init().address_info["gcs_address"]
        @ray.remote(num_cpus=1, label_selector=on_node(NODE))
        class Busy:
            def ready(self): ...
        busy = Busy.remote()  # An idle node would leave at once.
        ray.get(busy.ready.remote())
        assert core.draining_nodes() == set()
        core.drain_node(address, NODE, time.time() + 600, "a test")
        eventually(lambda: core.draining_nodes() == {NODE})
    """)


def test_only_the_adapter_imports_private_parts_of_ray():
    """import-linter sees another library as one module, so it cannot check this."""
    users = set()
    for path in (ROOT / "elastic").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                users |= {path.parent.name for name in names if name.startswith("ray.") and "._" in name}
    assert users == {"adapter"}
