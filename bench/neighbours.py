"""Other clients of a server, whose effect on a benchmark's latency is measured.

They encode their few fields themselves, so that they need grpcio and no generated code.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Otherwise gRPC's threads run handlers around each fork, which is slow and can deadlock.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc  # type: ignore[import-untyped, import-not-found, unused-ignore]  # noqa: E402
from programs import BenchmarkError, Json  # noqa: E402

_SERVICE = "/gemv.v1.GemvService/"
_CHUNK_BYTES = 1 << 20
_PATIENCE_S = 120
_SCALE_OF_ONE = b"\x38"


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _connect(address: str) -> grpc.Channel:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


@contextlib.contextmanager
def churning(address: str, m: int, k: int) -> Iterator[Json]:
    """Uploads and deletes an M x K weight without pause, and counts the cycles."""
    weight_id = _field(1, b"neighbour/churn")
    messages = [_field(1, weight_id + _field(2, _field(1, m) + _field(2, k)))]
    for number, size in ((2, m * k // 2), (3, m * k // 16)):
        whole, rest = divmod(size, _CHUNK_BYTES)
        messages += [_field(number, _SCALE_OF_ONE * _CHUNK_BYTES)] * whole
        messages += [_field(number, _SCALE_OF_ONE * rest)]
    tally = {"upload_cycles": 0}
    stop = threading.Event()

    def churn() -> None:
        while not stop.is_set():
            upload(iter(messages))
            delete(weight_id)
            tally["upload_cycles"] += 1

    with _connect(address) as channel, ThreadPoolExecutor(1) as pool:
        upload: Any = channel.stream_unary(_SERVICE + "UploadWeight")
        delete: Any = channel.unary_unary(_SERVICE + "DeleteWeight")
        outcome = pool.submit(churn)
        try:
            yield tally
        finally:
            stop.set()
        if error := outcome.exception():
            raise BenchmarkError(f"an upload or a delete failed: {error}")


def _wait_until_steady(progress: Callable[[], object]) -> None:
    give_up, seen = time.monotonic() + _PATIENCE_S, None
    while (latest := progress()) != seen:
        if time.monotonic() > give_up:
            raise BenchmarkError("the server keeps reading a stream that takes no replies")
        seen = latest
        time.sleep(0.5)


@contextlib.contextmanager
def never_reading(address: str, weight_id: str, k: int) -> Iterator[Json]:
    """Sends on a stream until the server stops reading and falls idle, and takes no reply."""
    vector = _field(2, bytes(k // 2)) + _field(3, _SCALE_OF_ONE * (k // 16))
    message = _field(2, _field(1, weight_id.encode()) + vector)
    tally = {"unread_requests": 0}

    def requests() -> Iterator[bytes]:
        while True:
            tally["unread_requests"] += 1
            yield message

    # The stream's own connection backs up, so the server is watched through another.
    with _connect(address) as channel, _connect(address) as watch:
        stream_gemv: Any = channel.stream_stream(_SERVICE + "StreamGemv")
        server_info: Any = watch.unary_unary(_SERVICE + "GetServerInfo")
        call = stream_gemv(requests())
        # Sending stops when the sockets are full, which can be long before a slow server has
        # computed what it took. Its information changes for as long as it computes.
        try:
            _wait_until_steady(lambda: (tally["unread_requests"], server_info(b"", _PATIENCE_S)))
        except grpc.RpcError as error:
            raise BenchmarkError(f"the server did not answer: {error}") from error
        yield tally
        if call.done():
            raise BenchmarkError(f"the stream that never reads ended: {call.details()}")
        call.cancel()
