"""Our clients, as the chart's gateway sees them."""

import asyncio

import gemvd_client
import grpc
import numpy as np
import pytest
from chart import ROUTED, Release
from processes import run_gemvctl
from wire import serving

MATRIX, VECTOR = np.ones((4, 16), np.float32), np.ones(16, np.float32)
METHODS_OF_ONE_WEIGHT = ["UploadWeight", "GetWeight", "Gemv", "DeleteWeight"]


class Gateway(grpc.GenericRpcHandler):
    """Forwards the calls that the route matches, and notes what the policy would hash for each."""

    def __init__(self, channel):
        release = Release(*ROUTED)
        self._service = release["GRPCRoute"]["spec"]["rules"][0]["matches"][0]["method"]["service"]
        balancer = release["BackendTrafficPolicy"]["spec"]["loadBalancer"]
        self._header = balancer["consistentHash"]["headers"][0]["name"]
        self._channel = channel
        self.keys = {}

    def service(self, call):
        _, service, method = call.method.split("/")
        if service != self._service:
            return None
        self.keys.setdefault(method, set()).add(dict(call.invocation_metadata).get(self._header))

        def forward(requests, context):
            try:
                yield from self._channel.stream_stream(call.method)(requests)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


def use_gemvctl(address, directory):
    np.save(directory / "w.npy", MATRIX)
    np.save(directory / "x.npy", VECTOR)
    for command in ("upload w w.npy", "show w", "gemv w x.npy", "delete w"):
        run_gemvctl(*command.split(), f"--server={address}", cwd=directory)


def use_bench(address, directory):
    """It makes the C++ client's pipelined calls, which gemvctl's other commands do not."""
    with gemvd_client.Client(address) as client:
        client.upload("w", MATRIX)
        briefly = ["--warmup=0", "--duration=500ms", "--rate=20"]
        run_gemvctl("bench", f"--server={address}", "--weight_id=w", *briefly)
        client.delete_weight("w")


def use_python(address, directory):
    with gemvd_client.Client(address) as client:
        client.upload("w", MATRIX)
        client.get_weight("w")
        client.gemv("w", VECTOR)
        client.delete_weight("w")


def use_asyncio(address, directory):
    async def use():
        async with gemvd_client.AsyncClient(address) as client:
            await client.upload("w", MATRIX)
            await client.get_weight("w")
            await client.gemv("w", VECTOR)
            await client.delete_weight("w")

    asyncio.run(use())


@pytest.mark.parametrize("use", [use_gemvctl, use_bench, use_python, use_asyncio])
def test_every_call_for_one_weight_carries_the_header_that_is_hashed(shared_server, tmp_path, use):
    gateway = Gateway(shared_server.stub.channel)
    with serving(gateway) as address:
        use(address, tmp_path)
    assert [gateway.keys[method] for method in METHODS_OF_ONE_WEIGHT] == [{"w"}] * 4
