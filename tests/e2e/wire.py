"""The wire contract as plain grpcio calls, independent of our own clients.

`pb` has a class for each message (`pb.GemvRequest`), and a `Stub` has a callable for each method of
GemvService, Health and ServerReflection (`stub.Gemv`, `stub.Check`).
"""

import contextlib
import os
import queue
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("GEMVD_BUILD_DIR", ROOT / "build")).resolve()

F16, BF16, F32 = 1, 2, 3
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3

_FILES = descriptor_pb2.FileDescriptorSet.FromString((BUILD_DIR / "gemvd.desc").read_bytes()).file


def _message_classes():
    # A pool of our own cannot clash with the Python client's.
    pool = descriptor_pool.DescriptorPool()
    if hasattr(message_factory, "GetMessageClass"):
        class_of = message_factory.GetMessageClass
    else:
        class_of = message_factory.MessageFactory(pool).GetPrototype
    for file in _FILES:
        pool.Add(file)
        for message in file.message_type:
            name = f"{file.package}.{message.name}"
            yield message.name, class_of(pool.FindMessageTypeByName(name))


pb = types.SimpleNamespace(**dict(_message_classes()))


def _serialize(request):
    return request if isinstance(request, bytes) else request.SerializeToString()


class Stub:
    """A connection of its own. A request is a message, or bytes to send as they are."""

    def __init__(self, address, credentials=None, options=()):
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            *options,
        ]
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        for file in _FILES:
            for service in file.service:
                for method in service.method:
                    self._add(f"/{file.package}.{service.name}/{method.name}", method)

    def _add(self, path, method):
        sides = (method.client_streaming, method.server_streaming)
        kind = "_".join("stream" if streams else "unary" for streams in sides)
        reply = getattr(pb, method.output_type.rpartition(".")[2])
        setattr(self, method.name, getattr(self.channel, kind)(path, _serialize, reply.FromString))

    def upload(self, weight_id, weight, replace=False, **call_options):
        """Uploads a `reference.Weight`, and returns the server's description of it."""
        messages = upload_messages(weight_id, weight, replace)
        return self.UploadWeight(messages, **call_options).weight

    def gemv(self, weight_id, vectors, **fields):
        return self.Gemv(gemv_request(weight_id, vectors, **fields))

    def list_weights(self, prefix=""):
        """The weights of every page."""
        request, weights = pb.ListWeightsRequest(prefix=prefix), []
        while True:
            page = self.ListWeights(request)
            weights += page.weights
            if not page.next_page_token:
                return weights
            request.page_token = page.next_page_token

    def health(self, service=""):
        return self.Check(pb.HealthCheckRequest(service=service)).status


@contextlib.contextmanager
def serving(handler):
    """Runs a `grpc.GenericRpcHandler` on loopback, in place of gemvd, and gives its address."""
    server = grpc.server(ThreadPoolExecutor(8), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def bearer(token):
    """A call's metadata."""
    return [("authorization", f"Bearer {token}")]


def upload_header(weight_id, shape, **fields):
    m, k, l = shape  # noqa: E741
    shape = {"m": m, "k": k, "l": l}
    return pb.UploadWeightRequest(header={"weight_id": weight_id, "shape": shape, **fields})


def upload_messages(weight_id, weight, replace=False, chunk_bytes=1 << 20):
    scales = weight.tensor_scales.tolist()
    yield upload_header(weight_id, weight.shape, tensor_scales=scales, replace=replace)
    for field, data in (("a", weight.a.tobytes()), ("sfa", weight.sfa.tobytes())):
        for start in range(0, len(data), chunk_bytes):
            yield pb.UploadWeightRequest(**{field: data[start : start + chunk_bytes]})


def gemv_request(weight_id, vectors, **fields):
    """A request for `reference.Vectors`, with F32 results. `fields` override any of it."""
    defaults = {"weight_id": weight_id, "count": len(vectors.values), "c_type": F32}
    return pb.GemvRequest(**{**defaults, **vectors.fields, **fields})


@contextlib.contextmanager
def fails_with(code, text=""):
    """Expects an RpcError with the code of this name, and `text` in its message."""
    with pytest.raises(grpc.RpcError) as failure:
        yield
    assert failure.value.code().name == code, failure.value.details()
    assert text in failure.value.details()


class Feed:
    """The requests of a streaming call, handed over one at a time."""

    def __init__(self, *requests):
        self._requests = queue.SimpleQueue()
        self.send(*requests)

    def __iter__(self):
        return self

    def __next__(self):
        request = self._requests.get()
        if request is None:
            raise StopIteration
        return request

    def send(self, *requests):
        for request in requests:
            self._requests.put(request)

    def close(self):
        self.send(None)


def streamed(request_id, weight_id, vectors, **fields):
    return pb.StreamGemvRequest(id=request_id, request=gemv_request(weight_id, vectors, **fields))
