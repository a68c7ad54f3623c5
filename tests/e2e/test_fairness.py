"""Beside a careless caller, a quiet one is still served. `server.stub` is the quiet one."""

import contextlib
import itertools
import os
import re
import shutil
import threading
import time
from pathlib import Path

import grpc
import pytest
from processes import wait_until
from raw_connections import LIMIT_OPEN_FILES, PREFACE, idle_streams, open_connections
from reference import check_reply, random_vectors, random_weight
from wire import (
    bearer,
    fails_with,
    gemv_request,
    pb,
    streamed,
    upload_header,
)

K = 32
WEIGHT, VECTOR = random_weight(64, K), random_vectors(K)
# For calls that would otherwise hang.
TIMEOUT = 60
# Without this, a client buffers megabytes of replies for each stream.
SMALL_WINDOWS = [("grpc.http2.bdp_probe", 0)]


def assert_served(stub):
    stub.upload("quiet", WEIGHT, timeout=TIMEOUT)
    check_reply(stub.Gemv(gemv_request("quiet", VECTOR), timeout=TIMEOUT), WEIGHT, VECTOR)


def refusals(server, limit):
    return server.metric("gemvd_refusals_total", limit=limit)


def totals(server):
    return server.stub.GetServerInfo(pb.GetServerInfoRequest())


def on_one_core():
    """A wrapper, so that a backlog lasts on any machine."""
    return "taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))


@pytest.mark.parametrize("greeting", [b"", PREFACE], ids=["silent", "speaking"])
def test_burst_of_connections_past_the_limit_on_open_files(start_server, greeting):
    server = start_server(wrapper=LIMIT_OPEN_FILES)
    assert_served(server.stub)
    with open_connections(server.address, 1030, greeting) as connections:
        # The last is greeted or closed once the server has seen them all.
        connections[-1].settimeout(10)
        with contextlib.suppress(OSError):
            connections[-1].recv(1)
        # The store has descriptors left, and a connection that never spoke gives way to a new one.
        assert_served(server.stub if greeting else server.connect())
        wait_until(lambda: refusals(server, "connections"))
    newcomer = server.connect()
    newcomer.Check(pb.HealthCheckRequest(), wait_for_ready=True, timeout=TIMEOUT)
    assert_served(newcomer)
    assert server.wait_for_log("caller refused")["caller"] == "127.0.0.1"


@pytest.mark.parametrize(("streams", "count"), [(20, 16), (300, 1)])
def test_unread_streams_give_up_the_queue(start_server, tmp_path, streams, count):
    (tmp_path / "tokens").write_text("quiet-secret\ndeaf-secret\nlarge-secret\n")
    budget, reply_bytes = 4 << 20, 16_000 * count
    server = start_server(f"--max_queue_bytes={budget}", f"--admin_token_file={tmp_path}/tokens")
    weight, vectors = random_weight(4000, K), random_vectors(K, count)
    quiet = {"metadata": bearer("quiet-secret")}
    server.stub.upload("w", weight, **quiet)
    stub = server.connect(options=SMALL_WINDOWS)
    requests = [streamed(1, "w", vectors)] * 8
    deaf = [stub.StreamGemv(iter(requests), metadata=bearer("deaf-secret")) for _ in range(streams)]
    wait_until(lambda: server.metric("gemvd_queue_bytes") > budget - 2 * reply_bytes - 32_000)

    # It needs a quarter of the queue, which is more than the streams can have left.
    large = random_vectors(K, 64)
    reply = server.stub.Gemv(gemv_request("w", large), metadata=bearer("large-secret"))
    check_reply(reply, weight, large)

    # One that calls again at once must be within its share while its last reply still counts.
    more = random_vectors(K, 40)
    for _ in range(3):
        reply = server.stub.Gemv(gemv_request("w", more), **quiet)
    check_reply(reply, weight, more)
    assert refusals(server, "queue_share") + refusals(server, "stalled_reader") > 0
    assert server.wait_for_log("caller refused")["caller"].startswith("admin token on line 2 at ")
    assert "secret" not in "".join(server.log) + server.metrics_text()
    for call in deaf:
        call.cancel()
    wait_until(lambda: server.metric("gemvd_queue_bytes") == 0)


def test_unread_rows_give_up_the_queue(start_server):
    server = start_server("--max_queue_bytes=2MiB")
    server.stub.upload("w", random_weight(50_000, K))
    request = pb.ReadRowsRequest(weight_id="w", count=50_000).SerializeToString()
    # Called as a stream, it takes no reply until it is asked to.
    channel = server.connect(options=SMALL_WINDOWS).channel
    unread = [channel.unary_stream("/gemv.v1.GemvService/ReadRows")(request) for _ in range(2)]
    wait_until(lambda: server.metric("gemvd_queue_bytes") > 1_800_000)
    assert server.stub.gemv("w", random_vectors(K, 2)).count == 2
    assert refusals(server, "queue_share") + refusals(server, "stalled_reader") == 1
    for call in unread:
        call.cancel()


