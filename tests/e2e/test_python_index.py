"""gemvd_client.Index against a real server, and a plain NumPy model of it."""

from concurrent.futures import ThreadPoolExecutor

import gemvd_client as gemvd
import numpy as np
import pytest
from gemvd_client import FailedPreconditionError, Index, InvalidArgumentError, _index, _rows

METRICS = ["ip", "cosine", "l2"]
DIMENSION = 37


def vectors(count, seed=0, dimension=DIMENSION):
    rng = np.random.default_rng(seed)
    return np.float32(rng.standard_normal((count, dimension)) * rng.uniform(0.5, 2, (count, 1)))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def costs(metric, queries, rows):
    """In float64, smallest best. For cosine, `rows` have their lengths already."""
    queries, rows = np.float64(queries), np.float64(rows)
    if metric == "l2":
        return np.square(queries[:, None] - rows).sum(axis=2)
    return -(unit(queries) if metric == "cosine" else queries) @ rows.T


def assert_best(metric, result, expected):
    """`expected` holds the cost of every row, which is infinite for those that must not appear."""
    k = result.rows.shape[1]
    expected = np.pad(expected, ((0, 0), (0, k)), constant_values=np.inf)
    # A GPU rounds the queries to 11 bits.
    tolerance = 2.0**-9 * abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-2
    found = result.values if metric == "l2" else -result.values
    np.testing.assert_allclose(found, np.sort(expected)[:, :k], atol=tolerance)
    np.testing.assert_allclose(found, np.take_along_axis(expected, result.rows, 1), atol=tolerance)
    assert ((result.rows == -1) == np.isinf(found)).all()
    assert all(len(set(rows[rows >= 0])) == sum(rows >= 0) for rows in result.rows)


def create(client, metric="ip", rows=50, **options):
    options = {"vectors": vectors(rows), "replace": True, **options}
    return Index.create(client, "index", DIMENSION, metric, **options)


@pytest.mark.parametrize("metric", METRICS)
def test_two_handles_follow_a_model_through_random_changes(client, metric):
    rng = np.random.default_rng(1)
    handles = [create(client, metric, rows=0), Index(client, "index")]
    stored, live = np.empty((0, DIMENSION), np.float32), np.empty(0, bool)
    for step in range(40):
        writer, reader = rng.choice(2, 2)
        new = vectors(rng.integers(1, 12), seed=step)
        rows = rng.permutation(len(live))[: len(new)]
        change = rng.choice(["add", "update", "remove"]) if step > 1 else ["remove", "add"][step]
        if change == "add":
            rows = handles[writer].add(new)
            assert rows.tolist() == list(range(len(live), len(live) + len(new)))
            stored, live = np.concatenate([stored, new]), np.pad(live, (0, len(new)))
        elif change == "update":
            handles[writer].update(rows, new := new[: len(rows)])
        else:
            handles[writer].remove(rows)
        live[rows] = change != "remove"
        if change != "remove":
            stored[rows] = handles[reader].reconstruct(rows)
            wanted = unit(new) if metric == "cosine" else new
            errors = np.linalg.norm(stored[rows] - wanted, axis=1)
            assert (errors < 0.15 * np.linalg.norm(wanted, axis=1)).all()

        queries, allow = vectors(3, seed=100 + step), rng.random((3, len(live))) < 0.5
        result = handles[reader].search(queries, 10, allow=allow if step % 2 else None)
        allowed = live & allow if step % 2 else live
        assert_best(metric, result, np.where(allowed, costs(metric, queries, stored), np.inf))
        assert result.weight_version == client.get_weight("index").version
        assert (len(handles[reader]), handles[reader].row_count()) == (sum(live), len(live))


@pytest.mark.parametrize("metric", METRICS)
def test_reranking_gives_the_float_rows_order_and_values(client, metric, tmp_path):
    table, queries = vectors(2000), vectors(20, seed=1)
    index = create(client, metric, vectors=table)
    expected = costs(metric, queries, unit(table) if metric == "cosine" else table)
    exact = np.argsort(expected)[:, :10]
    assert (index.search(queries, 10).rows != exact).any()
    np.save(tmp_path / "table.npy", table)
    values, rows = index.search(queries, 10, rerank=np.load(tmp_path / "table.npy", mmap_mode="r"))
    assert (rows == exact).all()
    np.testing.assert_allclose(abs(values), abs(np.sort(expected)[:, :10]), rtol=1e-5)
    few = index.search(queries[0], 3, allow=exact[0, [4, 1]], rerank=table, candidates=3)
    assert few.rows.tolist() == [exact[0, 1], exact[0, 4], -1]


