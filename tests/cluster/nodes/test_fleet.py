"""What the fleet makes of a given list of nodes. test_nodes.py has it count real ones."""

from elastic.cluster.nodes.census import Node
from elastic.cluster.nodes.fleet import Fleet
from elastic.cluster.policy.strikes import Strikes
from tests.support.configs import minimal_config

CPU, GPU = {"CPU": 1}, {"CPU": 8, "GPU": 1}


class Cluster(dict):
    """Resources by node id, as a census, and as agents that answer once they are sent and have fetched."""

    home = "head"

    def __init__(self, limits=None):
        super().__init__(head={})
        self._limits, self._stationed, self.fetching = limits or {}, set(), set()

    def nodes(self):
        return [Node(name, name, 1, resources, free=resources) for name, resources in self.items()]

    def limits(self):
        return self._limits

    def collect(self, nodes):
        self._stationed &= {node.node_id for node in nodes}

    def station(self, wanted):
        self._stationed = set(wanted)

    def stationed(self):
        return self._stationed

    def answering(self):
        return self._stationed - self.fetching

    def arriving(self):
        return self._stationed & self.fetching

    def problems(self):
        return {}


def fleet_of(nodes, *overrides, strikes=None):
    config = minimal_config(*overrides)
    return Fleet(config.cluster, config.train.micro_batches, nodes, nodes, strikes or Strikes(0))


def placement(fleet):
    for _ in range(4):
        fleet.survey()
    return fleet.placement()


def test_auto_takes_gpus_that_join_before_the_first_placement():
    fleet = fleet_of(nodes := Cluster(), "cluster.min_workers=2")
    nodes["plain"] = CPU
    assert placement(fleet) == []
    nodes.update(a=GPU, b=GPU)
    assert placement(fleet) == ["a", "b"]
    assert fleet.worker == {"CPU": 1, "GPU": 1}


def test_a_run_that_has_begun_on_cpus_stays_on_them():
    fleet = fleet_of(nodes := Cluster())
    nodes["plain"] = CPU
    fleet.hold(placement(fleet))
    nodes["late"] = GPU
    assert (placement(fleet), fleet.worker) == (["plain"], CPU)


def test_a_shunned_node_is_replaced_by_nodes_that_had_no_agent():
    strikes = Strikes(float("inf"))
    fleet = fleet_of(nodes := Cluster(), "cluster.min_workers=3", strikes=strikes)
    nodes.update(big={"CPU": 3}, a=CPU, b=CPU)
    fleet.hold(placement(fleet))
    assert not fleet.can_do_without("big")
    nodes["c"] = CPU
    assert placement(fleet) == ["big"] * 3 and fleet.can_do_without("big")
    strikes.blame("big", 0)
    strikes.blame("big", 0)
    assert placement(fleet) == ["a", "b", "c"]


def test_a_node_is_not_used_until_it_has_fetched_the_base_model():
    fleet = fleet_of(nodes := Cluster(), "cluster.max_workers=2")
    nodes.update(a=CPU, b=CPU)
    nodes.fetching.add("b")
    assert placement(fleet) == ["a"]
    assert "node b (b) is starting, or fetching the base model" in fleet.shortfall()
    nodes.fetching.clear()
    assert placement(fleet) == ["a", "b"]


def test_the_autoscaler_is_asked_for_no_more_than_it_may_start():
    assert fleet_of(Cluster({"CPU": 64, "GPU": 3}), "cluster.max_workers=4").attainable() == 3
    assert fleet_of(Cluster({"CPU": 64, "GPU": 8}), "cluster.max_workers=4").attainable() == 4
    assert fleet_of(Cluster(), "cluster.max_workers=4").attainable() == 4


def test_a_node_that_joins_late_becomes_the_spare_though_the_head_has_an_agent():
    fleet = fleet_of(nodes := Cluster(), "cluster.min_workers=2", "cluster.max_workers=2")
    nodes.update(a=CPU, b=CPU)
    fleet.hold(placement(fleet))
    nodes["late"] = CPU
    assert placement(fleet) == ["a", "b"]
    assert fleet.placement_without(["b"]) == ["a", "late"]
