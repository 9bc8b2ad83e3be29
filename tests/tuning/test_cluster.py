"""Trials on a real Ray cluster of two nodes, both on this machine."""

import itertools
import os
import signal
import socket
import time

import pytest
import ray
from helpers.harness import check_module, graph_of, integers
from ray.cluster_utils import Cluster

import tilery
import tilery.op as O
from tilery.trials.jobs import Screening
from tilery.tuning import RayExecutor

A, B = integers((37, 29)), integers((29, 53))


@pytest.mark.sweep
def test_a_cluster(monkeypatch):
    def stay():
        start = time.time()
        time.sleep(0.3)
        return ray.get_runtime_context().get_node_id(), start, time.time()

    class Killing(RayExecutor):
        kills = 1

        def submit(self, function, *arguments):
            if self.kills and arguments and isinstance(arguments[0], Screening):
                self.kills -= 1
                return super().submit(lambda: os.kill(os.getpid(), signal.SIGKILL))
            return super().submit(function, *arguments)

    node = {"num_cpus": 2, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        with Killing(cluster.address) as executor:
            stays = sorted(future.result() for future in [executor.submit(stay) for _ in range(4)])
            assert len({each[0] for each in stays}) == executor.slots == 2
            assert all(one[2] <= other[1] for one, other in itertools.pairwise(stays) if one[0] == other[0])

            result = tilery.tune(graph_of(O.matmul, A, B), 5, executor=executor)
            assert sorted(trial.status for trial in result.trials) == ["crashed", "ok", "ok", "ok", "ok"]
            check_module(tilery.compile(graph_of(O.matmul, A, B)), [A, B], A @ B)

            cluster.remove_node(second)
            statuses = [trial.status for trial in tilery.tune(graph_of(O.matmul, A, B), 4, executor=executor).trials]
            assert statuses.count("ok") >= 3 and executor.slots == 1

            monkeypatch.setattr("tilery.tuning.cluster.this_cpu", lambda: "another CPU")
            with pytest.raises(tilery.TuningError, match="no node can stand in for another CPU"):
                RayExecutor(cluster.address)
    finally:
        cluster.shutdown()


@pytest.mark.needs("ray")
def test_an_address_where_nothing_listens():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(tilery.TuningError, match="cannot reach a Ray cluster"):
            RayExecutor(f"127.0.0.1:{silent.getsockname()[1]}")


def test_an_address_is_text():
    with pytest.raises(tilery.ArgumentError, match="host:port"):
        RayExecutor(6379)
