"""How the Python clients choose, use and lose the same-host channel."""

# ruff: noqa: F811
import asyncio
import concurrent.futures
import gc
import os
import pickle
import queue
import select
import signal
import socket
import subprocess
import sys
import threading

import gemvd_client as gemvd
import grpc
import numpy as np
import pytest
from gemvd_client import Request, _region
from processes import GEMVCTL, PATIENCE_SECONDS, wait_until
from python_products import (  # noqa: F401
    HOLD,
    WEIGHTS,
    K,
    client,
    expect_product,
    floats,
    loaded,
    shm,
    start,
)
from wire import ROOT, pb, serving


def test_products_travel_as_the_client_says(client, loaded):
    before = loaded.metric("gemvd_shm_requests_total")
    client.gemv("w", floats())
    list(client.stream_gemv([Request("w", floats())] * 2))
    expected = {"shm": 3, "grpc": 0}[client.get_transport()]
    assert loaded.metric("gemvd_shm_requests_total") - before == expected


@pytest.mark.parametrize("c_type", ["f16", "bf16", "f32"])
def test_both_transports_give_the_same_bits(shm, loaded, c_type):
    with gemvd.Client(loaded.address, transport="grpc") as other:
        for options in ({}, {"top_k": 3}):
            ours, theirs = (c.gemv("w", floats(9), c_type=c_type, **options) for c in (shm, other))
            assert np.array_equal(ours, theirs)


def test_auto_asks_only_one_local_server(loaded):
    port = loaded.address.rpartition(":")[2]
    for address, expected in {
        loaded.address: "shm",
        f"localhost:{port}": "shm",
        f"ipv4:{loaded.address},{loaded.address}": "grpc",
    }.items():
        with gemvd.Client(address) as client:
            assert client.get_transport() == expected


@pytest.mark.parametrize(
    "flag, error, cause",
    [
        ("--noshm", gemvd.UnimplementedError, "--shm is off"),
        ("--shm_budget=1KiB", gemvd.ResourceExhaustedError, "--shm_budget is 1024"),
    ],
)
def test_refusal_leaves_auto_on_grpc_and_tells_shm_why(start, flag, error, cause):
    server = start(flag)
    with gemvd.Client(server.address) as client:
        expect_product(client.gemv("w", floats()), floats())
        assert client.get_transport() == "grpc"
        assert client.empty((2, 3)).flags.owndata
    with gemvd.Client(server.address, transport="shm") as client, pytest.raises(error, match=cause):
        client.gemv("w", floats())
    assert "grpc" in server.gemvctl("info").stdout
    assert cause in server.gemvctl("info", "--transport=shm", status=1).stderr


class Tunnel(grpc.GenericRpcHandler):
    """A server whose socket is not on this host, or is not its own."""

    def __init__(self, socket_name):
        self.socket_name = socket_name

    def service(self, call):
        offer = pb.OpenChannelResponse(socket_name=self.socket_name, ticket=bytes(16))
        if not call.method.endswith("OpenChannel"):
            offer.Clear()
        return grpc.unary_unary_rpc_method_handler(lambda *_: offer.SerializeToString())


def test_server_behind_a_forwarded_port_leaves_auto_on_grpc():
    with serving(Tunnel(f"gemvd-test-{os.getpid()}")) as address:
        with gemvd.Client(address) as client:
            assert client.get_transport() == "grpc"
        refused = pytest.raises(gemvd.FailedPreconditionError, match="on another host")
        with gemvd.Client(address, transport="shm") as client, refused:
            client.get_transport()


def test_offer_cannot_name_another_programs_socket():
    name = f"other-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as other, serving(Tunnel(name)) as address:
        other.bind(f"\0{name}")
        other.listen()
        refused = pytest.raises(gemvd.GemvdError, match="not for a socket of gemvd")
        with gemvd.Client(address, transport="shm") as client, refused:
            client.get_transport()
        command = [GEMVCTL, "info", "--transport=shm", f"--server={address}"]
        assert (
            "not for a socket of gemvd"
            in subprocess.run(command, capture_output=True, text=True).stderr
        )
        assert not select.select([other], [], [], 0)[0]


