"""Bias, metadata, row masks, updates and reads, through the blocking and the asyncio client."""

import contextlib
import pickle

import gemvd_client as gemvd
import grpc
import numpy as np
import pytest
from awaited import Awaited
from gemvd_client import FailedPreconditionError, InvalidArgumentError, Request, _rows
from wire import pb, serving

M, K = 203, 48
RNG = np.random.default_rng(0)
MATRIX, BIAS, X = RNG.standard_normal((M, K)), RNG.standard_normal(M), RNG.standard_normal((3, K))
SCALE = 2.0**-8


@pytest.fixture(params=[gemvd.Client, Awaited], ids=["blocking", "asyncio"])
def client_type(request):
    return request.param


@pytest.fixture
def client(connect, shared_server):
    client = connect(shared_server.address)
    client.upload("w", MATRIX, bias=BIAS, tensor_scale=SCALE, replace=True)
    return client


def best_rows(scores, allowed, k):
    rows = [
        row for row in np.argsort(-scores, kind="stable") if row < len(allowed) and allowed[row]
    ]
    return (rows + [-1] * k)[:k]


def test_bias_is_added_to_its_own_matrix(client):
    stack, bias = MATRIX[:200].reshape(2, 100, K), BIAS[:200].reshape(2, 100)
    assert not client.upload("plain", stack, replace=True).has_bias
    assert client.upload("biased", stack, bias=bias, replace=True).has_bias
    difference = client.gemv("biased", X[:2]) - client.gemv("plain", X[:2])
    np.testing.assert_allclose(difference, bias, atol=1e-5)


def test_metadata_comes_back_and_counts_as_content(client):
    notes = {"model": "naïve\n✓", "": ""}
    weight = client.upload("noted", MATRIX, metadata=notes, replace=True)
    assert weight.metadata == client.get_weight("noted").metadata == notes
    assert weight in {weight}
    with pytest.raises(gemvd.AlreadyExistsError):
        client.upload("noted", MATRIX, metadata={"model": "other"})


def test_if_version_lets_only_the_first_writer_through(client):
    first = client.get_weight("w").version
    second = client.update_rows("w", remove=5, if_version=first).version
    with pytest.raises(FailedPreconditionError):
        client.update_rows("w", remove=6, if_version=first)
    with pytest.raises(FailedPreconditionError):
        client.upload("w", X, replace=True, if_version=first)
    assert client.upload("w", X, replace=True, if_version=second).shape.m == 3


def test_top_k_is_a_pair_that_shows_its_version(client):
    version = client.get_weight("w").version
    (streamed,) = client.stream_gemv([Request("w", X, top_k=2)])
    for best in (client.gemv("w", X, top_k=2), streamed, pickle.loads(pickle.dumps(streamed))):
        values, rows = best
        assert values is best.values and rows is best.rows and best._fields == ("values", "rows")
        assert best.weight_version == version and version in repr(best)


@pytest.mark.parametrize("length", [0, 1, 9, M])
@pytest.mark.parametrize("each", [False, True], ids=["shared", "one each"])
def test_masks_choose_rows_and_short_lists_end_with_minus_one(client, length, each):
    masks = np.random.default_rng(length).random((3, length) if each else length) < 0.3
    packed = [np.packbits(mask, bitorder="little").tobytes() for mask in np.atleast_2d(masks)]
    scores = client.gemv("w", X)
    expected = [best_rows(*pair, 20) for pair in zip(scores, np.broadcast_to(masks, (3, length)))]
    row_masks = tuple(map(gemvd.RowMask, np.atleast_2d(masks)))
    for form in (masks, *(ready if each else ready[0] for ready in (packed, row_masks))):
        (streamed,) = client.stream_gemv([Request("w", X, top_k=20, row_masks=form)])
        for values, rows in (client.gemv("w", X, top_k=20, row_masks=form), streamed):
            assert rows.tolist() == expected
            assert (
                values == np.where(rows < 0, -np.inf, np.take_along_axis(scores, rows, 1))
            ).all()


@pytest.mark.parametrize("allowed", [[1, 0, 1], [[True]], True, b"\x01"])
def test_row_mask_takes_only_a_boolean_for_each_row(allowed):
    with pytest.raises(gemvd.InvalidArgumentError, match="it must hold a boolean for each row"):
        gemvd.RowMask(allowed)


