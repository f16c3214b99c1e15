"""A LoRA run whose base is on a Hub, with nodes that each have a cache of their own."""

import threading

import pytest

from elastic.cluster.drill.driver_process import DriverProcess
from elastic.cluster.embedded.cluster import LocalCluster
from elastic.config.load import load_config
from elastic.data.tokenizers import byte_tokenizer
from tests.support.hub_models import serving
from tests.support.models import tiny_model
from tests.support.runs import tiny_config
from tests.support.staging import attempts


@pytest.mark.ray
@pytest.mark.long
def test_an_outage_is_waited_out_and_a_new_node_joins_only_once_it_has_the_base(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    # Cold, since nodes that share a fork server would share the cache that it found on import.
    config = tiny_config(tmp_path, cluster={"max_workers": 2, "grow_after": 0, "warm_start": False})
    config["model"] = {"name": "acme/base", "lora": {"target_modules": ["q_proj"]}}
    asked, may_send = threading.Event(), threading.Event()

    def slow_weights(path):
        if path.endswith(".safetensors"):
            asked.set()
            may_send.wait()

    with serving(tmp_path / "base", tmp_path / "unused") as hub:
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_CACHE": str(tmp_path / "head"),
        }
        with LocalCluster(warm=False, env=environment) as cluster:
            cluster.add_node(env={"HF_HUB_CACHE": str(tmp_path / "first")})
            driver = DriverProcess(load_config(config), tmp_path, cluster.environment)
            driver.gate().close(3)
            hub.fault = lambda path: 503
            try:
                driver.start().until(lambda: "trying again in 1 s" in driver.output())
                hub.fault = lambda path: None
                driver.until(driver.gate().held)

                hub.fault = slow_weights
                cluster.add_node(env={"HF_HUB_CACHE": str(tmp_path / "second")})
                driver.until(asked.is_set)
                driver.gate().close(8)
                driver.until(lambda: [one.step for one in driver.gate().held()] == [8])
                assert attempts(driver) == [("start", 1, 0)]

                may_send.set()
                driver.until(lambda: len(driver.gate().held()) == 2)
                driver.gate().open()
                assert driver.wait() == 0, driver.output()
            finally:
                may_send.set()
                driver.kill()
    assert [attempt[:2] for attempt in attempts(driver)] == [("start", 1), ("grow", 2)]
    assert hub.downloads.count("model.safetensors") == 2
    assert not list((tmp_path / "head").rglob("*.safetensors"))