def test_killed_server_gives_unavailable_and_its_successor_a_channel(start, tmp_path):
    address = f"unix:{tmp_path}/socket"
    server = start(HOLD, f"--listen={address}")
    with gemvd.Client(address, transport="shm", max_attempts=1) as client:
        x = client.empty(K, np.float16)
        x[...] = floats()
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            calls = [threads.submit(client.gemv, "w", x) for _ in range(3)]
            wait_until(lambda: server.metric("gemvd_queue_depth") == 3)
            server.kill()
            for call in calls:
                with pytest.raises(gemvd.UnavailableError, match="closed the channel"):
                    call.result()
        successor = start(f"--listen={address}")
        wait_until(lambda: client._wait(1, disconnected=True) or _is_up(client))
        expect_product(client.gemv("w", x), x)
        assert successor.metric("gemvd_shm_requests_total") == 1


def _is_up(client):
    try:
        return client.get_server_info()
    except gemvd.UnavailableError:
        return False


MASKED_ROWS = 200_000


def mask_of(row):
    """A region of 1 MiB keeps ten of these."""
    return pickle.loads(pickle.dumps(gemvd.RowMask(np.arange(MASKED_ROWS) == row)))


@pytest.fixture
def start_with_table(start):
    def start_and_upload(*flags):
        server = start(*flags)
        with gemvd.Client(server.address, transport="grpc") as client:
            client.upload("table", np.ones((MASKED_ROWS, 16)))
        return server

    return start_and_upload


def only_row(client, mask):
    return client.gemv("table", np.ones(16), top_k=1, row_masks=mask).rows.item()


def test_row_masks_are_copied_once(start_with_table, monkeypatch):
    server, masks = start_with_table(), [mask_of(row) for row in range(11)]
    copies, new_bytes = [], _region.Region.new_bytes
    monkeypatch.setattr(
        _region.Region, "new_bytes", lambda *args: copies.append(args[1]) or new_bytes(*args)
    )
    with gemvd.Client(server.address, transport="shm", shm_bytes=1 << 20) as client:
        # The eleventh takes the place of the one that was used longest ago, which is 1.
        for rows, total in [([*range(10)] * 3, 10), ([0, 10, 0], 11), ([1], 12)]:
            assert [only_row(client, masks[row]) for row in rows] == rows
            assert copies == [MASKED_ROWS // 8] * total


def test_copy_of_a_mask_lasts_while_its_request_waits(start_with_table):
    # The server holds the first ten while the others' copies take their places in the cache.
    server, rows = start_with_table(HOLD, "--max_batch=20", "--max_batch_time=0"), range(20)

    async def main():
        async with gemvd.AsyncClient(server.address, transport="shm", shm_bytes=1 << 20) as client:
            calls = (client.gemv("table", np.ones(16), top_k=1, row_masks=mask_of(i)) for i in rows)
            return await asyncio.gather(*calls)

    assert [result.rows.item() for result in asyncio.run(main())] == [*rows]
    assert server.metric("gemvd_shm_requests_total") == len(rows)


def test_threads_share_the_copies_of_masks(start_with_table):
    server, masks = start_with_table(), [mask_of(row) for row in range(30)]
    rows = np.random.default_rng(0).integers(0, 30, 200).tolist()
    threads = concurrent.futures.ThreadPoolExecutor(4)
    with gemvd.Client(server.address, transport="shm", shm_bytes=1 << 20) as client, threads:
        assert list(threads.map(lambda row: only_row(client, masks[row]), rows)) == rows


def test_copies_of_masks_make_way_for_arrays_and_requests(start_with_table):
    server, masks = start_with_table(), [mask_of(row) for row in range(10)]
    with gemvd.Client(server.address, transport="shm", shm_bytes=1 << 20) as client:

        def fill_with_masks():
            assert [only_row(client, mask) for mask in masks] == [*range(10)]

        fill_with_masks()
        assert not client.empty(800_000, np.uint8).flags.owndata
        fill_with_masks()
        # Its results take 800,000 bytes, which the first of two exchanges finds out.
        assert client.gemv("table", np.ones(16)).shape == (MASKED_ROWS,)
    assert server.metric("gemvd_shm_requests_total") == 21


AT_EXIT = """
import atexit, sys
# Handlers run in reverse order, so this one follows that of weakref's finalizers.
atexit.register(lambda: print(search(), x.sum()))
import gemvd_client, numpy as np
client = gemvd_client.Client(sys.argv[1], transport="shm", max_attempts=1)
x, mask = client.empty(16), gemvd_client.RowMask(np.arange(200_000) == 150_000)
x[...] = 1
search = lambda: client.gemv("table", x, top_k=1, row_masks=mask).rows
search()
"""


def test_channel_and_its_arrays_serve_an_exit_handler(start_with_table):
    child = subprocess.run(
        [sys.executable, "-c", AT_EXIT, start_with_table().address],
        env={**os.environ, "PYTHONPATH": str(ROOT / "client/python")},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert child.stdout == "[150000] 16.0\n", child.stderr


def test_timeout_cancels_the_request(connect, start):
    server = start(HOLD)
    client = connect(server.address)
    out = client.empty(37)
    with pytest.raises(gemvd.DeadlineExceededError):
        client.gemv("w", floats(), out=out, timeout=0.2)
    wait_until(lambda: server.metric("gemvd_queue_depth") == 0)


def test_cancelled_task_cancels_its_request(start):
    server = start(HOLD)

    async def main():
        async with gemvd.AsyncClient(server.address, transport="shm") as client:
            task = asyncio.ensure_future(client.gemv("w", floats()))
            await asyncio.to_thread(wait_until, lambda: server.metric("gemvd_queue_depth"))
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not server.metric("gemvd_queue_depth"))
            assert server.metric("gemvd_shm_channels") == 1

    asyncio.run(main())


CHILD = """
import signal, sys, gemvd_client, numpy as np
# A background job starts with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
client = gemvd_client.Client(sys.argv[1], transport="shm")
try:
    client.gemv("w", np.ones(64))
except KeyboardInterrupt:
    print(client.gemv("w", np.ones((2, 64))).shape)
"""


def test_ctrl_c_ends_a_wait_and_the_client_goes_on(start):
    server = start(HOLD, "--max_batch=2")
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, server.address],
        env={**os.environ, "PYTHONPATH": str(ROOT / "client/python")},
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            wait_until(lambda: server.metric("gemvd_queue_depth"))
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=PATIENCE_SECONDS)[0] == "(2, 37)\n"
        finally:
            child.kill()
    assert server.metric("gemvd_requests_total", method="Gemv", code="CANCELLED") == 1