def test_reader_that_stalls_is_cut_off_with_the_cause(start_server):
    server = start_server("--reader_stall_timeout=100ms")
    server.stub.upload("w", random_weight(40_000, K))
    call = server.connect(options=SMALL_WINDOWS).StreamGemv(iter([streamed(1, "w", VECTOR)] * 4))
    assert server.wait_for_log("caller refused")["limit"] == "stalled_reader"
    # The log comes first, and the other replies are counted once the call has ended.
    wait_until(lambda: server.metric("gemvd_requests_total", method="StreamGemv", code="OK") == 4)
    with fails_with("UNAVAILABLE", "has read none of its replies for 100ms"):
        list(call)
    assert server.metric("gemvd_queue_bytes") == 0


def test_slow_reader_outlasts_a_flood_that_fills_the_queue(start_server):
    server = start_server("--max_queue_bytes=4MiB")
    server.stub.upload("w", random_weight(20_000, K))
    slow = server.connect(options=SMALL_WINDOWS).StreamGemv(iter([streamed(1, "w", VECTOR)] * 6))
    flood, request = server.connect(options=SMALL_WINDOWS), gemv_request("w", random_vectors(K, 4))
    wait_until(lambda: server.metric("gemvd_queue_bytes") > 0)
    # Longer than a reader may stall when the room is needed.
    time.sleep(2.2)
    while not refusals(server, "queue"):
        for call in [flood.Gemv.future(request) for _ in range(50)]:
            call.code()
    assert [reply.WhichOneof("result") for reply in slow] == ["response"] * 6


def test_one_vector_passes_a_flood_on_its_own_weight(start_server):
    server = start_server("--device=cpu", wrapper=on_one_core())
    server.stub.upload("w", random_weight(8192, 256))
    request = gemv_request("w", random_vectors(256, 1024), top_k=1)
    stub = server.connect()
    flood = [stub.Gemv.future(request) for _ in range(200)]
    wait_until(lambda: server.metric("gemvd_queue_depth") > 150)

    def batches_waited():
        before = totals(server).launches_total
        server.stub.gemv("w", random_vectors(256), top_k=1)
        return totals(server).launches_total - before

    # The count includes the batches that run while this process takes its own turns.
    assert any(batches_waited() < 30 for _ in range(5))
    assert server.metric("gemvd_queue_depth") > 100
    for call in flood:
        call.cancel()


def test_tiny_weight_passes_a_request_that_would_be_one_long_batch(start_server):
    server = start_server("--device=cpu", "--max_batch=4096", wrapper=on_one_core())
    server.stub.upload("tiny", WEIGHT)
    server.stub.upload("large", random_weight(16384, 2048))
    long = server.connect().Gemv.future(gemv_request("large", random_vectors(2048, 4096), top_k=1))
    wait_until(lambda: server.metric("gemvd_queue_bytes") > 0)
    check_reply(server.stub.gemv("tiny", VECTOR), WEIGHT, VECTOR)
    assert totals(server).vectors_total < 4096
    long.cancel()


