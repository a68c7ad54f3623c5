"""Bias, masks, UpdateRows and ReadRows on the wire, and tables that change while servers die."""

import contextlib
import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from processes import wait_until
from raw_channel import RawChannel, offer_of
from reference import assert_within, dequantize, product, random_vectors, random_weight, results
from wire import fails_with, pb, upload_header

K = 256
SCALE = 0.5
NO_ROW = 2**32 - 1
VECTORS = random_vectors(K, count=2)


class Table:
    """What a weight should hold. Its methods make requests, and `apply` follows them."""

    def __init__(self, weight_id, m, has_bias=True):
        self.id, self.has_bias = weight_id, has_bias
        self.a, self.sfa, self.bias = self.random_rows(m, seed=0)
        self.removed = np.zeros(m, bool)

    def __len__(self):
        return len(self.a)

    def random_rows(self, count, seed):
        rows = random_weight(count, K, seed=seed)
        bias = np.random.default_rng(seed).normal(0, 10, count) * self.has_bias
        return rows.a[0], rows.sfa[0], bias.astype("<f4")

    def upload(self, stub, **header):
        header = {"tensor_scales": [SCALE], "has_bias": self.has_bias, **header}
        parts = {"sfa": self.sfa, "a": self.a, **({"bias": self.bias} if self.has_bias else {})}
        chunks = [pb.UploadWeightRequest(**{name: v.tobytes()}) for name, v in parts.items()]
        messages = [upload_header(self.id, (len(self), K, 1), **header), *chunks]
        return stub.UploadWeight(iter(messages)).weight

    def request(self, count=0, seed=1, **fields):
        a, sfa, bias = (array.tobytes() for array in self.random_rows(count, seed))
        values = {"a": a, "sfa": sfa, "bias": bias * self.has_bias, "tensor_scale": SCALE}
        return pb.UpdateRowsRequest(weight_id=self.id, **{**values, **fields})

    def apply(self, request):
        count = len(request.a) // (K // 2)
        rows = list(request.rows) or list(range(len(self), len(self) + count))
        grown = max([len(self) - 1, *rows]) + 1 - len(self)
        for name in ("a", "sfa", "bias", "removed"):
            old = getattr(self, name)
            new = np.concatenate([old, np.zeros((grown, *old.shape[1:]), old.dtype)])
            data = getattr(request, name, b"")
            new[rows] = np.frombuffer(data, old.dtype).reshape(new[rows].shape) if data else 0
            new[list(request.remove)] = name == "removed"
            setattr(self, name, new)
        return self

    def update(self, stub, *args, **fields):
        request = self.request(*args, **fields)
        weight = stub.UpdateRows(request).weight
        self.apply(request)
        assert (weight.shape.m, weight.removed_rows) == (len(self), self.removed.sum())
        return weight

    def matches(self, rows):
        """Whether a ReadRowsResponse holds the whole table."""
        return (rows.a, rows.sfa, rows.bias, list(rows.removed)) == (
            self.a.tobytes(),
            self.sfa.tobytes(),
            self.bias.tobytes() * self.has_bias,
            np.flatnonzero(self.removed).tolist(),
        )

    def check(self, reply, masks=(None, None)):
        """Checks every value of a GemvResponse for VECTORS, and with top_k, its rows."""
        for v, (c, mask) in enumerate(zip(results(reply), masks)):
            exact, bound = product(dequantize(self.a, self.sfa) * SCALE, VECTORS.values[v])
            exact, bound = exact + self.bias, bound + 2.0**-23 * (abs(exact) + abs(self.bias))
            allowed = ~self.removed
            if mask is not None:
                allowed = allowed & np.pad(mask, (0, len(self) - len(mask)))
            if not reply.rows:
                assert (np.isneginf(c) == self.removed).all()
                assert_within(c[allowed], exact[allowed], bound[allowed])
                continue
            rows = np.array(reply.rows).reshape(reply.count, -1)[v]
            found = min(reply.width, allowed.sum())
            assert (rows[found:] == NO_ROW).all() and np.isneginf(c[found:]).all()
            rows, c = rows[:found], c[:found]
            assert allowed[rows].all() and len(set(rows)) == found and (np.diff(c) <= 0).all()
            assert_within(c, exact[rows], bound[rows])
            allowed[rows] = False
            assert ((exact - bound)[allowed] <= c[-1:]).all()


