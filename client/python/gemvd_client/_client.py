"""The blocking client."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, cast, overload

import grpc
from numpy.typing import DTypeLike, NDArray

from . import _products
from ._arrays import ArrayLike
from ._channel import Channel
from ._connection import CANNOT_CONNECT, DEFAULT_ADDRESS, Attempts, ClientOptions, Settings
from ._errors import GemvdError, NotFoundError, UnavailableError, closed_error
from ._feed_forward import Blocks, BorrowedFeedForward, FeedForwardOptions
from ._nvfp4 import quantize
from ._parts import KnownWeights
from ._request import BaseRequest, BorrowedRequest, RequestOptions, Result, TopK, Values
from ._rows import Rows, UpdateOptions, quantize_for, read_pages, update_request
from ._transport import Transport, empty_in
from ._weights import ServerInfo, Upload, UploadOptions, WeightInfo, weight_info
from ._wire import MESSAGES, checked_text, methods_on

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Client:
    """Connections to gemvd, which the first call opens. Threads may share one.

    Every failure of a call is a GemvdError. A call's `timeout` replaces the client's.

    Args:
        address: HOST:PORT, unix:PATH or another gRPC target. Calls take turns among its addresses.
        token: Sent as a bearer token, in the clear unless TLS is on.
        tls: Turns TLS on with gRPC's default authorities. Any `tls_` option turns it on too.
        tls_ca: The path of the authorities to trust instead, in PEM form.
        tls_cert, tls_key: The paths of this client's identity, for mutual TLS.
        tls_server_name: The name in the server's certificate, if not the host in `address`.
        timeout: Seconds for each call with its retries, streams excepted. By default, no limit.
        max_attempts: Tries of a call that gets UNAVAILABLE: by default 5. 1 turns retries off.
        retry_backoff: Seconds before the first retry, by default 0.1. It doubles, up to 32 times.
        transport: For products. "auto", the default, takes shared memory if the server is on this
            host and offers it. "shm" raises rather than do without, and "grpc" never asks.
        shm_bytes: The size of that memory. By default the server chooses, up to 64 MiB.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        self._settings = Settings(address, **options)
        self._channel = self._settings.open_channel(grpc)
        self._methods = methods_on(self._channel)
        self._transport = Transport(self._settings, self._methods["OpenChannel"])
        self._known_weights = KnownWeights()

    def close(self) -> None:
        """Cancels the calls that are in progress. Arrays from `empty` stay valid."""
        self._transport.close()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_transport(self, *, timeout: float | None = None) -> str:
        """What products travel on now: "shm" or "grpc". It opens the channel if one is wanted."""
        return "shm" if self._open_shm(timeout) else "grpc"

    def empty(self, shape: int | Iterable[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        """An array in shared memory, which the server uses in place as `x`, `b`, `sfb` or `out`.

        If there is no such memory, or no room in it, the array is an ordinary one.
        """
        return empty_in(self._open_shm(None), shape, dtype)

    @overload
    def gemv(
        self,
        weight_id: str,
        x: ArrayLike = ...,
        *,
        top_k: None = ...,
        timeout: float | None = ...,
        **options: Unpack[RequestOptions],
    ) -> Values: ...

    @overload
    def gemv(
        self,
        weight_id: str,
        x: ArrayLike = ...,
        *,
        top_k: int,
        timeout: float | None = ...,
        **options: Unpack[RequestOptions],
    ) -> TopK: ...

    def gemv(
        self,
        weight_id: str,
        x: ArrayLike = None,
        *,
        top_k: int | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Result:
        """Multiplies a weight by `x`, [..., K], or by NVFP4 `b` and `sfb`, giving [..., M].

        With `top_k` it gives `(values, rows)`. Request describes every argument.
        """
        request = BorrowedRequest(weight_id, x, top_k=top_k, **options)
        return _products.product(self, request, Attempts(self._settings, timeout))

    def feed_forward(
        self,
        blocks: Blocks,
        x: ArrayLike,
        *,
        timeout: float | None = None,
        **options: Unpack[FeedForwardOptions],
    ) -> Values:
        """Runs tokens `x`, [..., H], through blocks, and gives the sum of their results, [..., W].

        FeedForwardRequest describes every argument.
        """
        request = BorrowedFeedForward(blocks, x, **options)
        return cast("Values", _products.product(self, request, Attempts(self._settings, timeout)))

    def stream_gemv(
        self, requests: Iterable[BaseRequest], *, window: int = 64, return_exceptions: bool = False
    ) -> Generator[Any, None, None]:
        """Yields the result of each Request or FeedForwardRequest, in order, over one stream.

        It reads up to `window` requests ahead, on another thread if `requests` is an iterator and
        `window` is not 1. A request that fails raises its error in its turn, or with
        `return_exceptions` yields it, and the stream goes on.
        """
        return _products.stream(self, requests, window, return_exceptions)

    def upload(
        self,
        weight_id: str,
        matrix: ArrayLike,
        *,
        tensor_scale: float | None = None,
        search_scales: bool = False,
        timeout: float | None = None,
        **options: Unpack[UploadOptions],
    ) -> WeightInfo:
        """Quantizes and stores [M, K] or [L, M, K] floats. When it returns, they are durable.

        `quantize` and `upload_nvfp4` describe the keywords.
        """
        packed = quantize(matrix, tensor_scale=tensor_scale, search_scales=search_scales)
        return self.upload_nvfp4(weight_id, *packed, timeout=timeout, **options)

    def upload_nvfp4(
        self,
        weight_id: str,
        a: ArrayLike,
        sfa: ArrayLike,
        tensor_scales: ArrayLike = None,
        *,
        timeout: float | None = None,
        **options: Unpack[UploadOptions],
    ) -> WeightInfo:
        """Stores packed codes, [M, K/2] or [L, M, K/2], and their row-major scales, [..., K/16].

        Args:
            tensor_scales: Multipliers: one for all matrices, or one for each.
            replace: Without it, an id that holds other content raises AlreadyExistsError. The same
                content succeeds.
            bias: [M] or [L, M] finite values, which are added to each product before ranking.
            metadata: Strings by name, up to 16 KiB, which `get_weight` returns.
            if_version: With `replace`, raises FailedPreconditionError unless the id holds this
                version.
        """
        upload = Upload(weight_id, a, sfa, tensor_scales, **options)
        once = bool(options.get("if_version"))
        return weight_info(self._call("UploadWeight", upload, timeout, weight_id, once).weight)

    def update_rows(
        self,
        weight_id: str,
        matrix: ArrayLike = None,
        *,
        search_scales: bool = False,
        timeout: float | None = None,
        **options: Unpack[UpdateOptions],
    ) -> WeightInfo:
        """`update_rows_nvfp4` for [K] or [n, K] floats, quantized with the weight's tensor scale.

        A value that the scale cannot hold is an error. `timeout` is for each of two calls.
        """
        if matrix is None:
            return self.update_rows_nvfp4(weight_id, timeout=timeout, **options)
        packed = quantize_for(self.get_weight(weight_id, timeout=timeout), matrix, search_scales)
        return self.update_rows_nvfp4(weight_id, *packed, timeout=timeout, **options)

    def update_rows_nvfp4(
        self,
        weight_id: str,
        a: ArrayLike = None,
        sfa: ArrayLike = None,
        tensor_scale: ArrayLike = None,
        *,
        timeout: float | None = None,
        **options: Unpack[UpdateOptions],
    ) -> WeightInfo:
        """Writes and removes rows, all or nothing. When it returns, the change is durable.

        An append, or a change with `if_version`, is sent only once: if that gives UnavailableError,
        `get_weight` tells whether it was made.

        Args:
            a, sfa: The rows to write: [n, K/2] codes and [n, K/16] scales.
            tensor_scale: What they were quantized with, which must be the weight's.
            rows: Where they go. Writing a removed row restores it. By default they are appended,
                and are the last n rows of the weight that is returned.
            bias: A value for each row written, if the weight has a bias.
            remove: Rows that no longer appear among the top ones. No row's number changes.
            if_version: Raises FailedPreconditionError unless the weight has this version.
        """
        request = update_request(weight_id, a, sfa, tensor_scale, **options)
        once = bool(request.if_version) or (a is not None and not request.rows)
        return weight_info(self._call("UpdateRows", request, timeout, weight_id, once).weight)

    def read_rows(
        self,
        weight_id: str,
        first_row: int = 0,
        count: int | None = None,
        *,
        matrix_index: int = 0,
        weight_version: str = "",
        timeout: float | None = None,
    ) -> Rows:
        """`count` rows as they are stored, or by default all from `first_row` on.

        Many rows take several calls, and `timeout` is for each. If the weight changes between them,
        it raises FailedPreconditionError.
        """
        if count is None:
            weight = self.get_weight(weight_id, timeout=timeout)
            count, weight_version = weight.shape.m - first_row, weight_version or weight.version
        call = functools.partial(self._call, "ReadRows", timeout=timeout, weight_id=weight_id)
        return read_pages(call, weight_id, first_row, count, matrix_index, weight_version)

    def get_weight(self, weight_id: str, *, timeout: float | None = None) -> WeightInfo:
        request = MESSAGES["GetWeightRequest"](weight_id=checked_text("weight_id", weight_id))
        return weight_info(self._call("GetWeight", request, timeout, weight_id).weight)

    def list_weights(self, prefix: str = "", *, timeout: float | None = None) -> list[WeightInfo]:
        """Every weight whose id starts with `prefix`, in order. `timeout` is for each page."""
        request = MESSAGES["ListWeightsRequest"](prefix=checked_text("prefix", prefix))
        weights: list[WeightInfo] = []
        while True:
            page = self._call("ListWeights", request, timeout)
            weights += map(weight_info, page.weights)
            if not page.next_page_token:
                return weights
            request.page_token = page.next_page_token

    def delete_weight(self, weight_id: str, *, timeout: float | None = None) -> None:
        request = MESSAGES["DeleteWeightRequest"](weight_id=checked_text("weight_id", weight_id))
        self._call("DeleteWeight", request, timeout, weight_id)

    def get_server_info(self, *, timeout: float | None = None) -> ServerInfo:
        info = self._call("GetServerInfo", MESSAGES["GetServerInfoRequest"](), timeout)
        return ServerInfo(*(getattr(info, field.name) for field in dataclasses.fields(ServerInfo)))

    def _call(
        self,
        method: str,
        request: Any,
        timeout: float | None,
        weight_id: str = "",
        once: bool = False,
    ) -> Any:
        """`once` is for a change whose repeat would be made twice, or fail because it was made."""
        attempts, headers = Attempts(self._settings, timeout), self._settings.headers(weight_id)
        retried = False
        while True:
            messages = iter(request) if isinstance(request, Upload) else request
            try:
                return self._methods[method](messages, attempts.seconds_left(), headers)
            except (grpc.RpcError, ValueError) as failure:
                error = self._error_of(failure)
            # An earlier attempt may have deleted it and lost its reply.
            if retried and method == "DeleteWeight" and isinstance(error, NotFoundError):
                return None
            unsent = str(error).startswith(CANNOT_CONNECT)
            if once and isinstance(error, UnavailableError) and not unsent:
                raise UnavailableError(f"{error}; the change may have been made") from None
            self._wait(attempts.backoff_or_raise(error), unsent)
            retried = True

    def _open_shm(self, timeout: float | None) -> Channel | None:
        attempts = Attempts(self._settings, timeout)
        while True:
            try:
                return self._transport.channel(attempts.deadline)
            except GemvdError as error:
                self._wait(attempts.backoff_or_raise(error), str(error).startswith(CANNOT_CONNECT))

    def _error_of(self, failure: Exception) -> GemvdError:
        """grpcio raises ValueError for a call on a channel that is closed."""
        if self._transport.closed:
            return closed_error()
        if not isinstance(failure, grpc.RpcError):
            raise failure
        return self._settings.error_of(failure)

    def _wait(self, seconds: float, disconnected: bool) -> None:
        if not disconnected:
            return time.sleep(seconds)
        # Older gRPC finishes connecting only while some call waits for that.
        with contextlib.suppress(grpc.RpcError, ValueError):
            request, headers = MESSAGES["GetServerInfoRequest"](), self._settings.headers()
            self._methods["GetServerInfo"](request, seconds, headers, wait_for_ready=True)