@pytest.mark.parametrize("spinning", [0, 1])
def test_threads_share_a_channel_and_each_gets_its_own_results(start, spinning):
    server, x = start(f"--shm_spinning={spinning}"), floats(400)
    threads = concurrent.futures.ThreadPoolExecutor(8)
    with gemvd.Client(server.address, transport="shm") as client, threads:
        c = list(threads.map(lambda vector: client.gemv("w", vector), x))
    expect_product(np.array(c), x)
    assert server.metric("gemvd_shm_requests_total") == 400


def test_more_tasks_than_the_channel_has_room_for(loaded):
    x = floats(700)

    async def main():
        async with gemvd.AsyncClient(loaded.address, shm_bytes=1 << 20) as client:
            return await asyncio.gather(*(client.gemv("w", vector) for vector in x))

    expect_product(np.array(asyncio.run(main())), x)


def test_arrays_in_the_region_are_used_in_place_and_outlive_the_client(loaded):
    client = gemvd.Client(loaded.address, transport="shm", shm_bytes=1 << 20)
    # They fill most of the region, so a copy of either would not fit.
    x, out = client.empty((3000, K), np.float16), client.empty((3000, 37))
    x[...] = floats(3000)
    before = loaded.metric("gemvd_shm_requests_total")
    assert client.gemv("w", x, out=out) is out
    assert loaded.metric("gemvd_shm_requests_total") == before + 1
    ordinary, view = client.gemv("w", x[:2]), out[3:]
    client.gemv("w", x[2:4])
    client.close()
    del client, out
    gc.collect()
    expect_product(view, x[3:])
    expect_product(ordinary, x[:2])


def test_array_is_freed_with_its_last_view(shm):
    view = shm.empty((40, 1 << 20), np.uint8)[1:].T
    assert shm.empty((40, 1 << 20), np.uint8).flags.owndata
    del view
    assert not shm.empty((40, 1 << 20), np.uint8).flags.owndata