def read_all(stub, weight_id):
    weight = stub.GetWeight(pb.GetWeightRequest(weight_id=weight_id)).weight
    return stub.ReadRows(pb.ReadRowsRequest(weight_id=weight_id, count=weight.shape.m))


def packed(mask):
    return np.packbits(mask, bitorder="little").tobytes()


@pytest.mark.parametrize("has_bias", [False, True])
def test_updated_table_gives_the_same_bits_as_after_a_restart(start_server, has_bias):
    server = start_server()
    table = Table("t", 3000, has_bias)
    versions = {table.upload(server.stub).version}
    for fields in (
        {"count": 300},
        {"count": 3, "rows": [3299, 0, 17], "seed": 2},
        {"remove": [17, 5, 3100]},
        {"count": 1, "rows": [5], "remove": [6], "seed": 3},
    ):
        weight = table.update(server.stub, **fields)
        assert weight.version not in versions and weight.has_bias == has_bias
        versions.add(weight.version)
        reply = server.stub.gemv("t", VECTORS)
        assert reply.weight_version == weight.version
        table.check(reply)
        assert table.matches(read_all(server.stub, "t"))
    assert server.metric("gemvd_weight_loads_total") == 1
    server.kill()
    assert start_server().stub.gemv("t", VECTORS) == reply


@pytest.fixture(params=["grpc", "shm"])
def products(request, shared_server):
    with RawChannel(offer_of(shared_server.stub)) as channel:
        yield channel if request.param == "shm" else shared_server.stub
    shared_server.stub.DeleteWeight(pb.DeleteWeightRequest(weight_id="masked"))


def test_masks_choose_the_rows_that_may_be_returned(shared_server, products):
    table = Table("masked", 9001)
    table.upload(shared_server.stub)
    table.update(shared_server.stub, remove=range(0, 9001, 7))
    rng = np.random.default_rng(0)
    half, few, short, none = rng.random(9001) < 0.5, np.arange(9001) < 4, [True] * 800, []
    for top_k in (1, 100, 8192):
        table.check(products.gemv("masked", VECTORS, top_k=top_k))
        for masks in ([half], [few, half], [short], [none, short]):
            masks = [np.array(mask, bool) for mask in masks]
            reply = products.gemv("masked", VECTORS, top_k=top_k, row_masks=map(packed, masks))
            table.check(reply, [masks[0], masks[-1]])

    for text, fields in {
        "without top_k": {"row_masks": [b"\1"]},
        "has 3 masks": {"row_masks": [b"\1"] * 3, "top_k": 1},
        "row_masks[1] has 1127 bytes": {"row_masks": [b"", bytes(1127)], "top_k": 1},
        "more than 4096": {"row_masks": [b""] * 4097, "top_k": 1},
        "the limit is 8192": {"top_k": 8193},
    }.items():
        with fails_with("INVALID_ARGUMENT", text):
            products.gemv("masked", VECTORS, **fields)


def test_metadata_and_conditions(shared_server):
    stub, table = shared_server.stub, Table("noted", 5)
    first = table.upload(stub, metadata={"metric": "l2", "ü": ""})
    second = table.update(stub, 1, if_version=first.version)
    assert dict(first.metadata) == dict(second.metadata) == {"metric": "l2", "ü": ""}
    (listed,) = stub.list_weights("noted")
    assert listed.version == second.version and listed.has_bias and not listed.metadata
    with fails_with("FAILED_PRECONDITION", second.version):
        table.update(stub, 1, if_version=first.version)
    with fails_with("FAILED_PRECONDITION", second.version):
        table.upload(stub, replace=True, if_version=first.version)
    with fails_with("FAILED_PRECONDITION", second.version):
        stub.ReadRows(pb.ReadRowsRequest(weight_id="noted", weight_version=first.version))
    with fails_with("UNIMPLEMENTED", "15"):
        stub.UpdateRows(table.request(1).SerializeToString() + b"\x78\1")
    with fails_with("INVALID_ARGUMENT"):
        stub.UpdateRows(b"\xff")
    assert not table.upload(stub, replace=True, if_version=second.version).metadata


