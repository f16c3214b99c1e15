"""Putting a driver's parts together, once it is connected to Ray."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import xxhash

from elastic.cluster.adapter.autoscaler import AutoscalerRequest
from elastic.cluster.adapter.callbacks import load_callbacks
from elastic.cluster.adapter.checkpoints import checkpoint_config
from elastic.cluster.adapter.dashboard import Dashboard
from elastic.cluster.adapter.train import TrainRun, run_config, scaling_config
from elastic.cluster.driver.connection import RAY_THREAD, Connection
from elastic.cluster.driver.logs import RunLog
from elastic.cluster.driver.steering import Steering
from elastic.cluster.driver.stopping import StopRequests
from elastic.cluster.driver.supervisor import Supervisor
from elastic.cluster.nodes.agents import Agents
from elastic.cluster.nodes.census import Census
from elastic.cluster.nodes.crew import Crew
from elastic.cluster.nodes.fleet import Fleet
from elastic.cluster.nodes.storage_mark import StorageMark
from elastic.cluster.policy.bad_nodes import SlowNodes, WrongNodes
from elastic.cluster.policy.retries import Retries
from elastic.cluster.policy.sizes import Growth, largest_size
from elastic.cluster.policy.strikes import Strikes
from elastic.cluster.worker.shipping import Shipment
from elastic.training.driver import Driver
from elastic.training.setup.job import Job


def supervise(
    driver: Driver,
    shipment: Shipment,
    stop: StopRequests,
    log: RunLog,
    ray: Connection,
    callbacks: Sequence[object],
    mend_data: Callable[[Job], Job],
) -> None:
    config, run = driver.job.config, driver.run
    cluster, micro_batches = config.cluster, config.train.micro_batches
    largest, strikes = largest_size(cluster, micro_batches), Strikes(cluster.avoid_node_for)
    # The same for every driver of the run, so that Ray shows one run however often it is resumed.
    run_id = xxhash.xxh3_128_hexdigest(f"{run.location} {driver.created}".encode())
    ray_config = run_config(run.folder, checkpoint_config(config.checkpoint), ray.runtime_env)
    train_run = TrainRun(run_id, run.folder, ray_config, driver.keeper, load_callbacks(callbacks))

    with contextlib.ExitStack() as stack:
        mark = stack.enter_context(contextlib.closing(StorageMark(config.run_location)))
        agents = stack.enter_context(contextlib.closing(Agents(config, mark, ray.runtime_env, ray.cwd)))
        fleet = Fleet(cluster, micro_batches, Census(), agents, strikes)
        dashboard = stack.enter_context(contextlib.closing(Dashboard(run_id, config.name)))
        if ray.has_dashboard:
            sizes = (cluster.min_workers, largest)
            dashboard.open(ray_config, scaling_config(sizes, fleet.worker), driver.created)
        if not ray.local:
            stack.enter_context(_asking_autoscaler(run.location, fleet))
        steering = stack.enter_context(contextlib.closing(Steering(run)))
        Supervisor(
            driver=driver,
            shipment=shipment,
            train_run=train_run,
            dashboard=dashboard,
            crew=Crew(agents, ray.runtime_env),
            fleet=fleet,
            agents=agents,
            mark=mark,
            strikes=strikes,
            growth=Growth(cluster.grow_after, micro_batches),
            slow_nodes=SlowNodes(strikes, micro_batches),
            wrong_nodes=WrongNodes(strikes),
            retries=Retries(config, durable_step=0),
            stop=stop,
            steering=steering,
            log=log,
            mend_data=mend_data,
        ).run()


@contextlib.contextmanager
def _asking_autoscaler(location: str, fleet: Fleet) -> Iterator[None]:
    # Named for the run, so that a driver's request replaces that of the one that was killed.
    request = AutoscalerRequest(f"elastic-{xxhash.xxh3_64_hexdigest(location.encode())}")
    done = threading.Event()

    def keep_asking() -> None:
        request.renew(fleet.attainable(), fleet.worker)
        while not done.wait(5):
            request.renew(fleet.attainable(), fleet.worker)
        request.cancel()

    thread = threading.Thread(target=keep_asking, name=RAY_THREAD, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(15)