def test_damaged_weight_is_read_once_and_evicts_once(start_server):
    weight, vector = random_weight(2048, 1024), random_vectors(1024)
    size = weight.a.size + weight.sfa.size
    first = start_server()
    first.stub.upload("damaged", weight)
    (file,) = first.store.glob("weights/*")
    first.stub.upload("healthy", weight)
    first.stop()
    content = bytearray(file.read_bytes())
    content[size // 2] ^= 1
    file.write_bytes(content)
    server = start_server(f"--memory_budget={size * 3 // 2}")

    def bytes_read():
        return int(
            re.search(r"rchar: (\d+)", Path(f"/proc/{server.process.pid}/io").read_text())[1]
        )

    before = bytes_read()
    for _ in range(10):
        server.stub.gemv("healthy", vector, top_k=1)
        with fails_with("DATA_LOSS"):
            server.stub.gemv("damaged", vector)
    assert server.metric("gemvd_weight_evictions_total") == 1
    for _ in range(10):
        with fails_with("DATA_LOSS"):
            server.stub.ReadRows(pb.ReadRowsRequest(weight_id="damaged", count=1))
    assert bytes_read() - before < 5 * size
    server.stub.upload("damaged", weight, replace=True)
    check_reply(server.stub.gemv("damaged", vector), weight, vector)


def test_loads_that_wait_for_memory_hold_up_nothing_else(start_server):
    large, vector = random_weight(2048, 1024), random_vectors(1024)
    size = large.a.size + large.sfa.size
    # A request that waits for its batch to fill keeps its weight in memory.
    server = start_server(f"--memory_budget={size * 3 // 2}", "--max_batch_delay=1h")
    ids = [f"large/{i}" for i in range(7)]
    for weight_id in ids:
        server.stub.upload(weight_id, large)
    stub = server.connect()
    calls = [stub.Gemv.future(gemv_request(ids.pop(), vector))]
    wait_until(lambda: server.metric("gemvd_queue_depth") == 1)
    each = server.metric("gemvd_queue_bytes")
    calls += [stub.Gemv.future(gemv_request(weight_id, vector)) for weight_id in ids]
    wait_until(lambda: server.metric("gemvd_queue_bytes") > each + len(ids) * 1600)
    try:
        with fails_with("NOT_FOUND"):
            server.stub.Gemv(gemv_request("absent", vector), timeout=TIMEOUT)
        assert server.stub.upload("small", WEIGHT, timeout=TIMEOUT).resident
        assert not any(call.done() for call in calls)
    finally:
        # A drain ends the delay.
        server.terminate()
    for call in calls:
        check_reply(call.result(), large, vector)
    server.wait()


@contextlib.contextmanager
def trickling(stubs):
    """An upload on each stub, which sends twenty bytes a second."""
    done = threading.Event()

    def messages(index):
        yield upload_header(f"trickle/{index}", (4096, 4096, 1))
        while not done.wait(0.05):
            yield pb.UploadWeightRequest(a=b"\0")

    try:
        yield [stub.UploadWeight.future(messages(i), TIMEOUT) for i, stub in enumerate(stubs)]
    finally:
        done.set()


@pytest.mark.parametrize("connections", [1, 16])
def test_trickling_uploads_give_up_a_place(server, connections):
    stubs = [server.connect() for _ in range(connections)] * (16 // connections)
    with trickling(stubs) as uploads:
        wait_until(lambda: len(list(server.store.glob("tmp/*"))) == 16)
        # With one place each, they first have to fall behind.
        time.sleep(0.1 if connections == 1 else 2.5)
        for attempt in itertools.count():
            try:
                assert_served(server.stub)
                break
            except grpc.RpcError:
                assert attempt < 20
                time.sleep(0.25)
        (ended,) = wait_until(lambda: [upload for upload in uploads if upload.done()])
        with fails_with("UNAVAILABLE", "gave way to another caller's"):
            ended.result()
    assert refusals(server, "slow_upload") == 1


def test_trickle_does_not_put_off_the_stall_timeout(start_server):
    server = start_server("--upload_stall_timeout=500ms")
    with trickling([server.stub]) as (upload,), fails_with("DEADLINE_EXCEEDED", "least rate"):
        upload.result()


@pytest.mark.parametrize(
    ("flags", "limit", "streams"),
    [(["--max_calls=100"], 100, 300), pytest.param([], 16384, 24000, marks=pytest.mark.soak)],
)
def test_idle_streams_are_limited_and_give_way(start_server, flags, limit, streams):
    server = start_server(*flags)
    before = server.memory_bytes()
    with idle_streams(server.address, streams):
        print(f"{streams} idle streams take {(server.memory_bytes() - before) >> 20} MiB")
        refused = {"method": "StreamGemv", "code": "UNAVAILABLE"}
        wait_until(lambda: server.metric("gemvd_requests_total", **refused) >= streams - limit)
        assert server.metric("gemvd_open_calls") == limit
        assert_served(server.stub)
        assert refusals(server, "calls") > streams - limit
    wait_until(lambda: server.metric("gemvd_open_calls") == 0)
    assert len(server.events("caller refused")) < 30


def test_small_reply_is_charged_for_its_whole_block_of_pinned_memory(start_server):
    server = start_server("--max_batch_delay=1h")
    if server.backend == "cpu":
        pytest.skip("only a GPU pools its replies")
    server.stub.upload("w", WEIGHT)
    call = server.stub.Gemv.future(gemv_request("w", VECTOR))
    assert wait_until(lambda: server.metric("gemvd_queue_bytes")) > 32 << 10
    call.cancel()


@pytest.mark.parametrize("removed", ["tmp", "."])
def test_uploads_go_on_after_a_folder_of_the_store_is_removed(server, removed):
    shutil.rmtree(server.store / removed)
    assert_served(server.stub)


def test_lost_store_shows_in_the_metrics(start_server):
    server = start_server("--store_poll_interval=20ms")
    shutil.rmtree(server.store)
    wait_until(lambda: server.metric("gemvd_store_up") == 0)
    assert_served(server.stub)
    wait_until(lambda: server.metric("gemvd_store_up") == 1)
    server.wait_for_log("the store was removed; making an empty one")


def test_memory_goes_back_to_the_system_after_a_burst(start_server):
    server = start_server("--max_batch_delay=1h", "--max_batch=1000000")
    if server.memory_bytes("VmSize") > 1 << 40:
        pytest.skip("a sanitizer has an allocator of its own")
    server.stub.upload("w", random_weight(64, 4096))
    request = gemv_request("w", random_vectors(4096, 200)).SerializeToString()
    before = server.memory_bytes()
    calls = [stub.Gemv.future(request) for stub in [server.stub, server.connect()] * 180]
    wait_until(lambda: server.metric("gemvd_queue_depth") == len(calls))
    peak = server.memory_bytes()
    assert peak - before > 150 << 20
    # Something that was allocated late and lives on keeps malloc from merely shortening its heaps.
    kept = [server.connect().Watch(pb.HealthCheckRequest()) for _ in range(8)]
    for watch in kept:
        next(watch)
    for call in calls:
        call.cancel()
    wait_until(lambda: server.memory_bytes() - before < (peak - before) / 4)
