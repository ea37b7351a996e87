"""Run by test_ray.py, beside the sealed cluster."""

import os
import signal

import pytest
from buildsys_runtime.serving.nodes import has_proxy_at

from bench.sealed_ray import ADDRESS_VARIABLE
from bench.servers import Server, ray_replicas, wait_until
from tests.serving import served

WAYS = ("binary", "json")


def test_replicas_answer_come_back_and_leave(lookup):
    with Server.of_bundle(lookup, "--max-request-mib", 1, ray=os.environ[ADDRESS_VARIABLE]) as server:
        assert "in 2 replicas" in server.log
        served.check_metadata(server)
        served.check_malformed_requests(server, (400,))
        served.check_request_limit(server)
        served.check_traffic(server, WAYS, 300)
        served.check_metrics(server, "lookup", lookup, "run_seconds_sum")
        assert has_proxy_at("127.0.0.1", server.http) and not has_proxy_at("0.0.0.0", server.http)
        # With both gone, only a new replica can answer.
        killed = ray_replicas("lookup")
        assert len(killed) == 2
        for pid in killed:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len({*ray_replicas("lookup")} - {*killed}) == 2, "two new replicas")
        wait_until(lambda: server.request("/v2/models/lookup/ready")[0] == 200, "the model")
        served.check_traffic(server, WAYS, 100)
        assert server.stop() == 0, server.log
        wait_until(lambda: not ray_replicas("lookup"), "the replicas to leave")
        with pytest.raises(ConnectionError):
            server.request("/v2/health/live")
