"""The server's side of the same-host channel, with clients that behave and clients that do not."""

import contextlib
import os
import random
import re
import subprocess
import time
from pathlib import Path

import gemvd_client
import numpy as np
import pytest
from processes import GEMVCTL, wait_until
from raw_channel import CANCEL, COMPLETED, HEAP, POSTED, SPIN_US, RawChannel, dial, offer_of
from reference import check_reply, random_vectors, random_weight
from wire import BF16, F16, F32, bearer, fails_with, gemv_request, pb

K = 512
WEIGHT, VECTOR = random_weight(700, K), random_vectors(K)
REQUEST = gemv_request("w", VECTOR)
HOLD = "--max_batch_delay=1h"


@pytest.fixture
def start(start_server):
    def start_with_weight(*flags):
        server = start_server(*flags)
        server.stub.upload("w", WEIGHT)
        return server

    return start_with_weight


def channel_to(server, region_bytes=1 << 20):
    return RawChannel(offer_of(server.stub, region_bytes))


def reply_in_a_batch_of(count, server, request):
    # gRPC cancels a call whose future is dropped.
    calls = [server.stub.Gemv.future(request) for _ in range(count)]
    return [call.result() for call in calls][0]


def wait_for_depth(server, depth):
    wait_until(lambda: server.metric("gemvd_queue_depth") == depth)


def channel_threads(server):
    for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text() == "gemvd-channel\n":
                yield thread