def test_heap_never_overlaps_and_loses_nothing(tmp_path):
    file = os.open(tmp_path / "heap", os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, 1 << 20)
    region, rng, held = _region.Region(file), np.random.default_rng(0), {}
    os.close(file)
    for _ in range(3000):
        size = 128 * int(rng.integers(1, 600))
        if rng.random() < 0.55 and (offset := region.allocate(size)):
            assert all(offset + size <= at or at + n <= offset for at, n in held.items())
            held[offset] = size
        elif held:
            offset = list(held)[rng.integers(len(held))]
            region.free(offset, held.pop(offset))
    for block in held.items():
        region.free(*block)
    assert region.allocate((1 << 20) - (148 << 10)) == 148 << 10


def test_out_of_any_kind_is_filled_or_refused(client):
    for new in (np.empty, client.empty):
        for dtype, c_type in (("f2", "f16"), ("f4", "f32"), ("f4", "bf16")):
            out = new((3, 37), dtype)
            assert client.gemv("w", floats(3), out=out, c_type=c_type) is out
            assert np.array_equal(out, client.gemv("w", floats(3), c_type=c_type))
        assert client.gemv("w", floats(), out=new(37, "f2")).dtype == np.float16
        for shape, dtype in (((3, 36), "f4"), ((3, 38), "f4"), ((2, 37), "f4"), ((3, 37), "f8")):
            with pytest.raises(gemvd.InvalidArgumentError, match="^out "):
                client.gemv("w", floats(3), out=new(shape, dtype))
        with pytest.raises(gemvd.InvalidArgumentError, match="C-contiguous"):
            client.gemv("w", floats(3), out=new((37, 3), "f4").T)
        both = new(300 * K, "f4")
        both[...] = floats(300).ravel()
        x, out = both.reshape(300, K), both[-300 * 37 :].reshape(300, 37)
        expected = client.gemv("w", x)
        assert np.array_equal(client.gemv("w", x, out=out), expected)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_next_request_may_wait_for_the_last_result(loaded, transport):
    def next_of(c):
        return Request("w", np.resize(c / abs(c).max(), K))

    with gemvd.Client(loaded.address, transport=transport) as client:
        expected = [np.ones(1)]
        for _ in range(5):
            expected += client.stream_gemv([next_of(expected[-1])])
        results = queue.SimpleQueue()
        results.put(expected[0])
        requests = (next_of(results.get(timeout=PATIENCE_SECONDS)) for _ in range(5))
        for c in client.stream_gemv(requests):
            results.put(c)
        assert np.array_equal(c, expected[-1])

    async def main():
        results = asyncio.Queue()
        results.put_nowait(expected[0])

        async def requests():
            for _ in range(5):
                yield next_of(await asyncio.wait_for(results.get(), PATIENCE_SECONDS))

        async with gemvd.AsyncClient(loaded.address, transport=transport) as client:
            async for c in client.stream_gemv(requests()):
                results.put_nowait(c)
        return c

    assert np.array_equal(asyncio.run(main()), expected[-1])


def test_stream_that_the_collector_closes_inside_a_call_does_not_deadlock(shm):
    x = floats()
    expected = shm.gemv("w", x)
    results = shm.stream_gemv([Request("w", x), *[Request("tall", floats(64, k=16))] * 3])
    next(results)
    with shm._transport.current._lock:
        results.close()
    assert np.array_equal(shm.gemv("w", x), expected)


def test_window_of_one_reads_on_the_callers_thread(shm):
    threads = set()
    requests = (threads.add(threading.get_ident()) or Request("w", x) for x in floats(3))
    assert len(list(shm.stream_gemv(requests, window=1))) == 3
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("used", [False, True])
def test_call_after_close_raises(client, used):
    if used:
        client.gemv("w", floats())
    client.close()
    for call in (
        lambda: client.gemv("w", floats()),
        lambda: client.gemv("w", floats(0)),
        lambda: list(client.stream_gemv([Request("w", floats())])),
        lambda: client.upload("w", floats(1)),
        lambda: client.empty(3),
        client.list_weights,
    ):
        with pytest.raises(gemvd.GemvdError, match="the client is closed"):
            call()