def test_updated_weight_is_what_a_fresh_upload_would_be(client):
    matrix, bias = np.concatenate([MATRIX, X]), np.concatenate([BIAS, [1, 2, 3]])
    assert client.update_rows("w", X, bias=[1, 2, 3]).shape.m == M + 3
    matrix[[7, 2]], bias[[7, 2]] = -X[:2], [4, 5]
    assert (
        client.update_rows("w", -X[:2], rows=[7, 2], bias=[4, 5], remove=[0, 9]).removed_rows == 2
    )
    restored = gemvd.quantize(matrix[9], tensor_scale=SCALE)
    assert client.update_rows_nvfp4("w", *restored, rows=9, bias=bias[9]).removed_rows == 1

    client.upload("fresh", matrix, bias=bias, tensor_scale=SCALE, replace=True)
    updated, fresh = client.gemv("w", X), client.gemv("fresh", X)
    assert (updated[:, 1:] == fresh[:, 1:]).all() and (updated[:, 0] == -np.inf).all()
    stored = client.read_rows("w")
    matrix[0] = bias[0] = 0
    assert (
        stored.dequantize() == gemvd.dequantize(*gemvd.quantize(matrix, tensor_scale=SCALE))
    ).all()
    assert (stored.bias == np.float32(bias)).all() and stored.removed.tolist() == [0]
    assert stored.weight_version == client.get_weight("w").version


def test_read_rows_joins_its_pages(client, monkeypatch):
    monkeypatch.setattr(_rows, "MAX_MESSAGE_BYTES", 2000)
    stack = gemvd.quantize(np.stack([MATRIX, 3 * MATRIX[::-1]]), search_scales=True)
    client.upload("stack", np.stack([MATRIX, 3 * MATRIX[::-1]]), search_scales=True, replace=True)
    stored = client.read_rows("stack", 3, 190, matrix_index=1)
    assert (stored.codes == stack.codes[1, 3:193]).all()
    assert (stored.block_scales == stack.block_scales[1, 3:193]).all()
    assert stored.tensor_scale == stack.tensor_scales[1] and stored.bias is None
    with pytest.raises(FailedPreconditionError):
        client.read_rows("stack", weight_version=client.get_weight("w").version)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda c: c.update_rows("w", X[0] * 0 + 10.6, bias=0), "holds magnitudes up to 10.5"),
        (lambda c: c.update_rows("w", np.ones((2, K * 2)), bias=[0, 0]), "have 48 values"),
        (lambda c: c.update_rows("w", X, rows=[], bias=[0] * 3), "0 numbers for 3 rows"),
        (lambda c: c.update_rows("w", X[0], rows=-1, bias=0), "runs from -1"),
        (lambda c: c.update_rows("w", X[0], rows=M, bias=0), str(M)),
        (lambda c: c.update_rows("w", X), "bias"),
        (lambda c: c.update_rows("w", X, bias=[0, 0]), "a value for each row"),
        (lambda c: c.update_rows("w", rows=[1]), "need the values"),
        (lambda c: c.update_rows("w", remove=BIAS > 0), "must hold integers"),
        (lambda c: c.update_rows_nvfp4("w", *gemvd.quantize(X)[:2]), "tensor_scale is None"),
        (lambda c: c.upload("w", MATRIX, bias=BIAS * np.inf, replace=True), "bias"),
        (lambda c: c.upload("w", MATRIX, metadata={"n": 3}, replace=True), "must be strings"),
        (lambda c: c.gemv("w", X, top_k=1, row_masks=[1, 5]), "a boolean for each row"),
        (lambda c: c.gemv("w", X, top_k=1, row_masks=np.ones((2, M), bool)), "each vector"),
        (lambda c: c.gemv("w", X, row_masks=np.ones(M, bool)), "top_k"),
        (lambda c: c.gemv("w", X, top_k=1, row_masks=[b"\1", [True], [True]]), "mixes packed"),
        (lambda c: c.gemv("w", X, top_k=1, row_masks=[[True], [True], b"\1"]), "mixes packed"),
        (lambda c: c.read_rows("w", -1, 1), "from row -1"),
    ],
)
def test_mistake_is_named_and_changes_nothing(client, call, cause):
    version = client.get_weight("w").version
    with pytest.raises(InvalidArgumentError, match=cause):
        call(client)
    assert client.get_weight("w").version == version


class LosesFirstReply(grpc.GenericRpcHandler):
    def __init__(self):
        self.calls = 0

    def service(self, details):
        if details.method.endswith("/UpdateRows"):
            return grpc.unary_unary_rpc_method_handler(self._update)

    def _update(self, _, context):
        self.calls += 1
        if self.calls == 1:
            context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")
        return pb.UpdateRowsResponse().SerializeToString()


@pytest.mark.parametrize(
    "options, calls", [({}, 1), ({"rows": 0, "if_version": "v"}, 1), ({"rows": 0}, 2)]
)
def test_only_a_change_that_is_safe_to_repeat_is_retried(client_type, options, calls):
    server = LosesFirstReply()
    unknown = pytest.raises(gemvd.UnavailableError, match="may have been made")
    with serving(server) as address, contextlib.closing(client_type(address)) as client:  # noqa: SIM117
        with unknown if calls == 1 else contextlib.nullcontext():
            client.update_rows_nvfp4("w", *gemvd.quantize(X[0]), **options)
    assert server.calls == calls