def test_every_form_of_allow_means_the_same(client):
    index, queries = create(client), vectors(2, seed=1)
    mask = np.isin(np.arange(50), [3, 8, 40])
    expected = index.search(queries, 4, allow=mask).rows
    assert np.sort(expected).tolist() == [[-1, 3, 8, 40]] * 2
    for form in ([40, 3, 8, 3], {3, 8, 40}, mask[:41], mask.tolist(), [mask], expected):
        assert (index.search(queries, 4, allow=form).rows == expected).all()
    packed = gemvd.RowMask(mask)
    for form in (packed, [packed], [packed, mask], (mask, packed)):
        assert (index.search(queries, 4, allow=form).rows == expected).all()
    with pytest.raises(InvalidArgumentError, match="51 booleans for 50 rows"):
        index.search(queries, 4, allow=gemvd.RowMask([True] * 51))
    # These would pass for row numbers.
    bits = np.packbits(mask[:16], bitorder="little")
    for form in (bits, bytes(bits), bytearray(bits), [bits, bits], np.array([bits, bits])):
        with pytest.raises(InvalidArgumentError, match="may be packed bits"):
            index.search(queries, 4, allow=form)
    assert index.search(queries, 2, allow=[[7], []]).rows.tolist() == [[7, -1], [-1, -1]]
    assert index.search(queries, 1, allow=range(0)).rows.tolist() == [[-1], [-1]]


@pytest.mark.parametrize("dimension", [1, 16, 17])
def test_results_have_the_shape_of_the_arguments(client, dimension):
    table = vectors(3, dimension=dimension)
    index = Index.create(
        client, "index", dimension, "l2", vectors=table[0], max_value=10, replace=True
    )
    assert index.add(table[1:]).tolist() == [1, 2] and index.add(table[:0]).tolist() == []
    assert index.search(table[2], 5).rows.tolist()[::3] == [2, -1]
    assert index.search(table[:0], 5).rows.shape == (0, 5)
    assert index.reconstruct(1).shape == (dimension,)
    assert (index.reconstruct([[2, 0, 2]]) == index.reconstruct(range(3))[None, [2, 0, 2]]).all()


def test_largest_k(client):
    index, query = create(client, rows=9000), vectors(1, seed=1)
    assert_best("ip", index.search(query, 8192), costs("ip", query, index.reconstruct(range(9000))))


def test_more_than_one_message_holds_is_split(client, monkeypatch):
    index, queries = create(client, "l2", rows=300), vectors(4100, seed=1)
    allow = np.random.default_rng(0).random((60, 300)) < 0.5
    assert (index.search(queries, 2).rows[-9:] == index.search(queries[-9:], 2).rows).all()
    whole = index.search(queries[:60], 5, allow=allow)
    scale = client.get_weight("index").tensor_scales[0]

    monkeypatch.setattr(_rows, "MAX_MESSAGE_BYTES", 5000)
    monkeypatch.setattr(_index, "MAX_MESSAGE_BYTES", 5000)
    index = create(client, "l2", rows=0, max_value=scale * 2688)
    assert index.add(vectors(300)[0]).tolist() == [0]
    assert index.add(vectors(300)[1:]).tolist() == list(range(1, 300))
    assert (index.search(queries[:60], 5, allow=allow).rows == whole.rows).all()


def test_writers_that_race_from_the_first_row_each_learn_their_rows(client):
    create(client, "cosine", rows=0)
    batches = [vectors(5, seed) for seed in range(16)]
    handles = [Index(client, "index") for _ in batches]
    with ThreadPoolExecutor(8) as threads:
        rows = np.concatenate(list(threads.map(Index.add, handles, batches)))
    assert sorted(rows) == list(range(80))
    assert (handles[0].search(np.concatenate(batches), 1).rows[:, 0] == rows).all()


def test_later_rows_may_be_sixteen_times_as_large_and_are_never_clipped(client):
    index, largest = create(client), abs(vectors(50)).max()
    row = index.add(np.full(DIMENSION, 16 * largest))
    np.testing.assert_allclose(index.reconstruct(row), 16 * largest, rtol=1e-6)
    late = vectors(30_000)
    late[-1, 5] = -16.1 * largest
    with pytest.raises(InvalidArgumentError, match="row 29999, column 5.*larger max_value"):
        index.add(late)
    assert len(index) == 51


def test_search_of_scales_is_the_default_and_lowers_the_error(client):
    def error(**options):
        return np.square(create(client, **options).reconstruct(range(50)) - vectors(50)).sum()

    assert error() < 0.8 * error(search_scales=False)


def test_index_outlives_the_server(start_server):
    server, queries = start_server(), vectors(4, seed=1)
    with gemvd.Client(server.address) as client:
        index = create(client, "l2")
        index.add(queries)
        index.remove({50, 3})
        before = index.search(queries, 60)
    server.kill()
    with gemvd.Client(start_server().address) as client:
        index = Index(client, "index")
        after = index.search(queries, 60)
        assert (index.dimension, index.metric, len(index)) == (DIMENSION, "l2", 52)
    assert (after.rows == before.rows).all() and (after.values == before.values).all()