def test_rows_count_against_the_queues_budget(start_server):
    server = start_server("--max_queue_bytes=1MiB")
    table = Table("t", 8000)
    table.upload(server.stub)
    with fails_with("RESOURCE_EXHAUSTED"):
        read_all(server.stub, "t")
    with fails_with("RESOURCE_EXHAUSTED"):
        table.update(server.stub, 8000)
    table.update(server.stub, 4000)
    server.stub.ReadRows(pb.ReadRowsRequest(weight_id="t", count=4000))
    wait_until(lambda: server.metric("gemvd_queue_bytes") == 0)


def test_replica_follows_by_its_poll_without_a_load(start_server):
    writer, reader = start_server(), start_server("--store_poll_interval=10ms")
    table = Table("t", 8000)
    table.upload(writer.stub)
    reader.stub.gemv("t", VECTORS)
    # Enough for several compactions.
    for seed in range(30):
        version = table.update(writer.stub, 2, seed=seed, remove=[seed]).version
        wait_until(lambda v=version: reader.stub.gemv("t", VECTORS).weight_version == v)
    table.check(reader.stub.gemv("t", VECTORS))
    assert reader.metric("gemvd_weight_loads_total") == 1


def update_until_killed(stub, table, rng, history, progress):
    """Returns the table as acknowledged, and as it is if the last request took effect."""
    while True:
        rows = rng.sample(range(len(table) - 20, len(table)), 4)
        kinds = [{"count": 2}, {"count": 2, "rows": rows[:2]}, {}]
        request = table.request(seed=rng.getrandbits(32), remove=rows[2:], **rng.choice(kinds))
        after = copy.copy(table).apply(request)
        try:
            history[stub.UpdateRows(request).weight.version] = table = after
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            return table, after
        finally:
            progress.release()


@pytest.mark.parametrize("kills", [5, pytest.param(200, marks=pytest.mark.soak)])
def test_kills_beside_searches_and_evictions_on_two_replicas(start_server, kills):
    flags = ("--store_poll_interval=5ms", "--memory_budget=4MiB")
    servers = [start_server(*flags), start_server(*flags)]
    table = Table("t", 4000)
    history = {table.upload(servers[0].stub).version: table}
    Table("evictor", 26000).upload(servers[0].stub)
    for kill in range(kills):
        rng = random.Random(kill)
        rng.shuffle(servers)
        victim, survivor = servers
        progress, replies = threading.Semaphore(0), []
        with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as at_the_end:
            at_the_end.callback(victim.process.kill)
            arguments = (victim.stub, table, random.Random(kill), history, progress)
            writer = pool.submit(update_until_killed, *arguments)
            for _ in range(rng.randrange(1, 25)):
                assert not writer.done(), writer.result()
                progress.acquire()
                stub = rng.choice(servers).stub
                if rng.random() < 0.2:
                    stub.gemv("evictor", VECTORS, top_k=1)
                replies.append(stub.gemv("t", VECTORS, top_k=rng.choice([0, 50])))
        # This also closes the channel, so it waits until the writer has seen the death.
        victim.kill()

        stored = read_all(survivor.stub, "t")
        table = next(possible for possible in writer.result() if possible.matches(stored))
        history[stored.weight_version] = table
        servers[0] = start_server(*flags)
        latest = [s.stub.gemv("t", VECTORS, weight_version=stored.weight_version) for s in servers]
        assert latest[0] == latest[1]
        for reply in [*replies, latest[0]]:
            history[reply.weight_version].check(reply)