def expect_nothing_held(server):
    gauges = ("gemvd_shm_channels", "gemvd_shm_bytes", "gemvd_queue_bytes", "gemvd_queue_depth")
    wait_until(lambda: not any(map(server.metric, gauges)) and not list(channel_threads(server)))
    assert "gemvd-channel" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def open_files(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def test_wrong_and_used_tickets_get_nothing(start):
    server = start()
    offer = offer_of(server.stub)
    for ticket in (bytes(16), offer.ticket[:15], offer.ticket[:15] + bytes([offer.ticket[15] ^ 1])):
        with pytest.raises(ConnectionError):
            RawChannel(pb.OpenChannelResponse(socket_name=offer.socket_name, ticket=ticket))
    with RawChannel(offer) as channel:
        with pytest.raises(ConnectionError):
            RawChannel(offer)
        check_reply(channel.Gemv(REQUEST), WEIGHT, VECTOR)
    expect_nothing_held(server)


def test_token_guards_the_ticket_its_use_and_every_request(start_server, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("first\n")
    server = start_server(f"--token_file={tokens}")
    for metadata in ((), bearer("wrong")):
        with fails_with("UNAUTHENTICATED"):
            offer_of(server.stub, metadata=metadata)

    unused = []

    def is_revoked():
        with contextlib.suppress(Exception):
            return unused.append(offer_of(server.stub, metadata=bearer("first")))
        return True

    with RawChannel(offer_of(server.stub, metadata=bearer("first"))) as channel:
        with fails_with("NOT_FOUND"):
            channel.Gemv(REQUEST)
        assert not is_revoked()
        tokens.write_text("second\n")
        wait_until(is_revoked)
        with fails_with("UNAUTHENTICATED"):
            RawChannel(unused[-1])
        with fails_with("UNAUTHENTICATED"):
            channel.Gemv(REQUEST)
        assert channel.completion() is None
    expect_nothing_held(server)


def test_connections_that_show_no_ticket_keep_nobody_out(start):
    server = start()
    offer = offer_of(server.stub)
    before = open_files(server)
    with contextlib.ExitStack() as silent:
        for _ in range(300):
            silent.enter_context(dial(offer))
        with RawChannel(offer) as channel:
            check_reply(channel.Gemv(REQUEST), WEIGHT, VECTOR)
            assert open_files(server) <= before + 64 + 3
    wait_until(lambda: open_files(server) <= before)


def test_regions_have_limits_a_budget_and_a_sealed_size(start):
    server = start("--shm_budget=3MiB")
    for size in ((1 << 20) - 1, (1 << 31) + 1):
        with fails_with("INVALID_ARGUMENT", f"region_bytes is {size}"):
            offer_of(server.stub, size)
    with fails_with("UNIMPLEMENTED", "protocol is 2"):
        server.stub.OpenChannel(pb.OpenChannelRequest(protocol=2))
    with channel_to(server, 2 << 20) as first:
        with fails_with("RESOURCE_EXHAUSTED", "--shm_budget is 3145728"):
            channel_to(server, 2 << 20)
        with channel_to(server, 0) as second:
            assert len(second.memory) == 1 << 20 and not second.bytes[HEAP:].any()
        for size in (0, 4 << 20):
            with pytest.raises(PermissionError):
                os.ftruncate(first.file, size)
    expect_nothing_held(server)


WRONG_ENTRIES = {
    "extent of the message": {"message": (HEAP - 1, 8)},
    "extent of the values": {"values": ((1 << 20) - 2799, 2800)},
    "extent of the rows": {"rows": (2**32 - 4, 8)},
    "extent of the arrays": {"arrays": (HEAP, 2**32 - 1)},
    "rows are not aligned": {"rows": (HEAP + 2, 8)},
    "table of arrays has 13 bytes": {"arrays": (HEAP, 13)},
    "message has 65537 bytes": {"message": (HEAP, 65537)},
}


def test_wrong_entry_fails_alone_and_is_named(start):
    with channel_to(start()) as channel:
        extents = channel.prepare(REQUEST)
        for complaint, wrong in WRONG_ENTRIES.items():
            channel.post(**{**extents, **wrong})
            with fails_with("INVALID_ARGUMENT", complaint):
                channel.reply(extents)
        channel.post(kind=9, **extents)
        with fails_with("UNIMPLEMENTED", "kind 9"):
            channel.reply(extents)
        channel.post(**{**extents, "values": ((1 << 20) - 2800, 2800)})
        reply = channel.reply({**extents, "values": ((1 << 20) - 2800, 2800)})
        check_reply(reply, WEIGHT, VECTOR)


def test_queued_request_ends_at_its_deadline_its_cancellation_or_its_clients_end(start):
    server = start(HOLD)
    with channel_to(server) as channel:
        extents = channel.prepare(REQUEST)
        channel.post(1, **extents)
        channel.post(2, **extents)
        channel.post(3, timeout_ns=1_000_000, **extents)
        assert channel.completion()[:2] == (3, 4)
        channel.post(2, CANCEL)
        assert channel.completion()[:2] == (2, 1)
        wait_for_depth(server, 1)
    expect_nothing_held(server)
    assert server.metric("gemvd_requests_total", method="Gemv", code="CANCELLED") == 2
    assert server.metric("gemvd_shm_requests_total") == 3
    assert server.metric("gemvd_vectors_total") == 0


def test_drain_answers_what_it_has_and_closes_every_channel(start):
    server = start(HOLD, "--shutdown_timeout=1h")
    with channel_to(server) as busy, channel_to(server) as idle:
        extents = busy.prepare(REQUEST)
        busy.post(**extents)
        wait_for_depth(server, 1)
        server.stop()
        check_reply(busy.reply(extents), WEIGHT, VECTOR)
        assert busy.completion() is None and idle.completion() is None


@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("x_type", [None, F16, BF16, F32])
def test_nan_written_after_validation_spoils_no_neighbour_in_the_launch(start, x_type, top_k):
    server = start(HOLD, "--max_batch=4")
    honest = gemv_request("w", random_vectors(K, x_type=x_type), top_k=top_k)
    expected = reply_in_a_batch_of(4, server, honest)
    with channel_to(server) as channel:
        channel.post(
            **channel.prepare(
                gemv_request("w", random_vectors(K, 3, 1, x_type), top_k=top_k), 3 * 2800
            )
        )
        wait_for_depth(server, 1)
        # As a block scale, a float and an offset, this is NaN, NaN and out of bounds.
        channel.bytes[4096:] = 0xFF
        assert server.stub.Gemv(honest) == expected
        assert channel.completion()[0] == 0
    assert server.metric("gemvd_launches_total") == 2


@pytest.mark.parametrize("byte", [0, 0xFF])
def test_mask_changed_after_validation_spoils_no_neighbour_in_the_launch(start, byte):
    server = start(HOLD, "--max_batch=2")
    honest = gemv_request("w", VECTOR, top_k=9, row_masks=[bytes(40) + b"\x55" * 8])
    expected = reply_in_a_batch_of(2, server, honest)
    with channel_to(server) as channel:
        extents = channel.prepare(gemv_request("w", VECTOR, top_k=700, row_masks=[b"\1" * 88]))
        channel.post(**extents)
        wait_for_depth(server, 1)
        channel.bytes[extents["mask"][0] :][:88] = byte
        assert server.stub.Gemv(honest) == expected
        # The mask's last four bits are past the last row.
        rows = channel.reply(extents, has_rows=True).rows
        assert sorted(rows) == (list(range(700)) if byte else [2**32 - 1] * 700)


@pytest.mark.parametrize("spinning", [0, 1])
def test_scribbling_over_the_whole_region_harms_nobody(start, spinning):
    server = start(f"--shm_spinning={spinning}")
    expected = server.stub.Gemv(REQUEST)
    rng = np.random.default_rng(spinning)
    noise = rng.integers(0, 256, 2 << 20, np.uint8)
    for turn in range(240):
        # On a busy machine, the server may not get to any request before it is spoilt.
        if turn >= 24 and server.metric("gemvd_vectors_total") > 1 + turn * 4:
            break
        x_type = (None, F16, BF16, F32)[turn % 4]
        vectors, masks = random_vectors(K, 5, turn, x_type), [b"\xff" * 88] * (turn % 3 == 2)
        request = gemv_request("w", vectors, top_k=turn % 3 * 4, row_masks=masks)
        with channel_to(server) as channel, contextlib.suppress(ConnectionError):
            extents = channel.prepare(request, 5 * 2800)
            clean = channel.bytes[HEAP : channel.top].copy()
            neighbours = [server.stub.Gemv.future(REQUEST) for _ in range(4)]
            for _ in range(12):
                channel.bytes[HEAP : channel.top] = clean
                for _ in range(4):
                    channel.post(**extents)
                # Only arrays and results, then the heap, and in the end rings and counters too.
                for name in ("b", "sfb", "x", "mask", "values", "rows", "arrays", "message") * 8:
                    offset, size = extents.get(name, (0, 0))
                    channel.bytes[offset : offset + size] = noise[rng.integers(1 << 20) :][:size]
            channel.bytes[:] = noise[turn:][: 1 << 20]
            channel.set(POSTED, channel.posted + 2000 if turn % 2 else channel.get(POSTED))
            channel.socket.send(b"\0")
            assert all(call.result() == expected for call in neighbours)
    else:
        pytest.fail("no request of the channel was computed")
    expect_nothing_held(server)


def test_client_that_overruns_its_ring_is_disconnected(start):
    with channel_to(start()) as channel:
        channel.posted = 2048
        channel.post()
        assert channel.completion() is None


def test_client_that_never_reads_holds_no_memory_and_blocks_nobody(start):
    server = start()
    with channel_to(server) as channel:
        extents = channel.prepare(gemv_request("w", random_vectors(K)))
        for posted in range(500, 2001, 500):
            for _ in range(500):
                # Each completion then sends a byte, until the socket is full.
                channel.set(384, 1)
                channel.post(**extents)
            wait_until(lambda: channel.get(COMPLETED) == posted)  # noqa: B023
        wait_until(lambda: server.metric("gemvd_queue_bytes") == 0)
        check_reply(server.stub.Gemv(REQUEST), WEIGHT, VECTOR)


def test_flood_on_one_channel_leaves_the_queue_to_others(start):
    server = start(HOLD, "--max_batch=1000000", "--max_queue_bytes=16MiB")
    server.stub.upload("thin", random_weight(1, 16))
    with channel_to(server) as channel:
        extents = channel.prepare(gemv_request("thin", random_vectors(16, 4096)), 4 * 4096)
        for _ in range(200):
            channel.post(**extents)
        # The server stops reading at a sixteenth of the queue, which a few such requests exceed.
        wait_until(lambda: server.metric("gemvd_queue_bytes") >= 1 << 20)
        call = server.stub.Gemv.future(REQUEST)
        wait_until(lambda: server.metric("gemvd_open_calls") == 2)
        wait_until(lambda: server.metric("gemvd_queue_depth") >= 3)
        assert server.metric("gemvd_queue_bytes") < 2 << 20
        server.terminate()
        check_reply(call.result(), WEIGHT, VECTOR)


def test_client_killed_at_any_moment_leaks_nothing(start):
    server = start()
    expect_nothing_held(server)
    before, rng = open_files(server), random.Random(0)
    for sent in (0, 8, 16):
        offer = offer_of(server.stub)
        with dial(offer) as connection:
            connection.send(offer.ticket[:sent])
    flags = ["--transport=shm", "--weight_id=w", "--concurrency=64", "--duration=1h", "--stream"]
    with gemvd_client.Client(server.address, transport="shm") as neighbour:
        x = np.ones(K)
        expected = neighbour.gemv("w", x)
        for turn in range(8):
            wait_until(lambda: server.metric("gemvd_shm_channels") == 1)
            with subprocess.Popen([GEMVCTL, "bench", f"--server={server.address}", *flags]) as load:
                wait_until(lambda: server.metric("gemvd_shm_channels") > 1)
                time.sleep(turn * rng.uniform(0, 0.02))
                load.kill()
            assert np.array_equal(neighbour.gemv("w", x), expected)
    expect_nothing_held(server)
    wait_until(lambda: open_files(server) <= before)


@pytest.mark.parametrize("spinning", [0, 1, 2])
def test_clients_poll_only_while_few_channels_are_busy(start, spinning):
    server = start(f"--shm_spinning={spinning}", "--max_batch=10", HOLD)
    on_cpu = server.stub.GetServerInfo(pb.GetServerInfoRequest()).backend == "cpu"
    polling = spinning if on_cpu else 4 * spinning
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(channel_to(server)) for _ in range(10)]
        # Twice, since those that have finished must no longer count.
        for _ in range(2):
            for queued, channel in enumerate(channels, 1):
                channel.post(**channel.prepare(REQUEST))
                if channel is not channels[-1]:
                    wait_for_depth(server, queued)
            assert [channel.completion()[1] for channel in channels] == [0] * 10
            told = [channel.get(SPIN_US) > 0 for channel in channels]
            assert told == [True] * polling + [False] * (10 - polling)


def test_a_hundred_idle_channels_never_wake(start):
    server = start("--shm_spinning=2")

    def switches():
        status = "".join((thread / "status").read_text() for thread in channel_threads(server))
        return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status))), "(running)" in status

    def stays_asleep():
        before = switches()
        time.sleep(0.5)
        return switches() == before and not before[1]

    with contextlib.ExitStack() as channels:
        for _ in range(100):
            channels.enter_context(channel_to(server)).Gemv(REQUEST, 2800)
        assert len(list(channel_threads(server))) == 100
        wait_until(stays_asleep)