def test_plain_weight_opens_and_others_do_not(client):
    table = vectors(8, dimension=32)
    client.upload("plain", table, replace=True)
    assert (
        Index(client, "plain").search(table, 3).rows == client.gemv("plain", table, top_k=3).rows
    ).all()
    for options in ({"bias": np.ones(8)}, {"metadata": {"index.metric": "hamming"}}):
        client.upload("other", table, replace=True, **options)
        with pytest.raises(FailedPreconditionError, match="is no index"):
            Index(client, "other")
    with pytest.raises(gemvd.AlreadyExistsError):
        Index.create(client, "plain", 32)


def test_handle_follows_a_rebuilt_index_but_not_one_of_another_kind(client):
    index, query = create(client), vectors(1)[0]
    create(client, rows=0)
    assert index.search(query, 1).rows.tolist() == [-1]
    create(client, vectors=1000 * query)
    assert index.add(2000 * query).tolist() == [1]
    create(client, "cosine")
    for call in (lambda: index.search(query, 1), lambda: index.add(query), lambda: index.remove(0)):
        with pytest.raises(FailedPreconditionError, match="'cosine'; open it again"):
            call()


@pytest.mark.parametrize("metric", METRICS)
def test_server_that_has_not_seen_the_first_rows_finds_none(client, server, monkeypatch, metric):
    index = create(client, metric)
    with gemvd.Client(server.address) as behind:
        create(behind, metric, rows=0)
        monkeypatch.setattr(client, "gemv", behind.gemv)
        assert_best(metric, index.search(vectors(2), 3), np.empty((2, 0)))


def test_removed_row_cannot_be_reconstructed(client):
    index = create(client)
    index.remove([4, 4])
    index.remove(4)
    with pytest.raises(gemvd.NotFoundError, match="row 4 .* is removed"):
        index.reconstruct([3, 4])


Q = vectors(2)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda i: i.add(Q[:, :-1]), r"must be \(37,\) or \(n, 37\)"),
        (lambda i: i.add(Q * [[1], [0]]), "row 1 of vectors is all zeros"),
        (lambda i: i.add(Q * [[1], [np.nan]]), "row 1, column 0 of vectors is nan"),
        (lambda i: i.update([1], Q), "1 numbers for 2 vectors"),
        (lambda i: i.update([1, 1], Q), "1"),
        (lambda i: i.update([1, 50], Q), "row 50, but the index has 50"),
        (lambda i: i.remove(-1), "runs from -1"),
        (lambda i: i.remove(np.ones(50, bool)), "must hold integers"),
        (lambda i: i.search(np.ones(48), 1), r"queries has shape \(48,\)"),
        (lambda i: i.search(Q, 0), "from 1 to 8192"),
        (lambda i: i.search(Q, 8193), "from 1 to 8192"),
        (lambda i: i.search(Q, 1, allow=np.ones(51, bool)), "51 booleans for 50 rows"),
        (lambda i: i.search(Q, 1, allow=np.arange(50) % 2), "may be a mask"),
        (lambda i: i.search(Q, 1, allow=[50]), "row 50, but the index has 50"),
        (lambda i: i.search(Q, 1, allow=[0.5]), "must hold integers"),
        (lambda i: i.search(Q, 1, allow=True), "a boolean for each row"),
        (lambda i: i.search(Q, 1, allow=[[1]] * 3), "3 masks for 2 queries"),
        (lambda i: i.search(Q, 9, rerank=Q), r"every row of the index: \(50, 37\)"),
        (lambda i: i.search(Q, 9, rerank=Q, candidates=8), "from 9 to 8192"),
        (lambda i: i.search(Q, 9, candidates=20), "needs rerank"),
        (lambda i: create(i._client, "L2"), 'not "ip", "cosine" or "l2"'),
        (lambda i: create(i._client, vectors=0 * Q), "needs a max_value"),
        (lambda i: create(i._client, max_value=0.1), "larger max_value"),
        (lambda i: create(i._client, max_value=np.nan), "finite and positive"),
    ],
)
def test_mistake_is_named_and_changes_nothing(client, call, cause):
    index = create(client, "cosine")
    version = client.get_weight("index").version
    with pytest.raises(InvalidArgumentError, match=cause):
        call(index)
    assert client.get_weight("index").version == version


def test_pytorch_tensors_work_as_arrays_do(client):
    torch = pytest.importorskip("torch")
    table, mask = torch.from_numpy(vectors(50)).bfloat16(), torch.arange(50) % 3 == 0
    floats = table.float().numpy()
    expected = create(client, vectors=floats).search(floats, 5, allow=mask.numpy(), rerank=floats)
    index = create(client, vectors=table)
    for allow in (mask, mask.nonzero()[:, 0]):
        values, rows = index.search(table, 5, allow=allow, rerank=table)
        assert (values == expected.values).all() and (rows == expected.rows).all()
